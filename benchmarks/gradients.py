"""Compares default gradients under jit with float64 finite differences, and counts those that are falsely EXACT."""

import argparse
import collections
import functools
import itertools
import json
from pathlib import Path

import jax
import numpy as np

import jaxba
from benchmarks.hard_scenes import as_tracks
from jaxba import se3, synthetic

FAMILIES = "collection", "short video", "long video", "COLMAP cut", "inverse depths"
SHAPES = {"short": (40, 600, 5000), "long": (300, 3600, 21_600)}
CAMERAS = {"model": "SIMPLE_RADIAL", "perturbation": 0.3}
# A Cauchy loss this wide is least squares, so that one program serves both.
WIDE = 1e4


def colmap_cut(rng, folder):
    """Up to 12 neighbouring images of a real model, with 5% of their observations moved by 10 to 50 pixels."""
    scene = jaxba.load(rng.choice([x for x in sorted(folder.iterdir()) if is_large(x)]))
    centers = se3.center(scene.extrinsics)
    images = np.sort(np.argsort(((centers - rng.choice(centers)) ** 2).sum(1))[:12])
    rows = np.zeros(len(scene.pixels), bool)  # tracks have no place for a second view in one image
    rows[np.unique(np.c_[scene.image_index, scene.point_index], axis=0, return_index=True)[1]] = True
    rows &= np.isin(scene.image_index, images)
    points = np.sort(rng.permutation(np.flatnonzero(np.bincount(scene.point_index[rows]) >= 3))[:400])
    rows &= np.isin(scene.point_index, points)
    rows &= np.bincount(scene.image_index[rows], minlength=len(centers))[scene.image_index] >= 15
    slips = (
        (rng.random(rows.sum()) < 0.05) * rng.uniform(10, 50, rows.sum()) * np.exp(2j * np.pi * rng.random(rows.sum()))
    )
    cameras = scene.camera_index[images]
    return jaxba.Scene.from_observations(
        *(scene.extrinsics[images], scene.intrinsics.reshape(-1, 3, 3)[cameras], scene.points[points]),
        *(images.searchsorted(scene.image_index[rows]), points.searchsorted(scene.point_index[rows])),
        scene.pixels[rows] + np.c_[slips.real, slips.imag],
        model="SIMPLE_RADIAL",
        distortion=scene.distortion.reshape(-1, 1)[cameras],
    )


@functools.cache
def is_large(path):
    scene = jaxba.load(path)
    return scene.model.name == "SIMPLE_RADIAL" and len(scene.extrinsics) > 10


def case(family, seed, folder):
    """The start, the poses to compare a solution with, the loss's scale, and what is fixed."""
    rng = np.random.default_rng(seed)
    if family == "inverse depths":
        start, truth = synthetic.depth_maps(size=(12, 16), noise=0.05, seed=seed)
        return start, truth.extrinsics, (WIDE, 0.2)[seed % 2], jaxba.Fixed(poses=np.arange(7) < seed % 3)
    if family == "COLMAP cut":
        start = truth = colmap_cut(rng, folder)
    elif family == "collection":
        start, truth = synthetic.collection(rng.integers(8, 21), 600, track_length=6, seed=seed, **CAMERAS)
    else:
        frames = rng.integers(20, 41) if family == "short video" else (300, 100, 200)[seed % 3]
        start, truth = synthetic.sequence(frames, 12 * frames, track_length=6, seed=seed, **CAMERAS)
        start = start.replace(intrinsics=truth.intrinsics, distortion=truth.distortion)
    images = SHAPES["long" if family == "long video" else "short"][0]
    fixed = jaxba.Fixed(intrinsics=family == "long video" or np.full(images, family != "collection"))
    return start, truth.extrinsics, 2.0 if family == "COLMAP cut" or seed % 2 else WIDE, fixed


def padded(model):
    if isinstance(model, jaxba.DepthScene):
        return model
    images, points, rows = SHAPES["short" if len(model.extrinsics) <= 40 else "long"]
    return jaxba.pad(model, images=images, cameras=images, points=points, observations=rows)


def pose_loss(pixels, model, target, **options):
    model = type(model)(**vars(model) | {"pixels": pixels})
    result = jaxba.solve(model, **options)
    return ((se3.center(result.solution.extrinsics) - target) ** 2).sum(), result


GRADIENT = jax.jit(jax.grad(pose_loss, has_aux=True))


def error(gradient, model, target, rng, **options):
    """Relative to the gradient's length: along it, and in the mean over three random directions.

    `model` holds the solution that was differentiated, so that the differences stay in the same minimum.
    """
    options |= {"linear_solver": "dense", "precision": "float64", "tolerance": 1e-15, "max_iterations": 1000}
    length, misses = np.linalg.norm(gradient), []
    for direction in (gradient / length, *rng.normal(size=(3, *gradient.shape))):
        step = 1e-3 / abs(direction).max()
        ends = [pose_loss(model.pixels + x * direction, model, target, **options)[0] for x in (step, -step)]
        misses.append(((ends[0] - ends[1]) / (2 * step) - (gradient * direction).sum()) / length)
    return float(max(abs(misses[0]), np.sqrt(np.mean(np.square(misses[1:])))))


def measure(family, seed, form, precision, planned, folder):
    start, poses, scale, fixed = case(family, seed, folder)
    listed, model = padded(start), padded(as_tracks(start) if form == "tracks" else start)
    target = np.pad(se3.center(poses), ((0, len(model.extrinsics) - len(poses)), (0, 0)))
    options = {"loss": jaxba.Cauchy(np.float64(scale)), "fixed": fixed}
    with jax.enable_x64(precision == "float64"):
        plan = jaxba.plan(model) if planned else None
        gradient, result = jax.device_get(GRADIENT(model.pixels, model, target, plan=plan, **options))
    if form == "tracks":
        gradient = gradient[listed.image_index, listed.point_index] * listed.mask[:, None]
    values = {name: np.float64(x) for name, x in result.solution.to_problem().values.items()}
    at = type(listed)(**vars(listed.with_values(values)) | {"pixels": np.float64(listed.pixels.astype(precision))})
    return {
        **{"family": family, "seed": seed, "form": form, "precision": precision, "planned": planned},
        **{"status": str(result.gradient_status), "iterations": int(result.iterations)},
        "error": error(np.float64(gradient), at, target, np.random.default_rng(seed), **options),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="a folder of COLMAP models")
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--precisions", nargs="*", choices=["float32", "float64"], default=["float32", "float64"])
    parser.add_argument("--seeds", type=int, default=10, help="long videos take three at most")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options, rows = parser.parse_args(), []
    options.output.mkdir(parents=True, exist_ok=True)
    calls = [("observations", False), ("observations", True), ("tracks", False)]
    for family in (x for x in options.families if options.folder or x != "COLMAP cut"):
        jax.clear_caches()  # each program takes memory mappings, of which a process has only so many
        seeds = range(min(options.seeds, 3) if family == "long video" else options.seeds)
        forms = calls[:2] if family == "inverse depths" else calls
        for precision, (form, planned), seed in itertools.product(options.precisions, forms, seeds):
            rows.append(measure(family, seed, form, precision, planned, options.folder))
            print(*rows[-1].values(), flush=True)
    (options.output / "gradients.json").write_text(json.dumps(rows, indent=1))
    for family in dict.fromkeys(row["family"] for row in rows):
        chosen = [row for row in rows if row["family"] == family]
        worst = max((row["error"] for row in chosen if row["status"] == "EXACT"), default=0)
        print(f"{family}: {dict(collections.Counter(row['status'] for row in chosen))}; worst EXACT error {worst:.2%}")


if __name__ == "__main__":
    main()
