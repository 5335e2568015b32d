"""Points with their lists of views, as Bundler and NVM store them: x y z, r g b, n, then n times image, key, x, y."""

from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from jaxba.arrays import Array
from jaxba.edges.formats.export import Export
from jaxba.edges.io.lines import Table, write_ragged


class Tracks(NamedTuple):
    points: Float[Array, "points 3"]
    colors: UInt8[Array, "points 3"]
    lengths: Int[Array, "points"]
    images: Int[Array, "observations"]
    keys: Int[Array, "observations"]
    pixels: Float[Array, "observations 2"]

    @classmethod
    def parse(cls, table: Table, images: int) -> "Tracks":
        """From a table with a row for each point."""
        what = "a point's position, colour and number of views, then four numbers for each view"
        head, (lengths, views) = table.head(7, what, exact=False), table.tails(7, 4, what)
        table.refuse(table.numbers[head[:, 6]] != lengths, "the number of views differs from the views that follow")
        colors = table.integers(head[:, 3:6], "a colour", high=255).astype(np.uint8)
        cameras = table.integers(views[:, 0], "a camera index", high=images - 1)
        indices = cameras, table.integers(views[:, 1], "a key", -1)
        return cls(table.numbers[head[:, :3]], colors, lengths, *indices, table.numbers[views[:, 2:]])

    @classmethod
    def joined(cls, parts: Sequence["Tracks"]) -> "Tracks":
        return cls(*map(np.concatenate, zip(*parts)))

    @property
    def point_index(self) -> Int[Array, "observations"]:
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)

    @classmethod
    def of(
        cls, export: Export, pixels: Float[Array, "kept 2"], chosen: Bool[Array, "points"] | bool = True
    ) -> "Tracks":
        chosen = export.live_points & chosen
        order = export.by_point[chosen[export.point_index[export.by_point]]]
        per_point = export.points[chosen], export.colors[chosen], export.track_lengths[chosen]
        return cls(*per_point, export.images[order], export.keypoint_index[order], pixels[order])

    def write(self, file: IO[bytes], separator: str) -> None:
        head = separator.join(["%r %r %r", "%d %d %d", "%d"])
        heads, views = [*self.points.T, *self.colors.T, self.lengths], [self.images, self.keys, *self.pixels.T]
        write_ragged(file, head, heads, " %d %d %r %r", views, self.lengths)
