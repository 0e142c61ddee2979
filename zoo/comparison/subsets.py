"""The test score against the number of training samples, from nested subsets of them."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch.utils.data import Dataset

from zoo.comparison.baselines import TooCostlyError, baselines_of
from zoo.comparison.planning import Plan, Planner
from zoo.comparison.predictors.twin import Twin
from zoo.comparison.scoring import evaluate
from zoo.comparison.setups import Setup
from zoo.comparison.variations import SUBSET, subsets_of
from zoo.inference.memo import Memo
from zoo.report.results import BASELINE, Columns, Outcome
from zoo.runtime import ranks

_SHARE_OF_TIME = 0.1
"""What a curve that was not asked for may add to the time of the table."""
_CURVED_BASELINES = "linear", "nearest neighbour"
_COLUMNS = "predictor", "label", "train_samples", "test", "test_stderr"


class _ScoredTwin(Twin):
    """Of which nothing but the test score is wanted."""

    def scored_splits(self) -> dict[str, Dataset]:
        return {"test": self.setup.data.splits.tests["test"]}

    def save(self) -> None:
        pass


@dataclass
class Subsets:
    """Fits the table's predictors again, on fewer samples.

    Args:
        rows: The table's, which give each curve its last point.
        folder: For what a twin stores while it is solved. It is removed.
        train: Trains a network of a label.
        memo: The kernel's work for the table's twin.
    """

    planner: Planner
    plan: Plan
    rows: list[Columns]
    folder: Path
    train: Callable[[str, Setup], Outcome]
    memo: Memo | None

    def asked_for(self) -> Iterator[Columns]:
        """All the predictors, on the subsets of `--subsets`."""
        labels = {row["label"] for row in self.rows}
        for size in self._sizes(self.planner.options.halvings):
            setup = self.planner.setups.varied(self.plan.matched, {SUBSET: size})
            yield from self._baselines(setup, labels) + self._twins(setup)
            if "network" in self.planner.predictors:
                row = self.train(f"network, {size} samples", setup).row.columns()
                yield row | {"label": self._network_label}

    def cheap(self) -> Iterator[Columns]:
        """The baselines and the twin on a 16th and on a quarter, as far as that takes no time."""
        seconds = {row["label"]: row["seconds"] for row in self.rows}
        twin = max((row["seconds"] for row in self.rows if "solver" in row), default=0)
        networks = sum(row["seconds"] for row in self.rows if row["predictor"] == "network")
        end = time.perf_counter() + _SHARE_OF_TIME * (networks + twin)

        def has_time(needed: float) -> bool:
            return ranks.from_first(lambda: time.perf_counter() + needed < end)

        for share in 16, 4:
            for size in self._sizes([share]):
                # Scoring, and much of a solve, take no less time for fewer samples.
                labels = {name for name in _CURVED_BASELINES if name in seconds}
                labels = {name for name in labels if has_time(1 + seconds[name] / 2)}
                if labels or (twin and has_time(1 + twin / 2)):
                    setup = self.planner.setups.varied(self.plan.matched, {SUBSET: size})
                    yield from self._baselines(setup, labels)
                    yield from self._twins(setup) if has_time(twin / 2) else ()

    def with_table(self, found: list[Columns]) -> list[Columns]:
        """The rows that were found, and those of the table that go with them."""
        labels = {row["label"] for row in found} | {self._network_label}
        whole = [
            row | {"label": row["label"].removeprefix("matched ")}
            if row["predictor"] == BASELINE
            else row
            for row in self.rows
            if row["matched"] or not self.plan.twin
        ]
        kept = [row for row in whole if row["label"] in labels or "solver" in row]
        return [{key: row[key] for key in _COLUMNS if key in row} for row in found + kept if found]

    @property
    def _network_label(self) -> str:
        return "network" if self.plan.matched is self.plan.full else "matched network"

    def _sizes(self, shares: list[int]) -> list[int]:
        return subsets_of(self.plan.matched.samples[0], shares)

    def _baselines(self, setup: Setup, labels: set[str]) -> list[Columns]:
        rows = []
        for baseline in baselines_of(setup):
            if baseline.label in labels.intersection(_CURVED_BASELINES) and baseline.applies():
                with suppress(TooCostlyError):
                    rows += [outcome.row.columns() for outcome in evaluate(baseline, self.folder)]
        return rows

    def _twins(self, setup: Setup) -> list[Columns]:
        if not any("solver" in row for row in self.rows):
            return []
        planner = self.planner
        options = planner.config.values.twin
        twin = _ScoredTwin(setup, options, planner.kinds, self.folder, planner.uses_features)
        if self.memo:
            twin.remember(self.memo.folder.parent, self.memo)
        rows = [outcome.row.columns() for outcome in evaluate(twin, self.folder)]
        ranks.from_first(lambda: shutil.rmtree(self.folder, ignore_errors=True))
        return rows
