"""Solves seeded hard scenes beside Ceres and a float64 direct solve: eagerly, under jit, and as tracks under jit."""

import argparse
import collections
import json
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxba
from benchmarks import ceres, hard_scenes, scoring
from jaxba.models.batch import unpad

CALLS = "eager", "jit", "tracks"
JITTED = jax.jit(jaxba.solve)


def solved(scene, call, **options):
    """The result and its solution. Scenes are padded to one of two shapes, so that few programs are compiled."""
    images, points, rows = hard_scenes.capacity(scene)
    scene = hard_scenes.as_tracks(scene) if call == "tracks" else scene
    padded = jaxba.pad(scene, images=images, cameras=images, points=points, observations=rows)
    result = jax.device_get((jaxba.solve if call == "eager" else JITTED)(padded, **options))
    return result, unpad(result.solution, scene)


def compare(seed, program, path):
    kind, scene, truth = hard_scenes.hard_scene(seed)
    huber = kind == "outliers"
    options, flags = {"loss": jaxba.Huber(1.0) if huber else None}, ["cold", *["huber"] * huber]

    def by_ceres(start):
        jaxba.save(start, path)
        found = ceres.run(program, path, "sparse" if "video" in kind else "dense", *flags, threads=1)
        return found["final_cost"], scoring.bal_behind(found["parameters"], scene) > 0

    peer, peer_behind = by_ceres(scene)
    scene = jaxba.load(path)
    direct = solved(scene, "eager", linear_solver="dense", precision="float64", tolerance=1e-12, **options)[1]
    noise = scoring.pose_distance(direct.extrinsics[: len(truth)], truth) or np.inf  # pure rotation has no distances
    for call in CALLS:
        result, solution = solved(scene, call, **options)
        solution = scene.replace(
            **{x: np.float64(getattr(solution, x)) for x in ("extrinsics", "points", "intrinsics", "distortion")}
        )
        cost = scoring.scene_cost(solution, huber)
        row = {"seed": seed, "kind": kind, "call": call, "status": str(result.status), "cost": cost, "ceres": peer}
        if not np.isfinite(cost):
            yield row | {"faults": ["not finite"]}
            continue
        onwards, onwards_behind = by_ceres(solution)
        distance = scoring.pose_distance(solution.extrinsics[: len(truth)], direct.extrinsics[: len(truth)])
        faults = {
            "worse than its input": cost > scoring.scene_cost(scene, huber),
            "cost misreported": abs(result.cost / cost - 1) > 1e-3,
            f"higher{', with Ceres behind' * peer_behind}": cost > 1.001 * peer,
            f"falsely converged{', with Ceres behind' * onwards_behind}": result.converged and cost > 1.001 * onwards,
            "poses off": result.converged and distance > 0.1 * noise,
            "lower": cost < peer / 1.001,
        }
        numbers = {"iterations": int(result.iterations), "onwards": onwards, "pose_error": distance / noise}
        yield row | numbers | {"faults": [name for name, holds in faults.items() if holds]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=600)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    program = ceres.build(options.output) or parser.error("Ceres needs g++, and micromamba, conda or libceres-dev")
    seeds = range(options.first_seed, options.first_seed + options.count)
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for seed in seeds for row in compare(seed, program, Path(folder, "scene.txt"))]
    (options.output / "hard.json").write_text(json.dumps(rows, indent=1))
    for name in (*hard_scenes.KINDS, *CALLS):
        counts = collections.Counter()
        for row in (row for row in rows if name in (row["kind"], row["call"])):
            counts.update(["solves", row["status"], *row["faults"]])
        print(f"{name}: {'; '.join(f'{fault} {count}' for fault, count in counts.items())}")


if __name__ == "__main__":
    main()
