import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from benchmarks.feature_metric import degrees_off, described, rendered
from jaxba.models.scene.sampling import bicubic
from tests import reference

OPTIONS = {"fixed": jaxba.Fixed(intrinsics=True), "loss": jaxba.Cauchy(0.25)}


def test_sampling_is_exact_for_a_quadratic_and_repeats_the_edge():
    def quadratic(x, y):
        return np.stack([x * x - 2 * x * y + 3, y * y + x], -1)

    maps = np.array([quadratic(*np.meshgrid(np.arange(9.0), np.arange(7.0))) + i for i in range(2)])
    xy = np.random.default_rng(0).uniform(1, (7, 5), (50, 2))
    assert_allclose(bicubic(maps, np.ones(50, int), xy), quadratic(*xy.T) + 1, atol=1e-12)
    assert_allclose(bicubic(maps, np.zeros(2, int), np.array([[-9.5, 2], [1e30, 1e30]])), maps[0, [2, -1], [0, -1]])


def cut(scene, maps, size=12):
    corners = np.floor(scene.pixels).astype(int) - size // 2
    rows, columns = (corners[:, axis, None] + np.arange(size) for axis in (1, 0))
    return maps[scene.image_index[:, None, None], rows[..., None], columns[:, None]], corners


def test_references_are_typical_and_the_same_from_maps_and_patches():
    photos, scene, _ = rendered(0, noise=0)
    maps = described(photos)
    expected = jaxba.FeatureScene.from_maps(scene, maps).references
    assert_allclose(jaxba.FeatureScene.from_patches(scene, *cut(scene, maps)).references, expected, atol=1e-12)
    assert_allclose(
        jaxba.FeatureScene.from_maps(scene.replace(pixels=4 * scene.pixels), maps, stride=4).references, expected
    )
    maps[-1] += 5
    assert np.quantile(abs(jaxba.FeatureScene.from_maps(scene, maps).references - expected), 0.99) < 0.2
    with pytest.raises(ValueError, match=r"observation \d+ .* lies outside its features"):
        jaxba.FeatureScene.from_maps(scene, maps[:, ::2, ::2])


def test_a_solve_moves_the_scene_to_its_priors_first():
    photos, scene, poses = rendered(0)
    prior = jaxba.priors.position(np.arange(6), 10 * jaxba.se3.center(poses) + 100, sigma=0.1)
    model = jaxba.FeatureScene.from_maps(scene.replace(priors=[prior]), described(photos))
    arrived = jaxba.models.solve._aligning(lambda model: model)(model).scene
    assert_allclose(jaxba.se3.center(arrived.extrinsics), prior.data, atol=1e-6)
    assert_allclose(arrived.residuals(), scene.residuals(), atol=1e-6)


@pytest.mark.slow
def test_features_lower_the_pose_error_of_rendered_images():
    for seed in range(2):
        photos, scene, poses = rendered(seed)
        scene = jaxba.solve(scene, fixed=OPTIONS["fixed"]).solution
        result = jaxba.solve(jaxba.FeatureScene.from_maps(scene, described(photos)), **OPTIONS)
        assert result.converged
        assert degrees_off(result.solution.scene, poses) < degrees_off(scene, poses) / 3


@pytest.mark.slow
def test_the_gradient_of_the_patches_passes_finite_differences(x64):
    photos, scene, _ = rendered(0, images=4, points=30, noise=0.3)
    patches, corners = cut(scene, described(photos))

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def solved(patches):
        result = jaxba.solve(jaxba.FeatureScene.from_patches(scene, patches, corners), **OPTIONS, tolerance=1e-13)
        return result.solution.scene.extrinsics[1].sum(), result.gradient_status

    (_, status), gradient = solved(patches)
    assert status == jaxba.GradientStatus.EXACT
    direction = reference.random_like(patches, 0)
    expected = reference.slope(lambda x: solved(x)[0][0], patches, direction, 1e-6)
    assert reference.inner(gradient, direction) == pytest.approx(expected, rel=1e-4)
