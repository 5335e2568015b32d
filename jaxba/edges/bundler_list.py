"""The list of images that goes with a Bundler file: a line for each camera, with a name and maybe `0 FOCAL`."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from jaxba.edges.files import uncompressed_name
from jaxba.edges.lines import all_lines

_FOCAL = re.compile(r"\s[01]\s+[-+]?\.?\d[-+.\deE]*$")


def _places(path: Path) -> list[Path]:
    """Where tools put it, the most specific first. Bundler itself keeps its results one folder down."""
    stem = uncompressed_name(path).stem
    names = f"{stem}.list.txt", f"{stem.removesuffix('.bundle')}.list.txt", *["list.rd.txt"] * stem.endswith(".rd")
    folder = path.absolute().parent
    above = [folder.parent / "list.txt"] * (folder.name == "bundle")
    return [*(path.with_name(name) for name in (*names, "list.txt")), *above]


def find(path: Path, count: int) -> tuple[Path, tuple[str, ...]] | None:
    """The list and its lines. One of another length belongs to another reconstruction."""
    for place in filter(Path.is_file, _places(path)):
        lines = tuple(line.text for line in itertools.islice(all_lines(place), count + 1))
        if len(lines) == count:
            return place, lines
    return None


def name_on(line: str) -> str:
    return _FOCAL.sub("", line).rstrip()


def line_for(name: str) -> str:
    return name if name_on(name) == name else f"{name} 0 0"


def destination(path: Path, names: Sequence[str]) -> Path | None:
    """Where to write these names so that `find` gives them, or None if it does already."""
    found, (own, *others) = find(path, len(names)), _places(path)
    if found and list(map(name_on, found[1])) == list(names):
        return None
    common = path.with_name("list.txt")
    if any(place.exists() for place in (own, *others[: others.index(common)])):
        return own
    bundles = {*path.parent.glob("*.[oO][uU][tT]*"), *path.parent.glob("bundle/*.out")}
    # A list.txt is replaced only together with the one file that it can belong to.
    return common if bundles == {path} or not any(place.exists() for place in others) else own
