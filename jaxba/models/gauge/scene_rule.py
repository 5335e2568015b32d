"""The gauge rule for cameras and points: solve them centred, with the gauge free, and restore the caller's frame."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, Values, is_traced, namespace, positive, stop_gradient, take, where
from jaxba.geometry import se3
from jaxba.models.gauge.anchors import PointAnchors, nearest_cameras
from jaxba.models.gauge.freedom import Regauging, Response, frame_dependent, freedom, informed_residual, redundant_axes
from jaxba.models.gauge.parts import Parts, components, observers
from jaxba.models.gauge.restore import Geometry, restoring_similarity
from jaxba.models.gauge.robust_fit import median
from jaxba.models.gauge.roles import Measures, Role, by_role, measures, moved, scene_names, slot_roles
from jaxba.solver.devices import collectives
from jaxba.solver.job import CleanProblem
from jaxba.solver.problem import Factor, Problem
from jaxba.solver.rows import for_each_row

# Takes a solution to the caller's frame. It also tells whether the redundant axes suit that solution.
Restore = Callable[[Values], tuple[Values, Bool[Array, ""]]]


def _shifted(role: enum.Enum | None, values: Array, offset: Float[Array, "3"]) -> Array:
    if role is Role.CAMERA:
        return se3.from_parts(values[..., :3], se3.apply(values, -offset[(None,) * (values.ndim - 2)]))
    return values + offset[(None,) * (values.ndim - 1)] if role is Role.POINT else values


def _all_shifted(problem: Problem, values: Values, offset: Float[Array, "3"]) -> Values:
    return {name: _shifted(problem.variables[name].role, x, offset) for name, x in values.items()}


@dataclasses.dataclass(frozen=True)
class _InCallersFrame:
    """A residual of the centred problem. It has the origin in front of its parameters."""

    function: Callable[..., Array]
    roles: tuple[enum.Enum | None, ...]

    def __call__(self, *arguments: Any) -> Array:
        (origin, *parameters), count = arguments[-1], len(self.roles)
        values = by_role(lambda role, x: _shifted(role, x, origin), self.roles, arguments[:count])
        return self.function(*values, *arguments[count:-1], *(x for x in parameters if x is not None))


def _centred(problem: Problem, origin: Float[Array, "3"]) -> Problem:
    def centred(factor: Factor) -> Factor:
        if (measured := measures(problem, factor)) is Measures.POSITION:
            return dataclasses.replace(factor, data=factor.data - origin[(None,) * len(factor.row_shape)])
        if measured:
            return factor
        roles = slot_roles(problem, factor)
        residual, depth = (f and _InCallersFrame(f, roles) for f in (factor.residual, factor.depth))
        return dataclasses.replace(factor, residual=residual, depth=depth, parameters=(origin, factor.parameters))  # type: ignore[arg-type]

    shifted = problem.with_values(_all_shifted(problem, problem.values, -origin))
    return Problem(shifted.variables, tuple(map(centred, problem.factors)))


def _geometry(names: dict[Role, str], cameras: Values, values: Values) -> Geometry:
    poses = values[names[Role.CAMERA]]
    if name := names.get(Role.INVERSE_DEPTH):
        return Geometry(poses, None, values[name][:, 0], cameras[name])
    points, seen_by = values[names[Role.POINT]], cameras[names[Role.POINT]]
    squared = where(seen_by >= 0, ((points - take(se3.center(poses), seen_by.clip(0))) ** 2).sum(1), 0)
    return Geometry(poses, points, where(squared > 0, 1 / namespace(squared).sqrt(positive(squared)), 0), seen_by)


def _origin(start: Geometry, observed: Bool[Array, "cameras"]) -> Float[Array, "3"]:
    if start.points is None:
        return median(se3.center(start.poses), observed)
    # Rounding moves a pixel by the point's distance from the origin over its depth, so near points count most.
    weights = start.inverse_depths
    weighted, total = collectives.total(((weights[:, None] * start.points).sum(0), weights.sum()))
    return weighted / positive(total)


def _keeps_residuals(restored: Problem, before: list[Response]) -> Bool[Array, ""]:
    """The freedom was measured to first order, so a residual with a kink or a curve may yet feel the finite move."""

    def kept(factor: Factor, before: Response) -> Array:
        after = for_each_row(restored, factor, lambda *row: informed_residual(factor, *row))
        return (abs(after - before.residual).max(-1) <= jnp.finfo(after.dtype).eps ** 0.5 * before.size).all()

    return collectives.everywhere(jnp.array(list(map(kept, frame_dependent(restored), before))).all())


def enter(clean: CleanProblem) -> tuple[CleanProblem, Restore]:
    """The problem to minimise, and the way back from it. Without the roles of a scene, neither changes anything."""
    given, names = clean.problem, scene_names(clean.problem)
    if not names or not given.factors or not all(len(given.variables[name]) for name in names.values()):
        return clean, lambda values: (values, np.True_)
    poses, points = names[Role.CAMERA], names.get(Role.POINT) or names[Role.INVERSE_DEPTH]
    observed, cameras = (
        clean.observed[poses],
        {poses: namespace(given).arange(len(given.variables[poses]), dtype=np.int32)},
    )
    for name in sorted(set(names.values()) - {poses}):
        is_point = name == names.get(Role.POINT)
        cameras[name] = (
            nearest_cameras(given, name, poses) if is_point else observers(given, name, poses, cameras[poses])
        )
    origin = _origin(_geometry(names, cameras, stop_gradient(given.values)), observed)
    problem = _centred(given, origin)

    variable = problem.variables[points]
    is_whole = variable.axes is None and (variable.fixed is None or variable.fixed.ndim == 1)
    if Role.POINT in names and variable.eliminate and is_whole:
        anchored = dataclasses.replace(variable, anchors=PointAnchors(cameras[points], points, poses))
        problem = Problem(problem.variables | {points: anchored}, problem.factors)
    centred = dataclasses.replace(clean, problem=problem)
    if not problem.variables[poses].width or (Role.POINT in names and not variable.width):
        return centred, lambda values: (_all_shifted(given, values, origin), np.True_)

    parts = Parts(components(problem, poses, observed, points), observed, cameras)
    start = _geometry(names, cameras, problem.values)
    reach = abs(start.poses[..., 3]).max(1) + parts.to_cameras(1 / start.mean_over_points(parts, start.inverse_depths))
    undeclared = any(measures(given, factor) is None for factor in given.factors)
    length = stop_gradient(reach.sum(where=observed) / observed.sum(dtype=reach.dtype) + undeclared * abs(origin).max())
    free, measured = freedom(problem, parts, length)

    def restore(values: Values) -> tuple[Values, Bool[Array, ""]]:
        left, responses = freedom(problem.with_values(values), parts, length) if measured else (free, [])
        similarity = restoring_similarity(parts, start, _geometry(names, cameras, values), left)
        restored, kept = dict(values), np.True_
        for role, name in names.items():
            each = jax.tree.map(lambda x, index=cameras[name]: parts.at(index, x), similarity)
            restored[name] = where(cameras[name] >= 0, moved(role, values[name], each), values[name])
        if measured:
            kept = _keeps_residuals(*stop_gradient((problem.with_values(restored), responses)))
            restored = jax.tree.map(lambda new, old: jnp.where(kept, new, old), restored, values)
        return _all_shifted(given, restored, origin), kept & (left.dimension >= free.dimension).all()

    redundant = {poses: redundant_axes(parts, *stop_gradient((start.poses, free)))}
    # Only a derivative needs it, and a stored program does not take arrays of the true sizes.
    gauge = (
        stop_gradient(Regauging(dataclasses.replace(parts, cameras={}), free, length, poses))
        if is_traced(problem)
        else None
    )
    return dataclasses.replace(centred, redundant=redundant, gauge=gauge), restore
