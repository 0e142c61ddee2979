"""Carries out one recipe's plan: its networks, its twin, the five steps and the widths."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from zoo.comparison.contestants import Setup, score_network, train_network
from zoo.comparison.explaining.steps import Explainer, Snapshots
from zoo.comparison.explaining.summary import drift_rows, step_notes, step_rows
from zoo.comparison.planning import Planner
from zoo.comparison.predictions import save_predictions
from zoo.comparison.progress import Progress
from zoo.comparison.seeds import averaged
from zoo.comparison.tracked import Group, log_outcome
from zoo.comparison.twin import solve_twin
from zoo.comparison.widths import is_same_twin, prediction_distance, signature, twins_scores
from zoo.report.folder import PAPER
from zoo.report.pictures import draw
from zoo.report.results import Outcome
from zoo.runtime import ranks
from zoo.tasks import KernelBaseline
from zoo.training.provenance import KeepsFingerprint
from zoo.training.run_folder import RunFolder

_log = logging.getLogger(__name__)


class Experiment:
    def __init__(self, planner: Planner, progress: Progress, run: RunFolder, group: Group) -> None:
        self._planner, self._progress, self._run, self._group = planner, progress, run, group
        self._name, self._study, self._section = planner.name, planner.study, progress.section
        self._plan = planner.plan(self._section, run.path)
        self._outcomes: list[Outcome] = []
        """The table's, for the first seed."""
        self._twins: list[Outcome] = []
        self._matched: dict[int, tuple[Setup, Outcome, Path]] = {}
        """The twin's network by seed: untrained, trained, and its folder."""

    def run(self, with_pictures: bool) -> Iterator[None]:
        """Fill the progress's section in, and yield after each predictor, so that it is shown."""
        plan = self._plan
        if "network" in self._planner.predictors:
            yield from self._networks("network", plan.full)
            if plan.like is not plan.full:
                yield from self._networks("matched network", plan.like)
        if plan.twin is not None:
            self._twins = self._twin(plan.twin, plan.like)
            self._outcomes += self._twins
            self._progress.show([outcome.row for outcome in self._twins])
            yield
        if plan.explainer:
            yield from self._explain(plan.explainer)
        if self._study.widths:
            yield from self._widths()
        if with_pictures:
            stem = self._run.path.parent / PAPER / self._run.path.name
            self._section.pictures = ranks.from_first(draw, self._outcomes, self._section, stem)
        self._progress.save(finished=True)
        yield

    def _networks(self, label: str, base: Setup) -> Iterator[None]:
        """One row, from a network for each seed."""
        rows: list[dict[str, Any]] = []
        is_like = base is self._plan.like
        for seed in self._planner.seeds(base):
            setup = self._planner.setups.varied(base, seed) if rows else base
            name = f"{label}, seed {seed}" if rows else label
            untrained, folder = setup, self._run.path / _part(name)
            if is_like and (self._study.explain or self._study.widths):
                untrained = _copied(setup)
            watchers = [Snapshots(folder)] if is_like and self._study.explain else []
            outcome = self._network(name, setup, is_like, *watchers)
            if is_like:
                self._matched[seed] = untrained, outcome, folder
            self._outcomes += [] if rows else [outcome]
            rows.append(outcome.row)
            self._progress.show([averaged(rows)])
            yield

    def _network(self, name: str, setup: Setup, is_like: bool, *watchers: Snapshots) -> Outcome:
        _log.info("%s: training the %s", self._name, name)
        run = self._run.part(part := _part(name))
        done = self._progress.outcomes(part, setup)
        with self._group.network(self._name, name, setup, run, not done) as tracked:
            known = self._planner.fingerprints
            found = known.get("twin" if is_like and "twin" in known else "network")
            trained = train_network(setup, run, tracked, *watchers, KeepsFingerprint(found))
            if done:
                return done[0]
            outcome = score_network(setup, trained, run.path)
            self._record(outcome, name, part, is_like and self._plan.twin is not None)
            log_outcome(tracked, outcome)
        self._progress.keep(part, [outcome])
        return outcome

    def _twin(self, twin: KernelBaseline, setup: Setup, width: int | None = None) -> list[Outcome]:
        """The table's, or the one at another width."""
        suffix, notes = f", width {width}" if width else "", list[str]()
        if done := self._progress.outcomes(part := _part(f"twin{suffix}"), setup):
            return done
        _log.info("%s: solving the twin%s", self._name, suffix)
        run = self._run.part(part) if width else self._run
        ranks.from_first(partial(run.path.mkdir, exist_ok=True))
        try:
            done = solve_twin(twin, setup, run.path, notes)
        except MemoryError as reason:  # as meshes may, whose Gram matrix has no structure
            if not self._outcomes or self._study.explain:
                raise
            ranks.require_shared(reason)
            notes.append(f"The twin is left out. {reason}")
        self._section.notes += [f"At width {width}: {note}" if width else note for note in notes]
        for outcome in done:
            file = _part(outcome.row["predictor"] + suffix)
            self._record(outcome, outcome.label + suffix, file, matched=True)
        self._group.log_twins(done, self._outcomes, setup, run)
        self._progress.save()  # its notes
        self._progress.keep(part, done)
        return done

    def _record(self, outcome: Outcome, label: str, file: str, matched: bool) -> None:
        outcome.row = {"recipe": self._name, **outcome.row, "label": label, "matched": matched}
        path = self._run.path / f"predictions/{file}.npz"
        ranks.from_first(save_predictions, outcome.predictions, outcome.data, path)

    def _explain(self, explainer: Explainer) -> Iterator[None]:
        section, seeds, twin = self._section, [], self._twins[0]
        for untrained, trained, folder in self._matched.values():
            seeds.append(ranks.from_first(explainer.explain, untrained, twin, trained, folder))
            section.steps, section.drift = step_rows(seeds, twin.row), drift_rows(seeds)
            self._progress.save()
            yield
        section.notes += step_notes(section.steps, self._study.iterations)

    def _widths(self) -> Iterator[None]:
        plan, setups, rows = self._plan, self._planner.setups, []
        solved: list[tuple[Tensor, list[Outcome]]] = []
        if plan.twin and self._twins:
            solved.append((signature(plan.twin.predictor.kernel, plan.like), self._twins))
        for width in self._study.widths:
            is_own = width == setups.width(plan.like)
            runs: list[dict[str, Any]] = []
            twins, twins_ntk = list[Outcome](), None
            for seed, (setup, outcome, _) in self._matched.items():
                setup = setup if is_own else setups.varied(plan.like, seed, width)
                if solved and not runs:
                    twins, twins_ntk = self._twins_at(width, _copied(setup), solved)
                distances = {}
                if plan.probe and twins_ntk is not None:
                    distances["kernel_distance"] = plan.probe.distance(setup.task.model, twins_ntk)
                if not is_own:
                    outcome = self._network(f"network, width {width}, seed {seed}", setup, True)
                if twins:
                    distances["prediction_distance"] = prediction_distance(outcome, twins[0])
                runs.append({"width": width, **outcome.row, **twins_scores(twins), **distances})
            row = averaged(runs, ("train", "test", "prediction_distance", "kernel_distance"))
            rows.append({k: v for k, v in row.items() if k not in ("label", "baselines")})
            self._section.widths = rows
            self._progress.save()
            yield

    def _twins_at(
        self, width: int, setup: Setup, solved: list[tuple[Tensor, list[Outcome]]]
    ) -> tuple[list[Outcome], Tensor | None]:
        """Its predictors, and its NTK on the probe. `solved` has those so far, by signature."""
        twin, probe = self._planner.twin_at(width, setup, self._run.path), self._plan.probe
        own = signature(twin.predictor.kernel, setup)
        known = [outcomes for other, outcomes in solved if is_same_twin(own, other)]
        solved.append((own, twins := known[0] if known else self._twin(twin, setup, width)))
        return twins, probe.twins_ntk(twin.predictor.kernel) if probe else None


def _copied(setup: Setup) -> Setup:
    """Training changes a task's weights, and a solve its mode."""
    return replace(setup, task=copy.deepcopy(setup.task))


def _part(name: str) -> str:
    """A predictor's name as that of its files."""
    return "-".join(name.replace(",", "").split())
