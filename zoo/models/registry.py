"""Architectures by name."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from zoo.errors import suggest
from zoo.layers.gaussian import Gaussian
from zoo.layers.mup import BASE_WIDTH, ratios_between, set_ratios
from zoo.layers.stock import SEQUENTIAL, sequential
from zoo.runtime.documents import Document
from zoo.runtime.seeding import kept_generators

Model = TypeVar("Model", bound=type[nn.Module])

_MODELS: dict[str, type[nn.Module]] = {}


def register(name: str) -> Callable[[Model], Model]:
    """Each instance remembers its constructor's arguments, so that a file can build it again.

    One whose layers have the prior "mup" is scaled against itself at the base `width`, which is 1
    for the parameterization "mean-field".
    """

    def add(model: Model) -> Model:
        construct, signature = model.__init__, inspect.signature(model)

        @functools.wraps(construct)
        def remembering(self: nn.Module, *args: object, **kwargs: object) -> None:
            construct(self, *args, **kwargs)
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()  # a later release may have others
            vars(self)["_origin"] = name, copy.deepcopy(dict(given.arguments))
            priors = (layer.prior for layer in self.modules() if isinstance(layer, Gaussian))
            if "width" in given.arguments and any(p.parameterization == "mup" for p in priors):
                is_mean_field = given.arguments.get("parameterization") == "mean-field"
                _scale_for_mup(self, given.arguments["width"], 1 if is_mean_field else BASE_WIDTH)

        model.__init__ = remembering  # type: ignore[method-assign]
        _MODELS[name] = model
        return model

    return add


@torch.no_grad()
def _scale_for_mup(model: nn.Module, width: int, base: int) -> None:
    ratios = ratios_between(model, model if width == base else at_width(model, base))
    set_ratios(model, ratios)
    for path, own in ratios.items():
        model.get_parameter(path).mul_(own.shrink**0.5)


def at_width(model: nn.Module, width: int) -> nn.Module:
    """Build a registered model again at another width, with none of the caller's random numbers."""
    name, arguments = vars(model)["_origin"]
    with kept_generators(), torch.device("cpu"):
        return create_model(name, **arguments | {"width": width})


def origin_of(model: nn.Module) -> tuple[str, Document] | None:
    """The name and all the arguments that built it. A user's class, a subclass too, has none."""
    name, arguments = vars(model).get("_origin", (None, {}))
    kind = nn.Sequential if name == SEQUENTIAL else _MODELS.get(name)
    return (name, dict(arguments)) if type(model) is kind else None


def update_origin(model: nn.Module, **arguments: object) -> None:
    """Note the arguments that would build a registered model as it has become."""
    name, before = vars(model)["_origin"]
    vars(model)["_origin"] = name, before | copy.deepcopy(arguments)


def list_models() -> list[str]:
    """The names that `create_model` takes."""
    return sorted(_MODELS)


def create_model(name: str, **arguments: object) -> nn.Module:
    """A newly initialised model, for example `create_model("mlp", in_features=8, ...)`."""
    if name == SEQUENTIAL:  # a resampled network, in a file
        return sequential(**arguments)  # type: ignore[arg-type]
    if name not in _MODELS:
        raise ValueError(f"There is no model {name!r}. {suggest(name, _MODELS)}")
    return _MODELS[name](**arguments)
