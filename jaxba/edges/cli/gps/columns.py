"""What the title of a column means."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

# Where a table has several titles for one thing, the earliest here is taken.
_TITLES = {
    "east": "easting east xeasting xeast eastingx utme utmeasting utmx e",
    "north": "northing north ynorthing ynorth northingy utmn utmnorthing utmy n",
    "x": "x",
    "y": "y",
    "latitude": "latitude lat ylatitude",
    "longitude": "longitude lon long lng xlongitude",
    "z": "z up u",
    "altitude": (
        "altitude alt zaltitude absolutealtitude altitudeabovesealevel ellipsoidalheight ellipsoidheight ellh "
        "elevation elev ele relativealtitude height hgt h"
    ),
    "name": "name imagename image filename file sourcefile photo photoname label img path frame",
    "id": "imageid id",
    "width": "width",
    "latitude side": "latituderef latref ns",
    "longitude side": "longituderef lonref longref ew",
    "altitude side": "altituderef altref",
}
_MEANINGS = {title: (role, rank) for role, titles in _TITLES.items() for rank, title in enumerate(titles.split())}
_AXES = {"east": "x", "x": "x", "longitude": "x", "north": "y", "y": "y", "latitude": "y", "z": "z", "altitude": "z"}
_SIGMA_AXES = {
    **{title: _AXES[role] for title, (role, _) in _MEANINGS.items() if role in _AXES},
    **dict.fromkeys(["xy", "h", "hor", "horz", "horiz", "horizontal"], "xy"),
    **dict.fromkeys(["v", "ver", "vert", "vertical"], "z"),
    **dict.fromkeys(["", "xyz"], "xyz"),
}
# "acc" beside x, y or z is an accelerometer's reading, and an "error" is what an adjustment left.
_SIGMA = re.compile(
    r"sigma|\u03c3|standarddeviation|stddev|stdev|std|accuracy|precision|uncertainty|^sd|^s(?=[xyz]$)|(?<=^[hv])acc$"
)
_FILLERS = {"gps", "gnss", "rtk", "exif", "wgs84", "position", "pos", "coordinate", "coord", "deg", "degree", "degrees"}
_FILLERS |= {"msl", "amsl", "asl"}
# In metres, or in degrees.
_UNITS = {"km": 1e3, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "feet": 0.3048, "ftus": 1200 / 3937, "usft": 1200 / 3937}
_UNITS |= dict.fromkeys(["rad", "radians"], math.degrees(1))
_UNITS |= dict.fromkeys(["m", "meter", "meters", "metre", "metres"], 1.0)


class Column(NamedTuple):
    place: int
    unit: float | None = None  # in metres or degrees, if the title gives one


def _meaning(title: str) -> tuple[str, int, float | None] | None:
    """A role, the title's rank among those for it, and the unit."""
    if re.search(r"\w/s(ec)?\b", title[2:]):  # a speed
        return None
    words = re.findall(r"[^\W_]+", re.sub(r"^\W*(GPS|Gps|Rtk|RTK)", r"\1 ", title).lower())
    unit = next((_UNITS[word] for word in words[1:] if word in _UNITS), None)
    # A remark in brackets may name a datum, or else the quantity itself, as in "X (longitude)".
    remarks = set(re.findall(r"[^\W_]+", " ".join(re.findall(r"[(\[].*", title.lower()))))
    for ignored in (set(), remarks):
        key = "".join(word for word in words if word not in _FILLERS | _UNITS.keys() | ignored)
        if key in _MEANINGS:
            return *_MEANINGS[key], unit
        if _SIGMA.search(key) and (axes := _SIGMA_AXES.get(rest := _SIGMA.sub("", key))):
            return f"sigma {'h' if rest == 'h' else axes}", 0, unit
    return None


def is_unit(text: str) -> bool:
    return text.strip("([])").lower() in _UNITS


def columns_of(titles: Sequence[str]) -> dict[str, Column]:
    """The columns that have a meaning, by role. It raises `ValueError` if two have the same title."""
    found = sorted(
        (meaning[:2], place, meaning[2]) for place, title in enumerate(titles) if (meaning := _meaning(title))
    )
    columns = {role: Column(place, unit) for (role, _), place, unit in reversed(found)}
    for first, second in itertools.pairwise(found):
        if (
            first[::2] == second[::2]
            and first[0][0] not in ("name", "id", "width")
            and columns[first[0][0]].place == first[1]
        ):
            raise ValueError(f"the columns {titles[first[1]]!r} and {titles[second[1]]!r} mean the same; rename one")
    if "width" in columns and "altitude" in columns and titles[columns["altitude"].place].lower().startswith("h"):
        del columns["altitude"]  # it is the image's height
    if "sigma h" in columns:  # of the height if the other axes have their own, and otherwise horizontal
        columns.setdefault("sigma z" if "sigma x" in columns else "sigma xy", columns.pop("sigma h"))
    return columns
