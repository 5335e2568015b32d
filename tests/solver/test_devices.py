"""What can be known about GPUs and TPUs without one."""

import gc
import re
import subprocess
import sys
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba import synthetic
from jaxba.solver.backend.tuning import TUNINGS, backend_kind, tuning
from jaxba.solver.programs import store
from tests import reference

PLATFORM = jax.make_user_context()


def assert_portable(function, *arguments):
    for platform, backend in (("cuda", "gpu"), ("tpu", "tpu")):
        # A setting that is part of JAX's cache key keeps these traces apart from each other and from the CPU's.
        with mock.patch("jax.default_backend", return_value=backend), PLATFORM(platform):
            assert tuning() is TUNINGS["accelerator"]
            text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" in text
        assert not re.search("callback|infeed|outfeed|bf16|xf16", text)
        assert platform == "cuda" or "xf64" not in text
        products = [line for line in text.splitlines() if re.search(r"stablehlo\.(dot|convolution)", line)]
        assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
        assert max(map(len, text.splitlines())) < 100_000, "data has become a constant"
    return products


@pytest.mark.slow
def test_a_solve_and_its_gradient_lower_without_callbacks_or_rounded_products():
    def loss(pixels, scene):
        result = jaxba.solve(scene.replace(pixels=pixels), loss=jaxba.Huber(1.0))
        assert result.linear_solver == "pcg (or dense if needed)"
        return result.solution.extrinsics.sum()

    scene = reference.single(synthetic.collection(200, 20_000)[0])
    assert assert_portable(jax.value_and_grad(loss), scene.pixels, scene)


@pytest.mark.slow
def test_the_sparse_solver_lowers_too():
    scene = reference.single(synthetic.sequence(40, 400)[0])
    plan = jaxba.plan(scene, "sparse")
    assert assert_portable(lambda scene, plan: jaxba.solve(scene, plan=plan, precision="float32").cost, scene, plan)


def test_products_in_a_users_residual_are_exact_forwards_and_backwards():
    def loss(network, data):
        def residual(x, y, network):
            return jnp.tanh(x @ network) @ network.T - y

        factor = jaxba.Factor(residual, (jaxba.Slot("x", np.arange(4)),), data, network)
        problem = jaxba.Problem({"x": jaxba.Variable(jnp.ones((4, 3)))}, (factor,))
        return jaxba.solve(problem).solution.values["x"].sum()

    assert len(assert_portable(jax.grad(loss), jnp.ones((3, 500)), jnp.ones((4, 3)))) > 4


@pytest.mark.slow
def test_a_tpu_gets_no_float64_from_a_loaded_file(tmp_path, monkeypatch):
    jaxba.save(synthetic.collection(5, 60)[0], tmp_path / "a.txt")
    scene, programs, find = jaxba.load(tmp_path / "a.txt"), [], store.find

    def recording(trace, *arguments, **statics):
        programs.append(trace(*arguments, **statics)[0][0].lower(lowering_platforms=("tpu",)).as_text())
        return find(trace, *arguments, **statics)

    monkeypatch.setattr(store, "find", recording)
    with mock.patch("jax.default_backend", return_value="tpu"), PLATFORM("tpu"):
        result = jaxba.solve(scene, fixed=jaxba.Fixed(points=np.arange(60) < 3))
    assert ["f64" in text for text in programs] == [False]
    assert result.solution.points.dtype == np.float64
    assert_array_equal(result.solution.points[:3], scene.points[:3])
    assert reference.cost(result.solution) == pytest.approx(result.cost, rel=1e-3)
    assert result.cost < result.initial_cost / 2


@pytest.mark.slow
def test_on_a_gpu_only_the_last_steps_with_priors_are_float64():
    start, truth = synthetic.collection(12, 4000)
    centers = reference.centers(truth.extrinsics) + np.random.default_rng(0).normal(0, 0.1, (12, 3))
    scene = start.replace(priors=[jaxba.priors.position(np.arange(12), centers, sigma=0.1)])
    with mock.patch("jax.default_backend", return_value="gpu"), PLATFORM("cuda"):
        first, whole = (jaxba.solve(scene, max_iterations=n) for n in (2, 100))
    assert (first.precision, whole.precision, whole.converged) == ("float32", "float64", True)
    exact = jaxba.solve(scene, precision="float64", tolerance=1e-12).solution
    assert_allclose(reference.centers(whole.solution.extrinsics), reference.centers(exact.extrinsics), atol=2e-3)


@pytest.mark.parametrize("donated", [(), 0])
def test_names_follow_a_scene_that_the_device_is_still_computing(donated):
    def named(name):
        return synthetic.tracks(2, 3)[0].replace(image_names=[name, "other"])

    array = type(jnp.zeros(()))
    through = jax.jit(lambda scene: scene, donate_argnums=donated)
    with (
        mock.patch.object(array, "is_ready", lambda _: False),
        mock.patch("jax.device_get", side_effect=AssertionError),
    ):
        scenes = [through(through(named(name))) for name in "ab"]
    gc.collect()
    through(named("c"))
    assert [scene.catalog.image_names[0] for scene in scenes] == ["a", "b"]

    catalog = weakref.ref(scenes.pop(0).catalog)
    jax.block_until_ready(through(jax.block_until_ready(through(scenes[0]))))
    gc.collect()
    assert catalog() is None


def test_the_default_device_decides_the_tuning():
    with mock.patch("jax.default_backend", return_value="gpu"):
        for device, kind in ((None, "accelerator"), ("cpu", "cpu"), (jax.devices("cpu")[0], "cpu")):
            with jax.default_device(device):
                assert backend_kind() == kind


def test_importing_changes_no_setting_and_starts_no_backend():
    code = """
import jax
before = dict(jax.config.values)
import jaxba
assert before == {name: jax.config.values[name] for name in before}
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend runs
assert len(jax.devices("cpu")) == 3
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
