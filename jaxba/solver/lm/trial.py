"""Takes a step on trial, without letting it gain by pushing a point behind a camera."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, anywhere_in_batch, first_true
from jaxba.geometry import so3
from jaxba.models.gauge.anchors import Straight
from jaxba.solver.devices import collectives
from jaxba.solver.factors.cost import Evaluation, evaluate
from jaxba.solver.factors.layout import add_at
from jaxba.solver.factors.row_model import RowModel
from jaxba.solver.factors.tiles import TiledProblem, Values
from jaxba.solver.factors.vectors import Vector, from_vector, to_vector
from jaxba.solver.kernels import tile_sums
from jaxba.solver.linear.schur import Reduced
from jaxba.solver.manifolds import POSE
from jaxba.solver.problem import Variable


class Trial(NamedTuple):
    """Only the values have a derivative."""

    values: Values
    evaluation: Evaluation
    decrease: Float[Array, ""]  # that the step may claim
    length: Float[Array, ""]  # the share of the step that was taken


class Move(NamedTuple):
    """A step along the variables' own axes, with what anchored points need to take it to second order."""

    step: Vector
    straight: Straight | None


class Correction(NamedTuple):
    """Takes out the error that the residuals' curvature leaves in a step (a second-order correction)."""

    below: Float[Array, ""]  # it is tried for a step that gains less than this
    find: Callable[[Values], Move]  # from the values after the whole step


class _Path(NamedTuple):
    """The step that is taken is share * (length * step + length^2 * correction)."""

    length: Float[Array, ""]
    share: Float[Array, "..."]  # for each eliminated value
    correction: Move | None


class _Attempts(NamedTuple):
    last: Trial
    path: _Path
    action: Int[Array, ""]  # what to try next
    shortenings: Int[Array, ""]
    uncorrected: Float[Array, ""]  # the decrease before the correction, or NaN until that is tried


_DONE, _FIRST, _SHORTEN, _CORRECT, _UNDO, _HALVE = range(6)


def as_move(problem: TiledProblem, values: Values, reduced: Reduced, step: Vector) -> Move:
    """For anchored points, this takes half a PCG step."""
    system = reduced.system
    if system.perspective is None:
        return Move(system.own_step(step), None)
    steps, host = from_vector(problem, step), problem.variables[str(problem.eliminated)].anchors.variable  # type: ignore[union-attr]
    poses, rotations = problem.variables[host], values[host][..., :3]
    weights = poses.spread_axes(from_vector(problem, system.diagonal)[host])[:, :3].sum(1, keepdims=True)
    turns = so3.apply(rotations.mT, poses.spread_axes(steps[host])[:, :3])
    turn = (weights * turns).sum(0) / jnp.where(weights.sum() > 0, weights.sum(), 1)

    def straight_part(name: str, variable: Variable) -> Array:
        if variable.manifold is not POSE or not variable.width:
            return jnp.zeros_like(steps[name])
        slides = variable.spread_axes(steps[name])[:, 3:]
        shared = so3.apply(rotations, turn[None]) if name == host else jnp.zeros_like(slides)
        return variable.select_axes(jnp.concatenate([shared, slides], 1))

    x = to_vector(problem, {name: straight_part(name, variable) for name, variable in problem.variables.items()})
    answer = Vector(step.reduced, reduced.to_eliminated(-x.reduced))
    return Move(system.own_step(step), Straight(system.own_step(answer).eliminated, turn))


def _moved(problem: TiledProblem, values: Values, perspective: Array | None, move: Move, path: _Path) -> Values:
    length, share, correction = path
    move = jax.tree.map(lambda x, c: x + length * c, move, correction) if correction else move
    step, straight = jax.tree.map(lambda x: length * x, move)
    step = Vector(step.reduced, [share * x for x in step.eliminated])
    straight = straight and straight._replace(shifts=[share * x for x in straight.shifts])
    return problem.retract(values, from_vector(problem, step), straight, perspective)


def try_step(
    problem: TiledProblem,
    values: Values,
    before: Evaluation,
    perspective: Float[Array, "n"] | None,
    move: Move,
    wanted: Float[Array, ""] | None,
    correction: Correction | None,
) -> Trial:
    """With `wanted`, the step is mended where that costs far less than to solve for another. In this order:

    - A point that would pass behind a camera takes a quarter of its step, and failing that none. A row that passes all
      the same claims no gain.
    - A poor step gets the `correction`, and loses it again if that is no better.
    - A step that gains less than `wanted` is halved, twice at most.
    """
    constant = lax.stop_gradient((dataclasses.replace(problem, differentiable=False), values, perspective, move))
    step = move.step
    indices = [factor.row_index if factor.depth and step.eliminated else None for factor in problem.factors]

    def crossings(after: Evaluation) -> list[Bool[Array, "tiles rows"]]:
        return [now & ~then for now, then in zip(after.rows_behind, before.rows_behind)]

    def attempt(path: _Path) -> Trial:
        moved = _moved(*constant, path)
        after, decrease = evaluate(constant[0], moved), jnp.zeros_like(before.cost)
        for old, new, crossed in zip(before.row_costs, after.row_costs, crossings(after)):
            # XLA gives a lone sum to a library whose threads take long to wake, so it is taken in two parts.
            gains, losses = tile_sums(
                [jnp.where(crossed, 0, old - new), jnp.where(crossed, jnp.minimum(old - new, 0), 0)]
            )
            decrease += (gains + losses).sum()
        return Trial(moved, after, collectives.total(decrease), path.length)

    def shortened(carry: _Attempts) -> Array:
        share, after = carry.path.share, crossings(carry.last.evaluation)
        crossed = sum(index.sum(c.astype(share.dtype)) for index, c in zip(indices, after) if index)
        return jnp.where(crossed > 0, jnp.where(carry.shortenings < 1, share / 4, 0), share)

    def next_path(carry: _Attempts) -> _Path:
        action, (length, share, corrected) = carry.action, carry.path
        share = lax.cond(action == _SHORTEN, shortened, lambda _: share, carry)
        if correction:
            kept = jax.tree.map(lambda x: jnp.where(action == _UNDO, 0, x), corrected)
            found = lax.cond(anywhere_in_batch(action == _CORRECT), correction.find, lambda _: kept, carry.last.values)
            corrected = jax.tree.map(functools.partial(jnp.where, action == _CORRECT), found, kept)
        halves = (action == _HALVE) | ((action == _UNDO) & ~(carry.uncorrected >= wanted))
        return _Path(jnp.where(halves, length / 2, length), share, corrected)

    def next_attempt(carry: _Attempts) -> _Attempts:
        path, shortenings = next_path(carry), carry.shortenings + (carry.action == _SHORTEN)
        trial, corrected = attempt(path), carry.action == _CORRECT
        uncorrected = jnp.where(corrected, jnp.nan_to_num(carry.last.decrease, nan=-np.inf), carry.uncorrected)
        crossed = [c.any() for index, c in zip(indices, crossings(trial.evaluation)) if index]
        choices = [
            (corrected & ~(trial.decrease > uncorrected), _UNDO),
            ((shortenings < 2) & collectives.anywhere(jnp.array(crossed, bool).any()), _SHORTEN),
            (bool(correction) & jnp.isnan(uncorrected) & (path.length == 1) & (trial.decrease < below), _CORRECT),
            ((path.length > 0.25) & ~(trial.decrease >= wanted), _HALVE),
        ]
        return _Attempts(trial, path, first_true(choices, _DONE).astype(np.int32), shortenings, uncorrected)

    one, below = jnp.ones_like(before.cost), correction.below if correction else -np.inf
    share = jnp.ones_like(step.eliminated[0]) if any(indices) else one
    path = _Path(one, share, jax.tree.map(jnp.zeros_like, move) if correction else None)
    if wanted is None:
        trial = attempt(path)
    else:
        start = _Attempts(Trial(constant[1], before, one, one), path, np.int32(_FIRST), np.int32(0), np.nan * one)
        trial, path, *_ = lax.while_loop(lambda carry: carry.action != _DONE, next_attempt, start)
    return trial._replace(values=_moved(problem, values, perspective, move, path)) if problem.differentiable else trial


def second_order(reduced: Reduced, inverse: Callable[[Array], Array], damped: Vector, tried: Values) -> Vector:
    """The step that the same factorisation gives for what the residuals at `tried` have beyond their linear model.

    Without it, a stiff edge or a long lens confines every step to a narrow, curved valley.
    """
    system, pull, own = reduced.system, jnp.zeros_like(damped.reduced), [0 * x for x in damped.eliminated]
    for part in (*system.parts, *system.other_parts):
        sums, by_value = part.sum(lambda chunk: chunk.map(RowModel.gradient_for, chunk.factor.gather(tried)), part.e)
        pull += add_at(len(pull), part.columns, sums) if part.c else 0
        own = [total + term for total, term in zip(own, by_value)] if part.e else own
    descent = jax.tree.map(lambda x, d: -x - d, Vector(collectives.total(pull), system.along_axes(own)), damped)
    return reduced.solve(descent, lambda right, _: (inverse(right), None))[0]
