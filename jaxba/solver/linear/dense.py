"""Forms the reduced matrix and factors it by Cholesky."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from jaxba.arrays import IN_BOUNDS, Array, is_traced
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.devices import collectives
from jaxba.solver.linear.pairs import Batch, PairTiles, SortedRows, over_pairs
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


def sum_couplings[T](
    reduced: Reduced,
    tiles: PairTiles | None,
    add_pairs: Callable[[T, Batch], T],
    add_chunks: Callable[[T, Array, Callable[[Array], Array]], T],
    total: T,
    pairs_allowed: bool = True,
) -> T:
    """Sums over E in the cheaper way: by pairs of rows, or with the two results of `coupling_chunks`."""
    coupled, by_row, by_pairs = reduced.system.coupling_factors, None, False
    flops = 2.0 * reduced.size**2 * sum(len(x) for x in reduced.inverse_pivots)
    # The product takes as long for padding as for values, and pairs do not.
    may_pair = len(coupled) == 1 and pairs_allowed
    if may_pair and (tiles or flops > tuning().pairs_from_flops or coupled[0].factor.chunks is not None):
        by_row = coupled[0].coupling(reduced.row_roots(), 2)
        if tiles:
            return over_pairs(add_pairs, total, tiles, tiles.batches, coupled[0], by_row)
        pairs = SortedRows.of(coupled[0])
        by_pairs = pairs.count < min(flops / (_FLOPS_PER_ENTRY * coupled[0].c ** 2), 2**30)
        total = over_pairs(add_pairs, total, pairs, jnp.where(by_pairs, pairs.batches, 0), coupled[0], by_row)
    chunks, coupling = coupling_chunks(reduced, by_row)
    return (
        add_chunks(total, chunks if by_row is None else jnp.where(by_pairs, 0, chunks), coupling) if chunks else total
    )


def _subtract_pairs(matrix: Float[Array, "reduced reduced"], pairs: Batch) -> Float[Array, "reduced reduced"]:
    """Twice each product, and in one order only: the matrix is made symmetric afterwards."""
    count, k, c, e = pairs.first.shape
    if k > 1:
        # A product of whole rows has e times too many entries, but takes less time than to rearrange them.
        a, b = (x.reshape(count, k, c * e) for x in (pairs.first, pairs.second))
        whole = jnp.einsum("tki,tkj->tij", a, b).reshape(count, c, e, c, e)
        products = sum(whole[:, :, i, :, i] for i in range(e))
    else:
        products = sum(pairs.first[:, 0, :, None, i] * pairs.second[:, 0, None, :, i] for i in range(e))
    places = len(matrix) * pairs.rows[:, :, None] + pairs.columns[:, None]
    return matrix.ravel().at[places].add(-2 * products, **IN_BOUNDS).reshape(matrix.shape)


def _subtract_chunks(matrix: Array, count: Array, coupling: Callable[[Array], Array]) -> Array:
    def subtract(chunk: Array, matrix: Array) -> Array:
        dense = coupling(chunk).reshape(len(matrix), -1)
        return matrix - dense @ dense.T

    # A loop would have to keep all that it reads for a derivative.
    return subtract(0, matrix) if not is_traced(count) and count == 1 else lax.fori_loop(0, count, subtract, matrix)


def matrix_before_elimination(reduced: Reduced) -> Float[Array, "reduced reduced"]:
    """This device's share of A."""
    matrix = jnp.zeros((reduced.size, reduced.size), reduced.damping.dtype)
    for factor in reduced.system.reduced_factors:
        matrix = matrix.at[factor.columns[:, :, None], factor.columns[:, None]].add(factor.reduced_blocks(None))
    return matrix


def reduced_matrix(
    reduced: Reduced, tiles: PairTiles | None = None, differentiable: bool = False
) -> Float[Array, "reduced reduced"]:
    """S, before held unknowns are taken out. A sum over pairs of rows has no reverse derivative."""
    if reduced.size > MAX_UNKNOWNS:
        raise ValueError(
            f"the dense solver takes at most {MAX_UNKNOWNS:,} reduced unknowns, not {reduced.size:,}; use pcg"
        )
    matrix = matrix_before_elimination(reduced)
    matrix = sum_couplings(reduced, tiles, _subtract_pairs, _subtract_chunks, matrix, not differentiable)
    matrix = collectives.total(matrix)
    return (matrix + matrix.T) / 2 + jnp.diag(reduced.damping)


def cholesky_inverse(reduced: Reduced, tiles: PairTiles | None = None) -> tuple[Partial, Bool[Array, ""]]:
    """Multiplication by S^-1, and whether S is positive definite. If not, its diagonal stands in."""
    diagonal = reduced.system.diagonal.reduced + reduced.damping
    return factored(reduced_matrix(reduced, tiles), diagonal, reduced.system.free.reduced)


def factored(
    matrix: Float[Array, "n n"], diagonal: Float[Array, "n"], free: Bool[Array, "n"]
) -> tuple[Partial, Bool[Array, ""]]:
    """The same for the `free` part of any matrix, which is scaled by `diagonal` first."""
    scale = jnp.where(free, lax.rsqrt(diagonal), 0)
    scaled = matrix * scale[:, None] * scale[None] + jnp.diag(~free).astype(scale.dtype)
    factor = jnp.linalg.cholesky(scaled, symmetrize_input=False)
    positive = jnp.isfinite(factor[-1, -1])
    factor = jnp.where(positive, factor, jnp.eye(len(matrix), dtype=scale.dtype))
    return Partial(_substitute, factor, scale), positive


def _substitute(factor: Float[Array, "reduced reduced"], scale: Float[Array, "reduced"], b: Array) -> Array:
    return scale * jax.scipy.linalg.cho_solve((factor, True), scale * b)
