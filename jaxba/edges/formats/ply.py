"""A scene's points and colours as a binary PLY file, for viewers. It cannot be read back."""

import numpy as np

from jaxba.edges.formats.export import Export
from jaxba.edges.io.files import writing


def write(export: Export, lossy: bool) -> None:
    points, colors = export.points[export.live_points], export.colors[export.live_points]
    # Some readers take only floats, which are too coarse for a scene that is far from the origin.
    kind, dtype = ("double", "<f8") if export.scene.origin else ("float", "<f4")
    vertices = np.empty(len(points), [("position", dtype, 3), ("color", "u1", 3)])
    vertices["position"], vertices["color"] = points, colors
    properties = [*(f"{kind} {axis}" for axis in "xyz"), *(f"uchar {name}" for name in ("red", "green", "blue"))]
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    with writing(export.path) as file:
        file.write("\n".join([*header, *(f"property {p}" for p in properties), "end_header\n"]).encode())
        file.write(vertices.data)
