import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from jaxba import so3, synthetic
from jaxba.geometry.similarity import Similarity
from jaxba.models.gauge.roles import moved
from tests import reference

FIXED = jaxba.Fixed(intrinsics=True)


def linear_error(a, b, data):
    return data[0] @ a + data[1] @ b - data[2]


def linear_problem(rng):
    """A chain, and points that are eliminated. Also the dense Jacobian and right-hand side."""
    links = np.c_[np.arange(5), np.arange(1, 6)], np.array([(i + j, i) for i in range(4) for j in range(3)])
    factors, rows = [], []
    for other, pairs in zip("xy", links):
        data = tuple(rng.normal(size=(len(pairs), 2, *shape)) for shape in ([2], [2], []))
        factors.append(jaxba.Factor(linear_error, (jaxba.Slot("x", pairs[:, 0]), jaxba.Slot(other, pairs[:, 1])), data))
        for (i, j), a, b, right in zip(pairs + np.array([0, 6 * (other == "y")]), *data):
            rows.append(np.c_[np.kron(np.eye(10)[i], a) + np.kron(np.eye(10)[j], b), right])
    variables = {"x": jaxba.Variable(rng.normal(size=(6, 2))), "y": jaxba.Variable(np.ones((4, 2)), eliminate=True)}
    return jaxba.Problem(variables, tuple(factors)), np.concatenate(rows)


def prior_of(problem, values=None):
    """The residual of the last factor."""
    prior, values = problem.factors[-1], values or problem.values
    arguments = [values[slot.variable][slot.index[0]] for slot in prior.slots]
    return np.asarray(jax.jit(prior.residual)(*arguments, jax.tree.map(lambda x: x[0], prior.data), prior.parameters))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [[{"x": [0], "y": [0]}, {"x": [1], "y": [1]}], [{"x": [2]}]], ids=["twice", "pose"])
def test_on_a_linear_problem_it_changes_nothing(steps):
    problem, rows = linear_problem(np.random.default_rng(0))
    expected, variances = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0], np.linalg.inv(rows[:, :-1].T @ rows[:, :-1])
    for chosen in steps:
        problem = jaxba.marginalize(problem, chosen)
    solution = jaxba.solve(problem, tolerance=1e-14).solution
    assert_allclose(np.r_[solution.values["x"][3:], solution.values["y"][2:]], expected.reshape(10, 2)[[3, 4, 5, 8, 9]])
    assert_allclose(jaxba.covariance(solution).between(3, 5, "x"), variances[6:8, 10:12])


@pytest.mark.slow
def test_it_is_differentiable(x64):
    problem = linear_problem(np.random.default_rng(0))[0]

    @jax.jit
    @jax.value_and_grad
    def summary(weights):
        weighted = dataclasses.replace(problem.factors[1], weights=weights)
        _, root, _, residual = (
            jaxba.marginalize(jaxba.Problem(problem.variables, (weighted,)), {"y": [0]}).factors[-1].data
        )
        return (root[0].T @ (root[0].sum(1) + residual[0])).sum()

    weights, direction = np.ones(12), np.random.default_rng(1).normal(size=12)
    expected = reference.slope(lambda x: summary(x)[0], weights, direction, 1e-5)
    assert summary(weights)[1] @ direction == pytest.approx(expected, rel=1e-4)


def with_jitter(problem, size, seed=0):
    rng, variables = np.random.default_rng(seed), problem.variables
    return {
        name: np.asarray(x.retract(x.values, rng.normal(0, size, (len(x), x.width)))) for name, x in variables.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["monocular", "inertial"])
def test_the_prior_is_blind_to_the_gauge_wherever_the_values_move(kind, x64):
    truth = synthetic.flight(6, 12)[1]
    problem = (truth if kind == "inertial" else truth.replace(imu=None)).to_problem(FIXED)
    chosen = {"poses": [0], "motions": [0]} if kind == "inertial" else {"poses": [0, 1]}
    problem = jaxba.marginalize(problem, chosen)
    values = with_jitter(problem, 0.05)
    expected = prior_of(problem, values)

    def after(scale, turn):
        change = Similarity(np.array([scale]), so3.exp(np.array([turn], float)), np.array([[30.0, -5, 8]]))
        return prior_of(problem, {name: moved(problem.variables[name].role, x, change) for name, x in values.items()})

    assert_allclose(after(1.0, (0, 0, 2.5)), expected, atol=1e-8 * abs(expected).max())
    for scale, turn in ((3.0, (0, 0, 0)), (1.0, (1, 0.5, 0))):
        assert (reference.relative_error(after(scale, turn), expected) < 1e-8) == (kind == "monocular")


@pytest.mark.slow
def test_a_pose_graph_keeps_its_minimum_and_its_free_gauge():
    graph = jaxba.solve(synthetic_graph(), tolerance=1e-14).solution
    problem = jaxba.marginalize(graph.to_problem(), {"poses": [3, 4, 5]})
    world, group = np.array([[40.0, -7, 2]]), graph.group
    start = group.compose(world, graph.poses + np.random.default_rng(0).normal(0, 0.05, graph.poses.shape))
    poses = jaxba.solve(problem.with_values({"poses": start}), tolerance=1e-14).solution.values["poses"]
    kept = np.r_[0:3, 6:10]
    found, expected = (group.between(x[:1], x[kept]) for x in (poses, graph.poses))
    assert_allclose(group.error(found - expected), 0, atol=1e-6)


def synthetic_graph():
    edges = np.array([(i, (i + step) % 10) for i in range(10) for step in (1, 2)])
    angles = np.arange(10) * np.pi / 5
    poses, group = np.c_[np.cos(angles), np.sin(angles), angles], jaxba.geometry.groups.GROUPS["se2"]
    measured = group.between(poses[edges[:, 0]], poses[edges[:, 1]]) + np.random.default_rng(0).normal(0, 0.02, (20, 3))
    return jaxba.PoseGraph.from_edges(poses, edges, measured)


def test_bad_choices_are_named():
    problem = linear_problem(np.random.default_rng(0))[0]
    with pytest.raises(ValueError, match="there is no variable 'z'"):
        jaxba.marginalize(problem, {"z": [0]})
    with pytest.raises(ValueError, match="outside 0 to 5"):
        jaxba.marginalize(problem, {"x": [6]})
    assert len(jaxba.marginalize(problem, {"x": []}).factors) == 2
