"""Where a sparse factor keeps its blocks.

A supernode's panel is dense: its own nodes by those and the later nodes that they touch. Its blocks lie row by row.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxba.arrays import Array
from jaxba.solver.linear.sparse.shapes import ranks_in_runs

NOWHERE = 2**31 - 1


def tile_nodes(width: int) -> int:
    """The nodes along a side of a CPU's large tiles. Products of 48 unknowns run about as fast as any larger ones."""
    return max(48 // width, 2)


def add_blocks(blocks: Float[Array, "blocks d d"], targets: Array, values: Float[Array, "... a b"]) -> Array:
    """Adds into the top left corners of blocks. Targets that are out of range get nothing."""
    axes = lax.ScatterDimensionNumbers((targets.ndim, targets.ndim + 1), (0,), (0,))
    return lax.scatter_add(blocks, targets[..., None], values, axes, mode="drop")


class Supernodes(NamedTuple):
    """Numbered in their order of elimination."""

    of_node: Int[Array, "nodes"]
    others: Int[Array, "2 pairs"]  # each supernode with each later node that it touches


@dataclasses.dataclass(frozen=True)
class Places:
    """Finds the block that holds the entry of two nodes."""

    rank: Int[Array, "nodes+1"]  # in the order of elimination
    supernode: Int[Array, "nodes+1"]
    first_block: Int[Array, "nodes+1"]  # of the node's column
    keys: Int[Array, "entries"]  # of each pair of a supernode and a node in its panel, sorted
    row_offsets: Int[Array, "entries"]

    def find(self, rows: Int[Array, "..."], columns: Int[Array, "..."]) -> Int[Array, "..."]:
        """NOWHERE for padding, and above the diagonal."""
        rows, columns = np.broadcast_arrays(self.rank[rows], columns)
        lower = (rows >= self.rank[columns]) & (rows < len(self.rank) - 1)
        rows, columns, places = rows[lower], columns[lower], np.full(lower.shape, NOWHERE, np.int32)
        entries = np.searchsorted(self.keys, self.supernode[columns] * len(self.rank) + rows)
        places[lower] = self.first_block[columns] + self.row_offsets[entries]
        return places


class Pattern:
    """The rows of all panels. Nodes go by rank here, in which each supernode's are consecutive."""

    def __init__(self, column_of: Int[Array, "nodes"], supernodes: Supernodes) -> None:
        """`supernodes` are those of the columns."""
        count, (supernode, others) = len(column_of), supernodes
        self.own = np.bincount(supernode)
        self.below = np.bincount(others[0], minlength=len(self.own))
        rank = np.empty(count, int)
        rank[np.argsort(supernode, kind="stable")] = np.arange(count)
        self.keys = np.sort(np.r_[supernode * (count + 1) + rank, others[0] * (count + 1) + rank[others[1]]])
        self.owners, self.members = np.divmod(self.keys, count + 1)
        self.rank, self.supernode, self.node_of = rank[column_of], supernode[column_of], np.empty(count, np.int32)
        self.node_of[self.rank] = np.arange(count)

    def places(self, first_blocks: Array, widths: Int[Array, "supernodes"]) -> tuple[Places, Int[Array, "entries"]]:
        """For panels whose own nodes are padded to these `widths`. Also the row of each member in its panel."""
        own, owners, supernode = self.own, self.owners, self.supernode
        rows = ranks_in_runs(own + self.below)
        rows += np.where(rows >= own[owners], (widths - own)[owners], 0)
        first_block = first_blocks[supernode] + self.rank - (np.cumsum(own) - own)[supernode]
        by_node = np.r_[self.rank, len(self.rank)], np.r_[supernode, 0], np.r_[first_block, 0]
        return Places(*by_node, self.keys, rows * widths[owners]), rows
