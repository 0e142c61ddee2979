"""A run's folder, which `run.json` ties to its settings, so that only the same run continues it."""

import hashlib
import itertools
import json
import os
import platform
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import yaml

from zoo.recipes import read_settings
from zoo.runtime import atomic, ranks
from zoo.runtime.documents import Document, Settings
from zoo.runtime.locks import locked
from zoo.runtime.versions import Format, VersionError
from zoo.training.fingerprint import Fingerprint, changes
from zoo.training.identity import CONTENT, Command, OtherRunError, differences, seed_of

T = TypeVar("T")

VERSION = 2
_PACKAGES = (
    *("continuum-zoo", "torch", "pytorch-lightning", "torchmetrics", "torch-geometric"),
    *("numpy", "scipy", "numba", "jsonargparse"),
)
_WORK = ("*.ckpt", "grams", "results.json", "report.html", "section.json", "scores.csv")
_OWN_FILES = (*_WORK, "config.yaml", "metrics.csv", "checkpoints")


class OtherDataError(OtherRunError):
    """The settings are the folder's, but the data is not."""


class RunFolder:
    """`record` is `run.json`, which the first rank writes. Its `id` lasts as long as the run."""

    def __init__(self, path: Path, record: Document) -> None:
        self.path, self.record = path, record

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def seed(self) -> int:
        """For a recipe that asks for a random one."""
        return seed_of(self.id)

    def part(self, name: str) -> "RunFolder":
        """A subfolder, with a lasting id of its own."""
        digest = hashlib.sha256(f"{self.id}/{name}".encode()).hexdigest()
        return RunFolder(self.path / name, {"id": digest[: len(self.id)]})

    def save_config(self, config: Settings) -> None:
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        ranks.from_first(atomic.replace, self.path / "config.yaml", text)

    def require_data(self, name: str, found: Mapping[str, Fingerprint]) -> None:
        """Record the data of the recipe in the subfolder `name`, or hold it against the record."""
        known = self.record["data"]
        for part, now in found.items():
            if part in known.get(name, {}) and (change := changes(known[name][part], now)):
                if self.part(name).holds_work:
                    raise OtherDataError(
                        f"The data has changed since {self.path / name} was begun: {change}. "
                        "Undo that, or choose another --out."
                    )
                del known[name][part]
        known[name] = {**found, **known.get(name, {})}
        self._write()

    def finish(self) -> None:
        """From now on only `--out` leads to this folder."""
        self.record["finished"] = True
        ranks.from_first(self._write)

    def _write(self) -> None:
        atomic.replace(self.path / "run.json", json.dumps(self.record, indent=1))

    @property
    def holds_work(self) -> bool:
        return any(any(self.path.rglob(pattern)) for pattern in _WORK)


def in_run_folder(
    out: Path | None, command: Command, work: Callable[[RunFolder], T], runs: Path = Path("runs")
) -> T:
    """Do the work in `out`; or else in the newest unfinished run of this command; or in a new one.

    `work` must call `RunFolder.require_data` before it writes. A run on other data is passed over.
    """
    passed: list[Path] = []
    while True:
        with _claimed(out, command, runs, passed) as run:
            try:
                return work(run)
            except OtherDataError:
                if out is not None:
                    raise
                passed.append(run.path)


@contextmanager
def _claimed(
    out: Path | None, command: Command, runs: Path, passed: list[Path]
) -> Iterator[RunFolder]:
    with ExitStack() as lock:

        def claim() -> RunFolder:
            if out is not None:
                return _claim(out.expanduser(), command, lock)
            for path in _unfinished(runs, command, passed):
                with suppress(BlockingIOError):
                    return _claim(path, command, lock)
            try:
                path = _make_unused(runs / datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
            except OSError as error:
                raise _unwritable(runs, error) from None
            lock.callback(_remove_if_unused, path)
            return _claim(path, command, lock)

        yield ranks.from_first(claim)


def _make_unused(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = path if number == 1 else path.with_name(f"{path.name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _remove_if_unused(path: Path) -> None:
    """A command that is refused, as for a fault in its data, leaves no folder of its own making."""
    if {file.name for file in path.rglob("*") if not file.is_dir()} <= {"run.json", ".lock"}:
        shutil.rmtree(path, ignore_errors=True)


def packages() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def _claim(path: Path, command: Command, lock: ExitStack) -> RunFolder:
    try:
        lock.enter_context(locked(path / ".lock"))
    except BlockingIOError:
        raise BlockingIOError(f"A run is still going in {path}. Choose another --out.") from None
    except OSError as error:
        raise _unwritable(path, error) from None

    require_own_subfolders(path, ["checkpoints", "paper", *filter(None, command.requests)])
    taken = f"{path} holds another run's results"
    if (path / "run.json").exists():
        run = RunFolder(path, read_record(path))
        try:
            run.record |= command.adopt(run.record, path, is_named=True)
        except OtherRunError as error:
            if run.holds_work:
                mend = "Undo that, or choose another --out."
                raise OtherRunError(f"{taken}: {error}. {mend}") from None
        else:
            if change := differences(run.record["packages"], packages()):
                warnings.warn(f"Packages have changed since the run began: {change}", stacklevel=1)
            return run
    elif found := [file.name for pattern in _OWN_FILES for file in path.glob(pattern)]:
        raise OtherRunError(f"{taken}, such as {found[0]}. Choose another --out.")
    record = {"version": VERSION, "id": uuid.uuid4().hex[:12], "finished": False}
    run = RunFolder(path, record | {"packages": packages(), **command.record(), "data": {}})
    run._write()
    return run


def require_own_subfolders(path: Path, names: list[str]) -> None:
    """A file's link is replaced when it is written. A folder's would lead the writing elsewhere."""
    for name in names:
        inner = (Path(top, sub) for top, subs, _ in os.walk(path / name) for sub in subs)
        for folder in itertools.chain([path / name], inner):
            if folder.is_symlink() and not folder.resolve().is_relative_to(path.resolve()):
                raise ValueError(
                    f"{folder} is a link to {folder.resolve()}, where the run would overwrite "
                    "files. Put a real folder in its place."
                )


def read_record(path: Path) -> Document:
    """A folder's `run.json`, in today's format. `Command.adopt` migrates the settings within."""
    file = path / "run.json"
    try:
        record = Format(VERSION, {1: partial(_from_format_1, path)}).read(
            json.loads(file.read_bytes()), file
        )
        seed_of(record["id"]), record["finished"]
        for name in ("settings", "packages", "origins", "data"):
            record[name].items()
    except VersionError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{file} is damaged, or is not ours. Choose another --out.") from None
    return record


def _from_format_1(path: Path, record: Document) -> Document:
    # A comparison has its recipes' names among its settings. `zoo fit` has only a description.
    config, origins = path / "config.yaml", {}
    if config.exists():
        origins[""] = {"description": read_settings(config).get("description")}
    # Its checkpoints have no fingerprint, so these outlast the migration of the settings.
    starts = {k.partition(CONTENT)[2]: v for k, v in record["settings"].items() if CONTENT in k}
    return record | {"origins": origins, "data": {}, "file_starts": starts}


def _unfinished(runs: Path, command: Command, passed: list[Path]) -> Iterator[Path]:
    for file in sorted(runs.glob("*/run.json"), reverse=True):
        try:
            if (record := read_record(file.parent))["finished"] or file.parent in passed:
                continue
            with warnings.catch_warnings(action="ignore"):  # they come when it is claimed
                command.adopt(record, file.parent, is_named=False)
        except (OSError, ValueError):
            continue
        yield file.parent


def _unwritable(path: Path, error: OSError) -> OSError:
    return OSError(f"Cannot write to the folder {path}: {error.strerror}. Choose another --out.")
