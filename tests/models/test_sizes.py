"""Long, large and real problems."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from jaxba import synthetic
from jaxba.solver.backend import tuning as backend
from jaxba.solver.devices import memory
from jaxba.solver.linear.sparse.clusters import cluster
from tests import reference

# Ceres 2.2 at its default tolerances.
BEST_COSTS = {
    "problem-49-7776-pre.txt": (8.509125e5, 1.334432e4, 31),
    "problem-21-11315-pre.txt": (4.413239e6, 3.037864e4, 0),
    "problem-93-61203-pre.txt.bz2": (5.646900e6, 1.455451e5, 0),
}


@pytest.mark.parametrize("name", BEST_COSTS)
def test_real_problems_reach_ceres_cost(data, name):
    initial, best, behind = BEST_COSTS[name]
    scene = jaxba.load(data / "bal" / name)
    result = jaxba.solve(scene)
    assert reference.cost(scene) == pytest.approx(initial, rel=1e-6)
    assert reference.cost(result.solution) <= 1.0001 * best
    assert result.cost == pytest.approx(reference.cost(result.solution), rel=1e-5)
    assert (result.converged, result.behind) == (True, behind)


@pytest.mark.parametrize("options", [{}, {"linear_solver": "dense", "precision": "float64"}])
def test_a_point_that_is_drawn_into_a_camera_does_not_hold_up_the_solve(data, options):
    """On Trafalgar-39, Ceres is within 0.1% after 4 steps, and stops after 13."""
    result = jaxba.solve(jaxba.load(data / "bal/problem-39-18060-pre.txt.bz2"), **options)
    assert result.history.cost[6] <= 1.001 * 6.043890e4
    assert result.cost <= 1.0001 * 6.043890e4
    assert result.converged and result.iterations <= 19


def test_an_ordinary_robust_solve_converges(data):
    scene = jaxba.load(data / "bal/problem-21-11315-pre.txt")
    assert jaxba.solve(scene, loss=jaxba.Cauchy(1.0), max_iterations=500).converged
    assert jaxba.solve_and_filter(scene).converged


@pytest.mark.slow
def test_a_long_chain_matches_a_float64_direct_solve():
    start, truth = synthetic.sequence(200, 4000, track_length=3, model="SIMPLE_PINHOLE", shared_camera=True)
    start = start.replace(intrinsics=truth.intrinsics * [[1.05, 1, 1], [1, 1.05, 1], [1, 1, 1]])
    result = jaxba.solve(start)
    direct = jaxba.solve(start, linear_solver="dense", precision="float64", tolerance=1e-14).solution
    assert result.converged
    error = abs(reference.centers(direct.extrinsics) - reference.centers(truth.extrinsics)).max()
    assert_allclose(
        reference.centers(result.solution.extrinsics), reference.centers(direct.extrinsics), atol=error / 100
    )
    assert_allclose(result.solution.intrinsics, direct.intrinsics, rtol=1e-5)
    assert_allclose(direct.intrinsics, truth.intrinsics, rtol=0.01)


@pytest.mark.parametrize(("images", "points", "precision"), [(65, 1025, "float64"), (33, 32_769, "float32")])
@pytest.mark.slow
def test_sizes_just_above_powers_of_two_agree_with_numpy(images, points, precision):
    start, truth = synthetic.collection(images, points)
    result = jaxba.solve(start, precision=precision)
    assert result.converged
    assert result.initial_cost == pytest.approx(reference.cost(start), rel=1e-5)
    assert result.cost == pytest.approx(reference.cost(result.solution), rel=1e-5)
    # Each free unknown absorbs about half the variance of a pixel coordinate.
    assert reference.cost(truth) - result.cost == pytest.approx(0.125 * reference.unknowns(start), rel=0.1)


@pytest.mark.parametrize(("images", "points", "long_track"), [(5000, 1_000_000, 5000), (50_000, 50_000, 0)])
@pytest.mark.slow
def test_memory_is_linear_in_the_observations(images, points, long_track):
    rng = np.random.default_rng(0)
    point_index = np.r_[np.repeat(np.arange(points), 3), np.zeros(long_track, int)]
    geometry = np.tile(np.eye(3, 4), (images, 1, 1)), np.eye(3), np.ones((points, 3))
    image_index = rng.integers(0, images, len(point_index))
    scene = jaxba.Scene.from_observations(*geometry, image_index, point_index, np.zeros((len(point_index), 2)))
    planned = jax.jit(jaxba.solve).lower(scene).compile().memory_analysis()
    assert planned.temp_size_in_bytes < 400 * len(point_index) + 8000 * images


@pytest.mark.parametrize("make", [synthetic.collection, synthetic.tracks])
@pytest.mark.slow
def test_chunks_change_nothing(monkeypatch, make):
    start, _ = make(9, 1100, outliers=0.05)
    options = {"loss": jaxba.Huber(1.0), "linear_solver": "pcg", "max_iterations": 3, "plan": jaxba.plan(start, "pcg")}
    whole = jaxba.solve(start, **options)
    small = dataclasses.replace(backend.tuning(), chunk_rows=700)
    monkeypatch.setitem(backend.TUNINGS, backend.backend_kind(), small)
    jax.clear_caches()
    chunked = jaxba.solve(start, **options)
    assert_allclose(chunked.solution.points, whole.solution.points, atol=1e-8)
    assert_allclose(chunked.history.linear_iterations, whole.history.linear_iterations)

    monkeypatch.setattr(memory, "_LARGE", 0)
    monkeypatch.setattr(memory, "_free_bytes", lambda device: 1e5)
    with pytest.raises(MemoryError, match=r"needs 0\.00\d+ GB .* 0\.0001 GB are free.*--regions"):
        jaxba.solve(start, **options)
    jax.clear_caches()


def test_residuals_of_many_observations():
    scene, _ = synthetic.collection(20, 40_000)
    scene = scene.replace(mask=np.arange(len(scene.pixels)) % 7 > 0)
    assert_allclose(scene.residuals()[scene.mask], reference.residuals(scene), atol=1e-9)


def test_50000_cameras_by_50000_points_keep_their_pairs_on_the_host():
    images = np.repeat(np.arange(50_000, dtype=np.int32), 2)
    points = (images + np.arange(100_000, dtype=np.int32) % 2).clip(max=49_999)
    clusters, repeats = cluster(images, points, np.arange(100_000), np.inf)
    assert repeats.T.tolist() == [[99_999, 99_998]]
    for each in clusters:
        held = each.rows >= 0
        assert (images[each.rows] == each.groups[..., None])[held].all()
    assert sum((each.rows >= 0).sum() for each in clusters) == 99_999
