"""Visual-inertial solves and windows against GTSAM, on the data that it ships: python -m benchmarks.inertial"""

import argparse
import time

import numpy as np

import jaxba
from benchmarks import inertial_data, inertial_peers
from benchmarks.timing import in_turns
from jaxba import se3, so3

SCALE, GPS_SIGMA, WINDOW = 2.0, 0.25, 10
OPTIONS = {"loss": jaxba.Cauchy(SCALE), "fixed": jaxba.Fixed(intrinsics=True)}


def smoothed(recording, **options):
    """The estimate and the seconds for each frame."""
    pose, biases = inertial_data.at_rest(recording, len(recording.frames) // 10)
    options |= {
        "biases": biases,
        "cam_from_imu": recording.cam_from_imu,
        "frames": WINDOW,
        "max_points": 48,
        "loss": OPTIONS["loss"],
    }
    options["covariance"] = np.diag(np.repeat([0.01, 0.01, 0.01, 0.001, 0.1], 3) ** 2)  # it begins at rest
    window = jaxba.imu.SlidingWindow(recording.intrinsics, pose, **recording.noise, **recording.walk, **options)
    estimates, seconds = [], []
    for frame, readings in zip(recording.frames, [(), *zip(*recording.readings)]):
        began = time.perf_counter()
        estimates.append(window.add(*frame, *readings))
        seconds.append(time.perf_counter() - began)
    return estimates, np.array(seconds)


def _inertial(recording, velocities, biases):
    readings = jaxba.imu.preintegrate(*recording.readings, **recording.noise, biases=biases)
    return jaxba.imu.Inertial.of(readings, **recording.walk, cam_from_imu=recording.cam_from_imu, velocities=velocities)


def euroc_scene(recording, estimates):
    """The whole flight, starting from what the window gave, with all observations of its points."""
    points = {track: point for x in estimates for track, point in zip(x.track_ids, x.points)}
    tracks, (ids, pixels) = np.array(sorted(points)), map(np.concatenate, zip(*recording.frames))
    images, kept = np.repeat(np.arange(len(estimates)), [len(x) for x, _ in recording.frames]), np.isin(ids, tracks)
    imu = _inertial(recording, [x.velocity for x in estimates], estimates[-1].biases)
    start = [x.extrinsics for x in estimates], recording.intrinsics, [points[x] for x in tracks]
    return jaxba.Scene.from_observations(
        *start, images[kept], np.searchsorted(tracks, ids[kept]), pixels[kept], imu=imu
    )


def kitti_scene(recording):
    """With no images. It starts on the fixes, level, and turned as the gyroscope says."""
    gps, velocities = recording.gps, np.gradient(recording.gps, axis=0)
    imu, none = _inertial(recording, velocities, None), np.zeros(0, int)
    turns = np.r_[np.arctan2(velocities[0, 1], velocities[0, 0]), so3.log(imu.preintegrated.rotation)[:, 2]]
    poses = se3.from_center(so3.exp(-turns.cumsum()[:, None] * (0, 0, 1)), gps)
    prior = jaxba.priors.position(np.arange(len(gps)), gps, sigma=GPS_SIGMA)
    return jaxba.Scene.from_observations(
        poses, np.eye(3), np.zeros((0, 3)), none, none, np.zeros((0, 2)), imu=imu, priors=[prior]
    )


def apart(first, second):
    """The distances between two paths' cameras, after the best shift and turn about gravity."""
    a, b = (x - x.mean(0) for x in map(se3.center, (first, second)))
    angle = np.angle(np.vdot(a[:, 0] + 1j * a[:, 1], b[:, 0] + 1j * b[:, 1]))
    return np.linalg.norm(a @ so3.exp(np.array([0, 0, angle])).T - b, axis=1)


def compare_batch(name, scene, recording):
    peer, read = inertial_peers.batch(scene, recording, SCALE, GPS_SIGMA)
    result, (poses, cost), plan = jaxba.solve(scene, **OPTIONS), read(peer()), jaxba.plan(scene)
    calls = {"plain": lambda: jaxba.solve(scene, **OPTIONS), "plan": lambda: jaxba.solve(scene, plan=plan, **OPTIONS)}
    calls["plan"]()
    times = in_turns(5, **calls, gtsam=peer)
    cells = " | ".join(f"{1e3 * times[x]:.0f} ms, {times['gtsam'] / times[x]:.1f}x" for x in calls)
    worst = 1e3 * apart(result.solution.extrinsics, poses).max()
    print(f"| {name} | {result.iterations} | {cells} | {worst:.1f} mm | {result.cost / cost:.4f} |", flush=True)
    return result.solution.extrinsics


def compare_windows(recording, whole):
    estimates, seconds = smoothed(recording)
    runs = {"jaxba": (np.array([x.extrinsics for x in estimates]), seconds)}
    for name in ("batch", "incremental"):
        try:
            runs[f"GTSAM, {name}"] = inertial_peers.fixed_lag(recording, estimates, WINDOW, SCALE, name != "batch")
        except RuntimeError as error:
            print(f"GTSAM's {name} smoother failed: {str(error).strip().splitlines()[0]}")
    moving = slice(len(whole) // 4, None)
    for name, (poses, seconds) in runs.items():
        error = np.sqrt((apart(poses[moving], whole[moving]) ** 2).mean())
        times = f"{1e3 * seconds[moving].mean():.1f} ms | {1e3 * seconds[2:].max():.0f} ms"
        print(f"| {name} | {1e3 * error:.0f} mm | {times} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, nargs="*", default=[5, 1], help="EuRoC's frames to a keyframe")
    parser.add_argument("--no-kitti", action="store_true")
    arguments = parser.parse_args()
    print("| Batch | Iterations | Plain call | With a plan | Farthest from GTSAM | Cost / GTSAM's |")
    print("| Window | RMS from the batch solution | Mean time a frame | Longest |")
    if not arguments.no_kitti:
        compare_batch("KITTI", kitti_scene(recording := inertial_data.kitti()), recording)
    for every in arguments.every:
        recording = inertial_data.euroc(every)
        scene = euroc_scene(recording, smoothed(recording)[0])
        compare_windows(recording, compare_batch(f"EuRoC, {len(recording.frames)} frames", scene, recording))


if __name__ == "__main__":
    main()
