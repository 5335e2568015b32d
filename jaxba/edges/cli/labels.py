"""Which image, camera or point a user's word stands for."""

import collections
import re
import unicodedata
from collections.abc import Sequence

from jaxba.arrays import Array

_EXTENSION = re.compile(r"\.(?=\w*[A-Za-z])\w{1,5}$")


def _parts(name: str) -> tuple[str, ...]:
    """A path, however a system spells it."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return tuple(part for part in re.split(r"[/\\]", folded) if part not in ("", ".")) or ("",)


def _number(word: str) -> int | None:
    return int(word) if re.fullmatch(r"[0-9]{1,30}", word) else None


class Labels:
    """A label is a name, with or without its extension and folders. It is an id if it starts with `id:`, or where
    no name could be meant. In a file without ids, the places from 0 stand for them."""

    def __init__(self, count: int, ids: Array | None, names: Sequence[str] | None = None) -> None:
        self.count, self.names = count, names or ()
        self.by_id = {number: i for i, number in enumerate(range(count) if ids is None else ids.tolist())}
        self.exact: dict[str, list[int]] = collections.defaultdict(list)
        self.by_path: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
        self.by_ending: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
        self.by_number: dict[int, list[int]] = collections.defaultdict(list)
        for i, name in enumerate(self.names):
            self.exact[name].append(i)
            for parts in {_parts(name), bare := _parts(_EXTENSION.sub("", name))}:
                self.by_path[parts].append(i)
                for start in range(1, len(parts)):
                    self.by_ending[parts[start:]].append(i)
            if (number := _number(bare[-1])) is not None:
                self.by_number[number].append(i)
        # Among images 1.jpg to 25.jpg, even "26" is likelier a name that is missing than an id.
        self.numbers_are_names = bool(self.by_number) and min(self.by_number) <= max(self.by_id, default=0)

    def named(self, label: str) -> list[int]:
        """The images that a label fits as a name."""
        parts = _parts(label)
        endings = (self.by_path.get(parts[start:]) for start in range(len(parts)))
        return self.exact.get(label) or next(filter(None, endings), None) or self.by_ending.get(parts, [])

    def is_id(self, label: str) -> bool:
        number = _number(label)
        could_be_a_name = self.numbers_are_names or number in self.by_number or label != str(number)
        return number in self.by_id and not could_be_a_name

    def find(self, label: str) -> int | None:
        """The place of the one item that is meant, or None. It raises `ValueError` if that could be several."""
        number, fits = _number(label.removeprefix("id:")), self.named(label)
        if not fits and number is not None:
            if label.startswith("id:") or self.is_id(label):
                return self.by_id.get(number)
            fits = self.by_number.get(number, [])  # a spreadsheet drops the zeros of 0007.jpg
            if fits and self.by_id.get(number, fits[0]) != fits[0]:
                raise ValueError(
                    f"{label!r} could be the image {self.names[fits[0]]!r} or the one whose id that is; "
                    f"give the whole name, or id:{label}"
                )
        if len(fits) > 1:
            first, second = (self.names[i] for i in fits[:2])
            raise ValueError(f"{label!r} fits both {first!r} and {second!r}; give the whole name, or id:NUMBER")
        return fits[0] if fits else None

    def check_numbering(self, labels: Sequence[str]) -> None:
        """Raises if labels that pass for ids are counted from another start, as 1 to 25 for ids from 0 to 24."""
        numbers = {number for label in labels if (number := _number(label)) is not None}
        fits = [sum(number + shift in self.by_id for number in numbers) for shift in (-1, 0, 1)]
        if any(map(self.is_id, labels)) and max(fits) == len(numbers) > fits[1]:
            cause = f"the labels seem to be shifted by one against the ids, {min(self.by_id)} to {max(self.by_id)}"
            raise ValueError(f"{cause}; give names, or id:NUMBER")
