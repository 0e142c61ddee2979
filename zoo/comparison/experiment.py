"""One recipe's comparison: which predictors run, and on which samples."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from torch import Tensor

from datamodules import DataModule
from zoo.comparison.contestants import Setup, score_network, train_network
from zoo.comparison.explaining.steps import Explainer, Snapshots
from zoo.comparison.explaining.summary import drift_rows, step_notes, step_rows
from zoo.comparison.predictions import save_predictions
from zoo.comparison.probe import Probe
from zoo.comparison.progress import Progress
from zoo.comparison.seeds import averaged
from zoo.comparison.setups import Model, Setups
from zoo.comparison.study import OptionError, Study
from zoo.comparison.tracked import Group, log_outcome
from zoo.comparison.twin import prepare_twin, solve_twin
from zoo.comparison.widths import is_same_twin, prediction_distance, signature
from zoo.errors import NoTwinError
from zoo.inference.regressor import Kind
from zoo.pretrained.tuning import with_source
from zoo.recipes import Recipe
from zoo.report.folder import PAPER
from zoo.report.pictures import draw
from zoo.report.results import Outcome, Section
from zoo.tasks import KernelBaseline
from zoo.training import ranks
from zoo.training.identity import identity
from zoo.training.run_folder import RunFolder

_log = logging.getLogger(__name__)


@dataclass
class _Plan:
    """What is built and checked before anything is trained."""

    full: Setup
    like: Setup
    """The twin's own network: `full` itself, unless something differs."""
    twin: KernelBaseline | None
    explainer: Explainer | None = None
    probe: Probe | None = None
    """For the kernels' distance at each width."""


@dataclass
class _Work:
    """A plan that is being carried out."""

    plan: _Plan
    progress: Progress
    run: RunFolder
    group: Group
    outcomes: list[Outcome] = field(default_factory=list)
    """The table's, for the first seed."""
    twins: list[Outcome] = field(default_factory=list)
    matched: dict[int, tuple[Setup, Outcome, Path]] = field(default_factory=dict)
    """The twin's network by seed: untrained, trained, and its folder."""


class Experiment:
    """`model` and `data` stand in for the recipe's, and are left unchanged."""

    def __init__(self, recipe: Recipe, study: Study, model: Model, data: DataModule | None) -> None:
        self._setups, self._study = Setups(with_source(recipe), study, model, data), study
        self.settings, self.twin_settings = self._setups.settings, self._setups.twin_settings
        self._has_objects = model is not None or data is not None
        self._plan: _Plan | None = None
        values = self.settings.values
        self.name, self.description = recipe.name, values.description
        if changes := [f"{k} {v}" for k, v in recipe.overrides.items() if k.startswith("model")]:
            self.description += f" (changed: {', '.join(changes)})"  # it may be untrue by now
        self.predictors = values.predictors
        self.kinds = [kind for kind in get_args(Kind) if kind in self.predictors]
        if not self.predictors:
            raise ValueError("predictors is empty: choose from network, ntk and nngp")
        if values.twin.ridge is not None and not values.twin.ridge >= 0:
            raise ValueError(f"twin.ridge must not be negative: {values.twin.ridge}")
        if values.trainer.limit_test_batches is not None or values.trainer.overfit_batches:
            raise ValueError("To compare on fewer samples, set data.max_test_samples and its like")
        for option in study.chosen():
            for needed in ["network"] + ["ntk"] * study.explain:
                if needed not in self.predictors:
                    raise OptionError(
                        f"--{option} needs the predictor {needed!r}, which this recipe leaves out. "
                        'Pass --predictors "[network, ntk, nngp]".'
                    )
        if values.seed_everything is False and (study.explain or study.widths or study.seeds > 1):
            raise OptionError("--explain, --widths and --seeds need a number for seed_everything")

    def identity(self) -> dict[str, Any]:
        return identity(self.settings.recipe, self.settings.resolved({}), self._has_objects)

    def check(self, section: Section, run: RunFolder, keep: bool) -> None:
        """Says now what could be known now. Without `keep` the data is let go, until `run`."""
        for settings in (self.settings, self.twin_settings):
            if settings.values.seed_everything is True:
                settings.values.seed_everything = run.seed
        plan = self._prepare(section, run.path)
        if self.kinds and plan.twin is None:
            _log.warning("%s has no twin, so only its network runs. %s", self.name, self._refusal)
        self._check_widths(plan, run.path)
        self._plan = plan if keep else None

    def run(
        self, progress: Progress, run: RunFolder, group: Group, with_pictures: bool
    ) -> Iterator[None]:
        """Fill the progress's section in, and yield after each predictor, so that it is shown."""
        plan, self._plan = self._plan or self._prepare(progress.section, run.path), None
        work = _Work(plan, progress, run, group)
        if "network" in self.predictors:
            yield from self._networks(work, "network", plan.full)
            if plan.like is not plan.full:
                yield from self._networks(work, "matched network", plan.like)
        if plan.twin is not None:
            work.twins = self._twin(work, plan.twin, plan.like)
            work.outcomes += work.twins
            progress.show([outcome.row for outcome in work.twins])
            yield
        if plan.explainer:
            yield from self._explain(work, plan.explainer)
        if self._study.widths:
            yield from self._widths(work)
        if with_pictures:
            stem = run.path.parent / PAPER / run.path.name
            progress.section.pictures = ranks.from_first(
                draw, work.outcomes, progress.section, stem
            )
        progress.save(finished=True)
        yield

    def _seeds(self, base: Setup) -> list[int]:
        first = base.settings.values.seed_everything
        return [first, *range(first + 1, first + self._study.seeds)]

    def _networks(self, work: _Work, label: str, base: Setup) -> Iterator[None]:
        """One row, from a network for each seed."""
        rows: list[dict[str, Any]] = []
        is_like = base is work.plan.like
        for seed in self._seeds(base):
            setup = self._setups.varied(base, seed) if rows else base
            name = f"{label}, seed {seed}" if rows else label
            untrained, folder = setup, work.run.path / _part(name)
            if is_like and (self._study.explain or self._study.widths):
                untrained = replace(setup, task=copy.deepcopy(setup.task))
            watchers = [Snapshots(folder)] if is_like and self._study.explain else []
            outcome = self._network(work, name, setup, is_like, *watchers)
            if is_like:
                work.matched[seed] = untrained, outcome, folder
            work.outcomes += [] if rows else [outcome]
            rows.append(outcome.row)
            work.progress.show([averaged(rows)])
            yield

    def _network(
        self, work: _Work, name: str, setup: Setup, is_like: bool, *watchers: Snapshots
    ) -> Outcome:
        _log.info("%s: training the %s", self.name, name)
        run = work.run.part(part := _part(name))
        done = work.progress.outcomes(part, setup)
        with work.group.network(self.name, name, setup, run, not done) as tracked:
            trained = train_network(setup, run, tracked, *watchers)
            if done:
                return done[0]
            outcome = score_network(setup, trained, run.path)
            self._record(work, outcome, name, part, is_like and work.plan.twin is not None)
            log_outcome(tracked, outcome)
        work.progress.keep(part, [outcome])
        return outcome

    def _twin(
        self, work: _Work, twin: KernelBaseline, setup: Setup, width: int | None = None
    ) -> list[Outcome]:
        """The table's, or the one at another width."""
        suffix, notes = f", width {width}" if width else "", work.progress.section.notes
        if done := work.progress.outcomes(part := _part(f"twin{suffix}"), setup):
            return done
        _log.info("%s: solving the twin%s", self.name, suffix)
        run = work.run.part(part) if width else work.run
        ranks.from_first(partial(run.path.mkdir, exist_ok=True))
        try:
            done = solve_twin(twin, setup, self.kinds, run.path, notes)
        except MemoryError as reason:  # as meshes may, whose Gram matrix has no structure
            if not work.outcomes or self._study.explain:
                raise
            ranks.require_shared(reason)
            notes.append(f"The twin{suffix} is left out. {reason}")
        for outcome in done:
            file = _part(outcome.row["predictor"] + suffix)
            self._record(work, outcome, outcome.label + suffix, file, matched=True)
        work.group.log_twins(done, work.outcomes, setup, run)
        work.progress.save()  # its notes
        work.progress.keep(part, done)
        return done

    def _record(self, work: _Work, outcome: Outcome, label: str, file: str, matched: bool) -> None:
        outcome.row = {"recipe": self.name, **outcome.row, "label": label, "matched": matched}
        path = work.run.path / f"predictions/{file}.npz"
        ranks.from_first(save_predictions, outcome.predictions, outcome.data, path)

    def _explain(self, work: _Work, explainer: Explainer) -> Iterator[None]:
        section, seeds, twin = work.progress.section, [], work.twins[0]
        for untrained, trained, folder in work.matched.values():
            seeds.append(ranks.from_first(explainer.explain, untrained, twin, trained, folder))
            section.steps, section.drift = step_rows(seeds, twin.row), drift_rows(seeds)
            work.progress.save()
            yield
        section.notes += step_notes(section.steps, self._study.iterations)

    def _widths(self, work: _Work) -> Iterator[None]:
        plan, section = work.plan, work.progress.section
        own_width, rows = self._setups.width(plan.like), []
        solved: list[tuple[Tensor, list[Outcome]]] = []
        if plan.twin and work.twins:
            solved.append((signature(plan.twin.predictor.kernel, plan.like), work.twins))
        for width in self._study.widths:
            runs: list[dict[str, Any]] = []
            twins, twins_ntk = list[Outcome](), None
            for seed in self._seeds(plan.like):
                is_own = width == own_width
                setup, outcome, _ = work.matched[seed]
                setup = setup if is_own else self._setups.varied(plan.like, seed, width)
                if solved and not runs:
                    apart = replace(setup, task=copy.deepcopy(setup.task))  # a solve sets its mode
                    twin = self._twin_at(width, apart, work.run.path)
                    own = signature(twin.predictor.kernel, apart)
                    known = [outcomes for other, outcomes in solved if is_same_twin(own, other)]
                    twins = known[0] if known else self._twin(work, twin, apart, width)
                    solved.append((own, twins))
                    if plan.probe:
                        twins_ntk = plan.probe.twins_ntk(twin.predictor.kernel)
                distances = {}
                if plan.probe and twins_ntk is not None:
                    distances["kernel_distance"] = plan.probe.distance(setup.task.model, twins_ntk)
                if not is_own:
                    name = f"network, width {width}, seed {seed}"
                    outcome = self._network(work, name, setup, is_like=True)
                if twins:
                    distances["prediction_distance"] = prediction_distance(outcome, twins[0])
                levels = {
                    twin.row["predictor"] + key: twin.row[f"test{key}"]
                    for twin in twins
                    for key in ("", "_stderr")
                    if f"test{key}" in twin.row
                }
                runs.append({"width": width, **outcome.row, **levels, **distances})
            row = averaged(runs, ("train", "test", "prediction_distance", "kernel_distance"))
            rows.append({k: v for k, v in row.items() if k not in ("label", "baselines")})
            section.widths = rows
            work.progress.save()
            yield

    def _twin_at(self, width: int, setup: Setup, folder: Path) -> KernelBaseline:
        options = self.settings.values.twin.clone()
        options.assume_wide = True  # the recipe's own width has shown that nothing stays narrow
        return prepare_twin(setup, options, self.kinds, folder / _part(f"twin, width {width}"))

    def _check_widths(self, plan: _Plan, folder: Path) -> None:
        sizes = set()
        for width in self._study.widths:
            try:
                setup = self._setups.varied(plan.like, self._seeds(plan.like)[0], width)
                if plan.twin:
                    self._twin_at(width, setup, folder)
            except (ValueError, RuntimeError, MemoryError) as error:
                raise OptionError(f"At width {width}: {error}") from error
            sizes.add(sum(weight.numel() for weight in setup.task.model.parameters()))
        if len(sizes) == 1 < len(self._study.widths):
            raise OptionError(f"The model has {sizes.pop():,} parameters at each of the widths")

    def _prepare(self, section: Section, folder: Path) -> _Plan:
        full = self._setups.full()
        if not self.kinds:
            return _Plan(full, full, None)
        like = self._setups.matched(full)
        try:
            twin = prepare_twin(like, self.settings.values.twin, self.kinds, folder)
        except NoTwinError as reason:
            if self._study.explain:
                raise OptionError(f"--explain starts from a twin. {reason}") from reason
            if "network" not in self.predictors:
                raise
            self._refusal = str(reason)
            section.notes.append(self._refusal)
            return _Plan(full, full, None)
        plan = _Plan(full, like, twin)
        section.notes += self._notes(plan)
        if self._study.explain:
            plan.explainer = Explainer(like, self._study.iterations, folder)
        if self._study.widths and "ntk" in self.kinds:
            try:
                plan.probe = Probe(like)
                plan.probe.ntk(like.task.model, 2)
            except (ValueError, RuntimeError) as reason:
                plan.probe = None
                section.notes.append(f"The kernels' distance is left out. {reason}")
        return plan

    def _notes(self, plan: _Plan) -> Iterator[str]:
        like, splits = plan.like, plan.like.data.splits
        if like.samples != plan.full.samples:
            yield (
                "A twin's cost grows with the square of the samples, so it is capped at "
                "{:,} training and {:,} test samples.".format(*like.samples)
            )
        if source := self.settings.values.pretrained:
            yield (
                f"The network is fine-tuned from {source}. Its twin knows nothing of that "
                "pretraining, and neither does the matched network: both start from scratch."
            )
        if points := self.settings.values.twin.max_points:
            yield f"The twin sees at most {points:,} points of a sample."
        if "network" in self.predictors:
            if like is not plan.full:
                yield "The matched network is the twin's own, on the same samples."
            if splits.augmented and like.task.twin_samples(splits) is splits.train:
                yield (
                    "The network beside the twin is trained on augmented samples, and the twin is "
                    "not."
                )


def _part(name: str) -> str:
    """A predictor's name as that of its files."""
    return "-".join(name.replace(",", "").split())
