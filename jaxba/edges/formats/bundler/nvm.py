"""VisualSFM's .nvm.

A header is followed by models, a closing 0 and a list of PLY files. A model is a count and a line for each camera
(name, f, quaternion, centre, r, 0), then a count and a line for each point.

VisualSFM measures pixels from the image's centre, and r distorts the measurement. COLMAP's export measures them from
the corner without saying where the centre is, and writes -k of a SIMPLE_RADIAL camera as r.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.edges.formats.bal import MAX_COUNT
from jaxba.edges.formats.bundler.corner import from_corner
from jaxba.edges.formats.bundler.nvm_calibration import Applied, calibrated, header_words
from jaxba.edges.formats.bundler.tracks import Tracks
from jaxba.edges.formats.export import Export
from jaxba.edges.io.files import FileError, writing
from jaxba.edges.io.lines import Line, Table, all_lines, has_content, take_lines
from jaxba.edges.io.numbers import write_rows
from jaxba.geometry import se3, so3
from jaxba.geometry.cameras import CAMERA_MODELS
from jaxba.models import inputs
from jaxba.models.catalog import Catalog
from jaxba.models.scene.scene import Scene


@dataclasses.dataclass(frozen=True)
class Layout:
    """What it takes to write a file back as it was."""

    sizes: tuple[tuple[int, int], ...] = ()  # the images and points of each model
    ending: str = "0\n"  # what follows the closing 0
    centers: tuple[tuple[float, float], ...] = ()  # of each image, if pixels are measured from the corner
    fixed: Applied | None = None  # if the header has a calibration


class _Model(NamedTuple):
    names: list[str]
    poses: Float[Array, "images 3 4"]
    cameras: Float[Array, "images 2"]
    tracks: Tracks


def _count(path: Path, line: Line) -> int:
    table = Table.parse(path, [line])
    return int(table.integers(table.head(1, "a count alone on its line"), "a count", high=MAX_COUNT)[0, 0])


def _model(path: Path, lines: Iterator[Line], images: int, first_image: int, matrices: bool) -> _Model:
    width = 15 if matrices else 10
    names = []

    def without_name(line: Line) -> Line:
        name, *numbers = line.text.rsplit(maxsplit=width)
        names.append(name.replace('"', " "))
        return Line(line.number, " ".join(numbers))

    table = Table.parse(path, map(without_name, take_lines(path, lines, images, "cameras")))
    values = table.numbers[table.head(width, f"a camera: its name and {width} numbers")]
    if matrices:
        poses = se3.from_parts(values[:, 1:10].reshape(-1, 3, 3), values[:, 10:13])
    else:
        table.refuse(~values[:, 1:5].any(1), "the quaternion is zero")
        poses = se3.from_center(so3.from_quaternion(values[:, 1:5]), values[:, 5:8])
    points = _count(path, next(take_lines(path, lines, 1, "the count of points")))
    tracks = Tracks.parse(Table.parse(path, take_lines(path, lines, points, "points")), images)
    return _Model(names, poses, values[:, [0, -2]], tracks._replace(images=tracks.images + first_image))


def read(path: Path) -> Scene:
    every_line = all_lines(path)
    lines = filter(has_content, every_line)
    header = next(lines, Line(1, ""))
    if header.text.split()[:1] not in (["NVM_V3"], ["NVM_V3_R9T"]):
        raise FileError(path, "it does not start with NVM_V3", header.number)
    models: list[_Model] = []
    total = 0
    while (line := next(lines, None)) and (images := _count(path, line)):
        models.append(_model(path, lines, images, total, "_R9T" in header.text))
        total += images
    ending = list(every_line)
    for line in filter(has_content, ending):
        if len(line.text.split()) > 10 and not line.text.replace(" ", "").isdigit():
            raise FileError(path, "a model follows the closing 0", line.number)
    if not models:
        raise FileError(path, "it holds no model")

    tracks, cameras = Tracks.joined([m.tracks for m in models]), np.concatenate([m.cameras for m in models])
    intrinsics = inputs.matrices(cameras[:, :1] * (1, 1, 0, 0))
    geometry = np.concatenate([m.poses for m in models]), intrinsics, tracks.points
    observations = tracks.images, tracks.point_index, tracks.pixels
    scene = Scene.from_observations(*geometry, *observations, model="NVM_RADIAL", distortion=cameras[:, 1:])
    scene, fixed = calibrated(path, header, scene) or (scene, None)
    readings = [] if fixed else [scene.replace(model="SIMPLE_RADIAL", distortion=-scene.distortion), scene]
    shifted = from_corner(path, readings) if readings else None
    sizes = tuple((len(m.names), len(m.tracks.points)) for m in models)
    centers = tuple(map(tuple, shifted.calibration[:, 2:4].tolist())) if shifted else ()
    layout = Layout(sizes, "".join(f"{x.text}\n" for x in ending) or "0\n", centers, fixed)
    names = tuple(name for m in models for name in m.names)
    keys = {"keypoint_index": tracks.keys, "keypoint_pairs": (tracks.images, tracks.point_index)}
    return (shifted or scene).replace(catalog=Catalog("nvm", None, names, colors=tracks.colors, extras=layout, **keys))


def write(export: Export, lossy: bool) -> None:
    layout = export.catalog.extras if isinstance(export.catalog.extras, Layout) else Layout()
    calibration = header_words(export, layout.fixed) if layout.fixed else ""
    at_corner = len(layout.centers) == len(export.poses) > 0
    as_colmap = at_corner and export.scene.model.name == "SIMPLE_RADIAL"
    if not as_colmap and not calibration and not export.expressible(["NVM_RADIAL"]):
        limit = "NVM holds one focal length and one term that distorts the measurement"
        export = export.refitted([CAMERA_MODELS["NVM_RADIAL"]] * len(export.models), lossy, limit)
    focal, r = export.image_cameras(1).T
    # The file has no principal point, so any change in it moves into the pixels.
    centers = np.array(layout.centers) if at_corner else 0
    pixels = export.pixels + (centers - export.calibration[export.scene.camera_index, 2:4])[export.images]
    names = np.array([name.replace(" ", '"') for name in export.one_line_names()], object)
    if any(name.startswith("#") for name in names):
        raise FileError(export.path, "an image name that starts with # would be read as a comment")

    sizes = np.array(layout.sizes, int).reshape(-1, 2)
    of_images, of_points = (np.repeat(np.arange(len(sizes)), counts) for counts in sizes.T)
    intact = (len(of_images), len(of_points)) == (len(names), len(export.points))
    if not intact or (of_images[export.images] != of_points[export.point_index]).any():
        of_images, of_points = np.zeros(len(names), int), np.zeros(len(export.points), int)
    with writing(export.path) as file:
        file.write(f"NVM_V3{calibration}\n\n".encode())
        for model in np.unique(of_images[export.registered]):
            chosen = export.registered & (of_images == model)
            poses, tracks = export.poses[chosen], Tracks.of(export, pixels, of_points == model)
            columns = *so3.to_quaternion(poses[..., :3]).T, *se3.center(poses).T, (-r if as_colmap else r)[chosen]
            file.write(f"{len(poses)}\n".encode())
            write_rows(file, "%s" + " %r" * 9 + " 0\n", names[chosen], focal[chosen], *columns)
            file.write(f"\n{len(tracks.points)}\n".encode())
            tracks._replace(images=(np.cumsum(chosen) - 1)[tracks.images]).write(file, " ")
            file.write(b"\n")
        file.write(f"0\n\n{layout.ending}".encode())
