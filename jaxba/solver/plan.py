"""The analysis of a problem's graph: its layout, and the linear solver and precision that suit it."""

import dataclasses
import math

import numpy as np
from jaxtyping import Int

from jaxba.arrays import Array, is_traced, pytree, static
from jaxba.solver.backend import tuning
from jaxba.solver.devices.split import Devices, Split, mesh_of
from jaxba.solver.factors.layout import Layout, arrange
from jaxba.solver.linear.solvers import LinearSolver
from jaxba.solver.linear.sparse import structure as sparse
from jaxba.solver.problem import Factor, Problem, group_count

# A graph is long if some group is more than this many shared values away from the first.
_LONG = 8
# Beyond this many nanoseconds a row to form and factor S, PCG is faster even on a long graph.
_SPARSE_TIME = 20_000
# The sizes up to which a program sets aside room for a dense factor, or else a banded one, in case PCG is too weak.
_DENSE_UNKNOWNS, _DENSE_ROWS = 3000, 8_000_000
_BAND_GROUPS, _BAND_ROWS = 10_000, 2_000_000


@pytree
class Plan:
    """What the host has worked out about a graph. It holds for any values, weights and masks on the same indices.

    A `long` graph is sure to be ill-conditioned, so its solve starts with the solver that it would end with. That only
    saves time: the loop measures the conditioning of every other graph.
    """

    layouts: tuple[Layout | None, ...]
    structure: sparse.Structure | None = None
    long: bool = static(default=False)
    split: Split | None = None


def _layout(problem: Problem, factor: Factor) -> Layout | None:
    if factor.groups is None or not factor.groups.size:
        return None
    return arrange(factor.groups, group_count(problem, factor))


def lay_out(problem: Problem) -> tuple[Layout | None, ...]:
    """Lays out the factors whose groups are concrete. `complete` does the others."""
    return tuple(None if is_traced(f.groups) else _layout(problem, f) for f in problem.factors)


def complete(problem: Problem, plan: Plan) -> tuple[Layout | None, ...]:
    return tuple(layout or _layout(problem, factor) for factor, layout in zip(problem.factors, plan.layouts))


def has_traced_indices(problem: Problem) -> bool:
    return is_traced([(factor.slots, factor.groups) for factor in problem.factors])


def analyze(problem: Problem, linear_solver: str = "auto", devices: Devices | None = None, long: bool = False) -> Plan:
    traced, split = has_traced_indices(problem), None
    whole = layouts = lay_out(problem)
    if devices is not None:
        if traced:
            raise ValueError(
                "with traced indices, `devices` needs plan=jaxba.plan(model, devices=...), made outside jit"
            )
        split = Split.of(problem, mesh_of(devices))
        layouts = split.layouts(problem, whole)
    long, structure = long or any(_is_long(problem, factor) for factor in problem.factors), None
    worthwhile = linear_solver == "auto" and long and not _dense_is_cheap(problem, 1)
    if not traced and (worthwhile or linear_solver == "sparse"):
        most_time = 1e9 + _SPARSE_TIME * row_count(problem) * (1 if problem.eliminated else 20)
        whole = split.joined(layouts) if split else whole
        structure = sparse.analyze(problem, whole, most_time if worthwhile else np.inf)
        structure = split.structure(structure, whole) if split and structure else structure
    return Plan(layouts, structure, long, split)


def stronger_solver(problem: Problem, plan: Plan) -> LinearSolver | None:
    """What PCG can fall back on in a program that knows no more of the graph than its sizes."""
    if reduced_unknowns(problem) <= _DENSE_UNKNOWNS and row_count(problem) <= _DENSE_ROWS:
        return LinearSolver("dense")
    coupling = [f for f in problem.factors if f.slots[1:] and any(s.variable == problem.eliminated for s in f.slots)]
    if len(coupling) != 1 or plan.split or not problem.variables[str(problem.eliminated)].width:
        return None
    factor, most_rows = coupling[0], _BAND_ROWS * (4 if coupling[0].grid else 1)
    if not (factor.grid or factor.groups is not None) or not 0 < math.prod(factor.row_shape) <= most_rows:
        return None
    fits = group_count(problem, factor) <= _BAND_GROUPS and len({s.variable for s in factor.slots}) == len(factor.slots)
    band = sparse.analyze(problem, (None,) * len(problem.factors), guess=True) if fits else None
    return LinearSolver("sparse", band) if band else None


def _is_long(problem: Problem, factor: Factor) -> bool:
    shared = [slot.index for slot in factor.slots if problem.variables[slot.variable].eliminate]
    if not problem.eliminated:  # a graph of edges between values of one kind, as a pose graph is
        return len({slot.variable for slot in factor.slots}) < len(factor.slots)
    if factor.groups is None or not shared or is_traced(factor.groups, shared) or not factor.groups.size:
        return False
    if not problem.variables[problem.eliminated].width:  # fixed points tie no groups together
        return False
    groups, values = np.asarray(factor.groups), np.asarray(shared[0])
    count = group_count(problem, factor)
    return count > 2 * _LONG and _hops(groups, values, count, len(problem.variables[problem.eliminated])) > _LONG


def _hops(groups: Int[Array, "rows"], values: Int[Array, "rows"], group_count: int, value_count: int) -> int:
    reached, seen = np.zeros(group_count, bool), np.zeros(value_count, bool)
    reached.put(groups[0], True, mode="clip")
    for hops in range(_LONG + 1):
        before = reached.sum()
        seen.put(values.compress(reached.take(groups, mode="clip")), True, mode="clip")
        reached.put(groups.compress(seen.take(values, mode="clip")), True, mode="clip")
        if reached.sum() in (before, group_count):
            return hops
    return _LONG + 1


def row_count(problem: Problem) -> int:
    return sum(math.prod(factor.row_shape) for factor in problem.factors)


def reduced_unknowns(problem: Problem) -> int:
    return sum(len(v) * v.width for v in problem.variables.values() if not v.eliminate)


def _dense_is_cheap(problem: Problem, allowance: float) -> bool:
    """Whether forming and factoring S costs less than this many times the PCG iterations that it replaces."""
    reduced = reduced_unknowns(problem)
    eliminated = sum(len(v) * v.width for v in problem.variables.values() if v.eliminate)
    affordable = allowance * (1e8 + tuning().dense_flops_per_row * row_count(problem))
    return reduced <= 10_000 and reduced**2 * (eliminated + reduced / 6) <= affordable


def choose_linear_solver(problem: Problem, plan: Plan) -> str:
    if plan.structure:
        return "sparse"
    return "dense" if _dense_is_cheap(problem, 200 if plan.long else 1) else "pcg"


def strengthened(problem: Problem, plan: Plan) -> Plan:
    """The plan for a concrete problem that has proved ill-conditioned.

    A small one is left to the dense solver, whose program also serves other graphs of its size.
    """
    if plan.structure or reduced_unknowns(problem) <= _DENSE_UNKNOWNS / 3:
        return dataclasses.replace(plan, long=True)
    return analyze(problem, devices=list(plan.split.mesh.devices) if plan.split else None, long=True)
