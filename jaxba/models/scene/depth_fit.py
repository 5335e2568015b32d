"""A first scale and shift for each image's relative depths."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, add_at, look_up, namespace, positive, repeat, where

_ROUNDS = 8


def fitted(
    depths: Float[Array, "*rows"],
    measured: Float[Array, "*rows"],
    active: Bool[Array, "*rows"],
    images: Int[Array, "*rows"],
    count: int,
) -> Float[Array, "count 2"]:
    """The line, measured = scale * depth + shift, that most of each image's depths lie near.

    It starts from a ratio of geometric means, which a few points near infinity hardly move, and then weighs the rows.
    """
    xp, images = namespace(depths, measured, active, images), images.clip(0, count - 1)
    active = active & (depths > 0) & (measured > 0) & xp.isfinite(depths) & xp.isfinite(measured)
    if xp is np:  # most of a table of tracks is empty
        depths, measured, images, active = (x[active] for x in (depths, measured, images, active))
    depths, measured = where(active, depths, 1), where(active, measured, 1)
    total, evenly = functools.partial(add_at, count, images), active.astype(depths.dtype)

    def mean(x: Array, weights: Array) -> Float[Array, "count"]:
        return total(weights * x) / positive(total(weights))

    def refit(line: Any) -> Any:
        squared = (look_up(line[0], images) * depths + look_up(line[1], images) - measured) ** 2 + (
            1e-3 * measured
        ) ** 2
        weights = active / (1 + squared / look_up(8 * xp.exp(mean(xp.log(squared), evenly)), images)) ** 2
        middles = mean(depths, weights), mean(measured, weights)
        x, y = depths - look_up(middles[0], images), measured - look_up(middles[1], images)
        # Depths that hardly differ say nothing of the scale, so it is drawn to what it was.
        stiffness = (0.01 * middles[0]) ** 2
        scale = (mean(x * y, weights) + stiffness * line[0]) / positive(mean(x * x, weights) + stiffness)
        scale = xp.maximum(scale, line[0] / 2)
        return scale, middles[1] - scale * middles[0]

    scale = xp.exp(mean(xp.log(measured / depths), evenly))
    return xp.stack(repeat(_ROUNDS, refit, (scale, 0 * scale)), 1)
