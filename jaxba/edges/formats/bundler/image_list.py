"""The list of images that goes with a Bundler file: a line for each camera, with a name and maybe `0 FOCAL`."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxba.edges.io.files import FileError, uncompressed_name
from jaxba.edges.io.lines import all_lines, content_lines

_FOCAL = re.compile(r"\s[01]\s+[-+]?\.?\d[-+.\deE]*$")


def _places(path: Path) -> list[Path]:
    """Where tools put it, the most specific first. Bundler itself keeps its results one folder down."""
    stem = uncompressed_name(path).stem
    names = f"{stem}.list.txt", f"{stem.removesuffix('.bundle')}.list.txt", *["list.rd.txt"] * stem.endswith(".rd")
    folder = path.absolute().parent
    above = [folder.parent / "list.txt"] * (folder.name == "bundle")
    return [*(folder / name for name in (*names, "list.txt")), *above]


def find(path: Path, count: int) -> tuple[Path, tuple[str, ...]] | None:
    """The list and its lines. One of another length belongs to another reconstruction."""
    for rank, place in enumerate(_places(path)):
        with contextlib.suppress(FileError):  # a list that is absent or unreadable must not keep the model from loading
            lines = tuple(line.text for line in itertools.islice(all_lines(place), count + 1))
            if len(lines) == count:
                return place, lines
            if not lines and not rank:  # its own list is empty, which says that the others are not for it
                break
    return None


def _present_list(path: Path) -> Path | None:
    """Of the Bundler file that is at `path` now."""
    with contextlib.suppress(ValueError, StopIteration):
        return (found := find(path, int(next(content_lines(path)).text.split()[0]))) and found[0]
    return None


def name_on(line: str) -> str:
    return _FOCAL.sub("", line).rstrip()


def line_for(name: str) -> str:
    return name if name_on(name) == name else f"{name} 0 0"


def destination(path: Path, names: Sequence[str] | None, count: int) -> Path | None:
    """Where to write these names so that `find` gives them, or None if it does already."""
    found, (own, *others) = find(path, count), _places(path)
    if names is None:  # the file may keep the list that it has, but must not gain one
        return own if found and found[0] != _present_list(path) else None
    if found and list(map(name_on, found[1])) == list(names):
        return None
    common = path.absolute().with_name("list.txt")
    if not any(map(os.path.exists, (own, *others))):
        return common
    # A list.txt is replaced only together with the one file that it belongs to.
    bundles = {*path.parent.glob("*.[oO][uU][tT]*"), *path.parent.glob("bundle/*.out")}
    return common if bundles == {path} and _present_list(path) == common else own
