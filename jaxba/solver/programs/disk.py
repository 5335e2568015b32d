"""The folder of compiled programs. A failure to read or write it only means that a program is compiled again."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

MOST_BYTES = 2**30
_CHECK_BYTES = hashlib.sha256().digest_size


def folder() -> Path | None:
    """None if the cache is off, or if another user could write to it: loading a program runs its code."""
    chosen = os.environ.get("JAXBA_CACHE")
    if chosen == "off":
        return None
    try:
        path = Path(chosen or platformdirs.user_cache_dir("jaxba")).expanduser() / "programs"
        path.mkdir(0o700, parents=True, exist_ok=True)
        facts = path.stat()
    except OSError, RuntimeError:  # the latter if there is no home folder
        return None
    shared = os.name == "posix" and (facts.st_uid != os.geteuid() or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    return None if shared else path


def _check(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(place: Path, key: str) -> bytes | None:
    """None if the entry is absent or damaged."""
    try:
        entry = (place / key).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(place / key)
    check, payload = entry[:_CHECK_BYTES], entry[_CHECK_BYTES:]
    return payload if check == _check(key, payload) else None


def write(place: Path, key: str, payload: bytes) -> None:
    """Other processes see the whole entry or none. The entries that were used longest ago make room for it."""
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=place, delete_on_close=False) as staged:
        staged.write(_check(key, payload) + payload)
        staged.close()
        os.replace(staged.name, place / key)
    entries, total = [], 0
    for path in place.glob("*"):
        with contextlib.suppress(OSError):  # another process may have removed it
            entries.append((path.stat(), path))
    for facts, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (total := total + facts.st_size) > MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
