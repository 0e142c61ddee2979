"""One table, one page and the figures for a paper, from any number of stored runs.

`stored` reads the folders, and `trials` takes them apart. `entries` averages seeds and lets
validation choose, among what `held_out` finds to be the same data. `findings`, `sheets` and `plots`
put that into words, tables and figures, which `report` writes. None of it imports torch.
"""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from zoo.report.studies.report import Report

if TYPE_CHECKING:
    import pandas as pd

Source = str | os.PathLike


def results(*runs: Source | Iterable[Source]) -> "pd.DataFrame":
    """Read runs of `zoo compare` and `zoo fit` into one tidy table.

    Seeds are averaged, and so are the splits of `--splits`. Runs are averaged and ranked together
    only if they hold out the same samples, and train on as many. A twin or a baseline that several
    runs share is one row, and a setting that does not touch it is missing there.

    `zoo fit` scores no test set. Its row has the validation that it logged for the weights in
    `final.ckpt`, which is the last one unless a callback keeps the best. Stochastic weight
    averaging makes its weights afterwards, so such a row has none.

    Args:
        runs: Run folders, studies, or any folders that hold those.

    Returns:
        A row for each predictor and setting, with these columns before the predictors' own:

        | column | content |
        |---|---|
        | `data`, `recipe` | the data set and split, and the recipe |
        | `model.width`, ... | each setting that differs, by its key; a list is its JSON |
        | `predictor`, `label`, `metric`, `train_samples` | as in `zoo.compare` |
        | `train`, `val`, `test`, `test_stderr` | the means, and the error over samples and seeds |
        | `seeds`, `splits`, `runs` | how many were averaged, and their folders |
        | `chosen` | whether validation prefers it to its predictor's other settings |
        | `behind`, `behind_low`, `behind_high` | the chosen one's lead, with its 95% interval |
        | `beyond_noise` | whether that interval leaves out zero |

        Of equal validation scores the first is chosen. A lead is on the test set, if there is a
        test score. The frame's `attrs` hold `problems`, `notes` and `power_laws`. Runs that are
        unfinished, failed or damaged are among the first, and give a warning.

    Raises:
        ValueError: A path does not exist, or none holds a run.

    Example:
        ```python
        zoo.compare("digits/continuous-mlp", out="runs/short", trainer={"max_epochs": 1})
        frame = zoo.results("runs/short")
        print(frame[frame.chosen][["label", "val", "test"]])
        ```
    """
    report = Report(_paths(runs))
    if report.problems:
        run, state, reason = report.problems[0]
        text = f"{report.amiss} attrs['problems'] lists them, from {run} on: {state}. {reason}"
        warnings.warn(text, stacklevel=2)
    return report.frame()


def report_runs(runs: Iterable[Source], out: Source) -> Report:
    """Write the report of some runs into a folder, and return it."""
    report = Report(_paths(runs))
    report.write(Path(out).expanduser())
    return report


def _paths(runs: Iterable[Source | Iterable[Source]]) -> list[Path]:
    groups = ([run] if isinstance(run, str | os.PathLike) else run for run in runs)
    return [Path(run).expanduser() for group in groups for run in group]
