"""Steps for 3D points that are tied to the nearest pose that sees them, their anchor.

A point follows its anchor, and its depth gets an axis of its own, without which float32 cannot resolve it for far
points. Along that axis it moves so that its projections in the other images change linearly, which keeps a long step
true. How that is depends on its `perspective`: the relative change of its depth in those images, over that of its
distance from the anchor. This is 1 for a far point, which then steps in inverse distance, and 0 for one that is much
nearer to its anchor than to the others, which steps in a straight line.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxba.arrays import Array, Values, dot, namespace, positive, pytree, static, stop_gradient, take, where
from jaxba.geometry import se3, so3
from jaxba.models.gauge.parts import largest_over_rows
from jaxba.solver.backend.fusion import in_one_kernel, unfused
from jaxba.solver.backend.packing import short_sum, sums
from jaxba.solver.devices import collectives
from jaxba.solver.manifolds import POSE, DepthDamping, Spacing
from jaxba.solver.problem import Problem
from jaxba.solver.rows import Reader

Columns3 = list[Float[Array, "points"]]

# A step takes an inverse distance at most this part of the way to zero.
REACH = 0.9
# The two terms of the depth damping. On real scenes, a third of each or three times as much does about as well.
_ALL_DEPTHS, _NEAR_DEPTHS = 0.1, 0.005


def _cross(a: Columns3, b: Columns3) -> Columns3:
    return [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]


def nearest_cameras(problem: Problem, points: str, poses: str) -> Int[Array, "points"]:
    """For each point, about the nearest camera that sees it, or -1. Its projection there is the most sensitive."""
    xp = namespace(problem)
    places, centers = stop_gradient((problem.values[points], se3.center(problem.values[poses])))
    index_bits = (1 << max(len(centers).bit_length(), 12)) - 1  # so that padding does not decide near ties

    def key(point: Reader, pose: Reader) -> Array:
        squared = sum((point.read(x) - pose.read(c)) ** 2 for x, c in zip(places.T, unfused(centers.T)))
        # Positive floats order as their bits do, so one maximum finds the least distance and carries its index.
        nearness = abs(1 / xp.asarray(squared, np.float32)).view(np.int32)
        return (nearness & ~index_bits) | pose.to_rows(pose.index)

    found = largest_over_rows(problem, points, poses, key)
    return xp.where(found >= 0, found & index_bits, -1)


@pytree
class PointAnchors:
    """The solver's `Anchors`, for points and cameras."""

    index: Int[Array, "points"]  # of each point's anchor, or -1
    points: str = static()
    variable: str = static()
    sideways_axis: int = static(default=3)  # a shift along the camera's x

    def _per_point(self, table: Float[Array, "poses k"]) -> list[Float[Array, "points"]]:
        return [take(column, jnp.maximum(self.index, 0)) for column in unfused(table.T)]

    def typical_distance(self, ray: Columns3) -> Float[Array, ""]:
        """A power mean, of order -1/2. Points at infinity hardly change it, nor do a few in a camera's centre."""

        def terms(ray: Columns3, index: Array) -> list[Array]:
            squared = dot(ray, ray)
            counts = (squared > 0) & (index >= 0)
            return [
                jnp.where(counts, lax.rsqrt(jnp.sqrt(jnp.where(counts, squared, 1))), 0),
                counts.astype(squared.dtype),
            ]

        total, count = collectives.total(sums(in_one_kernel(terms, ray, self.index)))
        return (count / positive(total)) ** 2

    def rays(self, points: Float[Array, "points 3"], poses: Float[Array, "poses 3 4"]) -> Columns3:
        ends = jnp.unstack(points, axis=1), self._per_point(se3.center(poses))
        return in_one_kernel(lambda *ends: [point - center for point, center in zip(*ends)], *ends)

    @staticmethod
    def axes(ray: Columns3) -> list[Columns3]:
        """Two axes across the ray and one along it, all about as long as the ray."""
        x, y, z = ray
        wide = abs(x) > abs(z)
        across = [jnp.where(wide, -y, 0), jnp.where(wide, x, -z), jnp.where(wide, 0, y)]
        inverse = 1 / positive(abs(x) + abs(y) + abs(z))
        return [across, [entry * inverse for entry in _cross(ray, across)], list(ray)]

    def depth_damping(self, damping: Float[Array, ""], typical_distance: Float[Array, ""]) -> DepthDamping:
        """A step's error in a row is the relative change of its depth times the shift of its projection, and a camera's
        step shifts near points the most. Damping the point itself would not do, since the whole scene can move around
        it. The first term keeps far points from overshooting in the first, rough steps. Later it would hold them back.
        """
        early = _ALL_DEPTHS * jnp.maximum(damping - 1e-6, 0)
        return early, _NEAR_DEPTHS * damping * typical_distance**2

    def limit(self, perspective: Float[Array, "points"]) -> Float[Array, "points"]:
        """The step along the ray that takes a point to about ten times its distance."""
        return REACH / jnp.maximum(perspective, 1 - REACH)

    def linear_part(self, variables: Any, values: Values, steps: Values, diagonals: Values) -> tuple[Values, Array]:
        """The translations of all poses, and the turn that all cameras share. That is passed on in the world's axes."""
        cameras, rotations = variables[self.variable], values[self.variable][..., :3]
        weights = cameras.spread_axes(diagonals[self.variable])[:, :3].sum(1, keepdims=True)
        turns = so3.apply(rotations.mT, cameras.spread_axes(steps[self.variable])[:, :3])
        totals = short_sum(jnp.concatenate([weights * turns, weights], 1))
        turn, linear = totals[:3] / positive(totals[3]), {}
        for name, variable in variables.items():
            if variable.manifold == POSE and variable.width:
                slides = variable.spread_axes(steps[name])[:, 3:]
                shared = so3.apply(rotations, turn[None]) if name == self.variable else jnp.zeros_like(slides)
                linear[name] = variable.select_axes(jnp.concatenate([shared, slides], 1))
        return linear, turn

    def retract(
        self, variables: Any, values: Values, steps: Values, response: Columns3, shared: Array, spacing: Spacing
    ) -> Values:
        """To first order each value plus its step, but cameras move along arcs and carry their points with them.

        The points' `response` is taken in a straight line, which is exact for it: as a baseline halves, so do the
        depths. The rest of a step is an angle, and so grows with the depth at which the point ends.
        """
        cameras, poses, points = variables[self.variable], values[self.variable], values[self.points]
        turns, slides = jnp.split(cameras.spread_axes(steps[self.variable]), 2, 1)
        # An arc is exact for cameras that circle a point, or that move as one with their points.
        across = jnp.cross(turns, slides)
        arcs = jnp.concatenate([turns, slides + across / 2 + jnp.cross(turns, across) / 6], 1)
        moved_poses = cameras.retract(poses, cameras.select_axes(arcs))

        turns, slides = (so3.apply(poses[..., :3].mT, part) for part in (turns, slides))
        carry = se3.from_parts(so3.exp(-turns), se3.center(moved_poses)).reshape(-1, 12)
        columns = self._per_point(jnp.concatenate([se3.center(poses), turns, slides, carry], 1))
        by_axis = (jnp.unstack(x, axis=-1) for x in (points, steps[self.points], shared))
        carried = jnp.stack(in_one_kernel(self._carried, *by_axis, response, columns, spacing), -1)
        moves = variables[self.points].unfixed().any(1)
        return {self.variable: moved_poses, self.points: where(moves, carried, points)}

    def _carried(
        self, point: Columns3, step: Columns3, shared: Any, response: Columns3, anchor: list[Array], spacing: Spacing
    ) -> Columns3:
        """`anchor` has its centre, its turn and slide, and the motion that carries the ray to its new place."""
        center, turn, slide = anchor[:3], anchor[3:6], anchor[6:9]
        ray = [p - c for p, c in zip(point, center)]
        whole = [sum(terms) for terms in zip(step, _cross(turn, ray), slide)]
        linear = [sum(terms) for terms in zip(response, _cross(shared, ray), slide)]
        moved = self._moved_ray(ray, linear, [w - x for w, x in zip(whole, linear)], spacing)
        return [dot(anchor[i : i + 3], moved) + anchor[i + 3] for i in (9, 13, 17)]

    def _moved_ray(self, ray: Columns3, linear: Columns3, angular: Columns3, spacing: Spacing) -> Columns3:
        squared, (perspective, typical_distance) = dot(ray, ray), spacing
        inverse = 1 / positive(squared)
        linear_out, angular_out = dot(linear, ray) * inverse, dot(angular, ray) * inverse
        # A long step inwards is only a guess. Taken straight, it would strand the point in its anchor's centre.
        perspective = 1 - (1 - perspective) / (1 + (jnp.minimum(angular_out, 0) / 0.1) ** 2)
        limited = jnp.minimum(angular_out, self.limit(perspective))
        growth = jnp.maximum(1 + perspective * linear_out, 1 - REACH) / (1 - perspective * limited)
        stretch = 1 + linear_out + growth * limited
        # In a camera's centre, a residual would be nothing but rounding.
        nearest = (1e-6 if squared.dtype.itemsize == 8 else 1e-4) * typical_distance
        stretch = jnp.maximum(stretch, jnp.clip(nearest * jnp.sqrt(inverse), (1 - REACH) / (1 + abs(limited)), 1))
        return [stretch * (r + a - angular_out * r) + s - linear_out * r for r, a, s in zip(ray, angular, linear)]
