"""Cuts a stream of readings at the times of the frames."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, is_traced, look_up, where
from jaxba.models import inputs

_GAP = 5  # usual periods


class Readings(NamedTuple):
    """The first arguments of `preintegrate`. Where `dt` is 0, a sample is padding."""

    gyroscope: Float[Array, "intervals samples 3"]
    accelerometer: Float[Array, "intervals samples 3"]
    dt: Float[Array, "intervals samples"]


def _advancing(name: str, times: Any) -> Float[Array, "n"]:
    if is_traced(times):
        raise TypeError(f"{name} must be concrete: cut the stream outside jit, or close over its times")
    times = inputs.shaped(name, np.asarray(times, float), ("n",))
    if len(times) < 2 or not np.isfinite(times).all():
        raise ValueError(f"{name} must be at least two finite numbers")
    if (stuck := np.diff(times) <= 0).any():
        i = np.argmax(stuck) + 1
        fault = "runs backwards" if times[i] < times[i - 1] else "stands still"
        raise ValueError(f"time {fault} at {name}[{i}]: {times[i]} follows {times[i - 1]}")
    return times


def split(
    times: Float[Array, "readings"],
    gyroscope: Float[Array, "readings 3"],
    accelerometer: Float[Array, "readings 3"],
    frame_times: Float[Array, "frames"],
    *,
    max_gap: float | None = None,
) -> Readings:
    """The readings between each frame and the next. Each holds until the next one, so a frame cuts it in two.

    Args:
        times: In seconds, on the same clock as `frame_times`.
        max_gap: The longest that one reading may hold. The default is five times the median period, and a
            reading in each interval. To get across a gap, pass infinity and mask its intervals in `Inertial.of`.

    Raises:
        ValueError: If time runs backwards, the readings have a gap or do not cover the frames, or an interval has none.
    """
    times, frame_times = _advancing("times", times), _advancing("frame_times", frame_times)
    streams = {"gyroscope": gyroscope, "accelerometer": accelerometer}
    streams = {name: inputs.shaped(name, inputs.floats(x), (len(times), 3)) for name, x in streams.items()}
    periods = np.diff(times)
    if (period := np.median(periods)) >= 1:
        raise ValueError(f"the readings are {period:g} apart, but times must be in seconds")
    ends = np.r_[times[1:], times[-1] + period]
    if frame_times[0] < times[0] or frame_times[-1] > ends[-1]:
        spans = f"{times[0]} to {times[-1]}", f"{frame_times[0]} to {frame_times[-1]}"
        raise ValueError("the readings run from {}, which does not cover the frames from {}".format(*spans))
    first, stop = np.searchsorted(times, frame_times[:-1], "right") - 1, np.searchsorted(times, frame_times[1:])
    if (gaps := periods[first[0] : stop[-1]] > (_GAP * period if max_gap is None else max_gap)).any():
        i = first[0] + np.argmax(gaps)
        raise ValueError(f"the readings have a gap of {periods[i]:.4g} s after times[{i}], at {times[i]}")
    if max_gap is None and (empty := np.diff(np.searchsorted(times, frame_times)) == 0).any():
        raise ValueError(f"there is no reading between frames {np.argmax(empty)} and {np.argmax(empty) + 1}")
    index = first[:, None] + np.arange((stop - first).max())
    begin, end = (look_up(x, index).clip(frame_times[:-1, None], frame_times[1:, None]) for x in (times, ends))
    used = index < stop[:, None]
    gyroscope, accelerometer = (where(used, look_up(x, index), 0) for x in streams.values())
    return Readings(gyroscope, accelerometer, np.where(used, end - begin, 0))
