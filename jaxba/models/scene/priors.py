"""What is known about a scene besides its pixels. Pass any number of these as a scene's `priors=`.

Each function takes the indices that it is about, their measurements, and these keywords:

    sigma: Standard deviations: one number, one per axis `[m]`, one per row `[n, 1]`, or `[n, m]`.
        An infinite one leaves that axis free.
    covariance: `[m, m]` or `[n, m, m]`, in place of `sigma`.
    loss: A robust loss, with its scale in standard deviations. The loss of `solve` does not apply.
    mask: `[n]`. A false row has no effect.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, look_up, namespace, positive, pytree, safe_sqrt, static, where
from jaxba.geometry import se3, so3
from jaxba.geometry.losses import Loss, Squared
from jaxba.models import inputs
from jaxba.models.gauge.roles import Measures
from jaxba.models.scene.origin import Origin, far_remainders
from jaxba.models.scene.rig import Rig
from jaxba.solver.problem import Factor, Slot

__all__ = ["baseline", "gravity", "intrinsics", "orientation", "point", "position", "relative_pose"]


@dataclasses.dataclass(frozen=True)
class PriorResidual:
    """`error(*values, data)`. If `mounted`, each pose arrives as rig from world, then camera from rig."""

    error: Callable[..., Array]
    mounted: bool = False

    def __call__(self, *arguments: Array) -> Array:
        *values, data = arguments
        return self.error(*(map(se3.compose, values[1::2], values[::2]) if self.mounted else values), data)


@pytree
class Prior:
    """Measurements of one kind. Build it with a function of `jaxba.priors`."""

    residual: PriorResidual = static()
    measures: Measures = static()
    variable: str = static()
    indices: tuple[Int[Array, "n"], ...]
    data: Float[Array, "n ..."]
    information: Float[Array, "n m"] | Float[Array, "n m m"]
    loss: Loss
    mask: Bool[Array, "n"] | None
    remainders: Float[Array, "n 3"] | None = None  # what `jit` would round away from positions that are far off

    def shifted(self, offset: Float[Array, "3"]) -> "Prior":
        if self.measures is not Measures.POSITION:
            return self
        data = self.data + offset[..., None, :]
        return dataclasses.replace(self, data=data, remainders=far_remainders(data))

    def factor(self, rig: Rig | None = None) -> Factor:
        """The prior as a factor on the variables of `to_problem`. On a rig, pass `scene.rig`."""
        slots, residual = [Slot(self.variable, index) for index in self.indices], self.residual
        if rig and self.variable == "poses":
            xp, residual = namespace(rig, self.indices), dataclasses.replace(residual, mounted=True)
            slots = [
                Slot(name, xp.where((index >= 0) & (index < len(table)), look_up(table, index), -1))
                for index in self.indices
                for name, table in (("poses", rig.frame_index), ("rigs", rig.sensor_index))
            ]
        options = {"information": self.information, "mask": self.mask, "loss": self.loss}
        return Factor(residual, tuple(slots), self.data, prior=True, measures=self.measures, **options)  # type: ignore[arg-type]


def relative_to(origin: Origin | None, priors: tuple[Prior, ...]) -> tuple[Prior, ...]:
    return tuple(prior.shifted(-origin.position) for prior in priors) if origin else priors


def _prior(
    error: Callable[..., Array],
    measures: Measures,
    variable: str,
    indices: tuple[Any, ...],
    data: Array,
    size: int,
    *,
    sigma: Any = None,
    covariance: Any = None,
    loss: Loss | None = None,
    mask: Any = None,
) -> Prior:
    count = len(data)
    checked = tuple(inputs.indices("the indices of a prior", index, count) for index in indices)
    information = inputs.nan_unless_boolean(inputs.inverse_noise(sigma, covariance, count, size), mask)
    mask = inputs.booleans("mask", mask, (count,))
    remainders = far_remainders(data) if measures is Measures.POSITION else None
    residual = PriorResidual(error)
    return Prior(residual, measures, variable, checked, data, information, loss or Squared(), mask, remainders)


def _rows(name: str, x: Any, *shape: int) -> Array:
    return inputs.shaped(name, inputs.floats(x), ("n", *shape))


def _position(pose: Array, measured: Array) -> Float[Array, "3"]:
    return se3.center(pose) - measured


def _difference(value: Array, measured: Array) -> Array:
    return value[: len(measured)] - measured


def _orientation(pose: Array, measured: Array) -> Float[Array, "3"]:
    return so3.log(so3.multiply(pose[:, :3], measured.mT))


def _gravity(pose: Array, directions: Array) -> Float[Array, "3"]:
    return so3.apply(pose[:, :3], directions[3:]) - directions[:3]


def _baseline(first: Array, second: Array, length: Array) -> Float[Array, "1"]:
    return safe_sqrt(((se3.center(first) - se3.center(second)) ** 2).sum()) - length


def _relative_pose(first: Array, second: Array, measured: Array) -> Float[Array, "6"]:
    error = se3.compose(se3.compose(second, se3.inverse(first)), se3.inverse(measured))
    return namespace(error).concatenate([so3.log(error[:, :3]), error[:, 3]])


def position(images: Int[Array, "n"], positions: Float[Array, "n 3"], **noise: Any) -> Prior:
    """Where cameras are in the world, as from GPS. The axes must be Cartesian: ENU, UTM or ECEF."""
    return _prior(_position, Measures.POSITION, "poses", (images,), _rows("positions", positions, 3), 3, **noise)


def point(points: Int[Array, "n"], positions: Float[Array, "n 3"], **noise: Any) -> Prior:
    """Where points are in the world: ground control points."""
    data = _rows("positions", positions, 3)
    return _prior(_difference, Measures.POSITION, "points", (points,), data, 3, **noise)


def orientation(images: Int[Array, "n"], rotations: Float[Array, "n 3 3"], **noise: Any) -> Prior:
    """Rotations, camera from world. The noise is in radians about the camera's axes."""
    data = _rows("rotations", rotations, 3, 3)
    return _prior(_orientation, Measures.ORIENTATION, "poses", (images,), data, 3, **noise)


def gravity(
    images: Int[Array, "n"], directions: Float[Array, "n 3"], down: Any = (0.0, 0.0, -1.0), **noise: Any
) -> Prior:
    """Which way the world's `down` points in each camera, as from an IMU. Lengths are ignored; noise is in radians."""
    directions, down = _rows("directions", directions, 3), inputs.shaped("down", inputs.floats(down), (3,))
    xp = namespace(directions, down)
    both = xp.stack([directions, xp.broadcast_to(down.astype(directions.dtype), directions.shape)], 1)
    squared = (both**2).sum(2)
    data = where(squared > 0, both / xp.sqrt(positive(squared))[..., None], np.nan).reshape(-1, 6)
    return _prior(_gravity, Measures.DIRECTION, "poses", (images,), data, 3, **noise)


def baseline(first: Int[Array, "n"], second: Int[Array, "n"], lengths: Float[Array, "n"], **noise: Any) -> Prior:
    """The distances between the cameras of pairs of images."""
    data = _rows("lengths", lengths)[:, None]
    return _prior(_baseline, Measures.LENGTH, "poses", (first, second), data, 1, **noise)


def relative_pose(
    first: Int[Array, "n"], second: Int[Array, "n"], second_from_first: Float[Array, "n 3 4"], **noise: Any
) -> Prior:
    """Motions between images, as from odometry. The noise is rotation, then translation, in the second's axes."""
    data = inputs.poses(second_from_first, "second_from_first", "n")
    return _prior(_relative_pose, Measures.LENGTH, "poses", (first, second), data, 6, **noise)


def intrinsics(cameras: Int[Array, "n"], calibration: Float[Array, "n m"], **noise: Any) -> Prior:
    """The first m numbers of (fx, fy, cx, cy, *distortion). A model with one focal length uses fx alone."""
    data = inputs.shaped("calibration", inputs.floats(calibration), ("n", "m"))
    return _prior(_difference, Measures.SHAPE, "cameras", (cameras,), data, data.shape[1], **noise)
