"""How a step moves a variable."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxba.arrays import Array, PerAxis, Values, namespace, where
from jaxba.geometry import se3, so3


@dataclasses.dataclass(frozen=True)
class Manifold:
    """The space of one variable. Jacobians are taken through `retract` at a zero step.

    Attributes:
        retract: `retract(value, step)` is the moved value.
        dof: The length of a step, or None if it has the value's shape.
        magnitude: `magnitude(value)`, `[dof]`, is the step that a relative rounding error of 1 amounts to.
            It tells the solver when the cost is down to noise. The default is 1 on each axis.
        limit: For an eliminated variable, `limit(value)` bounds the last entry of a step from above. The linear system
            respects it, so a variable whose best value is at infinity stops disturbing the others.
        contains: `contains(values)`, `[n]`, says which of a stack of values are near the manifold. Others are refused.
        project: `project(values)` puts a stack of values exactly on the manifold, whatever they hold.
        difference: `difference(value, start)` is the step from `start` to `value`, for `marginalize`. The default is
            right to first order.
    """

    retract: Callable[[Array, Array], Array]
    dof: int | None = None
    magnitude: Callable[[Array], Array] | None = None
    limit: Callable[[Array], Array] | None = None
    contains: Callable[[Array], Array] | None = None
    project: Callable[[Array], Array] | None = None
    difference: Callable[[Array, Array], Array] | None = None

    def step_to(self, value: Array, start: Array) -> Float[Array, "dof"]:
        """`difference`, or its default."""
        if self.difference:
            return self.difference(value, start).ravel()
        zero = jnp.zeros((self.dof,) if self.dof else start.shape, start.dtype)
        tangents = jax.jacfwd(lambda step: self.retract(start, step))(zero).reshape(start.size, -1)
        return jnp.linalg.pinv(tangents) @ (value - start).ravel()


DepthDamping = tuple[Float[Array, ""], Float[Array, ""]]


class Spacing(NamedTuple):
    """How anchored values lie at the point of linearisation."""

    perspective: Float[Array, "n"]
    typical_distance: Float[Array, ""]


class Anchors(Protocol):
    """Ties each eliminated value to a value of another variable, its anchor, and takes its steps relative to that.

    It is a pytree whose arrays have an entry for each eliminated value. The last axis is the one along which a factor's
    `depth` changes. A value's `perspective` is the relative change of its rows' depths per step along that axis.
    """

    @property
    def variable(self) -> str:
        """The variable of the anchors."""

    @property
    def sideways_axis(self) -> int:
        """An axis of an anchor's step that leaves depths alone. It shows how much information a row has."""

    def rays(self, values: Float[Array, "n e"], anchors: Array) -> PerAxis:
        """From each anchor to its value."""

    @staticmethod
    def axes(ray: PerAxis) -> list[PerAxis]:
        """The directions in which the linear system measures a step. They take less to compute than to read."""

    def typical_distance(self, ray: PerAxis) -> Float[Array, ""]:
        """Of a value from its anchor."""

    def depth_damping(self, damping: Float[Array, ""], typical_distance: Float[Array, ""]) -> DepthDamping:
        """a and b, where a row's depth z is damped by a + b / z^2 times its information about a sideways step."""

    def limit(self, perspective: Float[Array, "n"]) -> Float[Array, "n"]:
        """The longest step along the last axis."""

    def linear_part(self, variables: Any, values: Values, steps: Values, diagonals: Values) -> tuple[Values, Array]:
        """The part of the other variables' steps to which the values respond in a straight line.

        The second result is passed on to `retract`.
        """

    def retract(
        self, variables: Any, values: Values, steps: Values, response: PerAxis, shared: Array, spacing: Spacing
    ) -> Values:
        """The moved values and anchors, given the values' `response` to the `linear_part`."""


class Gauge(Protocol):
    """The steps that change no residual, as far as they move one variable. It is a pytree."""

    @property
    def variable(self) -> str: ...

    def canceller(self, values: Array, redundant: Bool[Array, "n dof"]) -> Callable[[Array], Array]:
        """The linear map that adds to steps `[n, dof]` whichever such step takes their redundant axes to zero."""
        ...


def _turn(rotation: Float[Array, "3 3"], step: Float[Array, "3"]) -> Float[Array, "3 3"]:
    return so3.multiply(so3.exp(step), rotation)


def _turn_between(rotation: Float[Array, "3 3"], start: Float[Array, "3 3"]) -> Float[Array, "3"]:
    return so3.log(so3.multiply(rotation, start.T))


def _step_between(pose: Float[Array, "3 4"], start: Float[Array, "3 4"]) -> Float[Array, "6"]:
    motion = se3.compose(pose, se3.inverse(start))
    return jnp.concatenate([so3.log(motion[:, :3]), motion[:, 3]])


def _pose_magnitude(pose: Float[Array, "3 4"]) -> Float[Array, "6"]:
    return jnp.concatenate([jnp.ones(3, pose.dtype), jnp.full(3, abs(pose[:, 3]).max())])


def _has_rotation(poses: Float[Array, "n 3 k"]) -> Array:
    return so3.is_near_rotation(poses[..., :3])


def _with_exact_rotation(poses: Float[Array, "n 3 k"]) -> Float[Array, "n 3 k"]:
    """Rotations that are off by rounding tilt the cost along a free gauge, and steps would slide down it for ever."""
    rotations = where(_has_rotation(poses), poses[..., :3], so3.identity(poses[..., :3]))
    return namespace(poses).concatenate([so3.project(rotations), poses[..., 3:]], -1)


EUCLIDEAN = Manifold(jnp.add, magnitude=jnp.abs, difference=jnp.subtract)
ROTATION = Manifold(_turn, 3, contains=_has_rotation, project=_with_exact_rotation, difference=_turn_between)
POSE = Manifold(
    se3.retract, 6, _pose_magnitude, contains=_has_rotation, project=_with_exact_rotation, difference=_step_between
)
