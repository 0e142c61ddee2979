"""Fits one predictor, and scores it on every split."""

import math
import time
from collections.abc import Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from pytorch_lightning import Callback, Trainer

from zoo.data.base import DataModule
from zoo.data.sampler import is_filler
from zoo.report.results import Outcome
from zoo.runtime import ranks
from zoo.tasks.hooks import unhooked, without_hooks
from zoo.tasks.scored import Scored, totals
from zoo.tasks.task import Task
from zoo.training.callbacks import Predictions
from zoo.training.fitting import Trained, fit
from zoo.training.run_folder import RunFolder
from zoo.training.schema import Settings
from zoo.training.tracking.runs import Run
from zoo.training.tracking.training import followed
from zoo.training.trainer import build_trainer


@dataclass
class Setup:
    settings: Settings
    task: Task
    data: DataModule
    """Its batches have been through any hooks, as in testing."""
    data_changes: dict[str, Any] | None
    """What the twin's caps changed in the recipe's data. None if the data is not the recipe's."""

    @property
    def samples(self) -> tuple[int, int]:
        """For training and for testing."""
        splits = self.data.splits
        return len(cast(Sized, splits.train)), len(cast(Sized, splits.tests["test"]))

    def trainer(self, folder: Path, *callbacks: Callback) -> Trainer:
        """To score or to solve. It takes none of the recipe's limits, which would drop samples."""
        recipes = vars(self.settings.instantiated().trainer)
        options = {
            name: recipes[name] for name in ("accelerator", "devices", "precision", "logger")
        }
        return build_trainer(options | {"max_epochs": 1}, folder, callbacks, quiet=True)


def train_network(setup: Setup, run: RunFolder, tracked: Run, *callbacks: Callback) -> Trained:
    values, config = setup.settings.instantiated(), setup.settings.resolved(setup.data_changes)
    with followed(tracked, setup.data, run.path) as watchers:
        watchers = [*watchers, *callbacks]
        data = unhooked(setup.data)
        return fit(setup.task, data, values, config, run, quiet=True, watchers=watchers)


def score_network(setup: Setup, trained: Trained, folder: Path) -> Outcome:
    task, start = setup.task, time.perf_counter()
    outcome = scored(task, setup, "network", folder)
    outcome.curves = trained.curves
    outcome.row |= {
        "seconds": trained.seconds + time.perf_counter() - start,
        "parameters": sum(weight.numel() for weight in task.model.parameters()),
        "steps": trained.steps,
        "devices": trained.devices,
    }
    if baselines := _score_baselines(setup):
        outcome.row["baselines"] = baselines
    return outcome


def scored(module: Scored, setup: Setup, predictor: str, folder: Path) -> Outcome:
    data, metric = setup.data, setup.task.metric
    splits = {"train": data.splits.train, "val": data.splits.val, **data.splits.tests}
    place = ranks.rank(), ranks.count()
    loaders = {name: data.share(samples, *place) for name, samples in splits.items() if samples}
    predictions = Predictions(list(loaders).index("test"))
    with without_hooks(module):
        setup.trainer(folder, predictions).test(module, loaders, verbose=False)
    scores = {name: module.scores[name] for name in loaders}
    if not all(math.isfinite(values[metric]) for values in scores.values()):
        raise FloatingPointError(f"The {predictor}'s predictions are not finite")
    row = {
        "predictor": predictor,
        "model": type(setup.task.model).__name__,
        "train_samples": setup.samples[0],
        "test_samples": setup.samples[1],
        "metric": metric,
        **{name: values[metric] for name, values in scores.items()},
    }
    for name in data.splits.tests:
        row |= _columns(name, scores[name], metric)
    row["seed"] = setup.settings.values.seed_everything
    return Outcome(row, setup.task, data, predictions.batches, module.tallies["test"])


@torch.no_grad()
def _score_baselines(setup: Setup) -> dict[str, dict[str, float]]:
    """The task's own baselines, on the network's test set and by its metric."""
    task, data, rows, start = setup.task, setup.data, {}, time.perf_counter()
    for name, baseline in task.baselines(data):
        metric = task.new_metric()
        metric.process_group = ranks.group()  # the one for tensors on the CPU
        loader = data.share(data.splits.tests["test"], ranks.rank(), ranks.count())
        for number, batch in enumerate(loader):
            if not is_filler(loader, number):
                task.update_metric(metric, task.predict(batch, baseline), batch)
        scores = totals(metric)
        seconds, start = time.perf_counter() - start, time.perf_counter()
        rows[name] = {"test": scores[task.metric], **_columns("test", scores, task.metric)}
        rows[name]["seconds"] = seconds
    return rows


def _columns(split: str, scores: dict[str, float], metric: str) -> dict[str, float]:
    extras = {key: value for key, value in scores.items() if key != metric}
    return {f"{split}_{key.removeprefix(metric + '_')}": value for key, value in extras.items()}
