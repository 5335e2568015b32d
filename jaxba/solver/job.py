"""What is compiled: a problem is checked and cleaned, minimised, and its solution measured.

A caller may change coordinates between these steps, as the gauge rule does.
"""

import contextlib
import dataclasses
import itertools
import math

import jax
import numpy as np
from jaxtyping import Bool

from jaxba.arrays import (
    Array,
    Values,
    by_columns,
    cast_floats,
    exact_products,
    grown,
    is_traced,
    namespace,
    pytree,
    static,
    stop_gradient,
    take,
    where,
)
from jaxba.geometry.losses import Loss
from jaxba.solver.backend.fusion import unfused
from jaxba.solver.backend.tuning import VECTOR_MULTIPLE
from jaxba.solver.checks import has_sound_rows, sound_values
from jaxba.solver.derivatives.implicit import minimize_implicitly
from jaxba.solver.derivatives.unrolled import unroll
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import Layout
from jaxba.solver.factors.tiles import TiledFactor, TiledProblem, tile
from jaxba.solver.linear.sparse import structure as sparse
from jaxba.solver.lm.state import Settings
from jaxba.solver.manifolds import Gauge
from jaxba.solver.options import Implicit, Unrolled
from jaxba.solver.plan import layout_of, wide_size
from jaxba.solver.problem import Factor, Problem, Slot, projected
from jaxba.solver.programs.capacities import Capacities
from jaxba.solver.programs.padding import padded_arrays, padded_values, padded_variables, resized_factor
from jaxba.solver.programs.store import run_for_host
from jaxba.solver.rescoring import rescored
from jaxba.solver.result import Result
from jaxba.solver.rows import observed_values, readers


@dataclasses.dataclass(frozen=True)
class CleanProblem:
    """A problem that is safe to compute with, even if its input was bad.

    Each factor has rows and a loss, each index is in range, and each value is finite and on its manifold.
    """

    problem: Problem
    layouts: tuple[Layout | None, ...]
    observed: dict[str, Bool[Array, "n"]]  # the values that some active row reads
    sound: Bool[Array, ""]  # the input needed no repair
    redundant: dict[str, Bool[Array, "n dof"]] | None = None  # axes that derivatives and covariances hold still
    capacities: Capacities | None = None  # that `tiled` fills
    gauge: Gauge | None = None
    _tiles: dict[Factor, TiledFactor] = dataclasses.field(default_factory=dict)  # which copies of this problem share

    @classmethod
    def of(
        cls, given: Problem, layouts: tuple[Layout | None, ...], loss: Loss, capacities: Capacities | None = None
    ) -> "CleanProblem":
        kept = [(f, x or layout_of(given, f)) for f, x in zip(given.factors, layouts) if math.prod(f.row_shape)]
        sound = has_sound_rows(Problem(given.variables, tuple(factor for factor, _ in kept)))
        for factor, layout in kept:
            if layout and not capacities:  # which may come from the plan of another graph
                rows = namespace(layout).maximum(layout.rows, 0)
                misplaced = (layout.rows >= 0) & (take(factor.groups, rows) != layout.groups[:, None])
                sound &= ~(misplaced & take(factor.unmasked(), rows)).any()
        problem = Problem(given.variables, tuple(in_range(given, factor) for factor, _ in kept))

        observed, values = observed_values(problem), {}
        for name, variable in given.variables.items():
            variable = dataclasses.replace(variable, values=by_columns(variable.values))
            good = sound_values(variable)
            sound &= (good | ~observed[name]).all()
            values[name] = where(good & observed[name], variable.values, 1)

        def finished(factor: Factor) -> Factor:
            mask = factor.mask
            if factor.weights is not None or factor.information is not None:
                # A row of weight zero may read a value that nothing observes, and that has just been replaced.
                mask = factor.unmasked()
                for reader in readers(problem, factor):
                    mask = mask & reader.read(observed[reader.name])
            return dataclasses.replace(factor, mask=mask, loss=factor.loss or loss)

        problem = Problem(given.variables, tuple(map(finished, problem.factors)))
        problem = problem.with_values(projected(given.variables, values))
        return cls(
            problem, tuple(layout for _, layout in kept), observed, collectives.everywhere(sound), None, capacities
        )

    def tiled(self) -> TiledProblem:
        problem, capacities = self.problem, self.capacities
        variables = padded_variables(problem.variables, dict(capacities.values)) if capacities else problem.variables

        def filled(number: int) -> Factor:
            factor = problem.factors[number]
            if not capacities:
                return factor
            room = capacities.factors[number]  # rows in groups are left for the tiles to add, which spares a copy
            rows = room.rows if factor.groups is None else factor.row_shape
            return resized_factor(problem, factor, padded_arrays, rows, room.groups)

        def tiles(number: int, factor: Factor) -> TiledFactor:
            if not capacities or factor not in self._tiles:
                room = capacities.factors[number] if capacities else None
                self._tiles[factor] = tile(
                    filled(number), variables, self.layouts[number], wide_size(problem, factor), room
                )
            return self._tiles[factor]

        factors = tuple(itertools.starmap(tiles, enumerate(problem.factors)))
        number = next((i for i, factor in enumerate(problem.factors) if factor.initializer), None)
        alone = None if number is None else stop_gradient(Problem(variables, (filled(number),)))
        redundant = self.redundant and {name: grown(x, len(variables[name])) for name, x in self.redundant.items()}
        return TiledProblem(variables, factors, self.sound, redundant, alone, number or 0, gauge=self.gauge)


def in_range(problem: Problem, factor: Factor) -> Factor:
    def clipped(index: Array, limit: int) -> Array:
        return namespace(index).clip(index.astype(np.int32), 0, limit - 1)

    slots = tuple(Slot(reader.name, clipped(reader.index, reader.limit)) for reader in readers(problem, factor))
    groups = None if factor.groups is None else clipped(factor.groups, problem.group_count(factor))
    return dataclasses.replace(factor, slots=slots, groups=groups)


@pytree
class Job:
    """The one argument of a solve's program.

    With NumPy arrays, the steps run on the host at their true sizes, and only the loop and the last cost are compiled.
    """

    problem: Problem  # with the caller's values
    start: Values  # the same, unless the solve is resumed
    layouts: tuple[Layout | None, ...]
    loss: Loss
    stages: tuple[Settings, ...]
    gradient: Implicit | Unrolled
    scoring_precision: str = static()
    capacities: Capacities | None = static()

    @property
    def _dtype(self) -> np.dtype:
        """For all that happens outside the loop."""
        dtypes = self.stages[-1].precision, *(x.dtype for x in self.problem.values.values())
        return jax.dtypes.canonicalize_dtype(np.result_type(*dtypes))

    def clean(self) -> CleanProblem:
        problem, loss = cast_floats((self.problem.with_values(self.start), self.loss), self._dtype)
        return CleanProblem.of(problem, self.layouts, loss, self.capacities)

    def minimize(self, clean: CleanProblem) -> Result[Values]:
        held = {name: v.holding(~clean.observed[name]) for name, v in clean.problem.variables.items()}
        problem = Problem(held, clean.problem.factors)
        if not self.capacities and np.size(self.stages[0].method.point_damping) == 1:
            problem = _padded(problem)
        dtype = jax.dtypes.canonicalize_dtype(self.stages[-1].precision)
        tiled, stages = cast_floats((dataclasses.replace(clean, problem=problem).tiled(), self.stages), dtype)
        # One float32 program serves callers with either setting.
        with contextlib.nullcontext() if is_traced(tiled) else jax.enable_x64(dtype == np.float64):
            result = run_for_host(minimize, tiled, stages, self.gradient)
        solution = {name: by_columns(result.solution[name][: len(variable)]) for name, variable in held.items()}
        result = cast_floats(dataclasses.replace(result, solution=solution), self._dtype)
        return dataclasses.replace(result, solution=projected(held, result.solution))

    def finish(self, clean: CleanProblem, result: Result[Values]) -> Result[Values]:
        """Returns what could not move bit for bit, rounds the rest to the caller's dtype, and measures its cost."""
        start, solution = cast_floats(self.start, self._dtype), {}
        for name, variable in self.problem.variables.items():
            moved = clean.problem.variables[name].unfixed() & clean.observed[name][:, None] & (result.iterations > 0)
            value = variable.choose(moved, result.solution[name], start[name]).astype(variable.values.dtype)
            solution[name] = where(result.usable, value, stop_gradient(variable.values))
        # Without `unfused`, XLA may skip the conversion to float32 and back, and measure values that are not returned.
        solution = unfused(padded_values(solution, self.capacities) if self.capacities else solution)
        tiled = dataclasses.replace(clean, problem=clean.problem.with_values(start), redundant=None, gauge=None).tiled()
        precision, guarded = np.result_type(self._dtype, self.scoring_precision).name, self.stages[0].guarded
        result = dataclasses.replace(result, solution=solution)
        result = run_for_host(rescored, tiled, result, precision=precision, guarded=guarded)
        return dataclasses.replace(
            result, solution={name: result.solution[name][: len(x)] for name, x in start.items()}
        )


@exact_products
def minimize(problem: TiledProblem, stages: tuple[Settings, ...], gradient: Implicit | Unrolled) -> Result[Values]:
    if isinstance(gradient, Unrolled):
        return unroll(problem, stages[0], gradient.steps)
    return minimize_implicitly(problem, tuple(_with_band(settings, problem) for settings in stages))


def _padded(problem: Problem) -> Problem:
    """With unobserved eliminated values added, up to a length that XLA vectorises well."""
    name = problem.eliminated
    if not name or len(problem.variables[name]) < 8 * VECTOR_MULTIPLE or any(f.grid for f in problem.factors):
        return problem
    size = len(problem.variables[name])
    return Problem(padded_variables(problem.variables, {name: size + -size % VECTOR_MULTIPLE}), problem.factors)


def _with_band(settings: Settings, problem: TiledProblem) -> Settings:
    """Fits a banded factor, which was laid out with no knowledge of the indices, to the rows."""
    solver = settings.linear_solver
    if not (solver.stronger and solver.stronger.structure):
        return settings
    band, suits = sparse.fitted_band(solver.stronger.structure, problem)
    stronger = dataclasses.replace(solver.stronger, structure=band, suits=suits)
    return dataclasses.replace(settings, linear_solver=dataclasses.replace(solver, stronger=stronger))
