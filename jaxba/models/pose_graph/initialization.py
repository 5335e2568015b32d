"""The gauge of a pose graph, and its rotation-first initialisation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxba.arrays import Array, where
from jaxba.geometry import so3
from jaxba.geometry.groups import Group
from jaxba.geometry.losses import Squared
from jaxba.solver import incidence as graph
from jaxba.solver.factors.cost import evaluate
from jaxba.solver.factors.layout import take
from jaxba.solver.factors.recomputed import Part
from jaxba.solver.factors.tiles import Row, TiledProblem, Values
from jaxba.solver.job import Frame
from jaxba.solver.problem import Variable

SolveLinear = Callable[[TiledProblem, Values], Values]

_BRIDGE, _MOST_ROUNDS = 1e-9, 10


@dataclasses.dataclass(frozen=True)
class GraphFrame(Frame):
    """Holds the first pose of each connected part that has nothing fixed."""

    group: Group
    initialize: bool

    def _exact(self, poses: Array) -> Array:
        rotations, *rest = self.group.split(poses)
        return poses if poses.ndim == 2 else self.group.join(so3.project(rotations), *rest)

    def projected(self, values: Values) -> Values:
        return {"poses": self._exact(values["poses"])}

    def enter(self, problem: TiledProblem, observed: Values) -> tuple[TiledProblem, Any]:
        variable, seen = problem.variables["poses"], observed["poses"]
        count, poses = (
            len(variable),
            where(seen, variable.values, self.group.identity().astype(variable.values.dtype)[None]),
        )
        sound = True if poses.ndim == 2 else so3.is_near_rotation(self.group.split(poses)[0]).all()
        fixed, order = ~variable.unfixed().any(1), jnp.arange(count, dtype=np.int32)
        if problem.factors:
            parts = graph.components(problem, "poses", seen)
            fixed |= order == take(jnp.full(count, count, np.int32).at[parts].min(jnp.where(fixed, -1, order)), parts)
        variables = {"poses": dataclasses.replace(variable, values=self._exact(poses), fixed=fixed)}
        guess = RotationsFirst(self.group) if self.initialize and variable.width and problem.factors else None
        return dataclasses.replace(
            problem, variables=variables, well_formed=problem.well_formed & sound, guess=guess
        ), (fixed, variable.values)

    def leave(self, context: Any, solved: Values) -> Values:
        (fixed, given), poses = context, solved["poses"]
        return {"poses": where(fixed, given, self.group.error(poses) if poses.ndim == 2 else self._exact(poses))}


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

    def __call__(self, problem: TiledProblem, solve_linear: SolveLinear) -> Values:
        factor = problem.factors[0]
        own = jnp.ones(factor.valid.shape, factor.row.data.dtype) if factor.row.weight is None else factor.row.weight
        if isinstance(factor.row.loss, Squared):
            return self._fit(problem, solve_linear, own)
        # Odometry is what is trusted, or else joins each pose to the next. Other edges only bridge its gaps.
        chained = (abs(factor.indices[0] - factor.indices[1]) == 1)[:, None]  # type: ignore[operator]
        chained |= False if factor.row.trusted is None else factor.row.trusted

        def refit(state: Any) -> Any:
            number, values, cost, _ = state
            slopes = Part.at(problem, 0, values).map(lambda model: model.slope[None])[0]
            weights = jnp.where(number == 0, jnp.where(chained, own, _BRIDGE * own), slopes)
            fitted = self._fit(problem.with_values(values), solve_linear, weights)
            found = evaluate(problem, fitted).cost
            values = {"poses": jnp.where(found < cost, fitted["poses"], values["poses"])}
            return number + 1, values, jnp.fmin(found, cost), (number == 0) | (found < 0.9 * cost)

        start = np.int32(0), problem.values, evaluate(problem, problem.values).cost, True
        return lax.while_loop(lambda state: state[3] & (state[0] < _MOST_ROUNDS), refit, start)[1]

    def _fit(self, problem: TiledProblem, solve_linear: SolveLinear, slopes: Float[Array, "edges 1"]) -> Values:
        group, factor, poses = self.group, problem.factors[0], problem.variables["poses"]
        turns, shifts, stretches = group.split(jnp.moveaxis(factor.row.data[..., 0], -1, 0))
        (edges, n), information, first = shifts.shape, factor.row.information, factor.indices[0]
        weights = jnp.ones((group.dof, edges), shifts.dtype) if information is None else information[..., 0]
        weights = weights if weights.ndim == 2 else weights.diagonal().T
        identity, has_scale = jnp.broadcast_to(jnp.eye(n, dtype=shifts.dtype), turns.shape), group.dof == 7

        def stage(number: Array, state: Any) -> Any:
            # One program serves all stages. It solves for n vectors at once, as the rows of a rotation need.
            rotations, translations, scales = state

            def pick(for_rotations: Array, for_scales: Array, for_translations: Array) -> Array:
                return jnp.where(
                    number == 0, for_rotations, jnp.where(number == 1 + has_scale, for_translations, for_scales)
                )

            moves = take(scales, first)[:, None] * so3.apply(take(rotations, first), shifts)
            data = pick(turns.mT, identity, identity), pick(0 * moves, jnp.log(stretches)[:, None], moves)
            weight = pick(weights[group.rotation].mean(0), weights[-1], weights[group.translation].mean(0))[:, None]
            weight *= slopes  # which include the edges' own weights
            row = Row(tuple(jnp.moveaxis(x, 0, -1)[..., None] for x in data), None, weight, None, Squared())
            starts = pick(rotations.swapaxes(0, 1), jnp.log(scales)[None, :, None], translations[None])
            linear = dataclasses.replace(factor, residual=_linear, row=row)
            variables = {"poses": Variable(starts[0], fixed=poses.fixed)}
            x = solve_linear(TiledProblem(variables, (linear,), problem.well_formed), {"poses": starts})["poses"]
            return (
                pick(_nearby_rotations(x.swapaxes(0, 1)), rotations, rotations),
                pick(translations, translations, x[0]),
                pick(scales, jnp.exp(x[0, :, 0]), scales),
            )

        guessed = group.join(*lax.fori_loop(0, 2 + has_scale, stage, group.split(poses.values)))
        return {"poses": where(poses.unfixed().any(1), guessed, poses.values)}
