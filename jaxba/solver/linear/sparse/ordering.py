"""The symbolic factorisation, on the host.

Nodes, each a block of unknowns, are ordered and merged into supernodes: by minimum degree for a CPU, and by nested
dissection for a GPU.
"""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxba.arrays import Array
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.linear.sparse import batched, sequential
from jaxba.solver.linear.sparse.blocks import Pattern, Places, Supernodes, tile_nodes
from jaxba.solver.linear.sparse.dissection import dissect

Elimination = sequential.Sequential | batched.Batched


def _panel_time(p: Any, q: Any) -> Any:
    """About the nanoseconds for a dense panel of p own and q other unknowns."""
    return 1500 + q * q * (1.5 + 0.06 * p) + p * (p + q) * (6 + 0.12 * p)


def _tiled_time(side: int, tiles: Any, per_product: float) -> Any:
    """The same in square tiles of this many unknowns, of which so many lie below the diagonal."""
    return (tiles + 2) * (tiles + 3) / 2 * (15 + side * side * (0.7 + per_product * side))


def _factor_pattern(graph: Any) -> tuple[Int[Array, "nodes"], Any]:
    """Each node's column, and the pattern of L.

    SciPy has no symbolic routine, so it factors a Laplacian of the graph, in which no entry can cancel.
    """
    from scipy import sparse  # which takes a quarter of a second to import
    from scipy.sparse.linalg import splu

    laplacian = sparse.csc_array((np.full(graph.nnz, -1.0), graph.indices, graph.indptr), graph.shape)
    laplacian.setdiag(np.diff(graph.indptr) - 1 + 1e-9)
    factors = splu(laplacian, "MMD_AT_PLUS_A", 0, relax=1, panel_size=1, options={"SymmetricMode": True})
    return factors.perm_c, factors.L


def _merged(parents: list[int], below: list[int], width: int) -> Int[Array, "nodes"]:
    """The last column of each column's supernode. A child joins its parent where that would save a dense panel time."""
    count, widest = len(parents), width * tile_nodes(width)
    sizes, tops, times = [width] * count, list(range(count)), _panel_time(width, np.array(below)).tolist()
    for column, parent in enumerate(parents):
        if parent < count and (size := sizes[column] + sizes[parent]) <= widest:
            joint = _panel_time(size, below[parent])
            if joint <= times[column] + times[parent]:
                sizes[parent], times[parent], tops[column] = size, joint, parent
    for column in reversed(range(count)):
        tops[column] = tops[tops[column]]
    return np.array(tops)


def eliminate_graph(graph: Any, width: int, most_time: float) -> tuple[Elimination, Places] | None:
    """For a symmetric SciPy pattern with a full diagonal. None if a CPU would take over `most_time` to factor it."""
    count, (column_of, lower) = graph.shape[0], _factor_pattern(graph)
    columns = np.repeat(np.arange(count), np.diff(lower.indptr))
    strict, below = lower.indices > columns, np.diff(lower.indptr) - 1
    parents = np.minimum.reduceat(np.where(strict, lower.indices, count), lower.indptr[:-1])
    top_of = _merged(parents.tolist(), (width * below).tolist(), width)
    alone = np.bincount(top_of, _tiled_time(width, below, 0.25), count)
    together = _tiled_time(width * tile_nodes(width), -(-below // tile_nodes(width)), 0.15)
    if np.minimum(alone, together).sum() > most_time:
        return None
    if tuning().few_launches:
        edges = column_of[np.stack(graph.nonzero())]
        supernodes, levels = dissect(edges, np.stack([lower.indices[strict], columns[strict]]), count, width)
        return batched.schedule(Pattern(column_of, supernodes), levels, width)
    top_of = np.where((together < alone)[top_of], top_of, np.arange(count))
    supernode = np.unique(top_of, return_inverse=True)[1]
    listed = strict & (top_of[columns] == columns)  # a supernode's others are those of its last column
    others = np.stack([supernode[columns[listed]], lower.indices[listed]])
    return sequential.schedule(Pattern(column_of, Supernodes(supernode, others)), width)
