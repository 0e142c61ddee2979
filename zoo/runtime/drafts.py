"""Writing a file so that it is whole or absent, whenever the process ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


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
