import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from jaxba import se3, synthetic
from jaxba.models.gauge import scene_rule
from jaxba.solver.job import CleanProblem


def gauge_step(scene, fixed, steps):
    @jax.jit
    def cancelled(problem, steps):
        clean = scene_rule.enter(CleanProblem.of(problem, (None,), jaxba.Squared()))[0]
        redundant = clean.redundant["poses"]
        return clean.gauge.canceller(clean.problem.values["poses"], redundant)(steps), redundant

    return jax.device_get(cancelled(scene.to_problem(fixed), steps))


@pytest.mark.parametrize(("held", "freedom"), [([], 7), ([2], 1)])
def test_redundant_axes_are_cancelled_by_a_similarity_that_is_free(x64, held, freedom):
    scene, steps = synthetic.tracks(5, 30)[0], 1e-6 * np.random.default_rng(0).normal(size=(5, 6))
    left, redundant = gauge_step(scene, jaxba.Fixed(poses=np.isin(range(5), held)), steps)
    assert redundant.sum() == freedom
    assert abs(left[redundant]).max() < 1e-2 * abs(steps[redundant]).max()
    assert abs(left - steps)[held].max(initial=0) < 1e-12

    # A similarity keeps the turns between cameras, and stretches all baselines alike.
    both = scene.extrinsics, se3.retract(scene.extrinsics, left - steps)
    before, after = (se3.compose(x[1:], se3.inverse(x[:1])) for x in both)
    stretch = np.linalg.norm(after[..., 3]) / np.linalg.norm(before[..., 3])
    assert abs(stretch - 1) > 1e-8
    assert_allclose(after, before * [1, 1, 1, stretch], atol=1e-9)


@pytest.mark.slow
def test_pcg_gives_the_dense_solvers_gradient_with_two_free_parts(x64):
    scene, _ = synthetic.tracks(8, 80)
    scene = scene.replace(mask=(np.arange(8) < 4)[:, None] == (np.arange(80) < 40)[None])

    def loss(pixels, kind):
        options = {"fixed": jaxba.Fixed(intrinsics=True), "linear_solver": kind, "tolerance": 1e-12}
        result = jaxba.solve(dataclasses.replace(scene, pixels=pixels), **options)
        return (result.solution.extrinsics**3).sum(), result.gradient_code

    gradient = jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)
    (found, code), (expected, _) = (gradient(scene.pixels, kind) for kind in ("pcg", "dense"))
    assert code == jaxba.GradientStatus.EXACT
    assert_allclose(found, expected, atol=1e-6 * abs(expected).max())
