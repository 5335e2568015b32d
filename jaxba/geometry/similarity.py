"""Changes of the world's frame and scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, is_traced, namespace
from jaxba.geometry import se3, so3

_QUADRATURE = np.polynomial.legendre.leggauss(14)


class Similarity(NamedTuple):
    """x -> scale * rotation x + shift. Its leading axes broadcast against those of what it moves."""

    scale: Float[Array, "..."]
    rotation: Float[Array, "... 3 3"]
    shift: Float[Array, "... 3"]

    def for_all(self) -> "Similarity":
        """With one more leading axis, so that each similarity moves a whole stack of values."""
        return Similarity(self.scale[..., None], self.rotation[..., None, :, :], self.shift[..., None, :])

    def move_points(self, points: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
        return self.scale[..., None] * so3.apply(self.rotation, points) + self.shift

    def move_poses(self, cam_from_world: Float[Array, "... 3 4"]) -> Float[Array, "... 3 4"]:
        # Not by way of the camera's centre, whose rounding a long lens would magnify.
        rotations = so3.multiply(cam_from_world[..., :3], self.rotation.mT)
        translations = self.scale[..., None] * cam_from_world[..., 3] - so3.apply(rotations, self.shift)
        return se3.from_parts(rotations, translations)


def translation_map(turn: Float[Array, "n 3"], growth: Float[Array, "n"]) -> Float[Array, "n 3 3"]:
    """V in Sim(3)'s exponential: the integral of e^(t growth) exp(t turn) over t from 0 to 1.

    Unlike its closed form, quadrature has no poles.
    """
    nodes, weights = np.array(_QUADRATURE, growth.dtype)[..., None]
    times = (nodes + 1) / 2
    weights = weights / 2 * namespace(growth).exp(times * growth[None])
    return (weights[..., None, None] * so3.exp(times[..., None] * turn[None])).sum(0)


def best_rotation(matrix: Float[Array, "... 3 3"]) -> Float[Array, "... 3 3"]:
    """The rotation R that maximises trace(R^T matrix)."""
    return _differentiable(matrix) if is_traced(matrix) else _by_svd(matrix)


def _by_svd(matrix: Float[Array, "... 3 3"]) -> Float[Array, "... 3 3"]:
    xp = namespace(matrix)
    u, _, vt = xp.linalg.svd(xp.nan_to_num(matrix))
    return xp.concatenate([u[..., :2], u[..., 2:] * xp.sign(xp.linalg.det(u @ vt))[..., None, None]], -1) @ vt


_differentiable = jax.custom_jvp(_by_svd)


@_differentiable.defjvp
def _best_rotation_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The SVD's own derivative fails for equal singular values, where the rotation's does not."""
    rotation = _differentiable(*primals)
    stretch, change = rotation.mT @ primals[0], rotation.mT @ tangents[0]
    twist = jnp.stack([change[..., j, k] - change[..., k, j] for j, k in ((2, 1), (0, 2), (1, 0))], -1)
    stiffness = jnp.trace(stretch, 0, -2, -1)[..., None, None] * so3.identity(stretch) - stretch
    return rotation, rotation @ so3.hat(so3.apply(jnp.nan_to_num(jnp.linalg.inv(stiffness), posinf=0, neginf=0), twist))
