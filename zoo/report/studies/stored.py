"""Finds run folders, reads their files, and tells which of them are not whole."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from zoo.metric_specs import metric_spec
from zoo.report.folder import PAPER, VERSION
from zoo.report.results import Columns
from zoo.runtime.documents import Document, Settings
from zoo.runtime.versions import Format

INDEX = "report.json"
"""Lists the files of a report, in its folder."""

_FORMATS = {
    "run.json": Format(2),
    "results.json": Format(VERSION),
    "study.json": Format(1),
    "variation.json": Format(1),
}
_OF_A_RUN = {"run.json", "variation.json", "results.json", "final.ckpt"}
_OF_A_STUDY = "shared", PAPER
_INTERRUPTED = "It was interrupted."
_UNFINISHED = "It is still going, or has been stopped. The same command continues it."

DAMAGE = OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, csv.Error
"""What reading raises if a file is not as we write it."""


class Problem(NamedTuple):
    """A run whose scores are missing, or some of them."""

    run: str
    state: Literal["not started", "unfinished", "failed", "damaged", "no run"]
    reason: str


@dataclass
class StoredRun:
    """The `run.json`, `results.json` and `variation.json` of a folder. An absent one is empty."""

    folder: Path
    record: Document
    results: Document
    variation: Document

    @classmethod
    def read(cls, folder: Path) -> "StoredRun":
        names = "run.json", "results.json", "variation.json"
        run = cls(folder, *(_document(folder / name) for name in names))
        if not run.record and run.variation.get("state") not in ("started", "failed"):
            raise ValueError("run.json is missing")
        return run

    def problems(self) -> Iterator[Problem]:
        name, failures = str(self.folder), self.results.get("failures", [])
        for failure in failures:
            subject = ", ".join(filter(None, [failure["recipe"], failure.get("label")]))
            is_stopped = failure["error"].startswith(_INTERRUPTED)
            state: Literal["unfinished", "failed"] = "unfinished" if is_stopped else "failed"
            yield Problem(name, state, f"{subject}: {failure['error']}")
        if failures:
            return
        if self.variation.get("state") == "failed":
            yield Problem(name, "failed", str(self.variation["error"]))
        elif not (self.record and self.record["finished"]):
            yield Problem(name, "unfinished", _UNFINISHED)

    def logged_row(self, settings: Settings) -> Columns:
        """Return the scores that `zoo fit`, `validate` or `test` has logged for its weights."""
        file = self.folder / ("metrics.csv" if settings["command"] == "fit" else "scores.csv")
        if not file.is_file():
            raise ValueError(f"{file.name} is missing")
        if not (text := file.read_text(encoding="utf-8")).endswith("\n"):
            raise ValueError(f"{file.name} is cut short")
        lines = [
            {key: float(value) for key, value in line.items() if value}
            for line in csv.DictReader(io.StringIO(text))
        ]
        logged = [key for line in lines for key in line if key != "train_loss"]
        splits = [s for s in ("val", "test", "train") if any(k.startswith(s + "_") for k in logged)]
        if settings["command"] == "fit" and "StochasticWeightAveraging" in _callbacks(settings):
            splits = [split for split in splits if split != "val"]  # its weights come afterwards
        if not splits:
            raise ValueError(f"{file.name} has no scores")
        first = next(key for key in logged if key.startswith(f"{splits[0]}_"))  # the task's metric
        kept = _kept_line([line for line in lines if first in line], first, settings)
        epoch = [line for line in lines if line.get("epoch") == kept.get("epoch")]
        metric, row = first.partition("_")[2], Columns()
        for key, value in (item for line in (*epoch, kept) for item in line.items()):
            split, _, name = key.partition("_")
            if split in splits:
                row[split if name == metric else key.replace(f"_{metric}_", "_", 1)] = value
        return {"predictor": "network", "label": "network", "metric": metric, **row}


def _callbacks(settings: Settings) -> Document:
    """The first of each class, by its name."""
    callbacks = settings.get("trainer.callbacks") or []
    callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
    return {one["class_path"].rpartition(".")[2]: one for one in reversed(callbacks)}


def _kept_line(lines: list[Columns], key: str, settings: Settings) -> Columns:
    """The validation of the weights in `final.ckpt`: the last, unless a callback keeps the best."""
    if settings["command"] != "fit" or not key.startswith("val_"):
        return lines[-1]
    by_class = _callbacks(settings)
    arguments = by_class.get("ModelCheckpoint", {}).get("init_args", {})
    if (monitor := arguments.get("monitor")) in lines[-1]:
        best = max if arguments.get("mode") == "max" else min
        return best(lines, key=lambda line: line[monitor])
    if "KeepBest" in by_class:
        best = max if metric_spec(key.removeprefix("val_")).higher_is_better else min
        return best(reversed(lines), key=lambda line: line[key])
    return lines[-1]


@dataclass
class Search:
    """The run folders at or beneath some paths, each once, and the runs that a study lacks."""

    folders: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    _seen: set[Path] = field(default_factory=set)

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "Search":
        search, paths = cls(), list(paths)
        empty = []
        for path in paths:
            if not path.exists():
                raise ValueError(f"There is no folder {str(path)!r}")
            folder = path.parent if path.name in _FORMATS else path
            # A shell's * names more than runs.
            is_beside = folder.name in _OF_A_STUDY and (folder.parent / "study.json").exists()
            if folder.is_dir() and not is_beside and not search._visit(folder):
                empty += [folder] * (not (folder / INDEX).exists())
        if not (search.folders or search.problems):
            named = ", ".join(repr(str(path)) for path in paths) or "nothing"
            raise ValueError(f"There is no run in {named}. A run's folder holds a run.json.")
        search.problems += [Problem(str(path), "no run", "It holds no run.json.") for path in empty]
        return search

    def _visit(self, folder: Path) -> bool:
        """Return whether it is a run or a study, or holds one."""
        if (real := folder.resolve()) in self._seen:
            return True
        self._seen.add(real)
        try:
            is_folder = {entry.name: entry.is_dir() for entry in os.scandir(folder)}
        except OSError as error:
            self.problems.append(Problem(str(folder), "damaged", reason_of(error)))
            return True
        is_study = "study.json" in is_folder
        if not is_study and _OF_A_RUN.intersection(is_folder):
            self.folders.append(folder)
            return True
        names = sorted(n for n in is_folder if is_folder[n] and not n.startswith("."))
        names = [name for name in names if not (is_study and name in _OF_A_STUDY)]
        found = {name for name in names if self._visit(folder / name)}
        if is_study:
            try:
                planned = [run["folder"] for run in _document(folder / "study.json")["runs"]]
                reason = "The study's command starts it."
                absent = (str(folder / name) for name in planned if name not in found)
                self.problems += [Problem(name, "not started", reason) for name in absent]
            except DAMAGE as error:
                self.problems.append(Problem(str(folder), "damaged", reason_of(error)))
        return is_study or bool(found)


def reason_of(error: Exception) -> str:
    """Return what is wrong with a run whose reading has raised this."""
    if isinstance(error, OSError | ValueError):
        return str(error).rstrip(".") + "."
    return f"Its files are not as the zoo writes them ({type(error).__name__}: {error})."


def _document(file: Path) -> Document:
    try:
        document = json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError):
        raise ValueError(f"{file.name} is no valid JSON") from None
    _FORMATS[file.name].require(document["version"], file.name)
    return document
