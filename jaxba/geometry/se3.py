"""Rigid motions as 3x4 matrices [R | t]. Tangent vectors hold the rotation first, then the translation."""

import math

from jaxtyping import Float

from jaxba.arrays import Array, namespace
from jaxba.geometry import so3


def from_parts(rotation: Float[Array, "... 3 3"], translation: Float[Array, "... 3"]) -> Float[Array, "... 3 4"]:
    """Joins a rotation and a translation."""
    return namespace(rotation, translation).concatenate([rotation, translation[..., None]], -1)


def apply(pose: Float[Array, "... 3 4"], point: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
    """Moves points: R x + t."""
    return so3.apply(pose[..., :3], point) + pose[..., 3]


def compose(a: Float[Array, "... 3 4"], b: Float[Array, "... 3 4"]) -> Float[Array, "... 3 4"]:
    """The motion that applies `b`, then `a`."""
    return from_parts(so3.multiply(a[..., :3], b[..., :3]), apply(a, b[..., 3]))


def center(cam_from_world: Float[Array, "... 3 4"]) -> Float[Array, "... 3"]:
    """The camera's position in the world."""
    return -so3.apply(cam_from_world[..., :3].mT, cam_from_world[..., 3])


def from_center(rotation: Float[Array, "... 3 3"], position: Float[Array, "... 3"]) -> Float[Array, "... 3 4"]:
    """The camera-from-world pose with this rotation and this position in the world."""
    return from_parts(rotation, -so3.apply(rotation, position))


def inverse(pose: Float[Array, "... 3 4"]) -> Float[Array, "... 3 4"]:
    """The opposite motion."""
    return from_parts(pose[..., :3].mT, center(pose))


def adjoint(pose: Float[Array, "... 3 4"]) -> Float[Array, "... 6 6"]:
    """The matrix that takes a twist on the right of a motion to the one that does the same on its left."""
    xp, rotation = namespace(pose), pose[..., :3]
    lower = xp.concatenate([so3.multiply(so3.hat(pose[..., 3]), rotation), rotation], -1)
    return xp.concatenate([xp.concatenate([rotation, xp.zeros_like(rotation)], -1), lower], -2)


def retract(pose: Float[Array, "... 3 4"], step: Float[Array, "... 6"]) -> Float[Array, "... 3 4"]:
    """Turns a camera about its own centre and shifts it along its own axes, so the world's origin plays no part."""
    return compose(from_parts(so3.exp(step[..., :3]), step[..., 3:]), pose)


def left_jacobian(vector: Float[Array, "... 3"]) -> Float[Array, "... 3 3"]:
    """The matrix that takes a small change of a rotation vector to the turn that it adds on the left."""
    xp = namespace(vector)
    squared = (vector * vector).sum(-1)[..., None, None]
    small = squared < so3.series_limit(vector)
    angle = xp.sqrt(xp.where(small, 1, squared))
    closed = {2: 2 * (xp.sin(angle / 2) / angle) ** 2, 3: (angle - xp.sin(angle)) / angle**3}
    a, b = (
        xp.where(small, so3.series(squared, [(-1) ** k / math.factorial(2 * k + n) for k in range(5)]), closed[n])
        for n in closed
    )
    skew = so3.hat(vector)
    return so3.identity(skew) + a * skew + b * so3.multiply(skew, skew)


def exp(twist: Float[Array, "... 6"]) -> Float[Array, "... 3 4"]:
    """The screw motion of a twist."""
    return from_parts(so3.exp(twist[..., :3]), so3.apply(left_jacobian(twist[..., :3]), twist[..., 3:]))


def log(pose: Float[Array, "... 3 4"]) -> Float[Array, "... 6"]:
    """The twist of a motion: the inverse of `exp`."""
    xp = namespace(pose)
    vector = so3.log(pose[..., :3])
    a, b, c = xp.moveaxis(left_jacobian(vector), -1, 0)
    adjugate = xp.stack([xp.cross(b, c), xp.cross(c, a), xp.cross(a, b)], -2)
    determinant = (a * adjugate[..., 0, :]).sum(-1, keepdims=True)
    return xp.concatenate([vector, so3.apply(adjugate, pose[..., 3]) / determinant], -1)
