"""Feature-metric refinement on rendered images: python -m benchmarks.feature_metric"""

import time

import jax
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import jaxba


def rendered(seed, images=6, points=300, size=(160, 120), noise=1.0):
    """The corner of a textured room: colour images, a scene whose keypoints are `noise` pixels off, and true poses."""
    rng, (width, height) = np.random.default_rng(seed), size
    intrinsics = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1.0]])
    walls = np.array([[0.6, 0, 0.8], [-0.6, 0, 0.8], [0, 0.8, 0.6]])  # wall . x = 3
    centers = rng.uniform(-0.5, 0.5, (images, 3))
    turns = np.c_[-centers[:, 1], centers[:, 0], np.zeros(images)] / 3.5 + rng.normal(0, 0.02, (images, 3))
    rotations = Rotation.from_rotvec(turns).as_matrix()
    poses = np.concatenate([rotations, -rotations @ centers[..., None]], 2)

    def hit(image, pixels):
        rays = np.concatenate([pixels, np.ones_like(pixels[..., :1])], -1) @ np.linalg.inv(intrinsics).T
        rays = rays @ rotations[image]
        return centers[image] + rays / (rays @ walls.T / (3 - walls @ centers[image])).max(-1, keepdims=True)

    waves, phases, colors = rng.normal(0, width / 18, (3, 60)), rng.uniform(0, 7, 60), rng.normal(0, 0.1, (60, 3))
    grid = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) + 0.5
    photos = np.array([np.sin(hit(i, grid) @ waves + phases) @ colors for i in range(images)])
    photos += rng.normal(0, 0.01, photos.shape)

    cloud = hit(0, rng.uniform(0.1, 0.9, (points, 2)) * size)
    seen = (cloud @ rotations.mT + poses[:, None, :, 3]) @ intrinsics.T
    tracks = seen[..., :2] / seen[..., 2:] + rng.normal(0, noise, (images, points, 2))
    image, point = np.nonzero(((tracks > 6) & (tracks < np.array(size) - 6)).all(2))
    return photos, jaxba.Scene.from_observations(poses, intrinsics, cloud, image, point, tracks[image, point]), poses


def described(photos):
    """Twelve channels: the colours, slightly blurred, at the corners of a square two pixels wide."""
    blurred = ndimage.gaussian_filter(photos, (0, 0.7, 0.7, 0))
    return np.concatenate([np.roll(blurred, (y, x), (1, 2)) for y in (-1, 1) for x in (-1, 1)], -1)


def degrees_off(scene, poses):
    return float(np.degrees(np.mean(jaxba.metrics.relative_errors(scene.extrinsics, poses).rotation)))


def main():
    options = {"fixed": jaxba.Fixed(intrinsics=True), "loss": jaxba.Cauchy(0.25)}
    print("| Observations | Keypoints | Features | Plain call | Gradient of the maps |")
    for sizes in ((6, 300, (160, 120)), (20, 2000, (640, 480))):
        errors = []
        for seed in range(3):
            photos, scene, poses = rendered(seed, *sizes)
            scene, maps = jaxba.solve(scene, fixed=options["fixed"]).solution, np.float32(described(photos))

            def refined(maps, scene=scene):
                return jaxba.solve(jaxba.FeatureScene.from_maps(scene, maps), **options).solution.scene

            errors.append([degrees_off(x, poses) for x in (scene, refined(maps))])
        seconds = []
        for call in (refined, jax.jit(jax.grad(lambda maps: refined(maps).extrinsics[1, 0, 1]))):
            for _ in range(2):
                began = time.perf_counter()
                jax.block_until_ready(call(maps))
            seconds.append(time.perf_counter() - began)
        cells = [f"{x:.3f}°" for x in np.mean(errors, 0)] + [f"{1e3 * x:.0f} ms" for x in seconds]
        print(f"| {len(scene.pixels):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
