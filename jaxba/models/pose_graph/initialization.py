"""Starting values for a pose graph: rotations first."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxba.arrays import Array, Values, first_true, take, where
from jaxba.geometry import so3
from jaxba.geometry.groups import Group
from jaxba.geometry.losses import Squared
from jaxba.models.gauge.graph_rule import with_first_poses_held
from jaxba.solver.problem import Factor, Problem, Variable
from jaxba.solver.rows import Row, for_each_row

SolveLinear = Callable[[Problem, Values], Values]

_BRIDGE, _MOST_ROUNDS = 1e-9, 10


def _linear(first: Array, second: Array, data: Any) -> Float[Array, "n"]:
    return second - data[0] @ first - data[1]


def _nearby_rotations(matrices: Float[Array, "poses n n"]) -> Float[Array, "poses n n"]:
    def unit(x: Array) -> Array:
        return x / jnp.linalg.norm(x, axis=1, keepdims=True)

    if matrices.shape[1] == 2:
        cos, sin = unit(jnp.stack([matrices[:, 0, 0] + matrices[:, 1, 1], matrices[:, 1, 0] - matrices[:, 0, 1]], 1)).T
        return jnp.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)
    x, y, z = (unit(matrices[:, i]) for i in range(3))
    x = unit(x + jnp.cross(y, z))
    y = unit(jnp.cross(z, x) + y - x * (x * y).sum(1, keepdims=True))
    return jnp.stack([x, y, jnp.cross(x, y)], 1)


@dataclasses.dataclass(frozen=True)
class RotationsFirst:
    """Finds rotations, then scales, then translations, each by linear least squares.

    For the rotations, that drops their orthogonality (the chordal relaxation), so there is no local minimum.

    Under a robust loss, each edge is weighted by the loss's slope at the best poses so far, and that is repeated. A
    false loop closure thus starts out as weak as the odometry makes it, and cannot fold the map. Comparing costs would
    not do, as a folded map can cost less. In case the given poses are no guide, the first round finds the odometry.
    """

    group: Group

    def __call__(self, problem: Problem, solve_linear: SolveLinear) -> Values:
        problem = with_first_poses_held(problem)  # in case it is another factor that holds the graph
        factor, name = problem.factors[0], problem.factors[0].slots[0].variable
        own = jnp.ones(factor.row_shape, factor.data.dtype) if factor.weights is None else factor.weights
        if isinstance(factor.loss, Squared):
            return {name: self._fit(problem, solve_linear, own)}
        # Odometry is what is trusted, or else joins each pose to the next. Other edges only bridge its gaps.
        chained = abs(factor.slots[0].index - factor.slots[1].index) == 1
        chained |= False if factor.trusted is None else factor.trusted

        def cost_and_slope(row: Row, values: list[Array]) -> Any:
            residual = row.call(factor.residual, values)
            return jax.value_and_grad(row.cost)(residual @ row.inform(residual))

        def measured(poses: Array) -> tuple[Array, Array, Array]:
            costs, slopes = for_each_row(problem.with_values({name: poses}), factor, cost_and_slope)
            return poses, costs.sum(), 2 * slopes

        def refit(state: Any) -> Any:
            number, best, _ = state
            poses, cost, slopes = best
            weights = jnp.where(number == 0, jnp.where(chained, own, _BRIDGE * own), slopes)
            fitted = measured(self._fit(problem.with_values({name: poses}), solve_linear, weights))
            best = jax.tree.map(lambda new, old: jnp.where(fitted[1] < cost, new, old), fitted, best)
            return number + 1, best, (number == 0) | (fitted[1] < 0.9 * cost)

        start = np.int32(0), measured(problem.values[name]), True
        return {name: lax.while_loop(lambda state: state[2] & (state[0] < _MOST_ROUNDS), refit, start)[1][0]}

    def _fit(self, problem: Problem, solve_linear: SolveLinear, slopes: Float[Array, "edges"]) -> Array:
        group, factor, name = self.group, problem.factors[0], problem.factors[0].slots[0].variable
        (turns, shifts, stretches), poses = group.split(factor.data), problem.variables[name]
        (edges, n), first = shifts.shape, factor.slots[0].index
        weights = jnp.ones((edges, group.dof), shifts.dtype) if factor.information is None else factor.information
        weights = (weights if weights.ndim == 2 else weights.diagonal(0, 1, 2)).T
        identity, has_scale = jnp.broadcast_to(jnp.eye(n, dtype=shifts.dtype), turns.shape), group.dof == 7

        def stage(number: Array, state: Any) -> Any:
            # One program serves all stages. It solves for n vectors at once, as the rows of a rotation need.
            rotations, translations, scales = state

            def pick(for_rotations: Array, for_scales: Array, for_translations: Array) -> Array:
                return first_true(
                    [(number == 0, for_rotations), (number == 1 + has_scale, for_translations)], for_scales
                )

            moves = take(scales, first)[:, None] * so3.apply(take(rotations, first), shifts)
            data = pick(turns.mT, identity, identity), pick(0 * moves, jnp.log(stretches)[:, None], moves)
            weight = pick(weights[group.rotation].mean(0), weights[-1], weights[group.translation].mean(0))
            starts = pick(rotations.swapaxes(0, 1), jnp.log(scales)[None, :, None], translations[None])
            linear = Factor(_linear, factor.slots, data, weights=weight * slopes, mask=factor.mask)
            x = solve_linear(Problem({name: Variable(starts[0], fixed=poses.fixed)}, (linear,)), {name: starts})[name]
            rotations = pick(_nearby_rotations(x.swapaxes(0, 1)), rotations, rotations)
            return rotations, pick(translations, translations, x[0]), pick(scales, jnp.exp(x[0, :, 0]), scales)

        guessed = group.join(*lax.fori_loop(0, 2 + has_scale, stage, group.split(poses.values)))
        return where(poses.unfixed().any(1), guessed, poses.values)
