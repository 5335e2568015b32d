"""Forms the reduced matrix in blocks, and inverts it by sparse Cholesky."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array
from jaxba.solver.backend import tuning
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import take
from jaxba.solver.factors.recomputed import Part
from jaxba.solver.factors.row_model import RowModel, step_ranges
from jaxba.solver.linear.schur import Reduced
from jaxba.solver.linear.sparse.cholesky import Factors, add_blocks, factorize, substitute
from jaxba.solver.linear.sparse.ordering import NOWHERE, Elimination
from jaxba.solver.linear.sparse.structure import Structure


def _add(
    blocks: Array, part: Part, names: Any, targets: Int[Array, "n k slots k slots"], products: Float[Array, "n k c k c"]
) -> Array:
    spans = [axes for name, axes in zip(part.factor.names, step_ranges(part.variables)) if name in names]
    for (a, rows), (b, columns) in itertools.product(enumerate(spans), repeat=2):
        if (piece := products[:, :, rows, :, columns]).size:
            blocks = add_blocks(blocks, targets[:, :, a, :, b], piece.swapaxes(2, 3))
    return blocks


def _subtract_couplings(blocks: Array, reduced: Reduced, part: Part, structure: Structure) -> Array:
    entries = jnp.stack([x.ravel() for x in part.map(RowModel.coupling, reduced.row_roots())])
    if structure.repeats.size:
        entries = entries.at[:, structure.repeats[1]].add(entries[:, structure.repeats[0]], mode="drop")
    free = take(reduced.system.free.reduced, part.columns)

    def subtract(blocks: Array, chunk: Any) -> tuple[Array, None]:
        clusters, targets = chunk
        count, k, m = clusters.rows.shape
        e = jax.vmap(take, (0, None), 2)(entries, jnp.maximum(clusters.rows, 0)).reshape(count, k, part.c, part.e, m)
        used = take(free, jnp.maximum(clusters.groups, 0))[..., None, None] & (clusters.rows >= 0)[:, :, None, None]
        e = jnp.where(used, e, 0).reshape(count, k * part.c, -1)
        return _add(
            blocks, part, dict(structure.first_nodes), targets, -(e @ e.mT).reshape(count, k, part.c, k, part.c)
        ), None

    for clusters, targets in zip(structure.clusters, structure.cluster_targets):
        count, k, m = clusters.rows.shape
        chunks = min(count, -(-count * k * part.c * max(m * part.e, k * part.c) // tuning().cluster_numbers))
        chunked = (
            jax.tree.map(lambda x, chunks=chunks: _in_chunks(x, chunks, -1), clusters),
            _in_chunks(targets, chunks, NOWHERE),
        )
        blocks = lax.scan(subtract, blocks, chunked)[0]
    return blocks


def _in_chunks(x: Int[Array, "n ..."], chunks: int, padding: int) -> Int[Array, "chunks size ..."]:
    size = -(-len(x) // chunks)
    chunks = -(-len(x) // size)
    return jnp.pad(x, [(0, chunks * size - len(x))] + [(0, 0)] * (x.ndim - 1), constant_values=padding).reshape(
        chunks, size, *x.shape[1:]
    )


def cholesky_inverse(reduced: Reduced, structure: Structure) -> tuple[Partial, Bool[Array, ""]]:
    """Multiplication by S^-1, and whether S is positive definite. If not, its diagonal stands in."""
    system, elimination, first_nodes = reduced.system, structure.elimination, dict(structure.first_nodes)
    shapes = dict(system.shapes)
    if not shapes.keys() <= first_nodes.keys():
        raise ValueError("the plan is for a problem with other variables")
    free, d = system.free.reduced, max(width for _, width in shapes.values())
    places = jnp.concatenate(
        [
            (
                (first_nodes[name] + jnp.arange(count, dtype=np.int32))[:, None] * d
                + np.arange(width, dtype=np.int32)[None]
            ).ravel()
            for name, (count, width) in system.shapes
        ]
    )

    blocks = jnp.zeros((elimination.blocks, d, d), reduced.damping.dtype)
    for part in system.parts:
        held, targets = ~take(free, part.columns), structure.targets[part.number]
        assert targets is not None
        products = jnp.where(held[:, :, None] | held[:, None], 0, part.reduced_blocks(None))
        blocks = _add(blocks, part, first_nodes, targets[:, None, :, None], products[:, None, :, None])
        if part.e:
            blocks = _subtract_couplings(blocks, reduced, part, structure)
    diagonal = jnp.ones((elimination.nodes + 1) * d, blocks.dtype).at[places].set(jnp.where(free, reduced.damping, 1))
    factors = factorize(elimination, collectives.total(blocks), diagonal.reshape(-1, d))
    positive = jnp.stack([jnp.isfinite(x[:, :, x.shape[3] - 1]).all() for x in factors]).all()
    return Partial(
        _solve, elimination, factors, places, free, positive, system.diagonal.reduced + reduced.damping
    ), positive


def _solve(
    elimination: Elimination, factors: Factors, places: Array, free: Array, positive: Array, diagonal: Array, b: Array
) -> Array:
    d = factors[0].shape[3] // elimination.panels[0].own
    x = substitute(
        elimination, factors, jnp.zeros((elimination.nodes + 1) * d, b.dtype).at[places].set(b).reshape(-1, d)
    )
    return jnp.where(free, jnp.where(positive, take(x.ravel(), places), b / diagonal), 0)
