"""Times each feature through each interface, against plain BAL in the same run.

A solve is three iterations. Its cost is also given per Jacobian entry, as a multiple of plain BAL's.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxba
from benchmarks.timing import in_turns
from jaxba import se3, synthetic

SIZES = {"small": (14, 700), "large": (77, 23_000)}
INTERFACES = "eager", "jit", "grad", "vmap", "torch", "command"


def plain_style(pose, camera, point, pixel):
    local = pose[:, :3] @ point + pose[:, 3]
    xy = local[:2] / local[2]
    squared = jnp.sum(xy**2)
    return camera[0] * (1 + camera[4] * squared + camera[5] * squared**2) * xy + camera[2:4] - pixel


def features(images, points):
    """For each name, a function that gives a model and the options to solve it with."""

    def collection(**options):
        return synthetic.collection(images, points, seed=31, **options)

    def rig():
        start, truth = collection()
        sensors, frames = np.arange(images) % 7, np.arange(images) // 7
        mounts = se3.retract(np.tile(np.eye(3, 4), (7, 1, 1)), np.arange(7)[:, None] * [0, 0.02, 0, 0.3, 0.1, 0])
        poses = se3.compose(mounts[sensors], truth.extrinsics[::7][frames])
        start = synthetic.observe(poses, truth.points, start.image_index, start.point_index)[0]
        return start.replace(
            cam_from_rig=mounts, frame_index=frames, sensor_index=sensors, extrinsics=start.extrinsics[::7]
        )

    def priors():
        start, truth = collection()
        return start.replace(priors=[jaxba.priors.position(np.arange(images), se3.center(truth.extrinsics), sigma=0.1)])

    def stereo():
        start, truth = collection(model="PINHOLE")
        focal = truth.calibration[truth.image_index, 0]
        return start.replace(right_x=truth.pixels[:, 0] - focal * 0.3 / truth.depths(), baseline=0.3)

    def problem(**changes):
        whole = collection()[0].to_problem()
        return dataclasses.replace(whole, factors=(dataclasses.replace(whole.factors[0], **changes),))

    def graph():
        rng, count = np.random.default_rng(31), points // 10
        truth = se3.inverse(synthetic.loop(count, 10)[1].extrinsics)
        edges = np.concatenate([np.c_[: count - k, k:count] for k in (1, 5)])
        exact = se3.compose(se3.inverse(truth[edges[:, 0]]), truth[edges[:, 1]])
        return jaxba.PoseGraph.from_edges(None, edges, se3.retract(exact, rng.normal(0, 0.01, (len(edges), 6))))

    side = round((points / 5.5) ** 0.5)
    return {
        "plain BAL": lambda: (collection()[0], {}),
        **{
            name: lambda name=name: (collection(model=name)[0], {})
            for name in ("PINHOLE", "FULL_OPENCV", "OPENCV_FISHEYE")
        },
        "shared intrinsics": lambda: (collection(shared_camera=True)[0], {}),
        "rig": lambda: (rig(), {}),
        "Cauchy loss": lambda: (collection(outliers=0.1)[0], {"loss": jaxba.Cauchy(2.0)}),
        "position priors": lambda: (priors(), {}),
        "stereo": lambda: (stereo(), {}),
        "inverse depth": lambda: (
            synthetic.depth_maps(7, (side, side))[0],
            {"fixed": jaxba.Fixed(poses=np.arange(7) < 2)},
        ),
        "a Problem, built-in residual": lambda: (problem(), {}),
        "a Problem, plain-style residual": lambda: (problem(residual=plain_style), {}),
        "pose graph": lambda: (graph(), {}),
    }


def jacobian_entries(model):
    problem = model if isinstance(model, jaxba.Problem) else model.to_problem()
    factor, variables = problem.factors[0], [problem.variables[slot.variable] for slot in problem.factors[0].slots]
    size = 2 if isinstance(model, jaxba.Problem) else model.residuals().shape[-1]
    return int(np.prod(factor.row_shape)) * size * sum(v.width for v in variables)


def with_measured(model, measured):
    if isinstance(model, jaxba.Problem):
        return dataclasses.replace(model, factors=(dataclasses.replace(model.factors[0], data=measured),))
    return dataclasses.replace(model, **{"measurements" if isinstance(model, jaxba.PoseGraph) else "pixels": measured})


def calls(model, options):
    """The call for each interface. Under jit the indices are traced, and only a pose graph has a plan."""
    solve = functools.partial(jaxba.solve, max_iterations=3, **options)
    is_graph, is_problem = isinstance(model, jaxba.PoseGraph), isinstance(model, jaxba.Problem)
    given = jax.device_put((model, jaxba.plan(model) if is_graph else None))
    measured = given[0].factors[0].data if is_problem else given[0].measurements if is_graph else given[0].pixels

    def loss(measured, model, plan):
        solution = solve(with_measured(model, measured), plan=plan).solution
        return ((solution if is_problem else solution.to_problem()).values["poses"] ** 2).sum()

    found = {
        "eager": functools.partial(solve, model),
        "jit": functools.partial(jax.jit(loss), measured, *given),
        "grad": functools.partial(jax.jit(jax.grad(loss)), measured, *given),
        "vmap": functools.partial(jax.jit(jax.vmap(loss, (0, None, None))), jnp.stack([measured] * 2), *given),
    }
    if importlib.util.find_spec("torch"):
        import torch

        from jaxba.torch import wrap

        found["torch"] = functools.partial(wrap(loss), torch.tensor(np.asarray(measured)), *given)
    return {name: lambda call=call: jax.block_until_ready(call()) for name, call in found.items()}


def command(model, options, folder):
    """A whole `jaxba solve` process, or None for what no file holds."""
    is_graph = isinstance(model, jaxba.PoseGraph)
    if not is_graph and (not isinstance(model, jaxba.Scene) or model.priors or model.rig or model.right_x is not None):
        return None
    given, solved = (folder / (name + ".g2o" * is_graph) for name in ("given", "solved"))
    jaxba.save(model, given, format="g2o" if is_graph else "colmap")
    line = [sys.executable, "-m", "jaxba", "solve", given, "-o", solved, "--max-iterations", "3"]
    line += ["--loss", "cauchy:2"] if "loss" in options else []
    return functools.partial(subprocess.run, line, check=True, capture_output=True)


def time_solves(size, options, folder):
    makers = features(*SIZES[size])
    plain = makers["plain BAL"]()[0]
    for name in options.features or makers:
        model, settings = makers[name]()
        chosen = calls(model, settings) | {"command": command(model, settings, Path(tempfile.mkdtemp(dir=folder)))}
        chosen = {key: call for key, call in chosen.items() if call and key in options.interfaces}
        chosen["BAL"] = calls(plain, {})["eager"]
        first = {key: call() for key, call in chosen.items()}
        times = in_turns(options.repeats, **chosen)
        row = {"size": size, "feature": name} | {f"{key} ms": 1e3 * x for key, x in times.items()}
        if "eager" in times:
            row["per entry / BAL"] = times["eager"] / jacobian_entries(model) / (times["BAL"] / jacobian_entries(plain))
            row["solver"] = f"{first['eager'].linear_solver} {first['eager'].precision}"
            row["PCG steps"] = int(first["eager"].history.linear_iterations[-1])
        yield row
        if len(chosen) > 2:
            jax.clear_caches()  # a process has only so many memory mappings


def time_tools(size, options, folder):
    start, _ = synthetic.collection(*SIZES[size], seed=31)
    result = jaxba.solve(start)
    solved, tracks = result.solution, synthetic.tracks(8, len(start.pixels) // 8)[1]
    tools = {
        "whole solve": lambda: jaxba.solve(start),
        "covariance": lambda: jaxba.covariance(solved).points,
        "triangulation": lambda: jaxba.triangulate(tracks.extrinsics, tracks.intrinsics, tracks.pixels),
        "filtering": lambda: jaxba.solve_and_filter(start),
        "report": lambda: jaxba.write_report(start, result, folder / "report.html"),
    }
    undistorted = solved.replace(distortion=np.zeros(2))
    for name in ("bal", "bundler", "nvm", "colmap", "colmap-text"):
        tools[f"write {name}"] = functools.partial(
            jaxba.save, undistorted if name == "nvm" else solved, folder / name, format=name
        )
        tools[f"read {name}"] = functools.partial(jaxba.load, folder / name)
    tools = {name: lambda call=call: jax.block_until_ready(call()) for name, call in tools.items()}
    with contextlib.redirect_stdout(io.StringIO()):
        in_turns(1, **tools)
        times = in_turns(options.repeats, **tools)
    for name, seconds in times.items():
        yield {
            "size": size,
            "feature": name,
            "eager ms": 1e3 * seconds,
            "/ whole solve": seconds / times["whole solve"],
        }


def time_sparse_tracks(size, options):
    """Tracks of which 5% are visible, against the same scene as a list."""
    tracks = synthetic.tracks(*{"small": (60, 1000), "large": (200, 8000)}[size])[0]
    tracks = tracks.replace(mask=np.random.default_rng(31).random(tracks.pixels.shape[:2]) < 0.05)
    arrays = tracks.extrinsics, tracks.intrinsics, tracks.points, *np.nonzero(tracks.mask), tracks.pixels[tracks.mask]
    listed = jaxba.Scene.from_observations(*arrays, model=tracks.model, distortion=tracks.distortion)
    solves = {name: functools.partial(jaxba.solve, x, max_iterations=3) for name, x in (("a", tracks), ("b", listed))}
    in_turns(1, **solves)
    own, other = in_turns(options.repeats, **solves).values()
    yield {"size": size, "feature": "tracks, 5% visible", "eager ms": 1e3 * own, "/ the list": own / other}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--interfaces", nargs="*", choices=INTERFACES, default=INTERFACES)
    parser.add_argument(
        "--features", nargs="*", choices=features(*SIZES["small"]), help="by default all, and the tools"
    )
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            for timings in (
                time_solves(size, options, folder),
                () if options.features else time_sparse_tracks(size, options),
                () if options.features else time_tools(size, options, Path(folder)),
            ):
                for row in timings:
                    rows.append(row)
                    print(
                        ", ".join(f"{k} {x:.4g}" if isinstance(x, float) else f"{k} {x}" for k, x in row.items()),
                        flush=True,
                    )
    (options.output / "features.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
