"""Gathers eliminated values that nearly the same groups see, so that their share of S is one dense product."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxba.arrays import Array, grown, pytree, take
from jaxba.solver.factors.layout import arrange
from jaxba.solver.linear.sparse.shapes import common_shapes, ranks_in_runs

_MOST_VALUES, _MOST_SHAPES = 64, 4
_STRIP_GROUPS, _STRIP_VALUES = 4, 32


@pytree
class Clusters:
    """Clusters of one padded shape, with k groups and m values each. Padding is -1."""

    groups: Int[Array, "clusters k"]
    rows: Int[Array, "clusters k m"]  # the place, among all rows of all tiles, of each pair of a group and a value


@pytree
class Strips:
    """Clusters of any shapes, cut into strips of one. Each pair of strips with the same values is one product."""

    strips: Clusters
    pairs: Int[Array, "pairs 2"]
    count: Int[Array, ""]  # of the pairs that are not padding


def cluster_time(m: Array, k: Array, c: int = 8) -> Array:
    """About the nanoseconds for a cluster of m values and k groups of c unknowns."""
    return 200 + (k * c) ** 2 * (2 + 0.2 * m) + 4 * k * c * m


def cluster(
    groups: Int[Array, "rows"], values: Int[Array, "rows"], places: Int[Array, "rows"], most_time: float
) -> tuple[list[Clusters], Int[Array, "2 repeats"]] | None:
    """On the host. Also gives the rows that repeat a pair, each with the row that stands for it."""
    count = int(groups.max()) + 1
    pairs = values.astype(np.int64) * count + groups
    order = np.argsort(pairs, kind="stable")
    pairs, places = pairs[order], places[order]
    new = np.r_[True, pairs[1:] != pairs[:-1]]
    repeats = np.stack([places[~new], places[new][np.cumsum(new)[~new] - 1]]).astype(np.int32)
    groups, values, places = groups[order][new], values[order][new], places[new]

    firsts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    lengths = np.diff(firsts, append=len(values))
    start, span = groups[firsts], groups[firsts + lengths - 1] - groups[firsts]
    octave = np.ceil(np.log2(np.maximum(lengths, 4))).astype(int)
    # Long runs of consecutive groups overlap enough to share a cluster even if they start a little apart.
    keys = np.where(span < 2 * lengths, start >> (octave - 2) << (octave - 2), start) * np.int64(64) + octave
    order = np.argsort(keys, kind="stable")
    column = np.empty(len(keys), int)
    column[order] = ranks_in_runs(np.unique(keys, return_counts=True)[1]) % _MOST_VALUES
    owner = np.empty(len(keys), np.int64)
    owner[order] = np.cumsum(column[order] == 0) - 1

    members, member_of = np.unique(np.repeat(owner, lengths) * count + groups, return_inverse=True)
    sizes = np.c_[np.bincount(owner), np.bincount(members // count)]
    if cluster_time(*sizes.T).sum() > most_time:
        return None
    kinds, shapes = common_shapes(sizes, cluster_time, _MOST_SHAPES)
    member_owner, member_row, column = members // count, ranks_in_runs(sizes[:, 1]), np.repeat(column, lengths)
    found = []
    for kind, (m, k) in enumerate(shapes):
        number, chosen = np.cumsum(kinds == kind) - 1, kinds[member_owner] == kind
        slots, in_rows = number[member_owner] * k + member_row, chosen[member_of]
        table, rows = np.full((number[-1] + 1) * k, -1, np.int32), np.full(((number[-1] + 1) * k, m), -1, np.int32)
        table[slots[chosen]] = members[chosen] % count
        rows[slots[member_of[in_rows]], column[in_rows]] = places[in_rows]
        found.append(Clusters(table.reshape(-1, k), rows.reshape(-1, k, m)))
    return found, repeats


def cut_into_strips(clusters: list[Clusters]) -> tuple[Clusters, Int[Array, "pairs 2"]]:
    """On the host. The strips that hold any rows, and their ordered pairs."""
    groups, rows, owners, start = [], [], [], 0
    for each in clusters:
        count, k, m = each.rows.shape
        high, wide = -(-k // _STRIP_GROUPS), -(-m // _STRIP_VALUES)
        padded = grown(each.rows, count, high * _STRIP_GROUPS, wide * _STRIP_VALUES, value=-1)
        cut = padded.reshape(count, high, _STRIP_GROUPS, wide, _STRIP_VALUES).transpose(0, 3, 1, 2, 4)
        number, column, strip = np.nonzero(cut.max((3, 4)) >= 0)
        groups.append(grown(each.groups, count, high * _STRIP_GROUPS, value=-1).reshape(count, high, -1)[number, strip])
        rows.append(cut[number, column, strip])
        owners.append(start + number * wide + column)
        start += count * wide
    _, firsts, owner, sizes = np.unique(np.concatenate(owners), True, True, True)
    left = np.repeat(np.arange(len(owner)), sizes[owner])
    pairs = np.c_[left, firsts[owner[left]] + ranks_in_runs(sizes[owner])].astype(np.int32)
    return Clusters(np.concatenate(groups), np.concatenate(rows)), pairs


def first_groups(
    groups: Int[Array, "places"], values: Int[Array, "places"], active: Array, count: int
) -> Int[Array, "count"]:
    return jnp.full(count, 2**30, np.int32).at[values].min(jnp.where(active, groups, 2**30))


def cluster_band(
    groups: Int[Array, "places"], values: Int[Array, "places"], active: Array, counts: tuple[int, int], band: int
) -> Clusters:
    """On the device: each cluster holds values with the same first group, and the `band` groups from that one on.

    Rows outside the band are left out. That stiffens the matrix, but it stays positive definite.
    """
    first = jnp.minimum(first_groups(groups, values, active, counts[1]), counts[0] - 1)
    tiles = arrange(first, counts[0])
    lag = jnp.where(active, groups - take(first, values), band)
    places = jnp.arange(len(values), dtype=np.int32)
    by_value = jnp.full((counts[1], band), -1, np.int32).at[values, lag].set(places, mode="drop")
    rows = jnp.where(tiles.rows[..., None] >= 0, take(by_value, jnp.maximum(tiles.rows, 0)), -1).mT
    members = tiles.groups[:, None] + np.arange(band, dtype=np.int32)[None]
    return Clusters(jnp.where(members < counts[0], members, -1), rows)
