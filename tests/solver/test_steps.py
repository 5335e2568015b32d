"""One step of each linear solver against a dense NumPy solve."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from jaxba import synthetic
from jaxba.solver.linear import dense
from tests import reference

DAMPING = 1e-3


def awkward(shared_camera):
    """With repeated camera-point pairs, masked rows that hold nonsense, weights and 2x2 information."""
    scene, _ = synthetic.collection(5, 30, shared_camera=shared_camera, perturbation=0.2)
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.r_[np.arange(len(scene.pixels)), 0:25])
    mask, roots = rng.random(len(rows)) > 0.1, np.eye(2) + rng.normal(0, 0.3, (len(rows), 2, 2))
    return scene.replace(
        image_index=np.where(mask, scene.image_index[rows], -1),
        point_index=np.where(mask, scene.point_index[rows], 999),
        pixels=np.where(mask[:, None], scene.pixels[rows] + rng.normal(size=(len(rows), 2)), np.nan),
        weights=rng.uniform(0.5, 2, len(rows)),
        information=roots.mT @ roots,
        mask=mask,
    )


def dense_step(scene, free, cauchy_scale):
    def residuals(step):
        return reference.residuals(scene, *reference.stepped(scene, step))

    size = reference.unknowns(scene)
    r, jacobian = residuals(np.zeros(size)), reference.jacobian(residuals, size)
    information = np.array([np.eye(2)] * len(r)) if scene.information is None else scene.information[scene.mask]
    weights = 1 if scene.weights is None else scene.weights[scene.mask]
    metric = (
        information * (weights / (1 + np.einsum("ki,kij,kj->k", r, information, r) / cauchy_scale**2))[:, None, None]
    )
    hessian = np.einsum("kia,kij,kjb->ab", jacobian, metric, jacobian, optimize=True)
    gradient = np.einsum("kia,kij,kj->a", jacobian, metric, r)
    free = free & (np.diag(hessian) > 0)
    step = np.zeros(size)
    step[free] = -np.linalg.solve((hessian + DAMPING * np.diag(np.diag(hessian)))[np.ix_(free, free)], gradient[free])
    return reference.stepped(scene, step)


@pytest.mark.parametrize("linear_solver", ["pcg", "dense"])
@pytest.mark.parametrize(
    "case", ["shared", *(pytest.param(x, marks=pytest.mark.slow) for x in ("per image", "tracks"))]
)
def test_step_equals_a_dense_solve(case, linear_solver, monkeypatch):
    monkeypatch.setattr(dense, "_CHUNK", 1000)
    scene = synthetic.tracks(4, 17)[0] if case == "tracks" else awkward(case == "shared")
    fixed = jaxba.Fixed(poses=np.arange(len(scene.extrinsics)) == 1, points=np.arange(len(scene.points)) == 3)
    free = np.ones(reference.unknowns(scene), bool)
    free[6:12] = free[-scene.points.size :][9:12] = False

    # One unrolled step solves its system tightly. Without roles there is no gauge rule, and points step straight.
    problem = scene.to_problem(fixed)
    variables = {name: dataclasses.replace(variable, role=None) for name, variable in problem.variables.items()}
    result = jaxba.solve(
        jaxba.Problem(variables, problem.factors),
        loss=jaxba.Cauchy(3.0),
        method=jaxba.GaussNewton(DAMPING),
        gradient=jaxba.Unrolled(1),
        linear_solver=linear_solver,
    )
    expected = dense_step(scene, free, 3.0)
    for name, value in zip(("poses", "cameras", "points"), expected):
        assert_allclose(result.solution.values[name], value, atol=2e-6, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("linear_solver", ["pcg", "dense"])
def test_several_factors_and_two_slots_of_one_variable(linear_solver):
    """A linear problem, so that the minimum is one dense least-squares solve."""
    rng = np.random.default_rng(0)
    i, j, k = np.arange(5), np.array([1, 2, 3, 4, 0]), rng.integers(0, 7, 40)
    groups, seen, offsets, prior = rng.integers(0, 5, 40), *(rng.normal(size=(n, 2)) for n in (40, 5, 7))
    variables = {"x": jaxba.Variable(np.zeros((5, 2))), "y": jaxba.Variable(np.zeros((7, 2)), eliminate=True)}
    x_slots = jaxba.Slot("x", i), jaxba.Slot("x", j)
    factors = (
        jaxba.Factor(lambda y, a, b, z: y + a - 2 * b[::-1] - z, (jaxba.Slot("y", k), *x_slots), seen, groups=groups),
        jaxba.Factor(lambda a, b, z: b - a - z, x_slots, offsets),
        jaxba.Factor(lambda y, z, gain: gain * (y - z), (jaxba.Slot("y", np.arange(7)),), prior, np.float64(0.5)),
    )

    def residuals(flat):
        x, y = np.split(flat.reshape(12, 2), [5])
        return np.r_[
            y[k] + x[i[groups]] - 2 * x[j[groups], ::-1] - seen, x[j] - x[i] - offsets, (y - prior) / 2
        ].ravel()

    expected = np.linalg.lstsq(reference.jacobian(residuals, 24, 1), -residuals(np.zeros(24)))[0].reshape(12, 2)
    problem = jaxba.Problem(variables, factors)
    result = jaxba.solve(problem, method=jaxba.GaussNewton(), linear_solver=linear_solver, tolerance=1e-16)
    assert result.converged
    assert_allclose(np.r_[result.solution.values["x"], result.solution.values["y"]], expected, atol=1e-7)
    with pytest.raises(ValueError, match="factor 0: there is no variable 'z'"):
        jaxba.solve(jaxba.Problem(variables, (dataclasses.replace(factors[1], slots=(jaxba.Slot("z", i),)),)))
