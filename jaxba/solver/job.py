"""The compiled part of a solve: into the model's frame, through the loop and back, on one device or on several."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxba.arrays import cast_floats, exact_products, where
from jaxba.geometry.losses import Loss
from jaxba.solver import plan as planning
from jaxba.solver.derivatives.implicit import minimize_implicitly
from jaxba.solver.devices.split import Split
from jaxba.solver.factors.tiles import TiledProblem, Values, tile
from jaxba.solver.linear.sparse import structure as sparse
from jaxba.solver.lm.loop import unroll
from jaxba.solver.lm.step import Settings
from jaxba.solver.options import GaussNewton, Implicit, Unrolled
from jaxba.solver.problem import Problem
from jaxba.solver.rescoring import rescored
from jaxba.solver.result import Result


@dataclasses.dataclass(frozen=True)
class Frame:
    """A model's way into and out of the coordinates that it is solved in. This one changes nothing."""

    def projected(self, values: Values) -> Values:
        """The values as the solver reads them, with rotations that are not quite orthonormal made so."""
        return values

    def enter(self, problem: TiledProblem, observed: Values) -> tuple[TiledProblem, Any]:
        """The problem to solve, and anything that `leave` needs. `observed` marks the values that some row reads."""
        return problem, None

    def leave(self, context: Any, solved: Values) -> Values:
        """The solution in the coordinates of the caller."""
        return solved


def tiled_at(problem: Problem, start: Values, plan: planning.Plan, loss: Loss) -> tuple[TiledProblem, Values]:
    """The problem in tiles, and the values that it observes."""
    tiled = tile(problem, planning.complete(problem, plan), loss)
    observed = tiled.observed()
    return tiled.restricted_to(observed).with_values(start), observed


def _with_band(settings: Settings, problem: TiledProblem) -> Settings:
    """Fits a banded factor, which was laid out with no knowledge of the indices, to the rows."""
    solver = settings.linear_solver
    if not (solver.stronger and solver.stronger.structure):
        return settings
    band = sparse.with_band_clusters(solver.stronger.structure, problem)
    stronger = dataclasses.replace(solver.stronger, structure=band, suits=sparse.is_sequence(problem))
    return dataclasses.replace(settings, linear_solver=dataclasses.replace(solver, stronger=stronger))


def _minimize(problem: TiledProblem, stages: tuple[Settings, ...], gradient: Implicit | Unrolled) -> Result[Values]:
    problem, stages = cast_floats((problem, stages), jax.dtypes.canonicalize_dtype(stages[-1].precision))
    padded = problem.rounded_up() if jnp.size(stages[0].method.point_damping) == 1 else problem
    if isinstance(gradient, Unrolled):
        result = unroll(padded, stages[0], gradient.steps)
    else:
        result = minimize_implicitly(padded, tuple(_with_band(settings, padded) for settings in stages))
    return dataclasses.replace(
        result, solution={name: result.solution[name][: len(v)] for name, v in problem.variables.items()}
    )


@exact_products
def solve_whole(
    problem: Problem,
    start: Values,
    plan: planning.Plan,
    loss: Loss,
    stages: tuple[Settings, ...],
    gradient: Any,
    frame: Frame,
    scored_in: str,
) -> Result[Values]:
    """`scored_in` is the least precision in which the cost of what is returned is measured."""
    given = problem.values
    widest = jnp.result_type(jax.dtypes.canonicalize_dtype(stages[-1].precision), *given.values())
    problem, start, loss = cast_floats((problem, start, loss), widest)
    tiled, observed = tiled_at(problem, start, plan, loss)
    working, context = frame.enter(tiled, observed)
    result = cast_floats(_minimize(working, stages, gradient), widest)

    solved, solution = frame.leave(context, result.solution), {}
    for name, variable in problem.variables.items():
        moved = variable.unfixed() & observed[name][:, None] & (result.iterations > 0)
        value = variable.choose(moved, solved[name], start[name]).astype(given[name].dtype)
        solution[name] = where(result.usable, value, lax.stop_gradient(given[name]))
    guarded = not isinstance(stages[0].method, GaussNewton)
    precision = np.result_type(widest, scored_in).name
    # The barrier makes sure that the rounded values are measured: XLA may skip a conversion to float32 and back.
    result = dataclasses.replace(result, solution=lax.optimization_barrier(solution))
    return rescored(tiled, result, frame.projected, precision, guarded)


def solve_split(split: Split, *arguments: Any, **statics: Any) -> Result[Values]:
    """`solve_whole` for arguments that were dealt out."""

    def solve_share(problem: Problem, *rest: Any) -> Result[Values]:
        result, name = compiled(solve_whole, False)(problem, *rest, **statics), problem.eliminated
        return dataclasses.replace(result, solution=result.solution | {name: split.collect(result.solution[name])})

    return split.on_devices(solve_share, *arguments)


@functools.cache
def compiled(function: Callable[..., Result[Values]], outermost: bool) -> Any:
    """Only the outermost `jit` may take options. XLA would leave half of an AVX-512 register unused."""
    options = {"xla_cpu_prefer_vector_width": 512} if outermost else None
    return jax.jit(function, static_argnames=("frame", "scored_in"), compiler_options=options)
