"""`zoo.load`."""

import copy
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn

from zoo.internals.module_state import uncompiled
from zoo.runtime.seeding import kept_generators
from zoo.saving import architecture, catalog, checkpoint, format, frozen
from zoo.saving.sources import locate
from zoo.saving.spec import ModelSpec
from zoo.saving.weights import load_weights, prefix_of
from zoo.serving.trained import TrainedModel
from zoo.serving.twin import with_twin
from zoo.task_models import TaskModel, restored

# A network of one of our tasks loads without Lightning and the kernels, which take seconds.
if TYPE_CHECKING:
    from zoo.inference.restoring import Estimator
    from zoo.tasks import Task


def load(source: str | os.PathLike, model: nn.Module | None = None) -> "TrainedModel | Estimator":
    """Load a saved model, without running any code of the source.

    Args:
        source: A name from `list_models(pretrained=True)`, a model file, a Lightning checkpoint,
            a run folder, `hf://[TYPE/]OWNER/REPO[@REVISION][/FILE]` or
            `wandb://ENTITY/PROJECT/ARTIFACT[:ALIAS]`.
        model: A network of your own class, or a task of your own, to take the weights.

    Returns:
        A `TrainedModel` in eval mode, on the CPU or where `model` is. If a bare `KernelRegressor`
        or `KernelClassifier` was saved, it is that estimator.

    Example:
        `zoo.load("cifar10/convnet").predict("cat.jpg")` gives a table with the label.
    """
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be an instance, as in model=Net(), and not {model!r}")
    spec, weights = read(locate(source))
    with _loading(source), kept_generators():  # a network draws weights before it takes the saved
        loaded = _built(spec, weights, model)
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
            f"{source} holds a bare {type(loaded).__name__}, which knows nothing of its data. "
            "Use it from Python: zoo.load(source).predict(x)."
        )
    return loaded


@contextmanager
def _loading(source: str | os.PathLike) -> Iterator[None]:
    """Name the source in each complaint about its description."""
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"Cannot load {source}: its description is not as this continuum-zoo writes it "
            f"({error!r}). Upgrade continuum-zoo, or save the model again."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {source}. {error}") from error


def read(file: Path) -> tuple[ModelSpec | None, dict[str, Tensor]]:
    """Return the spec, if any, and the weights of a model file or a checkpoint of any name."""
    with file.open("rb") as stream:
        start = stream.read(64)
    if checkpoint.is_safetensors(start):
        document, weights = format.read(file)
        with _loading(file):
            return None if document is None else ModelSpec.from_document(document), weights
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{file} is a Git LFS pointer, and not the model. Run `git lfs pull`.")
    if len(start) < 9:
        raise ValueError(f"{file} is damaged: it is cut off after {len(start)} bytes")
    if not start.startswith(b"PK"):
        raise ValueError(f"{file} is neither a model file nor a checkpoint")
    saved = checkpoint.load_state(file)
    weights = checkpoint.weights_in(saved, str(file))
    with _loading(file):
        checkpoint.require_version(saved)
        return ModelSpec.in_checkpoint(saved), weights


def _built(
    spec: ModelSpec | None, weights: dict[str, Tensor], model: nn.Module | None
) -> "TrainedModel | Estimator":
    if spec is None:
        return TrainedModel.of(_undescribed(weights, model))
    if spec.task is None and spec.twin is not None:
        from zoo.saving.twins import build_estimator

        return build_estimator(spec, model)
    is_task = isinstance(model, TaskModel)
    task = (None if is_task else restored(spec, model)) or _whole_task(spec, model)
    if model is not None:
        _require_same(spec, task.model)
    if spec.twin is not None:
        from zoo.inference import restoring

        task = with_twin(task, restoring.build(spec.twin, copy.deepcopy(task.model)))
    load_weights(task, task.with_own_loss(weights))
    trained = TrainedModel.from_data(task, spec.data)
    trained.card = spec.card or {}
    return trained


def _whole_task(spec: ModelSpec, model: nn.Module | None) -> TaskModel:
    """A task that the user has given or defined."""
    from zoo.tasks import Task

    if not isinstance(model, Task):
        return Task.from_spec(spec, model)
    saved = model.require_saved_as(spec.task)
    architecture.build(spec.architecture, model.model)
    model.trained_on = spec.data
    frozen.freeze(model.model, saved.frozen)
    return model


def _require_same(spec: ModelSpec, network: nn.Module) -> None:
    """The weights would fit a network with another activation, say, and predict something else."""
    changes = architecture.differences(spec.architecture, network)
    if changes := [change for change in changes if not change.startswith("dropout ")]:
        raise ValueError(
            f"The given model is not the saved one: {'; '.join(changes)}. Leave it out. To start "
            "another network from its weights, use zoo.create_model(source, pretrained=True, ...)."
        )


def _undescribed(weights: dict[str, Tensor], model: nn.Module | None) -> "Task":
    """A `state_dict`, or the checkpoint of a LightningModule that is not one of our tasks."""
    from zoo.tasks.task import Bare, Task

    if model is None:
        raise ValueError(
            "It holds weights, but does not say of which network. Build that, and pass it from "
            "Python: zoo.load(source, model=Net())."
        )
    if isinstance(model, Task):
        load_weights(model, model.with_own_loss(weights))
        return model
    prefix = prefix_of(model, weights)
    inside = {uncompiled(name).removeprefix(prefix): value for name, value in weights.items()}
    load_weights(model, inside if len(inside) == len(weights) else weights)
    return Bare(model)
