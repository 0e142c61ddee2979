"""`zoo.load`."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from zoo.inference import KernelRegressor, restoring
from zoo.runtime.state import kept_generators
from zoo.saving import architecture, catalog, checkpoint, format, frozen
from zoo.saving.sources import locate
from zoo.saving.weights import load_weights, prefix_of
from zoo.serving.trained import TrainedModel, with_twin
from zoo.tasks import blueprint
from zoo.tasks.bare import Bare
from zoo.tasks.task import Task

Document = dict[str, Any] | None


def load(source: str | os.PathLike, model: nn.Module | None = None) -> Any:
    """A trained model in eval mode, on the CPU or where `model` is. It runs no code of the source.

    Args:
        source: A name from `list_models(pretrained=True)`, a model file, a Lightning checkpoint,
            a run folder, `hf://[TYPE/]OWNER/REPO[@REVISION][/FILE]` or
            `wandb://ENTITY/PROJECT/ARTIFACT[:ALIAS]`.
        model: A network of your own class, or a task of your own, to take the weights.

    Returns:
        A `TrainedModel`; or the `KernelRegressor`, if one was saved.
    """
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be an instance, as in model=Net(), and not {model!r}")
    document, weights = read(locate(source))
    try:
        with kept_generators():  # a network draws weights before it takes the saved ones
            loaded = _built(document, weights, model)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"Cannot load {source}: its description is not as this continuum-zoo writes it "
            f"({error!r}). Upgrade continuum-zoo, or save the model again."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {source}. {error}") from error
    if isinstance(loaded, TrainedModel):
        loaded.eval()
        if model is not None and (weight := next(model.parameters(), None)) is not None:
            loaded.to(weight.device)
        if source in catalog.names():
            loaded.card = catalog.card(str(source))
        if loaded.lost_transform:
            warnings.warn(
                f"{source} was trained on inputs that went through your transform "
                f"{loaded.lost_transform}, which a file cannot hold. It takes no raw input: give "
                "it batches from a datamodule with that transform.",
                stacklevel=2,
            )
    return loaded


def load_trained(source: str | os.PathLike, model: nn.Module | None = None) -> TrainedModel:
    """For those who cannot use a bare regressor."""
    if not isinstance(loaded := load(source, model), TrainedModel):
        raise ValueError(
            f"{source} holds a bare KernelRegressor, which knows nothing of its data. "
            "Use it from Python: zoo.load(source).predict(x)."
        )
    return loaded


def read(file: Path) -> tuple[Document, dict[str, Any]]:
    """By its content, whatever its name."""
    with file.open("rb") as stream:
        start = stream.read(64)
    if checkpoint.is_safetensors(start):
        return format.read(file)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{file} is a Git LFS pointer, and not the model. Run `git lfs pull`.")
    if len(start) < 9:
        raise ValueError(f"{file} is damaged: it is cut off after {len(start)} bytes")
    if not start.startswith(b"PK"):
        raise ValueError(f"{file} is neither a model file nor a checkpoint")
    saved = checkpoint.load(file)
    weights = checkpoint.weights_in(saved, str(file))
    try:
        checkpoint.require_version(saved)
    except ValueError as error:
        raise ValueError(f"Cannot load {file}. {error}") from None
    return saved.get("blueprint"), weights


def _built(document: Document, weights: dict[str, Any], model: nn.Module | None) -> Any:
    if document is None:
        return TrainedModel.of(_undescribed(weights, model))
    if document["task"] is None:
        described = document["architecture"]
        return _regressor(document, described and architecture.build(described, model))
    if isinstance(model, Task):
        blueprint.require_task(type(model), document["task"])
        architecture.build(document["architecture"], model.model)
        task, model.trained_on = model, document["data"]
        frozen.freeze(task.model, document["task"].get("frozen", {}))
    else:
        task = blueprint.build(document, model)
    if "twin" in document:
        task = with_twin(task, _regressor(document, task.model))
    if model is not None:
        _require_same(document["architecture"], model.model if isinstance(model, Task) else model)
    load_weights(task, blueprint.for_loss_of(task, weights))
    trained = TrainedModel._knowing(task, document["data"])
    trained.card = document.get("card", {})
    return trained


def _require_same(described: dict[str, Any], network: nn.Module) -> None:
    """The weights would fit a network with another activation, say, and predict something else."""
    changes = architecture.differences(described, network)
    if changes := [change for change in changes if not change.startswith("dropout ")]:
        raise ValueError(
            f"The given model is not the saved one: {'; '.join(changes)}. Leave it out. To start "
            "another network from its weights, use zoo.create_model(source, pretrained=True, ...)."
        )


def _regressor(document: dict[str, Any], network: nn.Module | None) -> KernelRegressor:
    return restoring.build(document["twin"], copy.deepcopy(network))


def _undescribed(weights: dict[str, Any], model: nn.Module | None) -> Task:
    """A `state_dict`, or the checkpoint of a LightningModule that is not one of our tasks."""
    if model is None:
        raise ValueError(
            "It holds weights, but does not say of which network. Build that, and pass it from "
            "Python: zoo.load(source, model=Net())."
        )
    if isinstance(model, Task):
        load_weights(model, blueprint.for_loss_of(model, weights))
        return model
    prefix = prefix_of(model, weights)
    inside = {name.removeprefix(prefix): value for name, value in weights.items()}
    load_weights(model, inside if len(inside) == len(weights) else weights)
    return Bare(model)
