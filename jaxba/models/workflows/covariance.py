"""How certain a solution is."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, cast_floats, exact_products, is_traced, renewed
from jaxba.geometry.losses import Loss, Squared
from jaxba.models.fixed import Fixed
from jaxba.models.scene.scene import Scene
from jaxba.solver.checks import check_structure, first_fault
from jaxba.solver.derivatives.covariance import marginals
from jaxba.solver.factors.vectors import offsets
from jaxba.solver.job import Frame, tiled_at
from jaxba.solver.plan import Plan, lay_out
from jaxba.solver.problem import Problem


@dataclasses.dataclass(frozen=True, repr=False)
class Covariance:
    """Marginal covariances. They are zero along what is held, and infinite for a value that nothing determines.

    Attributes:
        poses: Of a step (rotation vector, translation) in the camera's axes. On a rig, one per frame.
        calibration: Of (fx, fy, cx, cy, *distortion). A single focal length is fx.
        points: In the world's axes.
        rigs: Of a step of each sensor on its rig.
        positions: Of each pose's position in the world.
        held: The axes of the poses that were held to settle the gauge.
        gauge: The same in words.
    """

    poses: Float[Array, "frames 6 6"]
    calibration: Float[Array, "*cameras 4+k 4+k"]
    points: Float[Array, "points 3 3"]
    rigs: Float[Array, "sensors 6 6"] | None
    positions: Float[Array, "frames 3 3"]
    held: Bool[Array, "frames 6"]
    gauge: str
    _joint: Float[Array, "frames w frames w"]

    def between(self, first: int, second: int) -> Float[Array, "6 6"]:
        """The cross-covariance of two poses."""
        return np.pad(self._joint[first, :, second], (6 - self._joint.shape[1], 0))

    def __repr__(self) -> str:
        return f"Covariance({len(self.poses)} poses, {len(self.points)} points; {self.gauge})"


@functools.partial(jax.jit, static_argnames="frame")
@exact_products
def _compiled(problem: Problem, plan: Plan, loss: Loss, frame: Frame) -> Any:
    problem, loss = cast_floats((problem, loss), np.float64)
    tiled, observed = tiled_at(problem, problem.values, plan, loss)
    working, _ = frame.enter(tiled, observed)
    held = (
        working.redundant["poses"] & observed["poses"][:, None]
        if working.redundant
        else np.zeros((len(observed["poses"]), 6), bool)
    )
    working = dataclasses.replace(working, redundant={"poses": held})
    found, poses = marginals(working.with_gauge_held()), problem.variables["poses"]
    start = offsets(working)[0]["poses"]
    among_poses = slice(start, start + len(poses) * poses.width)
    joint = found.reduced[among_poses, among_poses].reshape((len(poses), poses.width) * 2)
    return found.blocks, joint, found.determined & working.well_formed, held


def covariance(scene: Scene, *, fixed: Fixed | None = None, loss: Loss | None = None) -> Covariance:
    """The inverse of J^T J at a solution, in float64, for pixel noise of 1 or as `information` says.

    Pass the `fixed` and `loss` of the solve. Whatever gauge they and the priors leave free is settled by holding one
    pose of each connected part and, for scale, one axis of another. It runs outside `jit`, for up to 20,000 pose and
    camera unknowns.

    Raises:
        ValueError: If some combination of poses and intrinsics is not determined.
    """
    if not isinstance(scene, Scene) or is_traced(scene):
        raise TypeError("covariance takes a Scene, such as result.solution, outside jit")
    problem = scene.to_problem(fixed)
    check_structure(problem)
    with jax.enable_x64(True):
        found = _compiled(*renewed((problem, Plan(lay_out(problem)), loss or Squared())), scene.frame)
        blocks, joint, determined, held = jax.device_get(found)
    if not determined:
        hint = "some poses or intrinsics are not determined: fix them or give them priors; diagnose lists weak images"
        raise ValueError(first_fault(problem, "observation") or hint)

    size, rotations = 4 + len(scene.model.distortion), np.asarray(scene.local_extrinsics)[..., :3]
    with np.errstate(invalid="ignore"):
        positions = np.nan_to_num(rotations.mT @ blocks["poses"][:, 3:, 3:] @ rotations, nan=np.inf, posinf=np.inf)
    calibration = blocks["cameras"][:, :size, :size].reshape(*scene.calibration.shape[:-1], size, size)
    return Covariance(
        blocks["poses"], calibration, blocks["points"], blocks.get("rigs"), positions, held, _in_words(held), joint
    )


def _in_words(held: Bool[Array, "frames 6"]) -> str:
    axes = np.array(["rx", "ry", "rz", "x", "y", "z"])
    poses = [
        f"pose {i}" if held[i].all() else f"{', '.join(axes[held[i]])} of pose {i}" for i in np.flatnonzero(held.any(1))
    ]
    return f"relative to {' and '.join(poses)}" if poses else "in the frame that fixed values and priors define"
