"""Checks the arguments of a scene's constructors, and turns them into its fields."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxba.arrays import Array, is_traced, namespace
from jaxba.geometry.cameras import CameraModel
from jaxba.models import inputs
from jaxba.models.catalog import Catalog, Ticket, labelled
from jaxba.models.inertial.factor import Inertial
from jaxba.models.scene.origin import localize
from jaxba.models.scene.priors import Prior, relative_to
from jaxba.models.scene.rig import Rig

PER_OBSERVATION = (
    *("pixels", "image_index", "point_index", "weights", "information", "mask"),
    *("right_x", "baseline", "measured_depths", "depth_sigma"),
)


def scene_fields(
    extrinsics: Array,
    intrinsics: Array,
    points: Array,
    pixels: Array,
    image_index: Array | None,
    point_index: Array | None,
    *,
    model: str | CameraModel | Sequence[str | CameraModel] = "PINHOLE",
    members: Array | None = None,
    distortion: Array | None = None,
    camera_index: Array | None = None,
    image_size: Array | None = None,
    weights: Array | None = None,
    information: Array | None = None,
    covariance: Array | None = None,
    mask: Array | None = None,
    right_x: Array | None = None,
    baseline: Array | None = None,
    measured_depths: Array | None = None,
    depth_sigma: Array | None = None,
    relative_depths: bool = False,
    cam_from_rig: Array | None = None,
    frame_index: Array | None = None,
    sensor_index: Array | None = None,
    rig_reference: Array | None = None,
    imu: Inertial | None = None,
    priors: Sequence[Prior] | None = None,
    image_names: Sequence[str] | None = None,
    colors: Array | None = None,
    catalog: Catalog | Ticket | None = None,
) -> dict[str, Any]:
    extrinsics, points = inputs.poses(extrinsics), inputs.shaped("points", inputs.floats(points), ("points", 3))
    rig = None
    if cam_from_rig is not None or frame_index is not None:
        sensor_index = camera_index if sensor_index is None else sensor_index
        rig = Rig.checked(cam_from_rig, frame_index, sensor_index, rig_reference, len(extrinsics))
        if camera_index is None and np.shape(intrinsics)[:-2] == rig.reference.shape:
            camera_index = rig.sensor_index
    images = len(rig.frame_index if rig else extrinsics)
    if imu is not None and not isinstance(imu, Inertial):
        raise TypeError("imu must be what jaxba.imu.Inertial.of returns")
    if imu and len(imu.velocities) != len(extrinsics):
        raise ValueError(
            f"{len(extrinsics)} frames need {len(extrinsics) - 1} intervals of readings, got {len(imu.mask)}"
        )
    if image_index is None:
        inputs.shaped("tracks", pixels, (images, len(points), 2))

    model, listed, distortion = inputs.camera_models(model, distortion)
    per_image = camera_index is None and np.shape(intrinsics)[:-2] != (1,)
    members = members if listed is None else listed
    calibration = inputs.calibration(intrinsics, distortion, model, images if per_image else "cameras", members)
    cameras = math.prod(calibration.shape[:-1])
    if camera_index is None:
        if cameras not in (1, images):
            raise ValueError(f"{cameras} cameras for {images} images need a camera_index")
        camera_index = np.arange(images) * (cameras == images)
    camera_index = inputs.indices("camera_index", camera_index, images)
    if image_size is not None:
        image_size = namespace(image_size).asarray(image_size).astype(np.int32)
        inputs.shaped("image_size", image_size, (2,), (*calibration.shape[:-1], 2))

    shape = pixels.shape[:-1]
    rows = inputs.row_options(shape, weights, information, mask, covariance)
    rows |= measured_pair(shape, right_x=right_x, baseline=baseline)
    rows |= measured_pair(shape, measured_depths=measured_depths, depth_sigma=depth_sigma)
    if relative_depths and measured_depths is None:
        raise ValueError("relative_depths needs measured_depths")
    inputs.check_range("camera_index", camera_index, cameras)
    inputs.check_range("image_index", image_index, images, rows["mask"])
    inputs.check_range("point_index", point_index, len(points), rows["mask"])
    priors = _checked(priors, {"poses": images, "points": len(points), "cameras": cameras}, 4 + len(model.distortion))

    extrinsics, points, origin = localize(extrinsics, points)
    return rows | {
        "local_extrinsics": extrinsics,
        "calibration": calibration,
        "local_points": points,
        "pixels": pixels,
        "image_index": image_index,
        "point_index": point_index,
        "camera_index": camera_index,
        "depth_fit": np.zeros((images, 2), pixels.dtype) if relative_depths else None,
        "image_size": image_size,
        "rig": rig,
        "imu": imu,
        "local_priors": relative_to(origin, priors),
        "ticket": labelled(catalog, image_names, colors, images, len(points)),
        "origin": origin,
        "model": model,
    }


def measured_pair(shape: tuple[int, ...], **pair: Any) -> dict[str, Array | None]:
    """A further measurement of each observation, and the positive length that goes with it."""
    (name, values), (length_name, length) = pair.items()
    if values is None:
        return dict.fromkeys(pair)
    if length is None:
        raise ValueError(f"{name} needs {length_name}")
    values, length = inputs.shaped(name, inputs.floats(values), shape), inputs.broadcast(length_name, length, shape)
    if not is_traced(values, length) and ((values > 0) & ~(length > 0)).any():
        raise ValueError(f"{length_name} must be positive")
    return {name: values, length_name: length.astype(values.dtype)}


def _checked(priors: Any, counts: dict[str, int], calibration_size: int) -> tuple[Prior, ...]:
    priors = [None] if isinstance(priors, Prior) else tuple(priors or ())
    if not all(isinstance(prior, Prior) for prior in priors):
        raise TypeError("priors must be a list of what the functions in jaxba.priors return")
    for number, prior in enumerate(priors):
        for index in prior.indices:
            inputs.check_range(f"in prior {number}, index", index, counts[prior.variable], prior.mask)
        if prior.variable == "cameras" and prior.data.shape[1] > calibration_size:
            raise ValueError(
                f"prior {number} has {prior.data.shape[1]} numbers, but a calibration has {calibration_size}"
            )
    return priors
