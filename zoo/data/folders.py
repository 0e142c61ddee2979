"""The files that a folder stands for."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from zoo.data.formats import unread_suffixes, warn_of_unread
from zoo.errors import DataError

BESIDE_INPUT = ".predicted"
"""Ends the stem of an output that lies in its input's folder."""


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
