"""Scores over seeds and splits, their standard errors, and the differences between predictors.

A *run* is one predictor, on one split, from one seed.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean, stdev, variance
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtr, stdtrit

from zoo.metric_specs import metric_spec
from zoo.report.results import Columns, Outcome, Section

LEVEL = 0.95
"""That of all intervals."""


class Run(NamedTuple):
    """What is kept of an outcome to compare it with others."""

    score: float
    shares: np.ndarray | None
    tested: int
    """The number of its test samples."""
    others: float
    """The number of its other samples, which other splits test on. Infinite if each has its own."""
    stderr: float | None = None
    """Its error over those samples, for an unpaired difference where shares are lacking."""

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        data, row = outcome.data, outcome.row
        others = math.inf if data.test_origin == "generated" else data.untested_samples
        shares = None if outcome.shares is None else outcome.shares.numpy(force=True)
        return cls(row.scores["test"], shares, row.test_samples, others)


Runs = Sequence[Sequence[Run]]
"""A predictor's, by split and by seed."""


class Table(NamedTuple):
    """What one split has given. Rows and runs go by their labels."""

    rows: dict[str, Columns]
    runs: dict[str, list[Run]]
    uncertainty: list[Columns]


class Estimate(NamedTuple):
    """A number with its variance, which has so many degrees of freedom."""

    value: float
    variance: float
    freedom: float
    least: float = 0.0
    """A variance that it is known to have, where a few splits may happen to agree more closely."""

    def columns(self, most: float = math.inf) -> Columns:
        """Return it as a difference, with the wider of Student's and the normal interval.

        Args:
            most: The largest size that such a difference can have.
        """
        ways = (math.sqrt(self.variance), self.freedom), (math.sqrt(self.least), math.inf)
        reach = max(error * float(stdtrit(df, (1 + LEVEL) / 2)) for error, df in ways)
        tails = [float(stdtr(df, -abs(self.value) / error)) for error, df in ways if error]
        return {
            "difference": self.value,
            "stderr": math.sqrt(max(self.variance, self.least)),
            "low": max(self.value - reach, -most),
            "high": min(self.value + reach, most),
            "p_value": 2 * max(tails) if tails else float(not self.value),
            "beyond_noise": abs(self.value) > reach,
        }


def summarise(section: Section, tables: Sequence[Table], shares_samples: bool) -> None:
    """Give a section the means over some splits, and the differences between its rows.

    A row that some split lacks is only among each split's own: its mean would be of other data.

    Args:
        shares_samples: Whether the matched rows have the samples of the others.
    """
    labels = [label for label in tables[0].rows if all(label in table.rows for table in tables)]
    runs: dict[str, Runs] = {label: [table.runs[label] for table in tables] for label in labels}
    firsts = {label: [seeds[0] for seeds in runs[label]] for label in labels}
    means = [over_splits([t.rows[label] for t in tables], firsts[label]) for label in labels]
    # An earlier release's baselines have no runs.
    section.rows = means + [row for row in section.rows if row["label"] not in tables[0].rows]
    sides: dict[bool, dict[str, Runs]] = {}
    for row in means:
        sides.setdefault(row["matched"] or shares_samples, {})[row["label"]] = runs[row["label"]]
    section.differences = [
        row for side in sides.values() for row in differences(side, section.rows[0]["metric"])
    ]
    section.splits = [
        {"split": index, **row}
        for index, table in enumerate(tables if len(tables) > 1 else (), 1)
        for row in table.rows.values()
    ]
    networks = firsts.get("matched network") or firsts.get("network", [])
    section.uncertainty = [
        over_splits(rows, networks) for rows in zip(*(t.uncertainty for t in tables), strict=False)
    ]


def averaged(rows: Sequence[Columns], spread: Sequence[str] = ("train", "val", "test")) -> Columns:
    """Each score's mean. Those in `spread` also get their deviation and each seed's value.

    A squared standard error is the seeds' mean one over the test samples, plus spread^2 / seeds.
    """
    first = rows[0]
    if len(rows) == 1:
        return first
    row = {
        key: fmean(one.get(key, value) for one in rows) if isinstance(value, float) else value
        for key, value in first.items()
    }
    for key in first:
        if all(f"{key}_stderr" in one for one in rows):
            sampling = fmean(one[f"{key}_stderr"] ** 2 for one in rows)
            seeding = variance(one[key] for one in rows) / len(rows)
            row[f"{key}_stderr"] = math.sqrt(sampling + seeding)
    row["seeds"] = [one["seed"] for one in rows]
    for key in filter(first.__contains__, spread):
        values = [one[key] for one in rows]
        row |= {f"{key}_spread": stdev(values), f"{key}_by_seed": values}
    return row


def over_splits(rows: Sequence[Columns], runs: Sequence[Run]) -> Columns:
    """Return the mean of each split's scores and seconds, with the first's other columns.

    A standard error is the corrected one, but no less than if each sample had been tested once.
    """
    if len(rows) == 1:
        return rows[0]
    row = {
        key: value for key, value in rows[0].items() if not key.endswith(("_by_seed", "_spread"))
    }
    for key in [key for key in row if _is_score(key, row)]:
        values = [one[key] for one in rows if key in one]
        row[key] = fmean(values)
        if (key == "test" or f"{key}_stderr" in row) and len(values) == len(rows):
            sampling = fmean(one.get(f"{key}_stderr", 0) ** 2 for one in rows)
            least = sampling * runs[0].tested / _distinct(runs)
            row[f"{key}_stderr"] = math.sqrt(max(corrected(values, runs).variance, least))
    tests = [one["test"] for one in rows]
    return row | {"splits": len(rows), "test_spread": stdev(tests), "test_by_split": tests}


def corrected(values: Sequence[float], runs: Sequence[Run]) -> Estimate:
    """Return the mean over J splits, with the variance (1 / J + tested / others) s^2.

    The splits share samples, so s^2 / J would be far too small (Nadeau and Bengio 2003).
    """
    overlap = fmean(run.tested / run.others for run in runs)
    return Estimate(fmean(values), (1 / len(values) + overlap) * variance(values), len(values) - 1)


def difference(first: Runs, second: Runs, counts_samples: bool) -> Estimate | None:
    """Return the first's score less the second's, paired by split, or else by test sample.

    An accuracy moves in steps of one sample. Its variance gains one such step, as in Agresti and
    Min's interval, so that two predictors that agree on a few samples are not known to be equal.
    """
    gaps = [_mean(ours) - _mean(theirs) for ours, theirs in zip(first, second, strict=True)]
    runs = [split[0] for split in first]
    step = 1 / _distinct(runs) ** 2 if counts_samples else 0.0
    paired = [_paired(ours, theirs) for ours, theirs in zip(first, second, strict=True)]
    if len(gaps) > 1:
        found, sampling = corrected(gaps, runs), fmean(one[0] if one else 0 for one in paired)
        least = sampling * runs[0].tested / _distinct(runs)
        return found._replace(variance=found.variance + step, least=least)

    if paired[0] is None:
        return None
    sampling, freedom = paired[0]
    parts = [(sampling + step, freedom)]
    for seeds in (side[0] for side in (first, second) if len(side[0]) > 1):
        parts.append((variance(run.score for run in seeds) / len(seeds), len(seeds) - 1))
    total = sum(part for part, _ in parts)
    if total:  # Welch and Satterthwaite's degrees of freedom
        freedom = 1 / sum((part / total) ** 2 / own for part, own in parts)
    return Estimate(gaps[0], total, freedom)


def _paired(first: Sequence[Run], second: Sequence[Run]) -> tuple[float, float] | None:
    """The variance of one split's gap over its test samples, and its degrees of freedom."""
    sides = [[run.shares for run in side if run.shares is not None] for side in (first, second)]
    sizes = {len(shares) for side in sides for shares in side}
    if len(sizes) != 1 or list(map(len, sides)) != [len(first), len(second)]:
        if any(run.stderr is None for run in (*first, *second)):
            return None
        # Scores on the same samples err together, so this is too large rather than too small.
        each = (fmean((run.stderr or 0) ** 2 for run in side) for side in (first, second))
        return sum(each), max(first[0].tested - 1, 1)
    ours, theirs = (np.asarray(side, np.float64).mean(0) for side in sides)
    return float(np.square(ours - theirs).sum()) * len(ours) / (len(ours) - 1), len(ours) - 1


def differences(runs: dict[str, Runs], metric: str) -> list[Columns]:
    """Return a row for each pair of some predictors that have the same test samples."""
    spec = metric_spec(metric)
    most = 1.0 if spec.is_share else math.inf
    return [
        {"first": first, "second": second, "metric": metric, **found.columns(most)}
        for first, second in combinations(runs, 2)
        if (found := difference(runs[first], runs[second], spec.counts_samples))
    ]


def _mean(seeds: Sequence[Run]) -> float:
    return fmean(run.score for run in seeds)


def _distinct(runs: Sequence[Run]) -> float:
    """The most samples that these splits can have tested on."""
    return min(sum(run.tested for run in runs), runs[0].tested + runs[0].others)


def _is_score(key: str, row: Columns) -> bool:
    """As against a setting, such as a ridge, whose mean is nobody's."""
    is_named = key.partition("_")[0] in ("train", "val", "test", "seconds")
    is_mean = isinstance(row[key], float) and not key.endswith("_stderr")
    return is_mean and (is_named or key == "calibration_error" or f"{key}_stderr" in row)
