"""Points from poses and tracks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, exact_products, is_traced, positive, where, where_unmasked
from jaxba.geometry import se3, so3
from jaxba.models import inputs
from jaxba.models.batch import pad_to_standard
from jaxba.models.scene.scene import Scene
from jaxba.solver.programs.store import is_inside_jit, run_for_host


def triangulate(
    extrinsics: Float[Array, "images 3 4"],
    intrinsics: Float[Array, "*cameras 3 3"],
    tracks: Float[Array, "images points 2"],
    **options: Any,
) -> Float[Array, "points 3"]:
    """For each track, the point with the least weighted squared angle to its rays. It is differentiable.

    A track whose rays are parallel, as with one view, gives a finite point on them; one with no view gives a finite
    point too. The keywords are those of `Scene.from_tracks`. Per-axis information counts by its mean.

    Example:
        _, truth = jaxba.synthetic.tracks(images=8, points=100)
        points = jaxba.triangulate(truth.extrinsics, truth.intrinsics, truth.pixels)
        assert abs(points - truth.points).max() < 0.05
    """
    tracks = inputs.shaped("tracks", inputs.floats(tracks), ("images", "points", 2))
    scene = Scene.from_tracks(extrinsics, intrinsics, np.zeros((tracks.shape[1], 3), tracks.dtype), tracks, **options)
    poses = scene.extrinsics
    # Host poses are centred in float64, because jit may round them.
    origin = np.zeros(3, poses.dtype)
    if isinstance(poses, np.ndarray) and (registered := so3.is_near_rotation(poses[..., :3])).any():
        origin = np.median(se3.center(poses[registered]), 0)
        poses = se3.from_parts(poses[..., :3], se3.apply(poses, origin[None]))
    scene = dataclasses.replace(scene, local_extrinsics=poses, origin=None, rig=None, ticket=None, local_priors=())
    if is_traced(scene) or is_inside_jit():
        return jax.jit(_intersect)(scene) + origin[None]
    return run_for_host(_intersect, pad_to_standard(jax.device_get(scene)))[: tracks.shape[1]] + origin


@exact_products
def _intersect(scene: Scene) -> Float[Array, "points 3"]:
    dtype = jnp.result_type(scene.local_extrinsics, scene.pixels)
    mask = jnp.ones(scene.pixels.shape[:2], bool) if scene.mask is None else scene.mask
    weights = jnp.where(mask, jnp.ones((), dtype) if scene.weights is None else scene.weights, 0)
    if scene.information is not None:
        axes = scene.information if scene.information.ndim == 3 else jnp.diagonal(scene.information, 0, 2, 3)
        weights *= where(mask, axes, 0).mean(2)
    poses = where(mask.any(1), scene.local_extrinsics, jnp.eye(3, 4, dtype=dtype)[None])
    calibrations = scene.calibration.reshape(-1, scene.calibration.shape[-1])[scene.camera_index][:, None]
    harmless = np.r_[1.0, 1.0, np.zeros(calibrations.shape[-1] - 2)], np.zeros(2)
    rays = where_unmasked(mask, scene.model.unproject, (calibrations, scene.pixels), harmless)
    rays = so3.apply(poses[:, None, :, :3].mT, rays / jnp.sqrt(jnp.maximum((rays**2).sum(2, keepdims=True), 1)))
    centers = se3.center(poses)[:, None]
    size = jnp.sqrt(jnp.var(centers[:, 0], 0, where=mask.any(1)[:, None] | ~mask.any()).sum() + 1e-12)

    def nearest(weights: Float[Array, "images points"]) -> Float[Array, "points 3"]:
        total = weights.sum(0, keepdims=True)
        shares = (weights / positive(total))[..., None]
        guess = (shares * (centers + size * rays)).sum(0)
        offsets = centers - guess[None]
        right = (shares * (offsets - rays * (rays * offsets).sum(2, keepdims=True))).sum(0)
        identity = jnp.eye(3, dtype=dtype)[None]
        matrix = identity - (shares[..., None] * rays[..., None] * rays[..., None, :]).sum(0)
        parallel = jnp.linalg.det(jax.lax.stop_gradient(matrix)) < 10 * jnp.finfo(dtype).eps
        return guess + jnp.linalg.solve(where(parallel, identity, matrix), right[..., None])[..., 0]

    # Dividing by a first estimate of the distances turns offsets into angles.
    return nearest(weights / (((nearest(weights)[None] - centers) ** 2).sum(2) / size**2 + 1e-6))
