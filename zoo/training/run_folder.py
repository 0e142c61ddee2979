"""A run's folder, which `run.json` ties to its settings, so that only the same run continues it."""

import hashlib
import itertools
import json
import os
import platform
import shutil
import sys
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from zoo.training import files, ranks

VERSION = 1
_PACKAGES = (
    *("continuum-zoo", "torch", "pytorch-lightning", "torchmetrics", "torch-geometric"),
    *("numpy", "scipy", "numba", "jsonargparse"),
)
_WORK = ("*.ckpt", "grams", "results.json", "report.html", "section.json", "scores.csv")
_OWN_FILES = (*_WORK, "config.yaml", "metrics.csv", "checkpoints")


class RunFolder:
    """`record` is `run.json`, which the first rank writes. Its `id` lasts as long as the run."""

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self.path, self.record = path, record

    @property
    def id(self) -> str:
        return self.record["id"]

    @property
    def seed(self) -> int:
        """For a recipe that asks for a random one."""
        return int(self.id[:7], 16)

    def part(self, name: str) -> "RunFolder":
        """A subfolder, with a lasting id of its own."""
        digest = hashlib.sha256(f"{self.id}/{name}".encode()).hexdigest()
        return RunFolder(self.path / name, {"id": digest[: len(self.id)]})

    def save_config(self, config: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        ranks.from_first(files.replace, self.path / "config.yaml", text)

    def finish(self) -> None:
        """From now on only `--out` leads to this folder."""
        self.record["finished"] = True
        ranks.from_first(self._write)

    def _write(self) -> None:
        files.replace(self.path / "run.json", json.dumps(self.record, indent=1))

    @property
    def holds_work(self) -> bool:
        return any(any(self.path.rglob(pattern)) for pattern in _WORK)


@contextmanager
def claimed(
    out: Path | None, settings: Mapping[str, Any], runs: Path = Path("runs")
) -> Iterator[RunFolder]:
    """`out`; or else the newest unfinished run in `runs` with these settings; or a new folder."""
    with ExitStack() as lock:

        def claim() -> RunFolder:
            if out is not None:
                return _claim(out.expanduser(), settings, lock)
            for path in _unfinished(runs, settings):
                with suppress(BlockingIOError):
                    return _claim(path, settings, lock)
            try:
                path = _make_unused(runs / datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
            except OSError as error:
                raise _unwritable(runs, error) from None
            lock.callback(_remove_if_unused, path)
            return _claim(path, settings, lock)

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


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Empty if there are none."""
    changed = [key for key in {**before, **now} if _text(before, key) != _text(now, key)]
    named = [f"{key} was {_text(before, key)} and is {_text(now, key)}" for key in changed[:5]]
    return "; ".join(named) + (f"; and {len(changed) - 5} more" if changed[5:] else "")


def packages() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def _text(settings: Mapping[str, Any], key: str) -> str:
    return json.dumps(settings.get(key), sort_keys=True, ensure_ascii=False)


def _claim(path: Path, settings: Mapping[str, Any], lock: ExitStack) -> RunFolder:
    try:
        path.mkdir(parents=True, exist_ok=True)
        _lock(path, lock)
    except BlockingIOError:
        raise BlockingIOError(f"A run is still going in {path}. Choose another --out.") from None
    except OSError as error:
        raise _unwritable(path, error) from None

    taken = f"{path} holds another run's results"
    if (path / "run.json").exists():
        run = RunFolder(path, _read(path))
        if not (changes := differences(run.record["settings"], settings)):
            if changes := differences(run.record["packages"], packages()):
                warnings.warn(f"Packages have changed since the run began: {changes}", stacklevel=1)
            return run
        if run.holds_work:
            raise FileExistsError(f"{taken}: {changes}. Undo that, or choose another --out.")
    elif found := [file.name for pattern in _OWN_FILES for file in path.glob(pattern)]:
        raise FileExistsError(f"{taken}, such as {found[0]}. Choose another --out.")
    record = {"version": VERSION, "id": uuid.uuid4().hex[:12], "finished": False}
    run = RunFolder(path, record | {"packages": packages(), "settings": settings})
    run._write()
    return run


def _lock(path: Path, held: ExitStack) -> None:
    """Until the process ends, however it does. A loader's workers do not inherit this kind."""
    if sys.platform == "win32":
        return
    import fcntl

    held.callback(os.close, descriptor := os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666))
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise BlockingIOError from None
    except OSError:
        pass  # some clusters' file systems have no locks


def _read(path: Path) -> dict[str, Any]:
    file = path / "run.json"
    try:
        record = json.loads(file.read_bytes())
        is_newer = record["version"] > VERSION
        if not is_newer:
            record["id"], record["finished"], dict(record["settings"]), dict(record["packages"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{file} is damaged, or is not ours. Choose another --out.") from None
    if is_newer:
        raise ValueError(f"{file} has format {record['version']}: upgrade continuum-zoo")
    return record


def _unfinished(runs: Path, settings: Mapping[str, Any]) -> Iterator[Path]:
    for file in sorted(runs.glob("*/run.json"), reverse=True):
        try:
            record = _read(file.parent)
        except (OSError, ValueError):
            continue
        if not record["finished"] and not differences(record["settings"], settings):
            yield file.parent


def _unwritable(path: Path, error: OSError) -> OSError:
    return OSError(f"Cannot write to the folder {path}: {error.strerror}. Choose another --out.")
