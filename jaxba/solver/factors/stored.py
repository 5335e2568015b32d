"""Wide factors, such as dense priors and feature-metric errors, whose rows have too many numbers to unroll.

Their Jacobians are taken once for each linearisation, under `vmap`, and multiplied out into the blocks of the Hessian.
Those are stored, so the cost of a PCG step does not depend on the residual or on its length.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Float

from jaxba.arrays import Array, PerAxis, add_at, pytree, take
from jaxba.solver.backend.fusion import unfused
from jaxba.solver.factors.linearized import LinearizedFactor, PerValue, Sums, Terms
from jaxba.solver.factors.row_model import RowModel
from jaxba.solver.factors.scalarize import Columns


class _Blocks(NamedTuple):
    reduced: Float[Array, "groups c c"]  # A
    coupling: Float[Array, "tiles rows c e"]  # W


class _WideRowModel(RowModel):
    """Takes every product from the Jacobian, so that the residual is compiled once for each order of derivative."""

    def moved_values(self, step: Float[Array, "c+e"]) -> list[Array]:
        """Slots that step alike are moved as one batch."""
        alike: dict[Any, list[int]] = {}
        for slot, (variable, value) in enumerate(zip(self.variables, self.values)):
            alike.setdefault((variable.manifold, variable.free_axes, value.shape), []).append(slot)
        moved: dict[int, Array] = {}
        for slots in alike.values():
            values, steps = (jnp.stack(x) for x in zip(*((self.values[i], step[self.ranges[i]]) for i in slots)))
            moved.update(zip(slots, self.variables[slots[0]].retract(values, steps)))
        return [moved[slot] for slot in sorted(moved)]

    @functools.cached_property
    def _linearization(self) -> tuple[Float[Array, "m c+e"], Float[Array, "m"]]:
        residual, derivative = jax.linearize(self.moved, self.zero)
        # What the derivative takes from the residual is stored. XLA would compute it again for each entry.
        return jax.vmap(unfused(derivative), out_axes=1)(jnp.eye(len(self.zero), dtype=residual.dtype)), residual

    @property
    def jacobian(self) -> Float[Array, "m c+e"]:  # type: ignore[override]
        return self._linearization[0]

    @property
    def residual(self) -> Float[Array, "m"]:  # type: ignore[override]
        return self._linearization[1]

    @functools.cached_property
    def gauss_newton(self) -> Float[Array, "c+e c+e"]:
        return self.model_jacobian.T @ self.weigh_model(self.model_jacobian)

    @functools.cached_property
    def second_order(self) -> Float[Array, "c+e c+e"]:
        """What the true Hessian has beyond Gauss-Newton's."""
        return jax.hessian(self.cost)(self.zero) - self.gauss_newton

    def hessian_times(self, step: Float[Array, "c+e"], curvature: Array | None) -> Float[Array, "c+e"]:
        return (self.gauss_newton + (0 if curvature is None else curvature * self.second_order)) @ step

    def terms_and_hessians(self, axes: Partial | None, curvature: Array | None) -> Any:
        hessians = [self.gauss_newton, None if curvature is None else self.second_order]
        return self.first_terms(axes, curvature), jax.tree.map(lambda x: x[: self.reduced_size], hessians)


@pytree
class StoredFactor(LinearizedFactor):
    gauss_newton: _Blocks | None = None
    second_order: _Blocks | None = None

    def _by_group(self, per_row: Float[Array, "tiles rows ..."]) -> Float[Array, "groups ..."]:
        groups = self.factor.tile_groups
        return per_row.sum(1) if groups is None else add_at(len(self.columns), groups, per_row.sum(1))

    def _sums(self, terms: Float[Array, "tiles rows k"], eliminated: int) -> Sums:
        by_group, by_value = jnp.split(terms, [terms.shape[2] - eliminated], 2)
        reduced = Terms(self.columns, self._by_group(by_group))
        return reduced, self.row_index.sums(jnp.unstack(by_value, axis=2)) if eliminated else []

    def _per_row(self, x: PerValue) -> Float[Array, "tiles rows ..."]:
        return Columns(self.row_index.take(x.columns), x.shape).rows_first()

    def sum(self, method: Callable[..., Array], *arguments: Any, eliminated: int) -> Sums:
        return self._sums(self.factor.vmap(*self.for_rows(_WideRowModel, method, *arguments)), eliminated)

    def first_terms(self, axes: Partial | None, eliminated: int) -> tuple[Self, Sums]:
        def blocks(rows: Float[Array, "tiles rows c c+e"]) -> _Blocks:
            return _Blocks(self._by_group(rows[..., : self.c]), rows[..., self.c :])

        terms, hessians = self.factor.vmap(
            *self.for_rows(_WideRowModel, _WideRowModel.terms_and_hessians, axes, self.curvature)
        )
        first, second = jax.tree.map(blocks, hessians)
        return dataclasses.replace(self, gauss_newton=first, second_order=second), self._sums(terms, eliminated)

    def _hessian(self) -> _Blocks:
        assert self.gauss_newton
        if self.second_order is None:
            return self.gauss_newton
        return jax.tree.map(lambda a, b: a + self.curvature * b, self.gauss_newton, self.second_order)

    def hessian_times(self, x: Float[Array, "reduced"] | None, y: PerValue | None) -> Terms:
        reduced, coupling = self._hessian()
        product = 0 if x is None else (reduced * take(x, self.columns)[:, None]).sum(2)
        if y and self.e:
            product += self._by_group((coupling * self._per_row(y)[:, :, None]).sum(3))
        return Terms(self.columns, product)

    def coupling_times(self, x: Float[Array, "reduced"]) -> PerAxis:
        per_tile = self.factor.to_tiles(take(x, self.columns))
        return self._sums((self._hessian().coupling * per_tile[:, None, :, None]).sum(2), self.e)[1]

    def _whitened(self, root: PerValue | None) -> Float[Array, "tiles rows c e"]:
        assert self.gauss_newton and root
        return (self.gauss_newton.coupling[:, :, :, None] * self._per_row(root)[:, :, None]).sum(4)

    def reduced_blocks(self, root: PerValue | None) -> Float[Array, "groups c c"]:
        assert self.gauss_newton
        if not (root and self.e):
            return self.gauss_newton.reduced
        whitened = self._whitened(root)
        return self.gauss_newton.reduced - self._by_group(jnp.einsum("trie,trje->tij", whitened, whitened)[:, None])

    def coupling(self, root: PerValue | None, axis: int) -> Float[Array, "..."]:
        return jnp.moveaxis(self._whitened(root).reshape(*self.factor.valid.shape, -1), 2, axis)
