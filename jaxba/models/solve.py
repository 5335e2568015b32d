"""The front door: `solve` and `plan`, for every kind of model."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
from jaxtyping import Float

from jaxba.arrays import Array, P, T, is_traced
from jaxba.geometry.losses import Loss, ScaledLoss, Squared
from jaxba.models.fixed import Fixed
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.alignment import in_frame_of_priors
from jaxba.models.scene.inverse_depth import DepthScene
from jaxba.models.scene.scene import Scene
from jaxba.solver.checks import check_closures, check_structure, first_fault, looks_suspicious
from jaxba.solver.devices.split import Devices
from jaxba.solver.job import Frame
from jaxba.solver.options import Implicit, Method, Unrolled
from jaxba.solver.plan import Plan, analyze, has_traced_indices
from jaxba.solver.problem import Problem
from jaxba.solver.result import Result
from jaxba.solver.solve import run

Model = TypeVar("Model", Scene, DepthScene, PoseGraph, Problem)


def _aligning(function: Callable[P, T]) -> Callable[P, T]:
    """Has a scene moved into the frame of its priors first."""

    @functools.wraps(function)
    def wrapped(model: Any, **options: Any) -> T:
        if isinstance(model, Scene):
            model = in_frame_of_priors(model, options.get("fixed") or Fixed())
        return function(model, **options)  # type: ignore[arg-type,call-arg]

    return wrapped  # type: ignore[return-value]


@_aligning
def solve(
    model: Model,
    *,
    loss: Loss | None = None,
    fixed: Fixed | None = None,
    max_iterations: int = 100,
    tolerance: Float[Array, ""] = 1e-6,
    method: Method | None = None,
    gradient: Implicit | Unrolled | None = None,
    linear_solver: Literal["auto", "pcg", "dense", "sparse"] = "auto",
    precision: Literal["auto", "float32", "float64"] = "auto",
    plan: Plan | None = None,
    resume: Result[Model] | None = None,
    devices: Devices | None = None,
) -> Result[Model]:
    """Minimises 1/2 sum of weight * loss(|r|^2). It works under `jit`, `vmap`, `grad` and `jvp`.

    Args:
        model: A `Scene`, a `DepthScene`, a `PoseGraph` or a `Problem`.
        loss: A robust loss such as `Huber(1.0)`. The default is least squares.
        fixed: What to hold still. By default, only the principal point.
        max_iterations: The most steps to try in this call, rejected ones included.
        tolerance: Stop when a step can change the cost by no more than this share of it.
        method: `LevenbergMarquardt()`, the default, or `GaussNewton()`.
        gradient: `Implicit()`, the default, or `Unrolled(steps)`. Free starting values get no implicit gradient beyond
            the gauge, so a network that predicts them trains with `Unrolled`.
        linear_solver: For the reduced system. "auto" picks from the problem's size and graph.
        precision: Of the iterations. "auto" goes on in float64 where float32 proves not to be enough. The solution
            has the input's dtype either way.
        plan: `jaxba.plan(model)`, which saves the analysis of the graph and makes it available under `jit`.
        resume: An earlier result for this model, to go on from.
        devices: How many of JAX's devices share the points and their observations, or a list of them.

    Raises:
        ValueError: For wrong shapes, and for bad values unless they are traced. Traced ones give the status
            `INVALID_INPUT`, the input as the solution, and a zero gradient.
        MemoryError: If a large solve cannot fit, with what it needs.
    """
    loss = Squared() if loss is None else loss
    _check_options(loss, operator.index(max_iterations), tolerance)
    problem = _problem(model, fixed)
    row_name = "row" if isinstance(model, Problem) else "edge" if isinstance(model, PoseGraph) else "observation"
    check_closures(problem if isinstance(model, Problem) else None, loss)
    if looks_suspicious(problem) and (fault := first_fault(problem, row_name)):
        raise ValueError(fault)  # without waiting for the compiler
    result = run(
        problem,
        getattr(model, "frame", Frame()),
        loss=loss,
        max_iterations=operator.index(max_iterations),
        tolerance=tolerance,
        method=method,
        gradient=gradient or Implicit(),
        linear_solver=linear_solver,
        precision=precision,
        plan=plan,
        devices=devices,
        resume=resume and dataclasses.replace(resume, solution=_problem(resume.solution, fixed).values),  # type: ignore[arg-type]
    )
    if not is_traced(result, problem) and not result.usable:
        fault = first_fault(problem, row_name)
        raise ValueError(fault or "the cost is not finite, the damping is negative, or the plan is for other indices")
    return dataclasses.replace(result, solution=model.with_values(result.solution))  # type: ignore[arg-type,return-value]


# For a part of a scene, which must stay in the frame of the rest.
solve_unaligned = inspect.unwrap(solve)


def plan(
    model: Scene | DepthScene | PoseGraph | Problem, linear_solver: str = "auto", devices: Devices | None = None
) -> Plan:
    """Analyses a model's graph on the host. Pass it to `solve` where the same indices are traced, as under `jit`."""
    problem = _problem(model, None)
    if has_traced_indices(problem):
        raise ValueError("plan needs concrete indices: call it outside jit and vmap")
    return analyze(problem, linear_solver, devices)


def _problem(model: Any, fixed: Fixed | None) -> Problem:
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


def _check_options(loss: Loss, max_iterations: int, tolerance: Array) -> None:
    if not isinstance(loss, Loss):
        raise TypeError(f"loss must be a loss such as jaxba.Huber(1.0) or jaxba.CustomLoss(function), got {loss!r}")
    if isinstance(loss, ScaledLoss) and (jax.numpy.ndim(loss.scale) or not (is_traced(loss) or loss.scale > 0)):
        raise ValueError(f"the loss scale must be one positive number, got {loss.scale}")
    if max_iterations < 0:
        raise ValueError(f"max_iterations must not be negative, got {max_iterations}")
    if not is_traced(tolerance) and not tolerance >= 0:
        raise ValueError(f"tolerance must not be negative, got {tolerance}")
