import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from benchmarks import slam_peers
from jaxba import synthetic
from tests import reference


@pytest.mark.slow
def test_a_window_equals_a_whole_solve_with_the_rest_held():
    start, truth = synthetic.sequence(16, 300)
    scene = reference.transformed(start.replace(intrinsics=truth.intrinsics), shift=(5e6, 0, 0))
    window = jaxba.covisible(scene, 8, 5)
    assert (window[0], sorted(window)) == (8, [6, 7, 8, 9, 10])
    result = jaxba.LocalAdjuster(tolerance=1e-10).solve(scene, window)

    moving = np.isin(np.arange(16), window)
    seen = np.isin(np.arange(300), scene.point_index[moving[scene.image_index]])
    rest_held = jaxba.Fixed(poses=~moving, intrinsics=True)
    expected = jaxba.solve(scene.replace(mask=seen[scene.point_index]), fixed=rest_held, tolerance=1e-10)
    assert result.cost == pytest.approx(expected.cost)
    assert_allclose(result.solution.points, expected.solution.points, atol=1e-3, rtol=0)
    assert_array_equal(result.solution.extrinsics[~moving], scene.extrinsics[~moving])
    assert_array_equal(result.solution.points[~seen], scene.points[~seen])


def test_the_stereo_sequence_reaches_gtsams_cost(data):
    scene = slam_peers.stereo_sequence(data / "slam")
    result = jaxba.solve(scene, fixed=jaxba.Fixed(intrinsics=True))
    (peer := slam_peers.gtsam_window(scene, np.arange(1, 77))()).optimize()
    assert result.converged
    assert result.cost == pytest.approx(peer.error(), rel=1e-4)


def test_sliding_along_the_stereo_sequence_compiles_at_most_four_times(data, compilations):
    scene = start = slam_peers.stereo_sequence(data / "slam")
    adjuster, compiled = jaxba.LocalAdjuster(), 0
    for last in range(1, 77):
        compilations.clear()
        result = adjuster.solve(scene, np.arange(max(1, last - 9), last + 1))
        scene, compiled = result.solution, compiled + bool(compilations)
        assert result.converged
    assert compiled <= 4
    assert (scene.residuals() ** 2).sum() < (start.residuals() ** 2).sum() / 5


@pytest.mark.slow
def test_a_window_that_holds_nothing_stays_in_the_scenes_frame():
    start, truth = reference.base()
    positions = reference.centers(truth.extrinsics) + np.array([5e5, 4e6, 0])
    scene = start.replace(priors=[jaxba.priors.position(np.arange(5), positions, sigma=1)])
    result = jaxba.LocalAdjuster(max_iterations=0).solve(scene, range(5))
    assert result.cost == pytest.approx(((reference.centers(result.solution.extrinsics) - positions) ** 2).sum() / 2)


@pytest.mark.slow
def test_a_window_is_not_moved_to_its_priors_apart_from_the_scene():
    start, _ = jaxba.synthetic.collection(6, 100)
    gps = jaxba.priors.position(np.arange(6), jaxba.se3.center(start.extrinsics) + 1e6, sigma=1e3)
    result = jaxba.LocalAdjuster(max_iterations=0).solve(start.replace(priors=[gps]), range(6))
    assert (result.solution.extrinsics == start.extrinsics).all()
