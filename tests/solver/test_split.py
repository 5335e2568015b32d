"""One problem on several devices and processes, against the same on one device."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxba
from jaxba import synthetic
from tests.solver import split_cases


def start(cases, devices, *cluster):
    command = [sys.executable, "-m", "tests.solver.split_cases", cases, str(devices), *cluster]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


def finish(process):
    try:
        output = process.communicate(timeout=1500)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["unrolled", "priors", "rig", "depth", "sparse"])
def test_four_devices_reach_the_cost_solution_and_gradient_of_one(case):
    assert max(finish(start(case, 4))[case]) < 1e-6


@pytest.mark.slow
def test_four_devices_and_two_processes_reach_the_cost_and_implicit_gradient_of_one(x64):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with start("implicit", 1, address, "0") as first, start("implicit", 1, address, "1") as second:
        found = finish(first), finish(second)
    assert found[0] == found[1]
    expected = split_cases.implicit(split=False)
    for many in (found[0], finish(start("implicit", 4))):
        assert max(map(split_cases.difference, many["implicit"], expected)) < 1e-6


@pytest.mark.slow
def test_devices_hold_a_share_of_the_rows_and_exchange_only_cameras():
    found = finish(start("traffic", 4))["traffic"]
    assert found["converged"]
    assert found["cost"] < 1e-5
    assert found["exchanged"] == [60 * 9 * 4] * 2
    assert found["arguments"] < 9  # bytes an observation, where the pixels and indices of all would take 16
    assert found["refusal"] == "the plan is for other indices"


def test_what_cannot_be_split_is_refused():
    scene, _ = synthetic.collection(4, 30)
    graph = jaxba.PoseGraph.from_edges(None, np.array([[0, 1]]), np.ones((1, 3)))
    for call, message in [
        (lambda: jaxba.solve(scene, devices=1000), "1000 devices were asked for"),
        (lambda: jaxba.solve(scene, devices=[0]), "devices must be a count, or a list"),
        (lambda: jaxba.solve(scene, devices=1, plan=jaxba.plan(scene)), "the plan is for other devices"),
        (lambda: jaxba.solve(graph, devices=1), "only a problem with points"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
