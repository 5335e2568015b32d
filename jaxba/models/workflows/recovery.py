"""Places points and images anew where a solve has lost them, which no local step can do.

This runs on the host, on scenes with a list of observations that all count.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array
from jaxba.geometry import se3
from jaxba.geometry.resection import resect
from jaxba.models.fixed import Fixed
from jaxba.models.scene.scene import Scene
from jaxba.models.workflows.diagnostics import has_prior
from jaxba.models.workflows.triangulation import intersected

# A point moves only for this gain in Cauchy's loss, so that it does not trade a good place for the noise in its rays.
_LEAST_GAIN = 0.5
# An image is lost if the share of its observations that fit is less than this much of the median image's.
_LOST = 0.6
_FEWEST_MATCHES = 6


class Movable(NamedTuple):
    """What is not held, nor placed by a prior."""

    points: Bool[Array, "points"]
    frames: Bool[Array, "frames"]
    focals: Bool[Array, "cameras"]

    @classmethod
    def of(cls, scene: Scene, fixed: Fixed | None) -> "Movable":
        held = {name: np.asarray(x.held()) for name, x in scene.to_problem(fixed).variables.items()}
        return cls(~held["points"].any(1) & ~has_prior(scene), ~held["poses"].any(1), ~held["cameras"][:, 0])


def errors_of(scene: Scene) -> Float[Array, "observations"]:
    """The lengths of the residuals: infinite behind a camera."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(sum(x**2 for x in scene.residuals().T))
        return np.where((scene.depths() > 0) & (lengths >= 0), lengths, np.inf)


def support(scene: Scene, rows: Bool[Array, "observations"]) -> Array:
    """For each observation, how many of these rows its point has."""
    points = scene.observation_indices()[1]
    return np.bincount(points[rows], minlength=len(scene.local_points))[points]


def retriangulated(scene: Scene, movable: Movable, max_error: float, scale: float | None) -> tuple[Scene, Array]:
    """The scene, with a better place for each point that has an error beyond `max_error`, and its errors.

    Places are judged by Cauchy's loss of this scale or, by default, of one that suits how well the rays agree.
    """
    errors, points, count = errors_of(scene), scene.observation_indices()[1], len(scene.local_points)
    chosen = movable.points[points] & (support(scene, errors > max_error) > 0)
    if not chosen.any():
        return scene, errors
    with np.errstate(all="ignore"):
        found, scale = intersected(dataclasses.replace(scene, information=None), chosen, scale)
        found = found.astype(scene.local_points.dtype)
        new_errors = errors_of(dataclasses.replace(scene, local_points=found))
        old, new = (np.log1p(np.minimum(x[chosen] / scale, 1e3) ** 2) for x in (errors, new_errors))
    better = np.bincount(points[chosen], old - new, count) > _LEAST_GAIN
    moved = np.where(better[:, None], found, scene.local_points)
    return dataclasses.replace(scene, local_points=moved), np.where(better[points], new_errors, errors)


def reregistered(scene: Scene, errors: Array, start: Scene, movable: Movable, max_error: float) -> Scene | None:
    """The scene with better poses for its lost images, or None if there are none.

    A pose comes from the points that two other observations agree on. A camera that no other image uses may have run
    away with its pose, so it begins again from its calibration at the `start`. An image that no pose
    suits goes back to where it was there.
    """
    (images, points), count, fits = scene.observation_indices(), len(scene.camera_index), errors <= max_error
    matched = (support(scene, fits) - fits >= 2) | ~movable.points[points]
    matches, fitting = (np.bincount(images[x], minlength=count) for x in (matched, matched & fits))
    if not (judged := matches >= _FEWEST_MATCHES).any():
        return None
    shares, frames = fitting / np.maximum(matches, 1), scene.frame_index
    lost = judged & (shares < _LOST * np.median(shares[judged])) & movable.frames[frames]
    lost &= ~np.isin(frames, frames[judged & ~lost])  # another camera of its rig holds that frame in place
    poses, calibrations, first = scene.local_extrinsics.copy(), *(np.atleast_2d(x.calibration) for x in (scene, start))
    calibrations, most_fitting, moved = calibrations.copy(), np.bincount(frames, fitting, len(poses)), False

    candidates = np.flatnonzero(matched & lost[images])
    candidates = candidates[np.argsort(images[candidates], kind="stable")]
    for image, rows in zip(np.flatnonzero(lost), np.split(candidates, np.cumsum(matches[lost]))):
        camera, pixels, seen = scene.camera_index[image], scene.pixels[rows], scene.local_points[points[rows]]
        is_own = (scene.camera_index == camera).sum() == 1
        calibration = (first if is_own else calibrations)[camera][None].copy()
        with np.errstate(all="ignore"):
            rays = np.asarray(scene.model.unproject(calibration, pixels), float)
            pose, zoom = resect(rays, seen, max_error / calibration[0, 0], is_own and movable.focals[camera])
            calibration[:, :2] *= zoom
            seen = se3.apply(pose[None], seen)
            close = np.linalg.norm(scene.model.residual(calibration, seen, pixels), axis=1) <= max_error
            agreeing = (close & (scene.model.depth(calibration, seen) > 0)).sum()
        if agreeing >= _FEWEST_MATCHES and agreeing > most_fitting[frames[image]]:
            if scene.rig:
                pose = se3.compose(se3.inverse(scene.rig.cam_from_rig[scene.rig.sensor_index[image]]), pose)
            poses[frames[image]], calibrations[camera], most_fitting[frames[image]] = pose, calibration[0], agreeing
            moved = True
        elif most_fitting[frames[image]] < _FEWEST_MATCHES:
            poses[frames[image]] = start.local_extrinsics[frames[image]]
            calibrations[camera], moved = (first if is_own else calibrations)[camera], True
    changes = {"local_extrinsics": poses, "calibration": calibrations.reshape(scene.calibration.shape)}
    return dataclasses.replace(scene, **changes) if moved else None
