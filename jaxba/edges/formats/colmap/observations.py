"""Which keypoint is a view of which point.

A model says so twice: each point has a track, and each keypoint has a point's id. Tools that edit one file leave the
other stale, and either can be the sound one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array
from jaxba.edges.formats.colmap.ids import find, look_up
from jaxba.edges.formats.colmap.records import UNMATCHED, Records
from jaxba.edges.io.files import FileError
from jaxba.models.scene.scene import Scene

# An error this small, as a share of the pixels' spread, comes about by chance for one wrong pairing in eight.
_NEAR = 0.5


class Observations(NamedTuple):
    images: Int[Array, "observations"]
    keys: Int[Array, "observations"]  # the keypoint within its image
    points: Int[Array, "observations"]
    pixels: Float[Array, "observations 2"]


def _support(scene: Scene) -> int:
    """How many more observations land near their keypoints than do not, if each image may be shifted as a whole."""
    if not len(scene.pixels):
        return 0
    images, errors = scene.observation_indices()[0], scene.residuals()
    # Rough poses shift an image. The few observations of a weak one must not explain themselves away.
    shifts = np.stack([np.bincount(images, x) / (np.bincount(images) + 2) for x in np.nan_to_num(errors).T], 1)
    lengths = np.fmin(np.hypot(*errors.T), np.hypot(*(errors - shifts[images]).T))
    return int(2 * (lengths <= _NEAR * np.sqrt(scene.pixels.var(0).sum())).sum() - len(lengths))


def observed(
    path: Path, records: Records, image_ids: Array, point_ids: Array, scene_with: Callable[[Observations], Scene]
) -> Scene:
    """The scene with the observations of the tracks or, if they differ and fit better, those of the keypoints."""
    counts = np.array([len(image.point_ids) for image in records.images], int)
    firsts = np.cumsum(counts) - counts
    links = np.concatenate([np.zeros(0, np.int64), *(image.point_ids for image in records.images)])

    def scene_of(images: Array, places: Array, points: Array) -> Scene:
        axes = (np.concatenate([[], *(image.keypoints[:, axis] for image in records.images)]) for axis in range(2))
        return scene_with(Observations(images, places - firsts[images], points, np.stack([x[places] for x in axes], 1)))

    tracks = records.points3D.tracks
    images, keys = look_up(path, image_ids, tracks[:, 0], "a point's track", "image"), tracks[:, 1]
    points = np.repeat(np.arange(len(point_ids), dtype=np.int32), records.points3D.lengths)
    by_tracks, places, listed = None, firsts[images] + keys, np.zeros(len(links), bool)
    if ((keys >= 0) & (keys < counts[images])).all():
        listed[places] = True
        if np.count_nonzero(listed) == len(places):
            by_tracks = scene_of(images, places, points)
            # As in COLMAP, a keypoint whose point is gone is no observation.
            agree = (links[places] == point_ids[points]).all()
            if agree and (find(point_ids, links[~listed & (links != UNMATCHED)]) < 0).all():
                return by_tracks

    linked = find(point_ids, links)
    places = np.flatnonzero(linked >= 0)
    linked_images = np.searchsorted(firsts, places, "right") - 1
    by_keypoints = scene_of(linked_images, places, linked[places])
    if by_tracks is not None:
        return by_keypoints if len(places) and _support(by_keypoints) > _support(by_tracks) else by_tracks
    first, second = (np.sort(np.int64(2**32) * a + b) for a, b in ((images, points), (linked_images, linked[places])))
    if not np.array_equal(first, second) and _support(by_keypoints) < 0:
        cause = (
            "the tracks in points3D do not lead to keypoints, and the points that the keypoints name do not fit them"
        )
        raise FileError(path, f"{cause}; the files seem to be from different models")
    return by_keypoints
