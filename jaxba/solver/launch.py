"""Runs one stage of a solve: in a stored program, or as a part of the caller's trace."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device

from jaxba.arrays import Array, Values, aligned, grown, has_x64, namespace, renewed
from jaxba.solver.backend.tuning import supports_float64, tuning
from jaxba.solver.devices.split import Split
from jaxba.solver.job import Job
from jaxba.solver.lm.state import Settings
from jaxba.solver.options import Unrolled
from jaxba.solver.plan import Plan, padded_layouts
from jaxba.solver.problem import Problem
from jaxba.solver.programs import padding, store, traces
from jaxba.solver.result import Result

# A function that takes a job through its steps.
Program = Callable[[Job], Result[Values]]


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Results come back in the kind of array that was given, and on its device."""

    program: Program
    suits_numpy: bool  # the program may be given NumPy arrays
    given: Problem
    eager: bool  # nothing is traced
    precision: str  # that the caller asked for

    def run(self, job: Job, plan: Plan) -> Result[Values]:
        eager, last = self.eager, job.stages[-1]
        placed = [x for x in jax.tree.leaves(self.given) if eager and isinstance(x, jax.Array) and x.committed]
        device = min(placed[0].devices(), key=lambda each: each.id) if placed else get_default_device()

        # Outside a trace, float64 needs no setting from the caller.
        throughout = last.precision == "float64" and (self.precision == "float64" or isinstance(job.gradient, Unrolled))
        given_float64 = any(x.dtype == np.float64 for x in job.problem.values.values())
        needs_x64 = eager and (throughout or (given_float64 and supports_float64()))
        with jax.enable_x64(needs_x64) if needs_x64 or (eager and not supports_float64()) else contextlib.nullcontext():
            if plan.capacities:
                with jax.default_device(device) if placed else contextlib.nullcontext():
                    result = self._padded(jax.device_get(job), plan)
            else:
                result = self._exact(*renewed((job, plan.split)))

        if eager and (namespace(self.given) is np or (needs_x64 and not has_x64())):
            result = jax.tree.map(_writable, jax.device_get(result))
        elif plan.capacities:
            result = jax.device_put(result, device if placed else None)
        if eager and given_float64 and not needs_x64:
            result = dataclasses.replace(result, solution=jax.tree.map(_widened, result.solution, job.start))
        kinds = [solver.kind for solver in (last.linear_solver, last.linear_solver.stronger) if solver]
        precisions = [stage.precision for stage in job.stages]
        kind, precision = (x[0] + "".join(f" (or {other} if needed)" for other in x[1:]) for x in (kinds, precisions))
        device = plan.split.mesh.devices[0] if plan.split else device
        return dataclasses.replace(result, linear_solver=kind, precision=precision, device=device.device_kind)

    def _padded(self, job: Job, plan: Plan) -> Result[Values]:
        """A CPU takes the steps around the loop in NumPy, where they cost no compiling and no time for padding.

        NumPy's calls take 10 ms in all, however, which would be most of a small solve.
        """
        sizes = job.capacities
        assert sizes

        def padded(stage: Settings) -> Settings:
            if np.size(damping := stage.method.point_damping) == 1:
                return stage
            damping = grown(damping.ravel(), dict(sizes.values)[str(job.problem.eliminated)])
            return dataclasses.replace(stage, method=dataclasses.replace(stage.method, point_damping=damping))

        job = dataclasses.replace(job, stages=tuple(map(padded, job.stages)))
        if self.suits_numpy and not tuning().few_launches and not sizes.is_small:
            with np.errstate(all="ignore"):
                return self.program(job)
        problem, start = padding.padded_problem(job.problem, sizes), padding.padded_values(job.start, sizes)
        whole = dataclasses.replace(job, problem=problem, start=start, layouts=padded_layouts(plan))
        result = store.run_for_host(_solve, whole, None, program=self.program)
        solution = {name: x[: len(job.start[name])] for name, x in result.solution.items()}
        return dataclasses.replace(result, solution=solution)

    def _exact(self, job: Job, split: Split | None) -> Result[Values]:
        if split:
            name = str(job.problem.eliminated)
            start = job.start | {name: split.deal(job.start[name])}
            job = dataclasses.replace(job, problem=split.problem(job.problem), start=start)
            job, split = split.placed(job) if self.eager else job, dataclasses.replace(split, rows=())
        if self.eager:
            return store.run(_solve, job, split, program=self.program)
        if not store.is_inside_jit():  # under `grad` or `vmap` alone, it is JAX that keeps the programs
            _SHAPES_MET.add(hash((jax.tree.structure(job), *map(np.shape, jax.tree.leaves(job)))))
            if len(_SHAPES_MET) > store.MOST_PROGRAMS // 2:
                _SHAPES_MET.clear()
                _jitted.clear_cache()
                traces.forget()
        return _jitted(job, split, self.program)


def _writable(x: Array) -> Array:
    """A copy that the caller owns, where a further solve can read it in place."""
    copy = aligned(x)
    return (np.array(x) if copy is x else copy)[()]


def _widened(solved: Array, given: Array) -> Array:
    """In the dtype that was given. A number that has not moved gets back the digits that the device dropped."""
    return namespace(given).where(solved == given.astype(solved.dtype), given, solved)


def _solve(job: Job, split: Split | None, program: Program) -> Result[Values]:
    if not split:
        return program(job)

    def solve_share(share: Job) -> Result[Values]:
        result, name = _jitted(share, None, program), share.problem.eliminated
        return dataclasses.replace(result, solution=result.solution | {name: split.collect(result.solution[name])})

    return split.on_devices(solve_share, job)


_jitted: Any = jax.jit(_solve, static_argnames="program")
_SHAPES_MET: set[int] = set()
