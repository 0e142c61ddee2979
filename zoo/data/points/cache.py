"""Prepared arrays on disk, under a name that changes with whatever they were made from."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

from zoo.errors import DataError
from zoo.runtime.atomic import drafted_folder
from zoo.runtime.hashing import json_digest

VERSION = 2
"""Raise it whenever the same files and settings come to give other arrays."""

ENTRY_NAME = re.compile(r"v\d+-[0-9a-f]{32}")


def cached(
    folder: str | Path | None,
    sources: Iterable[Path],
    settings: object,
    build: Callable[[], dict[str, np.ndarray]],
) -> Path:
    """The folder that holds `build()`. It appears by one rename, so it is whole or absent."""
    stamps = [
        (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sources
    ]
    name = f"v{VERSION}-{json_digest([stamps, settings])}"
    default = Path(platformdirs.user_cache_dir("continuum-zoo"), "prepared")
    entry = Path(folder or default).expanduser() / name
    if os.path.isdir(entry):  # noqa: PTH112 (Path.is_dir raises in a home that is not ours)
        return entry
    if not (folder or _is_writable(default)):
        entry = Path(_temporary_folder().name, name)
        if entry.is_dir():
            return entry
    arrays = build()
    try:
        with drafted_folder(entry) as draft:
            draft.mkdir()
            for key, array in arrays.items():
                np.save(draft / f"{key}.npy", array, allow_pickle=False)
    except OSError as error:
        if not entry.is_dir():  # otherwise another process was quicker
            raise DataError(
                f"Cannot write to {entry.parent}: {error.strerror or error}. "
                "Pass another folder as cache_dir."
            ) from error
    return entry


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory:
    """It stands in for the user's cache until this process ends."""
    return tempfile.TemporaryDirectory(prefix="continuum-zoo-")


def fetch_array(entry: Path, name: str, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    try:
        return np.array(np.load(entry / f"{name}.npy", mmap_mode="r")[rows])
    except (OSError, ValueError, EOFError) as error:
        raise DataError(
            f"The cache {entry} is damaged. Delete it, and it is made again."
        ) from error
