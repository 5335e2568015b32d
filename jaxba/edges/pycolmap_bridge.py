"""Stands in for `pycolmap.bundle_adjustment`."""

import tempfile
from typing import Any

import numpy as np

from jaxba.edges.colmap.records import CAMERA, to_parameters
from jaxba.edges.formats import load
from jaxba.geometry.losses import Cauchy, Huber, SoftL1
from jaxba.models.fixed import Fixed
from jaxba.models.scene import Scene
from jaxba.models.solve import solve
from jaxba.solver.result import Result


def _solve_options(options: Any) -> dict[str, Any]:
    solver = options.ceres.solver_options
    loss = {"TRIVIAL": None, "SOFT_L1": SoftL1, "CAUCHY": Cauchy, "HUBER": Huber}[options.ceres.loss_function_type.name]
    fixed = Fixed(
        poses=not options.refine_rig_from_world,
        points=not options.refine_points3D,
        focal=not options.refine_focal_length,
        principal_point=not options.refine_principal_point,
        distortion=not options.refine_extra_params,
        rigs=not options.refine_sensor_from_rig,
        rotations=options.constant_rig_from_world_rotation,
    )
    return {
        "loss": loss and loss(options.ceres.loss_function_scale),
        "fixed": fixed,
        "max_iterations": solver.max_num_iterations,
        "tolerance": solver.function_tolerance or 1e-6,
    }


def _counted_by_colmap(scene: Scene, min_track_length: int) -> Scene:
    images, points = scene.observation_indices()
    poses, panoramic = scene.extrinsics, np.array([model.lens.panoramic for model in scene.camera_models])
    # COLMAP goes by z even for a fisheye, which can see behind itself.
    z = np.einsum("ki,ki->k", poses[:, 2, :3][images], scene.points[points]) + poses[:, 2, 3][images]
    kept = (z > 0) | panoramic[scene.camera_index][images]
    left, given = (np.bincount(points, x, len(scene.local_points))[points] for x in (kept, None))
    kept &= (left >= min_track_length) & ((left > 1) | (left == given))  # it deletes a point that is left with one view
    return scene if kept.all() else scene.replace(mask=kept)


def bundle_adjustment(reconstruction: Any, options: Any = None, **overrides: Any) -> Result[Scene]:
    """Refines a `pycolmap.Reconstruction` in place, as `pycolmap.bundle_adjustment` does.

    Args:
        options: A `pycolmap.BundleAdjustmentOptions`. What to refine, the loss, the shortest track, the iteration
            limit, the function tolerance and `print_summary` are honoured.
        **overrides: Options of `jaxba.solve`, which take precedence.
    """
    import pycolmap

    options = pycolmap.BundleAdjustmentOptions() if options is None else options
    # Through its files, a reconstruction becomes arrays many times sooner than through its Python objects.
    with tempfile.TemporaryDirectory() as folder:
        reconstruction.write_binary(folder)
        scene = load(folder)
    result = solve(_counted_by_colmap(scene, options.min_track_length), **_solve_options(options) | overrides)
    solved, catalog = result.solution, scene.catalog

    for camera_id, model, calibration in zip(catalog.camera_ids.tolist(), solved.camera_models, solved.calibration):
        reconstruction.camera(camera_id).params = to_parameters(model, calibration)
    poses, before = solved.rig_from_world, scene.rig_from_world
    frames = catalog.extras.frames if scene.rig else ()
    frame_ids = [f.id for f in frames] or [reconstruction.image(i).frame_id for i in catalog.image_ids.tolist()]
    for i in np.flatnonzero((poses != before).any((1, 2))):
        reconstruction.frame(frame_ids[i]).rig_from_world = pycolmap.Rigid3d(poses[i])
    if solved.rig:
        for i in np.flatnonzero((solved.rig.cam_from_rig != scene.rig.cam_from_rig).any((1, 2))):
            rig, camera_id = catalog.extras.sensors[i]
            sensor = pycolmap.sensor_t(pycolmap.SensorType(CAMERA), camera_id)
            mounted = reconstruction.rig(catalog.extras.rigs[rig].id)
            mounted.set_sensor_from_rig(sensor, pycolmap.Rigid3d(solved.rig.cam_from_rig[i]))
    point = reconstruction.point3D
    for point_id, position in zip(catalog.point_ids.tolist(), solved.points):
        point(point_id).xyz = position
    reconstruction.update_point_3d_errors()
    if options.print_summary:
        print(result)
    return result
