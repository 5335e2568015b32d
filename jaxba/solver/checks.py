"""Names what is wrong with a problem."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxba.arrays import Array, is_float, is_traced, renewing_constants
from jaxba.geometry import so3
from jaxba.geometry.losses import CustomLoss, Loss
from jaxba.solver.manifolds import POSE
from jaxba.solver.problem import Factor, Problem, group_count, is_semidefinite


def check_structure(problem: Problem) -> None:
    """Raises for wrong shapes and names, which are known even under tracing."""
    if not problem.variables:
        raise ValueError("a problem needs at least one variable")
    if sum(variable.eliminate for variable in problem.variables.values()) > 1:
        raise ValueError("at most one variable can be eliminated")
    for name, variable in problem.variables.items():
        if not is_float(variable.values) or not variable.values.ndim:
            raise ValueError(f"the values of {name!r} must be an array of floats with a leading axis")
        allowed = [(len(variable),)] + [(len(variable), variable.dof)] * (variable.manifold.dof is None)
        if variable.fixed is not None and (variable.fixed.shape not in allowed or variable.fixed.dtype != bool):
            raise ValueError(f"`fixed` of {name!r} must be a boolean array of shape {' or '.join(map(str, allowed))}")
    for number, factor in enumerate(problem.factors):
        for fault in _structure_faults(problem, factor):
            raise ValueError(f"factor {number}: {fault}")


def _structure_faults(problem: Problem, factor: Factor) -> Iterator[str]:
    for slot in factor.slots:
        if slot.variable not in problem.variables:
            yield f"there is no variable {slot.variable!r}"
    eliminated = [problem.variables[slot.variable].eliminate for slot in factor.slots]
    if not factor.slots or sum(eliminated) > 1:
        yield "it needs a slot, and at most one slot can read the eliminated variable"
    if factor.groups is not None and (all(eliminated) or factor.grid):
        yield "`groups` needs a slot that is not eliminated, and cannot go with `grid`"
    rows = factor.row_shape
    groups = rows[:1] if factor.groups is None else (group_count(problem, factor),)
    for slot, is_eliminated in zip(factor.slots, eliminated):
        count, shape = len(problem.variables[slot.variable]), rows[:1] if is_eliminated else groups
        if slot.index.shape != shape or slot.index.dtype.kind not in "iu":
            yield f"the index into {slot.variable!r} must hold integers of shape {shape}, got {slot.index.shape}"
        if np.prod(rows) and not (count and np.prod(groups)):
            yield f"it has rows, but {slot.variable!r} has no values"
        if factor.grid and is_eliminated and rows[1] and count % rows[1]:
            yield f"{slot.variable!r} has {count} values, which is not a multiple of the grid's {rows[1]}"
    for name in ("mask", "trusted"):
        if getattr(factor, name) is not None and getattr(factor, name).dtype != bool:
            yield f"{name} must hold booleans, got {getattr(factor, name).dtype}"
    for name in ("weights", "mask", "trusted"):
        if getattr(factor, name) is not None and getattr(factor, name).shape != rows:
            yield f"{name} must have shape {rows}, got {getattr(factor, name).shape}"
    for leaf in jax.tree.leaves((factor.data, factor.information)):
        if leaf.shape[: len(rows)] != rows:
            yield f"data and information must have a shape that starts with {rows}, got {leaf.shape}"


def check_closures(problem: Problem | None, loss: Loss) -> None:
    """Refuses a user's function that closes over a traced value: the derivative rule cannot see such a value."""
    calls: list[tuple[Any, ...]] = []
    for factor in problem.factors if problem else ():
        values = [_one_row(problem.variables[slot.variable].values, 1) for slot in factor.slots]  # type: ignore[union-attr]
        data = jax.tree.map(functools.partial(_one_row, row_axes=len(factor.row_shape)), factor.data)
        calls.append((factor.residual, *values, *(x for x in (data, factor.parameters) if x is not None)))
    for each in (loss, *(factor.loss for factor in (problem.factors if problem else ()))):
        if isinstance(each, CustomLoss):
            calls.append((each.function, 1.0, *each.parameters))
    for function, *arguments in calls:
        with renewing_constants():
            constants = jax.make_jaxpr(function)(*arguments).consts
        if is_traced(constants):
            name = getattr(function, "__name__", function)
            raise ValueError(f"{name} closes over a traced value; pass that value in `parameters` instead")


def _one_row(x: Array, row_axes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[row_axes:], jax.dtypes.canonicalize_dtype(x.dtype))


def looks_suspicious(problem: Problem) -> bool:
    """A quick look at host data for what `first_fault` would name. The solver checks all data in any case."""
    leaves = jax.tree.leaves(problem)
    if not all(isinstance(leaf, np.ndarray) for leaf in leaves) or any(f.mask is not None for f in problem.factors):
        return False
    negative = any(factor.weights is not None and (factor.weights < 0).any() for factor in problem.factors)
    return negative or not all(np.isfinite(leaf).all() for leaf in filter(is_float, leaves))


def first_fault(problem: Problem, row_name: str) -> str | None:
    """Why a concrete problem was refused, if its arrays show it."""
    problem = jax.device_get(problem)
    for number, factor in enumerate(problem.factors):
        for bad, describe in _row_faults(problem, factor):
            bad = np.broadcast_to(bad if factor.mask is None else bad & factor.mask, factor.row_shape)
            if bad.any():
                row = tuple(np.argwhere(bad)[0].tolist())
                prefix = f"factor {number}, row" if number else row_name
                return f"{prefix} {row[0] if len(row) == 1 else list(row)}: {describe(row)}"
    return None


def _row_faults(problem: Problem, factor: Factor) -> Iterator[tuple[Array, Any]]:
    """Masks of bad rows, each with a function that describes one. Later checks rely on earlier ones passing."""
    rows = factor.row_shape

    def not_finite(x: Array, lead: int) -> Array:
        return ~np.isfinite(x).all(tuple(range(lead, x.ndim)))

    if factor.groups is not None:
        count = group_count(problem, factor)
        yield _outside(factor.groups, count, f"the index into {factor.slots[0].variable!r}")
    values = []
    for slot in factor.slots:
        name, variable, index = slot.variable, problem.variables[slot.variable], slot.index
        if factor.grid:
            index = index[:, None] * rows[1] + np.arange(rows[1]) if variable.eliminate else index[:, None]
        elif factor.groups is not None and not variable.eliminate:
            index = index.take(factor.groups, mode="clip")
        index = np.broadcast_to(index, rows)
        yield _outside(index, len(variable), f"the index into {name!r}")
        faults = {"is not finite": not_finite(variable.values, 1)}
        if variable.manifold is POSE:
            with np.errstate(invalid="ignore"):
                faults["does not hold a rotation matrix"] = ~so3.is_near_rotation(variable.values[..., :3])
        for fault, bad in faults.items():
            yield bad.take(index, mode="clip"), lambda row, a=(name, index, fault): f"{a[0]}[{a[1][row]}] {a[2]}"
        values.append(variable.values.take(index, 0, mode="clip"))

    for leaf in filter(is_float, jax.tree.leaves(factor.data)):
        yield not_finite(leaf, len(rows)), lambda row, leaf=leaf: f"its measurement {leaf[row]} is not finite"
    if factor.weights is not None:
        weights = factor.weights
        yield ~((weights >= 0) & (weights < np.inf)), lambda row: f"its weight {weights[row]} is negative or not finite"
    if factor.information is not None:
        matrix = factor.information
        bad = not_finite(matrix, len(rows)) | ~is_semidefinite(
            np.moveaxis(matrix, range(len(rows)), range(-len(rows), 0)), len(rows)
        )
        yield bad, lambda row: f"its information {matrix[row].tolist()} is not positive semidefinite"

    for function, is_bad, fault in (
        (factor.depth, lambda x: (x == 0).all(-1), "its point is at depth 0"),
        (factor.residual, lambda x: not_finite(x, len(rows)), "its residual is not finite"),
    ):
        if function:

            def one_row(values: list[Array], data: Any, function: Any = function) -> Array:
                return function(*values, *(x for x in (data, factor.parameters) if x is not None)).ravel()

            all_rows = jax.vmap(jax.vmap(one_row)) if factor.grid else jax.vmap(one_row)
            with jax.enable_x64(True):
                outputs = np.asarray(all_rows(*jax.tree.map(np.copy, (values, factor.data))))
            yield is_bad(outputs), lambda _, fault=fault: fault


def _outside(index: Array, count: int, what: str) -> tuple[Array, Any]:
    return (index < 0) | (index >= count), lambda row: f"{what} is {index[row]}, outside 0 to {count - 1}"
