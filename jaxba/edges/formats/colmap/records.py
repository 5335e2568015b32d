"""What the five files hold, in either encoding. A pose is a quaternion (w, x, y, z) and a translation."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from jaxba.arrays import Array
from jaxba.geometry import se3, so3
from jaxba.geometry.cameras import CameraModel

SENSOR_TYPES = ("CAMERA", "IMU")
CAMERA = 0
UNMATCHED = -1

Sensor = tuple[int, int]  # its type and its id


class Camera(NamedTuple):
    id: int
    model: CameraModel
    size: tuple[int, int]
    parameters: Float[Array, "n"]


class Image(NamedTuple):
    id: int
    pose: Float[Array, "7"]
    camera_id: int
    name: str
    keypoints: Float[Array, "keypoints 2"]
    point_ids: Int[Array, "keypoints"]


class Points(NamedTuple):
    ids: Int[Array, "points"]
    positions: Float[Array, "points 3"]
    colors: UInt8[Array, "points 3"]
    errors: Float[Array, "points"]
    lengths: Int[Array, "points"]
    tracks: Int[Array, "observations 2"]  # an image's id and a keypoint's index


class Rig(NamedTuple):
    id: int
    reference: Sensor | None
    sensors: dict[Sensor, Float[Array, "7"] | None]  # the others, each with its pose from the rig if that is known


class Frame(NamedTuple):
    id: int
    rig_id: int
    pose: Float[Array, "7"]
    data: list[tuple[int, int, int]]  # a sensor's type and id, and the id of its image


class Records(NamedTuple):
    cameras: list[Camera]
    images: list[Image]
    points3D: Points
    rigs: list[Rig] | None = None
    frames: list[Frame] | None = None


def camera_shots(frames: list[Frame]) -> list[tuple[int, int, int]]:
    """The id of each image that the frames list, the place of its frame, and the id of its camera."""
    return [(image, i, camera) for i, x in enumerate(frames) for kind, camera, image in x.data if kind == CAMERA]


def parameter_count(model: CameraModel) -> int:
    return 2 if model.lens.panoramic else 4 - model.single_focal + len(model.distortion)


def to_calibration(model: CameraModel, parameters: Float[Array, "n"]) -> Float[Array, "4+k"]:
    if model.lens.panoramic:
        return np.r_[parameters / (2 * np.pi, np.pi), parameters / 2]
    return np.concatenate([parameters[: int(model.single_focal)], parameters])


def to_parameters(model: CameraModel, calibration: Float[Array, "4+k"]) -> Float[Array, "n"]:
    own = calibration[int(model.single_focal) : 4 + len(model.distortion)]
    return 2 * calibration[2:4] if model.lens.panoramic else own


def to_matrices(poses: list[Float[Array, "7"]]) -> Float[Array, "n 3 4"]:
    stacked = np.array(poses, float).reshape(-1, 7)
    with np.errstate(all="ignore"):
        return se3.from_parts(so3.from_quaternion(stacked[:, :4]), stacked[:, 4:])


def to_poses(matrices: Float[Array, "n 3 4"]) -> Float[Array, "n 7"]:
    with np.errstate(all="ignore"):
        return np.concatenate([so3.to_quaternion(np.float64(matrices[..., :3])), matrices[..., 3]], 1)
