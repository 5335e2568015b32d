"""A GPU's sparse Cholesky: whole batches of panels at a time, each written out in the program."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import IN_BOUNDS, Array, pytree, static, take
from jaxba.solver.backend.fusion import unfused
from jaxba.solver.backend.inverses import inverse_root
from jaxba.solver.linear.sparse.blocks import NOWHERE, Pattern, Places, add_blocks
from jaxba.solver.linear.sparse.dissection import BATCH_TIME, batched_panel_time
from jaxba.solver.linear.sparse.shapes import common_shapes

_MOST_SHAPES = 8  # in one level

# For each batch, [L11^-1; -L21 L11^-1], which makes each step of a substitution one product.
Factors = list[Float[Array, "batch (p+q)*d p*d"]]


@pytree
class Panels:
    """A batch of one padded shape, with p own nodes and q others. Padding names the node after the last."""

    nodes: Int[Array, "batch p+q"]
    targets: Int[Array, "batch q*(q+1)/2"]  # the blocks that the lower triangle of a panel's update goes to
    own: int = static()
    offset: int = static()  # of the first block


@pytree
class Batched:
    panels: tuple[Panels, ...]
    nodes: int = static()
    blocks: int = static()

    def factorize(
        self, blocks: Float[Array, "blocks d d"], diagonal: Float[Array, "nodes+1 d"]
    ) -> tuple[Factors, Bool[Array, ""]]:
        """Of the matrix with these lower blocks and this added diagonal, and whether that is positive definite."""
        d, factors = blocks.shape[1], []
        for panels in self.panels:
            (batch, height), p = panels.nodes.shape, panels.own
            panel, q = blocks[panels.offset : panels.offset + batch * height * p], height - p
            panel = panel.reshape(batch, height, p, d, d).swapaxes(2, 3).reshape(batch, height * d, p * d)
            added = take(diagonal, panels.nodes[:, :p]).reshape(batch, 1, p * d)
            factor = inverse = inverse_root(panel[:, : p * d] + added * jnp.eye(p * d, dtype=blocks.dtype)[None])
            if q:
                below = panel[:, p * d :] @ inverse.mT
                i, j = np.tril_indices(q)
                update = (below @ below.mT).reshape(batch, q, d, q, d).swapaxes(2, 3).reshape(batch, q * q, d, d)
                blocks = add_blocks(blocks, panels.targets, -update[:, i * q + j])
                factor = jnp.concatenate([inverse, -below @ inverse], 1)
            factors.append(factor)
        return factors, jnp.stack([jnp.isfinite(x[:, x.shape[2] - 1]).all() for x in factors]).all()

    def substitute(self, factors: Factors, b: Float[Array, "nodes+1 d"]) -> Float[Array, "nodes+1 d"]:
        """The solution for a right-hand side whose last row is zero."""
        x, d, steps = (
            b,
            b.shape[1],
            [(each.nodes, each.nodes[:, : each.own], f) for each, f in zip(self.panels, factors)],
        )
        for nodes, own, factor in steps:
            change = (factor * take(x, own).reshape(len(nodes), 1, -1)).sum(2).reshape(len(nodes), -1, d)
            x = x.at[own].set(0, **IN_BOUNDS).at[nodes].add(unfused(change), **IN_BOUNDS)
        for nodes, own, factor in reversed(steps):
            solved = (factor * take(x, nodes).reshape(len(nodes), -1, 1)).sum(1)
            x = x.at[own].set(solved.reshape(len(nodes), -1, d), mode="promise_in_bounds")
        return x


def schedule(pattern: Pattern, levels: Int[Array, "supernodes"], width: int) -> tuple[Batched, Places] | None:
    """On the host. Panels of one level do not depend on each other. None if the factor is too large to index."""
    sizes, count = np.c_[pattern.own, pattern.below], len(pattern.node_of)
    kinds, shapes = np.zeros(len(sizes), int), np.zeros((0, 2), int)
    for level in range(levels.max() + 1):
        found = common_shapes(
            sizes[levels == level], lambda p, q: batched_panel_time(width * p, width * q), _MOST_SHAPES, 2 * BATCH_TIME
        )
        kinds[levels == level], shapes = len(shapes) + found[0], np.r_[shapes, found[1]]

    batches, areas, slots = np.bincount(kinds), shapes.sum(1) * shapes[:, 0], np.zeros(len(kinds), int)
    offsets = np.r_[0, np.cumsum(batches * areas)].tolist()
    if offsets[-1] >= NOWHERE:
        return None
    for kind, batch in enumerate(batches):
        slots[kinds == kind] = np.arange(batch)
    places, rows = pattern.places(np.take(offsets, kinds) + slots * areas[kinds], shapes[kinds, 0])
    panels = []
    for kind, (p, q) in enumerate(shapes.tolist()):
        nodes, chosen = np.full((batches[kind], p + q), count, np.int32), kinds[pattern.owners] == kind
        nodes[slots[pattern.owners[chosen]], rows[chosen]] = pattern.node_of[pattern.members[chosen]]
        i, j = np.tril_indices(q)
        panels.append(Panels(nodes, places.find(nodes[:, p + i], nodes[:, p + j]), p, offsets[kind]))
    return Batched(tuple(panels), count, offsets[-1]), places
