"""How the damping follows the outcome of each step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, first_true, namespace, pytree
from jaxba.solver.devices import collectives
from jaxba.solver.factors.linearize import System
from jaxba.solver.factors.tiles import TiledProblem, Values
from jaxba.solver.factors.vectors import Vector, from_vector, to_vector
from jaxba.solver.options import GaussNewton, Method

_MOST = 1e20
FUTILE_STEPS = 3
GOOD = 0.75  # a step is good if it gains this share of what was predicted


@pytree
class Control:
    """What the loop remembers besides the values. A resumed solve goes on from it."""

    damping: Float[Array, ""]
    least_damping: Float[Array, ""]  # enough to keep the reduced matrix positive along a free gauge
    relief: Float[Array, ""]  # the factor on the damping after a good step
    rejections: Int[Array, ""]  # in a row
    predicted: Float[Array, ""]  # the decrease that the last step promised
    futile_steps: Int[Array, ""]  # too small to measure, and no smaller than the one before
    begun: Bool[Array, ""]  # a step has been tried
    in_float64: Bool[Array, ""]
    ill_conditioned: Bool[Array, ""]  # a step has run along a direction of very little curvature

    @classmethod
    def initial(cls, damping: Float[Array, ""], dtype: str, stiff: bool, ill_conditioned: bool) -> "Control":
        """A `stiff` problem, whose weights may differ by many orders, starts with as little floor as float64 allows."""
        number, zero = np.dtype(dtype).type, np.int32(0)
        least = number((1e-14 if stiff else 1e-11) if dtype == "float64" else 5e-7)
        flags = np.False_, np.bool_(dtype == "float64"), np.bool_(ill_conditioned)
        return cls(damping, least, number(1 / 3), zero, number(np.inf), zero, *flags)

    def after(self, earlier: "Control") -> "Control":
        """Goes on from `earlier`. What rounding needed in another precision says nothing about this one."""
        xp, same = namespace(self, earlier), self.in_float64 == earlier.in_float64
        kept = jax.tree.map(lambda new, old: xp.where(same, old, new).astype(new.dtype), self, earlier)
        return dataclasses.replace(
            kept,
            damping=xp.where(same, earlier.damping, xp.minimum(earlier.damping, 1)).astype(self.damping.dtype),
            begun=earlier.begun,
            ill_conditioned=self.ill_conditioned | earlier.ill_conditioned,
        )

    @property
    def at_limit(self) -> Bool[Array, ""]:
        """Whether steps have stopped getting smaller, at a size that rounding hides."""
        return self.futile_steps >= FUTILE_STEPS

    @property
    def needs_float64(self) -> Bool[Array, ""]:
        return self.in_float64 | self.ill_conditioned | self.at_limit

    def hiding(self, method: Method) -> Float[Array, ""]:
        """By how much the damping may understate the gain along a weak direction."""
        return jnp.maximum(1, (self.damping + jnp.max(method.point_damping, initial=0)) / (100 * self.least_damping))


class Outcome(NamedTuple):
    accepted: Bool[Array, ""]
    positive: Bool[Array, ""]  # the linear solver found the system positive definite
    ratio: Float[Array, ""]  # of the decrease to its prediction
    predicted: Float[Array, ""]
    negligible: Bool[Array, ""]
    unmeasurable: Bool[Array, ""]
    ill_conditioned: Bool[Array, ""]


def adapt(control: Control, method: Method, outcome: Outcome) -> tuple[Control, Bool[Array, ""]]:
    """The control for the next step, and whether no damping can help.

    The damping changes by constant factors, which keeps the derivative of unrolled steps exact.
    """
    rounding_failed = ~outcome.positive & (control.damping <= 30 * control.least_damping)
    least = jnp.where(rounding_failed, 4 * control.least_damping, control.least_damping)
    good = outcome.ratio > GOOD
    if isinstance(method, GaussNewton):
        damping, stalled = jnp.maximum(method.damping, least), ~outcome.accepted & ~rounding_failed
    else:
        factor = first_true([(outcome.negligible, 1e-3), (good, control.relief), (outcome.ratio > 0.25, 1.0)], 2.0)
        factor = jnp.where(outcome.accepted, factor, 4 * 2 ** jnp.minimum(control.rejections, 6).astype(factor.dtype))
        damping = jnp.clip(factor * control.damping, least, _MOST)
        stalled = ~outcome.accepted & (control.damping >= _MOST)
    futile = outcome.unmeasurable & (control.hiding(method) == 1) & (outcome.predicted >= control.predicted)
    adapted = Control(
        damping=damping,
        least_damping=least,
        # Relief is slow after a poor step, or the damping would swing between too little and too much.
        relief=jnp.where(good, jnp.maximum(0.7 * control.relief, 0.1), 0.5),
        rejections=jnp.where(outcome.accepted, 0, control.rejections + 1),
        predicted=outcome.predicted,
        futile_steps=control.futile_steps + futile.astype(np.int32),
        begun=jnp.array(True),
        in_float64=control.in_float64,
        ill_conditioned=control.ill_conditioned | outcome.ill_conditioned,
    )
    return adapted, stalled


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


def gain_behind_clamp(system: System, clamped: Vector) -> Float[Array, ""]:
    """The most that one axis could gain by itself, among those that the floor holds back."""

    def most(gradient: Array, diagonal: Array, clamped: Array, free: Array) -> Array:
        return jnp.where(free & (clamped > diagonal), gradient**2 / diagonal / 2, 0).max(initial=0)

    gains = jax.tree.map(most, system.gradient, system.diagonal, clamped, system.free)
    return collectives.largest(jnp.stack(jax.tree.leaves(gains)).max())
