"""Text files in which each line is a record."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from jaxba.arrays import Array
from jaxba.edges.io.files import FileError, text_blocks
from jaxba.edges.io.numbers import not_a_number

_LONGEST_LINE = 2**26
_EXACT_FLOATS = 2**53


class Line(NamedTuple):
    number: int
    text: str


def all_lines(path: Path, keep_tabs: bool = False) -> Iterator[Line]:
    """Every line that is not blank, stripped. Tabs at its start can stand for empty cells."""
    rest, number = "", 0
    strip = (lambda text: text.rstrip().lstrip(" ")) if keep_tabs else str.strip
    for block in text_blocks(path):
        *whole, rest = (rest + block).split("\n")
        if len(rest) > _LONGEST_LINE:
            raise FileError(
                path, f"a line is longer than the limit of {_LONGEST_LINE // 2**20} MiB", number + len(whole) + 1
            )
        yield from (Line(*line) for line in enumerate(map(strip, whole), number + 1) if line[1])
        number += len(whole)
    if rest.strip():
        yield Line(number + 1, strip(rest))


def has_content(line: Line) -> bool:
    return line.text[0] != "#"


def content_lines(path: Path) -> Iterator[Line]:
    """The lines that are neither blank nor comments."""
    return filter(has_content, all_lines(path))


def batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Runs of lines short enough that their words, as Python strings, take little memory."""
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        if (size := size + len(line.text) + 16) > 2**18:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def refuse_first(path: Path, line_numbers: Int[Array, "rows"], bad: Bool[Array, "rows"], cause: str) -> None:
    if bad.any():
        raise FileError(path, cause, int(line_numbers[np.argmax(bad)]))


@dataclasses.dataclass(frozen=True)
class Table:
    """The numbers on some lines. Row i is `numbers[starts[i] : starts[i + 1]]`."""

    path: Path
    line_numbers: Int[Array, "rows"]
    numbers: Float[Array, "n"]
    starts: Int[Array, "rows+1"]
    # The places of the whole numbers that a float would round, and their values.
    long_places: Int[Array, "long"]
    long_values: UInt64[Array, "long"]

    @classmethod
    def parse(cls, path: Path, lines: Iterable[Line]) -> "Table":
        """Reads the lines as they come, so that only their numbers are kept."""
        return cls.joined(path, [cls._of_batch(path, batch) for batch in batches(lines)])

    @classmethod
    def _of_batch(cls, path: Path, lines: Sequence[Line]) -> "Table":
        rows = [line.text.split() for line in lines]
        words = list(itertools.chain.from_iterable(rows))
        try:
            numbers = np.array(words, float)
        except ValueError:
            raise next(_bad_words(path, lines)) from None
        large = np.flatnonzero((numbers >= _EXACT_FLOATS) & (numbers <= 2.0**64)).tolist()
        whole = (i for i in large if words[i].isdecimal() and len(words[i]) < 99)
        long = {i: int(words[i]) for i in whole if int(words[i]) < 2**64}
        places = np.array([line.number for line in lines]), numbers, np.cumsum([0, *map(len, rows)])
        table = cls(path, *places, np.array(list(long), int), np.array(list(long.values()), np.uint64))
        table.refuse_at(np.flatnonzero(~np.isfinite(numbers)), "a number is not finite")
        return table

    @classmethod
    def joined(cls, path: Path, parts: Sequence["Table"]) -> "Table":
        if len(parts) == 1:
            return parts[0]
        firsts = np.cumsum([0, *(len(part.numbers) for part in parts)])
        return cls(
            path,
            np.concatenate([firsts[:0], *(part.line_numbers for part in parts)]),
            np.concatenate([[], *(part.numbers for part in parts)]),
            np.concatenate([firsts[:1], *(first + part.starts[1:] for first, part in zip(firsts, parts))]),
            np.concatenate([firsts[:0], *(first + part.long_places for first, part in zip(firsts, parts))]),
            np.concatenate([np.zeros(0, np.uint64), *(part.long_values for part in parts)]),
        )

    @property
    def lengths(self) -> Int[Array, "rows"]:
        return np.diff(self.starts)

    def refuse(self, bad: Bool[Array, "rows"], cause: str) -> None:
        refuse_first(self.path, self.line_numbers, bad, cause)

    def refuse_at(self, places: Int[Array, "bad"], cause: str) -> None:
        if places.size:
            row = np.searchsorted(self.starts, places.min(), "right") - 1
            raise FileError(self.path, cause, int(self.line_numbers[row]))

    def head(self, width: int, what: str, exact: bool = True) -> Int[Array, "rows width"]:
        """The places of each row's first numbers."""
        self.refuse((self.lengths != width) if exact else (self.lengths < width), f"expected {what}")
        return self.starts[:-1, None] + np.arange(width)

    def tails(self, skip: int, width: int, what: str) -> tuple[Int[Array, "rows"], Int[Array, "items width"]]:
        """How many items of `width` numbers follow the first `skip` on each row, and their places."""
        counts, left = np.divmod(self.lengths - skip, width)
        self.refuse((counts < 0) | (left != 0), f"expected {what}")
        return counts, item_places(self.starts[:-1] + skip, counts, width)[:, None] + np.arange(width)

    def integers(self, places: Int[Array, "..."], what: str, low: int = 0, high: int = 2**63 - 1) -> Int[Array, "..."]:
        """As int64, or as uint64 if `high` calls for it."""
        values = self.numbers[places]
        long = values >= _EXACT_FLOATS
        bad = (values < low) | (values > high) | (values != np.floor(values))
        exact = np.zeros(0, np.uint64)
        if long.any() and len(self.long_places):
            found = np.searchsorted(self.long_places, places[long]).clip(max=len(self.long_places) - 1)
            exact = self.long_values[found]
            bad[long] = (self.long_places[found] != places[long]) | (exact > high)
        else:
            bad |= long
        self.refuse_at(places[bad], f"{what} must be a whole number from {low} to {high}")
        integers = np.where(long, 0, values).astype(np.int64 if high < 2**63 else np.uint64)
        integers[long] = exact
        return integers


def _bad_words(path: Path, lines: Sequence[Line]) -> Iterator[FileError]:
    for line in lines:
        for word in line.text.split():
            try:
                float(word)
            except ValueError:
                yield FileError(path, not_a_number(word), line.number)


def item_places(firsts: Int[Array, "rows"], counts: Int[Array, "rows"], stride: int) -> Int[Array, "items"]:
    """Where each item starts, if row i has `counts[i]` of them from `firsts[i]` on."""
    return np.repeat(firsts - stride * (np.cumsum(counts) - counts), counts) + stride * np.arange(counts.sum())


def take_lines(path: Path, lines: Iterator[Line], count: int, what: str) -> Iterator[Line]:
    taken, last = 0, None
    for line in itertools.islice(lines, count):
        taken, last = taken + 1, line.number
        yield line
    if taken < count:
        raise FileError(path, f"the file ends after {taken:,} of {count:,} lines of {what}", last)


def write_ragged(
    file: IO[bytes], head: str, heads: Sequence[Array], item: str, items: Sequence[Array], counts: Int[Array, "rows"]
) -> None:
    """Writes a line for each row: `head % row`, then `item % ...` for each of its `counts[i]` items."""
    ends = np.cumsum(counts)
    for start in range(0, len(counts), 2**12):
        rows = slice(start, start + 2**12)
        span = slice(ends[start] - counts[start], ends[rows][-1])
        texts = map(item.__mod__, zip(*(column[span].tolist() for column in items)))
        firsts = map(head.__mod__, zip(*(np.asarray(column[rows]).tolist() for column in heads)))
        lines = (f"{first}{''.join(itertools.islice(texts, n))}\n" for first, n in zip(firsts, counts[rows].tolist()))
        file.write("".join(lines).encode(errors="surrogateescape"))
