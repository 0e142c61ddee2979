"""Checks a study's values, makes its runs, and reports them."""

import gc
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import psutil

from zoo.comparison.fits import plain_settings
from zoo.comparison.options import OptionError, Options, whole_number
from zoo.comparison.studies.folder import SHARED, Run, StudyFolder, default_path, names_of, words_of
from zoo.comparison.studies.values import Values, as_read, listed, nested, sizes_in
from zoo.comparison.variations import SEED, Subject, grid, seeds_from
from zoo.kernels.gram.store.keys import key_of
from zoo.report.folder import subfolders
from zoo.report.results import Failure
from zoo.report.studies import Report, report_runs
from zoo.runtime import ranks
from zoo.runtime.documents import Document
from zoo.runtime.hashing import json_digest
from zoo.runtime.locks import locked
from zoo.runtime.signals import interruptible
from zoo.runtime.state import kept_process
from zoo.training.config import RunConfig
from zoo.training.fingerprint import fingerprint
from zoo.training.identity import OtherRunError, binding
from zoo.training.launch import launched, side_by_side
from zoo.training.quiet import quiet_lightning
from zoo.training.tracking.runs import Tracker
from zoo.training.tracking.studies import log_study

_log = logging.getLogger(__name__)

MOST_RUNS, _MOST_JOBS = 10_000, 256
_GROWTH = 2**28  # bytes
_BUILT, _TRIES = 64, 4
"""So many values of a key are built as well as parsed, beside so many of the other keys' values."""


class Study(ABC):
    """Checks all values, and then makes the runs that are not finished, and one report of all.

    A subclass says what a run is. Any number of processes may make the same study at once.

    Args:
        vary: The values of each key.
        out: The study's folder. By default it is named after the recipes and their settings.
        jobs: The number of processes, as in `side_by_side`.
        argv: The command line, if there is one, for further processes to run.
        wandb: Log all runs to one group.
        seeds: With more than one, each recipe's seed and those after it are a further key.

    Attributes:
        failures: The runs of this process's share that have failed, by their names.
    """

    command: ClassVar[str]
    splits = 1
    """The number of each run's splits."""

    def __init__(
        self,
        subjects: Sequence[Subject],
        vary: Sequence[tuple[str, object]],
        out: Path | None,
        jobs: int = 1,
        argv: Sequence[str] | None = None,
        wandb: bool = False,
        seeds: int = 1,
    ) -> None:
        self.seeds = Options(seeds=seeds).seeds
        vary = [*vary, (SEED, range(seeds))] if seeds > 1 else vary
        self.subjects, self.vary, self.argv = subjects, listed(vary), argv
        self.jobs = whole_number("jobs is", jobs, _MOST_JOBS)
        self.tracker = Tracker() if wandb else None
        self.failures: list[Failure] = []
        self.is_first = True
        """Whether this process is the one that tells the results."""
        recipes = [binding(subject.recipe.config) for subject in subjects]
        settings = [self.command, self.options(), recipes]
        out = out or default_path(subjects[0].recipe.name, list(self.vary), settings)
        self.path = out.expanduser()
        self._errors: dict[str, Exception] = {}
        self._used = psutil.Process().memory_info().rss

    @abstractmethod
    def parse(self, subject: Subject) -> RunConfig:
        """Return a run's checked values."""

    @abstractmethod
    def build(self, subject: Subject) -> None:
        """Build what a run would, to raise what it would, and train nothing."""

    @abstractmethod
    def make(self, run: Run, folder: Path) -> None:
        """Make or continue a run in its folder, or raise why that has failed."""

    def values_for(self, subject: Subject) -> Values:
        """Return the values of each key for one recipe."""
        if self.seeds == 1:
            return self.vary
        seeded = self.first_of(subject).varied({SEED: subject.recipe.config[SEED]})
        if isinstance(first := self.parse(seeded).values.seed_everything, bool):
            raise OptionError("--seeds needs a number for seed_everything")
        return self.vary | {SEED: seeds_from(first, self.seeds)}

    def first_of(self, subject: Subject) -> Subject:
        """Return a recipe's first run, which has all that no varied key changes."""
        subject, values = nested(subject, self.vary)
        return subject.varied({key: own[0] for key, own in values.items()})

    def options(self) -> Document:
        """Return what the runs depend on besides their recipes."""
        return {}

    @interruptible()
    @quiet_lightning()
    def run(self) -> Report | None:
        """Return the report, except in a process that the command has started itself.

        Raises:
            ValueError: A key or a value is wrong, or the runs are too many. None has started then.
            OtherRunError: The folder holds runs of other settings or data.
        """
        self._require_few([self.vary] * len(self.subjects))
        with ExitStack() as stack:
            origins = [self._origin(subject) for subject in self.subjects]
            share = stack.enter_context(side_by_side(self.jobs, self.argv))
            self.is_first = share.is_first
            with kept_process():
                trainers = [self._trainer_of(subject) for subject in self.subjects]
            if self.jobs > 1 and any(str(one["devices"]) != "1" for one in trainers):
                raise OptionError("--jobs gives each run one device, so leave trainer.devices at 1")
            stack.enter_context(launched(trainers, self.argv))
            self.is_first &= ranks.is_first()
            with kept_process():
                runs = self._runs(origins)
            self._make_all(runs, share.runs)
            if self.is_first or self.argv is None:
                return self._report(runs)
        return None

    def _origin(self, subject: Subject) -> str:
        """Objects from Python count by their content, and a function by its code."""
        data = subject.data and subject.data.capped()
        samples = data and [fingerprint(data, {}), plain_settings(data), data.train_transform]
        return key_of((subject.recipe.config, self.options(), subject.model, samples))

    def _trainer_of(self, subject: Subject) -> Document:
        try:
            return vars(self.parse(self.first_of(subject)).values.trainer)
        except ValueError as error:
            raise OptionError(f"{subject.recipe.name}: {error}") from error

    def _require_few(self, values: Sequence[Values]) -> None:
        if (count := sum(math.prod(map(len, own.values())) for own in values)) > MOST_RUNS:
            raise OptionError(f"That is {count:,} runs, and a study has at most {MOST_RUNS:,}")

    def _runs(self, origins: list[str]) -> list[Run]:
        grids = [nested(subject, self.values_for(subject)) for subject in self.subjects]
        self._require_few([values for _, values in grids])
        recipes, runs = subfolders(subject.recipe.name for subject in self.subjects), []
        for (subject, given), origin, recipe in zip(grids, origins, recipes, strict=True):
            values, prefix = self._checked(subject, given), f"recipe={recipe}," * (len(grids) > 1)
            sizes = sizes_in(values)
            # The largest size is a cap on every run, where it is a cap that is varied.
            origin = json_digest([origin, *(sizes[:1] if given.keys() != self.vary.keys() else ())])
            combinations = grid(values)
            for varied, name in zip(combinations, names_of(combinations, prefix), strict=True):
                name = name or f"splits={self.splits}"
                runs.append(Run(subject, varied, name, origin, sizes))
        return runs

    def _checked(self, subject: Subject, values: Values) -> Values:
        """Return each value as its key's type reads it, and refuse one that no run could take.

        A value that fails only beside some other key's value is left to its runs.
        """
        typed: dict[str, dict[int, Any]] = {key: {} for key in values}
        for key, index in [(k, at) for k, own in values.items() for at in range(len(own))]:
            errors: dict[str, Exception] = {}
            for shift in range(_TRIES):
                places = {k: (index + shift * (k != key)) % len(own) for k, own in values.items()}
                changes = {k: values[k][place] for k, place in places.items()}
                if index in typed[key] or (words := words_of(changes)) in errors:
                    continue
                try:
                    config = self.parse(subject.varied(changes))
                    if index < _BUILT:
                        with suppress(MemoryError, RuntimeError, ArithmeticError):
                            self._free_memory()
                            self.build(subject.varied(changes))
                except Exception as error:
                    ranks.require_shared(error)
                    errors[words] = error
                else:
                    for k, value in as_read(changes, config).items():
                        typed[k][places[k]] = value
            if index not in typed[key]:
                words, cause = next(iter(errors.items()))
                raise OptionError(f"{subject.recipe.name} with {words}: {cause}") from cause
        return listed([(key, [own[at] for at in sorted(own)]) for key, own in typed.items()])

    def _make_all(self, runs: list[Run], share: slice) -> None:
        is_alone = self.jobs == 1 and share.step == 1
        own = (runs if is_alone else [one for run in runs for one in self._with_splits(run)])[share]
        self._folder = folder = ranks.from_first(StudyFolder, self.path, self.command)
        if self.tracker:
            self.tracker.group = f"{self.path.resolve().name[:40]}-{folder.id[:6]}"
        self._before = ranks.from_first(lambda: {run.name: folder.record(run) for run in own})
        whole = [run for run in own if not run.split]
        finished = [run for run in whole if self._before[run.name].get("state") == "finished"]
        # These go the whole way, which refuses them if the settings, data or code have changed.
        for run in _covering(finished):
            self._attempt(run, f"Checking {run.name}", wait=True, even_if_finished=True)
        ranks.from_first(folder.add, runs)
        if self.is_first:
            some = f"{len(whole):,} of its " if len(whole) < len(runs) else ""
            count = f"{some}{len(runs):,} runs, of which {len(finished):,} are finished"
            _log.info("Study folder: %s, for %s", self.path, count)
        for wait in False, True:  # the second pass waits for other processes, or takes over
            for number, run in enumerate(own, 1):
                self._attempt(run, f"Run {number:,} of {len(own):,}: {run.name}", wait)
        records = ranks.from_first(lambda: list(map(folder.record, whole)))
        self.failures = [
            Failure(run.name, self._errors.get(run.name) or RuntimeError(record["error"]))
            for run, record in zip(whole, records, strict=True)
            if record.get("state") == "failed"
        ]

    def _free_memory(self) -> None:
        """An earlier run's data may live on in reference cycles. Finding them takes a while."""
        if psutil.Process().memory_info().rss > self._used + _GROWTH:
            gc.collect()
            self._used = psutil.Process().memory_info().rss

    def _with_splits(self, run: Run) -> Iterator[Run]:
        """Yield a run, and then its further splits from the last on, which it comes to last."""
        yield run
        for split in range(self.splits - 1, 0, -1):
            yield replace(run, name=f"{SHARED}/{run.name},split={split + 1}", split=split)

    def _attempt(self, run: Run, title: str, wait: bool, even_if_finished: bool = False) -> None:
        """Make a run, unless another process is making it, or it is over."""
        study, folder = self._folder, self.path / run.name

        def claim() -> Document | None:
            try:
                is_locked = stack.enter_context(locked(folder / ".claim", wait))
            except BlockingIOError:
                return None
            if self.jobs > 1 and not is_locked:
                raise OSError(f"--jobs needs a disk with locks, and that of {folder} has none")
            record, is_done = study.record(run), study.is_finished(run) and not even_if_finished
            has_just_failed = record.get("state") == "failed" and record != self._before[run.name]
            return None if has_just_failed or is_done else record

        with ExitStack() as stack:
            if (before := ranks.from_first(claim)) is None:
                return
            _log.info("%s", title)
            if before.get("state") != "finished":
                ranks.from_first(study.note, run, "started")
            if self.tracker:
                split = {"split": run.split + 1} if run.split else {}
                self.tracker.suffix = f", {words_of(run.varied | split)}"
            self._free_memory()
            try:
                self.make(run, folder)
            except OtherRunError:
                ranks.from_first(study.restore, run, before)
                raise
            except Exception as error:
                ranks.require_shared(error)
                message = Failure(run.name, error).message
                _log.warning("%s has failed, and the rest go on: %s", run.name, message)
                if not self._errors:  # a traceback holds its run's tensors
                    self._errors[run.name] = error
                ranks.from_first(study.note, run, "failed", message)
            else:
                ranks.from_first(study.note, run, "finished")

    def _report(self, runs: list[Run]) -> Report:
        """Each task of an array reports what there is, so the last one reports all."""
        with self._folder.locked():
            report = report_runs([self.path], self.path)
            states = {self._folder.record(run).get("state") for run in runs}
        if self.tracker and self.is_first and states <= {"finished", "failed"}:
            self.tracker.suffix = ""
            log_study(self.tracker, report, self._folder.id)
        return report


def _covering(runs: list[Run]) -> Iterator[Run]:
    """Yield few of the runs, so that each recipe and each value but a seed is in one."""
    seen: set[str] = set()
    for run in runs:
        values = [(key, value) for key, value in run.varied.items() if key != SEED]
        if not seen.issuperset(own := [json.dumps([run.origin, one]) for one in [(), *values]]):
            seen.update(own)
            yield run
