"""Priors, stereo and depth, each against SciPy on residuals of its own."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import jaxba
from jaxba import priors
from tests import reference

START, TRUTH = reference.base()
RNG = np.random.default_rng(0)
IMAGES, DOWN = np.arange(5), np.array([0, 1.0, 0])
GPS = reference.centers(TRUTH.extrinsics) + RNG.normal(0, 0.05, (5, 3))
GPS_COVARIANCE = np.array([[4, 1, 0], [1, 3, 0], [0, 0, 9]]) * 1e-3
TURNED = reference.move_poses(TRUTH.extrinsics, RNG.normal(0, 0.01, (5, 6)))
MOTIONS = jaxba.se3.compose(TURNED[1:], jaxba.se3.inverse(TURNED[:-1]))
CONTROL = TRUTH.points[:3] + RNG.normal(0, 0.01, (3, 3))
KINDS = ["position", "point", "orientation", "gravity", "baseline", "relative_pose", "intrinsics"]


def with_priors(scene, **masks):
    """Every kind is present, so all tests share one program; those not named are masked."""

    def mask(kind, count):
        return np.broadcast_to(masks.get(kind, False), count)

    return scene.replace(
        priors=[
            priors.position(IMAGES, GPS, covariance=GPS_COVARIANCE, mask=mask("position", 5)),
            priors.point(IMAGES[:3], CONTROL, sigma=0.01, mask=mask("point", 3)),
            priors.orientation(IMAGES, TURNED[..., :3], sigma=0.01, mask=mask("orientation", 5)),
            priors.gravity(IMAGES, 9.8 * TURNED[..., :3] @ DOWN, DOWN, sigma=0.02, mask=mask("gravity", 5)),
            priors.baseline([0], [4], [12.0], sigma=0.1, mask=mask("baseline", 1)),
            priors.relative_pose(
                IMAGES[:-1], IMAGES[1:], MOTIONS, sigma=[0.01] * 3 + [0.1] * 3, mask=mask("relative_pose", 4)
            ),
            priors.intrinsics(IMAGES, TRUTH.calibration[:, :2], sigma=[5, np.inf], mask=mask("intrinsics", 5)),
        ]
    )


def prior_residuals(extrinsics, calibration, points):
    centers, rotations = reference.centers(extrinsics), extrinsics[..., :3]
    square = np.concatenate([extrinsics, np.tile([[[0, 0, 0, 1]]], (5, 1, 1))], 1)
    measured = np.concatenate([MOTIONS, square[1:, 3:]], 1)
    errors = square[1:] @ np.linalg.inv(square[:-1]) @ np.linalg.inv(measured)
    return {
        "position": (centers - GPS) @ np.linalg.cholesky(np.linalg.inv(GPS_COVARIANCE)),
        "point": (points[:3] - CONTROL) / 0.01,
        "orientation": Rotation.from_matrix(rotations @ TURNED[..., :3].mT).as_rotvec() / 0.01,
        "gravity": (rotations - TURNED[..., :3]) @ DOWN / 0.02,
        "baseline": np.array([[np.linalg.norm(centers[0] - centers[4]) - 12]]) / 0.1,
        "relative_pose": np.c_[Rotation.from_matrix(errors[:, :3, :3]).as_rotvec() / 0.01, errors[:, :3, 3] / 0.1],
        "intrinsics": (calibration[:, :1] - TRUTH.calibration[:, :1]) / 5,
    }


def all_residuals(scene, values, masks):
    parts = prior_residuals(*values)
    chosen = (parts[kind][np.broadcast_to(mask, len(parts[kind]))] for kind, mask in masks.items())
    return np.concatenate([x.ravel() for x in (reference.residuals(scene, *values), *chosen)])


@pytest.mark.parametrize(
    "masks",
    [
        *({kind: True} for kind in KINDS),
        {"position": IMAGES == 2},
        {"position": IMAGES < 2},
        {"position": IMAGES == 0, "gravity": True, "baseline": True},
        dict.fromkeys(KINDS, True),
    ],
    ids=lambda masks: "+".join(masks),
)
def test_priors_reach_the_minimum_and_leave_the_rest_of_the_gauge(masks):
    result = jaxba.solve(with_priors(START, **masks), tolerance=1e-10)
    solution = result.solution
    assert result.converged
    assert result.rms_error == pytest.approx(np.sqrt(2 * reference.cost(solution) / 100))

    def residuals(step):
        return all_residuals(solution, reference.stepped(solution, step), masks)

    zero = np.zeros(reference.unknowns(solution))
    assert result.cost == pytest.approx((residuals(zero) ** 2).sum() / 2, rel=1e-9)
    assert result.cost == pytest.approx(least_squares(residuals, zero, x_scale="jac", max_nfev=5).cost, rel=1e-7)
    before, after = (reference.centers(scene.extrinsics) for scene in (START, solution))
    if not masks.keys() & {"position", "point"}:
        assert_allclose(after.mean(0), before.mean(0), atol=1e-9)
    if masks.keys() <= {"orientation", "gravity", "intrinsics"}:
        assert after.var(0).sum() == pytest.approx(before.var(0).sum(), rel=1e-4)


def test_a_scene_in_another_frame_is_brought_to_its_priors():
    near = jaxba.solve(with_priors(START, position=True), tolerance=1e-10)
    elsewhere = reference.transformed(START, scale=0.02, turn=(2, 1, -1), shift=(40, 0, 7))
    far = jaxba.solve(with_priors(elsewhere, position=True), tolerance=1e-10)
    assert_allclose(far.solution.points, near.solution.points, atol=1e-4)


@pytest.mark.slow
def test_georeferenced_priors_under_jit_without_x64():
    shift = np.array([6.4e6, 3e5, -2e6])
    scene = START.replace(priors=[priors.position(IMAGES, GPS + shift, covariance=GPS_COVARIANCE)])
    result = jax.jit(jaxba.solve)(jaxba.align_to_priors(scene))
    expected = jaxba.solve(with_priors(START, position=True), tolerance=1e-10)
    assert result.cost == pytest.approx(expected.cost, rel=1e-3)
    assert_allclose(result.solution.points - shift, expected.solution.points, atol=5e-3)


@pytest.mark.slow
def test_gradients_reach_priors_through_a_rig(x64):
    mounts = np.stack([np.eye(3, 4), jaxba.se3.compose(TRUTH.extrinsics[1], jaxba.se3.inverse(TRUTH.extrinsics[0]))])
    rig = {"cam_from_rig": mounts, "frame_index": [0, 0, 1, 2, 3], "sensor_index": [0, 1, 0, 0, 0]}
    scene = START.replace(rig_from_world=START.extrinsics[[0, 2, 3, 4]], **rig)

    def outer(positions):
        given = scene.replace(priors=[priors.position(IMAGES[1:3], positions, sigma=0.05)])
        return (jaxba.solve(given, tolerance=1e-13).solution.extrinsics * TURNED).sum()

    value_and_gradient, direction = jax.jit(jax.value_and_grad(outer)), reference.random_like(GPS[1:3], 0)
    expected = reference.slope(lambda x: value_and_gradient(x)[0], GPS[1:3], direction, 1e-3)
    assert reference.inner(value_and_gradient(GPS[1:3])[1], direction) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_stereo_depth_and_monocular_observations_mix_and_set_the_scale():
    def predictions(extrinsics, calibration, points):
        poses = extrinsics[START.image_index]
        x, _, z = (np.einsum("kij,kj->ki", poses[..., :3], points[START.point_index]) + poses[..., 3]).T
        return calibration[START.image_index, 0] * (x - 0.5) / z + calibration[START.image_index, 2], z

    right_x, depths = predictions(TRUTH.extrinsics, TRUTH.calibration, TRUTH.points) + RNG.normal(
        0, [[0.5], [0.02]], (2, 100)
    )
    stereo, ranged = np.arange(100) % 3 == 0, np.arange(100) % 4 == 0
    measured = {"right_x": np.where(stereo, right_x, np.nan), "measured_depths": np.where(ranged, depths, 0)}
    scene = reference.transformed(START, scale=1.1).replace(baseline=0.5, depth_sigma=0.04, **measured)
    result = jaxba.solve(scene.replace(covariance=np.tile(np.diag([4.0, 1]), (100, 1, 1))), tolerance=1e-10)

    def residuals(step):
        values = reference.stepped(result.solution, step)
        x, z = predictions(*values)
        pixels = reference.residuals(scene, *values) / (2, 1)
        return np.r_[pixels.ravel(), (x - right_x)[stereo], (z - depths)[ranged] / 0.04]

    best = least_squares(residuals, np.zeros(reference.unknowns(scene)), x_scale="jac", max_nfev=5)
    assert result.cost == pytest.approx(best.cost, rel=1e-7)
    assert result.solution.points.std(0) == pytest.approx(TRUTH.points.std(0), rel=0.02)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: priors.position(IMAGES, GPS), "either sigma or covariance"),
        (lambda: priors.position(IMAGES, GPS, sigma=0), "sigma must be positive"),
        (lambda: priors.position(IMAGES, GPS, sigma=np.ones(5)), r"sigma must have shape .*\[5, 1\]"),
        (lambda: priors.position(IMAGES, GPS, covariance=-np.eye(3)), "not positive definite"),
        (lambda: START.replace(priors=[priors.position(IMAGES + 1, GPS, sigma=1)]), r"prior 0, index\[4\] is 5"),
        (lambda: jaxba.solve(START.replace(priors=[priors.point([1], [[0, np.nan, 0]], sigma=1)])), "not finite"),
        (lambda: START.replace(right_x=np.ones(100)), "right_x needs baseline"),
    ],
)
def test_bad_priors_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_float32_scene_keeps_its_shape_far_from_the_origin():
    positions = reference.centers(TRUTH.extrinsics) + np.array([5e5, 4e6, 0])
    given = (priors.position(IMAGES, positions, sigma=0.02) for _ in range(2))
    aligned = jaxba.align_to_priors(reference.single(TRUTH).replace(priors=given))
    assert len(aligned.priors) == 2
    assert_allclose(reference.centers(aligned.extrinsics), positions, atol=1e-4, rtol=0)
    assert reference.cost(aligned) == pytest.approx(reference.cost(TRUTH), rel=1e-3)


def with_gps(fixes=lambda gps: gps, **noise):
    """A collection in a frame of its own, with fixes in UTM, and where its cameras really are."""
    start, truth = jaxba.synthetic.collection(12, 150, perturbation=0.3)
    true = reference.centers(reference.transformed(truth, 10, (0.3, 2, 1), (500_000, 4_100_000, 200)).extrinsics)
    gps = fixes(true + np.random.default_rng(0).normal(0, 0.03, true.shape))
    return start.replace(priors=[priors.position(np.arange(12), gps, sigma=0.03, **noise)]), true


@pytest.mark.parametrize("wild", [1, 4])
@pytest.mark.parametrize("place", ["zeros", "nearby"])
def test_wild_fixes_do_not_move_the_alignment(wild, place):
    scene, true = with_gps(lambda gps: np.r_[(gps[:wild] + 200) * (place == "nearby"), gps[wild:]])
    assert abs(reference.centers(jaxba.align_to_priors(scene).extrinsics) - true).max() < 1


@pytest.mark.parametrize("same", [12, 8])
def test_one_fix_for_most_photos_is_refused(same):
    with pytest.raises(ValueError, match="one and the same position"):
        jaxba.solve(with_gps(lambda gps: gps[np.maximum(np.arange(12), same - 1)])[0])


def test_a_tripod_may_have_one_fix():
    poses = reference.move_poses(TRUTH.extrinsics[[0] * 5], np.outer(range(5), [0.03, 0.04, 0.1, 1e-3, 0, 0]))
    scene = TRUTH.replace(extrinsics=poses, priors=[priors.position(IMAGES, np.full((5, 3), 100.0), sigma=1)])
    aligned = jaxba.align_to_priors(scene)
    assert_allclose(reference.centers(aligned.extrinsics), 100, atol=0.01)
    assert_allclose(aligned.depths(), scene.depths())


@pytest.mark.slow
def test_priors_in_another_frame_however_solve_is_called():
    loss, nothing = jaxba.Cauchy(2.8), jaxba.Fixed(poses=np.zeros(12, bool))
    scene, true = with_gps(lambda gps: np.r_[gps[:1] * 0, gps[1:]], loss=loss)
    expected = jaxba.solve(scene, fixed=nothing)
    assert abs(reference.centers(expected.solution.extrinsics) - true)[1:].max() < 0.2

    jitted = jax.jit(jaxba.solve)
    result = jitted(scene, fixed=nothing)
    assert result.converged
    assert result.cost == pytest.approx(expected.cost, rel=1e-3)
    assert_allclose(result.solution.points, expected.solution.points, atol=5e-3, rtol=0)
    assert reference.cost(result.solution) == pytest.approx(reference.cost(expected.solution), rel=1e-3)
    held = jitted(scene, fixed=jaxba.Fixed(poses=np.arange(12) == 3)).solution
    assert_allclose(held.extrinsics[3], scene.extrinsics[3], atol=1e-5)
    assert not jitted(with_gps(lambda gps: gps[[0] * 12], loss=loss)[0], fixed=nothing).usable

    scenes = [scene, with_gps(lambda gps: gps - true[0], loss=loss)[0]]
    first, second = jaxba.unstack(jax.vmap(jaxba.solve)(jaxba.stack(scenes)).solution, scenes)
    assert_allclose(first.points, expected.solution.points, atol=5e-3, rtol=0)
    assert abs(reference.centers(second.extrinsics) - (true - true[0])).max() < 0.2


@pytest.mark.slow
def test_the_gradient_follows_the_alignment_where_priors_leave_the_gauge_free(x64):
    tilted = reference.transformed(START, turn=(1, 0, 0.5))

    def outer(directions):
        given = tilted.replace(priors=[priors.gravity(IMAGES, directions, DOWN, sigma=0.02)])
        return (jaxba.solve(given, tolerance=1e-13).solution.extrinsics * TURNED).sum()

    measured = TURNED[..., :3] @ DOWN
    value_and_gradient, direction = jax.jit(jax.value_and_grad(outer)), reference.random_like(measured, 0)
    expected = reference.slope(lambda x: value_and_gradient(x)[0], measured, direction, 1e-4)
    assert reference.inner(value_and_gradient(measured)[1], direction) == pytest.approx(expected, rel=1e-2)
