"""Times jaxba against Ceres' fastest linear solver, each to within 0.1% of the best cost."""

import argparse
import functools
import json
import statistics
import time
from pathlib import Path

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

import jaxba
from benchmarks import ceres, scoring

GENERATED = {
    "collection": lambda: jaxba.synthetic.collection(200, 92_000),
    "sequence": lambda: jaxba.synthetic.sequence(200, 10_000),
    "medium": lambda: jaxba.synthetic.collection(1500, 112_000),
    "large": lambda: jaxba.synthetic.collection(1500, 1_120_000),
    "small": lambda: jaxba.synthetic.collection(8, 300),
}


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return time.perf_counter() - began, result


def first_within(trace, target):
    return next((seconds for _, seconds, cost, _ in trace if cost <= target), np.inf)


def _under_jit(solve, scene, is_done, iterations):
    """A call that takes as few steps as it needs, from `iterations` on, with the indices traced. None if 100 fail."""
    scene = jax.device_put(scene)
    while iterations <= 100:
        call = functools.partial(jax.jit(functools.partial(solve, max_iterations=iterations)), scene)
        if is_done(call().solution):
            return call
        iterations += 1 + iterations // 8
    return None


def measure(
    name, scene, program, folder, repeats, within=1e-3, solvers=ceres.SOLVERS, huber=False, jit=False, **options
):
    solve = functools.partial(jaxba.solve, loss=jaxba.Huber(1.0) if huber else None, **options)
    score, path = functools.partial(scoring.scene_cost, huber=huber), folder / "problem.txt"
    jaxba.save(scene, path)
    scene = jaxba.load(path)
    first_call, result = timed(solve, scene)
    cost, flags = score(result.solution), ["huber"] * huber
    if len(scene.extrinsics) > 1000 and solvers == ceres.SOLVERS:
        solvers = ["iterative"]  # the others take minutes an iteration
    peers = {solver: [ceres.run(program, path, solver, *flags)] for solver in solvers} if program else {}
    peer_cost = min((scoring.bal_cost(runs[0]["parameters"], scene, huber) for runs in peers.values()), default=np.inf)
    target = (1 + within) * min(cost, peer_cost)
    # A solver that takes twice as long as the fastest will not overtake it in a repeat.
    first_times = {solver: first_within(runs[0]["trace"], target) for solver, runs in peers.items()}
    contenders = [solver for solver, seconds in first_times.items() if seconds < 2 * min(first_times.values())]

    # A call that stops after k iterations includes the sorting, the layout and the way back to the caller's frame.
    curve, needed = [], None
    for k in range(int(result.iterations) + 1):
        seconds, partial = timed(solve, scene, max_iterations=k)
        curve.append((seconds, score(partial.solution)))
        needed = k if needed is None and curve[-1][1] <= target else needed
        if needed is not None and k >= 2 * needed + 10:
            break
    jitted = (
        jit and needed is not None and _under_jit(solve, scene, lambda x: score(jax.device_get(x)) <= target, needed)
    )

    ours, whole, traced = [], [], []
    for _ in range(repeats):  # in turns, so that both see the same drift of the machine
        ours.append(np.inf if needed is None else timed(solve, scene, max_iterations=needed)[0])
        whole.append(timed(solve, scene)[0])
        traced.append(timed(jitted)[0] if jitted else np.inf)
        for solver in contenders:
            peers[solver].append(ceres.run(program, path, solver, *flags))
    path.unlink()

    row = {
        "problem": name,
        "observations": len(scene.pixels),
        "seconds": statistics.median(ours),
        "whole_seconds": statistics.median(whole),
        "compile_seconds": first_call - statistics.median(whole),
        "cost": cost,
        "curve": curve,
        **{key: str(getattr(result, key)) for key in ("status", "iterations", "linear_solver", "precision", "device")},
    }
    if peers:
        times = {
            solver: statistics.median(first_within(r["trace"], target) for r in runs) for solver, runs in peers.items()
        }
        fastest = min(times, key=times.get)
        whole_times = [
            statistics.median(r["solve_s"] for r in peers[solver]) for solver in peers if times[solver] < np.inf
        ]
        row |= {
            "ceres_solver": fastest,
            "ceres_seconds": times[fastest],
            "ceres_cost": peer_cost,
            "ceres_curve": [entry[1:3] for entry in peers[fastest][-1]["trace"]],
            "ratio": times[fastest] / row["seconds"],
            "whole_ratio": min(whole_times, default=np.inf) / row["whole_seconds"],
        }
        row |= {"jit_ratio": times[fastest] / statistics.median(traced)} if jit else {}
    return row


def show(rows):
    table = Table("problem", "observations", "jaxba", "Ceres", "ratio", "to own stop", "compile", "cost / Ceres'")
    for row in rows:
        peer = ["-"] * 4
        if "ratio" in row:
            peer = [f"{1e3 * row['ceres_seconds']:.0f} ms ({row['ceres_solver']})", f"{row['ratio']:.1f}x"]
            peer += [f"{row['whole_ratio']:.1f}x", f"{row['cost'] / row['ceres_cost']:.6f}"]
        ours = row["problem"], f"{row['observations']:,}", f"{1e3 * row['seconds']:.0f} ms"
        table.add_row(*ours, *peer[:3], f"{row['compile_seconds']:.1f} s", peer[3])
    Console(width=140, markup=False).print(table)
    if all("ratio" in row for row in rows):
        means = [np.exp(np.mean(np.log([row[key] for row in rows]))) for key in ("ratio", "whole_ratio")]
        print("Geometric mean: {:.1f}x, and {:.1f}x with each running to its own stop".format(*means))
    print(f"JAX {jax.__version__} on {rows[0]['device']}, {ceres.CORES} cores")


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((3.4 * len(rows), 3), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows):
        best = min(row["cost"], row.get("ceres_cost", np.inf))
        for label, key in (("jaxba", "curve"), (f"Ceres, {row.get('ceres_solver')}", "ceres_curve")):
            if key in row:
                seconds, costs = np.transpose(row[key])
                axes.semilogy(seconds, np.maximum(costs / best - 1, 1e-6), ".-", label=label)
        axes.axhline(1e-3, color="gray", linestyle=":")
        axes.set(xlabel="seconds", ylabel="cost above the best, relative")
        axes.set_title(row["problem"], parse_math=False)
        axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="a folder of BAL files")
    parser.add_argument("--generated", nargs="*", choices=GENERATED, default=["collection"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--no-ceres", action="store_true")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    program = None if options.no_ceres else ceres.build(options.output)
    if not program:
        print("Timing jaxba alone. Ceres needs g++, and micromamba, conda or Debian's libceres-dev.")

    rows, timing = [], functools.partial(measure, program=program, folder=options.output, repeats=options.repeats)
    for path in sorted(options.folder.glob("*.txt*")) if options.folder else []:
        scene = jaxba.load(path)
        if 2 * len(scene.pixels) <= 9 * len(scene.extrinsics) + 3 * len(scene.points):
            print(f"Skipping {path.name}: it is underdetermined, so its best cost is zero")
            continue
        rows.append(timing(path.name.split(".")[0], scene, precision=options.precision))
    rows += [timing(name, GENERATED[name]()[0], precision=options.precision) for name in options.generated]
    if not rows:
        parser.error("there is nothing to time")
    show(rows)
    (options.output / "bal.json").write_text(json.dumps(rows, indent=1))
    plot(rows, options.output / "bal.png")
    print(f"Wrote bal.json and bal.png in {options.output}")


if __name__ == "__main__":
    main()
