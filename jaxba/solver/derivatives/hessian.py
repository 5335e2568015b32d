"""The true Hessian at a solution: solving with it, and measuring whether what it gives can be trusted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Int

from jaxba.arrays import Array, Values, exact_products, first_true, in_precision, pytree, static
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.linearize import System, linearize
from jaxba.solver.factors.tiles import TiledProblem, offsets
from jaxba.solver.factors.vectors import Vector
from jaxba.solver.linear import pcg
from jaxba.solver.linear.schur import Reduced, eliminate
from jaxba.solver.linear.solvers import LinearSolver, solve_tightly
from jaxba.solver.lm.rounding import Rounding
from jaxba.solver.lm.stopping import STATIONARY
from jaxba.solver.programs.traces import traced_once
from jaxba.solver.result import GradientStatus

_SOLVED = 1e-2  # the largest residual of a solve that counts as one


class _Solved(NamedTuple):
    x: Vector
    positive: Bool[Array, ""]
    singular: Bool[Array, ""]
    residual: Array  # of the reduced system, as a share of its right-hand side


@pytree
class Hessian:
    """A 32-bit program cannot keep float64 arrays, so this holds only what the Hessian is made from.

    If a gauge is left free it is singular, and a right-hand side must have no part along that gauge.
    """

    problem: TiledProblem  # at the solution
    remainders: Values  # what rounding the solution dropped
    solver: LinearSolver
    ill_conditioned: Bool[Array, ""]
    precision: str = static()

    def solve(self, b: Vector) -> Vector:
        """H^-1 b along the variables' own steps. Where H is not positive, Gauss-Newton's stands in."""
        return in_precision(self.precision, _solve, self, b, tolerance=self._tolerance)

    def status(self) -> Int[Array, ""]:
        """What a derivative through `solve` is worth, from two more solves."""
        return in_precision(self.precision, _status, self, tolerance=self._tolerance)

    @property
    def _tolerance(self) -> float:
        """A derivative that will be rounded to float32 need not be found to ten digits."""
        return 1e-6 if all(x.dtype == np.float32 for x in self.remainders.values()) else 0.0

    @property
    def values(self) -> Values:
        return jax.tree.map(jnp.add, self.problem.values, self.remainders)


def _with_gauge_free(problem: TiledProblem, reduced: Reduced) -> pcg.Operator | None:
    """The block preconditioner, such that PCG takes as few steps as it would if no redundant axis were held.

    Holding them leaves directions of very little curvature, along which all else moves.
    """
    if not (problem.gauge and problem.redundant):
        return None
    name, system = problem.gauge.variable, reduced.system
    variable, redundant, free = problem.variables[name], problem.redundant[name], system.free.reduced
    start = offsets(problem.variables)[0][name]
    span, cancel = (
        slice(start, start + len(variable) * variable.width),
        problem.gauge.canceller(variable.values, redundant),
    )
    loosened = free.at[span].max(variable.select_axes(redundant).ravel()) & (system.diagonal.reduced > 0)
    system = dataclasses.replace(system, free=Vector(loosened, system.free.eliminated))
    precondition = pcg.block_preconditioner(dataclasses.replace(reduced, system=system))

    def with_axes_held(x: Array) -> Array:
        steps = variable.select_axes(cancel(variable.spread_axes(x[span].reshape(len(variable), -1))))
        return jnp.where(free, jnp.concatenate([x[:start], steps.ravel(), x[span.stop :]]), 0)

    return lambda r: with_axes_held(precondition(*jax.linear_transpose(with_axes_held, r)(r)))


def _prepare(hessian: Hessian, tolerance: float) -> tuple[System, Callable[[Vector], _Solved]]:
    """The exact model, and how to solve it along its own axes."""
    approximate = linearize(hessian.problem, hessian.values)
    diagonal = approximate.diagonal.reduced
    exact = linearize(hessian.problem, hessian.values, jnp.ones((), diagonal.dtype))
    ridge = jax.tree.map(lambda d: (1e-5 if d.dtype.itemsize == 4 else 1e-11) * d, approximate.diagonal)
    supposed, true = eliminate(approximate, ridge), eliminate(exact, ridge)
    blocks = _with_gauge_free(hessian.problem, supposed) if hessian.solver.kind == "pcg" else None
    precondition = hessian.solver.preconditioner(supposed, hessian.ill_conditioned, blocks)
    # These eliminated values have far less curvature than Gauss-Newton supposes.
    pivots = zip(supposed.inverse_pivots, true.inverse_pivots)
    weak = functools.reduce(jnp.logical_or, [(b == 0) | (b > 4 * a) for a, b in pivots], jnp.array(False))

    def reduced_at(level: Array, singular: Array) -> Reduced:
        """Level 2 is exact. Level 1 has Gauss-Newton's blocks for the weak values, and level 0 is all Gauss-Newton.

        If it has proved `singular`, the ridge holds the directions that nothing determines.
        """
        is_exact = (level == 2) | ((level == 1) & ~weak)
        blocks = jax.tree.map(functools.partial(jnp.where, is_exact), exact.eliminated, approximate.eliminated)
        factors = [dataclasses.replace(x, curvature=jnp.asarray(level > 0, diagonal.dtype)) for x in exact.factors]
        system = dataclasses.replace(exact, eliminated=blocks, factors=factors)
        damping = Vector(singular * ridge.reduced, [jnp.zeros_like(x) for x in ridge.eliminated])
        return eliminate(system, damping, freeze=True)

    def solve(b: Vector) -> _Solved:
        def attempt(carry: Any) -> Any:
            was_singular = carry[2].singular
            level = jnp.where(was_singular, 0, carry[0] - 1)
            reduced = reduced_at(level, was_singular)

            def solve_reduced(right: Array, _: Array) -> tuple[Array, Any]:
                if not reduced.size:
                    return right, (jnp.array(True), jnp.array(False), jnp.zeros((), right.dtype))
                x, report = solve_tightly(reduced.multiply, precondition, right, 1e-5 * diagonal, tolerance)
                # PCG's own residual goes on falling after rounding has stopped the true one.
                scale = jnp.where(exact.free.reduced, lax.rsqrt(diagonal), 0)
                left, whole = (jnp.linalg.norm(scale * r) for r in (right - reduced.multiply(x), right))
                return x, (report.positive, report.singular, left / jnp.where(whole > 0, whole, 1))

            x, (positive, singular, residual) = reduced.solve(b, solve_reduced)
            singular &= ~(residual < _SOLVED)
            is_exact = positive & (level == 2) & ~reduced.has_negative_curvature
            return level, positive & ~singular, _Solved(x, is_exact, was_singular | singular, residual)

        start = np.int32(3), False, _Solved(b, False, False, jnp.zeros((), diagonal.dtype))
        return lax.while_loop(lambda carry: ~carry[1] & (carry[0] > 0), attempt, start)[2]

    return exact, solve


@functools.partial(traced_once, static_argnames="tolerance")
@exact_products
def _solve(hessian: Hessian, b: Vector, tolerance: float) -> Vector:
    exact, solve = _prepare(hessian, tolerance)
    return exact.own_step(solve(Vector(b.reduced, exact.along_axes(b.eliminated))).x)


@functools.partial(traced_once, static_argnames="tolerance")
@exact_products
def _status(hessian: Hessian, tolerance: float) -> Int[Array, ""]:
    """Solves for the gradient, which gives the way to the minimum, and for a probe that stands for any cotangent."""
    exact, solve = _prepare(hessian, tolerance)
    diagonal = exact.diagonal.reduced
    pattern = jnp.sin((1 + jnp.arange(len(diagonal), dtype=diagonal.dtype)) ** 2)
    probe = Vector(pattern * jnp.sqrt(diagonal), [jnp.zeros_like(x) for x in exact.gradient.eliminated])
    sides = jax.tree.map(lambda free, *b: jnp.where(free[None], jnp.stack(b), 0), exact.free, exact.gradient, probe)
    solved = lax.map(solve, sides)
    (gradient, newton), (probe, probed) = (jax.tree.map(lambda x, i=i: x[i], (sides, solved)) for i in range(2))

    evaluation = evaluate(hessian.problem, hessian.values)
    floor = Rounding.at(hessian.problem, exact, hessian.values, evaluation).floor
    allowed = STATIONARY * evaluation.cost / jnp.maximum(evaluation.rows, 1) + 10 * floor
    # The probe's solution lies mostly along the weakest directions, whose curvature must stand out from rounding.
    x = probed.x.reduced
    resolved = (x * probe.reduced).sum() >= 30 * jnp.finfo(x.dtype).eps * (x * x * diagonal).sum()
    if x.dtype.itemsize == 4:  # along a weak direction, float32's rounding is larger than the gain to be measured
        resolved &= ~hessian.ill_conditioned
    singular = newton.singular | probed.singular
    faults = {
        GradientStatus.NOT_POSITIVE: ~(newton.positive & probed.positive | singular),
        GradientStatus.INACCURATE: singular | ~(resolved & (probed.residual < _SOLVED)),
        GradientStatus.NOT_CONVERGED: ~(abs(gradient.dot(newton.x)) / 2 <= allowed),
    }
    return first_true([(holds, int(fault)) for fault, holds in faults.items()], int(GradientStatus.EXACT))
