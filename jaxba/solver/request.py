"""Turns the caller's options into the stages of a solve, each with its precision and linear solver."""

import dataclasses

import jax
import numpy as np

from jaxba.arrays import Array, has_x64, is_traced
from jaxba.solver import plan as planning
from jaxba.solver.backend import tuning
from jaxba.solver.factors.tiles import Values
from jaxba.solver.linear.solvers import LinearSolver
from jaxba.solver.linear.sparse import structure as sparse
from jaxba.solver.lm.damping import Control
from jaxba.solver.lm.stages import wants_more
from jaxba.solver.lm.step import Settings
from jaxba.solver.options import Implicit, LevenbergMarquardt, Method, Unrolled
from jaxba.solver.problem import Problem
from jaxba.solver.result import Result

# Up to this many rows, float64 costs too little to give it up.
SMALL = 10_000
# The usual first damping would hold back the slow bending of a long graph for many steps.
_LONG_DAMPING = 1e-10


@dataclasses.dataclass(frozen=True)
class Request:
    tolerance: Array
    method: Method | None
    gradient: Implicit | Unrolled
    linear_solver: str
    precision: str
    eager: bool  # nothing is traced

    @property
    def scored_in(self) -> str:
        declined = self.precision == "float32" and not self.eager
        return "float32" if declined or jax.default_backend() == "tpu" else "float64"

    def stages(
        self, problem: Problem, plan: planning.Plan, max_iterations: int, resume: Result[Values] | None
    ) -> tuple[Settings, ...]:
        """Under a trace, all stages that may be needed. Otherwise the next one."""
        kind = planning.choose_linear_solver(problem, plan) if self.linear_solver == "auto" else self.linear_solver
        solver = LinearSolver(kind, plan.structure if kind == "sparse" else None)
        dtype, widest = self._precisions(problem, plan, resume)
        implicit = isinstance(self.gradient, Implicit)
        may_widen, may_strengthen = (
            implicit and dtype != widest,
            implicit and kind != self.linear_solver and kind == "pcg",
        )
        fits = solver.structure.checksum == sparse.checksum(problem) if solver.structure else np.True_
        capacity, stiff = max(128, 1 << max_iterations.bit_length()), plan.long and not problem.eliminated

        def stage(dtype: str, solver: LinearSolver, *may: bool) -> Settings:
            method = self.method or LevenbergMarquardt(_LONG_DAMPING if plan.long else LevenbergMarquardt.damping)
            method, tolerance = jax.tree.map(
                lambda x: x if is_traced(x) else np.asarray(x, dtype), (method, self.tolerance)
            )
            control = Control.initial(method.damping, dtype, stiff, plan.long)
            control = control.after(resume.control) if resume else control
            limits = tolerance, np.int32(max_iterations)
            return Settings(method, control, *limits, solver, fits, dtype, capacity, stiff, *map(np.bool_, may))

        if self.eager and (may_widen or not plan.long or not may_strengthen):
            return (stage(dtype, solver, may_widen, may_strengthen),)
        stronger = planning.stronger_solver(problem, plan) if may_strengthen else None
        last = stage(widest if may_widen else dtype, dataclasses.replace(solver, stronger=stronger))
        return (stage(dtype, solver, True), last) if may_widen else (last,)

    def _precisions(self, problem: Problem, plan: planning.Plan, resume: Result[Values] | None) -> tuple[str, str]:
        """The one to start in, and the widest to go on in."""
        implicit = isinstance(self.gradient, Implicit)
        has_float64 = self.eager or has_x64() or implicit
        if self.precision == "float64" and not has_float64:
            raise ValueError(
                'unrolled steps in float64 under jit, grad or vmap need jax.config.update("jax_enable_x64", True)'
            )
        if self.precision != "auto":
            return self.precision, self.precision
        if not has_float64 or jax.default_backend() == "tpu":
            return "float32", "float32"
        rows = planning.row_count(problem)
        given_float64 = any(x.dtype == np.float64 for x in problem.values.values()) and (has_x64() or self.eager)
        tight = not is_traced(self.tolerance) and self.tolerance < 1e-7
        worthwhile = given_float64 and (tight or rows <= SMALL)
        worthwhile |= implicit and (tight or (not self.eager and rows <= tuning().float64_rows))
        needed = plan.long or any(factor.prior for factor in problem.factors)
        if resume:  # under a trace, the stage that it ended in is not known
            needed |= not self.eager or bool(resume.control.needs_float64 | wants_more(resume))
        return "float64" if worthwhile or needed else "float32", "float64"
