"""Runs recipes one after another, and keeps what each gives."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from datamodules import DataModule
from zoo.comparison.experiment import Experiment
from zoo.comparison.planning import Planner
from zoo.comparison.progress import Progress
from zoo.comparison.setups import Model
from zoo.comparison.study import OptionError, Study
from zoo.comparison.tracked import Group
from zoo.recipes import Recipe
from zoo.report.folder import subfolders, write_results
from zoo.report.results import Failure, Results, Section
from zoo.report.table import print_table
from zoo.signals import interruptible
from zoo.training import ranks
from zoo.training.launch import launched
from zoo.training.quiet import quiet_lightning
from zoo.training.run_folder import RunFolder, claimed
from zoo.training.tracking.runs import Tracker

_log = logging.getLogger(__name__)


@interruptible()
@quiet_lightning()
def run_comparison(
    recipes: Sequence[Recipe],
    out: Path | None,
    study: Study,
    model: Model = None,
    data: DataModule | None = None,
    argv: Sequence[str] | None = None,
    wandb: bool = False,
) -> Results:
    """Every recipe is checked before any runs. One that fails later does not stop the others.

    `argv` is the command line, if there is one. Then further ranks can be started, the table is
    printed, and the results are kept even without `out`.
    """
    planners, tracker = [], Tracker() if wandb else None
    for recipe in recipes:
        try:
            planners.append(Planner(recipe, study, model, data))
        except ValueError as error:
            raise ValueError(f"{recipe.name}: {error}") from error
    names = subfolders(recipe.name for recipe in recipes)
    settings = {
        f"{name}: {key}": value
        for name, planner in zip(names, planners, strict=True)
        for key, value in planner.identity().items()
    }
    trainers = [vars(s.values.trainer) for p in planners for s in (p.settings, p.twin_settings)]
    is_kept = out is not None or argv is not None

    with launched(trainers, argv), ExitStack() as stack:
        if not is_kept:
            out = Path(ranks.from_first(lambda: stack.enter_context(tempfile.TemporaryDirectory())))
        run = stack.enter_context(claimed(out, {"recipes": names, **study.chosen(), **settings}))
        _log.info("Run folder: %s", run.path)
        group = Group(tracker, run)
        results = _run_all(dict(zip(names, planners, strict=True)), run, group, is_kept or wandb)
        group.log_results(results)
        if not results.failures:
            run.finish()
        is_first = ranks.is_first()
    if argv is not None and not is_first:
        raise SystemExit(int(bool(results.failures)))  # the first rank tells the results
    if argv is not None and results.rows:
        print_table(results)
        print(f"Report: {run.path / 'report.html'}")
    return results


def _run_all(
    planners: dict[str, Planner], run: RunFolder, group: Group, with_pictures: bool
) -> Results:
    progresses = [
        Progress(run.path / name, Section(planner.name, planner.description))
        for name, planner in planners.items()
    ]
    results = Results([progress.section for progress in progresses])
    ready: list[tuple[str, Planner, Progress]] = []
    for (name, planner), progress in zip(planners.items(), progresses, strict=True):
        if progress.is_finished:
            _log.info("%s: finished already", planner.name)
            continue
        with (
            _failure_kept(results, planner.name, run.path, is_alone=len(planners) == 1),
            _warnings_as_notes(progress.section),
        ):
            planner.check(progress.section, run.part(name), keep=not ready)
            ready.append((name, planner, progress))
    for name, planner, progress in ready:
        with (
            _failure_kept(results, planner.name, run.path, is_alone=len(planners) == 1),
            _warnings_as_notes(progress.section),
        ):
            for _ in Experiment(planner, progress, run.part(name), group).run(with_pictures):
                ranks.from_first(write_results, results, run.path)
    ranks.from_first(write_results, results, run.path)
    return results


@contextmanager
def _failure_kept(results: Results, recipe: str, folder: Path, is_alone: bool) -> Iterator[None]:
    """An error that all ranks share ends the recipe. Anything else ends the command too."""
    try:
        try:
            yield
        except OptionError as error:
            raise OptionError(f"{recipe}: {error}") from error
        except Exception as error:
            ranks.require_shared(error)
            results.failures.append(failure := Failure(recipe, error))
            if not is_alone:  # the others may take hours
                _log.warning("%s has failed, and the rest go on: %s", recipe, failure.message)
    except BaseException as error:
        stop = InterruptedError("It was interrupted. The same command continues.")
        results.failures.append(Failure(recipe, error if isinstance(error, Exception) else stop))
        if ranks.is_first():
            with suppress(OSError):
                write_results(results, folder)
        raise


@contextmanager
def _warnings_as_notes(section: Section) -> Iterator[None]:
    """A doubt about a number must reach whoever reads the report, and not the terminal alone."""
    show = warnings.showwarning

    def note(message: Any, category: type[Warning], filename: str, *rest: Any) -> None:
        text = f"Warning: {message}"
        is_lightnings = {"pytorch_lightning", "lightning_fabric"}.intersection(Path(filename).parts)
        if category is UserWarning and not is_lightnings and text not in section.notes:
            section.notes.append(text)
        show(message, category, filename, *rest)

    with warnings.catch_warnings():
        warnings.showwarning = note  # type: ignore[assignment]
        yield
