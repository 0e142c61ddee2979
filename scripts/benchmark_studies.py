"""The time of a study, beside that of the same work without one.

    python scripts/benchmark_studies.py grid    # 27 runs on digits, against a loop in Python
    python scripts/benchmark_studies.py curve   # five sizes of CIFAR-10's twin, against the largest

`--out DIR` keeps the study.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import zoo

GRID = {
    "model.width": [128, 256, 512],
    "task.optimizer.lr": [0.001, 0.003, 0.01],
    "seed_everything": [0, 1, 2],
}
SIZES = {"data.train_subset": [2812, 5625, 11250, 22500, None]}
CONVNET = {"model": {"depth": 3, "pool_every": 1}, "predictors": ["ntk", "nngp"]}


def seconds_of(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def grid(out: Path) -> tuple[float, float]:
    """The CPU time of whole calls. The loop keeps no files, and the study all of them."""
    recipe = "digits/continuous-mlp"
    zoo.compare(recipe, trainer={"max_steps": 1})  # loads libraries
    loop = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    return (
        seconds_of(lambda: zoo.compare(recipe, vary=GRID, out=out)),
        seconds_of(lambda: [zoo.compare(recipe, **changes) for changes in loop]),
    )


def curve(out: Path) -> tuple[float, float]:
    """The seconds of the twin's rows, which hold its solving and scoring."""
    frame = zoo.compare("cifar10/convnet", vary=SIZES, out=out, **CONVNET)
    seconds = frame[frame.predictor == "ntk"].sort_values("train_samples").seconds
    return seconds.sum(), seconds.iloc[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["grid", "curve"])
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        study, without = {"grid": grid, "curve": curve}[options.case](out)
        twins = len(list(out.glob("shared/twin-*")))
    print(
        f"The study took {study:.0f} s for {twins} twins: {study / without:.2f} of {without:.0f} s"
    )


if __name__ == "__main__":
    main()
