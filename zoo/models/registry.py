"""Architectures by name."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from zoo.errors import suggest
from zoo.runtime.documents import Document

Model = TypeVar("Model", bound=type[nn.Module])

_MODELS: dict[str, type[nn.Module]] = {}


def register(name: str) -> Callable[[Model], Model]:
    """Each instance remembers its constructor's arguments, so that a file can build it again."""

    def add(model: Model) -> Model:
        construct, signature = model.__init__, inspect.signature(model)

        @functools.wraps(construct)
        def remembering(self: nn.Module, *args: object, **kwargs: object) -> None:
            construct(self, *args, **kwargs)
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()  # a later release may have others
            vars(self)["_origin"] = name, copy.deepcopy(dict(given.arguments))

        model.__init__ = remembering  # type: ignore[method-assign]
        _MODELS[name] = model
        return model

    return add


def origin_of(model: nn.Module) -> tuple[str, Document] | None:
    """The name and all the arguments that built it. A user's class, a subclass too, has none."""
    name, arguments = vars(model).get("_origin", (None, {}))
    return (name, dict(arguments)) if type(model) is _MODELS.get(name) else None


def list_models() -> list[str]:
    """The names that `create_model` takes."""
    return sorted(_MODELS)


def create_model(name: str, **arguments: object) -> nn.Module:
    """A newly initialised model, for example `create_model("mlp", in_features=8, ...)`."""
    if name not in _MODELS:
        raise ValueError(f"There is no model {name!r}. {suggest(name, _MODELS)}")
    return _MODELS[name](**arguments)
