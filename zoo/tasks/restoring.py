"""What a task adds to Lightning's checkpoint, and the task again from that alone."""

import os
import warnings
from typing import IO, TYPE_CHECKING, Any

import fsspec

from zoo.saving import architecture
from zoo.saving.checkpoint import VERSION, loads, require_version, weights_in
from zoo.saving.weights import load_weights
from zoo.tasks import blueprint

if TYPE_CHECKING:
    from zoo.tasks.task import Task


def entries(task: "Task") -> dict[str, Any]:
    described = {
        "architecture": architecture.describe(task.model),
        "task": blueprint.describe(task),
        # Not the data of a later test, whose statistics may differ.
        "data": task.trained_on or task._described_data(),
    }
    return {"zoo_version": VERSION, "blueprint": described}


def task_from(
    source: str | os.PathLike | IO[bytes],
    cls: type["Task"],
    strict: bool,
    arguments: dict[str, Any],
) -> Any:
    if isinstance(source, str | os.PathLike):
        with fsspec.open(name := os.fspath(source), expand=False) as stream:
            saved = loads(stream.read(), name)
    else:
        saved = loads(source.read(), name := "The checkpoint")
    state = weights_in(saved, name)
    require_version(saved)
    arguments = {**saved.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}), **arguments}
    if "blueprint" in saved:
        task: Any = blueprint.build(saved["blueprint"], cls=cls, **arguments)
    elif "model" in arguments:
        task = cls(**arguments)
    else:
        raise ValueError(f"{name} does not describe its network: pass model=Net()")
    task.on_load_checkpoint(saved)
    state = state if arguments.get("loss") else blueprint.for_loss_of(task, state)
    if left_out := load_weights(task, state, strict):
        warnings.warn(f"Some weights were not loaded:{left_out}", stacklevel=3)
    return task
