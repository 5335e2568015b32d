"""What the title of a column means."""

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
        "elevation elev ele height hgt h"
    ),
    "name": "name imagename image filename file sourcefile photo label img path id imageid",
    "latitude side": "latituderef",
    "longitude side": "longituderef",
    "altitude side": "altituderef",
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
_METRES = {"km": 1e3, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "feet": 0.3048}
_METRES |= dict.fromkeys(["m", "meter", "meters", "metre", "metres"], 1.0)


class Column(NamedTuple):
    place: int
    metres: float | None = None  # in its unit, if the title gives one


def _meaning(title: str) -> tuple[str, int, float | None] | None:
    """A role, the title's rank among those for it, and the unit."""
    words = re.findall(r"[^\W_]+", re.sub(r"^\W*(GPS|Gps|Rtk|RTK)", r"\1 ", title).lower())
    metres = next((_METRES[word] for word in words[1:] if word in _METRES), None)
    # A remark in brackets may name a datum, or else the quantity itself, as in "X (longitude)".
    remarks = set(re.findall(r"[^\W_]+", " ".join(re.findall(r"[(\[].*", title.lower()))))
    for ignored in (set(), remarks):
        key = "".join(word for word in words if word not in _FILLERS | _METRES.keys() | ignored)
        if key in _MEANINGS:
            return *_MEANINGS[key], metres
        if _SIGMA.search(key) and (axes := _SIGMA_AXES.get(rest := _SIGMA.sub("", key))):
            return f"sigma {'h' if rest == 'h' else axes}", 0, metres
    return None


def is_unit(text: str) -> bool:
    return text.strip("([])").lower() in _METRES


def columns_of(titles: Sequence[str]) -> dict[str, Column]:
    """The columns that have a meaning, by role. It raises `ValueError` if two have the same title."""
    found = sorted(
        (meaning[:2], place, meaning[2]) for place, title in enumerate(titles) if (meaning := _meaning(title))
    )
    columns = {role: Column(place, metres) for (role, _), place, metres in reversed(found)}
    for first, second in zip(found, found[1:]):  # noqa: RUF007
        if first[0] == second[0] and first[0][0] != "name" and columns[first[0][0]].place == first[1]:
            raise ValueError(f"the columns {titles[first[1]]!r} and {titles[second[1]]!r} mean the same; rename one")
    if "sigma h" in columns:  # of the height if the other axes have their own, and otherwise horizontal
        columns.setdefault("sigma z" if "sigma x" in columns else "sigma xy", columns.pop("sigma h"))
    return columns
