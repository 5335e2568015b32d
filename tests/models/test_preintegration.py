import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxba
from benchmarks import inertial_data, inertial_peers
from jaxba.imu import preintegrate, split
from jaxba.models.synthetic import FLIGHT_NOISE
from tests import reference

BIASES = np.array([0.002, -0.001, 0.003, 0.05, -0.02, 0.04])


@pytest.mark.parametrize("source", ["euroc", "kitti"])
def test_real_readings_give_what_gtsam_does(source):
    recording = inertial_data.euroc(1) if source == "euroc" else inertial_data.kitti()
    readings = [x[::7] for x in recording.readings]
    ours = preintegrate(*readings, **recording.noise, biases=BIASES)
    shifted = ours.corrected(2 * BIASES)
    for k, covariance in enumerate(ours.covariance):
        theirs, moved = (inertial_peers.preintegrated(readings, k, recording.noise, x) for x in (BIASES, 2 * BIASES))
        for found, peer in (((ours.rotation, ours.position, ours.velocity), theirs), (shifted, moved)):
            assert reference.relative_error(jaxba.so3.log(found[0][k]), jaxba.so3.log(peer.deltaRij().matrix())) < 1e-3
            assert reference.relative_error(found[1][k], peer.deltaPij()) < 1e-3
            assert reference.relative_error(found[2][k], peer.deltaVij()) < 1e-3
        scale = theirs.preintMeasCov().diagonal() ** -0.5
        assert abs((covariance - theirs.preintMeasCov()) * np.outer(scale, scale)).max() < 1e-3


def test_padding_holds_anything_and_a_trace_gives_the_same():
    rng, dt = np.random.default_rng(0), np.array([[0.01, 0.02, 0.01, 0], [0, 0.03, 0, 0]])
    rates, forces = np.where(dt[..., None] > 0, rng.normal(0, 1, (2, 2, 4, 3)), np.nan)
    found = preintegrate(rates, forces, dt, **FLIGHT_NOISE)
    assert_allclose(found.rotation[1], jaxba.so3.exp(0.03 * rates[1, 1]), atol=1e-14)
    assert_allclose(found.position[1], 0.03**2 / 2 * forces[1, 1])
    traced = jax.jit(lambda *x: preintegrate(*x, **FLIGHT_NOISE).covariance)(rates, forces, dt)
    assert_allclose(traced, found.covariance, rtol=1e-3, atol=1e-16)


def test_a_stream_is_cut_at_the_frames():
    times, values = 1.4e9 + np.arange(8) / 8, np.arange(24.0).reshape(8, 3)
    rates, forces, dt = split(times, values, -values, times[0] + np.array([0.5, 2.5, 3.5, 7]) / 8)
    assert_allclose(8 * dt, [[0.5, 1, 0.5, 0], [0.5, 0.5, 0, 0], [0.5, 1, 1, 1]])
    assert_allclose(rates[..., 0], [[0, 3, 6, 0], [6, 9, 0, 0], [9, 12, 15, 18]])
    assert_allclose(forces, -rates)
    across = split([0, 0.1, 0.2, 1], values[:4], values[:4], [0, 0.5, 0.75, 1], max_gap=np.inf)
    assert_allclose(across.dt.sum(1), [0.5, 0.25, 0.25])


TIMES = np.arange(100) / 100


@pytest.mark.parametrize(
    ("times", "frames", "message"),
    [
        (np.r_[TIMES[:50], TIMES[48:98]], [0.1, 0.9], r"time runs backwards at times\[50\]"),
        (TIMES, [0.1, 0.5, 0.4], r"time runs backwards at frame_times\[2\]"),
        (np.float32(1.4e9 + TIMES), [0.1, 0.9], "time stands still"),
        (TIMES + 0.2 * (TIMES > 0.5), [0.1, 0.9], r"gap of 0.21 s after times\[50\]"),
        (TIMES, [0.1, 0.502, 0.507, 0.9], "no reading between frames 1 and 2"),
        (TIMES, [0.1, 1.5], "does not cover"),
        (np.arange(100) * 5_000_000, [1e7, 2e7], "must be in seconds"),
    ],
)
def test_a_bad_stream_is_named(times, frames, message):
    with pytest.raises(ValueError, match=message):
        split(times, np.zeros((100, 3)), np.zeros((100, 3)), frames)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dt": [[0.1, 0.1], [0.1, -0.1]]}, "time runs backwards.* at sample 1 of interval 1"),
        ({"dt": [[0.1, 0.1], [0, 0]]}, "interval 1 has no readings"),
        ({"gyroscope": np.full((2, 2, 3), np.nan)}, "gyroscope's reading is not finite"),
        ({"accelerometer_noise": 0}, "accelerometer_noise must be positive"),
    ],
)
def test_bad_readings_are_named(changes, message):
    sound = {"gyroscope": np.ones((2, 2, 3)), "accelerometer": np.ones((2, 2, 3)), "dt": np.ones((2, 2))}
    with pytest.raises(ValueError, match=message):
        preintegrate(**sound | FLIGHT_NOISE | changes)
