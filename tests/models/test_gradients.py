"""Implicit gradients against finite differences of whole solves. The tests share one program per precision."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba import GradientStatus, Status, synthetic
from jaxba.geometry.losses import LOSSES
from jaxba.solver.derivatives import hessian
from tests import reference

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
IMAGES, POINTS = 8, 30
NAMES = ["squared", *LOSSES]


def any_loss(squared, scale, choice):
    return sum(
        choice[i] * loss(squared) for i, loss in enumerate([jaxba.Squared(), *(x(scale) for x in LOSSES.values())])
    )


def case(loss="cauchy", seed=0, poses=(), cameras=(), **options):
    """What is differentiated, and what is not."""
    options = {"noise": 3, "outliers": 0.1, "perturbation": 0.3, "shared_camera": True} | options
    start, truth = synthetic.tracks(IMAGES, POINTS, seed=seed, **options)
    rng = np.random.default_rng(seed)
    inputs = {
        "extrinsics": start.extrinsics,
        "intrinsics": start.calibration,
        "points": start.points,
        "pixels": start.pixels.reshape(-1, 2),
        "weights": rng.uniform(0.5, 1.5, IMAGES * POINTS),
        "scale": np.float64(16 if loss == "tukey" else 8),
    }
    constants = {
        "indices": np.indices((IMAGES, POINTS)).reshape(2, -1),
        "mask": np.ones(IMAGES * POINTS, bool),
        "fixed": jaxba.Fixed(poses=np.isin(range(IMAGES), poses), intrinsics=np.isin([0], cameras)),
        "choice": np.float64([name == loss for name in NAMES]),
        "target": (truth.extrinsics, truth.points),
        "tolerance": np.float64(1e-6),
        "damping": np.float64(1e-4),
        "gain": np.float64(1),
    }
    return inputs, constants


def outer(inputs, constants, method=None, max_iterations=2000):
    """A loss that depends on the gauge, and on every kind of output."""
    fx, fy, cx, cy = inputs["intrinsics"]
    scene = jaxba.Scene.from_observations(
        *(inputs["extrinsics"], jnp.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), inputs["points"]),
        *(*constants["indices"], inputs["pixels"]),
        weights=inputs["weights"],
        mask=constants["mask"],
    )
    loss = jaxba.CustomLoss(any_loss, (inputs["scale"], constants["choice"]))
    options = {"tolerance": constants["tolerance"], "method": method or jaxba.LevenbergMarquardt(constants["damping"])}
    result = jaxba.solve(scene, loss=loss, fixed=constants["fixed"], max_iterations=max_iterations, **options)
    solution, (extrinsics, points) = result.solution, constants["target"]
    value = ((solution.extrinsics - extrinsics) ** 2).sum() + ((solution.points - points) ** 2).mean()
    value += 1e-3 * solution.intrinsics[0, 0] + 1e-4 * result.cost + 0.01 * result.rms_error
    return constants["gain"] * value, result


value = jax.jit(outer)
gradient = jax.jit(jax.grad(outer, has_aux=True))


def tight(constants):
    return constants | {"tolerance": np.float64(1e-26)}


damped_value = jax.jit(functools.partial(outer, method=jaxba.GaussNewton(1e-7), max_iterations=40))


def settled_value(inputs, constants):
    """A solve ends with so little damping that rounding moves it along the gauge, which leaves too much noise for
    differences. Some steps at a fixed damping take that out."""
    solved = jax.device_get(value(inputs, tight(constants))[1].solution)
    start = {"extrinsics": solved.extrinsics, "intrinsics": solved.calibration, "points": solved.points}
    return damped_value(inputs | start, tight(constants))[0]


def differences(inputs, constants, name, seed=0):
    direction = jax.tree.map(np.zeros_like, inputs) | {name: reference.random_like(inputs[name], seed)}
    h = {"extrinsics": 1e-5, "weights": 1e-4, "points": 1e-2}.get(name, 1e-3)
    return direction, reference.slope(lambda x: settled_value(x, constants), inputs, direction, h)


def assert_matches_differences(inputs, constants, names):
    exact, result = gradient(inputs, tight(constants))
    assert result.gradient_status is GradientStatus.EXACT
    for name in names:
        direction, expected = differences(inputs, constants, name)
        assert reference.inner(exact, direction) == pytest.approx(expected, rel=1e-5, abs=1e-10), name
    return exact


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("loss", NAMES)
def test_each_loss_with_outliers_and_a_free_gauge(loss, seed):
    inputs, constants = case(loss, seed, cameras=[0] * (loss == "squared"))
    exact = assert_matches_differences(inputs, constants, inputs)
    default, result = gradient(inputs, constants)
    single, _ = gradient(*reference.single((inputs, constants)))
    assert result.status is Status.CONVERGED
    for name in ("pixels", "weights"):
        assert reference.relative_error(default[name], exact[name]) < 2e-3
        assert single[name].dtype == np.float32
        assert reference.relative_error(single[name], exact[name]) < 1e-2


@pytest.mark.parametrize("damping", [1e-7, 1e3])
def test_the_damping_does_not_enter(damping):
    inputs, constants = case()
    assert_matches_differences(inputs, constants | {"damping": np.float64(damping)}, ["pixels", "weights"])


def test_a_valid_scene_that_determines_too_little_has_a_finite_gradient():
    inputs, constants = case()
    constants["mask"] = constants["indices"][1] < 2
    found, result = gradient(inputs, constants)
    assert result.usable
    assert all(np.isfinite(x).all() for x in found.values())


@pytest.mark.parametrize("poses", [[0], [0, 3], range(IMAGES)])
def test_fixed_values_receive_their_gradient(poses):
    exact = assert_matches_differences(*case(poses=poses, cameras=[0]), ["extrinsics", "intrinsics", "pixels"])
    assert abs(exact["extrinsics"][0]).min() > 0
    assert abs(exact["intrinsics"]).min() > 0


def test_masked_rows_have_no_effect_and_no_gradient():
    inputs, constants = case()
    constants["mask"][[3, 40, 77]] = False
    expected, _ = gradient(inputs, constants := tight(constants))
    inputs["pixels"][3], inputs["weights"][40], constants["indices"][:, 77] = np.nan, np.nan, -1
    found, _ = gradient(inputs, constants)
    assert reference.relative_error(found, expected) < 1e-6
    assert_array_equal(found["pixels"][~constants["mask"]], 0)
    assert_array_equal(found["weights"][~constants["mask"]], 0)


def test_a_masked_row_at_depth_zero_and_an_identity_pose():
    inputs, constants = case()
    start = synthetic.tracks(IMAGES, POINTS, perturbation=0.3)[0]
    to_first = start.extrinsics[0]
    inputs["extrinsics"] = jaxba.se3.compose(start.extrinsics, jaxba.se3.inverse(to_first)[None])
    inputs["extrinsics"][0], inputs["points"] = np.eye(3, 4), jaxba.se3.apply(to_first, start.points)
    inputs["points"][5], constants["mask"][5::POINTS] = (1, 1, 0), False
    assert_matches_differences(inputs, constants, ["pixels", "extrinsics"])


def test_zero_weights_and_zero_residuals():
    inputs, constants = case(noise=0, outliers=0)
    inputs["weights"][7::POINTS] = inputs["weights"][0] = 0
    found, result = gradient(inputs, constants)
    assert result.status is Status.EXACT_FIT
    assert all(np.isfinite(x).all() for x in found.values())

    inputs, constants = case()
    inputs["weights"][7::POINTS] = inputs["weights"][0] = 0
    exact = assert_matches_differences(inputs, constants, ["pixels"])
    raised = inputs | {"weights": inputs["weights"] + 1e-6 * (np.arange(IMAGES * POINTS) == 0)}
    one_sided = (value(raised, tight(constants))[0] - value(inputs, tight(constants))[0]) / 1e-6
    assert exact["weights"][0] == pytest.approx(float(one_sided), rel=1e-3)


@pytest.mark.parametrize("gain", [0, 1e-13, 1e13])
def test_the_gradient_scales_with_the_outer_loss(gain):
    inputs, constants = reference.single(case())
    expected, scaled = gradient(inputs, constants)[0], gradient(inputs, constants | {"gain": np.float32(gain)})[0]
    assert_allclose(scaled["pixels"], gain * expected["pixels"], atol=1e-3 * gain * abs(expected["pixels"]).max())


@pytest.mark.parametrize(
    "fault",
    ["pixels", "weights", "extrinsics", "points", "intrinsics", (1, POINTS), (1, -1), (0, IMAGES), (0, -1)],
    ids=str,
)
def test_traced_faults_give_a_status_the_input_and_a_zero_gradient(fault):
    inputs, constants = case()
    if isinstance(fault, tuple):
        constants["indices"][fault[0], 5] = fault[1]
    else:
        inputs[fault].flat[1] = -1 if fault == "weights" else np.nan
    found, result = gradient(inputs, constants)
    assert (result.status, result.gradient_status) == (Status.INVALID_INPUT, GradientStatus.ZERO)
    assert_array_equal(result.solution.points, inputs["points"])
    assert not any(x.any() for x in found.values())


def test_many_solves_neither_recompile_nor_leak(compilations):
    def run(seed):
        jax.block_until_ready(gradient(*case(seed=seed, outliers=0)))

    run(0)
    compilations.clear()
    gc.collect()
    live = len(jax.live_arrays())
    for seed in range(200):
        run(seed)
    assert not compilations
    assert len(jax.live_arrays()) <= live


@pytest.mark.slow
def test_a_hessian_that_proves_singular_ends_the_backward_solve(monkeypatch):
    """With little distortion, the terms of a rational lens cancel each other."""
    steps, plain = [], hessian.solve_tightly

    def counted(*arguments):
        x, report = plain(*arguments)
        jax.debug.callback(steps.append, report.iterations)
        return x, report

    def loss(pixels):
        result = jaxba.solve(scene.replace(pixels=pixels), linear_solver="pcg", precision="float64")
        return (result.solution.extrinsics**2).sum(), result

    monkeypatch.setattr(hessian, "solve_tightly", counted)
    scene = jaxba.synthetic.collection(14, 700, seed=31, model="FULL_OPENCV")[0]
    with jax.enable_x64(True):
        gradient, result = jax.jit(jax.grad(loss, has_aux=True))(scene.pixels)
    assert result.gradient_status != jaxba.GradientStatus.EXACT and abs(np.asarray(gradient)).max() < 1e-3
    assert 0 < max(steps) < 16 * 14  # fewer than there are unknowns; the limit is four times that
