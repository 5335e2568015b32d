"""The share of a robust loss's own curvature that a step's model has."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import jaxba
from jaxba.geometry.losses import LOSSES
from jaxba.solver.factors.row_model import RowModel
from jaxba.solver.rows import Row


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size", [0.0, 0.1, 0.6, 5.0])
def test_the_whole_share_gives_the_true_curvature_where_that_is_positive(name, size, x64):
    rng = np.random.default_rng(0)
    root, x = rng.normal(size=(3, 3)), rng.normal(size=3)
    row = Row(None, None, 1.7, root.T @ root, LOSSES[name](1.0), None, 1.0)
    x = jax.numpy.asarray(size * x / np.linalg.norm(root @ x))
    model = RowModel(lambda x: x, None, [jaxba.Variable(x[None])], [x], row)
    # For a whitened residual, the direction of the residual is an eigenvector.
    inverse = np.linalg.inv(root)
    true, found = (
        inverse.T @ h @ inverse for h in (jax.hessian(model.cost)(model.zero), model.weigh_change(np.eye(3)))
    )
    values, vectors = np.linalg.eigh(true)
    assert_allclose(found, vectors * np.maximum(values, 0) @ vectors.T, atol=1e-10)


def test_a_robust_fit_ends_at_scipys_minimum_in_fewer_steps_than_reweighting():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(200, 4))
    b = a @ rng.normal(size=4) + rng.standard_cauchy(200)
    factor = jaxba.Factor(lambda x, row: row[0] @ x - row[1], (jaxba.Slot("x", np.zeros(200, int)),), data=(a, b))
    problem = jaxba.Problem({"x": jaxba.Variable(np.zeros((1, 4)))}, (factor,))
    options = {"loss": jaxba.Huber(0.2), "tolerance": 1e-12}
    result, reweighted = (jaxba.solve(problem, method=x, **options) for x in (None, jaxba.GaussNewton()))
    expected = least_squares(lambda x: a @ x - b, np.zeros(4), loss="huber", f_scale=0.2, ftol=1e-15, max_nfev=10_000)
    assert result.converged
    assert result.cost == pytest.approx(expected.cost, rel=1e-9)
    assert_allclose(result.solution.values["x"][0], expected.x, atol=1e-4)
    assert result.iterations < reweighted.iterations / 2
