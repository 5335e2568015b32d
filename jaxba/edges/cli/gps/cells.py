"""Numbers and angles as the cells of a table spell them."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.edges.io.files import FileError
from jaxba.edges.io.lines import Line

_ABSENT = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none"}
_SIDE = r"north|south|east|west|[nsew]"
_NEGATIVE = re.compile(r"s|south|w|west|1|below sea level", re.IGNORECASE)
_PART = r"(\d[\d.,]*)"
# As exiftool and maps give them: 47 deg 22' 36.8" N, or N47.37.
_MINUTES = rf"(?:{_PART}\s*['\u2032:]\s*(?:{_PART}\s*(?:\"|\u2033|'')?)?)?"
_ANGLE = re.compile(rf"({_SIDE})?\s*([-+]?){_PART}\s*(?:(?:°|deg|:)\s*{_MINUTES})?\s*({_SIDE})?", re.IGNORECASE)
_LENGTH = re.compile(r"(.*?\d)\s*(?:m\b\s*)?((?:above|below) sea level)?", re.IGNORECASE)


def _spelling(point: str, grouping: str = "") -> re.Pattern[str]:
    groups = rf"|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+" if grouping else ""
    return re.compile(rf"[-+]?(?=[{point}]?\d)(?:\d*{groups})(?:[{point}]\d*)?(?:[eE][-+]?\d+)?", re.ASCII)


_SPACES = " '\u2019\u00a0\u202f"
_SPELLINGS = (".", _spelling(".", _SPACES)), (",", _spelling(",", _SPACES))
_SPELLINGS_WITH_GROUPS = (".", _spelling(".", ",")), (",", _spelling(",", "."))


def is_absent(text: str) -> bool:
    return text.lower() in _ABSENT


def is_negative_side(text: str) -> bool:
    """Whether it says south, west or below sea level, in words or as EXIF's code."""
    return bool(_NEGATIVE.fullmatch(text))


def _terms(text: str, is_angle: bool) -> list[tuple[float, str]]:
    """Factors and numerals whose products add up to the cell's value."""
    text = text.replace("\u2212", "-")
    if is_angle and (match := _ANGLE.fullmatch(text)):
        before, sign, *parts, after = match.groups("")
        side = -1 if sign == "-" or is_negative_side(before or after) else 1
        return [(side / 60**i, part) for i, part in enumerate(parts) if part]
    if not is_angle and (match := _LENGTH.fullmatch(text)) and match[2]:
        return [(-1 if is_negative_side(match[2]) else 1, match[1].lstrip("-"))]
    return [(1, text if is_angle or not match else match[1])]


def is_number(text: str) -> bool:
    return any(form.fullmatch(_terms(text, False)[0][1]) for _, form in _SPELLINGS + _SPELLINGS_WITH_GROUPS)


def values(path: Path, cells: Sequence[tuple[Line, bool]], delimiter: str) -> Float[Array, "cells"]:
    """Reads cells, marked as angles or not, with the one decimal mark that fits them all. Absent ones are NaN."""
    terms = [
        (i, factor, Line(cell.number, numeral))
        for i, (cell, is_angle) in enumerate(cells)
        if not is_absent(cell.text)
        for factor, numeral in _terms(cell.text, is_angle)
    ]
    spellings = _SPELLINGS + _SPELLINGS_WITH_GROUPS
    misfits = [[cell for *_, cell in terms if not form.fullmatch(cell.text)] for _, form in spellings]
    if all(misfits):
        cell = min(misfits, key=len)[0]
        raise FileError(
            path, f"{cell.text[:40]!r} is not a number{' like the others' * is_number(cell.text)}", cell.number
        )
    chosen = misfits.index([])
    if chosen == 1 and not misfits[2] and delimiter != ";":
        cell = misfits[0][0]
        raise FileError(
            path,
            f"the comma in {cell.text!r} may mark decimals or thousands; write it with a decimal point alone",
            cell.number,
        )
    point = spellings[chosen][0]
    plain = str.maketrans({**dict.fromkeys(f".,{_SPACES}"), point: "."})
    sums = np.array([np.nan if is_absent(cell.text) else 0 for cell, _ in cells], float)
    for i, factor, cell in terms:
        if np.isinf(number := float(cell.text.translate(plain))):
            raise FileError(path, "a number is not finite", cell.number)
        sums[i] += factor * number
    return sums
