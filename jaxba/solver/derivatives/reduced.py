"""The reduced system of a problem that is too large for the device, from one part of it at a time.

A part has some of the eliminated values with their rows, and all other variables. The reduced gradient and matrix are
sums over the parts, which wait in a temporary file if they are large.
"""

import dataclasses
import tempfile
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array, cast_floats, exact_products, positive
from jaxba.geometry.losses import Loss
from jaxba.solver import plan as planning
from jaxba.solver.backend.tuning import supports_float64
from jaxba.solver.devices.memory import parked, release_freed
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.linearize import System, linearize
from jaxba.solver.factors.tiles import TiledProblem, offsets
from jaxba.solver.factors.vectors import Vector
from jaxba.solver.job import CleanProblem
from jaxba.solver.linear.schur import Reduced, eliminate
from jaxba.solver.linear.solvers import LinearSolver
from jaxba.solver.problem import Problem
from jaxba.solver.programs.padding import simplified
from jaxba.solver.programs.store import run_for_host

# PCG shrinks the residual by this much, or stops after this many steps.
_FORCING, _MOST_STEPS = 0.05, 100


class Totals(NamedTuple):
    """Sums over the rows. All but the cost leave out priors."""

    cost: Float[Array, ""]
    squared_error: Float[Array, ""]
    rows: Float[Array, ""]
    behind: Float[Array, ""]


def _damped(system: System, damping: Float[Array, ""]) -> Reduced:
    """A trace of damping along all of a point's axes alike holds its depth if it is at infinity."""
    diagonal = system.diagonal
    least = max(1e-11, 30 * jnp.finfo(diagonal.reduced.dtype).eps) * sum(diagonal.eliminated)
    return eliminate(system, Vector(damping * diagonal.reduced, [least] * len(diagonal.eliminated)))


@exact_products
def _linearized(problem: TiledProblem) -> tuple[Totals, Float[Array, "2 reduced"], Any]:
    """The gradient and the diagonal, and what `_times` would otherwise take a pass over the rows to find."""
    system, found = linearize(problem, problem.values), evaluate(problem, problem.values)
    reduced = _damped(system, 0)
    gradient = reduced.solve(system.gradient, lambda right, _: (right, None))[0].reduced
    totals = Totals(found.cost, found.rms_error**2 * found.rows, found.rows, found.behind)
    diagonal = jnp.where(system.free.reduced, system.diagonal.reduced, 0)
    return totals, jnp.stack([gradient, diagonal]), (system.free.reduced, reduced.unit, reduced.inverse_pivots)


@exact_products
def _times(problem: TiledProblem, kept: Any, x: Float[Array, "reduced"]) -> Float[Array, "reduced"]:
    free, unit, inverse_pivots = kept
    system = dataclasses.replace(linearize(problem, problem.values), free=Vector(free, []))
    return jnp.where(free, Reduced(system, jnp.zeros_like(x), unit, inverse_pivots, False).multiply(x), 0)


@exact_products
def _inverse(problem: TiledProblem, solver: LinearSolver, damping: Float[Array, ""]) -> Any:
    return solver.invert(_damped(linearize(problem, problem.values), damping))[0]


def _apply(inverse: Callable[[Array], Array], b: Float[Array, "reduced"]) -> Float[Array, "reduced"]:
    return inverse(b)


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    """In float64, in which a scene needs no centring."""
    with jax.enable_x64(supports_float64()):
        return run_for_host(function, *arguments)


class _Places(NamedTuple):
    """Where a problem's reduced unknowns lie among those of its padded program."""

    index: Int[Array, "reduced"]
    padded_size: int
    by_variable: dict[str, Int[Array, "n width"]]  # where each variable lies among the former

    def applied(self, function: Callable[..., Array], arguments: Any, x: Float[Array, "reduced"]) -> Array:
        padded = np.zeros(self.padded_size)
        padded[self.index] = x
        return _run(function, *arguments, padded)[self.index]


def _prepared(problem: Problem, loss: Loss, kind: str, long: bool) -> tuple[TiledProblem, LinearSolver, _Places]:
    problem, loss = cast_floats((simplified(problem), loss), np.float64 if supports_float64() else np.float32)
    plan = planning.host_plan(problem, kind, long)
    with np.errstate(all="ignore"):  # what is unobserved may hold anything
        tiled = CleanProblem.of(problem, plan.layouts, loss, plan.capacities).tiled()
    starts, size = offsets(tiled.variables)
    own = {
        name: np.arange(len(v) * v.width).reshape(len(v), v.width)
        for name in starts
        if (v := problem.variables[name]).width
    }
    index = np.concatenate([np.zeros(0, int), *(starts[name] + x.ravel() for name, x in own.items())])
    by_variable = {name: offsets(problem.variables)[0][name] + x for name, x in own.items()}
    return tiled, planning.choose_linear_solver(problem, plan, kind), _Places(index, size, by_variable)


class ReducedSystem:
    """The Gauss-Newton model at the parts' values. Their input must be sound."""

    def __init__(self, parts: Iterable[Callable[[], Problem]], loss: Loss) -> None:
        self._loss, self._file = loss, tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        totals, vectors, self._parts = zip(*map(self._linearized, parts))
        self.totals, whole = Totals(*np.sum(totals, 0)), np.sum(vectors, 0)
        self._gradient, self._diagonal = whole[0], whole[1]

    def _linearized(self, part: Callable[[], Problem]) -> tuple[Totals, Array, tuple[_Places, Callable[[], Any]]]:
        tiled, _, places = _prepared(part(), self._loss, "pcg", False)
        release_freed()
        totals, vectors, kept = _run(_linearized, tiled)
        return totals, vectors[:, places.index], (places, parked((tiled, kept), self._file))

    def step(
        self, damping: float, sample: Callable[[], Problem], linear_solver: str, long: bool
    ) -> tuple[dict[str, Float[Array, "n width"]], float]:
        """The step of each variable that has one, and the decrease that it promises.

        The `sample` is a part that stands for the whole. What its `linear_solver` inverts is the preconditioner.
        """
        from scipy.sparse.linalg import LinearOperator, cg  # which takes a quarter of a second to import

        if not self._gradient.any():
            return {}, 0.0
        tiled, solver, places = _prepared(sample(), self._loss, linear_solver, long)
        release_freed()
        inverse = _run(_inverse, tiled, solver, np.float64(damping))
        del tiled, solver
        # With the diagonal scaled to one, the length of a residual does not depend on units.
        root = np.sqrt(self._diagonal)
        scale = np.where(root > 0, 1 / positive(root), 0)

        def multiply(y: Array) -> Array:
            return scale * sum(own.applied(_times, load(), scale * y) for own, load in self._parts) + damping * y

        def precondition(r: Array) -> Array:
            return root * places.applied(_apply, [inverse], root * r)

        matrix, preconditioner = (LinearOperator((len(root),) * 2, f, dtype=float) for f in (multiply, precondition))
        x = scale * cg(matrix, -scale * self._gradient, rtol=_FORCING, maxiter=_MOST_STEPS, M=preconditioner)[0]
        steps = {name: x[at] for name, at in places.by_variable.items()}
        return steps, float(x @ (damping * self._diagonal * x - self._gradient)) / 2
