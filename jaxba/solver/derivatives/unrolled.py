"""Derivatives of a fixed number of iterations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxba.arrays import Values, gate_gradient, with_value
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.tiles import TiledProblem
from jaxba.solver.lm.loop import as_result, empty_history, record
from jaxba.solver.lm.state import RUNNING, Settings, State, initial_state
from jaxba.solver.lm.step import iterate, model_at
from jaxba.solver.result import GradientStatus, History, Result


def unroll(problem: TiledProblem, settings: Settings, steps: int) -> Result[Values]:
    """Runs exactly `steps` iterations, differentiably. Only the values are kept per step; the rest is recomputed."""
    usable = initial_state(problem, settings).status == RUNNING
    problem, settings = gate_gradient(usable, (problem.for_derivatives(), settings))

    def with_derivatives(state: State) -> State:
        again = evaluate(problem, state.values)
        attached = {
            key: with_value(getattr(again, key), getattr(state.evaluation, key)) for key in ("cost", "rms_error")
        }
        return dataclasses.replace(state, evaluation=dataclasses.replace(state.evaluation, **attached))

    def step(carry: tuple[State, History], _: Any) -> tuple[tuple[State, History], None]:
        state = iterate(problem, model_at(problem, carry[0], settings), carry[0], settings)
        state = jax.tree.map(lambda new, old: jnp.where(usable, new, old), state, carry[0])
        return (state, record(carry[1], lax.stop_gradient(state))), None

    first = initial_state(problem, settings)
    carry = first, empty_history(lax.stop_gradient(first), settings.capacity)
    (last, history), _ = lax.scan(jax.checkpoint(step, prevent_cse=False), carry, length=steps)
    result = as_result(with_derivatives(first), with_derivatives(last), history)
    code = jnp.where(usable, int(GradientStatus.EXACT), int(GradientStatus.ZERO))
    return dataclasses.replace(result, gradient_code=code.astype(result.status_code.dtype))
