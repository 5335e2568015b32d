"""Camera models. Each keeps its numbers in one order, the calibration (fx, fy, cx, cy, *distortion)."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, fixed_point, namespace, where
from jaxba.geometry import lenses
from jaxba.geometry.lenses import Lens


@dataclasses.dataclass(frozen=True)
class CameraModel:
    """How a point in the camera's frame becomes a pixel.

    Attributes:
        name: What summaries and files call it.
        single_focal: Whether fx stands for fy too.
        distortion: The names of the distortion coefficients, in order.
        distort: Maps the lens's output `[..., 2]` and the coefficients `[..., k]` to distorted coordinates `[..., 2]`.
        lens: Flattens a point. By default, to (x/z, y/z).
    """

    name: str
    single_focal: bool = False
    distortion: tuple[str, ...] = ()
    distort: Callable[[Array, Array], Array] = lenses.no_distortion
    lens: Lens = lenses.PERSPECTIVE

    def focal(self, calibration: Float[Array, "... 4+k"]) -> Float[Array, "... 2"]:
        """The focal lengths along x and y."""
        fx = calibration[..., :1]
        return namespace(fx).concatenate([fx, fx], -1) if self.single_focal else calibration[..., :2]

    def project(self, calibration: Float[Array, "... 4+k"], point: Float[Array, "... 3"]) -> Float[Array, "... 2"]:
        """The pixel at which a point in the camera's frame appears."""
        coefficients = calibration[..., 4:]
        distorted = self.distort(self.lens.flatten(point, coefficients), coefficients)
        return self.focal(calibration) * distorted + calibration[..., 2:4]

    def residual(
        self, calibration: Float[Array, "... 4+k"], point: Float[Array, "... 3"], pixel: Float[Array, "... 2"]
    ) -> Float[Array, "... 2"]:
        """The projection less `pixel`, by the shorter way around a panorama."""
        error = self.project(calibration, point) - pixel
        if not self.lens.panoramic:
            return error
        xp, width, x = namespace(error), 2 * np.pi * calibration[..., 0], error[..., 0]
        return xp.stack([x - width * xp.floor(x / width + 0.5), error[..., 1]], -1)

    def depth(self, calibration: Float[Array, "... 4+k"], point: Float[Array, "... 3"]) -> Float[Array, "..."]:
        """The point's z or, for a wide lens, its distance."""
        return namespace(point).sqrt((point * point).sum(-1)) if self.lens.wide else point[..., 2]

    def unproject(self, calibration: Float[Array, "... 4+k"], pixel: Float[Array, "... 2"]) -> Float[Array, "... 3"]:
        """The point at depth 1 that appears at `pixel`."""
        coefficients = calibration[..., 4:]
        xy = distorted = (pixel - calibration[..., 2:4]) / self.focal(calibration)
        xp = namespace(distorted)
        nudge = xp.finfo(distorted.dtype).eps ** 0.5

        def newton_step(xy: Array) -> Array:
            """By differences, which NumPy can take too. Their error changes the path, but not where it ends."""
            value = self.distort(xy, coefficients)
            moved = (xy + nudge * np.eye(2, dtype=xy.dtype)[i][(None,) * (xy.ndim - 1)] for i in range(2))
            slopes = ((self.distort(x, coefficients) - value) / nudge for x in moved)
            (a, c), (b, d), (u, v) = (xp.unstack(x, axis=-1) for x in (*slopes, value - distorted))
            return xy - xp.stack([d * u - b * v, a * v - c * u], -1) / (a * d - b * c)[..., None]

        if self.distort is not lenses.no_distortion:
            xy = fixed_point(newton_step, distorted, 10, nudge)
        return self.lens.lift(xy, coefficients)

    def adjustable(self) -> Bool[Array, "models 4+k"]:
        """For each of `members`, which numbers of the calibration can be refined."""
        axes = np.array([[True, not self.single_focal, True, True] + [True] * len(self.distortion)])
        return axes & (not self.lens.panoramic)

    @property
    def members(self) -> tuple["CameraModel", ...]:
        """The plain models behind this one."""
        return (self,)

    def member_index(self, calibration: Float[Array, "... 4+k"]) -> Int[Array, "..."]:
        """Which of `members` each calibration belongs to."""
        return np.zeros(calibration.shape[:-1], np.int32)


@dataclasses.dataclass(frozen=True)
class MixedModel(CameraModel):
    """Several models in one scene. A calibration is padded with zeros to the longest, and ends in its model's number.

    That number is data, so which camera has which model changes no shape, and every kernel stays one pass.
    """

    models: tuple[CameraModel, ...] = ()

    @classmethod
    def of(cls, models: Sequence[CameraModel]) -> "MixedModel":
        distinct = tuple(sorted(dict.fromkeys(models), key=lambda model: model.name))
        names = tuple(f"d{i}" for i in range(max(len(model.distortion) for model in distinct)))
        name, single = "+".join(model.name for model in distinct), all(model.single_focal for model in distinct)
        return cls(name, single, names, models=distinct)

    def _select(self, method: str, calibration: Array, *arguments: Array) -> Array:
        result = None
        for number, model in enumerate(self.models):
            chosen, size = calibration[..., -1] == number, 4 + len(model.distortion)
            # Another model's coefficients could give NaN here, which would reach a gradient.
            harmless = (np.arange(size) < 2).astype(calibration.dtype)[(None,) * chosen.ndim]
            value = getattr(model, method)(where(chosen, calibration[..., :size], harmless), *arguments)
            result = value if result is None else where(chosen, value, result)
        return result

    def focal(self, calibration: Array) -> Array:
        return self._select("focal", calibration)

    def project(self, calibration: Array, point: Array) -> Array:
        return self._select("project", calibration, point)

    def residual(self, calibration: Array, point: Array, pixel: Array) -> Array:
        return self._select("residual", calibration, point, pixel)

    def depth(self, calibration: Array, point: Array) -> Array:
        return self._select("depth", calibration, point)

    def unproject(self, calibration: Array, pixel: Array) -> Array:
        return self._select("unproject", calibration, pixel)

    def adjustable(self) -> Bool[Array, "models 4+k+1"]:
        rows = [model.adjustable()[0] for model in self.models]
        return np.array([np.pad(row, (0, 5 + len(self.distortion) - len(row))) for row in rows])

    @property
    def members(self) -> tuple[CameraModel, ...]:
        return self.models

    def member_index(self, calibration: Array) -> Array:
        return calibration[..., -1].astype(np.int32)


def _model(name: str, focals: int, distortion: str = "", *stages: Callable[..., Array] | Lens) -> CameraModel:
    return CameraModel(name, focals == 1, tuple(distortion.split()), *stages)  # type: ignore[arg-type]


# In the order of COLMAP's model ids.
COLMAP_MODELS = (
    _model("SIMPLE_PINHOLE", 1),
    _model("PINHOLE", 2),
    _model("SIMPLE_RADIAL", 1, "k", lenses.radial),
    _model("RADIAL", 1, "k1 k2", lenses.radial),
    _model("OPENCV", 2, "k1 k2 p1 p2", lenses.opencv),
    _model("OPENCV_FISHEYE", 2, "k1 k2 k3 k4", lenses.radial, lenses.EQUIDISTANT),
    _model("FULL_OPENCV", 2, "k1 k2 p1 p2 k3 k4 k5 k6", lenses.rational),
    _model("FOV", 2, "omega", lenses.field_of_view),
    _model("SIMPLE_RADIAL_FISHEYE", 1, "k", lenses.radial, lenses.EQUIDISTANT),
    _model("RADIAL_FISHEYE", 1, "k1 k2", lenses.radial, lenses.EQUIDISTANT),
    _model("THIN_PRISM_FISHEYE", 2, "k1 k2 p1 p2 k3 k4 sx1 sy1", lenses.thin_prism, lenses.EQUIDISTANT),
    _model(
        "RAD_TAN_THIN_PRISM_FISHEYE",
        2,
        "k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3",
        lenses.radial_then_prism,
        lenses.EQUIDISTANT,
    ),
    _model("SIMPLE_DIVISION", 1, "k", lenses.division),
    _model("DIVISION", 2, "k", lenses.division),
    _model("SIMPLE_FISHEYE", 1, "", lenses.no_distortion, lenses.EQUIDISTANT),
    _model("FISHEYE", 2, "", lenses.no_distortion, lenses.EQUIDISTANT),
    _model("EUCM", 2, "alpha beta", lenses.no_distortion, lenses.UNIFIED),
    _model("EQUIRECTANGULAR", 2, "", lenses.no_distortion, lenses.SPHERICAL),
)
CAMERA_MODELS = {model.name: model for model in (*COLMAP_MODELS, _model("NVM_RADIAL", 1, "r", lenses.inverse_radial))}


def camera_model(model: str | CameraModel) -> CameraModel:
    if isinstance(model, CameraModel):
        return model
    if str(model).upper() not in CAMERA_MODELS:
        raise ValueError(f"unknown camera model {model!r}; the models are {', '.join(CAMERA_MODELS)}")
    return CAMERA_MODELS[model.upper()]
