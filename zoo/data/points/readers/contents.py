"""What every reader returns, and the checks that they share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from zoo.errors import DataError
from zoo.runtime.memory import require_memory

MAX_POINTS = 500_000_000
"""A file is held in memory whole, so one that claims more is refused before it is read."""
_COPIES = 5


@dataclass(frozen=True)
class Contents:
    pos: np.ndarray
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    faces: np.ndarray | None = None
    """Triangles [faces, 3]."""

    @classmethod
    def from_columns(
        cls, path: Path, columns: dict[str, np.ndarray], faces: np.ndarray | None = None
    ) -> Self:
        names = {name.lower(): name for name in columns}
        if not {"x", "y", "z"} <= set(names):
            raise DataError(f"{path} needs the fields x, y and z, and has {', '.join(columns)}")
        axes = [names[axis] for axis in "xyz"]
        rest = {name: values for name, values in columns.items() if name not in axes}
        return cls(np.column_stack([columns[axis] for axis in axes]), rest, faces)


def column_names(path: Path, count: int, given: Sequence[str] | None) -> list[str]:
    """Names for a file's columns: those given, or x, y, z, column_3, column_4 and so on."""
    if given is None:
        if count < 3:
            raise DataError(f"{path} has {count} columns, and a point needs x, y and z")
        return ["x", "y", "z", *(f"column_{i}" for i in range(3, count))]
    if len(set(given)) != count or len(given) != count:
        raise DataError(f"{path} has {count} columns: give each its own name, not {list(given)}")
    return list(given)


def require_room(path: Path, count: int, bytes_each: float, what: str = "points") -> None:
    """Refuse a header's claim before anything is allocated for it."""
    size = path.stat().st_size
    if count < 0 or count * bytes_each > size:
        raise DataError(
            f"{path} is cut off or damaged: its header claims {count:,} {what}, "
            f"which do not fit in its {size:,} bytes"
        )
    if count > MAX_POINTS:
        raise DataError(
            f"{path} claims {count:,} {what}, and the limit is {MAX_POINTS:,}. "
            "If it has so many, split it."
        )


def require_space(path: Path, size: int) -> None:
    """Refuse points of `size` bytes that would not fit in memory, with the copies of reading."""
    require_memory(_COPIES * size, "cpu", f"Reading {path}", "Split the file.", DataError)


def require_all(path: Path, found: int, claimed: int, what: str = "points") -> None:
    if found != claimed:
        raise DataError(
            f"{path} is cut off or damaged: its header claims {claimed:,} {what}, "
            f"and it holds {found:,}"
        )


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def require_end(path: Path, rest: bytes | np.ndarray, padding: bytes = b"") -> None:
    """Refuse more than blanks after the last row: the header then describes other data."""
    if len(rest) and bytes(rest).strip(b" \t\r\n" + padding):
        raise DataError(
            f"{path} is damaged: {len(rest):,} bytes follow the data that its header describes"
        )


def require_distinct(path: Path, names: Sequence[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{path} is damaged: its header names {twice[0]!r} twice")
