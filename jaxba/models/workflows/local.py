"""Local bundle adjustment: a few images and their points, within a scene that otherwise stays still."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxba.arrays import Array, is_traced
from jaxba.models import inputs
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.roles import Role, scene_names
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import as_problem, row_name, solve_unaligned
from jaxba.models.workflows.diagnostics import counted
from jaxba.models.workflows.partition import Indices, extracted
from jaxba.solver.checks import first_fault
from jaxba.solver.plan import can_be_padded, standard_plan
from jaxba.solver.problem import Factor, Problem
from jaxba.solver.programs.padding import as_list, merged, simplified
from jaxba.solver.result import Result
from jaxba.solver.rows import readers

# A window of more images than this may be a long chain, which needs the sparse solver.
_LONGEST_WINDOW = 100
# Programs start at this size, which holds most windows, so that a growing map does not pause to load a larger one.
_LEAST_RUNG = 2


def _marked(count: int, index: Int[Array, "n"]) -> Bool[Array, "count"]:
    mask = np.zeros(count, bool)
    mask[index] = True
    return mask


def covisible(scene: Scene, image: int, count: int = 10, min_shared: int = 15) -> Int[Array, "n"]:
    """An image, then those that share the most points with it: `count` at most, each sharing `min_shared`."""
    images, points = (index[counted(scene)] for index in scene.observation_indices())
    inputs.check_range("image", np.array([image]), len(scene.camera_index))
    seen = _marked(len(scene.local_points), points[images == image])
    shared = np.bincount(images[seen[points] & (images != image)], minlength=len(scene.camera_index))
    order = np.argsort(-shared, kind="stable")[: max(count - 1, 0)]
    return np.r_[image, order[shared[order] >= max(min_shared, 1)]]


class LocalAdjuster:
    """Solves one window after another. It keeps to one size of program for as long as the windows fit.

    Args:
        fixed: As for `solve`, over the whole scene. By default the intrinsics and rigs, which other images share.
            A `Problem` says what it holds itself, and holds too whatever else a window shares with the rest.
        **options: As for `solve`.
    """

    def __init__(self, fixed: Fixed | None = None, **options: Any) -> None:
        self.fixed, self.options = fixed, options
        self._rung = _LEAST_RUNG

    def solve[Model: (Scene, Problem)](
        self, scene: Model, images: Int[Array, "window"], fixed: Fixed | None = None, **options: Any
    ) -> Result[Model]:
        """Refines these images and all points that they see. Other images that see those points are held.

        The solution is the whole scene; the costs are those of the observations that took part. It runs outside `jit`.
        `fixed` and `options` replace the adjuster's for this window. In a `Problem`, `images` are values of the
        variable with the role `CAMERA`.
        """
        if not isinstance(scene, Scene | Problem) or is_traced(scene):
            raise TypeError("LocalAdjuster takes a Scene or a Problem, outside jit")
        is_scene, options = isinstance(scene, Scene), self.options | options
        default = Fixed(intrinsics=True, rigs=True) if is_scene else None
        whole = jax.device_get(as_problem(scene, fixed or self.fixed or default))
        if not (names := scene_names(whole)):
            raise ValueError("LocalAdjuster needs variables with the roles of cameras and points")
        poses, window = names[Role.CAMERA], inputs.indices("images", np.asarray(images), "window")
        frame_of = scene.frame_index if isinstance(scene, Scene) else np.arange(len(whole.values[poses]))
        inputs.check_range("images", window, len(frame_of))
        moving = _marked(len(whole.values[poses]), np.asarray(frame_of)[window])

        problem = Problem(whole.variables, merged(tuple(as_list(whole, factor) for factor in whole.factors)))
        needs = _window(problem, poses, moving, names.get(Role.POINT) or names[Role.INVERSE_DEPTH])
        # A scene's `fixed` decides on its cameras and rigs. What belongs to one frame is held with that frame's rows.
        own = (Role.MOTION, Role.DEPTH_FIT)
        shared = _shared(problem, needs) if not is_scene or names.keys() & own else {}
        held = {name: x for name, x in shared.items() if not is_scene or whole.variables[name].role in own}
        held[poses] = ~moving
        variables = problem.variables | {name: problem.variables[name].holding(x) for name, x in held.items()}
        local, plan = simplified(extracted(Problem(variables, problem.factors), needs)), None
        if options.get("devices") is None and can_be_padded(local):
            long = None if moving.sum() > _LONGEST_WINDOW else False
            plan = standard_plan(local, options.get("linear_solver", "auto"), long, self._rung)
            self._rung = max(self._rung, (plan.capacities and plan.capacities.rung) or 0)
        try:
            result = solve_unaligned(local, plan=plan, **options)
        except ValueError as error:  # which names items by their places in the window
            raise ValueError(first_fault(whole, row_name(scene)) or str(error)) from None

        values = {name: x.copy() for name, x in whole.values.items()}
        for name, x in result.solution.values.items():
            values[name][needs[name]] = x
        return dataclasses.replace(result, solution=scene.with_values(values))  # type: ignore[arg-type,return-value]


def _read_by(problem: Problem, rows: list[Array], *names: str) -> dict[str, Bool[Array, "n"]]:
    """The values that these rows of each factor read."""
    found = {name: np.zeros(len(problem.variables[name]), bool) for name in names}
    for factor, chosen in zip(problem.factors, rows):
        for reader in (x for x in readers(problem, factor) if x.name in found):
            entries = chosen if reader.groups is None else reader.groups[chosen]
            found[reader.name].put(reader.index[entries], True, mode="clip")
    return found


def _window(problem: Problem, poses: str, moving: Bool[Array, "cameras"], points: str) -> Indices:
    """The rows that read a moving pose or a point that one sees, and those that read nothing but what they do."""

    def rows(factor: Factor, marked: dict[str, Array], combine: Any = np.logical_or) -> Int[Array, "n"]:
        reads = [x.read(marked[x.name]) for x in readers(problem, factor) if x.name in marked]
        return np.flatnonzero(factor.active() & functools.reduce(combine, reads or [False]))

    seen = _read_by(problem, [rows(factor, {poses: moving}) for factor in problem.factors], points)
    core = [rows(factor, {poses: moving} | seen) for factor in problem.factors]
    present = _read_by(problem, core, *problem.variables)
    needs: Indices = {name: np.flatnonzero(x) for name, x in present.items()}
    for number, (factor, chosen) in enumerate(zip(problem.factors, core)):
        reads_points = any(slot.variable == points for slot in factor.slots)
        needs["rows", number] = chosen if reads_points else rows(factor, present, np.logical_and)
        if factor.groups is not None:
            needs["groups", number] = np.flatnonzero(np.bincount(factor.groups[needs["rows", number]]))
    return needs


def _shared(problem: Problem, needs: Indices) -> dict[str, Bool[Array, "n"]]:
    """The values that rows outside the window read, besides cameras and eliminated points."""
    outside = [f.active() & ~_marked(f.row_shape[0], needs["rows", n]) for n, f in enumerate(problem.factors)]
    names = (
        name for name, v in problem.variables.items() if v.role is not Role.CAMERA and not (v.role and v.eliminate)
    )
    return _read_by(problem, outside, *names)
