"""The steps that DPVO and DROID-SLAM take inside their networks, with those systems' own masks, damping and clamps."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, grown, is_traced, look_up, where
from jaxba.geometry import se3
from jaxba.models import inputs
from jaxba.models.batch import pad_to_standard, unpad
from jaxba.models.depth.scene import DepthScene
from jaxba.models.depth.transfer import image_error, in_target
from jaxba.models.fixed import Fixed
from jaxba.solver.backend.tuning import supports_float64
from jaxba.solver.checks import first_fault
from jaxba.solver.derivatives.single_step import Joint, diagonal_damping, reduced_diagonal_damping, stepped
from jaxba.solver.manifolds import EUCLIDEAN, Manifold
from jaxba.solver.problem import Problem
from jaxba.solver.programs.store import is_inside_jit, run_for_host

# Both systems ignore a point that is nearer to the target than this share of its depth in the host.
_NEAREST = 0.2
_RELATIVE_DAMPING = 1e-4
_DPVO_LARGEST_ERROR = 250
_DROID_WEIGHT, _DROID_DAMPING, _DROID_LEAST_DAMPING, _DROID_LARGEST = 1e-3, 0.1, 1e-7, 10


def _screw(pose: Float[Array, "3 4"], step: Float[Array, "6"]) -> Float[Array, "3 4"]:
    return se3.compose(se3.exp(step), pose)


_SCREW = Manifold(_screw, 6)


def _error_in_front(*arguments: Array) -> tuple[Float[Array, "2"], Array]:
    point = in_target(*arguments)
    is_near = point[2] <= _NEAREST
    return image_error(jnp.where(is_near, 1, point), *arguments), ~is_near


def _dpvo_residual(*arguments: Array) -> Float[Array, "2"]:
    *arguments, bounds = arguments  # type: ignore[assignment]
    error, valid = _error_in_front(*arguments)
    pixel = error + arguments[-1][2:4]
    outside = (pixel <= bounds[:2]) | (pixel >= bounds[2:])
    return jnp.where(valid & ~(error @ error >= _DPVO_LARGEST_ERROR**2) & ~outside[0] & ~outside[1], error, 0)


def _droid_residual(*arguments: Array) -> Float[Array, "2"]:
    error, valid = _error_in_front(*arguments)
    return jnp.where(valid, error, 0)


def _with_edges(scene: DepthScene, fixed: Fixed, **changes: Any) -> Problem:
    """With straight steps in inverse depth, screw motions for the poses, and these changes to the edges' factor."""
    problem = scene.to_problem(fixed)
    manifolds = {"poses": _SCREW, "points": EUCLIDEAN}
    variables = {name: dataclasses.replace(problem.variables[name], manifold=x) for name, x in manifolds.items()}
    edges, *others = problem.factors
    return Problem(problem.variables | variables, (dataclasses.replace(edges, depth=None, **changes), *others))


def _relative_poses(problem: Problem, baseline: Array | None = None) -> Joint:
    """DROID-SLAM puts a stereo pair's own pose in place of the identity, and keeps the Jacobians of any other edge."""
    hosts, targets = (slot.index for slot in problem.factors[0].slots[:2])
    host, target = (look_up(problem.values["poses"], index) for index in (hosts, targets))
    poses = se3.compose(target, se3.inverse(host))
    if baseline is not None:
        poses = where(hosts == targets, jnp.eye(3, 4, dtype=poses.dtype).at[0, 3].set(-baseline)[None], poses)
    return Joint(poses, (-se3.adjoint(poses), jnp.broadcast_to(jnp.eye(6, dtype=poses.dtype), (len(poses), 6, 6))))


def _clamped(x: Array, least: Array, most: Array) -> Array:
    """A value that lies exactly at a limit has no derivative, as in PyTorch, where `jnp.clip` would give it half."""
    return jnp.where(x <= least, least, jnp.where(x >= most, most, x))


def _dpvo(scene: DepthScene, fixed: Fixed, point_damping: Array, damping: Array, bounds: Array, limits: Array) -> Any:
    problem = _with_edges(scene, fixed, residual=_dpvo_residual, parameters=bounds)
    added = partial(reduced_diagonal_damping, damping, _RELATIVE_DAMPING)
    values = stepped(problem, _relative_poses(problem), added, point_damping)
    return scene.with_values(values | {"points": _clamped(values["points"], *limits)})


def _every_block_damping(poses: int, matrix: Array, _: Array) -> Float[Array, "reduced reduced"]:
    """DROID-SLAM's motion-only step damps the diagonal of every 6x6 block, also of those between two frames."""
    places = np.arange(len(matrix)) - (len(matrix) - 6 * poses)  # the poses come last
    axes = np.where(places < 0, places, places % 6)
    return jnp.where(axes[:, None] == axes[None], _DROID_DAMPING + _RELATIVE_DAMPING * matrix, 0)


def _droid(scene: DepthScene, fixed: Fixed, point_damping: Array) -> DepthScene:
    weights = _DROID_WEIGHT * (jnp.ones_like(scene.pixels[..., 0]) if scene.weights is None else scene.weights)
    problem = _with_edges(dataclasses.replace(scene, weights=weights, baseline=None), fixed, residual=_droid_residual)
    joint = _relative_poses(problem, scene.baseline)
    if fixed.points is True:
        poses = len(scene.extrinsics) if problem.variables["poses"].width == 6 else 0
        return scene.with_values(stepped(problem, joint, partial(_every_block_damping, poses), point_damping))
    damping = partial(diagonal_damping, _DROID_DAMPING, _RELATIVE_DAMPING)
    values = stepped(problem, joint, damping, point_damping + _DROID_LEAST_DAMPING)
    depths = where(values["points"] > _DROID_LARGEST, 0, values["points"])
    return scene.with_values(values | {"points": _clamped(depths, 0, np.inf)})


def _run(step: Callable[..., DepthScene], scene: DepthScene, fixed: Fixed | None, damping: Any, *more: Any) -> Any:
    """Outside a trace, at standard sizes."""
    if not isinstance(scene, DepthScene):
        raise TypeError(f"expected a DepthScene, got {type(scene).__name__}")
    shape, frames = scene.inverse_depths.shape, len(scene.extrinsics)
    fixed, damping = fixed or Fixed(poses=np.arange(frames) < 1), inputs.broadcast("point_damping", damping, shape)
    if is_traced(scene, fixed, damping, more) or is_inside_jit():
        return run_for_host(step, scene, fixed, damping, *more)
    scene, fixed, damping = jax.device_get((scene, fixed, damping))
    problem, padded = scene.to_problem(fixed), pad_to_standard(scene)
    sizes = {"images": len(padded.extrinsics), "points": padded.inverse_depths.size}
    sizes["cameras"] = padded.calibration.size // 4
    fixed = fixed.replace(poses=fixed.poses | np.zeros(frames, bool)) if fixed.poses is not True else fixed
    fixed = fixed.map_masks(lambda mask, kind: grown(mask.ravel(), sizes[kind], value=True))
    with jax.enable_x64(scene.extrinsics.dtype == np.float64 and supports_float64()):
        moved = unpad(run_for_host(step, padded, fixed, grown(damping, len(padded.inverse_depths)), *more), scene)
    if np.isnan(moved.extrinsics).any() or (np.isnan(moved.inverse_depths) & ~np.isnan(scene.inverse_depths)).any():
        raise ValueError(first_fault(problem, "observation") or "a damping is negative, or a value is not finite")
    return moved


def dpvo_step(
    scene: DepthScene,
    *,
    fixed: Fixed | None = None,
    damping: Float[Array, ""] = 100.0,
    point_damping: Float[Array, "..."] = 1e-4,
    bounds: Float[Array, "4"] = (-np.inf, -np.inf, np.inf, np.inf),
    limits: Float[Array, "2"] = (1e-3, 10.0),
) -> DepthScene:
    """The scene after one step of DPVO's layer. It is differentiable in every array. DPVO's weights are `information`.

    An edge is ignored if it is 250 pixels off or more, or if its point is too near the target.

    Args:
        fixed: By default, the first pose.
        damping: DPVO's `ep`, which is added to the reduced diagonal, together with 1e-4 of that diagonal.
        point_damping: DPVO's `lmbda`, which is added for each inverse depth. A number, or one for each.
        bounds: Left, top, right and bottom. An edge that lands outside is ignored.
        limits: What the inverse depths are clamped to.

    Example:
        scene, _ = jaxba.synthetic.patches(frames=5, per_frame=20)
        moved = jaxba.dpvo_step(scene, damping=10.0)
        assert (moved.residuals() ** 2).sum() < (scene.residuals() ** 2).sum() / 2
    """
    if not is_traced(damping) and not np.all(np.asarray(damping) >= 0):
        raise ValueError(f"damping must not be negative, got {damping}")
    numbers = {"damping": (damping, ()), "bounds": (bounds, (4,)), "limits": (limits, (2,))}
    more = (inputs.shaped(name, inputs.floats(x), shape) for name, (x, shape) in numbers.items())
    return _run(_dpvo, scene, fixed, point_damping, *more)


def droid_step(
    scene: DepthScene, point_damping: Float[Array, "..."] = 0.0, *, fixed: Fixed | None = None
) -> DepthScene:
    """The scene after one step of DROID-SLAM's layer. It is differentiable in every array.

    DROID's weights are `information`, and count a thousandth. Inverse depths that end below 0 or above 10 become 0.

    Args:
        point_damping: DROID's `eta`, which is added for each inverse depth. A number, or one for each.
        fixed: By default, the first pose. With `points=True`, this is the motion-only step.
    """
    return _run(_droid, scene, fixed, point_damping)
