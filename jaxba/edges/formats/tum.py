"""Trajectories as the TUM RGB-D benchmark has them: time x y z qx qy qz qw, world from camera, in order of time."""

import re
from decimal import Decimal
from pathlib import Path, PurePosixPath

import numpy as np

from jaxba.edges.formats.export import Export
from jaxba.edges.formats.graphs.tags import to_quaternions
from jaxba.edges.formats.graphs.write import pose_ids, rigid
from jaxba.edges.io.files import writing
from jaxba.edges.io.numbers import write_rows
from jaxba.geometry import se3, so3
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.scene import Scene


def write(model: Scene | PoseGraph, path: Path, lossy: bool) -> None:
    """The time is the image's name without its extension if all of them are numbers, and otherwise the id."""
    if isinstance(model, PoseGraph):
        times, poses = pose_ids(model).astype(str), rigid(model.group, model.poses)
        if poses.ndim == 2:
            poses = se3.from_parts(so3.exp(poses * (0, 0, 1)), poses * (1, 1, 0))
    else:
        export = Export(model, path)
        stems = [re.sub(r"\.[A-Za-z]\w*$", "", PurePosixPath(name).name) for name in export.names]
        are_times = all(re.fullmatch(r"[0-9]+(\.[0-9]+)?", stem) for stem in stems)
        times = np.array(stems if are_times else export.image_ids, str)
        images = np.flatnonzero(export.registered)
        frames, first = np.unique(export.scene.frame_index[images], return_index=True)
        times, poses = times[images[first]], se3.inverse(np.asarray(export.scene.rig_from_world, float)[frames])
    order = np.array(sorted(range(len(times)), key=lambda i: Decimal(times[i])), int)  # floats would round ids
    with writing(path) as file:
        write_rows(file, "%s" + " %r" * 7 + "\n", times[order], *to_quaternions(poses[order]).T)
