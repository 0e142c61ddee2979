"""One row for the networks of several seeds."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

Row = dict[str, Any]


def averaged(rows: Sequence[Row], spread: Sequence[str] = ("train", "val", "test")) -> Row:
    """Each score's mean. Those in `spread` also get their deviation and each seed's value."""
    first = rows[0]
    if len(rows) == 1:
        return first
    row = {
        key: fmean(one.get(key, value) for one in rows) if isinstance(value, float) else value
        for key, value in first.items()
    }
    row["seeds"] = [one["seed"] for one in rows]
    for key in filter(first.__contains__, spread):
        values = [one[key] for one in rows]
        row |= {f"{key}_spread": stdev(values), f"{key}_by_seed": values}
    return row
