"""`load` and `save`, and which format a path stands for."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxba.arrays import aligned
from jaxba.edges.formats import bal, ply, tum
from jaxba.edges.formats.bundler import nvm
from jaxba.edges.formats.bundler import out as bundler
from jaxba.edges.formats.colmap import folder as colmap
from jaxba.edges.formats.colmap.switch import is_model_file, model_files
from jaxba.edges.formats.export import Export
from jaxba.edges.formats.graphs.read import read as read_graph
from jaxba.edges.formats.graphs.write import write as write_graph
from jaxba.edges.io.files import (
    COMPRESSIONS,
    FileError,
    check_apart,
    check_writable,
    first_bytes,
    is_same,
    os_errors,
    uncompressed_name,
)
from jaxba.models.catalog import Source, Ticket
from jaxba.models.depth.points import to_scene
from jaxba.models.depth.scene import DepthScene
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.scene import Scene

Location = str | os.PathLike[str]


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    first_words: tuple[str, ...]  # by which a file is recognised under any name
    read: Callable[[Path], Any] | None
    write: Callable[[Any, Path, bool], None]
    holds: frozenset[str] = frozenset()  # besides poses, cameras and observations


def _exporting(write: Callable[..., None], **options: Any) -> Callable[[Any, Path, bool], None]:
    return lambda scene, path, lossy: write(Export(scene, path), lossy, **options)


_ALL = frozenset({"image names", "colours", "ids", "unmatched keypoints", "image sizes", "shared cameras", "rigs"})
_NAMES_AND_COLOURS = frozenset({"image names", "colours"})
_GRAPH_FORMATS, _GRAPH_TAGS = ("g2o", "toro"), ("VERTEX", "EDGE", "FIX", "PARAMS_", "EQUIV", "ODOMETRY")
FORMATS = {
    **{
        name: Format((), (), colmap.read, _exporting(colmap.write, format_name=name), _ALL)
        for name in ("colmap", "colmap-text")
    },
    "bal": Format((".txt", ".bal"), (), bal.read, _exporting(bal.write)),
    "bundler": Format((".out",), ("# Bundle file",), bundler.read, _exporting(bundler.write), _NAMES_AND_COLOURS),
    "nvm": Format((".nvm",), ("NVM_V3",), nvm.read, _exporting(nvm.write), _NAMES_AND_COLOURS),
    "ply": Format((".ply",), ("ply",), None, _exporting(ply.write), _ALL),
    "g2o": Format((".g2o",), _GRAPH_TAGS, read_graph, functools.partial(write_graph, format_name="g2o")),
    "toro": Format((), (), read_graph, functools.partial(write_graph, format_name="toro")),
    "tum": Format((".tum",), (), None, tum.write, _ALL),
}


def _named(path: Path) -> str | None:
    suffix = uncompressed_name(path).suffix.lower()
    return next((name for name, each in FORMATS.items() if suffix in each.suffixes), None)


def _recognised(path: Path) -> str:
    """The format that a file's first words show, before or after its comments, or else its name."""
    start = first_bytes(path, 2**16).decode("utf-8-sig", "replace").lstrip()
    if start.startswith("SQLite format 3"):
        raise FileError(path, f"it is an SQLite database, not a model: {colmap.DATABASE}")
    starts = start, re.sub(r"\A(#[^\r\n]*\s*)*", "", start)
    found = (name for text in starts for name, each in FORMATS.items() if text.startswith(each.first_words))
    return next(found, _named(path) or "bal")


def _read(path: Path, repair_information: bool) -> tuple[Any, Path, list[Path]]:
    """The model, its file or folder, and all files that make it up."""
    if os.path.isdir(path) or is_model_file(path):
        folder = colmap.locate(path)
        return colmap.read(folder if path.is_dir() else path), folder, colmap.files_at(folder)
    name = _recognised(path)
    if (read := FORMATS[name].read) is None:
        raise FileError(path, f"{name.upper()} files can be written but not read")
    model = read_graph(path, repair_information) if name in _GRAPH_FORMATS else read(path)
    extras = model.catalog.extras
    return model, path, [path, *([extras.path] if isinstance(extras, bundler.ImageList) else [])]


@np.errstate(all="ignore")  # a number too large to use is named when it is solved
def load(path: Location, *, repair_information: bool = False) -> Any:
    """Reads a `Scene` from a COLMAP folder or a BAL, Bundler or NVM file, or a `PoseGraph` from a g2o or TORO file.

    Arrays are NumPy float64. Files may be compressed as .bz2 or .gz.

    Args:
        repair_information: Whether negative eigenvalues of an edge's information become zero, instead of an error.

    Raises:
        FileError: With the file, the line and the cause.
    """
    path = Path(path)
    try:
        model, place, files = _read(path, repair_information)
        model = jax.tree.map(aligned, model)
    except MemoryError:
        raise FileError(path, "it is too large for the memory that this process may use") from None
    source = Source(path.resolve(), place.resolve(), tuple(file.absolute() for file in files))
    return dataclasses.replace(model, ticket=Ticket(dataclasses.replace(model.catalog, source=source)))


class Destination(NamedTuple):
    format: str
    path: Path
    files: list[Path]  # all that a save may replace or remove

    @property
    def written(self) -> list[Path]:
        return [self.path] if self.format.startswith("colmap") else self.files


def _output_format(model: Any, location: Location, format: str | None) -> str:
    path, source = Path(location), model.catalog.format
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {format!r}")
    if is_model_file(path) and (format or "colmap").startswith("colmap"):
        raise FileError(path, "a COLMAP model is a folder of files; name the folder")
    if isinstance(model, PoseGraph):
        format = format or (None if _named(path) == "bal" else _named(path)) or source or "g2o"
    if format is None and (os.path.isdir(path) or os.fspath(location).endswith(("/", os.sep))):
        format = "colmap-text" if source == "colmap-text" else "colmap"
    compressed = path.suffix.lower() in COMPRESSIONS and (source or "colmap").startswith("colmap")
    format = format or _named(path) or ("bal" if compressed else source) or ("bal" if path.suffix else "colmap")
    if format != "tum" and (format in _GRAPH_FORMATS) != isinstance(model, PoseGraph):
        cause = f"a {type(model).__name__} cannot be written as {format}; pose graphs go to g2o, toro and tum alone"
        raise FileError(path, cause)
    return format


def check_spares_input(model: Any, files: list[Path]) -> None:
    """Raises if writing these would damage the model that was read."""
    source = model.catalog.source
    check_apart(files, source.files if source else (), "it is part of the input, and would be overwritten")


def check_spares_models(path: Path) -> None:
    """Raises if a single file of this name would damage or hide a COLMAP model."""
    with os_errors(path):
        if is_model_file(target := path.resolve()) and model_files(target.parent):
            raise FileError(path, "the name belongs to the COLMAP model in that folder")


def destination(model: Any, location: Location, format: str | None = None) -> Destination:
    """What `save` would write. It raises now if the place cannot or must not be written to."""
    path, source, format = Path(location), model.catalog.source, _output_format(model, location, format)
    if is_folder := format.startswith("colmap"):
        # A folder that stood for the model below it when loading does so when saving.
        if source and source.model.is_dir() and is_same(path, source.named) and not model_files(path):
            path = source.model
        files = colmap.files_at(path)
    else:
        with os_errors(path):
            listed = bundler.list_destination(Export(model, path)) if format == "bundler" else None
        files = [path, *filter(None, [listed])]
    check_writable(path, is_folder)
    if not (source and is_same(path, source.model)):
        check_spares_input(model, files)
    if not is_folder:
        check_spares_models(path)
    return Destination(format, path, files)


def left_out(scene: Scene | PoseGraph, format: str) -> list[str]:
    """What the scene has and the format has no place for, none of which changes a residual."""
    if isinstance(scene, PoseGraph):
        lines, foreign = getattr(scene.catalog.extras, "lines", ()), {"g2o": "EQUIV", "toro": "PARAMS"}.get(format)
        return [f"{foreign} lines"] if foreign and any(line.startswith(foreign) for line in lines) else []
    catalog = scene.catalog
    present = {
        "image names": catalog.image_names is not None,
        "colours": catalog.colors is not None,
        "ids": catalog.point_ids is not None,
        "unmatched keypoints": sum(map(len, catalog.keypoints or ())) > len(scene.pixels),
        "image sizes": scene.image_size is not None,
        "shared cameras": len(scene.camera_models) < len(scene.camera_index),
        "rigs": scene.rig is not None,
    }
    return [what for what, has in present.items() if has and what not in FORMATS[format].holds]


def save(model: Any, path: Location, *, format: str | None = None, lossy: bool = False) -> None:
    """Writes a scene, a `DepthScene` as `to_scene` gives it, or a pose graph.

    What is there is replaced only by something whole.

    Args:
        path: A name that ends in .txt or .bal is BAL, .out Bundler, and .nvm, .ply, .g2o and .tum what they say,
            each maybe with .bz2 or .gz. A folder, or a name that ends in a slash, is COLMAP.
            Otherwise the format is the one that was read.
        format: "colmap", "colmap-text", "bal", "bundler", "nvm", "ply", "g2o", "toro" or "tum", whatever the name.
        lossy: Whether cameras that the format cannot express may be replaced by the nearest that it can.

    Raises:
        FileError: If the path cannot be written, is only a part of the input, or the format cannot hold the scene.
    """
    if not isinstance(model, Scene | DepthScene | PoseGraph):
        kinds = "a Scene, a DepthScene or a PoseGraph"
        raise TypeError(f"expected {kinds}, such as result.solution, got {type(model).__name__}")
    model = to_scene(model) if isinstance(model, DepthScene) else model
    target = destination(model, path, format)
    FORMATS[target.format].write(model, target.path, lossy)
