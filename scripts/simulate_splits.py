"""How often `--splits` calls a gap real: between equally good predictors, and at a true gap.

python scripts/simulate_splits.py [--trials 1000]

Each trial draws 200 new samples, splits them as a comparison does, and tests the mean gap. The two
predictors are equally good by symmetry: each sees its own half of the columns. The true gap is then
made four standard errors, by adding four times the estimate's standard deviation over the trials.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from scipy import stats

from zoo.data.base import DataModule, Splits
from zoo.report.noise import Run, difference

SAMPLES, COLUMNS = 200, 5
Scorer = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], Run]


class Splitter(DataModule):
    views = ("vector",)

    def load(self) -> Splits:
        raise TypeError("It only splits")


def least_squares(x: np.ndarray, y: np.ndarray, train: np.ndarray, test: np.ndarray) -> Run:
    weights = np.linalg.solve(x[train].T @ x[train], x[train].T @ y[train])
    squares = (x[test] @ weights - y[test]) ** 2
    return run_of(rmse := np.sqrt(squares.mean()), squares / (2 * rmse), len(train))


def neighbours(x: np.ndarray, y: np.ndarray, train: np.ndarray, test: np.ndarray) -> Run:
    distances = (x[train] ** 2).sum(1) - 2 * x[test] @ x[train].T
    votes = (y[train] > 0)[distances.argpartition(5)[:, :5]].mean(1)
    right = ((votes > 0.5) == (y[test] > 0)).astype(float)
    return run_of(right.mean(), right, len(train))


def run_of(score: float, each: np.ndarray, others: int) -> Run:
    return Run(float(score), (each - each.mean()) / len(each), len(each), others)


CASES: dict[str, tuple[Scorer, bool]] = {
    "least squares, on other columns": (least_squares, False),
    "5 neighbours, on other columns": (neighbours, False),
    "least squares, the same but for useless columns": (least_squares, True),
    "5 neighbours, the same but for useless columns": (neighbours, True),
}


def splits_of(y: np.ndarray, count: int, folds: int | None, has_classes: bool) -> list[list]:
    data, parts = Splitter(test_folds=folds), []
    for index in range(count):
        data.seed, data.test_fold = divmod(index, folds or 1)
        classes = torch.from_numpy(y > 0).long() if has_classes else None
        parts.append([part.numpy() for part in data.split_off_test(len(y), 0.2, None, classes)])
    return parts


def rates(case: str, count: int, folds: int | None, trials: int) -> tuple[float, float, float]:
    """The share of false alarms, that of an uncorrected t-test, and the share of gaps found."""
    (scorer, shares_signal), rng = CASES[case], np.random.default_rng(0)
    estimates, naive = [], []
    for _ in range(trials):
        x = rng.normal(size=(2, SAMPLES, COLUMNS))
        if shares_signal:
            x[1, :, 0] = x[0, :, 0]
        y = x[:, :, 0].sum(0) + rng.normal(size=SAMPLES)
        parts = splits_of(y, count, folds, scorer is neighbours)
        first, second = ([[scorer(own, y, *part)] for part in parts] for own in x)
        estimates.append(difference(first, second, scorer is neighbours))
        gaps = np.array([a[0].score - b[0].score for a, b in zip(first, second, strict=True)])
        naive.append(
            abs(gaps.mean()) > stats.t.ppf(0.975, count - 1) * gaps.std(ddof=1) / count**0.5
        )
    gap = 4 * np.std([estimate.value for estimate in estimates])
    alarms, found = (
        np.mean([e._replace(value=e.value + shift).columns()["beyond_noise"] for e in estimates])
        for shift in (0, gap)
    )
    return float(alarms), float(np.mean(naive)), float(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print(
        "| option | predictors | false alarms | uncorrected | gaps found |\n|---|---|---|---|---|"
    )
    for count, folds in (5, None), (10, None), (10, 10):
        for case in CASES:
            cells = (f"{rate:.1%}" for rate in rates(case, count, folds, trials))
            option = f"--folds {folds}" if folds else f"--splits {count}"
            print("|", " | ".join([f"`{option}`", case, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
