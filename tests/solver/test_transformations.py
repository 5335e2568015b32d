"""jit, vmap, jvp and grad through a small problem of a user's own: exponential decays with a shared rate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from jaxba import GradientStatus
from tests import reference

pytestmark = pytest.mark.usefixtures("x64")
CURVES, TIMES = np.repeat(np.arange(3), 8), np.tile(np.linspace(0, 2, 8), 3)
INPUTS = {
    "samples": (1 + CURVES) * np.exp(-0.7 * TIMES) + np.random.default_rng(0).normal(0, 0.1, 24),
    "offset": np.float64(0.05),
    "prior": np.array([0.6]),
    "scale": np.float64(0.2),
    "start": np.array([[1.5], [1.5], [2.5]]),
    "damping": np.array([0.1, 0.02, 0.05, 0.01]),
}
DIRECTION = reference.random_like(INPUTS, 1)


def decay(rate, height, sample, offset):
    return height * jnp.exp(-rate * sample["time"]) + offset - sample["value"]


def pull(rate, prior):
    return rate - prior


def fit(inputs, method=jaxba.LevenbergMarquardt, **options):
    variables = {"rate": jaxba.Variable(np.ones((1, 1))), "heights": jaxba.Variable(inputs["start"], eliminate=True)}
    slots = jaxba.Slot("rate", np.zeros(1, int)), jaxba.Slot("heights", CURVES)
    samples = {"time": TIMES, "value": inputs["samples"]}
    factors = (
        jaxba.Factor(decay, slots, samples, inputs["offset"], groups=0 * CURVES, loss=jaxba.Cauchy(inputs["scale"])),
        jaxba.Factor(pull, slots[:1], inputs["prior"]),
    )
    damping = inputs["damping"] * ("gradient" in options)
    result = jaxba.solve(
        jaxba.Problem(variables, factors), method=method(damping[0], damping[1:]), tolerance=1e-20, **options
    )
    return result.solution.values["rate"].sum() + (result.solution.values["heights"] ** 2).sum() + result.cost


@pytest.mark.parametrize("linear_solver", ["pcg", "dense"])
def test_implicit_derivatives_in_both_modes(linear_solver):
    def function(inputs):
        return fit(inputs, linear_solver=linear_solver)

    expected = reference.slope(jax.jit(function), INPUTS, DIRECTION, 1e-5)
    gradient = jax.grad(function)(INPUTS)
    assert reference.inner(gradient, DIRECTION) == pytest.approx(expected, rel=1e-6)
    assert jax.jvp(function, (INPUTS,), (DIRECTION,))[1] == pytest.approx(expected, rel=1e-6)
    assert not gradient["start"].any()


@pytest.mark.slow
def test_compositions_agree():
    def function(samples):
        return fit(INPUTS | {"samples": samples})

    batch = INPUTS["samples"] + np.random.default_rng(2).normal(0, 0.05, (3, 24))
    expected = jax.jit(jax.vmap(jax.grad(function)))(batch)
    assert_allclose(jax.grad(lambda x: jax.jit(jax.vmap(function))(x).sum())(batch), expected, atol=1e-8)
    assert_allclose(jax.jit(jax.jacfwd(function))(batch[1]), expected[1], atol=1e-8)


@pytest.mark.parametrize(
    ("method", "steps", "linear_solver"),
    [(jaxba.LevenbergMarquardt, 3, "pcg"), (jaxba.GaussNewton, 2, "dense"), (jaxba.LevenbergMarquardt, 100, "dense")],
)
def test_unrolled_steps_reach_the_start_and_the_damping(method, steps, linear_solver):
    function = jax.jit(
        jax.value_and_grad(lambda x: fit(x, method, gradient=jaxba.Unrolled(steps), linear_solver=linear_solver))
    )
    gradient = function(INPUTS)[1]
    expected = reference.slope(lambda x: function(x)[0], INPUTS, DIRECTION, 1e-6)
    assert reference.inner(gradient, DIRECTION) == pytest.approx(expected, rel=1e-6)
    assert (min(abs(gradient["start"]).min(), abs(gradient["damping"]).min()) > 1e-7) == (steps < 100)


def test_an_implicit_gradient_keeps_nothing_from_the_iterations():
    def kept_bytes(**options):
        pullback = jax.eval_shape(lambda inputs: jax.vjp(lambda x: fit(x, **options), inputs)[1], INPUTS)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))

    # The history's length is part of the program, so these are two programs. Unrolled steps show what growth is.
    assert kept_bytes(max_iterations=5) == kept_bytes(max_iterations=1000)
    assert kept_bytes(max_iterations=1000) < kept_bytes(gradient=jaxba.Unrolled(1000)) / 10


def one_variable(residual, start, parameters=None):
    factor = jaxba.Factor(residual, (jaxba.Slot("x", np.arange(1)),), parameters=parameters)
    return jaxba.Problem({"x": jaxba.Variable(np.array([[start]]))}, (factor,))


def test_a_closure_over_a_learned_value_is_refused():
    with pytest.raises(ValueError, match="closes over a traced value"):
        jax.grad(lambda a: jaxba.solve(one_variable(lambda x: x - a, 1.0)).cost)(2.0)


def test_a_hessian_that_is_not_positive_is_reported_and_replaced_by_gauss_newtons():
    """At x = 0 and a = 0, (x - a)^2 + (x^2 - 1)^2 has a maximum. Gauss-Newton's dx/da there is 1, the true one -1."""

    def solved(a):
        result = jaxba.solve(one_variable(lambda x, a: jnp.concatenate([x - a, x**2 - 1]), 0.0, a))
        return result.solution.values["x"].sum(), result

    gradient, result = jax.grad(solved, has_aux=True)(0.0)
    assert result.gradient_status is GradientStatus.NOT_POSITIVE
    assert gradient == pytest.approx(1)


def test_an_unconverged_solve_says_so_and_has_a_finite_gradient():
    def solved(a):
        result = jaxba.solve(one_variable(lambda x, a: jnp.exp(x) - a, 3.0, a), max_iterations=1)
        return result.solution.values["x"].sum(), result

    gradient, result = jax.grad(solved, has_aux=True)(1.0)
    growth = np.exp(result.solution.values["x"].item())
    assert result.gradient_status is GradientStatus.NOT_CONVERGED
    assert gradient == pytest.approx(1 / (2 * growth - 1))


def exponential(x, a):
    return jnp.exp(x) - a


def test_a_second_derivative_is_refused_unless_the_steps_are_unrolled():
    def logarithm(a, **options):
        return jaxba.solve(one_variable(exponential, 0.5, a), **options).solution.values["x"].sum()

    for twice in (jax.hessian(logarithm), jax.grad(jax.grad(jax.jit(logarithm)))):
        with pytest.raises(NotImplementedError, match="second derivative"):
            jax.jit(twice)(2.0)
    assert jax.grad(jax.grad(logarithm))(2.0, gradient=jaxba.Unrolled(8)) == pytest.approx(-0.25)


def test_a_gradient_along_what_nothing_determines_says_so():
    def solved(a):
        factor = jaxba.Factor(lambda x, a: x[:1] + x[1:] - a, (jaxba.Slot("x", np.arange(1)),), parameters=a)
        result = jaxba.solve(jaxba.Problem({"x": jaxba.Variable(np.zeros((1, 2)))}, (factor,)))
        return result.solution.values["x"][0, 0], result

    assert jax.grad(solved, has_aux=True)(2.0)[1].gradient_status is GradientStatus.INACCURATE


def test_a_flat_cost_is_not_taken_for_a_minimum():
    """Gauss-Newton gains a fifth of what is left at each step, and a loose tolerance is met long before the end."""

    def solved(a):
        problem = one_variable(lambda x, a: jnp.concatenate([x - a, 0.45 * x**2 - 1]), 0.3, a)
        result = jaxba.solve(problem, tolerance=1e-2, max_iterations=4)
        return result.solution.values["x"].sum(), result

    result = jax.grad(solved, has_aux=True)(0.0)[1]
    assert result.converged
    assert result.gradient_status is GradientStatus.NOT_CONVERGED
