"""From a scene to COLMAP's records."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array
from jaxba.edges.formats.colmap.records import (
    CAMERA,
    UNMATCHED,
    Camera,
    Frame,
    Image,
    Points,
    Records,
    Rig,
    camera_shots,
    to_parameters,
    to_poses,
)
from jaxba.edges.formats.colmap.to_scene import Mounting
from jaxba.edges.formats.export import LOSSY_HINT, Export
from jaxba.edges.io.files import FileError
from jaxba.edges.io.lines import item_places
from jaxba.geometry import se3
from jaxba.geometry.cameras import CAMERA_MODELS, COLMAP_MODELS
from jaxba.models.workflows.diagnostics import Diagnosis


def _in_colmap_models(export: Export, lossy: bool) -> Export:
    foreign = [model not in COLMAP_MODELS for model in export.models]
    if any(foreign) and export.expressible([]):
        export.models = [CAMERA_MODELS["SIMPLE_PINHOLE"]] * len(foreign)
    elif any(foreign):
        nearest = ("OPENCV_FISHEYE" if m.lens.wide else "RADIAL" if m.single_focal else "OPENCV" for m in export.models)
        models = [CAMERA_MODELS[name] if swap else m for name, swap, m in zip(nearest, foreign, export.models)]
        return export.refitted(models, lossy, "COLMAP has 18 camera models")
    return export


def _sizes(export: Export) -> tuple[Int[Array, "cameras 2"], Float[Array, "cameras 2"]]:
    """Each camera's image size, and the shift that takes pixels measured from the centre to the corner."""
    centers, given = export.calibration[:, 2:4], export.scene.image_size
    centred = ~centers.any(1, keepdims=True) & (export.catalog.keypoints is None)
    if given is None:
        reach = np.zeros_like(centers)
        np.maximum.at(reach, export.scene.camera_index[export.images], abs(export.pixels))
        given = np.maximum(np.round(2 * np.nan_to_num(np.where(centred, np.ceil(reach), centers))), 1).astype(int)
    sizes = np.broadcast_to(given, centers.shape)
    return sizes, centred * sizes / 2


def _keypoints(export: Export, pixels: Float[Array, "kept 2"]) -> tuple[Array, list[Array], list[Array]]:
    """Each observation's index within its image, and each image's keypoints and their points' ids."""
    known, keys = list(export.catalog.keypoints or []), export.keypoint_index
    known += [np.zeros((0, 2))] * (len(export.poses) - len(known))
    counts = np.array([len(k) for k in known], int)
    if export.catalog.keypoints is None:  # the indices, if any, are into keypoint files that we do not have
        keys = keys.copy()
        lengths = np.bincount(export.images, minlength=len(counts))
        keys[np.argsort(export.images, kind="stable")] = item_places(counts, lengths, 1)
    if (keys >= counts[export.images]).any():
        np.maximum.at(counts, export.images, keys + 1)
        known = [np.pad(k, ((0, n - len(k)), (0, 0))) for k, n in zip(known, counts)]
    ends = np.cumsum(counts)
    places = (ends - counts)[export.images] + keys
    axes, links = np.concatenate([np.zeros((2, 0)), *(k.T for k in known)], 1), np.full(counts.sum(), UNMATCHED)
    for axis, new in zip(axes, pixels.T):
        # A pixel that `jit` has only rounded keeps its digits.
        rounded = export.scene.pixels.dtype == np.float32
        axis[places] = np.where(axis[places].astype(np.float32) == new, axis[places], new) if rounded else new
    links[places] = export.point_ids[export.point_index]
    return keys, np.split(axes.T, ends[:-1]), np.split(links, ends[:-1])


def _as_loaded(export: Export, mounting: Mounting, images: list[Image]) -> tuple[list[Rig], list[Frame]] | None:
    """The loaded rigs and frames with their new poses, unless images, cameras or the rig have been rearranged."""
    rig, by_id = export.scene.rig, {image.id: image for image in images}
    shots = {image: (i, camera) for image, i, camera in camera_shots(mounting.frames)}
    if any(shots.get(image.id, (0, None))[1] != image.camera_id for image in images):
        return None
    rigs = [each._replace(sensors=dict(each.sensors)) for each in mounting.rigs]
    if rig is None:
        if any(rigs[r].reference != (CAMERA, camera) for r, camera in mounting.sensors):
            return None
        posed = {shots[image_id][0]: image.pose for image_id, image in by_id.items()}
        return rigs, [frame._replace(pose=posed.get(i, frame.pose)) for i, frame in enumerate(mounting.frames)]
    same_frames = rig.frame_index[export.registered].tolist() == [shots[image.id][0] for image in images]
    if not same_frames or len(rig.cam_from_rig) != len(mounting.sensors):
        return None
    for (r, camera), pose in zip(mounting.sensors, to_poses(rig.cam_from_rig)):
        if rigs[r].reference != (CAMERA, camera):
            rigs[r].sensors[CAMERA, camera] = pose
        elif abs(pose - np.eye(7)[0]).max() > 1e-6:
            return None
    return rigs, [f._replace(pose=pose) for f, pose in zip(mounting.frames, to_poses(export.scene.rig_from_world))]


def _without_images(frames: list[Frame], gone: set[int]) -> Iterator[Frame]:
    for frame in frames:
        data = [entry for entry in frame.data if entry[0] != CAMERA or entry[2] not in gone]
        if len(data) == len(frame.data) or any(entry[0] == CAMERA for entry in data):
            yield frame._replace(data=data)


def _new_rigs(export: Export, images: list[Image]) -> tuple[list[Rig], list[Frame]] | None:
    """Rigs as COLMAP has them: a sensor is a camera, and one of each rig's is its origin. None if that cannot be."""
    rig = export.scene.rig
    assert rig
    frames, sensors = (index[export.registered].tolist() for index in (rig.frame_index, rig.sensor_index))
    cameras = dict(zip(sensors, (image.camera_id for image in images)))
    if len(set(cameras.values())) < len(cameras) or any(
        cameras[s] != image.camera_id for s, image in zip(sensors, images)
    ):
        return None
    members: dict[int, list[int]] = {}
    for i, frame in enumerate(frames):
        members.setdefault(frame, []).append(i)
    together = {sensor: {sensor} for sensor in cameras}
    for shots in members.values():
        joined = set().union(*(together[sensors[i]] for i in shots))
        together |= dict.fromkeys(joined, joined)
    leads = {sensor: min(group, key=lambda s: (not rig.reference[s], s)) for sensor, group in together.items()}
    mounts, rig_from_world = np.asarray(rig.cam_from_rig, float), np.asarray(export.scene.rig_from_world, float)

    def relative(sensor: int) -> Array:
        return to_poses(se3.compose(mounts[sensor], se3.inverse(mounts[leads[sensor]]))[None])[0]

    def frame_record(frame: int, shots: list[int]) -> Frame:
        lead = leads[sensors[shots[0]]]
        pose = to_poses(se3.compose(mounts[lead], rig_from_world[frame])[None])[0]
        return Frame(frame + 1, lead + 1, pose, [(CAMERA, images[i].camera_id, images[i].id) for i in shots])

    def rig_record(lead: int) -> Rig:
        others = {(CAMERA, cameras[sensor]): relative(sensor) for sensor in sorted(together[lead] - {lead})}
        return Rig(lead + 1, (CAMERA, cameras[lead]), others)

    rigs = list(map(rig_record, sorted(set(leads.values()))))
    return rigs, [frame_record(*item) for item in sorted(members.items())]


def from_scene(export: Export, lossy: bool) -> Records:
    export = _in_colmap_models(export, lossy)
    # Reprojecting every observation takes as long as all the rest, and NumPy lets it run alongside.
    with ThreadPoolExecutor(1) as pool:
        return _records(export, lossy, pool.submit(lambda: Diagnosis(export.scene).point_errors))


def _records(export: Export, lossy: bool, point_errors: "Future[Array]") -> Records:
    (sizes, shifts), scene, registered = _sizes(export), export.scene, export.registered
    calibration = export.calibration.copy()
    calibration[:, 2:4] += shifts
    listed = np.isfinite(calibration).all(1) & (calibration[:, 0] != 0)
    listed[scene.camera_index[registered]] = True
    entries = zip(export.camera_ids.tolist(), export.models, sizes.tolist(), calibration, listed)
    cameras = [Camera(i, model, tuple(size), to_parameters(model, x)) for i, model, size, x, keep in entries if keep]
    pixels = export.pixels + shifts[scene.camera_index[export.images]] if shifts.any() else export.pixels
    keys, keypoints, links = _keypoints(export, pixels)
    camera_ids = export.camera_ids[scene.camera_index].tolist()
    columns = export.image_ids.tolist(), to_poses(export.poses), camera_ids, export.names
    images = [Image(*row) for *row, keep in zip(*columns, keypoints, links, registered) if keep]

    mounting = export.catalog.extras
    mounted = _as_loaded(export, mounting, images) if isinstance(mounting, Mounting) else None
    if mounted and not registered.all():
        mounted = mounted[0], list(_without_images(mounted[1], set(export.image_ids[~registered].tolist())))
    if scene.rig and not (mounted := mounted or _new_rigs(export, images)) and not lossy:
        cause = "on a COLMAP rig each sensor has a camera of its own; to write the images' poses without the rig"
        raise FileError(export.path, f"{cause}, {LOSSY_HINT}")

    tracks = np.stack([export.image_ids[export.images[export.by_point]], keys[export.by_point]], 1)
    errors = np.nan_to_num(point_errors.result(), nan=-1, posinf=-1)
    per_point = export.point_ids, export.points, export.colors, errors, export.track_lengths
    points = Points._make([*(x if export.live_points.all() else x[export.live_points] for x in per_point), tracks])
    return Records(cameras, images, points, *(mounted or ()))
