"""The solver's loop."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxba.arrays import Array, gate_gradient
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.tiles import TiledProblem, Values
from jaxba.solver.linear.solvers import solve_linear
from jaxba.solver.lm.step import RUNNING, Settings, State, iterate, model_at, start
from jaxba.solver.result import GradientStatus, History, Result


@jax.jit  # so that the derivative rule need not trace it again
def minimize(problem: TiledProblem, settings: Settings) -> Result[Values]:
    """Iterates until a status is reached. After a rejected step, the linearisation is used again."""

    def running(carry: tuple[State, History]) -> Array:
        return (carry[0].status == RUNNING) & (carry[0].iterations < settings.max_iterations)

    def linearize_and_step(carry: tuple[State, History]) -> tuple[State, History]:
        system, iterations = model_at(problem, carry[0], settings), carry[0].iterations

        def not_yet_accepted(carry: tuple[State, History]) -> Array:
            return running(carry) & ((carry[0].iterations == iterations) | (carry[0].control.rejections > 0))

        def attempt(carry: tuple[State, History]) -> tuple[State, History]:
            state = iterate(problem, system, carry[0], settings)
            return state, _record(carry[1], state)

        return lax.while_loop(not_yet_accepted, attempt, carry)

    first = start(problem, settings)
    carry = first, _empty_history(first, settings.capacity)
    if problem.guess:
        resumed = settings.control.begun
        carry = lax.cond(running(carry) & ~resumed, _with_guess, lambda *x: x[2], problem, settings, first), carry[1]
    return _result(first, *lax.while_loop(running, linearize_and_step, carry))


def _with_guess(problem: TiledProblem, settings: Settings, state: State) -> State:
    assert problem.guess
    values = problem.guess(problem, functools.partial(solve_linear, settings.linear_solver))
    guessed = dataclasses.replace(state, values=values, evaluation=evaluate(problem, values))
    return jax.tree.map(functools.partial(jnp.where, guessed.evaluation.cost < state.evaluation.cost), guessed, state)


def unroll(problem: TiledProblem, settings: Settings, steps: int) -> Result[Values]:
    """Runs exactly `steps` iterations, differentiably. Only the values are kept per step; the rest is recomputed."""
    usable = start(problem, settings).status == RUNNING
    problem, settings = gate_gradient(usable, (problem.for_derivatives(), settings))

    def with_derivatives(state: State) -> State:
        again = evaluate(problem, state.values)
        attached = {
            name: getattr(state.evaluation, name) + (getattr(again, name) - lax.stop_gradient(getattr(again, name)))
            for name in ("cost", "rms_error")
        }
        return dataclasses.replace(state, evaluation=dataclasses.replace(state.evaluation, **attached))

    def step(carry: tuple[State, History], _: Any) -> tuple[tuple[State, History], None]:
        state = iterate(problem, model_at(problem, carry[0], settings), carry[0], settings)
        state = jax.tree.map(lambda new, old: jnp.where(usable, new, old), state, carry[0])
        return (state, _record(carry[1], lax.stop_gradient(state))), None

    first = start(problem, settings)
    carry = first, _empty_history(lax.stop_gradient(first), settings.capacity)
    (last, history), _ = lax.scan(jax.checkpoint(step, prevent_cse=False), carry, length=steps)
    result = _result(with_derivatives(first), with_derivatives(last), history)
    code = jnp.where(usable, int(GradientStatus.EXACT), int(GradientStatus.ZERO))
    return dataclasses.replace(result, gradient_code=code.astype(result.status_code.dtype))


def _entry(state: State) -> History:
    return History(state.evaluation.cost, state.control.damping, state.linear_iterations)


def _empty_history(state: State, capacity: int) -> History:
    return jax.tree.map(lambda x: jnp.full(capacity, x), _entry(state))


def _record(history: History, state: State) -> History:
    later = jnp.arange(history.cost.shape[0]) >= state.iterations
    return jax.tree.map(lambda old, new: jnp.where(later, new, old), history, _entry(state))


def _result(first: State, last: State, history: History) -> Result[Values]:
    return Result(
        solution=last.values,
        cost=last.evaluation.cost,
        initial_cost=first.evaluation.cost,
        rms_error=last.evaluation.rms_error,
        initial_rms_error=first.evaluation.rms_error,
        behind=last.evaluation.behind.astype(last.iterations.dtype),
        iterations=last.iterations,
        status_code=last.status,
        gradient_code=jnp.int32(GradientStatus.NOT_DIFFERENTIATED),
        history=history,
        control=last.control,
    )
