"""Turns what callers pass into arrays, and names what is wrong with it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array, is_traced, namespace, where
from jaxba.geometry.cameras import CAMERA_MODELS, CameraModel, MixedModel, camera_model


def floats(x: Any) -> Array:
    """A float32 or float64 array. Narrower floats become float32, and host integers float64."""
    xp = namespace(x)
    x = xp.asarray(x)
    if x.dtype in (np.float32, np.float64):
        return x
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValueError(f"expected real numbers, got {x.dtype}")
    return x.astype(np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else xp.result_type(float))


def shaped(name: str, x: Array, *shapes: tuple[int | str, ...]) -> Array:
    """Returns `x` if it has one of these shapes, in which a string matches any size."""
    for shape in shapes:
        if x.ndim == len(shape) and all(isinstance(want, str) or want == got for want, got in zip(shape, x.shape)):
            return x
    wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise ValueError(f"{name} must have shape {wanted}, got {list(x.shape)}")


def indices(name: str, x: Any, count: int | str) -> Int[Array, "n"]:
    """An int32 array, in which what does not fit stays out of range."""
    xp = namespace(x)
    x = shaped(name, xp.asarray(x), (count,))
    if x.size and not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, got {x.dtype}")
    if x.dtype.itemsize == 8:
        x = xp.clip(x, -(2**31) if x.dtype.kind == "i" else 0, 2**31 - 1)
    return x.astype(np.int32, copy=False)


def check_range(name: str, index: Int[Array, "n"] | None, count: int, mask: Array | None = None) -> None:
    """JAX clamps a bad index silently, so a concrete one is refused at once."""
    if index is None or is_traced(index, mask):
        return
    bad = (np.asarray(index) < 0) | (np.asarray(index) >= count)
    bad = bad if mask is None else bad & np.asarray(mask).any(tuple(range(1, mask.ndim)))
    if bad.any():
        raise ValueError(f"{name}[{np.argmax(bad)}] is {index[np.argmax(bad)]}, outside 0 to {count - 1}")


def broadcast(name: str, x: Any, shape: tuple[int, ...]) -> Array:
    """One number, or an array of this shape."""
    return namespace(x).broadcast_to(shaped(name, floats(x), (), shape), shape)


def _inverted(covariance: Float[Array, "... m m"], mask: Array | None = None) -> Float[Array, "... m m"]:
    xp, identity = namespace(covariance, mask), np.eye(covariance.shape[-1], dtype=covariance.dtype)
    if mask is not None:
        covariance = where(mask, covariance, identity[(None,) * mask.ndim])
    if not is_traced(covariance):
        given = np.nan_to_num(covariance, nan=-1, posinf=-1)
        bad = ~(np.linalg.eigvalsh(given) > 0).all(-1) | (given != covariance).any((-2, -1))
        if bad.any():
            raise ValueError(f"covariance{np.argwhere(bad)[0].tolist() or ''} is not positive definite")
    return xp.linalg.inv(covariance)


def inverse_noise(sigma: Any, covariance: Any, count: int, size: int) -> Float[Array, "count size ..."]:
    """The information of `count` measurements of `size` numbers, from standard deviations or covariances."""
    if (sigma is None) == (covariance is None):
        raise ValueError("give either sigma or covariance")
    if sigma is None:
        inverse = _inverted(shaped("covariance", floats(covariance), (size, size), (count, size, size)))
        return namespace(inverse).broadcast_to(inverse, (count, size, size))
    sigma = floats(sigma)
    sigma = sigma[:, None] if size == 1 and sigma.ndim == 1 else sigma
    shaped("sigma", sigma, *dict.fromkeys([(), (size,), (1, 1), (count, 1), (count, size)]))
    if not is_traced(sigma) and not (sigma > 0).all():
        raise ValueError("sigma must be positive; to hold a value exactly, use Fixed")
    return namespace(sigma).broadcast_to((1 / sigma) ** 2, (count, size))


def booleans(name: str, x: Any, shape: tuple[int, ...]) -> Array | None:
    if x is None:
        return None
    x = shaped(name, namespace(x).asarray(x), shape)
    if x.dtype != bool and not is_traced(x) and not np.isin(x, (0, 1)).all():
        raise ValueError(f"{name} must hold booleans{'; pass confidences as weights' if name == 'mask' else ''}")
    return x.astype(bool)


def nan_unless_boolean(x: Array, *flags: Any) -> Array:
    """`x`, or NaN if traced flags hold other numbers than 0 and 1. That cannot raise, so the solve must refuse it."""
    for flag in (jnp.asarray(flag) for flag in flags if is_traced(flag)):
        x = x if flag.dtype == bool else jnp.where(((flag == 0) | (flag == 1)).all(), x, np.nan)
    return x


def weights_or_nan(weights: Array | None, rows: tuple[int, ...], *flags: Any) -> Array | None:
    """The same for weights, which may be absent."""
    if all(not is_traced(flag) or jnp.asarray(flag).dtype == bool for flag in flags):
        return weights
    return nan_unless_boolean(jnp.ones(rows, np.float32) if weights is None else weights, *flags)


def row_options(
    rows: tuple[int, ...], weights: Any, information: Any, mask: Any, covariance: Any = None
) -> dict[str, Array | None]:
    """The optional arrays that go with observations of shape `rows`."""
    if weights is not None:
        weights = shaped("weights", floats(weights), rows)
    if information is not None:
        information = shaped("information", floats(information), (*rows, 2), (*rows, 2, 2))
    weights, mask = weights_or_nan(weights, rows, mask), booleans("mask", mask, rows)
    if covariance is not None:
        if information is not None:
            raise ValueError("give information or covariance, not both")
        information = _inverted(shaped("covariance", floats(covariance), (*rows, 2, 2)), mask)
    return {"weights": weights, "information": information, "mask": mask}


def poses(extrinsics: Any, name: str = "extrinsics", count: int | str = "images") -> Float[Array, "images 3 4"]:
    extrinsics = shaped(name, floats(extrinsics), (count, 3, 4), (count, 4, 4))
    return extrinsics if extrinsics.shape[1] == 3 else extrinsics[:, :3]


def camera_models(model: Any, distortion: Any) -> tuple[CameraModel, Int[Array, "cameras"] | None, Any]:
    """One model for the scene, each camera's member of it if it is mixed, and the distortion as one array."""
    if isinstance(model, str | CameraModel):
        return camera_model(model), None, distortion
    models = [camera_model(each) for each in model] or [camera_model("PINHOLE")]
    if len(set(models)) == 1:
        return models[0], None, distortion
    mixed = MixedModel.of(models)
    if isinstance(distortion, Sequence):
        if len(distortion) != len(models):
            raise ValueError(f"distortion must have a row for each of the {len(models)} cameras")
        xp, longest = namespace(distortion), len(mixed.distortion)
        rows = (
            shaped(f"distortion, for the {each.name} model,", floats(row), (len(each.distortion),), (longest,))
            for each, row in zip(models, distortion)
        )
        distortion = xp.stack([xp.pad(row, (0, longest - len(row))) for row in rows])
    return mixed, np.array([mixed.members.index(each) for each in models], np.int32), distortion


def calibration(
    intrinsics: Any, distortion: Any, model: CameraModel, count: int | str, members: Array | None = None
) -> Float[Array, "... 4+k"]:
    """(fx, fy, cx, cy, *distortion), from one matrix K or one per camera. A mixed model's `members` follow."""
    if isinstance(model, MixedModel) and members is None:
        raise ValueError("for cameras of several models, pass a list with the model of each")
    shapes = [(3, 3), (count, 3, 3)] if members is None else [(len(members), 3, 3)]
    k = shaped("intrinsics", floats(intrinsics), *shapes)
    size = len(model.distortion)
    distortion = np.zeros(size, k.dtype) if distortion is None else floats(distortion)
    shaped(f"distortion, for the {model.name} model,", distortion, *dict.fromkeys([(size,), (*k.shape[:-2], size)]))
    xp = namespace(k, distortion, members)
    single = model.single_focal if members is None else xp.asarray([m.single_focal for m in model.members])[members]
    if not is_traced(k, members):
        _check_matrices(np.asarray(k).reshape(-1, 3, 3), np.asarray(single))
    fx, fy = k[..., 0, 0], k[..., 1, 1]
    pinhole = xp.stack([*(xp.where(single, (fx + fy) / 2, f) for f in (fx, fy)), k[..., 0, 2], k[..., 1, 2]], -1)
    rest = [xp.broadcast_to(distortion, (*k.shape[:-2], size)), *([] if members is None else [members[:, None]])]
    return xp.concatenate([pinhole, *(x.astype(k.dtype) for x in rest)], -1)


def _check_matrices(k: Float[Array, "cameras 3 3"], single_focal: Array) -> None:
    in_use = np.isfinite(k).all((1, 2)) & (k[:, 0, 0] != 0)  # an unregistered camera may hold anything
    faults = {
        "must have the form [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]": (
            (abs(k[:, 0, 1]) + abs(k[:, 1, 0]) > 1e-6 * abs(k[:, 0, 0])) | (abs(k[:, 2] - (0, 0, 1)) > 1e-6).any(1)
        ),
        "has two focal lengths, but its model has one": (
            single_focal & ~np.isclose(k[:, 0, 0], k[:, 1, 1], rtol=1e-6, atol=0)
        ),
    }
    for fault, found in faults.items():
        if (found & in_use).any():
            raise ValueError(f"intrinsics[{np.argmax(found & in_use)}] {fault}")


def matrices(
    calibration: Float[Array, "... 4+k"], model: CameraModel = CAMERA_MODELS["PINHOLE"]
) -> Float[Array, "... 3 3"]:
    """The matrices K of calibrations."""
    xp = namespace(calibration)
    fx, fy = xp.moveaxis(model.focal(calibration), -1, 0)
    cx, cy = calibration[..., 2], calibration[..., 3]
    zero, one = xp.zeros_like(fx), xp.ones_like(fx)
    return xp.stack([fx, zero, cx, zero, fy, cy, zero, zero, one], -1).reshape(*fx.shape, 3, 3)
