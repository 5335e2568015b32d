"""The same problems in GTSAM. Its poses are world from IMU, and its biases list the gyroscope's last."""

import time

import gtsam
import numpy as np
from gtsam.symbol_shorthand import B, L, V, X

noise_model = gtsam.noiseModel


def bias_of(biases):
    return gtsam.imuBias.ConstantBias(biases[3:], biases[:3])


def preintegrated(readings, interval, noise, biases):
    parameters = gtsam.PreintegrationParams.MakeSharedU(9.81)
    parameters.setGyroscopeCovariance(noise["gyroscope_noise"] ** 2 * np.eye(3))
    parameters.setAccelerometerCovariance(noise["accelerometer_noise"] ** 2 * np.eye(3))
    parameters.setIntegrationCovariance(np.zeros((3, 3)))
    total = gtsam.PreintegratedImuMeasurements(parameters, bias_of(biases))
    for rate, force, dt in zip(*(x[interval] for x in readings)):
        if dt > 0:
            total.integrateMeasurement(force, rate, dt)
    return total


def _pose(matrix):
    return gtsam.Pose3(np.r_[matrix, [[0, 0, 0, 1]]])


def _body(extrinsics, recording):
    return _pose(extrinsics).inverse() * _pose(recording.cam_from_imu)


def _extrinsics(body, recording):
    return (_pose(recording.cam_from_imu) * body.inverse()).matrix()[:3]


def _add_interval(graph, recording, k, biases):
    total = preintegrated(recording.readings, k, recording.noise, biases)
    sigmas = (
        np.repeat([recording.walk["accelerometer_walk"], recording.walk["gyroscope_walk"]], 3) * total.deltaTij() ** 0.5
    )
    graph.add(gtsam.ImuFactor(X(k), V(k), X(k + 1), V(k + 1), B(k), total))
    graph.add(
        gtsam.BetweenFactorConstantBias(B(k), B(k + 1), bias_of(np.zeros(6)), noise_model.Diagonal.Sigmas(sigmas))
    )
    return total


def _projection(recording, scale):
    noise = noise_model.Robust.Create(noise_model.mEstimator.Cauchy.Create(scale), noise_model.Unit.Create(2))
    (fx, _, cx), (_, fy, cy), _ = recording.intrinsics
    camera, mount = gtsam.Cal3_S2(fx, fy, 0, cx, cy), _pose(recording.cam_from_imu).inverse()
    return lambda pixel, frame, point: gtsam.GenericProjectionFactorCal3_S2(
        pixel, noise, X(frame), L(point), camera, mount
    )


def batch(scene, recording, scale, gps_sigma):
    """A function that solves a scene, and gives its extrinsics and its cost."""
    graph, values, imu = gtsam.NonlinearFactorGraph(), gtsam.Values(), scene.imu
    for k, pose in enumerate(scene.extrinsics):
        values.insert(X(k), _body(pose, recording))
        values.insert(V(k), imu.velocities[k])
        values.insert(B(k), bias_of(imu.biases[k]))
    for j, point in enumerate(scene.points):
        values.insert(L(j), point)
    for k, biases in enumerate(imu.preintegrated.biases):
        _add_interval(graph, recording, k, biases)
    graph.addPriorConstantBias(B(0), bias_of(np.zeros(6)), noise_model.Diagonal.Sigmas(imu.bias_sigma[::-1].copy()))
    projection = _projection(recording, scale)
    for row in zip(scene.pixels, scene.image_index.tolist(), scene.point_index.tolist()):
        graph.add(projection(*row))
    if recording.gps is None:  # it holds the position, and the heading just enough to factor the matrix
        graph.addPriorPose3(X(0), values.atPose3(X(0)), noise_model.Diagonal.Sigmas(np.repeat([1, 1e-3], 3)))
    else:
        for k, position in enumerate(recording.gps):
            graph.add(gtsam.GPSFactor(X(k), position, noise_model.Isotropic.Sigma(3, gps_sigma)))
    parameters = gtsam.LevenbergMarquardtParams()
    parameters.setRelativeErrorTol(1e-6)

    def solve():
        return gtsam.LevenbergMarquardtOptimizer(graph, values, parameters).optimize()

    def read(solved):
        return np.array([_extrinsics(solved.atPose3(X(k)), recording) for k in range(len(imu.biases))]), graph.error(
            solved
        )

    return solve, read


def fixed_lag(recording, estimates, frames, scale, incremental):
    """The newest extrinsics and the seconds for each frame. Points begin when and where they do in jaxba's `estimates`.

    Only the update, and the incremental smoother's covariance, are timed. The batch smoother has none.
    """
    kind = gtsam.IncrementalFixedLagSmoother if incremental else gtsam.BatchFixedLagSmoother
    smoother, projection, first = kind(frames - 1.5), _projection(recording, scale), estimates[0]
    state, biases = gtsam.NavState(_body(first.extrinsics, recording), first.velocity), first.biases
    seen, keys, poses, seconds = [dict(zip(ids.tolist(), x)) for ids, x in recording.frames], {}, [], []
    for k, estimate in enumerate(estimates):
        graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
        if k:
            state = _add_interval(graph, recording, k - 1, biases).predict(state, bias_of(biases))
        else:
            turn = np.kron(np.eye(2), recording.cam_from_imu[:, :3])
            graph.addPriorPose3(
                X(0), state.pose(), noise_model.Gaussian.Covariance(turn.T @ first.covariance[:6, :6] @ turn)
            )
            graph.addPriorVector(V(0), first.velocity, noise_model.Gaussian.Covariance(first.covariance[6:9, 6:9]))
            graph.addPriorConstantBias(
                B(0), bias_of(biases), noise_model.Diagonal.Variances(first.covariance.diagonal()[:8:-1].copy())
            )
        for key, value in ((X(k), state.pose()), (V(k), state.velocity()), (B(k), bias_of(biases))):
            values.insert(key, value)
        stamps, window = dict.fromkeys(values.keys(), k), range(max(k - frames + 1, 0), k + 1)
        for track, point in zip(estimate.track_ids.tolist(), estimate.points):
            if track not in keys:
                values.insert(L(keys.setdefault(track, track)), point)
            for frame in (x for x in (window if values.exists(L(track)) else [k]) if track in seen[x]):
                graph.add(projection(seen[frame][track], frame, track))
                stamps[L(track)] = frame
        began = time.perf_counter()
        smoother.update(graph, values, stamps)
        if incremental:
            smoother.marginalCovariance(X(k))
        state = gtsam.NavState(smoother.calculateEstimatePose3(X(k)), smoother.calculateEstimateVector(V(k)))
        biases = np.roll(smoother.calculateEstimateConstantBias(B(k)).vector(), 3)
        seconds.append(time.perf_counter() - began)
        poses.append(_extrinsics(state.pose(), recording))
    return np.array(poses), np.array(seconds)
