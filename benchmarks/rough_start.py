"""From a network's rough output to poses, against pycolmap: python -m benchmarks.rough_start FOLDER_OF_MODELS"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pycolmap

import jaxba
from benchmarks import colmap_models
from benchmarks.rough_scenes import pose_auc, predicted

MODEL = "SIMPLE_RADIAL"


def start_of(guess, **options):
    points = jaxba.triangulate(guess.extrinsics, guess.intrinsics, guess.tracks, mask=guess.visible)
    arrays = guess.extrinsics, guess.intrinsics, points, guess.tracks
    return jaxba.Scene.from_tracks(*arrays, mask=guess.visible, model=MODEL, **options)


def from_the_truth(real, guess):
    arrays = real.extrinsics, guess.true_intrinsics, guess.true_points, guess.tracks
    scene = jaxba.Scene.from_tracks(*arrays, mask=guess.inliers, model=MODEL)
    return jaxba.solve(scene, loss=jaxba.Cauchy(1.0)).solution.extrinsics


def by_pycolmap(model):
    """Cauchy loss, then filtering at 4 pixels and 1.5 degrees, and the same solve again."""
    options = colmap_models.options()
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.solver_options.function_tolerance = 1e-6
    pycolmap.bundle_adjustment(model, options)
    pycolmap.ObservationManager(model).filter_all_points3D(4.0, 1.5)
    pycolmap.bundle_adjustment(model, options)
    return np.array([model.image(i).cam_from_world().matrix() for i in sorted(model.images)])


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def measure(real, seed, folder):
    guess = predicted(real, seed)

    def ours(**options):
        return jaxba.solve_and_filter(start_of(guess, **options)).solution.extrinsics

    # pycolmap gets jaxba's points, and the time to find them is not counted for it.
    jaxba.save(start_of(guess, image_size=np.ceil(2 * guess.intrinsics[:, :2, 2])), folder, format="colmap")
    poses = {"truth": from_the_truth(real, guess), "jaxba": ours()}
    poses["depths"] = ours(measured_depths=guess.depths, depth_sigma=0.03 * abs(guess.depths), relative_depths=True)
    seconds = {"jaxba": timed(ours)[1]}
    poses["pycolmap"], seconds["pycolmap"] = timed(by_pycolmap, pycolmap.Reconstruction(folder))
    return {"auc": {name: pose_auc(x, real.extrinsics) for name, x in poses.items()}, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/rough_start.json")
    arguments, results = parser.parse_args(), {}
    pycolmap.logging.minloglevel = 3
    print("| Model | From the truth | jaxba | Worst seed, less the truth's | With depths | pycolmap | Times |")
    for path in sorted(arguments.folder.iterdir()):
        if len((real := jaxba.load(path)).extrinsics) < 8:
            continue
        with tempfile.TemporaryDirectory() as folder:
            rows = results[path.name] = [measure(real, seed, folder) for seed in arguments.seeds]
        auc = {name: np.array([row["auc"][name] for row in rows]) for name in rows[0]["auc"]}
        means = [auc[name].mean() for name in ("truth", "jaxba", "depths", "pycolmap")]
        cells = " | ".join(f"{x:.1f}" for x in [*means[:2], (auc["jaxba"] - auc["truth"]).min(), *means[2:]])
        ours, theirs = (np.mean([row["seconds"][name] for row in rows]) for name in ("jaxba", "pycolmap"))
        print(f"| {path.name} | {cells} | {ours:.2f} s, {theirs:.2f} s: {theirs / ours:.1f}x |", flush=True)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
