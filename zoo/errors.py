"""Errors that name their cause and its mend."""

import difflib
from collections.abc import Iterable


class NoTwinError(NotImplementedError):
    """The model has a part for which no exact infinite-width rule is known."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown name: the nearest names, or all."""
    known = sorted(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(known)}."


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


class DataError(ValueError):
    """Data that cannot be used as it is. The message names the cause and the mend."""


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise DataError(f"{name} must be at least 1, not {count}")
