"""Where rays meet, if some of them are wrong. Vectors have their three numbers first, which NumPy is fastest with."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, add_at, dot, namespace, positive, repeat, stop_gradient

# That is every pair of up to five rays. If a third of the rays of a longer track are wrong, one pair is right 99.7%
# of the time.
_PAIRS = 10
_SAFE_STEPS, _NEWTON_STEPS = 2, 3
# The scale of the loss, over the lower quartile of the gaps between pairs: about three standard deviations.
_SCALE_PER_GAP = 8


class Rays(NamedTuple):
    centers: Float[Array, "3 rays"]
    directions: Float[Array, "3 rays"]  # of length 1
    precisions: Float[Array, "rays"]  # what turns an angle into an error, such as the focal length
    weights: Float[Array, "rays"]  # outside the loss
    point_index: Int[Array, "rays"]


def _cross(a: Float[Array, "3 ..."], b: Float[Array, "3 ..."]) -> Float[Array, "3 ..."]:
    return namespace(a, b).stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)])


def _quantile(x: Array, valid: Bool[Array, "..."], share: float, otherwise: float) -> Float[Array, ""]:
    """One of the valid entries."""
    xp, count = namespace(x, valid), valid.sum()
    ordered = xp.sort(xp.where(valid, x, np.inf), axis=None)
    return xp.where(count > 0, ordered[(share * count).astype(np.int32)], otherwise)


def _power_of_two(x: Array) -> Array:
    """The nearest one. It is constant nearby, which keeps derivatives exact."""
    xp = namespace(x)
    return xp.exp2(xp.round(xp.log2(stop_gradient(x))))


def _pairs(rays: Rays, count: int) -> tuple[Int[Array, "pairs points"], ...]:
    """Two rays of each point, as far apart in its list as is new. Where it has but one, both are that."""
    xp, active = namespace(rays), rays.weights > 0
    order = xp.argsort(xp.where(active, rays.point_index, count), stable=True)
    lengths = add_at(count, rays.point_index, active.astype(np.int32))[None]
    starts, length, number = xp.cumsum(lengths, 1) - lengths, xp.maximum(lengths, 1), np.arange(_PAIRS)[:, None]
    first = number * xp.maximum(length // (2 * _PAIRS), 1)
    second = first + 1 + ((length - 1) // 2 - 1 - number // length) % xp.maximum(length // 2, 1)
    return tuple(order.take(starts + rank % length * (lengths > 0), mode="clip") for rank in (first, second))


def _guesses(rays: Rays, count: int) -> tuple[Float[Array, "3 pairs points"], Float[Array, ""]]:
    """Where pairs of rays come nearest to each other, and the lower quartile of the errors that they have there."""
    xp, pair = namespace(rays), _pairs(rays, count)
    (center, other_center), (ray, other_ray), precisions, weights = (
        [x.take(index, -1, mode="clip") for index in pair] for x in rays[:4]
    )
    normal, baseline = _cross(ray, other_ray), other_center - center
    sine_squared, eps = dot(normal, normal), xp.finfo(ray.dtype).eps
    crossing = (sine_squared > (10 * eps) ** 2) & (weights[0] > 0) & (weights[1] > 0)
    normal = normal / xp.where(crossing, sine_squared, 1)[None]
    ranges = [dot(_cross(baseline, x), normal) for x in (other_ray, ray)]
    meet = crossing & (ranges[0] > 0) & (ranges[1] > 0)

    # Rays that do not meet in front get a point at the usual distance.
    usual = _power_of_two(_quantile(stop_gradient(ranges[0]), meet, 0.5, 1))
    near, far = (xp.where(meet, x, usual) for x in ranges)
    start, across = center + near[None] * ray, baseline + far[None] * other_ray - near[None] * ray
    near, far = (near / precisions[0]) ** 2, (far / precisions[1]) ** 2
    gap = _quantile(stop_gradient(dot(across, across) / (near + far)), meet, 0.25, 0) ** 0.5
    return start + across * (near / (near + far))[None], xp.maximum(gap, 10 * eps * rays.precisions.max())


def _errors(rays: Rays, points: Float[Array, "3 points"]) -> tuple[Array, ...]:
    """The direction of each ray's point, its inverse distance, the chord from that to the ray, and its square."""
    offsets = points.take(rays.point_index, 1, mode="clip") - rays.centers
    inverse = 1 / namespace(offsets).sqrt(positive(dot(offsets, offsets)))
    directions = offsets * inverse[None]
    chords = rays.directions - directions
    return directions, inverse, chords, dot(chords, chords)


def _costs(rays: Rays, points: Float[Array, "3 points"]) -> Float[Array, "points"]:
    losses = namespace(rays, points).log1p(_errors(rays, points)[3] * rays.precisions**2)
    return add_at(points.shape[1], rays.point_index, rays.weights * losses)


def _stepped(rays: Rays, points: Float[Array, "3 points"], newton: bool) -> Float[Array, "3 points"]:
    """One Gauss-Newton step on Cauchy's loss. With the loss's own curvature, it converges fast but only nearby."""
    xp, total = namespace(rays, points), functools.partial(add_at, points.shape[1], rays.point_index)
    directions, inverse, chords, squared = _errors(rays, points)
    slopes = 1 / (rays.precisions**-2 + squared)
    weights = rays.weights * inverse**2 * slopes
    shares = weights / positive(total(weights)).take(rays.point_index, mode="clip")
    across = chords - directions * dot(directions, chords)[None]
    pulls = [total(shares / inverse * x) for x in across]

    def taken_off(i: int, j: int) -> Float[Array, "points"]:
        return total(shares * (directions[i] * directions[j] + (2 * slopes * across[i] * across[j] if newton else 0)))

    lower = {(i, j): taken_off(i, j) for i in range(3) for j in range(i + 1)}
    diagonal = 1 + 10 * xp.finfo(points.dtype).eps
    a, b, c = (xp.stack([diagonal * (i == j) - lower[max(i, j), min(i, j)] for j in range(3)]) for i in range(3))
    adjugate = _cross(b, c), _cross(c, a), _cross(a, b)
    return points + xp.stack([dot(row, pulls) for row in adjugate]) / positive(dot(a, adjugate[0]))[None]


def intersect(rays: Rays, count: int, scale: Any, converge: bool) -> tuple[Float[Array, "count 3"], Float[Array, ""]]:
    """The points of least Cauchy loss, refined from the best of several pairs of their rays, and that loss's scale.

    By default the scale follows from how well pairs of rays agree. A point with no ray is anywhere. Only points
    that `converge` do not depend on their pair, and so change smoothly with the rays.
    """
    xp, (guesses, gap) = namespace(rays), _guesses(rays, count)
    scale = _power_of_two(_SCALE_PER_GAP * gap) if scale is None else scale
    rays = rays._replace(precisions=rays.precisions / scale)

    def better(best: tuple[Array, Array], points: Array, slack: float = 0) -> tuple[Array, Array]:
        costs = _costs(*stop_gradient((rays, points)))
        return xp.where((costs < (1 + slack) * best[1])[None], points, best[0]), xp.fmin(costs, best[1])

    def next_guess(state: Any) -> Any:
        return state[0] + 1, better(state[1], guesses[:, state[0]])

    best = repeat(_PAIRS - 1, next_guess, (1, (guesses[:, 0], _costs(*stop_gradient((rays, guesses[:, 0]))))))[1]
    best = repeat(_SAFE_STEPS, lambda best: better(best, _stepped(rays, best[0], False)), best)
    if converge:  # the last steps gain less than the cost's rounding
        slack = xp.finfo(guesses.dtype).eps ** 0.5
        best = repeat(_NEWTON_STEPS, lambda best: better(best, _stepped(rays, best[0], True), slack), best)
    return best[0].T, scale
