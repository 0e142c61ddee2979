"""Tables, whose own columns come back with the predictions beside them."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from zoo.data.arrays import unmasked
from zoo.data.batches import LoaderBatch
from zoo.data.tables.cells import Cells
from zoo.data.tables.columns import Column
from zoo.data.tables.decimals import find_decimal
from zoo.data.tables.delimited import SEPARATORS, check_separator
from zoo.data.tables.files import read_sheet
from zoo.data.tables.matching import Matched, by_name, by_position, columns_of, match_sheet
from zoo.data.tables.numbers import Cell, Decimal, as_text, check_decimal
from zoo.data.tables.preparation import Problems, TablePreparation
from zoo.errors import DataError
from zoo.saving.spreadsheets import inert
from zoo.serving.batch_model import BatchModel
from zoo.serving.predicting.finding import named_files, naming
from zoo.serving.predicting.handler import FAR
from zoo.serving.predicting.job import Job
from zoo.serving.predicting.samples import Batched
from zoo.serving.predicting.sheets import as_frame, column_texts, predicted_columns, write_columns


class Tables(Batched[TablePreparation]):
    takes = TablePreparation
    inputs = "tables"
    suffixes = (".csv", ".tsv", ".xlsx", ".xlsm")

    def __init__(
        self,
        model: BatchModel,
        *,
        header: bool | None = None,
        separator: str | None = None,
        decimal: Decimal | None = None,
        sheet: str | None = None,
        encoding: str = "utf-8",
        batch_size: int = 1024,
    ) -> None:
        super().__init__(model, batch_size=batch_size)
        self.header, self.sheet, self.encoding = header, sheet, encoding
        self.separator, self.decimal = check_separator(separator), check_decimal(decimal)
        if separator is None and (self.preparation.separator or ",") not in SEPARATORS:
            self.separator = self.preparation.separator  # no file would be found to have it

    def batch(self, x: Tensor) -> LoaderBatch:
        trained = self.preparation
        return (trained.one_hot.standardised(x, trained.mean, trained.std),)

    def predict(self, raw: object) -> pd.DataFrame:
        if (files := named_files(raw, self.suffixes)) is None:
            return self._of_memory(raw)
        tables = []
        for file in files:
            with naming(file):
                table, _, decimal = self._read(file)
                tables.append(self._all_rows(table, decimal, "line"))
            tables[-1].insert(0, "file", str(file))
        return pd.concat(tables, ignore_index=True)

    def write(self, job: Job) -> None:
        for file in job.files:
            with job.attempt(file):
                self._write(file, job)

    def _write(self, file: Path, job: Job) -> None:
        table, separator, decimal = self._read(file)
        x, problems = self.preparation.encode(table.features, decimal)
        good = np.delete(np.arange(len(x)), list(problems))
        if not len(good):
            raise DataError(_summary(problems, table, "line"))
        added = self._frame(x[good] if problems else x, job).set_axis(good).reindex(range(len(x)))
        added = self._with_gaps(added, table, problems)
        if problems:
            added["problem"] = pd.Series(problems)
        headings = [column.heading for column in table.columns]
        names = [*headings, *(_unlike(name, headings) for name in added.columns)]
        texts = [_written(column.cells, decimal) for column in table.columns]
        texts += [column_texts(column.to_numpy(), decimal) for _, column in added.items()]
        separator = separator if separator in ("\t", ";") else ","
        target = job.target(file, ".tsv" if separator == "\t" else ".csv")
        with job.writing(target) as scratch:
            write_columns(names, texts, scratch, separator)
        if problems:
            raise DataError(
                f"{_summary(problems, table, 'line')} The other {len(good):,} rows are in {target}."
            )

    def _read(self, file: Path) -> tuple[Matched, str | None, Decimal]:
        try:
            sheet = read_sheet(file, self.separator, self.encoding, self.sheet)
            table = match_sheet(sheet, self.preparation, self.header)
            return table, sheet.separator, self._decimal(table, sheet.separator)
        except DataError as error:  # the reader's advice is for training, whose flags are longer
            raise DataError(str(error).replace("--data.", "--")) from error.__cause__

    def _decimal(self, table: Matched, separator: str | None) -> Decimal:
        moments = {table.features[at]: pair for at, pair in self.preparation.moments().items()}

        def may_group(column: Column, mark: Decimal) -> bool:
            mean, std = moments[column]
            has_thousands = abs(mean) + FAR * std >= 1000  # in training
            return (
                mark == "," or separator == ";" or (separator not in (None, ",") and has_thousands)
            )

        return self.decimal or find_decimal(list(moments), may_group, self.preparation.decimal)

    def _of_memory(self, raw: object) -> pd.DataFrame:
        frame = _as_dataframe(raw)
        names = {feature["name"] for feature in self.preparation.features}
        unnamed = list(frame.columns) == list(range(frame.shape[1]))
        if (unnamed and not names <= set(map(str, frame.columns))) or not self.preparation.named:
            table = by_position(columns_of(frame), self.preparation)
        else:
            table = by_name(columns_of(frame), self.preparation)
        return self._all_rows(table, self._decimal(table, None), "row").set_axis(frame.index)

    def _all_rows(self, table: Matched, decimal: Decimal, unit: str) -> pd.DataFrame:
        x, problems = self.preparation.encode(table.features, decimal)
        if problems:
            raise DataError(_summary(problems, table, unit))
        return self._with_gaps(self._frame(x), table, problems)

    def _with_gaps(self, frame: pd.DataFrame, table: Matched, problems: Problems) -> pd.DataFrame:
        """Name each row's imputed features in a further column, if any row has some."""
        gaps = self.preparation.gaps(table.features)
        gaps[list(problems)] = False
        if not gaps.any():
            return frame
        names = np.array([feature["name"] for feature in self.preparation.features])
        return frame.assign(imputed=[", ".join(names[row]) for row in gaps])

    def _frame(self, x: Tensor, job: Job | None = None) -> pd.DataFrame:
        for name, distance in self.preparation.distances(x).items():
            if distance > FAR:
                warnings.warn(
                    f"Column {name!r} is typically {distance:.3g} deviations from its mean in "
                    "training, so the predictions are unreliable. Check its unit and decimal mark.",
                    stacklevel=1,
                )
        frame = as_frame(predicted_columns(self.model, self.outputs(x, job)))
        return frame.rename(columns={"label": f"predicted_{self.model.target_name}"})


def _as_dataframe(raw: object) -> pd.DataFrame:
    """A Series, a dict of single values and a flat list are each one row."""
    if isinstance(raw, Tensor):
        raw = raw.numpy(force=True)
    raw = unmasked(raw)
    if isinstance(raw, Mapping | pd.Series):
        is_row = all(np.ndim(value) == 0 for _, value in raw.items())
        raw = [raw] if is_row else raw
    elif isinstance(raw, list | tuple | np.ndarray):
        is_row = len(raw) > 0 and all(np.isscalar(value) or value is None for value in raw)
        raw = [list(raw)] if is_row else raw
    elif not isinstance(raw, pd.DataFrame):
        raise DataError(
            "A model of tables takes paths, a DataFrame, dicts or an array, "
            f"and not this {type(raw).__name__}"
        )
    if (frame := pd.DataFrame(raw)).empty:
        raise DataError("The table has no rows of data")
    return frame


def _summary(problems: Problems, table: Matched, unit: str) -> str:
    row, problem = next(iter(problems.items()))
    more = f" {len(problems):,} rows cannot be predicted." if len(problems) > 1 else ""
    return f"{unit} {table.features[0].lines[row]}, {problem}.{more}"


def _written(cells: Cells, decimal: Decimal) -> list[str]:
    """A column's cells as the file has them, or as a workbook shows them."""

    def text(cell: Cell) -> str:
        return inert(cell) if isinstance(cell, str) else as_text(cell).replace(".", decimal)

    if cells.is_plain and isinstance(cells.head[0], str):  # no number is a formula
        return list(map(str.strip, cells.fetch().tolist()))
    return cells.map(text, object).tolist()


def _unlike(name: str, taken: list[str | None]) -> str:
    """The user's column keeps its name."""
    return _unlike(f"new_{name}", taken) if name in taken else name
