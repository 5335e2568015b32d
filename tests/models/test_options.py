"""Options that change the compiled program."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba import synthetic
from tests import reference

BASE, TRUTH = reference.base(model="SIMPLE_RADIAL")


@pytest.mark.parametrize(("poses", "points", "intrinsics"), list(itertools.product([True, False], repeat=3))[:-1])
@pytest.mark.slow
def test_whole_kinds_held_fixed(poses, points, intrinsics):
    result = jaxba.solve(BASE, fixed=jaxba.Fixed(poses, points, intrinsics))
    assert result.converged
    assert result.cost == pytest.approx(reference.cost(result.solution))
    for name, held in {"extrinsics": poses, "points": points, "calibration": intrinsics}.items():
        assert np.array_equal(getattr(result.solution, name), getattr(BASE, name)) == held

    solution = result.solution
    jacobian = reference.jacobian(
        lambda step: reference.residuals(solution, *reference.stepped(solution, step)).ravel(), reference.unknowns(BASE)
    )
    cosines = (
        reference.residuals(solution).ravel() @ jacobian / np.linalg.norm(jacobian, axis=0) / np.sqrt(2 * result.cost)
    )
    assert (abs(cosines) < 1e-3)[~np.repeat([poses, intrinsics, points], [30, 10, 60])].all()


@pytest.mark.parametrize("size", [5, 0])
def test_no_observations(size):
    scene = jaxba.Scene.from_observations(
        BASE.extrinsics[:size], BASE.intrinsics[:size], BASE.points[:size], [], [], np.zeros((0, 2))
    )
    result = jaxba.solve(scene)
    assert (result.converged, result.cost) == (True, 0)
    assert_array_equal(result.solution.extrinsics, scene.extrinsics)


@pytest.mark.slow
def test_robust_losses_and_gauss_newton():
    assert jaxba.solve(BASE, loss=jaxba.Huber(1e6)).cost == pytest.approx(reference.minimum(BASE), rel=1e-6)
    assert jaxba.solve(BASE, method=jaxba.GaussNewton()).cost == pytest.approx(reference.minimum(BASE), rel=1e-6)


@pytest.mark.slow
def test_a_users_loss_resists_outliers():
    start, truth = synthetic.tracks(8, 60, outliers=0.1, shared_camera=True)
    result = jaxba.solve(start, loss=jaxba.CustomLoss(lambda s, a: a * jnp.arctan(s / a), (100.0,)))
    assert result.cost == pytest.approx(reference.cost(result.solution, lambda s: 100 * np.arctan(s / 100)))
    assert jaxba.metrics.relative_errors(result.solution.extrinsics, truth.extrinsics).rotation.mean() < 3e-3


def test_a_non_finite_trial_step_is_rejected():
    """From x = 100, the step on log(x) goes negative, and so does a quarter of it."""
    factor = jaxba.Factor(jnp.log, (jaxba.Slot("x", np.arange(1)),))
    result = jaxba.solve(jaxba.Problem({"x": jaxba.Variable(np.array([[100.0]]))}, (factor,)))
    assert result.history.cost[1] == result.initial_cost
    assert result.converged
    assert_allclose(result.solution.values["x"], 1)


def test_a_step_that_overshoots_is_halved():
    """From x = 1.5, the full step on arctan(x) ends farther away on the other side."""
    factor = jaxba.Factor(jnp.arctan, (jaxba.Slot("x", np.arange(1)),))
    problem = jaxba.Problem({"x": jaxba.Variable(np.array([[1.5]]))}, (factor,))
    result = jaxba.solve(problem, max_iterations=1, linear_solver="pcg")
    assert_allclose(result.solution.values["x"], 1.5 - np.arctan(1.5) * (1 + 1.5**2) / 2, atol=1e-3)
    # A direct solver first tries a second-order correction.
    assert jaxba.solve(problem, max_iterations=1, linear_solver="dense").cost < result.initial_cost / 2


@pytest.mark.slow
def test_a_weak_cameras_focal_length_stays_positive():
    """Its five observations are central and coplanar, and it has f, k1 and k2 to spend on them."""
    rng = np.random.default_rng(0)
    patch = jaxba.se3.apply(
        jaxba.se3.inverse(TRUTH.extrinsics[0]), np.c_[rng.uniform(-0.1, 0.1, (5, 2)), np.full(5, 10)]
    )
    images, points = np.indices((5, 25)).reshape(2, -1)
    kept = (images > 0) | (points >= 20)
    for seed in range(10):
        geometry = TRUTH.extrinsics, np.r_[TRUTH.points, patch], images[kept], points[kept]
        start, truth = synthetic.observe(*geometry, seed=seed)
        solution = jaxba.solve(start).solution
        assert (solution.intrinsics[:, 0, 0] > 0).all()
        assert reference.cost(solution) < reference.cost(truth)
    assert np.flatnonzero(jaxba.diagnose(start).weak_images).tolist() == [0]
    repeated = np.tile(np.arange(len(start.pixels)), 4)  # so that it has enough observations, but all in one patch
    rows = {name: getattr(start, name)[repeated] for name in ("pixels", "image_index", "point_index")}
    assert np.flatnonzero(jaxba.diagnose(start.replace(**rows)).weak_images).tolist() == [0]
    known = jaxba.priors.intrinsics(np.array([0]), truth.calibration[:1], sigma=[1, 1, 1, 1, 0.01, 0.01])
    assert_allclose(
        jaxba.solve(start.replace(priors=[known])).solution.calibration[0, 0], truth.calibration[0, 0], atol=1
    )


@pytest.mark.slow
def test_narrow_floats_are_promoted_and_their_rotations_projected():
    start, _ = synthetic.tracks(4, 30)
    scene = jaxba.Scene.from_tracks(
        jnp.asarray(start.extrinsics, jnp.bfloat16), *reference.single((start.intrinsics, start.points, start.pixels))
    )
    solution = jaxba.solve(scene).solution
    assert solution.extrinsics.dtype == solution.points.dtype == np.float32
    rotations = np.asarray(solution.extrinsics[..., :3])
    assert_allclose(rotations @ rotations.mT, [np.eye(3)] * 4, atol=1e-6)
    assert reference.cost(solution) == pytest.approx(reference.minimum(start), rel=1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 3e-4), ("float64", 1e-9)])
@pytest.mark.slow
def test_outliers_do_not_draw_points_into_a_camera(precision, tolerance):
    """With two views and one of them wrong, the best place for a point can be the other camera's centre."""
    start, _ = synthetic.collection(20, 3000, outliers=0.1)
    result = jaxba.solve(start, loss=jaxba.Cauchy(1.0), precision=precision, max_iterations=127)
    # In float32, the rounding in a near point's residual can exceed the tolerance.
    assert result.converged or (precision, result.status) == ("float32", jaxba.Status.PRECISION_LIMIT)
    assert abs(result.solution.depths()).min() > 1e-6
    assert reference.cost(result.solution, np.log1p) == pytest.approx(result.cost, rel=tolerance)
