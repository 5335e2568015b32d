"""Turns the command line's words into losses, fixed values and priors."""

import enum
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from jaxba.arrays import Array
from jaxba.edges.cli.gps import positions as gps
from jaxba.edges.cli.labels import Labels
from jaxba.geometry.losses import LOSSES, Loss, Squared
from jaxba.models.fixed import Fixed
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene import priors
from jaxba.models.scene.scene import Scene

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


def image_labels(model: Scene | PoseGraph) -> Labels:
    count = len(model.poses if isinstance(model, PoseGraph) else model.camera_index)
    return Labels(count, model.catalog.image_ids, model.catalog.image_names)


def _mask(chosen: Sequence[str], labels: Labels, what: str) -> Bool[Array, "count"]:
    mask = np.zeros(labels.count, bool)
    for label in chosen:
        try:
            if (place := labels.find(label)) is None:
                raise ValueError(
                    f"there is no {what} {label!r}{f'; for that id, write id:{label}' * labels.numbers_are_names}"
                )
        except ValueError as error:
            raise ValueError(f"--fix-{what}: {error}") from None
        mask[place] = True
    return mask


def fixed(
    scene: Scene | PoseGraph,
    parts: Sequence[str],
    images: Sequence[str],
    cameras: Sequence[str],
    points: Sequence[str],
    principal_point: bool,
) -> Fixed:
    if isinstance(scene, PoseGraph):
        return Fixed(poses=_mask(images, image_labels(scene), "image"))
    choices: dict[str, Array] = {"principal_point": not principal_point}
    if images:
        choices["poses"] = _mask(images, image_labels(scene), "image")
    if cameras:
        choices["intrinsics"] = _mask(cameras, Labels(len(scene.camera_models), scene.catalog.camera_ids), "camera")
    if points:
        choices["points"] = _mask(points, Labels(len(scene.local_points), scene.catalog.point_ids), "point")
    return Fixed(**choices | {str(part): True for part in parts})


def position_priors(path: Path, scene: Scene, sigma: float, loss: Loss) -> tuple[priors.Prior, gps.Positions]:
    """`sigma` is for the rows that have none."""
    table = gps.read(path, image_labels(scene))
    sigmas = np.nan_to_num(table.sigmas, nan=sigma)
    if not (sigmas > 0).all():
        raise ValueError(f"--position-sigma must be positive, got {sigma}")
    return priors.position(table.images, table.positions, sigma=sigmas, loss=loss), table
