"""Points from poses and their observations."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, add_at, all_finite, cast_floats, is_traced, look_up, namespace, where, where_unmasked
from jaxba.geometry import se3, so3
from jaxba.geometry.intersection import Rays, intersect
from jaxba.models import inputs
from jaxba.models.scene.scene import Scene


def triangulate(
    extrinsics: Float[Array, "images 3 4"],
    intrinsics: Float[Array, "*cameras 3 3"],
    tracks: Float[Array, "images points 2"] | Float[Array, "observations 2"],
    *,
    image_index: Int[Array, "observations"] | None = None,
    point_index: Int[Array, "observations"] | None = None,
    point_count: int | None = None,
    scale: float | None = None,
    **options: Any,
) -> Float[Array, "points 3"]:
    """For each track, the point that most of its rays agree on. It is differentiable.

    It takes the best of ten pairs of rays, and refines it on Cauchy's loss of the angles to all. Rays that do not meet
    in front, as with one view, give a point at the scene's usual distance, and a track with no view some finite point.

    Args:
        tracks: `[images, points, 2]` or, with `image_index` and `point_index`, a list of pixels `[observations, 2]`.
        point_count: For a list. By default, one more than the largest unmasked index, which must then be concrete.
        scale: Of the loss, in pixels. By default, about three times the noise that pairs of rays show over all tracks.
        **options: As for `Scene.from_tracks`. Per-axis information counts by its mean. Stereo and measured depths
            are not used. A pixel that is NaN counts as masked.

    Example:
        _, truth = jaxba.synthetic.tracks(images=8, points=100)
        tracks = truth.pixels.copy()
        tracks[0] += 100  # wrong in one image
        points = jaxba.triangulate(truth.extrinsics, truth.intrinsics, tracks)
        assert abs(points - truth.points).max() < 0.05
    """
    if not (scale is None or is_traced(scale) or 0 < scale < np.inf):
        raise ValueError(f"scale must be positive and finite, got {scale}")
    pixels = inputs.floats(tracks)
    if image_index is None and point_index is None:
        points = np.zeros((inputs.shaped("tracks", pixels, ("images", "points", 2)).shape[1], 3), pixels.dtype)
        scene = Scene.from_tracks(extrinsics, intrinsics, points, pixels, **options)
    elif image_index is None or point_index is None or (point_count is None and is_traced(point_index)):
        raise ValueError("a list of observations needs image_index and point_index, and under jit also point_count")
    else:
        mask = options.get("mask")
        counts = True if mask is None or is_traced(mask) else np.asarray(mask, bool)
        count = np.max(np.asarray(point_index), initial=-1, where=counts) + 1 if point_count is None else point_count
        points = np.zeros((int(count), 3), pixels.dtype)
        scene = Scene.from_observations(extrinsics, intrinsics, points, image_index, point_index, pixels, **options)
    if not scene.pixels.size:
        return points
    _check_cameras(scene)

    poses, dtype = scene.extrinsics, np.result_type(scene.local_extrinsics.dtype, pixels.dtype)
    # Host poses are centred in float64, because jit may round them.
    origin = np.zeros(3, poses.dtype)
    if isinstance(poses, np.ndarray) and (registered := so3.is_near_rotation(poses[..., :3])).any():
        origin = np.median(se3.center(poses[registered]), 0)
        poses = se3.from_parts(poses[..., :3], se3.apply(poses, origin[None]))
    scene = dataclasses.replace(scene, local_extrinsics=poses, origin=None, rig=None, ticket=None, local_priors=())
    if is_traced(scene, scale):
        return jax.jit(intersected)(scene, None, scale)[0] + origin[None]
    with np.errstate(all="ignore"):
        found = intersected(cast_floats(jax.device_get(scene), np.float64), None, scale)[0]
    return np.ascontiguousarray(found + origin, np.result_type(dtype, origin.dtype))


def _check_cameras(scene: Scene) -> None:
    """The rays of a broken camera would pass for outliers."""
    if is_traced(
        scene.local_extrinsics,
        scene.rig,
        scene.calibration,
        scene.mask,
        scene.weights,
        scene.image_index,
        scene.camera_index,
    ):
        return
    poses, weights, mask = jax.device_get((scene.local_poses, scene.weights, scene.mask))
    rows = np.ones(scene.pixels.shape[:-1], bool) if mask is None else mask
    if weights is not None and not (weights[rows] >= 0).all():
        raise ValueError("weights must not be negative or NaN")
    rows = rows & (True if is_traced(scene.pixels) else np.isfinite(scene.pixels).all(-1))
    used = np.unique(np.asarray(scene.observation_indices()[0])[rows if weights is None else rows & (weights > 0)])
    calibrations = np.atleast_2d(scene.calibration)[np.asarray(scene.camera_index)]
    with np.errstate(all="ignore"):
        sound = so3.is_near_rotation(poses[..., :3]) & all_finite(poses) & all_finite(calibrations)
    if (bad := used[~sound[used]]).size:
        raise ValueError(f"image {bad[0]} needs a rotation matrix, and a finite translation and calibration")


def intersected(scene: Scene, chosen: Bool[Array, "*observations"] | None, scale: Any) -> tuple[Array, Array]:
    """The points in the scene's local frame, and the scale of the loss. `chosen` rows give just a start for a solve."""
    xp, shape = namespace(scene), scene.pixels.shape[:-1]
    weights = xp.ones(shape, scene.pixels.dtype) if scene.weights is None else scene.weights
    active = weights > 0
    for mask in (scene.mask, chosen):
        active &= True if mask is None else mask
    rows = *scene.observation_indices(), scene.pixels, weights, active, scene.information
    if xp is np and active.any():
        rows = jax.tree.map(lambda x: x[active], rows)
    else:
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), rows)
    images, points, pixels, weights, active, information = rows

    calibrations = scene.calibration.reshape(-1, scene.calibration.shape[-1])
    poses, calibrations = look_up(scene.local_poses, images), look_up(look_up(calibrations, scene.camera_index), images)
    active &= all_finite(pixels) & all_finite(calibrations) & all_finite(poses)
    harmless = np.arange(calibrations.shape[-1]) < 2, np.zeros(2)
    directions = where_unmasked(active, scene.model.unproject, (calibrations, pixels), harmless)
    active &= all_finite(directions)  # a distortion may have no inverse at a wild pixel
    poses, directions = where(active, poses, 0), where(active, directions, 0)
    directions = so3.apply(poses[..., :3].mT, directions / xp.sqrt(xp.maximum((directions**2).sum(1), 1))[:, None])
    precisions = abs(calibrations[:, 0])
    if information is not None:
        mean = (information if information.ndim == 2 else information.diagonal(0, 1, 2)).mean(1)
        active &= mean > 0
        precisions = where(active, precisions, 1) * xp.sqrt(where(active, mean, 1))
    count = len(scene.local_points)
    vectors = (xp.stack(list(x.T)) for x in (se3.center(poses), directions))
    rays = Rays(*vectors, where(active, precisions, 1), where(active, weights, 0), points.clip(0, count - 1))  # type: ignore[call-arg]
    found, scale = intersect(rays, count, scale, converge=chosen is None)
    return where(add_at(count, rays.point_index, rays.weights) > 0, found, 0), scale
