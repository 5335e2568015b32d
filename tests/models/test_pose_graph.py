import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import jaxba
from jaxba import PoseGraph
from tests import reference

COUNT = 100
EDGES = np.r_[np.c_[np.arange(COUNT), (np.arange(COUNT) + 1) % COUNT], [[10, 14], [70, 30], [55, 50]]]


def matrices(poses):
    if poses.ndim == 2:
        poses = np.concatenate([Rotation.from_rotvec(poses * (0, 0, 1)).as_matrix(), (poses * (1, 1, 0))[..., None]], 2)
    return np.concatenate([poses, np.tile([[[0, 0, 0, 1]]], (len(poses), 1, 1))], 1)


def from_matrices(x, group):
    return np.c_[x[:, :2, 3], np.arctan2(x[:, 1, 0], x[:, 0, 0])] if group == "SE2" else x[:, :3]


def nudges(steps, group):
    steps = np.c_[steps[:, 2:] * (0, 0, 1), steps * (1, 1, 0)] if group == "SE2" else steps
    scales = np.exp(steps[:, 6:7, None]) if group == "Sim3" else 1
    return matrices(np.concatenate([scales * Rotation.from_rotvec(steps[:, :3]).as_matrix(), steps[:, 3:6, None]], 2))


def errors(graph, poses):
    x = np.linalg.inv(poses[graph.edges[:, 0]] @ matrices(graph.measurements)) @ poses[graph.edges[:, 1]]
    if graph.group.name == "SE2":
        return from_matrices(x, "SE2")
    scales = np.cbrt(np.linalg.det(x))
    turns = Rotation.from_matrix(x[:, :3, :3] / scales[:, None, None]).as_quat(canonical=True)[:, :3]
    return np.c_[2 * turns, x[:, :3, 3], np.log(scales)][:, : graph.group.dof]


def ring(group, drift=0.0, **options):
    """The graph, started from odometry that turns `drift` too far in all, and the true poses."""
    rng, dof = np.random.default_rng(0), {"SE2": 3, "SE3": 6, "Sim3": 7}[group]
    step = np.array([[0, -1, 0, 10], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]) * 2 * np.pi / COUNT
    truth = np.stack([expm(k * step) for k in range(COUNT)]) @ nudges(rng.normal(0, 0.1, (COUNT, dof)), group)
    motions = (
        np.linalg.inv(truth[EDGES[:, 0]]) @ truth[EDGES[:, 1]] @ nudges(rng.normal(0, 0.003, (len(EDGES), dof)), group)
    )
    roots = np.eye(dof) + rng.normal(0, 0.2, (len(EDGES), dof, dof))
    drifted = motions @ matrices(np.array([[0, 0, drift / COUNT]]))
    poses = truth[0] @ matrices(PoseGraph.from_edges(None, EDGES, from_matrices(drifted, group), group=group).poses)
    arguments = from_matrices(poses, group), EDGES, from_matrices(motions, group)
    return PoseGraph.from_edges(*arguments, group=group, information=roots @ roots.mT / 0.003**2, **options), truth


def scipy_minimum(graph):
    roots, poses = np.linalg.cholesky(graph.information), matrices(graph.poses)

    def residuals(step):
        moved = poses @ nudges(np.r_[np.zeros(graph.group.dof), step].reshape(COUNT, -1), graph.group.name)
        return (errors(graph, moved)[:, None] @ roots).ravel()

    return least_squares(residuals, np.zeros((COUNT - 1) * graph.group.dof), x_scale="jac", max_nfev=3).cost


@pytest.mark.parametrize("group", ["SE2", "SE3", "Sim3"])
@pytest.mark.slow
def test_a_ring_with_over_half_a_turn_of_drift_reaches_the_good_minimum(group):
    graph, truth = ring(group, drift=4.0)
    assert_allclose(graph.residuals(), errors(graph, matrices(graph.poses)), atol=1e-9)
    result = jaxba.solve(graph)
    assert result.converged
    assert result.cost == pytest.approx(scipy_minimum(result.solution), rel=1e-6)
    assert_allclose(matrices(result.solution.poses), truth, atol=0.7)
    assert_array_equal(result.solution.poses[0], graph.poses[0])


@pytest.mark.parametrize("edge", [40, 100])
def test_one_edge_far_stiffer_than_the_rest(edge):
    graph, _ = ring("SE2", drift=4.0)
    costs = [
        jaxba.solve(
            graph.replace(
                information=graph.information * np.where(np.arange(len(EDGES)) == edge, stiffness, 1)[:, None, None]
            )
        ).cost
        for stiffness in (1e5, 1e10)
    ]
    assert costs[1] == pytest.approx(costs[0], rel=1e-4)


def test_false_closures_priors_and_parts():
    options = {"trusted": np.arange(len(EDGES)) < COUNT - 1, "mask": np.ones(len(EDGES), bool)}
    graph, truth = ring("SE2", **options)
    places = from_matrices(truth, "SE2")[[0, 50]] + np.array([100, -40, 0])
    graph = graph.replace(prior_index=[0, 50], prior_poses=places, prior_information=np.full((2, 3), 1e4))
    clean = jaxba.solve(graph, loss=jaxba.Cauchy(3.0))
    assert_allclose(clean.solution.poses[[0, 50], :2], places[:, :2], atol=0.05)

    measurements = graph.measurements.copy()
    measurements[-2] = 1, 1, 2
    result = jaxba.solve(graph.replace(measurements=measurements), loss=jaxba.Cauchy(3.0))
    assert_allclose(result.solution.poses[:, :2], clean.solution.poses[:, :2], atol=0.3)
    solution = result.solution
    squared = np.einsum("ki,kij,kj->k", solution.residuals(), graph.information, solution.residuals())
    prior = errors(
        graph.replace(edges=[[0, 1], [0, 2]], measurements=places, information=None, trusted=None, mask=None),
        matrices(np.r_[[[0, 0, 0]], solution.poses[[0, 50]]]),
    )
    expected = squared[: COUNT - 1].sum() + (9 * np.log1p(squared[COUNT - 1 :] / 9)).sum() + 1e4 * (prior**2).sum()
    assert result.cost == pytest.approx(expected / 2, rel=1e-9)

    # Cut off from the priors, poses 80 to 89 keep their first where it was.
    measurements[[79, 89]] = np.nan
    cut = graph.replace(measurements=measurements, mask=~np.isin(np.arange(len(EDGES)), (79, 89)))
    assert_array_equal(jaxba.solve(cut, loss=jaxba.Cauchy(3.0)).solution.poses[80], graph.poses[80])


@pytest.mark.slow
def test_gradients_through_the_sparse_solver_without_x64():
    graph, _ = ring("SE2")
    plan, weights = jaxba.plan(graph, "sparse"), np.ones(len(EDGES))

    def outer(inputs, graph, plan):
        result = jaxba.solve(
            graph.replace(measurements=inputs[0], weights=inputs[1]), plan=plan, loss=jaxba.Cauchy(2.0), tolerance=1e-14
        )
        return (result.solution.poses[:, :2] ** 2).mean(), result

    inputs = graph.measurements, weights
    gradient, result = jax.jit(jax.grad(outer, has_aux=True))(inputs, graph, plan)
    assert (result.linear_solver, result.precision, result.gradient_status) == (
        "sparse",
        "float64",
        jaxba.GradientStatus.EXACT,
    )
    for scales in ((1e-3, 0), (0, 1)):
        direction = jax.tree.map(np.multiply, reference.random_like(inputs, 0), scales)
        expected = reference.slope(lambda x: outer(x, graph, plan)[0], inputs, direction, 1e-2)
        assert reference.inner(gradient, direction) == pytest.approx(expected, rel=1e-2)

    with pytest.raises(ValueError, match="plan is for other indices"):
        outer(inputs, graph.replace(edges=EDGES[::-1]), plan)


@pytest.mark.parametrize("x64", [False, True])
def test_derivatives_of_an_edge_across_half_a_turn(x64):
    poses, measured = np.array([[0, 0, 3.1], [1, 2, -3.1]]), np.array([[0.5, 0.1, 0.1]])

    def cost(poses):
        return (jaxba.PoseGraph.from_edges(poses.reshape(2, 3), np.array([[0, 1]]), measured).residuals() ** 2).sum()

    def slope(at):
        return reference.jacobian(lambda step: cost(poses.ravel() + at + step), 6, 1e-4)

    with jax.enable_x64(x64):
        first, second = jax.jit(lambda x: (jax.grad(cost)(x), jax.hessian(cost)(x)))(poses.ravel())
    assert first[5] == pytest.approx(2 * (2 * np.pi - 6.3), abs=1e-5)
    assert_allclose(first, slope(0), atol=1e-4)
    assert_allclose(second, reference.jacobian(slope, 6, 1e-4), atol=1e-4)


@pytest.mark.parametrize("start", ["odometry", "zeros"])
def test_a_false_closure_does_not_fold_the_map(start):
    """The ring's odometry is weak enough that least squares would pull poses 30 and 70 together."""
    graph, truth = ring("SE2")
    measurements = graph.measurements.copy()
    measurements[-2] = 0.1, 0.2, 0
    graph = graph.replace(measurements=measurements, information=np.full((len(EDGES), 3), 10.0))
    graph = graph.replace(poses=graph.poses * (start == "odometry"))
    found = matrices(jaxba.solve(graph, loss=jaxba.Cauchy(1.0)).solution.poses)

    def robust(steps):
        raw = np.sqrt(10) * errors(graph, truth @ nudges(np.r_[0, 0, 0, steps].reshape(-1, 3), "SE2"))
        squares = (raw**2).sum(1, keepdims=True) + 1e-30
        return (raw * np.sqrt(np.log1p(squares) / squares)).ravel()

    # Even under Cauchy's loss the false edge pulls a little, so the reference is the minimum next to the truth.
    nearest = truth @ nudges(np.r_[0, 0, 0, least_squares(robust, np.zeros(3 * COUNT - 3)).x].reshape(-1, 3), "SE2")
    distances = [np.linalg.norm(x[30, :2, 3] - x[70, :2, 3]) for x in (found, nearest, truth)]
    assert distances[0] == pytest.approx(distances[1], rel=2e-3)
    assert distances[1] > 0.9 * distances[2]


@pytest.mark.parametrize(("name", "lowest"), [("MIT", 40.345), ("torus3D", 12907.4)])
def test_the_guess_finds_the_good_minimum_under_a_robust_loss_too(data, name, lowest):
    """Those are the costs that are reached from the least-squares minimum."""
    graph = jaxba.load(data / f"g2o/{name}.g2o")
    assert 2 * jaxba.solve(graph, loss=jaxba.Cauchy(3.0)).cost <= lowest


def plain_cauchy(squared):
    return jax.numpy.log(1 + squared)


def test_trusted_edges_escape_a_users_loss():
    graph, _ = ring("SE2", trusted=np.arange(len(EDGES)) < COUNT)
    result = jaxba.solve(graph, loss=jaxba.CustomLoss(plain_cauchy))
    residuals = errors(graph, matrices(result.solution.poses))
    squared = np.einsum("ki,kij,kj->k", residuals, graph.information, residuals)
    assert result.cost == pytest.approx((squared[:COUNT].sum() + np.log1p(squared[COUNT:]).sum()) / 2)
