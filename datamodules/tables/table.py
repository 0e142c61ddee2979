"""A user's own table."""

import logging
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from datamodules.tables.ordering import read_groups, read_times
from datamodules.tables.summaries import refuse_summary
from zoo.data.counters import counting, sorts
from zoo.data.in_memory import InMemory, Source, check_task, check_test_fraction
from zoo.data.preparation import Preparation
from zoo.data.splitting import cut_in_time, equal_rows, find_copies
from zoo.data.steps import Standardise, Step, Task
from zoo.data.tables.cells import find_name
from zoo.data.tables.columns import Column, find_columns, option
from zoo.data.tables.decimals import find_decimal
from zoo.data.tables.delimited import check_separator
from zoo.data.tables.encoding import (
    Impute,
    Labels,
    OneHot,
    encode_features,
    encode_target,
    read_feature,
)
from zoo.data.tables.files import read_sheet
from zoo.data.tables.numbers import Decimal, check_decimal, is_missing
from zoo.data.tables.preparation import TablePreparation
from zoo.errors import DataError
from zoo.runtime.documents import Document

log = logging.getLogger(__name__)

_PROBED_ROWS = 5000


SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class TableSource(Source):
    layout: Document
    """The fields of a `TablePreparation` that describe the columns."""
    one_hot: OneHot
    """`x` has one column for each feature, with the codes of its labels."""
    times: Tensor | None = None
    """Each row's place in time, if the table is split by that."""


class Table(InMemory):
    """A CSV, TSV or xlsx file with one sample in each row.

    A batch is `(x, y)`. `x` is `[n, features]`, with labels as one-hot columns, and standardised.
    `y` holds classes `[n]`, or numbers `[n, 1]` in their own units.

    Args:
        path: The file. A relative path that does not exist is looked up under `root`.
        target: Name of the column to predict. By default the last that is not ignored.
        task: By default classification for text or a few whole numbers, otherwise regression.
        test_fraction: Share of the rows that is held out for testing.
        group: Name of a column, such as a patient's. Rows that agree in it stay in one split.
        time: Name of a column of numbers or ISO dates. The latest rows are the test set, and those
            before them validate. Neither this nor `group` is a feature.
        ignore: Names of columns to leave out.
        categorical: Names of columns whose cells are labels, whatever they look like.
        numeric: Names of columns that are measurements, although they look like row numbers.
        screen: Whether to leave out columns that count the rows or are constant in training, and to
            ask about a first row that looks like an axis, last rows that look like statistics, and
            numbers such as 1.234 between tabs.
        drop_incomplete: Whether to leave out the rows that lack a value. Otherwise a feature's
            gap takes the training rows' mean, and is marked in a column of its own.
        header: Whether the table's first row holds names. By default its cells decide.
        separator: Character between the cells. By default a tab, semicolon, bar, comma or spaces.
        decimal: Decimal mark. By default the numbers decide.
        sheet: Name of a workbook's sheet. By default the only one that holds a table.
        encoding: Encoding of a text file.

    Example:
        ```python
        data = Table("houses.csv", target="price", ignore=["address"])
        ```
    """

    views = ("vector",)
    is_table = True

    def __init__(
        self,
        path: str | Path | None = None,
        target: str | int | None = None,
        task: Task | None = None,
        *,
        test_fraction: float = 0.2,
        group: str | int | None = None,
        time: str | int | None = None,
        ignore: list[str | int] | str | None = None,
        categorical: list[str | int] | str | None = None,
        numeric: list[str | int] | str | None = None,
        screen: bool = True,
        drop_incomplete: bool = False,
        header: bool | None = None,
        separator: str | None = None,
        decimal: Decimal | None = None,
        sheet: str | int | None = None,
        encoding: str = "utf-8",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.task = path, check_task(task)
        self.test_fraction = check_test_fraction(test_fraction)
        self.target, self.sheet, self.group, self.time = target, sheet, group, time
        self.ignore, self.categorical, self.numeric = map(_names, (ignore, categorical, numeric))
        self.screen, self.drop_incomplete = screen, drop_incomplete
        self.header, self.separator = header, check_separator(separator)
        self.decimal, self.encoding = check_decimal(decimal), encoding

    def sources(self) -> list[Path]:
        return [self._file()]

    def _file(self) -> Path:
        if self.path is None:
            raise DataError("No table was given. Pass a CSV, TSV or xlsx file as --data.path.")
        path = Path(self.path).expanduser()
        places = path, self.root / path
        return next(filter(os.path.exists, places), path)

    def read(self) -> Source:
        path = self._file()
        try:
            return self._read(path)
        except OSError as error:
            elsewhere = "" if path.is_absolute() or path.exists() else f" here or in {self.root}"
            raise DataError(
                f"Cannot read {path}{elsewhere}: {error.strerror}. Check --data.path."
            ) from error
        except DataError as error:
            raise DataError(f"{path}: {error}") from error.__cause__

    def training_rows(self, source: Source) -> tuple[Tensor, Tensor]:
        if (times := cast(TableSource, source).times) is not None:
            rest, val = cut_in_time(
                source.train, times, math.ceil(self.val_fraction * len(source.train))
            )
            source = replace(source, train=rest, val=val)
        elif self.group is not None and not _are_within_classes(source.groups, source.y):
            source = replace(source, class_names=())  # so the classes do not stratify
        return super().training_rows(source)

    def test_clusters(self) -> Tensor | None:
        """Return the test rows' groups; or in time order, about √n blocks of neighbours."""
        source = cast(TableSource, self.source)
        rows = self.test_rows(source)
        if source.times is not None:
            _, place = source.times[rows].unique(return_inverse=True)
            distinct = int(place.max()) + 1
            return place * min(math.isqrt(len(rows)), distinct) // distinct
        return None if self.group is None or source.groups is None else source.groups[rows]

    def decoding(self) -> list[Step]:
        return [cast(TableSource, self.source).one_hot]

    def standardisation(self, x: Tensor, rows: Tensor) -> list[Step]:
        one_hot = cast(TableSource, self.source).one_hot
        return [Impute(*one_hot.statistics(x.index_select(0, rows), self.screen))]

    def trained_source(self, source: Source) -> Source:
        own, trained = cast(TableSource, source), self.trained
        if isinstance(trained, TablePreparation):
            try:
                x = recoded(own.x, own.layout, trained)
            except DataError as error:
                raise DataError(f"{self._file()}: {error}") from None
            layout = {name: getattr(trained, name) for name in own.layout}
            source = replace(own, x=x, layout=layout, one_hot=trained.one_hot)
        return super().trained_source(source)

    def trained_standardisation(self) -> list[Step] | None:
        if isinstance(self.trained, TablePreparation):
            return [Impute(self.trained.mean, self.trained.std)]
        return None

    def preparation(self) -> Preparation | None:
        match self.decoding() + self.fitted:
            case [OneHot(), Standardise(mean, std)]:
                given: Document = {"separator": self.separator, "decimal": self.decimal}
                layout = cast(TableSource, self.source).layout
                return TablePreparation(**layout, mean=mean, std=std, **given)
        return None  # a subclass has steps of its own, which are code

    def _read(self, path: Path) -> Source:
        if self.group is not None and (self.time is not None or self.split == "random"):
            raise DataError("--data.group goes with neither --data.time nor --data.split random.")
        x, y, layout, keys = self._encoded(path)  # whose text is freed before the search for copies
        one_hot = OneHot.of(layout["features"])
        classes = torch.from_numpy(y.codes) if isinstance(y, Labels) else None
        targets = torch.tensor(y) if classes is None else classes
        groups, times = (keys, None) if self.time is None else (None, keys)
        if times is not None:
            parts = self.split_off_latest(times, self.test_fraction)
        else:
            if groups is None:
                groups = find_copies(x, targets, one_hot.is_label.tolist())
            elif not _are_within_classes(groups, targets):
                classes = None
            parts = self.split_off_test(len(x), self.test_fraction, groups, classes)
        return TableSource(
            x,
            targets,
            *parts,
            groups=groups,
            times=times,
            layout=layout,
            one_hot=one_hot,
            class_names=y.names if isinstance(y, Labels) else (),
            target_name=layout["target"],
        )

    def _encoded(self, path: Path) -> tuple[Tensor, np.ndarray | Labels, Document, Tensor | None]:
        """The features, the target, the layout of a `TableSource`, and any groups or times."""
        # A name such as 2024 arrives from YAML as a number.
        name = None if self.sheet is None else str(self.sheet)
        sheet = read_sheet(path, self.separator, self.encoding, name)
        columns = find_columns(sheet, self.header, self.screen)

        def position(name: str | int) -> int:
            return find_name(str(name), [column.name for column in columns], "column")

        ignored, categorical, numeric = (
            set(map(position, _names(names)))
            for names in (self.ignore, self.categorical, self.numeric)
        )
        splitting = self.time if self.group is None else self.group
        key = None if splitting is None else position(splitting)
        used = [at for at in range(len(columns)) if at not in ignored and at != key]
        if len(used) < 2:
            raise DataError("--data.ignore must leave a feature and a target")
        target = used[-1] if self.target is None else position(self.target)
        if target in ignored:
            raise DataError(f"the target {self.target!r} is also in --data.ignore")
        if target == key:
            raise DataError(f"the target {self.target!r} cannot be the column that splits the rows")

        plain = [columns[at] for at in used if at not in categorical]
        # Files with decimal commas have points for thousands, and no commas between their cells.
        is_european = sheet.separator not in (None, ",") if self.screen else sheet.separator == ";"
        decimal = self.decimal or find_decimal(plain, lambda _, mark: mark == "," or is_european)
        if self.screen:
            refuse_summary(columns, plain, decimal)
        imputes = not self.drop_incomplete
        needed = [column for column in plain if column is columns[target] or not imputes]
        gaps = Gaps(needed, [columns[target]] if target in categorical else [])
        if np.count_nonzero(~gaps.rows) < 2:
            raise DataError(f"{gaps.among}. Fill in the cells, or see --data.ignore.")
        if gaps.counts:
            complete = np.flatnonzero(~gaps.rows)
            columns = [column.take(complete) for column in columns]

        features, faults = {}, {}
        for at in used:
            column = columns[at]
            try:
                if at == target:
                    y = encode_target(column, decimal, at in categorical, at in numeric, self.task)
                else:
                    kinds = at in categorical, at in numeric
                    features[at] = read_feature(column, decimal, *kinds, imputes)
            except DataError as error:
                faults[column.name] = str(error)
                if at == target and self.target is None and "--data.target" not in str(error):
                    faults[column.name] += " It is the target, unless you pass --data.target."
        unmended = gaps.fault if gaps.counts and not self.drop_incomplete else ""
        if faults or unmended:
            named_target = "" if self.target is None else columns[target].name
            left_out = [columns[at].name for at in sorted(ignored)]
            raise refusal(unmended, faults, left_out, named_target)
        if gaps.counts:
            warnings.warn(f"{path}: {gaps.among}, and are left out", stacklevel=1)
        if self.screen:
            for at in _counters(
                columns, features, numeric, y.codes if isinstance(y, Labels) else y
            ):
                column = columns[at]
                if len(features) == 1:
                    raise DataError(
                        f"its only feature, {column.name!r}, counts the rows. "
                        f"Add another column, or {column.keep}."
                    )
                del features[at]
                warnings.warn(
                    f"{path}: column {column.name!r} counts the rows, and is left out. "
                    f"To use it, {column.keep}.",
                    stacklevel=1,
                )
        missing = {
            at: _count_gaps(values) for at, values in features.items() if at not in categorical
        }
        if counts := {columns[at].name: count for at, count in missing.items() if count}:
            warnings.warn(
                f"{path}: {sum(counts.values()):,} empty cells are imputed ({_listed(counts)}). "
                "Each is marked in a column of its own, and a number takes the mean of the "
                "training rows.",
                stacklevel=1,
            )
        log.info(
            "%s: %s of %r from %d columns, in %d rows",
            path,
            "classification" if isinstance(y, Labels) else "regression",
            columns[target].name,
            len(features),
            len(columns[target]),
        )
        layout = {
            "columns": [column.name for column in columns],
            "named": columns[target].heading is not None,
            "target": columns[target].name,
            "features": [
                {
                    "name": columns[at].name,
                    "labels": list(values.names) if isinstance(values, Labels) else None,
                }
                | ({"has_gaps": True} if missing.get(at) and not isinstance(values, Labels) else {})
                for at, values in features.items()
            ],
        }
        keys = None
        if key is not None:
            by_time = self.group is None
            keys = read_times(columns[key], decimal) if by_time else read_groups(columns[key])
        return encode_features(list(features.values())), y, layout, keys


def _are_within_classes(groups: Tensor | None, y: Tensor) -> bool:
    """Whether each group has one class, and each class several groups, so that they stratify."""
    if groups is None or y.is_floating_point():
        return False
    pairs = torch.stack([y, groups], 1).unique(dim=0)
    return len(pairs) == len(groups.unique()) > len(y.unique())


def _counters(
    columns: list[Column], features: dict[int, np.ndarray | Labels], kept: set[int], y: np.ndarray
) -> list[int]:
    """The features that count the rows. One that only may is refused if the target follows it."""
    suspects = {
        at: values
        for at, values in features.items()
        if not isinstance(values, Labels) and at not in kept and _may_count(values, features)
    }
    if not suspects:
        return []
    first = equal_rows(encode_features(list(features.values()))).numpy()
    distinct = np.flatnonzero(first == np.arange(len(first)))  # a copy repeats the count too
    counters = []
    for at, values in suspects.items():
        column, rows = columns[at], distinct[~np.isnan(values[distinct])]
        verdict = counting(values[rows], column.dropped + len(distinct) - len(rows))
        if verdict == "yes":
            counters.append(at)
        elif verdict == "perhaps" and sorts(values[rows], y[rows]):
            raise DataError(
                f"the rows are sorted by the target, and column {column.name!r} may only number "
                f"them, which gives the answer away. Either {column.leave_out}, or {column.keep}."
            )
    return counters


def _may_count(values: np.ndarray, features: dict[int, np.ndarray | Labels]) -> bool:
    """Whether the first rows have whole numbers in it, which only copies of a row share."""
    rows = np.flatnonzero(~np.isnan(values[:_PROBED_ROWS]))
    if 2 * len(rows) < len(values[:_PROBED_ROWS]) or (values[rows] % 1).any():
        return False
    _, first, level = np.unique(values[rows], return_index=True, return_inverse=True)
    others = (other.codes if isinstance(other, Labels) else other for other in features.values())
    return all(np.array_equal(o[rows[first[level]]], o[rows], equal_nan=True) for o in others)


def _names(names: Sequence[str | int] | str | None) -> list[str]:
    return [str(names)] if isinstance(names, str | int) else list(map(str, names or []))


def _count_gaps(values: np.ndarray | Labels) -> int:
    if isinstance(values, Labels):
        return int((values.codes == 0).sum()) if values.names[0] == "" else 0
    return int(np.isnan(values).sum())


def _listed(counts: dict[str, int]) -> str:
    words = [f"{count:,} in {name!r}" for name, count in counts.items()]
    return ", ".join(words[:SHOWN]) + ", ..." * (len(words) > SHOWN)


class Gaps:
    """The lines that lack a value. A column that is mostly empty is at fault itself instead."""

    def __init__(self, columns: Sequence[Column], labels: Sequence[Column]) -> None:
        """In `labels` only an empty cell is a gap, because NA may be a class."""
        self.rows = np.zeros(len([*columns, *labels][0]), bool)
        """Whether each row lacks a value."""
        self.counts: dict[str, int] = {}
        self.first = ""
        for column in (column for column in [*columns, *labels] if not column.cells.is_plain):
            is_gap = (lambda cell: cell == "") if column in labels else is_missing
            gaps = column.cells.map(is_gap)
            if 0 < 2 * gaps.sum() <= len(column):
                self.rows |= gaps
                self.counts[column.name] = int(gaps.sum())
                self.first = self.first or column.first(is_gap)

    @property
    def among(self) -> str:
        return (
            f"{self.rows.sum():,} of {len(self.rows):,} lines lack a value ({_listed(self.counts)})"
        )

    @property
    def fault(self) -> str:
        return (
            f"{self.first}. {self.among}. Fill in the cells, or leave those lines out with "
            "--data.drop_incomplete true."
        )


def refusal(gaps: str, faults: dict[str, str], ignored: list[str], target: str) -> DataError:
    """`faults` are by column. A second --data.ignore replaces the first, so all are listed."""
    lines = list(faults.values())[:SHOWN]
    if len(faults) > SHOWN:
        lines.append(f"{len(faults) - SHOWN:,} more columns have faults.")
    lines += [gaps] if gaps else []
    unwanted = [*ignored, *(name for name in faults if name != target)]
    text = lines[0] if len(lines) == 1 else "\n- ".join(["it has several faults:", *lines])
    if len(unwanted) > max(1, len(ignored)):
        text += f"\nOne option names all columns to leave out: {option('ignore', unwanted)}"
    return DataError(text)


def recoded(x: Tensor, layout: Document, trained: TablePreparation) -> Tensor:
    """`x` with the trained features in their order, and with the trained codes for its labels.

    Columns are matched by name, or by their place if a table has no header.
    """
    names = {name: name for name in layout["columns"]}
    if not (layout["named"] and trained.named):
        if len(names) != len(trained.columns):
            raise DataError(
                f"it has {len(names)} columns, and the model was trained on {len(trained.columns)}."
            )
        names = dict(zip(names, trained.columns, strict=True))
    own = {names[f["name"]]: (x[:, at], f["labels"]) for at, f in enumerate(layout["features"])}
    target = names[layout["target"]]
    if target != trained.target and trained.target in own:
        raise DataError(f"the model predicts {trained.target!r}. Pass that as --data.target.")
    columns = []
    for feature in trained.features:
        name, known = feature["name"], feature["labels"]
        if name not in own:
            raise DataError(f"the model takes the column {name!r}, which is no feature here.")
        values, labels = own[name]
        if (labels is None) != (known is None):
            kind, option = ("numbers", "numeric") if known is None else ("labels", "categorical")
            raise DataError(f"the model takes {kind} in column {name!r}. See --data.{option}.")
        if known is not None:
            codes = {"": math.nan} | {label: code for code, label in enumerate(known)}
            if new := [label for label in labels if label not in codes]:
                raise DataError(f"column {name!r} holds {new[0]!r}, which the model has not seen.")
            values = x.new_tensor([codes[label] for label in labels])[values.long()]
        columns.append(values)
    return torch.stack(columns, dim=1)
