"""The pairs of rows that read one eliminated value.

With each row's coupling E, W C^-1 W^T is the sum of E_a E_b^T over those pairs. That takes a time that goes with their
number, whatever the graph. Each pair comes once, in either order, and a row also pairs with itself.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxba.arrays import Array, add_at, grown, pytree, static, take
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.factors.layout import Layout, arrange, stable_order
from jaxba.solver.factors.linearized import LinearizedFactor
from jaxba.solver.linear.sparse.shapes import ranks_in_runs
from jaxba.solver.linear.sparse.structure import couples
from jaxba.solver.problem import Problem
from jaxba.solver.programs.capacities import Capacities

_TILE = 32
_MOST_PER_ROW = 24  # a program has room for this many pairs a row

# For each tile of a batch, the places of both rows of its k pairs. The first is -1 for padding.
type Places = Int[Array, "2 tiles k"]


@pytree
class PairTiles:
    """Arranged by the host, so that the pairs of a tile are of the same two groups, and sum to one matrix product."""

    places: Int[Array, "batches 2 tiles k"]
    batches: Int[Array, ""]  # that are not padding

    @classmethod
    def of(cls, problem: Problem, layouts: tuple[Layout | None, ...], capacities: Capacities) -> "PairTiles | None":
        """For the active rows of a list. None if they would not fit, or unless just one factor couples."""
        coupling = [each for each in zip(problem.factors, layouts, capacities.factors) if couples(problem, each[0])]
        if len(coupling) != 1 or (layout := coupling[0][1]) is None:
            return None
        (factor, _, room), name = coupling[0], str(problem.eliminated)
        index = next(slot.index for slot in factor.slots if slot.variable == name)
        counts = factor.active() & (index >= 0) & (index < len(problem.variables[name]))
        places = np.flatnonzero((layout.rows >= 0) & counts[layout.rows]).astype(np.int32)
        values, groups = index[layout.rows.ravel()[places]].astype(int), layout.groups[places // room.tiles[1]]
        order = np.argsort(values * room.groups + groups, kind="stable")
        partners = ranks_in_runs(np.bincount(values)) + 1
        most = math.prod(room.tiles) * min(room.groups // 2 + 1, _MOST_PER_ROW)
        if not 0 < partners.sum() <= most:
            return None

        later = np.repeat(np.arange(len(order)), partners)
        pairs = order[np.stack([later, later - ranks_in_runs(partners)])]
        tiles = arrange(groups[pairs[0]] * room.groups + groups[pairs[1]], room.groups**2, _TILE).rows
        tiles, size = tiles[tiles[:, 0] >= 0], max(room.chunk * room.tiles[1], 1024) // _TILE
        tiles = grown(tiles, len(tiles) + -len(tiles) % size, value=-1).reshape(-1, size, _TILE)
        both = np.stack([np.where(tiles < 0, -1, places[pairs[0]][tiles]), places[pairs[1]][tiles]], 1)
        most_tiles = most / _TILE + room.groups * (room.groups + 1) / 2
        return cls(grown(both, math.ceil(most_tiles / size)), np.int32(len(both)))

    def batch(self, number: Int[Array, ""]) -> Places:
        return lax.dynamic_index_in_dim(self.places, number, keepdims=False)


@pytree
class SortedRows:
    """The same for traced indices, where each tile is one pair. A row pairs with those of its value up to itself."""

    places: Int[Array, "places"]  # sorted by eliminated value
    ends: Int[Array, "places"]  # the number of the pair after each one's last
    count: Float[Array, ""]  # of all pairs, of which there may be too many for an integer
    size: int = static()  # of a batch

    @classmethod
    def of(cls, factor: LinearizedFactor) -> "SortedRows":
        count = factor.row_index.count
        keys = jnp.where(factor.factor.active, factor.row_index.per_row(), count).ravel()
        order, lengths = stable_order(keys, count + 1), add_at(count + 1, keys, jnp.ones(len(keys), np.int32))
        keys, starts = take(keys, order), jnp.cumsum(lengths, dtype=np.int32) - lengths
        partners = jnp.where(keys < count, jnp.arange(len(keys), dtype=np.int32) - take(starts, keys) + 1, 0)
        return cls(order, jnp.cumsum(partners, dtype=np.int32), partners.sum(dtype=np.float32), tuning().chunk_pairs)

    @property
    def batches(self) -> Int[Array, ""]:
        return -(-self.ends[-1] // self.size)

    def batch(self, number: Int[Array, ""]) -> Places:
        numbers = number * self.size + jnp.arange(self.size, dtype=np.int32)
        later = jnp.minimum(jnp.searchsorted(self.ends, numbers, side="right"), len(self.ends) - 1)
        earlier = later - jnp.maximum(take(self.ends, later) - 1 - numbers, 0)
        first = jnp.where(numbers < self.ends[-1], take(self.places, later), -1)
        return jnp.stack([first, take(self.places, earlier)])[..., None]


class Batch(NamedTuple):
    """Padding has a first E of zero. A row that pairs with itself has half, since its product counts in both orders."""

    first: Float[Array, "tiles k c e"]
    second: Float[Array, "tiles k c e"]
    rows: Int[Array, "tiles c"]  # the places in the reduced vector that go with `first`
    columns: Int[Array, "tiles c"]
    values: Int[Array, "tiles k"]  # which eliminated value each pair reads


def over_pairs[T](
    add: Callable[[T, Batch], T],
    total: T,
    pairs: PairTiles | SortedRows,
    batches: Int[Array, ""],
    factor: LinearizedFactor,
    coupling: Float[Array, "tiles rows c*e"],
) -> T:
    """Calls `add` with each of the first `batches`."""
    entries, columns = coupling.reshape(-1, factor.c * factor.e), factor.factor.to_tiles(factor.columns)

    def step(number: Array, total: T) -> T:
        a, b = pairs.batch(number)
        share, a = jnp.where(a < 0, 0, jnp.where(a == b, 0.5, 1)).astype(entries.dtype), jnp.maximum(a, 0)
        first, second = (take(entries, x).reshape(*a.shape, factor.c, factor.e) for x in (a, b))
        first *= share[..., None, None]
        rows, across = (take(columns, x[:, 0] // factor.row_index.rows) for x in (a, b))
        return add(total, Batch(first, second, rows, across, take(factor.row_index.per_row().ravel(), b)))

    return lax.fori_loop(np.int32(0), batches, step, total)
