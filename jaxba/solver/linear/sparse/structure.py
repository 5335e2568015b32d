"""Where each part of a problem's reduced matrix goes in its sparse factor.

The factor works on nodes of d unknowns. Each value of a variable is one node, or several if it is wider than that.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxba.arrays import Array, grown, namespace, pytree, static, take
from jaxba.solver.backend.fusion import unfused
from jaxba.solver.factors.layout import Layout, RowIndex
from jaxba.solver.factors.tiles import TiledProblem
from jaxba.solver.linear.sparse.blocks import NOWHERE, Places
from jaxba.solver.linear.sparse.clusters import Clusters, Strips, cluster, cluster_band, cut_into_strips, first_groups
from jaxba.solver.linear.sparse.ordering import Elimination, eliminate_graph
from jaxba.solver.linear.sparse.sequential import Sequential
from jaxba.solver.problem import Factor, Problem, Variable
from jaxba.solver.programs.capacities import Capacities, Room, rounded_up

# How many consecutive images a track may span for a structure that was guessed to be exact.
BAND = 16
STRIP_BATCH = 16  # this many pairs of strips are multiplied at a time


class CoupledRows(NamedTuple):
    """The rows that tie the eliminated variable to others. Groups and places count on from factor to factor."""

    groups: Int[Array, "rows"]
    values: Int[Array, "rows"]
    places: Int[Array, "rows"]  # among all rows of all tiles
    place_count: int


@pytree
class Structure:
    """Targets are the blocks for each pair of a group's p nodes, or of those of a cluster's k groups."""

    elimination: Elimination
    targets: tuple[Int[Array, "groups p p"] | None, ...]  # for each factor that has rows
    clusters: tuple[Clusters | Strips, ...]
    cluster_targets: tuple[Int[Array, "clusters k p k p"], ...]
    repeats: Int[Array, "2 repeats"]
    checksum: Int[Array, ""] | None  # None if the indices were guessed
    spans: dict[str, Int[Array, "2"]]  # each variable's first node, and how many values it has besides padding
    nodes: Int[Array, ""]  # how many there are besides padding
    nodes_per_value: tuple[tuple[str, int], ...] = static()
    coupling_factors: tuple[int, ...] = static()  # their numbers


def checksum(problem: Problem) -> Int[Array, ""]:
    indices = jax.tree.leaves([(factor.slots, factor.groups) for factor in problem.factors])
    xp = namespace(indices)
    joined = xp.concatenate([index.astype(np.uint32) for index in indices])
    mixed = (joined + 1) * (xp.arange(len(joined), dtype=np.uint32) * np.uint32(2654435761) | 1)
    return (mixed ^ (mixed >> 15)).sum(dtype=np.uint32)


def couples(problem: Problem, factor: Factor) -> bool:
    """Whether the factor has rows that tie the eliminated variable to other unknowns."""
    others = (problem.variables[slot.variable] for slot in factor.slots if slot.variable != problem.eliminated)
    return bool(math.prod(factor.row_shape) and problem.eliminated_slot(factor) and any(v.width for v in others))


def coupled_rows(problem: Problem, layouts: Sequence[Layout | None], rooms: Sequence[Room] = ()) -> CoupledRows:
    """On the host. A row whose index is negative is left out, since a solve can only mask or refuse it."""
    found, group_count, place_count = [np.zeros((3, 0), int)], 0, 0
    for factor, layout, room in itertools.zip_longest(problem.factors, layouts, rooms):
        if couples(problem, factor):
            index, run = np.asarray(problem.eliminated_slot(factor).index), math.prod(factor.row_shape[1:])  # type: ignore[union-attr]
            places = np.arange(layout.rows.size if layout else len(index) * run)
            if layout:
                rows = np.ravel(layout.rows)
                groups, values = np.repeat(layout.groups, layout.rows.shape[1]), np.where(rows >= 0, index[rows], -1)
            else:
                groups, values = places // run, index[places // run] * run + places % run
            if room and not layout:
                places = groups * room.tiles[1] + places % run
            found.append(np.stack([group_count + groups, values, place_count + places]).compress(values >= 0, 1))
            group_count += room.groups if room else problem.group_count(factor)
            place_count += math.prod(room.tiles) if room else len(places)
    return CoupledRows._make([*np.concatenate(found, 1), place_count])


def _node_size(variables: dict[str, Variable], counts: dict[str, int]) -> int:
    """The cheapest d. Small nodes pad less, but each block of the factor costs about 20 entries' time to place."""
    sizes = np.arange(1, min(max(v.width for v in variables.values()), 16) + 1)
    nodes = sum(counts[name] * -(-v.width // sizes) for name, v in variables.items()).astype(float)  # type: ignore[union-attr]
    return int(sizes[np.argmin(nodes**2 * (sizes**2 + 20))])


def _graph(cliques: list[Int[Array, "n size"]], count: int) -> Any:
    from scipy import sparse  # which takes a quarter of a second to import

    members = [*cliques, np.arange(count)[:, None]]
    ends = np.cumsum(np.concatenate([[0], *((x < count).sum(1) for x in members)]))
    columns = np.concatenate([x[x < count] for x in members])
    incidence = sparse.csr_array((np.ones(ends[-1], bool), columns, ends), (len(ends) - 1, count))
    graph = (incidence.T @ incidence).tocsc()
    graph.indices, graph.indptr = graph.indices.astype(np.int32), graph.indptr.astype(np.int32)
    return graph


def analyze(
    problem: Problem, rows: CoupledRows | None, most_time: float = np.inf, capacities: Capacities | None = None
) -> Structure | None:
    """None if there is nothing to factor, or if that would take over `most_time` nanoseconds.

    Without `rows` no index is read: groups are taken to be in order along a sequence, and each variable's values too.
    Whatever the indices really are, the matrix is then that of some valid problem, and can precondition the true one.
    """
    reduced = {name: v for name, v in sorted(problem.variables.items()) if v.width and len(v) and not v.eliminate}
    if not reduced:
        return None
    counts = dict(capacities.values) if capacities else {name: len(v) for name, v in reduced.items()}
    d, spans, count = _node_size(reduced, counts), {}, 0
    per_value = {name: -(-variable.width // d) for name, variable in reduced.items()}
    for name, variable in reduced.items():
        spans[name], count = np.array([count, len(variable)], np.int32), count + len(variable) * per_value[name]

    def nodes(factor: Factor) -> Int[Array, "groups p"] | None:
        columns = []
        for slot in (slot for slot in factor.slots if slot.variable in reduced):
            groups, (first, size), step = len(slot.index), spans[slot.variable].tolist(), per_value[slot.variable]
            index = np.asarray(slot.index).clip(0, size - 1) if rows else np.arange(groups) * size // groups
            columns.append(first + step * index[:, None] + np.arange(step))
        return np.concatenate(columns, 1) if columns else None

    factors = [factor for factor in problem.factors if math.prod(factor.row_shape)]
    group_nodes = [nodes(factor) for factor in factors]
    if capacities:
        group_nodes = [
            x if x is None else grown(x, room.groups, value=count) for x, room in zip(group_nodes, capacities.factors)
        ]
    coupling = {i: x for i, x in enumerate(group_nodes) if x is not None and couples(problem, factors[i])}
    clusters: list[Clusters] = []
    cluster_nodes, repeats = [], np.zeros((2, 0), np.int32)
    if coupling and (not rows or len(rows.values)):
        # The nodes of all groups, and of one more for padding. `count` stands for no node.
        p = max(x.shape[1] for x in coupling.values())
        tables = *coupling.values(), np.zeros((1, 0), int)
        table = np.concatenate([np.pad(x, ((0, 0), (0, p - x.shape[1])), constant_values=count) for x in tables])
        if not rows:
            members = [np.minimum(np.arange(len(table) - 1)[:, None] + np.arange(BAND), len(table) - 1)]
        elif found := cluster(rows.groups, rows.values, rows.places, most_time):
            (clusters, repeats), members = found, [each.groups for each in found[0]]
        else:
            return None
        cluster_nodes = [table[x] for x in members]

    cliques = [x.reshape(len(x), -1) for x in (*group_nodes, *cluster_nodes) if x is not None]
    if not (ordered := eliminate_graph(_graph(cliques, count), d, most_time)):
        return None
    elimination, places = ordered
    targets = tuple(x if x is None else places.find(x[:, :, None], x[:, None]) for x in group_nodes)
    products: Any = clusters
    if not capacities:
        cluster_targets = tuple(places.find(x[..., None, None], x[:, None, None]) for x in cluster_nodes)
    else:
        assert isinstance(elimination, Sequential)
        elimination = elimination.padded(sum(counts[name] * per_value[name] for name in reduced))
        least = sum(math.prod(capacities.factors[number].tiles) for number in coupling) // 16
        products, cluster_targets = zip(_padded_strips(clusters, table, places, least)) if clusters else ((), ())
        repeats = grown(repeats, 2, repeats.size and rounded_up(repeats.shape[1] + 1, 1024), value=NOWHERE)
    known, statics = rows and checksum(problem), (tuple(per_value.items()), tuple(coupling))
    return Structure(
        elimination, targets, tuple(products), cluster_targets, repeats, known, spans, np.int32(count), *statics
    )


def _padded_strips(
    clusters: list[Clusters], group_nodes: Int[Array, "groups+1 p"], places: Places, room: int
) -> tuple[Strips, Int[Array, "pairs k p k p"]]:
    """And their targets. The `room` grows fourfold until they fit."""
    strips, pairs = cut_into_strips(clusters)
    left, right = group_nodes[strips.groups[pairs.T]]
    targets = places.find(left[..., None, None], right[:, None, None])
    needed = (targets != NOWHERE).any((1, 2, 3, 4))
    room += -room % STRIP_BATCH
    while room < max(len(strips.rows), needed.sum()):
        room *= 4
    last_batch = needed.sum() + -needed.sum() % STRIP_BATCH
    strips, pairs, targets = jax.tree.map(
        lambda x: grown(x, room), (strips, pairs[needed], grown(targets[needed], last_batch, value=NOWHERE))
    )
    return Strips(strips, pairs, np.int32(last_batch)), targets


def fitted_band(structure: Structure, problem: TiledProblem) -> tuple[Structure, Bool[Array, ""]]:
    """Completes a guessed structure from the traced indices, and says whether they form a sequence.

    They do if nearly all rows come soon after the first group that sees their eliminated value.
    """
    factor = problem.factors[structure.coupling_factors[0]]
    assert factor.row_index
    count = next(len(index) for index in factor.indices if not isinstance(index, RowIndex))
    groups = jnp.broadcast_to(factor.to_tiles(jnp.arange(count, dtype=np.int32))[:, None], factor.valid.shape).ravel()
    values, active, size = factor.row_index.per_row().ravel(), factor.active.ravel(), factor.row_index.count
    late = active & (groups - take(first_groups(groups, values, active, size), values) > count // 8)

    structure = unfused(structure)  # XLA would spend long on folding these constants
    clusters = cluster_band(groups, values, active, (count, size), BAND)
    targets = take(structure.cluster_targets[0], clusters.groups[:, 0])
    fitted = dataclasses.replace(structure, clusters=(clusters,), cluster_targets=(targets,))
    return fitted, late.sum() < active.sum() // 20
