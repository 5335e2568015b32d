"""The format of "Bundle Adjustment in the Large".

A header of three counts is followed by the observations (camera, point, x, y), the cameras (rotation vector,
translation, f, k1, k2) and the points. Cameras look down -z with y up, and pixels are relative to the image's centre.
"""

from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array
from jaxba.edges.formats.export import LOSSY_HINT, Export
from jaxba.edges.io.files import FileError, writing
from jaxba.edges.io.numbers import line_of, number_blocks, write_table
from jaxba.geometry import se3, so3
from jaxba.models import inputs
from jaxba.models.catalog import Catalog
from jaxba.models.scene.scene import Scene

MAX_COUNT = 200_000_000
# Between BAL's axes and OpenCV's, both ways.
FLIP = np.array([1.0, -1.0, -1.0])


def _numbers(path: Path) -> tuple[tuple[int, int, int], np.ndarray]:
    """The header's counts and all numbers. Memory follows what the file holds, not what it claims."""
    blocks: list[np.ndarray] = []
    total, expected = 0, None
    for block in number_blocks(path):
        blocks.append(block)
        total += len(block)
        if expected is None and total >= 3:
            header = np.concatenate(blocks)[:3]
            if not all(0 <= count <= MAX_COUNT and count % 1 == 0 for count in header):
                cause = f"the header must be three counts (cameras, points, observations) of at most {MAX_COUNT:,}"
                raise FileError(path, f"{cause}, got {' '.join(f'{x:g}' for x in header)}", line_of(path, 0))
            cameras, points, observations = map(int, header)
            expected = 3 + 4 * observations + 9 * cameras + 3 * points
        if expected is not None and total > expected:
            raise FileError(path, "there are more numbers than the header's counts allow", line_of(path, expected))
    if expected is None:
        raise FileError(path, "the header of three counts (cameras, points, observations) is missing", 1)
    if total < expected:
        cause = f"the file ends after {total:,} of the {expected:,} numbers that its header promises"
        raise FileError(path, cause, line_of(path, total))
    return (cameras, points, observations), np.concatenate(blocks)


def read(path: Path) -> Scene:
    (camera_count, point_count, count), numbers = _numbers(path)
    if not np.isfinite(numbers).all():
        position = int(np.argmin(np.isfinite(numbers)))
        raise FileError(path, f"{numbers[position]} is not a finite number", line_of(path, position))
    rows, cameras, points = np.split(numbers[3:], [4 * count, 4 * count + 9 * camera_count])
    rows, cameras = rows.reshape(-1, 4), cameras.reshape(-1, 9)
    for column, (name, limit) in enumerate((("camera", camera_count), ("point", point_count))):
        index = rows[:, column]
        bad = (index < 0) | (index >= limit) | (index != np.floor(index))
        if bad.any():
            row = int(np.argmax(bad))
            cause = f"{name} index {index[row]:g} is not a whole number from 0 to {limit - 1}"
            raise FileError(path, cause, line_of(path, 3 + 4 * row + column))

    poses, indices = se3.from_parts(so3.exp(cameras[:, :3]), cameras[:, 3:6]), rows[:, :2].T.astype(np.int32, "C")
    points = points.reshape(-1, 3).copy()
    return radial_scene(poses, cameras[:, 6:], points, indices[0], indices[1], rows[:, 2:], Catalog("bal"))


def radial_scene(
    poses: Float[Array, "images 3 4"],
    cameras: Float[Array, "images 3"],
    points: Float[Array, "points 3"],
    image_index: Int[Array, "observations"],
    point_index: Int[Array, "observations"],
    pixels: Float[Array, "observations 2"],
    catalog: Catalog,
) -> Scene:
    """A scene from BAL's axes and its cameras (f, k1, k2)."""
    intrinsics = inputs.matrices(cameras[:, :1] * (1, 1, 0, 0))
    geometry, observations = (FLIP[:, None] * poses, intrinsics, points), (image_index, point_index, pixels * FLIP[:2])
    return Scene.from_observations(*geometry, *observations, model="RADIAL", distortion=cameras[:, 1:], catalog=catalog)


def write(export: Export, lossy: bool) -> None:
    """Writes one camera per image. Masked observations are left out, and the principal point moves into the pixels."""
    scene = export.scene
    more = scene.weights, scene.information, scene.right_x, scene.measured_depths, scene.local_priors or None
    if not lossy and any(x is not None for x in more):
        raise FileError(
            export.path, f"BAL cannot hold weights, information, depths or priors; to drop them, {LOSSY_HINT}"
        )
    export = export.radial("BAL", lossy)
    poses = FLIP[:, None] * np.where(export.registered[:, None, None], export.poses, np.eye(3, 4))
    cameras = np.column_stack([so3.log(poses[..., :3]), poses[..., 3], export.image_cameras(2)])
    values = np.concatenate([cameras.ravel(), export.points.ravel()])
    if not np.isfinite(values).all():
        raise FileError(export.path, "BAL cannot hold numbers that are not finite")
    with writing(export.path) as file:
        file.write(f"{len(poses)} {len(export.points)} {len(export.pixels)}\n".encode())
        write_table(file, export.images, export.point_index, *(export.centred_pixels() * FLIP[:2]).T)
        write_table(file, values)
