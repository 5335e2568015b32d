"""Narrow factors, such as reprojection errors, whose Jacobians are never stored.

Each pass recomputes what it needs from the gathered values, which is faster than reading it from memory. A long pass
takes its tiles a chunk at a time, so what it computes per row never exists for all rows.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Float, Int

from jaxba.arrays import IN_BOUNDS, Array, PerAxis, add_at, pytree, take
from jaxba.solver.backend.fusion import stacked, tile_sums, together, unfused
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.factors.linearized import LinearizedFactor, PerGroup, PerValue, Sums, Terms, lower_triangle
from jaxba.solver.factors.row_model import RowModel, upper_root
from jaxba.solver.factors.scalarize import Columns

Rows = list[Float[Array, "tiles rows"]]


def _reduced_product(model: RowModel, x: Array | None, y: Array | None, curvature: Array | None) -> Float[Array, "c"]:
    zero_x, zero_y = jnp.split(model.zero, [model.reduced_size])
    step = jnp.concatenate([zero_x if x is None else x, zero_y if y is None else y])
    return model.hessian_times(step, curvature)[: len(zero_x)]


def _eliminated_product(model: RowModel, x: Float[Array, "c"], curvature: Array | None) -> Float[Array, "e"]:
    return model.hessian_times(jnp.concatenate([x, model.zero[len(x) :]]), curvature)[len(x) :]


def _block_root(model: RowModel, middle: Float[Array, "M+1 M"]) -> Float[Array, "M c"]:
    return model.block_root(upper_root(middle))


def _block_triangle(model: RowModel, weight: Float[Array, "M M"]) -> Float[Array, "c*(c+1)/2"]:
    factor = model.block_root(jnp.triu(weight))
    return (factor.T @ factor)[np.tril_indices(model.reduced_size)]


def symmetric(triangles: Float[Array, "n c*(c+1)/2"], size: int) -> Float[Array, "n c c"]:
    pairs = lower_triangle(size)
    return triangles[:, np.array([[pairs.index((max(i, j), min(i, j))) for j in range(size)] for i in range(size)])]


@pytree
class RecomputedFactor(LinearizedFactor):
    def _map(self, method: Callable[..., Any], *arguments: Any) -> Rows:
        return self.factor.map(*self.for_rows(RowModel, method, *arguments), differentiable=self.differentiable)

    def _sum(self, terms: Callable[[Self], tuple[Array | None, Rows]], eliminated: int) -> tuple[Any, PerAxis]:
        """`terms` gives any sums for each tile, `[tiles, k]`, and the numbers to be added up by eliminated value.

        The results are the group of each tile beside its sums, and the sums by eliminated value.
        """
        factor = self.factor
        totals = self.row_index.zeros(eliminated, self.values[0].dtype) if eliminated else []

        def add(chunk: Self, totals: list[Array]) -> tuple[Array | None, list[Array]]:
            sums, by_value = terms(chunk)
            return sums, chunk.row_index.add(totals, by_value) if by_value else []

        if factor.chunk and not self.differentiable:  # the derivative of each chunk would be as large as the whole's

            @jax.jit  # so that it is traced once
            def add_chunk(number: Array, totals: list[Array]) -> Any:
                chunk = self._chunk(number)
                return chunk.factor.tile_groups, *add(chunk, totals)

            def step(number: Array, carry: Any) -> Any:
                tile_groups, sums, totals = add_chunk(number, carry[1])
                return None if sums is None else carry[0].at[tile_groups].add(sums, **IN_BOUNDS), totals

            like = add_chunk.eval_shape(np.int32(0), totals)[1]
            start = like and jnp.zeros((len(self.columns), like.shape[1]), like.dtype)
            groups, (sums, totals) = None, factor.over_chunks(step, (start, totals))
        else:
            groups, (sums, totals) = factor.tile_groups, add(self, totals)
        return None if sums is None else (groups, sums), self.row_index.columns(totals, eliminated) if totals else []

    def _by_group(
        self, groups: Int[Array, "*tiles"] | None, sums: Float[Array, "*tiles k"]
    ) -> Float[Array, "groups k"]:
        return sums if groups is None else add_at(len(self.columns), groups, sums)

    def _terms(self, groups: Int[Array, "*tiles"] | None, sums: Float[Array, "*tiles k"]) -> Terms:
        """To sum by group first takes more kernels, but keeps the tiles from queueing for a value that all share."""
        fewest = min(len(variable) for variable in self.variables if variable.width and not variable.eliminate)
        if groups is not None and groups.size <= tuning().tiles_per_value * fewest:
            return Terms(take(self.columns, groups.ravel()), sums.reshape(groups.size, -1))
        return Terms(self.columns, self._by_group(groups, sums))

    def _chunk(self, number: Int[Array, ""]) -> Self:
        values = jax.tree.map(lambda x: self.factor.cut(x, number), self.values)
        if self.factor.valid.shape[1] == 1:  # a kernel that slices along the axis that it runs over is not vectorised
            values = unfused(values)
        return dataclasses.replace(self, factor=self.factor.chunk_at(number), values=values)

    def sum(self, method: Callable[..., Array], *arguments: Any, eliminated: int) -> Sums:
        def terms(chunk: Self) -> tuple[Array | None, Rows]:
            rows = chunk._map(method, *arguments)
            by_group, by_value = rows[: len(rows) - eliminated], rows[len(rows) - eliminated :]
            return jnp.stack(tile_sums(by_group), -1) if by_group else None, by_value

        by_tile, by_value = self._sum(terms, eliminated)
        return by_tile and self._terms(*by_tile), by_value

    def first_terms(self, axes: Partial | None, eliminated: int) -> tuple[Self, Sums]:
        return self, self.sum(RowModel.first_terms, axes, self.curvature, eliminated=eliminated)

    def hessian_times(self, x: Float[Array, "reduced"] | None, y: PerValue | None) -> Terms:
        by_group = None if x is None else PerGroup(x)
        return self.sum(_reduced_product, by_group, y, self.curvature, eliminated=0)[0]

    def coupling_times(self, x: Float[Array, "reduced"]) -> PerAxis:
        return self.sum(_eliminated_product, PerGroup(x), self.curvature, eliminated=self.e)[1]

    def reduced_blocks(self, root: PerValue | None) -> Float[Array, "groups c c"]:
        def triangles(chunk: Self) -> tuple[Array, Rows]:
            """XLA would store the gathered roots, and U has fewer numbers."""
            weight = together(chunk._map(RowModel.block_weight, root))
            products = chunk._map(_block_triangle, Columns(weight, (math.isqrt(len(weight)),) * 2))
            return jnp.stack(tile_sums(products), -1), []

        def squares(chunk: Self) -> tuple[Array, Rows]:
            """In one kernel with N, each square root would get a kernel of its own that computes J again."""
            middle = chunk._map(RowModel.block_middle, root)
            size = math.isqrt(len(middle))
            roots = chunk._map(_block_root, Columns(middle, (size + 1, size)))
            tall = jnp.stack([jnp.concatenate(roots[i :: self.c], 1) for i in range(self.c)], 1)
            return (tall @ tall.mT).reshape(len(tall), -1), []

        if not tuning().fuses_rows:
            return self._by_group(*self._sum(squares, 0)[0]).reshape(-1, self.c, self.c)
        return symmetric(self._by_group(*self._sum(triangles, 0)[0]), self.c)

    def coupling(self, root: PerValue | None, axis: int) -> Float[Array, "..."]:
        if self.factor.chunks is None or self.differentiable:
            return stacked(self._map(RowModel.coupling, root), axis)

        def store(number: Array, whole: Array) -> Array:
            part = jnp.stack(self._chunk(number)._map(RowModel.coupling, root), axis)
            return lax.dynamic_update_slice_in_dim(whole, part, self.factor.start(number), int(axis == 0))

        shape = np.insert(self.factor.valid.shape, axis, self.c * self.e)
        return self.factor.over_chunks(store, jnp.zeros(shape, self.values[0].dtype))
