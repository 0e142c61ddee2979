"""A fitted prior on the 20 published splits of four UCI tables. See docs/figures-twins.md.

The NNGP was preferred to the NTK on validation rows of the first split of yacht and concrete.
"""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from studying import Ledger, mean_and_error, print_table, uci_options

import zoo

SPLITS = 20
DROPOUT = {
    "yacht": (0.67, -1.25),
    "concrete": (4.82, -2.93),
    "kin8nm": (0.08, 1.14),
    "power-plant": (4.01, -2.80),
}
"""The published RMSE and log-likelihood of Monte Carlo dropout (Gal and Ghahramani)."""


def measure(folder: Path, split: int) -> dict[str, float]:
    def indices(name: str) -> np.ndarray:
        return np.loadtxt(folder / "data" / f"index_{name}.txt").astype(int)

    values, start = np.loadtxt(folder / "data" / "data.txt"), time.process_time()
    x, y = values[:, indices("features")], values[:, indices("target")]
    train, test = indices(f"train_{split}"), indices(f"test_{split}")
    gp = zoo.KernelRegressor(kind="nngp", fit_prior=True, solver="cholesky").fit(x[train], y[train])
    mean, std = gp.predict(x[test], return_std=True)
    errors = (mean - y[test]) / std
    return {
        "rmse": math.sqrt(np.mean((errors * std) ** 2)),
        "log_likelihood": np.mean(-(errors**2) / 2 - np.log(std * math.tau**0.5)),
        "cover": 100 * np.mean(np.abs(errors) <= 1.96),
        "seconds": time.process_time() - start,
    }


def main(argv: Sequence[str] | None = None) -> None:
    root, out, names = uci_options(__doc__, "regression", list(DROPOUT), argv)
    rows = []
    for name in names:
        ledger = Ledger(out / f"{name}.json", {"set": name})
        found = [ledger.get(f"split {at}", measure, root / name, at) for at in range(SPLITS)]
        rmse, likelihood, cover, seconds = np.array([list(each.values()) for each in found]).T
        ours = mean_and_error(rmse), mean_and_error(likelihood), f"{cover.mean():.1f}%"
        theirs = (f"{value:.2f}" for value in DROPOUT[name])
        rows.append([name, *ours, f"{seconds.mean():.1f}", *theirs])
    header = "RMSE", "log-likelihood", "cover", "seconds a split"
    print_table(["data", *header, "dropout's RMSE", "dropout's log-likelihood"], rows)


if __name__ == "__main__":
    main()
