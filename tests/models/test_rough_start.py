import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from benchmarks import rough_start
from benchmarks.rough_scenes import pose_auc, predicted
from jaxba import synthetic
from jaxba.models.workflows.recovery import Movable, errors_of, reregistered
from tests import reference


def degrees_off(scene, truth):
    relative = (x[1:, :, :3] @ x[0, :, :3].T for x in (scene.extrinsics, truth.extrinsics))
    return np.degrees(np.linalg.norm(jaxba.so3.log(np.matmul(next(relative), next(relative).mT)), axis=1))


@pytest.fixture(scope="module")
def truth():
    return synthetic.collection(12, 800, track_length=6)[1]


@pytest.mark.parametrize("name", ["gsdata128_per_image_bin", "sceaux_shared_bin"])
def test_a_networks_output_ends_near_what_the_true_start_gives(data, name):
    real = jaxba.load(data / "colmap" / name)
    guess = predicted(real, 0)
    result = jaxba.solve_and_filter(rough_start.start_of(guess))
    ideal = pose_auc(rough_start.from_the_truth(real, guess), real.extrinsics)
    assert pose_auc(result.solution.extrinsics, real.extrinsics) > ideal - 5
    assert result.dropped.any[guess.visible & ~guess.inliers].mean() > 0.95
    assert result.solution.mask[guess.inliers].mean() > 0.93


@pytest.mark.slow
def test_lost_images_and_points_come_back_and_what_is_held_or_masked_does_not(truth):
    rng, poses, points = np.random.default_rng(0), truth.extrinsics.copy(), truth.points.copy()
    poses[3], poses[7] = poses[9], jaxba.se3.retract(poses[7], np.array([2.0, 0, 0, 0, 0, 1]))
    points[:100] = rng.normal(0, 10, (100, 3))
    mask = rng.random(len(truth.pixels)) < 0.95
    start = truth.replace(extrinsics=poses, points=points, mask=mask)
    result = jaxba.solve_and_filter(start)
    assert degrees_off(result.solution, truth).max() < 0.3
    assert (result.dropped.error | result.dropped.depth).mean() < 0.002
    assert_array_equal(result.solution.mask, mask & ~result.dropped.any)
    assert result.initial_cost == pytest.approx(reference.cost(start, np.log1p), rel=1e-6)

    fixed = jaxba.Fixed(poses=np.arange(12) == 7, points=np.arange(len(points)) == 0)
    result = jaxba.solve_and_filter(start, fixed=fixed, max_iterations=0)
    assert_allclose(result.solution.extrinsics[7], poses[7], atol=1e-12)
    assert_allclose(result.solution.points[0], points[0], atol=1e-12)
    assert result.dropped.any[mask & (truth.image_index == 7)].all()
    assert degrees_off(result.solution, truth)[2] < 1


@pytest.mark.slow
def test_an_image_with_no_right_observation_stays_where_it_was(truth):
    wrong, rng = truth.image_index == 5, np.random.default_rng(0)
    result = jaxba.solve_and_filter(
        truth.replace(pixels=np.where(wrong[:, None], rng.permuted(truth.pixels, axis=0), truth.pixels))
    )
    assert result.dropped.any[wrong].mean() > 0.99
    assert degrees_off(result.solution, truth).max() < 1
    assert jaxba.diagnose(result.solution).weak_images.nonzero()[0].tolist() == [5]


def test_a_lost_frame_of_a_rig_is_registered_by_one_of_its_cameras(truth):
    mounts = np.array([np.eye(3, 4), np.c_[jaxba.so3.exp(np.r_[0, 0.3, 0]), [-0.5, 0, 0]]])
    frames = jaxba.se3.compose(jaxba.se3.inverse(mounts[np.arange(12) % 2]), truth.extrinsics)
    lost = np.where((np.arange(12) == 3)[:, None, None], frames[0], frames)
    scene = truth.replace(
        rig_from_world=lost, cam_from_rig=mounts, frame_index=np.arange(12), sensor_index=np.arange(12) % 2
    )
    found = reregistered(scene, errors_of(scene), scene, Movable.of(scene, jaxba.Fixed(intrinsics=True)), 8.0)
    assert_allclose(found.extrinsics[3], truth.extrinsics[3], atol=0.1)
    assert_array_equal(found.calibration, scene.calibration)


def with_relative_depths(truth, noise):
    rng, images = np.random.default_rng(0), len(truth.extrinsics)
    fit = np.c_[np.exp(rng.uniform(-2, 2, images)), rng.uniform(-0.2, 1, images) * np.median(truth.depths())]
    fit[:, 1] *= fit[:, 0]
    scale, shift = np.moveaxis(fit[truth.observation_indices()[0]], -1, 0)
    depths = scale * truth.depths()
    measured = depths * rng.normal(1, noise, depths.shape) + shift
    return {"measured_depths": measured, "depth_sigma": 0.03 * depths, "relative_depths": True}, fit


def test_the_first_fit_of_relative_depths_ignores_wild_points_and_follows_edits(truth):
    options, fit = with_relative_depths(truth, 0)
    points = truth.points * np.where(np.arange(len(truth.points)) % 10, 1, 30)[:, None]
    assert_allclose(truth.replace(points=points, **options).depth_fit[:, 0], fit[:, 0], rtol=0.02)
    scene = truth.replace(**options)
    assert abs(scene.residuals()[:, 2]).max() < 0.05
    assert_allclose(reference.transformed(scene, scale=4).depth_fit, scene.depth_fit / (4, 1), rtol=1e-6)
    assert jaxba.unpad(jaxba.pad_to_standard(scene), scene).depth_fit.shape == (12, 2)
    assert scene.replace(measured_depths=None).depth_fit is None
    with pytest.raises(ValueError, match="relative_depths needs measured_depths"):
        truth.replace(relative_depths=True)


@pytest.mark.slow
def test_relative_depths_reach_the_minimum_keep_the_scale_and_have_a_gradient(x64):
    start, truth = synthetic.tracks(4, 30)
    options, fit = with_relative_depths(truth, 0.003)

    @jax.jit
    def solved(depths):
        scene = start.replace(**options | {"measured_depths": depths})
        result = jaxba.solve(scene, fixed=jaxba.Fixed(intrinsics=True), tolerance=1e-13)
        return result.solution.depth_fit.sum() + result.solution.points[0].sum(), result

    depths = options["measured_depths"]
    gradient, result = jax.grad(solved, has_aux=True)(depths)
    solution = jax.device_get(result.solution)
    scale, shift = solution.depth_fit.T[..., None]
    errors = (scale * solution.depths() + shift - depths) / options["depth_sigma"]
    assert result.cost == pytest.approx(reference.cost(solution) + (errors**2).sum() / 2, rel=1e-9)
    for regressor in (solution.depths(), 1):  # the normal equations of each image's line
        assert_allclose((errors * regressor / options["depth_sigma"]).sum(1), 0, atol=1e-3)
    assert_allclose(scale[:, 0], fit[:, 0], rtol=0.1)
    assert reference.centers(solution.extrinsics).std() == pytest.approx(
        reference.centers(start.extrinsics).std(), rel=0.02
    )
    assert result.gradient_status == jaxba.GradientStatus.EXACT
    direction = reference.random_like(depths, 0)
    expected = reference.slope(lambda x: jax.value_and_grad(solved, has_aux=True)(x)[0][0], depths, direction, 1e-5)
    assert reference.inner(gradient, direction) == pytest.approx(expected, rel=1e-4)
