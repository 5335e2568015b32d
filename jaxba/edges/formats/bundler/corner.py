"""Bundler and NVM files have no principal point, as their pixels are measured from it. Some tools measure them from
the image's corner all the same. The principal points are then what is left of the residuals."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.edges.io.files import FileError
from jaxba.models.scene.scene import Scene
from jaxba.models.workflows.diagnostics import mean_by

_LEAST_CENTER = 32  # pixels from the corner; a smaller offset is an error of the cameras


def _offsets(scene: Scene) -> Float[Array, "observations 2"]:
    return np.nan_to_num(-scene.residuals(), posinf=0, neginf=0)


def typical_error(scene: Scene) -> float:
    """The median length of the residuals."""
    return float(np.median(np.hypot(*_offsets(scene).T))) if len(scene.pixels) else 0.0


def from_corner(path: Path, readings: Sequence[Scene]) -> Scene | None:
    """Of these readings of a file, the one that principal points explain best, with those. None if it needs none.

    Each has a camera for each image. The first has the file's own pixels.
    """
    pixels = readings[0].pixels
    if not len(pixels) or np.percentile(pixels, 1) < 0:
        return None
    best, least = None, np.inf
    for scene in readings:
        centers = _principal_points(scene)
        calibration = np.column_stack([scene.calibration[:, :2], centers, scene.distortion])
        error = typical_error(moved := dataclasses.replace(scene, calibration=calibration))
        plausible = centers.min() >= _LEAST_CENTER and (scene.pixels < 2.2 * centers[scene.image_index]).mean() > 0.95
        if plausible and error < min(least, 0.2 * typical_error(scene)):
            best, least = moved, error
    if best is None and len(pixels) >= 20 and np.median(abs(_offsets(readings[0]))) > _LEAST_CENTER:
        raise FileError(
            path, "its pixels are measured from the corner, but the cameras are too far off to tell where the centre is"
        )
    return best


def _estimates(scene: Scene) -> tuple[Float[Array, "images 2"], Float[Array, "images"]]:
    """Each image's mean offset, and how far that may be from its principal point."""
    offsets, images, count = _offsets(scene), scene.observation_indices()[0], len(scene.calibration)
    counts, projected = np.bincount(images, minlength=count), scene.pixels - offsets

    def means(columns: Float[Array, "observations 2"]) -> Float[Array, "images 2"]:
        return np.stack([mean_by(images, x, count) for x in columns.T], 1)

    middles = (np.cumsum(counts) - counts + counts // 2).clip(max=len(images) - 1)
    medians = np.stack([x[np.lexsort((x, images))[middles]] for x in offsets.T], 1)[images]
    reach = 6 * np.median(abs(offsets - medians))  # wild observations must not count
    offsets = np.clip(offsets, medians - reach, medians + reach)
    estimates = means(offsets)
    left, across = offsets - estimates[images], projected - means(projected)[images]
    variance = (left**2).mean()
    # A camera that is a little off shifts its image too. Unlike a principal point, it also turns or stretches it. So
    # the slope of the offsets across the images, beyond what noise would give, is the angle that cameras may be off.
    squares = [
        (means(left * x[:, None]) / spread[:, None]) ** 2 - (2 * variance / counts / spread)[:, None]
        for x, spread in zip(across.T, means(across**2).T)
    ]
    angle = np.sqrt(max(np.average(np.nan_to_num(np.mean(squares, (0, 2)), posinf=0, neginf=0), weights=counts), 0))
    return estimates, 4 * np.sqrt(variance / counts) + 8 * angle * abs(scene.calibration[:, 0]) + 1e-6


def _principal_points(scene: Scene) -> Float[Array, "images 2"]:
    """Images share one if nothing tells their estimates apart. It is half of a size if nothing speaks against that."""
    estimates, doubts = _estimates(scene)
    left = np.isfinite(estimates).all(1) & np.isfinite(doubts)
    centers = np.tile(np.round(2 * np.median(_offsets(scene), 0)) / 2, (len(left), 1))
    while left.any():
        surest = np.argmin(np.where(left, doubts, np.inf))
        alike = left & (abs(estimates - estimates[surest]).max(1) <= np.hypot(doubts, doubts[surest]))
        center = np.average(estimates[alike], 0, (doubts[surest] / doubts[alike]) ** 2)
        halves = np.round(2 * center) / 2
        centers[alike] = halves if abs(halves - center).max() <= doubts[surest] else center
        left &= ~alike
    return centers
