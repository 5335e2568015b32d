"""Steps for 3D points that are tied to the nearest pose that sees them, their anchor.

A point follows its anchor, and its depth gets an axis of its own, without which float32 cannot resolve it for far
points. Along that axis it moves so that its projections in the other images change linearly, which keeps a long step
true. How that is depends on its `perspective`: the relative change of its depth in those images, over that of its
distance from the anchor. This is 1 for a far point, which then steps in inverse distance, and 0 for one that is much
nearer to its anchor than to the others, which steps in a straight line.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.geometry import se3, so3
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import dot, take
from jaxba.solver.kernels import together
from jaxba.solver.manifolds import REACH
from jaxba.solver.problem import Slot

Columns3 = list[Float[Array, "points"]]

# On real scenes, a third of each or three times as much does about as well.
_ALL_DEPTHS, _NEAR_DEPTHS = 0.1, 0.005


def _cross(a: Columns3, b: Columns3) -> Columns3:
    return [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]


def _per_point(table: Float[Array, "poses k"], anchors: Slot) -> list[Float[Array, "points"]]:
    return [take(column, jnp.maximum(anchors.index, 0)) for column in lax.optimization_barrier(table.T)]


def _typical_distance(ray: Columns3, anchors: Slot) -> Float[Array, ""]:
    """A power mean, of order -1/2. Points at infinity hardly change it, nor do a few in a camera's centre."""
    squared = dot(ray, ray)
    counts = (squared > 0) & (anchors.index >= 0)
    terms = jnp.where(counts, lax.rsqrt(jnp.sqrt(jnp.where(counts, squared, 1))), 0)
    total, count = collectives.total((terms.sum(), counts.sum(dtype=squared.dtype)))
    return (count / jnp.where(total > 0, total, 1)) ** 2


def depth_damping(damping: Float[Array, ""], ray: Columns3, anchors: Slot) -> Float[Array, "2"]:
    """a and b, where a row's depth z is damped by a + b / z^2 times the row's information about a sideways step.

    A step's error in a row is the relative change of its depth times the shift of its projection, and a camera's step
    shifts near points the most. Damping the point itself would not do, since the whole scene can move around it.
    The first term keeps far points from overshooting in the first, rough steps. Later it would hold them back.
    """
    early = _ALL_DEPTHS * jnp.maximum(damping - 1e-6, 0)
    return jnp.stack([early, _NEAR_DEPTHS * damping * _typical_distance(ray, anchors) ** 2])


def ray_axes(points: Float[Array, "points 3"], poses: Float[Array, "poses 3 4"], anchors: Slot) -> list[Columns3]:
    """Two axes across each point's ray and one along it, all about as long as the ray."""
    x, y, z = ray = [p - c for p, c in zip(jnp.unstack(points, axis=1), _per_point(se3.center(poses), anchors))]
    wide = abs(x) > abs(z)
    across = [jnp.where(wide, -y, 0), jnp.where(wide, x, -z), jnp.where(wide, 0, y)]
    length = abs(x) + abs(y) + abs(z)
    inverse = 1 / jnp.where(length > 0, length, 1)
    flat = together([*across, *(entry * inverse for entry in _cross(ray, across)), *ray])
    return [flat[:3], flat[3:6], flat[6:]]


def outward_limit(perspective: Float[Array, "points"]) -> Float[Array, "points"]:
    """The step along the ray that takes a point to about ten times its distance."""
    return REACH / jnp.maximum(perspective, 1 - REACH)


def screwed(steps: Float[Array, "poses 6"]) -> Float[Array, "poses 6"]:
    """Steps along arcs, which are exact for cameras that circle a point, or that move as one with their points."""
    turns, slides = jnp.split(steps, 2, 1)
    across = jnp.cross(turns, slides)
    return jnp.concatenate([turns, slides + across / 2 + jnp.cross(turns, across) / 6], 1)


class Straight(NamedTuple):
    """The part of the points' steps that answers the cameras' translations, and the turn that all cameras share."""

    shifts: Columns3
    turn: Float[Array, "3"]  # in the world's axes


def follow(
    points: Float[Array, "points 3"],
    shifts: Float[Array, "points 3"],
    poses: Float[Array, "poses 3 4"],
    moved_poses: Float[Array, "poses 3 4"],
    pose_steps: Float[Array, "poses 6"],
    anchors: Slot,
    straight: Straight,
    perspective: Float[Array, "points"],
) -> Float[Array, "points 3"]:
    """To first order `points + shifts`, but carried along with the anchor.

    The `straight` part is taken in a straight line, which is exact for it: as a baseline halves, so do
    the depths. The rest is an angle, and so grows with the depth at which the point ends.
    """
    turns, slides = (so3.apply(poses[..., :3].mT, part) for part in jnp.split(pose_steps, 2, 1))
    table = jnp.concatenate([se3.center(poses), turns, slides], 1)
    carry = se3.from_parts(so3.exp(-turns), se3.center(moved_poses)).reshape(-1, 12)
    columns = _per_point(jnp.concatenate([table, carry], 1), anchors)
    center, turn, slide = columns[:3], columns[3:6], columns[6:9]

    ray = [p - c for p, c in zip(jnp.unstack(points, axis=1), center)]
    whole = [sum(terms) for terms in zip(jnp.unstack(shifts, axis=1), _cross(turn, ray), slide)]
    linear = [sum(terms) for terms in zip(straight.shifts, _cross(list(straight.turn), ray), slide)]
    angular = [w - x for w, x in zip(whole, linear)]
    squared = dot(ray, ray)
    inverse = 1 / jnp.where(squared > 0, squared, 1)
    straight_out, angular_out = dot(linear, ray) * inverse, dot(angular, ray) * inverse
    # A long step inwards is no better than a guess. Taken straight, it would strand the point in its anchor's centre.
    perspective = 1 - (1 - perspective) / (1 + (jnp.minimum(angular_out, 0) / 0.1) ** 2)
    limited = jnp.minimum(angular_out, outward_limit(perspective))
    growth = jnp.maximum(1 + perspective * straight_out, 1 - REACH) / (1 - perspective * limited)
    stretch = 1 + straight_out + growth * limited
    # In a camera's centre, a residual would be nothing but rounding.
    nearest = (1e-6 if squared.dtype.itemsize == 8 else 1e-4) * _typical_distance(ray, anchors)
    stretch = jnp.maximum(stretch, jnp.clip(nearest * jnp.sqrt(inverse), (1 - REACH) / (1 + abs(limited)), 1))
    moved = [stretch * (r + a - angular_out * r) + s - straight_out * r for r, a, s in zip(ray, angular, linear)]
    return jnp.stack(together([dot(columns[i : i + 3], moved) + columns[i + 3] for i in (9, 13, 17)]), -1)
