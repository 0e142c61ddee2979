"""A trained network or a fitted twin, with all that it needs to predict from raw input."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.data.preparation import Preparation
from zoo.inference import KernelRegressor, restoring
from zoo.kernels.inspecting import unwrapped
from zoo.saving import architecture, format
from zoo.saving.weights import state_of
from zoo.serving import predicting
from zoo.serving.twin import Twin
from zoo.tasks import KernelBaseline, blueprint
from zoo.tasks.bare import Bare
from zoo.tasks.scored import evaluating
from zoo.tasks.task import Task

_LARGEST_TWIN = 10**9  # bytes; all of CIFAR-10 is 0.6 GB


class Output(NamedTuple):
    mean: Tensor
    """As `Task.predict` gives it: logits, or values in the data's own units."""
    std: Tensor | None
    """A twin's deviation, of the same shape and in the same units. A network has none."""


@dataclass
class _Known:
    """What a model knows of its training data."""

    preparation: Preparation | None
    class_names: tuple[str, ...]
    target_name: str
    lost_transform: str | None = None
    card: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, task: Task, data: Mapping[str, Any]) -> Self:
        preparation = data["preparation"] and Preparation.from_state(data["preparation"])
        names = data["class_names"] or getattr(task, "class_names", ())
        return cls(preparation, tuple(names), data["target_name"], data["transform"])


class TrainedModel(nn.Module):
    """What `zoo.load` gives. Called on a batch of inputs, it gives what its task does.

    Once a Trainer fits its `task` again, it has the new data's preparation and names, and no card.

    Attributes:
        task: The LightningModule.
    """

    def __init__(
        self,
        task: Task,
        preparation: Preparation | None,
        class_names: Sequence[str] = (),
        target_name: str = "target",
    ) -> None:
        super().__init__()
        self.task, self._trained_on = task, task.trained_on
        self._last_known = _Known(preparation, tuple(class_names), target_name)
        self.training = False  # not by `eval()`: the task may be in the midst of training

    @classmethod
    def of(cls, task: Task | KernelBaseline, data: DataModule | None = None) -> Self:
        """`data` is what it was trained on: by default, what a Trainer last fitted it to."""
        known = task.trained_on if data is None else None
        if isinstance(task, KernelBaseline):
            task = with_twin(task.task, task.predictor.regressor(task.kind))
        return cls._knowing(task, known or blueprint.describe_data(data))

    @classmethod
    def _knowing(cls, task: Task, data: Mapping[str, Any]) -> Self:
        trained = cls(task, None)
        trained._last_known = _Known.of(task, data)
        return trained

    @property
    def _known(self) -> _Known:
        if (data := self.task.trained_on) is not self._trained_on and data is not None:
            self._trained_on, self._last_known = data, _Known.of(self.task, data)
        return self._last_known

    @property
    def preparation(self) -> Preparation | None:
        """The way from raw input to the model's view, if that is known."""
        return self._known.preparation

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each output of a classifier."""
        return self._known.class_names

    @property
    def target_name(self) -> str:
        return self._known.target_name

    @property
    def lost_transform(self) -> str | None:
        """The name of the user's transform that its inputs went through, which no file holds."""
        return self._known.lost_transform

    @property
    def card(self) -> dict[str, Any]:
        """Where it comes from and what it scored, as plain values."""
        return self._known.card

    @card.setter
    def card(self, card: dict[str, Any]) -> None:
        self._known.card = card

    @property
    def model(self) -> nn.Module:
        """The bare network, or the twin in its place."""
        return self.task.model

    @property
    def is_twin(self) -> bool:
        return isinstance(self.model, Twin)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with nullcontext() if self.training else evaluating(self.task):
            return self.task(*args, **kwargs)

    @torch.no_grad()
    def outputs(self, batch: Any) -> Output:
        """For a batch as `Task.predict` takes it, on any device: in eval mode, and to the CPU."""
        batch = tree_map(self._placed, batch)
        deviations: Any = self.model.deviations() if isinstance(self.model, Twin) else nullcontext()
        with evaluating(self.task), deviations as stds:
            mean = self.task.predict(batch)
        return Output(mean.cpu(), self.task.deviation(stds, batch).cpu() if stds else None)

    def predict(self, raw: Any, **options: Any) -> Any:
        """From files or from data in memory, prepared as the training data was."""
        return predicting.predict(self, raw, **options)

    def export(self, path: str | os.PathLike, layout: str | None = None) -> dict[str, Any]:
        """As a graph with free sizes, which runs without this package. It is checked first.

        Args:
            path: Ends in `.onnx`, or in `.pt2` for `torch.export.load`.
            layout: How an operator's graph takes a function: "grid", "weighted-grid" or
                "scattered". By default as it was trained.

        Returns:
            The file's metadata, and the `difference` from PyTorch as a share of its largest output.
        """
        from zoo.serving.exporting import export

        return export(self, path, layout)

    def save(self, path: str | os.PathLike) -> None:
        """As one file, which `zoo.load` reads."""
        document = {
            "task": blueprint.describe(self.task),
            "data": {
                "preparation": self.preparation and self.preparation.state(),
                "class_names": self.class_names,
                "target_name": self.target_name,
                "transform": self.lost_transform,
            },
            "card": self.card,
        }
        if isinstance(self.model, Twin):
            document |= _describe_twin(self.model.regressor)
        else:
            document["architecture"] = architecture.describe(self.model)
        format.write(Path(path).expanduser(), document, state_of(self.task))

    def _placed(self, value: Any) -> Any:
        """On the weights' device, and in float64 for weights that are."""
        weight = next(self.task.parameters(), next(self.task.buffers(), None))
        if hasattr(value, "edge_attrs"):  # PyG's, which changes in place
            return copy.copy(value).apply(self._placed)
        if not isinstance(value, Tensor) or weight is None:
            return value
        is_wide = not self.is_twin and weight.dtype == torch.float64 and value.is_floating_point()
        return value.to(weight.device, weight.dtype if is_wide else value.dtype)


def with_twin(task: Task, regressor: KernelRegressor) -> Task:
    """A copy of the task, whose network is the twin."""
    twin = copy.copy(task)
    twin._modules, twin._buffers = dict(task._modules), dict(task._buffers)
    twin.model, twin.raw_units = Twin(regressor, task.model), False
    return twin


def save(
    model: nn.Module | KernelRegressor, path: str | os.PathLike, data: DataModule | None = None
) -> None:
    """Write a model file, which `zoo.load` reads.

    Args:
        model: A task, a solved `KernelBaseline`, a fitted `KernelRegressor`, what `zoo.load` gave,
            or a bare network.
        path: By custom it ends in `.safetensors`.
        data: The datamodule that a task was trained on, from which the file takes the preparation
            of raw input and the class names. By default the one that a Trainer last fitted it to.
    """
    if not isinstance(model, nn.Module | KernelRegressor):
        raise TypeError(f"zoo.save takes a model and then a path, not a {type(model).__name__}")
    if isinstance(model, nn.Module):
        model = unwrapped(model)
    if data is not None and not isinstance(model, Task | KernelBaseline):
        raise ValueError(f"data goes with a task, and not with a {type(model).__name__}")
    if isinstance(model, KernelRegressor):
        format.write(Path(path).expanduser(), {"task": None, **_describe_twin(model)}, {})
        return
    if not isinstance(model, TrainedModel):
        task = model if isinstance(model, Task | KernelBaseline) else Bare(model)
        model = TrainedModel.of(task, data)
    model.save(path)


def save_twin(twin: KernelBaseline, data: DataModule, folder: Path) -> list[str]:
    """A comparison's `ntk.safetensors` and `nngp.safetensors`; or a note on why they are absent."""
    size = sum(tensor.nbytes for tensor in batches.tensors_of(twin.predictor.support))
    if size > _LARGEST_TWIN:
        return [f"The twin is not saved: its file would hold {size / 1e9:.1f} GB of samples."]
    try:
        for kind in twin.predictor.kinds:
            task = with_twin(twin.task, twin.predictor.regressor(kind))
            TrainedModel.of(task, data).save(folder / f"{kind}{format.SUFFIX}")
    except Exception as error:  # the scores may have taken hours
        return [f"The twin is not saved. {error}"]
    return []


def _describe_twin(regressor: KernelRegressor) -> dict[str, Any]:
    network = restoring.network_of(regressor)
    described = None if network is None else architecture.describe(network)
    return {"architecture": described, "twin": restoring.describe(regressor)}
