"""Predictions for whole samples as a table, and tables as CSV that a spreadsheet opens safely."""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from zoo.errors import DataError
from zoo.saving.spreadsheets import inert
from zoo.serving.batch_model import BatchModel, Output
from zoo.tasks import Classification

_BLOCK_ROWS = 512


def as_frame(model: BatchModel, output: Output) -> pd.DataFrame:
    """A row for each sample.

    Classes: `label`, then `probability`, then `probability_<class>` for each class. A twin's
    outputs are no logits, so it has `score` and `std` in their place.
    Numbers: `predicted_<target>`, and a twin's `std_<target>`.
    """
    mean = output.mean.reshape(len(output.mean), -1)
    require_finite(mean)
    std = None if output.std is None else output.std.reshape(mean.shape)
    if not isinstance(model.task, Classification):
        names: Sequence[str] = [model.target_name]
        if mean.shape[1] > 1:
            names = [f"{model.target_name}_{at}" for at in range(mean.shape[1])]
        return pd.DataFrame(_by_name(_parts("predicted", mean, std), names))
    # A head that was kept from other data may have more outputs than there are classes.
    known = model.class_names[: mean.shape[1]]
    start = "output_" if known else ""
    names = (*known, *(f"{start}{at}" for at in range(len(known), mean.shape[1])))
    best, columns = class_columns(model, Output(mean, std), names)
    return pd.DataFrame({"label": np.array(names, dtype=object)[best], **columns})


def in_brief(frame: pd.DataFrame) -> str:
    """The first row of `as_frame` in a few words, such as "chair 97%"."""
    row = frame.iloc[0]
    if "label" not in row:
        return ", ".join(f"{value:.4g}" for value in row.filter(regex="^predicted_")[:3])
    return f"{row['label']} {row['probability']:.0%}" if "probability" in row else row["label"]


def class_columns(
    model: BatchModel, output: Output, names: Sequence[str]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return each row's best class, and the columns for that class and for each of `names`."""
    if model.is_twin:
        parts = _parts("score", *output)
    else:
        probabilities = output.mean if model.task.link == "softmax" else output.mean.softmax(1)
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
