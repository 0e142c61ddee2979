"""The one road of every predictor: it is fitted, scored on each split, and saved."""

import math
import time
from pathlib import Path

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from zoo.comparison.predictors.base import Predictor, prefix_of
from zoo.comparison.shares import SampleCounts, above_zero
from zoo.comparison.uncertainty import MOST_NUMBERS
from zoo.report.results import HALF_RANK, Outcome, Row
from zoo.runtime import ranks
from zoo.runtime.progress import progress_bar
from zoo.tasks.hooks import without_hooks
from zoo.tasks.scored import Scored
from zoo.training.callbacks import Predictions


def evaluate(
    predictor: Predictor, folder: Path, matched: bool = False, with_validation: bool = False
) -> list[Outcome]:
    """Fit, score and save a predictor, and return an outcome for each of its variants.

    They share one fit, so each is charged the time of all.

    Args:
        folder: The Trainer's, for a logger that the recipe names.
        matched: Whether it is the twin, or a network on the twin's samples.
        with_validation: Keep its first predictions for the validation split too.
    """
    start = time.perf_counter()
    predictor.fit()
    if predictor.fit_seconds is not None:
        start = time.perf_counter() - predictor.fit_seconds
    outcomes = _score(predictor, folder, matched, with_validation)
    seconds = time.perf_counter() - start
    predictor.save()
    for variant, outcome in zip(predictor.variants(), outcomes, strict=True):
        outcome.row.seconds, outcome.row.details = seconds, variant.details()
        outcome.relevance = variant.relevance()
    return outcomes


class _Bar(Callback):
    """One bar for all splits, since a twin may take longer to score than to fit."""

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        total, shown = sum(trainer.num_test_batches), ranks.is_first()
        self._bar = progress_bar("Scoring", total=total, shown=shown, unit=" batches")

    def on_test_batch_end(self, *_: object) -> None:
        self._bar.update()

    def on_test_end(self, *_: object) -> None:
        self._bar.close()


def _score(
    predictor: Predictor, folder: Path, matched: bool, with_validation: bool
) -> list[Outcome]:
    setup, module, variants = predictor.setup, predictor.module(), predictor.variants()
    place, splits = (ranks.rank(), ranks.count()), predictor.scored_splits().items()
    loaders = {name: setup.data.rank_loader(samples, *place) for name, samples in splits if samples}
    kept = Predictions(list(loaders).index("test") if "test" in loaders else -1, len(variants))
    tests = [f"{prefix_of(variant, variants)}test" for variant in variants]
    counts = SampleCounts(kept.loader, setup.task, tests)
    val = list(loaders).index("val") if with_validation and "val" in loaders else -1
    held = Predictions(val, len(variants), MOST_NUMBERS)
    with without_hooks(module):
        setup.trainer(folder, kept, counts, held, _Bar()).test(module, loaders, verbose=False)
    outcomes, clusters = [], setup.data.test_clusters()
    for index, variant in enumerate(variants):
        prefix = prefix_of(variant, variants)
        row = _row(variant, module, prefix, list(loaders), matched)
        predictions, validation = (
            [each[index].clone() if prefix else each for each in some.batches]
            for some in (kept, held)
        )
        if "test" not in loaders:
            outcomes.append(Outcome(row, setup.task, setup.data, [], setup.task.new_metric()))
            continue
        shares = counts.shares(index, row.scores["test"], clusters)
        _settle_error(row, shares, is_clustered=clusters is not None)
        tally = module.tallies[f"{prefix}test"]
        parts = predictions, tally, variant.curves, shares, validation
        outcomes.append(Outcome(row, setup.task, setup.data, *parts))
    return outcomes


def _settle_error(row: Row, shares: Tensor | None, is_clustered: bool) -> None:
    """Give the test score a standard error that allows for clusters, and is never a false zero."""
    scores, count = row.scores, row.test_samples if shares is None else len(shares)
    if count < 2 or (is_clustered and shares is None):
        scores.pop("test_stderr", None)
        return
    if shares is not None and (is_clustered or "test_stderr" not in scores):
        scores["test_stderr"] = shares.norm().item() * math.sqrt(count / (count - is_clustered))
    if "test_stderr" in scores:
        scores["test_stderr"] = above_zero(scores["test_stderr"], row.metric, count)


def _row(
    predictor: Predictor, module: Scored, prefix: str, splits: list[str], matched: bool
) -> Row:
    setup, metric = predictor.setup, predictor.setup.task.metric
    scores = {split: module.scores[prefix + split][metric] for split in splits}
    if not all(map(math.isfinite, scores.values())):
        raise FloatingPointError(f"The {predictor.kind}'s predictions are not finite")
    if half := module.scores.get(prefix + HALF_RANK):
        scores[HALF_RANK] = half[metric]
    held_out = setup.data.splits.tests if "test" in splits else ("val",)
    for split in filter(held_out.__contains__, splits):
        for name, value in module.scores[prefix + split].items():
            if name != metric:
                scores[f"{split}_{name.removeprefix(metric + '_')}"] = value
    return Row(
        recipe=setup.config.recipe.name,
        predictor=predictor.kind,
        model=predictor.model_name,
        train_samples=predictor.train_samples,
        test_samples=setup.samples[1],
        metric=metric,
        scores=scores,
        seed=setup.config.values.seed_everything,
        label=predictor.label,
        matched=matched,
    )
