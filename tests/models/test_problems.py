"""A model's `Problem` is the whole contract, also with a user's own factors added."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares

import jaxba
from jaxba import GradientStatus, se3, synthetic
from tests import reference

START, TRUTH = (reference.transformed(x, shift=(200, -300, 100)) for x in reference.base())
CENTERS = reference.centers(TRUTH.extrinsics)
SQUARE = np.array([[0, 1], [1, 2], [2, 3], [3, 0]]), np.tile([1, 0.1, 1.5], (4, 1))


def extended(problem, *factors):
    return jaxba.Problem(problem.variables, (*problem.factors, *factors))


@pytest.mark.parametrize(
    "kind", ["scene", pytest.param("priors in another frame", marks=pytest.mark.slow), "pose graph"]
)
def test_a_problem_takes_the_steps_of_its_model(kind):
    model = jaxba.PoseGraph.from_edges(np.zeros((4, 3)), *SQUARE) if kind == "pose graph" else START
    if "priors" in kind:
        model = reference.base()[0].replace(
            priors=[jaxba.priors.position(np.arange(5), -3 * CENTERS[:, ::-1], sigma=1)]
        )
    whole, bare = jaxba.solve(model), jaxba.solve(model.to_problem())
    assert whole.converged
    assert_allclose(bare.history.cost, whole.history.cost, rtol=1e-9)
    for name, values in whole.solution.to_problem().values.items():
        assert_allclose(bare.solution.values[name], values, atol=1e-8)


def survey(first, second, target):
    """Says nothing about the gauge. Its information picks out a position, a distance, a ratio or a lower bound."""
    a, b = se3.center(first), se3.center(second)
    distance, along = jnp.linalg.norm(a - b), (first[:, :3] @ (b - a))[0]
    return jnp.stack([*a, distance, along / distance, jnp.minimum(a[0], target[5])]) - target


def surveyed(scene, axes, targets):
    information = np.array([[axis in row for axis in range(6)] for row in (*axes, *[()] * (3 - len(axes)))]) * 100.0
    slots = jaxba.Slot("poses", np.array([0, 2, 4])), jaxba.Slot("poses", np.array([3, 1, 1]))
    return extended(scene.to_problem(), jaxba.Factor(survey, slots, targets, information=information))


TARGETS = np.c_[CENTERS[::2] + 0.3, np.full((3, 2), [9, 0.9]), CENTERS[::2, 0] + 0.5]
# The axes that each row measures, then whether the mean camera position, mean orientation and size stay the input's.
SURVEYS = {
    "nothing about the frame": ([[4]], [True, True, True]),
    "a distance": ([[3]], [True, True, False]),
    "one position": ([[0, 1, 2]], [False, True, True]),
    "two positions": ([[0, 1, 2]] * 2, [False, False, False]),
    "three positions": ([[0, 1, 2]] * 3, [False, False, False]),
    "one height": ([[2]], [False, False, False]),
    "a bound": ([[5]], [False, False, False]),
}


@pytest.mark.parametrize("name", SURVEYS)
def test_an_added_factor_is_solved_and_what_it_leaves_free_is_restored(name):
    problem = surveyed(START, SURVEYS[name][0], TARGETS)
    result, factor = jaxba.solve(problem, tolerance=1e-12), problem.factors[1]
    solution = START.with_values(result.solution.values)

    def residuals(step):
        values = reference.stepped(solution, step)
        centers = reference.centers(values[0])
        a, b = (centers[slot.index] for slot in factor.slots)
        distances = np.linalg.norm(a - b, axis=1)
        along = (values[0][::2, 0, :3] * (b - a)).sum(1) / distances
        own = np.c_[a, distances, along, np.minimum(a[:, 0], TARGETS[:, 5])] - TARGETS
        return np.r_[reference.residuals(solution, *values).ravel(), (own * factor.information**0.5).ravel()]

    zero = np.zeros(reference.unknowns(solution))
    assert result.converged
    assert result.cost == pytest.approx((residuals(zero) ** 2).sum() / 2, rel=1e-9)
    assert result.cost == pytest.approx(least_squares(residuals, zero, x_scale="jac", max_nfev=3).cost, rel=1e-6)

    before, after = (reference.centers(x.extrinsics) for x in (START, solution))
    turn = jaxba.so3.log(START.extrinsics[..., :3].mT @ solution.extrinsics[..., :3]).mean(0)
    changes = np.array(
        [abs(after.mean(0) - before.mean(0)).max(), abs(turn).max(), abs(after.var(0).sum() / before.var(0).sum() - 1)]
    )
    assert (changes < [1e-9, 1e-6, 1e-4])[SURVEYS[name][1]].all(), changes


def surveyed_loss(inputs, information):
    problem = surveyed(START, [], inputs["targets"]).with_values(
        {"poses": se3.retract(START.extrinsics, inputs["start"])}
    )
    first, second = problem.factors
    factors = dataclasses.replace(first, data=inputs["pixels"]), dataclasses.replace(second, information=information)
    result = jaxba.solve(jaxba.Problem(problem.variables, factors), tolerance=1e-14)
    return jnp.sin(result.solution.values["points"]).sum(), result.gradient_code


surveyed_gradient = jax.jit(jax.value_and_grad(surveyed_loss, has_aux=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", list(SURVEYS)[:-1])
def test_the_gradient_with_an_added_factor_and_a_free_gauge(name, x64):
    inputs = {"pixels": START.pixels, "targets": TARGETS, "start": np.zeros((5, 6))}
    information, direction = (
        surveyed(START, SURVEYS[name][0], TARGETS).factors[1].information,
        reference.random_like(inputs, 0),
    )
    (_, status), gradient = surveyed_gradient(inputs, information)
    expected = reference.slope(lambda x: surveyed_gradient(x, information)[0][0], inputs, direction, 1e-4)
    # One height leaves a freedom that no similarity follows exactly, so the rule cannot cover it.
    assert status == (GradientStatus.INACCURATE if name == "one height" else GradientStatus.EXACT)
    assert name == "one height" or reference.inner(gradient, direction) == pytest.approx(expected, rel=1e-4)


def planar_position(pose, measured):
    return pose[:2] - measured


@pytest.mark.slow
def test_an_added_prior_releases_a_graphs_first_pose():
    graph, measured = jaxba.PoseGraph.from_edges(None, *SQUARE), np.array([[10.0, 10], [10, 11.4]])
    prior = jaxba.Factor(planar_position, (jaxba.Slot("poses", np.array([0, 2])),), measured)
    result = jaxba.solve(extended(graph.to_problem(), prior))
    assert result.converged
    assert_allclose(result.solution.values["poses"][::2, :2], measured, atol=0.1)


def test_covariance_of_a_problem_and_of_a_pose_graph():
    expected, found = jaxba.covariance(TRUTH), jaxba.covariance(TRUTH.to_problem())
    assert found.gauge == expected.gauge
    assert_array_equal(found.blocks["points"], expected.points)

    graph = jaxba.PoseGraph.from_edges(None, *SQUARE)

    def residuals(step):
        return (
            graph.replace(poses=graph.group.retract(graph.poses, np.r_[0, 0, 0, step].reshape(4, 3)))
            .residuals()
            .ravel()
        )

    jacobian, found = reference.jacobian(residuals, 9), jaxba.covariance(graph)
    assert found.gauge == "relative to pose 0"
    assert_allclose(found.between(1, 3), np.linalg.inv(jacobian.T @ jacobian)[:3, 6:], atol=1e-8)


@pytest.mark.slow
def test_a_window_of_a_problem_is_that_of_its_scene():
    scene, window = synthetic.sequence(16, 300)[0], np.arange(6, 11)
    expected = jaxba.LocalAdjuster().solve(scene, window)
    result = jaxba.LocalAdjuster().solve(scene.to_problem(jaxba.Fixed(intrinsics=True)), window)
    assert result.cost == expected.cost < result.initial_cost
    assert_array_equal(result.solution.values["poses"], expected.solution.extrinsics)


def test_roles_are_checked():
    problem = START.to_problem()
    twice = problem.variables | {"more": dataclasses.replace(problem.variables["poses"])}
    with pytest.raises(ValueError, match="only one variable can be"):
        jaxba.solve(jaxba.Problem(twice, problem.factors))


def rig_in_two_parts():
    """Two copies of a scene that share their sensors and nothing else."""
    scene = reference.base()[1]
    frames, sensors = np.array([0, 0, 1, 2, 3]), np.array([0, 1, 0, 0, 0])
    mounts = np.stack([np.eye(3, 4), se3.compose(scene.extrinsics[1], se3.inverse(scene.extrinsics[0]))])
    poses, intrinsics, points, pixels = (
        np.r_[x, x] for x in (scene.extrinsics[[0, 2, 3, 4]], scene.intrinsics, scene.points, scene.pixels)
    )
    indices = np.r_[scene.image_index, scene.image_index + 5], np.r_[scene.point_index, scene.point_index + 20]
    rig = {"cam_from_rig": mounts, "frame_index": np.r_[frames, frames + 4], "sensor_index": np.r_[sensors, sensors]}
    return jaxba.Scene.from_observations(poses, intrinsics, points, *indices, pixels, **rig)


@pytest.mark.slow
def test_priors_on_a_shared_rig_hold_their_own_part():
    scene = rig_in_two_parts()
    known = jaxba.priors.position(np.arange(5), reference.centers(scene.extrinsics)[:5], sigma=0.1)
    found = jaxba.covariance(scene.replace(priors=[known]), fixed=jaxba.Fixed(intrinsics=True, rigs=True))
    assert found.gauge == "relative to pose 7"


def difference(a, b, measured):
    return a - b - measured


@pytest.mark.slow
def test_a_window_holds_a_point_that_a_factor_ties_to_one_of_its_own():
    problem = synthetic.sequence(16, 300)[0].to_problem(jaxba.Fixed(intrinsics=True))
    rows, points = problem.factors[0], dataclasses.replace(problem.variables["points"], eliminate=False)
    slots = (*(jaxba.Slot(x.variable, x.index[rows.groups]) for x in rows.slots[:2]), rows.slots[2])
    tie = jaxba.Factor(
        difference, (jaxba.Slot("points", np.array([0])), jaxba.Slot("points", np.array([299]))), np.ones((1, 3))
    )
    problem = jaxba.Problem(
        problem.variables | {"points": points}, (dataclasses.replace(rows, slots=slots, groups=None), tie)
    )
    solved = jaxba.LocalAdjuster(max_iterations=2).solve(problem, [0, 1]).solution.values["points"]
    assert (solved[0] != points.values[0]).all()
    assert_array_equal(solved[299], points.values[299])


def test_a_problem_with_a_jax_mask_can_be_closed_over():
    problem = START.to_problem(jaxba.Fixed(poses=jnp.arange(5) < 1))
    assert jax.eval_shape(lambda: jaxba.solve(problem).cost).shape == ()
