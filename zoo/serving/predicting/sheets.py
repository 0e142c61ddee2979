"""Predictions for whole samples as a table, and tables as CSV that a spreadsheet opens safely."""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from zoo.errors import DataError
from zoo.saving.spreadsheets import inert
from zoo.serving.batch_model import BatchModel, Output
from zoo.task_models.samples import ClassificationModel

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, np.ndarray]
_BLOCK_ROWS = 512


def as_frame(columns: Columns) -> "pd.DataFrame":
    import pandas as pd  # the command writes its file without it

    return pd.DataFrame(columns)


def predicted_columns(model: BatchModel, output: Output) -> Columns:
    """A row for each sample.

    Classes: `label`, then `probability`, then `probability_<class>` for each class. A twin's
    outputs are no logits, so it has `score` and `std` in their place.
    Numbers: `predicted_<target>`, and a twin's `std_<target>`.
    """
    mean = output.mean.reshape(len(output.mean), -1)
    require_finite(mean)
    std = None if output.std is None else output.std.reshape(mean.shape)
    if not isinstance(model.task_model, ClassificationModel):
        names: Sequence[str] = [model.target_name]
        if mean.shape[1] > 1:
            names = [f"{model.target_name}_{at}" for at in range(mean.shape[1])]
        return _by_name(_parts("predicted", mean, std), names)
    # A head that was kept from other data may have more outputs than there are classes.
    known = model.class_names[: mean.shape[1]]
    start = "output_" if known else ""
    names = (*known, *(f"{start}{at}" for at in range(len(known), mean.shape[1])))
    best, columns = class_columns(model, Output(mean, std), names)
    return {"label": np.array(names, dtype=object)[best], **columns}


def in_brief(columns: Columns) -> str:
    """The first row of `predicted_columns` in a few words, such as "chair 97%"."""
    row = {name: values[0] for name, values in columns.items()}
    if "label" not in row:
        return ", ".join([f"{row[name]:.4g}" for name in row if name.startswith("predicted_")][:3])
    return f"{row['label']} {row['probability']:.0%}" if "probability" in row else row["label"]


def class_columns(
    model: BatchModel, output: Output, names: Sequence[str]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return each row's best class, and the columns for that class and for each of `names`."""
    if model.is_twin:
        parts = _parts("score", *output)
    else:
        probabilities = (
            output.mean if model.task_model.link == "softmax" else output.mean.softmax(1)
        )
        parts = _parts("probability", probabilities, output.std)
    best = output.mean.numpy().argmax(1)
    of_best = {part: values[np.arange(len(best)), best] for part, values in parts.items()}
    return best, of_best | _by_name(parts, names)


def _parts(name: str, mean: Tensor, std: Tensor | None) -> dict[str, np.ndarray]:
    return {name: mean.numpy()} | ({} if std is None else {"std": std.numpy()})


def _by_name(parts: dict[str, np.ndarray], names: Sequence[str]) -> dict[str, np.ndarray]:
    return {
        f"{part}_{name}": values[:, at]
        for part, values in parts.items()
        for at, name in enumerate(names)
    }


def require_finite(mean: Tensor) -> None:
    if not mean.isfinite().all():
        raise DataError("the model gives NaN or infinity for it. Check the input's units.")


def write_csv(table: Columns, path: Path) -> None:
    write_columns(list(table), list(map(column_texts, table.values())), path)


def column_texts(column: np.ndarray, decimal: str = ".") -> list[str]:
    """Its cells for a file. Text that a spreadsheet would run as a formula gets a '."""
    if column.dtype.kind == "f":  # NumPy writes the fewest digits that give the value back
        texts = np.where(np.isnan(column), "", column.astype(str)).tolist()
        return texts if decimal == "." else [text.replace(".", decimal) for text in texts]
    cells = column.tolist()
    written = {
        cell: "" if cell is None or cell != cell else inert(str(cell)) for cell in set(cells)
    }
    return list(map(written.__getitem__, cells))


def write_columns(
    names: Sequence[object], columns: Sequence[list[str]], path: Path, separator: str = ","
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
