"""The scenes of `benchmarks.suite`: public models and generated ones, all with BAL's cameras, as Ceres reads them."""

import tempfile
from pathlib import Path

import numpy as np

import jaxba
from jaxba import se3, so3, synthetic


def aerial_grid(rows, columns, points, seed=0):
    """A survey of hilly ground from 10 units above it, in which each point is in about six images."""
    rng = np.random.default_rng(seed)
    places = 3.0 * np.indices((rows, columns)).reshape(2, -1).T
    centers = np.c_[places, np.full(len(places), -10.0)] + rng.normal(0, 0.2, (len(places), 3))
    poses = se3.from_center(so3.exp(rng.normal(0, 0.1, centers.shape)), centers)
    ground = rng.uniform(0, places.max(0), (points, 2))
    ground = np.c_[ground, np.sin(ground / 4).sum(1) + rng.normal(0, 0.5, points)]
    point_index, image_index = np.nonzero((abs(ground[:, None, :2] - places[None]) < (3.1, 4.6)).all(2))
    return synthetic.observe(poses, ground, image_index, point_index, seed=seed)


# Copies and parts of one reconstruction are in the same half. The tuning half has the files that were always tuned to.
HALVES = {
    "tuning": (
        "bal/problem-21-11315-pre.txt",
        "bal/problem-49-7776-pre.txt",
        "bal/problem-93-61203-pre.txt.bz2",
        "colmap/sceaux_shared_bin",
        "nvm/sceaux.nvm",
        "colmap/amme25_rigs_bin",
        "colmap/bonsai_opencv_bin",
        "colmap/vesta_pinhole_bin",
        "bundler/Balbianello.out",
        (synthetic.collection, 60, 20_000),
        (aerial_grid, 8, 12, 12_000),
        (synthetic.sequence, 200, 10_000),
    ),
    "held-out": (
        "bal/problem-39-18060-pre.txt.bz2",
        "colmap/lund_door_txt",
        "colmap/lund_door3_radial_gtsfm_txt",
        "colmap/gsdata128_per_image_bin",
        "colmap/maupertuis_txt",
        "colmap/mc949_opencv_rigs_bin",
        "bundler/kermit.out",
        (synthetic.collection, 330, 45_000),
        (aerial_grid, 14, 20, 25_000),
        (synthetic.sequence, 450, 30_000),
    ),
}
PERTURBATIONS = 1, 4


def with_bal_cameras(scene):
    with tempfile.TemporaryDirectory() as folder:
        jaxba.save(scene, path := Path(folder, "scene.txt"), lossy=True)
        return jaxba.load(path)


def perturbed(scene, size, seed=0):
    """At a size of 1, poses, focal lengths and points move by what amounts to several pixels."""
    rng, depths, share = np.random.default_rng(seed), abs(scene.depths()), 0.002 * size
    steps = rng.normal(0, share, (len(scene.extrinsics), 6)) * np.repeat([1, np.median(depths)], 3)[None]
    nearest = np.full(len(scene.points), depths.max())
    np.minimum.at(nearest, scene.point_index, depths)
    intrinsics = scene.intrinsics.copy()
    intrinsics[:, (0, 1), (0, 1)] *= np.exp(rng.normal(0, 2.5 * share, (len(intrinsics), 1)))
    points = scene.points + rng.normal(0, share, scene.points.shape) * nearest[:, None]
    return scene.replace(extrinsics=se3.retract(scene.extrinsics, steps), intrinsics=intrinsics, points=points)


def scenes(data, half, only=""):
    """Names and scenes. A model that has no more measurements than unknowns is left out, as its best cost is zero."""
    for source in HALVES[half]:
        name = Path(source).name.split(".")[0] if isinstance(source, str) else f"{source[0].__name__}{source[1:]}"
        if only not in name:
            continue
        if not isinstance(source, str):
            yield name, source[0](*source[1:])[0]
        elif source.startswith("bal/"):
            yield name, jaxba.load(data / source)
        else:
            scene = with_bal_cameras(jaxba.load(data / source))
            if 2 * len(scene.pixels) > 9 * len(scene.extrinsics) + 3 * len(scene.points):
                yield from ((f"{name} x{size}", perturbed(scene, size)) for size in PERTURBATIONS)
