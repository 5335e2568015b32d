"""Brings a scene into the frame of its priors, where the two differ by more than a solver's steps can bridge."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, exact_products, is_float, is_traced, namespace, where
from jaxba.geometry import se3, so3
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.robust_fit import Fit, Pairs, fit_robustly, median
from jaxba.models.scene.origin import Origin
from jaxba.models.scene.priors import Grip, Prior
from jaxba.models.scene.scene import Scene

# A scene is in another frame if a similarity takes away all but this share of its priors' squared error.
_LEFT = 0.1
_IN_THE_WORLD = Grip.PLACE, Grip.DIRECTION, Grip.ORIENTATION


def _finite(x: Array) -> Bool[Array, "n"]:
    return namespace(x).isfinite(x).all(tuple(range(1, x.ndim)))


def _geometry(scene: Scene) -> dict[str, Any]:
    return {
        name: getattr(scene, name) for name in ("local_extrinsics", "local_points", "local_priors", "rig", "origin")
    }


def _priors(scene: Scene) -> list[Prior]:
    return [prior for prior in scene.local_priors if prior.residual.grip in _IN_THE_WORLD and len(prior.data)]


def _placed(scene: Scene) -> tuple[Float[Array, "images 3 4"], Float[Array, "points 3"]]:
    """Local poses and points, with zeros for what is not finite."""
    poses, points = (where(_finite(x), x, 0) for x in (scene.local_extrinsics, scene.local_points))
    return scene.rig.image_poses(poses) if scene.rig else poses, points


def _pairs(scene: Scene, xp: Any) -> Pairs:
    """Rows that are masked, or that say nothing along some axis, get no weight."""
    (poses, points), found = _placed(scene), []
    for prior in _priors(scene):
        axes = prior.information if prior.information.ndim == 2 else prior.information.diagonal(0, 1, 2)
        kept = (axes > 0).all(1) & _finite(prior.data) & (True if prior.mask is None else prior.mask)
        weights, data = xp.where(kept, 1 / (1 / where(kept, axes, 1)).mean(1), 0), where(kept, prior.data, 0)
        own, grip = (
            xp.take(points if prior.variable == "points" else poses, prior.indices[0], 0, mode="clip"),
            prior.residual.grip,
        )
        if grip is Grip.PLACE:
            rows = own if prior.variable == "points" else se3.center(own), data, weights
        elif grip is Grip.DIRECTION:
            rows = so3.apply(own[..., :3].mT, data[:, :3]), data[:, 3:], weights
        else:
            rows = own[..., :3].reshape(-1, 3), data.reshape(-1, 3), xp.repeat(weights, 3)
        found.append((np.full(len(rows[0]), grip is Grip.PLACE), *rows))
    return Pairs(*map(xp.concatenate, zip(*found)))


def _would_collapse(scene: Scene, pairs: Pairs) -> Bool[Array, ""]:
    """Whether most positions are one and the same, for things that are clearly apart. A tripod's cameras are not."""
    xp, places = namespace(pairs), pairs.is_place & (pairs.weights > 0)
    same = places & (pairs.weights * ((pairs.target - median(pairs.target, places)[None]) ** 2).sum(1) < 1e-6)
    middle, points = median(pairs.source, same), _placed(scene)[1]
    points = points[:: len(points) // 1000 + 1]
    apart = median(xp.linalg.norm(pairs.source - middle[None], axis=1), same)
    depth = median(xp.linalg.norm(points - middle[None], axis=1), (points != 0).any(1))
    has_size = any(prior.residual.grip is Grip.SCALE for prior in scene.local_priors)
    return (not has_size) & (2 * same.sum() > places.sum()) & (apart > 0.03 * depth)


def _moved(scene: Scene, fit: Fit) -> dict[str, Any]:
    """The fields of the scene that the similarity changes."""
    poses, points = (where(_finite(x), x, 0) for x in (scene.local_extrinsics, scene.local_points))
    registered = so3.is_near_rotation(poses[..., :3])
    # Distance would magnify a rotation's rounding.
    rotations = so3.multiply(so3.project(where(registered, poses[..., :3], 0)), fit.rotation.T[None])
    moved = se3.from_parts(rotations, fit.scale * poses[..., 3] - so3.apply(rotations, fit.shift[None]))
    rig = scene.rig and dataclasses.replace(
        scene.rig,
        cam_from_rig=se3.from_parts(scene.rig.cam_from_rig[..., :3], fit.scale * scene.rig.cam_from_rig[..., 3]),
    )
    return {
        "local_extrinsics": where(registered, moved, scene.local_extrinsics),
        "local_points": where(_finite(scene.local_points), fit.apply(points), scene.local_points),
        "rig": rig,
    }


def _moved_on_host(scene: Scene, fit: Fit) -> Scene:
    dtype = scene.local_points.dtype
    wide: dict[str, Any] = {
        name: np.asarray(getattr(scene, name), float) for name in ("local_extrinsics", "local_points")
    }
    moved = dataclasses.replace(scene, **_moved(dataclasses.replace(scene, **wide), fit))
    if scene.origin:
        zeros = jax.tree.map(np.zeros_like, scene.origin)
        moved = dataclasses.replace(moved, origin=dataclasses.replace(zeros, position=scene.origin.position))
    moved = moved.replace(rig_from_world=moved.rig_from_world, points=moved.points)
    if moved.origin:  # float32 could not hold it
        return moved
    return moved.replace(rig_from_world=moved.rig_from_world.astype(dtype), points=moved.points.astype(dtype))


def _near_far_priors(scene: Scene, pairs: Pairs) -> Scene:
    """For a traced scene: the same values, but with its origin and its priors as they will be once it has moved."""
    dtype, old = pairs.target.dtype, scene.origin.position if scene.origin else np.zeros(3, np.float32)
    middle = jax.lax.stop_gradient(old + median(pairs.target, pairs.is_place & (pairs.weights > 0)))
    position = jax.lax.reduce_precision(middle, 8, 23)  # a float32 number, as an origin must be

    def relative(prior: Prior) -> Prior:
        if prior.residual.grip is not Grip.PLACE:
            return prior
        data = jnp.asarray(prior.data) - (position - old)[None]
        if prior.remainders is not None and data.dtype == np.float32:
            data += prior.remainders
        return dataclasses.replace(prior, data=data, remainders=jax.tree.map(jnp.zeros_like, prior.remainders))

    origin = Origin(position, *(jnp.zeros((len(x), 3), dtype) for x in (scene.local_extrinsics, scene.local_points)))
    return dataclasses.replace(scene, origin=origin, local_priors=tuple(map(relative, scene.local_priors)))


def _is_elsewhere(pairs: Pairs, fit: Fit, trust: Float[Array, "n"], given: Pairs) -> Bool[Array, ""]:
    before = given.weights * ((given.source - given.target) ** 2).sum(1)
    return (trust * pairs.errors(fit)).sum() + 3 * (pairs.weights > 0).sum() < _LEFT * (trust * before).sum()


def _aligned_on_host(scene: Scene, rescale: bool) -> Scene:
    host = dataclasses.replace(scene, **jax.device_get(_geometry(scene)))
    with np.errstate(all="ignore"):  # what is unobserved may hold anything
        pairs = jax.tree.map(lambda x: x if x.dtype == bool else x.astype(float), _pairs(host, np))
        if rescale and _would_collapse(host, pairs):
            raise ValueError(
                "most position priors give one and the same position, which would shrink the scene to a point; "
                "leave out the repeated fixes, or keep just one of them"
            )
        fit, trust = fit_robustly(pairs, rescale)
        return _moved_on_host(host, fit) if _is_elsewhere(pairs, fit, trust, pairs) else scene


@jax.jit
@exact_products
def _aligned_geometry(scene: Scene, may_move: Array, rescale: Array) -> dict[str, Any]:
    """Priors that the host would refuse get NaN for their information."""
    pairs = given = _pairs(scene, jnp)
    arrived = scene
    if any(prior.remainders is not None for prior in scene.local_priors):
        arrived = _near_far_priors(scene, given)
        pairs = _pairs(arrived, jnp)
        scene = dataclasses.replace(scene, origin=scene.origin or jax.tree.map(jnp.zeros_like, arrived.origin))
    fit, trust = fit_robustly(pairs, rescale)
    refused = may_move & rescale & _would_collapse(*jax.lax.stop_gradient((scene, given)))
    moves = may_move & ~refused & _is_elsewhere(pairs, fit, trust, given)
    fields = jax.tree.map(
        lambda new, old: old if new is old else jnp.where(moves, new, old).astype(old.dtype),
        _geometry(arrived) | _moved(scene, fit),
        _geometry(scene),
    )
    priors = fields["local_priors"]
    spoilt = (dataclasses.replace(x, information=jnp.where(refused, np.nan, x.information)) for x in priors)
    return fields | {"local_priors": tuple(spoilt)}


def _aligned(scene: Scene, may_move: Array, rescale: Array) -> Scene:
    if not _priors(scene) or not (is_traced(may_move) or may_move):
        return scene
    if not is_traced(_geometry(scene), may_move, rescale):
        return _aligned_on_host(scene, bool(rescale))
    fields = _aligned_geometry(dataclasses.replace(scene, ticket=None), may_move, rescale)
    for name in ("rig", "local_priors"):  # indices that were concrete stay so, for the plan
        fields[name] = jax.tree.map(lambda new, old: new if is_float(old) else old, fields[name], getattr(scene, name))
    return dataclasses.replace(scene, **fields)


def align_to_priors(scene: Scene, *, rescale: bool = True) -> Scene:
    """The scene, moved by the similarity that fits its priors on position, orientation and gravity, wild ones apart.

    It is returned as it is if it already lies in their frame. `solve` does this by itself unless poses or points are
    fixed, so call it before fixing some.

    Raises:
        ValueError: If most priors give the same position for things that are apart.
    """
    return _aligned(scene, np.True_, np.bool_(rescale))


def in_frame_of_priors(scene: Scene, fixed: Fixed) -> Scene:
    """`align_to_priors`, as far as what is fixed or measured allows."""

    def any_of(*choices: Any) -> Bool[Array, ""]:
        if any(not is_traced(x) and np.any(x) for x in choices):
            return np.True_
        return namespace(choices).asarray([namespace(x).any(x) for x in choices]).any()

    if not scene.local_priors:
        return scene
    measured = scene.right_x is not None or scene.measured_depths is not None
    sized = any_of(measured, fixed.rigs if scene.rig else False)
    return _aligned(scene, ~any_of(fixed.poses, fixed.rotations, fixed.points), ~sized)
