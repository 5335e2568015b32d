import importlib
import json
import pkgutil
import sys

import numpy as np
import pytest

import benchmarks
import jaxba
from benchmarks import bal, census, device, device_peers, jobs, scoring
from tests import reference


@pytest.mark.slow
def test_every_benchmark_can_be_imported():
    pytest.importorskip("torch", reason='PyTorch is absent: pip install ".[torch]"')
    names = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - {"theseus_worker"}
    assert all(importlib.import_module(f"benchmarks.{name}").__doc__ for name in names)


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
    names = "tracks", "large, alone"
    monkeypatch.setattr(
        sys, "argv", ["device", *names, "--shrink", "200", "--seconds", "1e4", "--output", str(tmp_path)]
    )
    device.main()
    report = json.loads((tmp_path / "device.json").read_text())
    rows = {row["name"]: row for row in report["rows"]}
    assert list(rows) == ["tracks, on the CPU", "tracks, jit", "large, alone, linearise", "large, alone, PCG step"]
    assert report["left_out"] == []
    assert rows["tracks, jit"]["right"]
    assert rows["tracks, jit"]["cost"] == pytest.approx(rows["tracks, on the CPU"]["cost"], rel=1e-5)


def test_a_result_that_differs_from_the_cpus_is_wrong():
    def is_right(cost, array):
        return device.checked(device.Task("a"), {"cost": cost, "array": array}, {"a": (2.0, np.ones(3))})["right"]

    assert is_right(2.0, np.ones(3))
    assert not any([is_right(2.01, np.ones(3)), is_right(2.0, np.full(3, 1.1)), is_right(2.0, np.full(3, np.nan))])


def test_the_pytorch_peer_fits_the_tracks():
    pytest.importorskip("torch")
    cost, gradient = device_peers.plain_torch(jobs.batch(2, 40), "cpu")()
    assert cost < 2 * 8 * 40 * 0.5**2 * 2  # twice what the noise alone would cost
    assert gradient.shape == (2, 8, 40, 2)
    assert gradient.isfinite().all()


PROGRAM = """
%step (p: f32[10]) -> f32[10] {
  %p = f32[10]{0} parameter(0)
  ROOT %a = (f32[10]{0}, pred[10]{0}) fusion(%p, %p), kind=kLoop, calls=%f, metadata={op_name="while/body/step/sin"}
}
%round (q: f32[10]) -> f32[10] {
  %q = f32[10]{0} parameter(0)
  %b = f32[10]{0} copy(%q)
  ROOT %c = f32[10]{0} while(%b), condition=%test, body=%step, backend_config={"known_trip_count":{"n":"4"}}
}
ENTRY %main (x: f32[10]) -> f32[10] {
  %x = f32[10]{0} parameter(0)
  ROOT %d = f32[10]{0} while(%x), condition=%test, body=%round
}
"""


def test_the_census_counts_launches_bytes_and_host_tests():
    whole = census.Body.of(PROGRAM)
    step = whole.find("step")
    assert step.counts().tolist() == [1, 40 + 40 + 10, 0]
    assert whole.counts().tolist() == [5, 80 + 4 * 90, 1]
    assert whole.counts(without=step).tolist() == [1, 80, 1]
