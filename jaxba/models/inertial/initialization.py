"""Gives a reconstruction from images alone its scale and its upright, by its readings. This runs on the host."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, cast_floats, is_traced, look_up
from jaxba.geometry import se3, so3
from jaxba.geometry.similarity import Similarity, best_rotation
from jaxba.models.gauge.priors_frame import limits
from jaxba.models.gauge.roles import moved
from jaxba.models.inertial.factor import Inertial, sensor_pose
from jaxba.models.scene.scene import Scene

# The readings are followed for this long at a time: enough to show a curve, and too short to drift.
_SEGMENT_SECONDS, _FEWEST_INTERVALS = 2.0, 4
# The standard deviations beyond which an estimate is refused: a share of the scale, and an angle.
_WORST_SCALE, _WORST_TILT = 0.1, math.radians(3)
# The accelerometer's bias mimics a tilt until the sensor turns, so it is taken to be about this small, in m/s².
_USUAL_BIAS = 0.2
_STEPS = 10


def _gyroscope_bias(imu: Inertial, axes: Float[Array, "frames 3 3"]) -> Float[Array, "6"]:
    """The one that makes the readings turn as the cameras do. That of the accelerometer is left at zero."""
    readings, biases = jax.tree.map(lambda x: x[imu.mask], imu.preintegrated), np.zeros(6)
    starts = np.flatnonzero(imu.mask)
    turns, slopes = axes[starts].mT @ axes[starts + 1], readings.bias_jacobian[:, :3, :3]
    for _ in range(3):
        errors = so3.log(readings.corrected(biases)[0].mT @ turns)
        biases[:3] += np.linalg.lstsq(slopes.reshape(-1, 3), errors.ravel())[0]
    left, whole = (np.sqrt((x**2).mean()) for x in (errors, so3.log(turns)))
    if left > max(0.5 * whole, 0.01):
        worst = starts[(errors**2).sum(1).argmax()]
        raise ValueError(
            f"the gyroscope does not turn as the cameras do, least of all from frame {worst} to the next: "
            "check cam_from_imu, the units and the clocks"
        )
    return biases


class _Segment(NamedTuple):
    """Consecutive frames. Each has a position and a velocity that are linear in (1, gravity, accelerometer bias)."""

    frames: slice
    positions: Float[Array, "n 3 7"]  # from rest at the origin
    velocities: Float[Array, "n 3 7"]
    line: Float[Array, "n 2"]  # 1 and the time, which the unknown start multiplies


def _segments(imu: Inertial, axes: Array, biases: Float[Array, "6"]) -> list[_Segment]:
    readings, found = imu.preintegrated, []
    _, shifts, pushes = readings.corrected(biases)
    duration, identity = readings.duration[:, None, None], np.eye(3)[None]
    turned = (
        look_up(axes, np.arange(len(duration))) @ x
        for x in (shifts[..., None], pushes[..., None], *np.split(readings.bias_jacobian[:, 3:, 3:], 2, 1))
    )
    shifts, pushes, shift_slopes, push_slopes = turned
    shifts = np.concatenate([shifts, identity * duration**2 / 2, shift_slopes], 2)
    pushes = np.concatenate([pushes, identity * duration, push_slopes], 2)

    def sums(x: Array) -> Array:
        return np.concatenate([0 * x[:1], x.cumsum(0)])

    for start, stop in np.flatnonzero(np.diff(np.r_[False, imu.mask, False])).reshape(-1, 2):
        count = min(int(duration[start:stop].sum() / _SEGMENT_SECONDS), int(stop - start) // _FEWEST_INTERVALS)
        for piece in np.array_split(np.arange(start, stop), max(count, 1)):
            velocities, times = sums(pushes[piece]), sums(readings.duration[piece])
            positions = sums(velocities[:-1] * duration[piece] + shifts[piece])
            found.append(_Segment(slice(piece[0], piece[-1] + 2), positions, velocities, np.c_[times**0, times]))
    return found


def _off_line(segment: _Segment, x: Float[Array, "n 3 k"]) -> Float[Array, "3n k"]:
    """What no choice of the first position and velocity explains."""
    flat = x.reshape(len(x), -1)
    return (flat - segment.line @ np.linalg.lstsq(segment.line, flat)[0]).reshape(-1, x.shape[2])


def _fit(terms: Float[Array, "n 7"], seen: Float[Array, "n"], imu: Inertial, spare: int, rescale: bool) -> Any:
    """The units in a metre, gravity and the bias, such that seen = units * terms (1, gravity, bias).

    The cameras' positions are the noisier side, so they stay alone on theirs. A fit of the inverse would shrink.
    """
    strength, linear = np.linalg.norm(imu.gravity), np.linalg.lstsq(terms[:, :4], seen)[0]
    units = np.linalg.norm(linear[1:]) / strength if rescale else 1.0
    gravity = linear[1:] if rescale else np.linalg.lstsq(terms[:, 1:4], seen - terms[:, 0])[0]
    bias, drift = np.zeros(3), imu.preintegrated.error_covariance[imu.mask, 3, 3].mean()
    for _ in range(_STEPS):
        gravity = gravity * strength / np.linalg.norm(gravity)
        tilts, metres = strength * np.linalg.svd(gravity[None])[2][1:].T, terms @ np.r_[1, gravity, bias]
        errors = seen - units * metres
        sigma = np.sqrt(errors @ errors / spare + units**2 * drift)
        slopes = np.c_[metres, terms[:, 1:4] @ tilts, terms[:, 4:]] * units / sigma
        beliefs = np.diag([1e-6 if rescale else 1e12, 1e-6, 1e-6, *[_USUAL_BIAS**-2] * 3])
        covariance = np.linalg.inv(slopes.T @ slopes + beliefs)
        step = covariance @ (slopes.T @ errors / sigma - beliefs @ np.r_[0, 0, 0, bias])
        units, gravity, bias = units * max(1 + step[0], 0.25), gravity + tilts @ step[1:3], bias + step[3:]
    return units, gravity * strength / np.linalg.norm(gravity), bias, np.sqrt(covariance.diagonal())


def _check(imu: Inertial, poses: Float[Array, "frames 3 4"]) -> None:
    if not (starts := np.flatnonzero(imu.mask)).size:
        raise ValueError("all intervals are masked")
    sound, frames = (
        so3.is_near_rotation(poses[..., :3]) & np.isfinite(poses).all((1, 2)),
        np.union1d(starts, starts + 1),
    )
    if not sound[frames].all():
        raise ValueError(f"frame {frames[np.argmin(sound[frames])]} has no valid pose: mask its intervals")
    readings, strength = imu.preintegrated, np.linalg.norm(imu.gravity)
    felt = np.median(np.linalg.norm(readings.velocity[starts], axis=1) / readings.duration[starts])
    if not strength / 4 < felt < 4 * strength:
        raise ValueError(
            f"the accelerometer mostly reads {felt:.3g}, but gravity is {strength:.3g}: it must be in m/s²"
        )


def initialize(scene: Scene) -> Scene:
    """The scene in metres and upright, with velocities and biases, ready for `solve`. It runs outside `jit`.

    The poses are those of a solve without the readings. A scene that stereo, depths or a rig give a scale keeps it.

    Raises:
        ValueError: If the motion does not determine the scale to 10%, or gravity to 3 degrees. That takes
            an acceleration that changes: at rest, in a steady cruise or in a mere turn, it cannot.
    """
    if not isinstance(scene, Scene) or scene.imu is None or is_traced(scene):
        raise TypeError("initialize takes a Scene with imu=, outside jit")
    scene = jax.device_get(scene)
    imu: Any = cast_floats(scene.imu, np.float64)
    poses, rescale = np.float64(scene.local_extrinsics), bool(limits(scene.replace(imu=None).to_problem()).may_rescale)
    _check(imu, poses)
    axes, centers = sensor_pose(poses, imu.cam_from_imu[None])[0], se3.center(poses)
    biases, levers = _gyroscope_bias(imu, axes), sensor_pose(poses, imu.cam_from_imu[None])[1] - centers
    segments = _segments(imu, axes, biases)
    # Where the cameras would be, and then where they are.
    tables = [np.concatenate([x.positions, centers[x.frames, :, None]], 2) for x in segments]
    for segment, table in zip(segments, tables):
        table[..., 0] -= levers[segment.frames]
    rows = np.concatenate([np.zeros((0, 8)), *map(_off_line, segments, tables)])
    if (spare := len(rows) - 6 * len(segments) - 3) < 6:
        raise ValueError("there are too few frames to find the scale and gravity: it takes five in a row")
    with np.errstate(all="ignore"):
        units, gravity, biases[3:], sigmas = (
            _fit(rows[:, :7], rows[:, 7], imu, spare, rescale) if rows[:, 7].any() else (0, 0, 0, np.full(3, np.inf))
        )
    for name, is_known in (("scale", sigmas[0] < _WORST_SCALE), ("gravity", sigmas[1:3].max() < _WORST_TILT)):
        if not is_known:
            raise ValueError(
                f"the motion does not determine the {name}: it takes an acceleration that changes. If it has one, "
                "check the accelerometer's sign, and that any lengths in the scene are metres"
            )

    velocities, unknowns = np.zeros((len(poses), 3)), np.r_[1, gravity, biases[3:]]
    for segment, table in zip(segments, tables):
        first = np.linalg.lstsq(segment.line, table[..., 7] / units - table[..., :7] @ unknowns)[0][1]
        velocities[segment.frames] = units * (first + segment.velocities @ unknowns)
    # The least turn that takes gravity to where it belongs, about the first camera.
    rotation = best_rotation(np.outer(imu.gravity, gravity) + 1e-9 * np.eye(3))
    scale = np.float64(1 / units if rescale else 1)
    change = Similarity(scale, rotation, centers[0] - scale * rotation @ centers[0]).for_all()
    imu = dataclasses.replace(imu, velocities=velocities, biases=np.tile(biases, (len(poses), 1)))
    variables = dataclasses.replace(scene, imu=imu).to_problem().variables
    return scene.with_values(
        {name: moved(x.role, x.values, change).astype(x.values.dtype) for name, x in variables.items()}
    )
