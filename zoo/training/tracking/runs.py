"""wandb runs that never wait for a login, and whose failures never reach training."""

import logging
import re
import time
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from zoo.runtime import ranks
from zoo.runtime.documents import Document, Settings
from zoo.runtime.signals import Interrupted

_log = logging.getLogger(__name__)

PROJECT = "continuum-zoo"
_START_SECONDS = 30
_FINISH_SECONDS = 120  # wandb's default is to wait for ever


class Tracker:
    """One command's way to wandb. Once that has failed, its later runs are offline at once.

    Attributes:
        group: That of all runs, in a study.
        suffix: What sets the study's present run apart, for the end of its names.
    """

    def __init__(self) -> None:
        try:
            version("wandb")  # an import would also succeed on a folder of wandb's logs
        except PackageNotFoundError:
            raise ModuleNotFoundError(
                'Logging to wandb needs an extra: pip install "continuum-zoo[wandb]"'
            ) from None
        self._is_cut_off = False
        self.group: str | None = None
        self.suffix = ""

    def start(self, id: str, name: str, group: str | None, **options: Any) -> Any:
        """The environment's id and name, as a sweep sets them, are for a run that has no group."""
        import wandb

        own, group, name = wandb.setup().settings, self.group or group, name + self.suffix
        if group is None:
            id, name = own.run_id or id, own.run_name or name
        limits = {"init_timeout": _START_SECONDS, "finish_timeout": _FINISH_SECONDS}
        limits = {key: value for key, value in limits.items() if key not in own.model_fields_set}
        options |= {
            "name": name,
            "group": group and (own.run_group or group),
            "tags": [*(own.run_tags or ()), *options["tags"]],
            "resume": "allow",
            "reinit": "create_new",  # the default would hand us a run of the user's
            "settings": {"quiet": True, "finish_timeout_raises": True, **limits},
        }
        if not own.sweep_id:
            options |= {"id": id, "project": own.project or PROJECT}
        mode = (wandb.run.settings if wandb.run else own).mode
        if mode in ("offline", "dryrun", "disabled"):
            return wandb.init(mode="disabled" if mode == "disabled" else "offline", **options)
        if not self._is_cut_off:
            try:
                if wandb.run or wandb.login(prompt=False, verify=True):
                    return wandb.init(mode="online", **options)
                self.cut_off("You are not logged in to wandb. Run `wandb login`")
            except wandb.Error as error:
                self.cut_off(f"Cannot use wandb at {own.base_url}: {_one_line(error)}")
                _start_afresh()  # or the id of a failed start stays in use
        return wandb.init(mode="offline", **options)

    def cut_off(self, problem: str) -> None:
        self._is_cut_off = True
        _log.warning("warning: %s. Logging offline, for `wandb sync` to upload.", problem)


@dataclass
class Run:
    """A context that every rank enters, and that only the first logs in.

    Without a tracker it does nothing. The same id continues a run.
    """

    tracker: Tracker | None
    id: str
    name: str
    job_type: str
    config: Settings
    group: str | None = None
    tags: tuple[str, ...] = ()
    seconds: float = field(default=0.0, init=False)
    """The time that tracking has taken, which is not the predictor's."""
    when_delivered: Callable[[], None] | None = field(default=None, init=False)
    """Called if the run ends with all that it logged on the server, or on disk if offline."""
    _run: Any = field(default=None, init=False)
    _failures: set[str] = field(default_factory=set, init=False)
    _keys: dict[str, str] = field(default_factory=dict, init=False)

    @property
    def is_open(self) -> bool:
        return self._run is not None

    def __enter__(self) -> Self:
        if self.tracker and ranks.is_first():
            with self.attempt("start a run"):
                config = as_typed(self.config)
                options = {"job_type": self.job_type, "config": config, "tags": self.tags}
                self._run = self.tracker.start(self.id, self.name, self.group, **options)
                # wandb's own step must rise, so it would drop the epochs that a resume repeats.
                self._run.define_metric("epoch")
                self._run.define_metric("*", step_metric="epoch")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.tracker and (error is None or (isinstance(error, Interrupted) and error.together)):
            ranks.from_first(self._finish, error)  # a launcher kills all ranks once one has left
        else:
            self._finish(error)

    @contextmanager
    def attempt(self, action: str) -> Iterator[None]:
        """An error is reported once, and goes no further."""
        before, start = self.seconds, time.perf_counter()
        try:
            yield
        except Exception as error:
            if action not in self._failures:
                self._failures.add(action)
                _log.warning("warning: wandb could not %s: %s", action, _one_line(error))
        finally:
            self.seconds = before + time.perf_counter() - start

    def log(self, values: Settings) -> None:
        if self.is_open:
            with self.attempt("log"):
                self._run.log(self._renamed(values))

    def summarise(self, values: Settings) -> None:
        if self.is_open:
            with self.attempt("write a summary"):
                self._run.summary.update(self._renamed(values))

    def log_checkpoints(self, latest: Path, best: Path, config: Path) -> None:
        """Versions of `model-<id>`, each with the recipe that builds its network."""
        import wandb

        # wandb calls every new version "latest" too, so the best must go first.
        for file in dict.fromkeys((best, latest)):
            with self.attempt(f"store {file}"):
                artifact = wandb.Artifact(f"model-{self._run.id}", "model")
                artifact.add_file(str(file), "model.ckpt")
                artifact.add_file(str(config), "config.yaml")
                aliases = ["best"] * (file == best) + ["latest"] * (file == latest)
                self._run.log_artifact(artifact, aliases=aliases)

    def _renamed(self, values: Settings) -> Document:
        """Under keys that wandb can sort and filter by. Two keys never become one."""
        new = [key for key in values if key not in self._keys]
        for key in sorted(new, key=lambda key: valid_key(str(key)) != key):
            name = valid_key(str(key))
            while name in self._keys.values():
                name += "_"
            self._keys[key] = name
        return {
            self._keys[key]: self._renamed(value) if isinstance(value, Mapping) else value
            for key, value in values.items()
        }

    def _finish(self, error: BaseException | None) -> None:
        if not (self.tracker and self.is_open):
            return
        run, self._run = self._run, None
        with self.attempt("finish a run"):
            try:
                # A sweep queues a pre-empted trial again, and uses SIGTERM to stop one for good.
                preempting = ["SIGUSR1"] if run.settings.sweep_id else ["SIGUSR1", "SIGTERM"]
                if isinstance(error, Interrupted) and error.signal.name in preempting:
                    run.mark_preempting()
                run.finish(exit_code=int(error is not None))
                if self.when_delivered and not run.disabled:
                    self.when_delivered()
            except TimeoutError:
                self.tracker.cut_off(f"The upload of {run.settings.sync_dir} is not complete")
            except ConnectionError:  # wandb's own process has died, and the next run needs one
                _start_afresh()
                raise


def name_of(tracker: Tracker | None, recipe: str, folder: Path) -> str:
    """Return that of a stage's run. In a study, its folder would only repeat what differs."""
    return recipe if tracker and tracker.suffix else f"{recipe} {folder.name}"


def as_typed(config: Settings) -> Document:
    """Return a config under the keys that a command line or a sweep has: without `init_args`."""
    config = {**config, **(config.get("init_args") or {})}
    return {
        key: as_typed(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key != "init_args"
    }


def valid_key(key: str) -> str:
    """It matches `[_a-zA-Z][_a-zA-Z0-9]*`. A letter of another script becomes its code point."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", key) if not unicodedata.combining(c))
    spelled = re.sub(r"[^\W\x00-\x7f]", lambda letter: f"u{ord(letter[0]):04x}", plain)
    name = re.sub(r"\W", "_", spelled)
    return name if name.isidentifier() else f"_{name}"


def _start_afresh() -> None:
    import wandb

    if not wandb.run:  # which would be the user's
        with suppress(ConnectionError):
            wandb.teardown()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
