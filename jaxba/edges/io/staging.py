"""Hidden folders in which new files are written before they take the place of old ones."""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Holds a lock that ends with the process, however that ends. Gives false if another holds it and we may not wait.

    Windows and some network file systems cannot lock a folder, and go on without.
    """
    with contextlib.ExitStack() as stack:
        free = True
        if sys.platform != "win32":
            import fcntl

            try:
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                free = not isinstance(error, BlockingIOError)
        yield free


@contextlib.contextmanager
def staging(folder: Path, name: str | None = None) -> Iterator[Path]:
    """A private folder inside `folder`, for the file `name` or else for a set of files. It is removed afterwards.

    A save that succeeds also removes what killed saves of the same thing have left.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # The locks of other machines may not be visible here, so saves under other names are left alone.
    prefix = f".jaxba-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}-" if name else ".jaxba-"
    suffix = ".unfinished" if name else ".partial"
    staged = Path(tempfile.mkdtemp(suffix, prefix, folder))
    try:
        with locked(staged):
            yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    for other in folder.glob(f"{prefix}*{suffix}"):
        with locked(other, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(other, ignore_errors=True)


def inherit_access(old: Path, new: Path) -> None:
    """Gives a file the mode of the one that it replaces, and its group and owner as far as we may."""
    status = old.stat()
    for ids in (-1, status.st_gid), (status.st_uid, -1):
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                os.chown(new, *ids)
    with contextlib.suppress(PermissionError):  # as on FAT, which has no modes
        shutil.copymode(old, new)
