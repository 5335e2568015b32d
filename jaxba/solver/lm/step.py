"""One iteration: propose a step, try it, and judge it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, first_true, pytree, static
from jaxba.solver.derivatives.hessian import STATIONARY
from jaxba.solver.devices import collectives
from jaxba.solver.factors.cost import Evaluation, evaluate
from jaxba.solver.factors.linearize import System, linearize
from jaxba.solver.factors.tiles import TiledProblem, Values
from jaxba.solver.factors.vectors import Vector, offsets
from jaxba.solver.linear.recycling import Memory
from jaxba.solver.linear.schur import Reduced, eliminate
from jaxba.solver.linear.solvers import LinearSolver, Step, solve_step
from jaxba.solver.lm.damping import GOOD, Control, Outcome, adapt, clamped_diagonal, gain_behind_clamp
from jaxba.solver.lm.rounding import Rounding, fits_exactly
from jaxba.solver.lm.trial import Correction, Trial, as_move, second_order, try_step
from jaxba.solver.options import GaussNewton, Method
from jaxba.solver.result import Status

RUNNING = int(Status.MAX_ITERATIONS)  # which is the right status if the loop ends now
_LEAST_RATIO = 1e-3  # of the decrease to its prediction, for a step to be kept
# With less curvature along a step than this share of the diagonal's, the system is ill-conditioned: float32 and
# loose PCG then leave the values far off at nearly the best cost. Photo collections have 4e-5 and more, and a video
# of 200 frames has 2e-6.
_WEAK = 1e-5
# After a PCG run this long, a direct solver that is compiled already is also the faster.
_LONG_RUN = 150


@pytree
class Settings:
    method: Method
    control: Control  # to start with
    tolerance: Float[Array, ""]
    max_iterations: Int[Array, ""]
    linear_solver: LinearSolver
    plan_fits: Bool[Array, ""]  # the plan was made for these indices
    precision: str = static()
    capacity: int = static()  # of the history
    stiff: bool = static()  # a graph of edges, whose weights may differ by many orders
    # With either of these, the loop stops at PRECISION_LIMIT as soon as the next stage would do better.
    may_widen: Bool[Array, ""] = np.False_  # it has float64
    may_strengthen: Bool[Array, ""] = np.False_  # it has a stronger linear solver
    polish: Bool[Array, ""] = np.False_  # go on past the tolerance, to where the gradient has nearly vanished


@pytree
class State:
    values: Values
    evaluation: Evaluation
    control: Control
    settled: Bool[Array, ""]  # the tolerance has been met
    iterations: Int[Array, ""]
    linear_iterations: Int[Array, ""]
    status: Int[Array, ""]
    memory: Memory | None


def start(problem: TiledProblem, settings: Settings) -> State:
    evaluation, control = evaluate(*lax.stop_gradient((problem, problem.values))), settings.control
    sound = collectives.everywhere(problem.well_formed) & settings.plan_fits & jnp.isfinite(evaluation.cost)
    sound &= (control.damping >= 0) & jnp.all(settings.method.point_damping >= 0)
    control = dataclasses.replace(control, damping=jnp.maximum(control.damping, control.least_damping))
    zero = jnp.int32(0)
    status = jnp.where(sound, RUNNING, int(Status.INVALID_INPUT)).astype(zero.dtype)
    size = offsets(problem)[1]
    recycles = settings.linear_solver.kind == "pcg" and size and not problem.differentiable
    rows = sum(factor.valid.size for factor in problem.factors)
    memory = Memory.empty(size, rows, evaluation.cost.dtype) if recycles else None
    return State(problem.values, evaluation, control, jnp.array(False), zero, zero, status, memory)


def model_at(problem: TiledProblem, state: State, settings: Settings) -> System:
    """The model for the next step, and for those that follow if it is rejected."""
    if isinstance(settings.method, GaussNewton):
        return linearize(problem, state.values)
    # A point may be drawn towards a camera for ever smaller gains. The floor ends that near the tolerance.
    floor = settings.tolerance * jnp.where(state.settled, 1e-6, 1e-2).astype(settings.tolerance.dtype)
    return linearize(problem, state.values, damping=jnp.maximum(state.control.damping, lax.stop_gradient(floor)))


class _Proposal(NamedTuple):
    step: Step
    reduced: Reduced
    damped: Vector  # the damping times the step
    predicted: Float[Array, ""]  # the decrease of the cost
    held_back: Float[Array, ""]  # a decrease that the diagonal's floor may hide


def _propose(problem: TiledProblem, system: System, state: State, settings: Settings, enough: Array) -> _Proposal:
    """Solves the damped model. A step that gains less than `enough` could be the last, and is solved tightly."""
    method, control, scales = settings.method, state.control, system.diagonal
    if not isinstance(method, GaussNewton):
        scales = clamped_diagonal(problem, system, state.values, state.evaluation.cost)
    damping = Vector(
        control.damping * scales.reduced,
        [(control.damping + jnp.ravel(method.point_damping)) * d for d in scales.eliminated],
    )
    reduced, descent = eliminate(system, damping), jax.tree.map(jnp.negative, system.gradient)
    early = None if problem.differentiable else 2 * enough
    step = solve_step(reduced, descent, settings.linear_solver, early, state.memory, control.ill_conditioned)
    damped = jax.tree.map(lambda d, x: jnp.where(x == 0, 0, d * x), damping, step.vector)
    pull = jax.tree.map(lambda b, d, x: jnp.where(x == 0, 0, b + d), descent, damped, step.vector)
    held_back = gain_behind_clamp(*lax.stop_gradient((system, scales)))
    return _Proposal(step, reduced, damped, lax.stop_gradient(step.vector.dot(pull) / 2), held_back)


def _try(problem: TiledProblem, state: State, settings: Settings, proposal: _Proposal, noise: Array) -> Trial:
    step, reduced, damped, predicted, _ = proposal
    move = functools.partial(as_move, problem, state.values, reduced)
    wanted = correction = None
    if not isinstance(settings.method, GaussNewton):
        wanted = jnp.where(predicted > noise, _LEAST_RATIO * predicted, -np.inf)
    if wanted is not None and (inverse := step.inverse) and not problem.differentiable:
        # A graph's factorisation is so dear that even a good step is worth correcting.
        below = np.inf if settings.stiff else GOOD * predicted
        correction = Correction(
            jnp.where(step.has_inverse & (predicted > noise), below, -np.inf),
            lambda tried: move(second_order(reduced, inverse, damped, tried)),
        )
    perspective = reduced.system.perspective
    return try_step(problem, state.values, state.evaluation, perspective, move(step.vector), wanted, correction)


def _shows_ill_conditioning(proposal: _Proposal, solver: LinearSolver, floor: Array) -> Bool[Array, ""]:
    weak = (proposal.step.curvature < _WEAK) & (proposal.predicted > 4 * floor)
    if solver.stronger and solver.stronger.is_exact:
        weak |= proposal.step.report.iterations > _LONG_RUN
    return collectives.anywhere(weak)


def iterate(problem: TiledProblem, system: System, state: State, settings: Settings) -> State:
    """Tries one step from `system`, the model at `state.values`."""
    method, cost = settings.method, state.evaluation.cost
    guarded, negligible = not isinstance(method, GaussNewton), settings.tolerance * cost
    floor, noise = lax.stop_gradient(Rounding.at(problem, system, state.values, state.evaluation))
    target = _polished(settings, state.evaluation, floor)

    proposal = _propose(problem, system, state, settings, jnp.where(state.settled, target, negligible))
    report, predicted = proposal.step.report, proposal.predicted
    values, trial, decrease, length = _try(problem, state, settings, proposal, noise)

    # Below the noise of the cost, the model knows better than the measured decrease.
    unmeasurable = (predicted <= noise) & (abs(decrease) <= 2 * noise)
    ratio = jnp.where(unmeasurable, 1, decrease / predicted)
    solved = (report.positive | (report.iterations > 1)) & (predicted >= 0) & jnp.isfinite(trial.cost)
    accepted = solved & (ratio > _LEAST_RATIO) if guarded else solved
    if guarded:
        trial = dataclasses.replace(trial, cost=jnp.minimum(trial.cost, cost))
    values, evaluation = jax.tree.map(
        lambda new, old: jnp.where(accepted, new, old), (values, trial), (state.values, state.evaluation)
    )

    ratio = jnp.where(length < 1, 0, ratio)  # the model was poor, however well a part of its step did
    weak = solved & _shows_ill_conditioning(proposal, settings.linear_solver, floor)
    outcome = Outcome(accepted, report.positive, ratio, predicted, predicted <= negligible, solved & unmeasurable, weak)
    control, stalled = adapt(state.control, method, outcome)

    small = solved & (predicted * state.control.hiding(method) <= negligible)
    small &= proposal.held_back <= jnp.maximum(negligible, noise)
    stalled |= small & ~report.finished
    settled = small & report.finished & (unmeasurable | (abs(decrease) <= negligible))
    settled |= state.settled & settings.polish
    last = (state.iterations + 1 >= settings.max_iterations) | stalled | control.at_limit
    done = settled & (~settings.polish | last | (solved & (predicted <= target)))
    at_floor = (evaluation.cost <= 4 * floor) & (predicted <= 4 * floor)
    exact = lax.cond(at_floor, fits_exactly, lambda *_: False, *lax.stop_gradient((problem, evaluation.cost)))
    outgrown = (settings.may_widen | settings.may_strengthen) & control.ill_conditioned
    outgrown |= settings.may_widen & done & (floor > 10 * negligible)
    reasons = {
        Status.EXACT_FIT: exact,
        Status.PRECISION_LIMIT: at_floor | outgrown | (control.at_limit & ~done),
        Status.CONVERGED: done,
        Status.STALLED: stalled,
    }
    status = first_true([(holds, int(reason)) for reason, holds in reasons.items()], RUNNING).astype(state.status.dtype)
    counts = state.iterations + 1, state.linear_iterations + report.iterations
    return State(values, evaluation, control, settled, *counts, status, report.memory)


def _polished(settings: Settings, evaluation: Evaluation, floor: Float[Array, ""]) -> Float[Array, ""]:
    """The gain of a step at which polishing ends."""
    share = jnp.minimum(1e-4 * settings.tolerance, 1e-2 * STATIONARY / jnp.maximum(evaluation.rows, 1))
    return jnp.maximum(jnp.maximum(share, 1e-14) * evaluation.cost, 4 * floor)
