"""Solves a scene that does not fit at once: each region alone, a pose graph to join them, then the seams."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, is_traced, positive
from jaxba.geometry import se3
from jaxba.geometry.groups import GROUPS
from jaxba.geometry.losses import Cauchy
from jaxba.geometry.similarity import Similarity
from jaxba.models.alignment import in_frame_of_priors
from jaxba.models.fixed import Fixed
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve, solve_unaligned
from jaxba.models.workflows.diagnostics import counted
from jaxba.models.workflows.local import LocalAdjuster
from jaxba.models.workflows.partition import partition
from jaxba.solver.result import History, Result, Status

_SIM3 = GROUPS["sim3"]
# An image ties regions together if they have all placed this many of its points.
_FEWEST_SHARED = 10


class _Region(NamedTuple):
    """A region's solution, in a frame of its own."""

    poses: Float[Array, "frames 3 4"]
    image_poses: Float[Array, "images 3 4"]
    calibration: Float[Array, "cameras 4+k"]
    point_index: Int[Array, "placed"]  # ascending
    points: Float[Array, "placed 3"]
    views: Int[Array, "placed"]


class _Regions:
    def __init__(self, scene: Scene, count: int, fixed: Fixed, options: dict[str, Any]) -> None:
        self.start, self.fixed = scene, fixed.replace(rigs=True)
        self.kept = counted(scene)
        self.images, self.points = (index[self.kept] for index in scene.observation_indices())
        self.own, self.grown = partition(self.images, self.points, len(scene.camera_index), count)
        self.frame_of = scene.frame_index
        self.adjuster = LocalAdjuster(**options)
        cameras = np.arange(len(np.atleast_2d(scene.calibration)))
        self.shared_cameras = [np.isin(cameras, scene.camera_index[self.own.any(0) & ~x]) for x in self.grown]

    def _solve(self, scene: Scene, members: Array, rows: Array, held_cameras: Array, **more: Any) -> Result[Scene]:
        mask = self.kept.copy()
        mask[self.kept] = rows
        cameras = np.zeros(len(np.atleast_2d(scene.calibration)), bool) | held_cameras | self.fixed.intrinsics
        fixed = self.fixed.replace(intrinsics=self.fixed.intrinsics is True or cameras)
        result = self.adjuster.solve(dataclasses.replace(scene, mask=mask), np.flatnonzero(members), fixed, **more)
        return dataclasses.replace(result, solution=dataclasses.replace(result.solution, mask=self.start.mask))

    def alone(self, members: Bool[Array, "images"]) -> _Region:
        rows = members[self.images]
        views = np.bincount(self.points[rows], minlength=len(self.start.local_points))
        solved = self._solve(self.start, members, rows & (views > 1)[self.points], False).solution
        placed, poses = np.flatnonzero(views > 1), solved.local_extrinsics
        image_poses = solved.rig.image_poses(poses) if solved.rig else poses
        calibration = np.atleast_2d(solved.calibration)
        return _Region(poses, image_poses, calibration, placed, solved.local_points[placed], views[placed])

    def held(self, regions: list[_Region]) -> Bool[Array, "regions"]:
        """The regions that a fixed value or a prior holds in the caller's frame."""
        counts = {"poses": len(self.frame_of), "points": len(self.start.local_points)}
        held = {name: np.zeros(count, bool) | getattr(self.fixed, name) for name, count in counts.items()}
        held["poses"] = np.isin(self.frame_of, self.frame_of[held["poses"]]) | self.fixed.rotations
        for prior in (prior for prior in self.start.local_priors if prior.variable in held):
            held[prior.variable].put(prior.indices[0][slice(None) if prior.mask is None else prior.mask], True)
        return (self.grown & held["poses"]).any(1) | [held["points"][x.point_index].any() for x in regions]

    def similarities(self, regions: list[_Region], held: Bool[Array, "regions"]) -> Float[Array, "regions 3 4"]:
        """World from region. A shared image is one more node, whose scale is the distance of the points it sees."""
        edges, measured, weights = [], [], []
        shared = np.flatnonzero(self.grown.sum(0) > 1)
        order = np.argsort(self.images, kind="stable")
        spans = zip(*(np.searchsorted(self.images[order], shared, side) for side in ("left", "right")))
        poses = [_SIM3.identity()] * len(regions)
        for image, (first, last) in zip(shared, spans):
            seen, holders = self.points[order[first:last]], np.flatnonzero(self.grown[:, image])
            for region in (regions[i] for i in holders):
                seen = seen[region.point_index.searchsorted(seen, "right") > region.point_index.searchsorted(seen)]
            if len(seen) < _FEWEST_SHARED:
                continue
            for i in holders:
                pose = se3.inverse(regions[i].image_poses[image])
                rays = regions[i].points[regions[i].point_index.searchsorted(seen)] - pose[:, 3]
                measured.append(_SIM3.join(pose[:, :3], pose[:, 3], np.median(np.linalg.norm(rays, axis=1))))
                edges.append((i, len(poses)))
                weights.append(len(seen))
            poses.append(measured[-1])
        if not edges:
            return np.array(poses)
        fixed = np.pad(held, (0, len(poses) - len(regions)))
        arrays = np.array(poses), np.array(edges), np.array(measured, float)
        graph = PoseGraph.from_edges(*arrays, group="Sim3", weights=np.array(weights, float), fixed=fixed)
        return solve(graph, loss=Cauchy(0.05)).solution.poses[: len(regions)]

    def joined(self, regions: list[_Region]) -> Scene:
        """Each image comes from its own region, and each point from the one that sees it most."""
        scene, held = self.start, self.held(regions)
        poses, points = scene.local_extrinsics.copy(), scene.local_points.copy()
        views = np.zeros(len(points))
        given = np.atleast_2d(scene.calibration)
        sizes = np.bincount(self.images, minlength=len(self.frame_of))
        change, use = np.zeros(given.shape), np.zeros(len(given))
        for region, world_from_region, own, is_held in zip(regions, self.similarities(regions, held), self.own, held):
            frames, better = self.frame_of[own], region.views > views[region.point_index]
            moved_poses, moved_points = region.poses[frames], region.points[better]
            if not is_held:
                rotation, shift, scale = _SIM3.split(world_from_region[None])
                similarity = Similarity(scale, rotation, shift)
                moved_poses, moved_points = similarity.move_poses(moved_poses), similarity.move_points(moved_points)
            poses[frames], points[region.point_index[better]] = moved_poses, moved_points
            views[region.point_index[better]] = region.views[better]
            share = np.bincount(scene.camera_index[own], sizes[own], len(given))
            change, use = change + share[:, None] * np.nan_to_num(region.calibration - given), use + share
        calibration = (given + change / positive(use)[:, None]).astype(given.dtype).reshape(scene.calibration.shape)
        joined = dataclasses.replace(scene, local_extrinsics=poses, local_points=points, calibration=calibration)
        # A point that its region saw from nearly one place may have run off, and is better where it started.
        errors = map(self._point_errors, (joined, dataclasses.replace(joined, local_points=scene.local_points)))
        worse = ~(next(errors) <= next(errors))
        points[worse] = scene.local_points[worse]
        return joined

    def _point_errors(self, scene: Scene) -> Float[Array, "points"]:
        with np.errstate(all="ignore"):
            errors = np.where(scene.depths() > 0, np.linalg.norm(scene.residuals(), axis=-1), 1e9)
        return np.bincount(self.points, errors[self.kept], len(scene.local_points))

    def swept(self, scene: Scene) -> tuple[Scene, bool]:
        """Local BA of each region in turn, against all observations of its points, and whether all converged."""
        converged = True
        for members, shared in zip(self.grown, self.shared_cameras):
            result = self._solve(scene, members, True, shared)
            scene, converged = result.solution, converged and bool(result.converged)
        return scene, converged

    def frees_all(self, fixed: Fixed) -> bool:
        """Whether the sweeps move all that `solve` would."""
        variables = self.start.to_problem(fixed).variables
        always_held = np.all(self.shared_cameras, 0) & np.asarray(variables["cameras"].unfixed()).any(1)
        return not always_held.any() and not ("rigs" in variables and variables["rigs"].unfixed().any())

    def evaluated(self, scene: Scene) -> Result[Scene]:
        """The whole cost, summed over the regions and the priors."""
        unheeded = tuple(dataclasses.replace(x, mask=np.zeros(len(x.data), bool)) for x in scene.local_priors)
        bare = dataclasses.replace(scene, local_priors=unheeded)
        results = (self._solve(bare, own, own[self.images], False, max_iterations=0) for own in self.own)
        parts = [dataclasses.replace(x, solution=scene) for x in results]  # each has a copy of all points
        squared = sum(float(x.rms_error) ** 2 * own[self.images].sum() for x, own in zip(parts, self.own))
        cost = sum(np.float64(x.cost) for x in parts)
        if scene.local_priors:
            problem = scene.to_problem()
            cost += solve_unaligned(dataclasses.replace(problem, factors=problem.factors[1:]), max_iterations=0).cost
        rms_error = np.sqrt(squared / len(self.images))
        behind = sum(x.behind for x in parts)
        return dataclasses.replace(parts[0], cost=cost, rms_error=rms_error, behind=behind)


def solve_by_regions(
    scene: Scene,
    regions: int,
    *,
    sweeps: int = 3,
    fixed: Fixed | None = None,
    tolerance: float = 1e-6,
    progress: Callable[[Result[Scene]], None] | None = None,
    **options: Any,
) -> Result[Scene]:
    """Approaches the result of `solve` with only a part of the scene on the device at a time. It runs outside `jit`.

    Rigs are held, and a camera that several regions share gets the mean of their estimates. The first iteration of
    the result is the joined regions, and each later one a sweep. It stops once a sweep gains under `tolerance`.

    Args:
        regions: How many. Each is solved with its neighbouring images, and then with all views of its points.
        sweeps: The most rounds of local BA over the seams.
        progress: Gets the result so far after each iteration.
        **options: As for `solve`, but for `plan` and `resume`. `max_iterations` holds for each region.
    """
    if not isinstance(scene, Scene) or is_traced(scene):
        raise TypeError("solve_by_regions takes a Scene, outside jit")
    if not isinstance(regions, int | np.integer) or not isinstance(fixed, Fixed | None):
        raise TypeError("regions must be a whole number, and fixed a jaxba.Fixed")
    fixed = fixed or Fixed()
    scene = jax.device_get(scene)
    scene = in_frame_of_priors(scene, scene.to_problem(fixed))
    parts = _Regions(scene, regions, fixed, options | {"tolerance": max(tolerance, 1e-4)})
    states = [parts.evaluated(scene)]
    for sweep in range(max(sweeps, 0) + 1):
        if sweep:
            moved, settled = parts.swept(states[-1].solution)
        else:
            solved = [parts.alone(members) for members in parts.grown]
            moved, settled = parts.joined(solved), False
        candidate = parts.evaluated(moved)
        settled &= states[-1].cost - candidate.cost <= tolerance * candidate.cost
        states.append(candidate if candidate.cost < states[-1].cost else states[-1])
        costs = np.array([state.cost for state in states])
        result = dataclasses.replace(
            states[-1],
            initial_cost=states[0].cost,
            initial_rms_error=states[0].rms_error,
            iterations=np.int32(sweep + 1),
            status_code=np.int32(Status.CONVERGED if settled and parts.frees_all(fixed) else Status.MAX_ITERATIONS),
            history=History(costs, np.zeros_like(costs), np.zeros(len(costs), np.int32)),
        )
        states[-2] = dataclasses.replace(states[-2], solution=scene)  # frees its arrays
        if progress:
            progress(result)
        if settled:
            break
    return result
