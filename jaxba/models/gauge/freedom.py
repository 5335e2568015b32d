"""Finds what holds a problem's gauge: fixed values, priors, measured depths and rigs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array
from jaxba.geometry import se3
from jaxba.models.gauge.restore import Marks, Parts, Pins
from jaxba.models.scene.priors import Grip
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import RowIndex, add_at, take
from jaxba.solver.factors.tiles import TiledFactor, TiledProblem, Values


def _grip(factor: TiledFactor) -> Grip:
    return getattr(factor.residual, "grip", Grip.NOTHING)


def with_places_shifted(problem: TiledProblem, offset: Float[Array, "3"]) -> TiledProblem:
    def shifted(factor: TiledFactor) -> TiledFactor:
        row = dataclasses.replace(factor.row, data=factor.row.data + offset[:, None, None])
        return dataclasses.replace(factor, row=row)

    return dataclasses.replace(
        problem, factors=tuple(shifted(f) if _grip(f) is Grip.PLACE else f for f in problem.factors)
    )


def follows_values(problem: TiledProblem) -> bool:
    """Whether what is pinned moves during the solve, as the subject of a prior does."""
    return any(_grip(factor) is Grip.PLACE for factor in problem.factors)


def _tile_index(factor: TiledFactor, slot: int) -> Array:
    index = factor.indices[slot]
    return index.index[:, 0] if isinstance(index, RowIndex) else factor.to_tiles(index)


def pins(problem: TiledProblem, values: Values, parts: Parts) -> Pins:
    poses, count = problem.variables["poses"], len(problem.variables["poses"])
    found = Pins(turns=None if poses.axes is None else jnp.ones(count, bool))
    if poses.fixed is not None:
        found = found.adding(
            places=Marks(jnp.arange(count), poses.fixed, se3.center(values["poses"])), turns=poses.fixed
        )

    for factor in problem.factors:
        grip, on_rig = _grip(factor), "rigs" in factor.names and not factor.prior
        if grip is Grip.NOTHING and not on_rig:
            continue
        index, active = _tile_index(factor, 0), factor.active()
        images = take(parts.point_images, index) if factor.names[0] == "points" else index

        def per_pose(rows: Bool[Array, "tiles rows"], images: Array = images) -> Bool[Array, "poses"]:
            return collectives.anywhere(add_at(count, images, rows.sum(1)) > 0)

        if on_rig:
            sensors = take(_sized_sensors(problem, parts), _tile_index(factor, factor.names.index("rigs")))
            found = found.adding(scales=per_pose(active & sensors[:, None]))
        if grip is Grip.PLACE:
            subjects = [take(values[name], _tile_index(factor, slot)) for slot, name in enumerate(factor.names)]
            places = jax.vmap(factor.residual)(*subjects, jnp.zeros((len(index), 3), subjects[0].dtype))
            found = found.adding(places=Marks(images, active[:, 0], places))
        elif grip is Grip.DIRECTION:
            found = found.adding(directions=Marks(images, active[:, 0], factor.row.data[3:, :, 0].T))
        elif grip is Grip.ORIENTATION:
            found = found.adding(turns=per_pose(active))
        elif grip is Grip.SCALE:
            measures = True if factor.prior else (factor.row.data[3::2] != 0).any(0)
            found = found.adding(scales=per_pose(active & measures))
    return found


def _sized_sensors(problem: TiledProblem, parts: Parts) -> Bool[Array, "sensors"]:
    """The sensors whose offsets cannot be rescaled: fixed ones, and all if several parts would each want a scale."""
    rigs = problem.variables["rigs"]
    several = (parts.observed_images & (parts.of_images == np.arange(len(parts.of_images)))).sum() > 1
    return (~rigs.unfixed().any(1) | several) & (rigs.values[..., 3] != 0).any(1)


def rig_scale(problem: TiledProblem, parts: Parts, scales: Float[Array, "parts"]) -> Float[Array, "sensors"]:
    """The factor on each sensor's offset: that of a part which uses it. If there are several, it is 1 in all."""
    factor = problem.factors[0]
    found = jnp.zeros(len(problem.variables["rigs"]), scales.dtype)
    if "rigs" in factor.names:
        per_tile = jnp.where(factor.active().any(1), take(parts.to_images(scales), _tile_index(factor, 0)), 0)
        found = found.at[_tile_index(factor, factor.names.index("rigs"))].max(per_tile)
    found, users = collectives.total((found, (found > 0).astype(found.dtype)))
    return jnp.where(users > 0, found / jnp.maximum(users, 1), 1)
