"""Factors with many residuals or many unknowns, and which path each factor takes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from jaxba import priors, synthetic
from jaxba.geometry.cameras import CAMERA_MODELS
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.linearize import gradient, linearize
from jaxba.solver.factors.tiles import TiledFactor
from jaxba.solver.job import CleanProblem
from jaxba.solver.plan import lay_out, wide_size
from tests import reference

RNG = np.random.default_rng(0)
GROUPS, POINTS = RNG.integers(0, 5, 40), RNG.integers(0, 7, 40)
MIXTURE, ROOT = RNG.normal(size=(20, 5)), RNG.normal(size=(40, 40))
INPUTS = {"features": RNG.normal(size=(40, 20)), "mean": RNG.normal(size=(1, 40)), "seen": RNG.normal(size=(9, 2))}


def channels(x, y, features, xp=jnp):
    return xp.tanh(xp.concatenate([x, y], -1) @ MIXTURE.T / 4) - features / 4


def dense_prior(*arguments, xp=jnp):
    return ROOT @ (xp.concatenate(arguments[:-1]) - arguments[-1])


def offset(z, y, seen):
    return z[..., :2] * z[..., 2:4] / 9 + y - seen


def problem(inputs):
    """Two factors read the eliminated variable, and the others are 3 and 25 wide."""
    sizes = {"x": (5, 3), "y": (7, 2), "z": (2, 25)}
    variables = {name: jaxba.Variable(np.zeros(size), eliminate=name == "y") for name, size in sizes.items()}
    whole = [*(jaxba.Slot("x", np.array([i])) for i in range(5)), jaxba.Slot("z", np.array([1]))]
    factors = (
        jaxba.Factor(
            channels, (jaxba.Slot("x", np.arange(5)), jaxba.Slot("y", POINTS)), inputs["features"], groups=GROUPS
        ),
        jaxba.Factor(dense_prior, tuple(whole), inputs["mean"]),
        jaxba.Factor(offset, (jaxba.Slot("z", np.ones(9, int)), jaxba.Slot("y", POINTS[:9])), inputs["seen"]),
    )
    return jaxba.Problem(variables, factors)


def minimum(inputs):
    """By Gauss-Newton in NumPy."""

    def residuals(flat):
        x, y, z = flat[:15].reshape(5, 3), flat[15:29].reshape(7, 2), flat[29:]
        seen = channels(x[GROUPS], y[POINTS], inputs["features"], np), offset(z, y[POINTS[:9]], inputs["seen"])
        return np.r_[dense_prior(*x, z, inputs["mean"][0], xp=np), *map(np.ravel, seen)]

    flat = np.zeros(54)
    for _ in range(40):
        flat -= np.linalg.lstsq(reference.jacobian(lambda d, at=flat: residuals(at + d), 54), residuals(flat))[0]
    return flat


def flattened(result):
    values = result.solution.values
    return jnp.concatenate([values["x"].ravel(), values["y"].ravel(), values["z"][1]])


@pytest.mark.parametrize("linear_solver", ["pcg", "dense", "sparse"])
def test_wide_and_narrow_factors_reach_the_minimum_together(linear_solver, x64):
    given = problem(INPUTS)
    assert [bool(wide_size(given, factor)) for factor in given.factors] == [True, True, False]
    result = jaxba.solve(given, linear_solver=linear_solver, tolerance=1e-15)
    assert result.converged
    assert result.iterations < 40
    assert_allclose(flattened(result), minimum(INPUTS), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [jaxba.Implicit(), jaxba.Unrolled(40)], ids=["implicit", "unrolled"])
def test_gradients_through_wide_factors(gradient, x64):
    def loss(inputs):
        return (flattened(jaxba.solve(problem(inputs), tolerance=1e-15, gradient=gradient)) ** 2).sum()

    direction = reference.random_like(INPUTS, 1)
    expected = reference.slope(lambda inputs: (minimum(inputs) ** 2).sum(), INPUTS, direction, 1e-3)
    assert reference.inner(jax.jit(jax.grad(loss))(INPUTS), direction) == pytest.approx(expected, rel=1e-5)


def on_a_rig_with_everything():
    scene, images = reference.base()[0], np.arange(5)
    noise, poses, ones = {"sigma": 1.0, "loss": jaxba.Huber(1.0)}, scene.extrinsics, np.ones(len(scene.pixels))
    known = [
        priors.position(images, poses[..., 3], **noise),
        priors.point(images, poses[..., 3], **noise),
        priors.orientation(images, poses[..., :3], **noise),
        priors.gravity(images, poses[..., 3], **noise),
        priors.baseline(images, images[::-1], images + 1.0, **noise),
        priors.relative_pose(images, images[::-1], poses, **noise),
        priors.intrinsics(images, scene.calibration, **noise),
    ]
    depths = {"right_x": ones, "baseline": 1.0, "measured_depths": ones, "depth_sigma": 1.0}
    return scene.replace(priors=known, cam_from_rig=poses[:2], frame_index=images, sensor_index=images % 2, **depths)


def graph(group):
    poses = np.zeros((2, 3)) if group == "SE2" else np.tile(np.eye(3, 4), (2, 1, 1))
    return jaxba.PoseGraph.from_edges(poses, np.array([[0, 1]]), poses[:1], group=group)


BUILT_IN = {
    "rigs, depths and priors": on_a_rig_with_everything,
    "inverse depths": lambda: dataclasses.replace(synthetic.depth_maps(3, (2, 2))[0], refine_focal=True),
    "mixed cameras": lambda: reference.base()[0].replace(model=["OPENCV", *["FISHEYE"] * 4], distortion=None),
    **{group: lambda group=group: graph(group) for group in ("SE2", "SE3", "Sim3")},
    **{name: lambda name=name: synthetic.tracks(2, 3, model=name)[0] for name in CAMERA_MODELS},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_no_built_in_residual_falls_back_to_vmap(name, monkeypatch):
    def passes(problem):
        tiled = CleanProblem.of(problem, lay_out(problem), jaxba.Cauchy(1.0)).tiled()
        system = linearize(tiled, tiled.values, curvature=jnp.ones(()))  # with second derivatives
        products = [factor.hessian_times(system.gradient.reduced, None) for factor in system.factors if factor.c]
        return products, evaluate(tiled, tiled.values), gradient(tiled.for_derivatives(), tiled.values)

    monkeypatch.setattr(TiledFactor, "vmap", lambda factor, *_: pytest.fail(f"{factor.residual} runs under vmap"))
    assert jax.eval_shape(passes, BUILT_IN[name]().to_problem())[0]
