"""What a problem can say about the meaning of its variables and factors."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, namespace
from jaxba.geometry import se3, so3
from jaxba.geometry.similarity import Similarity
from jaxba.solver.manifolds import EUCLIDEAN, POSE
from jaxba.solver.problem import Factor, Problem


class Role(enum.Enum):
    """What the values of a `Variable` are, which tells how they follow a change of the world's frame and scale.

    Attributes:
        CAMERA: Camera-from-world or rig-from-world poses, on the manifold `POSE`.
        MOUNT: Camera-from-rig poses, on `POSE` too.
        POINT: Positions in the world, `[n, 3]`, on the manifold `EUCLIDEAN`.
        INVERSE_DEPTH: `[n, 1]`, each in the axes of some camera.
        DEPTH_FIT: `[n, 2]`, a scale and a shift that turn lengths of the world into units of their own.
        MOTION: `[n, 9]`, a velocity in the world and then six numbers that stay as they are, such as an IMU's biases.
        BODY: The world-from-body poses of a pose graph.
        INVARIANT: What no such change affects, such as a calibration. Only this role may occur twice in a problem.
    """

    CAMERA = enum.auto()
    MOUNT = enum.auto()
    POINT = enum.auto()
    INVERSE_DEPTH = enum.auto()
    DEPTH_FIT = enum.auto()
    MOTION = enum.auto()
    BODY = enum.auto()
    INVARIANT = enum.auto()


class Measures(enum.Enum):
    """What the residual of a `Factor` depends on. It counts only if every variable that the factor reads has a role.

    Attributes:
        SHAPE: Neither on the world's frame nor on its scale, as a reprojection error.
        LENGTH: On the scale, but not on the frame, as a measured depth.
        ACCELERATION: On the scale and on the tilt against gravity, which is `parameters`, as inertial readings.
        POSITION: It is a camera's or a point's position less `data`, as in `priors.position`.
        DIRECTION: `data` is a direction in a camera and then the same in the world, as in `priors.gravity`.
        ORIENTATION: `data` is a camera's rotation, as in `priors.orientation`.
    """

    SHAPE = enum.auto()
    LENGTH = enum.auto()
    ACCELERATION = enum.auto()
    POSITION = enum.auto()
    DIRECTION = enum.auto()
    ORIENTATION = enum.auto()


# What is known of a factor without its derivatives.
DECLARED = Measures.SHAPE, Measures.LENGTH, Measures.ACCELERATION
# What ties a problem to the world's frame, and the shape of a row's data.
IN_THE_WORLD: dict[Any, Any] = {Measures.POSITION: (3,), Measures.DIRECTION: (6,), Measures.ORIENTATION: (3, 3)}
_MANIFOLDS = {Role.CAMERA: POSE, Role.MOUNT: POSE, Role.POINT: EUCLIDEAN}
_SHAPES = {
    Role.CAMERA: (3, 4),
    Role.MOUNT: (3, 4),
    Role.POINT: (3,),
    Role.INVERSE_DEPTH: (1,),
    Role.DEPTH_FIT: (2,),
    Role.MOTION: (9,),
}


def scene_names(problem: Problem) -> dict[Role, str]:
    """The variable in each role that follows a similarity. It is empty unless there are cameras and points.

    It is empty too if one is on a manifold of the user's, which a similarity might take its values off.
    """
    names: dict[Role, str] = {}
    for name, variable in problem.variables.items():
        role: Any = variable.role
        if role in _SHAPES and (names.setdefault(role, name) != name or variable.values.shape[1:] != _SHAPES[role]):
            raise ValueError(f"{name!r}: only one variable can be {role}, and each value has shape {_SHAPES[role]}")
    has_points = (Role.POINT in names) != (Role.INVERSE_DEPTH in names)
    usual = all(problem.variables[names[role]].manifold == x for role, x in _MANIFOLDS.items() if role in names)
    return names if has_points and Role.CAMERA in names and usual else {}


def slot_roles(problem: Problem, factor: Factor) -> tuple[enum.Enum | None, ...]:
    return tuple(problem.variables[slot.variable].role for slot in factor.slots)


def measures(problem: Problem, factor: Factor) -> enum.Enum | None:
    """What a factor is known to measure, or None."""
    roles = set(slot_roles(problem, factor))
    if (shape := IN_THE_WORLD.get(factor.measures)) and np.shape(factor.data)[1:] != shape:
        raise ValueError(f"a factor with {factor.measures} needs data of shape {shape} for each row")
    return Measures.SHAPE if roles <= {None, Role.INVARIANT} else None if None in roles else factor.measures


def by_role(function: Callable[..., Array], roles: Sequence[Any], *per_slot: Sequence[Array]) -> list[Array]:
    """`function(role, *stacks)` on all slots of a role at once, so that many slots make no larger a program."""
    results = list(per_slot[0])
    for role in _SHAPES:
        if slots := [slot for slot, other in enumerate(roles) if other is role]:
            for slot, result in zip(slots, function(role, *(jnp.stack([x[i] for i in slots]) for x in per_slot))):
                results[slot] = result
    return results


def moved(role: enum.Enum | None, values: Float[Array, "..."], similarity: Similarity) -> Float[Array, "..."]:
    """The values in the frame that the similarity maps to."""
    match role:
        case Role.CAMERA:
            return similarity.move_poses(values)
        case Role.POINT:
            return similarity.move_points(values)
        case Role.MOUNT:
            return se3.from_parts(values[..., :3], similarity.scale[..., None] * values[..., 3])
        case Role.INVERSE_DEPTH:
            return values / similarity.scale[..., None]
        case Role.MOTION:
            velocities = similarity.scale[..., None] * so3.apply(similarity.rotation, values[..., :3])
            return namespace(velocities).concatenate([velocities, values[..., 3:]], -1)
        case Role.DEPTH_FIT:
            return namespace(values, similarity).stack([values[..., 0] / similarity.scale, values[..., 1]], -1)
    return values
