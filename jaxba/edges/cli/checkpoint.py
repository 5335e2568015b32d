"""Saves a long solve as it goes, in the format of its input, and goes on from there."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxba.arrays import Array, where
from jaxba.edges.formats.colmap.switch import model_files
from jaxba.edges.formats.registry import destination, load, save
from jaxba.edges.io.files import FileError
from jaxba.models.fixed import Fixed
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.scene import Scene
from jaxba.solver.result import Result


def _fingerprint(model: Any) -> Iterator[Array]:
    """What was measured, in whatever order a file lists it."""
    if isinstance(model, PoseGraph):
        yield from (model.poses.shape, model.edges, model.measurements)
    else:
        counts_cameras = model.catalog.format.startswith("colmap")  # other files list one for each image
        yield from (x.shape[name == "cameras" and not counts_cameras :] for name, x in _values(model).items())
        yield from map(np.bincount, (model.image_index, model.point_index))


def _same_pixels(found: Scene, start: Scene) -> bool:
    """A file without principal points may have moved them into its pixels."""
    forms = (
        [x.pixels - share * np.atleast_2d(x.calibration)[x.camera_index[x.image_index], 2:4] for x in (found, start)]
        for share in (0, 1)
    )
    return any(_same(np.sort(a, 0), np.sort(b, 0)) for a, b in forms)


def _values(model: Any) -> dict[str, Array]:
    """As in `to_problem`, but in the world's coordinates."""
    if isinstance(model, PoseGraph):
        return {"poses": model.poses}
    values = {"poses": model.rig_from_world, "points": model.points, "cameras": np.atleast_2d(model.calibration)}
    return values | {"rigs": model.rig.cam_from_rig} if model.rig else values


def _same(a: Array, b: Array) -> bool:
    return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-12, atol=1e-6)


class Checkpoint:
    """Holds the input's observations, all of them, with the best values so far."""

    def __init__(self, path: Path, seconds: float, model: Any, warn: Callable[[str], None]) -> None:
        self.path, self.seconds, self.model, self.warn = path, seconds, model, warn
        self.format = model.catalog.format
        if (named := destination(model, path).format) != self.format:
            raise FileError(path, f"a checkpoint is in the input's format, {self.format}, and this name means {named}")
        self.saved: Result[Any] | None = None
        self.due = time.monotonic() + seconds

    def resumed(self, start: Any, fixed: Fixed) -> Any:
        """`start` with the values that an earlier run left, or None. All else comes from the input."""
        if not os.path.exists(self.path) or (self.path.is_dir() and not model_files(self.path)):
            return None
        refusal = FileError(self.path, "it is not a checkpoint of this input and these options; name another")
        try:
            found = load(self.path, repair_information=True)
        except FileError:
            raise refusal from None
        if type(found) is not type(start) or not all(map(_same, _fingerprint(found), _fingerprint(start))):
            raise refusal
        if isinstance(start, Scene) and not _same_pixels(found, start):
            raise refusal
        values, given, variables = _values(found), _values(start), start.to_problem(fixed).variables
        if isinstance(start, Scene) and not self.format.startswith("colmap"):
            # Such a file keeps neither the principal points nor the order of shared cameras.
            cameras = values["cameras"] = given["cameras"].copy()
            cameras[start.camera_index] = np.atleast_2d(found.calibration)[found.camera_index]
            cameras[:, 2:4] = given["cameras"][:, 2:4]
        for name, x in values.items():
            held = ~np.asarray(variables[name].unfixed()).any(1)
            if not _same(x[held], given[name][held]):
                raise refusal
            values[name] = where(held, given[name], x)
        if isinstance(start, PoseGraph):
            return start.with_values(values)
        return start.with_values(values).replace(rig_from_world=values["poses"], points=values["points"])

    def offer(self, result: Result[Any], now: bool = False) -> None:
        if result is self.saved or not (now or time.monotonic() >= self.due):
            return
        solution = result.solution
        if not isinstance(solution, PoseGraph):
            solution = dataclasses.replace(solution, mask=self.model.mask, local_priors=())
        try:
            save(solution, self.path, format=self.format)
        except FileError as error:  # which must not cost the solve
            self.warn(f"the checkpoint was not saved: {error}")
        self.saved, self.due = result, time.monotonic() + self.seconds
