"""Times a training step: a solve and the gradient of a pose loss with respect to the pixels."""

import argparse
import dataclasses
import functools
import importlib.util
import json
import statistics
import subprocess
from pathlib import Path

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

import jaxba
from benchmarks import ceres
from benchmarks.bal import timed
from jaxba import synthetic

FIVE_STEPS = {"max_iterations": 5, "fixed": jaxba.Fixed(intrinsics=True)}


def jax_steps(scene, **options):
    """A forward pass, and a forward and backward pass, as functions of no arguments."""

    def loss(pixels, scene):
        solve = functools.partial(jaxba.solve, **options)
        solve = jax.vmap(solve) if scene.extrinsics.ndim == 4 else solve
        result = solve(dataclasses.replace(scene, pixels=pixels))
        return (result.solution.extrinsics**2).sum(), result.cost.sum()

    scene = jax.device_put(scene)
    functions = {"forward": loss, "step": jax.value_and_grad(loss, has_aux=True)}
    return {name: functools.partial(jax.jit(f), scene.pixels, scene) for name, f in functions.items()}


def torch_step(scene):
    import torch

    import jaxba.torch

    geometry = [torch.tensor(x).float() for x in (scene.extrinsics, scene.intrinsics, scene.points)]
    tracks = torch.tensor(scene.pixels).float().requires_grad_()
    return lambda: (jaxba.torch.solve_tracks(*geometry, tracks, **FIVE_STEPS).extrinsics ** 2).sum().backward()


def theseus_steps(python, scene, folder):
    arrays = {name: getattr(scene, name) for name in ("extrinsics", "intrinsics", "points")}
    np.savez(folder / "batch.npz", tracks=scene.pixels, **arrays)
    command = [python, Path(__file__).with_name("theseus_worker.py"), folder / "batch.npz"]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step(solver):
        print(solver, file=worker.stdin, flush=True)
        return tuple(map(float, worker.stdout.readline().split()))

    return {f"Theseus {name}": functools.partial(step, name) for name in ("CholeskyDenseSolver", "CholmodSparseSolver")}


def ceres_solves(program, scene, folder):
    jaxba.save(scene, folder / "problem.txt")

    def solve(solver):
        report = ceres.run(program, folder / "problem.txt", solver)
        return report["solve_s"], report["final_cost"]

    return {f"Ceres {solver}, forward": functools.partial(solve, solver) for solver in ceres.SOLVERS}


def measure(name, ours, peers, repeats):
    """Our functions are timed here. A peer returns its own seconds and cost."""
    first = {key: timed(function) for key, function in ours.items()}
    costs = {key: function()[1] for key, function in peers.items()} | {"jaxba": float(first["forward"][1][1])}
    samples = {key: [] for key in ours | peers}
    for _ in range(repeats):  # in turns, so that all see the same drift of the machine
        for key, function in ours.items():
            samples[key] += [timed(function)[0] for _ in range(3)]
        for key, function in peers.items():
            samples[key].append(function()[0])
    seconds = {key: statistics.median(times) for key, times in samples.items()}
    peer = min(peers, key=seconds.get, default=None)
    return {"case": name, "seconds": seconds, "peer": peer, "costs": costs, "compile_seconds": first["step"][0]}


def show(rows):
    table = Table("case", "forward", "with backward", "through PyTorch", "compile", "fastest peer", "peer / jaxba")
    for row in rows:
        seconds, peer = row["seconds"], row["peer"]
        times = [f"{1e3 * seconds[key]:.1f} ms" if key in seconds else "-" for key in ("forward", "step", "torch")]
        versus = [f"{peer}: {1e3 * seconds[peer]:.0f} ms", f"{seconds[peer] / seconds['step']:.1f}x"] if peer else "--"
        table.add_row(row["case"], *times, f"{row['compile_seconds']:.0f} s", *versus)
    Console(width=170, markup=False).print(table)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {ceres.CORES} cores, float32")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bal", type=Path, help="a BAL file to solve to convergence, beside Ceres")
    parser.add_argument("--theseus-python", help="a Python that has theseus-ai")
    parser.add_argument("--cases", nargs="*", default=["batch", "unrolled", "tracks", "depth", "collection"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)

    batch = jaxba.stack([synthetic.tracks(8, 256, seed=seed)[0] for seed in range(4)])
    tracks, depth = synthetic.tracks(32, 4096)[0], synthetic.depth_maps(7, (48, 64), edges=24)[0]
    theseus = theseus_steps(options.theseus_python, batch, options.output) if options.theseus_python else {}
    cases = {
        "batch": ("4 x 8 frames x 256 points", batch, FIVE_STEPS, theseus),
        "unrolled": ("the same, unrolled", batch, FIVE_STEPS | {"gradient": jaxba.Unrolled(5)}, theseus),
        "tracks": ("32 frames x 4,096 points", tracks, FIVE_STEPS, {}),
        "depth": ("24 edges x 48x64 depths", depth, FIVE_STEPS | {"fixed": jaxba.Fixed(poses=np.arange(7) < 2)}, {}),
        "collection": ("77 images, by PCG", synthetic.collection(77, 23_000, seed=31)[0], {}, {}),
    }
    rows = []
    for case in options.cases:
        name, scene, settings, peers = cases[case]
        with_torch = case in ("batch", "tracks") and importlib.util.find_spec("torch")
        ours = jax_steps(scene, **settings) | ({"torch": torch_step(scene)} if with_torch else {})
        rows.append(measure(name, ours, peers, options.repeats))
        jax.clear_caches()
    if options.bal:
        scene, program = jaxba.load(options.bal), ceres.build(options.output)
        peers = ceres_solves(program, scene, options.output) if program else {}
        rows.append(
            measure(options.bal.name.split(".")[0], jax_steps(scene, plan=jaxba.plan(scene)), peers, options.repeats)
        )
    show(rows)
    (options.output / "training.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
