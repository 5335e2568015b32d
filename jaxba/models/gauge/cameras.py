"""The coordinates in which scenes are solved: centred before any rounding to float32, and with a free
gauge that is restored afterwards."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, where
from jaxba.geometry import se3, so3
from jaxba.models.gauge import freedom as grips
from jaxba.models.gauge import restore as gauge
from jaxba.solver import incidence as graph
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import take
from jaxba.solver.factors.tiles import TiledProblem, Values
from jaxba.solver.job import Frame
from jaxba.solver.problem import Slot, Variable, with_values


def _with_exact_rotations(poses: Float[Array, "images 3 4"]) -> Float[Array, "images 3 4"]:
    return se3.from_parts(so3.project(poses[..., :3]), poses[..., 3])


def _cleaned(values: Values, observed: Values) -> tuple[Values, Bool[Array, ""]]:
    """Values with exact rotations and nothing odd in what is unobserved, and whether the observed ones were sound."""
    good = jnp.isfinite(values["points"]).all(1)
    sound = (good | ~observed["points"]).all()
    values = values | {"points": where(good & observed["points"], values["points"], 1)}
    for name in sorted(values.keys() & {"poses", "rigs"}):
        poses = values[name]
        good = so3.is_near_rotation(poses[..., :3]) & jnp.isfinite(poses[..., 3]).all(1)
        sound &= (good | ~observed[name]).all()
        values[name] = _with_exact_rotations(
            where(good & observed[name], poses, jnp.eye(3, 4, dtype=poses.dtype)[None])
        )
    return values, sound


@dataclasses.dataclass(frozen=True)
class _PosedFrame(Frame):
    """For problems with the variables "poses" and "points"."""

    def projected(self, values: Values) -> Values:
        return values | {name: _with_exact_rotations(values[name]) for name in values.keys() & {"poses", "rigs"}}

    def shifted(self, values: Values, offset: Float[Array, "3"]) -> Values:
        """The same scene with `offset` added to every position."""
        rotations = values["poses"][..., :3]
        return values | {
            "poses": se3.from_parts(rotations, values["poses"][..., 3] - so3.apply(rotations, offset[None]))
        }

    def point_images(self, problem: TiledProblem, values: Values) -> Int[Array, "points"]:
        """An image that sees each point, or -1."""
        return graph.observers(problem, "poses", jnp.arange(len(values["poses"]), dtype=np.int32))

    def origin(self, values: Values, observed: Values, point_images: Int[Array, "points"]) -> Float[Array, "3"]:
        centers = where(observed["poses"], se3.center(values["poses"]), np.nan)
        return jnp.nan_to_num(jnp.nanmedian(centers, 0)) if len(centers) else jnp.zeros(3, centers.dtype)

    def anchored(self, points: Variable, images: Array) -> Variable:
        return points

    def has_gauge(self, variables: dict[str, Variable]) -> bool:
        return variables["poses"].width > 0

    def with_fixed_points(self, pins: gauge.Pins, parts: gauge.Parts, points: Variable) -> gauge.Pins:
        raise NotImplementedError

    def inverse_depths(self, point_images: Int[Array, "points"], values: Values) -> Float[Array, "points"]:
        raise NotImplementedError

    def nearness(self, parts: gauge.Parts, values: Values) -> Float[Array, "points"]:
        return self.inverse_depths(parts.point_images, values)

    def moved_points(self, similarity: gauge.Similarity, parts: gauge.Parts, points: Array) -> Array:
        raise NotImplementedError

    def enter(self, problem: TiledProblem, observed: Values) -> tuple[TiledProblem, Any]:
        values, sound = _cleaned(problem.values, observed)
        point_images = self.point_images(problem, lax.stop_gradient(values))
        origin = self.origin(lax.stop_gradient(values), observed, point_images)
        values = self.shifted(values, -origin)
        variables = with_values(problem.variables, values)
        variables["points"] = self.anchored(variables["points"], point_images)
        entered = dataclasses.replace(problem, variables=variables, well_formed=problem.well_formed & sound)
        entered = grips.with_places_shifted(entered, -origin)
        if not (problem.factors and self.has_gauge(variables)):
            return entered, (origin, None)

        parts = gauge.Parts(graph.components(problem, "poses", observed["poses"]), observed["poses"], point_images)
        free = gauge.freedom(parts, values["poses"], self.nearness(parts, values), self._pins(entered, values, parts))
        redundant = {"poses": gauge.redundant_axes(parts, *lax.stop_gradient((values["poses"], free)))}
        return dataclasses.replace(entered, redundant=redundant), (origin, (entered, parts, free))

    def _pins(self, problem: TiledProblem, values: Values, parts: gauge.Parts) -> gauge.Pins:
        return self.with_fixed_points(grips.pins(problem, values, parts), parts, problem.variables["points"])

    def leave(self, context: Any, solved: Values) -> Values:
        origin, gauge_context = context
        solved = self.projected(solved)
        if gauge_context:
            problem, parts, free = gauge_context
            states = ((x["poses"], self.inverse_depths(parts.point_images, x)) for x in (problem.values, solved))
            parts = gauge.without_strays(parts, *states)
            given, found = ((x["poses"], self.nearness(parts, x)) for x in (problem.values, solved))
            if grips.follows_values(problem):
                free = gauge.freedom(parts, *found, self._pins(problem, solved, parts))
            similarity = gauge.restoring_similarity(parts, given, found, free)
            solved["poses"] = similarity.move_poses(parts, solved["poses"])
            solved["points"] = self.moved_points(similarity, parts, solved["points"])
            if "rigs" in solved:
                solved["rigs"] = (
                    solved["rigs"].at[..., 3].multiply(grips.rig_scale(problem, parts, similarity.scale)[:, None])
                )
        return self.shifted(solved, origin)


@dataclasses.dataclass(frozen=True)
class SceneFrame(_PosedFrame):
    """The points are positions in the world."""

    def shifted(self, values: Values, offset: Float[Array, "3"]) -> Values:
        return super().shifted(values, offset) | {"points": values["points"] + offset[None]}

    def point_images(self, problem: TiledProblem, values: Values) -> Int[Array, "points"]:
        """The nearest one, since a point's projection there is the most sensitive to its steps."""
        return graph.nearest_observers(problem, "poses", se3.center(values["poses"]), values["points"])

    def origin(self, values: Values, observed: Values, point_images: Int[Array, "points"]) -> Float[Array, "3"]:
        """Rounding moves a pixel by the point's distance from the origin over its depth, so near points count most."""
        if not len(values["poses"]):
            return jnp.zeros(3, values["points"].dtype)
        points, weights = values["points"], self.inverse_depths(point_images, values)
        weighted, total = collectives.total(((weights[:, None] * points).sum(0), weights.sum()))
        return weighted / jnp.where(total > 0, total, 1)

    def anchored(self, points: Variable, images: Array) -> Variable:
        return dataclasses.replace(points, anchors=Slot("poses", images))

    def has_gauge(self, variables: dict[str, Variable]) -> bool:
        return super().has_gauge(variables) and variables["points"].width > 0

    def with_fixed_points(self, pins: gauge.Pins, parts: gauge.Parts, points: Variable) -> gauge.Pins:
        return (
            pins
            if points.fixed is None
            else pins.adding(places=gauge.Marks(parts.point_images, points.fixed, points.values))
        )

    def inverse_depths(self, point_images: Int[Array, "points"], values: Values) -> Float[Array, "points"]:
        squared = ((values["points"] - take(se3.center(values["poses"]), jnp.maximum(point_images, 0))) ** 2).sum(1)
        counts = (point_images >= 0) & (squared > 0)
        return jnp.where(counts, lax.rsqrt(jnp.where(counts, squared, 1)), 0)

    def nearness(self, parts: gauge.Parts, values: Values) -> Float[Array, "points"]:
        return gauge.nearness(parts, values["poses"], values["points"])

    def moved_points(self, similarity: gauge.Similarity, parts: gauge.Parts, points: Array) -> Array:
        return similarity.move_points(parts, points)


@dataclasses.dataclass(frozen=True)
class DepthFrame(_PosedFrame):
    """The points are inverse depths in their host frames."""

    def with_fixed_points(self, pins: gauge.Pins, parts: gauge.Parts, points: Variable) -> gauge.Pins:
        if points.width and points.fixed is None:
            return pins
        return pins.adding(scales=parts.by_image(parts.point_images, (~points.unfixed().any(1)).astype(np.int32)) > 0)

    def inverse_depths(self, point_images: Int[Array, "points"], values: Values) -> Float[Array, "points"]:
        return values["points"][:, 0]

    def moved_points(self, similarity: gauge.Similarity, parts: gauge.Parts, points: Array) -> Array:
        return points / parts.to_points(similarity.scale)[:, None]
