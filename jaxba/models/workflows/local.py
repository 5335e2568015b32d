"""Local bundle adjustment: a few images and their points, within a scene that otherwise stays still."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxba.arrays import Array, is_traced, namespace
from jaxba.models import inputs
from jaxba.models.fixed import Fixed
from jaxba.models.scene.assembly import PER_OBSERVATION
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve_unaligned
from jaxba.models.workflows.diagnostics import counted
from jaxba.solver.checks import first_fault
from jaxba.solver.plan import Plan, lay_out
from jaxba.solver.result import Result

# A window of more images than this may be a long chain, which needs a plan, and so a program, of its own.
_LONGEST_WINDOW = 100
# Below these sizes a solve takes a few milliseconds in any case.
_LEAST_CAPACITIES = {"rows": 6000, "points": 2500}


def _observations(scene: Scene) -> tuple[Array, Array, Array]:
    """The place, the image and the point of each observation that counts."""
    kept = counted(scene).ravel()
    rows = slice(None) if kept.all() else np.flatnonzero(kept)
    return np.arange(len(kept))[rows], *(np.ravel(index)[rows] for index in scene.observation_indices())  # type: ignore[return-value]


def _marked(count: int, index: Int[Array, "n"]) -> Bool[Array, "count"]:
    mask = np.zeros(count, bool)
    mask[index] = True
    return mask


def covisible(scene: Scene, image: int, count: int = 10, min_shared: int = 15) -> Int[Array, "n"]:
    """An image, then those that share the most points with it: `count` at most, each sharing `min_shared`."""
    _, images, points = _observations(scene)
    inputs.check_range("image", np.array([image]), len(scene.camera_index))
    seen = _marked(len(scene.local_points), points[images == image])
    shared = np.bincount(images[seen[points] & (images != image)], minlength=len(scene.camera_index))
    order = np.argsort(-shared, kind="stable")[: max(count - 1, 0)]
    return np.r_[image, order[shared[order] >= max(min_shared, 1)]]


class LocalAdjuster:
    """Solves one window after another. It pads them to sizes that only grow, so a stream compiles a few times.

    Args:
        fixed: As for `solve`, over the whole scene. By default the intrinsics and rigs, which other images share.
        **options: As for `solve`.
    """

    def __init__(self, fixed: Fixed | None = None, **options: Any) -> None:
        self.fixed, self.options = fixed or Fixed(intrinsics=True, rigs=True), options
        self._capacities: dict[str, int] = {}

    def _reserve(self, needs: dict[str, Int[Array, "n"]], totals: dict[str, int]) -> dict[str, Int[Array, "capacity"]]:
        """Each list of indices, lengthened by repeating its first."""
        old, slack = self._capacities, 1.5 if len(needs["rows"]) < 200_000 else 1.15
        if any(len(index) > old.get(name, -1) for name, index in needs.items()):
            for name, index in needs.items():  # all grow at once
                room = max(old.get(name, 0), math.ceil(slack * len(index)), _LEAST_CAPACITIES.get(name, 32))
                old[name] = 1 if totals[name] == 1 else room
        return {
            name: np.pad(index, (0, old[name] - len(index)), "edge" if len(index) else "constant")
            for name, index in needs.items()
        }

    def solve(
        self, scene: Scene, images: Int[Array, "window"], fixed: Fixed | None = None, **options: Any
    ) -> Result[Scene]:
        """Refines these images and all points that they see. Other images that see those points are held.

        The solution is the whole scene; the costs are those of the observations that took part. It runs outside `jit`.
        `fixed` and `options` replace the adjuster's for this window.
        """
        if not isinstance(scene, Scene) or is_traced(scene):
            raise TypeError("LocalAdjuster takes a Scene, outside jit")
        scene = scene if namespace(scene) is np else jax.device_get(scene)
        window, count = inputs.indices("images", images, "window"), len(scene.camera_index)
        inputs.check_range("images", window, count)
        frame_of = scene.rig.frame_index if scene.rig else np.arange(count)
        moving = _marked(len(scene.local_extrinsics), frame_of[window])[frame_of]

        places, image_index, point_index = _observations(scene)
        seen = _marked(len(scene.local_points), point_index[moving[image_index]])
        rows = seen[point_index]
        present = moving | _marked(count, image_index[rows])
        for prior in (prior for prior in scene.local_priors if prior.variable == "poses"):
            ends = np.clip(prior.indices, 0, count - 1)
            present[ends[:, moving[ends].any(0)]] = True
        needs = {"images": np.flatnonzero(present), "points": np.flatnonzero(seen), "rows": places[rows]}
        needs |= {"frames": np.unique(frame_of[present]), "cameras": np.unique(scene.camera_index[present])}
        totals = {"images": count, "points": len(seen), "rows": len(places), "frames": len(scene.local_extrinsics)}
        totals["cameras"] = len(np.atleast_2d(scene.calibration))
        padded = self._reserve(needs, totals)
        local = _extracted(scene, needs, padded, totals)

        options = self.options | options
        fixed = fixed or self.fixed
        fixed = fixed.replace(poses=fixed.poses | ~moving).map_masks(lambda mask, kind: mask[padded[kind]])
        plain = options.get("devices") is None and options.get("linear_solver") != "sparse"
        plan = Plan(lay_out(local.to_problem(fixed))) if plain and moving.sum() <= _LONGEST_WINDOW else None
        try:
            result = solve_unaligned(local, fixed=fixed, plan=plan, **options)
        except ValueError as error:  # which names items by their places in the window
            raise ValueError(first_fault(scene.to_problem(), "observation") or str(error)) from None

        changes = {}
        for field, name in (("local_extrinsics", "frames"), ("local_points", "points"), ("calibration", "cameras")):
            changes[field] = values = getattr(scene, field).copy()
            np.atleast_2d(values)[needs[name]] = getattr(result.solution, field)[: len(needs[name])]
        if scene.rig and result.solution.rig:
            changes["rig"] = dataclasses.replace(scene.rig, cam_from_rig=result.solution.rig.cam_from_rig)
        return dataclasses.replace(result, solution=dataclasses.replace(scene, **changes))


def _extracted(scene: Scene, needs: dict[str, Array], padded: dict[str, Array], totals: dict[str, int]) -> Scene:
    def renumbered(index: Array, name: str) -> Array:
        """-1 for what was left out."""
        numbers = np.full(totals[name], -1, np.int32)
        numbers[needs[name]] = np.arange(len(needs[name]))
        return numbers.take(index, mode="clip")

    axes, (images, points) = scene.pixels.ndim - 1, scene.observation_indices()
    given = {name: getattr(scene, name) for name in PER_OBSERVATION} | {"image_index": images, "point_index": points}
    rows: dict[str, Any] = {
        name: x if x is None else x.reshape(-1, *x.shape[axes:]).take(padded["rows"], 0) for name, x in given.items()
    }
    rows["mask"] = np.arange(len(padded["rows"])) < len(needs["rows"])
    rows["image_index"], rows["point_index"] = (
        renumbered(rows["image_index"], "images"),
        renumbered(rows["point_index"], "points"),
    )

    priors = []
    for prior in scene.local_priors:
        indices = tuple(
            renumbered(index, {"poses": "images"}.get(prior.variable, prior.variable)) for index in prior.indices
        )
        inside = (np.array(indices) >= 0).all(0) & (True if prior.mask is None else prior.mask)
        priors.append(dataclasses.replace(prior, indices=indices, mask=inside))
    if rig := scene.rig:
        frames = renumbered(rig.frame_index[padded["images"]], "frames")
        rig = dataclasses.replace(rig, frame_index=frames, sensor_index=rig.sensor_index[padded["images"]])
    return dataclasses.replace(
        scene,
        local_extrinsics=scene.local_extrinsics[padded["frames"]],
        calibration=np.atleast_2d(scene.calibration)[padded["cameras"]],
        local_points=scene.local_points[padded["points"]],
        camera_index=renumbered(scene.camera_index[padded["images"]], "cameras"),
        rig=rig,
        local_priors=tuple(priors),
        image_size=None,
        ticket=None,
        origin=None,
        **rows,
    )
