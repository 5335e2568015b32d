"""Seeded scenes that are ordinary to meet and hard to solve, with BAL's cameras."""

import numpy as np

import jaxba
from jaxba import se3, so3, synthetic

KINDS = (
    *("low parallax", "planar", "pure rotation", "far points", "outliers", "poor start"),
    *("on-axis start", "strays", "video", "video with landmarks", "long lens", "many parts"),
)
IMAGES, POINTS, FRAMES = 12, 200, 120


def capacity(scene):
    """The images, points and observations to pad a scene to."""
    return (
        (IMAGES, POINTS, IMAGES * POINTS) if len(scene.extrinsics) <= IMAGES else (FRAMES, 15 * FRAMES + 3, 95 * FRAMES)
    )


def as_tracks(scene):
    rows, shape = (scene.image_index, scene.point_index), (len(scene.extrinsics), len(scene.points))
    pixels, mask = np.zeros((*shape, 2)), np.zeros(shape, bool)
    pixels[rows], mask[rows] = scene.pixels, True
    return scene.replace(image_index=None, pixels=pixels, mask=mask)


def joined(scenes):
    """One scene with each of these as a part."""
    arrays = {
        x: [getattr(s, x) for s in scenes] for x in ("extrinsics", "intrinsics", "points", "pixels", "distortion")
    }
    for index, table in (("image_index", "extrinsics"), ("point_index", "points")):
        starts = np.cumsum([0, *map(len, arrays[table])])
        arrays[index] = [getattr(scene, index) + start for scene, start in zip(scenes, starts)]
    return jaxba.Scene.from_observations(**{name: np.concatenate(x) for name, x in arrays.items()}, model="RADIAL")


def _cluster(rng, kind, images, count, **options):
    """Cameras look at points from about 10 units away. Each sees about 70% of them."""
    baseline = {"low parallax": 10 ** rng.uniform(-1.5, -0.5), "pure rotation": 0}.get(kind, 2)
    centers, points = rng.normal(0, baseline, (images, 3)) * (1, 1, 0.3), rng.uniform(-3, 3, (count, 3))
    turns = rng.normal(0, 0.1, (images, 3)) + np.cross((0, 0, 0.1), centers)
    points[:, 2] = 10 + (0.4 * points[:, 0] if kind == "planar" else points[:, 2])
    if kind == "far points":
        points[: count // 3] *= 10 ** rng.uniform(1, 6, (count // 3, 1))
    seen = (rng.random((count, images)) < 0.7) | (rng.random((count, images)).argsort(1) < 3)
    return synthetic.observe(se3.from_center(so3.exp(turns), centers), points, *np.nonzero(seen)[::-1], **options)


def _on_axes(rng, start):
    """Each point starts straight ahead of the last image that sees it, to within anything from rounding to 1%."""
    hosts = np.zeros(len(start.points), int)
    np.maximum.at(hosts, start.point_index, start.image_index)
    ahead = 10 * (np.array([0, 0, 1]) + rng.normal(0, 10 ** rng.uniform(-16, -2), start.points.shape))
    return start.replace(points=se3.apply(se3.inverse(start.extrinsics)[hosts], ahead))


def _with_strays(rng, truth):
    """Two more cameras, 100 to a million times farther off, that share 30 distant points with the others."""
    distance, images, count = 10 ** rng.uniform(3, 7), len(truth.extrinsics), len(truth.points)
    poses = se3.from_center(so3.exp(rng.normal(0, 0.05, (2, 3))), distance * rng.normal((0, 0, 1), 0.15, (2, 3)))
    points = distance * rng.uniform((-0.4, -0.4, 1.8), (0.4, 0.4, 2.4), (30, 3))
    more = np.indices((images + 2, 30)).reshape(2, -1) + np.array([[0], [count]])
    indices = np.concatenate([[truth.image_index, truth.point_index], more], 1)
    return synthetic.observe(
        np.r_[truth.extrinsics, poses], np.r_[truth.points, points], *indices, seed=rng.integers(2**31)
    )


def _video(rng, landmarks, seed):
    """It has drifted slowly, as odometry leaves it. The landmarks are far away, and every frame sees them."""
    truth = synthetic.sequence(FRAMES, 15 * FRAMES, track_length=6, seed=seed)[1]
    points = np.r_[truth.points, FRAMES * rng.normal((0.5, 0, 10), 0.5, (landmarks, 3))]
    more = np.indices((FRAMES, landmarks)).reshape(2, -1) + np.array([[0], [len(truth.points)]])
    indices = np.concatenate([[truth.image_index, truth.point_index], more], 1)
    start, truth = synthetic.observe(truth.extrinsics, points, *indices, perturbation=0.2, seed=seed)
    drift = rng.normal(0, 0.002, (FRAMES, 3)).cumsum(0).cumsum(0)
    poses = se3.from_center(start.extrinsics[..., :3], se3.center(start.extrinsics) + drift)
    points = start.points + drift[np.clip(start.points[:, 0].round().astype(int), 0, FRAMES - 1)]
    return start.replace(extrinsics=poses, points=points), truth


def _through_long_lenses(rng, truth):
    """The cameras back away by a factor of 10 to 500, and zoom in as much. The start is a few pixels off."""
    zoom, middle = 10 ** rng.uniform(1, 2.7), np.array([0, 0, 10])
    poses, intrinsics = truth.extrinsics.copy(), truth.intrinsics * [[zoom, 1, 1], [1, zoom, 1], [1, 1, 1]]
    poses[:, :, 3] = se3.apply(poses, middle[None]) * (1, 1, zoom)
    far = truth.replace(extrinsics=poses, intrinsics=intrinsics, points=truth.points - middle, distortion=None)
    truth = far.replace(pixels=far.pixels + far.residuals() + rng.normal(0, 0.5, far.pixels.shape))
    poses = se3.retract(poses, rng.normal(0, [0.004 / zoom] * 3 + [0.04] * 3, (len(poses), 6)))
    return truth.replace(extrinsics=poses, points=truth.points + rng.normal(0, 0.04, truth.points.shape)), truth


def _elsewhere(rng, scene):
    """At another scale, and up to 300 of its sizes from the origin."""
    scale, shift = 10 ** rng.uniform(-2, 2), rng.normal(0, 10 ** rng.uniform(0, 3), 3)
    poses = se3.from_center(scene.extrinsics[..., :3], scale * (se3.center(scene.extrinsics) + shift))
    return scene.replace(extrinsics=poses, points=scale * (scene.points + shift))


def hard_scene(seed):
    """Its kind, its start, and the true poses of its first images: those of one part, with no strays."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    if "video" in kind:
        start, truth = _video(rng, 3 * (kind != "video"), seed)
        return kind, start, truth.extrinsics
    if kind == "many parts":
        parts = [_cluster(rng, kind, 4, 60, seed=3 * seed + i) for i in range(3)]
        return kind, joined([parts[0][0], *(_elsewhere(rng, start) for start, _ in parts[1:])]), parts[0][1].extrinsics
    images, count = rng.integers(4, IMAGES + 1), rng.integers(60, POINTS + 1)
    if kind == "strays":
        images, count = max(images - 2, 6), min(count, POINTS - 30)
    options = {"outliers": rng.uniform(0.05, 0.25)} if kind == "outliers" else {}
    options |= {"perturbation": rng.uniform(5, 15)} if kind == "poor start" else {}
    start, truth = _cluster(rng, kind, images, count, seed=seed, **options)
    if kind == "on-axis start":
        start = _on_axes(rng, start)
    elif kind == "strays":
        start, truth = _with_strays(rng, truth)
    elif kind == "long lens":
        start, truth = _through_long_lenses(rng, truth)
    return kind, start, truth.extrinsics[:images]
