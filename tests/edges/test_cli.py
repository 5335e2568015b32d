import json
import os
import select
import signal
import subprocess
import sys
import time

import numpy as np
import pycolmap
import pytest

import jaxba
from jaxba import synthetic
from tests import reference

COMMAND = [sys.executable, "-m", "jaxba"]
SCENE, _ = synthetic.collection(20, 3000, outliers=0.1)
ENDLESS = "--loss", "cauchy:0.001", "--tolerance", "0", "--max-iterations", "1000000", "--precision", "float64"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    jaxba.save(SCENE, folder / "in é.txt.gz")
    (folder / "bad.txt").write_text("1 1 1\n0 0 1 x\n")
    (folder / "flat.txt").write_text("1 1 1\n0 0 1 1\n0 0 0 0 0 0 1 0 0\n1 1 0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXBA_CACHE", str(folder / "cache"))
        patch.setenv("TERM", "xterm")
        yield folder


def run(folder, *arguments):
    return subprocess.run([*COMMAND, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_demo(folder):
    done = run(folder, "demo", "--device", "cpu")
    assert done.returncode == 0
    assert done.stdout.startswith("CONVERGED")
    assert "on cpu" in done.stdout


def test_info(folder):
    facts = json.loads(run(folder, "info", "in é.txt.gz", "--json").stdout)
    assert (facts["images"], facts["points"], facts["observations"]) == (20, 3000, len(SCENE.pixels))
    assert facts["cost"] == pytest.approx(reference.cost(SCENE))


def test_solve_writes_a_result_at_the_iteration_limit(folder):
    done = run(
        folder, "solve", "in é.txt.gz", "-o", "new/out.txt", "--loss", "cauchy:2", "--max-iterations", "6", "--json"
    )
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, report["status"], report["iterations"]) == (0, "", "MAX_ITERATIONS", 6)
    for key, scene in {"initial_cost": SCENE, "cost": jaxba.load(folder / "new/out.txt")}.items():
        assert report[key] == pytest.approx(reference.cost(scene, lambda s: 4 * np.log1p(s / 4)), rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bad.txt"], "bad.txt, line 2: 'x' is not a number"),
        (["absent.txt"], "absent.txt: No such file"),
        (["flat.txt"], "flat.txt: observation 0: its point is at depth 0"),
        (["in é.txt.gz", "--loss", "huber:x"], "--loss needs a scale"),
        (["in é.txt.gz", "-o", "bad.txt/out.txt"], "is not a folder"),
        (["flat.txt", "--report", "flat.txt"], "--report needs a place of its own"),
        (["flat.txt", "--checkpoint", "./flat.txt"], "--checkpoint needs a place of its own"),
        (["flat.txt", "--checkpoint", "never.txt"], "--checkpoint needs a place of its own"),
    ],
)
@pytest.mark.slow
def test_failures_are_one_line_and_write_nothing(folder, arguments, message):
    done = run(folder, "solve", "-o", "never.txt", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr
    assert not (folder / "never.txt").exists()


@pytest.mark.slow
def test_a_terminal_shows_progress_and_ctrl_c_keeps_the_best_state(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would pass on "ignore"
    screen, terminal = pytest.importorskip("pty").openpty()
    jaxba.save(synthetic.collection(20, 60_000, outliers=0.1)[0], folder / "long.txt")
    command = [*COMMAND, "solve", "long.txt", "-o", "stopped.txt", "--json", *ENDLESS]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=terminal) as process:
        shown = b""
        while b"iteration" not in shown and process.poll() is None:
            shown += os.read(screen, 4096) if select.select([screen], [], [], 1)[0] else b""
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    os.close(screen)
    os.close(terminal)
    assert (process.returncode, report["status"]) == (0, "INTERRUPTED")
    saved = reference.cost(jaxba.load(folder / "stopped.txt"), lambda s: 1e-6 * np.log1p(s / 1e-6))
    assert saved == pytest.approx(report["cost"], rel=1e-2)
    assert saved < report["initial_cost"]


@pytest.mark.slow
def test_a_colmap_model_with_priors_outliers_and_a_report(folder):
    start, truth = synthetic.collection(8, 300, outliers=0.1)
    names = [f"<script>alert({i})</script> é.jpg" for i in range(8)]
    jaxba.save(start.replace(image_names=names), folder / "sparse/0", format="colmap-text")
    positions = 30 * reference.centers(truth.extrinsics)[:, [1, 2, 0]] + (5e5, 4e6, 100)
    lines = [f"{name} {x} {y} {z}" for name, (x, y, z) in zip(names, positions)]
    lines[5] = f"{names[5]} 0 0 0"  # a receiver with no fix yet
    (folder / "gps.txt").write_text("\r\n".join(["# name x y z", f"{lines[0]} 2 2 5", *lines[1:], "lost.jpg 1 2 3"]))
    options = "--position-priors gps.txt --max-error 4 --fix distortion --fix-camera 2 --fix-point 1"
    options += " --report report.html --json"
    done = run(folder, "solve", "sparse", "-o", "refined", *options.split())
    assert (done.returncode, done.stderr) == (0, "jaxba: gps.txt: 1 lines name no image of the scene\n")
    refined, dropped = jaxba.load(folder / "refined"), json.loads(done.stdout)["dropped"]
    assert refined.catalog.format == "colmap-text"
    assert len(start.pixels) - len(refined.pixels) == sum(dropped.values()) > 0.09 * len(start.pixels)
    assert abs(reference.centers(refined.extrinsics) - positions).max() < 5
    assert (refined.calibration[1] == start.calibration[1]).all()
    assert not refined.distortion.any()
    page = (folder / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(3)&lt;/script&gt; é.jpg" in page
    assert page.count('src="') == page.count('src="data:image/png') == 4


@pytest.mark.slow
def test_a_drones_table_of_degrees_and_the_folder_above_a_model(folder):
    start, truth = synthetic.collection(8, 300, outliers=0)
    names = [f"{8 - i}.jpg" for i in range(8)]
    jaxba.save(start.replace(image_names=names), folder / "flight/sparse/0")
    positions = 30 * reference.centers(truth.extrinsics)
    degrees = pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84).enu_to_ellipsoid(positions, 47.4, 8.5, 400)
    rows = [f"{lon};{name[0]};{alt};{lat}".replace(".", ",") for name, (lat, lon, alt) in zip(names, degrees)]
    (folder / "flight.csv").write_text("\n".join(["Longitude;Photo;Altitude;Latitude", *rows]))
    done = run(folder, "solve", "flight", "-o", "flight", "--position-priors", "flight.csv", "--json")
    origin = json.loads(done.stdout)["origin"]
    assert f"latitude {origin['latitude']}" in done.stderr
    expected = pycolmap.GPSTransform(pycolmap.GPSTransformEllipsoid.WGS84).ellipsoid_to_enu(degrees, *origin.values())
    assert abs(reference.centers(jaxba.load(folder / "flight/sparse/0").extrinsics) - expected).max() < 3
    assert os.listdir(folder / "flight") == ["sparse"]


def with_fake_nvidia(folder, fault, *arguments):
    """Runs the command beside a CUDA backend that is the CPU in disguise, or that fails to start."""
    script = f"""
from jax._src import hardware_utils, xla_bridge
def start():
    if {fault!r}: raise RuntimeError({fault!r})
    return xla_bridge.make_cpu_client()
hardware_utils.has_visible_nvidia_gpu = lambda: True
if {fault!r} != "absent": xla_bridge.register_backend_factory("cuda", start, priority=200, fail_quietly=False)
from jaxba.edges.cli.commands import main
main()"""
    return subprocess.run([sys.executable, "-c", script, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("fault", "device", "messages"),
    [
        ("", "gpu", ["absent.txt: No such file"]),
        ("the driver is too old", "gpu", ["the driver is too old", ".[cuda12]"]),
        ("the driver is too old", "auto", ["the driver is too old"]),
        ("absent", "gpu", ["JAX finds no gpu device", ".[cuda]"]),
        ("absent", "auto", ["Falling back to cpu", "absent.txt: No such file"]),
    ],
)
@pytest.mark.slow
def test_a_gpu_starts_or_jax_says_why_not(folder, monkeypatch, fault, device, messages):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    done = with_fake_nvidia(folder, fault, "solve", "absent.txt", "--device", device)
    assert [message for message in messages if message not in done.stderr] == []


@pytest.mark.slow
def test_convert_says_what_it_leaves_out_and_refuses_what_changes_errors(folder):
    jaxba.save(synthetic.tracks(3, 9, model="RADIAL")[1], folder / "radial")
    done = run(folder, "convert", "radial", "radial.out")
    assert (done.returncode, done.stderr) == (0, "jaxba: bundler has no place for: ids, image sizes\n")
    for command in (["convert", "radial.out", "radial.nvm"], ["solve", "radial", "-o", "radial.nvm"]):
        done = run(folder, *command)
        assert (done.returncode, "--lossy" in done.stderr, (folder / "radial.nvm").exists()) == (1, True, False)


@pytest.mark.slow
def test_a_pose_graph(folder):
    edges = "0 1 1 0 0", "1 2 1 0 0", "0 2 2.3 0 0"
    (folder / "edges.g2o").write_text("".join(f"EDGE_SE2 {edge} 1 0 0 1 0 1\n" for edge in edges))
    assert json.loads(run(folder, "info", "edges.g2o", "--json").stdout)["cost"] == pytest.approx(0.3**2 / 2)
    done = run(folder, "solve", "edges.g2o", "-o", "path.tum", "--fix-image", "2", "--report", "graph.html", "--json")
    assert json.loads(done.stdout)["cost"] == pytest.approx(3 * 0.1**2 / 2)
    assert np.loadtxt(folder / "path.tum")[:, 1] == pytest.approx([-0.2, 0.9, 2])


@pytest.mark.slow
def test_a_similar_size_is_not_compiled_again(folder):
    for name, size in (("a.txt", (22, 2800)), ("b.txt", (23, 2900))):
        jaxba.save(synthetic.collection(*size)[0], folder / name)
    assert run(folder, "solve", "a.txt").returncode == 0
    cached = set((folder / "cache/programs").iterdir())
    done = run(folder, "solve", "b.txt", "-o", "b.txt", "--json")
    assert (done.stderr, set((folder / "cache/programs").iterdir())) == ("", cached)
    solved = jaxba.load(folder / "b.txt")
    assert (len(solved.extrinsics), len(solved.points)) == (23, 2900)
    assert json.loads(done.stdout)["cost"] == pytest.approx(reference.cost(solved), rel=1e-5)


@pytest.mark.slow
def test_a_killed_run_goes_on_from_its_checkpoint(folder):
    options = "solve", "in é.txt.gz", "--checkpoint", "so far.bal", "--json", *ENDLESS
    with subprocess.Popen([*COMMAND, *options, "--checkpoint-seconds", "0"], cwd=folder) as process:
        while not (folder / "so far.bal").exists() and process.poll() is None:
            time.sleep(0.1)
        process.kill()
    saved, first = (
        reference.cost(x, lambda s: 1e-6 * np.log1p(s / 1e-6)) for x in (jaxba.load(folder / "so far.bal"), SCENE)
    )
    done = run(folder, *options, "--max-iterations", "2")
    assert done.stderr == "jaxba: going on from so far.bal\n"
    assert json.loads(done.stdout)["initial_cost"] == pytest.approx(saved)
    assert saved < first

    jaxba.save(SCENE.replace(pixels=SCENE.pixels + 1), folder / "other.txt")
    done = run(folder, "solve", "other.txt", "--checkpoint", "so far.bal")
    assert (done.returncode, "not a checkpoint of this input" in done.stderr) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--devices", "--regions"])
def test_devices_and_regions(folder, option):
    start, truth = synthetic.collection(16, 700)
    jaxba.save(start, folder / "clean.txt")
    done = run(folder, "solve", "clean.txt", "-o", "parts.txt", "--device", "cpu", option, "2", "--json")
    cost = reference.cost(jaxba.load(folder / "parts.txt"))
    assert json.loads(done.stdout)["cost"] == pytest.approx(cost, rel=1e-5)
    assert reference.cost(truth) - cost == pytest.approx(0.125 * reference.unknowns(start), rel=0.1)
