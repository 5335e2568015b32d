"""A factor's rows in the caller's order: what each one holds, and which values it reads.

Checks and gauge rules work on these. The loop works on the same rows in tiles.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, PyTree

from jaxba.arrays import Array, gate_gradient, max_at, namespace, pytree, renewing_constants, take, where
from jaxba.geometry.losses import Loss, Squared
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.devices import collectives
from jaxba.solver.problem import Factor, Problem


@pytree
class Row:
    """What one row holds besides its variables."""

    data: PyTree
    parameters: PyTree
    weight: Float[Array, ""] | None
    information: Array | None
    loss: Loss
    trusted: Bool[Array, ""] | None = None
    flattening: Float[Array, ""] | None = None  # see `RowModel.weigh_change`

    @classmethod
    def of(cls, factor: Factor) -> "Row":
        """With the factor's `[rows]` axes in front."""
        loss = factor.loss or Squared()
        return cls(factor.data, factor.parameters, factor.weights, factor.information, loss, factor.trusted)

    @property
    def per_row(self) -> dict[str, Any]:
        """The fields that differ from row to row."""
        return {name: getattr(self, name) for name in ("data", "weight", "information", "trusted")}

    def call(self, function: Callable[..., Array], values: list[Array]) -> Float[Array, "m"]:
        # Under jit, the function and its derivatives are traced once for all the kernels that use them.
        result = jax.jit(function)(*values, *(x for x in (self.data, self.parameters) if x is not None))
        return jnp.ravel(result).astype(values[0].dtype)  # a NumPy constant may have made it float64

    def inform(self, x: Float[Array, "m ..."]) -> Float[Array, "m ..."]:
        """Multiplies by the information matrix."""
        if self.information is None:
            return x
        matrix = self.information
        return (x.T * matrix[(None,) * (x.ndim - 1)]).T if matrix.ndim == 1 else (matrix + matrix.T) / 2 @ x

    def cost(self, squared: Float[Array, ""]) -> Float[Array, ""]:
        if self.trusted is None:
            robust = self.loss(squared)
        else:
            robust = jnp.where(self.trusted, squared, self.loss(jnp.where(self.trusted, 1, squared)))
        return (1 if self.weight is None else self.weight) * jnp.asarray(robust, squared.dtype) / 2


class Reader(NamedTuple):
    """One slot of a factor, as a map from its rows to the values of a variable."""

    name: str
    index: Int[Array, "entries"]
    groups: Int[Array, "rows"] | None  # the entry of the index that each row uses, if that is not its own
    run: int  # in a grid, how many consecutive values an entry stands for; otherwise 0
    size: int  # of the variable
    eliminated: bool

    @property
    def limit(self) -> int:
        """The index must be less than this."""
        return self.size // max(self.run, 1)

    def to_rows(self, per_entry: Array) -> Array:
        if self.groups is not None:
            return take(per_entry, self.groups)
        return per_entry[:, None] if self.run else per_entry

    def read(self, table: Array) -> Array:
        """What each row reads of a table with an entry for each value. It broadcasts to `[*rows, ...]`."""
        if self.run:
            return take(table.reshape(self.limit, self.run, *table.shape[1:]), self.index)
        return self.to_rows(take(table, self.index))

    def largest(self, per_row: Int[Array, "*rows"]) -> Int[Array, "size"]:
        """For each value, the largest number among the rows that read it on any device, and at least -1."""
        if self.groups is not None:
            per_row = max_at(len(self.index), self.groups, per_row)
        found = max_at(self.limit, self.index, per_row.max(1) if self.run == 1 else per_row).ravel()
        return found if self.eliminated else collectives.largest(found)

    def any(self, per_row: Bool[Array, "*rows"]) -> Bool[Array, "size"]:
        return self.largest(per_row.astype(np.int32)) > 0


def readers(problem: Problem, factor: Factor) -> list[Reader]:
    found = []
    for slot in factor.slots:
        variable = problem.variables[slot.variable]
        groups, run = (None, factor.row_shape[-1]) if variable.eliminate else (factor.groups, 1)
        found.append(Reader(slot.variable, slot.index, groups, run * factor.grid, len(variable), variable.eliminate))
    return found


def observed_values(problem: Problem) -> dict[str, Bool[Array, "n"]]:
    """The values that some active row reads."""
    observed = {name: namespace(problem).zeros(len(variable), bool) for name, variable in problem.variables.items()}
    for factor in problem.factors:
        for reader in readers(problem, factor):
            observed[reader.name] |= reader.any(factor.active())
    return observed


def vmap_rows(function: Callable[..., Any], valid: Bool[Array, "*rows"], per_row: Any, shared: Any, size: int) -> Any:
    """`function(per_row, shared)` for each row, or zeros if it is not valid. A row computes about `size` numbers.

    A row that is not valid may hold NaN, which must not flow back into what it shares with others. It therefore runs
    on the arguments of a valid one.
    """
    shape, valid = valid.shape, valid.ravel()
    first = lax.argmax(valid, 0, np.int32)

    def flat(x: Array) -> Array:
        x = jnp.broadcast_to(x, shape + x.shape[len(shape) :]).reshape(len(valid), *x.shape[len(shape) :])
        return where(valid, x, take(x, first)[None]) if len(valid) > 1 else x

    per_row, shared = gate_gradient(valid.any(), (jax.tree.map(flat, per_row), shared))
    chunk = max(1, 32 * tuning().chunk_rows // size)
    with renewing_constants():
        if len(valid) <= 2 * chunk:
            outputs = jax.vmap(function, (0, None))(per_row, shared)
        else:
            outputs = lax.map(jax.checkpoint(lambda row: function(row, shared)), per_row, batch_size=chunk)
    return jax.tree.map(lambda x: where(valid, x, jnp.zeros((), x.dtype)).reshape(shape + x.shape[1:]), outputs)


def for_each_row(problem: Problem, factor: Factor, function: Callable[[Row, list[Array]], Any]) -> Any:
    """`function(row, values)`, with a value for each slot. It gives zeros for the rows that are not active."""

    def one_row(arguments: Any, shared: Row) -> Any:
        return function(dataclasses.replace(shared, **arguments[0]), arguments[1])

    row, values = Row.of(factor), [x.read(problem.variables[x.name].values) for x in readers(problem, factor)]
    shared = Row(None, row.parameters, None, None, row.loss)
    return vmap_rows(one_row, jnp.asarray(factor.active()), (row.per_row, values), shared, 256)
