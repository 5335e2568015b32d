"""Replaces the files of a model as a set, so that a save can be killed at any moment.

A rename replaces one file, and a model has up to five. So each name first becomes a link to its old file, by way of
one shared link. A single rename turns that towards the new files, which then take the places of their links. At every
moment, any program sees the whole old model or the whole new one.

Where there are no links, the new files wait in `_WHOLE` while the old ones are removed, and in `_MOVING` while they
are moved into place. During those few renames no model is visible, and `model_files` finds the new one.
"""

import contextlib
import shutil
from pathlib import Path

from jaxba.edges.formats.colmap.records import Records
from jaxba.edges.io.staging import inherit_access, locked

SUFFIXES = ".bin", ".txt"
NAMES = tuple(f"{kind}{suffix}" for kind in Records._fields for suffix in SUFFIXES)
_SWITCH, _WHOLE, _MOVING = ".jaxba-switch", ".jaxba-whole", ".jaxba-moving"


def is_model_file(path: Path) -> bool:
    return path.name.lower() in map(str.lower, NAMES)


def visible_files(folder: Path) -> dict[str, Path]:
    """By their names in lower case. An images.txt with no other part of a text model is someone's list of images."""
    paths = filter(is_model_file, folder.iterdir()) if folder.is_dir() else ()
    files = {path.name.lower(): path for path in paths if path.exists()}
    if not files.keys() & {"cameras.txt", "points3d.txt"}:
        files.pop("images.txt", None)
    return files


def missing(files: dict[str, Path], suffix: str) -> list[str]:
    """What a model in this encoding lacks."""
    absent = [name for kind in Records._fields if (name := kind + suffix).lower() not in files]
    return absent[:-2] if absent[-2:] == [f"rigs{suffix}", f"frames{suffix}"] else absent


def _is_complete(files: dict[str, Path]) -> bool:
    return any(not missing(files, suffix) for suffix in SUFFIXES)


def model_files(folder: Path) -> dict[str, Path]:
    files = visible_files(folder)
    return files if _is_complete(files) else visible_files(folder / _WHOLE) or files | visible_files(folder / _MOVING)


def _settle(folder: Path) -> None:
    """Makes plain files of what `model_files` finds, wherever an earlier save stopped."""
    for path in filter(is_model_file, list(folder.iterdir())):
        if path.is_symlink() and path.readlink().parts[0] == _SWITCH:
            if path.exists():
                path.resolve().replace(path)
            else:
                path.unlink()
    if not _is_complete(visible_files(folder)):
        _move_in(folder)
    for name in _SWITCH, _WHOLE, _MOVING:
        shutil.rmtree(folder / name, ignore_errors=True)


def _move_in(folder: Path) -> None:
    # COLMAP needs the cameras, so with those first out and last in it never opens half a model. Text goes before
    # binary, which hides it, and images.txt while it can still be told from a list of images.
    if (folder / _WHOLE).exists():
        old = visible_files(folder)
        for name in sorted(old, key=lambda name: (name != "cameras.txt", name != "images.txt", name)):
            old[name].unlink()
        (folder / _WHOLE).rename(folder / _MOVING)
    for path in sorted((folder / _MOVING).glob("*"), reverse=True):
        path.replace(folder / path.name)


def _prepare_links(switch: Path, old: dict[str, Path], names: set[str]) -> None:
    (switch / "old").mkdir()
    for path in old.values():
        (switch / "old" / path.name).hardlink_to(path.resolve())
    for name in names:
        (switch / name).symlink_to(Path(_SWITCH, "current", name))
    for link, target in ("current", "old"), ("next", "new"):
        (switch / link).symlink_to(target, target_is_directory=True)


def new_files(staged: Path) -> Path:
    """Where in a staging folder `publish` expects them."""
    (new := staged / "switch" / "new").mkdir(parents=True, exist_ok=True)
    return new


def publish(staged: Path, folder: Path) -> None:
    """Puts the new files in place of all model files in `folder`, with the access rights that those had."""
    new = new_files(staged)
    with locked(folder):
        _settle(folder)
        old = visible_files(folder)
        for path in new.iterdir() if old else ():
            # A file with no predecessor is as private as the most private one.
            inherit_access(old.get(path.name.lower()) or min(old.values(), key=lambda x: x.stat().st_mode), path)
        names = {path.name for path in (*old.values(), *new.iterdir())}
        try:
            _prepare_links(new.parent, old, names)
        except OSError:
            new.rename(folder / _WHOLE)
            _move_in(folder)
            _settle(folder)
            return
        try:
            switch = new.parent.rename(folder / _SWITCH)
            for name in sorted(names):
                (switch / name).replace(folder / name)
            (switch / "next").replace(switch / "current")
        finally:
            with contextlib.suppress(OSError):  # the links show a whole model too, until the next save settles them
                _settle(folder)
