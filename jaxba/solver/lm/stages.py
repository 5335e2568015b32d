"""Runs the loop in float32 and, where that is not enough, again in float64, within one program."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxba.arrays import Array, Values, anywhere_in_batch, cast_floats, in_precision
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.tiles import TiledProblem
from jaxba.solver.lm.loop import minimize
from jaxba.solver.lm.state import Settings
from jaxba.solver.problem import projected
from jaxba.solver.result import Result, continued


def _stage(problem: TiledProblem, settings: Settings) -> tuple[Result[Values], Values]:
    dtype = jnp.result_type(*problem.values.values())

    def run(problem: TiledProblem, settings: Settings) -> tuple[Result[Values], Values]:
        problem, settings = cast_floats((problem, settings), settings.precision)
        if settings.precision == "float64":  # rotations may be orthonormal to float32 only
            problem = problem.with_values(projected(problem.variables, problem.values))
        # Under `vmap`, a CPU is faster with one member after another, each of which stops when it is done.
        result = (minimize if tuning().few_launches else sequential_vmap(minimize))(problem, settings)
        if settings.precision == dtype.name:
            return result, jax.tree.map(jnp.zeros_like, result.solution)
        # A compiler may drop a conversion to float32 and back, but not this.
        bits = jnp.finfo(np.float32)
        return result, jax.tree.map(lambda x: x - lax.reduce_precision(x, bits.nexp, bits.nmant), result.solution)

    return cast_floats(in_precision(settings.precision, run, problem, settings), dtype)


def _initial(problem: TiledProblem) -> dict[str, Array]:
    evaluation = evaluate(problem, problem.values)
    return {"initial_cost": evaluation.cost, "initial_rms_error": evaluation.rms_error}


def minimize_in_stages(problem: TiledProblem, stages: tuple[Settings, ...]) -> tuple[Result[Values], Values]:
    """The result, and what rounding it to the problem's dtype dropped from its solution."""
    if len(stages) == 1:
        return _stage(problem, stages[0])
    first, last = stages
    earlier, remainders = _stage(problem, first)
    goes_on = earlier.could_improve | (last.polish & earlier.converged)

    def go_on() -> tuple[Result[Values], Values]:
        control = last.control.after(earlier.control)
        remaining = jnp.where(goes_on, last.max_iterations - earlier.iterations, 0)
        settings = dataclasses.replace(last, control=control, max_iterations=remaining)
        later, dropped = _stage(problem.with_values(earlier.solution), settings)
        # The first stage's figures for the start were measured in float32, and may be wrong too.
        initial = in_precision(last.precision, _initial, problem)
        whole = dataclasses.replace(continued(earlier, later, last.capacity), **initial), dropped
        # With no iterations left to polish, the first stage's verdict stands.
        used = goes_on & ((remaining > 0) | ~earlier.converged)
        return jax.tree.map(lambda new, old: jnp.where(used, new, old).astype(old.dtype), whole, (earlier, remainders))

    return lax.cond(anywhere_in_batch(goes_on), go_on, lambda: (earlier, remainders))
