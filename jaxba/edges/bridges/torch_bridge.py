"""Calls a JAX function from PyTorch, with gradients. Tensors cross by DLPack, without a copy."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxba.arrays import Array, has_x64, is_float, renewed
from jaxba.edges.devices import require
from jaxba.solver.programs import store

try:
    import torch
except ImportError as error:
    raise ImportError('jaxba.torch needs PyTorch; in a checkout, pip install ".[torch]" adds it') from error

# JAX would otherwise claim 75% of the GPU's memory at first use.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


_ALIGNMENT = 16  # XLA's GPU kernels refuse an argument whose address is not a multiple of this


def _common_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The one accelerator that any of them is on, or else the CPU."""
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    if len(devices) > 1:
        raise ValueError(
            f"the tensors are on several devices, {' and '.join(sorted(map(str, devices)))}; move them to one"
        )
    return devices.pop() if devices else torch.device("cpu")


def _jax_device(device: torch.device) -> Any:
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if device.type != "cuda":
        raise ValueError(f"JAX cannot use tensors on {device}; move them to the CPU")
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (distributed or "LOCAL_RANK" in os.environ) and jax.config.values["jax_cuda_visible_devices"] == "all":
        # When it starts, JAX would otherwise take memory on the GPU of every other process too.
        jax.config.update("jax_cuda_visible_devices", str(device.index))
    require("gpu")
    for candidate in jax.local_devices(backend="gpu"):
        if candidate.local_hardware_id == device.index:
            return candidate
    raise ValueError(f"JAX was started without {device}; list all that this process uses in jax_cuda_visible_devices")


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    tensor = tensor.detach().resolve_neg().contiguous()
    if tensor.dtype == torch.int64 and not has_x64():  # JAX would compile a conversion for each shape
        tensor = tensor.clamp(-(2**31), 2**31 - 1).int()
    # DLPack calls pinned memory a device of its own, which JAX refuses or takes for the GPU.
    if tensor.data_ptr() % _ALIGNMENT or (tensor.is_cpu and tensor.is_pinned()):
        tensor = tensor.clone()
    # PyTorch exports only from the current device.
    with torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext():
        return jax.dlpack.from_dlpack(tensor)


def _to_torch(arrays: Any) -> list[torch.Tensor]:
    # JAX must have finished with the inputs before PyTorch may write to them again.
    return [torch.from_dlpack(array) for array in jax.block_until_ready(arrays)]


def _trace(
    data: dict[int, Array], function: Callable[..., Any], structure: Any, constants: Any, learned: tuple[int, ...]
) -> tuple[list[Any], Any]:
    """The forward pass, which gives its outputs and then what the backward pass needs, and that pass."""
    trees: dict[str, Any] = {}

    def forward(arrays: list[Array]) -> list[Array]:
        leaves = dict(constants) | dict(zip(sorted(data), arrays))

        def call(values: list[Array]) -> Any:
            given = leaves | dict(zip(learned, values))
            arguments, keywords = jax.tree.unflatten(structure, [given[i] for i in range(len(given))])
            outputs, trees["outputs"] = jax.tree.flatten(function(*arguments, **keywords))
            return list(filter(is_float, outputs)), outputs

        if not learned:
            return call([])[1]
        _, pullback, outputs = jax.vjp(call, [leaves[i] for i in learned], has_aux=True)
        kept, trees["pullback"] = jax.tree.flatten(pullback)
        return outputs + kept

    def backward(kept: list[Array], cotangents: list[Array]) -> list[Array]:
        return jax.tree.unflatten(trees["pullback"], kept)(cotangents)[0]

    traces = [jax.jit(forward).trace(jax.tree.leaves(data))]
    types, count = traces[0].out_info, trees["outputs"].num_leaves
    if learned:
        cotangents = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types[:count] if is_float(x)]
        traces.append(jax.jit(backward).trace(types[count:], cotangents))
    return traces, trees["outputs"]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[..., Any], x64: bool, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with jax.enable_x64(x64):
            arrays, context.pullback = run([_to_jax(tensor) for tensor in tensors])
            outputs = _to_torch(arrays)
        context.x64, context.floats = x64, [output.is_floating_point() for output in outputs]
        # The pullback may share their memory, so PyTorch must notice if they change in place.
        context.save_for_backward(*tensors, *outputs)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _ = context.saved_tensors
        with jax.enable_x64(context.x64):
            arrays = [_to_jax(x) for x, is_floating in zip(cotangents, context.floats) if is_floating]
            gradients = iter(_to_torch(context.pullback(arrays)))
        return tuple(next(gradients) if needed else None for needed in context.needs_input_grad)


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a JAX function take and return tensors, in any pytrees, and take part in autograd.

    It is compiled once for each set of shapes, and kept on the disk. Tensors, NumPy arrays and floats are data;
    anything else is part of the program. Float64 tensors stay float64. CPU tensors join the others on their GPU.
    Second derivatives are not available.

    Example:
        import torch

        import jaxba.torch

        center = jaxba.torch.wrap(jaxba.se3.center)
        pose = torch.eye(3, 4, requires_grad=True)
        center(pose).sum().backward()
        assert (pose.grad[:, 3] == -1).all()
    """

    @torch.compiler.disable  # JAX compiles this part, and PyTorch's tracer cannot follow it
    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, keywords))
        tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        others = {i: x for i, x in enumerate(leaves) if isinstance(x, np.ndarray | np.floating | jax.Array | float)}
        constants = tuple((i, x) for i, x in enumerate(leaves) if i not in tensors and i not in others)
        learned = tuple(i for i, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
        output_structures = []

        def run(arrays: list[Array]) -> Any:
            data = renewed(others) | dict(zip(tensors, arrays))
            statics = {"function": function, "structure": structure, "constants": constants, "learned": learned}
            (forward, *backward), tree = store.find(_trace, data, **statics)
            output_structures.append(tree)
            results = forward(jax.tree.leaves(data))
            return results[: tree.num_leaves], backward and functools.partial(backward[0], results[tree.num_leaves :])

        x64 = has_x64() or any(x.dtype == torch.float64 for x in tensors.values())
        device = _common_device(tensors.values())
        with jax.default_device(_jax_device(device)) if tensors else contextlib.nullcontext():
            outputs = _Call.apply(run, x64, *(tensor.to(device) for tensor in tensors.values()))
        return jax.tree.unflatten(output_structures[0], outputs)

    return wrapped
