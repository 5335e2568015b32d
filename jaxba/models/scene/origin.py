"""Keeps a scene that lies far from the world's origin exact, even when `jit` rounds its arrays to float32."""

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, is_traced, namespace, pytree, where
from jaxba.geometry import se3, so3

# A scene is far away if its distance is this many times its size.
_FAR = 100


@pytree
class Origin:
    """The point that a scene's arrays are relative to.

    `position` is a float32 number, so it survives rounding. The remainders are the last bits that subtracting it
    dropped; with them the caller's numbers come back exactly.
    """

    position: Float[Array, "3"]
    translation_remainders: Float[Array, "images 3"]
    point_remainders: Float[Array, "points 3"]

    @classmethod
    def at(cls, position: Float[Array, "3"], poses: Array, points: Array) -> "Origin":
        """With no remainders for these."""
        return cls(position, *(np.zeros((len(x), 3), x.dtype) for x in (poses, points)))

    def world_poses(self, local: Float[Array, "... images 3 4"]) -> Float[Array, "... images 3 4"]:
        rounded = local.dtype != np.float64
        local, position, remainders = _widest(local, self.position, self.translation_remainders)
        rotations = local[..., :3]
        if rounded and namespace(local) is np:  # a rotation's rounding error would be magnified by the distance
            rotations = where(so3.is_near_rotation(rotations), so3.project(rotations), rotations)
        return se3.from_parts(rotations, local[..., 3] - so3.apply(rotations, position[..., None, :]) + remainders)

    def world_points(self, local: Float[Array, "... points 3"]) -> Float[Array, "... points 3"]:
        local, position, remainders = _widest(local, self.position, self.point_remainders)
        return local + position[..., None, :] + remainders


def _widest(*arrays: Array) -> tuple[Array, ...]:
    return arrays if is_traced(arrays) else tuple(np.asarray(x, np.float64) for x in arrays)


def _is_far(position: Float[Array, "3"], points: Float[Array, "points 3"], sizes: float) -> bool:
    return bool(np.linalg.norm(position) > sizes * np.median(np.linalg.norm(points - position, axis=1)) > 0)


def far_remainders(positions: Float[Array, "n 3"]) -> Float[Array, "n 3"] | None:
    """What float32 would drop from float64 host positions, if they are far from the origin."""
    if namespace(positions) is not np or positions.dtype != np.float64 or positions.ndim != 2:
        return None
    finite = positions[(abs(positions) < 1e30).all(1)]
    if not len(finite):
        return None
    middle = np.median(finite, 0)
    if np.linalg.norm(middle) <= _FAR * np.median(np.linalg.norm(finite - middle, axis=1)):
        return None
    with np.errstate(all="ignore"):
        return np.nan_to_num(positions - positions.astype(np.float32), posinf=0, neginf=0)


def localize(poses: Float[Array, "images 3 4"], points: Float[Array, "points 3"]) -> tuple[Array, Array, Origin | None]:
    """Poses and points relative to an origin near them. Only far, float64 host data gets one."""
    if namespace(poses, points) is not np or poses.dtype != np.float64:
        return poses, points, None
    with np.errstate(invalid="ignore"):  # what is unobserved may hold anything
        registered = so3.is_near_rotation(poses[..., :3]) & np.isfinite(poses).all((1, 2))
        sample = points[:: len(points) // 1000 + 1]
        sample = sample[np.isfinite(sample).all(1)]
        if not registered.any() or not len(sample):
            return poses, points, None
        position, middle = np.median(se3.center(poses[registered]), 0), np.median(sample, 0)
        if not _is_far(position, sample, _FAR):
            position = middle  # through a long lens, the points can be far although their cameras are farther
            if len(sample) < 10 or not _is_far(position, sample, 10 * _FAR):
                return poses, points, None
        position = position.astype(np.float32).astype(np.float64)
        shift = so3.apply(poses[..., :3], position)
        translations, local_points = poses[..., 3] + shift, points - position
        remainders = poses[..., 3] - (translations - shift), points - (local_points + position)
    return se3.from_parts(poses[..., :3], translations), local_points, Origin(position, *map(np.nan_to_num, remainders))
