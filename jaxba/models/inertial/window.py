"""A sliding-window smoother. Its arrays have fixed sizes, so each frame runs the same program."""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, cast_floats, exact_products, positive, pytree, safe_sqrt, where
from jaxba.geometry import se3, so3
from jaxba.geometry.losses import Cauchy, Loss
from jaxba.models import inputs
from jaxba.models.fixed import Fixed
from jaxba.models.inertial.factor import Inertial, predicted
from jaxba.models.inertial.preintegration import Preintegrated, preintegrate
from jaxba.models.marginal.prior import linearized_prior, marginal_prior
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve_unaligned
from jaxba.models.workflows.diagnostics import MIN_ANGLE
from jaxba.models.workflows.triangulation import intersected
from jaxba.solver.derivatives.marginal import joint_covariance
from jaxba.solver.problem import Factor, Problem, Slot
from jaxba.solver.programs.padding import uneliminated
from jaxba.solver.programs.store import run_for_host

# A track gets a point once three views agree on it to this many pixels, since an outlier can fit any one other view.
_FEWEST_VIEWS, _AGREEMENT = 3, 8.0
_FREE = np.iinfo(np.int64).min  # in place of a track's id


class Estimate(NamedTuple):
    """The newest frame, given everything so far.

    Attributes:
        extrinsics: `[3, 4]`, camera from world.
        velocity: Of the sensor, in the world's axes.
        biases: Of the gyroscope, then the accelerometer.
        covariance: `[15, 15]`, of a step of the pose (rotation, then translation), the velocity and the biases.
        track_ids: The tracks that have a point.
        points: Those points, in the world.
    """

    extrinsics: Float[Array, "3 4"]
    velocity: Float[Array, "3"]
    biases: Float[Array, "6"]
    covariance: Float[Array, "15 15"]
    track_ids: Int[Array, "points"]
    points: Float[Array, "points 3"]


@pytree
class _Window:
    """The frames in use are the last ones of the scene but one, whose place the next frame takes."""

    scene: Scene  # of tracks, each of which has a column while any frame of the window sees it
    placed: Bool[Array, "points"]  # the tracks that have a point
    oldest: Int[Array, ""]
    prior: Any  # the data of a factor on the oldest frame and all points

    def problem(self, frames: int, seen: Bool[Array, "frames points"], like: Factor) -> Problem:
        """Of the first frames. The prior ties the points to each other, so they cannot be eliminated."""
        scene, imu = self.scene, _inertial(self.scene)
        readings = jax.tree.map(lambda x: x[: frames - 1], (imu.preintegrated, imu.mask))
        states = {name: getattr(imu, name)[:frames] for name in ("velocities", "biases")}
        imu = dataclasses.replace(imu, preintegrated=readings[0], mask=readings[1], **states)
        everything = np.ones((frames, len(self.placed)), bool)
        rows = {name: getattr(scene, name)[:frames] for name in ("local_extrinsics", "pixels", "information")}
        scene = dataclasses.replace(scene, imu=imu, camera_index=np.zeros(frames, np.int32), mask=everything, **rows)
        problem = uneliminated(scene.to_problem(Fixed(intrinsics=True, points=~self.placed)))
        visual, inertial = problem.factors
        visual = dataclasses.replace(visual, mask=(seen[:frames] & self.placed[None]).ravel())
        slots = tuple(x if x.variable == "points" else Slot(x.variable, self.oldest[None]) for x in like.slots)
        return Problem(problem.variables, (visual, inertial, dataclasses.replace(like, slots=slots, data=self.prior)))


def _inertial(scene: Scene) -> Inertial:
    assert scene.imu
    return scene.imu


def _neighbours(scene: Scene, frame: int) -> dict[str, Int[Array, "n"]]:
    return {"poses": np.array([frame]), "motions": np.array([frame]), "points": np.arange(len(scene.local_points))}


def _first_prior(scene: Scene, root: Float[Array, "15 15"]) -> Factor:
    size, problem = 3 * len(scene.local_points), scene.to_problem()
    whole = jnp.pad(root, (0, size))
    zeros = jnp.zeros(len(whole), whole.dtype)
    return linearized_prior(problem, _neighbours(scene, 0), whole, zeros, zeros, _inertial(scene).gravity, None)


def _with_frame(scene: Scene, readings: Preintegrated) -> Scene:
    """With the last frame where the readings take the one before."""
    imu = _inertial(scene)
    motion = jnp.concatenate([imu.velocities[-2], imu.biases[-2]])
    axes, position, velocity = predicted(scene.local_extrinsics[-2], motion, imu.cam_from_imu, readings, imu.gravity)
    pose = se3.compose(imu.cam_from_imu, se3.from_center(axes.T, position))
    old, new = (imu.preintegrated, imu.mask, imu.velocities, imu.biases), (readings, True, velocity, motion[3:])
    fields = zip(
        ("preintegrated", "mask", "velocities", "biases"), jax.tree.map(lambda x, y: x.at[-1].set(y), old, new)
    )
    imu = dataclasses.replace(imu, **dict(fields))
    return dataclasses.replace(scene, imu=imu, local_extrinsics=scene.local_extrinsics.at[-1].set(pose))


def _with_new_points(scene: Scene, placed: Bool[Array, "points"]) -> tuple[Scene, Bool[Array, "points"]]:
    """A point waits for parallax. What is marginalised at a wrong depth would stay wrong for good."""
    found = intersected(scene, scene.mask, _AGREEMENT / 4)[0]
    trial = dataclasses.replace(scene, local_points=found)
    fits = scene.mask & (trial.depths() > 0) & ((trial.residuals() ** 2).sum(2) < _AGREEMENT**2)
    rays = found[None] - se3.center(scene.local_extrinsics)[:, None]
    rays = where(fits, rays / positive(safe_sqrt((rays**2).sum(2)))[..., None], 0)
    # The rays' mean falls short of a unit vector by their squared spread, which is at most half of the widest angle.
    spread = 1 - ((rays.sum(0) / positive(fits.sum(0))[:, None]) ** 2).sum(1)
    new = ~placed & (fits.sum(0) >= _FEWEST_VIEWS) & (spread > (MIN_ANGLE / 2) ** 2)
    return dataclasses.replace(scene, local_points=where(new, found, scene.local_points)), placed | new


def _shifted(scene: Scene) -> Scene:
    """Each frame moves down one place."""
    imu = _inertial(scene)
    names = "preintegrated", "velocities", "biases", "mask"
    own = {"local_extrinsics": scene.local_extrinsics}, {name: getattr(imu, name) for name in names}
    poses, states = jax.tree.map(lambda x: jnp.concatenate([x[1:], x[-1:]]), own)
    return dataclasses.replace(scene, imu=dataclasses.replace(imu, **states), **poses)


@exact_products
def _step(window: _Window, readings: Preintegrated, loss: Loss, tolerance: Array, max_iterations: int) -> Any:
    """Takes in a frame, solves, and folds the first frame into the prior if the window is full."""
    scene = _with_frame(window.scene, jax.tree.map(operator.itemgetter(0), readings))
    scene, placed = _with_new_points(scene, window.placed)
    window, frames = dataclasses.replace(window, scene=scene, placed=placed), len(scene.pixels)
    like, seen = _first_prior(scene, jnp.zeros((15, 15))), scene.mask & (scene.depths() > 0)

    # The prior holds the gauge. Without roles, the solve spends no time on finding that out.
    problem = window.problem(frames, seen, like)
    problem = Problem(
        {name: dataclasses.replace(x, role=None) for name, x in problem.variables.items()}, problem.factors
    )
    options = {
        "tolerance": tolerance,
        "max_iterations": max_iterations,
        "linear_solver": "dense",
        "precision": "float64",
    }
    result = solve_unaligned(problem, loss=loss, **options)
    covariance = joint_covariance(
        result.solution, loss, {name: np.array([frames - 1]) for name in ("poses", "motions")}
    )
    scene = scene.with_values(result.solution.values)

    stays, is_full = placed & scene.mask[1:].any(0), window.oldest == 0  # type: ignore[index]
    leaving = dataclasses.replace(window, scene=scene).problem(2, seen & (np.arange(frames) == 0)[:, None], like)
    prior = marginal_prior(leaving, loss, _neighbours(scene, 1), {"points": stays}, _inertial(scene).gravity, None).data
    prior = jax.tree.map(lambda new, old: jnp.where(is_full, new, old), prior, window.prior)
    return _Window(_shifted(scene), stays, jnp.maximum(window.oldest - 1, 0), prior), covariance, result.usable


def _first_data(scene: Scene, root: Array) -> Any:
    return _first_prior(scene, root).data


class SlidingWindow:
    """A smoother for one camera and an IMU. It refines the last few frames, and keeps what older ones knew as a prior.

    Time and memory for each frame stay level. It runs outside `jit`, in float64.

    Args:
        intrinsics: The matrix K, which is held, like `cam_from_imu`. `model` and `distortion` are as for a `Scene`.
        extrinsics: Of the first frame, in a world that `gravity` is right for. So are `velocity` and `biases`.
        covariance: Of that first estimate. The default holds position and heading, and allows 3 degrees of tilt,
            0.5 m/s, 0.1 rad/s and 0.2 m/s².
        frames: How many are refined together.
        max_points: How many tracks the window holds. A new one waits for room. Time grows with the cube of this.
        pixel_sigma: The standard deviation of a pixel.
        loss: Of the pixels, in standard deviations. The default is `Cauchy(2)`.
        gyroscope_noise: It and `accelerometer_noise` are as for `preintegrate`, and the walks as for `Inertial.of`.
    """

    def __init__(
        self,
        intrinsics: Float[Array, "3 3"],
        extrinsics: Float[Array, "3 4"],
        *,
        gyroscope_noise: Any,
        accelerometer_noise: Any,
        gyroscope_walk: Any,
        accelerometer_walk: Any,
        velocity: Any = (0.0, 0.0, 0.0),
        biases: Any = (0.0,) * 6,
        covariance: Float[Array, "15 15"] | None = None,
        cam_from_imu: Float[Array, "3 4"] | None = None,
        gravity: Any = (0.0, 0.0, -9.81),
        model: Any = "PINHOLE",
        distortion: Any = None,
        frames: int = 10,
        max_points: int = 64,
        pixel_sigma: float = 1.0,
        loss: Loss | None = None,
        max_iterations: int = 10,
        tolerance: float = 1e-3,
    ) -> None:
        if not (frames >= _FEWEST_VIEWS and max_points >= 1 and 0 < pixel_sigma < np.inf):
            raise ValueError("a window takes at least 3 frames and 1 point, and a positive pixel_sigma")
        self._noise = {"gyroscope_noise": gyroscope_noise, "accelerometer_noise": accelerometer_noise}
        self._options = loss or Cauchy(2.0), np.float64(tolerance)
        self._max_iterations, self._ids = operator.index(max_iterations), np.full(max_points, _FREE)
        rest = preintegrate(np.zeros((1, 1, 3)), np.zeros((1, 1, 3)), np.ones((1, 1)), **self._noise)
        velocity = inputs.shaped("velocity", np.asarray(velocity, float), (3,))
        imu = Inertial.of(
            jax.tree.map(lambda x: x.repeat(frames - 1, 0), rest),
            gyroscope_walk=gyroscope_walk,
            accelerometer_walk=accelerometer_walk,
            cam_from_imu=cam_from_imu,
            gravity=gravity,
            velocities=np.tile(velocity, (frames, 1)),
            biases=biases,
            bias_sigma=(np.inf, np.inf),
            mask=np.zeros(frames - 1, bool),
        )
        pose, shape = inputs.poses(np.asarray(extrinsics, float)[None], count=1), (frames, max_points)
        if not (so3.is_near_rotation(pose[..., :3]).all() and np.isfinite(pose).all()):
            raise ValueError("extrinsics does not hold a rotation matrix and a finite translation")
        arrays = pose.repeat(frames, 0), intrinsics, np.zeros((max_points, 3)), np.zeros((*shape, 2))
        information = np.full((*shape, 2), pixel_sigma**-2.0)
        options = {"model": model, "distortion": distortion, "mask": np.zeros(shape, bool), "information": information}
        scene = cast_floats(jax.device_get(Scene.from_tracks(*arrays, imu=imu, **options)), np.float64)
        scene = dataclasses.replace(scene, local_extrinsics=arrays[0], local_points=arrays[2], origin=None, ticket=None)
        if covariance is None:
            down = pose[0, :, :3] @ imu.gravity / np.linalg.norm(imu.gravity)
            covariance = np.diag(np.repeat([0.05, 1e-3, 0.5, 0.1, 0.2], 3) ** 2)
            covariance[:3, :3] -= (0.05**2 - 1e-3**2) * np.outer(down, down)
        self._covariance = inputs.shaped("covariance", np.asarray(covariance, float), (15, 15))
        root = np.linalg.cholesky(inputs.inverse_noise(None, self._covariance, 1, 15)[0]).T
        with jax.enable_x64(True):
            prior = run_for_host(_first_data, scene, root)
        self._window, self._has_begun = _Window(scene, np.zeros(max_points, bool), np.int32(frames - 2), prior), False

    def add(
        self,
        track_ids: Int[Array, "n"],
        pixels: Float[Array, "n 2"],
        gyroscope: Float[Array, "samples 3"] | None = None,
        accelerometer: Float[Array, "samples 3"] | None = None,
        dt: Float[Array, "*samples"] | None = None,
    ) -> Estimate:
        """Takes a frame's observations and, but for the first frame, the readings since the last one.

        A track keeps its id for as long as it is followed. After a `ValueError`, the window is as it was before.
        """
        readings, window = (gyroscope, accelerometer, dt), self._window
        if any((x is None) == self._has_begun for x in readings):
            raise ValueError("each frame but the first takes gyroscope, accelerometer and dt, and the first takes none")
        ids, scene = self._observed(track_ids, pixels, -1 if self._has_begun else -2)
        window, covariance = dataclasses.replace(window, scene=scene), self._covariance
        if self._has_begun:
            streams = [
                inputs.shaped("each sensor's readings", np.asarray(x, float), ("samples", 3))[None]
                for x in readings[:2]
            ]
            streams.append(inputs.broadcast("dt", np.asarray(dt, float), streams[0].shape[1:2])[None])
            measured = preintegrate(*streams, **self._noise, biases=_inertial(scene).biases[-2])
            with jax.enable_x64(True):
                arguments = window, measured, *self._options
                window, covariance, usable = run_for_host(_step, *arguments, max_iterations=self._max_iterations)
            if not (usable and np.isfinite(covariance).all()):
                raise ValueError("the cost of this frame is not finite")
            pixels, mask = (np.concatenate([x[1:], np.zeros_like(x[:1])]) for x in (scene.pixels, scene.mask))  # type: ignore[index]
            window = dataclasses.replace(window, scene=dataclasses.replace(window.scene, pixels=pixels, mask=mask))
            ids = np.where(mask.any(0), ids, _FREE)
        self._window, self._ids, self._has_begun = window, ids, True
        scene, imu = window.scene, _inertial(window.scene)
        newest = (np.array(x) for x in (scene.local_extrinsics[-2], imu.velocities[-2], imu.biases[-2], covariance))
        return Estimate(*newest, ids[window.placed], scene.local_points[window.placed])  # type: ignore[call-arg]

    def _observed(self, track_ids: Any, pixels: Any, frame: int) -> tuple[Int[Array, "points"], Scene]:
        """The id of each column, and the scene with these pixels. New tracks take free columns in the order given."""
        given = inputs.shaped("track_ids", np.asarray(track_ids), ("n",))
        pixels = inputs.shaped("pixels", np.asarray(pixels, float) if len(given) else np.zeros((0, 2)), (len(given), 2))
        if (given.size and given.dtype.kind not in "iu") or len(np.unique(given)) < len(given):
            raise ValueError("track_ids must be integers, each at most once in a frame")
        if not np.isfinite(pixels).all():
            raise ValueError(f"the pixel of track {given[np.argmin(np.isfinite(pixels).all(1))]} is not finite")
        given, ids, scene = given.astype(np.int64), self._ids.copy(), self._window.scene
        free, new = np.flatnonzero(ids == _FREE), given[~np.isin(given, ids)]
        ids[free[: len(new)]] = new[: len(free)]
        rows, columns = np.nonzero(given[:, None] == ids)
        table, mask = scene.pixels.copy(), np.array(scene.mask)
        table[frame, columns], mask[frame, columns] = pixels[rows], True
        return ids, dataclasses.replace(scene, pixels=table, mask=mask)
