"""The road through a comparison: parse, plan, fit and score each predictor, report."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zoo.comparison.experiment import Experiment
from zoo.comparison.fits import Fits
from zoo.comparison.options import OptionError, Options
from zoo.comparison.planning import Planner
from zoo.comparison.progress import Progress
from zoo.comparison.tracked import Group
from zoo.comparison.variations import Subject
from zoo.recipes import Recipe
from zoo.report.folder import subfolders, write_results
from zoo.report.results import Failure, Results, Section
from zoo.report.table import print_table
from zoo.runtime import ranks
from zoo.runtime.seeding import kept_generators
from zoo.runtime.signals import interruptible
from zoo.runtime.state import kept_process
from zoo.training.identity import Command, differences
from zoo.training.launch import launched
from zoo.training.quiet import quiet_lightning
from zoo.training.run_folder import OtherDataError, RunFolder, in_run_folder
from zoo.training.tracking.runs import Tracker

_log = logging.getLogger(__name__)


@interruptible()
@quiet_lightning()
def run_comparison(
    subjects: Sequence[Subject],
    out: Path | None,
    options: Options,
    argv: Sequence[str] | None = None,
    tracker: Tracker | None = None,
    fits: Fits | None = None,
) -> Results:
    """Parse the recipes, start the ranks, and compare in a run folder.

    Every recipe is checked before any runs. One that fails later does not stop the others.

    Args:
        out: The run folder. Without it and `argv`, a temporary one.
        options: What is measured beyond the table.
        argv: The command line, if there is one. Then further ranks can be started, the table is
            printed, and the results are kept even without `out`.
        tracker: Logs to wandb too.
        fits: Those of the study that this is a run of. Such a run draws no pictures.
    """
    recipes, is_kept = [one.recipe for one in subjects], out is not None or argv is not None
    names = subfolders(recipe.name for recipe in recipes)
    sizes, objects = (fits.sizes, fits.objects) if fits else ((), None)
    with _isolated(recipes), ExitStack() as stack:
        planners = {}
        for name, recipe, subject in zip(names, recipes, subjects, strict=True):
            with _named(recipe.name):
                own = replace(subject, recipe=recipe.reading(out)) if out else subject
                planners[name] = Planner(own, options, sizes)
        requests = {name: planner.request(objects) for name, planner in planners.items()}
        command = Command({"recipes": names, **options.chosen()}, requests)

        configs = [one for p in planners.values() for one in (p.config, p.twin_config)]
        stack.enter_context(launched([vars(one.values.trainer) for one in configs], argv))
        if not is_kept:
            out = Path(ranks.from_first(lambda: stack.enter_context(tempfile.TemporaryDirectory())))
        work = partial(_compare, planners, command, tracker, is_kept or bool(tracker), fits)
        results, folder = in_run_folder(out, command, work)
        is_first = ranks.is_first()
    if argv is not None and not is_first:
        raise SystemExit(int(bool(results.failures)))  # the first rank tells the results
    if argv is not None and results.rows:
        print_table(results)
        print(f"Report: {folder / 'report.html'}")
    return results


def _compare(
    planners: dict[str, Planner],
    command: Command,
    tracker: Tracker | None,
    is_kept: bool,
    fits: Fits | None,
    run: RunFolder,
) -> tuple[Results, Path]:
    """Plan every recipe, and then carry out each plan. Recipes go by their subfolders' names."""
    _log.log(logging.DEBUG if fits else logging.INFO, "Run folder: %s", run.path)
    planners = {name: _as_begun(planner, name, command, run) for name, planner in planners.items()}
    sections = {name: Section(one.name, one.description) for name, one in planners.items()}
    progresses = {name: Progress(run.path / name, section) for name, section in sections.items()}
    results, group = Results(list(sections.values())), Group(tracker, run)
    report = partial(ranks.from_first, write_results, results, run.path)

    planned: list[str] = []
    for name, planner in planners.items():
        with _failure_kept(results, planner.name, run.path), _warnings_as_notes(sections[name]):
            _take_up(planner, progresses[name], name, run, is_kept)
            if progresses[name].is_finished:
                _log.info("%s: finished already", planner.name)
                planner.release()
            else:
                planner.check(sections[name], run.part(name), keep=not planned, is_told=not fits)
                planned.append(name)

    for name in planned:
        planner = planners[name]
        with _failure_kept(results, planner.name, run.path), _warnings_as_notes(sections[name]):
            parts = planner, progresses[name], run.part(name), group, report, results.failures
            Experiment(*parts, fits).run(with_pictures=is_kept and not fits)

    report()
    if not fits:  # a study has one table of all its runs
        group.log_results(results)
    if not results.failures:
        run.finish()
    return results, run.path


def _as_begun(planner: Planner, name: str, command: Command, run: RunFolder) -> Planner:
    """Return the planner of the settings that the folder's run began with."""
    if (recipe := command.continued(name, run.record, run.path)) is None:
        return planner
    with _named(recipe.name):
        begun = Planner(replace(planner.subject, recipe=recipe), planner.options, planner.sizes)
    begun.kept = differences(begun.request().values, command.requests[name].values)
    return begun


def _take_up(
    planner: Planner, progress: Progress, name: str, run: RunFolder, is_kept: bool
) -> None:
    """Read a recipe's data, and hold it and the settings against what the folder has finished."""
    progress.require_samples(planner.read(run.part(name), is_kept))
    ranks.from_first(run.require_data, name, planner.fingerprints)
    progress.take_up(planner.config.values.twin if planner.kinds else None)
    planner.uses_features = progress.uses_features
    note = f"This run keeps the settings that it began with. Since then: {planner.kept}."
    if planner.kept and note not in progress.section.notes:
        progress.section.notes.append(note)


@contextmanager
def _isolated(recipes: Sequence[Recipe]) -> Iterator[None]:
    """A recipe without a seed takes a number from the caller's generator, so repeats differ."""
    is_unseeded = any(str(r.config["seed_everything"]).lower() == "false" for r in recipes)
    seed = int(torch.randint(2**32, ())) if is_unseeded else None
    with kept_process(), kept_generators(seed):
        yield


@contextmanager
def _named(recipe: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{recipe}: {error}") from error


@contextmanager
def _failure_kept(results: Results, recipe: str, folder: Path) -> Iterator[None]:
    """An error that all ranks share ends the recipe. Anything else ends the command too."""
    try:
        try:
            yield
        except OptionError as error:
            raise OptionError(f"{recipe}: {error}") from error
        except OtherDataError:
            raise
        except Exception as error:
            ranks.require_shared(error)
            results.failures.append(failure := Failure(recipe, error))
            if len(results.sections) > 1:  # the others may take hours
                _log.warning("%s has failed, and the rest go on: %s", recipe, failure.message)
    except OtherDataError:
        raise  # the folder is another run's, and stays as it is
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

    def note(message: Warning | str, category: type[Warning], filename: str, *rest: Any) -> None:
        text = f"Warning: {message}"
        is_lightnings = {"pytorch_lightning", "lightning_fabric"}.intersection(Path(filename).parts)
        if category is UserWarning and not is_lightnings and text not in section.notes:
            section.notes.append(text)
        show(message, category, filename, *rest)

    with warnings.catch_warnings():
        warnings.showwarning = note  # type: ignore[assignment]
        yield
