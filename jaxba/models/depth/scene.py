"""Points held as inverse depths in a host frame, as in DROID-SLAM and DPVO."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, look_up, namespace, pytree, static, where_unmasked
from jaxba.geometry import se3, so3
from jaxba.geometry.cameras import CAMERA_MODELS
from jaxba.models import inputs
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.anchors import REACH
from jaxba.models.gauge.roles import Measures, Role
from jaxba.models.scene.reprojection import CALIBRATION
from jaxba.solver.manifolds import POSE, Manifold
from jaxba.solver.problem import Factor, Problem, Slot, Variable

_PINHOLE = CAMERA_MODELS["PINHOLE"]


def _lower(value: Float[Array, "1"], step: Float[Array, "1"]) -> Float[Array, "1"]:
    """A positive step moves the point away, but never as far as infinity."""
    return value - jnp.where(step <= 0, step, jnp.where(step < REACH * value, step, REACH * value))


INVERSE_DEPTH = Manifold(_lower, 1, jnp.abs, lambda value: REACH * value[0])


def _in_target(
    host: Float[Array, "... 3 4"],
    target: Float[Array, "... 3 4"],
    calibration: Float[Array, "... 4"],
    inverse_depth: Float[Array, "... 1"],
    pixels: Float[Array, "... 4"],
) -> Float[Array, "... 3"]:
    """The point in the target's frame, times its inverse depth, which keeps it finite at infinity."""
    target_from_host = se3.compose(target, se3.inverse(host))
    ray = _PINHOLE.unproject(calibration, pixels[..., :2])
    return so3.apply(target_from_host[..., :3], ray) + inverse_depth * target_from_host[..., 3]


def transfer(
    host: Array, target: Array, calibration: Array, inverse_depth: Array, pixels: Array
) -> Float[Array, "... 2"]:
    """Where the host's pixel, `pixels[:2]`, lands in the target, less where it was seen, `pixels[2:]`."""
    return _PINHOLE.project(calibration, _in_target(host, target, calibration, inverse_depth, pixels)) - pixels[..., 2:]


def _depth(*arguments: Array) -> Float[Array, "..."]:
    return _in_target(*arguments)[..., 2]


@pytree
class DepthScene:
    """Frames of one pinhole camera, joined by edges that say where a host frame's pixels appear in a target frame.

    Build one with `from_depth_maps` or `from_patches`. `Fixed(points=...)` holds inverse depths.
    """

    extrinsics: Float[Array, "frames 3 4"]
    calibration: Float[Array, "4"]
    inverse_depths: Float[Array, "frames height width"] | Float[Array, "patches"]
    hosts: Int[Array, "edges"]
    targets: Int[Array, "edges"]
    patch_index: Int[Array, "edges"] | None
    host_pixels: Float[Array, "*observations 2"]
    pixels: Float[Array, "*observations 2"]
    weights: Float[Array, "*observations"] | None
    information: Float[Array, "*observations 2"] | Float[Array, "*observations 2 2"] | None
    mask: Bool[Array, "*observations"] | None
    refine_focal: bool = static()

    @classmethod
    def from_depth_maps(
        cls,
        extrinsics: Float[Array, "frames 3 4"],
        intrinsics: Float[Array, "3 3"],
        inverse_depths: Float[Array, "frames height width"],
        hosts: Int[Array, "edges"],
        targets: Int[Array, "edges"],
        pixels: Float[Array, "edges height width 2"],
        **options: Any,
    ) -> "DepthScene":
        """A scene with an inverse depth at every pixel. Entry [y, x] of a map belongs to the pixel (x, y).

        Args:
            extrinsics: `[frames, 3, 4]` or `[frames, 4, 4]`, camera from world.
            intrinsics: `[3, 3]`, at the maps' resolution.
            inverse_depths: `[frames, height, width]`, one over z.
            hosts: `[edges]`, the frame whose pixels an edge moves.
            targets: `[edges]`, the frame that it moves them to.
            pixels: `[edges, height, width, 2]`, where they appear there.

        Keyword Args:
            weights: `[edges, height, width]`, multiplying the loss.
            information: `[edges, height, width, 2]`, a weight per axis inside the loss, or 2x2 matrices.
            mask: `[edges, height, width]`.
            refine_focal: Whether fx and fy are solved for. By default they are not.

        Example:
            poses = np.array([np.eye(3, 4), np.c_[np.eye(3), [-1, 0, 0]]])
            k = np.array([[10, 0, 4], [0, 10, 3], [0, 0, 1]])
            inverse_depths = np.full((2, 6, 8), 0.2)  # a wall 5 away, which moves 2 pixels to the left
            pixels = np.stack(np.meshgrid(np.arange(8) - 2, np.arange(6)), -1)[None]
            scene = jaxba.DepthScene.from_depth_maps(poses, k, inverse_depths, [0], [1], pixels)
            assert abs(scene.residuals()).max() < 1e-5
        """
        extrinsics, hosts = inputs.poses(extrinsics), inputs.indices("hosts", hosts, "edges")
        depths = inputs.shaped("inverse_depths", inputs.floats(inverse_depths), (len(extrinsics), "height", "width"))
        pixels = inputs.shaped("pixels", inputs.floats(pixels), (len(hosts), *depths.shape[1:], 2))
        grid = np.indices(depths.shape[1:], pixels.dtype)[::-1].transpose(1, 2, 0)
        return _assemble(extrinsics, intrinsics, depths, hosts, targets, None, grid, pixels, **options)

    @classmethod
    def from_patches(
        cls,
        extrinsics: Float[Array, "frames 3 4"],
        intrinsics: Float[Array, "3 3"],
        inverse_depths: Float[Array, "patches"],
        patch_frames: Int[Array, "patches"],
        patch_pixels: Float[Array, "patches 2"],
        patch_index: Int[Array, "edges"],
        targets: Int[Array, "edges"],
        pixels: Float[Array, "edges 2"],
        **options: Any,
    ) -> "DepthScene":
        """A scene of sparse patches, each with an inverse depth, a host frame and a pixel there.

        Edge k says that patch `patch_index[k]` appears in frame `targets[k]` at `pixels[k]`. The keywords are those of
        `from_depth_maps`, with `[edges]` in place of `[edges, height, width]`.

        Example:
            poses = np.array([np.eye(3, 4), np.c_[np.eye(3), [-1, 0, 0]]])
            k = np.array([[10, 0, 4], [0, 10, 3], [0, 0, 1]])
            # One patch, at (4, 3) in frame 0 and 5 away, appears at (2, 3) in frame 1.
            scene = jaxba.DepthScene.from_patches(poses, k, [0.2], [0], [[4, 3]], [0], [1], [[2, 3]])
            assert abs(scene.residuals()).max() < 1e-5
        """
        depths = inputs.shaped("inverse_depths", inputs.floats(inverse_depths), ("patches",))
        patch_frames = inputs.indices("patch_frames", patch_frames, len(depths))
        patch_pixels = inputs.shaped("patch_pixels", inputs.floats(patch_pixels), (len(depths), 2))
        patch_index = inputs.indices("patch_index", patch_index, "edges")
        pixels = inputs.shaped("pixels", inputs.floats(pixels), (len(patch_index), 2))
        hosts, seen = (look_up(x, patch_index) for x in (patch_frames, patch_pixels))
        graph = hosts, targets, patch_index
        return _assemble(inputs.poses(extrinsics), intrinsics, depths, *graph, seen, pixels, **options)

    @property
    def intrinsics(self) -> Float[Array, "3 3"]:
        """The matrix K."""
        return inputs.matrices(self.calibration, _PINHOLE)

    def _pixel_pairs(self) -> Float[Array, "*observations 4"]:
        xp = namespace(self.host_pixels, self.pixels)
        return xp.concatenate([xp.broadcast_to(self.host_pixels, self.pixels.shape), self.pixels], -1)

    def residuals(self) -> Float[Array, "*observations 2"]:
        """Transferred less observed pixels. Masked observations give zeros."""
        spatial = (slice(None), *(None,) * (self.pixels.ndim - 2))
        host, target = (look_up(self.extrinsics, index)[spatial] for index in (self.hosts, self.targets))
        depths = look_up(self.inverse_depths, self.hosts if self.patch_index is None else self.patch_index)
        arguments = host, target, self.calibration[None][spatial], depths[..., None], self._pixel_pairs()
        return where_unmasked(self.mask, transfer, arguments, (np.eye(3, 4), np.eye(3, 4), np.ones(4), [1], np.ones(4)))

    def to_problem(self, fixed: Fixed | None = None) -> Problem:
        """The scene as variables "poses", "cameras" and "points" and one factor, to which you can add your own."""
        fixed, frames, edges = fixed or Fixed(), len(self.extrinsics), len(self.hosts)
        held = fixed.calibration(_PINHOLE, self.calibration[None]) if self.refine_focal else {"axes": ()}
        depths = self.inverse_depths.reshape(-1, 1)
        variables = {
            "poses": Variable(self.extrinsics, POSE, role=Role.CAMERA, **fixed.pose_values(frames)),
            "cameras": Variable(self.calibration[None], CALIBRATION, role=Role.INVARIANT, **held),
            "points": Variable(
                depths,
                INVERSE_DEPTH,
                eliminate=True,
                role=Role.INVERSE_DEPTH,
                **fixed.whole_values("points", len(depths)),
            ),
        }
        rows = {name: getattr(self, name) for name in ("weights", "information", "mask")}
        rows["data"] = self._pixel_pairs()
        hosts, targets, groups, grid = self.hosts, self.targets, None, self.patch_index is None
        if grid:
            rows = jax.tree.map(lambda x: x.reshape(edges, len(depths) // frames, *x.shape[3:]), rows)
        elif 4 * frames**2 <= edges:  # there are enough edges to group them by every possible pair of frames
            in_range = (hosts >= 0) & (hosts < frames) & (targets >= 0) & (targets < frames)
            groups = namespace(in_range).where(in_range, hosts * frames + targets, -1)
            hosts, targets = np.indices((frames, frames), np.int32).reshape(2, -1)
        points = Slot("points", self.hosts if grid else self.patch_index)
        slots = Slot("poses", hosts), Slot("poses", targets), Slot("cameras", np.zeros(len(hosts), np.int32)), points
        factor = Factor(transfer, slots, groups=groups, grid=grid, depth=_depth, measures=Measures.SHAPE, **rows)  # type: ignore[arg-type]
        return Problem(variables, (factor,))

    def with_values(self, values: dict[str, Array]) -> "DepthScene":
        """The scene with the values of a solved `to_problem`."""
        depths = values["points"].reshape(self.inverse_depths.shape)
        poses, calibration = values["poses"], values["cameras"][0]
        return dataclasses.replace(self, extrinsics=poses, calibration=calibration, inverse_depths=depths)


def _assemble(
    extrinsics: Array,
    intrinsics: Array,
    inverse_depths: Array,
    hosts: Array,
    targets: Array,
    patch_index: Array | None,
    host_pixels: Array,
    pixels: Array,
    *,
    weights: Array | None = None,
    information: Array | None = None,
    covariance: Array | None = None,
    mask: Array | None = None,
    refine_focal: bool = False,
) -> DepthScene:
    rows = inputs.row_options(pixels.shape[:-1], weights, information, mask, covariance)
    targets = inputs.indices("targets", targets, len(hosts))
    inputs.check_range("patch_index", patch_index, len(inverse_depths), rows["mask"])
    inputs.check_range("hosts", hosts, len(extrinsics), rows["mask"])
    inputs.check_range("targets", targets, len(extrinsics), rows["mask"])
    calibration = inputs.calibration(inputs.shaped("intrinsics", inputs.floats(intrinsics), (3, 3)), None, _PINHOLE, 1)
    graph = hosts, targets, patch_index, host_pixels, pixels
    return DepthScene(extrinsics, calibration, inverse_depths, *graph, refine_focal=refine_focal, **rows)
