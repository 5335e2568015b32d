"""Inputs that could pass for good ones, and good ones that JAX's two precisions could trip up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxba
from jaxba import synthetic
from jaxba.solver.checks import is_semidefinite

SLOT = (jaxba.Slot("x", np.arange(3)),)
GAINS, ORDER, TABLE = np.array([0.1, 0.3]), np.arange(2), np.linspace(0, 1, 600).reshape(2, 300)


@given(st.integers(0, 2**31), st.integers(2, 12), st.sampled_from([-0.05, 0, 0.05]))
def test_information_is_judged_as_its_eigenvalues_say(seed, size, least):
    rng = np.random.default_rng(seed)
    axes, units = np.linalg.qr(rng.normal(size=(size, size)))[0], 10 ** rng.uniform(-5, 5, size)
    matrix = axes * np.r_[least, rng.uniform(0.5, 1, size - 1)] @ axes.T * np.outer(units, units)
    assert is_semidefinite(np.float32(matrix)[None], 1) == (least >= 0)


def test_indefinite_information_whose_small_minors_are_positive():
    information = np.stack([np.diag([1.0, 0, 1]), 1.9 * np.eye(3) - 0.9])
    graph = jaxba.PoseGraph.from_edges(None, np.array([[0, 1], [1, 2]]), np.ones((2, 3)), information=information)
    with pytest.raises(ValueError, match=r"edge 1: its information .* not positive semidefinite"):
        jaxba.solve(graph)


def test_traced_flags_must_be_zero_or_one():
    scene, _ = synthetic.tracks(images=4, points=50)
    solve = jax.jit(lambda scores: jaxba.solve(scene.replace(mask=scores)))
    assert solve(np.float32(np.arange(200).reshape(4, 50) % 7 > 0)).converged
    assert solve(np.full((4, 50), 0.03, np.float32)).status is jaxba.Status.INVALID_INPUT

    def holds_nan(make):
        return [any(np.isnan(x).any() for x in jax.tree.leaves(jax.jit(make)(np.full(2, v)))) for v in (1.0, 0.5)]

    edges = np.zeros((2, 3)), np.array([[0, 1], [1, 0]]), np.ones((2, 3))
    for name in ("mask", "trusted", "fixed"):
        assert holds_nan(lambda x, name=name: jaxba.PoseGraph.from_edges(*edges, **{name: x})) == [False, True]
    assert holds_nan(lambda x: jaxba.priors.position([0, 1], np.eye(2, 3), sigma=1, mask=x)) == [False, True]


def with_constants(x, measured):
    gained = jnp.where(x > GAINS - 1e3, x * GAINS, GAINS)[ORDER] + 0 * jnp.concatenate([GAINS, x])[2:]
    return (gained - measured) / np.float64(0.02)


def with_a_large_constant(x, measured):
    return with_constants(x, measured) + 0 * (x @ TABLE + TABLE[0]).sum()


def scaled_loss(squared):
    return np.float64(2) * squared


@pytest.mark.parametrize("residual", [with_constants, with_a_large_constant])
def test_numpy_constants_in_float32_steps(residual):
    problem = jaxba.Problem({"x": jaxba.Variable(np.zeros((3, 2)))}, (jaxba.Factor(residual, SLOT, np.ones((3, 2))),))
    options = {"loss": jaxba.CustomLoss(scaled_loss)}
    jitted = jax.jit(lambda x: (x * GAINS[ORDER] * GAINS, jaxba.solve(problem, **options)))
    for result in (jitted(1.0)[1], jaxba.solve(problem, precision="float32", **options)):
        assert result.converged
        np.testing.assert_allclose(result.solution.values["x"], np.tile(1 / GAINS, (3, 1)), rtol=1e-5)


def test_a_plain_solve_after_a_jitted_one_that_closed_over_the_problem():
    measured = np.ones((3, 2))
    problem = jaxba.Problem({"x": jaxba.Variable(np.zeros((3, 2)))}, (jaxba.Factor(jnp.subtract, SLOT, measured),))
    jitted = jax.jit(lambda scale: jaxba.solve(problem, loss=jaxba.Huber(scale)).cost + (scale * measured).sum())
    assert jitted(1.0) == pytest.approx(6)
    assert jaxba.solve(problem).converged
