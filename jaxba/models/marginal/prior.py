"""A Gaussian prior on many values, which follows them when the whole world moves.

A prior that is linear in the values' own steps is blind to the gauge only where it was made. Once the values move, it
would claim to know their heading or their scale. So this one first moves them all, as one body, until one pose is back
where it was. It is linear in what remains, and in that move, of which it then feels nothing but what it truly knows.
"""

import dataclasses
import enum
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, look_up, positive
from jaxba.geometry import se3, so3
from jaxba.geometry.groups import GROUPS, Group
from jaxba.geometry.losses import Loss, Squared
from jaxba.geometry.similarity import Similarity
from jaxba.models.gauge.roles import Measures, Role, moved
from jaxba.solver.derivatives.marginal import marginal_root
from jaxba.solver.manifolds import Manifold
from jaxba.solver.problem import Factor, Problem, Slot

type Stacks = list[Array]  # the values of each variable that the prior reads


class _Kind(NamedTuple):
    role: enum.Enum | None
    manifold: Manifold
    axes: tuple[int, ...]
    count: int  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class _Prior:
    """The first value is the pose that is put back, if it is one."""

    kinds: tuple[_Kind, ...]
    rescales: bool

    @property
    def _group(self) -> Group:
        return next(group for group in GROUPS.values() if group.dof == self.kinds[0].manifold.dof)

    @property
    def move_size(self) -> int:
        """For cameras: a tilt, a turn about gravity, a shift, and a growth."""
        return self._group.dof if self.kinds[0].role is Role.BODY else 8 * (self.kinds[0].role is Role.CAMERA)

    def steps(self, stacks: Stacks, starts: Stacks) -> Float[Array, "unknowns"]:
        each = (jax.vmap(kind.manifold.step_to)(*pair) for kind, *pair in zip(self.kinds, stacks, starts))
        return jnp.concatenate([x[:, np.array(kind.axes)].ravel() for kind, x in zip(self.kinds, each)])

    def _carried(self, stacks: Stacks, source: Array, target: Array) -> Stacks:
        """The poses of a graph, after the motion that takes one pose to another."""
        group = self._group
        return [group.compose(target[None], group.between(source[None], stacks[0])), *stacks[1:]]

    def _moved(self, stacks: Stacks, scale: Array, rotation: Array, source: Array, target: Array) -> Stacks:
        change = Similarity(scale, rotation, target - scale * so3.apply(rotation, source)).for_all()
        return [moved(kind.role, x, change) for kind, x in zip(self.kinds, stacks)]

    def _size(self, stacks: Stacks) -> Float[Array, ""]:
        places = [se3.center(stacks[0]), *(x for kind, x in zip(self.kinds, stacks) if kind.role is Role.POINT)]
        return jnp.sqrt(positive(((jnp.concatenate(places) - places[0][:1]) ** 2).sum()))

    def nudged(self, starts: Stacks, move: Float[Array, "move"], down: Float[Array, "3"]) -> Stacks:
        """To first order."""
        if self.kinds[0].role is Role.BODY:
            return self._carried(starts, starts[0][0], self._group.retract(starts[0][0], move))
        center, turn = se3.center(starts[0][0]), so3.hat(move[:3] + move[3] * down)
        return self._moved(starts, 1 + move[7], so3.identity(turn) + turn, center, center + move[4:7])

    def put_back(self, stacks: Stacks, starts: Stacks, down: Array) -> tuple[Stacks, Float[Array, "move"]]:
        """The values with the first one at its start, and the move that this undoes."""
        now, then = stacks[0][0], starts[0][0]
        if self.kinds[0].role is Role.BODY:
            return self._carried(stacks, now, then), self.kinds[0].manifold.step_to(now, then)
        rotation, source, target = so3.multiply(then[:, :3].T, now[:, :3]), se3.center(now), se3.center(then)
        scale = self._size(starts) / self._size(stacks) if self.rescales else jnp.ones((), now.dtype)
        # A further turn of the world about gravity changes this turn and leaves this tilt alone, however large it is.
        w, vector = jnp.split(so3.to_quaternion(rotation.T), [1])
        along = (vector * down).sum(keepdims=True)
        across = vector - along * down
        tilt = 2 * (w * across - along * jnp.cross(down, across)) / jnp.sqrt(positive(w**2 + along**2))
        move = tilt, 2 * jnp.arctan2(along, positive(w)), source - target, -jnp.log(scale)[None]
        return self._moved(stacks, scale, rotation, source, target), jnp.concatenate(move)

    def __call__(self, *arguments: Any) -> Float[Array, "unknowns"]:
        *values, (starts, root, by_move, residual), gravity = arguments
        ends = itertools.accumulate(kind.count for kind in self.kinds)
        stacks = [jnp.stack(values[end - kind.count : end]) for kind, end in zip(self.kinds, ends)]
        if self.move_size:
            stacks, move = self.put_back(stacks, starts, _unit(gravity))
            residual += by_move @ move
        return residual + root @ self.steps(stacks, starts)


def _unit(gravity: Float[Array, "3"]) -> Float[Array, "3"]:
    return gravity / jnp.sqrt(positive((gravity**2).sum()))


def linearized_prior(
    problem: Problem,
    neighbours: dict[str, Int[Array, "n"]],
    root: Float[Array, "unknowns unknowns"],
    residual: Float[Array, "unknowns"],
    rounding: Float[Array, "unknowns"],
    gravity: Float[Array, "3"],
    measures: Measures | None,
) -> Factor:
    """The factor `residual + root @ step` around the neighbours' values. Information below `rounding` is none."""
    variables = [(problem.variables[name], index) for name, index in neighbours.items()]
    kinds = tuple(_Kind(x.role, x.manifold, x.free_axes, len(index)) for x, index in variables)
    prior, starts = _Prior(kinds, measures is Measures.SHAPE), [look_up(x.values, index) for x, index in variables]
    by_move = jnp.zeros((len(root), prior.move_size), root.dtype)
    if prior.move_size:
        steps = jax.jacfwd(lambda move: prior.steps(prior.nudged(starts, move, _unit(gravity)), starts))(by_move[0])
        by_move = root @ steps
        by_move = jnp.where(((by_move**2).sum(0) > 4 * rounding @ steps**2)[None], by_move, 0)
    slots = tuple(Slot(name, index[i : i + 1]) for name, index in neighbours.items() for i in range(len(index)))
    data = jax.tree.map(lambda x: x[None], (starts, root, by_move, residual))
    return Factor(prior, slots, data, gravity, loss=Squared(), prior=True, stiff=True, measures=measures)


def marginal_prior(
    problem: Problem,
    loss: Loss,
    neighbours: dict[str, Int[Array, "n"]],
    staying: dict[str, Bool[Array, "n"]],
    gravity: Float[Array, "3"],
    measures: Measures | None,
) -> Factor:
    """What all of a problem's factors say about the neighbours, or about those of them that are `staying`."""
    return linearized_prior(problem, neighbours, *marginal_root(problem, loss, neighbours, staying), gravity, measures)
