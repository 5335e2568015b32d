"""Finds a model's files, reads them and writes them."""

import collections
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

from jaxba.edges.formats.colmap import binary, switch, text
from jaxba.edges.formats.colmap.from_scene import from_scene
from jaxba.edges.formats.colmap.records import Records
from jaxba.edges.formats.colmap.switch import model_files
from jaxba.edges.formats.colmap.to_scene import to_scene
from jaxba.edges.formats.export import LOSSY_HINT, Export
from jaxba.edges.io.files import FileError, check_writable, os_errors
from jaxba.edges.io.staging import staging
from jaxba.models.scene.scene import Scene

_ENCODINGS: dict[str, tuple[str, ModuleType]] = {"colmap": (".bin", binary), "colmap-text": (".txt", text)}
DATABASE = (
    "a COLMAP database holds keypoints and matches, but no poses or points; "
    "`colmap mapper` builds a model from it, in a folder such as sparse/0"
)


def locate(path: Path) -> Path:
    """The folder of the model that a path stands for: itself, a file's own, or the one in the usual places below."""
    with os_errors(path):
        if not path.is_dir():
            return path.parent
        if model_files(path):
            return path
        patterns = "*", "*/sparse", "sparse/*", "*/sparse/*"
        below = {x for pattern in patterns for x in path.glob(pattern) if not x.name.startswith(".")}
        models = sorted(x for x in below if os.access(x, os.R_OK) and model_files(x))
    if len(models) > 1:
        raise FileError(path, f"it holds several models; name one of {', '.join(map(str, models[:10]))}")
    if not models:
        hint = f"; {DATABASE}" if any(path.glob("*.db")) else ""
        raise FileError(path, f"it holds no COLMAP model (cameras, images and points3D, .bin or .txt){hint}")
    return models[0]


def files_at(folder: Path) -> list[Path]:
    """All that can be part of a model in this folder, present or not. A save replaces or removes them."""
    with os_errors(folder):
        return [*(folder / name for name in switch.NAMES), *model_files(folder).values()]


def read(path: Path) -> Scene:
    """Reads the model in a folder, binary before text as COLMAP does, or the one that a file belongs to."""
    with os_errors(path):
        files = model_files(folder := locate(path))
    lacking = {}
    for name, (suffix, encoding) in _ENCODINGS.items():
        if path.is_dir() or path.suffix.lower() == suffix:
            found = {kind: files[key] for kind in Records._fields if (key := f"{kind}{suffix}".lower()) in files}
            lacking[len(found)] = switch.missing(files, suffix)
            if not lacking[len(found)]:
                records = Records(**{kind: encoding.read(file, kind) for kind, file in found.items()})
                return to_scene(folder, records, name)
    raise FileError(folder, f"the model lacks {' and '.join(lacking[max(lacking)])}")


def confused_names(names: list[str]) -> list[str]:
    """The names that COLMAP cannot tell apart in a text model, where it reads each up to its first space."""
    counts = collections.Counter(name.split(" ")[0] for name in set(names))
    return [name for name in names if counts[name.split(" ")[0]] > 1]


def _sync(path: Path) -> None:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def write(export: Export, lossy: bool, format_name: str) -> None:
    folder, (suffix, encoding) = export.path, _ENCODINGS[format_name]
    check_writable(folder, is_folder=True)
    if encoding is text:
        # A model that came as text loses nothing by going back.
        if (confused := confused_names(export.one_line_names())) and not lossy and export.catalog.format != format_name:
            cause = f"COLMAP cuts names in a text model at the first space, and would take {confused[0]!r} for another"
            raise FileError(folder, f"{cause} image; use the binary format, or {LOSSY_HINT}")
        if (folder / "images.txt").exists() and "images.txt" not in model_files(folder):
            raise FileError(folder / "images.txt", "it is not part of a model, and would be overwritten")
    records = from_scene(export, lossy)
    with os_errors(folder), staging(folder) as staged:
        with ThreadPoolExecutor(3) as waiting:  # the disk takes one file while the next is being encoded
            synced = []
            for kind, part in records._asdict().items():
                if part is not None:
                    with open(path := switch.new_files(staged) / f"{kind}{suffix}", "wb", buffering=2**20) as file:
                        file.write(f"# {text.HEADERS[kind]}\n".encode() if encoding is text else b"")
                        encoding.write(file, part)
                    synced.append(waiting.submit(_sync, path))
            for each in synced:
                each.result()
        switch.publish(staged, folder)
