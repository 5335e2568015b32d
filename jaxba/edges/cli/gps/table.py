"""Splits a table into rows, and finds out which column is which."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxba.edges.cli.gps.cells import is_absent, is_number
from jaxba.edges.cli.gps.columns import Column, columns_of, is_unit
from jaxba.edges.cli.labels import Labels
from jaxba.edges.io.files import FileError
from jaxba.edges.io.lines import Line, all_lines

HINT = "add a header that names the columns, such as name,latitude,longitude,altitude or name,x (m),y (m),z (m)"
PLANES = ("east", "north"), ("x", "y"), ("longitude", "latitude")
_DELIMITERS, _FIRST_LINES = "\t;,| ", 50
_DEVIATION = re.compile(r"\W*(s.?|sig.*|std.*|\W*)\W*", re.IGNORECASE)
# OpenDroneMap's geo.txt starts with its coordinate system, and has columns in this order.
_SYSTEM = re.compile(r"EPSG:\d+(\+\d+)?|\+proj=.*|WGS84( UTM \w+)?", re.IGNORECASE)
# WGS 84, and the continents' datums that are within two metres of it.
_DEGREES = re.compile(
    r"EPSG:(4326|4979|4258|4269|4283|6318|6668|7844)\b.*|\+proj=l(ongla|atlong).*|WGS84", re.IGNORECASE
)
_GEO_TXT = "name {} z yaw pitch roll hacc vacc"


class Row(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: Column | None) -> str:
        return self.cells[column.place] if column and column.place < len(self.cells) else ""


class _Header(NamedTuple):
    line: Line
    titles: list[str]
    columns: dict[str, Column]
    delimiter: str


class Layout(NamedTuple):
    rows: list[Row]
    columns: dict[str, Column]
    delimiter: str


def _rows(path: Path, lines: Sequence[Line], delimiter: str) -> list[Row]:
    """A quoted cell may span lines."""
    texts = (f"{line.text.expandtabs(1) if delimiter == ' ' else line.text}\n" for line in lines)
    reader, rows, start = csv.reader(texts, delimiter=delimiter, skipinitialspace=True), [], 0
    try:
        for cells in reader:
            rows.append(Row(lines[start].number, [cell.strip() for cell in cells]))
            start = reader.line_num
    except csv.Error as error:
        raise FileError(path, str(error), lines[start].number) from None
    return [row for row in rows if any(row.cells)]


def _is_data(line: Line) -> bool:
    return not line.text.startswith("#")


def _with_whole_names(row: Row, labels: Labels) -> Row:
    """Between spaces, a name that has spaces itself is the longest start of the line that fits an image."""
    starts = (" ".join(row.cells[:count]) for count in range(min(len(row.cells) - 3, 40), 1, -1))
    name = next((start for start in starts if labels.named(start)), None)
    return Row(row.number, [name, *row.cells[name.count(" ") + 1 :]]) if name else row


def _body(path: Path, lines: Sequence[Line], delimiter: str, labels: Labels) -> list[Row]:
    rows = _rows(path, list(filter(_is_data, lines)), delimiter)
    return [_with_whole_names(row, labels) for row in rows] if delimiter == " " else rows


def _name_column(path: Path, header: _Header, rows: Sequence[Row], labels: Labels) -> Column:
    """The one that names the most images. Numbers may only count the rows, so they are the last choice."""
    titled, ids = header.columns.get("name"), header.columns.get("id")
    taken = {column.place for role, column in header.columns.items() if role not in ("name", "id")}

    def merit(column: Column) -> tuple[int, ...]:
        cells = {row.cell(column) for row in rows}
        if names := list(filter(labels.named, cells)):
            return True, not all(map(is_number, names)), column == titled, len(names), column != ids
        return False, column == titled, any(re.search(r"\.[A-Za-z]{3,4}$", cell) for cell in cells), column == ids

    if not (candidates := [Column(i) for i in range(len(header.titles)) if i not in taken]):
        raise FileError(path, "no column names the images", header.line.number)
    return max(candidates, key=merit)


def _as_header(path: Path, line: Line) -> _Header | None:
    if _SYSTEM.fullmatch(line.text):
        titles = _GEO_TXT.format("lon lat" if _DEGREES.fullmatch(line.text) else "x y").split()
        return _Header(line, titles, columns_of(titles), " ")
    for delimiter in _DELIMITERS:
        text = line.text.lstrip("#% ")
        if delimiter == " ":  # a unit belongs to its title, "Image name" is one, and "Columns:" is none
            text = re.sub(r"(?i)^\w+: | +(?=[(\[]|name\b)", "", text)
        titles = [cell for row in _rows(path, [Line(line.number, text)], delimiter) for cell in row.cells]
        try:
            columns = columns_of(titles)
        except ValueError as error:
            if _is_data(line):
                raise FileError(path, str(error), line.number) from None
            continue
        if any(columns.keys() >= set(plane) for plane in PLANES):
            return _Header(line, titles, columns, delimiter)
    return None


def _is_mere_comment(header: _Header, rows: Sequence[Row], labels: Labels) -> bool:
    """Whether it is a remark above lines of IMAGE X Y Z, and any further numbers there are standard deviations."""
    columns, roles = header.columns, {column.place: role for role, column in header.columns.items()}
    names = (row.cell(columns.get("name", columns.get("id"))) for row in rows if len(row.cells) > 3)
    if not columns.keys() & {"z", "altitude"} or not any(labels.named(x) or labels.is_id(x) for x in names):
        return True
    plain = (roles.get(1), roles.get(2)) in PLANES[:2] and header.delimiter == " "
    return plain and all(map(_DEVIATION.fullmatch, header.titles[4:]))


def _titled(path: Path, lines: Sequence[Line], labels: Labels) -> Layout | None:
    """The table under the last header before the data. A header may be a comment, and have a title above it."""
    header = None
    for line in lines[:_FIRST_LINES]:
        header = _as_header(path, line) or header
        if header and _is_data(line) and not _SYSTEM.fullmatch(line.text):
            break
    if not header:
        return None
    rows = _body(path, [line for line in lines if line.number > header.line.number], header.delimiter, labels)
    if rows and any(map(is_unit, rows[0].cells)) and not any(map(is_number, rows[0].cells)):
        units = itertools.zip_longest(header.titles, rows.pop(0).cells, fillvalue="")
        header.columns.update(columns_of([f"{title} ({unit})" for title, unit in units]))
    if not _is_data(header.line) and _is_mere_comment(header, rows, labels):
        return None
    if not header.columns.keys() & {"z", "altitude"}:
        raise FileError(path, "no column is titled as an altitude, or z", header.line.number)
    for row in () if _SYSTEM.fullmatch(header.line.text) else rows:
        # Between spaces, a title of two words would shift all the others.
        fewer = header.delimiter == " " and len(row.cells) < len(header.titles)
        if (fewer or any(row.cells[len(header.titles) :])) and any(map(labels.named, row.cells)):
            titles = f"the {len(header.titles)} titles on line {header.line.number}"
            raise FileError(path, f"it has {'fewer' if fewer else 'more'} cells than {titles}", row.number)
    return Layout(rows, header.columns | {"name": _name_column(path, header, rows, labels)}, header.delimiter)


def _untitled(path: Path, lines: Sequence[Line], labels: Labels) -> Layout:
    """IMAGE X Y Z, then one or three standard deviations or none."""

    def fitting(delimiter: str) -> int:
        rows = _body(path, list(itertools.islice(filter(_is_data, lines), _FIRST_LINES)), delimiter, labels)
        return sum(len(row.cells) > 3 and all(map(is_number, row.cells[1:4])) for row in rows)

    delimiter = max(_DELIMITERS, key=fitting)
    rows = _body(path, lines, delimiter, labels)
    for row in rows:
        while row.cells[4:] and is_absent(row.cells[-1]):
            row.cells.pop()
        if len(row.cells) not in (4, 5, 7) and (labels.named(row.cells[0]) or labels.is_id(row.cells[0])):
            cause = "expected IMAGE X Y Z, then one or three standard deviations or none"
            raise FileError(path, f"{cause}; or {HINT}", row.number)
    roles = "name", "x", "y", "z", "sigma xyz", "sigma y", "sigma z"
    return Layout(rows, {role: Column(i) for i, role in enumerate(roles)}, delimiter)


def layout_of(path: Path, labels: Labels) -> Layout:
    lines = list(all_lines(path, keep_tabs=True))
    layout = _titled(path, lines, labels) or _untitled(path, lines, labels)
    if layout.rows and "\n" in layout.rows[-1].cells[-1] and sum(line.text.count('"') for line in lines) % 2:
        raise FileError(path, "a quote is never closed", layout.rows[-1].number)
    return layout
