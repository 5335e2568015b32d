import tempfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba import priors, se3, synthetic
from jaxba.models.workflows import partition
from jaxba.solver.devices.memory import parked
from tests import reference


def test_regions_are_even_and_hold_every_counted_row_once():
    scene, _ = synthetic.collection(12, 400)
    mask = (np.random.default_rng(0).random(len(scene.pixels)) < 0.8) & (scene.point_index > 30)
    problem = scene.replace(mask=mask).to_problem()
    chosen = (np.isin(np.arange(400), np.r_[span]) for span in partition.regions_of(problem, 5))
    parts = [partition.with_points(problem, each).factors[0].data for each in chosen]
    assert_array_equal(np.concatenate(parts), scene.pixels[mask])
    assert_allclose(list(map(len, parts)), mask.sum() / 5, atol=12)
    for count in (0, 13):
        with pytest.raises(ValueError, match="from 1 to the 12 observed images"):
            partition.regions_of(problem, count)


def test_no_region_is_empty_where_few_points_hold_all_rows():
    scene, _ = synthetic.tracks(8, 6)
    images, points = np.nonzero(np.ones((8, 1), bool) & np.isin(range(6), (1, 4))[None])
    arrays = scene.extrinsics, scene.intrinsics, scene.points, images, points, scene.pixels[images, points]
    spans = partition.regions_of(jaxba.Scene.from_observations(*arrays).to_problem(), 8)
    assert [np.isin((1, 4), np.r_[span]).tolist() for span in spans] == [[True, False], [False, True]]


def test_a_sample_weighs_as_much_as_the_scene_and_keeps_scarce_images_and_control_points():
    scene, _ = synthetic.collection(10, 20_000)
    mask = (scene.image_index > 0) | (np.cumsum(scene.image_index == 0) <= 20)
    control = priors.point(np.array([5, 6]), scene.points[5:7], sigma=0.1)
    sample = partition.sample_of(scene.replace(mask=mask, priors=[control]).to_problem(), 0.1)
    observations, prior = sample.factors
    assert len(observations.data) == pytest.approx(0.1 * mask.sum(), rel=0.1)
    assert observations.weights.sum() == pytest.approx(mask.sum(), rel=0.05)
    assert observations.weights[observations.groups == 0].tolist() == [1] * 20
    assert_array_equal(sample.values["points"][prior.slots[0].index], scene.points[5:7])


def test_parked_arrays_come_back_as_they_were():
    rng = np.random.default_rng(0)
    trees = [{"large": rng.random((3, 50_001)).T, "flags": rng.random(200_003) < 0.5, "small": 1.5} for _ in range(2)]
    with tempfile.TemporaryFile() as file:
        loaders = [parked(tree, file) for tree in trees]
        assert file.tell() > 2 * 8 * 150_003
        for tree, load in zip(trees, loaders):
            np.testing.assert_equal(load(), tree)


def solved_both_ways(start, regions, **options):
    seen = []
    result, whole = (
        jaxba.solve_by_regions(start, regions, progress=seen.append, **options),
        jaxba.solve(start, **options),
    )
    assert result.converged
    assert result.cost == pytest.approx(whole.cost, rel=1e-5)
    assert result.initial_cost == pytest.approx(whole.initial_cost, rel=1e-5)
    assert result.rms_error == pytest.approx(whole.rms_error, rel=1e-3)
    assert [x.cost for x in seen] == result.history.cost[1:].tolist()
    assert (np.diff(result.history.cost) <= 0).all()
    return result, whole


@pytest.mark.slow
def test_regions_refine_a_shared_camera_and_keep_what_is_fixed():
    start, _ = synthetic.sequence(36, 2700, model="SIMPLE_PINHOLE", shared_camera=True)
    start = start.replace(intrinsics=start.intrinsics * np.where(np.diag([1, 1, 0]), 1.02, 1))
    fixed = jaxba.Fixed(poses=np.arange(36) == 20, points=np.arange(2700) == 9)
    result, whole = solved_both_ways(start, 3, fixed=fixed)
    assert result.cost == pytest.approx(reference.cost(result.solution), rel=1e-5)
    assert abs(whole.solution.calibration - start.calibration).max() > 10
    assert_allclose(result.solution.calibration, whole.solution.calibration, atol=0.05)
    assert_array_equal(result.solution.extrinsics[20], start.extrinsics[20])
    assert_array_equal(result.solution.points[9], start.points[9])
    assert result.solution.mask is None
    again = jaxba.solve_by_regions(whole.solution, 3, fixed=fixed)
    assert (again.converged, again.iterations, again.cost <= again.initial_cost) == (True, 2, True)


@pytest.mark.slow
def test_regions_refine_a_rig_with_priors():
    _, truth = synthetic.collection(8, 10)
    rng, frames = np.random.default_rng(0), truth.extrinsics
    mounts = se3.exp(np.array([[0, 0, 0, 0, 0, 0], [0, 0.05, 0, -0.5, 0, 0.0]]))
    poses, points = se3.compose(mounts[None], frames[:, None]).reshape(16, 3, 4), rng.uniform(-2, 2, (1500, 3))
    indices = np.nonzero(rng.random((16, 1500)) < 0.35)
    start = synthetic.observe(poses, points, *indices, model="PINHOLE", shared_camera=True)[0]
    wrong = se3.retract(mounts, np.outer([0, 1], [0.01, -0.01, 0.01, 0.03, 0.03, -0.03]))
    rig = {"frame_index": np.arange(16) // 2, "sensor_index": np.arange(16) % 2, "cam_from_rig": wrong}
    known = [
        priors.position(np.arange(16), se3.center(poses) + rng.normal(0, 0.02, (16, 3)), sigma=0.02),
        priors.point(np.array([3, 1400]), points[[3, 1400]], sigma=0.01),
    ]
    arrays = frames, start.intrinsics, start.points, *indices, start.pixels
    result, whole = solved_both_ways(jaxba.Scene.from_observations(*arrays, **rig, priors=known), 4)
    assert_allclose(result.solution.rig.cam_from_rig, whole.solution.rig.cam_from_rig, atol=1e-3)
    assert_allclose(result.solution.rig.cam_from_rig, mounts, atol=5e-3)
    assert_allclose(result.solution.extrinsics, whole.solution.extrinsics, atol=5e-3)


@pytest.mark.slow
def test_regions_take_float32_tracks_with_outliers():
    start, _ = synthetic.tracks(6, 600, outliers=0.05)
    arrays = (x.astype(np.float32) for x in (start.extrinsics, start.intrinsics, start.points, start.pixels))
    mask = np.random.default_rng(0).random((6, 600)) < 0.9
    result, _ = solved_both_ways(jaxba.Scene.from_tracks(*arrays, mask=mask), 2, loss=jaxba.Huber(1.0))
    assert result.solution.points.dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize("held", [{"poses": True, "intrinsics": True}, {"points": True}])
def test_regions_with_only_points_or_only_cameras_free(held):
    solved_both_ways(synthetic.collection(8, 600)[0], 2, fixed=jaxba.Fixed(**held))


def test_regions_name_a_bad_observation_by_its_place_in_the_scene():
    start, _ = synthetic.collection(8, 600)
    pixels = start.pixels.copy()
    pixels[1400] = np.nan
    with pytest.raises(ValueError, match="observation 1400"):
        jaxba.solve_by_regions(start.replace(pixels=pixels), 4)


@pytest.mark.parametrize("name", ["problem-21-11315-pre.txt", "problem-49-7776-pre.txt"])
def test_regions_reach_the_minimum_of_real_scenes(data, name):
    solved_both_ways(jaxba.load(data / "bal" / name), 4)
