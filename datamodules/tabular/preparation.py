"""A new table's rows, encoded as the training table's were."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.in_memory import Standardise
from datamodules.preparation import Preparation
from datamodules.tabular.columns import Column
from datamodules.tabular.encoding import (
    MAX_MAGNITUDE,
    Labels,
    as_label,
    encode_features,
    read_numbers,
)
from datamodules.tabular.numbers import Decimal, as_text, is_missing, is_number, parse
from datamodules.tabular.rows import Cell

Problems = dict[int, str]
"""Why a row cannot be predicted, by its position."""


@dataclass(frozen=True, eq=False)
class TablePreparation(Preparation):
    kind = "table"

    columns: list[str]
    """All of the training table's, in its order."""
    named: bool
    """Whether it had a header."""
    target: str
    features: list[dict[str, Any]]
    """Each one's "name", and its "labels", which are None for numbers."""
    mean: Tensor
    std: Tensor
    separator: str | None
    decimal: Decimal | None
    """These two as training was told them, and None where it found them out."""

    def encode(self, columns: Sequence[Column], decimal: Decimal) -> tuple[Tensor, Problems]:
        """From a column for each feature. As in training, no cell is ever guessed."""
        features: list[np.ndarray | Labels] = []
        problems: Problems = {}
        for column, feature in zip(columns, self.features, strict=True):
            if (names := feature["labels"]) is None:
                features.append(numbers := _numbers(column, decimal))
                wrong = ~(np.abs(numbers) <= MAX_MAGNITUDE)
            else:
                features.append(labels := _labels(column, names, decimal))
                wrong = labels.codes < 0
            for row in np.flatnonzero(wrong).tolist():
                fault = _fault(column.cells[row], names, decimal)
                problems.setdefault(row, f"column {column.name!r} {fault}")
        return torch.from_numpy(encode_features(features)), dict(sorted(problems.items()))

    def distances(self, x: Tensor) -> dict[str, float]:
        """For each column of numbers, the median of |x - mean| / std."""
        medians, at, distances = self.batch(x)[0].abs().median(0).values, 0, {}
        for feature in self.features:
            if feature["labels"] is None:
                distances[feature["name"]] = float(medians[at])
            at += len(feature["labels"] or [None])
        return distances

    def batch(self, x: Tensor) -> tuple[Tensor]:
        return (Standardise(self.mean, self.std)(x),)


def _numbers(column: Column, decimal: Decimal) -> np.ndarray:
    """NaN where a cell is no number."""
    numbers = read_numbers(column, decimal)
    if numbers is None:
        return np.array([parse(cell, decimal) for cell in column.cells], dtype=np.float64)
    return numbers


def _labels(column: Column, names: list[str], decimal: Decimal) -> Labels:
    """-1 where a cell is none of them. Case and spelling count only to tell two apart."""

    def loose(label: str) -> str | float:
        number = parse(label, decimal)
        return label.casefold().rstrip(".") if number is None else number

    counts = Counter(map(loose, names))
    exactly = {name: code for code, name in enumerate(names)}
    loosely = {loose(name): code for name, code in exactly.items() if counts[loose(name)] == 1}
    labels = {cell: as_label(cell) for cell in set(column.cells)}
    codes = {cell: exactly.get(it, loosely.get(loose(it), -1)) for cell, it in labels.items()}
    return Labels(tuple(names), np.array([codes[cell] for cell in column.cells]))


def _fault(cell: Cell, labels: list[str] | None, decimal: Decimal) -> str:
    if cell == "":
        return "is empty"
    holds = f"holds {as_text(cell)[:40]!r}"
    if is_missing(cell):
        return f"{holds} in place of a value"
    if labels is not None:
        shown = ", ".join(map(repr, labels[:10])) + ", ..." * (len(labels) > 10)
        return f"{holds}, and the model knows only {shown}"
    if parse(cell, decimal) is not None:
        return f"{holds}, which is beyond {MAX_MAGNITUDE:g}"
    if is_number(cell):
        return f"{holds}, but the decimal mark is {decimal!r}"
    return f"{holds}, which is not a plain number"
