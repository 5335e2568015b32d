"""Forms the reduced matrix and factors it by Cholesky."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, add_at, take, where
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import stable_order
from jaxba.solver.factors.linearized import LinearizedFactor
from jaxba.solver.linear.schur import Reduced

# W is made dense for this many numbers at a time.
_CHUNK = 2**25
MAX_UNKNOWNS = 20_000
# S is summed from pairs of rows if that is cheaper than the product with a dense W, at this much an entry of a block.
_FLOPS_PER_ENTRY = 200


def coupling_chunks(
    reduced: Reduced, by_row: Array | None = None
) -> tuple[int, Callable[[Array], Float[Array, "reduced runs e run"]]]:
    """E, with W C^-1 W^T = E E^T, for a chunk of eliminated values at a time: how many chunks, and how to make one.

    `by_row` is the only factor's coupling, if that is at hand.
    """
    factors = reduced.system.coupling_factors
    if not factors:
        return 0, jnp.asarray

    size, width, first = reduced.size, len(reduced.inverse_pivots), factors[0].row_index
    run = first.rows if all(x.row_index.by_block and x.row_index.rows == first.rows for x in factors) else 1
    chunks = -(-first.count * width * size // _CHUNK)
    runs = -(-first.count // run // chunks)
    axis = 1 if run > 1 else 2
    whitened = [x.coupling(reduced.row_roots(), axis) if by_row is None or run > 1 else by_row for x in factors]

    def make(chunk: Array) -> Array:
        dense = jnp.zeros((size, runs, width * run), reduced.damping.dtype)
        for factor, entries in zip(factors, whitened):
            columns = factor.factor.to_tiles(factor.columns)
            if run > 1:
                places, entries = factor.row_index.index[:, None], entries.reshape(*columns.shape, -1)
            else:
                places, columns = factor.row_index.per_row()[..., None], columns[:, None]
                entries = entries.reshape(*entries.shape[:2], factor.c, width)
            dense = dense.at[columns, places - chunk * runs].add(entries, mode="drop", wrap_negative_indices=False)
        return dense.reshape(size, runs, width, run)

    return chunks, make


class _Pairs(NamedTuple):
    """The pairs of active rows that read one eliminated value. A row pairs with those of its value up to itself."""

    places: Int[Array, "places"]  # sorted by eliminated value
    partners: Int[Array, "places"]

    @classmethod
    def of(cls, factor: LinearizedFactor) -> "_Pairs":
        count = factor.row_index.count
        keys = jnp.where(factor.factor.active, factor.row_index.per_row(), count).ravel()
        order, lengths = stable_order(keys, count + 1), add_at(count + 1, keys, jnp.ones(len(keys), np.int32))
        keys, starts = take(keys, order), jnp.cumsum(lengths, dtype=np.int32) - lengths
        return cls(order, jnp.where(keys < count, jnp.arange(len(keys), dtype=np.int32) - take(starts, keys) + 1, 0))


def _subtract_pairs(matrix: Array, by_row: Array, factor: LinearizedFactor, pairs: _Pairs, wanted: Array) -> Array:
    """Takes W C^-1 W^T away one pair of rows at a time, in a time that goes with their number, whatever the graph."""
    entries = by_row.reshape(-1, factor.c * factor.e)
    columns, ends = factor.factor.to_tiles(factor.columns), jnp.cumsum(pairs.partners, dtype=np.int32)
    size = tuning().chunk_pairs

    def subtract(chunk: Array, half: Array) -> Array:
        numbers = chunk * size + jnp.arange(size, dtype=np.int32)
        later = jnp.minimum(jnp.searchsorted(ends, numbers, side="right"), len(ends) - 1)
        lag = jnp.maximum(take(ends, later) - 1 - numbers, 0)
        places = take(pairs.places, later), take(pairs.places, later - lag)
        a, b = (take(entries, place).reshape(-1, factor.c, factor.e) for place in places)
        rows, across = (take(columns, place // factor.row_index.rows) for place in places)
        products = sum(a[:, :, None, k] * b[:, None, :, k] for k in range(factor.e))
        products = where(numbers < ends[-1], where(lag == 0, products / 2, products), 0)
        return half.at[rows[:, :, None], across[:, None]].add(-products, mode="promise_in_bounds")

    half = lax.fori_loop(np.int32(0), jnp.where(wanted, -(-ends[-1] // size), 0), subtract, matrix / 2)
    return half + half.T


def reduced_matrix(reduced: Reduced) -> Float[Array, "reduced reduced"]:
    """S, before held unknowns are taken out."""
    matrix = jnp.zeros((reduced.size, reduced.size), reduced.damping.dtype)
    for factor in reduced.system.reduced_factors:
        matrix = matrix.at[factor.columns[:, :, None], factor.columns[:, None]].add(factor.reduced_blocks(None))
    coupled = reduced.system.coupling_factors
    flops = 2.0 * reduced.size**2 * sum(len(x) for x in reduced.inverse_pivots)
    by_pairs = by_row = None
    # The product takes as long for padding as for values, and pairs do not.
    if len(coupled) == 1 and (flops > tuning().pairs_from_flops or coupled[0].factor.chunks is not None):
        pairs, by_row = _Pairs.of(coupled[0]), coupled[0].coupling(reduced.row_roots(), 2)
        by_pairs = pairs.partners.sum(dtype=np.float32) < min(flops / (_FLOPS_PER_ENTRY * coupled[0].c ** 2), 2**30)
        matrix = _subtract_pairs(matrix, by_row, coupled[0], pairs, by_pairs)
    chunks, coupling = coupling_chunks(reduced, by_row)

    def subtract_chunk(chunk: Array, matrix: Array) -> Array:
        dense = coupling(chunk).reshape(reduced.size, -1)
        return matrix - dense @ dense.T

    if chunks:
        rounds = chunks if by_pairs is None else jnp.where(by_pairs, 0, chunks)
        matrix = lax.fori_loop(0, rounds, subtract_chunk, matrix)
    return collectives.total(matrix) + jnp.diag(reduced.damping)


def cholesky_inverse(reduced: Reduced) -> tuple[Partial, Bool[Array, ""]]:
    """Multiplication by S^-1, and whether S is positive definite. If not, its diagonal stands in."""
    if reduced.size > MAX_UNKNOWNS:
        raise ValueError(
            f"the dense solver takes at most {MAX_UNKNOWNS:,} reduced unknowns, not {reduced.size:,}; use pcg"
        )
    free = reduced.system.free.reduced
    scale = jnp.where(free, lax.rsqrt(reduced.system.diagonal.reduced + reduced.damping), 0)
    scaled = reduced_matrix(reduced) * scale[:, None] * scale[None] + jnp.diag(~free).astype(scale.dtype)
    factor = jnp.linalg.cholesky(scaled, symmetrize_input=False)
    positive = jnp.isfinite(factor[-1, -1])
    factor = jnp.where(positive, factor, jnp.eye(reduced.size, dtype=scale.dtype))
    return Partial(_substitute, factor, scale), positive


def _substitute(factor: Float[Array, "reduced reduced"], scale: Float[Array, "reduced"], b: Array) -> Array:
    return scale * jax.scipy.linalg.cho_solve((factor, True), scale * b)
