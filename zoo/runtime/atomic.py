"""Writing a file so that it is whole or absent, whenever the process ends."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def replace(file: Path, content: str | bytes | memoryview, shared: bool = False) -> None:
    """Write beside the file, and rename: a kill or a full disk leaves what was there before.

    A `shared` file is one that several ranks may write at once.
    """
    partial = file.with_name(f".{uuid.uuid4().hex if shared else file.name}.partial")
    try:
        with drafted(file, partial), partial.open("xb") as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise OSError(f"Cannot write {file}: {error.strerror or error}") from error


@contextmanager
def drafted(file: Path, draft: Path) -> Iterator[Path]:
    """Give a path to write to, which is renamed to `file` if all goes well, and else removed.

    Args:
        draft: A name on the same disk. What a kill has left there goes first, and so does a link,
            which opening would follow.
    """
    for folder in {file.parent, draft.parent}:
        folder.mkdir(parents=True, exist_ok=True)
    draft.unlink(missing_ok=True)
    try:
        yield draft
        draft.replace(file)
    except BaseException:
        with suppress(OSError):  # the first error is the one to tell
            draft.unlink()
        raise


@contextmanager
def drafted_folder(folder: Path) -> Iterator[Path]:
    """Give a path at which to make a folder, which is renamed to `folder` if all goes well.

    Whatever is written beside it is removed. If another process has made `folder` meanwhile,
    that one is kept.
    """
    was_there = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_near(folder) as scratch:
        yield (draft := Path(scratch, folder.name))
        try:
            draft.replace(folder)
        except OSError:
            if was_there or not folder.exists():
                raise


def scratch_near(path: Path) -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder on the disk of `path`, from which a rename can reach it."""
    nearest = next(folder for folder in path.absolute().parents if folder.is_dir())
    return tempfile.TemporaryDirectory(prefix=".partial-", dir=nearest)
