"""Blocks of the inverse of the Gauss-Newton Hessian, through the Schur complement."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, outer
from jaxba.solver.factors.linearize import linearize
from jaxba.solver.factors.tiles import TiledProblem, offsets
from jaxba.solver.factors.vectors import Vector, from_vector
from jaxba.solver.linear import dense
from jaxba.solver.linear.schur import Reduced, eliminate

# Scaled by its diagonal, a variance beyond this is nothing but rounding.
_UNDETERMINED = 1e13


class Marginals(NamedTuple):
    blocks: dict[str, Float[Array, "n dof dof"]]  # zero along held axes, and infinite for an undetermined value
    reduced: Float[Array, "reduced+1 reduced+1"]  # the last row and column are zeros
    places: dict[str, Int[Array, "n dof"]]  # in that matrix, with -1 for the axes that are not solved for
    determined: Bool[Array, ""]  # false if the reduced matrix is singular, and nothing here holds


def marginals(problem: TiledProblem) -> Marginals:
    system = linearize(problem, problem.values)
    reduced = eliminate(system, jax.tree.map(jnp.zeros_like, system.diagonal), freeze=True)
    inverse, determined = jnp.zeros((0, 0), reduced.damping.dtype), jnp.array(True)
    if reduced.size:
        multiply, determined = dense.cholesky_inverse(reduced)
        inverse = jax.vmap(multiply)(jnp.eye(reduced.size, dtype=inverse.dtype))
        determined &= (inverse.diagonal() * system.diagonal.reduced < _UNDETERMINED).all()

    informed = from_vector(problem, Vector(system.free.reduced, [x > 0 for x in reduced.inverse_pivots]))
    blocks, places, padded = {}, {}, jnp.pad(inverse, (0, 1))
    for name, variable in problem.variables.items():
        if name == problem.eliminated:
            block = variable.spread_axes(variable.spread_axes(_eliminated_blocks(reduced, inverse)).mT)
        else:
            own = offsets(problem.variables)[0][name] + jnp.arange(informed[name].size).reshape(informed[name].shape)
            places[name] = variable.spread_axes(own + 1) - 1
            block = padded[places[name][:, :, None], places[name][:, None]]
        unknown = (variable.unfixed() & ~informed[name]).any(1)[:, None, None]
        blocks[name] = jnp.where(unknown & outer(np.isin(range(variable.dof), variable.free_axes)), np.inf, block)
    return Marginals(blocks, padded, places, determined)


def _eliminated_blocks(reduced: Reduced, inverse: Float[Array, "reduced reduced"]) -> Float[Array, "n e e"]:
    """C^-1 + C^-1 W^T S^-1 W C^-1, which is R^T (I + E^T S^-1 E) R."""
    width = len(reduced.inverse_pivots)
    roots = jnp.stack(reduced.roots(), -1).reshape(-1, width, width)
    middle = jnp.eye(width, dtype=roots.dtype)[None]
    chunks, coupling = dense.coupling_chunks(reduced)
    if chunks:

        def inner(chunk: Array, found: Array) -> Array:
            e = coupling(chunk)
            return found.at[chunk].set(jnp.einsum("ipar,ipbr->prab", e, jnp.tensordot(inverse, e, 1)))

        # Chunks of nothing but padding are left out.
        _, runs, _, run = jax.eval_shape(coupling, np.int32(0)).shape
        last = jnp.where(roots.any((1, 2)), jnp.arange(len(roots)), 0).max()
        found = lax.fori_loop(
            0, last // (runs * run) + 1, inner, jnp.zeros((chunks, runs, run, width, width), roots.dtype)
        )
        middle += found.reshape(-1, width, width)[: len(roots)]
    return roots.mT @ middle @ roots
