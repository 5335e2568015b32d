"""From a problem and the caller's options to a result: runs one compiled stage after another, on the host."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device

from jaxba.arrays import Array, Values, grown, has_x64, is_traced, namespace, renewed
from jaxba.solver import plan as planning
from jaxba.solver.backend.tuning import supports_float64, tuning
from jaxba.solver.devices.split import Devices, Split, mesh_of
from jaxba.solver.job import Job
from jaxba.solver.options import Method, Options, Unrolled
from jaxba.solver.problem import Problem
from jaxba.solver.programs import padding, store
from jaxba.solver.result import FUTILE_STEPS, Result, Status, continued

# What is compiled: a function that takes a job through its steps.
Program = Callable[[Job], Result[Values]]


def solve_problem(
    program: Program,
    problem: Problem,
    options: Options,
    plan: planning.Plan | None,
    resume: Result[Values] | None,
    devices: Devices | None,
    suits_numpy: bool,
) -> Result[Values]:
    """If the `program` `suits_numpy`, it may be given NumPy arrays."""
    if plan and devices is not None and (not plan.split or plan.split.mesh != mesh_of(devices)):
        raise ValueError("the plan is for other devices; make it with jaxba.plan(model, devices=...)")
    eager, given = not is_traced(problem, vars(options), resume) and not store.is_inside_jit(), problem
    if eager and (plan.capacities if plan else devices is None and planning.can_be_padded(problem)):
        problem = padding.simplified(jax.device_get(problem))
        plan = plan or planning.standard_plan(problem, options.linear_solver)
    plan = plan or planning.analyze(problem, options.linear_solver, devices, lazy=eager and tuning().sorts_quickly)
    if plan.split and options.method and np.size(options.method.point_damping) > 1:
        raise ValueError("over several devices, point_damping must be one number")
    limit = options.gradient.steps if isinstance(options.gradient, Unrolled) else options.max_iterations

    # Outside a trace, a stronger stage is compiled only when it is reached.
    result, remaining, earlier = None, limit, resume
    while True:
        if eager and earlier and earlier.control.ill_conditioned and not plan.long and options.linear_solver == "auto":
            plan = planning.strengthened(problem, plan)
        options = dataclasses.replace(options, max_iterations=remaining)
        stages = planning.choose_stages(problem, plan, options, earlier, eager)
        start, scoring = earlier.solution if earlier else problem.values, planning.scoring_precision(options, eager)
        job = Job(problem, start, plan.layouts, options.loss, stages, options.gradient, scoring, plan.capacities)
        launch = functools.partial(_launch_padded, plan, suits_numpy) if plan.capacities else _launch
        earlier = _run(functools.partial(launch, program), job, plan.split, options, eager, given)
        result = continued(result, earlier) if result else earlier
        stage, control = stages[-1], earlier.control
        has_next_stage = eager and (stage.may_widen or (stage.may_strengthen and control.ill_conditioned))
        if not (has_next_stage and earlier.could_improve):
            break
        if not (remaining := remaining - int(earlier.iterations)):  # a resumed solve takes the next stage
            control = dataclasses.replace(control, futile_steps=np.int32(FUTILE_STEPS * stage.may_widen))
            result = dataclasses.replace(result, status_code=np.int32(Status.MAX_ITERATIONS), control=control)
            break
    result = dataclasses.replace(result, history=jax.tree.map(lambda x: x[: limit + 1], result.history))
    return continued(resume, result) if resume else result


def _run(
    launch: Callable[..., Result[Values]], job: Job, split: Split | None, options: Options, eager: bool, given: Problem
) -> Result[Values]:
    # Outside a trace, float64 needs no setting from the caller.
    unrolled, last = isinstance(job.gradient, Unrolled), job.stages[-1]
    throughout = last.precision == "float64" and (options.precision == "float64" or unrolled)
    given_float64 = any(x.dtype == np.float64 for x in job.problem.values.values())
    needs_x64 = eager and (throughout or (given_float64 and supports_float64()))
    with jax.enable_x64(needs_x64) if needs_x64 or (eager and not supports_float64()) else contextlib.nullcontext():
        device = _device_of(given)
        with jax.default_device(device) if eager and job.capacities else contextlib.nullcontext():
            result = launch(*renewed((job, split)), eager)

    if eager and (namespace(given) is np or (needs_x64 and not has_x64())):
        result = jax.tree.map(lambda x: np.array(x)[()], jax.device_get(result))
    elif job.capacities:
        result = jax.device_put(
            result, device if any(getattr(x, "committed", False) for x in jax.tree.leaves(given)) else None
        )
    if eager and given_float64 and not needs_x64:
        result = dataclasses.replace(result, solution=jax.tree.map(_widened, result.solution, job.start))
    kinds = [solver.kind for solver in (last.linear_solver, last.linear_solver.stronger) if solver]
    precisions = [stage.precision for stage in job.stages]
    kind, precision = (x[0] + "".join(f" (or {other} if needed)" for other in x[1:]) for x in (kinds, precisions))
    return dataclasses.replace(
        result, linear_solver=kind, precision=precision, device=(split.mesh.devices[0] if split else device).device_kind
    )


def _device_of(problem: Problem) -> Any:
    placed = (x for x in jax.tree.leaves(problem) if isinstance(x, jax.Array) and not is_traced(x) and x.committed)
    return next((min(x.devices(), key=lambda device: device.id) for x in placed), get_default_device())


def _widened(solved: Array, given: Array) -> Array:
    """In the dtype that was given. A number that has not moved gets back the digits that the device dropped."""
    return namespace(given).where(solved == given.astype(solved.dtype), given, solved)


def _launch_padded(plan: planning.Plan, suits_numpy: bool, program: Program, job: Job, *_: Any) -> Result[Values]:
    """A CPU takes the steps around the loop in NumPy, where they cost no compiling and no time for padding."""
    job, sizes = jax.device_get(job), job.capacities
    assert sizes
    stages = tuple(dataclasses.replace(x, method=_padded_method(x.method, job)) for x in job.stages)
    if suits_numpy and not tuning().few_launches:
        with np.errstate(all="ignore"):
            return program(dataclasses.replace(job, stages=stages))
    problem, start = padding.padded_problem(job.problem, sizes), padding.padded_values(job.start, sizes)
    padded = dataclasses.replace(
        job, problem=problem, start=start, layouts=planning.padded_layouts(plan), stages=stages
    )
    result = jax.device_get(_launch(program, padded, None, True))
    return dataclasses.replace(
        result, solution={name: x[: len(job.start[name])] for name, x in result.solution.items()}
    )


def _padded_method(method: Method, job: Job) -> Method:
    if np.size(method.point_damping) == 1 or not job.capacities:
        return method
    size = dict(job.capacities.values)[str(job.problem.eliminated)]
    return dataclasses.replace(method, point_damping=grown(method.point_damping.ravel(), size))


def _launch(program: Program, job: Job, split: Split | None, eager: bool) -> Result[Values]:
    if split:
        name = str(job.problem.eliminated)
        start = job.start | {name: split.deal(job.start[name])}
        job = dataclasses.replace(job, problem=split.problem(job.problem), start=start)
        job, split = split.placed(job) if eager else job, dataclasses.replace(split, rows=())
    if eager:
        return store.run(_solve, job, split, program=program)
    if not store.is_inside_jit():  # under `grad` or `vmap` alone, it is JAX that keeps the programs
        _SHAPES_MET.add((jax.tree.structure(job), *map(np.shape, jax.tree.leaves(job))))
        if len(_SHAPES_MET) > store.MOST_PROGRAMS // 2:
            _SHAPES_MET.clear()
            _jitted.clear_cache()
    return _jitted(job, split, program)


def _solve(job: Job, split: Split | None, program: Program) -> Result[Values]:
    if not split:
        return program(job)

    def solve_share(share: Job) -> Result[Values]:
        result, name = _jitted(share, None, program), share.problem.eliminated
        return dataclasses.replace(result, solution=result.solution | {name: split.collect(result.solution[name])})

    return split.on_devices(solve_share, job)


_jitted = jax.jit(_solve, static_argnames="program")
_SHAPES_MET: set[Any] = set()
