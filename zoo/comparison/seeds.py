"""One row for the networks of several seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev, variance

from zoo.report.results import Columns


def averaged(rows: Sequence[Columns], spread: Sequence[str] = ("train", "val", "test")) -> Columns:
    """Each score's mean. Those in `spread` also get their deviation and each seed's value.

    A squared standard error is the seeds' mean one over the test samples, plus spread^2 / seeds.
    """
    first = rows[0]
    if len(rows) == 1:
        return first
    row = {
        key: fmean(one.get(key, value) for one in rows) if isinstance(value, float) else value
        for key, value in first.items()
    }
    for key in first:
        if f"{key}_stderr" in first:
            sampling = fmean(one[f"{key}_stderr"] ** 2 for one in rows)
            seeding = variance(one[key] for one in rows) / len(rows)
            row[f"{key}_stderr"] = math.sqrt(sampling + seeding)
    row["seeds"] = [one["seed"] for one in rows]
    for key in filter(first.__contains__, spread):
        values = [one[key] for one in rows]
        row |= {f"{key}_spread": stdev(values), f"{key}_by_seed": values}
    return row
