"""A scene of inverse depths, and the problem that it states."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, is_traced, look_up, namespace, pytree, static, where_unmasked
from jaxba.models import inputs
from jaxba.models.depth.transfer import INVERSE_DEPTH, PINHOLE, depth_error, depth_in_target, transfer
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.roles import Measures, Role
from jaxba.models.scene.assembly import measured_pair
from jaxba.models.scene.reprojection import CALIBRATION
from jaxba.solver.manifolds import POSE
from jaxba.solver.problem import Factor, Problem, Slot, Variable


@pytree
class DepthScene:
    """Frames of pinhole cameras, joined by edges that say where a host frame's pixels appear in a target frame.

    Build one with `from_depth_maps` or `from_patches`. `Fixed(points=...)` holds inverse depths.
    """

    extrinsics: Float[Array, "frames 3 4"]
    calibration: Float[Array, "*frames 4"]
    inverse_depths: Float[Array, "frames height width"] | Float[Array, "patches"]
    hosts: Int[Array, "edges"]
    targets: Int[Array, "edges"]
    patch_index: Int[Array, "edges"] | None
    host_pixels: Float[Array, "*observations 2"]
    pixels: Float[Array, "*observations 2"]
    weights: Float[Array, "*observations"] | None
    information: Float[Array, "*observations 2"] | Float[Array, "*observations 2 2"] | None
    mask: Bool[Array, "*observations"] | None
    baseline: Float[Array, ""] | None
    measured_depths: Float[Array, "..."] | None
    depth_sigma: Float[Array, "..."] | None
    refine_focal: bool = static()

    @classmethod
    def from_depth_maps(
        cls,
        extrinsics: Float[Array, "frames 3 4"],
        intrinsics: Float[Array, "*frames 3 3"],
        inverse_depths: Float[Array, "frames height width"],
        hosts: Int[Array, "edges"],
        targets: Int[Array, "edges"],
        pixels: Float[Array, "edges height width 2"],
        **options: Any,
    ) -> "DepthScene":
        """A scene with an inverse depth at every pixel. Entry [y, x] of a map belongs to the pixel (x, y).

        Args:
            extrinsics: `[frames, 3, 4]` or `[frames, 4, 4]`, camera from world.
            intrinsics: `[3, 3]` for one shared camera or `[frames, 3, 3]`, at the maps' resolution.
            inverse_depths: `[frames, height, width]`, one over z.
            hosts: `[edges]`, the frame whose pixels an edge moves.
            targets: `[edges]`, the frame that it moves them to.
            pixels: `[edges, height, width, 2]`, where they appear there.

        Keyword Args:
            weights: `[edges, height, width]`, multiplying the loss.
            information: `[edges, height, width, 2]`, a weight per axis inside the loss, or 2x2 matrices.
            mask: `[edges, height, width]`.
            baseline: A number. With it, an edge from a frame to itself leads to a right camera this far along x.
            measured_depths: Like `inverse_depths`, from a depth sensor, or 0 or NaN. It needs `depth_sigma`.
            depth_sigma: A number or one for each: the error in depth that counts as much as one pixel.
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
        return assemble(extrinsics, intrinsics, depths, hosts, targets, None, None, pixels, **options)

    @classmethod
    def from_patches(
        cls,
        extrinsics: Float[Array, "frames 3 4"],
        intrinsics: Float[Array, "*frames 3 3"],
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
        return assemble(inputs.poses(extrinsics), intrinsics, depths, *graph, seen, pixels, **options)

    @property
    def intrinsics(self) -> Float[Array, "*frames 3 3"]:
        """The matrices K, in the shape they were given."""
        return inputs.matrices(self.calibration, PINHOLE)

    def _measurements(self) -> Float[Array, "*observations 4+"]:
        xp, shape = namespace(self.host_pixels, self.pixels, self.baseline, self.hosts, self.targets), self.pixels.shape
        columns = [xp.broadcast_to(self.host_pixels, shape), self.pixels]
        if self.baseline is not None:
            baselines = xp.where(self.hosts == self.targets, self.baseline, 0).astype(self.pixels.dtype)
            columns.append(xp.broadcast_to(baselines.reshape(-1, *[1] * (len(shape) - 1)), (*shape[:-1], 1)))
        return xp.concatenate(columns, -1)

    def residuals(self) -> Float[Array, "*observations 2"]:
        """Transferred less observed pixels. Masked observations give zeros."""
        spatial, ends = (slice(None), *(None,) * (self.pixels.ndim - 2)), (self.hosts, self.targets)
        tables = self.extrinsics, self.calibration.reshape(-1, 4)
        depths = look_up(self.inverse_depths, self.hosts if self.patch_index is None else self.patch_index)
        measured = self._measurements()
        arguments = *(look_up(table, end)[spatial] for table in tables for end in ends), depths[..., None], measured
        harmless = np.eye(3, 4), np.eye(3, 4), np.ones(4), np.ones(4), [1], np.ones(measured.shape[-1])
        return where_unmasked(self.mask, transfer, arguments, harmless)

    def to_problem(self, fixed: Fixed | None = None) -> Problem:
        """The scene as variables "poses", "cameras" and "points", with a factor for the edges and one for any measured
        depths. You can add your own."""
        fixed, cameras, depths = fixed or Fixed(), self.calibration.reshape(-1, 4), self.inverse_depths.reshape(-1, 1)
        held = fixed.calibration(PINHOLE, cameras) if self.refine_focal else {"axes": ()}
        variables = {
            "poses": Variable(self.extrinsics, POSE, role=Role.CAMERA, **fixed.pose_values(len(self.extrinsics))),
            "cameras": Variable(cameras, CALIBRATION, role=Role.INVARIANT, **held),
            "points": Variable(
                depths,
                INVERSE_DEPTH,
                eliminate=True,
                role=Role.INVERSE_DEPTH,
                **fixed.whole_values("points", len(depths)),
            ),
        }
        return Problem(variables, (self._edge_factor(), *self._depth_factors()))

    def _edge_factor(self) -> Factor:
        frames, edges = len(self.extrinsics), len(self.hosts)
        rows = {name: getattr(self, name) for name in ("weights", "information", "mask")}
        rows["data"] = self._measurements()
        if self.baseline is not None:
            rows["has_length"] = rows["data"][..., 4] != 0
        hosts, targets, groups, grid = self.hosts, self.targets, None, self.patch_index is None
        if grid:
            rows = jax.tree.map(lambda x: x.reshape(edges, self.inverse_depths[0].size, *x.shape[3:]), rows)
        elif 4 * frames**2 <= edges:  # there are enough edges to group them by every possible pair of frames
            in_range = (hosts >= 0) & (hosts < frames) & (targets >= 0) & (targets < frames)
            groups = namespace(in_range).where(in_range, hosts * frames + targets, -1)
            hosts, targets = np.indices((frames, frames), np.int32).reshape(2, -1)
        cameras = (hosts, targets) if self.calibration.ndim > 1 else (np.zeros(len(hosts), np.int32),)
        points = Slot("points", self.hosts if grid else self.patch_index)
        slots = Slot("poses", hosts), Slot("poses", targets), *(Slot("cameras", index) for index in cameras), points
        measures = Measures.SHAPE if self.baseline is None else Measures.LENGTH
        return Factor(transfer, slots, groups=groups, grid=grid, depth=depth_in_target, measures=measures, **rows)  # type: ignore[arg-type]

    def _depth_factors(self) -> list[Factor]:
        if self.measured_depths is None or self.depth_sigma is None:
            return []
        depths, sigma = self.measured_depths.ravel(), self.depth_sigma.ravel()
        xp, known = namespace(depths, sigma), depths > 0
        data = xp.stack([xp.where(known, depths, 0), 1 / xp.where(known, sigma, 1)], 1)
        slots = (Slot("points", np.arange(len(depths), dtype=np.int32)),)
        return [Factor(depth_error, slots, data=data, mask=known, measures=Measures.LENGTH)]

    def with_values(self, values: dict[str, Array]) -> "DepthScene":
        """The scene with the values of a solved `to_problem`."""
        depths = values["points"].reshape(self.inverse_depths.shape)
        poses, calibration = values["poses"], values["cameras"].reshape(self.calibration.shape)
        return dataclasses.replace(self, extrinsics=poses, calibration=calibration, inverse_depths=depths)


def assemble(
    extrinsics: Array,
    intrinsics: Array,
    inverse_depths: Array,
    hosts: Array,
    targets: Array,
    patch_index: Array | None,
    host_pixels: Array | None,
    pixels: Array,
    *,
    weights: Array | None = None,
    information: Array | None = None,
    covariance: Array | None = None,
    mask: Array | None = None,
    baseline: Array | None = None,
    measured_depths: Array | None = None,
    depth_sigma: Array | None = None,
    refine_focal: bool = False,
) -> DepthScene:
    """From arrays of the right shapes. Depth maps have neither a `patch_index` nor `host_pixels`."""
    rows = inputs.row_options(pixels.shape[:-1], weights, information, mask, covariance)
    rows |= measured_pair(inverse_depths.shape, measured_depths=measured_depths, depth_sigma=depth_sigma)
    targets = inputs.indices("targets", targets, len(hosts))
    inputs.check_range("patch_index", patch_index, len(inverse_depths), rows["mask"])
    inputs.check_range("hosts", hosts, len(extrinsics), rows["mask"])
    inputs.check_range("targets", targets, len(extrinsics), rows["mask"])
    calibration = inputs.calibration(intrinsics, None, PINHOLE, len(extrinsics))
    if baseline is not None:
        baseline = inputs.broadcast("baseline", baseline, ())
    if host_pixels is None:
        host_pixels = np.indices(inverse_depths.shape[1:], pixels.dtype)[::-1].transpose(1, 2, 0)
        if baseline is None:
            host_pixels = _refusing_loops(host_pixels, hosts == targets, rows["mask"])
    graph = hosts, targets, patch_index, host_pixels, pixels
    return DepthScene(
        extrinsics, calibration, inverse_depths, *graph, baseline=baseline, refine_focal=refine_focal, **rows
    )


def _refusing_loops(host_pixels: Array, loops: Bool[Array, "edges"], mask: Array | None) -> Array:
    """Among depth maps, an edge from a frame to itself is meant as a stereo pair, and needs a baseline to be one.

    Traced indices cannot raise, so the pixels become NaN, which the solve refuses.
    """
    loops = loops if mask is None else loops & mask.any((1, 2))
    if is_traced(loops):
        return namespace(loops).where(loops.any(), np.nan, host_pixels)
    if loops.any():
        raise ValueError(f"edge {np.argmax(loops)} joins a frame to itself; for a stereo pair, give its baseline")
    return host_pixels
