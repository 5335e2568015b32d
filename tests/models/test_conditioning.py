"""Videos bend at almost no cost. However solve is called, it must notice, and be as accurate as a direct solve."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from benchmarks import gradients, hard_scenes, scoring
from jaxba import synthetic
from jaxba.solver.backend import tuning as backend
from jaxba.solver.linear import dense
from jaxba.solver.linear.pairs import PairTiles
from tests import reference

pytestmark = pytest.mark.slow
HELD = jaxba.Fixed(intrinsics=True)


def video_with_a_landmark(frames):
    """Its frames are shuffled, and each is a neighbour of every other."""
    truth = synthetic.sequence(frames, 12 * frames, track_length=4)[1]
    order, points = np.random.default_rng(0).permutation(frames), np.r_[truth.points, [[frames / 2, 0, 10 * frames]]]
    indices = order[np.r_[truth.image_index, :frames]], np.r_[truth.point_index, np.full(frames, len(truth.points))]
    options = {"model": "SIMPLE_PINHOLE", "shared_camera": True, "perturbation": 0.2}
    return synthetic.observe(truth.extrinsics[order.argsort()], points, *indices, **options)


def test_a_landmark_does_not_hide_a_long_video(monkeypatch):
    start, truth = video_with_a_landmark(260)
    assert not jaxba.plan(start).long
    direct = jaxba.solve(start, linear_solver="sparse", precision="float64", tolerance=1e-12).solution.extrinsics
    # With this, the jitted program has both stages, as for a large scene.
    monkeypatch.setitem(backend.TUNINGS, "cpu", dataclasses.replace(backend.TUNINGS["cpu"], float64_rows=0))
    plain, jitted = jaxba.solve(start), jax.jit(jaxba.solve)(start)
    assert (plain.linear_solver, plain.precision) == ("sparse", "float64")
    for result in (plain, jitted):
        assert result.converged
        distance = scoring.pose_distance(result.solution.extrinsics, direct)
        assert distance < 0.02 * scoring.pose_distance(direct, truth.extrinsics)


@pytest.mark.parametrize("form", ["observations", "tracks"])
def test_the_gradient_of_a_video_under_jit(form):
    start, truth = synthetic.sequence(100, 1200, track_length=5, model="SIMPLE_PINHOLE", perturbation=0.1)
    start, target = start.replace(intrinsics=truth.intrinsics), reference.centers(truth.extrinsics)
    scene = hard_scenes.as_tracks(start) if form == "tracks" else start
    found, result = jax.device_get(gradients.GRADIENT(scene.pixels, scene, target, fixed=HELD))
    found = found[start.image_index, start.point_index] if form == "tracks" else found
    assert result.gradient_status is jaxba.GradientStatus.EXACT
    assert gradients.error(np.float64(found), start, target, np.random.default_rng(0), fixed=HELD) < 0.005


def with_repeats_and_a_mask(scene):
    rows = np.r_[np.arange(len(scene.pixels)), 3, 3, 40]  # points seen again in the same image
    scene = scene.replace(**{name: getattr(scene, name)[rows] for name in ("image_index", "point_index", "pixels")})
    return scene.replace(mask=rows % 11 > 0)


def test_pairs_of_rows_give_the_same_step_as_a_dense_product(monkeypatch):
    scene, solutions = with_repeats_and_a_mask(synthetic.collection(6, 400, shared_camera=True)[0]), []
    monkeypatch.setattr(dense, "_FLOPS_PER_ENTRY", 1e-9)
    # At exact sizes the device multiplies or sorts. Without a plan, the host arranges the pairs.
    for flops, plan in ((np.inf, jaxba.plan(scene)), (0, jaxba.plan(scene)), (0, None)):
        monkeypatch.setitem(backend.TUNINGS, "cpu", dataclasses.replace(backend.tuning(), pairs_from_flops=flops))
        jax.clear_caches()
        solutions.append(jaxba.solve(scene, linear_solver="dense", max_iterations=1, plan=plan).solution)
    jax.clear_caches()
    assert reference.cost(solutions[0]) < reference.cost(scene) / 2
    for other in solutions[1:]:
        assert_allclose(other.extrinsics, solutions[0].extrinsics, atol=1e-9)


@pytest.mark.parametrize("flops_per_entry", [1e-9, 1e9], ids=["sorted on the device", "a dense product"])
def test_pairs_that_the_host_arranged_give_the_same_covariance(flops_per_entry, monkeypatch):
    scene = with_repeats_and_a_mask(synthetic.collection(6, 150, shared_camera=True)[1])
    arranged = jaxba.covariance(scene)
    monkeypatch.setattr(PairTiles, "of", lambda *_: None)
    monkeypatch.setattr(dense, "_FLOPS_PER_ENTRY", flops_per_entry)
    # The tuning is part of a program's key, so neither case finds the other's.
    tuning = dataclasses.replace(backend.tuning(), pairs_from_flops=flops_per_entry)
    monkeypatch.setitem(backend.TUNINGS, "cpu", tuning)
    other = jaxba.covariance(scene)
    assert_allclose(other.poses, arranged.poses, rtol=1e-6, atol=1e-14)
    assert_allclose(other.points, arranged.points, rtol=1e-6, atol=1e-14)
