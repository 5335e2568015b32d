"""Pads the tensors of a solve to standard sizes, so that those from a data loader share a few programs."""

import dataclasses
from typing import Any

import numpy as np
import torch

from jaxba.arrays import grown
from jaxba.models.batch import Sizes, standard_sizes
from jaxba.models.fixed import Fixed
from jaxba.models.scene.assembly import PER_OBSERVATION

# With this many axes, an argument cannot have one for the batch.
SHARED_RANKS = {
    **dict.fromkeys(["image_index", "point_index", "camera_index", "frame_index", "sensor_index", "rig_reference"], 1),
    **dict.fromkeys(["hosts", "targets", "patch_frames", "patch_index", "distortion", "image_size"], 1),
    **{"intrinsics": 2, "patch_pixels": 2, "cam_from_rig": 3},
}
_PER_ROW = *PER_OBSERVATION, "tracks", "covariance", "hosts", "targets", "patch_index"

_PER_DEPTH = "inverse_depths", "patch_frames", "patch_pixels", "measured_depths", "depth_sigma"


def _axes(given: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """The names of each argument's leading axes, after any for the batch."""
    if "inverse_depths" in given:
        per_depth = "patches" if "patch_index" in given else "frames"
        axes: dict[str, Any] = dict.fromkeys(_PER_DEPTH, (per_depth,)) | {"extrinsics": ("frames",)}
        return dict.fromkeys(_PER_ROW, ("edges",)) | axes
    rows = ("images", "points") if "tracks" in given else ("observations",)
    axes = dict.fromkeys(["camera_index", "frame_index", "sensor_index"], ("images",))
    poses = "images" if given.get("cam_from_rig") is None else "frames"
    return axes | {"extrinsics": (poses,), "points": ("points",)} | dict.fromkeys(_PER_ROW, rows)  # type: ignore[arg-type]


def grown_to(x: Any, lead: int, sizes: list[int], value: int = 0) -> Any:
    """With the axes after the first `lead` padded to these sizes."""
    if not isinstance(x, torch.Tensor):
        return grown(np.asarray(x), *np.shape(x)[:lead], *sizes, value=value)
    added = [0] * lead + [new - old for new, old in zip(sizes, x.shape[lead:])] + [0] * (x.ndim - lead - len(sizes))
    return torch.nn.functional.pad(x, [side for count in reversed(added) for side in (0, count)], value=value)


def _ndim(x: Any) -> int:
    return x.ndim if hasattr(x, "ndim") else np.ndim(x)


def padded(given: dict[str, Any], options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The constructor's arguments and the options, and for each field of the solution the index that takes it back.

    Arguments that disagree on a size are left as they are, for the constructor to name the fault.
    """
    unchanged: Any = given, options, {}
    if any(options.get(name) is not None for name in ("plan", "resume", "devices")) or given.get("imu"):
        return unchanged
    is_batch, axes = _ndim(given["extrinsics"]) == 4, _axes(given)

    def lead(name: str) -> int:
        return int(is_batch and _ndim(given[name]) > SHARED_RANKS.get(name, 0))

    def shape(name: str) -> tuple[int, ...]:
        return tuple(given[name].shape if hasattr(given[name], "shape") else np.shape(given[name]))[lead(name) :]

    images = shape("extrinsics")[:1]
    per_image = given.get("camera_index") is None and "points" in given and shape("intrinsics")[:-2] == images != (1,)
    if per_image and axes["extrinsics"] == ("images",):
        ranks = {"intrinsics": 3, "distortion": 2, "image_size": 2}
        axes |= {name: ("images",) for name, rank in ranks.items() if name in given and len(shape(name)) == rank}
    if "inverse_depths" in given and len(shape("intrinsics")) == 3:
        axes["intrinsics"] = ("frames",)
    axes = {name: each for name, each in axes.items() if given.get(name) is not None and shape(name)}
    found = {(axis, size) for name, each in axes.items() for axis, size in zip(each, (*shape(name), -1))}
    sizes: Sizes = dict(found)
    if len(sizes) < len(found) or min(sizes.values()) <= 0:
        return unchanged
    standard = standard_sizes(sizes)
    describes_each_image = given.get("cam_from_rig") is not None or isinstance(given.get("model"), list | tuple)
    if describes_each_image:
        standard |= {axis: sizes[axis] for axis in sizes.keys() & {"images", "frames"}}

    pixels = "tracks" if "tracks" in given else "pixels"
    if given.get("mask") is None:
        given = given | {"mask": np.ones((*given["extrinsics"].shape[:-3], *shape(pixels)[:-1]), bool)}
        axes["mask"] = axes[pixels]
    arguments = given | {
        name: grown_to(given[name], lead(name), [standard[x] for x in each]) for name, each in axes.items()
    }
    values = "points" if "points" in given else "inverse_depths"
    kinds = {
        "images": axes["extrinsics"][0],
        "points": axes[values][0],
        "cameras": axes.get("intrinsics", [None])[0],
    }

    def per_value(x: Any, kind: str) -> Any:
        """For a mask or a damping, which may list the pixels of all depth maps in one row."""
        if not (axis := kinds[kind]) or not _ndim(x) or len(x) % sizes[axis]:
            return x
        return grown_to(x, 0, [len(x) // sizes[axis] * standard[axis]])

    options = dict(options)
    if isinstance(fixed := options.get("fixed"), Fixed):
        options["fixed"] = fixed.map_masks(per_value)
    if method := options.get("method"):
        options["method"] = dataclasses.replace(method, point_damping=per_value(method.point_damping, "points"))
    outputs = {
        "extrinsics": kinds["images"],
        values: kinds["points"],
        **dict.fromkeys(["intrinsics"] + ["distortion"] * (values == "points"), kinds["cameras"]),
    }
    cuts = {
        name: (*[slice(None)] * is_batch, slice(sizes[axis]))
        for name, axis in outputs.items()
        if axis and standard[axis] > sizes[axis]
    }
    return arguments, options, cuts
