"""A CPU's sparse Cholesky: one supernode after another, cut into square tiles of two sizes.

Which tiles there are, and in which order they come, is data. One program therefore factors any graph that fits.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import IN_BOUNDS, Array, grown, pytree, static, take
from jaxba.solver.backend.fusion import as_one_kernel, small_product, unfused
from jaxba.solver.backend.inverses import inverse_root
from jaxba.solver.linear.sparse.blocks import NOWHERE, Pattern, Places, add_blocks, tile_nodes
from jaxba.solver.linear.sparse.shapes import ranks_in_runs

Blocks = Float[Array, "blocks d d"]
PerNode = Float[Array, "nodes+1 d"]


def _at(table: Array, number: Int[Array, ""]) -> Array:
    return lax.dynamic_index_in_dim(table, number, keepdims=False, allow_negative_indices=False)


def _with_row(table: Array, number: Int[Array, ""], row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(table, unfused(row), number, 0, allow_negative_indices=False)


def _each[T](first: Array, end: Array, step: Callable[[Array, T], T], carry: T, backwards: bool = False) -> T:
    return lax.fori_loop(first, end, lambda i, x: step(first + end - 1 - i if backwards else i, x), carry)


@pytree
class Tiles:
    """The supernodes whose tiles have p by p nodes. Each begins with its head, the tile on the diagonal.

    Padding names the node after the last.
    """

    starts: Int[Array, "rounds+1"]  # each round's first tile
    nodes: Int[Array, "tiles p"]  # of a tile's rows
    heads: Int[Array, "tiles"]
    first_blocks: Int[Array, "tiles"]
    first_pairs: Int[Array, "tiles"]  # where its products with the tiles from the head's next to itself are listed
    targets: Int[Array, "pairs p p"]  # the blocks that such a product goes to

    @property
    def p(self) -> int:
        return self.nodes.shape[1]

    def _read(self, blocks: Blocks, tile: Array) -> Float[Array, "p*d p*d"]:
        flat = blocks.reshape(len(blocks), -1)  # longer rows are copied faster
        found = lax.dynamic_slice_in_dim(flat, _at(self.first_blocks, tile), self.p**2, allow_negative_indices=False)
        return found.reshape(self.p * blocks.shape[1], -1)

    def _product(self, a: Array, b: Array) -> Array:
        """a b^T. For single nodes, a call to a library would take longer than the arithmetic."""
        if self.p > 1:
            return small_product(a, b.T)
        return sum(a[:, None, k] * b[None, :, k] for k in range(a.shape[1]))

    def factor(self, diagonal: PerNode, head: Array, blocks: Blocks) -> tuple[Array, Blocks, Bool[Array, ""]]:
        """One supernode, in place: its head becomes L^-1, and each other tile its part of L.

        It also gives the tile that follows, and whether the head was positive definite.
        """
        p, d = self.p, diagonal.shape[1]

        def given(blocks: Blocks, tile: Array) -> Array:
            return self._read(blocks, tile).reshape(p, p, d, d).swapaxes(1, 2).reshape(p * d, p * d)

        def stored(blocks: Blocks, tile: Array, matrix: Array) -> Blocks:
            # Without `unfused`, XLA would copy all blocks in order to read some while it writes others.
            parts = unfused(matrix).reshape(p * p, d, d)
            return lax.dynamic_update_slice_in_dim(
                blocks, parts, _at(self.first_blocks, tile), 0, allow_negative_indices=False
            )

        def below(carry: tuple[Array, Blocks]) -> tuple[Array, Blocks]:
            tile, own = carry[0], unfused(self._product(given(carry[1], carry[0]), inverse))

            def update(other: Array, blocks: Blocks) -> Blocks:
                product = self._product(own, self._read(blocks, other)).reshape(p, d, p, d).swapaxes(1, 2)
                targets = _at(self.targets, _at(self.first_pairs, tile) + other - head - 1)
                if p > 1:
                    return add_blocks(blocks, targets, unfused(-product))
                return _with_row(blocks, targets[0, 0], _at(blocks, targets[0, 0]) - product[0, 0])

            return tile + 1, _each(head + 1, tile + 1, update, stored(carry[1], tile, own))

        added = jnp.diag(take(diagonal, _at(self.nodes, head)).ravel())
        inverse = inverse_root((given(blocks, head) + added)[None], by_library=p > 1)[0]
        start = head + 1, stored(blocks, head, inverse)
        return *lax.while_loop(lambda x: _at(self.heads, x[0]) == head, below, start), jnp.isfinite(inverse[-1, -1])

    def substitute(self, factors: Blocks, backwards: bool, tile: Array, x: PerNode) -> PerNode:
        """A head multiplies its own nodes' values. Another tile takes its product from those of other nodes."""
        head, matrix = _at(self.heads, tile), self._read(factors, tile)
        source, target = (_at(self.nodes, each) for each in ((tile, head) if backwards else (head, tile)))
        product = self._product(take(x, source).reshape(1, -1), matrix.T if backwards else matrix).reshape(self.p, -1)
        values = jnp.where(tile == head, product, take(x, target) - product)
        return x.at[target].set(unfused(values), **IN_BOUNDS) if self.p > 1 else _with_row(x, target[0], values[0])


@pytree
class Sequential:
    """In each round, some supernodes of single nodes come first, and then some of large tiles."""

    kinds: tuple[Tiles, Tiles]
    rounds: Int[Array, ""]
    nodes: int = static()
    blocks: int = static()

    def _sweep[T](self, run: Callable[[Tiles, Array, Array, T], T], start: T, backwards: bool = False) -> T:
        """`run` gets a first tile and the end."""

        def one_round(number: Array, carry: T) -> T:
            for tiles in self.kinds[:: -1 if backwards else 1]:
                # A single node takes a tenth of a microsecond, which is less than it takes to call a kernel.
                whole = as_one_kernel(run) if tiles.p == 1 else run
                carry = whole(tiles, _at(tiles.starts, number), _at(tiles.starts, number + 1), carry)
            return carry

        return _each(np.int32(0), self.rounds, one_round, start, backwards)

    def factorize(self, blocks: Blocks, diagonal: PerNode) -> tuple[Blocks, Bool[Array, ""]]:
        """Of the matrix with these lower blocks and this added diagonal, and whether that is positive definite."""

        def run(tiles: Tiles, first: Array, end: Array, carry: tuple[Blocks, Array]) -> tuple[Blocks, Array]:
            def supernode(state: Any) -> Any:
                following, blocks, positive = tiles.factor(diagonal, *state[:2])
                return following, blocks, state[2] & positive

            return lax.while_loop(lambda state: state[0] < end, supernode, (first, *carry))[1:]

        return self._sweep(run, (blocks, jnp.array(True)))

    def substitute(self, factors: Blocks, b: PerNode) -> PerNode:
        """The solution for a right-hand side that is zero past the last node."""

        def one_way(x: PerNode, backwards: bool) -> PerNode:
            def run(tiles: Tiles, first: Array, end: Array, x: PerNode) -> PerNode:
                return _each(first, end, functools.partial(tiles.substitute, factors, backwards), x, backwards)

            return self._sweep(run, x, backwards)

        return one_way(one_way(b, False), True)

    def padded(self, nodes: int) -> "Sequential":
        """For programs of this many nodes. The room for blocks and tiles grows fourfold until the factor fits."""
        single, large = self.kinds
        needs = self.blocks + 2 * large.p**2, len(single.targets) / 4, large.targets.size / 16
        blocks = 32 * nodes
        while blocks < max(needs):
            blocks *= 4
        most_large = blocks // large.p**2

        def pad(x: Tiles, tiles: int, pairs: int) -> Tiles:
            per_tile = {
                name: grown(getattr(x, name), tiles) for name in ("nodes", "heads", "first_blocks", "first_pairs")
            }
            return Tiles(grown(x.starts, most_large), targets=grown(x.targets, pairs), **per_tile)

        kinds = pad(single, blocks, 4 * blocks), pad(large, most_large, 16 * most_large)
        return dataclasses.replace(self, kinds=kinds, nodes=nodes, blocks=blocks)


def schedule(pattern: Pattern, width: int) -> tuple[Sequential, Places] | None:
    """On the host. A supernode of one node gets tiles of one. None if the factor is too large to index."""
    own, below, count = pattern.own, pattern.below, len(pattern.node_of)
    sizes = np.where(own > 1, tile_nodes(width), 1)
    tiles = 1 + -(-below // sizes)
    ends = np.cumsum(tiles * sizes**2)
    if ends[-1] >= NOWHERE:
        return None
    first_blocks = ends - tiles * sizes**2
    places, rows = pattern.places(first_blocks, sizes)
    round_of = np.cumsum(np.r_[False, (own[:-1] > 1) & (own[1:] == 1)])

    def of_size(p: int, chosen: Bool[Array, "supernodes"]) -> Tiles:
        counts, members = tiles[chosen], chosen[pattern.owners]
        firsts = np.cumsum(tiles * chosen) - tiles
        # Each table gets one more row, which ends the last supernode and keeps the table from being empty.
        nodes = np.full((counts.sum() + 1, p), count, np.int32)
        nodes.reshape(-1)[(p * firsts[pattern.owners] + rows)[members]] = pattern.node_of[pattern.members[members]]
        heights = ranks_in_runs(counts)
        heads, later = np.arange(len(heights)) - heights, np.repeat(np.arange(len(heights)), heights)
        targets = places.find(nodes[later][:, :, None], nodes[heads[later] + 1 + ranks_in_runs(heights)][:, None])
        starts = np.r_[firsts[chosen], len(heights)][np.searchsorted(round_of[chosen], np.arange(round_of[-1] + 2))]
        blocks = np.repeat(first_blocks[chosen], counts) + p * p * heights
        heads, blocks, pairs = (np.r_[x, -1].astype(np.int32) for x in (heads, blocks, np.cumsum(heights) - heights))
        return Tiles(starts.astype(np.int32), nodes, heads, blocks, pairs, grown(targets, len(targets) + 1))

    kinds = of_size(1, own == 1), of_size(tile_nodes(width), own > 1)
    return Sequential(kinds, np.int32(round_of[-1] + 1), count, max(int(ends[-1]), tile_nodes(width) ** 2)), places
