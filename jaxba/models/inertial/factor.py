"""The velocities and biases of a scene's frames, and the residual that ties them to the readings."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, is_traced, namespace, pytree, where
from jaxba.geometry import so3
from jaxba.geometry.losses import Squared
from jaxba.models import inputs
from jaxba.models.gauge.roles import Measures, Role
from jaxba.models.inertial.preintegration import Preintegrated, densities
from jaxba.solver.manifolds import POSE
from jaxba.solver.problem import Factor, Slot, Variable


def sensor_pose(cam_from_world: Float[Array, "... 3 4"], cam_from_imu: Float[Array, "... 3 4"]) -> tuple[Array, Array]:
    """The sensor's axes and position in the world."""
    to_world = cam_from_world[..., :3].mT
    return so3.multiply(to_world, cam_from_imu[..., :3]), so3.apply(
        to_world, cam_from_imu[..., 3] - cam_from_world[..., 3]
    )


def predicted(pose: Array, motion: Array, cam_from_imu: Array, readings: Preintegrated, gravity: Array) -> Any:
    """The sensor's axes, position and velocity at the end of one interval. A motion is a velocity, then the biases."""
    (axes, position), (turn, shift, push) = sensor_pose(pose, cam_from_imu), readings.corrected(motion[3:])
    fall = gravity * readings.duration
    position += (motion[:3] + fall / 2) * readings.duration + so3.apply(axes, shift)
    return so3.multiply(axes, turn), position, motion[:3] + fall + so3.apply(axes, push)


def _error(*arguments: Any) -> Float[Array, "21"]:
    """In standard deviations: how the second frame differs from its prediction, the biases' change, and the biases."""
    first, second, motion, next_motion, cam_from_imu, (readings, whitening, bias_weights), gravity = arguments
    xp, (axes, position) = namespace(arguments), sensor_pose(second, cam_from_imu)
    expected, to_start = (
        predicted(first, motion, cam_from_imu, readings, gravity),
        sensor_pose(first, cam_from_imu)[0].T,
    )
    shifts = (so3.apply(to_start, x) for x in (position - expected[1], next_motion[:3] - expected[2]))
    error = xp.concatenate([so3.log(so3.multiply(expected[0].T, axes)), *shifts])
    biases = xp.concatenate([next_motion[3:] - motion[3:], motion[3:]])
    return xp.concatenate([so3.apply(whitening, error), bias_weights * biases])


@pytree
class Inertial:
    """A scene's `imu=`. Build it with `of`. Interval k of the readings leads from frame k to the next.

    Attributes:
        velocities: Of the sensor, in the world's axes.
        biases: Of the gyroscope, then the accelerometer. Each frame's hold until the next.
        cam_from_imu: On a rig, rig from IMU. It is held, unless the solve gets `Fixed(cam_from_imu=False)`.
    """

    preintegrated: Preintegrated
    velocities: Float[Array, "frames 3"]
    biases: Float[Array, "frames 6"]
    cam_from_imu: Float[Array, "3 4"]
    gravity: Float[Array, "3"]
    walk: Float[Array, "6"]
    bias_sigma: Float[Array, "6"]
    mask: Bool[Array, "intervals"]

    @classmethod
    def of(
        cls,
        preintegrated: Preintegrated,
        *,
        gyroscope_walk: Any,
        accelerometer_walk: Any,
        cam_from_imu: Float[Array, "3 4"] | None = None,
        gravity: Any = (0.0, 0.0, -9.81),
        velocities: Float[Array, "frames 3"] | None = None,
        biases: Float[Array, "*frames 6"] | None = None,
        bias_sigma: Any = (0.1, 1.0),
        mask: Bool[Array, "intervals"] | None = None,
    ) -> "Inertial":
        """From the readings between all consecutive frames.

        Args:
            gyroscope_walk: The density of its bias's random walk, in rad/s²/√Hz.
            accelerometer_walk: The same in m/s³/√Hz.
            cam_from_imu: `[3, 4]` or `[4, 4]`. The default is the identity.
            gravity: The acceleration of a falling body, in the world's axes.
            velocities: To start from. The default is zeros; `initialize` estimates them.
            biases: To start from. The default is those of the preintegration.
            bias_sigma: How far each sensor's first bias may be from zero. Infinity leaves it free.
            mask: A false interval has no effect, as for a gap in the readings.
        """
        if not isinstance(preintegrated, Preintegrated) or not (count := len(preintegrated.duration)):
            raise TypeError("the readings must be what jaxba.imu.preintegrate returns, for at least one interval")
        if biases is None:
            biases = preintegrated.biases[np.minimum(np.arange(count + 1), count - 1)]
        biases = inputs.shaped("biases", inputs.floats(biases), (6,), (count + 1, 6))
        velocities = np.zeros((count + 1, 3)) if velocities is None else velocities
        mount = np.eye(3, 4) if cam_from_imu is None else cam_from_imu
        gravity = inputs.shaped("gravity", inputs.floats(gravity), (3,))
        sigma = inputs.shaped("bias_sigma", inputs.floats(bias_sigma), (2,))
        if not is_traced(sigma) and not (sigma > 0).all():
            raise ValueError(f"bias_sigma must be positive, got {bias_sigma}")
        found = cls(
            preintegrated,
            inputs.shaped("velocities", inputs.floats(velocities), (count + 1, 3)),
            namespace(biases).broadcast_to(biases, (count + 1, 6)),
            inputs.shaped("cam_from_imu", inputs.floats(mount), (3, 4), (4, 4))[:3],
            gravity,
            densities(gyroscope_walk=gyroscope_walk, accelerometer_walk=accelerometer_walk),
            sigma.repeat(3),
            inputs.booleans("mask", np.ones(count, bool) if mask is None else mask, (count,)),
        )
        for name in ("velocities", "biases", "cam_from_imu", "gravity"):
            if not is_traced(x := getattr(found, name)) and not np.isfinite(x).all():
                raise ValueError(f"{name} must be finite")
        if not is_traced(found.cam_from_imu) and not so3.is_near_rotation(np.asarray(found.cam_from_imu)[:, :3]):
            raise ValueError("cam_from_imu does not hold a rotation matrix")
        if not is_traced(gravity) and not np.asarray(gravity).any():
            raise ValueError("gravity must not be zero")
        return found

    def variables(self, hold_mount: bool) -> dict[str, Variable]:
        """Those that `Scene.to_problem` adds: "motions", each a velocity and the biases, and "cam_from_imu"."""
        motions = namespace(self).concatenate([self.velocities, self.biases], 1)
        mount = Variable(self.cam_from_imu[None], POSE, axes=() if hold_mount else None, role=Role.INVARIANT)
        return {"motions": Variable(motions, role=Role.MOTION), "cam_from_imu": mount}

    def with_values(self, values: dict[str, Array]) -> "Inertial":
        """With the values of those variables."""
        motions, mount = values["motions"], values["cam_from_imu"][0]
        return dataclasses.replace(self, velocities=motions[:, :3], biases=motions[:, 3:], cam_from_imu=mount)

    def factor(self) -> Factor:
        """The readings, as a factor on those variables and "poses"."""
        xp, readings, mask = namespace(self), self.preintegrated, self.mask
        identity, starts = np.eye(9, dtype=readings.position.dtype)[None], np.arange(len(mask), dtype=np.int32)
        within = readings.position_variance[:, None, None] * identity * (np.arange(9) // 3 == 1)[None, None]
        covariance = where(mask, readings.error_covariance + within, identity)
        # Scaled to a diagonal of ones, since float32 could not hold the products of these tiny numbers.
        scale = covariance.diagonal(0, 1, 2)[:, None] ** -0.5
        whitening = xp.linalg.inv(xp.linalg.cholesky(covariance * scale * scale.mT)) * scale
        is_first = (xp.cumsum(mask) == 1)[:, None]
        weights = (
            1 / (self.walk[None] * xp.sqrt(where(mask, readings.duration, 1))[:, None]),
            is_first / self.bias_sigma[None],
        )
        slots = [Slot(name, starts + later) for name in ("poses", "motions") for later in (0, 1)]
        return Factor(
            _error,
            (*slots, Slot("cam_from_imu", 0 * starts)),
            data=(readings, whitening, xp.concatenate(weights, 1)),
            parameters=self.gravity,
            mask=mask,
            loss=Squared(),
            prior=True,
            stiff=True,
            measures=Measures.ACCELERATION,
        )
