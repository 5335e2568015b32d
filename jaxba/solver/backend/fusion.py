"""Steers which operations XLA compiles into one kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import xla_metadata_call
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, namespace, take
from jaxba.solver.backend.maps import batch_first, elementwise
from jaxba.solver.backend.tuning import tuning

_RUN = 128  # a GPU sums a long tile in runs of this many rows
_LANES = 8


def unfused[T](tree: T) -> T:
    """The same arrays, cut off from what made them: XLA neither recomputes them nor moves work across this point."""
    return tree if namespace(tree) is np else lax.optimization_barrier(tree)


def as_one_kernel[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Has a CPU run the function, with its loops, as one piece of machine code. It is not vectorised."""
    return xla_metadata_call(function, xla_cpu_small_call=True, inlineable=False)


def small_product(a: Array, b: Array) -> Array:
    """`a @ b` in full precision. That is a CPU's default, and asking for it there gives a loop twenty times as slow."""
    default, highest = (functools.partial(jnp.matmul, precision=each) for each in ("default", "highest"))
    return lax.platform_dependent(a, b, cpu=default, default=highest)


def gathered(table: Float[Array, "n k"], index: Int[Array, "*rows"]) -> list[Float[Array, "*rows"]]:
    """The columns of `table[index]`. A GPU reads a row's numbers where they lie together, inside the kernel."""
    if tuning().fuses_rows and table.size < 2**31:
        return [take(table.ravel(), table.shape[1] * index + k) for k in range(table.shape[1])]
    return [take(column, index) for column in jnp.unstack(table, axis=1)]


def stacked(columns: Sequence[Array], axis: int) -> Array:
    """A GPU stores them first. Each thread of a scatter or a gather would compute a whole row for its one number."""
    return jnp.stack(_stored(list(columns)) if tuning().fuses_rows and len(columns) > 1 else columns, axis)


def side_by_side(columns: Sequence[Array]) -> list[Array]:
    """Stacks arrays for a scatter: all in one for a GPU, and by fours, which is one instruction, for a CPU."""
    if tuning().fuses_rows:
        return [stacked(columns, -1)]
    fours = (columns[start : start + 4] for start in range(0, len(columns), 4))
    return [jnp.stack([*four, *[jnp.zeros_like(four[0])] * (len(four) == 3)], -1) for four in fours]


def _reduce(columns: list[Array], axis: int) -> list[Array]:
    zeros = [np.zeros((), column.dtype) for column in columns]
    return list(lax.reduce(columns, zeros, lambda a, b: [x + y for x, y in zip(a, b)], (axis,)))


@jax.custom_jvp
def tile_sums(columns: list[Float[Array, "tiles rows"]]) -> list[Float[Array, "tiles"]]:
    """Sums each array within tiles. One pass does as many sums as the device has registers for."""
    most = 48 if tuning().fuses_rows else 9
    if not tuning().fuses_rows and len(columns) > 6 and not columns[0].shape[1] % (8 * _LANES):
        # A CPU sums along a row one number at a time, but adds eighths of it to each other a vector at a time.
        columns, most = unfused(together([sum(jnp.split(x, 8, 1)) for x in columns])), 48
    if tuning().fuses_rows and columns and columns[0].shape[1] > 2 * _RUN:  # a few long tiles would leave a GPU idle
        padding = (0, 0), (0, -columns[0].shape[1] % _RUN)
        columns = [
            x.reshape(len(columns[0]), -1) for x in tile_sums([jnp.pad(x, padding).reshape(-1, _RUN) for x in columns])
        ]
    return [total for start in range(0, len(columns), most) for total in _reduce(columns[start : start + most], 1)]


@tile_sums.defjvp
def _tile_sums_jvp(primals: Any, tangents: Any) -> Any:
    return tile_sums(*primals), [tangent.sum(1) for tangent in tangents[0]]


@jax.custom_jvp
def _by_one_reduction(columns: list[Array]) -> list[Array]:
    """A reduction is the one operation with several outputs, so each array is written as the sum of its two halves."""
    return _reduce([lax.broadcast(column / 2, (2,)) for column in columns], 0) if columns else []


_by_one_reduction.defjvp(lambda primals, tangents: (_by_one_reduction(*primals), tangents[0]))


def together(columns: list[Float[Array, "tiles rows"]]) -> list[Float[Array, "tiles rows"]]:
    """The same arrays, computed by one kernel.

    XLA on a CPU otherwise gives each array a kernel of its own and recomputes what they share. On a GPU it joins them
    by itself, once they must be stored.
    """
    return _stored(columns) if tuning().fuses_rows else _by_one_reduction(columns)


def in_one_kernel(function: Callable[..., list[Array]], *arguments: Any) -> list[Array]:
    """`together(function(*arguments))` for elementwise arithmetic, but a GPU may also fuse it into what reads it."""
    if not tuning().fuses_rows:
        return together(function(*arguments))
    leaves, structure = jax.tree.flatten(arguments)
    return elementwise(lambda *scalars: function(*jax.tree.unflatten(structure, scalars)), leaves)


@jax.custom_jvp
def _stored(columns: list[Array]) -> list[Array]:
    return unfused(columns)


_stored.defjvp(lambda primals, tangents: (_stored(*primals), tangents[0]))


# `together` as a linear operation that is its own transpose, which JAX cannot derive for a reduction.
_linear_together = Primitive("jaxba_together")
_linear_together.multiple_results = True
_linear_together.def_impl(lambda *columns: columns)
_linear_together.def_abstract_eval(lambda *columns: columns)
mlir.register_lowering(_linear_together, mlir.lower_fun(lambda *columns: together(list(columns)), True))


def _transpose(cotangents: Any, *_: Any) -> list[Any]:
    present = [x for x in cotangents if not isinstance(x, ad.Zero)]
    joined = iter(_linear_together.bind(*present) if present else ())
    return [None if isinstance(x, ad.Zero) else next(joined) for x in cotangents]


def _batch(columns: Any, axes: Any) -> Any:
    return _linear_together.bind(*batch_first(columns, axes)), [0] * len(columns)


ad.deflinear2(_linear_together, _transpose)
batching.primitive_batchers[_linear_together] = _batch


@jax.custom_jvp
def kernel_inputs(valid: Bool[Array, "tiles rows"], columns: Any) -> Any:
    """The inputs of a kernel, spread over its rows. Their cotangents come from one kernel, and are zero where a row is
    not valid: such a row may hold NaN, which must not flow back into what it shares with others."""
    return jax.tree.map(lambda column: jnp.broadcast_to(column, valid.shape), columns)


@functools.partial(kernel_inputs.defjvp, symbolic_zeros=True)
def _kernel_inputs_jvp(primals: Any, tangents: Any) -> Any:
    outputs, valid = kernel_inputs(*primals), primals[0]
    given = enumerate(jax.tree.leaves(tangents[1]))
    moving = {i: jnp.broadcast_to(t, valid.shape) for i, t in given if not isinstance(t, SymbolicZero)}
    joined = dict(zip(moving, _linear_together.bind(*moving.values())))
    zeros, structure = jax.tree.flatten(jax.custom_derivatives.zero_from_primal(outputs, symbolic_zeros=True))
    gated = [jnp.where(valid, joined[i], 0) if i in joined else zero for i, zero in enumerate(zeros)]
    return outputs, jax.tree.unflatten(structure, gated)
