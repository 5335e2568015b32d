"""Stand-ins for the bundle-adjustment layers of DPVO and DROID-SLAM, with the arguments that those take.

A pose is a 7-vector, camera from world: the translation, then the quaternion with w last. Every tensor has a leading
batch axis. So may the indices, for members with different graphs, where an edge whose `ii` is -1 is padding.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.edges.bridges.torch_bridge import torch, wrap
from jaxba.edges.bridges.torch_padding import grown_to
from jaxba.geometry import se3, so3
from jaxba.models import inputs
from jaxba.models.batch import standard_sizes
from jaxba.models.depth.scene import DepthScene, assemble
from jaxba.models.depth.steps import dpvo_step, droid_step
from jaxba.models.fixed import Fixed
from jaxba.solver.programs.capacities import rounded_up

Tensor = Any
_DROID_BASELINE = 0.1
_LEAST_PATCHES = 1536  # the dense solver takes as long for padding as for patches


def _matrices(poses: Float[Array, "frames 7"]) -> Float[Array, "frames 3 4"]:
    return se3.from_parts(so3.from_quaternion(jnp.roll(poses[:, 3:], 1, 1)), poses[:, :3])


def _vectors(matrices: Float[Array, "frames 3 4"], like: Float[Array, "frames 7"]) -> Float[Array, "frames 7"]:
    """Of a rotation's two quaternions, the one on the side of `like`."""
    quaternions = jnp.roll(so3.to_quaternion(matrices[..., :3]), -1, 1)
    flipped = (quaternions * like[:, 3:]).sum(1, keepdims=True) < 0
    return jnp.concatenate([matrices[..., 3], jnp.where(flipped, -quaternions, quaternions)], 1)


def _step_batch(
    step: Callable[..., DepthScene], members: Any, graph: Any, fixed: Fixed, numbers: Any, **options: Any
) -> Any:
    """The poses, inverse depths and calibrations after a step."""

    def one(member: dict[str, Array], graph: dict[str, Array]) -> tuple[Array, ...]:
        poses, depths, pixels, seen = (member[name] for name in ("poses", "depths", "pixels", "host_pixels"))
        is_edge = graph["ii"] >= 0
        mask = jnp.broadcast_to(is_edge.reshape(-1, *[1] * (pixels.ndim - 2)), pixels.shape[:-1])
        keywords: Any = options | {key: member.get(key) for key in ("information", "measured_depths", "depth_sigma")}
        ii, jj, kk = graph["ii"], graph["jj"], graph.get("kk")
        cameras, seen = inputs.matrices(member["intrinsics"]), seen if seen is None else seen[kk]
        scene = assemble(_matrices(poses), cameras, depths, ii, jj, kk, seen, pixels, mask=mask, **keywords)
        scene = step(scene, fixed=fixed, point_damping=member["damping"], **numbers)
        return _vectors(scene.extrinsics, poses), scene.inverse_depths, scene.calibration

    if len(members["poses"]) == 1:  # XLA makes slower kernels for a batch of one
        members, graph = jax.tree.map(lambda x: x[0], (members, graph))
        return jax.tree.map(lambda x: x[None], one(members, graph))
    is_shared = len(graph["ii"]) == 1
    graph = jax.tree.map(lambda x: x[0], graph) if is_shared else graph
    return jax.vmap(one, (0, None if is_shared else 0))(members, graph)


_step_tensors = wrap(_step_batch)


def _checked_graph(batch: int, counts: dict[str, int], **indices: Tensor) -> dict[str, Tensor]:
    """With a batch axis, and -1 in `ii` and 0 in the others for padding."""
    edges = indices["ii"].shape[-1]
    for name, index in indices.items():
        inputs.shaped(name, index, (edges,), (batch, edges))
    graph = dict(zip(indices, torch.broadcast_tensors(*map(torch.atleast_2d, indices.values()))))
    is_edge = graph["ii"] != -1
    for name, index in graph.items():
        if (bad := is_edge & ((index < 0) | (index >= counts[name]))).any():
            raise ValueError(f"{name} holds {index[bad][0]}, outside 0 to {counts[name] - 1}")
    return {name: index if name == "ii" else index * is_edge for name, index in graph.items()}


def _per_depth(name: str, x: Tensor | float, like: Tensor, used: Tensor) -> Tensor:
    """From one number, or numbers for the `used` entries along the second axis of `like`, or for all of them."""
    x = torch.as_tensor(x, dtype=like.dtype, device=like.device)
    if x.numel() in (1, like.numel()):
        return x.reshape(like.shape) if x.numel() > 1 else x.reshape(()).expand(like.shape)
    shape = len(like), len(used), *like.shape[2:]
    if x.numel() != np.prod(shape):
        raise ValueError(f"{name} must be a number or have shape {list(shape)} or {list(like.shape)}")
    return torch.zeros_like(like).index_copy(1, used, x.reshape(shape))


def _step(
    step: Callable[..., DepthScene],
    members: dict[str, Tensor],
    graph: dict[str, Tensor],
    fixedp: int,
    numbers: dict[str, Any],
    fixed: Fixed,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Pads to standard sizes and cuts the results back."""
    poses, depths, intrinsics = members["poses"], members["depths"], members["intrinsics"]
    sizes: Any = {"frames": poses.shape[1], "edges": graph["ii"].shape[1]}
    sizes = standard_sizes(sizes | ({"patches": depths.shape[1]} if "kk" in graph else {}))
    sizes["patches"] = rounded_up(max(depths.shape[1], 2), _LEAST_PATCHES)
    axes = {"poses": "frames", "intrinsics": "frames", "pixels": "edges", "information": "edges"}
    per_depth = "patches" if "kk" in graph else "frames"

    def grown(name: str, x: Tensor | None) -> Tensor | None:
        if x is None or (name == "intrinsics" and x.ndim == 2):
            return x
        # Ones make a valid pose and a valid camera.
        return grown_to(x.to(poses.dtype), 1, [sizes[axes.get(name, per_depth)]], int(name in ("poses", "intrinsics")))

    members = {name: grown(name, x) for name, x in members.items()}
    graph = {name: grown_to(x.int(), 1, [sizes["edges"]], -(name == "ii")) for name, x in graph.items()}
    frames = np.arange(sizes["frames"])
    fixed = fixed.replace(poses=fixed.poses or (frames < fixedp) | (frames >= poses.shape[1]))
    results = _step_tensors(step, members, graph, fixed, numbers, **options)
    return tuple(new[:, : old.shape[1]] for new, old in zip(results, (poses, depths, intrinsics)))


def _measured(like: Tensor, used: Tensor, depths: Tensor | None, sigma: Tensor | float | None) -> dict[str, Tensor]:
    given = {"measured_depths": depths, "depth_sigma": sigma}
    return {name: _per_depth(name, x, like, used) for name, x in given.items() if x is not None}


def _check_cameras(poses: Tensor, intrinsics: Tensor) -> None:
    if not isinstance(poses, torch.Tensor):
        raise TypeError(f"poses must be a tensor, such as lietorch's poses.vec(), got {type(poses).__name__}")
    inputs.shaped("poses", poses, ("batch", "frames", 7))
    inputs.shaped("intrinsics", intrinsics, (*poses.shape[:2], 4), (len(poses), 4))


@torch.compiler.disable
def dpvo_ba(
    poses: Tensor,
    patches: Tensor,
    intrinsics: Tensor,
    targets: Tensor,
    weights: Tensor,
    lmbda: Tensor | float,
    ii: Tensor,
    jj: Tensor,
    kk: Tensor,
    bounds: Any,
    ep: float = 100.0,
    PRINT: bool = False,
    fixedp: int = 1,
    structure_only: bool = False,
    *,
    refine_focal: bool = False,
    measured_depths: Tensor | None = None,
    depth_sigma: Tensor | float | None = None,
) -> tuple[Tensor, ...]:
    """DPVO's `BA`: the poses and the patches after one step, and with `refine_focal` the intrinsics too.

    Args:
        poses: `[batch, frames, 7]`.
        patches: `[batch, patches, 3, size, size]`, the x, y and inverse depth of each pixel.
        intrinsics: fx, fy, cx and cy. `[batch, frames, 4]`, or `[batch, 4]` for one camera that all frames share.
        targets: `[batch, edges, 2]`, where the centre of patch `kk` of frame `ii` appears in frame `jj`.
        weights: `[batch, edges, 2]`.
        lmbda: A number, one for each patch that has an edge, or one for each patch.
        bounds: Left, top, right and bottom.
        PRINT: Has no effect.
        fixedp: How many of the first poses are held.
        measured_depths: `[batch, patches]`, or 0 where there is none. It needs `depth_sigma`, as in `DepthScene`.
    """
    _check_cameras(poses, intrinsics)
    batch, frames = poses.shape[:2]
    inputs.shaped("patches", patches, (batch, "patches", 3, "size", "size"))
    graph = _checked_graph(batch, {"ii": frames, "jj": frames, "kk": patches.shape[1]}, ii=ii, jj=jj, kk=kk)
    for name, x in {"targets": targets, "weights": weights}.items():
        inputs.shaped(name, x, (batch, ii.shape[-1], 2))

    # At run time DPVO passes buffers for thousands of frames, of which the edges use a few.
    is_edge = graph["ii"] >= 0
    frames = 1 + int(torch.cat([graph["ii"], graph["jj"]]).max()) if is_edge.any() else 1
    is_used = torch.bincount(graph["kk"][is_edge], minlength=patches.shape[1]) > 0
    used, graph["kk"] = is_used.nonzero()[:, 0], (is_used.cumsum(0) - 1).clamp(min=0)[graph["kk"]]
    centers = patches[..., patches.shape[-1] // 2, patches.shape[-1] // 2]
    per_patch = {"damping": _per_depth("lmbda", lmbda, centers[..., 2], used.to(centers.device))}
    per_patch |= _measured(centers[..., 2], used.to(centers.device), measured_depths, depth_sigma)
    per_patch |= {"depths": centers[..., 2], "host_pixels": centers[..., :2]}
    members = {name: x[:, used] for name, x in per_patch.items()} | {"pixels": targets, "information": weights}
    members["poses"] = poses[:, :frames]
    members["intrinsics"] = intrinsics[:, :frames] if intrinsics.ndim == 3 else intrinsics

    # The clamp comes below, where it reaches all pixels of all patches.
    numbers = {"damping": ep, "bounds": bounds, "limits": (-np.inf, np.inf)}
    numbers = {name: torch.as_tensor(x, dtype=poses.dtype) for name, x in numbers.items()}
    fixed = Fixed(poses=bool(structure_only))
    moved, depths, cameras = _step(dpvo_step, members, graph, fixedp, numbers, fixed, refine_focal=refine_focal)
    steps = (depths - members["depths"])[..., None, None].expand(-1, -1, *patches.shape[3:])
    depths = patches[:, :, 2].index_add(1, used.to(steps.device), steps.to(patches.dtype)).clamp(1e-3, 10)
    poses = poses if structure_only else torch.cat([moved, poses[:, frames:]], 1)
    results = poses, torch.cat([patches[:, :, :2], depths[:, :, None]], 2)
    return (*results, torch.cat([cameras, intrinsics[:, cameras.shape[1] :]], 1)) if refine_focal else results


def _droid(
    motion_only: bool,
    target: Tensor,
    weight: Tensor,
    eta: Tensor,
    poses: Tensor,
    disps: Tensor,
    intrinsics: Tensor,
    ii: Tensor,
    jj: Tensor,
    fixedp: int,
    rig: int,
    refine_focal: bool,
    *measured: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    if rig != 1:
        raise ValueError("rig must be 1; give a stereo pair as an edge from a frame to itself")
    _check_cameras(poses, intrinsics)
    batch, frames = poses.shape[:2]
    inputs.shaped("disps", disps, (batch, frames, "height", "width"))
    graph = _checked_graph(batch, {"ii": frames, "jj": frames}, ii=ii, jj=jj)
    for name, x in {"target": target, "weight": weight}.items():
        inputs.shaped(name, x, (batch, ii.shape[-1], *disps.shape[2:], 2))
    used = graph["ii"][graph["ii"] >= 0].unique().to(disps.device)
    members = {"poses": poses, "depths": disps, "intrinsics": intrinsics, "pixels": target, "information": weight}
    members |= {"host_pixels": None, "damping": _per_depth("eta", eta, disps, used)} | _measured(disps, used, *measured)
    baseline = _DROID_BASELINE if (graph["ii"] == graph["jj"]).any() else None
    options = {"refine_focal": refine_focal, "baseline": baseline}
    return _step(droid_step, members, graph, fixedp, {}, Fixed(points=motion_only), **options)


@torch.compiler.disable
def droid_ba(
    target: Tensor,
    weight: Tensor,
    eta: Tensor,
    poses: Tensor,
    disps: Tensor,
    intrinsics: Tensor,
    ii: Tensor,
    jj: Tensor,
    fixedp: int = 1,
    rig: int = 1,
    *,
    refine_focal: bool = False,
    measured_depths: Tensor | None = None,
    depth_sigma: Tensor | float | None = None,
) -> tuple[Tensor, ...]:
    """DROID-SLAM's `BA`: the poses and the inverse depths after one step, and with `refine_focal` the intrinsics too.

    Args:
        target: `[batch, edges, height, width, 2]`, where the pixels of frame `ii` appear in frame `jj`. An edge from a
            frame to itself leads to a right camera, 0.1 along x.
        weight: `[batch, edges, height, width, 2]`.
        eta: `[batch, hosts, height, width]`, for each frame in `ii`, in rising order. Or for every frame, or a number.
        poses: `[batch, frames, 7]`.
        disps: `[batch, frames, height, width]`.
        intrinsics: fx, fy, cx and cy. `[batch, frames, 4]`, or `[batch, 4]` for one camera that all frames share.
        fixedp: How many of the first poses are held.
        rig: Must be 1.
        measured_depths: Like `disps`, or 0 where there is none. It needs `depth_sigma`, as in `DepthScene`.
    """
    arguments = target, weight, eta, poses, disps, intrinsics, ii, jj, fixedp, rig
    return _droid(False, *arguments, refine_focal, measured_depths, depth_sigma)[: 2 + refine_focal]


@torch.compiler.disable
def droid_moba(
    target: Tensor,
    weight: Tensor,
    eta: Tensor | None,
    poses: Tensor,
    disps: Tensor,
    intrinsics: Tensor,
    ii: Tensor,
    jj: Tensor,
    fixedp: int = 1,
    rig: int = 1,
) -> Tensor:
    """DROID-SLAM's `MoBA`: the poses after one step with the depths held. See `droid_ba`. `eta` has no effect."""
    return _droid(True, target, weight, 0.0, poses, disps, intrinsics, ii, jj, fixedp, rig, False, None, None)[0]
