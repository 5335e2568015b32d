"""One factor at the point of linearisation, and passes over its rows.

Jacobians are not stored. Each pass recomputes what it needs from the gathered values, which is faster than reading it
from memory. A long pass takes its tiles a chunk at a time, so what it computes per row never exists for all rows.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxba.arrays import Array, pytree, static
from jaxba.solver.backend import tuning
from jaxba.solver.factors.layout import RowIndex, add_at, dot, take
from jaxba.solver.factors.row_model import RowModel, step_ranges
from jaxba.solver.factors.scalarize import Columns, shared
from jaxba.solver.factors.tiles import Row, TiledFactor, TiledProblem, Values, tile_columns
from jaxba.solver.factors.vectors import offsets
from jaxba.solver.kernels import tile_sums, together
from jaxba.solver.problem import Variable

Rows = list[Float[Array, "tiles rows"]]


class PerGroup(NamedTuple):
    """An argument that each row takes from its group."""

    table: Float[Array, "groups ..."]


class PerValue(NamedTuple):
    """An argument that each row takes from its eliminated value."""

    columns: list[Float[Array, "n"]]
    shape: tuple[int, ...]


def per_value(columns: list[Float[Array, "n"]], *shape: int) -> PerValue | None:
    # Without `together`, XLA would recompute a column for every row that reads it.
    return PerValue(together(columns), shape) if columns else None


def lower_triangle(size: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(size) for j in range(i + 1)]


@pytree
class Part:
    """A group has c reduced unknowns, and a row e eliminated ones."""

    factor: TiledFactor
    variables: list[Variable]  # per slot
    values: list[Columns]
    columns: Int[Array, "groups c"]  # places in the reduced vector
    curvature: Float[Array, ""] | None
    depth_damping: Float[Array, "2"] | None
    differentiable: bool = static()
    number: int = static()  # among the problem's factors

    @classmethod
    def at(
        cls,
        problem: TiledProblem,
        number: int,
        values: Values,
        curvature: Array | None = None,
        depth_damping: Array | None = None,
    ) -> "Part":
        factor = problem.factors[number]
        variables = [problem.variables[name] for name in factor.names]
        starts, _ = offsets(problem)
        columns = [
            starts[name] + variable.width * index[:, None] + np.arange(variable.width, dtype=np.int32)[None]
            for name, variable, index in zip(factor.names, variables, factor.indices)
            if not isinstance(index, RowIndex)
        ]
        places = jnp.concatenate(columns, 1) if columns else jnp.zeros((0, 0), np.int32)
        hessian = curvature, depth_damping if factor.depth and factor.row_index else None
        return cls(factor, variables, factor.gather(values), places, *hessian, problem.differentiable, number)

    @property
    def c(self) -> int:
        return self.columns.shape[1]

    @property
    def e(self) -> int:
        return sum(variable.width for variable in self.variables if variable.eliminate)

    @property
    def row_index(self) -> RowIndex:
        assert self.factor.row_index
        return self.factor.row_index

    def spans(self) -> list[tuple[str, slice]]:
        """Each reduced slot's variable and its range along c."""
        slots = zip(self.factor.names, self.variables, step_ranges(self.variables))
        return [(name, axes) for name, variable, axes in slots if variable.width and not variable.eliminate]

    def map(self, method: Callable[..., Any], *arguments: Any) -> Rows:
        """Evaluates a method of `RowModel` on all rows."""

        def function(row: Row, values: list[Array], damping: Array | None, *arguments: Any) -> Any:
            model = RowModel(self.factor.residual, self.factor.depth, self.variables, values, row, damping)
            return method(model, *arguments)

        def spread(x: Any) -> Any:
            if isinstance(x, PerValue):
                return Columns([self.row_index.take(column) for column in x.columns], x.shape) if self.e else None
            return tile_columns(self.factor.to_tiles(x.table)) if isinstance(x, PerGroup) else x

        columns = self.values, jax.tree.map(shared, self.depth_damping), *map(spread, arguments)
        return self.factor.map(function, *columns, differentiable=self.differentiable)

    def sum(
        self, terms: Callable[["Part"], Rows], eliminated: int = 0
    ) -> tuple[Float[Array, "groups k"], list[Float[Array, "n"]]]:
        """Sums what `terms` gives for each row: the last `eliminated` arrays by that value, and the others by group."""

        def add(totals: list[Array], part: Part) -> tuple[list[Array], Any]:
            rows = terms(part)
            by_group, by_value = rows[: len(rows) - eliminated], rows[len(rows) - eliminated :]
            sums = (part.factor.tile_groups, jnp.stack(tile_sums(by_group), -1)) if by_group else None
            return part.row_index.add(totals, by_value) if by_value else [], sums

        totals = self.row_index.zeros(eliminated, self.values[0].dtype) if eliminated else []
        # The derivative of each chunk would be as large as that of the whole.
        chunks = (
            1 if self.differentiable else min(self.factor.valid.size // tuning().chunk_rows, len(self.factor.valid))
        )
        if chunks > 1:
            numbers = jnp.arange(chunks, dtype=np.int32)
            totals, sums = lax.scan(lambda totals, number: add(totals, self._chunk(number, chunks)), totals, numbers)
        else:
            totals, sums = add(totals, self)
        by_group = sums and (sums[1] if sums[0] is None else add_at(len(self.columns), *sums))
        return by_group, self.row_index.columns(totals, eliminated) if eliminated else []

    def _chunk(self, number: Int[Array, ""], chunks: int) -> "Part":
        """Chunks are of one size, so the last ones overlap those before them. Tiles that come again are masked."""
        factor, tiles = self.factor, len(self.factor.valid)
        size = -(-tiles // chunks)
        start = jnp.minimum(number * size, tiles - size)
        numbers = start + jnp.arange(size, dtype=np.int32)

        def cut(x: Array, axis: int = -2) -> Array:
            return lax.dynamic_slice_in_dim(x, start, size, axis % x.ndim, allow_negative_indices=False)

        per_row, values = jax.tree.map(cut, (factor.row.per_row, self.values))
        factor = dataclasses.replace(
            factor,
            indices=tuple(
                dataclasses.replace(x, index=cut(x.index, 0)) if isinstance(x, RowIndex) else x for x in factor.indices
            ),
            tile_groups=numbers if factor.tile_groups is None else cut(factor.tile_groups, 0),
            row=dataclasses.replace(factor.row, **per_row),
            valid=cut(factor.valid) & (numbers >= number * size)[:, None],
        )
        return dataclasses.replace(self, factor=factor, values=values)

    def hessian_times(
        self, x: Float[Array, "reduced"] | None, y: PerValue | None, to_eliminated: bool = False
    ) -> tuple[Float[Array, "groups c"], list[Float[Array, "n"]]]:
        """The reduced or the eliminated entries of the Hessian times (x, y), in which None stands for zeros."""

        def product(model: RowModel, x: Array | None, y: Array | None, curvature: Array | None) -> Array:
            zero_x, zero_y = jnp.split(model.zero, [self.c])
            step = jnp.concatenate([zero_x if x is None else x, zero_y if y is None else y])
            return jnp.split(model.hessian_times(step, curvature), [self.c])[to_eliminated]

        arguments = None if x is None else PerGroup(take(x, self.columns)), y, jax.tree.map(shared, self.curvature)
        return self.sum(lambda part: part.map(product, *arguments), self.e * to_eliminated)

    def reduced_blocks(self, root: PerValue | None) -> Float[Array, "groups c c"]:
        """Each group's Gauss-Newton block, less each row's own share of the Schur complement if `root` is given."""
        pairs = lower_triangle(self.c)

        def products(part: Part) -> Rows:
            roots = part.map(RowModel.block_root, root)
            return [dot(roots[i :: self.c], roots[j :: self.c]) for i, j in pairs]

        places = [[pairs.index((max(i, j), min(i, j))) for j in range(self.c)] for i in range(self.c)]
        return self.sum(products)[0][:, np.array(places)]
