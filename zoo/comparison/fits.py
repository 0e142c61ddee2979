"""Fits that several variations have in common, each of which is made once.

A fit is known by what it depends on: the samples, the task's way of scoring, and for a twin its
kernel's program. So no list says which keys of a recipe touch a twin.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from zoo.comparison.baselines import Baseline
from zoo.comparison.predictions import rebatched
from zoo.comparison.predictors.twin import Twin
from zoo.comparison.progress import Fitted, load_fitted, save_fitted
from zoo.comparison.setups import Setup
from zoo.comparison.variations import Changes
from zoo.data import batches
from zoo.data.base import DataModule
from zoo.kernels.gram.store.keys import key_of
from zoo.runtime import atomic, ranks
from zoo.runtime.documents import Document
from zoo.runtime.locks import locked
from zoo.saving.format import FINAL
from zoo.task_models import OF_TRAINING
from zoo.tasks.hooks import unhooked
from zoo.tasks.ignoring import ignore_index_of
from zoo.training.fingerprint import fingerprint
from zoo.training.identity import Request, binding
from zoo.training.run_folder import RunFolder

_OF_TRAINING = {
    "task": (*OF_TRAINING, "loss", "optimizer", "compile"),
    "data": ("augment", "train_transform", "batch_size"),
}
"""These reach a twin or a baseline only through its class weights, its labels or its copies."""
_OF_NO_SAMPLE = "num_workers", "root", "download", "cache_dir", "train_subset"
"""The fingerprint tells what these have done."""
_FITTED = "fitted.pt"


@dataclass
class Fits:
    """A folder with a subfolder for each fit. A process waits for one that another is making.

    Args:
        varied: What sets the present run of a study apart. Within a single run it is None, and
            each twin then keeps its files where it is asked for first.
        sizes: The points of the study's learning curve, from the largest down.
        objects: A digest of the study's objects from Python.
        has_splits: Whether other processes may train the networks of a run's splits.
    """

    folder: Path
    varied: Changes | None = None
    sizes: Sequence[Changes] = ()
    objects: str | None = None
    has_splits: bool = False
    _data: tuple[Setup, str] | None = field(default=None, init=False)

    def twin(
        self, twin: Twin, solve: Callable[[Twin], Fitted], curve: Iterable[Twin] = ()
    ) -> tuple[Fitted, bool]:
        """Return `solve(twin)` or the same twin's, and whether that has been solved just now.

        Args:
            curve: The twin at each of the `sizes`. If this one is new, all are solved in turn, so
                that the kernel's work for the first serves the others.
        """
        entry, own = self._entry_of(twin), twin.folder
        if is_new := not ranks.from_first((entry / _FITTED).exists):
            self._solve_all(curve, solve)
        fitted = self._once(entry, twin.setup, partial(self._solved, twin, entry, solve))
        for outcome, variant in zip(fitted.outcomes, twin.variants(), strict=False):
            outcome.row.label, outcome.row.model = variant.label, variant.model_name
        if self.varied is not None:
            ranks.from_first(_link, entry, own, [f"{kind}.safetensors" for kind in twin.kinds])
        return fitted, is_new

    def baseline(self, baseline: Baseline, fit: Callable[[], Fitted]) -> Fitted:
        """Return `fit()`, or that of the same baseline on the same samples."""
        key = ranks.from_first(key_of, (type(baseline), self._scoring(baseline.setup)))
        fitted = self._once(self.folder / f"baseline-{key}", baseline.setup, fit)
        fitted.outcomes[0].row.label = baseline.label
        return fitted

    @contextmanager
    def network(self, setup: Setup, run: RunFolder) -> Iterator[bool]:
        """Give a network's folder the weights that another run has trained for the same settings.

        Yields:
            Whether there are none, so that it is this run's to train.
        """
        varied = self.varied or {}
        others = {key: value for key, value in varied.items() if not _is_of_no_network(key)}
        is_alone = others == varied and not self.has_splits
        if is_alone or setup.config.values.seed_everything is False:
            yield True
            return
        config = setup.config.resolved(setup.data_changes)
        settings = {
            key: value for key, value in binding(config).items() if not _is_of_no_network(key)
        }
        code = Request(setup.config, True, self.objects).digests
        key = ranks.from_first(key_of, (settings, others, code, self._scoring(setup)))
        entry, names = self.folder / f"network-{key}", ["metrics.csv", FINAL]
        with _held(entry / ".lock"):
            run.save_config(config)
            ranks.from_first(_link, entry, run.path, names)
            yield not ranks.from_first((entry / FINAL).exists)
            ranks.from_first(_link, run.path, entry, names)

    def _solve_all(self, curve: Iterable[Twin], solve: Callable[[Twin], Fitted]) -> None:
        with ExitStack() as stack:
            memo = None
            for index, twin in enumerate(curve):
                entry = self._entry_of(twin)
                if not index:
                    stack.enter_context(_held((first := entry) / ".curve"))
                memo = twin.remember(first, memo)
                try:
                    self._once(entry, twin.setup, partial(self._solved, twin, entry, solve))
                except (ValueError, ArithmeticError, MemoryError) as error:
                    ranks.require_shared(error)  # the run of that size will tell

    def _solved(self, twin: Twin, entry: Path, solve: Callable[[Twin], Fitted]) -> Fitted:
        if self.varied is not None:  # any run may continue it after a kill
            twin.move_to(entry)
        return solve(twin)

    def _once(self, entry: Path, setup: Setup, fit: Callable[[], Fitted]) -> Fitted:
        with _held(entry / ".lock"):
            if not (fitted := load_fitted(entry / _FITTED, setup)).outcomes:
                fitted = fit()
                for outcome in fitted.outcomes if self.varied is not None else ():
                    outcome.row.details["fit"] = entry.name
                save_fitted(entry / _FITTED, fitted)
                return fitted
        for outcome in fitted.outcomes:
            outcome.row.recipe = setup.config.recipe.name
            outcome.row.seed = setup.config.values.seed_everything
            outcome.predictions = rebatched(outcome.predictions, setup.data)
        return fitted

    def _entry_of(self, twin: Twin) -> Path:
        of_batches = _settings(twin.setup, "data") if twin.sees_batches else None
        known = twin.identity(), of_batches, self._scoring(twin.setup)
        return self.folder / f"twin-{ranks.from_first(key_of, known)}"

    def _scoring(self, setup: Setup) -> str:
        """Return a digest of what a predictor's scores depend on, besides the predictor."""
        if self._data is None or self._data[0] is not setup:
            self._data = setup, ranks.from_first(lambda: key_of(_scoring(setup)))
        return self._data[1]


def _scoring(setup: Setup) -> Document:
    task, data = setup.task, setup.data
    samples = task.twin_samples(data.splits)
    x, y = task.twin_example(data.batch_of(samples, [0]))
    # The windows of trajectories are the very samples of training.
    idle = _OF_TRAINING | ({} if samples is data.splits.train else {"data": ("batch_size",)})
    return {
        **{
            section: {k: v for k, v in _settings(setup, section).items() if k not in of_training}
            for section, of_training in idle.items()
        },
        "samples": fingerprint(data, vars(setup.config.values.data)),
        "example": [batches.values_of(x), y],
        "scores": [type(task), task.link, ignore_index_of(task.loss)],
        "precision": setup.config.values.trainer.precision,
    }


def _settings(setup: Setup, section: str) -> Document:
    found = setup.config.values[section].as_dict()
    if section == "data":
        data = unhooked(setup.data)
        found = {k: v for k, v in found.items() if vars(data).get(k, v) is not None}
        found |= plain_settings(data)
    return {key: found[key] for key in sorted(found) if key not in _OF_NO_SAMPLE}


def plain_settings(data: DataModule) -> Document:
    """Return those of a datamodule's settings that are numbers or text, or lists of those."""
    return {key: value for key, value in vars(data).items() if key[0] != "_" and _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)


def _is_of_no_network(key: str) -> bool:
    return key.partition(".")[0] in ("twin", "predictors")


@contextmanager
def _held(file: Path) -> Iterator[None]:
    with ExitStack() as stack:
        ranks.from_first(lambda: stack.enter_context(locked(file, wait=True)))
        yield


def _link(source: Path, target: Path, names: list[str]) -> None:
    """Give a folder another's files, in no further room where the disk has hard links."""
    for file in (source / name for name in names):
        new = target / file.name
        if file.is_file() and not (new.exists() and new.samefile(file)):
            with atomic.drafted(new, target / f".{file.name}.partial") as draft:
                try:
                    os.link(file, draft)
                except OSError:
                    shutil.copyfile(file, draft)
