"""How certain a solution is."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, Values, cast_floats, exact_products, is_traced
from jaxba.geometry.losses import Loss, Squared
from jaxba.models.depth.scene import DepthScene
from jaxba.models.fixed import Fixed
from jaxba.models.gauge import scene_rule
from jaxba.models.gauge.graph_rule import with_first_poses_held
from jaxba.models.gauge.roles import Role
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import as_problem, row_name
from jaxba.solver.checks import first_fault
from jaxba.solver.derivatives.covariance import marginals
from jaxba.solver.job import CleanProblem
from jaxba.solver.linear.pairs import PairTiles
from jaxba.solver.plan import can_be_padded, lay_out, padded_layouts, reduced_unknowns, standard_plan
from jaxba.solver.problem import Problem
from jaxba.solver.programs.capacities import Capacities
from jaxba.solver.programs.padding import padded_problem, simplified
from jaxba.solver.programs.store import run

# With more unknowns than this, inverting the padding would take longer than compiling.
_PADDED_UNKNOWNS = 3000


@dataclasses.dataclass(frozen=True, repr=False)
class Covariance:
    """Marginal covariances. They are zero along what is held, and infinite for a value that nothing determines.

    The fields from `poses` to `rigs` are the blocks of the variables that `to_problem` names so, or None.

    Attributes:
        blocks: Of a step of each value, `[n, dof, dof]`, by the name of its variable.
        poses: Of a step (rotation vector, translation) in the camera's axes. On a rig, one per frame.
        calibration: Of (fx, fy, cx, cy, *distortion). A single focal length is fx.
        points: In the world's axes.
        rigs: Of a step of each sensor on its rig.
        positions: Of each camera's position in the world.
        held: The axes of the poses that were held to settle the gauge.
        gauge: The same in words.
    """

    blocks: dict[str, Float[Array, "n dof dof"]]
    poses: Float[Array, "frames 6 6"]
    calibration: Float[Array, "*cameras 4+k 4+k"]
    points: Float[Array, "points 3 3"]
    rigs: Float[Array, "sensors 6 6"] | None
    positions: Float[Array, "frames 3 3"]
    held: Bool[Array, "frames 6"]
    gauge: str
    _joint: Float[Array, "reduced+1 reduced+1"]  # with a last row and column of zeros, for held axes
    _places: dict[str, Array]

    def between(self, first: int, second: int, variable: str = "poses") -> Float[Array, "dof dof"]:
        """The cross-covariance of two values of a variable that is not eliminated."""
        return self._joint[np.ix_(self._places[variable][first], self._places[variable][second])]

    def __repr__(self) -> str:
        return f"Covariance({', '.join(f'{len(x)} {name}' for name, x in self.blocks.items())}; {self.gauge})"


@exact_products
def _compiled(
    problem: Problem, layouts: Any, pairs: PairTiles | None, loss: Loss, capacities: Capacities | None
) -> Any:
    given = CleanProblem.of(cast_floats(problem, np.float64), layouts, cast_floats(loss, np.float64), capacities)
    clean = scene_rule.enter(dataclasses.replace(given, problem=with_first_poses_held(given.problem)))[0]
    tiled = clean.tiled().holding(clean.redundant)
    moving = {name: ~v.held() & clean.observed[name][:, None] for name, v in problem.variables.items()}
    held = {name: variable.held() & moving[name] for name, variable in tiled.variables.items()}
    return marginals(tiled, pairs), clean.sound, held


def _marginals(problem: Problem, loss: Loss) -> Any:
    if can_be_padded(problem) and reduced_unknowns(problem) <= _PADDED_UNKNOWNS:
        plan = standard_plan(simple := simplified(problem), "dense", long=False)
        assert plan.capacities
        arguments, capacities = (
            (padded_problem(simple, plan.capacities), padded_layouts(plan), plan.pairs),
            plan.capacities,
        )
    else:
        arguments, capacities = (problem, lay_out(problem), None), None
    with jax.enable_x64(True):
        found, sound, held = jax.tree.map(np.array, run(_compiled, *arguments, loss, capacities=capacities))

    def cut(by_name: Values) -> Values:
        return {name: x[: len(problem.variables[name])] for name, x in by_name.items()}

    return found._replace(blocks=cut(found.blocks), places=cut(found.places)), sound, cut(held)


def covariance(
    model: Scene | DepthScene | PoseGraph | Problem, *, fixed: Fixed | None = None, loss: Loss | None = None
) -> Covariance:
    """The inverse of J^T J at a solution, in float64, for pixel noise of 1 or as `information` says.

    Pass the `fixed` and `loss` of the solve. Whatever gauge they and the priors leave free is settled by holding one
    pose of each connected part and, for scale, one axis of another. It runs outside `jit`, for up to 20,000 unknowns
    besides the points.

    Raises:
        ValueError: If some combination of those unknowns is not determined.
    """
    if is_traced(model):
        raise TypeError("covariance takes a model, such as result.solution, outside jit")
    problem = as_problem(model, fixed)
    found, sound, held = _marginals(jax.device_get(problem), loss or Squared())
    if not (found.determined and sound):
        hint = "some poses or intrinsics are not determined: fix them or give them priors; diagnose lists weak images"
        raise ValueError(first_fault(problem, row_name(model)) or hint)

    blocks, calibration, positions = found.blocks, found.blocks.get("cameras"), None
    for name in (name for name, variable in problem.variables.items() if variable.role is Role.CAMERA):
        rotations = np.asarray(problem.values[name])[..., :3]
        with np.errstate(invalid="ignore"):
            positions = np.nan_to_num(rotations.mT @ blocks[name][:, 3:, 3:] @ rotations, nan=np.inf, posinf=np.inf)
    if isinstance(model, Scene):
        size = 4 + len(model.model.distortion)
        calibration = calibration[:, :size, :size].reshape(*model.calibration.shape[:-1], size, size)
    poses = next((x for x in held.values() if x.any()), held.get("poses", np.zeros((0, 6), bool)))
    named = blocks.get("poses"), calibration, blocks.get("points"), blocks.get("rigs"), positions
    return Covariance(blocks, *named, poses, _in_words(poses), found.reduced, found.places)


def _in_words(held: Bool[Array, "frames 6"]) -> str:
    axes = np.array(["rx", "ry", "rz", "x", "y", "z"])
    poses = [f"pose {i}" if x.all() else f"{', '.join(axes[x])} of pose {i}" for i, x in enumerate(held) if x.any()]
    return f"relative to {' and '.join(poses)}" if poses else "in the frame that fixed values and priors define"
