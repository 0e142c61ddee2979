"""The columns that say how a table is split: by group, or in time order."""

import numpy as np
import torch
from torch import Tensor

from zoo.data.tables.columns import Column
from zoo.data.tables.encoding import as_label
from zoo.data.tables.numbers import Decimal, as_text, is_missing, is_number, parse
from zoo.errors import DataError


def read_groups(column: Column) -> Tensor:
    """Return a number for each row, which those of one group share."""
    _require_values(column, "group")
    codes: dict[str, int] = {}
    groups = column.cells.map(lambda cell: codes.setdefault(as_label(cell), len(codes)), int)
    if len(codes) < 2:
        raise DataError(
            f"column {column.name!r} names a single group, which leaves none to test on. "
            "Pass another --data.group."
        )
    return torch.from_numpy(groups)


def read_times(column: Column, decimal: Decimal) -> Tensor:
    """Return each row's place among the distinct times, which are numbers or ISO 8601 dates."""
    import pandas as pd

    _require_values(column, "time")
    levels = column.cells.levels
    if all(map(is_number, levels)):
        times = pd.Series([parse(cell, decimal) for cell in levels], dtype=float)
    else:
        texts = pd.Series(map(as_text, levels))
        times = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    places = dict(zip(levels, times.rank(method="dense") - 1, strict=True))
    if times.isna().any():
        raise DataError(
            f"{column.first(lambda cell: np.isnan(places[cell]))}, which is no time. Write "
            "numbers, or dates with the year first, such as 2024-03-01 or 2024-03-01 17:30."
        )
    return torch.from_numpy(column.cells.map(lambda cell: int(places[cell]), int))


def _require_values(column: Column, key: str) -> None:
    is_gap = is_missing if key == "time" else lambda cell: cell == ""
    if any(map(is_gap, column.cells.levels)):
        raise DataError(f"{column.first(is_gap)}, and --data.{key} needs a value in every row.")
