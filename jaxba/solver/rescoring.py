"""Measures the values that a solve returns, and holds its cost and status to that."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxba.arrays import Array, cast_floats, in_precision, where, with_value
from jaxba.solver.cost import evaluate
from jaxba.solver.result import Result, Status
from jaxba.solver.rounding import fits_exactly
from jaxba.solver.tiles import TiledProblem, Values

Projection = Callable[[Values], Values]

# If rounding the solution adds more than this share to its cost, it cannot be called converged.
_SPOILT = 1e-3


def _scores(
    problem: TiledProblem, solution: Values, projected: Projection, precision: str, rounding: float
) -> tuple[Array, ...]:
    problem, solution = cast_floats((problem, solution), precision)

    def as_read(given: Array, exact: Array) -> Array:
        """Rounding is part of what is measured. A larger flaw in a rotation is not, since the solver projects it."""
        return where((abs(given - exact) > rounding).any(range(1, given.ndim)), exact, given)

    def score(values: Values) -> tuple[Array, ...]:
        evaluation = evaluate(problem, jax.tree.map(as_read, values, projected(values)))
        return evaluation.cost, evaluation.rms_error, evaluation.behind

    cost, rms_error, behind = lax.map(score, jax.tree.map(lambda *x: jnp.stack(x), problem.values, solution))
    return cost, rms_error, behind, cost[1] <= cost[0]


def rescored(
    problem: TiledProblem, result: Result[Values], projected: Projection, precision: str, guarded: bool
) -> Result[Values]:
    """`problem` holds the start, in the caller's frame. If `guarded`, a solution that costs more gives way to it."""
    arguments = lax.stop_gradient((problem, result.solution))
    rounding = 8 * max(float(jnp.finfo(x.dtype).eps) for x in result.solution.values())
    scores = functools.partial(_scores, projected=projected, precision=precision, rounding=rounding)
    costs, rms_errors, behind, improved = in_precision(precision, scores, *arguments)
    reverts = guarded & ~improved & result.usable
    cost, rms_error, behind = (jnp.where(reverts, x[0], x[1]) for x in (costs, rms_errors, behind))
    solution = jax.tree.map(
        lambda x, given: with_value(x, jnp.where(reverts, given.astype(x.dtype), x)), result.solution, problem.values
    )
    exact = lax.cond(
        spoilt := result.converged & ~(cost <= (1 + _SPOILT) * lax.stop_gradient(result.cost)),
        lambda: fits_exactly(arguments[0], rms_error),
        lambda: False,
    )
    status = jnp.where(spoilt & ~exact, int(Status.PRECISION_LIMIT), result.status_code)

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
