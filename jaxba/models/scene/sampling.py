"""Reads feature maps between their cells."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float, Int

from jaxba.arrays import Array, cast_floats, namespace, stop_gradient
from jaxba.solver.backend.fusion import small_product, unfused

# The Catmull-Rom spline: the weights of four cells, as polynomials in the fraction, highest power first.
_SPLINE = np.array([[-1, 3, -3, 1], [2, -5, 4, -1], [-1, 0, 1, 0], [0, 2, 0, 0]], np.float32) / 2


def _weights(fraction: Float[Array, "... 2"]) -> Float[Array, "... 1 16"]:
    lead = (None,) * fraction.ndim
    each = _SPLINE[0][lead]
    for coefficients in _SPLINE[1:]:
        each = each * fraction[..., None] + coefficients[lead]
    return (each[..., 1, :, None] * each[..., 0, None, :]).reshape(*fraction.shape[:-1], 1, 16)


@jax.custom_jvp
def _blended(fraction: Float[Array, "... 2"], cells: Float[Array, "... 16 channels"]) -> Float[Array, "... channels"]:
    return small_product(_weights(fraction), cells)[..., 0, :]


def _blended_jvp(primals: Any, tangents: Any) -> Any:
    """One product gives the value and both slopes, however many directions the solver asks for."""
    (fraction, cells), (shift, change) = primals, tangents
    axes = (jnp.zeros_like(fraction).at[..., i].set(1) for i in range(2))
    weights = [_weights(fraction), *(jax.jvp(_weights, (fraction,), (axis,))[1] for axis in axes)]
    value, along_x, along_y = jnp.unstack(small_product(jnp.concatenate(weights, -2), cells), axis=-2)
    tangent = 0 if isinstance(change, SymbolicZero) else (weights[0].mT * change).sum(-2)
    if not isinstance(shift, SymbolicZero):
        tangent += along_x * shift[..., :1] + along_y * shift[..., 1:]
    return value, tangent


_blended.defjvp(_blended_jvp, symbolic_zeros=True)


def bicubic(
    maps: Float[Array, "maps height width channels"], index: Int[Array, "..."], xy: Float[Array, "... 2"]
) -> Float[Array, "... channels"]:
    """The features at a place, in cells from the middle of a map's first. Beyond the map, its edge repeats.

    Unlike a bilinear one, this surface has no creases, on which a minimum would come to rest with a gradient left over.
    """
    xp, (count, height, width, channels) = namespace(maps, index, xy), maps.shape
    cell, lead = xp.floor(stop_gradient(xy)), (None,) * xy.ndim
    cells = xp.nan_to_num(cell).clip(-3, max(height, width) + 1).astype(np.int32)[..., None] + np.arange(-1, 3)[lead]
    columns, rows = cells[..., 0, :].clip(0, width - 1), cells[..., 1, :].clip(0, height - 1)
    places = (index[..., None, None].clip(0, count - 1) * height + rows[..., None]) * width + columns[..., None, :]
    values = xp.take(maps.reshape(-1, channels), unfused(places.reshape(*xy.shape[:-1], 16)), 0, mode="clip")
    if xp is np:
        return (_weights(xy - cell) @ values)[..., 0, :]
    return _blended(*cast_floats((xy - cell, values), jnp.result_type(xy, values)))
