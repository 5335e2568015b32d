"""The residuals of inverse depths."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.geometry import se3, so3
from jaxba.geometry.cameras import CAMERA_MODELS
from jaxba.models.gauge.anchors import REACH
from jaxba.solver.manifolds import Manifold

PINHOLE = CAMERA_MODELS["PINHOLE"]


def _lower(value: Float[Array, "1"], step: Float[Array, "1"]) -> Float[Array, "1"]:
    """A positive step moves the point away, but never as far as infinity."""
    return value - jnp.where(step <= 0, step, jnp.where(step < REACH * value, step, REACH * value))


INVERSE_DEPTH = Manifold(_lower, 1, jnp.abs, lambda value: REACH * value[0])


def in_target(target_from_host: Float[Array, "... 3 4"], *rest: Array) -> Float[Array, "... 3"]:
    """The point in the target's frame, times its inverse depth, which keeps it finite at infinity.

    The other arguments are one calibration or the host's and the target's, the inverse depth, and the measurement.
    That is the host's pixel and the target's, followed in a stereo scene by how far the target's camera is along x.
    """
    *calibrations, inverse_depth, measured = rest
    ray, shift = PINHOLE.unproject(calibrations[0], measured[..., :2]), target_from_host[..., 3]
    if measured.shape[-1] > 4:
        shift = shift - measured[..., 4:] * np.eye(3, dtype=shift.dtype)[0][(None,) * (shift.ndim - 1)]
    return so3.apply(target_from_host[..., :3], ray) + inverse_depth * shift


def image_error(point: Float[Array, "... 3"], *arguments: Array) -> Float[Array, "... 2"]:
    """Where a point of the target's frame appears, less where it was seen. The rest is as for `in_target`."""
    *_, calibration, _, measured = arguments
    return PINHOLE.project(calibration, point) - measured[..., 2:4]


def transfer(host: Array, target: Array, *rest: Array) -> Float[Array, "... 2"]:
    """Where the host's pixel lands in the target, less where it was seen."""
    return image_error(in_target(se3.compose(target, se3.inverse(host)), *rest), *rest)


def depth_in_target(host: Array, target: Array, *rest: Array) -> Float[Array, "..."]:
    return in_target(se3.compose(target, se3.inverse(host)), *rest)[..., 2]


def depth_error(inverse_depth: Float[Array, "1"], measured: Float[Array, "2"]) -> Float[Array, "1"]:
    """From a measured depth and 1 / sigma. It is the error in depth to first order, but linear in the inverse depth."""
    depth, precision = measured[:1], measured[1:]
    return (1 - inverse_depth * depth) * depth * precision
