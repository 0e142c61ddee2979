"""`zoo.create_model`."""

from typing import Any

from torch import nn

from zoo import models
from zoo.errors import suggest
from zoo.pretrained import catalog
from zoo.tasks.saving.architecture import arguments_of


def create_model(name: str, pretrained: bool = False, **overrides: Any) -> nn.Module:
    """A bare network, which takes batches in its view. `zoo.load` gives one that takes raw input.

    Args:
        name: From `list_models()`, such as "mlp", whose sizes are then required; or from
            `list_models(pretrained=True)`, such as "cifar10/convnet", which has its own.
        pretrained: With the trained weights, in eval mode. Otherwise they are newly drawn.
        overrides: Arguments of the architecture's class.
    """
    if not isinstance(pretrained, bool):
        raise TypeError(f"pretrained must be True or False. zoo.load({pretrained!r}) reads a file.")
    if name not in catalog.names():
        if pretrained:
            raise ValueError(catalog.unknown(name))
        if name not in models.list_models():
            hint = suggest(name, models.list_models() + catalog.names())
            raise ValueError(f"There is no model {name!r}. {hint}")
        return models.create_model(name, **overrides)
    if not pretrained:
        architecture = catalog.described(name)["architecture"]
        return models.create_model(architecture["name"], **arguments_of(architecture) | overrides)
    if overrides:
        raise ValueError(f"A pretrained model takes no {next(iter(overrides))}")
    from zoo.pretrained.loading import load_trained

    return load_trained(name).model
