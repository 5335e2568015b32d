"""Runs a function of small arrays over many rows, one scalar at a time.

Under plain `vmap`, a residual's 3x3 products and its Jacobian's identity seeds become arrays with tiny inner axes,
which XLA compiles to slow code. Here the function is traced once and replayed on NumPy arrays of scalar nodes. Slicing
and stacking vanish, zeros and ones fold away, equal terms merge, and each operation that is left runs on a whole
`[tiles, rows]` array. A function that cannot be replayed like this raises `NotScalarError`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxba.arrays import Array, is_traced, pytree, renewing_constants, static

# Past this many scalar operations, such as for a network inside a residual, compiling costs more than it saves.
MAX_OPERATIONS = 30_000
MAX_INPUT_SIZE = 256


@dataclasses.dataclass(eq=False)
class Node:
    """One scalar of the function: an input, with its `array` over the rows, or the result of an operation."""

    dtype: Any
    array: Array = None
    operation: Callable[..., Array] | None = None
    operands: Sequence["Scalar"] = ()


Scalar = Node | np.generic
Scalars = np.ndarray  # of dtype object, holding `Scalar`s


class NotScalarError(Exception):
    """The function is too large to replay scalar by scalar, or uses a primitive that has no rule here."""


def scalars(items: Iterable[Any], shape: Sequence[int]) -> Scalars:
    return np.fromiter(items, object, math.prod(shape)).reshape(shape)


@pytree
class Columns:
    """An argument of this `shape` for every row.

    `arrays` is a list with one array per entry that broadcasts to `[tiles, rows]`, or one array: the entries' axes,
    followed by `[tiles, rows]`, `[tiles, 1]` or, for an argument that all rows share, nothing.
    """

    arrays: list[Array] | Array
    shape: tuple[int, ...] = static()

    @property
    def dtype(self) -> Any:
        return next((x.dtype for x in jax.tree.leaves(self.arrays)), np.dtype(np.float32))

    @property
    def is_shared(self) -> bool:
        return not isinstance(self.arrays, list) and self.arrays.shape == self.shape

    def entries(self) -> list[Array]:
        if isinstance(self.arrays, list):
            return self.arrays
        if math.prod(self.shape) > MAX_INPUT_SIZE:
            raise NotScalarError
        flat = self.arrays.reshape(math.prod(self.shape), *self.arrays.shape[len(self.shape) :])
        return [lax.index_in_dim(flat, i, keepdims=False) for i in range(len(flat))]

    def nodes(self) -> Scalars:
        return scalars((Node(array.dtype, array) for array in self.entries()), self.shape)

    def rows_first(self) -> Array:
        """One array that broadcasts to `[tiles, rows, *shape]`."""
        if isinstance(self.arrays, list):
            return jnp.stack(self.arrays, -1).reshape(*self.arrays[0].shape, *self.shape)
        return jnp.moveaxis(self.arrays, (-2, -1), (0, 1))


def shared(array: Array) -> Columns:
    """An argument that is the same for every row."""
    return Columns(jnp.asarray(array), jnp.shape(array))


def _computed(scalar: Scalar, known: dict[Node, Array]) -> Array:
    """`known` has the inputs, and gains every node on the way."""
    if not isinstance(scalar, Node):
        return scalar
    pending = [scalar]
    while pending:
        node = pending[-1]
        if node not in known and (missing := [x for x in node.operands if isinstance(x, Node) and x not in known]):
            pending += missing
            continue
        if node not in known:
            operands = [known[x] if isinstance(x, Node) else x for x in node.operands]
            known[node] = node.operation(*_broadcast(operands)) if node.operation else node.array
        pending.pop()
    return known[scalar]


def as_function(outputs: Sequence[Scalar]) -> tuple[Callable[..., list[Array]], list[Array]]:
    """A function that computes these scalars elementwise, and the arrays that it takes."""
    nodes = list(dict.fromkeys(x for x in outputs if isinstance(x, Node)))
    seen = set(nodes)
    for node in nodes:  # which grows on the way
        new = dict.fromkeys(x for x in node.operands if isinstance(x, Node) and x not in seen)
        seen.update(new)
        nodes += new
    inputs = [node for node in nodes if not node.operation]

    def function(*arrays: Array) -> list[Array]:
        known = dict(zip(inputs, arrays))
        return [_computed(output, known) for output in outputs]

    return function, [node.array for node in inputs]


def _broadcast(arrays: list[Array]) -> list[Array]:
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return [x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(x.ndim)) for x in arrays]


def map_scalars(function: Callable[..., Any], *arguments: Any, differentiable: bool) -> Any:
    """Applies `function` to pytrees of `Columns`, and returns its outputs as `Scalars`.

    Custom derivative rules inside `function` survive only if `differentiable` is set.
    """
    leaves, structure = jax.tree.flatten(arguments, lambda x: isinstance(x, Columns))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    with renewing_constants():
        traced, output_types = jax.make_jaxpr(function, return_shape=True)(*jax.tree.unflatten(structure, types))
    outputs = _Replay(differentiable).run(traced, [leaf.nodes() for leaf in leaves])
    return jax.tree.unflatten(jax.tree.structure(output_types), outputs)


def _constants(array: Array, dtype: Any) -> Scalars:
    return scalars(np.asarray(array, dtype).flat, np.shape(array))


def _slice(x: Scalars, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Scalars:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _broadcast_in_dim(x: Scalars, shape: Any, broadcast_dimensions: Any, **_: Any) -> Scalars:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _pad(x: Scalars, value: Scalars, padding_config: Any, **_: Any) -> Scalars:
    for axis, (low, high, interior) in enumerate(padding_config):
        places = low + (interior + 1) * np.arange(x.shape[axis])
        sources = dict(zip(places.tolist(), range(len(places))))
        size = low + high + x.shape[axis] + interior * max(x.shape[axis] - 1, 0)
        filler = np.broadcast_to(value, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, filler], axis).take([sources.get(i, -1) for i in range(size)], axis)
    return x


# Primitives that only move entries.
_MOVES: dict[str, Callable[..., Any]] = {
    "slice": _slice,
    "pad": _pad,
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": lambda x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(new_sizes),
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "rev": lambda x, dimensions, **_: np.flip(x, tuple(dimensions)),
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "unstack": lambda x, axis, **_: [part.squeeze(axis) for part in np.split(x, x.shape[axis], axis)],
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "copy": lambda x, **_: x,
    "iota": lambda dtype, shape, dimension, **_: _constants(np.indices(shape)[dimension], dtype),
}
# Primitives that move entries to or from places given by these operands.
_INDEXED = {"gather": slice(1, 2), "scatter": slice(1, 2), "dynamic_slice": slice(1, None)}

# Elementwise primitives, with their value on constants where that is worth folding.
_ELEMENTWISE: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("sqrt", "sin", "cos", "exp", "log", "log1p", "abs", "sign", "square")},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "convert_element_type": np.asarray},
    **dict.fromkeys(("tan", "tanh", "atan", "atan2", "asin", "acos", "sinh", "cosh", "asinh", "expm1", "pow")),
    **dict.fromkeys(("rsqrt", "cbrt", "logistic", "erf", "floor", "ceil", "is_finite", "clamp", "select_n")),
    **dict.fromkeys(("acosh", "atanh", "exp2", "log2", "round", "one_minus_square", "polynomial", "stop_gradient")),
}
_REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}


def _equals(x: Scalar, value: float) -> bool:
    return not isinstance(x, Node) and bool(x == value)


def _reciprocal(_: Array, x: Array) -> Array:
    """Its derivative multiplies, where that of `lax.div` divides. XLA would end a backward kernel at each division."""
    return lax.integer_pow(x, -1)


def _with_custom_rule(equation: Any, operands: list[Scalar]) -> list[Scalars]:
    """A function of single numbers that keeps its own derivative, as `hypot` in the derivative of `arctan2` does."""

    def output(number: int, *inputs: Array) -> Array:
        shaped = (x.reshape(v.aval.shape) for x, v in zip(inputs, equation.invars))
        return equation.primitive.bind(*shaped, **equation.primitive.get_bind_params(equation.params))[number].reshape(
            ()
        )

    operations = (jnp.vectorize(functools.partial(output, number)) for number in range(len(equation.outvars)))
    types = [v.aval for v in equation.outvars]
    return [scalars([Node(x.dtype, None, operation, operands)], x.shape) for x, operation in zip(types, operations)]


class _Replay:
    """Interprets a traced function on `Scalars`."""

    def __init__(self, differentiable: bool) -> None:
        self.calls = {"jit", "pjit", "closed_call"} | (set() if differentiable else {"custom_jvp_call"})
        self.nodes: dict[Any, Node] = {}

    def run(self, traced: Any, arguments: Sequence[Any]) -> list[Scalars]:
        constants = [shared(c).nodes() if is_traced(c) or c.size > MAX_INPUT_SIZE else c for c in traced.consts]
        jaxpr = traced.jaxpr
        values = {v: c if _is_split(c) else _constants(c, v.aval.dtype) for v, c in zip(jaxpr.constvars, constants)}
        values.update(zip(jaxpr.invars, arguments))

        def read(variable: Any) -> Scalars:
            dtype = variable.aval.dtype
            return _constants(variable.val, dtype) if isinstance(variable, Literal) else values[variable]

        for equation in jaxpr.eqns:
            if any(math.prod(v.aval.shape) > MAX_OPERATIONS for v in equation.outvars):
                raise NotScalarError
            results = self.equation(equation, [read(v) for v in equation.invars])
            results = results if equation.primitive.multiple_results else [results]
            values.update((v, x if _is_split(x) else scalars([x], ())) for v, x in zip(equation.outvars, results))
        return [read(v) for v in jaxpr.outvars]

    def equation(self, equation: Any, operands: list[Scalars]) -> Any:
        name, parameters = equation.primitive.name, equation.params
        if name in self.calls:
            return self.run(parameters.get("jaxpr", parameters.get("call_jaxpr")), operands)
        if name in _MOVES:
            return _MOVES[name](*operands, **parameters)
        output = equation.outvars[0].aval if equation.outvars else None
        if output is None:
            raise NotScalarError
        if name == "custom_jvp_call" and all(v.aval.size == 1 for v in (*equation.invars, *equation.outvars)):
            return _with_custom_rule(equation, [x.item() for x in operands])
        if name == "scatter-add":
            return self.scatter_add(equation, *operands)
        if name in _INDEXED:
            return self.indexed(equation, operands, _INDEXED[name])
        if name == "dot_general" and all(v.aval.dtype == output.dtype for v in equation.invars):
            return self.dot(operands[0], operands[1], parameters["dimension_numbers"], output)
        if name in _REDUCTIONS and operands[0].size:
            axes = parameters["axes"]
            terms = np.moveaxis(operands[0], axes, range(len(axes))).reshape(-1, math.prod(output.shape))
            combine = functools.partial(self.arithmetic, _REDUCTIONS[name])
            return scalars((functools.reduce(combine, column) for column in terms.T), output.shape)

        apply: Callable[..., Scalar]
        if name == "integer_pow":
            apply = functools.partial(self.power, parameters["y"])
        elif name in ("add", "add_any", "sub", "mul", "div", "neg") and jnp.issubdtype(output.dtype, jnp.floating):
            apply = functools.partial(self.arithmetic, name.removesuffix("_any"))
        elif name in _ELEMENTWISE and name != "div":
            bind = functools.partial(equation.primitive.bind, **parameters)
            apply = functools.partial(self.elementwise, name, bind, output.dtype)
        else:
            raise NotScalarError
        return scalars(map(apply, *(np.broadcast_to(x, output.shape).flat for x in operands)), output.shape)

    def indexed(self, equation: Any, operands: list[Scalars], index_operands: slice) -> Scalars:
        """Runs the primitive itself on entry numbers, to see where the entries go."""
        if any(isinstance(x, Node) for index in operands[index_operands] for x in index.flat):
            raise NotScalarError
        entries: list[Scalar] = []
        numbered = []
        for position, (operand, variable) in enumerate(zip(operands, equation.invars)):
            if position in range(len(operands))[index_operands]:
                numbered.append(operand.astype(variable.aval.dtype))
            else:
                numbered.append((len(entries) + np.arange(operand.size, dtype=np.float32)).reshape(operand.shape))
                entries += operand.flat
        # A gather's own fill value could pass for an entry number.
        parameters = equation.params | ({"fill_value": np.nan} if "fill_value" in equation.params else {})
        with jax.ensure_compile_time_eval():
            moved = np.asarray(equation.primitive.bind(*numbered, **parameters))
        if np.isnan(moved).any():
            raise NotScalarError  # an index is out of bounds
        return scalars((entries[int(i)] for i in moved.flat), moved.shape)

    def scatter_add(self, equation: Any, base: Scalars, index: Scalars, updates: Scalars) -> Scalars:
        """The transpose of indexing. It scatters one update at a time, to see where each goes."""
        if any(isinstance(x, Node) for x in index.flat) or updates.size > MAX_INPUT_SIZE:
            raise NotScalarError
        dtype, totals = equation.outvars[0].aval.dtype, list(base.flat)
        fixed = np.zeros(base.shape, dtype), index.astype(equation.invars[1].aval.dtype)
        with jax.ensure_compile_time_eval():
            for update, unit in zip(updates.flat, np.eye(updates.size, dtype=dtype).reshape(-1, *updates.shape)):
                for place in np.flatnonzero(equation.primitive.bind(*fixed, unit, **equation.params)):
                    totals[place] = self.arithmetic("add", totals[place], update)
        return scalars(totals, base.shape)

    def dot(self, a: Scalars, b: Scalars, dimension_numbers: Any, output: Any) -> Scalars:
        def arrange(x: Scalars, summed: Any, batch: Any) -> Scalars:
            groups = batch, [axis for axis in range(x.ndim) if axis not in (*summed, *batch)], summed
            sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
            return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

        def inner(u: Scalars, v: Scalars) -> Scalar:
            products = (self.arithmetic("mul", x, y) for x, y in zip(u, v))
            return functools.reduce(functools.partial(self.arithmetic, "add"), products, output.dtype.type(0))

        a, b = map(arrange, (a, b), *dimension_numbers)
        return scalars((inner(u, v) for left, right in zip(a, b) for u in left for v in right), output.shape)

    def power(self, exponent: int, x: Scalar) -> Scalar:
        one = x.dtype.type(1)
        base = self.arithmetic("div", one, x) if exponent < 0 else x
        return functools.reduce(functools.partial(self.arithmetic, "mul"), [base] * abs(exponent), one)

    def arithmetic(self, name: str, *operands: Scalar) -> Scalar:
        a, b = operands[0], operands[-1]
        if name in ("add", "sub") and _equals(b, 0):
            return a
        if name in ("add", "sub") and _equals(a, 0):
            return b if name == "add" else self.arithmetic("neg", b)
        if name == "mul":
            for x, other in ((a, b), (b, a)):
                if _equals(x, 0) or _equals(other, 1):
                    return x
                if _equals(x, -1):
                    return self.arithmetic("neg", other)
        if name == "div" and not _equals(a, 1):  # derivatives divide by the same few numbers again and again
            return self.arithmetic("mul", a, self.arithmetic("div", a.dtype.type(1), b))
        return self.elementwise(name, _reciprocal if name == "div" else getattr(lax, name), a.dtype, *operands)

    def elementwise(self, name: str, operation: Callable[..., Array], dtype: Any, *operands: Scalar) -> Scalar:
        keys = [x if isinstance(x, Node) else (x.dtype, x.tobytes()) for x in operands]
        if name == "convert_element_type" and operands[0].dtype == dtype:
            return operands[0]
        if name == "select_n" and not isinstance(operands[0], Node):
            return operands[1 + int(operands[0])]
        if name == "select_n" and len(set(keys[1:])) == 1:
            return operands[1]
        if _ELEMENTWISE[name] and not any(isinstance(x, Node) for x in operands):
            with np.errstate(all="ignore"):
                return dtype.type(_ELEMENTWISE[name](*operands))
        key = name, dtype, frozenset(keys) if name in ("add", "mul") else tuple(keys)
        if len(self.nodes) > MAX_OPERATIONS:
            raise NotScalarError
        return self.nodes.setdefault(key, Node(dtype, None, operation, operands))


def _is_split(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object
