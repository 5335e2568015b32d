"""What the command line writes: where it may, and what the user should know about it."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxba.edges.formats.colmap.folder import confused_names
from jaxba.edges.formats.registry import check_spares_input, check_spares_models, destination, left_out, save
from jaxba.edges.io.files import FileError, check_apart, check_writable


def check_own_places(path: Path, output: str | None, **written: Path | None) -> None:
    """What can be told from the names alone, before anything is read."""
    source = path.resolve()
    taken = [source, source.parent, *([Path(output).resolve()] if output else [])]
    for option, place in written.items():
        if place:
            if place.resolve() in taken or (option == "checkpoint" and place.resolve().is_relative_to(source)):
                raise FileError(place, f"--{option} needs a place of its own, or it would overwrite something")
            taken.append(place.resolve())


def check_files_apart(
    model: Any, output: list[Path], report: Path | None, checkpoint: Path | None, priors: Path | None
) -> None:
    """No file is written twice, or over one that was read. Only OUTPUT may replace INPUT."""
    saved = destination(model, checkpoint).files if checkpoint else []
    check_spares_input(model, [*saved, *filter(None, [report])])
    if report:
        check_writable(report)
        check_spares_models(report)
    # A checkpoint and OUTPUT may share a Bundler list, as they have the same images.
    saved = saved[:1] if model.catalog.format == "bundler" else saved
    uses: dict[str, Any] = {"OUTPUT": output, "--checkpoint": saved}
    uses |= {"--report": [report], "--position-priors": [priors]}
    for (first, files), (second, others) in itertools.combinations(uses.items(), 2):
        check_apart(filter(None, files), filter(None, others), f"both {first} and {second} would use it")


def check_expressible(model: Any, output: str, format_name: str) -> None:
    """Raises now what `save` would raise after the solve."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            save(model, Path(folder, "trial"), format=format_name)
        except FileError as error:
            raise FileError(Path(output), error.cause) from None


def remarks(model: Any, format_name: str) -> Iterator[str]:
    """On what a file of this format does not say as the model does."""
    if missing := left_out(model, format_name):
        yield f"{format_name} has no place for: {', '.join(missing)}"
    names = list(model.catalog.image_names or ())
    is_news = model.catalog.format != format_name and any(" " in name for name in names)
    if format_name == "colmap-text" and (is_news or confused_names(names)):
        yield "COLMAP cuts names in a text model at the first space; --format colmap keeps them whole"
    if format_name in ("colmap", "colmap-text", "nvm") and model.catalog.image_names is None:
        is_bundler = model.catalog.format == "bundler"
        cause = "no UTF-8 list.txt with a line for each camera" if is_bundler else "no image names"
        yield f"the input has {cause}, so the images are named 00000.jpg, 00001.jpg and so on"
