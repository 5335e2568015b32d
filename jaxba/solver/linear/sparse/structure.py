"""Where each part of a problem's reduced matrix goes in its sparse factor. Each value of a variable is a node."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxba.arrays import Array, namespace, pytree, static
from jaxba.solver.factors.layout import Layout, RowIndex, take
from jaxba.solver.factors.tiles import TiledFactor, TiledProblem
from jaxba.solver.linear.sparse.clusters import Clusters, cluster, cluster_band, first_groups
from jaxba.solver.linear.sparse.ordering import Elimination, eliminate_graph
from jaxba.solver.problem import Factor, Problem

# How many consecutive images a track may span for a structure that was guessed to be exact.
BAND = 16


@pytree
class Structure:
    """Targets are the blocks for each pair of a group's nodes, or of a cluster's, by group and then by slot."""

    elimination: Elimination
    targets: tuple[Int[Array, "groups slots slots"] | None, ...]  # for each factor that has rows
    clusters: tuple[Clusters, ...]
    cluster_targets: tuple[Int[Array, "clusters k slots k slots"], ...]
    repeats: Int[Array, "2 repeats"]
    checksum: Int[Array, ""] | None  # None if the indices were guessed
    first_nodes: tuple[tuple[str, int], ...] = static()


def checksum(problem: Problem) -> Int[Array, ""]:
    indices = [
        x
        for factor in problem.factors
        for x in (*(slot.index for slot in factor.slots), factor.groups)
        if x is not None
    ]
    xp = namespace(indices)
    joined = xp.concatenate([index.astype(np.uint32) for index in indices])
    mixed = (joined + 1) * (xp.arange(len(joined), dtype=np.uint32) * np.uint32(2654435761) | 1)
    return (mixed ^ (mixed >> 15)).sum(dtype=np.uint32)


def _with_rows(problem: Problem, layouts: tuple[Layout | None, ...]) -> list[tuple[Factor, Layout | None]]:
    return [(factor, layout) for factor, layout in zip(problem.factors, layouts) if math.prod(factor.row_shape)]


def _rows(problem: Problem, factor: Factor, layout: Layout | None) -> tuple[Array, Array, Array]:
    """The group, the eliminated value and the place of each row."""
    index = np.asarray(next(slot.index for slot in factor.slots if slot.variable == problem.eliminated))
    if layout:
        places = np.flatnonzero(np.asarray(layout.rows) >= 0)
        groups, values = np.asarray(layout.groups)[places // layout.rows.shape[1]], index[np.ravel(layout.rows)[places]]
    else:
        places, run = np.arange(math.prod(factor.row_shape)), factor.row_shape[1] if factor.grid else 1
        groups, values = places // run, index[places // run] * run + places % run
    return groups, values.clip(0, len(problem.variables[str(problem.eliminated)]) - 1), places


def _graph(cliques: list[Int[Array, "n size"]], count: int) -> Any:
    from scipy import sparse  # which takes a quarter of a second to import

    members = [*cliques, np.arange(count)[:, None]]
    ends = np.cumsum(np.concatenate([[0], *((x < count).sum(1) for x in members)]))
    incidence = sparse.csr_array(
        (np.ones(ends[-1], bool), np.concatenate([x[x < count] for x in members]), ends), (len(ends) - 1, count)
    )
    graph = (incidence.T @ incidence).tocsc()
    graph.indices, graph.indptr = graph.indices.astype(np.int32), graph.indptr.astype(np.int32)
    return graph


def analyze(
    problem: Problem, layouts: tuple[Layout | None, ...], most_time: float = np.inf, guess: bool = False
) -> Structure | None:
    """None if the factor would take over `most_time` nanoseconds, or if several factors couple eliminated values.

    With `guess` no index is read: groups are taken to be in order along a sequence, and each variable's values too.
    Whatever the indices really are, the matrix is then that of some valid problem, and can precondition the true one.
    """
    reduced = {name: v for name, v in sorted(problem.variables.items()) if v.width and not v.eliminate}
    *starts, count = itertools.accumulate(map(len, reduced.values()), initial=0)
    first_nodes, factors = dict(zip(reduced, starts)), _with_rows(problem, layouts)

    def nodes(factor: Factor) -> Int[Array, "groups slots"] | None:
        columns = []
        for slot in (slot for slot in factor.slots if slot.variable in reduced):
            groups, size = len(slot.index), len(reduced[slot.variable])
            index = np.arange(groups) * size // groups if guess else np.asarray(slot.index).clip(0, size - 1)
            columns.append(first_nodes[slot.variable] + index)
        return np.stack(columns, 1) if columns else None

    group_nodes = [nodes(factor) for factor, _ in factors]
    coupling = [
        (x, *pair)
        for x, pair in zip(group_nodes, factors)
        if x is not None and any(slot.variable == problem.eliminated for slot in pair[0].slots)
    ]
    if len(coupling) > 1 or not count:
        return None
    clusters: list[Clusters] = []
    cluster_nodes, repeats = [], np.zeros((2, 0), np.int32)
    for table, factor, layout in coupling:
        if guess:
            members = [np.minimum(np.arange(len(table))[:, None] + np.arange(BAND), len(table))]
        elif found := cluster(*_rows(problem, factor, layout), most_time):
            (clusters, repeats), members = found, [each.groups for each in found[0]]
        else:
            return None
        cluster_nodes = [np.pad(table, ((0, 1), (0, 0)), constant_values=count)[x] for x in members]

    cliques = [x.reshape(len(x), -1) for x in (*group_nodes, *cluster_nodes) if x is not None]
    ordered = eliminate_graph(_graph(cliques, count), max(v.width for v in reduced.values()), most_time)
    if ordered is None:
        return None
    elimination, places = ordered
    targets = tuple(x if x is None else places.find(x[:, :, None], x[:, None]) for x in group_nodes)
    cluster_targets = tuple(places.find(x[..., None, None], x[:, None, None]) for x in cluster_nodes)
    return Structure(
        elimination,
        targets,
        tuple(clusters),
        cluster_targets,
        repeats,
        None if guess else checksum(problem),
        tuple(first_nodes.items()),
    )


def _tiled_rows(problem: TiledProblem) -> tuple[Array, Array, Array, tuple[int, int]]:
    factor: TiledFactor = next(factor for factor in problem.factors if factor.row_index and len(factor.indices) > 1)
    assert factor.row_index
    count = next(len(index) for index in factor.indices if not isinstance(index, RowIndex))
    groups = jnp.broadcast_to(factor.to_tiles(jnp.arange(count, dtype=np.int32))[:, None], factor.valid.shape)
    return groups.ravel(), factor.row_index.per_row().ravel(), factor.active().ravel(), (count, factor.row_index.count)


def is_sequence(problem: TiledProblem) -> Bool[Array, ""]:
    """Whether nearly all rows come soon after the first group that sees their eliminated value."""
    groups, values, active, (count, size) = _tiled_rows(problem)
    late = active & (groups - take(first_groups(groups, values, active, size), values) > count // 8)
    return late.sum() < active.sum() // 20


def with_band_clusters(structure: Structure, problem: TiledProblem) -> Structure:
    """Completes a guessed structure from the traced indices."""
    structure = jax.lax.optimization_barrier(structure)  # XLA would spend long on folding these constants
    clusters = cluster_band(*_tiled_rows(problem), BAND)
    targets = take(structure.cluster_targets[0], clusters.groups[:, 0])
    return dataclasses.replace(structure, clusters=(clusters,), cluster_targets=(targets,))
