"""The steps of DPVO and DROID-SLAM in plain PyTorch, with Jacobians by hand. It shares no code with jaxba's layers."""

import torch

import jaxba


def _multiply(p, q):
    vector = p[..., 3:] * q[..., :3] + q[..., 3:] * p[..., :3] + torch.linalg.cross(p[..., :3], q[..., :3])
    return torch.cat([vector, p[..., 3:] * q[..., 3:] - (p[..., :3] * q[..., :3]).sum(-1, keepdim=True)], -1)


def _hat(v):
    x, y, z, o = *v.unbind(-1), torch.zeros_like(v[..., 0])
    return torch.stack([o, -z, y, z, o, -x, -y, x, o], -1).unflatten(-1, (3, 3))


def _rotations(q):
    q = q / q.norm(dim=-1, keepdim=True)
    skew = _hat(q[..., :3])
    return torch.eye(3, dtype=q.dtype) + 2 * q[..., 3, None, None] * skew + 2 * skew @ skew


def _retracted(poses, steps):
    """A step is a shift and then a turn, and its screw motion is applied on the left."""
    upper = torch.cat([_hat(steps[:, 3:]), steps[:, :3, None]], 2)
    motions = torch.linalg.matrix_exp(torch.nn.functional.pad(upper, (0, 0, 0, 1)))
    w = (1 + motions[:, :3, :3].diagonal(0, 1, 2).sum(1, keepdim=True)).sqrt() / 2
    turns = torch.cat([(motions - motions.mT)[:, (2, 0, 1), (1, 2, 0)] / (4 * w), w], 1)
    shifts = (motions[:, :3, :3] @ poses[:, :3, None])[..., 0] + motions[:, :3, 3]
    return torch.cat([shifts, _multiply(turns, poses[:, 3:] / poses[:, 3:].norm(dim=1, keepdim=True))], 1)


def _linearized(poses, intrinsics, ii, jj, x, y, d, stereo):
    """For pixels `[edges, n]`: where they land, which are in front, and the Jacobians for both poses and the depth."""
    rotations = _rotations(poses[:, 3:])
    turn = rotations[jj] @ rotations[ii].mT
    shift = poses[jj, :3] - (turn @ poses[ii, :3, None])[..., 0]
    if stereo:
        turn = torch.where((ii == jj)[:, None, None], torch.eye(3, dtype=d.dtype), turn)
        shift = torch.where((ii == jj)[:, None], d.new_tensor([-0.1, 0, 0]), shift)
    fx, fy, cx, cy = intrinsics[ii, :, None].unbind(1)
    points = (
        torch.stack([(x - cx) / fx, (y - cy) / fy, torch.ones_like(d)], -1) @ turn.mT + d[..., None] * shift[:, None]
    )
    valid = points[..., 2] > 0.2
    inverse = 1 / torch.where(valid, points[..., 2], 1)
    u, v, o, h = points[..., 0] * inverse, points[..., 1] * inverse, torch.zeros_like(d), d * inverse
    focal, center = intrinsics[jj, None, :2], intrinsics[jj, None, 2:]
    entries = [h, o, -u * h, -u * v, 1 + u * u, -v, o, h, -v * h, -1 - v * v, u * v, u]
    by_target = torch.stack(entries, -1).unflatten(-1, (2, 6)) * focal[..., None]
    adjoint = torch.cat([torch.cat([turn, _hat(shift) @ turn], 2), torch.cat([0 * turn, turn], 2)], 1)
    by_host = -(by_target.flatten(1, 2) @ adjoint).view_as(by_target)
    normalized = torch.stack([u, v], -1)
    by_depth = focal * inverse[..., None] * (shift[:, None, :2] - normalized * shift[:, None, 2:])
    return focal * normalized + center, valid, torch.cat([by_host, by_target], -1), by_depth


def _normal_equations(by_poses, by_depth, errors, weights, ii, jj, kk, frames, blocks):
    """An edge reads block `kk` of n depths."""
    ends = (6 * torch.stack([ii, jj], 1)[..., None] + torch.arange(6)).flatten(1)
    weighted, size, n = weights[..., None] * by_poses, 6 * frames, errors.shape[1]

    def summed(count, index, terms):
        return terms.new_zeros(count, *terms.shape[index.ndim :]).index_add(
            0, index.ravel(), terms.flatten(0, index.ndim - 1)
        )

    tall = weighted.flatten(1, 2).mT
    matrix = summed(size * size, size * ends[..., None] + ends[:, None], tall @ by_poses.flatten(1, 2)).view(size, size)
    pull = summed(size, ends, (tall @ errors.flatten(1)[..., None])[..., 0])
    coupling = summed(size * blocks, blocks * ends + kk[:, None], (weighted * by_depth[..., None]).sum(2).mT)
    curvature, depth_pull = (summed(blocks, kk, (weights * by_depth * x).sum(2)).ravel() for x in (by_depth, errors))
    return matrix, pull, coupling.view(size, blocks * n), curvature, depth_pull


def _solved(matrix, right):
    return torch.cholesky_solve(right[:, None], torch.linalg.cholesky(matrix))[:, 0]


def _moved(poses, steps, fixedp):
    return _retracted(poses, torch.nn.functional.pad(steps.view(-1, 6), (0, 0, fixedp, 0)))


def dpvo_ba(
    poses, patches, intrinsics, targets, weights, lmbda, ii, jj, kk, bounds, ep=100.0, fixedp=1, structure_only=False
):
    """For a batch of one in which every frame has an edge."""
    (poses,), (patches,), (intrinsics,), middle = poses, patches, intrinsics, patches.shape[-1] // 2
    x, y, d = patches[kk, :, middle, middle, None].unbind(1)
    landed, valid, by_poses, by_depth = _linearized(poses, intrinsics, ii, jj, x, y, d, False)
    errors, bounds = targets[0, :, None] - landed, d.new_tensor(bounds)
    valid = valid & (errors.norm(dim=-1) < 250) & ((landed > bounds[:2]) & (landed < bounds[2:])).all(-1)
    used, kk = kk.unique(return_inverse=True)
    weights = weights[0, :, None] * valid[..., None]
    a, v, e, c, w = _normal_equations(by_poses, by_depth, errors, weights, ii, jj, kk, len(poses), len(used))
    free, q = slice(6 * fixedp, None), 1 / (c + torch.as_tensor(lmbda, dtype=c.dtype).ravel())
    if not structure_only:
        a, v, e = a[free, free], v[free], e[free]
        reduced = a - (e * q) @ e.T
        steps = _solved(reduced + torch.diag(ep + 1e-4 * reduced.diagonal()), v - e @ (q * w))
        poses, w = _moved(poses, steps, fixedp), w - steps @ e
    depths = patches[:, 2] + d.new_zeros(len(patches)).index_add(0, used, q * w)[:, None, None]
    return poses[None], torch.cat([patches[:, :2], depths.clamp(1e-3, 10)[:, None]], 1)[None]


def _droid_equations(target, weight, poses, disps, intrinsics, ii, jj, fixedp):
    y, x = torch.meshgrid(*map(torch.arange, disps.shape[2:]), indexing="ij")
    pixels = x.ravel()[None], y.ravel()[None], disps[0, ii].flatten(1)
    landed, valid, by_poses, by_depth = _linearized(poses[0], intrinsics[0], ii, jj, *pixels, True)
    errors, weights = target[0].flatten(1, 2) - landed, 0.001 * weight[0].flatten(1, 2) * valid[..., None]
    (used, kk), free = ii.unique(return_inverse=True), slice(6 * fixedp, None)
    a, v, e, c, w = _normal_equations(by_poses, by_depth, errors, weights, ii, jj, kk, poses.shape[1], len(used))
    return a[free, free], v[free], e[free], c, w, used


def droid_ba(target, weight, eta, poses, disps, intrinsics, ii, jj, fixedp=1):
    """For a batch of one."""
    a, v, e, c, w, used = _droid_equations(target, weight, poses, disps, intrinsics, ii, jj, fixedp)
    q = 1 / (c + eta.ravel() + 1e-7)
    steps = _solved(a + torch.diag(0.1 + 1e-4 * a.diagonal()) - (e * q) @ e.T, v - e @ (q * w))
    disps = disps[0].index_add(0, used, (q * (w - steps @ e)).view(-1, *disps.shape[2:]))
    return _moved(poses[0], steps, fixedp)[None], torch.where(disps > 10, 0, disps).clamp(min=0)[None]


def droid_moba(target, weight, eta, poses, disps, intrinsics, ii, jj, fixedp=1):
    a, v, *_ = _droid_equations(target, weight, poses, disps, intrinsics, ii, jj, fixedp)
    diagonals = torch.eye(6, dtype=a.dtype).repeat(len(a) // 6, len(a) // 6)
    return _moved(poses[0], _solved(a + (0.1 + 1e-4 * a) * diagonals, v), fixedp)[None]


def _cameras(scene):
    quaternions = jaxba.so3.to_quaternion(scene.extrinsics[..., :3])[:, (1, 2, 3, 0)]
    poses = torch.cat([torch.tensor(scene.extrinsics[..., 3]), torch.tensor(quaternions)], 1)
    return {"poses": poses, "intrinsics": torch.tensor(scene.calibration).repeat(len(poses), 1)}


def _arguments(arrays, indices, dtype):
    tensors = {name: torch.as_tensor(x).to(dtype)[None].clone().requires_grad_() for name, x in arrays.items()}
    return tensors | {name: torch.tensor(x).long() for name, x in indices.items()}


def dpvo_arguments(frames=15, per_frame=80, dtype=torch.float32, seed=0):
    scene, random = jaxba.synthetic.patches(frames, per_frame, seed=seed)[0], torch.Generator().manual_seed(seed)
    centers = torch.zeros(len(scene.inverse_depths), 3, dtype=torch.float64)
    centers[scene.patch_index, :2], centers[:, 2] = torch.tensor(scene.host_pixels), torch.tensor(scene.inverse_depths)
    y, x = torch.meshgrid([torch.arange(-1, 2)] * 2, indexing="ij")
    arrays = _cameras(scene) | {"patches": centers[..., None, None] + torch.stack([x, y, 0 * x])}
    arrays |= {"targets": scene.pixels, "weights": torch.rand(scene.pixels.shape, generator=random)}
    indices = {"ii": scene.hosts, "jj": scene.targets, "kk": scene.patch_index}
    return _arguments(arrays, indices, dtype) | {"lmbda": 1e-4, "bounds": [-64, -64, 224, 184], "ep": 10.0}


def droid_arguments(frames=7, size=(48, 64), edges=24, dtype=torch.float32, seed=0):
    scene = jaxba.synthetic.depth_maps(frames, size, edges=edges, seed=seed)[0]
    random = torch.Generator().manual_seed(seed)
    arrays = _cameras(scene) | {"disps": scene.inverse_depths, "target": scene.pixels}
    arrays["weight"] = torch.rand(scene.pixels.shape, generator=random)
    arrays["eta"] = 0.01 * torch.rand(len(set(scene.hosts)), *size, generator=random)
    return _arguments(arrays, {"ii": scene.hosts, "jj": scene.targets}, dtype) | {"fixedp": 2}
