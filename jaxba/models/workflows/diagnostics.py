"""What is well and badly determined in a scene. This runs on the host, in NumPy."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array
from jaxba.geometry import se3
from jaxba.models.scene.scene import Scene

MIN_ANGLE = math.radians(1.5)
_FEWEST_OBSERVATIONS = 15
_NARROWEST_VIEW = 0.02  # the least spread of an image's pixels along any direction, in focal lengths


def counted(scene: Scene) -> Bool[Array, "*observations"]:
    """The observations that are neither masked nor of weight zero."""
    kept = np.ones(scene.pixels.shape[:-1], bool) if scene.mask is None else np.asarray(scene.mask)
    return kept if scene.weights is None else kept & (np.asarray(scene.weights) > 0)


def has_prior(scene: Scene) -> Bool[Array, "points"]:
    """The points that a prior places."""
    placed = np.zeros(len(scene.local_points), bool)
    for prior in scene.local_priors:
        if prior.variable == "points":
            placed[prior.indices[0] if prior.mask is None else prior.indices[0][prior.mask]] = True
    return placed


def mean_by(index: Int[Array, "n"], values: Float[Array, "n"], count: int) -> Float[Array, "count"]:
    """NaN where there is nothing to average."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.bincount(index, values, count) / np.bincount(index, minlength=count)


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """Facts about a scene, each worked out when first read. Errors are mean pixel lengths, NaN if unobserved."""

    scene: Scene

    @functools.cached_property
    def _rows(self) -> tuple[Array, Array, Array]:
        kept = counted(self.scene)
        images, points = self.scene.observation_indices()
        return kept, images[kept], points[kept]

    @functools.cached_property
    def errors(self) -> Float[Array, "*observations"]:
        """The length of each observation's pixel error."""
        with np.errstate(all="ignore"):
            residuals = np.asarray(self.scene.residuals())
            return np.where(self._rows[0], np.sqrt(residuals[..., 0] ** 2 + residuals[..., 1] ** 2), np.nan)

    @functools.cached_property
    def image_errors(self) -> Float[Array, "images"]:
        return mean_by(self._rows[1], self.errors[self._rows[0]], len(self.scene.camera_index))

    @functools.cached_property
    def point_errors(self) -> Float[Array, "points"]:
        return mean_by(self._rows[2], self.errors[self._rows[0]], len(self.scene.local_points))

    @functools.cached_property
    def image_observations(self) -> Int[Array, "images"]:
        return np.bincount(self._rows[1], minlength=len(self.scene.camera_index))

    @functools.cached_property
    def track_lengths(self) -> Int[Array, "points"]:
        return np.bincount(self._rows[2], minlength=len(self.scene.local_points))

    @functools.cached_property
    def angles(self) -> Float[Array, "points"]:
        """Each point's triangulation angle: from the ray farthest from one of its rays, to the ray farthest from that.

        That is the widest angle of any pair if the cameras are on a line, and never less than half of it.
        """
        (_, images, points), scene = self._rows, self.scene
        with np.errstate(all="ignore"):
            rays = np.float64(scene.local_points[points] - se3.center(scene.local_poses)[images])
            rays = np.nan_to_num(rays / np.linalg.norm(rays, axis=1, keepdims=True))
        chosen = np.zeros((len(scene.local_points), 3))
        chosen[points] = rays
        for _ in range(2):
            chords, longest = np.linalg.norm(rays - chosen[points], axis=1), np.zeros(len(chosen))
            np.maximum.at(longest, points, chords)
            farthest = chords == longest[points]
            chosen[points[farthest]] = rays[farthest]
        return 2 * np.arcsin(np.minimum(longest / 2, 1))

    @functools.cached_property
    def has_depth(self) -> Bool[Array, "points"]:
        """The points whose depth is measured, by stereo, a depth sensor or a prior."""
        (kept, _, points), scene = self._rows, self.scene
        known = has_prior(scene)
        if scene.right_x is not None:
            known[points[~np.isnan(scene.right_x[kept])]] = True
        if scene.measured_depths is not None:
            known[points[scene.measured_depths[kept] > 0]] = True
        return known

    @property
    def low_parallax(self) -> Bool[Array, "points"]:
        """Observed points with an angle below 1.5 degrees and no measured depth."""
        return (self.track_lengths > 0) & (self.angles < MIN_ANGLE) & ~self.has_depth

    @functools.cached_property
    def weak_images(self) -> Bool[Array, "images"]:
        """Images with under 15 observations, or with all of them in a small patch or along a line."""
        (kept, images, _), scene, count = self._rows, self.scene, len(self.scene.camera_index)
        focal = np.atleast_2d(scene.model.focal(scene.calibration))[scene.camera_index]
        with np.errstate(all="ignore"):
            x, y = (v - mean_by(images, v, count)[images] for v in (scene.pixels[kept] / focal[images]).T)
            xx, xy, yy = (mean_by(images, v, count) for v in (x * x, x * y, y * y))
            narrowest = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
        return (self.image_observations < _FEWEST_OBSERVATIONS) | ~(narrowest > _NARROWEST_VIEW**2)

    @functools.cached_property
    def parts(self) -> Int[Array, "images"]:
        """Which connected part each image is in, largest first from 0, or -1 if it observes nothing."""
        from scipy.sparse import coo_array, csgraph  # which takes a quarter of a second to import

        (_, images, points), scene = self._rows, self.scene
        frames = scene.frame_index
        first_point = len(scene.local_extrinsics)
        size = first_point + len(scene.local_points)
        links = coo_array((np.ones(len(images), bool), (frames[images], first_point + points)), (size, size))
        observed, parts = self.image_observations > 0, np.full(len(frames), -1)
        labels = csgraph.connected_components(links, directed=False)[1][frames][observed]
        _, inverse, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        parts[observed] = np.argsort(np.argsort(-sizes, kind="stable"))[inverse]
        return parts

    def summary(self) -> dict[str, int]:
        """Counts of what deserves a look."""
        return {
            "parts": int(self.parts.max(initial=-1)) + 1,
            "weak_images": int(self.weak_images.sum()),
            "low_parallax_points": int(self.low_parallax.sum()),
            "unobserved_points": int((self.track_lengths == 0).sum()),
        }

    def __repr__(self) -> str:
        return f"Diagnosis({', '.join(f'{name}={count}' for name, count in self.summary().items())})"


def diagnose(scene: Scene) -> Diagnosis:
    """Errors per image and per point, triangulation angles, weak images and connected parts of a concrete scene."""
    return Diagnosis(jax.device_get(scene))
