"""A study's folder: the names of its runs, `study.json`, and each run's `variation.json`."""

import json
import re
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.comparison.variations import SEED, Changes, Subject
from zoo.report.folder import PAPER, subfolders
from zoo.report.studies.entries import short_names, text_of
from zoo.runtime import atomic
from zoo.runtime.documents import Document
from zoo.runtime.hashing import json_digest
from zoo.runtime.locks import locked
from zoo.runtime.versions import Format
from zoo.saving.format import FINAL
from zoo.training.identity import OtherRunError
from zoo.training.run_folder import require_own_subfolders

FORMAT = Format(1)
SHARED, _VARIATION = "shared", "variation.json"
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


class StudyFolder:
    """Any number of processes may use one. Of a run's ranks, only the first does.

    Attributes:
        id: It lasts as long as the study.
    """

    def __init__(self, path: Path, command: str) -> None:
        if (path / "run.json").exists():
            raise OtherRunError(f"{path} holds a single run. Choose another --out.")
        self.path, self._command = path, command
        self.id = self.add([])

    def locked(self) -> AbstractContextManager[bool]:
        """Keep other processes from its own files."""
        return locked(self.path / ".lock", wait=True)

    def add(self, runs: Sequence[Run]) -> str:
        """List further runs in `study.json`, and return the study's id."""
        file = self.path / "study.json"
        require_own_subfolders(self.path, [SHARED, PAPER, *(run.name for run in runs)])
        with self.locked():
            new = {"version": FORMAT.version, "id": uuid.uuid4().hex[:12], "command": self._command}
            record = FORMAT.read(_read(file) or new, file)
            if record["command"] != self._command:
                problem = f"{self.path} holds a study of `zoo {record['command']}`"
                raise OtherRunError(f"{problem}. Choose another --out.")
            listed: Document = {entry["folder"]: entry for entry in record.get("runs", ())} | {
                run.name: {"folder": run.name, "recipe": run.base.recipe.name, "varied": run.varied}
                for run in runs
            }
            values: dict[str, dict[str, Any]] = {}
            for entry in listed.values():
                for key, value in entry["varied"].items():
                    values.setdefault(key, {})[json.dumps(value)] = value
            record["vary"] = {key: list(own.values()) for key, own in values.items()}
            atomic.replace(file, json.dumps(record | {"runs": list(listed.values())}, indent=1))
        return record["id"]

    def record(self, run: Run) -> Document:
        """Return a run's `variation.json`, which is empty if it is absent or damaged."""
        return _read(self.path / run.name / _VARIATION)

    def is_finished(self, run: Run) -> bool:
        """Whether it has been finished for this very request, and still has its results."""
        folder, record = self.path / run.name, self.record(run)
        if (record.get("state"), record.get("request")) != ("finished", run.request):
            return False
        return (folder / FINAL).exists() or bool(_read(folder / "results.json"))

    def note(self, run: Run, state: str, error: str | None = None) -> None:
        record = {"version": FORMAT.version, "study": self.id, "recipe": run.base.recipe.name}
        record |= {"varied": run.varied, "state": state, "error": error, "request": run.request}
        self.restore(run, record | {"attempt": uuid.uuid4().hex[:8]})

    def restore(self, run: Run, record: Document) -> None:
        file = self.path / run.name / _VARIATION
        if record:
            atomic.replace(file, json.dumps(record, indent=1))
        else:
            file.unlink()


def default_path(recipe: str, keys: list[str], settings: object) -> Path:
    """The same command finds it again, and so does one with further values."""
    short = _short_keys(keys)
    stem = _safe("-".join([*subfolders([recipe]), *(short[key] for key in keys)]), 80)
    return Path("runs", f"{stem}-{json_digest([keys, settings])[:6]}")


def words_of(changes: Changes) -> str:
    """Return them as in "width=64, lr=0.01"."""
    keys = _short_keys(list(changes))
    return ", ".join(f"{keys[key]}={text_of(value)}" for key, value in changes.items())


def names_of(combinations: list[Changes], prefix: str) -> list[str]:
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


def _read(file: Path) -> Document:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(found := json.loads(file.read_bytes()), dict):
            return found
    return {}
