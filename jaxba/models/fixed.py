"""Which parts of a model to hold still."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, namespace
from jaxba.geometry.cameras import CameraModel
from jaxba.models.scene.rig import Rig

Choice = bool | Bool[Array, "n"]
_OF_CAMERAS = "intrinsics", "focal", "principal_point", "distortion"


@jax.tree_util.register_pytree_node_class
class Fixed:
    """Each argument is a bool for all, or a boolean mask. Masks may be traced; a new bool compiles a new program.

    Args:
        poses: `[images]`. On a rig, an image holds its whole frame.
        points: `[points]`, or the shape of the inverse depths.
        intrinsics: `[cameras]`, all of the next three at once.
        focal: `[cameras]`.
        principal_point: `[cameras]`. It is held by default, as in COLMAP.
        distortion: `[cameras]`.
        rigs: `[sensors]`, the poses of cameras on their rigs.
        rotations: A bool alone: whether all poses keep their rotations.
        cam_from_imu: A bool alone: whether an inertial sensor's place is held, as it is by default.
    """

    def __init__(
        self,
        poses: Choice = False,
        points: Choice = False,
        intrinsics: Choice = False,
        focal: Choice = False,
        principal_point: Choice = True,
        distortion: Choice = False,
        rigs: Choice = False,
        rotations: bool = False,
        cam_from_imu: bool = True,
    ) -> None:
        self.poses, self.points, self.intrinsics = poses, points, intrinsics
        self.focal, self.principal_point, self.distortion = focal, principal_point, distortion
        self.rigs, self.rotations, self.cam_from_imu = rigs, bool(rotations), bool(cam_from_imu)

    def __repr__(self) -> str:
        return f"Fixed({', '.join(f'{name}={choice}' for name, choice in vars(self).items())})"

    def replace(self, **changes: Any) -> "Fixed":
        """A copy with some arguments changed."""
        return Fixed(**vars(self) | changes)

    def map_masks(self, function: Callable[[Array, str], Array]) -> "Fixed":
        """Changes each mask over "images", "points" or "cameras", which `function` gets beside it."""
        kinds = {"poses": "images", "points": "points"} | dict.fromkeys(_OF_CAMERAS, "cameras")
        choices = {name: getattr(self, name) for name in kinds}
        masks = {name: x if hasattr(x, "ndim") else np.asarray(x) for name, x in choices.items()}
        return self.replace(**{name: function(mask, kinds[name]) for name, mask in masks.items() if mask.ndim})

    def tree_flatten(self) -> tuple[Any, Any]:
        flags = tuple((name, choice) for name, choice in vars(self).items() if isinstance(choice, bool))
        return ({name: choice for name, choice in vars(self).items() if not isinstance(choice, bool)},), flags

    @classmethod
    def tree_unflatten(cls, flags: Any, masks: Any) -> "Fixed":
        return cls(**dict(flags), **masks[0])

    def _choice(self, name: str, count: int) -> Choice:
        choice = getattr(self, name)
        if isinstance(choice, bool | np.bool_):
            return bool(choice)
        xp = namespace(choice)
        mask = xp.asarray(choice)
        mask = mask.ravel() if mask.ndim == 3 else mask  # depth maps
        if mask.dtype != bool or mask.shape not in ((), (count,)):
            raise ValueError(
                f"Fixed.{name} must be a bool or a boolean mask of shape ({count},), got {mask.dtype} {mask.shape}"
            )
        return xp.broadcast_to(mask, (count,))

    def whole_values(self, name: str, count: int) -> dict[str, Any]:
        """The `Variable` arguments that hold the values chosen under `name`."""
        choice = self._choice(name, count)
        return {"axes": () if choice else None} if isinstance(choice, bool) else {"fixed": choice}

    def pose_values(self, count: int, rig: Rig | None = None) -> dict[str, Any]:
        """The `Variable` arguments for the poses of `count` images, or of `count` frames of a rig."""
        held = self.whole_values("poses", len(rig.frame_index) if rig else count)
        if rig and "fixed" in held:
            held["fixed"] = rig.any_in_frame(held["fixed"], count)
        return held | {"axes": (3, 4, 5)} if self.rotations and held.get("axes") != () else held

    def sensors(self, rig: Rig) -> dict[str, Any]:
        """The `Variable` arguments for the poses of cameras on their rigs."""
        choice = self._choice("rigs", len(rig.reference))
        return {"axes": ()} if choice is True else {"fixed": choice | rig.reference}

    def calibration(self, model: CameraModel, values: Float[Array, "cameras 4+k"]) -> dict[str, Any]:
        """The `Variable` arguments for calibrations (fx, fy, cx, cy, *distortion)."""
        count, adjustable = len(values), model.adjustable()
        whole, focal, center, distortion = (self._choice(name, count) for name in _OF_CAMERAS)
        choices = [focal, focal, center, center] + [distortion] * (values.shape[1] - 4)
        axes = tuple(i for i, choice in enumerate(choices) if choice is not True and adjustable[:, i].any())
        if whole is True:
            return {"axes": ()}
        if len(adjustable) == 1 and all(isinstance(choice, bool) for choice in (whole, *choices)):
            return {"axes": axes}
        xp = namespace(whole, choices, values)
        fixed = xp.stack([whole | choice | np.zeros(count, bool) for choice in choices], 1)
        return {"axes": axes, "fixed": fixed | ~xp.take(adjustable, model.member_index(values), 0, mode="clip")}
