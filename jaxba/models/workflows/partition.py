"""Takes parts out of a problem on the host: any chosen rows, or some of its points with all of their rows."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxba.arrays import Array
from jaxba.solver.problem import Problem, Slot
from jaxba.solver.rows import readers

# The indices of a part: of values under a variable's name, and under ("rows", n) and ("groups", n) for factor n.
Indices = dict[Any, Int[Array, "n"]]

# A sample has about this many observations of each image at least, or else all of them.
_FEWEST_SAMPLED = 60


def extracted(problem: Problem, needs: Indices) -> Problem:
    """For factors that are lists, and rows that are active."""

    def renumbered(index: Array, key: Any, count: int) -> Array:
        numbers = np.zeros(count, np.int32)
        numbers[needs[key]] = np.arange(len(needs[key]))
        # An index that is out of range stays so, to be refused.
        return np.where((index >= 0) & (index < count), numbers.take(index, mode="clip"), -1).astype(np.int32)

    factors = []
    for number, factor in enumerate(problem.factors):
        rows, slots = needs["rows", number], []
        per_row = jax.tree.map(lambda x, rows=rows: x.take(rows, 0), factor.per_row)
        per_row["mask"] = None
        if factor.groups is not None:
            per_row["groups"] = renumbered(per_row["groups"], ("groups", number), problem.group_count(factor))
        for x in readers(problem, factor):
            entries = rows if x.groups is None else needs["groups", number]
            slots.append(Slot(x.name, renumbered(x.index[entries], x.name, x.size)))
        factors.append(dataclasses.replace(factor, slots=tuple(slots), **per_row))
    variables = {name: jax.tree.map(lambda x, name=name: x[needs[name]], v) for name, v in problem.variables.items()}
    return Problem(variables, tuple(factors))


def with_points(problem: Problem, chosen: Bool[Array, "points"]) -> Problem:
    """These eliminated values and their rows. All other variables stay whole, as do the factors that read none."""
    needs: Indices = {name: np.arange(len(v)) for name, v in problem.variables.items() if not v.eliminate}
    needs[problem.eliminated] = np.flatnonzero(chosen)
    for number, factor in enumerate(problem.factors):
        slot = problem.eliminated_slot(factor)
        needs["rows", number] = np.flatnonzero(factor.active() & (not slot or _read(chosen, slot.index)))
        if factor.groups is not None:
            needs["groups", number] = np.arange(problem.group_count(factor))
    return extracted(problem, needs)


def _read(table: Array, index: Int[Array, "rows"]) -> Array:
    """In pieces, since NumPy first copies an index to eight bytes an entry."""
    return np.concatenate([table.take(x, mode="clip") for x in np.array_split(index, 1 + len(index) // 2**16)])


def _counts(problem: Problem, index: Int[Array, "rows"], size: int) -> Int[Array, "size"]:
    """How many active rows of the first factor have each value of the index."""
    counts = np.zeros(size, np.int32)
    np.add.at(counts, index[problem.factors[0].active()], np.int32(1))
    return counts


def regions_of(problem: Problem, count: int) -> list[slice]:
    """Ranges of the eliminated values that have about equally many rows of the first factor. None is empty."""
    factor, size = problem.factors[0], len(problem.variables[str(problem.eliminated)])
    observed = np.count_nonzero(_counts(problem, factor.groups, problem.group_count(factor)))
    if not 1 <= count <= observed:
        raise ValueError(f"regions must be from 1 to the {observed} observed images, got {count}")
    ends = np.cumsum(_counts(problem, problem.eliminated_slot(factor).index, size))  # type: ignore[union-attr]
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) // count, "right")
    cuts = np.unique(cuts[cuts > np.argmax(ends > 0)])
    cuts = cuts[np.unique(ends[cuts - 1], return_index=True)[1]]
    return list(itertools.starmap(slice, itertools.pairwise([0, *cuts, size])))


def sample_of(problem: Problem, share: float) -> Problem:
    """About this share of the points, at random, with weights that make up for the others.

    Those of an image with few observations are likelier to be taken. Those with a prior are sure to be, and so are
    the fixed ones if they are few.
    """
    (factor, *others), points = problem.factors, problem.variables[str(problem.eliminated)]
    index = problem.eliminated_slot(factor).index  # type: ignore[union-attr]
    wanted = _FEWEST_SAMPLED / np.maximum(_counts(problem, factor.groups, problem.group_count(factor)), _FEWEST_SAMPLED)
    scarce, chance = factor.active() & _read(wanted > share, factor.groups), np.full(len(points), share, np.float32)
    np.maximum.at(chance, index[scarce], wanted.astype(np.float32)[factor.groups[scarce]])  # type: ignore[index]
    for other in others:
        if slot := problem.eliminated_slot(other):
            chance[slot.index[other.active()]] = 1
    if points.fixed is not None and points.fixed.mean() < share / 2:
        chance[points.fixed] = 1
    chosen = np.random.default_rng(0).random(len(points), np.float32) < chance
    sample = with_points(problem, chosen)
    factor, *others = sample.factors
    weights = 1 / chance[chosen][sample.eliminated_slot(factor).index]  # type: ignore[union-attr]
    factor = dataclasses.replace(factor, weights=weights if factor.weights is None else weights * factor.weights)
    return Problem(sample.variables, (factor, *others))
