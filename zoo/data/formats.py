"""What the tables of file readers share, and the formats that none of them reads."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# By a format that is read, those that hold the same kind of sample and are not.
_UNREAD = {
    ".ply": ".glb .gltf .fbx .dae .3mf .3ds .blend .usd .usdz .step .stp .iges .igs .vtk .vtp .e57",
    ".png": ".heic .heif .jxl .jp2 .dng .svg",
    ".xlsx": ".xls .ods .numbers .parquet",
}


def read_with(reader: Callable[..., T], path: Path, **options: object) -> T:
    """Call a reader with the path, and with those of the options that it has parameters for."""
    taken = inspect.signature(reader).parameters
    return reader(path, **{name: value for name, value in options.items() if name in taken})


def unread_suffixes(read: Collection[str]) -> tuple[str, ...]:
    return tuple(end for own, others in _UNREAD.items() if own in read for end in others.split())


def warn_of_unread(folder: Path, files: Iterable[Path], read: Collection[str]) -> None:
    """One that lies beside a readable file of its name is that file's source, and is not missed."""
    files, unread = [file for file in files if file.name[0] != "."], unread_suffixes(read)
    exported = {file.with_suffix("") for file in files if file.suffix.lower() in read}
    missed = [f for f in files if f.suffix.lower() in unread and f.with_suffix("") not in exported]
    if missed:
        counts = Counter(file.suffix.lower() for file in missed)
        listed = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.items())
        warnings.warn(
            f"{folder}: files in a format that is not read are left out ({listed}), such as "
            f"{min(missed)}. Save them as {next(own for own in _UNREAD if own in read)}.",
            stacklevel=1,
        )
