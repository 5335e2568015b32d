import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from jaxba import synthetic
from tests import reference


def test_exact_tracks_give_the_true_points_with_distortion_and_far_from_the_origin():
    truth = reference.transformed(synthetic.tracks(5, 30, model="RADIAL", noise=0)[1], shift=(6.4e6, 0, 0))
    points = jaxba.triangulate(
        truth.extrinsics, truth.intrinsics, truth.pixels, model="RADIAL", distortion=truth.distortion
    )
    assert_allclose(points, truth.points, atol=1e-4, rtol=0)


def test_noisy_tracks_come_close_to_the_least_cost_and_have_a_gradient(x64):
    _, truth = synthetic.tracks(5, 30)
    mask = np.ones((5, 30), bool)
    mask[1:, 0] = mask[:, 1] = False
    inputs = truth.extrinsics, np.where(mask[..., None], truth.pixels, np.nan), np.ones((5, 30))

    @jax.jit
    def points(inputs):
        return jaxba.triangulate(inputs[0], truth.intrinsics, inputs[1], weights=inputs[2], mask=mask)

    scene = truth.replace(points=np.asarray(points(inputs)), mask=mask)
    assert np.isfinite(scene.points).all()
    assert scene.depths()[0, 0] > 0
    assert reference.cost(scene) < 0.85 * reference.cost(truth.replace(mask=mask))

    direction = reference.random_like(inputs, 0)
    expected = reference.slope(lambda x: points(x)[1:].sum(), inputs, direction, 1e-6)
    assert reference.inner(jax.grad(lambda x: points(x)[1:].sum())(inputs), direction) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("views", [4, 7, 40])
def test_wrong_observations_do_not_move_a_point(views):
    truth, rng = synthetic.tracks(views, 300)[1], np.random.default_rng(views)
    wrong = rng.permuted(np.broadcast_to(np.arange(views)[:, None] < 0.3 * views - 0.5, (views, 300)), axis=0)
    slips = rng.choice([-1, 1], truth.pixels.shape) * rng.uniform(20, 300, truth.pixels.shape)
    tracks = truth.pixels + wrong[..., None] * slips
    points = jaxba.triangulate(truth.extrinsics, truth.intrinsics, tracks)
    of_inliers = jaxba.triangulate(truth.extrinsics, truth.intrinsics, tracks, mask=~wrong, scale=1e3)
    errors, best = (np.linalg.norm(x - truth.points, axis=1) for x in (points, of_inliers))
    assert np.quantile(errors, 0.98) < 1.3 * np.quantile(best, 0.98)
    plain = jaxba.triangulate(truth.extrinsics, truth.intrinsics, tracks, scale=1e3)
    assert np.median(np.linalg.norm(plain - truth.points, axis=1)) > 10 * np.median(errors)


def test_a_list_gives_what_its_tracks_do_on_the_host_and_under_jit():
    truth = synthetic.tracks(6, 40, model="RADIAL")[1]
    visible = np.random.default_rng(0).random((6, 40)) < 0.8
    visible[:, -1] = False
    cameras, options = (truth.extrinsics, truth.intrinsics), {"model": "RADIAL", "distortion": truth.distortion}
    expected = jaxba.triangulate(*cameras, np.where(visible[..., None], truth.pixels, np.nan), **options)

    def listed(pixels, images, points, **more):
        return jaxba.triangulate(*cameras, pixels, image_index=images, point_index=points, **options, **more)

    rows = truth.pixels[visible], *np.nonzero(visible)
    assert_allclose(listed(*rows), expected[:-1], atol=1e-12)
    assert_allclose(jax.jit(lambda *rows: listed(*rows, point_count=40))(*rows)[:-1], expected[:-1], atol=2e-3)
    with pytest.raises(ValueError, match="point_count"):
        jax.jit(listed)(*rows)
    with pytest.raises(ValueError, match="scale must be positive"):
        listed(*rows, scale=0)
    with pytest.raises(ValueError, match="weights must not be negative"):
        listed(*rows, weights=-np.ones(visible.sum()))
    with pytest.raises(ValueError, match="image 0 needs a rotation matrix"):
        jaxba.triangulate(truth.intrinsics @ truth.extrinsics, truth.intrinsics, truth.pixels)


def test_rays_that_part_give_a_point_in_front():
    poses = np.array([np.eye(3, 4), np.c_[np.eye(3), [-1, 0, 0]]])
    points = jaxba.triangulate(poses, np.eye(3), [[[0, 0], [0, 0], [0, 0]], [[-0.2, 0], [0.01, 0], [0, 0]]])
    assert_allclose(points[0], [0, 0, 5], atol=1e-9)
    assert (points[1:, 2] > 5).all()
    assert np.isfinite(points).all()
