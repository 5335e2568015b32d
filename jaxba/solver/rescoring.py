"""Measures the values that a solve returns, and holds its cost and status to that."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxba.arrays import Array, Values, cast_floats, exact_products, in_precision, where, with_value
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.tiles import TiledProblem
from jaxba.solver.lm.rounding import exact_fit_cost
from jaxba.solver.problem import projected
from jaxba.solver.result import Result, Status

# If rounding the solution adds more than this share to its cost, it cannot be called converged.
_MOST_ADDED = 1e-3


def _scores(
    problem: TiledProblem, solution: Values, claimed: Array, precision: str, rounding: float
) -> tuple[Array, Array]:
    """Rows of (cost, RMS error, behind) for the start and the solution, and whether the solution is no worse."""
    problem, solution, claimed = cast_floats((problem, solution, claimed), precision)

    def as_read(given: Array, exact: Array) -> Array:
        """Rounding is part of what is measured. A larger flaw in a rotation is not, since the solver projects it."""
        return where((abs(given - exact) > rounding).any(range(1, given.ndim)), exact, given)

    def score(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row, scores = carry
        values = jax.tree.map(functools.partial(jnp.where, row == 0), problem.values, solution)
        found = evaluate(problem, jax.tree.map(as_read, values, projected(problem.variables, values)))
        return row - 1, scores.at[row].set(jnp.stack([found.cost, found.rms_error, found.behind]))

    def in_doubt(carry: tuple[Array, Array]) -> Array:
        """The loop's own cost for the start will do if it was right about the solution, and gained much."""
        row, cost = carry[0], carry[1][1, 0]
        clear = (abs(cost - claimed[1, 0]) < 1e-5 * cost) & (cost < 0.9 * claimed[0, 0])
        return (row == 1) | ((row == 0) & ~clear)

    scores = lax.while_loop(in_doubt, score, (np.int32(1), claimed))[1]
    return scores, scores[1, 0] <= scores[0, 0]


@exact_products
def rescored(problem: TiledProblem, result: Result[Values], precision: str, guarded: bool) -> Result[Values]:
    """`problem` holds the start, in the caller's frame. If `guarded`, a solution that costs more gives way to it."""
    claimed = jnp.array([[result.initial_cost, result.initial_rms_error, 0], [result.cost, result.rms_error, 0]])
    arguments = lax.stop_gradient((problem, result.solution, claimed))
    rounding = 8 * max(float(jnp.finfo(x.dtype).eps) for x in result.solution.values())
    scores, improved = in_precision(precision, _scores, *arguments, precision=precision, rounding=rounding)
    (costs, rms_errors, behind), reverts = scores.T, guarded & ~improved & result.usable
    cost, rms_error, behind = (jnp.where(reverts, x[0], x[1]) for x in (costs, rms_errors, behind))
    start = problem.values
    solution = {k: with_value(x, jnp.where(reverts, start[k].astype(x.dtype), x)) for k, x in result.solution.items()}
    degraded = result.converged & ~(cost <= (1 + _MOST_ADDED) * lax.stop_gradient(result.cost))
    exact = lax.cond(degraded, lambda: cost <= exact_fit_cost(arguments[0], cost.dtype), lambda: False)
    status = jnp.where(degraded & ~exact, int(Status.PRECISION_LIMIT), result.status_code)

    path, steps = result.history.cost.astype(cost.dtype), jnp.arange(len(result.history.cost))
    path = jnp.clip(path, cost, costs[0]) if guarded else path
    path = jnp.where(steps >= result.iterations, cost, jnp.where(steps == 0, costs[0], path))
    measured = {"cost": cost, "initial_cost": costs[0], "rms_error": rms_error, "initial_rms_error": rms_errors[0]}
    dtype = result.cost.dtype
    return dataclasses.replace(
        result,
        solution=solution,
        behind=behind.astype(result.behind.dtype),
        status_code=status.astype(result.status_code.dtype),
        history=dataclasses.replace(result.history, cost=path.astype(dtype)),
        **{name: with_value(getattr(result, name), x.astype(dtype)) for name, x in measured.items()},
    )
