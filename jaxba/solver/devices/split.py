"""Deals a problem out to several devices: each gets every d-th eliminated value, and the rows that read those.

A factor without groups or a grid is taken to be small. All devices get it, and each row counts on one of them.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from jaxba.arrays import Array, look_up, namespace, pytree, static
from jaxba.solver.devices.collectives import AXIS
from jaxba.solver.factors.layout import Layout, arrange
from jaxba.solver.linear.sparse.clusters import Clusters
from jaxba.solver.linear.sparse.structure import CoupledRows, Structure, coupled_rows
from jaxba.solver.problem import Factor, Problem, Slot, Variable

Devices = int | Sequence[Any]


@pytree
class Shares:
    """One array for each device, along the first axis. Inside `on_devices` it is that device's array."""

    stacked: Array


def _is_shares(x: Any) -> bool:
    return isinstance(x, Shares)


def _shares(tree: Any) -> Any:
    return jax.tree.map(Shares, tree)


def _share_of(device: int, tree: Any) -> Any:
    return jax.tree.map(lambda x: x.stacked[device] if _is_shares(x) else x, tree, is_leaf=_is_shares)


def mesh_of(devices: Devices) -> Mesh:
    if isinstance(devices, int | np.integer):
        if not 1 <= devices <= jax.device_count():
            raise ValueError(f"{devices} devices were asked for, and JAX has {jax.device_count()}")
        devices = jax.devices()[:devices]
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else []
    if not listed or not all(isinstance(x, jax.Device) for x in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"devices must be a count, or a list of different ones from jax.devices(); got {devices!r}")
    return Mesh(np.array(devices), (AXIS,))


@pytree
class Split:
    """Value j of each block of `run` eliminated values goes to device j mod d. Without a grid there is one block."""

    rows: tuple[Int[Array, "devices rows"] | None, ...]  # of each grouped factor, or -1 for padding
    run: int = static()
    mesh: Mesh = static()

    @classmethod
    def of(cls, problem: Problem, mesh: Mesh) -> "Split":
        if not problem.eliminated or not len(problem.variables[problem.eliminated]):
            raise ValueError("only a problem with points can be split over devices, and a pose graph cannot")
        slots = [(factor, problem.eliminated_slot(factor)) for factor in problem.factors]
        runs = {factor.row_shape[1] for factor, slot in slots if slot and factor.grid}
        if len(runs) > 1:
            raise ValueError("grids of different widths cannot be split over devices")
        run = max(runs, default=len(problem.variables[problem.eliminated]))

        def rows(index: Array) -> Array:
            owners = (np.asarray(index) % run % mesh.size).astype(np.uint16)
            order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=mesh.size)
            table = np.full((mesh.size, counts.max()), -1, np.int32)
            table[np.arange(counts.max()) < counts[:, None]] = order
            return table

        grouped = (slot if factor.groups is not None and factor.groups.size else None for factor, slot in slots)
        return cls(tuple(slot and rows(slot.index) for slot in grouped), run, mesh)

    def layouts(self, problem: Problem, whole: Sequence[Layout | None]) -> tuple[Layout | None, ...]:
        """`whole`, with each device's own layout for the factors that are dealt out."""

        def stacked(factor: Factor, rows: Array) -> Layout:
            groups, count = np.asarray(factor.groups), problem.group_count(factor)
            each = [arrange(look_up(groups, own), count) for own in rows]
            return jax.tree.map(lambda *x: Shares(np.stack(x)), *each)

        parts = zip(problem.factors, self.rows, whole)
        return tuple(layout if rows is None else stacked(factor, rows) for factor, rows, layout in parts)

    def coupled_rows(self, problem: Problem, layouts: Sequence[Layout | None]) -> CoupledRows:
        """Those of each device, one after another. `place_count` is that of one device."""

        def graph_only(factor: Factor) -> Factor:
            slots, groups = jax.device_get((factor.slots, factor.groups))
            return Factor(factor.residual, slots, mask=np.ones(factor.row_shape, bool), groups=groups, grid=factor.grid)

        def blank(v: Variable) -> Variable:
            return Variable(np.broadcast_to(np.False_, v.values.shape), v.manifold, None, v.eliminate, v.axes)

        variables = {name: blank(variable) for name, variable in problem.variables.items()}
        graph = Problem(variables, tuple(map(graph_only, problem.factors)))
        dealt, count = (self.problem(graph), layouts), self.mesh.size
        each = [coupled_rows(*_share_of(device, dealt)) for device in range(count)]
        joined = [(x.groups, x.values * count + i, x.places + i * x.place_count) for i, x in enumerate(each)]
        return CoupledRows._make([*np.concatenate(joined, 1), each[0].place_count])

    def structure(self, whole: Structure, size: int) -> Structure:
        """Leaves each device its own columns of the clusters. Each has `size` places."""
        devices = np.arange(self.mesh.size, dtype=np.int32)[:, None, None]

        def dealt(clusters: Any) -> Clusters:
            foreign = clusters.rows.max(1) // size != devices
            columns = np.argsort(foreign, stable=True)[:, :, None, : (~foreign).sum(2).max()]
            rows = np.take_along_axis(clusters.rows[None], columns, 3)
            return Clusters(clusters.groups, Shares(np.where(rows // size == devices[..., None], rows % size, -1)))

        repeats = Shares(np.where(whole.repeats // size == devices, whole.repeats % size, size))
        return dataclasses.replace(whole, clusters=tuple(map(dealt, whole.clusters)), repeats=repeats)

    def _columns(self, x: Array) -> Array:
        """`[n, run, ...]` to `[devices, n, run / devices, ...]`, padded with zeros."""
        xp, count = namespace(x), self.mesh.size
        padded = xp.pad(x, [(0, 0), (0, -self.run % count)] + [(0, 0)] * (x.ndim - 2))
        return xp.moveaxis(padded.reshape(len(x), -1, count, *x.shape[2:]), 2, 0)

    def deal(self, per_value: Array) -> Shares:
        shape = per_value.shape[1:]
        return Shares(self._columns(per_value.reshape(-1, self.run, *shape)).reshape(self.mesh.size, -1, *shape))

    def collect(self, own: Array) -> Array:
        """Undoes `deal`, from inside `on_devices`."""
        blocks = own.reshape(-1, math.ceil(self.run / self.mesh.size), *own.shape[1:])
        whole = lax.all_gather(blocks, AXIS, axis=2).reshape(len(blocks), -1, *own.shape[1:])
        return whole[:, : self.run].reshape(-1, *own.shape[1:])

    def problem(self, problem: Problem) -> Problem:
        name = str(problem.eliminated)
        factors = (self._factor(problem, factor, rows) for factor, rows in zip(problem.factors, self.rows))
        return Problem(problem.variables | {name: jax.tree.map(self.deal, problem.variables[name])}, tuple(factors))

    def _factor(self, problem: Problem, factor: Factor, rows: Array | None) -> Factor:
        xp, slot, count = namespace(factor, rows), problem.eliminated_slot(factor), self.mesh.size
        devices = np.arange(count, dtype=np.int32)[:, None]
        mask = factor.unmasked()
        if not slot:
            first = (devices == 0).reshape(count, *[1] * mask.ndim)
            return dataclasses.replace(factor, mask=Shares(first & mask[None]))
        per_row = factor.per_row | {"mask": mask}
        if factor.grid:
            return dataclasses.replace(factor, **_shares(jax.tree.map(self._columns, per_row)))

        index = slot.index[None] if rows is None else look_up(slot.index, rows)
        block, column = xp.divmod(index, self.run)
        in_range = (index >= 0) & (index < len(problem.variables[slot.variable]))
        owned = column % count == devices
        # A row that reads another device's value, as with the plan of another graph, gets an index that is refused.
        local = xp.where(in_range & owned, block * math.ceil(self.run / count) + column // count, -1)
        slots = tuple(Slot(each.variable, Shares(local)) if each is slot else each for each in factor.slots)
        if rows is None:
            return dataclasses.replace(factor, slots=slots, mask=Shares(owned & mask[None]))
        taken = jax.tree.map(lambda x: look_up(x, rows), per_row)
        taken["mask"] &= rows >= 0
        return dataclasses.replace(factor, slots=slots, **_shares(taken))

    def placed(self, tree: Any) -> Any:
        """Sends each device its own share of the host's arrays, and no more."""
        sharding = NamedSharding(self.mesh, PartitionSpec(AXIS))

        def place(x: Any) -> Any:
            if not _is_shares(x):
                return x
            return Shares(jax.make_array_from_callback(x.stacked.shape, sharding, x.stacked.__getitem__))

        return jax.tree.map(place, tree, is_leaf=_is_shares)

    def on_devices(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs `function` on each device's share of the arguments. All must return the same."""

        def own(*arguments: Any) -> Any:
            return function(*_share_of(0, arguments))

        specs = jax.tree.map(lambda x: PartitionSpec(*[AXIS] * _is_shares(x)), arguments, is_leaf=_is_shares)
        sharded = jax.shard_map(own, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
        return sharded(*arguments)
