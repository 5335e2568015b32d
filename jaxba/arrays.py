"""Array plumbing that every layer shares."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

# NumPy arrays, JAX arrays and tracers all flow through the same code, and no one static type covers them.
type Array = Any

type Values = dict[str, Array]  # an array for each variable, by name
type PerAxis = list[Array]  # an array `[n]` for each axis of the eliminated variable

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_ALIGNMENT, _LARGE_BYTES = 64, 2**23
_MANY = 1000  # from here on, NumPy spends more time on the entries of an array than on the call


def static(**options: Any) -> Any:
    """Marks a field of a `pytree` as part of its structure: a new value compiles a new program."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that JAX can flatten."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """NumPy for host data, which keeps float64 whatever JAX's settings; otherwise jax.numpy."""
    for tree in trees:
        for leaf in () if type(tree) is np.ndarray else jax.tree_util.tree_leaves(tree):
            if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):
                return jnp
    return np


def has_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype if hasattr(x, "dtype") else type(x), jnp.floating)


def cast_floats[T](tree: T, dtype: Any) -> T:
    xp = namespace(tree)
    return jax.tree.map(lambda x: xp.asarray(x, dtype) if is_float(x) else x, tree)


def by_columns(x: Array) -> Array:
    """The same array. On the host, its long first axis lies together in memory, along which NumPy is fastest."""
    return np.asfortranarray(x) if type(x) is np.ndarray else x


def stop_gradient[T](tree: T) -> T:
    """Host arrays stay on the host."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def renewed[T](tree: T) -> T:
    """New views of the NumPy arrays, for a call that sets x64.

    JAX remembers its copy of each array, and would hand one made with x64 off to a program with it on.
    """
    return jax.tree.map(lambda x: x.view() if type(x) is np.ndarray else x, tree)


@contextlib.contextmanager
def renewing_constants() -> Iterator[None]:
    """The same for the arrays that a user's function closes over, which are out of reach.

    JAX has no public way to stop that, so its conversion is wrapped for a moment. A release without it is left alone.
    """
    dtypes: Any = sys.modules.get("jax._src.dtypes")
    if not (remembering := getattr(dtypes, "canonicalize_value", None)):
        yield
        return
    dtypes.canonicalize_value = lambda x: remembering(x.view() if type(x) is np.ndarray else x)
    try:
        yield
    finally:
        dtypes.canonicalize_value = remembering


def where(condition: Array, a: Array, b: Array) -> Array:
    """`where` with the condition aligned to the leading axes."""
    xp, shape = namespace(condition, a, b), getattr(condition, "shape", ())
    extra = max(getattr(a, "ndim", 0), getattr(b, "ndim", 0)) - len(shape)
    return xp.where(xp.reshape(condition, shape + (1,) * extra) if extra > 0 else condition, a, b)


def first_true(choices: list[tuple[Array, Array]], otherwise: Array) -> Array:
    """The value beside the first true condition. `jnp.select` cannot be compiled inside `in_precision`."""
    return functools.reduce(lambda rest, choice: jnp.where(choice[0], choice[1], rest), reversed(choices), otherwise)


def repeat[T](count: int, step: Callable[[T], T], x: T) -> T:
    """Applies `step` this many times: as a loop of the program under a trace, and otherwise at once."""
    if is_traced(x):
        return jax.lax.fori_loop(0, count, lambda _, x: step(x), x)
    return functools.reduce(lambda x, _: step(x), range(count), x)


def repeat_while[T](goes_on: Callable[[T], Array], step: Callable[[T], T], x: T) -> T:
    """The same for as long as a condition holds."""
    if is_traced(x):
        return jax.lax.while_loop(goes_on, step, x)
    while goes_on(x):
        x = step(x)
    return x


def fixed_point(step: Callable[[Array], Array], x: Array, most: int, tolerance: float) -> Array:
    """`repeat`. Outside a trace, it stops once no entry moves by more than the tolerance."""
    if is_traced(x):
        return repeat(most, step, x)
    for _ in range(most):
        before, x = x, step(x)
        if not is_traced(x) and not (abs(x - before) > tolerance).any():
            break
    return x


def where_unmasked(mask: Array | None, function: Callable[..., Array], arguments: Any, harmless: Any) -> Array:
    """`function(*arguments)` with zeros for masked rows, whose arguments are swapped first so that no NaN arises."""
    if mask is None:
        return function(*arguments)
    swapped = (where(mask, x, np.asarray(other, x.dtype)[(None,) * mask.ndim]) for x, other in zip(arguments, harmless))
    return where(mask, function(*swapped), 0)


def gate_gradient[T](is_open: Array, tree: T) -> T:
    """The same values, with an exactly zero derivative where `is_open` is false, even if it would be NaN."""
    return jax.tree.map(lambda x: where(is_open, x, jax.lax.stop_gradient(x)) if is_float(x) else x, tree)


def take(table: Array, index: Array) -> Array:
    """`table[index]` for indices known to be in range."""
    if namespace(table, index) is np:
        return _look_up_on_host(table, index)
    return jnp.asarray(table).at[index].get(**IN_BOUNDS)


def look_up(table: Array, index: Array) -> Array:
    """`table[index]`, with indices clipped to the range. Host arrays stay on the host."""
    return _look_up_on_host(table, index) if namespace(table, index) is np else jnp.take(table, index, 0, mode="clip")


def _look_up_on_host(table: Array, index: Array) -> Array:
    if table.ndim == 1 or np.size(index) < max(len(table), _MANY):
        return table.take(index, 0, mode="clip")
    # With each number's values together in memory, NumPy works on them several times faster.
    taken = np.moveaxis(table, 0, -1).take(index, -1, mode="clip")
    return np.moveaxis(taken, tuple(range(-index.ndim, 0)), tuple(range(index.ndim)))


def pad_rows(x: Array, count: int, value: int = 0) -> Array:
    return grown(x, len(x) + count, value=value)


def grown(x: Array, *sizes: int, value: int = 0) -> Array:
    """With the leading axes padded to these sizes."""
    if any(size < old for size, old in zip(sizes, x.shape)):
        raise ValueError(f"cannot pad {x.shape[: len(sizes)]} to the smaller size {sizes}")
    shape = *sizes, *x.shape[len(sizes) :]
    if shape == x.shape:
        return x
    if namespace(x) is jnp:
        return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape)], constant_values=value)
    padded = _aligned_zeros(shape, x.dtype)  # zeros that no one reads are never even given memory
    if value:
        padded.fill(value)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def aligned(x: Array) -> Array:
    """A large host array, at an address where a CPU's program reads it in place. JAX copies any other for each call."""
    if type(x) is not np.ndarray or x.nbytes < _LARGE_BYTES:
        return x
    copy = _aligned_zeros(x.shape, x.dtype)
    copy[...] = x
    return copy


def _at(operation: str, start: int, size: int, index: Array, values: Array) -> Array:
    shape = values.shape[index.ndim :]
    if namespace(index, values) is jnp:
        return getattr(jnp.full((size, *shape), start, values.dtype).at[index], operation)(values, **IN_BOUNDS)
    # NumPy is fast with one axis only.
    at, bins = (np.add if operation == "add" else np.maximum).at, np.full((math.prod(shape), size), start, values.dtype)
    values = values if values.shape == index.shape + shape else np.broadcast_to(values, index.shape + shape)
    index, values = index.ravel(), values.reshape(index.size, len(bins))
    if len(index) < _MANY:
        at(bins.ravel(), (index[:, None] + size * np.arange(len(bins))).ravel(), values.ravel())
    else:
        for column, terms in zip(bins, values.T):
            at(column, index, terms)
    return bins.T.reshape(size, *shape)


def add_at(size: int, index: Array, values: Array) -> Array:
    """Sums `values` into `size` bins, for indices known to be in range."""
    return _at("add", 0, size, index, values)


def max_at(size: int, index: Array, values: Array) -> Array:
    """The largest of the `values` in each of `size` bins, and at least -1."""
    return _at("max", -1, size, index, values)


def dot(a: Iterable[Array], b: Iterable[Array]) -> Array:
    """The inner product of two vectors whose entries are arrays."""
    return sum(x * y for x, y in zip(a, b))


def outer(x: Array) -> Array:
    """x x^T for each vector along the last axis."""
    return x[..., :, None] * x[..., None, :]


def positive(x: Array) -> Array:
    """`x`, with 1 wherever it is not positive, so that it is safe to divide by."""
    return namespace(x).where(x > 0, x, 1)


def safe_sqrt(x: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    xp = namespace(x)
    return xp.where(x == 0, 0, xp.sqrt(xp.where(x == 0, 1, x)))


def all_finite(x: Array, leading_axes: int = 1) -> Array:
    return namespace(x).isfinite(x).all(tuple(range(leading_axes, x.ndim)))


@jax.custom_jvp
def with_value(x: Array, value: Array) -> Array:
    """`value`, with the derivative of `x`."""
    return value


with_value.defjvp(lambda primals, tangents: (with_value(*primals), tangents[0]))


@jax.custom_batching.custom_vmap
def anywhere_in_batch(holds: Array) -> Array:
    """Under `vmap`, whether it holds for any member. A `lax.cond` on that still runs only one of its branches."""
    return holds


anywhere_in_batch.def_vmap(lambda _, __, holds: (anywhere_in_batch(holds.any()), False))


def exact_products[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Keeps float32 matrix products from running as TF32 or bfloat16, which costs whole pixels."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        # JAX has two ways to say that there is no mesh. Settling on one lets a derivative reuse the primal's traces.
        with jax.default_matmul_precision("highest"), jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
            return function(*args, **kwargs)

    return wrapped


def in_precision[T](dtype: str, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Calls `function` in float64 if that is asked for and JAX is set to 32 bits, and rounds what it returns.

    Nothing may differentiate through this call: JAX would replay it without the setting.
    """
    if dtype != "float64" or has_x64():
        return function(*arguments, **options)

    def rounded(x: Array) -> Array:
        return jnp.asarray(x, {"float64": np.float32, "int64": np.int32}.get(jnp.result_type(x).name))

    def wide(*arguments: Any) -> T:
        return jax.tree.map(rounded, function(*cast_floats(arguments, np.float64), **options))

    return _with_x64(jax.jit(wide))(*jax.tree.map(jnp.asarray, arguments))


def _with_x64[T](jitted: Callable[..., T]) -> Callable[..., T]:
    """`vmap` replays a function too, so it gets a rule that turns the setting on again."""

    @jax.custom_batching.custom_vmap
    def call(*arguments: Any) -> T:
        with jax.enable_x64(True):
            return jitted(*arguments)

    @call.def_vmap
    def batched(_: int, is_batched: Any, *arguments: Any) -> Any:
        axes = jax.tree.map(lambda x: 0 if x else None, tuple(is_batched))
        outputs = _with_x64(jax.jit(jax.vmap(jitted, axes)))(*arguments)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return call
