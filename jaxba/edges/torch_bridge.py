"""Calls a JAX function from PyTorch, with gradients. Tensors cross by DLPack, without a copy."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxba.arrays import Array, has_x64, is_float, renewed

try:
    import torch
except ImportError as error:
    raise ImportError('jaxba.torch needs PyTorch; in a checkout, pip install ".[torch]" adds it') from error

# JAX would otherwise claim 75% of the GPU's memory at first use.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())


def _to_torch(arrays: Any) -> list[torch.Tensor]:
    # JAX must have finished with the inputs before PyTorch may write to them again.
    return [torch.from_dlpack(array) for array in jax.block_until_ready(arrays)]


@jax.jit
def _pull_back(pullback: Any, cotangents: list[Array]) -> Any:
    return pullback(cotangents)[0]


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
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _ = context.saved_tensors
        with jax.enable_x64(context.x64):
            arrays = [_to_jax(x) for x, is_floating in zip(cotangents, context.floats) if is_floating]
            gradients = iter(_to_torch(_pull_back(context.pullback, arrays)))
        return tuple(next(gradients) if needed else None for needed in context.needs_input_grad)


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a JAX function take and return tensors, in any pytrees, and take part in autograd.

    It is compiled once for each set of shapes. Tensors, NumPy arrays and floats are data; anything else is part of the
    program. Float64 tensors stay float64. Second derivatives are not available.
    """

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def compiled(structure: Any, constants: Any, learned: tuple[int, ...], data: dict[int, Array]) -> Any:
        def call(values: list[Array]) -> Any:
            leaves = dict(constants) | data | dict(zip(learned, values))
            arguments, keywords = jax.tree.unflatten(structure, [leaves[i] for i in range(len(leaves))])
            outputs = function(*arguments, **keywords)
            return [x for x in jax.tree.leaves(outputs) if is_float(x)], outputs

        if not learned:
            return call([])[1], None
        _, pullback, outputs = jax.vjp(call, [data[i] for i in learned], has_aux=True)
        return outputs, pullback

    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, keywords))
        tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
        others = {i: x for i, x in enumerate(leaves) if isinstance(x, np.ndarray | np.floating | jax.Array | float)}
        constants = tuple((i, x) for i, x in enumerate(leaves) if i not in tensors and i not in others)
        learned = tuple(i for i, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
        output_structures = []

        def run(arrays: list[Array]) -> Any:
            outputs, pullback = compiled(structure, constants, learned, renewed(others) | dict(zip(tensors, arrays)))
            output_structures.append(jax.tree.structure(outputs))
            return jax.tree.leaves(outputs), pullback

        x64 = has_x64() or any(x.dtype == torch.float64 for x in tensors.values())
        outputs = _Call.apply(run, x64, *tensors.values())
        return jax.tree.unflatten(output_structures[0], outputs)

    return wrapped
