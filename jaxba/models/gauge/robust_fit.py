"""Fits a similarity to places and directions, of which some may be wild. It runs in NumPy, or under a trace."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, look_up, namespace, outer, positive, repeat, where
from jaxba.geometry import so3
from jaxba.geometry.similarity import Similarity, best_rotation

# The first fit is the best among that of all rows and this many of four rows, as scored on a sample.
_GUESSES, _SAMPLE = 63, 256


class Pairs(NamedTuple):
    is_place: Bool[Array, "... n"]  # or else a direction
    source: Float[Array, "... n 3"]
    target: Float[Array, "... n 3"]
    weights: Float[Array, "... n"]  # inverse variances

    def errors(self, fit: Similarity) -> Float[Array, "... n"]:
        moved = where(self.is_place, fit.for_all().move_points(self.source), self.source @ fit.rotation.mT)
        return self.weights * ((moved - self.target) ** 2).sum(-1)


def median(x: Float[Array, "n ..."], counts: Bool[Array, "n"]) -> Float[Array, "..."]:
    """Of the rows that count, or zero if none does."""
    xp = namespace(x, counts)
    ordered = xp.sort(xp.concatenate([where(counts, x, np.inf), xp.full((1, *x.shape[1:]), np.inf, x.dtype)]), 0)
    return xp.where(counts.any(), ordered[counts.sum() // 2], 0)


def _fit(pairs: Pairs, rescale: Array, axis: Array | None) -> Similarity:
    """By least squares. What the pairs leave open changes least. With an `axis`, it turns only about that."""
    xp, (is_place, source, target, weights) = namespace(pairs, rescale), pairs
    shares = xp.where(is_place, weights, 0)
    shares = (shares / positive(shares.sum(-1, keepdims=True)))[..., None]
    middles = [(shares * x).sum(-2, keepdims=True) for x in (source, target)]
    a, b = (where(is_place, x - middle, x) for x, middle in zip((source, target), middles))
    spreads, eps = [(shares * x**2).sum((-2, -1)) for x in (a, b)], xp.finfo(a.dtype).eps
    extended = [spread > (4 * eps) ** 2 * (middle**2).sum((-2, -1)) for spread, middle in zip(spreads, middles)]
    scale = xp.where(rescale & extended[0] & extended[1], xp.sqrt(positive(spreads[1]) / positive(spreads[0])), 1)
    factors = xp.where(is_place, xp.where(extended[0] & extended[1], scale, 0)[..., None], 1)
    covariance = (b * (weights * factors)[..., None]).mT @ a
    covariance = covariance / positive(abs(covariance).max((-2, -1), keepdims=True))
    if axis is not None:
        along = (outer(axis) / positive(axis @ axis)).astype(a.dtype)[(None,) * (covariance.ndim - 2)]
        across = so3.identity(covariance) - along
        covariance = across @ covariance @ across + 10 * along
    rotation = best_rotation(covariance + eps**0.6 * so3.identity(covariance))
    return Similarity(scale, rotation, (middles[1] - scale[..., None, None] * (middles[0] @ rotation.mT))[..., 0, :])


def _first_fit(pairs: Pairs, rescale: Array, axis: Array | None) -> Similarity:
    """One wild place, such as a GPS fix of zeros, spoils least squares beyond what reweighting can mend."""
    xp, rng = namespace(pairs, rescale), np.random.default_rng(0)
    counted = xp.cumsum(pairs.weights > 0)
    rows = xp.searchsorted(counted, counted[-1] * np.linspace(0, 1, 2 * _SAMPLE + 1, dtype=np.float32)[1::2])
    sample = jax.tree.map(lambda x: look_up(x, rows)[None], pairs)
    chosen = rng.random((_GUESSES, _SAMPLE)).argsort(1) < 4
    chosen = np.r_[np.ones((1, _SAMPLE), bool), chosen]
    fits = _fit(sample._replace(weights=xp.where(chosen, sample.weights, 0)), rescale, axis)
    best = xp.argmin(xp.nan_to_num(xp.log1p(sample.errors(fits)).sum(1), nan=np.inf))
    return jax.tree.map(lambda x: x[best], fits)


def fit_robustly(pairs: Pairs, rescale: Array, axis: Array | None = None) -> tuple[Similarity, Float[Array, "n"]]:
    """The similarity, and how far it trusts each pair."""
    xp = namespace(pairs, rescale)
    constant = pairs if xp is np else jax.lax.stop_gradient(pairs)

    def trust_in(fit: Similarity) -> Float[Array, "n"]:
        errors, counts = constant.errors(fit), constant.weights > 0
        typical = (median(errors, counts & kind) for kind in (constant.is_place, ~constant.is_place))
        return 1 / (1 + errors / (9 * xp.where(constant.is_place, *typical) + 9)) ** 2

    def reweigh(trust: Array) -> Array:
        return trust_in(_fit(constant._replace(weights=constant.weights * trust), rescale, axis))

    trust = repeat(5, reweigh, trust_in(_first_fit(constant, rescale, axis)))
    return _fit(pairs._replace(weights=pairs.weights * trust), rescale, axis), trust
