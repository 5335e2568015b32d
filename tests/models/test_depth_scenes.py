import dataclasses

import jax
import numpy as np
import pytest

import jaxba
from jaxba import DepthScene, se3, synthetic


def shrunk(scene, factor=0.8):
    poses = se3.from_parts(scene.extrinsics[..., :3], factor * scene.extrinsics[..., 3])
    return dataclasses.replace(scene, extrinsics=poses, inverse_depths=scene.inverse_depths / factor)


def flow(truth, cameras, hosts, targets, baseline):
    """By way of points in the world, which shares nothing with the scene's own residual."""
    y, x = np.indices(truth.inverse_depths.shape[1:])
    pixels = []
    for i, j in zip(hosts, targets):
        local = np.stack([x, y, 1 + 0 * x], -1) @ np.linalg.inv(cameras[i]).T / truth.inverse_depths[i, ..., None]
        world = (local - truth.extrinsics[i, :, 3]) @ truth.extrinsics[i, :, :3]
        seen = (
            world @ truth.extrinsics[j, :, :3].T + truth.extrinsics[j, :, 3] - [baseline * (i == j), 0, 0]
        ) @ cameras[j].T
        pixels.append(seen[..., :2] / seen[..., 2:])
    return np.array(pixels)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["stereo", "sensor"])
def test_the_true_scale_is_found_with_a_camera_for_each_frame(source):
    start, truth = synthetic.depth_maps(4, (6, 8), edges=10)
    cameras = np.array([truth.intrinsics * [[f], [f], [1]] for f in (1, 1.1, 0.9, 1.2)])
    hosts, targets = (np.r_[x, [0, 2] * (source == "stereo")].astype(int) for x in (truth.hosts, truth.targets))
    sensed = np.where(np.arange(8) < 3, 1 / truth.inverse_depths, np.nan)
    options = {"baseline": 0.3} if source == "stereo" else {"measured_depths": sensed, "depth_sigma": 0.1}
    start, pixels = shrunk(start), flow(truth, cameras, hosts, targets, 0.3)
    scene = DepthScene.from_depth_maps(
        start.extrinsics, cameras, start.inverse_depths, hosts, targets, pixels, **options
    )
    solution = jaxba.solve(scene).solution
    assert np.allclose(solution.inverse_depths, truth.inverse_depths, rtol=1e-3)
    assert abs(solution.residuals()).max() < 1e-3 and solution.intrinsics.shape == (4, 3, 3)


def test_a_stereo_edge_needs_a_baseline():
    scene = synthetic.depth_maps(2, (2, 2))[0]

    def make(targets):
        return DepthScene.from_depth_maps(
            scene.extrinsics, scene.intrinsics, scene.inverse_depths, [0, 1], targets, scene.pixels
        )

    with pytest.raises(ValueError, match="edge 1 joins a frame to itself"):
        make([1, 1])
    residuals = jax.jit(lambda targets: make(targets).residuals())
    assert np.isnan(residuals(np.array([1, 1]))).all() and np.isfinite(residuals(np.array([1, 0]))).all()


@pytest.mark.parametrize("scene", [synthetic.depth_maps(4, (6, 8), noise=0)[1], synthetic.patches(4, 9, noise=0)[1]])
def test_saving(scene, tmp_path):
    pycolmap = pytest.importorskip("pycolmap")
    depths = scene.inverse_depths.copy()
    depths.flat[5] = 0
    for name in ("model/", "cloud.ply", "path.tum"):
        jaxba.save(dataclasses.replace(scene, inverse_depths=depths), f"{tmp_path}/{name}")
    model = pycolmap.Reconstruction(tmp_path / "model")
    model.update_point_3d_errors()
    assert model.num_points3D() == depths.size - 1 and model.compute_mean_track_length() == 4
    assert model.compute_mean_reprojection_error() < 1e-6
    assert f"element vertex {depths.size - 1}\n".encode() in (tmp_path / "cloud.ply").read_bytes()
    assert np.allclose(np.loadtxt(tmp_path / "path.tum")[:, 1:4], se3.center(scene.extrinsics))
