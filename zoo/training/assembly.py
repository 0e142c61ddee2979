"""Builds the task and the datamodule that a recipe describes."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from pytorch_lightning import LightningModule, seed_everything
from torch import nn

from zoo.data.base import DataModule
from zoo.data.namespaces import native
from zoo.recipes import Recipe
from zoo.runtime.documents import Document, Keywords
from zoo.runtime.seeding import kept_generators
from zoo.task_models.base import evaluating
from zoo.tasks.fitted_layers import fit_to_data
from zoo.tasks.hooks import hooked, task_arguments
from zoo.tasks.own_training import hand_over
from zoo.tasks.task import TASKS, Task
from zoo.training.data_sets import is_ours
from zoo.training.given import as_datamodule
from zoo.training.linking import link, sized
from zoo.training.outputs import follow_link, settle_task
from zoo.training.schema import class_of

Start = Callable[[Task, Document, DataModule, bool], None]
"""Gives a task's network its weights: (task, the network's arguments, data, freeze_body)."""


@dataclass(frozen=True)
class FineTuning(Recipe):
    """A recipe whose key `pretrained` has been read, which takes a layer above this one."""

    start: Start | None = None
    """None where a checkpoint has the weights, and the source may be another network by now."""
    digest: str = ""
    """Of the source's weights, so that a run is not continued with other ones."""
    checkpoint: Path | None = None
    """The source's file, if that is a checkpoint, which knows the data that it was trained on."""
    trained_by: str | None = None
    """The shipped recipe that the card of a model file names."""


def seed(values: Namespace) -> None:
    if values.seed_everything is True:  # Lightning would take 0, or the last seed of this process
        values.seed_everything = secrets.randbits(28)
    if values.seed_everything is not False:
        seed_everything(values.seed_everything, workers=True, verbose=False)


def assemble(
    recipe: Recipe,
    values: Namespace,
    model: nn.Module | None = None,
    data: DataModule | None = None,
) -> tuple[Task, DataModule]:
    """`model` and `data` stand in for the recipe's. The model may be a whole task."""
    data = data or build_data(recipe, values)
    network = _required_class(recipe, "model") if model is None else model
    if values.pretrained and model is not None:
        raise ValueError(
            "pretrained is for a recipe's own model. Give yours its weights first, by "
            "zoo.create_model(source, pretrained=True, ...) or zoo.load(source, model=yours)."
        )
    if values.freeze_body and not values.pretrained:
        raise ValueError("freeze_body would keep random weights: name a source as pretrained")
    if isinstance(model, Task):
        task = _given_task(recipe, model, data)
    else:
        model = native(link(network, _arguments(values, "model"), data))
        task, data = _new_task(recipe, values, model, data)
        hand_over(task)
    if values.pretrained:
        if not isinstance(recipe, FineTuning):
            raise ValueError(f"This command cannot start from pretrained={values.pretrained!r}")
        if recipe.start:
            arguments = sized(type(task.model), _arguments(values, "model"), data)
            recipe.start(task, arguments, data, values.freeze_body)
    fit_to_data(task, data)
    _require_fit(task, hooked(data, task))
    if not (isinstance(model, Task) or values.pretrained):
        follow_link(task, hooked(data, task), recipe.config["task"].keys())
    return task, data


def _new_task(
    recipe: Recipe, values: Namespace, model: nn.Module, data: DataModule
) -> tuple[Task, DataModule]:
    cls, given = class_of(recipe, "task"), _arguments(values, "task")
    if is_ours(cls) and not given.get("single_output"):
        data, single_output = settle_task(model, given.get("loss"), data)
        given |= {"single_output": single_output} if single_output else {}
    cls = TASKS[data.description.task] if cls is Task else cls
    if cls in TASKS.values():
        _require_task(cls, data)
    arguments = task_arguments(data, model if isinstance(model, LightningModule) else None)
    from_data = {k: value for k, value in arguments.items() if k not in recipe.config["task"]}
    task = cls(model, **given | from_data)
    task.adopt({})  # a null in the recipe is a choice too
    return task, data


def _given_task(recipe: Recipe, task: Task, data: DataModule) -> Task:
    if keys := [key for key in recipe.overrides if key.partition(".")[0] == "task"]:
        raise ValueError(
            f"{keys[0]} does not apply to your own task. Give it to {type(task).__name__}(...)."
        )
    _require_task(type(task), data)
    link(task.model, {}, data)
    is_regression = type(task) is TASKS["regression"]
    if is_regression and "loss" in task.objects():
        _, output = settle_task(task.model, task.loss, data)
        if output:
            raise ValueError(
                f"The loss trains a {output} of two classes, which Regression cannot score. Use "
                f"Classification(model, single_output={output!r}, loss=...), with integer labels."
            )
    task.meet(data, "fit")
    return task


def _require_task(cls: type[Task], data: DataModule) -> None:
    if cls.data_task not in (None, kind := data.description.task):
        raise ValueError(f"The data is for {kind}, and the task is {cls.__name__}")


def build_data(recipe: Recipe, values: Namespace) -> DataModule:
    return as_datamodule(_required_class(recipe, "data")(**_arguments(values, "data")))


def _required_class(recipe: Recipe, section: str) -> Any:
    if (cls := class_of(recipe, section)) is None:
        raise ValueError(f"The recipe names no {section}: set {section}.class_path")
    return cls


def _arguments(values: Namespace, section: str) -> Keywords:
    return {k: value for k, value in vars(values[section]).items() if k != "class_path"}


def _require_fit(task: Task, data: DataModule) -> None:
    """Run one batch, so that a wrong shape stops here with its cause."""
    with kept_generators(), torch.no_grad(), evaluating(task):
        batch = next(iter(data.loader(data.splits.train)))
        try:
            task.predict(batch)
        except (RuntimeError, TypeError, IndexError) as error:
            shape = data.description.sizes.get("input_shape")
            raise ValueError(
                f"{type(task.model).__name__} cannot take the data's {data.view!r} view"
                f"{f', of shape {list(shape)}' if shape else ''}: {error}. "
                "Change the model's sizes or dtype, or set data.view."
            ) from None
