"""The similarity that puts a solution, found with a free gauge, back into the caller's frame and scale.

Each connected part gets the one, among those that are free, that restores its mean camera position, its mean camera
orientation and its size. Stray cameras are left out of those means.
"""

from typing import NamedTuple

from jaxtyping import Float, Int

from jaxba.arrays import Array, namespace, positive, repeat
from jaxba.geometry import se3, so3
from jaxba.geometry.similarity import Similarity, translation_map
from jaxba.models.gauge.freedom import Freedom
from jaxba.models.gauge.parts import Parts

# With baselines below about this share of the depth, size is read from the points instead of the cameras.
_SHORT_BASELINE = 0.03
# A camera counts in full up to this many times the typical distance, and not at all from twice as far.
_STRAY = 5


class Geometry(NamedTuple):
    """A scene's cameras and points, before or after the solve."""

    poses: Float[Array, "cameras 3 4"]
    points: Float[Array, "points 3"] | None  # None if they are inverse depths
    inverse_depths: Float[Array, "points"]  # from the cameras below
    cameras: Int[Array, "points"]

    def mean_over_points(self, parts: Parts, x: Float[Array, "points"]) -> Float[Array, "parts"]:
        total = parts.total_of(self.cameras, namespace(x).stack([x, namespace(x).ones_like(x)]).T)
        return positive(total[:, 0] / positive(total[:, 1]))

    def extent(self, parts: Parts, weights: Float[Array, "cameras"]) -> tuple[Array, Array, Array]:
        """For each part: the mean camera position, the mean squared distance of the cameras from it, and the mean
        inverse distance of the points from the cameras, which is a size that far points leave alone."""
        centers, nearness = se3.center(self.poses), self.inverse_depths
        middle = parts.mean(weights, centers)
        spread = parts.mean(weights, ((centers - parts.to_cameras(middle)) ** 2).sum(1))
        if self.points is not None:
            squared = ((self.points - parts.at(self.cameras, middle)) ** 2).sum(1) + parts.at(self.cameras, spread)
            nearness = 1 / namespace(squared).sqrt(positive(squared))
        return middle, spread, self.mean_over_points(parts, nearness)


def _rotation(quaternions: Float[Array, "n 4"]) -> Float[Array, "n 3 3"]:
    """From a mean of quaternions, which is zero for a part without cameras."""
    return so3.from_quaternion(
        namespace(quaternions).concatenate([positive(quaternions[:, :1]), quaternions[:, 1:]], 1)
    )


def _camera_weights(parts: Parts, states: list[Geometry], turns: Float[Array, "cameras 4"]) -> Float[Array, "cameras"]:
    """Gives no weight to a camera that is far from the others, or that the solve moved far more than the others.

    The weights are smooth in the values, and exactly 1 in a scene with no such camera.
    """
    xp = namespace(turns)
    centers = xp.stack([se3.center(x.poses) for x in states], 1)
    # Cameras this close together, compared with the depth, count as being in one place.
    nearness = xp.stack([x.mean_over_points(parts, x.inverse_depths) for x in states], 1)
    short = parts.to_cameras(_SHORT_BASELINE / nearness)

    def strayness(weights: Float[Array, "cameras"]) -> Float[Array, "cameras"]:
        def mean(x: Array) -> Array:
            return parts.to_cameras(parts.mean(weights, x))

        middle, turn = xp.split(mean(xp.concatenate([centers.reshape(-1, 6), turns], 1)), [6], 1)
        offsets = centers - middle.reshape(centers.shape)
        distances = xp.sqrt((offsets**2).sum(2) + short**2)
        sizes = positive(mean(distances))
        before, after = xp.unstack(offsets / sizes[..., None], axis=1)
        shifted = ((so3.apply(_rotation(turn), after) - before) ** 2).sum(1)
        turned = 4 * abs(1 - (turns * turn).sum(1) ** 2 / positive((turn**2).sum(1)))  # about the squared angle
        moves = xp.sqrt(shifted + turned + _SHORT_BASELINE**2 + (short[:, 0] / sizes[:, 0]) ** 2)
        return xp.maximum(distances[:, 0] / sizes[:, 0], moves / positive(mean(moves)))

    # Strays draw a plain mean towards themselves and so look less far off. Reweighting leads the mean back first.
    found = repeat(8, lambda x: strayness(1 / (1 + (x / 2) ** 4)), xp.zeros_like(turns[:, 0]))
    x = xp.clip(found / _STRAY - 1, 0, 1)
    return 1 - x * x * (3 - 2 * x)


def restoring_similarity(parts: Parts, given: Geometry, solved: Geometry, free: Freedom) -> Similarity:
    """For each part, the map from the frame of `solved` to that of `given`."""
    xp = namespace(solved)
    turns = so3.to_quaternion(so3.multiply(given.poses[..., :3].mT, solved.poses[..., :3]))
    weights = _camera_weights(parts, [given, solved], turns)
    (target, given_spread, given_near), (source, spread, near) = (x.extent(parts, weights) for x in (given, solved))

    def wide(squared_baseline: Array) -> Array:
        return squared_baseline**2 / (squared_baseline**2 + _SHORT_BASELINE**4)

    trust = wide(given_spread * given_near**2) * wide(spread * near**2)
    by_cameras = xp.log(positive(given_spread) / positive(spread)) / 2
    growth = xp.where(free.scale, trust * by_cameras + (1 - trust) * xp.log(near / given_near), 0)
    turn = parts.mean(weights, turns)
    rotation = _rotation(xp.concatenate([turn[:, :1], so3.apply(free.turn, turn[:, 1:])], 1))
    shift, vector = xp.zeros_like(source), so3.log(rotation)
    if free.compensation is not None:
        speed = so3.apply(free.compensation, xp.concatenate([vector, growth[:, None]], 1))
        shift = so3.apply(translation_map(vector, growth), speed)
    pivoted = Similarity(xp.exp(growth), rotation, shift)
    return pivoted._replace(shift=shift + so3.apply(free.shift, target - pivoted.move_points(source)))
