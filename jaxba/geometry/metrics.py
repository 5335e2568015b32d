"""Pose errors to train and evaluate with. Poses are `[..., images, 3, 4]`, camera from world, and angles are radians.

Each has a finite gradient at zero error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, exact_products, positive, safe_sqrt
from jaxba.geometry import se3, so3
from jaxba.geometry.similarity import Similarity, best_rotation


class PoseErrors(NamedTuple):
    """Errors `[..., n]`, for each image or pair of images. Angles are in radians."""

    rotation: Float[Array, "... n"]
    translation: Float[Array, "... n"]


def _length(vector: Float[Array, "... 3"]) -> Float[Array, "..."]:
    return safe_sqrt(jnp.sum(vector**2, -1))


def rotation_error(a: Float[Array, "... 3 3"], b: Float[Array, "... 3 3"]) -> Float[Array, "..."]:
    """The angle between rotations."""
    return _length(so3.log(so3.multiply(a, b.mT)))


def relative_errors(estimate: Float[Array, "... images 3 4"], truth: Float[Array, "... images 3 4"]) -> PoseErrors:
    """For each pair of images i < j, the angle between the relative rotations, and that between the directions of the
    relative translations. Neither depends on frame or scale. The second is 0 for coincident cameras."""
    i, j = np.triu_indices(estimate.shape[-3], 1)
    a, b = (se3.compose(x[..., j, :3, :], se3.inverse(x[..., i, :3, :])) for x in (estimate, truth))
    sine, cosine = _length(jnp.cross(a[..., 3], b[..., 3])), (a[..., 3] * b[..., 3]).sum(-1)
    direction = jnp.arctan2(sine, jnp.where((sine == 0) & (cosine == 0), 1, cosine))
    return PoseErrors(rotation_error(a[..., :3], b[..., :3]), direction)


@exact_products
def align(
    estimate: Float[Array, "... images 3 4"], truth: Float[Array, "... images 3 4"]
) -> Float[Array, "... images 3 4"]:
    """`estimate` after the similarity that brings its camera positions closest to those of `truth` (Umeyama).

    Where the positions leave a turn free, as on a line, the orientations decide it.
    """
    estimate, truth = estimate[..., :3, :], truth[..., :3, :]
    source, target = (x - x.mean(-2, keepdims=True) for x in map(se3.center, (estimate, truth)))
    covariance = jnp.einsum("...ni,...nj->...ij", target, source)
    size = jax.lax.stop_gradient(abs(covariance).max((-2, -1), keepdims=True))
    orientations = so3.multiply(truth[..., :3].mT, estimate[..., :3]).mean(-3)
    rotation = best_rotation(covariance / positive(size) + jnp.finfo(size.dtype).eps ** 0.5 * orientations)
    spread = (source**2).sum((-2, -1))
    scale = (rotation * covariance).sum((-2, -1)) / positive(spread)
    shift = se3.center(truth).mean(-2) - scale[..., None] * so3.apply(rotation, se3.center(estimate).mean(-2))
    return Similarity(scale, rotation, shift).for_all().move_poses(estimate)


def aligned_errors(estimate: Float[Array, "... images 3 4"], truth: Float[Array, "... images 3 4"]) -> PoseErrors:
    """For each image after `align`, the angle of its rotation error and the distance from its true position."""
    aligned, truth = align(estimate, truth), truth[..., :3, :]
    distances = _length(se3.center(aligned) - se3.center(truth))
    return PoseErrors(rotation_error(aligned[..., :3], truth[..., :3]), distances)
