"""Sparse Cholesky against dense NumPy, and on long sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxba
from jaxba import synthetic
from jaxba.solver.backend.tuning import TUNINGS, backend_kind
from jaxba.solver.linear.sparse import blocks
from jaxba.solver.linear.sparse.ordering import eliminate_graph
from tests import reference


def graph(nodes, pairs):
    pattern = np.eye(nodes, dtype=bool)
    pattern[*pairs] = True
    return pattern | pattern.T


def chain(nodes, band):
    return abs(np.subtract.outer(*[np.arange(nodes)] * 2)) <= band


def random_graph(nodes, edges):
    return graph(nodes, np.random.default_rng(nodes).integers(0, nodes, (2, edges)))


GRAPHS = {
    "one node": (graph(1, [0, 0]), 2),
    "scattered": (random_graph(60, 40), 3),
    "tangled": (random_graph(70, 400), 6),
    "a chain with a hub": (chain(300, 2) | graph(300, [7, slice(None)]), 5),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_random_block_matrices(x64, each_backend, name):
    pattern, d = GRAPHS[name]
    nodes, rng = len(pattern), np.random.default_rng(0)
    matrix = rng.normal(size=(nodes * d,) * 2) * np.kron(pattern, np.ones((d, d)))
    matrix, diagonal, b = matrix + matrix.T, rng.uniform(40, 50, (nodes + 1, d)), rng.normal(size=nodes * d)
    diagonal[7:8] += 100 * (name == "a chain with a hub")  # which its long row needs to stay positive definite
    elimination, places = eliminate_graph(sparse.csc_array(pattern), d, np.inf)
    i, j = np.nonzero(pattern)

    @jax.jit
    def solve(elimination, targets, values, diagonal, b):
        lower = blocks.add_blocks(jnp.zeros((elimination.blocks, d, d)), targets, values)
        factors, positive = elimination.factorize(lower, diagonal)
        return elimination.substitute(factors, b), positive

    x, positive = solve(
        elimination,
        places.find(i, j),
        matrix.reshape(nodes, d, nodes, d)[i, :, j],
        diagonal,
        np.r_[b, np.zeros(d)].reshape(-1, d),
    )
    assert positive
    assert_allclose(x[:-1].ravel(), np.linalg.solve(matrix + np.diag(diagonal[:-1].ravel()), b), atol=1e-12)


@pytest.mark.parametrize(
    ("pattern", "most_blocks"),
    [
        (chain(1500, 3), 36_000),
        (np.kron(chain(40, 1), chain(40, 1)), 230_000),
        (graph(1500, [0, slice(None)]), 12_000),
        (chain(90, 90), 19_000),
        (chain(900, 0), 4000),
    ],
    ids=["chain", "grid", "star", "clique", "no edges"],
)
def test_a_gpu_gets_few_batches_and_little_more_to_store(monkeypatch, pattern, most_blocks):
    monkeypatch.setitem(TUNINGS, backend_kind(), TUNINGS["accelerator"])
    found = eliminate_graph(sparse.csc_array(pattern), 6, np.inf)[0]
    assert len(found.panels) <= 10
    assert found.blocks < most_blocks


@pytest.mark.slow
def test_a_step_equals_the_dense_one_on_an_awkward_scene():
    start, _ = synthetic.collection(14, 150, track_length=5)
    rows = np.r_[np.arange(len(start.pixels)), 3, 3, 40]  # points seen again in the same image
    scene = start.replace(
        **{name: getattr(start, name)[rows] for name in ("image_index", "point_index", "pixels")},
        camera_index=np.arange(14) % 3,
        intrinsics=start.intrinsics[:3],
        distortion=None,
        image_size=None,
        priors=[jaxba.priors.baseline([0, 2], [7, 9], [20.0, 20], sigma=0.5)],
    )
    scene = jaxba.pad(scene, images=15, observations=len(rows) + 30)
    options = {"fixed": jaxba.Fixed(poses=np.arange(15) == 4), "max_iterations": 1}
    results = [jaxba.solve(scene, linear_solver=kind, **options) for kind in ("sparse", "dense")]
    assert results[0].cost < results[0].initial_cost / 2
    assert_allclose(*(result.solution.extrinsics for result in results), atol=1e-8)


@pytest.mark.slow
def test_a_long_chain_is_as_accurate_as_a_float64_direct_solve_however_it_is_called():
    start, truth = synthetic.sequence(800, 16_000, track_length=3, model="SIMPLE_PINHOLE", shared_camera=True)
    start = start.replace(intrinsics=truth.intrinsics * [[1.05, 1, 1], [1, 1.05, 1], [1, 1, 1]])

    def errors(result):
        solution = jax.device_get(result.solution)
        assert result.converged
        with jax.enable_x64(True):
            poses = jaxba.metrics.aligned_errors(np.float64(solution.extrinsics), truth.extrinsics.copy())
            return [*np.mean(poses, 1), solution.calibration[0] - truth.calibration[0]]

    direct = jaxba.solve(start, tolerance=1e-13)
    assert (direct.linear_solver, direct.precision) == ("sparse", "float64")
    assert reference.cost(direct.solution) < reference.cost(truth)
    jitted = jax.jit(jaxba.solve)
    for result in (jaxba.solve(start), jitted(start, plan=jaxba.plan(start)), jitted(start)):
        assert_allclose(errors(result), errors(direct), rtol=0.05)
