"""From COLMAP's records to a scene."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxba.arrays import Array
from jaxba.edges.formats.colmap.ids import look_up, unique_ids
from jaxba.edges.formats.colmap.observations import Observations, observed
from jaxba.edges.formats.colmap.records import CAMERA, Frame, Records, Rig, camera_shots, to_calibration, to_matrices
from jaxba.edges.io.files import FileError
from jaxba.models import inputs
from jaxba.models.catalog import Catalog
from jaxba.models.scene.scene import Scene


class Mounting(NamedTuple):
    """A model's rigs and frames, and the rig and camera behind each of the scene's sensors."""

    rigs: list[Rig]
    frames: list[Frame]
    sensors: list[tuple[int, int]]


def _mounted(path: Path, records: Records, image_ids: Array) -> tuple[Array, dict[str, Array], Mounting]:
    """The poses, and the constructor's arguments for a rig if any image needs one."""
    rigs, frames = records.rigs or [], records.frames or []
    rig_ids = unique_ids(path, [rig.id for rig in rigs], "rig")
    rig_index = look_up(path, rig_ids, [frame.rig_id for frame in frames], "a frame", "rig")
    shots = [(image, i) for image, i, _ in camera_shots(frames) if image < 2**32]
    shot_images = unique_ids(path, [image for image, _ in shots], "among the frames, image")
    places = look_up(path, shot_images, image_ids, "the list of images", "the frame of image")
    frame_index = np.array([shots[i][1] for i in places], int)
    used = [(int(rig_index[frame]), image.camera_id) for frame, image in zip(frame_index, records.images)]
    sensors = {sensor: number for number, sensor in enumerate(sorted(set(used)))}
    poses, mounting = to_matrices([frame.pose for frame in frames]), Mounting(rigs, frames, list(sensors))
    is_reference = [rigs[rig].reference == (CAMERA, camera) for rig, camera in sensors]
    if all(is_reference) and len(set(frame_index.tolist())) == len(frame_index):
        return poses[frame_index], {}, mounting

    offsets: list[Any] = []
    for (rig, camera), reference in zip(sensors, is_reference):
        offsets.append(np.eye(7)[0] if reference else rigs[rig].sensors.get((CAMERA, camera)))
        if offsets[-1] is None:
            raise FileError(path, f"camera {camera} has images, but no pose on rig {rigs[rig].id}")
    anchored = {rig for (rig, _), reference in zip(sensors, is_reference) if reference}
    arguments = {
        "cam_from_rig": to_matrices(offsets),
        "frame_index": frame_index,
        "sensor_index": np.array([sensors[sensor] for sensor in used], int),
        # As in COLMAP, a rig whose reference took no image is not refined.
        "rig_reference": np.array(
            [reference or rig not in anchored for (rig, _), reference in zip(sensors, is_reference)]
        ),
    }
    return poses, arguments, mounting


def to_scene(path: Path, records: Records, format_name: str) -> Scene:
    cameras, images = records.cameras, records.images
    camera_ids = unique_ids(path, [camera.id for camera in cameras], "camera")
    image_ids = unique_ids(path, [image.id for image in images], "image")
    point_ids = unique_ids(path, records.points3D.ids, "point")
    camera_index = look_up(path, camera_ids, [image.camera_id for image in images], "an image", "camera")
    rig: dict[str, Array] = {}
    if records.frames or records.rigs:
        poses, rig, mounting = _mounted(path, records, image_ids)
    else:
        poses, mounting = to_matrices([image.pose for image in images]), None

    calibrations = [to_calibration(camera.model, camera.parameters) for camera in cameras]
    pinholes, sizes = np.array([c[:4] for c in calibrations]).reshape(-1, 4), [camera.size for camera in cameras]
    numbers = {"a pose": poses, "a camera's parameter": np.concatenate([[], *calibrations])}
    for what, values in (
        numbers | {"a point": records.points3D.positions, "a rig": rig.get("cam_from_rig", 0)}
    ).items():
        if not np.isfinite(values).all():
            raise FileError(path, f"{what} is not finite{', or has a zero quaternion' if what == 'a pose' else ''}")
    if any(max(size) >= 2**31 for size in sizes):
        raise FileError(path, "a camera's width or height is impossibly large")
    names, keypoints = tuple(image.name for image in images), tuple(image.keypoints for image in images)
    labels = image_ids, names, camera_ids, point_ids, records.points3D.colors

    def scene_with(rows: Observations) -> Scene:
        if not np.isfinite(rows.pixels).all():
            raise FileError(path, "a keypoint is not finite")
        return Scene.from_observations(
            *(poses, inputs.matrices(pinholes), records.points3D.positions),
            *(rows.images, rows.points, rows.pixels),
            model=[camera.model for camera in cameras],
            distortion=[c[4:] for c in calibrations] or None,
            camera_index=camera_index,
            image_size=np.array(sizes, int).reshape(-1, 2),
            catalog=Catalog(format_name, *labels, keypoints, rows.keys, (rows.images, rows.points), mounting),
            **rig,
        )

    return observed(path, records, image_ids, point_ids, scene_with)
