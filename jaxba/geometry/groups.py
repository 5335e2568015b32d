"""SE(2), SE(3) and Sim(3) behind one interface, for pose graphs. A pose maps the body's axes to the world's.

SE(2) poses are (x, y, angle). The others are 3x4 matrices [s R | t], with s = 1 in SE(3).
"""

import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, namespace
from jaxba.geometry import se3, so3

Parts = tuple[Float[Array, "... n n"], Float[Array, "... n"], Float[Array, "..."]]


@dataclasses.dataclass(frozen=True)
class Group:
    """`rotation`, `translation` and `scale` are the axes of an error or a step."""

    name: ClassVar[str]
    shape: ClassVar[tuple[int, ...]]
    dof: ClassVar[int]
    rotation: ClassVar[slice]
    translation: ClassVar[slice]

    def split(self, pose: Array) -> Parts:
        """The rotation, the translation and the scale."""
        raise NotImplementedError

    def join(self, rotation: Array, translation: Array, scale: Array) -> Array:
        raise NotImplementedError

    def error(self, pose: Array) -> Float[Array, "... dof"]:
        """How far a pose is from the identity."""
        raise NotImplementedError

    def from_step(self, step: Float[Array, "... dof"]) -> Array:
        raise NotImplementedError

    def identity(self) -> Array:
        return self.from_step(np.zeros(self.dof))

    def compose(self, a: Array, b: Array) -> Array:
        return se3.compose(a, b)

    def between(self, a: Array, b: Array) -> Array:
        """a^-1 b."""
        inverse = a[..., :3].mT / self.split(a)[2][..., None, None] ** 2
        return se3.from_parts(so3.multiply(inverse, b[..., :3]), so3.apply(inverse, b[..., 3] - a[..., 3]))

    def retract(self, pose: Array, step: Float[Array, "... dof"]) -> Array:
        return self.compose(pose, self.from_step(step))


class SE2(Group):
    name, shape, dof, rotation, translation = "SE2", (3,), 3, slice(2, 3), slice(2)

    def split(self, pose: Array) -> Parts:
        xp = namespace(pose)
        cos, sin = xp.cos(pose[..., 2]), xp.sin(pose[..., 2])
        return xp.stack([cos, -sin, sin, cos], -1).reshape(*cos.shape, 2, 2), pose[..., :2], xp.ones_like(cos)

    def join(self, rotation: Array, translation: Array, scale: Array) -> Array:
        xp = namespace(rotation, translation)
        return xp.concatenate([translation, xp.arctan2(rotation[..., 1, :1], rotation[..., 0, :1])], -1)

    def error(self, pose: Array) -> Array:
        xp = namespace(pose)
        is_angle = np.arange(3)[(None,) * (pose.ndim - 1)] == 2
        return pose - xp.where(is_angle, 2 * np.pi * xp.floor(pose / (2 * np.pi) + 0.5), 0)

    def from_step(self, step: Array) -> Array:
        return step

    def compose(self, a: Array, b: Array) -> Array:
        return a + namespace(a, b).concatenate([so3.apply(self.split(a)[0], b[..., :2]), b[..., 2:]], -1)

    def between(self, a: Array, b: Array) -> Array:
        return namespace(a, b).concatenate([so3.apply(self.split(a)[0].mT, (b - a)[..., :2]), (b - a)[..., 2:]], -1)


class SE3(Group):
    name, shape, dof, rotation, translation = "SE3", (3, 4), 6, slice(3), slice(3, 6)

    def split(self, pose: Array) -> Parts:
        return pose[..., :3], pose[..., 3], namespace(pose).ones_like(pose[..., 0, 0])

    def join(self, rotation: Array, translation: Array, scale: Array) -> Array:
        return se3.from_parts(scale[..., None, None] * rotation, translation)

    def error(self, pose: Array) -> Array:
        """Twice the quaternion's vector part, which is g2o's measure and nearly the rotation vector; then the rest."""
        rotation, translation, _ = self.split(pose)
        return namespace(pose).concatenate([2 * so3.to_quaternion(rotation)[..., 1:], translation], -1)

    def from_step(self, step: Array) -> Array:
        return se3.from_parts(so3.exp(step[..., :3]), step[..., 3:6])


class Sim3(SE3):
    name, dof = "Sim3", 7

    def split(self, pose: Array) -> Parts:
        scale = namespace(pose).sqrt((pose[..., :3] ** 2).sum((-2, -1)) / 3)
        return pose[..., :3] / scale[..., None, None], pose[..., 3], scale

    def error(self, pose: Array) -> Array:
        xp = namespace(pose)
        return xp.concatenate([super().error(pose), xp.log(self.split(pose)[2])[..., None]], -1)

    def from_step(self, step: Array) -> Array:
        return self.join(so3.exp(step[..., :3]), step[..., 3:6], namespace(step).exp(step[..., 6]))


GROUPS: dict[str, Group] = {group.name.lower(): group for group in (SE2(), SE3(), Sim3())}
