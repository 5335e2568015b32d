"""How a step moves a variable."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.geometry import se3, so3

# A step takes an inverse distance at most this part of the way to zero.
REACH = 0.9


@dataclasses.dataclass(frozen=True)
class Manifold:
    """The space of one variable. Jacobians are taken through `retract` at a zero step.

    Attributes:
        retract: `retract(value, step)` is the moved value.
        dof: The length of a step, or None if it has the value's shape.
        magnitude: `magnitude(value)`, `[dof]`, is the step that a relative rounding error of 1 amounts to.
            It tells the solver when the cost is down to noise. The default is 1 on each axis.
        limit: For an eliminated variable, `limit(value)` bounds the last entry of a step from above. The linear system
            respects it, so a variable whose best value is at infinity stops disturbing the others.
        unround: `unround(value)` puts a float32 value back on the manifold, once it has become float64.
    """

    retract: Callable[[Array, Array], Array]
    dof: int | None = None
    magnitude: Callable[[Array], Array] | None = None
    limit: Callable[[Array], Array] | None = None
    unround: Callable[[Array], Array] | None = None


def _turn(rotation: Float[Array, "3 3"], step: Float[Array, "3"]) -> Float[Array, "3 3"]:
    return so3.multiply(so3.exp(step), rotation)


def _pose_magnitude(pose: Float[Array, "3 4"]) -> Float[Array, "6"]:
    return jnp.concatenate([jnp.ones(3, pose.dtype), jnp.full(3, abs(pose[:, 3]).max())])


def _orthonormal(pose: Float[Array, "3 n"]) -> Float[Array, "3 n"]:
    """Rotations that are off by rounding tilt the cost along a free gauge, and steps would slide down it for ever."""
    rotation = pose[:, :3]
    flaw = so3.multiply(rotation.T, rotation) - so3.identity(rotation)
    mended = rotation - jnp.where(abs(flaw).max() < 1e-4, so3.multiply(rotation, flaw) / 2, 0)
    return jnp.concatenate([mended, pose[:, 3:]], 1)


def _lower(value: Float[Array, "1"], step: Float[Array, "1"]) -> Float[Array, "1"]:
    return value - jnp.where(step <= 0, step, jnp.where(step < REACH * value, step, REACH * value))


EUCLIDEAN = Manifold(jnp.add, magnitude=jnp.abs)
ROTATION = Manifold(_turn, 3, unround=_orthonormal)
POSE = Manifold(se3.retract, 6, _pose_magnitude, unround=_orthonormal)
INVERSE_DEPTH = Manifold(_lower, 1, jnp.abs, lambda value: REACH * value[0])
