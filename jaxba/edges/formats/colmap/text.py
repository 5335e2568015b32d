"""The .txt files: a line for each record, and a second one for an image's keypoints."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxba.edges.formats.colmap.records import (
    SENSOR_TYPES,
    UNMATCHED,
    Camera,
    Frame,
    Image,
    Points,
    Rig,
    parameter_count,
)
from jaxba.edges.io.files import FileError
from jaxba.edges.io.lines import Line, Table, content_lines, write_ragged
from jaxba.geometry.cameras import COLMAP_MODELS

_MODELS = {model.name: model for model in COLMAP_MODELS}
_NUMBERS = re.compile(r"[-+.\deE\s]*")
_POSE = "QW, QX, QY, QZ, TX, TY, TZ"
HEADERS = {
    "cameras": "CAMERA_ID, MODEL, WIDTH, HEIGHT, PARAMS[]",
    "images": f"IMAGE_ID, {_POSE}, CAMERA_ID, NAME\n# POINTS2D[] as (X, Y, POINT3D_ID)",
    "points3D": "POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[] as (IMAGE_ID, POINT2D_IDX)",
    "rigs": f"RIG_ID, NUM_SENSORS, REF_SENSOR_TYPE, REF_SENSOR_ID, SENSORS[] as (TYPE, ID, HAS_POSE, [{_POSE}])",
    "frames": f"FRAME_ID, RIG_ID, {_POSE}, NUM_DATA_IDS, DATA_IDS[] as (SENSOR_TYPE, SENSOR_ID, DATA_ID)",
}


class _Words:
    """Takes the words of a line from the left."""

    def __init__(self, path: Path, line: Line, kind: str, most: int = -1) -> None:
        self.path, self.line, self.kind, self.left = path, line, kind, line.text.split(maxsplit=most)[::-1]

    def fail(self, cause: str) -> FileError:
        return FileError(self.path, cause, self.line.number)

    def word(self) -> str:
        if not self.left:
            raise self.fail(f"the line is too short; expected {HEADERS[self.kind].splitlines()[0]}")
        return self.left.pop()

    def numbers(self, count: int) -> Any:
        return Table.parse(self.path, [Line(self.line.number, " ".join(self.word() for _ in range(count)))]).numbers

    def integer(self) -> int:
        (number,) = self.numbers(1)
        if number % 1 or not 0 <= number < 2**32:
            raise self.fail(f"{number:g} is not a whole number from 0 to {2**32 - 1}")
        return int(number)

    def choice(self, options: Any, what: str) -> str:
        if (word := self.word()).upper() not in options:
            raise self.fail(f"{word[:40]!r} is not a known {what}")
        return word.upper()

    def sensor(self) -> tuple[int, int]:
        return SENSOR_TYPES.index(self.choice(SENSOR_TYPES, "sensor type")), self.integer()


def _camera(words: _Words) -> Camera:
    camera_id, model = words.integer(), _MODELS[words.choice(_MODELS, "camera model")]
    size = words.integer(), words.integer()
    parameters = words.numbers(len(words.left))
    if len(parameters) != parameter_count(model):
        raise words.fail(f"{model.name} has {parameter_count(model)} parameters, not {len(parameters)}")
    return Camera(camera_id, model, size, parameters)


def _rig(words: _Words) -> Rig:
    rig_id, count = words.integer(), words.integer()
    reference = words.sensor() if count else None
    others = {words.sensor(): words.numbers(7) if words.integer() else None for _ in range(count - 1)}
    return Rig(rig_id, reference, others)


def _frame(words: _Words) -> Frame:
    head = words.integer(), words.integer(), words.numbers(7)
    return Frame(*head, [(*words.sensor(), words.integer()) for _ in range(words.integer())])


def _is_keypoint_list(text: str) -> bool:
    """Whether it is not an image's first line, which has ten words or more and ends in a name."""
    words = text.split(maxsplit=40)
    return not 10 <= len(words) <= 40 or (len(words) % 3 == 0 and _NUMBERS.fullmatch(text) is not None)


def _images(path: Path) -> Iterator[Image]:
    # An image without keypoints has an empty second line, which editors remove and other tools add at will.
    image = None
    for line in content_lines(path):
        if image and _is_keypoint_list(line.text):
            table = Table.parse(path, [line])
            _, places = table.tails(0, 3, "three numbers for each keypoint: X, Y, POINT3D_ID")
            table.numbers[places[:, 2][table.numbers[places[:, 2]] == 2.0**64]] = UNMATCHED  # -1 as an unsigned number
            point_ids = table.integers(places[:, 2], "a point id", -1)
            yield image._replace(keypoints=table.numbers[places[:, :2]], point_ids=point_ids)
            image = None
            continue
        if image:
            yield image
        words = _Words(path, line, "images", 9)
        head = words.integer(), words.numbers(7), words.integer(), words.word()
        image = Image(*head, np.zeros((0, 2)), np.zeros(0, int))
    if image:
        yield image


def _points(path: Path) -> Points:
    table, what = Table.parse(path, content_lines(path)), HEADERS["points3D"]
    head, (lengths, tracks) = table.head(8, what, exact=False), table.tails(8, 2, what)
    ids, colors = table.integers(head[:, 0], "a point id"), table.integers(head[:, 4:7], "a colour", high=255)
    values = table.numbers[head]
    entries = table.integers(tracks, "a track's entry", -1)
    return Points(ids, values[:, 1:4], colors.astype(np.uint8), values[:, 7], lengths, entries)


def read(path: Path, kind: str) -> Any:
    if kind == "points3D":
        return _points(path)
    if kind == "images":
        return list(_images(path))
    records = []
    for line in content_lines(path):
        words = _Words(path, line, kind)
        records.append({"cameras": _camera, "rigs": _rig, "frames": _frame}[kind](words))
        if words.left:
            raise words.fail("the line is longer than its counts allow")
    return records


def _text(record: Camera | Image | Rig | Frame) -> Iterator[Any]:
    yield record.id
    if isinstance(record, Camera):
        yield from (record.model.name, *record.size, *record.parameters)
    elif isinstance(record, Image):
        keypoints = map("%r %r %d".__mod__, zip(*record.keypoints.T.tolist(), record.point_ids.tolist()))
        yield from (*record.pose, record.camera_id, f"{record.name}\n{' '.join(keypoints)}")
    elif isinstance(record, Rig):
        yield len(record.sensors) + bool(record.reference)
        yield from (SENSOR_TYPES[record.reference[0]], record.reference[1]) if record.reference else ()
        for (kind, sensor_id), pose in record.sensors.items():
            yield from (SENSOR_TYPES[kind], sensor_id, *([0] if pose is None else [1, *pose]))
    else:
        yield from (record.rig_id, *record.pose, len(record.data))
        yield from (word for kind, *ids in record.data for word in (SENSOR_TYPES[kind], *ids))


def write(file: IO[bytes], records: Any) -> None:
    if isinstance(records, Points):
        heads = [records.ids, *records.positions.T, *records.colors.T, records.errors]
        write_ragged(file, "%d %r %r %r %d %d %d %r", heads, " %d %d", records.tracks.T, records.lengths)
    else:
        file.writelines(f"{' '.join(map(str, _text(record)))}\n".encode() for record in records)
