"""The front door: `solve` and `plan`, for every kind of model."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxba.arrays import Array, Values, exact_products, is_traced
from jaxba.geometry.losses import Loss, Squared
from jaxba.models.alignment import in_frame_of_priors
from jaxba.models.depth.scene import DepthScene
from jaxba.models.fixed import Fixed
from jaxba.models.gauge import scene_rule
from jaxba.models.gauge.graph_rule import with_angles_wrapped, with_first_poses_held
from jaxba.models.gauge.roles import DECLARED, Measures, Role, measures
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.features import FeatureScene
from jaxba.models.scene.scene import Scene
from jaxba.solver.checks import check_closures, check_structure, first_fault, looks_suspicious
from jaxba.solver.devices.split import Devices
from jaxba.solver.job import Job
from jaxba.solver.options import Implicit, Method, Options, Unrolled
from jaxba.solver.plan import Plan, analyze, can_be_padded, has_traced_indices, should_keep_points
from jaxba.solver.problem import Problem
from jaxba.solver.programs.keys import is_own
from jaxba.solver.programs.padding import uneliminated
from jaxba.solver.result import GradientStatus, Result
from jaxba.solver.solve import solve_problem


@jax.custom_jvp
def _gradient_code(code: Array, gauge_suits: Array, cost: Array) -> Array:
    """Only a solve whose `cost` is being differentiated reads `gauge_suits`, so no other has to compile it."""
    return code


@_gradient_code.defjvp
def _gradient_code_jvp(primals: Any, tangents: Any) -> Any:
    code, gauge_suits, _ = primals
    in_doubt = (code == int(GradientStatus.EXACT)) & ~gauge_suits
    return jnp.where(in_doubt, int(GradientStatus.INACCURATE), code), tangents[0]


@exact_products
def _program(job: Job) -> Result[Values]:
    """The solver's steps, with the gauge rules between them."""
    clean = job.clean()
    clean = dataclasses.replace(clean, problem=with_first_poses_held(clean.problem))
    working, restore = scene_rule.enter(clean)
    result = job.minimize(working)
    solution, gauge_suits = restore(with_angles_wrapped(clean.problem, result.solution))
    code = result.gradient_code
    if is_traced(code):
        code = _gradient_code(code, gauge_suits | isinstance(job.gradient, Unrolled), result.cost)
    return job.finish(clean, dataclasses.replace(result, solution=solution, gradient_code=code))


def _suits_numpy(problem: Problem) -> bool:
    """Whether the steps around the loop need no derivative of a residual, and none of the user's functions."""
    has_bodies = any(variable.role is Role.BODY for variable in problem.variables.values())
    known = (Measures.SHAPE,) if has_bodies else DECLARED
    functions = [f for v in problem.variables.values() for f in (v.manifold.contains, v.manifold.project) if f]
    return all(measures(problem, factor) in known for factor in problem.factors) and all(map(is_own, functions))


def _aligning[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Has a model moved into the frame of its priors first."""

    @functools.wraps(function)
    def wrapped(model: Any, **options: Any) -> T:
        if isinstance(model, Problem) or (isinstance(model, Scene) and model.local_priors):
            model = in_frame_of_priors(model, as_problem(model, options.get("fixed")))  # type: ignore[type-var]
        elif isinstance(model, FeatureScene) and model.scene.local_priors:
            aligned = in_frame_of_priors(model.scene, as_problem(model.scene, options.get("fixed")))
            model = dataclasses.replace(model, scene=aligned)
        return function(model, **options)  # type: ignore[arg-type,call-arg]

    return wrapped  # type: ignore[return-value]


@_aligning
def solve[Model: (Scene, FeatureScene, DepthScene, PoseGraph, Problem)](
    model: Model,
    *,
    loss: Loss | None = None,
    fixed: Fixed | None = None,
    max_iterations: int = 100,
    tolerance: Float[Array, ""] = 1e-6,
    method: Method | None = None,
    gradient: Implicit | Unrolled | None = None,
    linear_solver: str = "auto",
    precision: str = "auto",
    plan: Plan | None = None,
    resume: Result[Model] | None = None,
    devices: Devices | None = None,
) -> Result[Model]:
    """Minimises 1/2 sum of weight * loss(|r|^2). It works under `jit`, `vmap`, `grad` and `jvp`.

    Args:
        model: A `Scene`, a `FeatureScene`, a `DepthScene`, a `PoseGraph` or a `Problem`.
        loss: A robust loss such as `Huber(1.0)`. The default is least squares.
        fixed: What to hold still. By default, only the principal point.
        max_iterations: The most steps to try in this call, rejected ones included.
        tolerance: Stop when a step can change the cost by no more than this share of it.
        method: `LevenbergMarquardt()`, the default, or `GaussNewton()`.
        gradient: `Implicit()`, the default, or `Unrolled(steps)`. A minimum does not depend on where free values
            start, so a network that predicts starting values trains with `Unrolled`.
        linear_solver: For the reduced system: "pcg", "dense" or "sparse". "auto" picks by size and graph.
        precision: Of the iterations: "float32" or "float64". "auto" goes on in float64 where float32 proves not to be
            enough. The solution has the input's dtype either way.
        plan: `jaxba.plan(model)`, which saves the analysis of the graph and makes it available under `jit`. Outside
            `jit`, the solve is then compiled for these exact sizes, and runs faster once it is.
        resume: An earlier result for this model, to go on from.
        devices: How many of JAX's devices share the points and their observations, or a list of them.

    Raises:
        ValueError: For wrong shapes, and for bad values unless they are traced. Traced ones give the status
            `INVALID_INPUT`, the input as the solution, and a zero gradient.
        MemoryError: If a large solve cannot fit, with what it needs.
    """
    choices = method, gradient or Implicit(), linear_solver, precision
    options = Options(Squared() if loss is None else loss, operator.index(max_iterations), tolerance, *choices)
    problem = as_problem(model, fixed)
    check_closures(problem, problem.factors if isinstance(model, Problem) else (), options.loss)
    if looks_suspicious(problem) and (fault := first_fault(problem, row_name(model))):
        raise ValueError(fault)  # without waiting for the compiler
    earlier: Any = resume and dataclasses.replace(resume, solution=as_problem(resume.solution, fixed).values)  # type: ignore[arg-type]
    if plan.keeps_points if plan else method is None and should_keep_points(problem, linear_solver, devices):
        problem = uneliminated(problem)
    result = solve_problem(_program, problem, options, plan, earlier, devices, _suits_numpy(problem))
    if not is_traced(result, problem) and not result.usable:
        fault = first_fault(problem, row_name(model))
        raise ValueError(fault or "the cost is not finite, the damping is negative, or the plan is for other indices")
    return dataclasses.replace(result, solution=model.with_values(result.solution))  # type: ignore[arg-type,return-value]


# For a part of a scene, which must stay in the frame of the rest.
solve_unaligned = inspect.unwrap(solve)


def plan(
    model: Scene | FeatureScene | DepthScene | PoseGraph | Problem,
    linear_solver: str = "auto",
    devices: Devices | None = None,
) -> Plan:
    """Analyses a model's graph on the host. Pass it to `solve` where the same indices are traced, as under `jit`."""
    problem = as_problem(model, None)
    if has_traced_indices(problem):
        raise ValueError("plan needs concrete indices: call it outside jit and vmap")
    if should_keep_points(problem, linear_solver, devices):
        return dataclasses.replace(analyze(uneliminated(problem), linear_solver), keeps_points=True)
    return analyze(problem, linear_solver, devices)


def with_shared_plan(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options for several solves of one graph. Those at exact sizes share its analysis."""
    if options.get("plan") or (options.get("devices") is None and can_be_padded(as_problem(model, None))):
        return options
    return options | {"plan": plan(model, options.get("linear_solver", "auto"), options.get("devices"))}


def row_name(model: Any) -> str:
    """What messages call a row of the model's first factor."""
    return "row" if isinstance(model, Problem) else "edge" if isinstance(model, PoseGraph) else "observation"


def as_problem(model: Any, fixed: Fixed | None) -> Problem:
    if isinstance(model, Problem) and fixed is not None:
        raise ValueError("`fixed` is for scenes; in a Problem, set `fixed` on each Variable")
    if not isinstance(model, Problem) and not hasattr(model, "to_problem"):
        raise TypeError(
            f"expected a Scene, a DepthScene, a PoseGraph or a Problem, got {type(model).__name__}; "
            "files are read by jaxba.load"
        )
    problem = model if isinstance(model, Problem) else model.to_problem(fixed)
    check_structure(problem)
    return problem
