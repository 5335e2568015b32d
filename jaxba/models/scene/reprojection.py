"""The bundle-adjustment residual."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, namespace
from jaxba.geometry import se3
from jaxba.geometry.cameras import CameraModel
from jaxba.solver.manifolds import Manifold


@dataclasses.dataclass(frozen=True)
class Reprojection:
    """Where a point appears in an image, less where it was observed.

    The arguments are the pose, on a rig the camera from the rig, then the calibration, the point and the measurement.
    That is a pixel, followed by (right x, baseline) if `stereo` and (depth, 1 / sigma) if `ranged`. Each pair adds an
    entry to the residual, which is zero where the pair's second number is. If depths are `relative`, their scale and
    shift come before the calibration.
    """

    model: CameraModel
    stereo: bool = False
    ranged: bool = False
    relative: bool = False

    def __call__(self, *arguments: Array) -> Float[Array, "... 2+"]:
        *poses, calibration, point, measured = arguments
        fit = poses.pop() if self.relative else None
        point, pixel = _in_camera(poses, point), measured[..., :2]
        xp, errors = namespace(point, measured), [self.model.residual(calibration, point, pixel)]
        if self.stereo:
            right_x, baseline = measured[..., 2], measured[..., 3]
            shifted = xp.stack([point[..., 0] - baseline, point[..., 1], point[..., 2]], -1)
            error = self.model.project(calibration, shifted)[..., 0] - right_x
            errors.append(xp.where(baseline != 0, error, 0)[..., None])
        if self.ranged:
            depth = self.model.depth(calibration, point)
            depth = depth if fit is None else fit[..., 0] * depth + fit[..., 1]
            errors.append(((depth - measured[..., -2]) * measured[..., -1])[..., None])
        return xp.concatenate(errors, -1) if errors[1:] else errors[0]


@dataclasses.dataclass(frozen=True)
class Depth:
    """How far in front of the camera the point is, from the arguments of `Reprojection`."""

    model: CameraModel
    relative: bool = False

    def __call__(self, *arguments: Array) -> Float[Array, "..."]:
        *poses, calibration, point, _ = arguments
        return self.model.depth(calibration, _in_camera(poses[:-1] if self.relative else poses, point))


def _in_camera(poses: list[Float[Array, "... 3 4"]], point: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
    for pose in poses:
        point = se3.apply(pose, point)
    return point


def _adjust_calibration(calibration: Float[Array, "... 4+k"], step: Float[Array, "... 4+k"]) -> Float[Array, "... 4+k"]:
    """Adds the step, but lets a focal length fall by at most a factor of 4, so that it keeps its sign."""
    moved = calibration + step
    collapses = (np.arange(moved.shape[-1]) < 2) & (moved * calibration < calibration**2 / 4)
    return namespace(moved).where(collapses, calibration / 4, moved)


CALIBRATION = Manifold(_adjust_calibration, magnitude=jnp.abs, difference=jnp.subtract)
