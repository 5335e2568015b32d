import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from jaxba.geometry.resection import resect, three_point_poses


def seen(rng, count, flat=False):
    """A pose, points in its camera's frame, and the same in the world."""
    rotation, translation = Rotation.random(rng=rng).as_matrix(), rng.normal(0, 3, 3)
    local = rng.uniform((-2, -2, 3), (2, 2, 7), (count, 3))
    if flat:
        local[:, 2] = 5 + 0.5 * local[:, 0]
    return np.c_[rotation, translation], local, (local - translation) @ rotation


def test_one_of_the_poses_from_three_points_is_the_true_one():
    rng = np.random.default_rng(0)
    poses, local, points = map(np.array, zip(*(seen(rng, 3) for _ in range(200))))
    found = three_point_poses(local / np.linalg.norm(local, axis=2, keepdims=True), points)
    assert np.quantile(abs(found - poses[:, None]).max((2, 3)).min(1), 0.98) < 1e-5


@pytest.mark.parametrize("flat", [False, True])
def test_a_pose_and_a_zoom_from_matches_of_which_half_are_wrong(flat):
    rng = np.random.default_rng(1)
    pose, local, points = seen(rng, 100, flat)
    rays = local / local[:, 2:]
    rays[50:, :2] = rng.uniform(-0.5, 0.5, (50, 2))
    assert_allclose(resect(rays, points, 0.01, may_zoom=False)[0], pose, atol=1e-6)
    found, zoom = resect(rays * (1.1, 1.1, 1), points, 0.01, may_zoom=True)
    assert zoom == pytest.approx(1.1, rel=0.03)
    assert_allclose(found[:, :3], pose[:, :3], atol=0.02)
