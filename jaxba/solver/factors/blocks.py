"""Narrow factors in a single step that will be differentiated, whose Hessian blocks are multiplied out and stored.

Each pass that recomputed the Jacobian would need a backward pass as well. Here only one does.
"""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int

from jaxba.arrays import Array, PerAxis, dot, pytree, take
from jaxba.solver.backend.fusion import stacked, tile_sums
from jaxba.solver.factors.linearized import PerValue, Sums, Terms
from jaxba.solver.factors.recomputed import RecomputedFactor, Rows, symmetric
from jaxba.solver.factors.row_model import RowModel


def _blocks_and_terms(model: RowModel, axes: Partial | None) -> Float[Array, "terms"]:
    """W, the lower triangle of A, and `first_terms`."""
    c, jacobian = model.reduced_size, model.model_jacobian
    hessian = jacobian[:, :c].T @ model.weigh_model(jacobian)
    return jnp.concatenate([hessian[:, c:].ravel(), hessian[np.tril_indices(c)], model.first_terms(axes, None)])


@pytree
class BlockFactor(RecomputedFactor):
    """It has only the Gauss-Newton Hessian, and serves only the dense solver."""

    gradients: Float[Array, "groups c"] = None
    blocks: Float[Array, "groups c c"] = None  # A
    couplings: list[Rows] = dataclasses.field(default_factory=list)  # W, as a list of e arrays for each axis of a row
    basis: Float[Array, "groups k c"] = None  # from a group's unknowns to those k axes

    def first_terms(self, axes: Partial | None, eliminated: int) -> tuple[Self, Sums]:
        if not (c := self.c):
            return super().first_terms(axes, eliminated)
        rows, e, groups = self._map(_blocks_and_terms, axes), self.e, self.factor.tile_groups
        sums = self._by_group(groups, jnp.stack(tile_sums(rows[c * e : len(rows) - eliminated]), -1))
        stored = dataclasses.replace(
            self,
            gradients=sums[:, -2 * c : -c],
            blocks=symmetric(sums, c),
            couplings=[rows[i * e : (i + 1) * e] for i in range(c)],
            basis=jnp.broadcast_to(jnp.eye(c, dtype=sums.dtype), (len(sums), c, c)),
        )
        return stored, (Terms(self.columns, sums[:, -2 * c :]), self.row_index.sums(rows[-eliminated:]) if e else [])

    def substituted(self, columns: Int[Array, "groups new"], basis: Float[Array, "groups c new"]) -> Self:
        """In other unknowns, from which each group's own follow by `basis`."""
        return dataclasses.replace(
            self,
            factor=dataclasses.replace(self.factor, columns=columns),
            gradients=(self.gradients[..., None] * basis).sum(1),
            blocks=basis.mT @ self.blocks @ basis,
            basis=basis,
        )

    def hessian_times(self, x: Float[Array, "reduced"] | None, y: PerValue | None) -> Terms:
        product = 0 if x is None else (self.blocks * take(x, self.columns)[:, None]).sum(2)
        if y and self.e:
            steps = self.row_index.take(y.columns)
            sums = jnp.stack(tile_sums([dot(line, steps) for line in self.couplings]), -1)
            product += (self._by_group(self.factor.tile_groups, sums)[..., None] * self.basis).sum(1)
        return Terms(self.columns, product)

    def coupling_times(self, x: Float[Array, "reduced"]) -> PerAxis:
        steps = self.factor.to_tiles((self.basis * take(x, self.columns)[:, None]).sum(2)).T[..., None]
        return self.row_index.sums([dot(column, steps) for column in zip(*self.couplings)])

    def reduced_blocks(self, root: PerValue | None) -> Float[Array, "groups c c"]:
        assert root is None
        return self.blocks

    def coupling(self, root: PerValue | None, axis: int) -> Float[Array, "..."]:
        assert root
        roots, e, (tiles, rows) = self.row_index.take(root.columns), self.e, self.factor.valid.shape
        own = stacked([dot(line, roots[j * e : (j + 1) * e]) for line in self.couplings for j in range(e)], 1)
        entries = self.factor.to_tiles(self.basis).mT @ own.reshape(tiles, -1, e * rows)
        return jnp.moveaxis(entries.reshape(tiles, -1, rows), 1, axis)
