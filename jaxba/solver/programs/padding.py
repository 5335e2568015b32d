"""Brings a problem on the host to the form and the sizes that a stored program takes."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxba.arrays import Array, Values, grown, is_float
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.problem import Factor, Problem, Slot, Variable
from jaxba.solver.programs.capacities import RUNGS, Capacities, Room


def as_list(problem: Problem, factor: Factor) -> Factor:
    """A grid, as its unmasked rows in groups."""
    if not factor.grid:
        return factor
    (groups, columns), run = np.nonzero(factor.unmasked()), factor.row_shape[1]
    shared = problem.eliminated_slot(factor)
    slots = tuple(Slot(x.variable, x.index[groups] * run + columns) if x is shared else x for x in factor.slots)
    rows = jax.tree.map(lambda x: x[groups, columns], factor.per_row)
    rows["groups"] = groups.astype(np.int32) if factor.slots != (shared,) else None
    return dataclasses.replace(factor, slots=slots, grid=False, **rows)


def merged(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
    """Factors that differ in nothing but their rows become one, so that a growing list of priors keeps its program."""
    alike: dict[Any, list[Factor]] = {}
    for factor in factors:
        kind: Any = factor
        if len(factors) > 1 and factor.groups is None and not factor.grid and not factor.initializer:
            factor = dataclasses.replace(factor, mask=factor.unmasked())
            shapes = tuple(x.shape[1:] for x in jax.tree.leaves(factor.per_row))
            shared = map(np.asarray, jax.tree.leaves((factor.parameters, factor.loss)))
            kind = jax.tree.structure(factor), shapes, tuple((x.shape, x.dtype, x.tobytes()) for x in shared)
        alike.setdefault(kind, []).append(factor)

    def joined(first: Factor, *others: Factor) -> Factor:
        rows = [factor.per_row | {"slots": factor.slots} for factor in (first, *others)]
        return dataclasses.replace(first, **jax.tree.map(lambda *x: np.concatenate(x), *rows)) if others else first

    return tuple(joined(*each) for each in alike.values())


def simplified(problem: Problem) -> Problem:
    """The same cost, in as few kinds of factor as it can take. On a CPU, tracks become a list of observations."""

    def listed(factor: Factor) -> Factor:
        slot = problem.eliminated_slot(factor)
        is_tracks = factor.grid and slot and len(problem.variables[slot.variable]) == factor.row_shape[1]
        fits = is_tracks and not tuning().few_launches and factor.unmasked().sum() <= RUNGS[-1].rows
        return as_list(problem, factor) if fits else factor

    factors = (listed(factor) for factor in problem.factors if math.prod(factor.row_shape))
    return Problem(problem.variables, merged(tuple(factor for factor in factors if math.prod(factor.row_shape))))


def padded_values(values: Values, capacities: Capacities) -> Values:
    """Ones are added, as for any value that nothing observes."""
    sizes = dict(capacities.values)
    return {name: grown(x, sizes[name], value=1) for name, x in values.items()}


def padded_variables(variables: dict[str, Variable], capacities: Capacities) -> dict[str, Variable]:
    """What is added is fixed, and has the index -1 for its anchor."""

    def padded(variable: Variable, size: int) -> Variable:
        return jax.tree.map(lambda x: grown(x, size, value=1 if is_float(x) or x.dtype == bool else -1), variable)

    return {name: padded(variables[name], size) for name, size in capacities.values}


def padded_factor(problem: Problem, factor: Factor, room: Room, grouped_rows: bool) -> Factor:
    """With masked rows added. Those in groups can be left for the tiles to add, which spares a copy."""
    rows = room.rows if grouped_rows or factor.groups is None else factor.row_shape
    shared = problem.eliminated_slot(factor)

    def padded(x: Array) -> Array:
        return grown(x, *rows)

    slots = tuple(Slot(x.variable, grown(x.index, rows[0] if x is shared else room.groups)) for x in factor.slots)
    return dataclasses.replace(
        factor, slots=slots, **jax.tree.map(padded, factor.per_row | {"mask": factor.unmasked()})
    )


def padded_problem(problem: Problem, capacities: Capacities, grouped_rows: bool = True) -> Problem:
    factors = (padded_factor(problem, *each, grouped_rows) for each in zip(problem.factors, capacities.factors))
    return Problem(padded_variables(problem.variables, capacities), tuple(factors))
