"""Padding, by the solver and by the caller, changes no answer."""

import gc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from benchmarks.jobs import helix
from jaxba import synthetic
from jaxba.solver.plan import standard_plan
from jaxba.solver.programs.capacities import rounded_up
from jaxba.solver.programs.padding import simplified
from tests import reference


def patches(frames, count, seed=0):
    maps, rng = synthetic.depth_maps(frames, (6, 8), seed=seed)[0], np.random.default_rng(seed)
    hosts, y, x = rng.integers(0, (frames, 6, 8), (count, 3)).T
    index, edges = np.nonzero(hosts[:, None] == maps.hosts)
    known = maps.inverse_depths[hosts, y, x], hosts, np.c_[x, y]
    seen = index, maps.targets[edges], maps.pixels[edges, y[index], x[index]]
    return jaxba.DepthScene.from_patches(maps.extrinsics, maps.intrinsics, *known, *seen)


def with_odometry(scene, truth, count):
    """One prior for each pair of frames, as a front end adds them."""
    motions = jaxba.se3.compose(truth.extrinsics[1:], jaxba.se3.inverse(truth.extrinsics[:-1]))
    return scene.replace(
        priors=[jaxba.priors.relative_pose([i], [i + 1], motions[[i]], sigma=0.01) for i in range(count)]
    )


def with_priors(graph, count):
    return graph.replace(prior_index=np.arange(count), prior_poses=graph.poses[:count])


def one_prior(images):
    scene, truth = synthetic.collection(images, 12 * images)
    return scene.replace(
        priors=[jaxba.priors.position(np.arange(images), jaxba.se3.center(truth.extrinsics), sigma=0.1)]
    )


MODELS = {
    "priors": one_prior,
    "tracks": lambda n: synthetic.tracks(n, 9 * n)[0],
    "depth maps": lambda n: synthetic.depth_maps(n, (6, 8))[0],
    "patches": lambda n: patches(n, 20 * n),
    "a graph": lambda n: with_priors(helix(4 * n, 5), n - 3),
    "a problem": lambda n: synthetic.collection(n, 12 * n)[0].to_problem(),
}


def values(model):
    return (model if isinstance(model, jaxba.Problem) else model.to_problem()).values


@pytest.mark.parametrize("name", MODELS)
def test_every_model_stacks_and_comes_back(name):
    models = [MODELS[name](n) for n in (4, 6)]
    for model, back in zip(models, jaxba.unstack(jaxba.stack(models), models)):
        jax.tree.map(assert_array_equal, values(back), values(model))
    shapes = [[np.shape(x) for x in jax.tree.leaves(jaxba.pad_to_standard(MODELS[name](n)))] for n in (6, 7)]
    assert shapes[0] == shapes[1] or name in ("a problem", "depth maps")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_padded_model_has_the_same_solution(name):
    model = MODELS[name](5)
    options = {"max_iterations": 4, "linear_solver": "sparse" if name == "a graph" else "dense"}
    expected, padded = jaxba.solve(model, **options), jaxba.solve(jaxba.pad_to_standard(model), **options)
    assert padded.cost == pytest.approx(expected.cost, rel=1e-6)
    assert expected.cost < expected.initial_cost
    jax.tree.map(
        lambda *x: assert_allclose(*x, atol=1e-5),
        values(jaxba.unpad(padded.solution, model)),
        values(expected.solution),
    )


def test_a_solve_writes_to_none_of_its_input():
    scene, _ = reference.base()
    scene = scene.replace(weights=(scene.point_index > 0) * 1.0, mask=np.ones(len(scene.pixels), bool))
    for x in jax.tree.leaves(scene := jax.tree.map(np.copy, scene)):
        x.flags.writeable = False
    assert jaxba.solve(scene).converged


def test_a_solve_frees_its_arrays_without_the_garbage_collector():
    scene, _ = synthetic.collection(5, 2000)
    jaxba.solve(scene, max_iterations=1)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        jaxba.solve(scene, max_iterations=1)
        gc.collect()
        in_cycles = [type(x) for x in gc.garbage if type(x).__module__.startswith("jaxba")]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert in_cycles == []


def test_pad_names_what_it_cannot_do():
    with pytest.raises(TypeError, match="PoseGraph has no points; it has edges, poses"):
        jaxba.pad(helix(12, 5), points=9)
    with pytest.raises(ValueError, match="smaller size"):
        jaxba.pad(patches(4, 30), patches=29)
    assert jaxba.pad(MODELS["a problem"](4), poses=9, rows=[900]).factors[0].data.shape == (900, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        synthetic.collection(30, 1000)[0],
        synthetic.sequence(70, 900, track_length=6)[0],
        synthetic.tracks(5, 300)[0],
        helix(400, 20),
    ],
    ids=["PCG", "sparse", "tracks", "a graph"],
)
def test_a_stored_program_takes_the_steps_of_an_exact_one(model):
    stored, exact = (jaxba.solve(model, max_iterations=3, plan=plan) for plan in (None, jaxba.plan(model)))
    assert stored.linear_solver == exact.linear_solver
    assert_allclose(stored.history.cost, exact.history.cost, rtol=1e-6)
    jax.tree.map(lambda *x: assert_allclose(*x, atol=1e-5), values(stored.solution), values(exact.solution))


@pytest.mark.parametrize("kind", ["pcg", "auto"])
def test_four_sizes_serve_a_wide_range(kind):
    rng, sizes = np.random.default_rng(0), {}
    corners = [(images, rows) for images in (5, 500) for rows in (2000, 500_000)]
    for images, rows in [*corners, *np.exp(rng.uniform(np.log((5, 2000)), np.log((500, 5e5)), (30, 2))).astype(int)]:
        points = int(rows / rng.uniform(3, 5))
        geometry = np.tile(np.eye(3, 4), (images, 1, 1)), np.eye(3), np.ones((points, 3))
        indices = rng.integers(0, images, rows), np.arange(rows) % points
        problem = jaxba.Scene.from_observations(*geometry, *indices, np.zeros((rows, 2))).to_problem()
        plan = standard_plan(simplified(problem), kind, long=False)
        sizes.setdefault(plan.dense, set()).add(plan.capacities)
    assert max(map(len, sizes.values())) <= 4


@pytest.mark.parametrize("seed", range(5))
def test_the_host_lists_each_pair_of_active_rows_once(seed):
    rng = np.random.default_rng(seed)
    images, points, rows = rng.integers((2, 40, 50), (40, 300, 400))
    geometry = np.tile(np.eye(3, 4), (images, 1, 1)), np.eye(3), np.ones((points, 3))
    image_index, point_index, mask = (
        rng.integers(0, images, rows),
        rng.integers(0, points, rows),
        rng.random(rows) < 0.8,
    )
    scene = jaxba.Scene.from_observations(*geometry, image_index, point_index, np.zeros((rows, 2)), mask=mask)
    plan = standard_plan(jaxba.pad(scene, observations=1000).to_problem(), "dense")  # whose padding all reads one point
    first, second = np.moveaxis(plan.pairs.places[: plan.pairs.batches], 1, 0)
    a, b = plan.layouts[0].rows.ravel()[np.stack([first, second])]
    found = sorted(zip(np.minimum(a, b)[first >= 0], np.maximum(a, b)[first >= 0]))
    assert found == sorted(zip(*np.nonzero(np.triu(np.equal.outer(point_index, point_index) & np.outer(mask, mask)))))
    for images_of_tile in (image_index[a], image_index[b]):
        assert (images_of_tile == images_of_tile[..., :1])[first >= 0].all()


def test_a_short_video_is_solved_by_the_dense_solver_as_by_the_sparse_one():
    scene, _ = synthetic.sequence(30, 600)
    chosen, sparse = (jaxba.solve(scene, max_iterations=3, linear_solver=kind) for kind in ("auto", "sparse"))
    assert chosen.linear_solver == "dense"
    assert_allclose(chosen.history.cost, sparse.history.cost, rtol=1e-6)


def test_rounding_up_is_never_down_and_at_most_doubles():
    found = np.array([rounded_up(size, 12) for size in range(3000)])
    assert (found >= np.arange(3000)).all() and (found[12:] < 2 * np.arange(12, 3000)).all()
    assert len(set(found)) < 20


@pytest.mark.slow
def test_a_growing_map_with_a_growing_list_of_priors_keeps_its_program(compilations):
    start, truth = synthetic.sequence(14, 500, track_length=6)
    adjuster, counts = jaxba.LocalAdjuster(), []
    for frame in range(3, 14):
        scene = with_odometry(start.replace(intrinsics=truth.intrinsics, mask=start.image_index <= frame), truth, frame)
        compilations.clear()
        result = adjuster.solve(scene, range(max(1, frame - 4), frame + 1))
        counts.append(len(compilations))
        assert result.converged
    assert not any(counts[1:])


@pytest.mark.slow
def test_priors_that_differ_in_their_loss_are_not_merged():
    scene, truth = reference.base()
    lengths = np.linalg.norm(np.diff(reference.centers(truth.extrinsics), axis=0), axis=1)
    scales = 0.5, 0.5, 30.0
    priors = [
        jaxba.priors.baseline([i], [i + 1], [2 * lengths[i]], sigma=0.1, loss=jaxba.Huber(x))
        for i, x in enumerate(scales)
    ]
    problem = scene.replace(priors=priors).to_problem()
    assert [factor.row_shape for factor in simplified(problem).factors[1:]] == [(2,), (1,)]
    errors = abs(np.linalg.norm(np.diff(reference.centers(scene.extrinsics), axis=0), axis=1) - 2 * lengths)[:3] / 0.1
    huber = np.where(errors < scales, errors**2, 2 * errors * scales - np.square(scales)).sum() / 2
    found = jaxba.solve(problem, max_iterations=0).cost
    assert found == pytest.approx(reference.cost(scene) + huber)
