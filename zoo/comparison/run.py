"""Runs recipes one after another, and keeps what each gives."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zoo.comparison.experiment import Experiment
from zoo.comparison.planning import Planner
from zoo.comparison.progress import Progress
from zoo.comparison.setups import Model
from zoo.comparison.study import OptionError, Study
from zoo.comparison.tracked import Group
from zoo.data.base import DataModule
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
    tracker, names = Tracker() if wandb else None, subfolders(recipe.name for recipe in recipes)
    is_kept = out is not None or argv is not None

    def planned(recipe: Recipe) -> Planner:
        try:
            return Planner(recipe.reading(out) if out else recipe, study, model, data)
        except ValueError as error:
            raise ValueError(f"{recipe.name}: {error}") from error

    def work(run: RunFolder) -> tuple[Results, Path]:
        _log.info("Run folder: %s", run.path)
        begun = {name: command.continued(name, run.record, run.path) for name in names}
        own = {name: planned(old) if old else planners[name] for name, old in begun.items()}
        for name in filter(begun.get, names):
            own[name].kept = differences(own[name].request().values, requests[name].values)
        group = Group(tracker, run)
        results = _run_all(own, run, group, is_kept or wandb)
        group.log_results(results)
        if not results.failures:
            run.finish()
        return results, run.path

    with _isolated(recipes), ExitStack() as stack:
        planners = {name: planned(recipe) for name, recipe in zip(names, recipes, strict=True)}
        requests = {name: planner.request() for name, planner in planners.items()}
        command = Command({"recipes": names, **study.chosen()}, requests)
        settings = [one for p in planners.values() for one in (p.config, p.twin_config)]
        stack.enter_context(launched([vars(one.values.trainer) for one in settings], argv))
        folder = out
        if not is_kept:
            scratch = tempfile.TemporaryDirectory
            folder = Path(ranks.from_first(lambda: stack.enter_context(scratch())))
        results, folder = in_run_folder(folder, command, work)
        is_first = ranks.is_first()
    if argv is not None and not is_first:
        raise SystemExit(int(bool(results.failures)))  # the first rank tells the results
    if argv is not None and results.rows:
        print_table(results)
        print(f"Report: {folder / 'report.html'}")
    return results


@contextmanager
def _isolated(recipes: Sequence[Recipe]) -> Iterator[None]:
    """A recipe without a seed takes a number from the caller's generator, so repeats differ."""
    is_unseeded = any(str(r.config["seed_everything"]).lower() == "false" for r in recipes)
    seed = int(torch.randint(2**32, ())) if is_unseeded else None
    with kept_process(), kept_generators(seed):
        yield


def _run_all(planners: dict[str, Planner], run: RunFolder, group: Group, is_kept: bool) -> Results:
    progresses = [
        Progress(run.path / name, Section(planner.name, planner.description))
        for name, planner in planners.items()
    ]
    results = Results([progress.section for progress in progresses])
    report = partial(ranks.from_first, write_results, results, run.path)
    ready: list[tuple[str, Planner, Progress]] = []
    for (name, planner), progress in zip(planners.items(), progresses, strict=True):
        with (
            _failure_kept(results, planner.name, run.path, is_alone=len(planners) == 1),
            _warnings_as_notes(progress.section),
        ):
            progress.require_samples(planner.read(run.part(name), is_kept))
            ranks.from_first(run.require_data, name, planner.fingerprints)
            progress.take_up(planner.config.values.twin if planner.kinds else None)
            if planner.kept:
                note = (
                    f"This run keeps the settings that it began with. Since then: {planner.kept}."
                )
                progress.section.notes[:] = dict.fromkeys([*progress.section.notes, note])
            if progress.is_finished:
                _log.info("%s: finished already", planner.name)
                planner.release()
                continue
            planner.check(progress.section, run.part(name), keep=not ready)
            ready.append((name, planner, progress))
    for name, planner, progress in ready:
        with (
            _failure_kept(results, planner.name, run.path, is_alone=len(planners) == 1),
            _warnings_as_notes(progress.section),
        ):
            Experiment(planner, progress, run.part(name), group, report).run(is_kept)
    report()
    return results


@contextmanager
def _failure_kept(results: Results, recipe: str, folder: Path, is_alone: bool) -> Iterator[None]:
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
            if not is_alone:  # the others may take hours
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

    def note(message: Any, category: type[Warning], filename: str, *rest: Any) -> None:
        text = f"Warning: {message}"
        is_lightnings = {"pytorch_lightning", "lightning_fabric"}.intersection(Path(filename).parts)
        if category is UserWarning and not is_lightnings and text not in section.notes:
            section.notes.append(text)
        show(message, category, filename, *rest)

    with warnings.catch_warnings():
        warnings.showwarning = note  # type: ignore[assignment]
        yield
