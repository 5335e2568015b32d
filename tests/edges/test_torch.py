import contextlib
import os
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxba
from jaxba import synthetic
from tests import reference

torch = pytest.importorskip("torch", reason='PyTorch is absent: pip install ".[torch]"')
bridge = pytest.importorskip("jaxba.torch")
internals = pytest.importorskip("jaxba.edges.bridges.torch_bridge")


@pytest.mark.slow
def test_gradcheck():
    start, _ = synthetic.tracks(3, 8, shared_camera=True)
    fixed = jaxba.Fixed(poses=torch.tensor([True, False, False]), intrinsics=True)

    def function(extrinsics, tracks, weights, scale):
        geometry = extrinsics, torch.tensor(start.intrinsics), torch.tensor(start.points), tracks
        solution = bridge.solve_tracks(
            *geometry, weights=weights, loss=jaxba.Cauchy(scale), fixed=fixed, tolerance=1e-20
        )
        return solution.extrinsics, solution.points, solution.cost

    inputs = [
        torch.tensor(x, requires_grad=True) for x in (start.extrinsics, start.pixels, np.ones((3, 8)), np.float64(3))
    ]
    assert torch.autograd.gradcheck(function, inputs)

    points = function(*inputs)[1]
    with torch.no_grad():
        inputs[3] += 1  # the tracks are padded, and so copied
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        points.sum().backward()


@pytest.mark.slow
def test_a_float32_batch_with_a_failed_member():
    scenes = [synthetic.tracks(4, 20, seed=seed)[0] for seed in range(2)]
    batch = jaxba.stack(scenes)
    tensors = [torch.tensor(x).float() for x in (batch.extrinsics, batch.intrinsics, batch.points, batch.pixels)]
    tensors[3][1, 0, 0] = np.nan
    solution = bridge.solve_tracks(*tensors, mask=torch.tensor(batch.mask), model="PINHOLE")
    assert solution.status.tolist() == [jaxba.Status.CONVERGED, jaxba.Status.INVALID_INPUT]
    assert solution.points.dtype == torch.float32
    assert solution.cost[0].item() == pytest.approx(reference.minimum(scenes[0]), rel=1e-3)


def test_depth_maps():
    start, truth = synthetic.depth_maps(4, (6, 8), noise=0)
    arrays = start.extrinsics, start.intrinsics, start.inverse_depths, start.hosts, start.targets, start.pixels
    solution = bridge.solve_depth_maps(*map(torch.tensor, arrays), fixed=jaxba.Fixed(poses=torch.arange(4) < 2))
    np.testing.assert_allclose(solution.inverse_depths, truth.inverse_depths, atol=1e-7)


def test_wrap_handles_pytrees_strides_and_unused_outputs():
    function = bridge.wrap(lambda x, power: {"a": x["u"] ** power * x["v"], "b": x["u"] * 2, "n": x["u"].argmax()})
    u = torch.arange(6.0).reshape(2, 3).requires_grad_()
    output = function({"u": u.T, "v": 0.5}, power=2)
    output["a"].sum().backward()
    assert output["n"] == 5
    assert torch.equal(u.grad, u.detach())


def test_tensors_cross_without_a_copy_and_memory_is_not_preallocated():
    tensor = torch.ones(1000)
    array = internals._to_jax(tensor)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == internals._to_torch([array])[0].data_ptr()
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ


@pytest.mark.slow
def test_a_batch_shares_numbers_sizes_and_what_has_no_batch_axis():
    scenes = [synthetic.tracks(3, 12, seed=seed, shared_camera=True)[0] for seed in range(2)]
    batch, depths = jaxba.stack(scenes), np.stack([scene.depths() for scene in scenes])
    arrays = batch.extrinsics, scenes[0].intrinsics, batch.points, batch.pixels
    options = {"depth_sigma": 0.1, "image_size": (640, 480), "max_iterations": 0}
    solution = bridge.solve_tracks(*map(torch.tensor, arrays), measured_depths=torch.tensor(depths + 0.2), **options)
    alone = [scene.replace(intrinsics=scenes[0].intrinsics) for scene in scenes]
    np.testing.assert_allclose(solution.cost, [reference.cost(scene) + 36 * 2**2 / 2 for scene in alone])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from PyTorch's tracer, after any break in a graph
def test_inside_torch_compile():
    square = bridge.wrap(lambda x: x**2)
    x = torch.arange(3.0, requires_grad=True)
    torch.compile(lambda x: square(x + 1).sum() * 3, backend="aot_eager")(x).backward()
    assert x.grad.tolist() == [6, 12, 18]


@pytest.mark.parametrize(
    "view",
    [lambda x: x[1:], lambda x: x[None].T, lambda x: x[:1].expand(4), lambda x: x.view(2, 3)[:1].T, torch._neg_view],
)
def test_views_arrive_whole_and_aligned(view):
    tensor = view(torch.arange(6.0))
    array = internals._to_jax(tensor)
    assert (array.tolist(), array.unsafe_buffer_pointer() % 16) == (tensor.tolist(), 0)


def test_pinned_memory(monkeypatch):
    pinned = torch.arange(3.0)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: x.data_ptr() == pinned.data_ptr())
    assert bridge.wrap(lambda x: 2 * x)(pinned).tolist() == [0, 2, 4]


def on(*devices):
    return [SimpleNamespace(device=torch.device(device)) for device in devices]


def test_cpu_tensors_follow_the_one_gpu():
    assert internals._common_device(on("cpu", "cuda:1", "cuda:1")) == torch.device("cuda:1")
    with pytest.raises(ValueError, match="cuda:0 and cuda:1"):
        internals._common_device(on("cuda:0", "cuda:1"))


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="JAX has a GPU")
@pytest.mark.parametrize(("rank", "visible"), [(None, "all"), ("1", "1")])
def test_a_cuda_tensor_names_the_extra_and_keeps_jax_to_its_gpu_under_ddp(monkeypatch, rank, visible):
    if rank:
        monkeypatch.setenv("LOCAL_RANK", rank)
    try:
        with pytest.raises(ValueError, match=r"pip install .*\[cuda\]"):
            internals._jax_device(torch.device("cuda:1"))
        assert jax.config.values["jax_cuda_visible_devices"] == visible
    finally:
        jax.config.update("jax_cuda_visible_devices", "all")


def test_a_tensor_is_exported_with_its_own_gpu_current(monkeypatch):
    current, tensor = [], torch.ones(4)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext(current.append(device)))
    assert (internals._to_jax(tensor).sum(), current) == (4, [tensor.device])


@pytest.mark.slow
def test_sizes_from_a_data_loader_share_a_program_and_get_their_own_gradients(compilations):
    def gradient(scene, **options):
        given = [torch.tensor(x) for x in (scene.extrinsics, scene.intrinsics, scene.points)]
        pixels, held = torch.tensor(scene.pixels, requires_grad=True), np.arange(len(scene.extrinsics)) == 1
        solution = jaxba.torch.solve_tracks(*given, pixels, fixed=jaxba.Fixed(poses=held), **options)
        assert [x.shape for x in (solution.extrinsics, solution.intrinsics, solution.points)] == [
            x.shape for x in given
        ]
        assert torch.equal(solution.extrinsics[1], given[0][1])
        return torch.autograd.grad(solution.extrinsics.pow(3).sum(), pixels)[0]

    scenes = [jaxba.synthetic.tracks(images, points)[0] for images, points in ((4, 100), (12, 512), (7, 33))]
    gradient(scenes[0])
    compilations.clear()
    found = [gradient(scene) for scene in scenes][-1]
    assert not compilations
    assert torch.allclose(found, gradient(scenes[-1], plan=jaxba.plan(scenes[-1])), rtol=1e-4, atol=1e-9)


def test_sizes_that_disagree_are_not_padded_into_agreement():
    scene, _ = jaxba.synthetic.tracks(4, 20)
    given = [torch.tensor(x) for x in (scene.extrinsics, scene.intrinsics, scene.points, scene.pixels)]
    with pytest.raises(ValueError, match=r"weights must have shape \[4, 20\], got \[4, 19\]"):
        jaxba.torch.solve_tracks(*given, weights=torch.ones(4, 19))
