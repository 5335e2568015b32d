"""Brings a problem on the host to the form and the sizes that a stored program takes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxba.arrays import Values, grown, is_float
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.problem import Factor, Problem, Slot, Variable
from jaxba.solver.programs.capacities import RUNGS, Capacities
from jaxba.solver.rows import readers

# Gets an array, or a tree of them, and its leading axes.
type Resize = Callable[..., Any]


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


def _ungrouped(problem: Problem, factor: Factor) -> Factor:
    factor = as_list(problem, factor)
    slots = tuple(Slot(x.name, x.to_rows(x.index)) for x in readers(problem, factor))
    return dataclasses.replace(factor, slots=slots, groups=None)


def uneliminated(problem: Problem) -> Problem:
    """The same cost with no variable eliminated, so that one row may read several points."""
    variables = {name: dataclasses.replace(x, eliminate=False) for name, x in problem.variables.items()}
    return Problem(
        variables, tuple(_ungrouped(problem, x) if problem.eliminated_slot(x) else x for x in problem.factors)
    )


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
        fits = (
            problem.blocks_read(factor) == 1 and not tuning().few_launches and factor.unmasked().sum() <= RUNGS[-1].rows
        )
        return as_list(problem, factor) if fits else factor

    factors = (listed(factor) for factor in problem.factors if math.prod(factor.row_shape))
    return Problem(problem.variables, merged(tuple(factor for factor in factors if math.prod(factor.row_shape))))


def padded_values(values: Values, capacities: Capacities) -> Values:
    """Ones are added, as for any value that nothing observes."""
    sizes = dict(capacities.values)
    return {name: grown(x, sizes[name], value=1) for name, x in values.items()}


def padded_variables(variables: dict[str, Variable], sizes: dict[str, int]) -> dict[str, Variable]:
    """What is added is fixed, and has the index -1 for its anchor."""

    def padded(variable: Variable, size: int) -> Variable:
        return jax.tree.map(lambda x: grown(x, size, value=1 if is_float(x) or x.dtype == bool else -1), variable)

    return variables | {name: padded(variables[name], size) for name, size in sizes.items()}


def padded_arrays[T](tree: T, *sizes: int) -> T:
    return jax.tree.map(lambda x: grown(x, *sizes), tree)


def resized_factor(problem: Problem, factor: Factor, resize: Resize, rows: tuple[Any, ...], groups: Any) -> Factor:
    """With a mask, and each array resized. `rows` and `groups` stand for its axes in whatever way `resize` takes."""
    shared = problem.eliminated_slot(factor)
    slots = tuple(Slot(x.variable, resize(x.index, rows[0] if x is shared else groups)) for x in factor.slots)
    return dataclasses.replace(factor, slots=slots, **resize(factor.per_row | {"mask": factor.unmasked()}, *rows))


def padded_problem(problem: Problem, capacities: Capacities) -> Problem:
    rooms = zip(problem.factors, capacities.factors)
    factors = tuple(resized_factor(problem, factor, padded_arrays, room.rows, room.groups) for factor, room in rooms)
    return Problem(padded_variables(problem.variables, dict(capacities.values)), factors)
