"""One recipe's comparison: which predictors run, and on which samples."""

import copy
import logging
from collections.abc import Iterator, Sized
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

from torch import nn

from datamodules import DataModule
from zoo.comparison.contestants import Setup, score_network, train_network
from zoo.comparison.progress import Progress
from zoo.comparison.tracked import Group, log_outcome
from zoo.comparison.twin import prepare_twin, solve_twin
from zoo.errors import NoTwinError
from zoo.inference.regressor import Kind
from zoo.pretrained.tuning import with_source
from zoo.recipes import Recipe
from zoo.report.pictures import draw
from zoo.report.results import Outcome, Section
from zoo.tasks import KernelBaseline
from zoo.training import ranks
from zoo.training.assembly import assemble, build_data, seed
from zoo.training.identity import identity
from zoo.training.run_folder import RunFolder
from zoo.training.schema import Settings

_log = logging.getLogger(__name__)

_CAPS = "max_train_samples", "max_test_samples", "max_points"


class Experiment:
    """`model` and `data` stand in for the recipe's, and are left unchanged."""

    def __init__(self, recipe: Recipe, model: nn.Module | None, data: DataModule | None) -> None:
        recipe = with_source(recipe)
        self.settings, self._model, self._data = Settings(recipe), model, data
        values = self.settings.values
        self.twin_settings = Settings(recipe.for_twin()) if values.twin.network else self.settings
        self.name, self.description = recipe.name, values.description
        self.predictors = values.predictors
        self.kinds = [kind for kind in get_args(Kind) if kind in self.predictors]
        if not self.predictors:
            raise ValueError("predictors is empty: choose from network, ntk and nngp")
        if values.twin.ridge is not None and not values.twin.ridge >= 0:
            raise ValueError(f"twin.ridge must not be negative: {values.twin.ridge}")
        if values.trainer.limit_test_batches is not None or values.trainer.overfit_batches:
            raise ValueError("To compare on fewer samples, set data.max_test_samples and its like")

    def identity(self) -> dict[str, Any]:
        has_objects = self._model is not None or self._data is not None
        return identity(self.settings.recipe, self.settings.resolved({}), has_objects)

    def run(
        self, progress: Progress, run: RunFolder, group: Group, with_pictures: bool
    ) -> Iterator[None]:
        """Fill the progress's section in, and yield after each predictor, so that it is shown."""
        section = progress.section
        for settings in (self.settings, self.twin_settings):
            if settings.values.seed_everything is True:
                settings.values.seed_everything = run.seed
        full = self._setup(self.settings, self._data)
        like, twin = self._prepare_twin(full, section, run.path) if self.kinds else (full, None)
        outcomes: list[Outcome] = []

        def label(outcome: Outcome, name: str, matched: bool) -> Outcome:
            outcome.row = {"recipe": self.name, **outcome.row, "label": name, "matched": matched}
            return outcome

        if "network" in self.predictors:
            networks = {"network": full} | ({} if like is full else {"matched network": like})
            for name, setup in networks.items():
                _log.info("%s: training the %s", self.name, name)
                part = name.replace(" ", "-")
                done = progress.outcomes(part, setup)
                with group.network(self.name, name, setup, run.part(part), not done) as tracked:
                    trained = train_network(setup, run.part(part), tracked)
                    if not done:
                        outcome = score_network(setup, trained, run.path / part)
                        done = [label(outcome, name, matched=twin is not None and setup is like)]
                        log_outcome(tracked, outcome)
                outcomes += progress.add(part, done)
                yield
        if twin is not None:
            if not (done := progress.outcomes("twin", like)):
                _log.info("%s: solving the twin", self.name)
                ranks.from_first(partial(run.path.mkdir, exist_ok=True))
                try:
                    solved = solve_twin(twin, like, self.kinds, run.path, section.notes)
                except MemoryError as reason:  # as meshes may, whose Gram matrix has no structure
                    if not outcomes:
                        raise
                    ranks.require_shared(reason)
                    section.notes.append(f"The twin is left out. {reason}")
                    solved = []
                done = [label(o, o.label, matched=True) for o in solved]
                group.log_twins(done, outcomes, like, run)
            outcomes += progress.add("twin", done)
            yield
        if with_pictures:
            section.pictures = ranks.from_first(draw, outcomes)
        progress.save(finished=True)
        yield

    def _setup(self, settings: Settings, data: DataModule | None, **caps: int | None) -> Setup:
        return ranks.in_turn(lambda: self._build(settings, data, caps))

    def _build(self, settings: Settings, data: DataModule | None, caps: dict) -> Setup:
        seed(settings.values)
        values = settings.instantiated()
        whole = data or build_data(settings.recipe, values)
        data = whole.capped(**caps)
        changes = {
            name: value
            for name, value in vars(data).items()
            if name in values.data and value is not getattr(whole, name)
        }
        task, data = assemble(settings.recipe, values, copy.deepcopy(self._model), data)
        return Setup(settings, task, data, changes if self._data is None else None)

    def _matched_setup(self, full: Setup) -> Setup:
        """The twin's own network and data: `full` itself, unless something differs."""
        ours, theirs = self.settings.values, self.twin_settings.values
        caps = {name: ours.twin[name] for name in _CAPS if ours.twin[name] is not None}
        if not caps and ours == theirs:
            return full
        data = full.data if ours.data == theirs.data else self._data
        like = self._setup(self.twin_settings, data, **caps)
        points = {getattr(setup.data, "max_points", None) for setup in (like, full)}
        windows = len(cast(Sized, like.task.twin_samples(like.data.splits)))
        if windows > (cap := caps.get("max_train_samples", windows)):  # a trajectory has several
            caps["max_train_samples"] = max(cap * like.samples[0] // windows, 1)
            like = self._setup(self.twin_settings, data, **caps)
        is_whole = like.samples == full.samples and len(points) == 1
        return full if is_whole and ours == theirs else like

    def _prepare_twin(
        self, full: Setup, section: Section, folder: Path
    ) -> tuple[Setup, KernelBaseline | None]:
        """The twin, checked before anything is trained."""
        options, like = self.settings.values.twin, self._matched_setup(full)
        try:
            twin = prepare_twin(like, options, self.kinds, folder)
        except NoTwinError as reason:
            if "network" not in self.predictors:
                raise
            _log.info("%s: %s", self.name, reason)
            section.notes.append(str(reason))
            return full, None
        if like.samples != full.samples:
            section.notes.append(
                "A twin's cost grows with the square of the samples, so it is capped at "
                "{:,} training and {:,} test samples.".format(*like.samples)
            )
        if source := self.settings.values.pretrained:
            section.notes.append(
                f"The network is fine-tuned from {source}. Its twin knows nothing of that "
                "pretraining, and neither does the matched network: both start from scratch."
            )
        if options.max_points:
            section.notes.append(
                f"The twin sees at most {options.max_points:,} points of a sample."
            )
        if like is not full and "network" in self.predictors:
            section.notes.append("The matched network is the twin's own, on the same samples.")
        splits = like.data.splits
        is_augmented = splits.augmented and like.task.twin_samples(splits) is splits.train
        if is_augmented and "network" in self.predictors:
            section.notes.append(
                "The network beside the twin is trained on augmented samples, and the twin is not."
            )
        return like, twin
