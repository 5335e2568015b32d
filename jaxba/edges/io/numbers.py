"""Text files that are a stream of numbers separated by white space."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import orjson
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.edges.io.files import FileError, text_blocks


def _blocks(path: Path) -> Iterator[tuple[int, str]]:
    """Runs of whole words, each with the number of its first line."""
    line, rest = 1, ""
    for text in text_blocks(path):
        block = rest + text
        rest = "" if block[-1].isspace() else block.rsplit(maxsplit=1)[-1]
        if len(rest) > 1000:
            raise FileError(path, f"{rest[:20]!r}... is not a number", line + block.count("\n"))
        yield line, block[: len(block) - len(rest)]
        line += block.count("\n")
    yield line, rest


def _words(path: Path) -> Iterator[tuple[int, str]]:
    for first, block in _blocks(path):
        for line, text in enumerate(block.split("\n"), first):
            yield from ((line, word) for word in text.split())


def not_a_number(word: str) -> str:
    hint = "; numbers need a decimal point, with spaces between them" if "," in word or ";" in word else ""
    return f"{word[:40]!r} is not a number{hint}"


def number_blocks(path: Path) -> Iterator[Float[Array, "n"]]:
    """The file's numbers, a few megabytes at a time."""
    for first, block in _blocks(path):
        try:
            yield np.fromstring(block, sep=" ") if block.strip() else np.zeros(0)
        except ValueError:
            for line, text in enumerate(block.split("\n"), first):
                for word in text.split():
                    try:
                        np.fromstring(word, sep=" ")
                    except ValueError:
                        raise FileError(path, not_a_number(word), line) from None
            raise FileError(path, "it holds white space other than spaces, tabs and line ends") from None


def line_of(path: Path, position: int) -> int:
    """The line of the number at `position`, or of the last one if there are fewer."""
    line = 1
    for line, _ in itertools.islice(_words(path), position + 1):  # noqa: B007
        pass
    return line


def write_rows(file: IO[bytes], template: str, *columns: Array) -> None:
    """Writes `template % row` for each row. `%r` gives the shortest text that reads back exactly."""
    for start in range(0, len(columns[0]), 2**16):
        rows = zip(*(column[start : start + 2**16].tolist() for column in columns))
        file.write("".join(map(template.__mod__, rows)).encode())


def write_table(file: IO[bytes], *columns: Float[Array, "rows"]) -> None:
    """As `write_rows` for finite numbers alone, several times faster. Whole numbers have no decimal point."""
    for start in range(0, len(columns[0]), 2**16):
        table = np.stack([column[start : start + 2**16] for column in columns], 1, dtype=float)
        text = orjson.dumps(table, option=orjson.OPT_SERIALIZE_NUMPY)
        file.write(text[2:-1].replace(b"],[", b"\n").replace(b".0,", b",").translate(bytes.maketrans(b",]", b" \n")))
