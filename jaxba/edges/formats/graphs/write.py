"""From a pose graph to a file's lines."""

import itertools
from pathlib import Path
from typing import IO

import jax
import numpy as np
from jaxtyping import Float, UInt64

from jaxba.arrays import Array
from jaxba.edges.formats.export import LOSSY_HINT
from jaxba.edges.formats.graphs.tags import CLASSIC_TAGS, OFFSET, TAGS, Remainder
from jaxba.edges.io.files import FileError, writing
from jaxba.edges.io.numbers import write_rows
from jaxba.geometry import se3
from jaxba.geometry.groups import GROUPS, Group
from jaxba.models.pose_graph.graph import PoseGraph

_IDENTITY = "0 0 0 0 0 0 1"


def pose_ids(graph: PoseGraph) -> UInt64[Array, "poses"]:
    given = graph.catalog.image_ids
    ids = np.asarray([] if given is None or len(given) > len(graph.poses) else given, np.uint64)
    return np.append(ids, np.arange(len(graph.poses) - len(ids), dtype=np.uint64) + bool(len(ids)) + ids.max(initial=0))


def rigid(group: Group, poses: Array) -> Array:
    """Without their scale, in float64."""
    poses = np.asarray(poses, float)
    return se3.from_parts(*group.split(poses)[:2]) if poses.ndim == 3 else poses


def _matrices(information: Array | None, count: int, dof: int) -> Float[Array, "count dof dof"]:
    information = np.ones((count, dof)) if information is None else np.asarray(information, float)
    return (information + information.mT) / 2 if information.ndim == 3 else information[..., None] * np.eye(dof)


def _identity_offset(lines: list[str]) -> str:
    """The id of an offset that changes nothing, which g2o's priors need. It is added to the lines if they lack one."""
    split = [line.split() for line in lines]
    for tag, number, *pose in (words for words in split if len(words) > 1):
        if tag == OFFSET and np.array_equal(np.array(pose, float), np.array(_IDENTITY.split(), float)):
            return number
    taken = {words[1] for words in split if len(words) > 1}
    number = next(x for x in map(str, itertools.count()) if x not in taken)
    lines.append(f"{OFFSET} {number} {_IDENTITY}")
    return number


def write(graph: PoseGraph, path: Path, lossy: bool, format_name: str) -> None:
    """Masked edges are left out, and weights go into the information."""
    extras, ids, graph = graph.catalog.extras, pose_ids(graph), jax.device_get(graph)
    remainder, is_g2o = extras if isinstance(extras, Remainder) else Remainder(), format_name == "g2o"
    group = GROUPS["se3"] if graph.group.name == "Sim3" and not is_g2o else graph.group
    names = {x.role: name for name, x in reversed(TAGS.items()) if (x.format, x.encoding.group) == (format_name, group)}
    tags = TAGS | CLASSIC_TAGS if remainder.classic else TAGS
    held = ids[:0] if graph.fixed is None else ids[graph.fixed]
    lost = {
        "scales": group != graph.group,
        f"priors in {group.name}": graph.prior_index is not None and "prior" not in names,
        "fixed poses": len(held) and not is_g2o,
    }
    if not lossy and (what := " or ".join(name for name, present in lost.items() if present)):
        raise FileError(path, f"{format_name} cannot hold {what}; to drop them, {LOSSY_HINT}")
    others = [line for line in remainder.lines if line.startswith("PARAMS_") == is_g2o]
    offset = _identity_offset(others) if graph.prior_index is not None and group.name == "SE3" and is_g2o else ""

    def write_tag(file: IO[bytes], role: str, ids: Array, poses: Array, more: Array) -> None:
        tag = tags[names[role]]
        if role != "vertex":
            more = tag.encoding.their_information(more[:, : group.dof, : group.dof])[:, *tag.orders[0]]
        if not (np.isfinite(poses).all() and np.isfinite(more).all()):
            raise FileError(path, f"{format_name} cannot hold numbers that are not finite")
        poses = np.asarray(poses, float) if group.name == "Sim3" else rigid(graph.group, poses)
        numbers = np.c_[tag.encoding.encode(poses), more]
        template = names[role] + " %d" * tag.ids + f" {offset}" * tag.offset + " %r" * numbers.shape[1]
        write_rows(file, f"{template}\n", *ids.reshape(-1, tag.ids).T, *numbers.T)

    kept = slice(None) if graph.mask is None else graph.mask
    information = _matrices(graph.information, len(graph.edges), graph.group.dof)
    information *= 1 if graph.weights is None else graph.weights[:, None, None]
    trailers = np.tile(tags[names["vertex"]].trailer, (len(ids), 1))
    if remainder.trailers is not None and remainder.trailers.shape == trailers.shape:
        trailers = remainder.trailers
    with writing(path) as file:
        file.write("".join(f"{line}\n" for line in others * is_g2o).encode())
        write_tag(file, "vertex", ids, graph.poses, trailers)
        write_rows(file, "FIX %d\n", held if is_g2o else held[:0])
        write_tag(file, "edge", ids[graph.edges[kept]], graph.measurements[kept], information[kept])
        if graph.prior_index is not None and "prior" in names:
            certainty = _matrices(graph.prior_information, len(graph.prior_index), graph.group.dof)
            write_tag(file, "prior", ids[graph.prior_index], graph.prior_poses, certainty)
        file.write("".join(f"{line}\n" for line in others * (not is_g2o)).encode())
