"""A problem in the form that the loop works on: every factor's rows in tiles, one array per number."""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, Values, grown, namespace, pytree, static, take, where
from jaxba.geometry.losses import ScaledLoss
from jaxba.solver.backend.fusion import gathered, kernel_inputs, together, unfused
from jaxba.solver.backend.maps import elementwise
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.factors.layout import Layout, RowIndex
from jaxba.solver.factors.scalarize import Columns, NotScalarError, as_function, map_scalars, shared
from jaxba.solver.manifolds import Gauge
from jaxba.solver.problem import Factor, Problem, Variable, with_values
from jaxba.solver.programs.capacities import Room
from jaxba.solver.rows import Row, vmap_rows


def tile_columns(per_tile: Float[Array, "tiles ..."]) -> Columns:
    return Columns(jnp.moveaxis(per_tile, 0, -1)[..., None], per_tile.shape[1:])


def _is_columns(x: Any) -> bool:
    return isinstance(x, Columns)


@pytree
class TiledFactor:
    """A factor whose per-row arrays end in the axes `[tiles, rows]`."""

    residual: Callable[..., Array] = static()
    depth: Callable[..., Array] | None = static()
    prior: bool = static()
    wide_size: int = static()  # about the numbers that a row computes if its Jacobian is stored, and otherwise 0
    names: tuple[str, ...] = static()
    indices: tuple[Int[Array, "groups"] | RowIndex, ...]
    columns: Int[Array, "groups c"]  # the places of each group's unknowns in the reduced vector
    tile_groups: Int[Array, "tiles"] | None  # None if each tile is a group
    row: Row
    valid: Bool[Array, "tiles rows"]  # neither masked nor padding
    active: Bool[Array, "tiles rows"]  # valid, and not of weight zero
    chunk: int = static(default=0)  # how many tiles a pass takes at a time, or 0 for all
    chunks: Int[Array, ""] | None = None  # how many of those hold rows, if the rest may be padding
    is_chunk: bool = static(default=False)

    @property
    def row_index(self) -> RowIndex | None:
        return next((index for index in self.indices if isinstance(index, RowIndex)), None)

    def cut(self, x: Array, number: Int[Array, ""], axis: int = -2) -> Array:
        """One chunk of an array over the tiles. Chunks are of one size, so the last may overlap the one before it."""
        return lax.dynamic_slice_in_dim(x, self.start(number), self.chunk, axis % x.ndim, allow_negative_indices=False)

    def start(self, number: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.minimum(number * self.chunk, len(self.valid) - self.chunk)

    def chunk_at(self, number: Int[Array, ""]) -> "TiledFactor":
        """The factor of those tiles alone. Any that come again are masked."""
        cut, numbers = (
            functools.partial(self.cut, number=number),
            self.start(number) + jnp.arange(self.chunk, dtype=np.int32),
        )
        is_new = (numbers >= number * self.chunk)[:, None] if len(self.valid) % self.chunk else True
        return dataclasses.replace(
            self,
            indices=tuple(
                dataclasses.replace(x, index=cut(x.index, axis=0)) if isinstance(x, RowIndex) else x
                for x in self.indices
            ),
            tile_groups=numbers if self.tile_groups is None else cut(self.tile_groups, axis=0),
            # Copied, since a kernel that both slices its data and chooses by it, as a loss does, may not be vectorised.
            row=dataclasses.replace(self.row, **jax.tree.map(lambda x: unfused(cut(x)), self.row.per_row)),
            valid=cut(self.valid) & is_new,
            is_chunk=True,
        )

    def over_chunks[T](self, step: Callable[[Array, T], T], start: T) -> T:
        """Calls `step` with the number of each chunk that may hold rows."""
        count = -(-len(self.valid) // self.chunk) if self.chunks is None else self.chunks
        return lax.fori_loop(np.int32(0), jnp.int32(count), step, start)

    def to_tiles(self, per_group: Array) -> Array:
        return per_group if self.tile_groups is None else take(per_group, self.tile_groups)

    def spread(self, table: Float[Array, "n ..."], index: Array) -> Columns:
        """The values of `table` that each row or tile reads."""
        flat = table.reshape(len(table), -1)
        if isinstance(index, RowIndex):
            return Columns(index.take_rows(flat), table.shape[1:])
        if tuning().fuses_rows and not self.wide_size:
            return Columns(gathered(flat, self.to_tiles(index)[:, None]), table.shape[1:])
        return tile_columns(take(table, self.to_tiles(index)))

    def gather(self, values: Values) -> list[Columns]:
        found: list[Columns] = []
        for name, slots in itertools.groupby(zip(self.names, self.indices), operator.itemgetter(0)):
            indices: list[Any] = [index for _, index in slots]
            if self.wide_size and len(indices) > 2:  # a dense prior would take a kernel for each of its slots
                found += map(
                    tile_columns, jnp.unstack(take(values[name], self.to_tiles(jnp.stack(indices, 1))), axis=1)
                )
            else:
                found += (self.spread(values[name], index) for index in indices)
        return found

    def _row_columns(self) -> Row:
        per_row = jax.tree.map(lambda x: Columns(x, x.shape[:-2]), self.row.per_row)
        common = {name: getattr(self.row, name) for name in ("parameters", "loss", "flattening")}
        return Row(**jax.tree.map(shared, common), **per_row)

    def map(
        self, function: Callable[..., Array], *arguments: Any, differentiable: bool
    ) -> list[Float[Array, "tiles rows"]]:
        """Evaluates `function(row, *arguments)` on all rows, where the arguments hold `Columns`.

        Returns an array for each entry of its output, which is zero on masked rows and padding. One kernel computes
        them all, unless the factor is wide or the function cannot be replayed scalar by scalar.
        """

        def kernel(valid: Array, arguments: Any) -> list[Array]:
            # On a CPU, XLA would share terms between kernels and hoist them out of loops, and so store each one.
            # It cannot with a chunk.
            fused = tuning().fuses_rows
            arguments = arguments if fused or self.is_chunk else unfused(arguments)
            if differentiable:
                leaves, structure = jax.tree.flatten(arguments, _is_columns)
                spread = kernel_inputs(valid, [x.entries() for x in leaves])
                arguments = jax.tree.unflatten(structure, [Columns(y, x.shape) for x, y in zip(leaves, spread)])
            entries = map_scalars(function, *arguments, differentiable=differentiable).ravel()
            distinct = list(dict.fromkeys(entries))
            compute, inputs = as_function(distinct)

            def masked(valid: Array, *inputs: Array) -> list[Array]:
                return [jnp.where(valid, x, 0) for x in compute(*inputs)]

            if fused and not differentiable:
                outputs = elementwise(masked, (valid, *inputs))
            else:
                outputs = together(masked(valid, *inputs))
            arrays = dict(zip(distinct, outputs))
            return [arrays[entry] for entry in entries]

        if not self.wide_size:
            with contextlib.suppress(NotScalarError):
                compute = jax.checkpoint(kernel) if differentiable else kernel
                return compute(self.valid, (self._row_columns(), *arguments))
        return list(jnp.unstack(self.vmap(function, *arguments).reshape(*self.valid.shape, -1), axis=2))

    def vmap(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """As `map`, but by whole arrays. Each output is `[tiles, rows, ...]`."""
        leaves, structure = jax.tree.flatten((self._row_columns(), *arguments), _is_columns)

        def one_row(own: list[Array], common: list[Array]) -> Any:
            return function(*jax.tree.unflatten(structure, [y if x is None else x for x, y in zip(own, common)]))

        own = [None if x.is_shared else x.rows_first() for x in leaves]
        common = [x.arrays if x.is_shared else None for x in leaves]
        return vmap_rows(one_row, self.valid, own, common, max(self.wide_size, 256))


@pytree
class TiledProblem:
    variables: dict[str, Variable]
    factors: tuple[TiledFactor, ...]
    sound: Bool[Array, ""]  # the input has passed the checks
    redundant: dict[str, Bool[Array, "n dof"]] | None = None  # axes that would use up a free gauge if held
    to_initialize: Problem | None = None  # the first factor that has an initializer, in the caller's order of rows
    initialized_number: int = static(default=0)  # its place among the factors
    differentiable: bool = static(default=False)
    gauge: Gauge | None = None

    @property
    def eliminated(self) -> str | None:
        return next((name for name, v in self.variables.items() if v.eliminate and v.width), None)

    @property
    def values(self) -> Values:
        return {name: variable.values for name, variable in self.variables.items()}

    def holding(self, more: dict[str, Bool[Array, "n ..."]] | None) -> "TiledProblem":
        held = {name: self.variables[name].holding(axes) for name, axes in (more or {}).items()}
        return dataclasses.replace(self, variables=self.variables | held)

    def with_values(self, values: Values) -> "TiledProblem":
        return dataclasses.replace(self, variables=with_values(self.variables, values))

    def with_flattening(self, share: Float[Array, ""]) -> "TiledProblem":
        """For the factors with a built-in robust loss."""

        def flattened(factor: TiledFactor) -> TiledFactor:
            row = dataclasses.replace(factor.row, flattening=share)
            return dataclasses.replace(factor, row=row) if isinstance(row.loss, ScaledLoss) else factor

        return dataclasses.replace(self, factors=tuple(map(flattened, self.factors)))

    def for_derivatives(self) -> "TiledProblem":
        return dataclasses.replace(self, differentiable=True)

    def retract(self, values: Values, steps: Values) -> Values:
        """Moves each value by its own step, `[n, width]`."""
        return {name: self.variables[name].retract(values[name], step) for name, step in steps.items()}


def offsets(variables: dict[str, Variable]) -> tuple[dict[str, int], int]:
    """Where each variable starts in the reduced vector, and its length."""
    sizes = {name: len(v) * v.width for name, v in sorted(variables.items()) if not (v.eliminate and v.width)}
    starts = [0, *itertools.accumulate(sizes.values())]
    return dict(zip(sizes, starts)), starts[-1]


def _chunk(tiles: int, rows: int) -> int:
    chunks = min(tiles * rows // tuning().chunk_rows, tiles)
    return -(-tiles // chunks) if chunks > 1 else 0


def tile(
    factor: Factor, variables: dict[str, Variable], layout: Layout | None, wide_size: int, room: Room | None = None
) -> TiledFactor:
    """For a factor that has rows, and whose indices are in range. Empty tiles are added to fill any `room`."""
    xp = namespace(factor, layout)
    rows = layout and xp.maximum(layout.rows, 0)

    def tiled(x: Array) -> Array:
        if layout and 1 < math.prod(x.shape[1:]) <= 9:  # a few gathers are faster than one and a transposition
            columns = xp.unstack(xp.reshape(x, (len(x), -1)), axis=1)
            # Calling itself here would make a reference cycle, which keeps the rows in memory after the solve.
            return xp.stack([take(column, rows) for column in columns]).reshape(*x.shape[1:], *layout.rows.shape)
        x = take(x, rows) if layout else x if factor.grid else x[:, None]
        return xp.moveaxis(x, (0, 1), (-2, -1))

    def filled(x: Array) -> Array:
        return grown(x, *x.shape[:-2], *room.tiles) if room else x

    present = layout.rows >= 0 if layout else True
    valid, active = (filled(tiled(x) & present) for x in (factor.unmasked(), factor.active()))
    names, indices = tuple(slot.variable for slot in factor.slots), []
    starts, columns = offsets(variables)[0], []
    for slot in factor.slots:
        variable, index = variables[slot.variable], slot.index
        if variable.eliminate:
            index = index if factor.grid else filled(tiled(index))
            if xp is jnp and not factor.grid:  # a GPU's threads would queue to add the padding's zeros to one value
                index = where(valid, index, jnp.arange(valid.size, dtype=np.int32).reshape(valid.shape) % len(variable))
            index = RowIndex(index, len(variable), valid.shape[1])
        else:
            first = starts[slot.variable] + variable.width * index[:, None]
            columns.append(first + np.arange(variable.width, dtype=np.int32)[None])
        indices.append(index)
    places = xp.concatenate(columns, 1) if columns else xp.zeros((0, 0), np.int32)
    row = dataclasses.replace(Row.of(factor), **jax.tree.map(lambda x: filled(tiled(x)), Row.of(factor).per_row))
    chunk, chunks = _chunk(*valid.shape), None
    if room and room.chunk:
        ends = xp.where(valid.any(1), xp.arange(1, len(valid) + 1, dtype=np.int32), 0)
        chunk, chunks = room.chunk, -(-ends.max() // room.chunk)
    kind, groups = (factor.residual, factor.depth, factor.prior, wide_size), layout and grown(layout.groups, len(valid))
    return TiledFactor(*kind, names, tuple(indices), places, groups, row, valid, active, chunk, chunks)
