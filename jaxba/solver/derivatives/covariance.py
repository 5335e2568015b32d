"""Blocks of the inverse of the Gauss-Newton Hessian, through the Schur complement."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import IN_BOUNDS, Array, outer
from jaxba.solver.factors.linearize import linearize
from jaxba.solver.factors.tiles import TiledProblem, offsets
from jaxba.solver.factors.vectors import Vector, from_vector
from jaxba.solver.linear import dense
from jaxba.solver.linear.pairs import Batch, PairTiles
from jaxba.solver.linear.schur import Reduced, eliminate

# Scaled by its diagonal, a variance beyond this is nothing but rounding.
_UNDETERMINED = 1e13


class Marginals(NamedTuple):
    blocks: dict[str, Float[Array, "n dof dof"]]  # zero along held axes, and infinite for an undetermined value
    reduced: Float[Array, "reduced+1 reduced+1"]  # the last row and column are zeros
    places: dict[str, Int[Array, "n dof"]]  # in that matrix, with -1 for the axes that are not solved for
    determined: Bool[Array, ""]  # false if the reduced matrix is singular, and nothing here holds


def marginals(problem: TiledProblem, tiles: PairTiles | None) -> Marginals:
    system = linearize(problem, problem.values)
    reduced = eliminate(system, jax.tree.map(jnp.zeros_like, system.diagonal), freeze=True)
    inverse, determined = jnp.zeros((0, 0), reduced.damping.dtype), jnp.array(True)
    if reduced.size:
        multiply, determined = dense.cholesky_inverse(reduced, tiles)
        inverse = jax.vmap(multiply)(jnp.eye(reduced.size, dtype=inverse.dtype))
        determined &= (inverse.diagonal() * system.diagonal.reduced < _UNDETERMINED).all()

    informed = from_vector(problem, Vector(system.free.reduced, [x > 0 for x in reduced.inverse_pivots]))
    blocks, places, padded = {}, {}, jnp.pad(inverse, (0, 1))
    for name, variable in problem.variables.items():
        if name == problem.eliminated:
            block = variable.spread_axes(variable.spread_axes(_eliminated_blocks(reduced, tiles, inverse)).mT)
        else:
            own = offsets(problem.variables)[0][name] + jnp.arange(informed[name].size).reshape(informed[name].shape)
            places[name] = variable.spread_axes(own + 1) - 1
            block = padded[places[name][:, :, None], places[name][:, None]]
        unknown = (variable.unfixed() & ~informed[name]).any(1)[:, None, None]
        blocks[name] = jnp.where(unknown & outer(np.isin(range(variable.dof), variable.free_axes)), np.inf, block)
    return Marginals(blocks, padded, places, determined)


def _eliminated_blocks(
    reduced: Reduced, tiles: PairTiles | None, inverse: Float[Array, "reduced reduced"]
) -> Float[Array, "n e e"]:
    """C^-1 + C^-1 W^T S^-1 W C^-1, which is R^T (I + E^T S^-1 E) R."""
    width = len(reduced.inverse_pivots)
    roots = jnp.stack(reduced.roots(), -1).reshape(-1, width, width)

    def add_pairs(total: Array, pairs: Batch) -> Array:
        """Twice each product, and in one order only."""
        block = inverse[pairs.rows[:, :, None], pairs.columns[:, None]]
        second = jnp.einsum("tij,tkjb->tkib", block, pairs.second)
        products = sum(pairs.first[:, :, i, :, None] * second[:, :, i, None] for i in range(block.shape[1]))
        return total.at[pairs.values].add(2 * products, **IN_BOUNDS)

    def add_chunks(total: Array, count: Array, coupling: Callable[[Array], Array]) -> Array:
        _, runs, _, run = jax.eval_shape(coupling, np.int32(0)).shape

        def add(chunk: Array, total: Array) -> Array:
            e = coupling(chunk)
            products = jnp.einsum("ipar,ipbr->prab", e, jnp.tensordot(inverse, e, 1)).reshape(-1, width, width)
            return total.at[chunk * runs * run + jnp.arange(runs * run)].add(products, mode="drop")

        # Chunks of nothing but padding are left out.
        last = jnp.where(roots.any((1, 2)), jnp.arange(len(roots)), 0).max()
        return lax.fori_loop(0, jnp.minimum(count, last // (runs * run) + 1), add, total)

    middle = dense.sum_couplings(reduced, tiles, add_pairs, add_chunks, jnp.zeros_like(roots))
    return roots.mT @ (jnp.eye(width, dtype=roots.dtype)[None] + (middle + middle.mT) / 2) @ roots
