"""What users wait for: new processes and sizes that were never seen, beside the peers."""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import jaxba
from jaxba import synthetic

COMPILED = []
jax.monitoring.register_event_duration_secs_listener(
    lambda name, *_, **__: COMPILED.append(name) if name.endswith("backend_compile_duration") else None
)


def timed(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def reconstructions(solver, seed):
    """The seconds for 20 models of 8 to 60 images, with whatever has to be loaded or compiled.

    Seed 0 fills the cache, so it includes the smallest model and the largest.
    """
    import pycolmap

    from benchmarks import colmap_models

    rng, models = np.random.default_rng(seed), []
    sizes = rng.integers((8, 60), (61, 250), (20, 2))
    for images, points_per_image in sizes if seed else [(8, 60), (60, 250), *sizes[2:]]:
        scene, _ = synthetic.collection(images, points_per_image * images, model="SIMPLE_RADIAL", seed=seed)
        with tempfile.TemporaryDirectory() as folder:
            jaxba.save(scene, folder, format="colmap")
            models.append(pycolmap.Reconstruction(folder))
    adjust = jaxba.bundle_adjustment if solver == "jaxba" else pycolmap.bundle_adjustment
    seconds = sum(timed(adjust, model, colmap_models.options()) for model in models)
    return {
        "seconds": seconds,
        "compilations": len(COMPILED),
        "error": np.mean([x.compute_mean_reprojection_error() for x in models]),
    }


def _patch_graph(maps, frames, rng):
    """DPVO's: 80 patches in each frame so far, each with an edge to every other frame that the maps have."""
    hosts, (y, x) = np.repeat(np.arange(frames), 80), rng.integers(0, maps.pixels.shape[1:3], (80 * frames, 2)).T
    index, edges = np.nonzero((hosts[:, None] == maps.hosts) & (maps.targets < frames))
    known = maps.extrinsics[:frames], maps.intrinsics, maps.inverse_depths[hosts, y, x], hosts, np.c_[x, y]
    return *known, index, maps.targets[edges], maps.pixels[edges, y[index], x[index]]


def training(kind):
    """60 PyTorch steps, on tracks of changing sizes or on a patch graph that grows within each clip."""
    import torch

    import jaxba.torch

    rng, times, compiling = np.random.default_rng(0), [], 0
    maps, _ = synthetic.depth_maps(15, (24, 32), edges=15 * 14)
    for step in range(60):
        if kind == "tracks":
            scene, _ = synthetic.tracks(rng.integers(4, 13), rng.integers(100, 513), seed=step)
            arrays, solve = (scene.extrinsics, scene.intrinsics, scene.points, scene.pixels), jaxba.torch.solve_tracks
        else:
            arrays, solve = _patch_graph(maps, 4 + step % 12, rng), jaxba.torch.solve_patches
        tensors = [torch.tensor(x, dtype=torch.float32 if x.dtype.kind == "f" else None) for x in arrays]
        weights, before = torch.ones(tensors[-1].shape[:-1], requires_grad=True), len(COMPILED)
        began = time.perf_counter()
        solve(*tensors, weights=weights, max_iterations=5).extrinsics.pow(3).sum().backward()
        times.append(time.perf_counter() - began)
        compiling += len(COMPILED) > before
    return {"steps that compile": compiling, "seconds": sum(times), "median step": statistics.median(times)}


def growing_map(data):
    """A window of 10 frames on KITTI, with a map and a list of odometry priors that grow frame by frame."""
    from benchmarks.slam_peers import stereo_sequence

    whole, adjuster, priors, times = stereo_sequence(Path(data) / "slam"), jaxba.LocalAdjuster(), [], []
    poses, points = whole.extrinsics.copy(), whole.points.copy()
    motions = jaxba.se3.compose(poses[1:], jaxba.se3.inverse(poses[:-1]))
    for frame in range(1, len(poses)):
        began, rows = time.perf_counter(), whole.image_index <= frame
        priors.append(jaxba.priors.relative_pose([frame - 1], [frame], motions[[frame - 1]], sigma=0.05))
        seen, point_index = np.unique(whole.point_index[rows], return_inverse=True)
        observed = whole.image_index[rows], point_index, whole.pixels[rows]
        stereo = {"right_x": whole.right_x[rows], "baseline": whole.baseline[rows], "priors": priors}
        scene = jaxba.Scene.from_observations(poses[: frame + 1], whole.intrinsics, points[seen], *observed, **stereo)
        solved = adjuster.solve(scene, range(max(1, frame - 9), frame + 1)).solution
        poses[: frame + 1], points[seen] = solved.extrinsics, solved.points
        times.append(time.perf_counter() - began)
    return {"first frame": times[0], "slowest other": max(times[1:]), "median": statistics.median(times)}


def first_call(kind):
    """It uses nothing that version 0.1.0 lacks."""
    if kind == "solve":
        return {"seconds": timed(jaxba.solve, synthetic.collection(49, 7776)[0])}
    scene, _ = synthetic.tracks(8, 256)
    gradient = jax.grad(lambda x: (jaxba.solve(dataclasses.replace(scene, pixels=x)).solution.extrinsics ** 3).sum())
    return {"seconds": timed(lambda: jax.jit(gradient)(scene.pixels).block_until_ready())}


def many(kind, count):
    """Memory and mappings halfway and at the end, for scenes of different sizes or for different residuals."""
    rng, process, found = np.random.default_rng(0), psutil.Process(), {}
    for number in range(1, count + 1):
        if kind == "sizes":
            jaxba.solve(synthetic.collection(rng.integers(5, 60), rng.integers(50, 3000))[0], max_iterations=1)
        else:
            factor = jaxba.Factor(lambda x, k=number: x**2 - k, (jaxba.Slot("x", np.arange(1)),))
            jaxba.solve(jaxba.Problem({"x": jaxba.Variable(np.ones((1, 1)))}, (factor,)))
        if number in (count // 2, count):
            found[f"after {number}"] = (
                f"{process.memory_info().rss / 1e6:.0f} MB, {len(process.memory_maps(False))} mappings"
            )
    return found


def in_new_process(cache, function, *arguments, package=None):
    """`package` is a checkout whose jaxba is used."""
    paths = os.pathsep.join(map(str, filter(None, (package, Path(__file__).parents[1]))))
    command = [sys.executable, "-P", __file__, "--call", json.dumps([function.__name__, *arguments])]
    environment = os.environ | {"JAXBA_CACHE": str(cache), "PYTHONPATH": paths}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def _command(cache, path):
    from benchmarks.commands import process

    output = cache / f"out{path.suffix}"
    return process([sys.executable, "-m", "jaxba", "solve", path, "-o", output, "--json"], JAXBA_CACHE=str(cache))[
        "seconds"
    ]


def against_pycolmap(cache, options):
    yield "filling the cache", in_new_process(cache, reconstructions, "jaxba", 0)
    for seed in range(1, options.repeats + 1):
        ours, theirs = (in_new_process(cache, reconstructions, solver, seed) for solver in ("jaxba", "pycolmap"))
        yield (
            "20 unseen models",
            ours | {"pycolmap / jaxba": theirs["seconds"] / ours["seconds"], "its error": theirs["error"]},
        )


def against_ceres(cache, options):
    from benchmarks import ceres
    from benchmarks.commands import process

    program, path = ceres.build(options.output), cache / "in.txt"
    for images, points in ((30, 7000), (70, 25_000), (150, 90_000)):
        jaxba.save(synthetic.collection(images, points)[0], path)
        _command(cache, path)
    for file in sorted((options.data / "bal").glob("problem-*")):
        jaxba.save(scene := jaxba.load(file), path)
        times = {name: [] for name in ("jaxba", *ceres.SOLVERS)}
        for name in list(times) * options.repeats:
            theirs = [program, path, name, str(ceres.CORES), "100", cache / "parameters.bin", "cold"]
            times[name].append(
                _command(cache, path) if name == "jaxba" else process(theirs, OPENBLAS_NUM_THREADS="1")["seconds"]
            )
        ours, *others = map(statistics.median, times.values())
        yield file.name, {"observations": len(scene.pixels), "seconds": ours, "jaxba / Ceres": ours / min(others)}


def graphs(cache, options):
    for first, unseen in (("sphere2500", "parking-garage"), ("M3500", "intel")):
        times = [_command(cache, options.data / f"g2o/{name}.g2o") for name in (first, unseen, unseen)]
        yield unseen, dict(zip([f"{first} from an empty cache", "unseen", "again"], times))


def in_pytorch(cache, _):
    for kind in ("tracks", "patches"):
        yield from ((f"{kind}, {run} process", in_new_process(cache, training, kind)) for run in ("first", "second"))


def slam(cache, options):
    yield from (
        (f"KITTI, {run} process", in_new_process(cache, growing_map, str(options.data))) for run in ("first", "second")
    )


def first_calls(cache, options):
    for number, kind in enumerate(["solve", "gradient"] * options.repeats):
        row = in_new_process(cache / str(number), first_call, kind)
        if options.against:
            row["over the other checkout's"] = (
                row["seconds"] / in_new_process("off", first_call, kind, package=options.against)["seconds"]
            )
        yield f"the first {kind}", row


def level(cache, options):
    yield "sizes", in_new_process(cache, many, "sizes", 500)
    yield "residuals", in_new_process(cache, many, "residuals", options.residuals)


PARTS = {x.__name__: x for x in (against_pycolmap, against_ceres, graphs, in_pytorch, slam, first_calls, level)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a folder that holds bal/, g2o/ and slam/")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--against", type=Path, help="another checkout, whose first calls take turns with these")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--residuals", type=int, default=100)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    options, rows = parser.parse_args(), []
    if options.call:
        return print(json.dumps(globals()[options.call[0]](*options.call[1:])))
    options.output.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        with tempfile.TemporaryDirectory() as cache:
            for name, row in PARTS[part](Path(cache), options):
                rows.append({"name": name} | row)
                print(
                    f"{name}:",
                    ", ".join(f"{k} {x:.3g}" if isinstance(x, float) else f"{k} {x}" for k, x in row.items()),
                    flush=True,
                )
    (options.output / "waiting.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
