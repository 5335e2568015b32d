"""Chains against Ceres, pose graphs against g2o and GTSAM, and local windows against GTSAM.

python -m benchmarks.slam DATA, where DATA holds g2o/ and slam/.
"""

import argparse
import itertools
import json
from functools import partial
from pathlib import Path

import numpy as np

import jaxba
from benchmarks import bal, ceres, slam_peers
from benchmarks.timing import in_turns

GRAPHS = "intel", "M3500", "parking-garage", "sphere2500", "torus3D"


def iterations_to(costs, target, most):
    return next((k for k, cost in enumerate(itertools.islice(costs, most), 1) if cost <= target), None)


def chains(arguments):
    program, rows = ceres.build(arguments.output), []
    for images, length in ((800, 4), (1500, 4), (800, 10)):
        scene, _ = jaxba.synthetic.sequence(images, 200 * images // length, track_length=length, seed=1)
        name = f"{images} images, tracks of {length}"
        rows.append(bal.measure(name, scene, program, arguments.output, arguments.repeats, 1e-4, ["sparse"]))
    bal.show(rows)
    return rows


def graph_row(path, repeats):
    graph = jaxba.load(path)
    result, plan = jaxba.solve(graph), jaxba.plan(graph)
    needed = iterations_to(result.history.cost[1:], 1.001 * result.cost, 100)
    calls = {"jaxba": partial(jaxba.solve, graph, max_iterations=needed)}
    calls["planned"] = partial(calls["jaxba"], plan=plan)
    calls["planned"]()  # which compiles for the exact sizes
    for algorithm in ("GaussNewton", "Levenberg"):
        peer = slam_peers.G2o(path, algorithm)
        # In 3D a step of g2o's takes several of GTSAM's, so it cannot win with many.
        if count := iterations_to(
            peer.costs(), 2.002 * result.cost, 6 if len(graph.poses) > 2000 and graph.poses.ndim == 3 else 30
        ):
            calls[f"g2o {algorithm}"] = partial(peer.run, iterations=count), peer.make
    for algorithm, chordal in itertools.product(("GaussNewton", "LevenbergMarquardt"), {False, slam_peers.is_3d(path)}):
        peer = slam_peers.Gtsam(path, algorithm, chordal)
        costs = list(itertools.islice(peer.costs(), 8))
        # GTSAM's cost differs a little from g2o's, so it is timed to within 0.1% of its own lowest.
        if min(costs) < 2.04 * result.cost:
            count = iterations_to(costs, 1.001 * min(costs), 8)
            calls[f"GTSAM {algorithm}{' chordal' * chordal}"] = partial(peer.run, iterations=count), peer.make
    return in_turns(repeats, **calls)


def graphs(arguments):
    rows, ratios = {}, []
    print("| Graph | jaxba | With a plan | Fastest peer | Ratio | With a plan | Against Levenberg-Marquardt |")
    for name in GRAPHS:
        rows[name] = times = graph_row(arguments.data / f"g2o/{name}.g2o", arguments.repeats)
        peers = {peer: seconds for peer, seconds in times.items() if peer.startswith(("g2o", "GTSAM"))}
        fastest, damped = min(peers, key=peers.get), min(t for peer, t in peers.items() if "Levenberg" in peer)
        ratios.append([peers[fastest] / times["jaxba"], peers[fastest] / times["planned"], damped / times["jaxba"]])
        cells = [f"{1e3 * times[key]:.0f} ms" for key in ("jaxba", "planned")] + [
            f"{fastest}, {1e3 * peers[fastest]:.0f} ms"
        ]
        print(f"| {name} | {' | '.join(cells + [f'{x:.1f}x' for x in ratios[-1]])} |", flush=True)
    print(f"| Geometric mean | | | | {' | '.join(f'{x:.1f}x' for x in np.exp(np.log(ratios).mean(0)))} |")
    return rows


def windows(arguments):
    scene, rows = slam_peers.stereo_sequence(arguments.data / "slam"), {}
    adjuster = jaxba.LocalAdjuster()
    for last in range(2, len(scene.extrinsics)):  # which brings it to the sizes that a whole pass needs
        adjuster.solve(scene, np.arange(max(1, last - 9), last + 1))
    for first in (10, 35, 60):
        window = np.arange(first, first + 10)
        result, make = adjuster.solve(scene, window), slam_peers.gtsam_window(scene, window)
        (peer := make()).optimize()
        times = in_turns(
            arguments.repeats, jaxba=partial(adjuster.solve, scene, window), gtsam=lambda make=make: make().optimize()
        )
        rows[first] = times | {"cost_share": float(result.cost / peer.error())}
        print(
            f"from frame {first}: {1e3 * times['jaxba']:.0f} ms, {times['gtsam'] / times['jaxba']:.1f}x GTSAM,",
            end=" ",
        )
        print(f"cost / GTSAM's {rows[first]['cost_share']:.6f}")
    return rows


def main():
    parts = {part.__name__: part for part in (chains, graphs, windows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in [arguments.only] if arguments.only else parts:
        (arguments.output / f"{name}.json").write_text(json.dumps(parts[name](arguments), indent=1))


if __name__ == "__main__":
    main()
