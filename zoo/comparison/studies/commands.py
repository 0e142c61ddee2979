"""The runs of `zoo compare --vary` and of `zoo fit --vary`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from zoo.comparison.fits import Fits
from zoo.comparison.options import OptionError, Options
from zoo.comparison.planning import Planner
from zoo.comparison.run import run_comparison
from zoo.comparison.setups import Setups
from zoo.comparison.studies.folder import SHARED, Run
from zoo.comparison.studies.study import Study
from zoo.comparison.studies.values import Values
from zoo.comparison.twin_fit import fit_twin
from zoo.comparison.variations import ONE_MODULE, SEED, SUBSET, WIDTH, Subject, subsets_of
from zoo.recipes import STAGE_KEYS
from zoo.report.studies.entries import text_of
from zoo.runtime.documents import Document
from zoo.runtime.state import kept_process
from zoo.serving.tuning import with_source
from zoo.tasks.task import Task
from zoo.training.assembly import assemble, seed
from zoo.training.config import RunConfig
from zoo.training.stages import run_stage
from zoo.training.trainer import build_trainer

_log = logging.getLogger(__name__)


class Comparisons(Study):
    """Each run is a comparison. `--seeds`, `--widths` and `--subsets` are keys like any other.

    A run holds all of its splits, since only their mean has a standard error. Other processes fit
    some of them ahead of it.
    """

    command = "compare"

    def __init__(
        self,
        subjects: Sequence[Subject],
        options: Options,
        vary: Sequence[tuple[str, object]],
        **others: Any,
    ) -> None:
        self._given, self._within = options, replace(options, seeds=1, widths=(), subsets=0)
        self._told: set[str] = set()
        cases = {WIDTH: options.widths, SUBSET: [None] if options.subsets else []}
        vary = [*vary, *(case for case in cases.items() if case[1])]
        super().__init__(subjects, vary, seeds=options.seeds, **others)
        self.splits = options.splits
        if SEED in self.vary and any(isinstance(one.model, nn.Module) for one in subjects):
            raise OptionError(ONE_MODULE)
        if not self.vary and self.splits == 1:
            raise OptionError(
                "--jobs shares out the runs of --vary, --seeds, --splits and their like"
            )

    def values_for(self, subject: Subject) -> Values:
        values, given = dict(super().values_for(subject)), self._given
        if given.subsets:
            total = Setups(self.first_of(subject)).full().samples[0]
            values[SUBSET] = [*subsets_of(total, given.halvings), None]
        return values

    def options(self) -> Document:
        return self._within.chosen()

    def parse(self, subject: Subject) -> RunConfig:
        return RunConfig(with_source(subject.recipe))

    def build(self, subject: Subject) -> None:
        planner = Planner(subject, replace(self._within, seeds=min(self.seeds, 2)))
        plan = planner.try_out(self.path)
        for line in planner.outlook(plan):
            if self.is_first and line not in self._told:
                self._told.add(line)
                _log.info("%s", line)
        if "network" in planner.predictors:
            _try_training(plan.full.task, plan.full.config, self.path)

    def make(self, run: Run, folder: Path) -> None:
        subject, options = run.subject, self._within
        if run.split:
            with kept_process():
                planner = Planner(subject, options)
                planner.split()
            subject, options = subject.varied(planner.splits[run.split]), Options()
        fits = Fits(self.path / SHARED, run.varied, run.sizes, run.origin, self.splits > 1)
        results = run_comparison([subject], folder, options, None, self.tracker, fits)
        if results.failures:
            raise results.failures[0].error


class Trainings(Study):
    """Each run is a `zoo fit`.

    Args:
        flags: As in `RunConfig`.
        other_data: As in `run_stage`.
    """

    command = "fit"

    def __init__(self, *given: Any, flags: Sequence[str], other_data: bool, **others: Any) -> None:
        self._flags, self._other_data = flags, other_data
        super().__init__(*given, **others)

    def options(self) -> Document:
        return {"flags": list(self._flags)}

    def parse(self, subject: Subject) -> RunConfig:
        if subject.attributes:
            raise OptionError(f"There is no key 'data.{next(iter(subject.attributes))}'")
        overrides = dict(subject.recipe.overrides)
        staged = [key for key in overrides if key.partition(".")[0] in STAGE_KEYS]
        flags = [*self._flags, *(f"--{key}={text_of(overrides.pop(key))}" for key in staged)]
        checkpoint = dict(flag.partition("=")[::2] for flag in flags).get("--ckpt_path")
        recipe = replace(subject.recipe, overrides=overrides)
        if checkpoint not in (None, "null"):
            recipe = recipe.reading(Path(checkpoint))
        return RunConfig(with_source(recipe, False, checkpoint), "fit", flags)

    def build(self, subject: Subject) -> None:
        seed((config := self.parse(subject)).values)
        _try_training(assemble(config.recipe, config.instantiated())[0], config, self.path)

    def make(self, run: Run, folder: Path) -> None:
        with kept_process():
            config = self.parse(replace(run.subject, recipe=run.subject.recipe.reading(folder)))
            run_stage(config, folder, None, self.tracker, self._other_data, fit_twin)


def _try_training(task: Task, config: RunConfig, folder: Path) -> None:
    """An optimiser and a Trainer check their own arguments."""
    task.optimizer(list(task.parameters()))
    build_trainer(vars(config.instantiated().trainer), folder, quiet=True)
