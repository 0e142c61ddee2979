"""Predictions for whole samples as a table, and tables as CSV that a spreadsheet opens safely."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from zoo.data.base import DataError
from zoo.data.tables.numbers import is_number
from zoo.serving.batch_model import BatchModel, Output
from zoo.tasks import Classification

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_BLOCK_ROWS = 512


def as_frame(model: BatchModel, output: Output) -> pd.DataFrame:
    """A row for each sample.

    Classes: `label`, then `probability`, then `probability_<class>` for each class. A twin's
    outputs are no logits, so it has `score` and `std` in their place.
    Numbers: `predicted_<target>`, and a twin's `std_<target>`.
    """
    mean = output.mean.reshape(len(output.mean), -1)
    require_finite(mean)
    spread = {} if output.std is None else {"std": output.std.reshape(mean.shape).numpy()}
    columns: dict[str, Any] = {}
    if isinstance(model.task, Classification):
        # A head that was kept from other data may have more outputs than there are classes.
        known = model.class_names[: mean.shape[1]]
        start = "output_" if known else ""
        names = (*known, *(f"{start}{at}" for at in range(len(known), mean.shape[1])))
        best = mean.argmax(1).numpy()
        scores = mean if model.is_twin else mean.softmax(1)
        parts = {"score" if model.is_twin else "probability": scores.numpy()} | spread
        columns["label"] = np.array(names, dtype=object)[best]
        columns |= {part: values[np.arange(len(best)), best] for part, values in parts.items()}
    else:
        names = (model.target_name,)
        if mean.shape[1] > 1:
            names = tuple(f"{model.target_name}_{at}" for at in range(mean.shape[1]))
        parts = {"predicted": mean.numpy()} | spread
    for part, values in parts.items():
        columns |= {f"{part}_{name}": values[:, at] for at, name in enumerate(names)}
    return pd.DataFrame(columns)


def require_finite(mean: Tensor) -> None:
    if not mean.isfinite().all():
        raise DataError("the model gives NaN or infinity for it. Check the input's units.")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_columns(list(table.columns), [column_texts(column) for _, column in table.items()], path)


def column_texts(column: pd.Series, decimal: str = ".") -> list[str]:
    """Its cells for a file. Text that a spreadsheet would run as a formula gets a '."""
    if column.dtype.kind == "f":  # NumPy writes the fewest digits that give the value back
        texts = np.where(column.isna(), "", column.to_numpy().astype(str)).tolist()
        return texts if decimal == "." else [text.replace(".", decimal) for text in texts]
    codes, levels = pd.factorize(column)  # a missing cell has the code -1
    return np.array([*(inert(str(level)) for level in levels), ""], object)[codes].tolist()


def write_columns(
    names: Sequence[Any], columns: Sequence[list[str]], path: Path, separator: str = ","
) -> None:
    """As UTF-8, with the mark by which Excel knows it."""
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow([inert(str(name)) for name in names])
        rows = zip(*columns, strict=True)
        while block := list(itertools.islice(rows, _BLOCK_ROWS)):
            # Joining is several times as fast, and gives the same where no cell needs quotes.
            text = "\r\n".join(map(separator.join, block)) + "\r\n"
            marks = sum(map(text.count, (separator, '"', "\r", "\n")))
            if len(columns) > 1 and marks == len(block) * (len(columns) + 1):
                file.write(text)
            else:
                writer.writerows(block)


def inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not is_number(text) else text
