"""From a file's lines to a pose graph."""

import collections
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array
from jaxba.edges.formats.graphs.tags import CLASSIC_TAGS, OFFSET, QUATERNION, TAGS, Remainder, Tag
from jaxba.edges.io.files import FileError
from jaxba.edges.io.lines import Line, Table, batches, content_lines, refuse_first
from jaxba.geometry import se3
from jaxba.models.catalog import Catalog
from jaxba.models.pose_graph.graph import PoseGraph

_LARGEST_ID = 2**64 - 1


class _Rows(NamedTuple):
    """Vertices, edges or priors."""

    lines: Int[Array, "n"]
    ids: Int[Array, "n 1|2"]
    poses: Array
    more: Array  # information, or the trailers of vertices


def _refuse_repeats(path: Path, lines: Int[Array, "n"], ids: Int[Array, "n"]) -> None:
    repeated = np.ones(len(ids), bool)
    repeated[np.unique(ids, return_index=True)[1]] = False
    refuse_first(path, lines, repeated, "this id has a vertex already")


def _tables(path: Path) -> tuple[dict[str, Table], list[str]]:
    """The numbers after each tag, and the lines that are only kept."""
    parts: dict[str, list[Table]] = collections.defaultdict(list)
    kept = []
    for batch in batches(content_lines(path)):
        tagged = collections.defaultdict(list)
        for line in batch:
            tag = line.text.split(maxsplit=1)[0]
            if tag in TAGS or tag in ("FIX", OFFSET):
                tagged[tag].append(Line(line.number, line.text[len(tag) :]))
            if tag == "EQUIV" or tag.startswith("PARAMS_"):
                kept.append(line.text)
            elif tag not in tagged:
                cause = f"the tag {tag[:40]!r} is not one of {', '.join(TAGS)} and FIX"
                raise FileError(path, f"{cause}; a pose graph has no landmarks", line.number)
        for tag, lines in tagged.items():
            parts[tag].append(table := Table.parse(path, lines))
            if tag in TAGS and TAGS[tag].role == "vertex":  # an endless repetition need not be read to its end
                ids = table.integers(table.head(1, "an id and a pose", exact=False)[:, 0], "an id", high=_LARGEST_ID)
                _refuse_repeats(path, table.line_numbers, ids)
    return {tag: Table.joined(path, parts.pop(tag)) for tag in list(parts)}, kept


def _poses(table: Table, tag: Tag, numbers: Float[Array, "n width"]) -> Array:
    if tag.encoding is QUATERNION:
        table.refuse(~((numbers[:, 3:] ** 2).sum(1) > 1e-12), "the quaternion is zero")
    poses = tag.encoding.decode(numbers)
    table.refuse(~np.isfinite(poses).all(tuple(range(1, poses.ndim))), "the numbers make no pose")
    return poses


def _is_indefinite(matrices: Float[Array, "n size size"]) -> Bool[Array, "n"]:
    # Scaled to a unit diagonal, the six digits that files often have disturb an eigenvalue by about 1e-6.
    least = 1e-30 * abs(matrices).max((1, 2), initial=1e-100)
    scales = np.sqrt(np.maximum(abs(matrices.diagonal(0, 1, 2)), least[:, None]))
    return np.linalg.eigvalsh(matrices / scales[:, None] / scales[..., None])[:, 0] < -1e-5


def _information(table: Table, tag: Tag, skip: int, repair: bool) -> Float[Array, "n dof dof"]:
    """Of several possible orders, the one under which the fewest matrices are impossible."""
    given, readings = table.lengths > skip, []
    for i, j in tag.orders:
        matrices = np.tile(np.eye(len(tag.encoding.axes)), (len(given), 1, 1))
        entries = table.numbers[table.starts[:-1][given, None] + skip + np.arange(len(i))]
        matrices[np.flatnonzero(given)[:, None], i, j] = matrices[np.flatnonzero(given)[:, None], j, i] = entries
        readings.append((matrices, _is_indefinite(matrices)))
    matrices, bad = min(readings, key=lambda reading: reading[1].sum())
    if not repair:
        cause = f"{bad.sum():,} edges, of which this is the first, have information that is not positive semidefinite"
        hint = "--repair-information, or repair_information=True, sets negative eigenvalues to zero"
        table.refuse(bad, f"{cause}; {hint}")
    values, vectors = np.linalg.eigh(matrices[bad])
    matrices[bad] = vectors * np.maximum(values, 0)[:, None] @ vectors.mT
    return tag.encoding.our_information(matrices)


def _on_the_body(table: Table, priors: _Rows, offsets: Table | None) -> _Rows:
    """g2o's priors are about a sensor, which may be turned on the body."""
    offsets = offsets or Table.parse(table.path, [])
    rows = offsets.head(8, "an id and 7 numbers of a pose")
    ids = offsets.integers(rows[:, 0], "an id").tolist()
    mounts = dict(zip(ids, _poses(offsets, TAGS["EDGE_SE3_PRIOR"], offsets.numbers[rows[:, 1:]])))
    wanted = table.integers(table.starts[:-1] + 1, "an id").tolist()
    table.refuse(np.array([x not in mounts for x in wanted]), f"it names an offset that has no {OFFSET} line")
    mounted = np.array([mounts[x] for x in wanted])
    shifted = mounted[..., 3].any(1)
    table.refuse(shifted, "its sensor is offset from the body's origin, which a prior here cannot express")
    turns = np.zeros((len(mounted), 6, 6))
    turns[:, :3, :3] = turns[:, 3:, 3:] = mounted[..., :3]
    return priors._replace(poses=se3.compose(priors.poses, se3.inverse(mounted)), more=turns @ priors.more @ turns.mT)


def _rows(table: Table, tag: Tag, offsets: Table | None, repair: bool) -> _Rows:
    first, width = tag.ids + tag.offset, tag.encoding.width
    rest = tag.lengths[0] - first - width
    what = f"{('an id', 'two ids')[first - 1]}{' and' if tag.role == 'vertex' else ','} {width} numbers of a pose"
    what += "" if tag.role == "vertex" else f" and {rest} of its information"
    table.refuse(~np.isin(table.lengths, tag.lengths), f"expected {what}")
    head = table.head(first + width, what, exact=False)
    if tag.role == "vertex":
        more, given = np.tile(tag.trailer, (len(head), 1)), table.lengths > first + width
        more[given] = table.numbers[head[given, -1:] + 1 + np.arange(rest)]
    else:
        more = _information(table, tag, first + width, repair)
    ids = table.integers(head[:, : tag.ids], "an id", high=_LARGEST_ID)
    rows = _Rows(table.line_numbers, ids, _poses(table, tag, table.numbers[head[:, first:]]), more)
    # For a prior on the position alone, g2o reads the offset's id and ignores it.
    return _on_the_body(table, rows, offsets) if tag.offset and tag.encoding is QUATERNION else rows


def _in_order(parts: list[_Rows]) -> _Rows | None:
    if len(parts) < 2:
        return parts[0] if parts else None
    order = np.argsort(np.concatenate([part.lines for part in parts]))
    return _Rows(*(np.concatenate(column)[order] for column in zip(*parts)))


def read(path: Path, repair_information: bool = False) -> PoseGraph:
    tables, kept = _tables(path)
    fixes, offsets = tables.pop("FIX", Table.parse(path, [])), tables.pop(OFFSET, None)
    if not tables:
        raise FileError(path, "it holds no vertex and no edge")
    group = TAGS[min(tables, key=lambda name: tables[name].line_numbers[0])].encoding.group
    for name, table in tables.items():
        if (other := TAGS[name].encoding.group) != group:
            kinds = "2D and 3D" if 3 in (group.dof, other.dof) else "rigid and scaled"
            raise FileError(path, f"it mixes {kinds} poses", int(table.line_numbers[0]))
    classic = any(tables[name].lengths[0] in tag.lengths for name, tag in CLASSIC_TAGS.items() if name in tables)
    tags = TAGS | CLASSIC_TAGS if classic else TAGS

    def rows(role: str) -> _Rows | None:
        chosen = (name for name in tables if TAGS[name].role == role)
        return _in_order([_rows(tables[name], tags[name], offsets, repair_information) for name in chosen])

    vertices, edges, priors = map(rows, ("vertex", "edge", "prior"))
    if not (vertices or edges):
        raise FileError(path, "it holds no vertex and no edge")
    shapes = group.shape, (group.dof, group.dof)
    nothing = np.zeros(0, int), np.zeros((0, 2), np.uint64), *(np.zeros((0, *shape)) for shape in shapes)
    edges = edges or _Rows(*nothing)

    ids = vertices.ids[:, 0] if vertices else np.unique(edges.ids)
    order = np.argsort(ids, kind="stable")
    if vertices:
        _refuse_repeats(path, vertices.lines, ids)

    def places(lines: Int[Array, "n"], wanted: Int[Array, "n m"]) -> Int[Array, "n m"]:
        found = order.take(np.searchsorted(ids, wanted, sorter=order), mode="clip")
        refuse_first(path, lines, (ids[found] != wanted).any(1), "it names an id that has no vertex")
        return found

    fixes.refuse(fixes.lengths == 0, "expected the ids of vertices")
    held = fixes.integers(np.arange(len(fixes.numbers))[:, None], "an id", high=_LARGEST_ID)
    options: dict[str, Any] = {"information": edges.more, "group": group}
    options["fixed"] = np.isin(np.arange(len(ids)), places(fixes.line_numbers.repeat(fixes.lengths), held))
    if priors:
        options["prior_index"] = places(priors.lines, priors.ids)[:, 0]
        options |= {"prior_poses": priors.poses, "prior_information": priors.more}
    format_name = "toro" if all(TAGS[name].format == "toro" for name in tables) and not len(held) else "g2o"
    remainder = Remainder(tuple(kept), vertices.more if vertices and vertices.more.size else None, classic)
    catalog = Catalog(format_name, ids.astype(np.int64) if ids.max() < 2**63 else ids, extras=remainder)
    poses = vertices.poses if vertices else None
    return PoseGraph.from_edges(poses, places(edges.lines, edges.ids), edges.poses, catalog=catalog, **options)
