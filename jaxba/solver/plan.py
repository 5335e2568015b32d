"""Every choice that depends on the problem: its linear solver, its precision, and which factors are wide.

`analyze` reads the graph once, into a `Plan`. `choose_stages` turns that and the caller's options into settings.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxba.arrays import Array, Values, grown, has_x64, is_traced, pytree, renewing_constants, static
from jaxba.solver.backend.tuning import supports_float64, tuning
from jaxba.solver.checks import row_arguments
from jaxba.solver.devices.split import Devices, Split, mesh_of
from jaxba.solver.factors.layout import Layout, arrange
from jaxba.solver.linear.pairs import PairTiles
from jaxba.solver.linear.solvers import LinearSolver
from jaxba.solver.linear.sparse import structure as sparse
from jaxba.solver.lm.state import Settings
from jaxba.solver.options import Implicit, LevenbergMarquardt, Options
from jaxba.solver.problem import Factor, Problem
from jaxba.solver.programs.capacities import FEW_GROUPS, LAST_SMALL_RUNG, MOST_ROWS, RUNGS, Capacities, capacities
from jaxba.solver.result import Control, Result

# A graph is long if crossing it takes more than this many hops, each between two groups that share a point.
_LONG_HOPS = 8
_ROWS_TO_TIE = 128  # for each group, in the sample that is searched first
# The usual first damping would hold back the slow bending of a long graph for many steps.
_LONG_DAMPING = 1e-10
# Beyond this many nanoseconds a row to form and factor S, PCG is faster even on a long graph.
_SPARSE_TIME = 20_000
# The sizes up to which a program sets aside room for a dense factor, or else a banded one, in case PCG is too weak.
_DENSE_UNKNOWNS, _DENSE_ROWS = 3000, 8_000_000
_BAND_GROUPS, _BAND_ROWS = 10_000, 2_000_000
# Up to this many unknowns, a dense factor is quick on any graph.
_FEW_UNKNOWNS = 1000
# Up to this many, it is quicker than a sparse one even for a chain, if the host can arrange the pairs of rows.
_PAIRED_UNKNOWNS = 600
# Up to this many rows, float64 input is solved in float64, since float32 would save next to nothing.
_FLOAT64_ROWS = RUNGS[1].rows
# A factor is wide if a row has more residuals, more unknowns or more Jacobian entries than these.
_NARROW_RESIDUALS, _NARROW_UNKNOWNS, _NARROW_ENTRIES = 12, 32, 200
# A row that reads more numbers than this, as from a feature map or a network, is too dear to compute again and again.
_NARROW_INPUTS = 1024
_POINTS_TO_KEEP = 4  # for each frame


@pytree
class Plan:
    """What the host has worked out about a graph. It holds for any values, weights and masks on the same indices.

    A `long` graph is sure to be ill-conditioned, so its solve starts with the solver that it would end with. That only
    saves time: the loop measures the conditioning of every other graph.

    With `capacities`, it is for a stored program that serves problems of many sizes. A caller's own plan has none.
    """

    layouts: tuple[Layout | None, ...]
    structure: sparse.Structure | None = None
    long: bool = static(default=False)
    split: Split | None = None
    capacities: Capacities | None = static(default=None)
    dense: bool = static(default=False)  # the capacities are for the dense solver
    pairs: PairTiles | None = None
    keeps_points: bool = static(default=False)  # it is for the problem with nothing eliminated


def layout_of(problem: Problem, factor: Factor) -> Layout | None:
    grouped = factor.groups is not None and factor.groups.size
    return arrange(factor.groups, problem.group_count(factor)) if grouped else None


def lay_out(problem: Problem) -> tuple[Layout | None, ...]:
    """Lays out the factors whose groups are concrete. The others are laid out inside the program."""
    return tuple(None if is_traced(f.groups) else layout_of(problem, f) for f in problem.factors)


def has_traced_indices(problem: Problem) -> bool:
    return is_traced([(factor.slots, factor.groups) for factor in problem.factors])


@functools.lru_cache(32)
def _residual_size(residual: Callable[..., Array], tree: Any, types: tuple[Any, ...], _x64: bool) -> int:
    with renewing_constants():
        return jax.eval_shape(lambda *x: residual(*x), *jax.tree.unflatten(tree, types)).size


def wide_size(problem: Problem, factor: Factor) -> int:
    """About the numbers that a row of a wide factor computes, or 0 for a narrow one."""
    leaves, tree = jax.tree.flatten(row_arguments(problem, factor))
    residuals = _residual_size(factor.residual, tree, tuple(map(jax.typeof, leaves)), has_x64())
    unknowns = sum(problem.variables[slot.variable].width for slot in factor.slots)
    narrow = residuals <= _NARROW_RESIDUALS and unknowns <= _NARROW_UNKNOWNS and residuals * unknowns <= _NARROW_ENTRIES
    narrow &= sum(math.prod(jax.typeof(x).shape) for x in leaves) <= _NARROW_INPUTS
    return 0 if narrow else (residuals + unknowns) * (unknowns + 1)


def analyze(
    problem: Problem,
    linear_solver: str = "auto",
    devices: Devices | None = None,
    long: bool = False,
    lazy: bool = False,
) -> Plan:
    """If `lazy`, the program is left to sort the rows, unless the host needs their order."""
    traced, split, structure = has_traced_indices(problem), None, None
    long = long or any(_is_long(problem, factor) for factor in problem.factors)
    worthwhile = linear_solver == "auto" and long and not _dense_is_cheap(problem, 1)
    is_sparse = not traced and (worthwhile or linear_solver == "sparse")
    layouts = (None,) * len(problem.factors) if lazy and not is_sparse and devices is None else lay_out(problem)
    if devices is not None:
        if traced:
            raise ValueError(
                "with traced indices, `devices` needs plan=jaxba.plan(model, devices=...), made outside jit"
            )
        split = Split.of(problem, mesh_of(devices))
        layouts = split.layouts(problem, layouts)
    if is_sparse:
        rows = split.coupled_rows(problem, layouts) if split else sparse.coupled_rows(problem, layouts)
        structure = sparse.analyze(problem, rows, _most_sparse_time(problem) if worthwhile else np.inf)
        structure = split.structure(structure, rows.place_count) if split and structure else structure
    return Plan(layouts, structure, long, split)


def should_keep_points(problem: Problem, linear_solver: str, devices: Devices | None) -> bool:
    """Whether a stiff chain has so few points that they are better ordered among the other unknowns than before them.

    Eliminating a point ties together all frames that see it. Keeping it adds three unknowns to each of them. Only
    shapes decide, so the choice is the same under a trace.
    """
    if not problem.eliminated or devices is not None or linear_solver not in ("auto", "sparse"):
        return False
    frames = max((factor.row_shape[0] for factor in problem.factors if factor.stiff), default=0)
    few = 0 < len(problem.variables[problem.eliminated]) < _POINTS_TO_KEEP * frames
    return few and not any(factor.grid for factor in problem.factors)


def can_be_padded(problem: Problem) -> bool:
    return row_count(problem) <= MOST_ROWS


def standard_plan(problem: Problem, linear_solver: str, long: bool | None = None, least_rung: int = 0) -> Plan:
    """For a `simplified` problem on the host. Whether its graph is `long` is found out unless it is given."""
    long = any(_is_long(problem, factor) for factor in problem.factors) if long is None else long
    is_tiny = (least_rung <= LAST_SMALL_RUNG or tuning().few_launches) and _is_tiny(problem)
    has_wide_rows = any(wide_size(problem, factor) for factor in problem.factors)

    def laid_out(kind: str) -> Plan:
        sizes = capacities(problem, kind, has_wide_rows, least_rung)
        layouts = (
            None if f.groups is None else arrange(f.groups, problem.group_count(f), room.tiles[1])
            for f, room in zip(problem.factors, sizes.factors)
        )
        plan = Plan(tuple(layouts), None, long, None, sizes, kind == "dense")
        takes_pairs = plan.dense and sizes.rung is not None and not tuning().few_launches
        return dataclasses.replace(plan, pairs=PairTiles.of(problem, plan.layouts, sizes)) if takes_pairs else plan

    is_short = linear_solver == "auto" and long and reduced_unknowns(problem) <= _PAIRED_UNKNOWNS
    if is_short and (plan := laid_out("dense")).pairs:
        return plan
    if linear_solver == "sparse" or (linear_solver == "auto" and long and not is_tiny):
        if tuning().few_launches:  # a GPU's program is written out for one graph in any case
            return analyze(problem, linear_solver, long=long)
        plan, most_time = laid_out("sparse"), _most_sparse_time(problem) if linear_solver == "auto" else np.inf
        if linear_solver == "auto" and problem.eliminated and (unknowns := reduced_unknowns(problem)) <= _FEW_UNKNOWNS:
            most_time = 5e6 + 1000 * row_count(problem) + unknowns**3 / 10  # about what the dense solver takes
        rows = sparse.coupled_rows(problem, plan.layouts, plan.capacities.factors)  # type: ignore[union-attr]
        if structure := sparse.analyze(problem, rows, most_time, plan.capacities):
            return dataclasses.replace(plan, structure=structure)
    may_be_dense = is_tiny or (long and (reduced_unknowns(problem) <= _DENSE_UNKNOWNS or _dense_is_cheap(problem, 200)))
    return laid_out("dense" if linear_solver == "dense" or (linear_solver == "auto" and may_be_dense) else "pcg")


def host_plan(problem: Problem, linear_solver: str, long: bool) -> Plan:
    """For a `simplified` problem of any size."""
    if can_be_padded(problem):
        return standard_plan(problem, linear_solver, long)
    return analyze(problem, linear_solver, long=long)


def padded_layouts(plan: Plan) -> tuple[Layout | None, ...]:
    """For a problem that is padded before its program sees it."""
    assert plan.capacities
    return tuple(
        x and Layout(grown(x.rows, room.tiles[0], value=-1), grown(x.groups, room.tiles[0]))
        for x, room in zip(plan.layouts, plan.capacities.factors)
    )


def strengthened(problem: Problem, plan: Plan) -> Plan:
    """The plan for a concrete problem that has proved ill-conditioned.

    At exact sizes, a small one is left to the dense solver, whose program also serves other graphs of its size.
    """
    if plan.capacities and not plan.structure:
        return standard_plan(problem, "auto", long=True, least_rung=plan.capacities.rung or 0)
    if plan.structure or reduced_unknowns(problem) <= _FEW_UNKNOWNS:
        return dataclasses.replace(plan, long=True)
    return analyze(problem, devices=list(plan.split.mesh.devices) if plan.split else None, long=True)


def choose_stages(
    problem: Problem, plan: Plan, options: Options, resume: Result[Values] | None, eager: bool
) -> tuple[Settings, ...]:
    """If nothing is traced (`eager`), the next stage. Otherwise all stages that may be needed."""
    solver = choose_linear_solver(problem, plan, options.linear_solver)
    dtype, widest = _choose_precisions(problem, plan, options, resume, eager)
    implicit = isinstance(options.gradient, Implicit)
    may_widen = implicit and dtype != widest
    may_strengthen = implicit and options.linear_solver == "auto" and solver.kind == "pcg"
    fits = solver.structure.checksum == sparse.checksum(problem) if solver.structure else np.True_
    capacity = max(128, 1 << options.max_iterations.bit_length())
    stiff = plan.long and (not problem.eliminated or any(factor.stiff for factor in problem.factors))

    def stage(dtype: str, solver: LinearSolver, *may: bool) -> Settings:
        method = options.method or LevenbergMarquardt(_LONG_DAMPING if plan.long else LevenbergMarquardt.damping)
        numbers = method, options.tolerance
        method, tolerance = jax.tree.map(lambda x: x if is_traced(x) else np.asarray(x, dtype), numbers)
        control = Control.initial(method.damping, dtype, stiff, plan.long)
        control = control.after(resume.control) if resume else control
        limits = tolerance, np.int32(options.max_iterations)
        return Settings(method, control, *limits, solver, fits, dtype, capacity, stiff, *map(np.bool_, may))

    if eager and (may_widen or not plan.long or not may_strengthen):
        return (stage(dtype, solver, may_widen, may_strengthen),)
    stronger = _choose_fallback_solver(problem, plan) if may_strengthen else None
    last = stage(widest if may_widen else dtype, dataclasses.replace(solver, stronger=stronger))
    return (stage(dtype, solver, True), last) if may_widen else (last,)


def scoring_precision(options: Options, eager: bool) -> str:
    """The least precision in which the cost of what is returned is measured."""
    return "float64" if supports_float64() and (eager or options.precision != "float32") else "float32"


def choose_linear_solver(problem: Problem, plan: Plan, kind: str) -> LinearSolver:
    if kind == "auto":
        cheap = _dense_is_cheap(problem, 200 if plan.long else 1)
        dense = plan.dense if plan.capacities and (plan.pairs or not plan.long) else cheap
        kind = "sparse" if plan.structure else "dense" if dense else "pcg"
    if kind == "sparse" and not plan.structure:
        raise ValueError(
            'the sparse solver needs concrete indices or jaxba.plan(model, linear_solver="sparse"), '
            "and something besides points to solve for"
        )
    return LinearSolver(kind, plan.structure if kind == "sparse" else None, pairs=plan.pairs)


def _choose_fallback_solver(problem: Problem, plan: Plan) -> LinearSolver | None:
    """What PCG can fall back on in a program that knows no more of the graph than its sizes."""
    if reduced_unknowns(problem) <= _DENSE_UNKNOWNS and row_count(problem) <= _DENSE_ROWS:
        return LinearSolver("dense")
    coupling = [factor for factor in problem.factors if sparse.couples(problem, factor)]
    if len(coupling) != 1 or plan.split or plan.capacities or not problem.variables[str(problem.eliminated)].width:
        return None
    factor = coupling[0]
    fits = math.prod(factor.row_shape) <= _BAND_ROWS * (4 if factor.grid else 1)
    fits &= (factor.grid or factor.groups is not None) and problem.group_count(factor) <= _BAND_GROUPS
    fits &= len({slot.variable for slot in factor.slots}) == len(factor.slots)
    return LinearSolver("sparse", band) if fits and (band := sparse.analyze(problem, None)) else None


def _choose_precisions(
    problem: Problem, plan: Plan, options: Options, resume: Result[Values] | None, eager: bool
) -> tuple[str, str]:
    """The one to start in, and the widest to go on in."""
    implicit = isinstance(options.gradient, Implicit)
    has_float64 = eager or has_x64() or implicit
    if options.precision == "float64" and not has_float64:
        raise ValueError(
            'unrolled steps in float64 under jit, grad or vmap need jax.config.update("jax_enable_x64", True)'
        )
    if options.precision != "auto":
        return options.precision, options.precision
    if not has_float64 or not supports_float64():
        return "float32", "float32"
    rung = plan.capacities.rung if plan.capacities else None
    rows = row_count(problem) if rung is None else RUNGS[rung].rows  # so that each size of program has one precision
    given_float64 = any(x.dtype == np.float64 for x in problem.values.values()) and (has_x64() or eager)
    tight = not is_traced(options.tolerance) and options.tolerance < 1e-7
    worthwhile = given_float64 and (tight or rows <= _FLOAT64_ROWS)
    worthwhile |= implicit and (tight or (not eager and rows <= tuning().float64_rows))
    # Priors need float64 for the last steps. Where it is dear, the others are taken in float32.
    in_one_stage = tuning().cheap_float64 or rows <= tuning().float64_rows or not implicit
    needed = plan.long or (in_one_stage and any(factor.prior for factor in problem.factors))
    if resume:  # under a trace, the stage that it ended in is not known
        needed |= not eager or bool(resume.control.needs_float64 | resume.could_improve)
    return "float64" if worthwhile or needed else "float32", "float64"


def _is_long(problem: Problem, factor: Factor) -> bool:
    shared = problem.eliminated_slot(factor)
    if factor.stiff:
        return True
    if not problem.eliminated:  # a graph of edges between values of one kind, as a pose graph is
        return len({slot.variable for slot in factor.slots}) < len(factor.slots)
    if factor.groups is None or not shared or is_traced(factor.groups, shared) or not factor.groups.size:
        return False
    if not problem.variables[problem.eliminated].width:  # fixed points tie no groups together
        return False
    groups, values = np.asarray(factor.groups), np.asarray(shared.index)
    count = problem.group_count(factor)
    size = len(problem.variables[problem.eliminated])
    if count <= 2 * _LONG_HOPS:
        return False
    # No path is shorter among some of the points than among all, and a few of them tie most collections together.
    if (spacing := len(groups) // (_ROWS_TO_TIE * count)) > 3:
        some = np.flatnonzero(values & ((1 << spacing.bit_length() - 1) - 1) == 0)
        if some.size and _search(groups[some], values[some], count, size)[0]:
            return False
    return not any(_search(groups, values, count, size))


def _search(
    groups: Int[Array, "rows"], values: Int[Array, "rows"], group_count: int, value_count: int
) -> tuple[bool, bool]:
    """Whether `_LONG_HOPS` + 1 hops from the first group reach all groups, and whether they reach all that they can."""
    reached, seen = np.zeros(group_count, bool), np.zeros(value_count, bool)
    reached.put(groups[0], True, mode="clip")
    for _ in range(_LONG_HOPS + 1):
        before = reached.sum()
        seen.put(values.compress(reached.take(groups, mode="clip")), True, mode="clip")
        reached.put(groups.compress(seen.take(values, mode="clip")), True, mode="clip")
        if reached.sum() in (before, group_count):
            return bool(reached.all()), True
    return False, False


def row_count(problem: Problem) -> int:
    return sum(math.prod(factor.row_shape) for factor in problem.factors)


def reduced_unknowns(problem: Problem) -> int:
    return sum(len(v) * v.width for v in problem.variables.values() if not v.eliminate)


def _most_sparse_time(problem: Problem) -> float:
    return 1e9 + _SPARSE_TIME * row_count(problem) * (1 if problem.eliminated else 20)


def _is_tiny(problem: Problem) -> bool:
    """Whether the dense solver is the best even with padding. On a CPU that takes few values, and a list few rows."""
    few_values = all(len(v) <= FEW_GROUPS for v in problem.variables.values() if v.width and not v.eliminate)
    few_rows = all(f.grid or not problem.eliminated or f.row_shape[0] <= RUNGS[1].rows for f in problem.factors)
    return _dense_is_cheap(problem, 1) and (tuning().few_launches or (few_values and few_rows))


def _dense_is_cheap(problem: Problem, allowance: float) -> bool:
    """Whether forming and factoring S costs less than this many times the PCG iterations that it replaces."""
    reduced = reduced_unknowns(problem)
    eliminated = sum(len(v) * v.width for v in problem.variables.values() if v.eliminate)
    once, per_row = tuning().dense_flops
    affordable = allowance * (once + per_row * row_count(problem))
    return reduced <= 10_000 and reduced**2 * (eliminated + reduced / 6) <= affordable
