"""Finds the rows and the neighbours of what is marginalised, and puts a prior in their place."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxba.arrays import Array, cast_floats, exact_products, has_x64, is_traced
from jaxba.geometry.losses import Loss, Squared
from jaxba.models import inputs
from jaxba.models.batch import pad_to_standard
from jaxba.models.gauge.roles import DECLARED, Measures, Role, measures
from jaxba.models.marginal.prior import marginal_prior
from jaxba.models.workflows.partition import Indices, extracted
from jaxba.solver.backend.tuning import supports_float64
from jaxba.solver.checks import check_structure, first_fault
from jaxba.solver.problem import Factor, Problem, Slot
from jaxba.solver.programs.padding import as_list, uneliminated
from jaxba.solver.programs.store import is_inside_jit, run_for_host
from jaxba.solver.rows import observed_values, readers

# A prior is dense, and each value that it reads is an argument to compile.
_MOST_NEIGHBOURS = 1000
_POSES = Role.CAMERA, Role.BODY


def _structure(problem: Problem) -> Problem:
    """With no values, weights or data that could be traced."""
    if is_traced([(x.slots, x.groups, x.mask) for x in problem.factors], [x.fixed for x in problem.variables.values()]):
        raise TypeError("marginalize needs concrete indices and masks")
    variables = {
        name: dataclasses.replace(x, values=np.zeros(x.values.shape, bool)) for name, x in problem.variables.items()
    }
    empty: Any = dict.fromkeys(("data", "parameters", "weights", "information", "loss", "trusted", "has_length"))
    factors = (
        dataclasses.replace(x, mask=np.ones(x.row_shape, bool) if x.mask is None else x.mask, **empty)
        for x in problem.factors
    )
    return jax.device_get(Problem(variables, tuple(factors)))


def _reading(structure: Problem, marked: dict[str, Bool[Array, "n"]]) -> Problem:
    """With all rows masked but those that read a marked value."""

    def narrowed(factor: Factor) -> Factor:
        reads = [x.read(marked[x.name]) for x in readers(structure, factor) if x.name in marked]
        return dataclasses.replace(factor, mask=factor.unmasked() & functools.reduce(np.logical_or, reads, False))

    return Problem(structure.variables, tuple(map(narrowed, structure.factors)))


def _measured(problem: Problem, touched: Problem, read: dict[str, Array]) -> tuple[Measures | None, Array]:
    """What the prior depends on, if that is known, and gravity. A value that is held ties it to the world."""
    found = [(measures(problem, x), x) for x, rows in zip(problem.factors, touched.factors) if rows.unmasked().any()]
    gravity = next((x.parameters for kind, x in found if kind is Measures.ACCELERATION), np.array([0, 0, -1.0]))
    held = (x.held()[read[name]].any() for name, x in touched.variables.items() if x.role not in (None, Role.INVARIANT))
    kinds = {kind for kind, _ in found}
    return None if any(held) or kinds - set(DECLARED) else max(kinds, key=DECLARED.index), gravity  # type: ignore[arg-type,type-var,return-value]


def _with_a_pose_first(
    structure: Problem, near: dict[str, Array], gone: dict[str, Array]
) -> dict[str, Int[Array, "n"]]:
    """The neighbours. If they are points alone, the prior also gets a camera that sees one, to follow the world by."""
    roles = {name: x.role for name, x in structure.variables.items()}
    near = {name: np.flatnonzero(x) for name, x in near.items() if x.any()}
    if near and not any(roles[name] in _POSES for name in near):
        marked = {name: np.isin(np.arange(len(structure.variables[name])), x) for name, x in near.items()}
        for name, seeing in observed_values(_reading(structure, marked)).items():
            candidates = np.flatnonzero(seeing & ~gone[name] & structure.variables[name].unfixed().any(1))
            near |= {name: candidates[:1]} if roles[name] is Role.CAMERA and len(candidates) else {}
    return dict(sorted(near.items(), key=lambda item: roles[item[0]] not in _POSES))


@exact_products
def _prior(problem: Problem, loss: Loss, indices: list[Array], gravity: Array, names: Any, measured: Any) -> Factor:
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    problem, loss, gravity = cast_floats((problem, loss, gravity), dtype)
    return marginal_prior(problem, loss, dict(zip(names, indices)), {}, gravity, measured)


def marginalize(problem: Problem, chosen: dict[str, Int[Array, "n"]], *, loss: Loss | None = None) -> Problem:
    """Turns some values, with the rows that read them, into one prior on the other values that those rows read.

    It linearises where the values are, so call it on a solution. The prior knows no more of the gauge than those rows
    did, wherever the values move to, if the variables have roles. It is differentiable, with float64 turned on.

    The variables keep their lengths. The rows are masked, so nothing observes the chosen values and they stay as they
    are. If an eliminated value is among the neighbours, its variable is no longer eliminated, which is slow for a large
    one: with a pose, choose the points that it sees too.

    Args:
        chosen: The indices of the values, by the name of their variable.
        loss: That of the solve.

    Example:
        steps = jaxba.Factor(lambda a, b: b - a - 1, (jaxba.Slot("x", np.arange(3)), jaxba.Slot("x", np.arange(1, 4))))
        problem = jaxba.Problem({"x": jaxba.Variable(np.zeros((4, 1)), fixed=np.arange(4) == 0)}, (steps,))
        shorter = jaxba.marginalize(problem, {"x": [1, 2]})
        assert np.allclose(jaxba.solve(shorter).solution.values["x"][3], 3)
    """
    if not isinstance(problem, Problem):
        raise TypeError("marginalize takes a Problem, such as scene.to_problem()")
    check_structure(problem)
    is_concrete = not (is_traced(problem, loss) or is_inside_jit())
    if not (is_concrete or has_x64()):
        raise ValueError('under jit, grad or vmap, marginalize needs jax.config.update("jax_enable_x64", True)')
    problem = jax.device_get(problem) if is_concrete else problem
    structure, gone = _structure(problem), {name: np.zeros(len(x), bool) for name, x in problem.variables.items()}
    for name, index in chosen.items():
        if name not in gone:
            raise ValueError(f"there is no variable {name!r}")
        index = inputs.indices(f"the indices of {name!r}", np.asarray(index), "n")
        inputs.check_range(f"for {name!r}, index", index, len(gone[name]))
        gone[name][index] = True
    touched = _reading(structure, gone)
    read = observed_values(touched)
    near = {name: x & ~gone[name] & structure.variables[name].unfixed().any(1) for name, x in read.items()}
    neighbours = _with_a_pose_first(structure, near, gone)
    if (count := sum(map(len, neighbours.values()))) > _MOST_NEIGHBOURS:
        raise ValueError(f"the prior would read {count:,} values, but it takes at most {_MOST_NEIGHBOURS:,}")

    def masked(masks: list[Array]) -> Problem:
        factors = (dataclasses.replace(x, mask=mask) for x, mask in zip(problem.factors, masks) if mask.any())
        part = Problem(problem.variables, tuple(factors))
        return uneliminated(part) if problem.eliminated in neighbours else part

    rest = masked([old.unmasked() & ~new.unmasked() for old, new in zip(structure.factors, touched.factors)])
    if not neighbours:
        return rest
    part = masked([x.mask for x in touched.factors])
    part = Problem(part.variables, tuple(as_list(part, x) for x in part.factors))
    needs: Indices = {
        name: np.union1d(np.flatnonzero(x), neighbours.get(name, [0][: len(x)])).astype(int) for name, x in read.items()
    }
    for number, factor in enumerate(part.factors):
        needs["rows", number] = rows = np.flatnonzero(factor.unmasked())
        if factor.groups is not None:
            needs["groups", number] = np.unique(factor.groups[rows])
    part, (measured, gravity) = extracted(part, needs), _measured(problem, touched, read)
    arguments = loss or Squared(), [np.searchsorted(needs[name], x) for name, x in neighbours.items()], gravity
    with jax.enable_x64(supports_float64()):
        part = pad_to_standard(part) if is_concrete else part
        prior = run_for_host(_prior, part, *arguments, names=tuple(neighbours), measured=measured)
    if is_concrete and not all(np.isfinite(x).all() for x in jax.tree.leaves(prior)):
        raise ValueError(first_fault(problem, "row") or "the cost of the rows to marginalise is not finite")
    slots = tuple(Slot(name, np.array([i], np.int32)) for name, index in neighbours.items() for i in index)
    return Problem(rest.variables, (*rest.factors, dataclasses.replace(prior, slots=slots)))
