"""Turns inverse depths into points in the world, with their observations."""

import jax
import numpy as np

from jaxba.arrays import is_traced
from jaxba.geometry import se3
from jaxba.models.depth.scene import DepthScene
from jaxba.models.depth.transfer import PINHOLE
from jaxba.models.scene.scene import Scene


def to_scene(depths: DepthScene) -> Scene:
    """The `Scene` of a `DepthScene`, which is what `save` writes for one. It runs outside `jit`.

    Each positive inverse depth becomes a point, seen in its host and in the target of each edge with any weight. Where
    several edges repeat a view, the first counts. Stereo edges, weights and patches without an edge are left out.
    """
    if is_traced(depths):
        raise TypeError("to_scene runs outside jit")
    depths = jax.device_get(depths)
    edges, inverse_depths = depths.to_problem().factors[0], depths.inverse_depths.ravel()
    size, seen = None, edges.active()
    if depths.patch_index is None:
        frames, height, width = depths.inverse_depths.shape
        size, hosts = np.array([width, height]), np.repeat(np.arange(frames), height * width)
        host_pixels = np.tile(depths.host_pixels.reshape(-1, 2), (frames, 1))
        rows, places = np.nonzero(seen & (depths.hosts != depths.targets)[:, None])
        point_index = depths.hosts[rows] * (height * width) + places
        pixels = edges.data[rows, places, 2:4]
    else:
        hosts, host_pixels = np.full(len(inverse_depths), -1), np.zeros((len(inverse_depths), 2))
        named = np.flatnonzero(edges.unmasked())
        hosts[depths.patch_index[named]] = depths.hosts[named]
        host_pixels[depths.patch_index[named]] = depths.host_pixels[named]
        rows = np.flatnonzero(seen & (depths.hosts != depths.targets))
        point_index, pixels = depths.patch_index[rows], depths.pixels[rows]

    kept = (hosts >= 0) & (inverse_depths > 0) & np.isfinite(inverse_depths)
    hosts, host_pixels, numbers = hosts[kept], host_pixels[kept], np.cumsum(kept) - 1
    calibrations = np.broadcast_to(depths.calibration, (len(depths.extrinsics), 4))[hosts]
    local = PINHOLE.unproject(calibrations, host_pixels) / inverse_depths[kept, None]
    points = se3.apply(se3.inverse(depths.extrinsics)[hosts], local)
    own = np.flatnonzero(kept[point_index])
    image_index = np.r_[hosts, depths.targets[rows[own]]]
    point_index, pixels = np.r_[np.arange(len(points)), numbers[point_index[own]]], np.r_[host_pixels, pixels[own]]
    first = np.unique(point_index * len(depths.extrinsics) + image_index, return_index=True)[1]
    observations = image_index[first], point_index[first], pixels[first]
    return Scene.from_observations(depths.extrinsics, depths.intrinsics, points, *observations, image_size=size)
