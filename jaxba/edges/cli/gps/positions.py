"""From a table's rows to the positions of a scene's images."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array
from jaxba.edges.cli.gps import cells
from jaxba.edges.cli.gps.columns import Column
from jaxba.edges.cli.gps.table import HINT, PLANES, Layout, Row, layout_of
from jaxba.edges.cli.labels import Labels
from jaxba.edges.io.files import FileError
from jaxba.edges.io.lines import Line, refuse_first


class Place(NamedTuple):
    """On the WGS 84 ellipsoid, in degrees and metres."""

    latitude: float
    longitude: float
    altitude: float


class Positions(NamedTuple):
    images: Int[Array, "n"]
    positions: Float[Array, "n 3"]
    sigmas: Float[Array, "n 3"]  # NaN where the table has none
    origin: Place | None  # of east, north and up, if the table is in degrees
    strangers: int  # rows that name no image of the scene, as for one that was never registered
    unfixed: int  # rows without a position


def _matched(path: Path, layout: Layout, labels: Labels) -> tuple[list[Row], Int[Array, "rows"]]:
    """The rows that name an image, and those images."""
    names = [row.cell(layout.columns["name"]) for row in layout.rows]
    rows, images, number = [], [], None
    first_names: dict[int, str] = {}
    try:
        labels.check_numbering(names)
        for row, name in zip(layout.rows, names):
            number = row.number
            if name and (image := labels.find(name)) is not None:
                if first_names.setdefault(image, name) != name:
                    raise ValueError(f"{name!r} fits the same image as {first_names[image]!r}")
                rows.append(row)
                images.append(image)
    except ValueError as error:
        raise FileError(path, str(error), number) from None
    if not rows:
        example = labels.names[0] if labels.names else next(iter(labels.by_id), 0)
        cause = f"no line is IMAGE X Y Z for an image of the scene, such as {example!r}"
        raise FileError(path, f"{cause}; give names or id:NUMBER, or {HINT}")
    return rows, np.array(images)


def _look_like_degrees(positions: Float[Array, "n 3"]) -> bool:
    """Whether they lie close together for their distance from zero, and within the range of angles."""
    plane = positions[np.isfinite(positions).all(1) & positions[:, :2].any(1), :2]
    if not len(plane):
        return False
    middle = np.median(plane, 0)
    # The second measure of their spread holds beside wild fixes too.
    spreads = 200 * np.ptp(plane, axis=0).max(), 500 * np.percentile(abs(plane - middle).max(1), 75)
    return any(0 < spread < abs(middle).max() <= 180 for spread in spreads)


def _numbers(path: Path, layout: Layout, rows: list[Row], plane: tuple[str, str]) -> Float[Array, "rows 6"]:
    """The position and its standard deviations. Lengths are in the unit of the first axis, or else in metres."""
    known, is_geodetic = layout.columns, plane == PLANES[2]
    roles = [*plane, next(role for role in ("z", "altitude")[:: -1 if is_geodetic else 1] if role in known)]
    chosen: list[Column | None] = [known[role] for role in roles]
    chosen += [known.get(f"sigma {axes}") for axes in ("x", "y", "z", "xy", "xyz")]
    texts = [(Line(row.number, row.cell(x)), is_geodetic and i < 2) for row in rows for i, x in enumerate(chosen)]
    numbers = cells.values(path, texts, layout.delimiter).reshape(len(rows), -1)
    unit = 1.0 if is_geodetic else known[plane[0]].unit
    if unit is None and known[roles[2]].unit not in (None, 1):
        raise FileError(path, "the height is not in metres and the other axes have no unit; add it to their titles")
    numbers *= [column.unit / (unit or 1) if column and column.unit else 1 for column in chosen]
    for axis, role in enumerate(roles):
        negative = [cells.is_negative_side(row.cell(known.get(f"{role} side"))) for row in rows]
        numbers[negative, axis] = -abs(numbers[negative, axis])
    sigmas = numbers[:, 3:6]
    for general in numbers[:, [6, 6, 7]], numbers[:, [7]]:
        sigmas = np.where(np.isnan(sigmas), general, sigmas)
    return np.c_[numbers[:, :3], sigmas]


def _local(geodetic: Float[Array, "n 3"]) -> tuple[Float[Array, "n 3"], Place]:
    """East, north and up from the fix that is nearest to the middle of all, which a wild one cannot be."""
    import pymap3d

    longitudes, latitudes, altitudes = geodetic.T
    fixes = np.stack(pymap3d.geodetic2ecef(latitudes, longitudes, altitudes), 1)
    middle = np.argmin(np.linalg.norm(fixes - np.median(fixes, 0), axis=1))
    origin = Place(*geodetic[middle, [1, 0, 2]].tolist())
    return np.stack(pymap3d.ecef2enu(*fixes.T, *origin), 1), origin


def read(path: Path, labels: Labels) -> Positions:
    layout = layout_of(path, labels)
    rows, images = _matched(path, layout, labels)
    refuse = functools.partial(refuse_first, path, [row.number for row in rows])
    planes = [plane for plane in PLANES if layout.columns.keys() >= set(plane)]
    filled = [x for x in planes if not all(cells.is_absent(row.cell(layout.columns[x[0]])) for row in rows)]
    for plane in filled or planes:
        numbers = _numbers(path, layout, rows, plane)
        if plane == PLANES[2] or layout.columns[plane[0]].unit or not _look_like_degrees(numbers[:, :3]):
            break
    else:
        raise FileError(path, f"these look like latitudes and longitudes, which no title says; {HINT}")
    absent, is_geodetic = np.isnan(numbers[:, :3]), plane == PLANES[2]
    # A receiver without a fix reports zeros.
    fixed = ~absent.all(1) & ~(is_geodetic & ~numbers[:, :2].any(1))
    refuse(fixed & absent.any(1), "a coordinate is missing")
    refuse(fixed & (numbers[:, 3:] <= 0).any(1), "expected positive standard deviations")
    refuse(is_geodetic & (abs(numbers[:, :2]) > (360, 90)).any(1), "a latitude or a longitude is out of range")
    if not fixed.any():
        raise FileError(path, "no image of the scene has a position")
    positions, origin = _local(numbers[fixed, :3]) if is_geodetic else (numbers[fixed, :3], None)
    counts = len(layout.rows) - len(rows), int((~fixed).sum())
    return Positions(images[fixed], positions, numbers[fixed, 3:], origin, *counts)
