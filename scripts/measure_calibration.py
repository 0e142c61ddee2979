"""Score the twin's predictive distribution on the published splits of two UCI data sets.

Run `python scripts/measure_calibration.py`, with `uci-regression` in `$ZOO_DATA`.
"""

import os
from itertools import product
from pathlib import Path

import numpy as np
from scipy import stats

import zoo

SPLITS, RANK = 5, 512


def scores(folder: Path, split: int, regressor: zoo.KernelRegressor) -> list[float]:
    """Return the test RMSE, the mean log-likelihood, and the cover of the 95% intervals."""
    table = np.loadtxt(folder / "data.txt")
    train, test = (
        np.loadtxt(folder / f"index_{part}_{split}.txt", dtype=int) for part in ("train", "test")
    )
    x, y = table[:, :-1], table[:, -1]
    x = (x - x[train].mean(0)) / x[train].std(0)
    mean, std = regressor.fit(x[train], y[train]).predict(x[test], return_std=True)
    errors = y[test] - mean
    cover = np.mean(np.abs(errors) < stats.norm.ppf(0.975) * std)
    return [np.sqrt(np.mean(errors**2)), stats.norm.logpdf(errors, scale=std).mean(), cover]


def main() -> None:
    print("| data | twin | solver | RMSE | log-likelihood | cover |\n|---|---|---|---|---|---|")
    for name, features in (("concrete", 8), ("yacht", 6)):
        folder = Path(os.environ["ZOO_DATA"], "uci-regression", name, "data")
        kernel = zoo.infinite_width(zoo.models.MLP(features, 1, depth=3))
        for solver, kind in product(("cholesky", "features"), ("nngp", "ntk")):
            regressor = zoo.KernelRegressor(kernel, kind, solver=solver, n_components=RANK)
            found = np.array([scores(folder, split, regressor) for split in range(SPLITS)])
            (rmse, likelihood, cover), errors = found.mean(0), stats.sem(found)
            print(
                f"| {name} | {kind.upper()} | {solver} | {rmse:.2f} ± {errors[0]:.2f} | "
                f"{likelihood:.2f} ± {errors[1]:.2f} | {cover:.1%} |"
            )


if __name__ == "__main__":
    main()
