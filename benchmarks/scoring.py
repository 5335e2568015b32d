"""Costs in float64 NumPy, sharing no code with the solver."""

import numpy as np


def _views(extrinsics, calibration, points, scene):
    """Squared errors and depths, a chunk at a time. Calibrations are (f, f, cx, cy, k1, k2) by image."""
    extrinsics, calibration, points = map(np.float64, (extrinsics, calibration, points))
    for start in range(0, len(scene.pixels), 2**16):
        images, indices, pixels = (
            x[start : start + 2**16] for x in (scene.image_index, scene.point_index, scene.pixels)
        )
        pose, camera = extrinsics[images], calibration[images]
        local = np.einsum("kij,kj->ki", pose[:, :, :3], points[indices]) + pose[:, :, 3]
        xy = local[:, :2] / local[:, 2:]
        r2 = (xy**2).sum(1, keepdims=True)
        projected = camera[:, :1] * (1 + camera[:, 4:5] * r2 + camera[:, 5:6] * r2**2) * xy + camera[:, 2:4]
        yield ((projected - pixels) ** 2).sum(1), local[:, 2]


def _cost(views, huber):
    """1/2 sum |r|^2, or with Huber's loss at one pixel."""
    return sum(float(np.where(huber & (s > 1), 2 * np.sqrt(s) - 1, s).sum() / 2) for s, _ in views)


def scene_cost(scene, huber=False):
    return _cost(_views(scene.extrinsics, scene.calibration, scene.points, scene), huber)


def _bal_views(parameters, scene):
    cameras, points = np.split(parameters, [9 * len(scene.extrinsics)])
    cameras = cameras.reshape(-1, 9)
    angle = np.linalg.norm(cameras[:, :3], axis=1)[:, None, None]
    cross = np.cross(np.eye(3), cameras[:, None, :3])
    rotation = np.eye(3) + np.sinc(angle / np.pi) * cross + np.sinc(angle / 2 / np.pi) ** 2 / 2 * cross @ cross
    extrinsics = np.diag([1, -1, -1]) @ np.concatenate([rotation, cameras[:, 3:6, None]], 2)
    return _views(extrinsics, cameras[:, [6, 6, 0, 0, 7, 8]] * [1, 1, 0, 0, 1, 1], points.reshape(-1, 3), scene)


def bal_cost(parameters, scene, huber=False):
    """The cost of BAL's flat cameras and points on the observations of `scene`."""
    return _cost(_bal_views(parameters, scene), huber)


def bal_behind(parameters, scene):
    """How many of those observations are behind their camera."""
    return sum(int((depths <= 0).sum()) for _, depths in _bal_views(parameters, scene))


def pose_distance(extrinsics, others):
    """The root mean square distance between two sets of camera centres, after the best similarity."""
    a, b = (-np.einsum("nji,nj->ni", x[:, :, :3], x[:, :, 3]) for x in map(np.float64, (extrinsics, others)))
    a, b = a - a.mean(0), b - b.mean(0)
    u, singular, vt = np.linalg.svd(b.T @ a)
    signs = np.array([1, 1, np.linalg.det(u @ vt)])
    moved = a @ (u * signs @ vt).T * (singular @ signs) / max((a**2).sum(), 1e-300)
    return float(np.sqrt(((moved - b) ** 2).sum(1).mean()))
