"""Finds what is wrong with a problem: by name on the host, and as one flag for traced values."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, all_finite, is_float, is_traced, namespace, positive, renewing_constants
from jaxba.geometry.losses import CustomLoss, Loss
from jaxba.solver.backend.tuning import supports_float64
from jaxba.solver.problem import Factor, Problem, Variable
from jaxba.solver.rows import Row, for_each_row, readers

# A mask of bad rows, and a function that describes one of them.
Fault = tuple[Bool[Array, "*rows"], Callable[[tuple[int, ...]], str]]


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
    groups = rows[:1] if factor.groups is None else (problem.group_count(factor),)
    for slot, is_eliminated in zip(factor.slots, eliminated):
        count, shape = len(problem.variables[slot.variable]), rows[:1] if is_eliminated else groups
        if slot.index.shape != shape or slot.index.dtype.kind not in "iu":
            yield f"the index into {slot.variable!r} must hold integers of shape {shape}, got {slot.index.shape}"
        if np.prod(rows) and not (count and np.prod(groups)):
            yield f"it has rows, but {slot.variable!r} has no values"
        if factor.grid and is_eliminated and rows[1] and count % rows[1]:
            yield f"{slot.variable!r} has {count} values, which is not a multiple of the grid's {rows[1]}"
    for name in ("mask", "trusted", "has_length"):
        if getattr(factor, name) is not None and getattr(factor, name).dtype != bool:
            yield f"{name} must hold booleans, got {getattr(factor, name).dtype}"
    for name in ("weights", "mask", "trusted", "has_length"):
        if getattr(factor, name) is not None and getattr(factor, name).shape != rows:
            yield f"{name} must have shape {rows}, got {getattr(factor, name).shape}"
    for leaf in jax.tree.leaves((factor.data, factor.information)):
        if leaf.shape[: len(rows)] != rows:
            yield f"data and information must have a shape that starts with {rows}, got {leaf.shape}"


def row_arguments(problem: Problem, factor: Factor) -> list[Any]:
    """The types of what the residual gets for one row."""

    def one_row(row_axes: int, x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[row_axes:], jax.dtypes.canonicalize_dtype(x.dtype))

    values = [one_row(1, problem.variables[slot.variable].values) for slot in factor.slots]
    data = jax.tree.map(functools.partial(one_row, len(factor.row_shape)), factor.data)
    return [*values, *(x for x in (data, factor.parameters) if x is not None)]


def check_closures(problem: Problem, factors: tuple[Factor, ...], loss: Loss) -> None:
    """Refuses a user's function that closes over a traced value: the derivative rule cannot see such a value."""
    calls = [(factor.residual, row_arguments(problem, factor)) for factor in factors]
    losses = loss, *(factor.loss for factor in problem.factors)
    calls += [(each.function, [1.0, *each.parameters]) for each in losses if isinstance(each, CustomLoss)]
    for function, arguments in calls:
        with renewing_constants():
            constants = jax.make_jaxpr(function)(*arguments).consts
        if is_traced(constants):
            name = getattr(function, "__name__", function)
            raise ValueError(f"{name} closes over a traced value; pass that value in `parameters` instead")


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
        for faults in (_index_and_weight_faults, _value_faults) if np.prod(factor.row_shape) else ():
            for bad, describe in faults(problem, factor):
                if (bad := bad & factor.unmasked()).any():
                    row = tuple(np.argwhere(bad)[0].tolist())
                    prefix = f"factor {number}, row" if number else row_name
                    return f"{prefix} {row[0] if len(row) == 1 else list(row)}: {describe(row)}"
    return None


def has_sound_rows(problem: Problem) -> Bool[Array, ""]:
    """For traced arrays. A measurement that is not finite needs no test, since it shows in the cost."""
    found = [(bad & f.unmasked()).any() for f in problem.factors for bad, _ in _index_and_weight_faults(problem, f)]
    return ~namespace(problem).array(found, bool).any()


def sound_values(variable: Variable) -> Bool[Array, "n"]:
    contains = variable.manifold.contains
    with np.errstate(all="ignore"):
        return all_finite(variable.values) & (contains(variable.values) if contains else True)


def _index_and_weight_faults(problem: Problem, factor: Factor) -> Iterator[Fault]:
    def outside(index: Array, to_rows: Callable[[Array], Array], count: int, name: str) -> Fault:
        def describe(row: tuple[int, ...]) -> str:
            return f"the index into {name!r} is {to_rows(index)[row[0]].item()}, outside 0 to {count - 1}"

        return to_rows((index < 0) | (index >= count)), describe

    if factor.groups is not None:
        yield outside(factor.groups, lambda x: x, problem.group_count(factor), factor.slots[0].variable)
    for reader in readers(problem, factor):
        yield outside(reader.index, reader.to_rows, reader.limit, reader.name)
    if (weights := factor.weights) is not None:
        yield ~((weights >= 0) & (weights < np.inf)), lambda row: f"its weight {weights[row]} is negative or not finite"
    if (matrix := factor.information) is not None:
        axes = len(factor.row_shape)
        bad = ~(all_finite(matrix, axes) & is_semidefinite(matrix, axes))
        yield bad, lambda row: f"its information {matrix[row].tolist()[:8]} is not positive semidefinite"


def _value_faults(problem: Problem, factor: Factor) -> Iterator[Fault]:
    """On the host, for rows whose indices are in range."""
    for reader in readers(problem, factor):
        variable = problem.variables[reader.name]
        index = np.broadcast_to(reader.read(np.arange(len(variable))), factor.row_shape)
        finite, sound = all_finite(variable.values), sound_values(variable)
        faults = {"is not finite": ~finite, "does not hold a rotation matrix": ~sound}
        for fault, bad in faults.items():
            yield bad[index], lambda row, a=(reader.name, index, fault): f"{a[0]}[{a[1][row]}] {a[2]}"  # type: ignore[misc]
    for leaf in filter(is_float, jax.tree.leaves(factor.data)):
        yield ~all_finite(leaf, index.ndim), lambda row, x=leaf: f"its measurement {x[row]} is not finite"  # type: ignore[misc]

    def is_bad(row: Row, values: list[Array]) -> tuple[Array, Array]:
        at_zero_depth = jnp.array(bool(factor.depth) and (row.call(factor.depth, values) == 0).all())  # type: ignore[arg-type]
        return at_zero_depth, ~jnp.isfinite(row.call(factor.residual, values)).all()

    with jax.enable_x64(supports_float64()):
        found = jax.jit(functools.partial(for_each_row, function=is_bad))(*jax.tree.map(np.copy, (problem, factor)))
    yield np.asarray(found[0]), lambda _: "its point is at depth 0"
    yield np.asarray(found[1]), lambda _: "its residual is not finite"


def is_semidefinite(information: Float[Array, "..."], row_axes: int) -> Bool[Array, "*rows"]:
    """Whether a diagonal or a matrix of information is, allowing for entries that were rounded to four digits."""
    if information.ndim == row_axes + 1:
        return (information >= 0).all(-1)
    xp, size = namespace(information), information.shape[-1]
    margin = np.where(np.eye(size), 1.0005, 1).astype(np.result_type(information.dtype, np.float32))
    rest = (information + information.mT) / 2 * margin[(None,) * row_axes]
    with np.errstate(all="ignore"):
        if size > 8:  # the loop below would take long to compile
            scale = positive(rest.diagonal(0, -2, -1)) ** -0.5
            return xp.linalg.eigvalsh(xp.nan_to_num(rest * scale[..., None] * scale[..., None, :]))[..., 0] > -1e-5
        rest, sound = xp.moveaxis(rest, (-2, -1), (0, 1)), True
        for _ in range(size):  # Cholesky's method, in which a zero pivot must have a zero column
            pivot, column = rest[0, 0], rest[1:, 0]
            sound &= (pivot > 0) | ((pivot == 0) & (column == 0).all(0))
            rest = rest[1:, 1:] - column[None] * (column / positive(pivot)[None])[:, None]
    return sound
