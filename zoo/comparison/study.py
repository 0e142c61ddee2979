"""A study: a run for each combination of some keys' values, each in a run folder of its own."""

import json
import logging
import math
import re
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from zoo.comparison.fits import plain_settings
from zoo.comparison.options import OptionError, whole_number
from zoo.comparison.variations import SEED, Changes, Subject, grid
from zoo.kernels.gram.store.keys import key_of
from zoo.recipes import dotted, plain_key
from zoo.report.folder import subfolders
from zoo.report.results import Failure
from zoo.report.studies import Report, report_runs
from zoo.report.studies.entries import short_names, text_of
from zoo.runtime import atomic, ranks
from zoo.runtime.documents import Document
from zoo.runtime.hashing import json_digest
from zoo.runtime.locks import locked
from zoo.runtime.signals import interruptible
from zoo.runtime.state import kept_process
from zoo.runtime.versions import Format
from zoo.training.config import RunConfig
from zoo.training.fingerprint import fingerprint
from zoo.training.identity import OtherRunError, binding
from zoo.training.launch import launched, side_by_side
from zoo.training.quiet import quiet_lightning
from zoo.training.run_folder import require_own_subfolders
from zoo.training.tracking.runs import Tracker
from zoo.training.tracking.studies import log_study

_log = logging.getLogger(__name__)

Values = dict[str, list[Any]]
"""Those that each varied key takes."""

FORMAT = Format(1)
MOST_RUNS, _MOST_JOBS = 10_000, 256
SHARED, _VARIATION = "shared", "variation.json"
_SUBSETS = {f"{part}.max_train_samples": f"{part}.train_subset" for part in ("data", "twin")}
_BUILT, _TRIES = 64, 4
"""So many values of a key are built as well as parsed, beside so many of the other keys' values."""
_LONGEST_VALUE, _LONGEST_NAME = 40, 200  # in bytes


@dataclass
class Run:
    """One combination of values, and the name of its folder."""

    base: Subject
    varied: Changes
    name: str
    origin: str
    """A digest of all that it has in common with the other runs of its recipe."""
    sizes: list[Changes]
    """The points of the learning curve that it is part of, from the largest down."""
    split: int = 0
    """From 1 on, it makes only the fits of that further split, for the whole run to find."""

    @property
    def subject(self) -> Subject:
        return self.base.varied(self.varied)

    @property
    def request(self) -> str:
        return json_digest([self.origin, self.varied])


class Study(ABC):
    """Checks all values, and then makes the runs that are not finished, and one report of all.

    A subclass says what a run is. Any number of processes may make the same study at once.

    Args:
        vary: The values of each key.
        out: The study's folder. By default it is named after the recipes and their settings.
        jobs: The number of processes, as in `side_by_side`.
        argv: The command line, if there is one, for further processes to run.
        wandb: Log all runs to one group.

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
    ) -> None:
        self.subjects, self.vary, self.argv = subjects, _listed(vary), argv
        self.jobs = whole_number("jobs is", jobs, _MOST_JOBS)
        self.tracker = Tracker() if wandb else None
        self.failures: list[Failure] = []
        self.is_first = True
        """Whether this process is the one that tells the results."""
        self._out = out
        self._errors: dict[str, Exception] = {}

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
        return self.vary

    def first_of(self, subject: Subject) -> Subject:
        """Return a recipe's first run, which has all that no varied key changes."""
        subject, values = _nested(subject, self.vary)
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
            self.folder = (self._out or self._default_folder()).expanduser()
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
        samples = data and [fingerprint(data, {}), plain_settings(data)]
        return key_of((subject.recipe.config, self.options(), subject.model, samples))

    def _default_folder(self) -> Path:
        """The same command finds it again, and so does one with further values."""
        recipes = [subject.recipe for subject in self.subjects]
        keys = list(self.vary)
        settings = [self.command, keys, self.options(), [binding(one.config) for one in recipes]]
        words = [*subfolders(one.name for one in recipes)[:1], *map(_short_keys(keys).get, keys)]
        return Path("runs", f"{_safe('-'.join(words), 80)}-{json_digest(settings)[:6]}")

    def _trainer_of(self, subject: Subject) -> Document:
        try:
            return vars(self.parse(self.first_of(subject)).values.trainer)
        except ValueError as error:
            raise OptionError(f"{subject.recipe.name}: {error}") from error

    def _require_few(self, values: Sequence[Values]) -> None:
        if (count := sum(math.prod(map(len, own.values())) for own in values)) > MOST_RUNS:
            raise OptionError(f"That is {count:,} runs, and a study has at most {MOST_RUNS:,}")

    def _runs(self, origins: list[str]) -> list[Run]:
        nested = [_nested(subject, self.values_for(subject)) for subject in self.subjects]
        self._require_few([values for _, values in nested])
        recipes, runs = subfolders(subject.recipe.name for subject in self.subjects), []
        for (subject, given), origin, recipe in zip(nested, origins, recipes, strict=True):
            values, prefix = self._checked(subject, given), f"recipe={recipe}," * (len(nested) > 1)
            key = next((key for key in values if key in _SUBSETS.values()), "")
            ordered = sorted(values.get(key, ()), key=lambda size: -(size or math.inf))
            origin = json_digest([origin, *(ordered[:1] if set(_SUBSETS) & set(self.vary) else ())])
            combinations = grid(values)
            for varied, name in zip(combinations, _names(combinations, prefix), strict=True):
                name = name or f"splits={self.splits}"
                runs.append(Run(subject, varied, name, origin, grid({key: ordered})))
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
                if index in typed[key] or (words := _words(changes)) in errors:
                    continue
                try:
                    config = self.parse(subject.varied(changes))
                    if index < _BUILT:
                        with suppress(MemoryError, RuntimeError, ArithmeticError):
                            self.build(subject.varied(changes))
                except Exception as error:
                    ranks.require_shared(error)
                    errors[words] = error
                else:
                    for k, value in _as_read(changes, config).items():
                        typed[k][places[k]] = value
            if index not in typed[key]:
                words, cause = next(iter(errors.items()))
                raise OptionError(f"{subject.recipe.name} with {words}: {cause}") from cause
        return _listed([(key, [own[at] for at in sorted(own)]) for key, own in typed.items()])

    def _make_all(self, runs: list[Run], share: slice) -> None:
        is_alone = self.jobs == 1 and share.step == 1
        own = (runs if is_alone else [one for run in runs for one in self._with_splits(run)])[share]
        self._id = ranks.from_first(self._register, [])
        if self.tracker:
            self.tracker.group = f"{self.folder.resolve().name[:40]}-{self._id[:6]}"
        self._before = ranks.from_first(lambda: {run.name: self._record(run) for run in own})
        whole = [run for run in own if not run.split]
        finished = [run for run in whole if self._before[run.name].get("state") == "finished"]
        # These go the whole way, which refuses them if the settings, data or code have changed.
        for run in _covering(finished):
            self._attempt(run, f"Checking {run.name}", wait=True, even_if_finished=True)
        ranks.from_first(self._register, runs)
        if self.is_first:
            some = f"{len(whole):,} of its " if len(whole) < len(runs) else ""
            count = f"{some}{len(runs):,} runs, of which {len(finished):,} are finished"
            _log.info("Study folder: %s, for %s", self.folder, count)
        for wait in False, True:  # the second pass waits for other processes, or takes over
            for number, run in enumerate(own, 1):
                self._attempt(run, f"Run {number:,} of {len(own):,}: {run.name}", wait)
        records = ranks.from_first(lambda: [self._record(run) for run in whole])
        self.failures = [
            Failure(run.name, self._errors.get(run.name) or RuntimeError(record["error"]))
            for run, record in zip(whole, records, strict=True)
            if record.get("state") == "failed"
        ]

    def _with_splits(self, run: Run) -> Iterator[Run]:
        """Yield a run, and then its further splits from the last on, which it comes to last."""
        yield run
        for split in range(self.splits - 1, 0, -1):
            yield replace(run, name=f"{SHARED}/{run.name},split={split + 1}", split=split)

    def _attempt(self, run: Run, title: str, wait: bool, even_if_finished: bool = False) -> None:
        """Make a run, unless another process is making it, or it is over."""
        folder = self.folder / run.name

        def claim() -> Document | None:
            try:
                is_locked = stack.enter_context(locked(folder / ".claim", wait))
            except BlockingIOError:
                return None
            if self.jobs > 1 and not is_locked:
                raise OSError(f"--jobs needs a disk with locks, and that of {folder} has none")
            record = self._record(run)
            is_done = record.get("state") == "finished" and record.get("request") == run.request
            has_just_failed = record.get("state") == "failed" and record != self._before[run.name]
            return None if has_just_failed or (is_done and not even_if_finished) else record

        with ExitStack() as stack:
            if (before := ranks.from_first(claim)) is None:
                return
            _log.info("%s", title)
            if before.get("state") != "finished":
                self._note(run, "started")
            if self.tracker:
                split = {"split": run.split + 1} if run.split else {}
                self.tracker.suffix = f", {_words(run.varied | split)}"
            try:
                self.make(run, folder)
            except OtherRunError:
                ranks.from_first(self._write, run, before)
                raise
            except Exception as error:
                ranks.require_shared(error)
                message = Failure(run.name, error).message
                _log.warning("%s has failed, and the rest go on: %s", run.name, message)
                if not self._errors:  # a traceback holds its run's tensors
                    self._errors[run.name] = error
                self._note(run, "failed", message)
            else:
                self._note(run, "finished")

    def _record(self, run: Run) -> Document:
        """Return a run's `variation.json`. With a damaged one, the run is looked at again."""
        with suppress(FileNotFoundError, ValueError):
            if isinstance(record := _read(self.folder / run.name / _VARIATION), dict):
                return record
        return {}

    def _note(self, run: Run, state: str, error: str | None = None) -> None:
        record = {"version": FORMAT.version, "study": self._id, "recipe": run.base.recipe.name}
        record |= {"varied": run.varied, "state": state, "error": error, "request": run.request}
        ranks.from_first(self._write, run, record | {"attempt": uuid.uuid4().hex[:8]})

    def _write(self, run: Run, record: Document) -> None:
        file = self.folder / run.name / _VARIATION
        if record:
            atomic.replace(file, json.dumps(record, indent=1))
        else:
            file.unlink()

    def _register(self, runs: list[Run]) -> str:
        """Add runs to `study.json`, and return the study's id."""
        folder, file = self.folder, self.folder / "study.json"
        if (folder / "run.json").exists():
            raise OtherRunError(f"{folder} holds a single run. Choose another --out.")
        require_own_subfolders(folder, [SHARED, "paper", *(run.name for run in runs)])
        with locked(folder / ".lock", wait=True):
            record: Document = {"version": FORMAT.version, "id": uuid.uuid4().hex[:12]}
            record |= {"command": self.command, "vary": {}, "runs": []}
            with suppress(FileNotFoundError, json.JSONDecodeError):
                record = FORMAT.read(_read(file), file)
            if record["command"] != self.command:
                problem = f"{folder} holds a study of `zoo {record['command']}`"
                raise OtherRunError(f"{problem}. Choose another --out.")
            listed = {entry["folder"]: entry for entry in record["runs"]} | {
                run.name: {"folder": run.name, "recipe": run.base.recipe.name, "varied": run.varied}
                for run in runs
            }
            values: dict[str, dict[str, Any]] = {}
            for key, value in (
                pair for entry in listed.values() for pair in entry["varied"].items()
            ):
                values.setdefault(key, {})[json.dumps(value)] = value
            record["vary"] = {key: list(own.values()) for key, own in values.items()}
            atomic.replace(file, json.dumps(record | {"runs": list(listed.values())}, indent=1))
        return record["id"]

    def _report(self, runs: list[Run]) -> Report:
        """Each task of an array reports what there is, so the last one reports all."""
        with locked(self.folder / ".lock", wait=True):
            report = report_runs([self.folder], self.folder)
            is_over = all(self._record(run).get("state") in ("finished", "failed") for run in runs)
        if self.tracker and self.is_first and is_over:
            self.tracker.suffix = ""
            log_study(self.tracker, report, self._id)
        return report


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes())


def _listed(vary: Sequence[tuple[str, Any]]) -> Values:
    """Return each key in one spelling, with its values as JSON holds them."""
    found: Values = {}
    for given, values in vary:
        if (key := plain_key(str(given))) in found:
            raise OptionError(f"{key} is varied twice. Give all of its values in one place.")
        if key in ("trainer.devices", "trainer.num_nodes", "trust_code"):
            raise OptionError(f"All runs of a study have one {key}, so it cannot be varied")
        if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
            raise OptionError(f"vary takes a list of values for {key}, not {values!r}")
        texts = [json.dumps(value, default=_plain) for value in values]
        if not texts:
            raise OptionError(f"{key} has no values to take")
        if (most := Counter(texts).most_common(1)[0])[1] > 1:
            raise OptionError(f"{key} has the value {most[0]} twice. Give it once.")
        found[key] = list(map(json.loads, texts))
    return found


def _plain(value: Any) -> object:
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise OptionError(
        f"vary takes numbers, text, lists and dicts, and not a {type(value).__name__}. "
        "Give a class by its name, as a recipe does."
    )


def _nested(subject: Subject, values: Values) -> tuple[Subject, Values]:
    """Turn caps on the training samples into subsets of the largest, so validation stays whole."""
    found = []
    for key, own in values.items():
        if key in (*_SUBSETS, *_SUBSETS.values()):
            own = [_size(key, value) for value in own]
        if key in _SUBSETS:
            subject = subject.varied({key: None if None in own else max(own)})
        found.append((_SUBSETS.get(key, key), own))
    return subject, _listed(found)


def _size(key: str, value: object) -> int | None:
    if value in (None, "null", "all"):
        return None
    if not re.fullmatch(r"[1-9]\d*", str(value)):
        raise OptionError(f"{key} takes numbers of samples, or `all`, and not {value!r}")
    return int(str(value))


def _as_read(changes: Changes, config: RunConfig) -> Changes:
    """Text becomes the number, flag or null that its key reads it as. Other text stays."""
    read = {plain_key(key): value for key, value in dotted(config.resolved({}))}
    return {
        key: read[key]
        if isinstance(value, str) and isinstance(read.get(key, ""), int | float | None)
        else value
        for key, value in changes.items()
    }


def _covering(runs: list[Run]) -> Iterator[Run]:
    """Yield few of the runs, so that each recipe and each value but a seed is in one."""
    seen: set[str] = set()
    for run in runs:
        values = [(key, value) for key, value in run.varied.items() if key != SEED]
        if not seen.issuperset(own := [json.dumps([run.origin, one]) for one in [(), *values]]):
            seen.update(own)
            yield run


def _words(changes: Changes) -> str:
    keys = _short_keys(list(changes))
    return ", ".join(f"{keys[key]}={text_of(value)}" for key, value in changes.items())


def _names(combinations: list[Changes], prefix: str) -> list[str]:
    """Return names of folders, which differ also where a disk ignores the case of letters."""
    keys = {key: _safe(short) for key, short in _short_keys(list(combinations[0])).items()}
    names = [
        prefix + ",".join(f"{keys[key]}={_safe(text_of(value))}" for key, value in one.items())
        for one in combinations
    ]
    counts = Counter(map(str.casefold, names))
    return [
        name
        if counts[name.casefold()] == 1 and len(name.encode()) <= _LONGEST_NAME
        else f"{_cut(name, _LONGEST_NAME)}-{json_digest(one)[:8]}"
        for name, one in zip(names, combinations, strict=True)
    ]


def _short_keys(keys: list[str]) -> dict[str, str]:
    """Each key's shortest end that tells it from the others."""
    return short_names({*keys, SEED, "seed"}) | {SEED: "seed"}


def _safe(text: str, most: int = _LONGEST_VALUE) -> str:
    """Text that a disk or a shell would read as more is replaced, and a digest tells it apart."""
    safe = _cut(re.sub(r"[^\w.+-]+", "_", text).strip("_."), most)
    return text if safe == text else f"{safe}-{json_digest(text)[:6]}"


def _cut(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")
