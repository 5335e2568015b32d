"""Connected parts of a problem, found on the device so that indices and masks may be traced."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import RowIndex, take
from jaxba.solver.factors.tiles import TiledFactor, TiledProblem


def _indices(factor: TiledFactor, name: str) -> list[Int[Array, "tiles"]]:
    return [factor.to_tiles(index) for slot_name, index in zip(factor.names, factor.indices) if slot_name == name]


def observers(problem: TiledProblem, name: str, labels: Int[Array, "n"]) -> Int[Array, "eliminated"]:
    """For each eliminated value, the largest label of the values of `name` that share a row with it, or -1."""
    found = jnp.full(next(len(v) for v in problem.variables.values() if v.eliminate), -1, np.int32)
    for factor in problem.factors:
        if factor.row_index and name in factor.names:
            per_tile = take(labels, _indices(factor, name)[0])
            found = jnp.maximum(found, factor.row_index.max(jnp.where(factor.active(), per_tile[:, None], -1)))
    return found


def nearest_observers(
    problem: TiledProblem, name: str, centers: Float[Array, "n 3"], points: Float[Array, "eliminated 3"]
) -> Int[Array, "eliminated"]:
    """For each point, about the nearest of the values of `name` that share a row with it, or -1."""
    found, index_mask = jnp.full(len(points), -1, np.int32), (1 << len(centers).bit_length()) - 1
    for factor in problem.factors:
        if factor.row_index and name in factor.names:
            index = _indices(factor, name)[0]
            offsets = zip(jnp.unstack(points, axis=1), jnp.unstack(take(centers, index), axis=1))
            squared = sum((factor.row_index.take(p) - c[:, None]) ** 2 for p, c in offsets)
            # Positive floats order as their bits do, so one maximum finds the least distance and carries its index.
            nearness = lax.bitcast_convert_type(abs(1 / jnp.asarray(squared, np.float32)), np.int32)
            keys = (nearness & ~index_mask) | index[:, None]
            found = jnp.maximum(found, factor.row_index.max(jnp.where(factor.active(), keys, -1)))
    return jnp.where(found >= 0, found & index_mask, -1)


def components(problem: TiledProblem, name: str, observed: Bool[Array, "n"]) -> Int[Array, "n"]:
    """Labels the values of `name` by connected part. Two are joined by a row, or by an eliminated value they share."""
    count = len(problem.variables[name])
    factors = [factor for factor in problem.factors if name in factor.names]

    def merge(carry: Any) -> Any:
        labels = merged = carry[0]
        shared = observers(problem, name, labels) if any(factor.row_index for factor in factors) else None
        for factor in factors:
            roots = jnp.stack([take(labels, index) for index in _indices(factor, name)])
            reached = roots.max(0)[:, None]
            if isinstance(factor.row_index, RowIndex):
                reached = jnp.maximum(reached, factor.row_index.take(shared))
            best = jnp.where(factor.active(), reached, -1).max(1)
            merged = merged.at[roots].max(jnp.broadcast_to(best, roots.shape))
        merged = lax.fori_loop(
            0, count.bit_length(), lambda _, parents: take(parents, parents), collectives.largest(merged)
        )
        several = jnp.where(observed, merged, count).min(initial=count) < jnp.where(observed, merged, -1).max(
            initial=-1
        )
        return merged, several & (merged != labels).any()

    return lax.while_loop(lambda carry: carry[1], merge, (jnp.arange(count, dtype=np.int32), True))[0]
