"""Nested dissection, which gives a GPU few and wide levels to factor.

Each round cuts every connected part of the graph by a separator. The separators come from the pattern of a
minimum-degree factor: the nodes below a column part that column's subtree from the rest. Consecutive rounds then join
into levels, and the last round's nodes are eliminated first.
"""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxba.arrays import Array
from jaxba.solver.linear.sparse.blocks import Supernodes

# About the nanoseconds for the kernels of one batch of panels, however small, and more for each own unknown.
BATCH_TIME, _PIVOT_TIME = 150_000, 1200
_LARGEST_SHARE = 0.7  # of a part, that a cut may leave in one piece
_SEPARATOR_WEIGHT = 4  # a node in a separator costs as much as this many in the largest piece


def batched_panel_time(p: Any, q: Any) -> Any:
    """About the nanoseconds that a panel of p own and q other unknowns adds to a batch."""
    return (p + q) ** 2 * (0.04 + 3e-4 * p)


def _separators(parts: Int[Array, "nodes"], filled: Int[Array, "2 entries"]) -> Bool[Array, "nodes"]:
    """`filled` has the factor's rows and columns below the diagonal, within parts. No node is the last's parent."""
    count, (rows, columns) = len(parts), filled
    parents, subtrees = np.full(count, count), [1] * (count + 1)
    np.minimum.at(parents, columns, rows)
    for node, parent in enumerate(parents.tolist()):
        subtrees[parent] += subtrees[node]
    inside, largest_child = np.array(subtrees[:-1]), np.zeros(count + 1, int)
    np.maximum.at(largest_child, parents, inside)

    sizes, below = np.bincount(parts)[parts], np.bincount(columns, minlength=count)
    with_own = inside > _LARGEST_SHARE * sizes
    largest = np.maximum(np.where(with_own, largest_child[:-1], inside), sizes - inside - below)
    costs = np.where(largest <= _LARGEST_SHARE * sizes, largest + _SEPARATOR_WEIGHT * (below + with_own), np.inf)
    order = np.lexsort((costs, parts))
    chosen = np.zeros(count, bool)
    chosen[order[np.diff(parts[order], prepend=-1) > 0]] = True
    cut = chosen & with_own
    cut[rows[chosen[columns]]] = True
    return cut


def dissect(
    edges: Int[Array, "2 edges"], filled: Int[Array, "2 entries"], count: int, width: int
) -> tuple[Supernodes, Int[Array, "supernodes"]]:
    """Also their levels, for a graph whose edges are listed both ways. Nodes are numbered by its factor's columns."""
    from scipy import sparse  # which takes a quarter of a second to import

    left, rounds, cut_in = np.ones(count, bool), [], np.zeros(count, int)
    while left.any():
        within = edges[:, left[edges].all(0)]
        graph = sparse.coo_array((np.ones(within.shape[1], bool), within.astype(np.int32)), (count, count))
        parts = sparse.csgraph.connected_components(graph, directed=False)[1].astype(int)
        outwards = edges[:, left[edges[0]] & ~left[edges[1]]]
        rounds.append((parts, np.divmod(np.unique(parts[outwards[0]] * count + outwards[1]), count)))
        filled = filled[:, parts[filled[0]] == parts[filled[1]]]
        left &= ~_separators(parts, filled)
        cut_in += left

    def level_time(first: int, end: int) -> float:
        parts, (owners, _) = rounds[first]
        p, q = (width * np.bincount(x, minlength=count) for x in (parts[(first <= cut_in) & (cut_in < end)], owners))
        return BATCH_TIME + _PIVOT_TIME * p.max() + 2 * batched_panel_time(p, q).sum()  # padding about doubles them

    fastest: list[tuple[float, list[int]]] = [(0.0, [0])]  # for each number of rounds, and where its levels begin
    for end in range(1, len(rounds) + 1):
        fastest.append(min((time + level_time(starts[-1], end), [*starts, end]) for time, starts in fastest))

    keys, others = np.zeros(count, int), []
    for level, (end, first) in enumerate(itertools.pairwise(reversed(fastest[-1][1]))):
        parts, (owners, nodes) = rounds[first]
        keys = np.where((first <= cut_in) & (cut_in < end), level * count + parts, keys)
        others.append([level * count + owners, nodes])
    (known, of_node), (owners, nodes) = np.unique(keys, return_inverse=True), np.concatenate(others, 1)
    return Supernodes(of_node, np.stack([np.searchsorted(known, owners), nodes])), known // count
