"""What a comparison found. Nothing here imports torch, so that stored results are read at once."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from torch import Tensor
    from torchmetrics import Metric

    from zoo.data.base import DataModule
    from zoo.tasks.task import Task

Columns = dict[str, Any]
"""A line of a table in `results.json`, by the names of its columns."""
Details = dict[str, float | str]
Curves = dict[str, dict[int, float]]
"""The metric by split and by epoch."""

BASELINE = "baseline"
"""The `predictor` of each baseline's row."""
FAMILIES = {"network": "network", "ntk": "twin", "nngp": "twin", BASELINE: BASELINE}
"""The kind of each `predictor`."""
SPLITS = {"train": "training", "val": "validation", "test": "test"}
"""The splits in words, by their columns."""
HALF_RANK = "val_half_rank"
"""The column of a twin's validation score on half of its features."""


def method_of(row: Columns) -> str:
    """Return how a twin's kernel was found. An earlier release's rows tell it in other columns."""
    if "method" in row:
        return row["method"]
    if not row.get("approximate"):
        return "exact"
    return "nystrom" if "landmarks" in row else "low-rank" if "rank" in row else "approximate"


def marked(label: str, method: str) -> str:
    """Return a twin's label, which names any method but the exact one."""
    return label if method == "exact" else f"{label} ({method})"


@dataclass(kw_only=True)
class Row:
    """What one predictor has scored. The manual describes its columns, under `results.json`."""

    recipe: str
    predictor: str
    model: str
    train_samples: int
    test_samples: int
    metric: str
    scores: dict[str, float]
    """The metric by the split's name, and a test set's further scores, such as `test_stderr`."""
    seed: int
    seconds: float = 0.0
    details: Details = field(default_factory=dict)
    """What only its kind of predictor has, such as `parameters` or `ridge`."""
    label: str
    matched: bool

    def columns(self) -> Columns:
        """Return it as it is stored, with `scores` and `details` spread out in their places."""
        columns: Columns = {}
        for name in (one.name for one in fields(self)):
            value = getattr(self, name)
            if name in ("scores", "details"):
                columns |= value
            else:
                columns[name] = value
        return columns

    @classmethod
    def from_columns(cls, columns: Columns) -> Self:
        """Undo `columns`."""
        rest, names = dict(columns), list(columns)
        scores = {n: rest.pop(n) for n in names[names.index("metric") + 1 : names.index("seed")]}
        own = {one.name: rest.pop(one.name) for one in fields(cls) if one.name in rest}
        return cls(**own, scores=scores, details=rest)


@dataclass
class Outcome:
    """One predictor's row, and what its pictures are drawn from."""

    row: Row
    task: Task
    data: DataModule
    predictions: list[Tensor]
    """For the batches of the test set: all, unless they are gigabytes."""
    tally: Metric
    """The metric's counts over the whole test set."""
    curves: Curves = field(default_factory=dict)
    shares: Tensor | None = None
    """Each test sample's in the score's standard error, or each cluster's, where that is known."""
    validation: list[Tensor] = field(default_factory=list)
    """Its predictions for the first validation batches, where uncertainty is measured."""
    deviations: list[Tensor] = field(default_factory=list)
    """A twin's standard deviations for the first test batches, where uncertainty is measured."""
    relevance: dict[str, float] = field(default_factory=dict)
    """That of each input column under a twin's fitted prior, from the largest down."""

    @property
    def label(self) -> str:
        return self.row.label


@dataclass
class Picture:
    caption: str
    png: bytes
    narrow: bytes = b""
    """The same for a phone's screen, where that needs another layout."""
    topic: str = "results"
    """The table that it follows."""


@dataclass
class Section:
    """One recipe's part of the results."""

    recipe: str
    description: str
    rows: list[Columns] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    steps: list[Columns] = field(default_factory=list)
    drift: list[Columns] = field(default_factory=list)
    widths: list[Columns] = field(default_factory=list)
    splits: list[Columns] = field(default_factory=list)
    """The rows of each split, of which `rows` are the means."""
    subsets: list[Columns] = field(default_factory=list)
    """The test scores against the number of training samples."""
    differences: list[Columns] = field(default_factory=list)
    uncertainty: list[Columns] = field(default_factory=list)
    setting: Columns = field(default_factory=dict)
    """The data and its split. An earlier release has not recorded them."""


@dataclass
class Failure:
    """A recipe has ended early, or only its baseline of this `label` has failed."""

    recipe: str
    error: Exception
    label: str = ""

    @property
    def subject(self) -> str:
        return f"{self.recipe}, {self.label}" if self.label else self.recipe

    @property
    def message(self) -> str:
        return str(self.error) or type(self.error).__name__


@dataclass
class Results:
    sections: list[Section] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def rows(self) -> list[Columns]:
        return [row for section in self.sections for row in section.rows]

    @property
    def studies(self) -> dict[str, list[Columns]]:
        """The tables beside `rows`, of those that there are."""
        tables = {
            name: [{"recipe": s.recipe, **row} for s in self.sections for row in getattr(s, name)]
            for name in (
                "steps",
                "drift",
                "widths",
                "splits",
                "subsets",
                "differences",
                "uncertainty",
            )
        }
        return {name: rows for name, rows in tables.items() if rows}
