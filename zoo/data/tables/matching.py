"""A new table's columns, and which of them are a trained model's features."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo.data.tables.cells import SAMPLE_ROWS, Body, Cells, Row, Sheet, plain
from zoo.data.tables.columns import Column, columns_under, heading_of, refuse_axis
from zoo.data.tables.numbers import Cell, is_number
from zoo.data.tables.preparation import TablePreparation
from zoo.errors import DataError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Matched:
    columns: list[Column]
    """All that are not empty, in the table's order."""
    features: list[Column]
    """In the model's order."""


def match_sheet(sheet: Sheet, trained: TablePreparation, header: bool | None) -> Matched:
    """By name if training had names, and otherwise by position."""
    if not (rows := sheet.head):
        raise DataError("it is empty")
    names = [feature["name"] for feature in trained.features]
    if trained.named and header is not False:
        wanted = set(map(plain, names))
        known = [len(wanted & {plain(heading_of(c)) for c in r.cells}) for r in rows[:SAMPLE_ROWS]]
        if not any(known):
            raise DataError(
                f"no line names any of the model's columns: {_listed(names)}. If the table has no "
                "header and the training table's order, pass --header false."
            )
        start = known.index(max(known))
        return by_name(_columns(rows[start], sheet.body(start + 1)), trained)

    def is_title(row: Row) -> bool:
        return row.filled < max(len(names), 2) and not any(map(is_number, row.cells))

    start = next((at for at, row in enumerate(rows) if not is_title(row)), 0)
    if header is None:  # no sample is without a number, if some features are numbers
        has_numbers = any(feature["labels"] is None for feature in trained.features)
        header = has_numbers and not any(map(is_number, rows[start].cells))
        if not header:
            refuse_axis(rows[start], rows[start + 1 : start + SAMPLE_ROWS])
    top = rows[start] if header else None
    return by_position(_columns(top, sheet.body(start + header)), trained)


def by_name(columns: list[Column], trained: TablePreparation) -> Matched:
    features, missing = [], []
    names = [feature["name"] for feature in trained.features]
    for name in names:
        others = set(trained.columns) - {name}
        alike = [c for c in columns if plain(c.name) == plain(name) and c.name not in others]
        found = [column for column in alike if column.name == name] or alike
        if len(found) > 1:
            raise DataError(f"{len(found)} columns are called {name!r}. Rename all but one.")
        features += found
        missing += [] if found else [name]
    if missing:
        spare = [c.name for c in columns if c not in features and c.name not in trained.columns]
        nearest = difflib.get_close_matches(missing[0], spare, n=1)
        mend = f" Is {nearest[0]!r} meant for {missing[0]!r}? If so, rename it." if nearest else ""
        raise DataError(f"it lacks the column{'s' * (len(missing) > 1)} {_listed(missing)}.{mend}")
    return Matched(columns, features)


def by_position(columns: list[Column], trained: TablePreparation) -> Matched:
    """As in the training table, or without its target, or with nothing but the features."""
    names = [feature["name"] for feature in trained.features]
    layouts = [trained.columns, [name for name in trained.columns if name != trained.target], names]
    layout = next((layout for layout in layouts if len(layout) == len(columns)), None)
    if layout is None:
        raise DataError(
            f"it has {len(columns)} columns. Without names, the model takes its {len(names)} "
            f"features, or the {len(trained.columns)} columns of its training table, in that order."
        )
    columns = [
        Column(column.heading or name, column.cells, column.lines, column.heading or name)
        for column, name in zip(columns, layout, strict=True)
    ]
    return Matched(columns, [columns[layout.index(name)] for name in names])


def columns_of(frame: "pd.DataFrame") -> list[Column]:
    """A DataFrame's, with its rows' positions for lines."""

    def cell(value: Any, is_missing: bool) -> Cell:
        return (
            ""
            if is_missing
            else float(value)
            if type(value) in (int, float)
            else str(value).strip()
        )

    def cells(column: "pd.Series") -> Cells:
        def fetch(rows: slice = slice(None)) -> list[Cell]:
            return list(map(cell, column.iloc[rows].tolist(), column.iloc[rows].isna().tolist()))

        if column.dtype.kind not in "iuf":
            return Cells.of(fetch())
        numbers = column.to_numpy(np.float64, na_value=np.nan)
        return Cells(cache(lambda: np.array(fetch(), object)), fetch(slice(SAMPLE_ROWS)), numbers)

    names, lines = [heading_of(str(name)) for name in frame.columns], np.arange(len(frame))
    return [
        Column(name, cells(column), lines, name)
        for name, (_, column) in zip(names, frame.items(), strict=True)
    ]


def _columns(top: Row | None, body: Body) -> list[Column]:
    if not len(body.lines):
        raise DataError("it has no rows of data")
    return columns_under(top, body)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + ", ..." * (len(names) > 10)
