"""Covariance, diagnostics and the filtering of outliers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba import synthetic
from tests import reference


def test_covariance_is_the_dense_inverse_in_the_stated_gauge():
    _, scene = reference.base(model="SIMPLE_RADIAL", shared_camera=True)
    scene = scene.replace(mask=(scene.point_index > 0) | (scene.image_index == 0))
    found = jaxba.covariance(scene)
    assert found.held.sum() == 7
    assert f"pose {found.held.sum(1).argmax()}" in found.gauge
    assert np.isinf(found.points[0]).all()  # seen once

    others = scene.replace(mask=scene.point_index > 0)
    size = reference.unknowns(scene)
    jacobian = reference.jacobian(
        lambda step: reference.residuals(others, *reference.stepped(others, step)).ravel(), size
    )
    free = np.r_[~found.held.ravel(), True, True, np.arange(60) >= 3]
    inverse = np.zeros((size, size))
    inverse[np.ix_(free, free)] = np.linalg.inv(jacobian[:, free].T @ jacobian[:, free])
    poses, points = inverse[:30, :30].reshape(5, 6, 5, 6), inverse[32:, 32:].reshape(20, 3, 20, 3)
    assert_allclose(found.poses, np.einsum("iaib->iab", poses), rtol=1e-4, atol=1e-12)
    assert_allclose(found.between(1, 2), poses[1, :, 2], rtol=1e-4, atol=1e-12)
    assert_allclose(found.calibration[np.ix_([0, 4], [0, 4])], inverse[30:32, 30:32], rtol=1e-4)
    assert_allclose(found.points[1:], np.einsum("iaib->iab", points)[1:], rtol=1e-4, atol=1e-12)

    with pytest.raises(ValueError, match="not determined"):
        jaxba.covariance(scene.replace(mask=(scene.image_index != 2) | (scene.point_index < 2)))


def test_diagnosis():
    _, scene = synthetic.tracks(6, 60)
    mask = (np.arange(6)[:, None] < 4) == (np.arange(60) < 40)
    mask[0, 5:] = mask[:, 0] = False
    points = scene.points.copy()
    points[1] = 1e4
    found = jaxba.diagnose(scene := scene.replace(mask=mask, points=points))
    assert found.parts.tolist() == [0, 0, 0, 0, 1, 1]
    assert found.summary() == {"parts": 2, "weak_images": 1, "low_parallax_points": 1, "unobserved_points": 1}
    lengths = np.linalg.norm(reference.residuals(scene), axis=1)
    assert found.image_errors[5] == pytest.approx(lengths[-20:].mean())
    assert found.point_errors[59] == pytest.approx(lengths[[-21, -1]].mean())
    a, b = (x / np.linalg.norm(x) for x in points[59] - reference.centers(scene.extrinsics)[4:])
    assert found.angles[59] == pytest.approx(np.arccos(a @ b))


def comes_back_from_outliers(truth, seed, **options):
    rng, count = np.random.default_rng(seed), len(truth.pixels)
    clean = truth.pixels + truth.residuals() + rng.normal(0, 0.5, (count, 2))
    wrong, angles = rng.uniform(size=count) < 0.3, rng.uniform(0, 2 * np.pi, count)
    pixels = clean + (wrong * rng.uniform(20, 200, count))[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    step = 0.002 * np.array([1, 1, 1, *[np.median(truth.depths())] * 3])
    start = truth.replace(
        extrinsics=reference.move_poses(truth.extrinsics, rng.normal(0, step, (len(truth.extrinsics), 6))),
        points=truth.points + rng.normal(0, step[3], truth.points.shape),
        pixels=pixels,
    )
    result = jaxba.solve_and_filter(start, **options)
    ideal = jaxba.solve(start.replace(mask=~wrong), loss=jaxba.Cauchy(1e3))
    ours, best = (
        np.mean(jaxba.metrics.aligned_errors(x.solution.extrinsics, truth.extrinsics), 1) for x in (result, ideal)
    )
    assert (ours < 2 * best).all(), ours / best
    assert result.dropped.any[wrong].mean() > 0.97
    assert_array_equal(result.solution.mask, ~result.dropped.any)
    assert result.cost == pytest.approx(reference.cost(result.solution, np.log1p), rel=1e-4)
    assert f"{result.dropped.error.sum():,} by error" in str(result)


@pytest.mark.parametrize("anneal", [1, 4, 16])
@pytest.mark.slow
def test_heavy_outliers(anneal):
    comes_back_from_outliers(synthetic.collection(12, 800, track_length=6)[1], 0, anneal=anneal)


@pytest.mark.parametrize("name", ["sceaux_shared_bin", "gsdata128_per_image_bin"])
def test_heavy_outliers_in_a_real_model(data, name):
    for seed in range(2):
        comes_back_from_outliers(jaxba.load(data / "colmap" / name), seed)
