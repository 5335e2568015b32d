"""From a problem and the caller's options to a result: everything around the loop."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxba.arrays import Array, has_x64, is_traced, namespace, renewed
from jaxba.geometry.losses import Loss
from jaxba.solver import plan as planning
from jaxba.solver.devices.memory import check_fits
from jaxba.solver.devices.split import Devices, mesh_of
from jaxba.solver.factors.tiles import Values
from jaxba.solver.job import Frame, compiled, solve_split, solve_whole
from jaxba.solver.linear.solvers import LINEAR_SOLVERS
from jaxba.solver.lm.damping import FUTILE_STEPS
from jaxba.solver.lm.stages import wants_more
from jaxba.solver.lm.step import Settings
from jaxba.solver.options import Implicit, Method, Unrolled
from jaxba.solver.problem import Problem
from jaxba.solver.request import Request
from jaxba.solver.result import Result, Status, continued

# From this many rows on, the memory is checked first.
_LARGE = 500_000


@jax.jit
def _nothing() -> Array:
    return jnp.zeros(())


def run(
    problem: Problem,
    frame: Frame,
    *,
    loss: Loss,
    max_iterations: int,
    tolerance: Array,
    method: Method | None,
    gradient: Implicit | Unrolled,
    linear_solver: str,
    precision: str,
    plan: planning.Plan | None,
    resume: Result[Values] | None,
    devices: Devices | None,
) -> Result[Values]:
    if linear_solver not in ("auto", *LINEAR_SOLVERS):
        raise ValueError(f"linear_solver must be one of auto, {', '.join(LINEAR_SOLVERS)}; got {linear_solver!r}")
    if precision not in ("auto", "float32", "float64"):
        raise ValueError(f"precision must be one of auto, float32, float64; got {precision!r}")
    if isinstance(gradient, Unrolled):
        max_iterations = gradient.steps
    if plan and devices is not None and (not plan.split or plan.split.mesh != mesh_of(devices)):
        raise ValueError("the plan is for other devices; make it with jaxba.plan(model, devices=...)")
    plan = plan or planning.analyze(problem, linear_solver, devices)
    if plan.split and method and np.size(method.point_damping) > 1:
        raise ValueError("over several devices, point_damping must be one number")
    if linear_solver == "sparse" and not plan.structure:
        raise ValueError(
            'the sparse solver needs concrete indices, or jaxba.plan(model, linear_solver="sparse"); '
            "something besides points to solve for; and one factor at most that ties points to the rest, "
            "which over several devices must be a list of observations"
        )
    eager = not is_traced(problem, loss, tolerance, method, resume, _nothing())
    request = Request(tolerance, method, gradient, linear_solver, precision, eager)

    # Outside a trace, a stronger stage is compiled only when it is reached.
    result, remaining, earlier = None, max_iterations, resume
    while True:
        if eager and earlier and earlier.control.ill_conditioned and not plan.long and linear_solver == "auto":
            plan = planning.strengthened(problem, plan)
        stages = request.stages(problem, plan, remaining, earlier)
        earlier = _run_stages(
            problem, earlier.solution if earlier else problem.values, plan, loss, frame, request, stages
        )
        result = continued(result, earlier) if result else earlier
        stage, control = stages[-1], earlier.control
        if not (
            eager and wants_more(earlier) and (stage.may_widen or (stage.may_strengthen and control.ill_conditioned))
        ):
            break
        if not (remaining := remaining - int(earlier.iterations)):  # a resumed solve takes the next stage
            control = dataclasses.replace(control, futile_steps=np.int32(FUTILE_STEPS * stage.may_widen))
            result = dataclasses.replace(result, status_code=np.int32(Status.MAX_ITERATIONS), control=control)
            break
    result = dataclasses.replace(result, history=jax.tree.map(lambda x: x[: max_iterations + 1], result.history))
    return continued(resume, result) if resume else result


def _run_stages(
    problem: Problem,
    start: Values,
    plan: planning.Plan,
    loss: Loss,
    frame: Frame,
    request: Request,
    stages: tuple[Settings, ...],
) -> Result[Values]:
    eager, unrolled = request.eager, isinstance(request.gradient, Unrolled)
    # Outside a trace, float64 needs no setting from the caller.
    throughout = stages[-1].precision == "float64" and (request.precision == "float64" or unrolled)
    needs_x64 = eager and (throughout or any(x.dtype == np.float64 for x in problem.values.values()))
    arguments = problem, start, plan, (loss, stages, request.gradient)
    with jax.enable_x64(True) if needs_x64 else contextlib.nullcontext():
        result = _launch(*renewed(arguments), eager, frame=frame, scored_in=request.scored_in)

    device = next(iter(result.cost.devices())).device_kind if eager else jax.devices()[0].device_kind
    if eager and (namespace(problem) is np or (needs_x64 and not has_x64())):
        result = jax.tree.map(lambda x: np.array(x)[()], result)
    solver, precisions = stages[-1].linear_solver, [stage.precision for stage in stages]
    kinds = [solver.kind, *([solver.stronger.kind] if solver.stronger else [])]
    kind, precision = (x[0] + "".join(f" (or {other} if needed)" for other in x[1:]) for x in (kinds, precisions))
    return dataclasses.replace(result, linear_solver=kind, precision=precision, device=device)


def _launch(
    problem: Problem, start: Values, plan: planning.Plan, options: tuple[Any, ...], eager: bool, **statics: Any
) -> Result[Values]:
    program, arguments = compiled(solve_whole, eager), (problem, start, planning.Plan(plan.layouts), *options)
    if split := plan.split:
        name = str(problem.eliminated)
        arguments = split.problem(problem), start | {name: split.deal(start[name])}, *arguments[2:]
        program, arguments = compiled(solve_split, eager), (dataclasses.replace(split, rows=()), *arguments)
        arguments = split.placed(arguments) if eager else arguments
    if eager and planning.row_count(problem) >= _LARGE:
        executable = program.lower(*arguments, **statics).compile()
        devices = jax.tree.leaves(executable.output_shardings)[0].addressable_devices
        check_fits(executable, list(devices), arguments)
    return program(*arguments, **statics)
