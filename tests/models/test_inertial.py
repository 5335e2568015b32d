import dataclasses
import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from benchmarks import inertial, inertial_data, inertial_peers
from jaxba import se3, so3, synthetic
from jaxba.models.synthetic import FLIGHT_NOISE, FLIGHT_WALK
from tests import reference

FIXED = jaxba.Fixed(intrinsics=True)


def size(scene):
    return np.sqrt(se3.center(scene.extrinsics).var(0).sum())


def monocular(start, truth, seed):
    """The true poses, as images alone would give them: a little off, and in a frame and a unit of their own."""
    steps = np.random.default_rng(seed).normal(0, np.repeat([3e-4, 2e-3], 3), (len(truth.extrinsics), 6))
    scene = truth.replace(extrinsics=se3.retract(truth.extrinsics, steps), imu=None)
    return reference.transformed(scene, scale=0.2, turn=(1, 0.5, 2), shift=(3, 2, 1)).replace(imu=start.imu)


@pytest.mark.parametrize("seed", range(3))
def test_initialization_finds_scale_gravity_velocities_and_the_gyroscopes_bias(seed):
    start, truth, _ = synthetic.flight(seed=seed)
    scene = jaxba.imu.initialize(monocular(start, truth, seed))
    assert size(scene) == pytest.approx(size(truth), rel=0.02)
    assert_allclose(scene.extrinsics[:, :, 2], truth.extrinsics[:, :, 2], atol=0.02)
    own, true = (so3.apply(x.extrinsics[..., :3], x.imu.velocities) for x in (scene, truth))
    assert_allclose(own, true, atol=0.05)
    assert_allclose(scene.imu.biases[:, :3], truth.imu.biases[:, :3], atol=5e-4)
    assert_allclose(scene.residuals(), monocular(start, truth, seed).residuals(), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_initialization_says_what_the_motion_does_not_determine(seed):
    start, truth, _ = synthetic.flight(vigor=0, seed=seed)
    with pytest.raises(ValueError, match="does not determine the scale"):
        jaxba.imu.initialize(monocular(start, truth, seed))
    sensed = truth.replace(measured_depths=truth.depths(), depth_sigma=0.1, imu=start.imu)
    assert_allclose(jaxba.imu.initialize(sensed).imu.velocities, truth.imu.velocities, atol=0.03)


def test_bad_input_is_named_and_padding_is_ignored():
    start, truth, readings = synthetic.flight()
    mount = se3.retract(start.imu.cam_from_imu, np.array([0, 0, np.pi / 2, 0, 0, 0]))
    with pytest.raises(ValueError, match="check cam_from_imu"):
        jaxba.imu.initialize(truth.replace(imu=dataclasses.replace(start.imu, cam_from_imu=mount)))
    with pytest.raises(ValueError, match="10 frames need 9 intervals"):
        synthetic.flight(10)[1].replace(imu=start.imu)
    with pytest.raises(ValueError, match="must be in m/s²"):
        in_g = jaxba.imu.preintegrate(readings[0], readings[1] / 9.81, readings[2], **FLIGHT_NOISE)
        jaxba.imu.initialize(truth.replace(imu=dataclasses.replace(start.imu, preintegrated=in_g)))
    with pytest.raises(ValueError, match="frame 7 has no valid pose"):
        jaxba.imu.initialize(truth.replace(extrinsics=truth.extrinsics * (np.arange(40) != 7)[:, None, None]))
    for wrong in ({"cam_from_imu": 2 * mount}, {"gravity": (0, 0, 0)}, {"biases": np.full(6, np.nan)}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            jaxba.imu.Inertial.of(start.imu.preintegrated, **FLIGHT_WALK, **wrong)
    for padded in (jaxba.pad(truth, images=64), jaxba.pad_to_standard(truth)):
        assert size(jaxba.unpad(jaxba.imu.initialize(padded), truth)) == pytest.approx(size(truth), rel=0.01)
    assert padded.to_problem().factors[-1].mask.sum() == 39
    assert_allclose(jaxba.unpad(padded, truth).imu.velocities, truth.imu.velocities)


@pytest.mark.slow
def test_flights_give_scale_and_biases_with_the_errors_that_the_covariance_says():
    scores = []
    for seed in range(12):
        start, truth, _ = synthetic.flight(30, 300, noise=1.0, seed=seed)
        scene = jaxba.imu.initialize(monocular(start, truth, seed))
        solution = jaxba.solve(scene, fixed=FIXED).solution
        assert size(solution) == pytest.approx(size(truth), rel=0.01)
        assert_allclose(se3.center(solution.extrinsics).mean(0), se3.center(scene.extrinsics).mean(0), atol=1e-6)
        covariance = jaxba.covariance(solution, fixed=FIXED)
        assert covariance.held.sum() == 4
        # The biases and the vertical velocity do not depend on the heading.
        found, true = (np.r_[x.imu.velocities[15, 2], x.imu.biases[15]] for x in (solution, truth))
        assert (abs(found - true)[1:] < np.repeat([5e-4, 0.1], 3)).all()
        scores.append((found - true) @ np.linalg.solve(covariance.blocks["motions"][15, 2:, 2:], found - true))
    assert 4.5 < np.mean(scores) < 10  # of chi-squared with 7 degrees of freedom


@pytest.mark.slow
def test_a_rig_with_stereo_and_far_gps_lands_upright_on_its_fixes_and_refines_the_mount():
    _, truth, readings = synthetic.flight(30, 250, noise=0.1)
    rng, mounts = np.random.default_rng(0), np.array([np.eye(3, 4), np.c_[so3.exp(np.r_[0, 0.1, 0]), [-0.3, 0, 0]]])
    mount = se3.retract(truth.imu.cam_from_imu, np.full(6, 0.01))
    imu = jaxba.imu.Inertial.of(jaxba.imu.preintegrate(*readings, **FLIGHT_NOISE), **FLIGHT_WALK, cam_from_imu=mount)
    images, points = np.r_[truth.image_index, truth.image_index + 30], np.tile(truth.point_index, 2)
    rig = {"cam_from_rig": mounts, "frame_index": np.arange(60) % 30, "sensor_index": np.arange(60) // 30}
    arrays = truth.extrinsics, truth.intrinsics, truth.points, images, points, np.zeros((len(images), 2))
    scene = jaxba.Scene.from_observations(*arrays, **rig)
    pixels = scene.residuals() + rng.normal(0, 0.1, (len(images), 2))
    right_x = pixels[:, 0] - truth.intrinsics[0, 0] * 0.1 / scene.depths()
    world = jaxba.geometry.similarity.Similarity(
        np.ones(1), so3.exp(np.array([[0, 0, 2.0]])), np.array([[5e5, 4e6, 9]])
    )
    gps = world.move_points(se3.center(truth.extrinsics))
    prior = jaxba.priors.position(np.arange(30), gps + rng.normal(0, 0.05, gps.shape), sigma=0.05)
    scene = scene.replace(pixels=pixels, right_x=right_x, baseline=0.1, imu=imu, priors=[prior])
    result = jaxba.solve(scene, fixed=jaxba.Fixed(intrinsics=True, rigs=True, cam_from_imu=False))
    assert result.converged
    assert_allclose(se3.center(result.solution.rig_from_world), gps, atol=0.05)
    assert_allclose(result.solution.imu.velocities, truth.imu.velocities @ world.rotation[0].T, atol=0.03)
    assert_allclose(result.solution.imu.cam_from_imu[:, :3], truth.imu.cam_from_imu[:, :3], atol=2e-3)


@pytest.mark.slow
def test_gradients_reach_readings_densities_the_mount_and_weights(x64):
    _, truth, (rates, forces, dt) = synthetic.flight(8, 40)
    given = rates, forces, np.ones(4), np.zeros(6), np.ones(len(truth.pixels))

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def solved(given):
        rates, forces, factors, step, weights = given
        noise = {name: x * factor for (name, x), factor in zip(FLIGHT_NOISE.items(), factors[:2])}
        walk = {name: x * factor for (name, x), factor in zip(FLIGHT_WALK.items(), factors[2:])}
        states = {"velocities": truth.imu.velocities, "cam_from_imu": se3.retract(truth.imu.cam_from_imu, step)}
        imu = jaxba.imu.Inertial.of(jaxba.imu.preintegrate(rates, forces, dt, **noise), **walk, **states)
        result = jaxba.solve(truth.replace(imu=imu, weights=weights), fixed=FIXED, tolerance=1e-14)
        return result.solution.extrinsics[-1].sum() + result.solution.imu.velocities[0].sum(), result.gradient_status

    (_, status), gradient = solved(given)
    assert status == jaxba.GradientStatus.EXACT
    for part, h in enumerate([1e-5, 1e-4, 1e-3, 1e-5, 1e-3]):
        direction = tuple(x * (i == part) for i, x in enumerate(reference.random_like(given, part)))
        expected = reference.slope(lambda x: solved(x)[0][0], given, direction, h)
        assert reference.inner(gradient, direction) == pytest.approx(expected, rel=2e-3), part


@pytest.mark.slow
def test_a_local_window_holds_the_states_that_readings_outside_it_share():
    truth = synthetic.flight(12, 60)[1]
    solution = jaxba.LocalAdjuster().solve(truth, np.arange(4, 8)).solution
    assert ((solution.imu.velocities != truth.imu.velocities).any(1) == np.isin(range(12), range(4, 8))).all()


def matches_gtsam(scene, recording):
    solve, read = inertial_peers.batch(scene, recording, inertial.SCALE, inertial.GPS_SIGMA)
    result, (poses, cost) = jaxba.solve(scene, **inertial.OPTIONS), read(solve())
    assert inertial.apart(result.solution.extrinsics, poses).max() < 0.01
    assert result.cost == pytest.approx(cost, rel=2e-3)
    return result.solution.extrinsics


@pytest.mark.slow
def test_kitti_with_gps_matches_gtsam():
    recording = inertial_data.kitti()
    matches_gtsam(inertial.kitti_scene(recording), recording)


@pytest.mark.slow
def test_the_window_on_euroc_and_on_a_flight(compilations):
    """One test, so that both share the window's program."""
    recording = inertial_data.euroc(5)
    estimates = inertial.smoothed(recording)[0]
    whole = matches_gtsam(inertial.euroc_scene(recording, estimates), recording)
    runs = (
        [x.extrinsics for x in estimates],
        inertial_peers.fixed_lag(recording, estimates, 10, inertial.SCALE, False)[0],
    )
    ours, theirs = (np.sqrt((inertial.apart(np.array(x[30:]), whole[30:]) ** 2).mean()) for x in runs)
    assert ours < 1.1 * theirs

    _, truth, readings = synthetic.flight(100, 150, noise=1.0)
    state = {"velocity": truth.imu.velocities[0], "cam_from_imu": truth.imu.cam_from_imu, "max_points": 48}
    window = jaxba.imu.SlidingWindow(truth.intrinsics, truth.extrinsics[0], **state, **FLIGHT_NOISE, **FLIGHT_WALK)
    compilations.clear()
    scores, headings = [], []
    for k, measured in enumerate([(), *zip(*readings)]):
        frame = truth.point_index[truth.image_index == k], truth.pixels[truth.image_index == k]
        if k == 50:
            with pytest.raises(ValueError, match="at most once"):
                window.add([1, 1], frame[1][:2], *measured)
            with pytest.raises(ValueError, match="time runs backwards"):
                window.add(*frame, *measured[:2], -measured[2])
        estimate = window.add(*(((), ()) if k in (60, 61) else frame), *measured)
        step = se3.log(se3.compose(truth.extrinsics[k], se3.inverse(estimate.extrinsics)))
        error = np.r_[step, truth.imu.velocities[k] - estimate.velocity, truth.imu.biases[k] - estimate.biases]
        scores.append(error @ np.linalg.solve(estimate.covariance, error))
        headings.append(estimate.extrinsics[:, 2] @ estimate.covariance[:3, :3] @ estimate.extrinsics[:, 2])
    assert not compilations
    assert 5 < np.mean(scores[10:]) < 25  # of chi-squared with 15 degrees of freedom
    assert np.linalg.norm(step[3:]) < 0.1
    assert min(headings) > 0.99 * headings[0]  # nothing measures the heading, so it never becomes surer
