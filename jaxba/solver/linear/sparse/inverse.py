"""Forms the reduced matrix in blocks, and inverts it by sparse Cholesky."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, outer, pad_rows, take
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.devices import collectives
from jaxba.solver.factors.linearized import LinearizedFactor
from jaxba.solver.linear.schur import Reduced
from jaxba.solver.linear.sparse.blocks import NOWHERE, add_blocks
from jaxba.solver.linear.sparse.clusters import Clusters, Strips
from jaxba.solver.linear.sparse.ordering import Elimination
from jaxba.solver.linear.sparse.structure import STRIP_BATCH, Structure


def _add(
    blocks: Array, pieces: list[slice], targets: Int[Array, "n k p k p"], products: Float[Array, "n k c k c"]
) -> Array:
    """`pieces` are the ranges along c of a group's p nodes. Pieces of one width are scattered together."""
    widths = [piece.stop - piece.start for piece in pieces]
    kinds = [[i for i, other in enumerate(widths) if other == width] for width in sorted(set(widths) - {0})]

    def cut(x: Array, kind: list[int], axis: int) -> Array:
        """The axis of c becomes one of the pieces and one within them."""
        if kind[-1] - kind[0] >= len(kind):
            return jnp.concatenate([cut(x, [i], axis) for i in kind], axis)
        x = lax.slice_in_dim(x, pieces[kind[0]].start, pieces[kind[-1]].stop, axis=axis)
        return x.reshape(*x.shape[:axis], len(kind), -1, *x.shape[axis + 1 :])

    for a, b in itertools.product(kinds, repeat=2):
        entries = cut(cut(products, b, 4), a, 2).transpose(0, 1, 2, 4, 5, 3, 6)
        blocks = add_blocks(blocks, targets[:, :, np.array(a)][..., np.array(b)], entries)
    return blocks


def _pieces(factor: LinearizedFactor, structure: Structure, d: int) -> list[slice]:
    """The range along c of each node of a group. A value is cut into nodes of d unknowns, and some may be empty."""
    per_value = dict(structure.nodes_per_value)
    return [
        slice(min(axes.start + i * d, axes.stop), min(axes.start + (i + 1) * d, axes.stop))
        for name, axes in factor.spans()
        for i in range(per_value.get(name, 0))
    ]


def _joined_couplings(reduced: Reduced, structure: Structure, d: int) -> tuple[Array, Array, list[slice]]:
    """E `[c, e, places]` for the rows of all coupling factors, their groups' free unknowns, and the pieces.

    A piece is as wide as it is in any of the factors.
    """
    factors = [factor for factor in reduced.system.factors if factor.number in structure.coupling_factors]
    pieces = [_pieces(factor, structure, d) for factor in factors]
    columns = itertools.zip_longest(*pieces, fillvalue=slice(0, 0))
    widths = [max(piece.stop - piece.start for piece in column) for column in columns]

    def arranged(x: Array, own: list[slice]) -> Array:
        if len(x) == sum(widths):
            return x
        cut = (x[piece] for piece in own + [slice(0, 0)] * len(widths))
        return jnp.concatenate([pad_rows(y, w - len(y)) for y, w in zip(cut, widths)])

    entries, free = [], []
    for factor, own in zip(factors, pieces):
        shape = factor.c, factor.e, factor.factor.valid.size
        found = factor.coupling(reduced.row_roots(), 0) if factor.c else jnp.zeros(0, reduced.damping.dtype)
        entries.append(arranged(found.reshape(shape), own))
        free.append(arranged(take(reduced.system.free.reduced, factor.columns).T, own).T)
    ends = list(itertools.accumulate(widths, initial=0))
    return jnp.concatenate(entries, 2), jnp.concatenate(free), list(map(slice, ends, ends[1:]))


def _subtract_couplings(blocks: Array, reduced: Reduced, structure: Structure) -> Array:
    entries, free, pieces = _joined_couplings(reduced, structure, blocks.shape[1])
    c, entries = len(entries), entries.reshape(-1, entries.shape[2])
    if structure.repeats.size:
        entries = entries.at[:, structure.repeats[1]].add(entries[:, structure.repeats[0]], mode="drop")

    def gathered(clusters: Clusters) -> Float[Array, "count k*c e*m"]:
        count, k, m = clusters.rows.shape
        e = jax.vmap(take, (0, None), 2)(entries, jnp.maximum(clusters.rows, 0)).reshape(count, k, c, -1, m)
        used = take(free, jnp.maximum(clusters.groups, 0))[..., None, None] & (clusters.rows >= 0)[:, :, None, None]
        return jnp.where(used, e, 0).reshape(count, k * c, -1)

    def subtracted(blocks: Array, targets: Array, left: Array, right: Array) -> Array:
        count, k = targets.shape[:2]
        return _add(blocks, pieces, targets, -(left @ right.mT).reshape(count, k, c, k, c))

    def subtract(blocks: Array, chunk: Any) -> tuple[Array, None]:
        return subtracted(blocks, chunk[1], *[gathered(chunk[0])] * 2), None

    def subtract_strips(cut: Strips, targets: Array, number: Array, blocks: Array) -> Array:
        pairs, targets = (lax.dynamic_slice_in_dim(x, number * STRIP_BATCH, STRIP_BATCH) for x in (cut.pairs, targets))
        both = gathered(jax.tree.map(lambda x: take(x, pairs.T.ravel()), cut.strips))
        return subtracted(blocks, targets, *jnp.split(both, 2))

    for clusters, targets in zip(structure.clusters, structure.cluster_targets):
        if isinstance(clusters, Strips):
            step = functools.partial(subtract_strips, clusters, targets)
            blocks = lax.fori_loop(np.int32(0), clusters.count // STRIP_BATCH, step, blocks)
            continue
        count, k, m = clusters.rows.shape
        chunks = min(count, -(-count * k * max(m * len(entries), k * c * c) // tuning().cluster_numbers))
        chunked = jax.tree.map(lambda x, n=chunks: _in_chunks(x, n, -1), clusters), _in_chunks(targets, chunks, NOWHERE)
        blocks = lax.scan(subtract, blocks, chunked)[0]
    return blocks


def _in_chunks(x: Int[Array, "n ..."], chunks: int, padding: int) -> Int[Array, "chunks size ..."]:
    size = -(-len(x) // chunks)
    return pad_rows(x, -len(x) % size, padding).reshape(-1, size, *x.shape[1:])


def cholesky_inverse(reduced: Reduced, structure: Structure) -> tuple[Partial, Bool[Array, ""]]:
    """Multiplication by S^-1, and whether S is positive definite. If not, its diagonal stands in."""
    system, elimination, nodes = reduced.system, structure.elimination, dict(structure.nodes_per_value)
    if not dict(system.shapes).keys() <= nodes.keys():
        raise ValueError("the plan is for a problem with other variables")
    free, d = system.free.reduced, max(-(-width // nodes[name]) for name, (_, width) in system.shapes)

    def places_of(name: str, count: int, width: int) -> Int[Array, "count*width"]:
        """Padding shares the node after the last."""
        (first, real), values = structure.spans[name], jnp.arange(count, dtype=np.int32)[:, None]
        axes = np.arange(width, dtype=np.int32)[None]
        return jnp.where(values < real, (first + nodes[name] * values) * d + axes, structure.nodes * d).ravel()

    places = jnp.concatenate([places_of(name, *shape) for name, shape in system.shapes])
    blocks = jnp.zeros((elimination.blocks, d, d), reduced.damping.dtype)
    for factor in system.reduced_factors:
        targets = structure.targets[factor.number]
        assert targets is not None
        products = jnp.where(outer(take(free, factor.columns)), factor.reduced_blocks(None), 0)
        blocks = _add(blocks, _pieces(factor, structure, d), targets[:, None, :, None], products[:, None, :, None])
    if system.coupling_factors:
        blocks = _subtract_couplings(blocks, reduced, structure)
    diagonal = jnp.ones((elimination.nodes + 1) * d, blocks.dtype).at[places].set(jnp.where(free, reduced.damping, 1))
    factors, positive = elimination.factorize(collectives.total(blocks), diagonal.reshape(-1, d))
    diagonal = system.diagonal.reduced + reduced.damping
    return Partial(_Solve(d), elimination, factors, places, free, positive, diagonal), positive


@dataclasses.dataclass(frozen=True)
class _Solve:
    d: int

    def __call__(
        self,
        elimination: Elimination,
        factors: Any,
        places: Array,
        free: Array,
        positive: Array,
        diagonal: Array,
        b: Array,
    ) -> Array:
        by_node = jnp.zeros((elimination.nodes + 1) * self.d, b.dtype).at[places].set(jnp.where(free, b, 0))
        x = elimination.substitute(factors, by_node.reshape(-1, self.d))
        return jnp.where(free, jnp.where(positive, take(x.ravel(), places), b / diagonal), 0)
