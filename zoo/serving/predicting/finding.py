"""From the paths that a user names to the files that they stand for."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeGuard

from zoo.data.base import DataError
from zoo.data.formats import unread_suffixes, warn_of_unread

BESIDE_INPUT = ".predicted"
"""Ends the stem of an output that lies in its input's folder."""


def is_path(raw: object) -> TypeGuard[str | os.PathLike]:
    return isinstance(raw, str | os.PathLike)


def absolute(path: str | os.PathLike) -> Path:
    """Without `..`, and with links as they are: a link's name is the one that the user knows."""
    return Path(os.path.normpath(Path(path).absolute()))


def files_in(
    path: str | os.PathLike, suffixes: Collection[str], out: Path | None = None
) -> list[Path]:
    """The file itself, or those with such suffixes under a folder, with 2.png before 10.png.

    Hidden files are passed over, and so are earlier predictions, in `out` or beside their inputs.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        if not path.exists():
            raise DataError("there is no such file or folder")
        return [path]
    passed_over = {path.resolve()} | ({out.resolve()} if out else set())
    unread = unread_suffixes(suffixes)
    found = list(_walk(path, (*suffixes, *unread), passed_over))
    warn_of_unread(path, found, suffixes)
    if not (files := [file for file in found if file.suffix.lower() not in unread]):
        raise DataError(f"the folder holds no file that ends in {', '.join(suffixes)}")
    return files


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


def _walk(folder: Path, suffixes: tuple[str, ...], seen: set[Path]) -> Iterable[Path]:
    for entry in sorted(folder.iterdir(), key=_natural):
        if entry.name.startswith((".", "~$")):  # the second is Excel's lock on an open workbook
            continue
        if not entry.is_dir():
            if entry.name.lower().endswith(suffixes) and not entry.stem.endswith(BESIDE_INPUT):
                yield entry
        elif not os.access(entry, os.R_OK | os.X_OK):
            yield entry  # to fail by itself, and not with all the others
        elif entry.resolve() not in seen:
            yield from _walk(entry, suffixes, seen | {entry.resolve()})


def _natural(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], path.name
