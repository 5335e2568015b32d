"""The connected parts of a problem, each of which has a gauge of its own. Indices and masks may be traced."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, add_at, max_at, namespace, positive, pytree, repeat, repeat_while, take, where
from jaxba.solver.devices import collectives
from jaxba.solver.problem import Factor, Problem
from jaxba.solver.rows import Reader, readers


def largest_over_rows(
    problem: Problem, name: str, poses: str, key: Callable[[Reader, Reader], Array]
) -> Int[Array, "n"]:
    """For each value of `name`, the largest `key(its reader, the poses' reader)` of the rows that read both, or -1."""
    xp = namespace(problem)
    found = xp.full(len(problem.variables[name]), -1, np.int32)
    for factor in problem.factors:
        own, of_poses = ([x for x in readers(problem, factor) if x.name == each] for each in (name, poses))
        for reader in own if of_poses else ():
            found = xp.maximum(found, reader.largest(xp.where(factor.active(), key(reader, of_poses[0]), -1)))
    return found


def observers(problem: Problem, name: str, poses: str, labels: Int[Array, "poses"]) -> Int[Array, "n"]:
    """For each value of `name`, the largest label of the poses that share a row with it, or -1."""
    return largest_over_rows(problem, name, poses, lambda _, reader: reader.read(labels))


def largest_read(problem: Problem, factor: Factor, tables: dict[str, Int[Array, "n"]]) -> Int[Array, "*rows"]:
    """The largest entry that each row reads of these variables' tables, or -1 if it is not active."""
    entries = [reader.read(tables[reader.name]) for reader in readers(problem, factor) if reader.name in tables]
    xp = namespace(problem)
    return xp.where(factor.active(), functools.reduce(xp.maximum, entries) if entries else -1, -1)


def components(problem: Problem, poses: str, observed: Bool[Array, "poses"], *points: str) -> Int[Array, "poses"]:
    """Labels each pose with the last one of its part. Two are joined by a row, or by a point that they share."""
    xp, count = namespace(observed), len(observed)

    def merge(carry: Any) -> Any:
        labels = parents = carry[0]
        roots = {poses: labels} | {name: observers(problem, name, poses, labels) for name in points}
        for factor in problem.factors:
            reached = largest_read(problem, factor, roots)
            for reader in (x for x in readers(problem, factor) if x.name in roots and not x.eliminated):
                own = roots[reader.name]
                largest = xp.where(own >= 0, reader.largest(reached), -1)
                parents = xp.maximum(parents, max_at(count, xp.maximum(own, 0), largest))
        merged = repeat(count.bit_length(), lambda x: take(x, x), parents)
        several = merged.min(where=observed, initial=count) < merged.max(where=observed, initial=-1)
        return merged, several & (merged != labels).any()

    return repeat_while(lambda carry: carry[1], merge, (xp.arange(count, dtype=np.int32), True))[0]


@pytree
class Parts:
    """An array with an entry for each part is as long as the cameras, and a part has the place of its label."""

    labels: Int[Array, "cameras"]
    observed: Bool[Array, "cameras"]
    cameras: dict[str, Int[Array, "n"]]  # for each value that a similarity moves, a camera of its part, or -1

    @property
    def leads(self) -> Bool[Array, "cameras"]:
        """One camera of each part."""
        return self.observed & (self.labels == np.arange(len(self.labels)))

    def total(self, per_camera: Float[Array, "cameras ..."]) -> Float[Array, "parts ..."]:
        return add_at(len(self.labels), self.labels, where(self.observed, per_camera, 0))

    def total_of(self, cameras: Int[Array, "*n"], x: Float[Array, "..."]) -> Float[Array, "parts ..."]:
        """Sums what belongs to these cameras, where -1 is none. Summing by camera first keeps float32 from drifting."""
        per_camera = add_at(len(self.labels), cameras.clip(0), where(cameras >= 0, x, 0))
        return self.total(collectives.total(per_camera))

    def mean(self, weights: Float[Array, "cameras"], x: Float[Array, "cameras ..."]) -> Float[Array, "parts ..."]:
        total = self.total(namespace(x).concatenate([weights[:, None], weights[:, None] * x.reshape(len(x), -1)], 1))
        return (total[:, 1:] / positive(total[:, :1])).reshape(x.shape)

    def to_cameras(self, per_part: Array) -> Array:
        return take(per_part, self.labels)

    def at(self, cameras: Int[Array, "*n"], per_part: Array) -> Array:
        return take(self.to_cameras(per_part), cameras.clip(0))
