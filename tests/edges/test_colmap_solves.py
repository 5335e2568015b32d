"""Solves as pycolmap scores them."""

import numpy as np
import pycolmap
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from benchmarks.colmap_models import adjusted, cost, generated, options, perturb
from tests import reference

# pycolmap 4.2.1 from the stored start, at its defaults.
BEST_COSTS = {
    "lund_door_txt": 1.092234e4,
    "sceaux_shared_bin": 1.180914e4,
    "gsdata128_per_image_bin": 1.523940e4,
    "amme25_rigs_bin": 4.263277e3,
    "maupertuis_txt": 4.034804e2,
    "bonsai_opencv_bin": 2.962898e2,
    "mc949_opencv_rigs_bin": 4.921966e1,
}


def solved(folder, model):
    model.write(folder)
    result = jaxba.solve(jaxba.load(folder))
    jaxba.save(result.solution, folder)
    assert result.converged or model.num_images() == 2  # two views leave a focal length all but free
    return cost(pycolmap.Reconstruction(folder))


@pytest.mark.parametrize("name", BEST_COSTS)
def test_real_models_reach_colmaps_cost_from_both_starts(data, tmp_path, name):
    model = pycolmap.Reconstruction(data / "colmap" / name)
    assert solved(tmp_path, model) <= 1.001 * BEST_COSTS[name]
    assert cost(perturb(model)) > 10 * BEST_COSTS[name]
    assert solved(tmp_path, model) <= 1.001 * BEST_COSTS[name]


@pytest.mark.parametrize(("name", "error"), [("vesta_pinhole_bin", 1e-6), ("lund_door3_radial_gtsfm_txt", 0.462)])
def test_real_models_that_colmap_refuses(data, name, error):
    result = jaxba.solve(jaxba.load(data / "colmap" / name))
    assert result.converged
    assert result.rms_error < error


@pytest.mark.slow
def test_a_fisheye_model_with_other_cameras_mixed_in(tmp_path):
    model = generated("OPENCV_FISHEYE", (600, 610, 512, 384, 0.05, -0.01, 0, 0), rigs=3, frames=3)
    for camera_id, name, parameters in (
        (2, "SIMPLE_RADIAL", [600, 512, 384, -0.2]),
        (3, "EQUIRECTANGULAR", [1024, 768]),
    ):
        old = pycolmap.Camera(model.camera(camera_id).todict())
        model.camera(camera_id).model, model.camera(camera_id).params = name, parameters
        for image in (image for image in model.images.values() if image.camera_id == camera_id):
            for point in image.points2D:
                point.xy = image.camera.img_from_cam(np.r_[old.cam_from_img(point.xy), 1])
    assert solved(tmp_path, perturb(model)) == pytest.approx(cost(adjusted(model)), rel=1e-4)
    assert_array_equal(pycolmap.Reconstruction(tmp_path).camera(3).params, [1024, 768])


@pytest.mark.slow
def test_a_three_camera_rig_stays_in_its_frame(tmp_path):
    model = perturb(generated(cameras=3))
    model.write(tmp_path)
    before = jaxba.load(tmp_path)
    assert solved(tmp_path, model) == pytest.approx(cost(adjusted(model)), rel=1e-4)
    centers = [reference.centers(scene.rig_from_world) for scene in (before, jaxba.load(tmp_path))]
    assert_allclose(*([*x.mean(0), x.var(0).sum()] for x in centers), atol=1e-4)

    jaxba.bundle_adjustment(model, options())
    assert cost(model) == pytest.approx(cost(pycolmap.Reconstruction(tmp_path)))


@pytest.mark.parametrize(
    "choices",
    [
        {"refine_sensor_from_rig": False, "refine_principal_point": True, "refine_extra_params": False},
        {"constant_rig_from_world_rotation": True, "refine_focal_length": False, "min_track_length": 18},
    ],
)
@pytest.mark.slow
def test_the_drop_in_call_honours_options(choices):
    model = perturb(generated(cameras=3))
    for point_id in range(1, 9):
        model.delete_observation((element := model.point3D(point_id).track.elements[0]).image_id, element.point2D_idx)
    chosen = options(**choices)
    if "min_track_length" not in choices:
        chosen.ceres.loss_function_type, chosen.ceres.loss_function_scale = "SOFT_L1", 0.7
    theirs, before = adjusted(model, chosen), pycolmap.Reconstruction(model)
    result = jaxba.bundle_adjustment(model, chosen, tolerance=1e-10)
    assert result.converged
    held = [0, 1, 2] if "min_track_length" in choices else [3]
    assert np.flatnonzero(model.camera(2).params == before.camera(2).params).tolist() == held
    if "min_track_length" in choices:
        assert_array_equal(model.point3D(1).xyz, before.point3D(1).xyz)
        assert_allclose(*(x.frame(2).rig_from_world.rotation.matrix() for x in (model, before)), atol=1e-12)
        for each in (model, theirs):
            for point_id in range(1, 9):
                each.delete_point3D(point_id)
        assert cost(model) <= 1.001 * cost(theirs)
    else:
        assert model.rig(1) == before.rig(1)
        ours, expected = (cost(x, lambda s: 0.98 * (np.sqrt(1 + s / 0.49) - 1)) for x in (model, theirs))
        assert result.cost == pytest.approx(ours)
        assert ours <= 1.001 * expected


@pytest.mark.slow
@pytest.mark.parametrize("views", [2, 4])
def test_the_drop_in_call_leaves_out_what_is_behind_a_fisheye_as_colmap_does(views):
    model = perturb(generated("SIMPLE_RADIAL_FISHEYE", (600, 512, 384, 0.05)))
    point = model.point3D(1)
    elements = [(element.image_id, element.point2D_idx) for element in point.track.elements]
    for element in elements[views:]:
        model.delete_observation(*element)
    center = model.image(elements[0][0]).projection_center()
    point.xyz = center + (center - point.xyz) / 2
    theirs = adjusted(model)
    jaxba.bundle_adjustment(model, options())
    assert_allclose(model.camera(1).params, theirs.camera(1).params, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_covariances_agree_with_colmap(tmp_path):
    model = adjusted(generated())
    model.write(tmp_path)
    scene = jaxba.load(tmp_path)

    def theirs(*frames):
        config = pycolmap.BundleAdjustmentConfig()
        for image_id in model.images:
            config.add_image(image_id)
        for frame in frames:
            config.set_constant_rig_from_world_pose(frame)
        adjuster = pycolmap.create_default_ceres_bundle_adjuster(options(), config, model)
        return pycolmap.estimate_ba_covariance(pycolmap.BACovarianceOptions(damping=0), model, adjuster)

    ours, expected = jaxba.covariance(scene, fixed=jaxba.Fixed(poses=np.arange(6) < 2)), theirs(1, 2)
    # COLMAP turns by half-angles about the world's origin.
    to_colmap = np.block([[np.eye(3) / 2, np.zeros((3, 3))], [-jaxba.so3.hat(scene.extrinsics[3, :, 3]), np.eye(3)]])
    assert_allclose(to_colmap @ ours.poses[3] @ to_colmap.T, expected.get_cam_cov_from_world(4), rtol=1e-5, atol=1e-14)
    # Its points are conditional on the cameras.
    held = jaxba.covariance(scene, fixed=jaxba.Fixed(poses=np.arange(6) >= 0, intrinsics=np.ones(1, bool)))
    assert_allclose(held.points[4], expected.get_point_cov(scene.catalog.point_ids[4]), rtol=1e-6)
