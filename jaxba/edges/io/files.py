"""Reading and writing whole files safely."""

import bz2
import codecs
import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

# The system's zlib corrupts memory when it compresses in a process that imported pycolmap before it.
from zlib_ng import gzip_ng, gzip_ng_threaded, zlib_ng

from jaxba.edges.io.staging import inherit_access, staging

# After decompression. The largest public BAL file, Final-13682, has 1.6 GB.
MAX_BYTES = 8 * 2**30
# For reading and for writing. gzip_ng's own writer still starts the system's zlib.
COMPRESSIONS: dict[str, Any] = {".bz2": (bz2.open, bz2.open), ".gz": (gzip_ng.open, gzip_ng_threaded.open)}
_BLOCK = 2**22
# Measurements compress only a few times. What goes far beyond that is mere repetition.
_MOST_EXPANSION, _MOST_EXCESS = 100, 2**28


class FileError(ValueError):
    """A file cannot be read or written. The message names the file, the line where there is one, and the cause."""

    def __init__(self, path: Path, cause: str, line: int | None = None) -> None:
        super().__init__(f"{path}: {cause}" if line is None else f"{path}, line {line}: {cause}")
        self.path, self.cause, self.line = path, cause, line

    def __reduce__(self) -> Any:
        return FileError, (self.path, self.cause, self.line)


@contextlib.contextmanager
def os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib_ng.error) as error:  # type: ignore[misc]
        raise FileError(path, getattr(error, "strerror", None) or str(error)) from None


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def _through_compression(path: Path, raw: IO[bytes], mode: str) -> Any:
    openers = COMPRESSIONS.get(path.suffix.lower())
    return openers[mode == "wb"](raw, mode) if openers else contextlib.nullcontext(raw)


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise FileError(path, f"it is larger than the limit of {MAX_BYTES // 2**30} GiB")


def first_bytes(path: Path, count: int) -> bytes:
    with os_errors(path), open(path, "rb") as raw, _through_compression(path, raw, "rb") as file:
        return file.read(count)


def _measured_blocks(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each comes with how many bytes, of the latest, exceed what their compressed size can plausibly hold."""
    size = excess = consumed = 0
    with os_errors(path), open(path, "rb") as raw, _through_compression(path, raw, "rb") as file:
        check_size(path, path.stat().st_size)
        while block := file.read(_BLOCK):
            check_size(path, size := size + len(block))
            if file is not raw:
                excess, consumed = max(0, excess + len(block) - _MOST_EXPANSION * (raw.tell() - consumed)), raw.tell()
            if excess > _MOST_EXCESS:
                cause = f"it expands more than {_MOST_EXPANSION} times, past the limit of {_MOST_EXCESS // 2**20} MiB"
                raise FileError(path, f"{cause} for such a file; if it is sound, decompress it first")
            yield block, excess


def byte_blocks(path: Path) -> Iterator[bytes]:
    """The content of a file, plain or compressed, a few megabytes at a time."""
    scanned = False
    for block, excess in _measured_blocks(path):
        if excess and not scanned:
            # Decompressing alone is far faster than parsing, so this reaches a refusal in seconds.
            scanned = all(True for _ in _measured_blocks(path))
        yield block


def text_blocks(path: Path) -> Iterator[str]:
    """As `byte_blocks`, for UTF-8 that may have a byte-order mark and any line ending."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    try:
        yield from filter(None, map(decoder.decode, byte_blocks(path)))
        yield from filter(None, [decoder.decode(b"", final=True)])
    except UnicodeDecodeError:
        raise FileError(path, "it is not UTF-8 text") from None


def is_same(a: Path, b: Path) -> bool:
    """Whether two names lead to one file, present or future."""
    return a.samefile(b) if os.path.exists(a) and os.path.exists(b) else a.resolve() == b.resolve()


def check_apart(outputs: Iterable[Path], others: Iterable[Path], cause: str) -> None:
    for output, other in itertools.product(outputs, others):
        if is_same(output, other):
            raise FileError(output, cause)


def check_writable(path: Path, is_folder: bool = False) -> None:
    """Raises now what `writing` would raise after a long computation."""
    target = path.resolve()
    folder = next(parent for parent in (*[target] * is_folder, *target.parents, target) if os.path.exists(parent))
    if not is_folder and os.path.exists(target) and not target.is_file():
        raise FileError(path, "it exists and is not a regular file")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise FileError(path, f"{folder} is not a folder that can be written to")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Writes beside `path` and renames at the end, so that `path` is always the old file or the whole new one."""
    check_writable(path)
    target = path.resolve()
    with os_errors(path), staging(target.parent, target.name) as folder:
        with open(staged := folder / target.name, "wb") as raw:
            with _through_compression(path, raw, "wb") as file:
                yield file
            raw.flush()
            os.fsync(raw.fileno())
        if target.exists():
            inherit_access(target, staged)
        staged.replace(target)
