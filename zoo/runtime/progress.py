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
