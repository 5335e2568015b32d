"""Brings scenes of different sizes to one shape, for `vmap` or to reuse a compiled program."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxba.arrays import Array, namespace
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.roles import Measures
from jaxba.models.scene.assembly import PER_OBSERVATION
from jaxba.models.scene.origin import Origin
from jaxba.models.scene.priors import Prior
from jaxba.models.scene.scene import Scene
from jaxba.solver.plan import FLOAT64_ROWS


def _grow(x: Array | None, *sizes: int) -> Array | None:
    if x is None:
        return None
    if any(size < old for size, old in zip(sizes, x.shape)):
        raise ValueError(f"cannot pad {x.shape[: len(sizes)]} to the smaller size {sizes}")
    return namespace(x).pad(x, [(0, size - old) for size, old in zip((*sizes, *x.shape[len(sizes) :]), x.shape)])


def _sizes(scene: Scene) -> dict[str, int]:
    images, points, cameras = len(scene.camera_index), len(scene.local_points), len(scene.calibration)
    return {"images": images, "points": points, "observations": len(scene.pixels), "cameras": cameras}


def pad(scene: Scene, *, images: int = 0, points: int = 0, observations: int = 0, cameras: int = 0) -> Scene:
    """The same problem with unobserved images, points and cameras and masked observations added, up to these counts.

    A count that is left out stays as it is. `observations` does not apply to tracks, nor `cameras` to a shared camera.

    Example:
        scene, _ = jaxba.synthetic.collection(images=7, points=90)
        padded = jaxba.pad(scene, images=8, cameras=8, points=128, observations=512)
        assert padded.pixels.shape == (512, 2) and padded.mask.sum() == len(scene.pixels)
    """
    old = _sizes(scene)
    images, points = images or old["images"], points or old["points"]
    rows = (images, points) if scene.image_index is None else (observations or old["observations"],)
    per_camera = () if scene.calibration.ndim == 1 else (cameras or old["cameras"],)
    mask = np.ones(scene.pixels.shape[:-1], bool) if scene.mask is None else scene.mask
    frames = len(scene.local_extrinsics) + images - old["images"]
    sizes = {"local_extrinsics": (frames,), "local_points": (points,)}
    sizes |= {"camera_index": (images,), "calibration": per_camera}  # type: ignore[dict-item]
    sizes |= dict.fromkeys(PER_OBSERVATION, rows)  # type: ignore[arg-type]
    changes: dict[str, Any] = {name: _grow(getattr(scene, name), *size) for name, size in sizes.items()}
    if scene.image_size is not None and scene.image_size.ndim == 2:
        changes["image_size"] = _grow(scene.image_size, *per_camera)
    if origin := scene.origin:
        remainders = _grow(origin.translation_remainders, frames), _grow(origin.point_remainders, points)
        changes["origin"] = Origin(origin.position, *remainders)
    if rig := scene.rig:
        indices = {name: _grow(getattr(rig, name), images) for name in ("frame_index", "sensor_index")}
        changes["rig"] = dataclasses.replace(rig, **indices)
    changes["mask"] = _grow(mask, *rows)
    return dataclasses.replace(scene, **changes)


def _with_remainders(prior: Prior) -> Prior:
    if prior.measures is not Measures.POSITION or prior.remainders is not None:
        return prior
    return dataclasses.replace(prior, remainders=np.zeros(prior.data.shape))


def stack(scenes: Sequence[Scene]) -> Scene:
    """Pads scenes to their largest sizes and stacks them along a new first axis, for `jax.vmap(jaxba.solve)`.

    Their graphs may differ. Their camera model, which optional arrays they have, and the shapes of their rigs and
    priors may not. Names and ids come back with `unstack`.
    """
    sizes = {name: max(_sizes(scene)[name] for scene in scenes) for name in _sizes(scenes[0])}
    padded = [dataclasses.replace(pad(scene, **sizes), ticket=None) for scene in scenes]
    if any(scene.origin for scene in scenes):
        zeros = (Origin.at(np.zeros(3), s.local_extrinsics, s.local_points) for s in padded)
        padded = [dataclasses.replace(scene, origin=scene.origin or zero) for scene, zero in zip(padded, zeros)]
    if any(prior.remainders is not None for scene in scenes for prior in scene.local_priors):
        padded = [dataclasses.replace(s, local_priors=tuple(map(_with_remainders, s.local_priors))) for s in padded]
    for field in dataclasses.fields(Scene):
        flat = (jax.tree.flatten(getattr(scene, field.name)) for scene in padded)
        kinds = [(tree, [getattr(x, "shape", isinstance(x, float) or x) for x in leaves]) for leaves, tree in flat]
        if any(kind != kinds[0] for kind in kinds):
            raise ValueError(f"cannot stack scenes that differ in the kind of their {field.name}")
    return jax.tree.map(lambda *arrays: namespace(arrays).stack(arrays), *padded)


def unpad(padded: Scene, original: Scene, *member: int) -> Scene:
    """The original scene with the poses, cameras and points of its padded form, or of that member of a batch."""
    names = "local_extrinsics", "calibration", "local_points"
    changes = {name: getattr(padded, name)[member][: len(getattr(original, name))] for name in names}
    if padded.origin and original.local_priors:  # the solve may have moved it into the frame of its priors
        origin = jax.tree.map(lambda x: x[member], padded.origin)
        changes["origin"] = Origin(
            origin.position,
            origin.translation_remainders[: len(original.local_extrinsics)],
            origin.point_remainders[: len(original.local_points)],
        )
    if original.local_priors:
        changes["local_priors"] = jax.tree.map(lambda x: x[member] if member else x, padded.local_priors)
        changes.setdefault("origin", None)
    if original.rig and padded.rig:
        changes["rig"] = dataclasses.replace(original.rig, cam_from_rig=padded.rig.cam_from_rig[member])
    return dataclasses.replace(original, **changes)


def unstack(batch: Scene, originals: Sequence[Scene]) -> list[Scene]:
    """Undoes `stack`: each original scene with its poses, cameras and points from `batch`."""
    return [unpad(batch, scene, i) for i, scene in enumerate(originals)]


def bucketed(scene: Scene, fixed: Fixed) -> tuple[Scene, Fixed]:
    """Pads a scene and its masks to sizes that similar scenes share. The larger the scene, the finer the steps."""
    rows = scene.pixels.size // 2
    if rows > 2**21:  # the copy would cost more than compiling does
        return scene, fixed
    steps = 2 if rows < 2**17 else 4

    def rounded_up(size: int) -> int:  # one rung is the size up to which "auto" means float64
        rung = math.ceil(steps * math.log2(max(size, 1) / FLOAT64_ROWS))
        return size if size <= 1 else max(size, math.ceil(FLOAT64_ROWS * 2 ** (rung / steps)))

    sizes = {name: rounded_up(size) for name, size in _sizes(scene).items()}
    sizes["cameras"] = sizes["cameras"] if scene.calibration.ndim > 1 else 1
    return pad(scene, **sizes), fixed.map_masks(lambda mask, kind: _grow(mask, sizes[kind]))
