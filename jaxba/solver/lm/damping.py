"""How the damping follows the outcome of each step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxba.arrays import Array, Values, first_true
from jaxba.solver.devices import collectives
from jaxba.solver.factors.linearize import System
from jaxba.solver.factors.tiles import TiledProblem
from jaxba.solver.factors.vectors import Vector, from_vector, to_vector
from jaxba.solver.options import GaussNewton, Method
from jaxba.solver.result import Control

_MOST_DAMPING = 1e20
GOOD = 0.75  # a step is good if it gains this share of what was predicted


class Outcome(NamedTuple):
    """What a step has shown."""

    solved: Bool[Array, ""]  # the linear solver gave a direction of descent, and its cost is finite
    accepted: Bool[Array, ""]
    positive: Bool[Array, ""]  # the linear solver found the system positive definite
    ratio: Float[Array, ""]  # of the decrease to its prediction
    decrease: Float[Array, ""]
    predicted: Float[Array, ""]
    negligible: Bool[Array, ""]  # the prediction is within the tolerance
    unmeasurable: Bool[Array, ""]  # both are within the cost's rounding noise
    ill_conditioned: Bool[Array, ""]


def understatement(control: Control, method: Method) -> Float[Array, ""]:
    """The factor by which the damping may shrink the predicted gain along a direction of little curvature."""
    return jnp.maximum(1, (control.damping + jnp.max(method.point_damping, initial=0)) / (100 * control.least_damping))


def adapt_damping(control: Control, method: Method, outcome: Outcome) -> tuple[Control, Bool[Array, ""]]:
    """The control for the next step, and whether no damping can help.

    The damping changes by constant factors, which keeps the derivative of unrolled steps exact.
    """
    rounding_failed = ~outcome.positive & (control.damping <= 30 * control.least_damping)
    least = jnp.where(rounding_failed, 4 * control.least_damping, control.least_damping)
    good = outcome.ratio > GOOD
    if isinstance(method, GaussNewton):
        damping, stalled = jnp.maximum(method.damping, least), ~outcome.accepted & ~rounding_failed
    else:
        factors = [(outcome.negligible, 1e-3), (good, control.shrink_factor), (outcome.ratio > 0.25, 1.0)]
        factor = first_true(factors, 2.0)
        factor = jnp.where(outcome.accepted, factor, 4 * 2 ** jnp.minimum(control.rejections, 6).astype(factor.dtype))
        damping = jnp.clip(factor * control.damping, least, _MOST_DAMPING)
        stalled = ~outcome.accepted & (control.damping >= _MOST_DAMPING)
    futile = outcome.solved & outcome.unmeasurable & (outcome.predicted >= control.predicted)
    futile &= understatement(control, method) == 1
    adapted = Control(
        damping=damping,
        least_damping=least,
        # After a poor step the damping falls slowly, or it would swing between too little and too much.
        shrink_factor=jnp.where(good, jnp.maximum(0.7 * control.shrink_factor, 0.1), 0.5),
        rejections=jnp.where(outcome.accepted, 0, control.rejections + 1),
        predicted=outcome.predicted,
        futile_steps=control.futile_steps + futile.astype(np.int32),
        begun=jnp.array(True),
        in_float64=control.in_float64,
        ill_conditioned=control.ill_conditioned | outcome.ill_conditioned,
    )
    return adapted, stalled


def flattening(control: Control, cost: Float[Array, ""]) -> Float[Array, ""]:
    """The share of a robust loss's own curvature that the next model has. See `RowModel.weigh_change`.

    That curvature holds only nearby, so the share grows as steps get smaller: from none while they gain a quarter of
    the cost, through a half at 1%. At most, a residual on a loss's straight part moves ten times as far as without.
    """
    gain = control.predicted / cost
    return jnp.where(gain >= 0, jnp.clip(1 - 1.3 * gain**0.2, 0, 0.9), 0)


def clamped_diagonal(problem: TiledProblem, system: System, values: Values, cost: Float[Array, ""]) -> Vector:
    """What the damping multiplies: the Hessian's diagonal, but no less than a floor.

    An axis that hardly matters where the values are now, such as a camera's distance from points on its optical axis,
    would otherwise be free to jump by any amount. The floor charges a value its share of the cost for a step as large
    as the values themselves, so it does not depend on units. Points that have limits of their own need none.
    """
    floors, free = {}, from_vector(problem, system.free)
    for name, variable in problem.variables.items():
        sizes = jnp.where(free[name], variable.magnitudes(lax.stop_gradient(values[name])), 0)
        size, count = collectives.largest(sizes.max(0, initial=0)), free[name].sum(0, dtype=cost.dtype)
        size = jnp.maximum(size, 1) if variable.manifold.dof is None else jnp.where(size > 0, size, 1)
        count = collectives.total(count) if variable.eliminate else count
        # As a power of two it is constant nearby, which keeps the derivative of unrolled steps exact.
        floor = jnp.exp2(jnp.floor(jnp.log2(lax.stop_gradient(cost / jnp.maximum(count, 1) / size**2))))
        floors[name] = jnp.broadcast_to(floor[None], sizes.shape)
    clamped = jax.tree.map(jnp.maximum, system.diagonal, to_vector(problem, floors))
    return clamped if system.limit is None else Vector(clamped.reduced, system.diagonal.eliminated)


def gain_held_by_floor(system: System, clamped: Vector) -> Float[Array, ""]:
    """The most that one axis could gain by itself, among those that the floor holds back."""

    def most(gradient: Array, diagonal: Array, clamped: Array, free: Array) -> Array:
        return jnp.where(free & (clamped > diagonal), gradient**2 / diagonal / 2, 0)

    gains = jax.tree.map(most, system.gradient, system.diagonal, clamped, system.free)
    of_eliminated = functools.reduce(jnp.maximum, gains.eliminated, jnp.zeros((), gains.reduced.dtype))
    return collectives.largest(jnp.maximum(gains.reduced.max(initial=0), of_eliminated.max(initial=0)))
