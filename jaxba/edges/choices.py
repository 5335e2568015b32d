"""Turns the command line's words into losses, fixed values and priors."""

import enum
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from jaxba.arrays import Array
from jaxba.edges.files import FileError
from jaxba.edges.lines import Line, Table, content_lines
from jaxba.geometry.losses import LOSSES, Loss, Squared
from jaxba.models import priors
from jaxba.models.fixed import Fixed
from jaxba.models.pose_graph import PoseGraph
from jaxba.models.scene import Scene

Part = enum.StrEnum("Part", ["poses", "rotations", "points", "intrinsics", "focal", "distortion", "rigs"])


def loss(text: str, option: str = "--loss") -> Loss:
    name, colon, scale = text.lower().partition(":")
    if name == "squared" and not colon:
        return Squared()
    if name not in LOSSES:
        raise ValueError(f"{option} must be squared, or NAME:SCALE with one of {', '.join(LOSSES)}; got {text!r}")
    try:
        return LOSSES[name](float(scale) if colon else 1.0)
    except ValueError:
        raise ValueError(f"{option} needs a scale, as in {name}:1.5; got {text!r}") from None


def _labels(ids: Array | None, count: int, names: Sequence[str] | None = None) -> dict[str, int]:
    """What a user may call each item: its name, or else its id, or its place from 0 in a file that has no ids."""
    labels = {str(label): i for i, label in enumerate(range(count) if ids is None else ids.tolist())}
    return labels | {name: i for i, name in enumerate(names or ())}


def _image_labels(scene: Scene) -> dict[str, int]:
    return _labels(scene.catalog.image_ids, len(scene.camera_index), scene.catalog.image_names)


def _mask(chosen: Sequence[str], labels: dict[str, int], count: int, what: str) -> Bool[Array, "count"]:
    for label in chosen:
        if label not in labels:
            raise ValueError(f"--fix-{what}: there is no {what} {label!r}")
    return np.isin(np.arange(count), [labels[label] for label in chosen])


def fixed(
    scene: Scene | PoseGraph,
    parts: Sequence[str],
    images: Sequence[str],
    cameras: Sequence[str],
    points: Sequence[str],
    principal_point: bool,
) -> Fixed:
    if isinstance(scene, PoseGraph):
        count = len(scene.poses)
        return Fixed(poses=_mask(images, _labels(scene.catalog.image_ids, count), count, "image"))
    catalog, sizes = scene.catalog, (len(scene.camera_index), len(scene.camera_models), len(scene.local_points))
    choices: dict[str, Array] = {"principal_point": not principal_point}
    if images:
        choices["poses"] = _mask(images, _image_labels(scene), sizes[0], "image")
    if cameras:
        choices["intrinsics"] = _mask(cameras, _labels(catalog.camera_ids, sizes[1]), sizes[1], "camera")
    if points:
        choices["points"] = _mask(points, _labels(catalog.point_ids, sizes[2]), sizes[2], "point")
    return Fixed(**choices | {str(part): True for part in parts})


def position_priors(path: Path, scene: Scene, sigma: float, loss: Loss) -> tuple[priors.Prior, int]:
    """Reads lines of IMAGE X Y Z, with one or three standard deviations after them or none.

    Also returns how many lines name an image that the scene lacks, as one that was never registered.
    """
    labels, lines = _image_labels(scene), list(content_lines(path))
    images, rows = [], []
    for line in lines:
        splits = (line.text.rsplit(maxsplit=count) for count in (3, 4, 6))
        if words := next((words for words in splits if words[0] in labels), None):
            images.append(labels[words[0]])
            rows.append(Line(line.number, " ".join(words[1:])))
        elif line.text.split()[0] in labels:
            raise FileError(path, "expected IMAGE X Y Z, then one or three standard deviations or none", line.number)
    if not rows:
        example = next(reversed(labels), "")
        raise FileError(
            path, f"no line is IMAGE X Y Z, separated by spaces, for an image of the scene such as {example!r}"
        )
    table = Table.parse(path, rows)
    positions = table.numbers[table.head(3, "IMAGE X Y Z", exact=False)]
    places = np.minimum(table.starts[:-1, None] + 3 + np.arange(3), table.starts[1:, None] - 1)
    sigmas = np.where(table.lengths[:, None] > 3, table.numbers[places], sigma)
    table.refuse(
        ~(sigmas > 0).all(1) | ~np.isin(table.lengths, (3, 4, 6)), "expected one or three positive standard deviations"
    )
    if 0 < 200 * np.ptp(positions[:, :2], axis=0).max() < abs(positions[:, :2]).max() <= 180:
        raise FileError(
            path, "these look like latitudes and longitudes; give Cartesian coordinates, such as UTM or ENU"
        )
    return priors.position(np.array(images), positions, sigma=sigmas, loss=loss), len(lines) - len(rows)
