"""Generated scenes with ground truth. Each function returns `(start, truth)`: the same noisy pixels, with perturbed
and with true poses, cameras and points."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array
from jaxba.geometry import se3, so3
from jaxba.geometry.cameras import CameraModel, camera_model
from jaxba.models import inputs
from jaxba.models.depth.scene import DepthScene
from jaxba.models.inertial.factor import Inertial
from jaxba.models.inertial.preintegration import preintegrate
from jaxba.models.inertial.streams import Readings
from jaxba.models.scene.scene import Scene

# About those of the sensor in the EuRoC data set.
FLIGHT_NOISE = {"gyroscope_noise": 2e-4, "accelerometer_noise": 2e-3}
FLIGHT_WALK = {"gyroscope_walk": 2e-5, "accelerometer_walk": 3e-3}


def collection(
    images: int = 30, points: int = 3000, *, track_length: float = 4.5, seed: int = 0, **options: Any
) -> tuple[Scene, Scene]:
    """Photos of a landmark from all around it. Most tracks are short, a few are very long, and some images are popular.

    Args:
        track_length: About the mean number of images that see a point.
        **options: As for `observe`.
    """
    rng = np.random.default_rng(seed)
    bearings = np.sort(rng.uniform(0, 2 * np.pi, images))
    centers = np.stack([np.sin(bearings), rng.normal(0, 0.1, images), -np.cos(bearings)], 1)
    centers *= rng.uniform(8, 16, (images, 1))
    lengths = np.minimum(2 + rng.negative_binomial(0.4, 0.4 / (0.4 + max(track_length - 2, 0)), points), images)

    # A track's images are neighbours around the circle, more or less, drawn in proportion to their popularity.
    popularity = np.cumsum(rng.lognormal(0, 0.8, images))
    point_index = np.repeat(np.arange(points), lengths)
    places = rng.uniform(size=points)[point_index] + rng.normal(0, 0.12, len(point_index))
    image_index = np.searchsorted(popularity, places % 1 * popularity[-1]).clip(0, images - 1)
    first = np.cumsum(lengths) - lengths
    second = first + min(1, images - 1)
    image_index[second] = (image_index[second] + (image_index[second] == image_index[first])) % images
    point_index, image_index = np.divmod(np.unique(point_index * images + image_index), images)

    poses = _look_at(centers, rng.normal(0, 0.5, (images, 3)))
    return observe(poses, rng.uniform(-2.5, 2.5, (points, 3)), image_index, point_index, seed=seed, **options)


def sequence(
    images: int = 200, points: int = 10000, *, track_length: int = 4, seed: int = 0, **options: Any
) -> tuple[Scene, Scene]:
    """Video from a camera that travels sideways along a winding path, one unit a frame.

    Args:
        track_length: How many consecutive images see each point.
        **options: As for `observe`.
    """
    rng = np.random.default_rng(seed)
    time = np.arange(images, dtype=float)
    centers = np.stack([time, 0.5 * np.sin(time / 3), 2 * np.sin(time / 11)], 1)
    gaze = np.stack([2 * np.sin(time / 5), 1.5 * np.cos(time / 4), np.full(images, 10.0)], 1)
    poses = _look_at(centers, centers + gaze)
    length = min(track_length, images)
    return _along(poses, np.arange(points) * (images - length + 1) // points, length, rng, seed=seed, **options)


def loop(
    images: int = 120, points: int = 6000, *, track_length: int = 5, seed: int = 0, **options: Any
) -> tuple[Scene, Scene]:
    """Video from a camera that goes once around a ring, looking outwards, until it sees its first points again.

    The arguments are those of `sequence`.
    """
    rng = np.random.default_rng(seed)
    bearings = 2 * np.pi * np.arange(images) / images
    outwards = np.stack([np.sin(bearings), 0.1 * np.sin(7 * bearings), np.cos(bearings)], 1)
    centers = outwards * images / (2 * np.pi) * (1, 0.3, 1)
    poses, first = _look_at(centers, centers + outwards), np.arange(points) * images // points
    return _along(poses, first, track_length, rng, seed=seed, **options)


def _along(
    poses: Float[Array, "images 3 4"], first: Int[Array, "points"], length: int, rng: Any, **options: Any
) -> tuple[Scene, Scene]:
    """Points that `length` consecutive images see, from `first` on."""
    points = len(first)
    rays = np.column_stack([rng.uniform(-0.35, 0.35, (points, 2)), np.ones(points)])
    local = rays * rng.uniform(1.5, 4, (points, 1)) * max(length, 4)
    world = se3.apply(se3.inverse(poses)[(first + length // 2) % len(poses)], local)
    image_index = (first[:, None] + np.arange(length)).ravel() % len(poses)
    return observe(poses, world, image_index, np.repeat(np.arange(points), length), **options)


def _look_at(centers: Float[Array, "images 3"], targets: Float[Array, "images 3"]) -> Float[Array, "images 3 4"]:
    forward = targets - centers
    right = np.cross((0, 1, 0), forward)
    axes = np.stack([right, np.cross(forward, right), forward], 1)
    return se3.from_center(axes / np.linalg.norm(axes, axis=2, keepdims=True), centers)


def observe(
    extrinsics: Float[Array, "images 3 4"],
    points: Float[Array, "points 3"],
    image_index: Int[Array, "observations"],
    point_index: Int[Array, "observations"],
    *,
    model: str | CameraModel = "RADIAL",
    shared_camera: bool = False,
    noise: float = 0.5,
    outliers: float = 0.0,
    perturbation: float = 1.0,
    seed: int = 0,
) -> tuple[Scene, Scene]:
    """Gives cameras and noisy pixels to a true geometry, and perturbs it.

    Args:
        noise: The standard deviation of each pixel coordinate.
        outliers: The share of observations that are moved by 20 to 200 pixels.
        perturbation: Scales the error of the start. At 1, it is about 10 pixels.
    """
    rng, model = np.random.default_rng([seed, 1]), camera_model(model)
    count, cameras = len(image_index), () if shared_camera else (len(extrinsics),)
    focal = rng.uniform(600, 1200, (*cameras, 1))
    intrinsics = inputs.matrices(np.concatenate([focal, focal, np.broadcast_to((640, 480), (*cameras, 2))], -1), model)
    distortion = rng.normal(0, 0.02, (*cameras, len(model.distortion))) / np.arange(1, len(model.distortion) + 1) ** 2
    arrays = extrinsics, intrinsics, points, image_index, point_index, np.zeros((count, 2))
    truth = Scene.from_observations(*arrays, model=model, distortion=distortion, image_size=(1280, 960))
    pixels = truth.residuals() + rng.normal(0, noise, (count, 2))
    wrong = rng.permutation(count)[: round(outliers * count)]
    angles = rng.uniform(0, 2 * np.pi, len(wrong))
    pixels[wrong] += rng.uniform(20, 200, (len(wrong), 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    truth = truth.replace(pixels=pixels)

    step = perturbation * 0.004 * np.array([1, 1, 1, *[np.median(truth.depths())] * 3])
    intrinsics = intrinsics.copy()
    intrinsics[..., (0, 1), (0, 1)] *= np.exp(rng.normal(0, 0.01 * perturbation, (*cameras, 1)))
    start = truth.replace(
        extrinsics=se3.retract(extrinsics, rng.normal(0, step, (len(extrinsics), 6))),
        intrinsics=intrinsics,
        points=points + rng.normal(0, step[3], points.shape),
        distortion=distortion * max(0, 1 - perturbation),
    )
    return start, truth


def tracks(images: int = 8, points: int = 256, *, seed: int = 0, **options: Any) -> tuple[Scene, Scene]:
    """Dense tracks, as a network predicts them: cameras on an arc, each of which sees every point.

    Args:
        **options: As for `observe`, but the default model is PINHOLE.
    """
    rng = np.random.default_rng(seed)
    bearings = np.linspace(-0.6, 0.6, images)
    centers = np.stack([np.sin(bearings), rng.normal(0, 0.15, images), -np.cos(bearings)], 1)
    poses = _look_at(centers * rng.uniform(7, 10, (images, 1)), rng.normal(0, 0.5, (images, 3)))
    image_index, point_index = np.indices((images, points)).reshape(2, -1)
    options.setdefault("model", "PINHOLE")
    scenes = observe(poses, rng.uniform(-2.5, 2.5, (points, 3)), image_index, point_index, seed=seed, **options)
    start, truth = (x.replace(image_index=None, pixels=x.pixels.reshape(images, points, 2)) for x in scenes)
    return start, truth


def flight(
    frames: int = 40, points: int = 200, *, vigor: float = 1.0, noise: float = 0.5, seed: int = 0
) -> tuple[Scene, Scene, Readings]:
    """A camera and an IMU that sway along a wall, with 5 frames and 200 readings a second. The readings come third.

    The start has no velocities and no biases. The densities are those of `FLIGHT_NOISE` and `FLIGHT_WALK`.

    Args:
        vigor: Scales the swaying. At 0, the flight is a steady cruise.
        noise: The standard deviation of each pixel coordinate.
    """
    rng, samples, dt, gravity = np.random.default_rng(seed), 40, 0.005, np.array([0, 0, -9.81])
    times = dt * np.arange((frames - 1) * samples + 1)[:, None]
    rates, phases = rng.uniform(1, 2.5, 6), rng.uniform(0, 2 * np.pi, 6)
    sway = vigor * np.repeat([0.2, 0.5], 3) * np.sin(rates * times + phases)
    # The sensor looks along y. Its path follows from its readings exactly, since each holds until the next.
    axes = so3.exp(sway[:, :3]) @ so3.exp(np.array([-np.pi / 2, 0, 0]))
    velocities = (0.5, 0, 0) + vigor * 0.5 * rates[3:] * np.cos(rates[3:] * times + phases[3:])
    positions = np.cumsum(np.r_[np.zeros((1, 3)), dt * (velocities[1:] + velocities[:-1]) / 2], 0)
    forces = so3.apply(axes[:-1].mT, np.diff(velocities, axis=0) / dt - gravity)
    exact = np.c_[so3.log(axes[:-1].mT @ axes[1:]) / dt, forces].reshape(frames - 1, samples, 6)
    walk, white = (np.repeat(list(x.values()), 3) for x in (FLIGHT_WALK, FLIGHT_NOISE))
    biases = rng.normal(0, np.repeat([0.01, 0.1], 3)) + rng.normal(0, walk * (samples * dt) ** 0.5, (frames, 6)).cumsum(
        0
    )
    measured = exact + biases[:-1, None] + rng.normal(0, white / dt**0.5, exact.shape)
    readings = Readings(measured[..., :3], measured[..., 3:], np.full(exact.shape[:2], dt))

    cam_from_imu = se3.from_parts(so3.exp(rng.normal(0, 0.05, 3)), rng.normal(0, 0.05, 3))
    poses = se3.compose(cam_from_imu[None], se3.from_center(axes[::samples].mT, positions[::samples]))
    cloud = rng.uniform((-3, 4, -2), (positions[-1, 0] + 3, 8, 2), (points, 3))
    local = se3.apply(poses[:, None], cloud[None])
    visible = (abs(local[..., :2]) < 0.5 * local[..., 2:]).all(2)
    kept = visible.sum(0) >= 4
    options = {"model": "PINHOLE", "shared_camera": True, "noise": noise, "seed": seed}
    start, truth = observe(poses, cloud[kept], *np.nonzero(visible[:, kept]), **options)  # type: ignore[arg-type,misc]
    imu = Inertial.of(preintegrate(*readings, **FLIGHT_NOISE), **FLIGHT_WALK, cam_from_imu=cam_from_imu)  # type: ignore[arg-type]
    truth = truth.replace(imu=dataclasses.replace(imu, velocities=velocities[::samples], biases=biases))
    return start.replace(imu=imu, intrinsics=truth.intrinsics), truth, readings


def depth_maps(
    frames: int = 7, size: tuple[int, int] = (48, 64), *, edges: int = 24, noise: float = 0.2, seed: int = 0
) -> tuple[DepthScene, DepthScene]:
    """Inverse depth maps of `size` (height, width), with optical flow along the `edges` shortest ordered frame pairs.

    The first two poses start at the truth, so that they can be fixed.
    """
    rng = np.random.default_rng(seed)
    height, width = size
    centers = np.arange(frames)[:, None] * (0.25, 0, 0.05) + rng.normal(0, 0.08, (frames, 3))
    poses = se3.from_center(so3.exp(rng.normal(0, 0.05, (frames, 3))), centers)
    intrinsics = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1.0]])
    pairs = sorted(itertools.permutations(range(frames), 2), key=lambda pair: abs(pair[0] - pair[1]))[:edges]
    graph = np.transpose(pairs)
    inverse_depths, flow = 1 / rng.uniform(2, 6, (frames, *size)), np.zeros((len(pairs), *size, 2))
    exact = DepthScene.from_depth_maps(poses, intrinsics, inverse_depths, graph[0], graph[1], flow).residuals()
    pixels = np.asarray(exact, float) + rng.normal(0, noise, flow.shape)

    steps = rng.normal(0, 0.01, (frames, 6)) * (np.arange(frames) >= 2)[:, None]
    guesses = inverse_depths * np.exp(rng.normal(0, 0.1, inverse_depths.shape))
    start = DepthScene.from_depth_maps(se3.retract(poses, steps), intrinsics, guesses, graph[0], graph[1], pixels)
    return start, DepthScene.from_depth_maps(poses, intrinsics, inverse_depths, graph[0], graph[1], pixels)


def patches(
    frames: int = 15, per_frame: int = 80, *, noise: float = 0.2, seed: int = 0
) -> tuple[DepthScene, DepthScene]:
    """Patches at random pixels of 160x120 images, each with an edge to every frame, as DPVO trains on."""
    rng, count = np.random.default_rng(seed), frames * per_frame
    poses = [x.extrinsics for x in depth_maps(frames, (1, 1), seed=seed)]
    intrinsics, hosts = np.array([[120, 0, 80], [0, 120, 60], [0, 0, 1.0]]), np.arange(count) // per_frame
    patch_index, targets = np.indices((count, frames)).reshape(2, -1)
    graph = hosts, rng.uniform(0, (160, 120), (count, 2)), patch_index, targets
    inverse_depths, pixels = 1 / rng.uniform(2, 6, count), np.zeros((count * frames, 2))
    pixels = DepthScene.from_patches(poses[1], intrinsics, inverse_depths, *graph, pixels).residuals()
    pixels += rng.normal(0, noise, pixels.shape)
    guesses = inverse_depths * np.exp(rng.normal(0, 0.1, count))
    start = DepthScene.from_patches(poses[0], intrinsics, guesses, *graph, pixels)
    return start, DepthScene.from_patches(poses[1], intrinsics, inverse_depths, *graph, pixels)
