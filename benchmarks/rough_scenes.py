"""Spoils a real reconstruction as a feed-forward network would, and scores poses. Nothing here calls the solver."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation


class Prediction(NamedTuple):
    extrinsics: np.ndarray  # [images, 3, 4]
    intrinsics: np.ndarray  # [images, 3, 3]
    tracks: np.ndarray  # [images, points, 2]
    visible: np.ndarray  # [images, points], like the next two
    depths: np.ndarray  # 3% noise, and a scale and a shift of their own in each image
    inliers: np.ndarray
    true_intrinsics: np.ndarray
    true_points: np.ndarray


def predicted(real, seed, most_points=4096, wrong_share=0.33):
    """Poses 3 degrees and 3% of the depth off, focal lengths up to 10% off, and a quarter of the observations wrong."""
    rng, poses, images = np.random.default_rng(seed), real.extrinsics, len(real.extrinsics)
    tracks, visible = np.zeros((images, len(real.points), 2)), np.zeros((images, len(real.points)), bool)
    tracks[real.image_index, real.point_index], visible[real.image_index, real.point_index] = real.pixels, True
    kept = rng.permutation(np.flatnonzero(visible.sum(0) >= 3))[:most_points]
    tracks, visible, points = tracks[:, kept], visible[:, kept], real.points[kept]
    depths = poses[:, 2, :3] @ points.T + poses[:, 2, 3:]
    depth = np.median(depths[visible])
    cameras = real.intrinsics.reshape(-1, 3, 3)[real.camera_index]
    cameras[:, 1, 1] = cameras[:, 0, 0]

    # A track is right in the image where it began. Elsewhere it may slip by 10 to 100 pixels, or land anywhere.
    wrong = visible & (rng.random(visible.shape) < wrong_share)
    wrong[np.argmax(visible * rng.random(visible.shape), 0), np.arange(len(kept))] = False
    slip = np.exp(2j * np.pi * rng.random(visible.shape)) * rng.uniform(10, 100, visible.shape)
    anywhere = rng.random(tracks.shape) * 2 * cameras[:, None, :2, 2]
    astray = np.where(rng.random((*visible.shape, 1)) < 0.5, tracks + np.stack([slip.real, slip.imag], -1), anywhere)

    rotations = Rotation.from_rotvec(rng.normal(0, np.radians(3) / 3**0.5, (images, 3))).as_matrix() @ poses[..., :3]
    centers = -poses[..., :3].mT @ poses[..., 3:] + rng.normal(0, 0.03 * depth / 3**0.5, (images, 3, 1))
    intrinsics = cameras.copy()
    intrinsics[:, [0, 1], [0, 1]] *= rng.uniform(0.9, 1.1, (images, 1))

    # A wrong observation reads the depth of another point of its image.
    others = np.array([rng.choice(row[seen], len(row)) if seen.any() else row for row, seen in zip(depths, visible)])
    depths = np.where(wrong, others, depths) * rng.normal(1, 0.03, depths.shape)
    depths = np.exp(rng.uniform(-1, 1, (images, 1))) * (depths + depth * rng.uniform(-0.2, 0.2, (images, 1)))
    start = np.concatenate([rotations, -rotations @ centers], 2), intrinsics
    return Prediction(
        *start, np.where(wrong[..., None], astray, tracks), visible, depths, visible & ~wrong, cameras, points
    )


def pose_auc(extrinsics, truth, degrees=5):
    """The area under the curve of the errors of all pairs of poses, out of 100, as in the Image Matching Challenge."""
    first, second = np.triu_indices(len(truth), 1)

    def relative(poses):
        rotations = poses[second, :, :3] @ poses[first, :, :3].mT
        offsets = poses[second, :, 3] - (rotations @ poses[first, :, 3:])[..., 0]
        return rotations, offsets / np.linalg.norm(offsets, axis=1, keepdims=True)

    (a, s), (b, t) = relative(np.asarray(extrinsics, float)), relative(truth)
    errors = np.maximum(Rotation.from_matrix(a @ b.mT).magnitude(), np.arccos(np.clip((s * t).sum(1), -1, 1)))
    return 100 * np.clip(1 - np.degrees(errors) / degrees, 0, 1).mean()
