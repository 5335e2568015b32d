"""A problem in the form that the solver works on: every factor's rows in tiles, one array per number."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, PyTree

from jaxba.arrays import Array, pytree, static, where
from jaxba.geometry.losses import Loss
from jaxba.models.gauge import anchors
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import Layout, RowIndex, add_at, take
from jaxba.solver.factors.scalarize import Columns, map_rows, shared, to_array
from jaxba.solver.kernels import kernel_inputs, together
from jaxba.solver.problem import Factor, Problem, Variable, eliminated_name, is_semidefinite, with_values

Values = dict[str, Array]


@pytree
class Row:
    """What one row holds besides its variables."""

    data: PyTree
    parameters: PyTree
    weight: Float[Array, ""] | None
    information: Array | None
    loss: Loss
    trusted: Bool[Array, ""] | None = None

    @property
    def per_row(self) -> dict[str, Any]:
        """The fields that differ from row to row."""
        return {name: getattr(self, name) for name in ("data", "weight", "information", "trusted")}

    def call(self, function: Callable[..., Array], values: list[Array]) -> Float[Array, "m"]:
        result = function(*values, *(x for x in (self.data, self.parameters) if x is not None))
        return jnp.ravel(result).astype(values[0].dtype)  # a NumPy constant may have made it float64

    def inform(self, x: Float[Array, "m ..."]) -> Float[Array, "m ..."]:
        """Multiplies by the information matrix."""
        if self.information is None:
            return x
        matrix = self.information
        return (x.T * matrix[(None,) * (x.ndim - 1)]).T if matrix.ndim == 1 else (matrix + matrix.T) / 2 @ x

    def cost(self, squared: Float[Array, ""]) -> Float[Array, ""]:
        if self.trusted is None:
            robust = self.loss(squared)
        else:
            robust = jnp.where(self.trusted, squared, self.loss(jnp.where(self.trusted, 1, squared)))
        return (1 if self.weight is None else self.weight) * jnp.asarray(robust, squared.dtype) / 2


def tile_columns(per_tile: Float[Array, "tiles ..."]) -> Columns:
    return Columns(jnp.moveaxis(per_tile, 0, -1)[..., None], per_tile.shape[1:])


@pytree
class TiledFactor:
    """A factor whose per-row arrays end in the axes `[tiles, rows]`."""

    residual: Callable[..., Array] = static()
    depth: Callable[..., Array] | None = static()
    prior: bool = static()
    names: tuple[str, ...] = static()
    indices: tuple[Int[Array, "groups"] | RowIndex, ...]
    tile_groups: Int[Array, "tiles"] | None  # None if each tile is a group
    row: Row
    valid: Bool[Array, "tiles rows"]

    @property
    def row_index(self) -> RowIndex | None:
        return next((index for index in self.indices if isinstance(index, RowIndex)), None)

    def active(self) -> Bool[Array, "tiles rows"]:
        """The rows that can pull on their variables."""
        active, information = self.valid, self.row.information
        if self.row.weight is not None:
            active &= self.row.weight > 0
        return active if information is None else active & (information != 0).any(range(information.ndim - 2))

    def to_tiles(self, per_group: Array) -> Array:
        return per_group if self.tile_groups is None else take(per_group, self.tile_groups)

    def spread(self, table: Float[Array, "n ..."], index: Array) -> Columns:
        """The values of `table` that each row or tile reads."""
        if isinstance(index, RowIndex):
            return Columns([index.take(x) for x in jnp.unstack(table.reshape(len(table), -1), axis=1)], table.shape[1:])
        return tile_columns(take(table, self.to_tiles(index)))

    def gather(self, values: Values) -> list[Columns]:
        return [self.spread(values[name], index) for name, index in zip(self.names, self.indices)]

    def map(
        self, function: Callable[..., Array], *arguments: Any, differentiable: bool
    ) -> list[Float[Array, "tiles rows"]]:
        """Evaluates `function(row, *arguments)` on all rows in one kernel, where the arguments hold `Columns`.

        Returns an array for each entry of its output, which is zero on masked rows and padding.
        """

        def kernel(valid: Array, arguments: Any) -> list[Array]:
            # Otherwise XLA shares terms between kernels and hoists them out of loops, at the price of storing each one.
            arguments = lax.optimization_barrier(arguments)
            if differentiable:
                leaves, structure = jax.tree.flatten(arguments, lambda x: isinstance(x, Columns))
                spread = kernel_inputs(valid, [[] if x.is_large else x.entries() for x in leaves])
                leaves = [x if x.is_large else Columns(entries, x.shape) for x, entries in zip(leaves, spread)]
                arguments = jax.tree.unflatten(structure, leaves)
            entries = map_rows(function, *arguments, differentiable=differentiable).ravel()
            distinct = list(dict.fromkeys(entries))
            arrays = dict(zip(distinct, together([jnp.where(valid, to_array(x), 0) for x in distinct])))
            return [arrays[entry] for entry in entries]

        per_row = jax.tree.map(lambda x: Columns(x, x.shape[:-2]), self.row.per_row)
        parameters, loss = jax.tree.map(shared, (self.row.parameters, self.row.loss))
        row = Row(parameters=parameters, loss=loss, **per_row)
        return (jax.checkpoint(kernel) if differentiable else kernel)(self.valid, (row, *arguments))


@pytree
class TiledProblem:
    variables: dict[str, Variable]
    factors: tuple[TiledFactor, ...]
    well_formed: Bool[Array, ""]  # indices are in range, and no weight is negative
    redundant: dict[str, Bool[Array, "n dof"]] | None = None  # axes that would use up a free gauge if held
    differentiable: bool = static(default=False)
    # `guess(problem, solve_linear)` gives other starting values, which the loop takes if their cost is lower.
    guess: Callable[..., Values] | None = static(default=None)

    @property
    def eliminated(self) -> str | None:
        name = eliminated_name(self.variables)
        return name if name and self.variables[name].width else None

    @property
    def values(self) -> Values:
        return {name: variable.values for name, variable in self.variables.items()}

    def observed(self) -> dict[str, Bool[Array, "n"]]:
        """The values that some active row reads."""
        observed = {name: jnp.zeros(len(variable), bool) for name, variable in self.variables.items()}
        for factor in self.factors:
            active = factor.active()
            for name, index in zip(factor.names, factor.indices):
                if isinstance(index, RowIndex):
                    observed[name] |= index.max(active.astype(np.int32)) > 0
                else:
                    observed[name] |= (
                        add_at(len(observed[name]), factor.to_tiles(index), active.any(1).astype(np.int32)) > 0
                    )
        return {name: x if self.variables[name].eliminate else collectives.anywhere(x) for name, x in observed.items()}

    def restricted_to(self, observed: dict[str, Bool[Array, "n"]]) -> "TiledProblem":
        """Masks the rows, all of weight zero, that read an unobserved value, since that may hold anything."""
        factors = []
        for factor in self.factors:
            valid = factor.valid
            if factor.row.weight is not None or factor.row.information is not None:
                for name, index in zip(factor.names, factor.indices):
                    by_row = isinstance(index, RowIndex)
                    valid &= (
                        index.take(observed[name]) if by_row else take(observed[name], factor.to_tiles(index))[:, None]
                    )
            factors.append(dataclasses.replace(factor, valid=valid))
        return dataclasses.replace(self, factors=tuple(factors))

    def rounded_up(self) -> "TiledProblem":
        """With unobserved eliminated values added. XLA leaves many loops of an odd length unvectorised on a CPU."""
        name, indices = eliminated_name(self.variables), [factor.row_index for factor in self.factors]
        if not name or len(self.variables[name]) < 1024 or any(index.by_block for index in indices if index):
            return self
        count = -(-len(self.variables[name]) // 128) * 128

        def padded(x: Array) -> Array:  # an anchor of -1 is none
            return jnp.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1), constant_values=-(x.dtype.kind == "i"))

        def recounted(factor: TiledFactor) -> TiledFactor:
            indices = (dataclasses.replace(x, count=count) if isinstance(x, RowIndex) else x for x in factor.indices)
            return dataclasses.replace(factor, indices=tuple(indices))

        variables = self.variables | {name: jax.tree.map(padded, self.variables[name])}
        return dataclasses.replace(self, variables=variables, factors=tuple(map(recounted, self.factors)))

    def with_gauge_held(self) -> "TiledProblem":
        variables = dict(self.variables)
        for name, axes in (self.redundant or {}).items():
            variable = variables[name]
            variables[name] = dataclasses.replace(variable, fixed=axes | ~variable.spread_axes(variable.unfixed()))
        return dataclasses.replace(self, variables=variables)

    def with_values(self, values: Values) -> "TiledProblem":
        return dataclasses.replace(self, variables=with_values(self.variables, values))

    def for_derivatives(self) -> "TiledProblem":
        return dataclasses.replace(self, differentiable=True)

    def retract_separately(self, values: Values, steps: Values) -> Values:
        """Moves each value by its step, `[n, width]`."""
        return {name: jax.vmap(v.retract_one)(values[name], steps[name]) for name, v in self.variables.items()}

    def retract(
        self, values: Values, steps: Values, straight: anchors.Straight | None, perspective: Array | None
    ) -> Values:
        """The same to first order, but anchored points follow their poses, which then move along screws."""
        name = self.eliminated
        if not name or not straight or not (anchored := self.variables[name].anchors):
            return self.retract_separately(values, steps)
        host, points = self.variables[anchored.variable], self.variables[name]
        pose_steps = host.spread_axes(steps[anchored.variable])
        moved = self.retract_separately(
            values, steps | {anchored.variable: host.select_axes(anchors.screwed(pose_steps))}
        )
        poses = values[anchored.variable], moved[anchored.variable], pose_steps
        followed = anchors.follow(values[name], steps[name], *poses, anchored, straight, perspective)
        return moved | {name: where(points.unfixed().any(1), followed, values[name])}


def tile(problem: Problem, layouts: tuple[Layout | None, ...], loss: Loss) -> TiledProblem:
    tiled = [
        _tile_factor(factor, problem.variables, layout, factor.loss or loss)
        for factor, layout in zip(problem.factors, layouts)
        if math.prod(factor.row_shape)
    ]
    well_formed = jnp.all(jnp.array([is_sound for _, is_sound in tiled], bool))
    return TiledProblem(problem.variables, tuple(factor for factor, _ in tiled), well_formed)


def _tile_factor(
    factor: Factor, variables: dict[str, Variable], layout: Layout | None, loss: Loss
) -> tuple[TiledFactor, Bool[Array, ""]]:
    def tiled(x: Array) -> Array:
        if layout and 1 < math.prod(x.shape[1:]) <= 9:  # a few gathers are faster than one and a transposition
            columns = jnp.unstack(jnp.reshape(x, (len(x), -1)), axis=1)
            return jnp.stack([tiled(column) for column in columns]).reshape(*x.shape[1:], *layout.rows.shape)
        x = take(x, jnp.maximum(layout.rows, 0)) if layout else x if factor.grid else x[:, None]
        return jnp.moveaxis(x, (0, 1), (-2, -1))

    valid = tiled(jnp.ones(factor.row_shape, bool) if factor.mask is None else factor.mask)
    sound = jnp.ones_like(valid)
    if layout:
        valid &= layout.rows >= 0
        sound = tiled(factor.groups) == layout.groups[:, None]  # fails for a bad group, or another graph's plan

    indices: list[Array] = []
    for slot in factor.slots:
        variable, index = variables[slot.variable], jnp.asarray(slot.index)
        by_row = variable.eliminate and not factor.grid
        count = len(variable) // (valid.shape[1] if variable.eliminate and factor.grid else 1)
        index = tiled(index) if by_row else index
        in_range = (index >= 0) & (index < count)
        sound &= in_range if by_row else (take(in_range, layout.groups) if layout else in_range)[:, None]
        index = jnp.clip(index, 0, count - 1).astype(np.int32)
        indices.append(RowIndex(index, len(variable), valid.shape[1]) if variable.eliminate else index)

    per_row = factor.data, factor.weights, factor.information, factor.trusted
    data, weights, information, trusted = jax.tree.map(tiled, per_row)
    if weights is not None:
        sound &= weights >= 0
    if information is not None:
        sound &= is_semidefinite(information, 2)
    names = tuple(slot.variable for slot in factor.slots)
    row = Row(data, factor.parameters, weights, information, loss, trusted)
    tile_groups = layout.groups if layout else None
    return (
        TiledFactor(factor.residual, factor.depth, factor.prior, names, tuple(indices), tile_groups, row, valid),
        where(valid, sound, True).all(),
    )
