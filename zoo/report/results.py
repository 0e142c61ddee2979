"""What a comparison found."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from zoo.data.base import DataModule
from zoo.tasks.task import Task


@dataclass
class Outcome:
    """One predictor's row, and what its pictures are drawn from."""

    row: dict[str, Any]
    task: Task
    data: DataModule
    predictions: list[Tensor]
    """For the batches of the test set: all, unless they are gigabytes."""
    tally: Metric
    """The metric's counts over the whole test set."""
    curves: dict[str, dict[int, float]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.row["label"]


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
    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)
    drift: list[dict[str, Any]] = field(default_factory=list)
    widths: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Failure:
    recipe: str
    error: Exception

    @property
    def message(self) -> str:
        return str(self.error) or type(self.error).__name__


@dataclass
class Results:
    sections: list[Section] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [row for section in self.sections for row in section.rows]

    @property
    def studies(self) -> dict[str, list[dict[str, Any]]]:
        """The rows of `--explain` and `--widths`, of those that there are."""
        tables = {
            name: [{"recipe": s.recipe, **row} for s in self.sections for row in getattr(s, name)]
            for name in ("steps", "drift", "widths")
        }
        return {name: rows for name, rows in tables.items() if rows}
