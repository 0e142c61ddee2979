"""From the paths that a user names to the files that they stand for."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeGuard

from zoo.data.folders import files_in
from zoo.errors import DataError


def is_path(raw: object) -> TypeGuard[str | os.PathLike]:
    return isinstance(raw, str | os.PathLike)


def absolute(path: str | os.PathLike) -> Path:
    """Without `..`, and with links as they are: a link's name is the one that the user knows."""
    return Path(os.path.normpath(Path(path).absolute()))


def named_files(raw: object, suffixes: Collection[str]) -> list[Path] | None:
    """The files that a path or a list of paths stands for. None for data in memory."""
    paths: Sequence[Any] = raw if isinstance(raw, list | tuple) else [raw]
    if not paths or not all(map(is_path, paths)):
        return None
    files = []
    for path in paths:
        with naming(path):
            files += files_in(path, suffixes)
    return files


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Bad input within is put down to the file."""
    try:
        yield
    except DataError as error:
        raise DataError(about(file, error)) from error.__cause__


def about(file: Path, error: Exception) -> str:
    """The error's message, with the file's name in it once."""
    message = (isinstance(error, OSError) and error.strerror) or str(error) or type(error).__name__
    is_named = re.search(rf"(^|\s){re.escape(str(file))}[:\s]", message)
    return message if is_named else f"{file}: {message}"
