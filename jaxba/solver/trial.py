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

from jaxba.arrays import Array
from jaxba.solver import collectives
from jaxba.solver.anchors import Bend
from jaxba.solver.cost import Evaluation, evaluate
from jaxba.solver.derivatives import RowModel
from jaxba.solver.kernels import tile_sums
from jaxba.solver.layout import add_at
from jaxba.solver.linearize import System
from jaxba.solver.manifolds import POSE
from jaxba.solver.schur import Reduced
from jaxba.solver.tiles import TiledProblem, Values
from jaxba.solver.vectors import Vector, from_vector, to_vector


class Trial(NamedTuple):
    """Only the values have a derivative."""

    values: Values
    evaluation: Evaluation
    decrease: Float[Array, ""]  # that the step may claim
    length: Float[Array, ""]  # the share of the step that was taken


class _Attempts(NamedTuple):
    last: Trial
    share: Float[Array, "..."]  # of its step, for each eliminated value
    count: Int[Array, ""]
    crosses: Bool[Array, ""]
    fails: Bool[Array, ""]


def bend_of(problem: TiledProblem, reduced: Reduced, step: Vector) -> Bend | None:
    """For anchored points, at the price of half a PCG step."""
    system = reduced.system
    if system.perspective is None:
        return None
    is_translation = {
        name: jnp.broadcast_to((np.array(v.free_axes, int) >= 3) & (v.manifold is POSE), (len(v), v.width))
        for name, v in problem.variables.items()
    }
    answer = reduced.to_eliminated(jnp.where(to_vector(problem, is_translation).reduced, -step.reduced, 0))
    return Bend(system.perspective, system.own_step(Vector(step.reduced, answer)).eliminated)


def _moved(
    problem: TiledProblem, values: Values, bend: Bend | None, step: Vector, length: Array, share: Array
) -> Values:
    shortened = Vector(length * step.reduced, [length * share * x for x in step.eliminated])
    bend = bend and bend._replace(by_translation=[length * share * x for x in bend.by_translation])
    return problem.retract(values, from_vector(problem, shortened), bend)


def try_step(
    problem: TiledProblem,
    values: Values,
    before: Evaluation,
    bend: Bend | None,
    step: Vector,
    wanted: Float[Array, ""] | None,
) -> Trial:
    """With `wanted`, a step that gains less is halved, twice at most. That costs far less than to solve for another.

    Also, a point that would pass behind a camera then takes a quarter of its step, and failing that none.
    A row that passes all the same claims no gain.
    """
    constant = lax.stop_gradient((dataclasses.replace(problem, differentiable=False), values, bend, step))
    indices = [factor.row_index if factor.depth and step.eliminated else None for factor in problem.factors]

    def crossings(after: Evaluation) -> list[Bool[Array, "tiles rows"]]:
        return [now & ~then for now, then in zip(after.rows_behind, before.rows_behind)]

    def attempt(length: Array, share: Array) -> Trial:
        moved = _moved(*constant, length, share)
        after, decrease = evaluate(constant[0], moved), jnp.zeros_like(before.cost)
        for old, new, crossed in zip(before.row_costs, after.row_costs, crossings(after)):
            decrease += tile_sums([jnp.where(crossed, jnp.minimum(old - new, 0), old - new)])[0].sum()
        return Trial(moved, after, collectives.total(decrease), length)

    def shorten(share: Array, count: Array, after: Evaluation) -> Array:
        crossed = sum(index.sum(c.astype(share.dtype)) for index, c in zip(indices, crossings(after)) if index)
        return jnp.where(crossed > 0, jnp.where(count < 2, share / 4, 0), share)

    def next_attempt(carry: _Attempts) -> _Attempts:
        share = lax.cond(
            carry.crosses, shorten, lambda share, *_: share, carry.share, carry.count, carry.last.evaluation
        )
        trial, count = attempt(carry.last.length * jnp.where(carry.fails, 0.5, 1), share), carry.count + ~carry.fails
        crossed = [c.any() for index, c in zip(indices, crossings(trial.evaluation)) if index]
        crosses = (count < 3) & collectives.anywhere(jnp.array(crossed, bool).any())
        return _Attempts(trial, share, count, crosses, ~crosses & (trial.length > 0.25) & ~(trial.decrease >= wanted))

    one = jnp.ones_like(before.cost)
    share = jnp.ones_like(step.eliminated[0]) if any(indices) else one
    if wanted is None:
        trial = attempt(one, share)
    else:
        start = _Attempts(Trial(constant[1], before, one, one), share, np.int32(0), np.False_, np.False_)
        trial, share, *_ = lax.while_loop(lambda x: (x.count == 0) | x.crosses | x.fails, next_attempt, start)
    return (
        trial._replace(values=_moved(problem, values, bend, step, trial.length, share))
        if problem.differentiable
        else trial
    )


def correct_step(
    problem: TiledProblem,
    system: System,
    inverse: Callable[[Array], Array],
    damped: Array,
    before: Evaluation,
    tried: Trial,
) -> Trial:
    """Takes out the error that the residuals' curvature left in a step, if that helps (a second-order correction).

    It reuses the step's factorisation. Without it, a stiff edge confines every step to a narrow, curved valley.
    """
    pull = damped
    for part in system.parts:
        sums, _ = part.sum(lambda chunk: chunk.map(RowModel.gradient_for, chunk.factor.gather(tried.values)))
        pull += add_at(len(pull), part.columns, sums)
    correction = Vector(-inverse(jnp.where(system.free.reduced, pull, 0)), [])
    corrected = try_step(problem, tried.values, before, None, correction, None)
    return jax.tree.map(functools.partial(jnp.where, corrected.decrease > tried.decrease), corrected, tried)
