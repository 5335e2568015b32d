"""From a problem and the caller's options to a result: runs one compiled stage after another, on the host."""

import dataclasses

import jax
import numpy as np

from jaxba.arrays import Values, is_traced
from jaxba.solver import plan as planning
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.devices.split import Devices, mesh_of
from jaxba.solver.job import Job
from jaxba.solver.launch import Launcher, Program
from jaxba.solver.options import Options, Unrolled
from jaxba.solver.problem import Problem
from jaxba.solver.programs import padding, store
from jaxba.solver.result import FUTILE_STEPS, Result, Status, continued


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
    eager = not is_traced(problem, vars(options), resume) and not store.is_inside_jit()
    launcher = Launcher(program, suits_numpy, problem, eager, options.precision)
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
        earlier = launcher.run(job, plan)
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
