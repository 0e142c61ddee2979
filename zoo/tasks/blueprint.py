"""All that builds a task again, but for its weights, and what it knows of its training data."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from zoo.data.base import DataModule
from zoo.saving import architecture, frozen, losses
from zoo.saving.values import name_of, plain
from zoo.saving.weights import state_of
from zoo.tasks.hooks import hooks_of
from zoo.tasks.ignoring import ignore_index_of

if TYPE_CHECKING:
    from zoo.tasks.task import Task

TASKS: dict[str, type["Task"]] = {}
"""Our own, by the name that a file has for each."""

_PREDICTING = ("forward", "predict", "network", "rollout", "_step", "_standardised")


def describe(task: "Task") -> dict[str, Any]:
    """`own_class` names a user's subclass that predicts otherwise than ours, which is needed."""
    cls = type(task)
    ours = next((base for base in cls.__mro__ if base in TASKS.values()), None)
    is_same = all(getattr(cls, name, None) is getattr(ours, name, None) for name in _PREDICTING)
    return {
        "name": task.saved_as,
        "own_class": None if is_same else name_of(cls),
        "arguments": plain(task.arguments()),
        "objects": task.objects(),
        "loss": losses.describe(task.loss) if "loss" in task.objects() else None,
        "raw_units": task.raw_units,
        "lr": task._lr,
        "frozen": frozen.describe(task.model),
        "ignore_index": ignore_index_of(task.loss),
    }


def describe_data(data: Any, task: Any = None) -> dict[str, Any]:
    """Plain loaders, and a datamodule that is not ours, tell nothing."""
    if not isinstance(data, DataModule):
        return {"preparation": None, "class_names": [], "target_name": "target", "transform": None}
    # Without the user's transform or hook, raw input would be prepared wrongly.
    transforms = [] if data.transform is None else [name_of(data.transform)]
    lost = next(iter(transforms + hooks_of(data) + hooks_of(task)), None)
    preparation = None if lost else data.preparation()
    return plain(
        {
            "preparation": preparation and preparation.state(),
            "class_names": data.description.class_names,
            "target_name": data.description.target_name,
            "transform": lost,
        }
    )


def build(
    blueprint: Mapping[str, Any],
    model: nn.Module | None = None,
    cls: type["Task"] | None = None,
    **overrides: Any,
) -> "Task":
    """With random weights. `model` and `cls` stand in for the described ones."""
    saved = blueprint["task"]
    if cls is None or cls in TASKS.values():
        if own := saved["own_class"]:
            raise ValueError(
                f"Its task is a {own}, which predicts in a way of its own, and a file holds no "
                f"code. Pass one from Python: zoo.load(source, model={own}(network))."
            )
        if saved["name"] not in TASKS:
            raise ValueError(f"Its task is {saved['name']!r}. Upgrade continuum-zoo to load it.")
    cls = cls or TASKS[saved["name"]]
    require_task(cls, saved)
    asked = inspect.signature(cls).parameters
    kinds = {parameter.kind for parameter in asked.values()}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    arguments = {k: value for k, value in saved["arguments"].items() if takes_any or k in asked}
    takes_model = "model" in asked or inspect.Parameter.VAR_POSITIONAL in kinds
    if model is not None or takes_model:  # a subclass may build its own
        arguments["model"] = architecture.build(blueprint["architecture"], model)
    if "loss" in saved["objects"] and "loss" not in overrides:
        if saved.get("loss") and cls in TASKS.values():  # a subclass may give its own
            arguments["loss"] = losses.build(saved["loss"])
        else:
            arguments.pop("class_weights", None)
    task = cls(**arguments | overrides)
    task.lacking = [name for name in saved["objects"] if name not in [*task.objects(), *overrides]]
    task.needs_loss = "loss" in task.lacking and "loss" in saved
    task.trained_on, task.raw_units = blueprint["data"], saved.get("raw_units", False)
    if task._lr is None and not {"optimizer", "schedule"}.intersection(overrides):
        task.lr = saved.get("lr")
    if "loss" in task.lacking and saved.get("ignore_index") is not None:
        task.loss.ignore_index = saved["ignore_index"]  # type: ignore[union-attr]  # for the scores
    frozen.freeze(task.model, saved.get("frozen", {}))
    return task


def require_task(cls: type["Task"], saved: Mapping[str, Any]) -> None:
    if cls.saved_as != saved["name"]:
        raise ValueError(f"It was saved for the task {saved['name']!r}, not for a {cls.__name__}")


def for_loss_of(task: "Task", state: Mapping[str, Any]) -> dict[str, Any]:
    """The weights, with the task's own loss's: no prediction depends on those."""
    return {name: value for name, value in state.items() if not name.startswith("loss.")} | {
        name: value for name, value in state_of(task).items() if name.startswith("loss.")
    }
