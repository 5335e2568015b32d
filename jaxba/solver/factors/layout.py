"""Arranges rows as `[tiles, rows]`, so that all rows of a tile share a group, and moves numbers to and from tiles."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import IN_BOUNDS, Array, aligned, has_x64, is_traced, namespace, pytree, static, take
from jaxba.solver.backend.fusion import gathered, side_by_side, together, unfused
from jaxba.solver.backend.tuning import tuning


@pytree
class Layout:
    """Where the rows of a grouped factor go.

    Attributes:
        rows: The row at each place, or -1 for padding.
        groups: The group of each tile.
    """

    rows: Int[Array, "tiles rows"]
    groups: Int[Array, "tiles"]


def tile_size(rows: int, groups: int) -> int:
    """About an eighth of the mean group, which keeps padding near 10%."""
    return int(np.clip(2 ** round(math.log2(max(rows / groups / 8, 1))), 16, tuning().largest_tile))


def stable_order(keys: Int[Array, "n"], key_count: int) -> Int[Array, "n"]:
    """The places of keys, from 0 to `key_count` - 1, in sorted order."""
    count, fits = len(keys), len(keys) * key_count < 2**32
    if is_traced(keys) and (fits or has_x64()):  # XLA sorts one array several times faster than two
        number = np.uint32 if fits else np.uint64
        packed = keys.astype(number) * number(count) + jnp.arange(count, dtype=number)
        return (jnp.sort(packed, stable=False) % number(count)).astype(np.int32)
    return namespace(keys).argsort(keys, stable=True).astype(np.int32)


def arrange(groups: Int[Array, "rows"], group_count: int, size: int | None = None) -> Layout:
    """Sorts rows into tiles: on the host if `groups` is concrete. The shape does not depend on their values."""
    xp: Any = jnp if is_traced(groups) else np
    count, size = groups.shape[0], size or tile_size(groups.shape[0], group_count)
    tiles = (count + group_count * (size - 1)) // size
    # NumPy sorts 16-bit keys by radix, in linear time.
    keys = xp.clip(xp.asarray(groups), 0, group_count - 1).astype(np.uint16 if group_count < 2**16 else np.int32)
    order = stable_order(keys, group_count)
    bounds = xp.searchsorted(keys[order], xp.arange(group_count + 1, dtype=keys.dtype)).astype(np.int32)
    tile_counts = (xp.diff(bounds) + size - 1) // size
    tile_ends = xp.cumsum(tile_counts)
    tile_groups = xp.minimum(xp.searchsorted(tile_ends, xp.arange(tiles), side="right"), group_count - 1)
    first = bounds[tile_groups] + size * (xp.arange(tiles) - (tile_ends - tile_counts)[tile_groups])
    # Rows usually come point by point. Tiles in the order of their rows then read neighbouring points, from the cache.
    middles = order.take(first + size // 2, mode="clip")
    by_row = xp.argsort(xp.where(first < bounds[tile_groups + 1], middles, count), stable=True)  # empty tiles go last
    first, tile_groups = first[by_row], tile_groups[by_row]
    places = first.astype(np.int32)[:, None] + xp.arange(size, dtype=np.int32)
    rows = xp.where(places < bounds[tile_groups + 1][:, None], order.take(places, mode="clip"), -1)
    return Layout(aligned(rows), tile_groups.astype(np.int32))


@pytree
class RowIndex:
    """Which value of the eliminated variable each row reads.

    `index` is `[tiles, rows]`, or `[tiles]` if each tile reads one whole block of consecutive values.
    """

    index: Int[Array, "tiles ..."]
    count: int = static()
    rows: int = static()

    @property
    def by_block(self) -> bool:
        return self.index.ndim == 1

    def per_row(self) -> Int[Array, "tiles rows"]:
        if self.by_block:
            return self.index[:, None] * self.rows + np.arange(self.rows, dtype=np.int32)[None]
        return self.index

    def take(self, columns: Sequence[Float[Array, "n"]]) -> list[Float[Array, "tiles rows"]]:
        if tuning().fuses_rows and not self.by_block:
            return gathered(unfused(jnp.stack(columns, 1)), self.index)
        return [take(column.reshape(-1, self.rows) if self.by_block else column, self.index) for column in columns]

    def take_rows(self, table: Float[Array, "n k"]) -> list[Float[Array, "tiles rows"]]:
        return self.take(jnp.unstack(table, axis=1)) if self.by_block else gathered(table, self.index)

    def _stacked(self, columns: Sequence[Array]) -> list[Array]:
        """Several numbers for each scatter. A CPU adds whole blocks as fast one column at a time."""
        if not self.by_block:
            return side_by_side(columns)
        return [jnp.stack(together(list(columns)), 1)] if tuning().fuses_rows else list(columns)

    def zeros(self, columns: int, dtype: Any) -> list[Array]:
        """Totals for `add`."""
        column = jnp.zeros((self.count // self.rows, self.rows) if self.by_block else self.count, dtype)
        return [jnp.zeros_like(x) for x in jax.eval_shape(self._stacked, [column] * columns)]

    def add(self, totals: list[Array], columns: Sequence[Float[Array, "tiles rows"]]) -> list[Array]:
        return [total.at[self.index].add(x, **IN_BOUNDS) for total, x in zip(totals, self._stacked(columns))]

    def columns(self, totals: list[Array], count: int) -> list[Float[Array, "n"]]:
        if self.by_block and not tuning().fuses_rows:
            return [total.ravel() for total in totals]
        return [column.ravel() for total in totals for column in jnp.unstack(total, axis=1)][:count]

    def sums(self, columns: Sequence[Float[Array, "tiles rows"]]) -> list[Float[Array, "n"]]:
        """Each column, added up by eliminated value."""
        return self.columns(self.add(self.zeros(len(columns), columns[0].dtype), columns), len(columns))

    def lowered(self, column: Float[Array, "n"], rows: Bool[Array, "tiles rows"], most: Array) -> Float[Array, "n"]:
        """With no more than `most` for each value that one of these rows reads."""
        return column.at[jnp.where(rows, self.per_row(), self.count)].min(
            most, mode="drop", wrap_negative_indices=False
        )
