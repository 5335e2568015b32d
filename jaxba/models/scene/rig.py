"""Cameras that are mounted together and expose at the same time."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, namespace, pytree
from jaxba.geometry import se3
from jaxba.models import inputs


@pytree
class Rig:
    """Which frame and which sensor each image belongs to. A frame is one pose of a rig.

    Attributes:
        cam_from_rig: Each sensor's place on its rig.
        reference: The sensors that define their rig's axes, and so never move.
    """

    cam_from_rig: Float[Array, "sensors 3 4"]
    frame_index: Int[Array, "images"]
    sensor_index: Int[Array, "images"]
    reference: Bool[Array, "sensors"]

    @classmethod
    def checked(cls, cam_from_rig: Any, frame_index: Any, sensor_index: Any, reference: Any, frames: int) -> "Rig":
        if cam_from_rig is None or frame_index is None or sensor_index is None:
            raise ValueError("a rig needs cam_from_rig, frame_index, and sensor_index or camera_index")
        cam_from_rig = inputs.poses(cam_from_rig, "cam_from_rig", "sensors")
        frame_index = inputs.indices("frame_index", frame_index, "images")
        sensor_index = inputs.indices("sensor_index", sensor_index, len(frame_index))
        inputs.check_range("frame_index", frame_index, frames)
        inputs.check_range("sensor_index", sensor_index, len(cam_from_rig))
        if reference is None:
            reference = (abs(cam_from_rig - np.eye(3, 4)[None]) < 1e-6).all((1, 2))
            reference |= ~reference.any() & (np.arange(len(reference)) == 0)
        mounts = inputs.nan_unless_boolean(cam_from_rig, reference)
        return cls(mounts, frame_index, sensor_index, inputs.booleans("rig_reference", reference, (len(mounts),)))

    def image_poses(self, rig_from_world: Float[Array, "... frames 3 4"]) -> Float[Array, "... images 3 4"]:
        """Camera from world."""
        xp = namespace(self, rig_from_world)
        tables = (self.cam_from_rig, self.sensor_index), (rig_from_world, self.frame_index)
        return se3.compose(*(xp.take_along_axis(table, index[..., None, None], -3) for table, index in tables))

    def frame_poses(
        self, extrinsics: Float[Array, "images 3 4"], otherwise: Float[Array, "frames 3 4"]
    ) -> Float[Array, "frames 3 4"]:
        """Rig from world, as the first image of each frame has it."""
        xp, count = namespace(self, extrinsics, otherwise), len(self.frame_index)
        implied = se3.compose(se3.inverse(xp.take(self.cam_from_rig, self.sensor_index, 0)), extrinsics)
        first = _least_at(len(otherwise), self.frame_index, np.arange(count, dtype=np.int32), count)
        return xp.where((first < count)[:, None, None], xp.take(implied, first, 0, mode="clip"), otherwise)

    def any_in_frame(self, mask: Bool[Array, "images"], frames: int) -> Bool[Array, "frames"]:
        return _least_at(frames, self.frame_index, (~mask).astype(np.int32), 1) == 0


def _least_at(size: int, index: Int[Array, "n"], values: Int[Array, "n"], most: int) -> Int[Array, "size"]:
    if namespace(index, values) is jnp:
        return jnp.full(size, most, np.int32).at[index].min(values)
    least = np.full(size, most, np.int32)
    np.minimum.at(least, index, values)
    return least
