"""Fits a model to its data: the view, and the sizes that no recipe repeats."""

import inspect
from typing import cast

from torch import nn

from zoo.data.base import DataModule
from zoo.data.functions.module import FunctionData
from zoo.data.preparation import View
from zoo.layers.functions.bases import modes_held
from zoo.runtime.documents import Keywords
from zoo.task_models.base import transform_of

LINKED = frozenset(
    {
        *("in_features", "in_channels", "input_shape", "dim", "domain"),
        *("out_features", "out_channels", "num_classes", "out_domain"),
    }
)
"""A model's constructor is given each of these that it asks for, unless the recipe sets it."""

TASK_LINKED = frozenset(
    {
        *("num_classes", "class_names", "class_weights", "history", "view"),
        *("mean_over", "error", "forcing_channels", "weight_scale"),
        *("duration_channels", "nrmse", "paired_share"),
        *("input_mean", "input_std", "target_mean", "target_std"),
    }
)
"""Likewise for a task. In a saved recipe their defaults would hide the data's values."""


def link(model: type[nn.Module] | nn.Module, arguments: Keywords, data: DataModule) -> nn.Module:
    """Build the model if it is a class, and have the data serve what it takes."""
    view = getattr(model, "view", None)
    data.serve(cast(View, view) if isinstance(view, str) else data.view)
    if isinstance(model, type):
        model = model(**sized(model, arguments, data))
    data.suit(model)
    if data.view == "points" and (transform := transform_of(model)) is not None:
        data.serve(data.view, transform)
    return model


def sized(model: type[nn.Module], arguments: Keywords, data: DataModule) -> Keywords:
    """The arguments, with those of the data's sizes that the class asks for."""
    description = data.description
    sizes = {"num_classes": description.sizes.get("out_features"), **description.sizes}
    asked = inspect.signature(model).parameters
    for name in LINKED.intersection(asked).difference(arguments):
        if sizes.get(name) is not None:
            arguments = {**arguments, name: sizes[name]}
        elif asked[name].default is inspect.Parameter.empty:
            raise ValueError(
                f"{model.__name__} needs {name}, which {type(data).__name__} does not give in "
                f"its {data.view!r} view. Choose another model, or set model.{name}."
            )
    return with_fitting_modes(model, arguments, data)


def with_fitting_modes(model: type[nn.Module], arguments: Keywords, data: DataModule) -> Keywords:
    """The arguments with the class's `default_modes`, or as many as the training points hold.

    Training cannot see what a finer mode does between the points, so it would spoil the answers at
    any other resolution.
    """
    most = getattr(model, "default_modes", None)
    if most is None or arguments.get("modes") is not None:
        return arguments
    if not isinstance(data, FunctionData) or data.resolutions is None:
        return arguments | {"modes": most}
    basis = arguments.get("basis", "cosine")
    bases = basis, arguments.get("out_basis") or basis
    modes, out_modes = (
        _simplest([min(most, modes_held(name, count)) for count in counts])
        for name, counts in zip(bases, data.resolutions, strict=True)
    )
    takes_both = "out_modes" in inspect.signature(model).parameters
    if takes_both and arguments.get("out_modes") is None and out_modes != modes:
        arguments = arguments | {"out_modes": out_modes}
    return arguments | {"modes": modes}


def _simplest(counts: list[int]) -> int | tuple[int, ...]:
    return counts[0] if len(set(counts)) == 1 else tuple(counts)
