import json
import sys

import numpy as np
import pytest

import jaxba
from benchmarks import bal, device, scoring
from tests import reference


@pytest.mark.slow
def test_the_benchmark_runs_without_ceres(tmp_path, monkeypatch):
    options = "--no-ceres", "--generated", "small", "--repeats", "1", "--output", str(tmp_path)
    monkeypatch.setattr(sys, "argv", ["bal", *options])
    bal.main()
    (row,) = json.loads((tmp_path / "bal.json").read_text())
    assert row["status"] == "CONVERGED"
    assert row["cost"] < reference.cost(bal.GENERATED["small"]()[1])
    assert (tmp_path / "bal.png").stat().st_size


def test_ceres_parameters_are_scored_like_our_scenes(tmp_path):
    scene, _ = jaxba.synthetic.collection(4, 30)
    jaxba.save(scene, tmp_path / "a.txt")
    parameters = np.loadtxt(tmp_path / "a.txt", skiprows=1 + len(scene.pixels))
    assert scoring.bal_cost(parameters, jaxba.load(tmp_path / "a.txt")) == pytest.approx(reference.cost(scene))


@pytest.mark.slow
def test_the_device_benchmark_runs_on_small_scenes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["device", "--small", "--seconds", "1e4", "--output", str(tmp_path)])
    device.main()
    report = json.loads((tmp_path / "device.json").read_text())
    assert (len(report["rows"]), report["left_out"]) == (10, [])
    costs = [row["cost"] for row in report["rows"] if "cost" in row]
    assert costs == pytest.approx([costs[0]] * 6, rel=1e-5)
