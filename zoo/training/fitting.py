"""Trains a network in its run folder, from wherever an earlier process got to."""

import logging
import math
import warnings
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from jsonargparse import Namespace
from pytorch_lightning import Callback, Trainer

from zoo.data.base import DataModule
from zoo.internals.lightning_loops import dump_checkpoint
from zoo.recipes import Recipe
from zoo.runtime import ranks
from zoo.runtime.documents import Settings
from zoo.runtime.signals import Interrupted, handled_by
from zoo.saving import architecture, frozen, transfer
from zoo.saving.checkpoint import DamagedError, load_state, save_state
from zoo.saving.spec import ModelSpec
from zoo.tasks.task import Task
from zoo.training import checkpoints, launch
from zoo.training.assembly import FineTuning, seed
from zoo.training.callbacks import Curves, EpochBar, end_with
from zoo.training.resuming import Resumable
from zoo.training.run_folder import RunFolder
from zoo.training.trainer import build_trainer

_log = logging.getLogger(__name__)


@dataclass
class Trained:
    steps: int
    seconds: float
    devices: int
    curves: dict[str, dict[int, float]]


def fit(
    task: Task,
    data: DataModule,
    recipe: Recipe,
    values: Namespace,
    config: Settings,
    run: RunFolder,
    quiet: bool = False,
    watchers: Sequence[Callback] = (),
) -> Trained:
    """Leave the task with the weights of `final.ckpt`, having trained it if there is none yet.

    Those are the last weights, or the best if the recipe's ModelCheckpoint monitors a score.

    Args:
        values: The recipe's, instantiated.
        config: The same as plain values, to be saved.
    """
    file = ranks.from_first(checkpoints.newest, run.path)
    if values.pretrained and isinstance(recipe, FineTuning) and recipe.start is None:
        _start_without_source(task, values, file or values.get("ckpt_path"), run.path)
    if file and file.name == checkpoints.FINAL:
        _log.info("%s is trained already", file)
        final = ranks.from_first(load_state, file)
        task.on_load_checkpoint(final)
        if str(values.trainer.precision).startswith("64"):
            task.double()
        task.load_state_dict(final["state_dict"])
        return Trained(**final["trained"])

    config = {**config, "trainer": config["trainer"] | launch.placed(config["trainer"])}
    task.origin = {"run_id": run.id, "recipe": config}
    if file:
        _log.info("Continuing from %s", file)
    else:
        run.save_config(config)
    is_saving = values.trainer.enable_checkpointing is not False
    resumable = Resumable(
        run.path,
        values.checkpoints.every_seconds if is_saving else math.inf,
        values.checkpoints.every_steps if is_saving else None,
        devices=ranks.count(),
        samples=len(cast(Sized, data.splits.augmented or data.splits.train)),
    )
    curves = Curves()
    callbacks = [resumable, curves, *watchers]
    if quiet and ranks.is_first() and values.trainer.enable_progress_bar is not False:
        callbacks.append(EpochBar())
    trainer = build_trainer(vars(values.trainer), run.path, callbacks, "metrics.csv", quiet)
    if not task.model.training:
        task.train()  # Lightning would leave dropout and BatchNorm off
    seed(values)
    with handled_by(resumable.note_signal):
        trainer.fit(task, data, ckpt_path=file or values.get("ckpt_path"), weights_only=True)
        _load_best(trainer, task)
        trained = Trained(trainer.global_step, resumable.seconds, ranks.count(), curves.scores)
        final = dump_checkpoint(trainer) | {"trained": vars(trained)}
        ranks.from_first(save_state, final, run.path / checkpoints.FINAL)
        if number := ranks.highest(resumable.signal)[0]:
            raise Interrupted(number, together=True)
    return trained


def _start_without_source(
    task: Task, values: Namespace, file: Path | str | None, folder: Path
) -> None:
    """Take from a checkpoint what a source gives beside its weights: priors, and a frozen body."""
    if file is None:
        raise ValueError(
            f"The run began with earlier weights of {values.pretrained}, which are no longer "
            f"shipped, and {folder} has no checkpoint to go on from. Choose another --out."
        )
    checkpoint = ranks.from_first(load_state, Path(file))
    spec = ModelSpec.in_checkpoint(checkpoint) or ModelSpec(None)
    if spec.architecture:
        architecture.set_priors(task.model, spec.architecture)
    if values.freeze_body and spec.task and spec.task.frozen:
        frozen.freeze(task.model, spec.task.frozen)
    elif values.freeze_body:  # format 1 tells only how many tensors its optimiser had
        groups = checkpoint["optimizer_states"][0]["param_groups"]
        transfer.freeze_leaving(task.model, sum(len(group["params"]) for group in groups))


def _load_best(trainer: Trainer, task: Task) -> None:
    best: Any = trainer.checkpoint_callback
    # Without a score, the path is that of the run which `ckpt_path` comes from.
    if getattr(best, "monitor", None) and best.best_model_score is not None:
        try:
            checkpoint = ranks.from_first(load_state, Path(best.best_model_path))
        except (FileNotFoundError, DamagedError) as error:
            warnings.warn(f"The last weights stand in for the best: {error}", stacklevel=1)
        else:
            end_with(trainer, task, checkpoint["state_dict"])
