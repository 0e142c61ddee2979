"""A lock on a file, by which processes keep out of each other's work."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(file: Path, wait: bool = False) -> Iterator[bool]:
    """Hold it until the block or the process ends. A loader's workers do not inherit this kind.

    Yields:
        Whether there is a lock. Windows and some clusters' file systems have none.

    Raises:
        BlockingIOError: Another process holds it, and this one is not to `wait`.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    if file.is_symlink():
        file.unlink()
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        except (BlockingIOError, PermissionError):
            raise BlockingIOError from None
        except OSError:
            is_held = False
        yield is_held
    finally:
        os.close(descriptor)
