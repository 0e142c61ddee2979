"""`zoo export --width`: finds a model's samples, resamples it, and says what that has cost."""

import argparse
from dataclasses import replace

import torch

from zoo.cli.stages import saved_recipe
from zoo.data.base import DataModule
from zoo.errors import require_positive
from zoo.layers.reading import read_perceptron
from zoo.recipes import Recipe, load_recipe
from zoo.resampling import STEPS
from zoo.runtime.state import kept_import_path
from zoo.saving import catalog
from zoo.saving.sources import locate
from zoo.serving.resampling import (
    inputs_of,
    require_network,
    resample,
    resampled_model,
    served,
    statement,
)
from zoo.serving.trained import TrainedModel
from zoo.tasks.stand_ins import score_of
from zoo.training.assembly import build_data
from zoo.training.config import RunConfig

_MEND = "Name inputs by --samples PATH ..., or pass --samples alone to do without."


def narrowed(wide: TrainedModel, arguments: argparse.Namespace) -> TrainedModel:
    require_positive(width=arguments.width)
    if arguments.out.expanduser().resolve() == locate(arguments.source).resolve():
        raise ValueError(f"{arguments.out} is the wide model itself. Name another file.")
    require_network(wide)
    read_perceptron(wide.model)  # a refusal need not wait for the data
    wide.to("cuda" if torch.cuda.is_available() else "cpu")
    steps = STEPS if arguments.steps is None else arguments.steps
    if arguments.samples is not None:
        narrow = resample(wide, arguments.width, arguments.samples or None, steps=steps)
        print(statement(narrow.card["resampling"]))
        return narrow
    with kept_import_path():
        data = _training_data(wide, arguments.source, bool(arguments.trust_code))
        narrow = resampled_model(wide, arguments.width, inputs_of(wide.task, data), steps)
        print(statement(narrow.card["resampling"]))
        if data.splits.val:
            spec, loader = wide.task.metric_spec, data.loader(data.splits.val)
            before, after = (spec.format(score_of(own.task, loader)) for own in (wide, narrow))
            print(f"The validation {spec.label} goes from {before} to {after}.")
    return narrow


def _training_data(model: TrainedModel, source: str, trust_code: bool) -> DataModule:
    config = RunConfig(replace(_recipe_of(model, source), trust_code=trust_code))
    try:
        data = served(build_data(config.recipe, config.instantiated()), model.task)
        _ = data.splits
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read the data of {source}: {error} {_MEND}") from error
    return data


def _recipe_of(model: TrainedModel, source: str) -> Recipe:
    if source in catalog.names():
        return load_recipe(model.card["recipe"])
    file = locate(source)
    folder = file.parent.parent if file.parent.name == "checkpoints" else file.parent
    if file.suffix != ".ckpt" or not (folder / "config.yaml").is_file():
        raise ValueError(f"{source} is not a run, so its training data is not known. {_MEND}")
    return saved_recipe(folder, "validate")
