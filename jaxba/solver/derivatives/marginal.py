"""What a small problem says about some of its values, from its dense Gauss-Newton Hessian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, positive
from jaxba.geometry.losses import Loss
from jaxba.solver.factors.linearize import linearize
from jaxba.solver.factors.tiles import offsets
from jaxba.solver.job import CleanProblem
from jaxba.solver.linear.dense import factored, reduced_matrix
from jaxba.solver.linear.schur import eliminate
from jaxba.solver.problem import Problem


class _NormalEquations(NamedTuple):
    """After the eliminated variable is gone."""

    matrix: Float[Array, "reduced reduced"]
    gradient: Float[Array, "reduced"]
    diagonal: Float[Array, "reduced"]  # before that, which tells the size of the matrix's rounding
    informed: Bool[Array, "reduced"]

    @classmethod
    def of(cls, problem: Problem, loss: Loss) -> "_NormalEquations":
        clean = CleanProblem.of(problem, (None,) * len(problem.factors), loss)
        tiled = clean.tiled().for_derivatives()
        system = linearize(tiled, tiled.values)
        reduced = eliminate(system, jax.tree.map(jnp.zeros_like, system.diagonal), freeze=True)
        gradient = reduced.solve(system.gradient, lambda right, _: (right, None))[0].reduced
        diagonal = jax.lax.stop_gradient(system.diagonal.reduced)
        matrix, gradient = reduced_matrix(reduced, differentiable=True), gradient + jnp.where(clean.sound, 0, np.nan)
        return cls(matrix, gradient, diagonal, system.free.reduced & (diagonal > 0))


def _places(problem: Problem, chosen: dict[str, Int[Array, "n"]]) -> Int[Array, "unknowns"]:
    starts, widths = offsets(problem.variables)[0], {name: problem.variables[name].width for name in chosen}
    each = (starts[name] + widths[name] * x[:, None] + np.arange(widths[name])[None] for name, x in chosen.items())
    return jnp.concatenate([x.ravel() for x in each])


def joint_covariance(problem: Problem, loss: Loss, chosen: dict[str, Int[Array, "n"]]) -> Float[Array, "k k"]:
    """Of the steps of these values, or NaN if the problem does not determine all of its own."""
    (matrix, _, diagonal, informed), places = _NormalEquations.of(problem, loss), _places(problem, chosen)
    inverse, is_positive = factored(matrix, diagonal, informed)
    columns = jax.vmap(inverse)(jax.nn.one_hot(places, len(matrix), dtype=matrix.dtype))
    return jnp.where(is_positive, columns[:, places], np.nan)


def marginal_root(
    problem: Problem, loss: Loss, chosen: dict[str, Int[Array, "n"]], staying: dict[str, Bool[Array, "n"]]
) -> tuple[Float[Array, "k k"], Float[Array, "k"], Float[Array, "k"]]:
    """U and r, such that the least cost for a step x of the chosen values is |r + U x|^2 / 2 plus a constant.

    One that is not `staying` is minimised over too. Last comes the diagonal that was added to U^T U against rounding.
    """
    (matrix, gradient, diagonal, informed), places = _NormalEquations.of(problem, loss), _places(problem, chosen)
    stays = [
        jnp.repeat(staying.get(name, np.ones(len(x), bool)), problem.variables[name].width)
        for name, x in chosen.items()
    ]
    kept = jnp.zeros_like(informed).at[places].set(jnp.concatenate(stays)) & informed
    # With the kept unknowns last, the corner of the Cholesky factor is that of their marginal.
    order = jnp.argsort(kept, stable=True)
    scale, ridge = jnp.where(informed, positive(diagonal) ** -0.5, 0), len(matrix) * jnp.finfo(matrix.dtype).eps
    scaled = matrix * scale[:, None] * scale[None] + jnp.diag(jnp.where(informed, ridge, 1))
    lower = jnp.linalg.cholesky(scaled[order][:, order], symmetrize_input=False)
    residual = jax.scipy.linalg.solve_triangular(lower, (scale * gradient)[order], lower=True)
    at, kept, diagonal = jnp.argsort(order)[places], kept[places], diagonal[places]
    root = lower[at][:, at].T * kept[:, None] * jnp.sqrt(diagonal * kept)[None]
    return root, residual[at] * kept, ridge * diagonal
