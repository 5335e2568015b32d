"""What the numbers after each tag mean.

A vertex is an id and a pose. An edge is two ids, a pose, and a triangle of its information. A prior has one id.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array
from jaxba.geometry import se3, so3
from jaxba.geometry.groups import GROUPS, Group
from jaxba.geometry.similarity import translation_map


def _from_quaternions(numbers: Float[Array, "n 7"]) -> Float[Array, "n 3 4"]:
    return se3.from_parts(so3.from_quaternion(numbers[:, [6, 3, 4, 5]]), numbers[:, :3])


def to_quaternions(poses: Float[Array, "n 3 4"]) -> Float[Array, "n 7"]:
    """x y z qx qy qz qw."""
    return np.c_[poses[..., 3], so3.to_quaternion(poses[..., :3])[:, [1, 2, 3, 0]]]


def _from_euler(numbers: Float[Array, "n 6"]) -> Float[Array, "n 3 4"]:
    roll, pitch, yaw = (so3.exp(numbers[:, 3:] * axis) for axis in np.eye(3))
    return se3.from_parts(yaw @ pitch @ roll, numbers[:, :3])


def _to_euler(poses: Float[Array, "n 3 4"]) -> Float[Array, "n 6"]:
    from scipy.spatial.transform import Rotation  # which takes a third of a second to import

    with warnings.catch_warnings(action="ignore"):  # at gimbal lock, any angles for the rotation will do
        angles = Rotation.from_matrix(poses[..., :3]).as_euler("xyz") if len(poses) else poses[..., 3]
        return np.c_[poses[..., 3], angles]


def _from_logarithms(numbers: Float[Array, "n 7"]) -> Float[Array, "n 3 4"]:
    translations = so3.apply(translation_map(numbers[:, :3], numbers[:, 6]), numbers[:, 3:6])
    return GROUPS["sim3"].join(so3.exp(numbers[:, :3]), translations, np.exp(numbers[:, 6]))


def _to_logarithms(poses: Float[Array, "n 3 4"]) -> Float[Array, "n 7"]:
    rotations, translations, scales = GROUPS["sim3"].split(poses)
    turns, growths = so3.log(rotations), np.log(scales)
    return np.c_[turns, np.linalg.solve(translation_map(turns, growths), translations[..., None])[..., 0], growths]


def _inverse_similarities(poses: Float[Array, "n 3 4"]) -> Float[Array, "n 3 4"]:
    return GROUPS["sim3"].between(poses, np.eye(3, 4)[None])


def _from_inverses(numbers: Float[Array, "n 8"]) -> Float[Array, "n 3 4"]:
    """From qx qy qz qw x y z s, of body from world."""
    scales = np.where(numbers[:, 7] > 0, numbers[:, 7], np.nan)
    rotations = so3.from_quaternion(numbers[:, [3, 0, 1, 2]])
    return _inverse_similarities(GROUPS["sim3"].join(rotations, numbers[:, 4:7], scales))


def _to_inverses(poses: Float[Array, "n 3 4"]) -> Float[Array, "n 8"]:
    rotations, translations, scales = GROUPS["sim3"].split(_inverse_similarities(poses))
    return np.c_[so3.to_quaternion(rotations)[:, [1, 2, 3, 0]], translations, scales]


class Encoding(NamedTuple):
    """How a pose and its information are written.

    Entry i of the file's error is `factors[i]` times entry `axes[i]` of ours.
    """

    group: Group
    width: int
    decode: Callable[[Array], Array]
    encode: Callable[[Array], Array]
    axes: tuple[int, ...]
    factors: Float[Array, "axes"] | float = 1.0

    @property
    def triangle(self) -> Int[Array, "2 entries"]:
        return np.array(np.triu_indices(len(self.axes)))

    def _scales(self) -> Float[Array, "axes axes"]:
        return np.outer(*[np.broadcast_to(self.factors, len(self.axes))] * 2)

    def our_information(self, matrices: Float[Array, "n axes axes"]) -> Float[Array, "n dof dof"]:
        ours = np.zeros((len(matrices), self.group.dof, self.group.dof))
        ours[:, np.array(self.axes)[:, None], self.axes] = matrices * self._scales()
        return ours

    def their_information(self, matrices: Float[Array, "n dof dof"]) -> Float[Array, "n axes axes"]:
        return matrices[:, *np.ix_(self.axes, self.axes)] / self._scales()


def _position(group: Group, axes: tuple[int, ...]) -> Encoding:
    def decode(positions: Array) -> Array:
        return group.from_step(positions @ np.eye(group.dof)[group.translation])

    return Encoding(group, len(axes), decode, lambda poses: group.split(poses)[1], axes)


_PLANAR = Encoding(GROUPS["se2"], 3, np.asarray, np.asarray, (0, 1, 2))
# g2o's rotation error is the quaternion's vector part, which is half of ours.
QUATERNION = Encoding(GROUPS["se3"], 7, _from_quaternions, to_quaternions, (3, 4, 5, 0, 1, 2), np.repeat([1, 0.5], 3))
_EULER = Encoding(GROUPS["se3"], 6, _from_euler, _to_euler, (3, 4, 5, 0, 1, 2))
_SIMILARITY = Encoding(GROUPS["sim3"], 8, _from_inverses, _to_inverses, tuple(range(7)))
_LOGARITHM = Encoding(GROUPS["sim3"], 7, _from_logarithms, _to_logarithms, tuple(range(7)))


@dataclasses.dataclass(frozen=True)
class Tag:
    """One kind of line.

    Attributes:
        role: "vertex", "edge" or "prior".
        format: "g2o" or "toro". An edge of TORO's may leave out its information, which is then the identity.
        offset: Whether the id of a sensor's pose on the body follows the vertex's id.
        trailer: Default values for further numbers, which say nothing of the pose and are kept as they are.
        triangles: The orders in which the information may be listed, if not row by row. The first is written.
    """

    role: str
    encoding: Encoding
    format: str = "g2o"
    offset: bool = False
    trailer: tuple[float, ...] = ()
    triangles: tuple[Array, ...] = ()

    @property
    def ids(self) -> int:
        return 2 if self.role == "edge" else 1

    @property
    def orders(self) -> tuple[Int[Array, "2 entries"], ...]:
        return self.triangles or (self.encoding.triangle,)

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many numbers a line may have, the most first."""
        least = self.ids + self.offset + self.encoding.width
        most = least + (len(self.trailer) if self.role == "vertex" else self.orders[0].shape[1])
        return (most, least) if self.role == "vertex" or self.format == "toro" else (most,)


# TORO lists xx xy yy aa xa ya. iSAM and GTSAM write the same tag row by row.
_TORO_ORDERS = np.array([[0, 0, 1, 2, 0, 1], [0, 1, 1, 2, 2, 2]]), _PLANAR.triangle
# Of the tags for one group, role and format, the first is written.
TAGS = {
    "VERTEX_SE2": Tag("vertex", _PLANAR),
    "EDGE_SE2": Tag("edge", _PLANAR),
    "EDGE_PRIOR_SE2": Tag("prior", _PLANAR),
    "EDGE_PRIOR_SE2_XY": Tag("prior", _position(GROUPS["se2"], (0, 1))),
    "VERTEX_SE3:QUAT": Tag("vertex", QUATERNION),
    "EDGE_SE3:QUAT": Tag("edge", QUATERNION),
    "EDGE_SE3_PRIOR": Tag("prior", QUATERNION, offset=True),
    "EDGE_SE3_XYZ_PRIOR": Tag("prior", _position(GROUPS["se3"], (3, 4, 5)), offset=True),
    "VERTEX_SIM3:EXPMAP": Tag("vertex", _SIMILARITY),
    "EDGE_SIM3:EXPMAP": Tag("edge", _SIMILARITY),
    **dict.fromkeys(["VERTEX2", "VERTEX"], Tag("vertex", _PLANAR, "toro")),
    **dict.fromkeys(["EDGE2", "EDGE"], Tag("edge", _PLANAR, "toro", triangles=_TORO_ORDERS)),
    "VERTEX3": Tag("vertex", _EULER, "toro"),
    "EDGE3": Tag("edge", _EULER, "toro"),
}
# The releases of g2o write these tags with fewer numbers for the pose than g2opy, and a vertex with a pinhole camera.
CLASSIC_TAGS = {
    "VERTEX_SIM3:EXPMAP": Tag("vertex", _LOGARITHM, trailer=(1.0, 1.0, 0.0, 0.0)),
    "EDGE_SIM3:EXPMAP": Tag("edge", _LOGARITHM),
}
OFFSET = "PARAMS_SE3OFFSET"


class Remainder(NamedTuple):
    """What a file holds that has no effect on the cost, to be written back."""

    lines: tuple[str, ...] = ()  # g2o's PARAMS and TORO's EQUIV
    trailers: Float[Array, "poses n"] | None = None
    classic: bool = False
