"""`zoo.create_model` and `zoo.from_recipe`."""

import os
import secrets

from torch import nn

from zoo.data.base import DataModule
from zoo.errors import suggest
from zoo.models import registry
from zoo.recipes import load_recipe
from zoo.runtime.seeding import kept_generators
from zoo.runtime.state import kept_import_path
from zoo.saving import catalog
from zoo.saving.architecture import arguments_of
from zoo.saving.frozen import thawed
from zoo.saving.spec import ArchitectureSpec
from zoo.serving import tuning
from zoo.serving.loading import load_trained
from zoo.tasks.task import Task
from zoo.training.assembly import assemble
from zoo.training.config import RunConfig


def create_model(
    name: str, pretrained: bool = False, freeze_body: bool = False, **overrides: object
) -> nn.Module:
    """Build a bare network, which takes batches in its view.

    For a model that takes raw input, use `zoo.load`.

    Args:
        name: From `list_models()`, such as "mlp", whose sizes are then required; or from
            `list_models(pretrained=True)`, such as "cifar10/convnet", which has its own.
        pretrained: With the trained weights, in eval mode. Otherwise they are newly drawn. `name`
            may then be any source of `zoo.load`.
        freeze_body: Train only the head, and a first layer that has changed.
        overrides: Arguments of the architecture's class. With these or `freeze_body`, a
            pretrained network comes in training mode, with new layers where the sizes differ.

    Example:
        `zoo.create_model("cifar10/convnet", pretrained=True, out_features=3)` has a new head.
    """
    if not isinstance(pretrained, bool):
        raise TypeError(f"pretrained must be True or False. zoo.load({pretrained!r}) reads a file.")
    if pretrained and name in registry.list_models():
        raise ValueError(catalog.unknown(name))
    if pretrained and (overrides or freeze_body):
        return tuning.adapted(name, freeze_body, overrides)
    if pretrained:
        return thawed(load_trained(name).model)
    if freeze_body:
        raise ValueError("freeze_body would keep random weights: it needs pretrained=True")
    if name not in catalog.names():
        if name not in registry.list_models():
            hint = suggest(name, registry.list_models() + catalog.names())
            raise ValueError(f"There is no model {name!r}. {hint}")
        return registry.create_model(name, **overrides)
    spec = ArchitectureSpec.from_document(catalog.described(name)["architecture"])
    return registry.create_model(str(spec.name), **arguments_of(spec) | overrides)


def from_recipe(recipe: str | os.PathLike, **overrides: object) -> tuple[Task, DataModule]:
    """Build a recipe's task and data, for a Trainer of your own.

    The data is read, since the model's sizes come from it. The recipe's seed draws the weights and
    the random numbers of training, and your own generators are left as they were.

    Args:
        recipe: A shipped recipe's name, such as "digits/convnet", or a YAML file.
        overrides: Sections, as in `model={"width": 64}`, or dotted keys. With `pretrained=SOURCE`
            the network starts from any source of `zoo.load`, and `freeze_body=True` then trains
            only its head and a first layer that has changed.

    Returns:
        The LightningModule and the LightningDataModule, as `Trainer.fit` takes them.
    """
    for key in overrides:
        if key.partition(".")[0] in ("trainer", "twin", "predictors"):
            raise ValueError(
                f"{key!r} would have no effect: from_recipe builds only the task and the data. "
                "Give it to your own Trainer, or to zoo.compare."
            )
    with kept_import_path():
        settings = RunConfig(tuning.with_source(load_recipe(recipe).overridden(overrides)))
        seed = settings.values.seed_everything
        seed = secrets.randbits(28) if seed is True else seed
        if seed is False:
            return assemble(settings.recipe, settings.instantiated())
        with kept_generators(seed):
            task, data = assemble(settings.recipe, settings.instantiated())
            data.fix_training_seed()
        return task, data
