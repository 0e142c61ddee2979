"""Where every Trainer of the `zoo` command is built."""

import copy
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint, ProgressBar, RichProgressBar
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.plugins.io import CheckpointIO

from zoo.internals.lightning_loops import joins_running_ranks, leave_signals_alone
from zoo.internals.lightning_steps import shorten_steps
from zoo.runtime import ranks
from zoo.runtime.documents import Settings
from zoo.training import launch
from zoo.training.checkpoints import AtomicCheckpoints
from zoo.training.metrics_file import MetricsFile

_DRAWINGS_A_SECOND = 2


def build_trainer(
    options: Settings,
    folder: Path,
    callbacks: Sequence[Callback] = (),
    log: str | None = None,
    quiet: bool = False,
) -> Trainer:
    """The Trainer of a recipe's instantiated `options`, on the launched ranks, writing in `folder`.

    `callbacks` come before the recipe's. `log` names the file of the metrics. `quiet` leaves out
    Lightning's bars and summary.
    """
    options = {**options, **launch.placed(options), "default_root_dir": folder}
    options |= {**launch.own_device(options), "accelerator": launch.accelerator(options)}
    if options.get("precision") == "auto":
        options["precision"] = "bf16-mixed" if _has_bfloat16(options["accelerator"]) else "32-true"
    # An object from Python would carry one network's best score and weights to the next.
    own = [copy.deepcopy(c) if c.state_dict() else c for c in _listed(options.get("callbacks"))]
    for callback in own:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str((folder / "checkpoints").resolve())
    options["callbacks"] = [*callbacks, *own]
    options["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in own)
    has_bar = any(isinstance(callback, ProgressBar) for callback in own)
    if quiet:
        options["enable_progress_bar"], options["enable_model_summary"] = has_bar, False
    elif not (has_bar or options.get("barebones") or options.get("enable_progress_bar") is False):
        options["callbacks"].append(_CalmBar())

    if (loggers := options.get("logger")) is not False:
        local = [MetricsFile(folder / log)] if log else []
        options["logger"] = [*local, *_listed(None if loggers is True else loggers)] or False

    options["plugins"] = plugins = _listed(options.get("plugins"))
    for kind, ours in (
        (CheckpointIO, AtomicCheckpoints()),
        (ClusterEnvironment, launch.environment(options)),
    ):
        if not any(isinstance(plugin, kind) for plugin in plugins):
            plugins.append(ours)

    if ranks.count() > 2 and options.get("strategy") == "auto":
        # Plain DDP regroups the gradients after a process's first step. A sum over three ranks then
        # has another order in the step after a resume, and so another rounding.
        options["strategy"] = "ddp_find_unused_parameters_true"

    trainer = Trainer(**options)
    if ranks.count() > 1 and not joins_running_ranks(trainer):
        raise ValueError("The ranks are running already: set trainer.strategy to auto or ddp")
    # Lightning's handler of SIGTERM saves nothing, and broadcasts in the midst of other traffic.
    leave_signals_alone(trainer)
    shorten_steps(trainer)
    return trainer


class _CalmBar(RichProgressBar):
    """Lightning's own gathers the metrics after every step, and is drawn 100 times a second."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=_DRAWINGS_A_SECOND)
        self._due, self._is_behind = 0.0, False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_behind = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *step: Any) -> None:
        is_final = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        is_final = is_final or trainer.global_step == trainer.max_steps
        if (now := time.monotonic()) >= self._due or is_final:
            self._due = now + 1 / _DRAWINGS_A_SECOND
            if self._is_behind:  # this draws at once, and an epoch may take a few milliseconds
                super().on_train_epoch_start(trainer, pl_module)
                self._is_behind = False
            super().on_train_batch_end(trainer, pl_module, *step)


def _has_bfloat16(accelerator: object) -> bool:
    if accelerator == "cuda":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    from zoo.layers.simd import HAS_BFLOAT16  # Numba is slow to import

    return accelerator == "cpu" and HAS_BFLOAT16


def _listed(value: object) -> list:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
