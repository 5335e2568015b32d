"""Puts a solution that was found with a free gauge back into the caller's frame and scale.

Each connected part gets the similarity, among those that leave its fixed values and its priors' residuals as they
are, that restores its mean camera position, its mean camera orientation and its size. Stray cameras are left out of
those means.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, pytree, where
from jaxba.geometry import se3, so3
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import add_at, take

# With baselines below about this share of the depth, size is read from the points instead of the cameras.
_SHORT_BASELINE = 0.03
# A camera counts in full up to this many times the typical distance, and not at all from twice as far.
_STRAY = 5


@pytree
class Parts:
    """Which part each image and point belongs to. Parts are numbered by one of their images."""

    of_images: Int[Array, "images"]
    observed_images: Bool[Array, "images"]
    point_images: Int[Array, "points"]  # an image that sees the point, or -1
    weights: Float[Array, "images"] | None = None  # of the cameras in `camera_mean`

    def total(self, per_image: Array) -> Array:
        return add_at(len(self.of_images), self.of_images, where(self.observed_images, per_image, 0))

    def by_image(self, images: Int[Array, "n"], x: Array) -> Array:
        """Sums by image, where -1 is none. Doing this before `total` keeps long float32 sums from drifting."""
        return collectives.total(add_at(len(self.of_images), jnp.maximum(images, 0), where(images >= 0, x, 0)))

    def mean(self, per_image: Float[Array, "images k"]) -> Array:
        """The mean of columns 1 on, which column 0 has already weighted."""
        total = self.total(per_image)
        return total[:, 1:] / jnp.where(total[:, :1] > 0, total[:, :1], 1)

    def camera_mean(self, per_image: Float[Array, "images k"]) -> Float[Array, "parts k"]:
        columns = _weighted(True, per_image)
        return self.mean(columns if self.weights is None else self.weights[:, None] * columns)

    def to_images(self, per_part: Array) -> Array:
        return take(per_part, self.of_images)

    def to_points(self, per_part: Array) -> Array:
        return take(self.to_images(per_part), jnp.maximum(self.point_images, 0))


def _weighted(weight: Array, x: Float[Array, "n ..."]) -> Float[Array, "n k"]:
    ones = jnp.ones((len(x), 1), x.dtype)
    return where(weight, jnp.concatenate([ones, x.reshape(len(x), -1)], 1), 0)


def _positive(x: Array) -> Array:
    return jnp.where(x > 0, x, 1)


def _spread(parts: Parts, centers: Float[Array, "images 3"]) -> tuple[Float[Array, "parts 3"], Float[Array, "parts"]]:
    """Each part's mean camera position, and its cameras' mean squared distance from it."""
    middle = parts.camera_mean(centers)
    return middle, parts.camera_mean(((centers - parts.to_images(middle)) ** 2).sum(1))[:, 0]


def _turns(given: Float[Array, "images 3 4"], solved: Float[Array, "images 3 4"]) -> Float[Array, "images 4"]:
    """The quaternion that would turn each camera back."""
    return so3.to_quaternion(so3.multiply(given[..., :3].mT, solved[..., :3]))


def without_strays(
    parts: Parts,
    given: tuple[Float[Array, "images 3 4"], Float[Array, "points"]],
    solved: tuple[Float[Array, "images 3 4"], Float[Array, "points"]],
) -> Parts:
    """Gives no weight to a camera that is far from the others, or that the solve moved far more than the others.

    Each state is a pair of poses and the points' inverse depths. The weights are smooth in them, and exactly 1 in a
    scene with no such camera.
    """
    centers, turns = jnp.stack([se3.center(x[0]) for x in (given, solved)], 1), _turns(given[0], solved[0])
    # Beside the depth, cameras this close together are in one place, and a move this short marks none of them out.
    short = jnp.stack([parts.to_images(_SHORT_BASELINE / _mean_nearness(parts, x[1])) for x in (given, solved)], 1)

    def mean(weights: Array, x: Array) -> Array:
        return parts.to_images(dataclasses.replace(parts, weights=weights).camera_mean(x)).reshape(x.shape)

    def strayness(weights: Float[Array, "images"]) -> Float[Array, "images"]:
        middle, turn = jnp.split(mean(weights, jnp.concatenate([centers.reshape(-1, 6), turns], 1)), [6], 1)
        offsets = centers - middle.reshape(centers.shape)
        distances = jnp.sqrt((offsets**2).sum(2) + short**2)
        sizes, turn = _positive(mean(weights, distances)), jnp.concatenate([_positive(turn[:, :1]), turn[:, 1:]], 1)
        before, after = jnp.unstack(offsets / sizes[..., None], axis=1)
        shifted = ((so3.apply(so3.from_quaternion(turn), after) - before) ** 2).sum(1)
        turned = 4 * abs(1 - (turns * turn).sum(1) ** 2 / (turn**2).sum(1))  # about the squared angle
        moves = jnp.sqrt(shifted + turned + _SHORT_BASELINE**2 + (short[:, 0] / sizes[:, 0]) ** 2)
        return jnp.maximum(distances[:, 0] / sizes[:, 0], moves / _positive(mean(weights, moves)))

    # A mean that strays have drawn towards themselves hides them, so soft weights first lead it back.
    found = lax.fori_loop(0, 8, lambda _, x: strayness(1 / (1 + (x / 2) ** 4)), jnp.zeros_like(turns[:, 0]))
    x = jnp.clip(found / _STRAY - 1, 0, 1)
    return dataclasses.replace(parts, weights=1 - x * x * (3 - 2 * x))


def nearness(
    parts: Parts, poses: Float[Array, "images 3 4"], points: Float[Array, "points 3"]
) -> Float[Array, "points"]:
    """About the inverse of each point's distance from the cameras. Its mean is a size that far points leave alone."""
    middle, spread = _spread(parts, se3.center(poses))
    return lax.rsqrt(_positive(((points - parts.to_points(middle)) ** 2).sum(1) + parts.to_points(spread)))


@pytree
class Marks:
    """Positions or directions in the world, each of which belongs to an image."""

    images: Int[Array, "n"]
    mask: Bool[Array, "n"]
    vectors: Float[Array, "n 3"]


@pytree
class Pins:
    """What must not change: places and directions, and the orientation or the scale around some images."""

    places: tuple[Marks, ...] = ()
    directions: tuple[Marks, ...] = ()
    turns: Bool[Array, "images"] | None = None
    scales: Bool[Array, "images"] | None = None

    def adding(self, **more: Marks | Array) -> "Pins":
        def joined(old: Array, new: Array) -> Array:
            return (*old, new) if isinstance(old, tuple) else new if old is None else old | new

        return dataclasses.replace(self, **{name: joined(getattr(self, name), new) for name, new in more.items()})


@pytree
class Similarity:
    """For each part, x -> scale * rotation (x - source) + target."""

    rotation: Float[Array, "parts 3 3"]
    scale: Float[Array, "parts"]
    source: Float[Array, "parts 3"]
    target: Float[Array, "parts 3"]

    def _matrix(self) -> Float[Array, "parts 3 4"]:
        linear = self.scale[:, None, None] * self.rotation
        return se3.from_parts(linear, self.target - so3.apply(linear, self.source))

    def move_points(self, parts: Parts, points: Float[Array, "points 3"]) -> Float[Array, "points 3"]:
        return where(parts.point_images >= 0, se3.apply(parts.to_points(self._matrix()), points), points)

    def move_poses(self, parts: Parts, poses: Float[Array, "images 3 4"]) -> Float[Array, "images 3 4"]:
        rotations = so3.multiply(poses[..., :3], parts.to_images(self.rotation).mT)
        # Not by way of the camera's centre, whose rounding a long lens would magnify.
        shifts = so3.apply(rotations, parts.to_images(self._matrix()[..., 3]))
        return se3.from_parts(rotations, parts.to_images(self.scale)[:, None] * poses[..., 3] - shifts)


@pytree
class Freedom:
    """For each part, the similarities that leave what is fixed in place."""

    shift: Bool[Array, "parts"]
    turn: Float[Array, "parts 3 3"]  # projects onto the free rotation axes
    scale: Bool[Array, "parts"]
    pivot: Float[Array, "parts 3"]  # what stays put, unless a shift is free


def _mean_nearness(parts: Parts, nearness: Float[Array, "points"]) -> Float[Array, "parts"]:
    return _positive(parts.mean(parts.by_image(parts.point_images, _weighted(True, nearness)))[:, 0])


def _outer(x: Float[Array, "n 3"]) -> Float[Array, "n 3 3"]:
    return x[:, :, None] * x[:, None]


def freedom(parts: Parts, poses: Float[Array, "images 3 4"], nearness: Float[Array, "points"], pins: Pins) -> Freedom:
    def none_in(mask: Bool[Array, "images"] | None) -> Bool[Array, "parts"]:
        return jnp.ones(len(poses), bool) if mask is None else parts.total(mask.astype(np.int32)) == 0

    def mean(marks: tuple[Marks, ...], function: Callable[[Marks], Array]) -> Array:
        return parts.mean(sum(parts.by_image(m.images, _weighted(m.mask, function(m))) for m in marks))

    eps = jnp.finfo(poses.dtype).eps
    shift, scale, pivot = none_in(None), none_in(pins.scales), jnp.zeros_like(poses[..., 3])
    turn = jnp.broadcast_to(jnp.eye(3, dtype=poses.dtype), (len(poses), 3, 3))
    lines = []  # for each kind of pin, the mean projector onto the lines that must keep their direction
    if pins.places:
        shift = none_in(sum(parts.by_image(m.images, m.mask.astype(np.int32)) for m in pins.places))
        pivot = mean(pins.places, lambda m: m.vectors)
        scatter = mean(
            pins.places, lambda m: _outer(m.vectors - take(parts.to_images(pivot), jnp.maximum(m.images, 0)))
        )
        extent = scatter[:, ::4].sum(1)
        extended = extent > (30 * eps) ** 2 * (_mean_nearness(parts, nearness) ** -2 + (pivot**2).sum(1))
        scale &= ~extended
        lines.append(where(extended, scatter / jnp.where(extended, extent, 1)[:, None], 0))
    if pins.directions:
        lines.append(mean(pins.directions, lambda m: _outer(m.vectors)))
    if lines:
        # If they are all one line, this projects onto it, and a turn about it is still free.
        total = jnp.stack(lines).sum(0)
        along = total / _positive(total[:, ::4].sum(1))[:, None]
        turn = where(
            total[:, ::4].sum(1) > 0, where((along**2).sum(1) > 1 - 30 * eps, along, 0).reshape(-1, 3, 3), turn
        )
    return Freedom(shift, where(none_in(pins.turns), turn, 0), scale, pivot)


def redundant_axes(parts: Parts, poses: Float[Array, "images 3 4"], free: Freedom) -> Bool[Array, "images 6"]:
    """Axes of the poses' steps that use up exactly the freedom if they are held."""
    count, rotations, centers = len(poses), poses[..., :3], se3.center(poses)
    leads = (parts.of_images == jnp.arange(count))[:, None]
    turn = so3.multiply(so3.multiply(rotations, free.turn), rotations.mT).diagonal(0, 1, 2)
    axes = turn.sum(1, keepdims=True)
    turns = leads & ((axes > 2) | ((axes > 0.5) & (jnp.arange(3)[None] == turn.argmax(1, keepdims=True))))

    # Scale is held where a change of it would move a camera the most.
    levers = abs(so3.apply(rotations, centers - parts.to_images(where(free.shift, centers, free.pivot))))
    levers = where(parts.observed_images & parts.to_images(free.scale), levers, 0)
    longest = parts.to_images(jnp.zeros(count, levers.dtype).at[parts.of_images].max(levers.max(1)))[:, None]
    places = jnp.arange(3 * count).reshape(count, 3)
    candidates = jnp.where((levers == longest) & (longest > 0), places, -1).max(1)
    scales = places == parts.to_images(jnp.full(count, -1).at[parts.of_images].max(candidates))[:, None]
    return jnp.concatenate([turns, (leads & free.shift[:, None]) | scales], 1)


def restoring_similarity(
    parts: Parts,
    given: tuple[Float[Array, "images 3 4"], Float[Array, "points"]],
    solved: tuple[Float[Array, "images 3 4"], Float[Array, "points"]],
    free: Freedom,
) -> Similarity:
    """The map from the frame of `solved` to that of `given`. Each is a pair of poses and the points' nearness."""
    (target, given_spread), (source, spread) = (_spread(parts, se3.center(x[0])) for x in (given, solved))
    given_near, near = (_mean_nearness(parts, x[1]) for x in (given, solved))

    def wide(squared_baseline: Array) -> Array:
        return squared_baseline**2 / (squared_baseline**2 + _SHORT_BASELINE**4)

    trust = wide(given_spread * given_near**2) * wide(spread * near**2)
    by_cameras = jnp.log(_positive(given_spread) / _positive(spread)) / 2
    scale = jnp.exp(trust * by_cameras + (1 - trust) * jnp.log(near / given_near))
    turn = parts.camera_mean(_turns(given[0], solved[0]))
    rotation = so3.from_quaternion(jnp.concatenate([_positive(turn[:, :1]), so3.apply(free.turn, turn[:, 1:])], 1))
    source, target = (where(free.shift, x, free.pivot) for x in (source, target))
    return Similarity(rotation, jnp.where(free.scale, scale, 1), source, target)
