"""Sums the readings between two frames into one measurement of their motion (Forster et al., 2017)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import (
    Array,
    all_finite,
    exact_products,
    grown,
    has_x64,
    is_traced,
    namespace,
    positive,
    pytree,
    where,
)
from jaxba.geometry import se3, so3
from jaxba.models import inputs
from jaxba.solver.backend.tuning import supports_float64
from jaxba.solver.programs.capacities import rounded_up
from jaxba.solver.programs.store import is_inside_jit, run_for_host


@pytree
class Preintegrated:
    """For each interval, how the sensor would have moved from rest without gravity, in its axes at the start.

    Attributes:
        rotation: The sensor's axes at the end.
        duration: In seconds.
        biases: Those that were taken off the readings.
        bias_jacobian: Of (rotation, position, velocity) by the biases. A rotation vector applies on the right.
        error_covariance: Of the same nine numbers.
        position_variance: What white noise adds to it on each axis of position, by varying within the samples. It is
            a three-hundredth of the rest at nine samples, and keeps an interval of one sample from seeming exact.
    """

    rotation: Float[Array, "intervals 3 3"]
    position: Float[Array, "intervals 3"]
    velocity: Float[Array, "intervals 3"]
    duration: Float[Array, "intervals"]
    biases: Float[Array, "intervals 6"]
    bias_jacobian: Float[Array, "intervals 9 6"]
    error_covariance: Float[Array, "intervals 9 9"]
    position_variance: Float[Array, "intervals"]

    @property
    @exact_products
    def covariance(self) -> Float[Array, "intervals 9 9"]:
        """Of the logarithm of `rotation`, then `position`, then `velocity`, as GTSAM's `preintMeasCov`."""
        xp = namespace(self)
        to_logarithm = xp.linalg.inv(se3.left_jacobian(-so3.log(self.rotation)))
        matrix = self.error_covariance
        for _ in range(2):
            matrix = xp.concatenate([to_logarithm @ matrix[..., :3, :], matrix[..., 3:, :]], -2).mT
        return matrix

    def corrected(self, biases: Float[Array, "... 6"]) -> tuple[Array, Array, Array]:
        """The rotation, position and velocity for other biases, to first order."""
        change = so3.apply(self.bias_jacobian, biases - self.biases)
        rotation = so3.multiply(self.rotation, so3.exp(change[..., :3]))
        return rotation, self.position + change[..., 3:6], self.velocity + change[..., 6:]


def _motion(readings: Float[Array, "samples 6"], dt: Float[Array, "samples"]) -> tuple[Array, Array, Array]:
    def turned(rotation: Array, turn: Array) -> tuple[Array, Array]:
        return rotation @ turn, rotation

    increments = readings * dt[:, None]
    last, rotations = jax.lax.scan(turned, jnp.eye(3, dtype=readings.dtype), so3.exp(increments[:, :3]))
    pushes, time_left = (rotations @ increments[:, 3:, None])[..., 0], jnp.cumsum(dt[::-1])[::-1] - dt / 2
    return last, time_left @ pushes, pushes.sum(0)


def _interval(readings: Array, dt: Array, biases: Array, noise: Float[Array, "6"]) -> Preintegrated:
    """A bias moves all readings together and noise moves each by itself, so one Jacobian gives the effect of both."""
    readings = where(dt > 0, readings - biases[None], 0)
    (rotation, position, velocity), pull_back = jax.vjp(lambda x: _motion(x, dt), readings)
    axes = jnp.eye(9, dtype=readings.dtype)
    (jacobian,) = jax.vmap(pull_back)((rotation[None] @ so3.hat(axes[:, :3]) / 2, axes[:, 3:6], axes[:, 6:]))
    spread = (jacobian * noise[None, None] / jnp.sqrt(positive(dt))[None, :, None]).reshape(9, -1)
    uncertainty = -jacobian.sum(1), spread @ spread.T, (noise[3:] ** 2).mean() * (dt**3).sum() / 12
    return Preintegrated(rotation, position, velocity, dt.sum(), biases, *uncertainty)


@exact_products
def _intervals(readings: Array, dt: Array, biases: Array, noise: Array) -> Preintegrated:
    found = jax.vmap(_interval, (0, 0, 0, None))(readings, dt, biases, noise)
    return dataclasses.replace(found, duration=jnp.where((dt >= 0).all(1), found.duration, np.nan))


def densities(**given: Any) -> Float[Array, "6"]:
    """One for each axis of the two sensors, from a number or three for each."""
    found = [inputs.broadcast(name, x, (3,)) for name, x in given.items()]
    for name, x in zip(given, found):
        if not is_traced(x) and not ((x > 0) & (x < np.inf)).all():
            raise ValueError(f"{name} must be positive and finite, got {given[name]}")
    return namespace(found).concatenate(found)


def preintegrate(
    gyroscope: Float[Array, "intervals samples 3"],
    accelerometer: Float[Array, "intervals samples 3"],
    dt: Float[Array, "intervals samples"],
    *,
    gyroscope_noise: Any,
    accelerometer_noise: Any,
    biases: Float[Array, "... 6"] | None = None,
) -> Preintegrated:
    """One measurement for each interval, with its covariance. It is differentiable.

    Args:
        gyroscope: In rad/s.
        accelerometer: In m/s². At rest it reads 9.81 upwards.
        dt: How long each reading holds, in seconds. Where it is 0, the sample is padding.
        gyroscope_noise: A density, in rad/s/√Hz, as data sheets and Kalibr give it. One number, or one for each axis.
        accelerometer_noise: The same in m/s²/√Hz.
        biases: `[6]` or `[intervals, 6]`, zeros by default. A solve corrects to first order for how far its own differ.

    Raises:
        ValueError: For a negative `dt`, an interval with no readings, or one that is not finite. If they are traced, a
            solve gets the status `INVALID_INPUT` instead.
    """
    dt = inputs.shaped("dt", inputs.floats(dt), ("intervals", "samples"))
    streams = {"gyroscope": gyroscope, "accelerometer": accelerometer}
    streams = {name: inputs.shaped(name, inputs.floats(x), (*dt.shape, 3)) for name, x in streams.items()}
    noise = densities(gyroscope_noise=gyroscope_noise, accelerometer_noise=accelerometer_noise)
    biases = inputs.shaped("biases", inputs.floats(np.zeros(6) if biases is None else biases), (6,), (len(dt), 6))
    if not is_traced(biases) and not np.isfinite(biases).all():
        raise ValueError("biases must be finite")
    if not is_traced(dt):
        faults = {"time runs backwards, since dt is negative,": dt < 0, "dt is not finite": ~np.isfinite(dt)}
        for name, x in streams.items():
            faults[f"the {name}'s reading is not finite"] = False if is_traced(x) else ~all_finite(x, 2) & (dt > 0)
        for fault, found in faults.items():
            if np.any(found):
                interval, sample = np.argwhere(found)[0]
                raise ValueError(f"{fault} at sample {sample} of interval {interval}")
        if (empty := ~(dt > 0).any(1)).any():
            raise ValueError(f"interval {np.argmax(empty)} has no readings")

    xp = namespace(streams, dt, biases, noise)
    readings = xp.concatenate(list(streams.values()), 2)
    dt, biases, noise = (xp.asarray(x, readings.dtype) for x in (dt, xp.broadcast_to(biases, (len(dt), 6)), noise))
    if is_traced(readings, dt, biases, noise) or is_inside_jit():
        return jax.jit(_intervals)(readings, dt, biases, noise)
    sizes = rounded_up(len(dt), 128), rounded_up(max(dt.shape[1], 2), 64)
    readings, dt, biases, noise = jax.device_get((readings, dt, biases, noise))
    with jax.enable_x64(has_x64() or (readings.dtype == np.float64 and supports_float64())):
        found = run_for_host(_intervals, grown(readings, *sizes), grown(dt, *sizes), grown(biases, sizes[0]), noise)
    return jax.tree.map(lambda x: x[: len(dt)], found)
