"""A scene as the plain arrays that every writer needs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from jaxba.arrays import Array
from jaxba.edges.io.files import FileError
from jaxba.edges.io.lines import item_places
from jaxba.geometry import so3
from jaxba.geometry.cameras import CAMERA_MODELS, CameraModel
from jaxba.models import inputs
from jaxba.models.fixed import Fixed
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve
from jaxba.models.workflows.diagnostics import counted

LOSSY_HINT = "ask for a lossy conversion (--lossy, or lossy=True)"


class Export:
    """Only the observations that count are listed, and ids, names and colours are filled in where there are none."""

    def __init__(self, scene: Scene, path: Path) -> None:
        self.catalog, self.path = scene.catalog, path
        self.scene = scene = jax.device_get(dataclasses.replace(scene, ticket=None))
        if scene.local_points.ndim != 2:
            raise FileError(path, "a batch cannot be saved whole; jaxba.unstack gives its scenes")
        self.kept = counted(scene)
        self.images, self.point_index = (index[self.kept] for index in scene.observation_indices())
        self.pixels = np.asarray(scene.pixels[self.kept], float)
        self.poses, self.points = np.asarray(scene.extrinsics, float), np.asarray(scene.points, float)
        self.calibration = np.atleast_2d(scene.calibration).astype(float)
        self.calibration[:, :2] = scene.model.focal(self.calibration)
        self.models = scene.camera_models

    def _padded(self, given: Sequence[Array] | None, count: int, what: str, make: Callable[[int], Array]) -> Array:
        known = 0 if given is None else len(given)
        if known > count:
            raise FileError(
                self.path, f"the scene has {count} {what} but its catalog has {known}; replace(catalog=None) drops it"
            )
        return make(0) if given is None else given if known == count else np.concatenate([given, make(known)])

    def _ids(self, given: Array | None, count: int, what: str) -> Int[Array, "count"]:
        first = 1 if given is None else int(given.max(initial=0)) + 1
        return self._padded(given, count, what, lambda known: first + np.arange(count - known))

    @functools.cached_property
    def image_ids(self) -> Int[Array, "images"]:
        return self._ids(self.catalog.image_ids, len(self.poses), "images")

    @functools.cached_property
    def camera_ids(self) -> Int[Array, "cameras"]:
        # Cameras may have been merged or split, and nothing else refers to their ids.
        given, count = self.catalog.camera_ids, len(self.models)
        return self._ids(given if given is None or len(given) <= count else None, count, "cameras")

    @functools.cached_property
    def point_ids(self) -> Int[Array, "points"]:
        return self._ids(self.catalog.point_ids, len(self.points), "points")

    @functools.cached_property
    def names(self) -> list[str]:
        given, count = self.catalog.image_names, len(self.poses)
        made = self._padded(given, count, "images", lambda known: [f"{i:05d}.jpg" for i in range(known, count)])
        for name in made:
            if not name or "\0" in name:
                raise FileError(self.path, f"the image name {name!r} cannot be stored")
        return list(map(str, made))

    def one_line_names(self) -> list[str]:
        for name in self.names:
            if name != name.strip() or "\n" in name or "\r" in name or name != name.encode(errors="replace").decode():
                raise FileError(
                    self.path, f"the image name {name!r} cannot be stored as text; use COLMAP's binary format"
                )
        return self.names

    @functools.cached_property
    def colors(self) -> UInt8[Array, "points 3"]:
        given, count = self.catalog.colors, len(self.points)
        return self._padded(given, count, "points", lambda known: np.full((count - known, 3), 128, np.uint8))

    @functools.cached_property
    def keypoint_index(self) -> Int[Array, "kept"]:
        """Of each observation within its image. Those that the catalog does not know come after all that it does."""
        catalog, keys = self.catalog, np.full(len(self.images), -1)
        taken = np.zeros(len(self.poses), int)
        if catalog.keypoint_index is not None and catalog.keypoint_pairs and len(catalog.keypoint_index):
            (images, points), count = catalog.keypoint_pairs, len(catalog.keypoint_index)
            same = (np.array_equal(a, b[:count]) for a, b in zip((images, points), self.scene.observation_indices()))
            if all(same) and not self.kept[count:].any():
                return catalog.keypoint_index[self.kept[:count]]
            old, new = (np.int64(2**32) * a + b for a, b in ((images, points), (self.images, self.point_index)))
            _, in_old, in_new = np.intersect1d(old, new, return_indices=True)
            keys[in_new] = catalog.keypoint_index[in_old]
            np.maximum.at(taken, images.clip(max=len(taken) - 1), catalog.keypoint_index + 1)
        for image, keypoints in enumerate((catalog.keypoints or ())[: len(taken)]):
            taken[image] = len(keypoints)
        added = np.flatnonzero(keys < 0)
        added = added[np.argsort(self.images[added], kind="stable")]
        keys[added] = item_places(taken, np.bincount(self.images[added], minlength=len(taken)), 1)
        return keys

    @functools.cached_property
    def track_lengths(self) -> Int[Array, "points"]:
        return np.bincount(self.point_index, minlength=len(self.points))

    @functools.cached_property
    def by_point(self) -> Int[Array, "kept"]:
        return np.argsort(self.point_index, kind="stable")

    @functools.cached_property
    def live_points(self) -> Bool[Array, "points"]:
        """All but those whose observations were all dropped, and unobserved ones that are padding or not finite."""
        dropped = np.zeros(len(self.points), bool)
        dropped.put(self.scene.observation_indices()[1][~self.kept], True, mode="clip")
        known = 0 if self.catalog.colors is None else len(self.catalog.colors)
        dropped[known:] |= ~self.scene.local_points[known:].any(1)
        return (self.track_lengths > 0) | (~dropped & np.isfinite(self.points).all(1))

    @functools.cached_property
    def registered(self) -> Bool[Array, "images"]:
        """The images with a pose. It raises if anything that is observed is not finite."""
        with np.errstate(invalid="ignore"):
            sound = so3.is_near_rotation(self.poses[..., :3]) & np.isfinite(self.poses).all((1, 2))
        sound &= np.isfinite(self.calibration).all(1)[self.scene.camera_index]
        points = np.isfinite(self.points).all(1) | (self.track_lengths == 0)
        if not (sound[self.images].all() and points.all() and np.isfinite(self.pixels).all()):
            raise FileError(self.path, "an observed pose, camera, point or pixel is not finite, or not a rotation")
        return sound

    def expressible(self, names: Sequence[str]) -> bool:
        """Whether every camera has one focal length, and one of these models or no distortion at all."""
        return all(
            c[0] == c[1]
            and (model.name in names or (model.name in _PINHOLE_AT_ZERO and not c[4 : 4 + len(model.distortion)].any()))
            for model, c in zip(self.models, self.calibration[:, : 4 + len(self.scene.model.distortion)])
            if np.isfinite(c).all()
        )

    def refitted(self, models: Sequence[CameraModel], lossy: bool, limit: str) -> "Export":
        """With the cameras of these models that project the observed points most nearly as the present ones do."""
        if not lossy:
            raise FileError(
                self.path,
                f"{limit}, which cannot express these {self.scene.model.name} cameras; for the nearest, {LOSSY_HINT}",
            )
        scene, pinhole = self.scene, self.calibration[:, :4].copy()
        single = np.array([model.single_focal for model in models], bool)
        pinhole[single, :2] = pinhole[single, :2].mean(1, keepdims=True)
        distortion = [
            c[4 : 4 + len(new.distortion)] if new == old else np.zeros(len(new.distortion))
            for new, old, c in zip(models, self.models, self.calibration)
        ]
        intrinsics = inputs.matrices(pinhole)
        start = scene.replace(model=models, intrinsics=intrinsics, distortion=distortion, catalog=self.catalog)
        pixels = scene.pixels + scene.residuals()[..., :2]
        exact = start.replace(pixels=pixels, priors=None, right_x=None, measured_depths=None)
        unchanged = np.array([new == old and not one for new, old, one in zip(models, self.models, single)], bool)
        fitted = solve(exact, fixed=Fixed(poses=True, points=True, rigs=True, intrinsics=unchanged)).solution
        return Export(dataclasses.replace(start, calibration=fitted.calibration), self.path)

    def radial(self, format_name: str, lossy: bool) -> "Export":
        """With cameras that BAL and Bundler can hold."""
        if self.expressible(["SIMPLE_RADIAL", "RADIAL"]):
            return self
        limit = f"{format_name} holds one focal length and two radial terms"
        return self.refitted([CAMERA_MODELS["RADIAL"]] * len(self.models), lossy, limit)

    def image_cameras(self, terms: int) -> Float[Array, "images 1+terms"]:
        """Each image's focal length and its first distortion coefficients."""
        distortion = self.calibration[:, 4 : 4 + len(self.scene.model.distortion)]
        cameras = np.column_stack([self.calibration[:, 0], np.pad(distortion, ((0, 0), (0, terms)))[:, :terms]])
        return cameras[self.scene.camera_index]

    def centred_pixels(self) -> Float[Array, "kept 2"]:
        return self.pixels - self.calibration[self.scene.camera_index, 2:4][self.images]


_PINHOLE_AT_ZERO = {"SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV", "NVM_RADIAL"}
