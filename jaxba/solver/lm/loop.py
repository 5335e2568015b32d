"""The solver's loop."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxba.arrays import Array, Values
from jaxba.solver.backend.packing import while_loop
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.linearize import System
from jaxba.solver.factors.tiles import TiledProblem
from jaxba.solver.linear.solvers import solve_linear
from jaxba.solver.lm.state import RUNNING, Settings, State, initial_state
from jaxba.solver.lm.step import iterate, model_at
from jaxba.solver.programs.traces import traced_once
from jaxba.solver.result import GradientStatus, History, Result


@traced_once  # so that the derivative rule need not trace it again
def minimize(problem: TiledProblem, settings: Settings) -> Result[Values]:
    """Iterates until a status is reached. After a rejected step, a CPU uses the linearisation again."""

    def running(carry: tuple[State, History]) -> Array:
        return (carry[0].status == RUNNING) & (carry[0].iterations < settings.max_iterations)

    def attempt(system: System, carry: tuple[State, History]) -> tuple[State, History]:
        state = iterate(problem, system, carry[0], settings)
        return state, record(carry[1], state)

    def linearize_and_step(carry: tuple[State, History]) -> tuple[State, History]:
        system, iterations = model_at(problem, carry[0], settings), carry[0].iterations
        if tuning().few_launches:  # a loop would cost every step more than it saves the few that are rejected
            return attempt(system, carry)

        def not_yet_accepted(carry: tuple[State, History]) -> Array:
            return running(carry) & ((carry[0].iterations == iterations) | (carry[0].control.rejections > 0))

        return while_loop(not_yet_accepted, functools.partial(attempt, system), carry)

    first = initial_state(problem, settings)
    carry = first, empty_history(first, settings.capacity)
    if problem.to_initialize:
        resumed = settings.control.begun
        carry = lax.cond(running(carry) & ~resumed, _with_guess, lambda *x: x[2], problem, settings, first), carry[1]
    return as_result(first, *while_loop(running, linearize_and_step, carry))


def _with_guess(problem: TiledProblem, settings: Settings, state: State) -> State:
    """Takes the values that a factor's initializer proposes, if they cost less."""
    alone: Any = problem.to_initialize
    solve = functools.partial(solve_linear, settings.linear_solver, problem.initialized_number)
    values = state.values | alone.factors[0].initializer(alone.with_values(state.values), solve)
    guessed = dataclasses.replace(state, values=values, evaluation=evaluate(problem, values))
    return jax.tree.map(functools.partial(jnp.where, guessed.evaluation.cost < state.evaluation.cost), guessed, state)


def _entry(state: State) -> History:
    return History(state.evaluation.cost, state.control.damping, state.linear_iterations)


def empty_history(state: State, capacity: int) -> History:
    return jax.tree.map(lambda x: jnp.full(capacity, x), _entry(state))


def record(history: History, state: State) -> History:
    later = jnp.arange(history.cost.shape[0]) >= state.iterations
    return jax.tree.map(lambda old, new: jnp.where(later, new, old), history, _entry(state))


def as_result(first: State, last: State, history: History) -> Result[Values]:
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
