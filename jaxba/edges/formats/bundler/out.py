"""Bundler's .out, version 0.3.

Two counts are followed by five lines a camera (f k1 k2, a rotation, a translation) and three lines a point. The axes
are BAL's, and an unregistered camera is all zeros. openMVG's export measures pixels from the corner, with y down.
"""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxba.edges.formats.bal import FLIP, MAX_COUNT, radial_scene
from jaxba.edges.formats.bundler import image_list
from jaxba.edges.formats.bundler.corner import from_corner
from jaxba.edges.formats.bundler.tracks import Tracks
from jaxba.edges.formats.export import Export
from jaxba.edges.io.files import FileError, writing
from jaxba.edges.io.lines import Table, content_lines, take_lines
from jaxba.edges.io.numbers import write_rows
from jaxba.geometry import se3
from jaxba.models.catalog import Catalog
from jaxba.models.scene.scene import Scene


class ImageList(NamedTuple):
    path: Path
    lines: tuple[str, ...]


def read(path: Path) -> Scene:
    lines = content_lines(path)
    header = Table.parse(path, take_lines(path, lines, 1, "the header"))
    images, points = header.integers(header.head(2, "two counts: cameras and points"), "a count", high=MAX_COUNT)[0]
    table = Table.parse(path, take_lines(path, lines, 5 * images, "cameras"))
    cameras = table.numbers[table.head(3, "three numbers of a camera")].reshape(-1, 5, 3)

    table = Table.parse(path, take_lines(path, lines, 3 * points, "points"))
    table.refuse((table.lengths != 3) & (np.arange(3 * points) % 3 < 2), "expected a point's position or colour")
    by_point = dataclasses.replace(table, line_numbers=table.line_numbers[2::3], starts=table.starts[::3])
    tracks = Tracks.parse(by_point, images)
    if extra := next(lines, None):
        raise FileError(path, "there are more lines than the header's counts allow", extra.number)

    # As in Bundler, a camera without a focal length sees nothing, whatever the lists of views say.
    seen = cameras[tracks.images, 0, 0] != 0
    pairs, pixels = (tracks.images[seen], tracks.point_index[seen]), tracks.pixels[seen]
    listed = (found := image_list.find(path, images)) and ImageList(*found)
    names = listed and tuple(map(image_list.name_on, listed.lines))
    keys = {"keypoint_index": tracks.keys[seen], "keypoint_pairs": pairs}
    catalog = Catalog("bundler", None, names, colors=tracks.colors, extras=listed, **keys)
    poses = se3.from_parts(cameras[:, 1:4], cameras[:, 4])
    scene = radial_scene(poses, cameras[:, 0], tracks.points, *pairs, pixels, catalog)
    if not len(pixels) or np.percentile(pixels[:, 0], 1) < 0:
        return scene
    height = np.round(2 * np.median(scene.residuals()[:, 1]))  # if y points up from the lower corner
    readings = pixels, scene.pixels + np.array([0, height])
    return from_corner(path, [dataclasses.replace(scene, pixels=x) for x in readings]) or scene


def list_destination(export: Export) -> Path | None:
    names = None if export.catalog.image_names is None else export.names
    return image_list.destination(export.path, names, len(export.poses))


def _list_lines(export: Export) -> list[str]:
    """Those that were read keep their focal lengths."""
    if export.catalog.image_names is None:
        return []
    read = export.catalog.extras.lines if isinstance(export.catalog.extras, ImageList) else ()
    known = {image_list.name_on(line): line for line in read}
    return [known.get(name) or image_list.line_for(name) for name in export.one_line_names()]


def write(export: Export, lossy: bool) -> None:
    export = export.radial("Bundler", lossy)
    poses = FLIP[:, None] * export.poses
    cameras = np.concatenate([export.image_cameras(2)[:, None], poses[..., :3], poses[:, None, :, 3]], 1)
    cameras[~export.registered] = 0
    tracks = Tracks.of(export, export.centred_pixels() * FLIP[:2])
    with contextlib.ExitStack() as files:  # the list takes its place last, and only if the rest has
        if place := list_destination(export):
            files.enter_context(writing(place)).write("".join(f"{line}\n" for line in _list_lines(export)).encode())
        file = files.enter_context(writing(export.path))
        file.write(f"# Bundle file v0.3\n{len(cameras)} {len(tracks.points)}\n".encode())
        write_rows(file, "%r %r %r\n", *cameras.reshape(-1, 3).T)
        tracks.write(file, "\n")
