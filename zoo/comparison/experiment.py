"""Carries out one recipe's plan: its networks, its twin, the steps and the widths."""

import copy
import logging
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from pytorch_lightning import Callback

from zoo.comparison.baselines import Baseline, TooCostlyError, baselines_of
from zoo.comparison.explaining.parts import Part, parts_of, without
from zoo.comparison.explaining.scores import drift_rows, step_notes, step_rows
from zoo.comparison.explaining.steps import Explainer, Snapshots, step_of
from zoo.comparison.fits import Fits
from zoo.comparison.planning import Planner
from zoo.comparison.predictions import save_predictions
from zoo.comparison.predictors.network import Network
from zoo.comparison.predictors.twin import Twin
from zoo.comparison.progress import Fitted, Progress
from zoo.comparison.scoring import evaluate
from zoo.comparison.setting import setting_of
from zoo.comparison.setups import Setup
from zoo.comparison.subsets import Subsets
from zoo.comparison.tracked import Group, log_outcome
from zoo.comparison.uncertainty import first_batches, uncertainty
from zoo.comparison.variations import SEED, WIDTH, Changes
from zoo.comparison.widths import prediction_distance, twins_scores
from zoo.data.functions.module import FunctionData
from zoo.inference.memo import Memo
from zoo.report.folder import PAPER, file_name
from zoo.report.noise import Run, Table, averaged, summarise
from zoo.report.pictures.drawings import draw
from zoo.report.results import BASELINE, Columns, Failure, Outcome, Section
from zoo.runtime import ranks
from zoo.tasks.classification import ClassTask
from zoo.training.provenance import KeepsFingerprint
from zoo.training.run_folder import RunFolder

_log = logging.getLogger(__name__)


class _Matched(NamedTuple):
    """The twin's own network at one seed, which the steps and the widths start from."""

    untrained: Setup
    trained: Outcome
    folder: Path


class Experiment:
    """Fits and scores a recipe's predictors, but for those that `progress` has already.

    Args:
        report: Writes the results so far. It is called after each predictor.
        failures: Takes each baseline that fails.
        fits: Those of the study that it is a run of.
    """

    def __init__(
        self,
        planner: Planner,
        progress: Progress,
        run: RunFolder,
        group: Group,
        report: Callable[[], None],
        failures: list[Failure],
        fits: Fits | None = None,
    ) -> None:
        self._planner, self._progress, self._run, self._group = planner, progress, run, group
        self._name, self._options, self._section = planner.name, planner.options, progress.section
        self._report, self._failures, self._fits = report, failures, fits
        if self._options.widths:
            self._fits = Fits(run.path / "shared")
        self._plan = planner.plan(self._section, run.path)
        self._outcomes: list[Outcome] = []
        """Those of the table's rows, for the first seed."""
        self._twins: list[Outcome] = []
        self._matched: dict[int, _Matched] = {}
        """By seed."""
        self._runs: dict[str, list[Run]] = {}
        """Those of the table's rows, by label and by seed."""
        self._suffix = ""
        """What names a further split."""

    def run(self, with_pictures: bool) -> None:
        """Fill the recipe's section of the results in."""
        plan, failed = self._plan, len(self._failures)
        self._section.setting = setting_of(plan, bool(self._planner.kinds)) | {"finished": False}
        wants_subsets = self._options.subsets
        memo = (
            plan.twin.remember(self._run.path / "shared") if plan.twin and wants_subsets else None
        )
        tables = [self._table()]
        self._summarise(tables)
        for number, changes in enumerate(self._planner.splits[1:], 2):
            tables.append(self._at_split(f"split {number}", changes))
            self._summarise(tables)
        if self._options.splits > 1 and (
            with_pictures or self._options.explain or self._options.widths
        ):
            self._section.notes.append("Pictures, and any steps or widths, are the first split's.")
        if plan.explainer:
            self._explain(plan.explainer)
        if self._options.widths:
            self._widths()
        if wants_subsets or (with_pictures and isinstance(plan.full.data, FunctionData)):
            self._subsets(list(tables[0].rows.values()), memo)
        if with_pictures and self._outcomes:
            stem = self._run.path.parent / PAPER / self._run.path.name
            self._section.pictures = ranks.from_first(draw, self._outcomes, self._section, stem)
        self._section.setting["finished"] = True
        self._progress.save(finished=len(self._failures) == failed)
        if ranks.is_first():
            shutil.rmtree(self._run.path / "shared", ignore_errors=True)
        self._report()

    def _table(self) -> Table:
        """Fit and score each predictor of the table, on this split."""
        plan = self._plan
        if "network" in self._planner.predictors:
            self._networks("network", plan.full)
            if plan.matched is not plan.full:
                self._networks("matched network", plan.matched)
        if plan.twin is not None:
            self._twins = self._twin(plan.twin)
            self._outcomes += self._twins
            self._show(self._twins)
            self._report()
        if BASELINE in self._planner.predictors:
            self._baselines()
        shown = {row["label"]: row for row in self._section.rows}
        return Table({label: shown[label] for label in self._runs}, self._runs, self._uncertainty())

    def _at_split(self, name: str, changes: Changes) -> Table:
        """Run a further split in a folder of its own, which has the same files as the first's."""
        planner, run = self._planner.varied(changes), self._run.part(file_name(name))
        progress = Progress(run.path, Section(self._name, self._section.description))
        planner.read(run, is_kept=bool(self._planner.fingerprints))
        progress.take_up(planner.config.values.twin if planner.kinds else None)
        parts = planner, progress, run, self._group, lambda: None, self._failures
        split = Experiment(*parts, None if self._options.widths else self._fits)
        split._suffix = f", {name}"
        table = split._table()
        notes = (note for note in progress.section.notes if note not in self._section.notes)
        self._section.notes += [f"In {name}: {note}" for note in notes if "left out" in note]
        return table

    def _summarise(self, tables: list[Table]) -> None:
        summarise(self._section, tables, self._plan.shares_samples)
        self._progress.save()
        self._report()

    def _show(self, outcomes: list[Outcome]) -> None:
        self._runs |= {outcome.label: [Run.of(outcome)] for outcome in outcomes}
        self._progress.show([outcome.row.columns() for outcome in outcomes])

    def _uncertainty(self) -> list[Columns]:
        """Set the seeds' ensemble beside the twin."""
        if self._options.seeds == 1:
            return []
        networks = [matched.trained for matched in self._matched.values()]
        try:
            rows = ranks.from_first(uncertainty, networks, self._twins)
        except (ValueError, RuntimeError) as reason:
            self._section.notes.append(f"Uncertainty is left out. {reason}")
            return []
        if len(rows) < 2 + len(self._twins):
            self._section.notes.append("The twin's uncertainty is left out: its solver gives none.")
        return rows

    def _networks(self, label: str, base: Setup) -> None:
        """Make one row of the table, from a network for each seed."""
        rows: list[Columns] = []
        is_matched = base is self._plan.matched
        for seed in self._planner.seeds(base):
            is_first = not rows
            setup = base if is_first else self._planner.setups.varied(base, {SEED: seed})
            name = label if is_first else f"{label}, seed {seed}"
            untrained, folder = setup, self._run.path / file_name(name)
            if is_matched and (self._options.explain or self._options.widths):
                untrained = _copied(setup)
            callbacks = [Snapshots(folder)] if is_matched and self._options.explain else []
            outcome = self._network(name, setup, is_matched, *callbacks)
            if is_matched:
                self._matched[seed] = _Matched(untrained, outcome, folder)
            if is_first:
                self._outcomes.append(outcome)
            rows.append(outcome.row.columns())
            self._runs.setdefault(label, []).append(Run.of(outcome))
            self._progress.show([averaged(rows)])
            self._report()

    def _network(self, label: str, setup: Setup, is_matched: bool, *callbacks: Callback) -> Outcome:
        _log.info("%s: training the %s%s", self._name, label, self._suffix)
        part, fingerprints = file_name(label), self._planner.fingerprints
        run, done = self._run.part(part), self._progress.outcomes(part, setup)
        found = fingerprints.get("twin" if is_matched and "twin" in fingerprints else "network")
        fits = None if done or self._options.explain else self._fits  # its steps watch the training
        with (
            fits.network(setup, run) if fits else nullcontext(not done) as is_new,
            self._group.network(self._name, label + self._suffix, setup, run, is_new) as tracked,
        ):
            network = Network(setup, label, run, tracked, [*callbacks, KeepsFingerprint(found)])
            if done:
                network.fit()  # which loads its weights, for the pictures
                return done[0]
            is_beside_twin = is_matched and self._plan.twin is not None
            (outcome,) = evaluate(network, run.path, is_beside_twin, self._options.seeds > 1)
            self._save_predictions(outcome, part)
            log_outcome(tracked, outcome)
        self._progress.keep(part, [outcome])
        return outcome

    def _twin(self, twin: Twin) -> list[Outcome]:
        """Solve the table's twin, or a variant of it. Each kernel has an outcome."""
        part = file_name(f"twin{twin.suffix}")
        done = self._progress.outcomes(part, twin.setup)
        if not (done or twin.variant):
            self._progress.begin_twin(twin.uses_features)
        solve = (lambda _: Fitted(done)) if done else self._solved
        try:
            if self._fits is None or (done and self._fits.varied is not None):
                (outcomes, notes), is_new = solve(twin), True
            else:
                curve = () if twin.variant else self._planner.curve(self._run.path)
                (outcomes, notes), is_new = self._fits.twin(twin, solve, curve)
        except MemoryError as reason:  # as meshes may, whose Gram matrix has no structure
            if not self._outcomes or self._options.explain:
                raise
            ranks.require_shared(reason)
            outcomes, notes, is_new = [], [f"The twin is left out. {reason}"], True
        if done or (twin.variant and not is_new):
            return done or outcomes
        self._section.notes += [f"At {twin.variant}: {n}" if twin.variant else n for n in notes]
        for outcome in outcomes:
            self._save_predictions(outcome, file_name(outcome.row.predictor + twin.suffix))
        if is_new:
            run = self._run.part(part) if twin.variant else self._run
            self._group.log_twins(outcomes, self._outcomes, twin.setup, run)
        self._progress.save()  # its notes
        self._progress.keep(part, outcomes)
        return outcomes

    def _solved(self, twin: Twin) -> Fitted:
        name = twin.suffix + self._suffix
        name += f" of {twin.train_samples:,} samples" if self._fits and self._fits.sizes else ""
        _log.info("%s: solving the twin%s: %s", self._name, name, twin.forecast)
        ranks.from_first(partial(twin.folder.mkdir, parents=True, exist_ok=True))
        is_uncertain, notes = self._options.seeds > 1 and not twin.variant, self._section.notes
        known = len(notes)
        outcomes = evaluate(twin, twin.folder / twin.kind, True, is_uncertain)
        if is_uncertain and not isinstance(twin.setup.task, ClassTask):
            taken = first_batches(twin.setup.data, twin.setup.data.splits.tests["test"])
            for kind, outcome in zip(twin.kinds, outcomes, strict=True):
                outcome.deviations = ranks.from_first(twin.deviations, kind, taken)
        warned, notes[known:] = notes[known:], []  # they go with it to each run that has it
        return Fitted(outcomes, [*warned, *twin.notes()])

    def _baselines(self) -> None:
        """Fit them on the network's samples, and on the twin's too where those differ."""
        plan, groups = self._plan, [("", self._plan.matched)]
        if "network" in self._planner.predictors:
            groups = [("", plan.full), *[("matched ", plan.matched)] * (not plan.shares_samples)]
        for prefix, setup in groups:
            is_matched = bool(plan.twin) and (setup is plan.matched or plan.shares_samples)
            for baseline in baselines_of(setup):
                baseline.label = label = prefix + baseline.label
                try:
                    if baseline.applies():
                        self._baseline(baseline, is_matched)
                except TooCostlyError as reason:
                    self._section.notes.append(f"The baseline {label!r} is left out: {reason}.")
                except Exception as error:
                    ranks.require_shared(error)
                    self._failures.append(Failure(self._name, error, label + self._suffix))
        self._progress.save()
        self._report()

    def _baseline(self, baseline: Baseline, is_matched: bool) -> None:
        part = file_name(f"baseline {baseline.label}")
        is_large = baseline.setup.data.description.task in ("segmentation", "flow")  # gigabytes

        def fit() -> Fitted:
            _log.debug("%s: fitting the baseline %r", self._name, baseline.label)
            (outcome,) = evaluate(baseline, self._run.path)
            return Fitted([replace(outcome, predictions=[]) if is_large else outcome])

        if not (outcomes := self._progress.outcomes(part, baseline.setup)):
            outcomes = (self._fits.baseline(baseline, fit) if self._fits else fit()).outcomes
            outcomes[0].row.matched = is_matched
            if not is_large:
                self._save_predictions(outcomes[0], part)
            outcomes[0].predictions = []  # no picture shows them
            self._progress.keep(part, outcomes)
        self._show(outcomes)

    def _save_predictions(self, outcome: Outcome, name: str) -> None:
        file, method = self._run.path / f"predictions/{name}.npz", outcome.row.details.get("method")
        parts = outcome.predictions, outcome.data, file, method, outcome.shares
        ranks.from_first(save_predictions, *parts)

    def _explain(self, explainer: Explainer) -> None:
        section, plain = self._section, self._plan.plain_twin
        twin = (self._twin(plain) if plain else self._twins)[0]
        first = next(iter(self._matched.values()))
        parts = ranks.from_first(parts_of, first.untrained, first.folder)
        cuts = list(range(1, len(parts)))  # a step trains by the parts before its cut
        explained: list[tuple[Columns, dict[int, Columns | None]]] = []
        for seed, (untrained, trained, folder) in self._matched.items():
            found = ranks.from_first(explainer.explain, untrained, twin, trained, folder)
            at = {cut: self._step_without([*chain(*parts[cut:])], untrained, seed) for cut in cuts}
            explained.append((found, at))
            cuts = [cut for cut in cuts if at[cut]]  # one that diverges goes, for all seeds
            added = [[*chain(*parts[a:b])] for a, b in pairwise([0, *cuts, len(parts)])]
            seeds = [
                one | {"steps": [*one["steps"][:-1], *map(own.get, cuts), one["steps"][-1]]}
                for one, own in explained
            ]
            section.steps = step_rows(seeds, twin.row.columns(), added)
            section.drift = drift_rows(seeds)
            self._progress.save()
            self._report()
        section.notes += step_notes(section.steps, self._options.iterations)

    def _step_without(self, parts: list[Part], untrained: Setup, seed: int) -> Columns | None:
        """Train by the recipe less some of its parts. None if that diverges."""
        setup, callbacks = without(untrained, parts)
        label = f"network without {', '.join(parts)}, seed {seed}"
        try:
            outcome = self._network(label, setup, True, *callbacks)
        except FloatingPointError as error:
            ranks.require_shared(error)
            self._section.notes.append(f"The {label}, diverges. So two steps are shown as one.")
            return None
        return ranks.from_first(step_of, untrained, outcome)

    def _subsets(self, rows: list[Columns], memo: Memo | None) -> None:
        train, folder = partial(self._network, is_matched=True), self._run.path / "subsets"
        subsets = Subsets(self._planner, self._plan, rows, folder, train, memo)
        found: list[Columns] = []
        try:
            found += subsets.asked_for() if self._options.subsets else subsets.cheap()
        except (ValueError, FloatingPointError, MemoryError) as reason:
            ranks.require_shared(reason)
            self._section.notes.append(f"Some training subsets are left out. {reason}")
        self._section.subsets = subsets.with_table(found)

    def _widths(self) -> None:
        plan, setups, rows = self._plan, self._planner.setups, []
        for width in self._options.widths:
            is_own = width == self._planner.width(plan.matched)
            runs: list[Columns] = []
            twins, twins_ntk = list[Outcome](), None
            for seed, (setup, outcome, _) in self._matched.items():
                setup = setup if is_own else setups.varied(plan.matched, {SEED: seed, WIDTH: width})
                if plan.twin and self._twins and not runs:
                    twin = self._planner.twin_at(width, _copied(setup), self._run.path)
                    twins = self._twin(twin)
                    twins_ntk = plan.probe.twins_ntk(twin.kernel) if plan.probe else None
                distances = {}
                if plan.probe and twins_ntk is not None:
                    distances["kernel_distance"] = plan.probe.distance(setup.task.model, twins_ntk)
                drift = plan.probe.follower(setup.task.model) if plan.probe else None
                if not is_own:
                    outcome = self._network(f"network, width {width}, seed {seed}", setup, True)
                if drift:
                    distances["kernel_drift"] = drift(outcome.task.model)
                if twins:
                    distances["prediction_distance"] = prediction_distance(outcome, twins[0])
                scores = outcome.row.columns() | twins_scores(twins) | distances
                runs.append({"width": width, **scores})
            row = averaged(runs, ("train", "test", *distances))
            rows.append({k: v for k, v in row.items() if k != "label"})
            self._section.widths = rows
            self._progress.save()
            self._report()


def _copied(setup: Setup) -> Setup:
    """Copy the task, since training changes its weights, and a solve its mode."""
    return replace(setup, task=copy.deepcopy(setup.task))
