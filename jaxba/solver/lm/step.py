"""One iteration of the loop, as named stages. `iterate` shows their order."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxba.arrays import Array, Values
from jaxba.solver.devices import collectives
from jaxba.solver.factors.cost import Evaluation
from jaxba.solver.factors.linearize import System, linearize
from jaxba.solver.factors.tiles import TiledProblem
from jaxba.solver.factors.vectors import Vector
from jaxba.solver.linear.schur import Reduced, eliminate
from jaxba.solver.linear.solvers import Step, solve_step
from jaxba.solver.lm.damping import GOOD, Outcome, adapt_damping, clamped_diagonal, flattening, gain_held_by_floor
from jaxba.solver.lm.state import Settings, State
from jaxba.solver.lm.stopping import Thresholds, check_stopping
from jaxba.solver.lm.trial import Correction, Trial, as_move, search_along, second_order

_LEAST_RATIO = 1e-3  # of the decrease to its prediction, for a step to be kept
# With less curvature along a step than this share of the diagonal's, the system is ill-conditioned: float32 and
# loose PCG then leave the values far off at nearly the best cost. Photo collections have 4e-5 and more, and a video
# of 200 frames has 2e-6.
_WEAK_CURVATURE = 1e-5
# After this many PCG steps, a direct solver that is compiled already is also the faster.
_LONG_PCG_RUN = 150


class Proposal(NamedTuple):
    step: Step
    reduced: Reduced
    damped: Vector  # the damping times the step
    predicted: Float[Array, ""]  # the decrease of the cost
    held_back: Float[Array, ""]  # a further decrease that the floor under the diagonal may have prevented


@jax.named_scope("lm_iteration")
def iterate(problem: TiledProblem, system: System, state: State, settings: Settings) -> State:
    """Tries one step from `system`, the model at `state.values`."""
    thresholds = Thresholds.at(problem, system, state, settings)
    proposal = propose_step(problem, system, state, settings, thresholds)
    trial = try_step(problem, state, settings, proposal, thresholds)
    outcome = judge_step(settings, proposal, trial, thresholds)
    values, evaluation = accept_or_reject(state, settings, trial, outcome)
    control, stalled = adapt_damping(state.control, settings.method, outcome)

    report = proposal.step.report
    counts = state.iterations + 1, state.linear_iterations + report.iterations
    after = State(
        values, evaluation, control, state.settled, *counts, state.status, report.directions, state.exact_fit_cost
    )
    return check_stopping(problem, settings, state, after, outcome, thresholds, proposal.held_back, report, stalled)


def model_at(problem: TiledProblem, state: State, settings: Settings) -> System:
    """The model for the next step, and for those that follow if it is rejected."""
    if not settings.guarded:
        return linearize(problem, state.values)
    if not problem.differentiable:  # unrolled steps keep a model that does not depend on the step before
        problem = problem.with_flattening(flattening(state.control, state.evaluation.cost))
    # A point may be drawn towards a camera for ever smaller gains. Damping its depth by at least this much stops it
    # once those gains are near the tolerance.
    floor = settings.tolerance * jnp.where(state.settled, 1e-6, 1e-2).astype(settings.tolerance.dtype)
    return linearize(problem, state.values, damping=jnp.maximum(state.control.damping, lax.stop_gradient(floor)))


def propose_step(
    problem: TiledProblem, system: System, state: State, settings: Settings, thresholds: Thresholds
) -> Proposal:
    """Solves the damped model. A step that gains so little that it could be the last is solved tightly."""
    control, scales = state.control, system.diagonal
    if settings.guarded:
        scales = clamped_diagonal(problem, system, state.values, state.evaluation.cost)
    point_damping = control.damping + jnp.ravel(settings.method.point_damping)
    damping = Vector(control.damping * scales.reduced, [point_damping * d for d in scales.eliminated])
    reduced, descent = eliminate(system, damping), jax.tree.map(jnp.negative, system.gradient)
    last_gain = jnp.where(state.settled, thresholds.polished, thresholds.negligible)
    enough = None if problem.differentiable else 2 * last_gain
    step = solve_step(reduced, descent, settings.linear_solver, enough, state.directions, control.ill_conditioned)

    # A held unknown has a step of zero, and its gradient and damping may be anything.
    damped = jax.tree.map(lambda d, x: jnp.where(x == 0, 0, d * x), damping, step.vector)
    pull = jax.tree.map(lambda b, d, x: jnp.where(x == 0, 0, b + d), descent, damped, step.vector)
    held_back = gain_held_by_floor(*lax.stop_gradient((system, scales)))
    return Proposal(step, reduced, damped, lax.stop_gradient(step.vector.dot(pull) / 2), held_back)


def try_step(
    problem: TiledProblem, state: State, settings: Settings, proposal: Proposal, thresholds: Thresholds
) -> Trial:
    """Takes the step and measures its cost. Levenberg-Marquardt corrects or shortens one that gains too little."""
    step, reduced, damped, predicted, _ = proposal
    move, measurable = functools.partial(as_move, problem, state.values, reduced), predicted > thresholds.noise
    wanted = jnp.where(measurable, _LEAST_RATIO * predicted, -np.inf) if settings.guarded else None
    correction = None
    if settings.guarded and (inverse := step.inverse) and not problem.differentiable:
        # Factoring a pose graph takes so long that even a good step is worth correcting.
        below = jnp.where(step.has_inverse & measurable, np.inf if settings.stiff else GOOD * predicted, -np.inf)
        correction = Correction(below, lambda tried: move(second_order(reduced, inverse, damped, tried)))
    spacing = reduced.system.spacing
    return search_along(problem, state.values, state.evaluation, spacing, move(step.vector), wanted, correction)


def judge_step(settings: Settings, proposal: Proposal, trial: Trial, thresholds: Thresholds) -> Outcome:
    """Compares the decrease with its prediction."""
    report, predicted, fallback = proposal.step.report, proposal.predicted, settings.linear_solver.stronger
    solved = (report.positive | (report.iterations > 1)) & (predicted >= 0) & jnp.isfinite(trial.evaluation.cost)
    # Below the noise of the cost, the model knows better than the measured decrease.
    unmeasurable = (predicted <= thresholds.noise) & (abs(trial.decrease) <= 2 * thresholds.noise)
    ratio = jnp.where(unmeasurable, 1, trial.decrease / predicted)

    weak = (proposal.step.curvature < _WEAK_CURVATURE) & (predicted > 4 * thresholds.floor)
    if fallback and fallback.is_exact:
        weak |= report.iterations > _LONG_PCG_RUN
    return Outcome(
        solved=solved,
        accepted=solved & (ratio > _LEAST_RATIO) if settings.guarded else solved,
        positive=report.positive,
        ratio=jnp.where(trial.length < 1, 0, ratio),  # the model was poor, however well a part of its step did
        decrease=trial.decrease,
        predicted=predicted,
        negligible=predicted <= thresholds.negligible,
        unmeasurable=unmeasurable,
        ill_conditioned=solved & collectives.anywhere(weak),
    )


def accept_or_reject(state: State, settings: Settings, trial: Trial, outcome: Outcome) -> tuple[Values, Evaluation]:
    evaluation = trial.evaluation
    if settings.guarded:  # the total may have risen by rounding, although the rows' changes add up to a decrease
        evaluation = dataclasses.replace(evaluation, cost=jnp.minimum(evaluation.cost, state.evaluation.cost))
    choose = functools.partial(jnp.where, outcome.accepted)
    return jax.tree.map(choose, (trial.values, evaluation), (state.values, state.evaluation))
