"""Reads feature maps between their cells."""

import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array, namespace, stop_gradient

# The Catmull-Rom spline: the weights of four cells, as polynomials in the fraction, highest power first.
_SPLINE = np.array([[-1, 3, -3, 1], [2, -5, 4, -1], [-1, 0, 1, 0], [0, 2, 0, 0]], np.float32) / 2


def bicubic(
    maps: Float[Array, "maps height width channels"], index: Int[Array, "..."], xy: Float[Array, "... 2"]
) -> Float[Array, "... channels"]:
    """The features at a place, in cells from the middle of a map's first. Beyond the map, its edge repeats.

    Unlike a bilinear one, this surface has no creases, on which a minimum would come to rest with a gradient left over.
    """
    xp, (count, height, width, channels) = namespace(maps, index, xy), maps.shape
    cell, lead = xp.floor(stop_gradient(xy)), (None,) * xy.ndim
    fraction, weights = (xy - cell)[..., None], _SPLINE[0][lead]
    for coefficients in _SPLINE[1:]:
        weights = weights * fraction + coefficients[lead]
    cells = xp.nan_to_num(cell).clip(-3, max(height, width) + 1).astype(np.int32)[..., None] + np.arange(-1, 3)[lead]
    columns, rows = cells[..., 0, :].clip(0, width - 1), cells[..., 1, :].clip(0, height - 1)
    places = (index[..., None, None].clip(0, count - 1) * height + rows[..., None]) * width + columns[..., None, :]
    values = xp.take(maps.reshape(-1, channels), places, 0, mode="clip")
    return ((values * weights[..., 0, None, :, None]).sum(-2) * weights[..., 1, :, None]).sum(-2)
