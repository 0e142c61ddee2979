"""The progress bar."""

import sys
from collections.abc import Iterable

from tqdm.auto import tqdm


def progress_bar(
    description: str | None = None,
    steps: Iterable[object] | None = None,
    *,
    shown: bool | None = None,
    **options: object,
) -> tqdm:
    """Return a bar on stderr, which only long work gets, and which leaves nothing behind.

    Args:
        description: What is being done.
        steps: What to iterate over. Without it, call the bar's `update`.
        shown: By default, only on a terminal. A log file gets few of its updates.
        options: tqdm's, such as `total` and `unit`.
    """
    interval = 0.2 if sys.stderr.isatty() else 30
    defaults = {"delay": 2, "leave": False, "smoothing": 0.05, "mininterval": interval}
    return tqdm(
        steps, description, disable=shown if shown is None else not shown, **defaults | options
    )


def write_line(message: str) -> None:
    """Print a line on stderr, above any bar."""
    tqdm.write(message, file=sys.stderr)


def duration(seconds: float) -> str:
    """Return a length of time in words, in the largest unit of which it has two."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.0f} seconds"
