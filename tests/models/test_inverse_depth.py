import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares

import jaxba
from jaxba import DepthScene, Fixed, synthetic
from tests import reference

START, TRUTH = synthetic.depth_maps(4, (4, 5), edges=10, noise=0.005)
START = dataclasses.replace(START, information=np.random.default_rng(0).uniform(0.2, 2, START.pixels.shape))
FIRST_TWO = np.arange(4) < 2


def residuals(extrinsics, k, inverse_depths):
    """Through the world point, unlike the package."""
    y, x = np.indices((4, 5))
    local = np.stack([x, y, np.ones_like(x)], -1) @ np.linalg.inv(k).T / inverse_depths[..., None]
    world = np.einsum("fji,fhwj->fhwi", extrinsics[..., :3], local - extrinsics[:, None, None, :, 3])
    target = extrinsics[START.targets]
    seen = (np.einsum("eij,ehwj->ehwi", target[..., :3], world[START.hosts]) + target[:, None, None, :, 3]) @ k.T
    return seen[..., :2] / seen[..., 2:] - START.pixels


def scipy_minimum(poses, depths, focal=False):
    free = np.r_[np.repeat(poses, 6), [focal] * 2, [depths] * 80].astype(bool)

    def function(x):
        step = np.zeros(len(free))
        step[free] = x
        values = (
            reference.move_poses(START.extrinsics, step[:24].reshape(4, 6)),
            START.intrinsics + np.diag([*step[24:26], 0]),
        )
        return (residuals(*values, START.inverse_depths + step[26:].reshape(4, 4, 5)) * START.information**0.5).ravel()

    return least_squares(function, np.zeros(free.sum()), x_scale="jac", ftol=1e-13, xtol=1e-13, gtol=1e-13).cost


def test_residuals():
    assert_allclose(START.residuals(), residuals(START.extrinsics, START.intrinsics, START.inverse_depths), atol=1e-12)


@pytest.mark.parametrize(
    ("fixed", "poses", "depths"),
    [(Fixed(poses=True), [False] * 4, True), (Fixed(points=True), [True] * 4, False)],
    ids=["structure only", "motion only"],
)
def test_partial_solves(fixed, poses, depths):
    result = jaxba.solve(START, fixed=fixed)
    assert result.cost == pytest.approx(scipy_minimum(poses, depths), rel=1e-5)
    assert (result.solution.residuals() ** 2 * START.information).sum() / 2 == pytest.approx(result.cost)
    assert_array_equal(result.solution.intrinsics, START.intrinsics)


@pytest.mark.parametrize("frames", [4, 9], ids=["grouped", "ungrouped"])
@pytest.mark.slow
def test_patches_with_a_free_gauge_and_focal_length(frames):
    y, x = np.indices((4, 4, 5))[1:].reshape(2, -1)
    scene = DepthScene.from_patches(
        *(START.extrinsics[np.arange(frames) % 4], START.intrinsics, START.inverse_depths.ravel()),
        *(np.repeat(range(4), 20), np.c_[x, y], (20 * START.hosts[:, None] + range(20)).ravel()),
        *(np.repeat(START.targets, 20), START.pixels.reshape(-1, 2)),
        information=START.information.reshape(-1, 2),
        refine_focal=True,
    )
    result = jaxba.solve(scene)
    assert result.cost == pytest.approx(scipy_minimum([True] * 4, True, focal=True), rel=1e-5)
    assert (result.solution.residuals() ** 2 * scene.information).sum() / 2 == pytest.approx(result.cost)
    assert_allclose(*(reference.centers(x.extrinsics[:4]).mean(0) for x in (result.solution, scene)), atol=1e-9)


@pytest.mark.slow
def test_depth_maps_with_the_first_poses_fixed_and_their_gradient(x64):
    def loss(inputs):
        result = jaxba.solve(dataclasses.replace(START, **inputs), fixed=Fixed(poses=FIRST_TWO), tolerance=1e-20)
        return (
            (result.solution.extrinsics - TRUTH.extrinsics) ** 2
        ).sum() + result.solution.inverse_depths.mean(), result

    function = jax.jit(jax.value_and_grad(loss, has_aux=True))
    inputs = {name: getattr(START, name) for name in ("pixels", "information", "extrinsics", "calibration")}
    (_, result), gradient = function(inputs)
    assert result.cost == pytest.approx(scipy_minimum(~FIRST_TWO, True), rel=1e-6)
    assert_array_equal(result.solution.extrinsics[:2], START.extrinsics[:2])
    for name in inputs:
        direction = jax.tree.map(np.zeros_like, inputs) | {name: reference.random_like(inputs[name], 0)}
        expected = reference.slope(lambda x: function(x)[0][0], inputs, direction, 1e-5)
        assert reference.inner(gradient, direction) == pytest.approx(expected, rel=1e-5), name

    # Flow that asks for a point beyond infinity leaves it there.
    mirrored = residuals(TRUTH.extrinsics, TRUTH.intrinsics, np.where(np.arange(5) == 0, -0.01, TRUTH.inverse_depths))
    (_, result), gradient = function(inputs | {"pixels": mirrored + START.pixels})
    assert 0 <= result.solution.inverse_depths.min() < 1e-6
    assert all(np.isfinite(x).all() for x in gradient.values())
