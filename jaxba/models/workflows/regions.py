"""Solves a scene that does not fit at once, with one region of its points on the device at a time.

The cameras take the Levenberg-Marquardt step of the whole problem, whose reduced system is a sum over the regions. With
them held, each region's points are then a problem of their own, which `solve` minimises.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, Values, is_traced
from jaxba.geometry import se3
from jaxba.geometry.losses import Loss, Squared
from jaxba.models.alignment import in_frame_of_priors
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.parts import observers
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve_unaligned
from jaxba.models.workflows.partition import regions_of, sample_of, with_points
from jaxba.solver.checks import first_fault
from jaxba.solver.derivatives.reduced import ReducedSystem, Totals
from jaxba.solver.devices.memory import release_freed
from jaxba.solver.problem import Problem
from jaxba.solver.programs.padding import as_list
from jaxba.solver.result import History, Result, Status

# Up to this damping, a small step means that the minimum is near. Beyond the second, no step is going to help.
_SLIGHT_DAMPING, _MOST_DAMPING = 1e-6, 1e3


class _Regions:
    def __init__(self, problem: Problem, count: int, loss: Loss, options: dict[str, Any]) -> None:
        self.problem, self.loss, self.options = problem, loss, options | {"loss": loss, "linear_solver": "pcg"}
        self.spans = regions_of(problem, count)
        self.of_points = Problem(problem.variables, tuple(filter(problem.eliminated_slot, problem.factors)))

    def _region(self, problem: Problem, values: Values, span: slice) -> Problem:
        release_freed()
        chosen = np.zeros(len(values["points"]), bool)
        chosen[span] = True
        return with_points(problem.with_values(values), chosen)

    def system(self, values: Values) -> ReducedSystem:
        """The first region has the priors that read no point."""
        parts = (partial(self._region, self.of_points if x.start else self.problem, values, x) for x in self.spans)
        return ReducedSystem(parts, self.loss)

    def swept(self, values: Values, cameras: Values) -> tuple[Values, bool]:
        """With the cameras replaced and the points solved for them, and whether those solves all ended in time."""
        points, finished = np.empty_like(values["points"]), True
        for span in self.spans:
            region = self._region(self.of_points, values, span)
            region = region.with_values(cameras | {"points": _carried(region, cameras["poses"])})
            held = {name: dataclasses.replace(region.variables[name], axes=(), fixed=None) for name in cameras}
            result = solve_unaligned(Problem(region.variables | held, region.factors), **self.options)
            points[span] = result.solution.values["points"]
            finished &= result.status != Status.MAX_ITERATIONS
        return cameras | {"points": points}, finished


def _carried(region: Problem, poses: Float[Array, "frames 3 4"]) -> Float[Array, "points 3"]:
    """Each point moves with a pose that sees it, so that a long step leaves none behind."""
    points = region.variables["points"]
    carriers = observers(region, "points", "poses", np.arange(len(poses), dtype=np.int32))
    with np.errstate(all="ignore"):  # what is unobserved may hold anything
        moves = se3.compose(se3.inverse(poses.astype(float)), region.values["poses"].astype(float))
        moved = se3.apply(moves[carriers], points.values).astype(points.values.dtype)
    return points.choose(points.unfixed() & (carriers >= 0)[:, None], moved, points.values)


def _stepped(problem: Problem, values: Values, steps: Values) -> Values:
    """All but the points."""
    moved = {name: x for name, x in values.items() if name != "points"}
    for name, step in steps.items():
        variable, old = problem.variables[name], values[name]
        with np.errstate(all="ignore"):  # what is unobserved may hold anything
            new = variable.manifold.retract(old, variable.spread_axes(step)).astype(old.dtype)
        moved[name] = variable.choose(step != 0, new, old)
    return moved


def solve_by_regions(
    scene: Scene,
    regions: int,
    *,
    sweeps: int = 20,
    fixed: Fixed | None = None,
    loss: Loss | None = None,
    tolerance: float = 1e-6,
    progress: Callable[[Result[Scene]], None] | None = None,
    **options: Any,
) -> Result[Scene]:
    """Reaches the result of `solve` with only a part of the scene on the device at a time. It runs outside `jit`.

    The first iteration of the result solves a sample of the points, and each later one is a sweep over all of them.

    Args:
        regions: Into how many parts the points and their observations are cut. Every part has all cameras.
        sweeps: The most sweeps. It stops sooner once another can change the cost by no more than `tolerance` of it.
        progress: Gets the result so far after each iteration.
        **options: As for `solve`, but for `plan` and `resume`. `max_iterations` holds for each region.
    """
    if not isinstance(scene, Scene) or is_traced(scene):
        raise TypeError("solve_by_regions takes a Scene, outside jit")
    if not isinstance(regions, int | np.integer) or not isinstance(fixed, Fixed | None):
        raise TypeError("regions must be a whole number, and fixed a jaxba.Fixed")
    (scene, fixed), loss = jax.device_get((scene, fixed)), loss or Squared()
    scene = in_frame_of_priors(scene, scene.to_problem(fixed)) if scene.local_priors else scene
    given = scene.to_problem(fixed)
    problem = Problem(given.variables, tuple(as_list(given, factor) for factor in given.factors))
    parts = _Regions(problem, regions, loss, options | {"tolerance": tolerance})

    def sample(values: Values) -> Problem:
        release_freed()
        return sample_of(problem.with_values(values), 1 / regions)

    try:
        rough = solve_unaligned(sample(problem.values), loss=loss, tolerance=max(tolerance, 1e-4), **options)
        cameras = {name: x for name, x in rough.solution.values.items() if name != "points"}
        rough = dataclasses.replace(rough, solution=scene)
        trial, finished = parts.swept(problem.values, cameras)
    except ValueError as error:  # which names items by their places in a part
        raise ValueError(first_fault(given, "observation") or str(error)) from None
    values, totals, settled = problem.values, [parts.system(problem.values).totals], False
    long = bool(rough.control.ill_conditioned)
    least = 1e-11 if long else 1e-7  # PCG takes far longer with less, which only a long graph needs
    dampings, predicted = [least], 0.0

    def so_far(status: Status) -> Result[Scene]:
        return _result(dataclasses.replace(rough, solution=scene.with_values(values)), totals, dampings, status)

    while True:
        system = parts.system(trial)
        if (gain := totals[-1].cost - system.totals.cost) > 0:
            values = trial
        else:
            del system, trial
            system = parts.system(values)
        if gain >= -tolerance * totals[-1].cost:
            settled = finished  # the points have nothing more to gain
        factor = 1 if not predicted else 0.03 if gain > 0.75 * predicted else 1 if gain > 0.25 * predicted else 30
        totals.append(system.totals)
        dampings.append(max(factor * dampings[-1], least))
        if progress:
            progress(so_far(Status.MAX_ITERATIONS))
        if len(totals) > sweeps + 1:
            return so_far(Status.MAX_ITERATIONS)
        if dampings[-1] > _MOST_DAMPING:
            return so_far(Status.STALLED)
        step, predicted = system.step(dampings[-1], partial(sample, values), options.get("linear_solver", "auto"), long)
        if settled and predicted * max(1, dampings[-1] / _SLIGHT_DAMPING) <= tolerance * totals[-1].cost:
            return so_far(Status.CONVERGED)
        del system
        trial, finished = parts.swept(values, _stepped(problem, values, step))


def _result(like: Result[Scene], totals: list[Totals], dampings: list[float], status: Status) -> Result[Scene]:
    first, last = totals[0], totals[-1]
    return dataclasses.replace(
        like,
        cost=last.cost,
        initial_cost=first.cost,
        rms_error=np.sqrt(last.squared_error / last.rows),
        initial_rms_error=np.sqrt(first.squared_error / first.rows),
        behind=np.int32(last.behind),
        iterations=np.int32(len(totals) - 1),
        status_code=np.int32(status),
        history=History(np.array([x.cost for x in totals]), np.array(dampings), np.zeros(len(totals), np.int32)),
    )
