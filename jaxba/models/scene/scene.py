"""Images, cameras, points and the observations that tie them together."""

import dataclasses
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, exact_products, is_traced, look_up, namespace, pytree, static, where_unmasked
from jaxba.geometry.cameras import CameraModel
from jaxba.models import inputs
from jaxba.models.catalog import Catalog, Ticket
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.roles import Measures, Role
from jaxba.models.inertial.factor import Inertial
from jaxba.models.scene.assembly import PER_OBSERVATION, scene_fields
from jaxba.models.scene.depth_fit import fitted
from jaxba.models.scene.origin import Origin
from jaxba.models.scene.priors import Prior, relative_to
from jaxba.models.scene.reprojection import CALIBRATION, Depth, Reprojection
from jaxba.models.scene.rig import Rig
from jaxba.solver.manifolds import POSE
from jaxba.solver.problem import Factor, Problem, Slot, Variable

# NumPy takes this many observations at a time, which keeps what it computes for them in the cache.
_CHUNK = 2**15


@pytree
class Scene:
    """A bundle-adjustment problem. Build one with `from_observations`, `from_tracks` or `jaxba.load`.

    Arrays per observation are `[observations]`, or `[images, points]` in a scene made from tracks, which has no
    `image_index` or `point_index`. Read poses, cameras and points through `extrinsics`, `intrinsics`, `distortion`
    and `points`, and change anything with `replace`.
    """

    local_extrinsics: Float[Array, "images 3 4"]  # on a rig, of its frames
    calibration: Float[Array, "*cameras 4+k"]
    local_points: Float[Array, "points 3"]
    pixels: Float[Array, "*observations 2"]
    image_index: Int[Array, "observations"] | None
    point_index: Int[Array, "observations"] | None
    camera_index: Int[Array, "images"]
    weights: Float[Array, "*observations"] | None
    information: Float[Array, "*observations 2"] | Float[Array, "*observations 2 2"] | None
    mask: Bool[Array, "*observations"] | None
    right_x: Float[Array, "*observations"] | None
    baseline: Float[Array, "*observations"] | None
    measured_depths: Float[Array, "*observations"] | None
    depth_sigma: Float[Array, "*observations"] | None
    depth_fit: Float[Array, "images 2"] | None  # with relative depths: measured = scale * depth + shift
    image_size: Int[Array, "*cameras 2"] | None
    rig: Rig | None
    imu: Inertial | None
    local_priors: tuple[Prior, ...]
    ticket: Ticket | None
    origin: Origin | None
    model: CameraModel = static()

    @classmethod
    def from_observations(
        cls,
        extrinsics: Float[Array, "images 3 4"],
        intrinsics: Float[Array, "*cameras 3 3"],
        points: Float[Array, "points 3"],
        image_index: Int[Array, "observations"],
        point_index: Int[Array, "observations"],
        pixels: Float[Array, "observations 2"],
        **options: Any,
    ) -> "Scene":
        """A scene from a list of observations.

        Args:
            extrinsics: `[images, 3, 4]` or `[images, 4, 4]`, camera from world, with OpenCV's axes.
            intrinsics: The matrix K: `[3, 3]` for one shared camera, or `[cameras, 3, 3]`.
            points: `[points, 3]`.
            image_index: `[observations]`.
            point_index: `[observations]`.
            pixels: `[observations, 2]`.

        Keyword Args:
            model: A camera model or its name, or a list with one for each camera. The default is "PINHOLE".
            distortion: `[k]` or `[cameras, k]`, in the model's order. The default is zeros.
            camera_index: `[images]`, the camera of each image. Not needed for one camera, or one per image.
            image_size: `[2]` or `[cameras, 2]`, width and height.
            weights: `[observations]`, multiplying the loss.
            information: `[observations, 2]` or `[observations, 2, 2]`, the inverse covariance, inside the loss.
            covariance: `[observations, 2, 2]`, in place of `information`.
            mask: `[observations]`. A false observation has no effect, whatever it holds.
            right_x: `[observations]`, the x in a rectified stereo pair's right image, or NaN. It needs `baseline`.
            baseline: A number or `[observations]`: how far the right camera is along x.
            measured_depths: `[observations]`, from a depth sensor, or 0 or NaN. It needs `depth_sigma`.
            depth_sigma: A number or `[observations]`: the error in depth that counts as much as one pixel.
            relative_depths: Whether each image's `measured_depths` have an unknown scale and shift, as a network's do.
                They are solved for, as `depth_fit`. `depth_sigma` is in the units of the measurements.
            cam_from_rig: `[sensors, 3, 4]`. With it, `extrinsics` is `[frames, 3, 4]`, rig from world.
            frame_index: `[images]`, the frame of each image on a rig.
            sensor_index: `[images]`. The default is `camera_index`.
            rig_reference: `[sensors]`, those that never move. By default, the identities or else the first.
            imu: The readings between consecutive frames, from `jaxba.imu.Inertial.of`.
            priors: A list of what the functions in `jaxba.priors` return.
            image_names: A name for each image, for files and reports.
            colors: `[points, 3]`, integers to 255 or floats from 0 to 1.

        Example:
            poses = np.array([np.eye(3, 4), np.c_[np.eye(3), [-1, 0, 0]]])  # the second camera is 1 to the right
            k = np.array([[500, 0, 320], [0, 500, 240], [0, 0, 1]])
            pixels = [[320, 240], [220, 240]]
            scene = jaxba.Scene.from_observations(poses, k, [[0, 0, 5]], [0, 1], [0, 0], pixels)
            assert not scene.residuals().any()
        """
        pixels = inputs.shaped("pixels", inputs.floats(pixels), ("observations", 2))
        image_index = inputs.indices("image_index", image_index, len(pixels))
        point_index = inputs.indices("point_index", point_index, len(pixels))
        fields = scene_fields(extrinsics, intrinsics, points, pixels, image_index, point_index, **options)
        return cls(**fields).with_depths_fitted()

    @classmethod
    def from_tracks(
        cls,
        extrinsics: Float[Array, "images 3 4"],
        intrinsics: Float[Array, "*cameras 3 3"],
        points: Float[Array, "points 3"],
        tracks: Float[Array, "images points 2"],
        **options: Any,
    ) -> "Scene":
        """A scene from the pixel of every point in every image, `[images, points, 2]`.

        The keywords are those of `from_observations`, with `[images, points]` in place of `[observations]`.
        Pass visibility as `mask`.

        Example:
            given, _ = jaxba.synthetic.tracks(images=4, points=50)
            visible = np.random.default_rng(0).random((4, 50)) < 0.8
            arrays = given.extrinsics, given.intrinsics, given.points, given.pixels
            scene = jaxba.Scene.from_tracks(*arrays, mask=visible)
            assert scene.residuals().shape == (4, 50, 2)
        """
        fields = scene_fields(extrinsics, intrinsics, points, inputs.floats(tracks), None, None, **options)
        return cls(**fields).with_depths_fitted()

    @property
    def extrinsics(self) -> Float[Array, "images 3 4"]:
        """Camera from world, [R | t]."""
        return self.rig.image_poses(self.rig_from_world) if self.rig else self.rig_from_world

    @property
    def rig_from_world(self) -> Float[Array, "frames 3 4"]:
        """The poses of a rig's frames. Without a rig, each image is a frame."""
        return self.origin.world_poses(self.local_extrinsics) if self.origin else self.local_extrinsics

    @property
    def local_poses(self) -> Float[Array, "images 3 4"]:
        """`extrinsics`, relative to the origin that a far scene keeps its arrays about."""
        return self.rig.image_poses(self.local_extrinsics) if self.rig else self.local_extrinsics

    @property
    def frame_index(self) -> Int[Array, "images"]:
        """The frame of each image."""
        return self.rig.frame_index if self.rig else np.arange(len(self.camera_index))

    @property
    def points(self) -> Float[Array, "points 3"]:
        """The points in the world."""
        return self.origin.world_points(self.local_points) if self.origin else self.local_points

    @property
    def intrinsics(self) -> Float[Array, "*cameras 3 3"]:
        """The matrices K, in the shape they were given."""
        return inputs.matrices(self.calibration, self.model)

    @property
    def distortion(self) -> Float[Array, "*cameras k"]:
        """The distortion coefficients, in the model's order."""
        return self.calibration[..., 4 : 4 + len(self.model.distortion)]

    @property
    def camera_models(self) -> list[CameraModel]:
        """The model of each camera."""
        return [self.model.members[i] for i in np.ravel(self.model.member_index(self.calibration))]

    @property
    def priors(self) -> tuple[Prior, ...]:
        """The priors, in the world's coordinates."""
        return tuple(p.shifted(self.origin.position) for p in self.local_priors) if self.origin else self.local_priors

    @property
    def catalog(self) -> Catalog:
        """Ids, names, colours and keypoints."""
        return self.ticket.catalog if self.ticket else Catalog()

    def replace(self, **changes: Any) -> "Scene":
        """A copy with some of the constructor's arguments changed.

        On a rig, give `rig_from_world` per frame, or `extrinsics` per image: each frame then follows its first image.
        """
        if isinstance(changes.get("priors"), Iterator):
            changes["priors"] = tuple(changes["priors"])
        if "tracks" in changes:
            changes["pixels"] = changes.pop("tracks")
        names = (
            "intrinsics",
            "points",
            "camera_index",
            "image_size",
            "model",
            "distortion",
            "priors",
            "imu",
            *PER_OBSERVATION,
        )
        arguments = {name: getattr(self, name) for name in names} | {"catalog": self.ticket}
        arguments["extrinsics"] = self.rig_from_world
        arguments["relative_depths"] = self.depth_fit is not None and changes.get("measured_depths", 1) is not None
        if "covariance" in changes:
            del arguments["information"]
        if len(self.model.members) > 1 and changes.get("model", self.model) == self.model:
            arguments["members"] = self.model.member_index(self.calibration)
        if self.rig and changes.get("cam_from_rig", True) is None:
            arguments["extrinsics"] = changes.setdefault("extrinsics", self.extrinsics)
        elif rig := self.rig:
            arguments |= {name: getattr(rig, name) for name in ("cam_from_rig", "frame_index", "sensor_index")}
            arguments["rig_reference"] = rig.reference
            if "extrinsics" in changes:
                given = inputs.poses(changes["extrinsics"], count=len(self.camera_index))
                mounts = inputs.poses(changes.get("cam_from_rig", rig.cam_from_rig), "cam_from_rig", "sensors")
                indices = {name: changes[name] for name in ("frame_index", "sensor_index") if name in changes}
                rig = dataclasses.replace(rig, cam_from_rig=mounts, **indices)
                changes["extrinsics"] = rig.frame_poses(given, self.rig_from_world)
        if "rig_from_world" in changes:
            changes["extrinsics"] = changes.pop("rig_from_world")
        arguments |= changes
        if arguments["image_index"] is None:
            del arguments["image_index"], arguments["point_index"]
            scene = Scene.from_tracks(tracks=arguments.pop("pixels"), **arguments)
        else:
            scene = Scene.from_observations(**arguments)
        if "extrinsics" in changes or "points" in changes:
            return scene
        kept = {name: getattr(self, name) for name in ("local_extrinsics", "local_points", "origin", "local_priors")}
        if not changes.keys() & {"measured_depths", "relative_depths", "cam_from_rig"}:
            kept["depth_fit"] = self.depth_fit
        if "priors" in changes:
            kept["local_priors"] = relative_to(self.origin, tuple(changes["priors"] or ()))
        return dataclasses.replace(scene, **kept)

    def with_depths_fitted(self) -> "Scene":
        """With `depth_fit` estimated anew from where the points are now, if the depths are relative."""
        if self.depth_fit is None:
            return self
        active = np.ones(self.pixels.shape[:-1], bool) if self.mask is None else self.mask
        rows = self.measured_depths, active, self.observation_indices()[0]
        with np.errstate(all="ignore"):
            return dataclasses.replace(self, depth_fit=fitted(self.depths(), *rows, len(self.camera_index)))

    def residuals(self) -> Float[Array, "*observations 2"]:
        """Projected less observed pixels. Masked observations give zeros.

        `right_x` adds a column in pixels, and `measured_depths` one in units of `depth_sigma`.
        """
        return self._per_observation(self._residual())

    def depths(self) -> Float[Array, "*observations"]:
        """Each observed point's z in its camera or, with a wide lens, its distance. Masked observations give zeros."""
        return self._per_observation(self._depth())

    def _residual(self) -> Reprojection:
        return Reprojection(self.model, *(x is not None for x in (self.right_x, self.measured_depths, self.depth_fit)))

    def _depth(self) -> Depth:
        return Depth(self.model, self.depth_fit is not None)

    def _measurements(self) -> Float[Array, "*observations 2+"]:
        xp, pairs = namespace([getattr(self, name) for name in PER_OBSERVATION]), []
        if self.right_x is not None:
            pairs.append((~xp.isnan(self.right_x), self.right_x, self.baseline))
        if self.measured_depths is not None and self.depth_sigma is not None:
            known = self.measured_depths > 0
            sigma = xp.where(known & (self.depth_sigma != 0), self.depth_sigma, 1)
            pairs.append((known, self.measured_depths, 1 / sigma))
        columns = [xp.where(known, x, 0)[..., None] for known, *pair in pairs for x in pair]
        return xp.concatenate([self.pixels, *columns], -1) if columns else self.pixels

    def _information(self) -> Array | None:
        """Extended by ones for what is measured besides the pixel."""
        more, given = (self.right_x is not None) + (self.measured_depths is not None), self.information
        if given is None or not more:
            return given
        rows, ones = self.pixels.ndim - 1, (np.arange(2 + more) >= 2).astype(given.dtype)
        padded = namespace(given).pad(given, [(0, 0)] * rows + [(0, more)] * (given.ndim - rows))
        return padded + (ones if given.ndim == rows + 1 else np.diag(ones))[(None,) * rows]

    @exact_products
    def _per_observation(self, function: Any) -> Array:
        xp = namespace(self._values(), self.pixels, self.camera_index, self.image_index, self.point_index, self.rig)
        images, points = self.observation_indices()
        values, measured = self._values(), self._measurements()
        calibrations = xp.take(values["cameras"], self.camera_index, 0, mode="clip")
        per_image: list[Any] = [(self.local_poses, np.eye(3, 4)), (self.depth_fit, np.ones(2))]
        per_image = [x for x in (*per_image, (calibrations, np.arange(calibrations.shape[-1]) < 2)) if x[0] is not None]

        def evaluate(images: Array, points: Array, measured: Array, mask: Array | None) -> Array:
            arguments = [*(look_up(x, images) for x, _ in per_image), look_up(values["points"], points), measured]
            harmless = *(x for _, x in per_image), np.ones(3), np.zeros(measured.shape[-1])
            return where_unmasked(mask, function, arguments, harmless)

        rows = images, points, measured, self.mask
        if xp is not np or images.ndim > 1 or len(images) <= _CHUNK or is_traced(rows):
            return evaluate(*rows)
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(images), _CHUNK))
        return namespace(rows).concatenate([evaluate(*jax.tree.map(itemgetter(chunk), rows)) for chunk in chunks])

    def observation_indices(self) -> tuple[Int[Array, "*observations"], Int[Array, "*observations"]]:
        """The image and the point of each observation, for tracks too."""
        if self.image_index is None:
            images, points = np.indices(self.pixels.shape[:2], np.int32)
            return images, points
        return self.image_index, self.point_index

    def _values(self) -> dict[str, Array]:
        cameras = self.calibration.reshape(-1, self.calibration.shape[-1])
        values = {"poses": self.local_extrinsics, "cameras": cameras, "points": self.local_points}
        values |= {} if self.depth_fit is None else {"depth_fit": self.depth_fit}
        return values | {"rigs": self.rig.cam_from_rig} if self.rig else values

    def to_problem(self, fixed: Fixed | None = None) -> Problem:
        """The scene as variables "poses", "cameras", "points" and maybe "rigs" and "depth_fit", with a factor for the
        observations and one for each prior. Inertial readings add theirs last. You can add your own."""
        fixed, values, rig = fixed or Fixed(), self._values(), self.rig
        images, grid = len(self.camera_index), self.image_index is None
        variables = {
            "poses": Variable(values["poses"], POSE, role=Role.CAMERA, **fixed.pose_values(len(values["poses"]), rig)),
            "cameras": Variable(
                values["cameras"], CALIBRATION, role=Role.INVARIANT, **fixed.calibration(self.model, values["cameras"])
            ),
            "points": Variable(
                values["points"], eliminate=True, role=Role.POINT, **fixed.whole_values("points", len(values["points"]))
            ),
        }
        poses = [Slot("poses", np.arange(images, dtype=np.int32))]
        if rig:
            variables["rigs"] = Variable(values["rigs"], POSE, role=Role.MOUNT, **fixed.sensors(rig))
            poses = [Slot("poses", rig.frame_index), Slot("rigs", rig.sensor_index)]
        if self.depth_fit is not None:
            variables["depth_fit"] = Variable(self.depth_fit, role=Role.DEPTH_FIT)
            poses.append(Slot("depth_fit", np.arange(images, dtype=np.int32)))
        points = Slot("points", np.zeros(images, np.int32) if grid else self.point_index)
        data = self._measurements()
        lengths = data[..., 3 : None if self.depth_fit is None else -2 : 2]
        has_length = (lengths != 0).any(-1) if lengths.shape[-1] else None
        factor = Factor(
            self._residual(),
            (*poses, Slot("cameras", self.camera_index), points),
            data=data,
            weights=self.weights,
            information=self._information(),
            mask=self.mask,
            groups=self.image_index,
            grid=grid,
            depth=self._depth(),
            measures=Measures.SHAPE if has_length is None else Measures.LENGTH,
            has_length=has_length,
        )
        factors = factor, *(prior.factor(rig) for prior in self.local_priors)
        if self.imu:
            return Problem(variables | self.imu.variables(fixed.cam_from_imu), (*factors, self.imu.factor()))
        return Problem(variables, factors)

    def with_values(self, values: dict[str, Array]) -> "Scene":
        """The scene with the values of a solved `to_problem`."""
        cameras, xp = values["cameras"], namespace(values)
        if any(member.single_focal for member in self.model.members):
            cameras = xp.where(np.arange(cameras.shape[1])[None] == 1, self.model.focal(cameras)[:, 1:], cameras)
        rig = self.rig and dataclasses.replace(self.rig, cam_from_rig=values["rigs"])
        geometry = {"local_extrinsics": values["poses"], "local_points": values["points"]}
        geometry["depth_fit"] = values.get("depth_fit")
        geometry["imu"] = self.imu and self.imu.with_values(values)
        return dataclasses.replace(self, calibration=cameras.reshape(self.calibration.shape), rig=rig, **geometry)

    def __repr__(self) -> str:
        shapes = [getattr(x, "shape", x) for x in (self.local_extrinsics, self.local_points, self.pixels)]
        return "Scene({}, extrinsics={}, points={}, pixels={})".format(self.model.name, *shapes)
