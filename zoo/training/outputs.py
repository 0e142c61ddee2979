"""What a user's network gives for targets from 0 to 1: a logit, a probability, or the target.

The targets' type does not tell, since binary cross-entropy takes its labels as floats. A loss may
be any code, so it is asked: the last layer's output is set, and the loss shows what it prefers.
"""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils.data import DataLoader

from zoo.data.base import DataModule
from zoo.data.batches import LoaderBatch, unpack
from zoo.data.in_memory import InMemory
from zoo.kernels.links import link_of
from zoo.runtime.seeding import kept_generators
from zoo.task_models.base import evaluating
from zoo.task_models.samples import SingleOutput
from zoo.tasks.classification import Classification
from zoo.tasks.hooks import hooked, hooks_of, idle_trainer
from zoo.tasks.regression import Regression
from zoo.tasks.task import Task
from zoo.training.quiet import quiet_lightning

Loss = Callable[..., Tensor]


def settle_task(
    model: nn.Module, loss: Loss | None, data: DataModule
) -> tuple[DataModule, SingleOutput | None]:
    """Return the data with the task that the network trains for, and what a single output is.

    `loss` is the one that the task was given, if any.

    Raises:
        ValueError: The network gives logits, and would be scored as if they were the targets.
    """
    is_module = isinstance(model, LightningModule)
    has_step = loss is None and is_module and is_overridden("training_step", model)
    if not isinstance(data, InMemory):
        return data, None
    y, classes = data.source.y, len(data.source.class_names)
    is_unit = bool(y.min() >= 0 and y.max() <= 1)
    if not (has_step or (is_unit and (classes or loss))):
        return data, None
    probe = _Probe(model, data, loss, has_step)
    if not probe.has_output_for_each_target:
        return data, None

    output, name = probe.meaning() if is_unit else "target", type(model).__name__
    is_open = getattr(data, "task", "fixed") is None
    is_binary = y[0].numel() == 1 and y.unique().tolist() == [0, 1]
    if output == "target":
        return _with_task(data, "regression") if classes and is_open else data, None
    if is_binary and (classes or is_open):
        if output == "unknown":
            raise ValueError(
                f"Nothing tells whether {name}'s output is the logit of the labels 0 and 1, or "
                "their value. For the first, pass task={'class_path': 'Classification', "
                "'single_output': 'logit'}, and the data's task='classification'. For the "
                "second, pass the data's task='regression'."
            )
        return data if classes else _with_task(data, "classification"), output
    if output == "logit" or (output == "probability" and not has_step):
        raise ValueError(
            f"{name} is trained to give a {output} for each target, so its RMSE would mean "
            "nothing. For classes, give one column of labels and the data's "
            "task='classification'. For soft or several labels, give a LightningModule whose "
            "forward returns probabilities."
        )
    return data, None


def follow_link(task: Task, data: DataModule, stated: Collection[str]) -> None:
    """Have our own losses read a network's last softmax or sigmoid as the probabilities it gives.

    Cross-entropy would take a softmax twice, and no sigmoid reaches standardised targets.
    `stated` has the task's arguments that the recipe gives, which stay.
    """
    has_own_loss = "loss" in task.objects() or "training_step" in task.handed_over
    is_ours = type(task.model).__module__.startswith("zoo.models")
    if type(task) not in (Classification, Regression) or has_own_loss or is_ours:
        return
    if task.link == "auto":
        with kept_generators(), evaluating(task):
            found = link_of(task.model, unpack(_first_batch(data)).inputs)
        task.link = None if found == "log_softmax" else found
    if task.link and isinstance(task, Regression):
        units = {"target_mean": 0.0, "target_std": 1.0}
        task.take(**{name: value for name, value in units.items() if name not in stated})


def _with_task(data: DataModule, task: str) -> DataModule:
    other = data.capped()
    other.task = task
    return other


class _Probe:
    """A copy of the network, on one batch."""

    def __init__(
        self, model: nn.Module, data: DataModule, loss: Loss | None, has_step: bool
    ) -> None:
        self.model, self.data, self.loss, self.has_step = model, data, loss, has_step
        self._evaluated = copy.deepcopy(model).cpu().eval()
        self._last_layer: str | None = None
        """Of those with an output for each target: the last with weights, or else the first."""
        self.has_output_for_each_target = False
        # A model that does not take the batch is refused later, with the cause.
        with kept_generators(0), torch.no_grad(), suppress(RuntimeError, TypeError, IndexError):
            module = model if isinstance(model, LightningModule) else None
            self.batch = _first_batch(hooked(data, module))
            self.y = self.batch[1].reshape(len(self.batch[1]), -1).double()
            for name, layer in self._evaluated.named_modules():
                layer.register_forward_hook(self._noting(name))
            output = self._evaluated(self.batch[0])
            fits = isinstance(output, Tensor) and output.numel() == self.y.numel()
            self.has_output_for_each_target = fits

    def meaning(self) -> SingleOutput | Literal["target", "unknown"]:
        levels = -32, 0, 1, 32
        low, zero, one, high = (self._output(torch.full_like(self.y, z)) for z in levels)
        if (low >= 0).all() and (low < 0.01).all() and (high > 0.99).all() and (high <= 1).all():
            return "probability"
        slope = (high - low) / 64
        if not (slope.all() and torch.allclose(one, zero + slope, atol=1e-4)):
            return "unknown"
        if not (self.loss or self.has_step):
            return "logit"
        # Of all outputs a regression's loss prefers the targets, and cross-entropy their logits.
        candidates = self.y, self.y.clamp(0.2, 0.8).logit()
        of_targets, of_logits = (self._loss((wanted - zero) / slope) for wanted in candidates)
        if of_logits < of_targets:
            return "logit"
        return "target" if of_targets < of_logits else "unknown"

    def _noting(self, name: str) -> Callable[..., None]:
        def note(layer: nn.Module, inputs: object, output: object) -> None:
            fits = isinstance(output, Tensor) and output.numel() == self.y.numel()
            if fits and (self._last_layer is None or list(layer.parameters(recurse=False))):
                self._last_layer = name

        return note

    @contextmanager
    def _giving(self, model: nn.Module, values: Tensor) -> Iterator[None]:
        def replace(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
            fits = output.numel() == values.numel()
            return 0 * output + values.view_as(output).to(output) if fits else output

        layer = model.get_submodule(self._last_layer or "")
        with layer.register_forward_hook(replace), kept_generators(0):
            yield

    @torch.no_grad()
    def _output(self, values: Tensor) -> Tensor:
        with self._giving(self._evaluated, values):
            return self._evaluated(self.batch[0]).reshape(self.y.shape).double()

    def _loss(self, values: Tensor) -> float:
        if self.loss:
            output = self._output(values).to(next(self._evaluated.parameters()).dtype)
            return self.loss(output, self.y.to(output)).item()
        module: Any = copy.deepcopy(self.model)
        with kept_generators(0):
            batch = _first_batch(hooked(self.data))  # the Trainer runs the module's own hooks
        if hasattr(self.data, "as_given") and not hooks_of(self.data):
            batch = self.data.as_given(batch)
        with self._giving(module, values):
            return _first_loss(module, batch)


def _first_batch(data: DataModule) -> Any:
    return next(iter(data.loader(data.splits.train)))


class _LossFoundError(Exception):
    """Ends a fit, with its loss."""


class _StopsAtLoss(Callback):
    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        raise _LossFoundError(loss.item())


def _first_loss(module: LightningModule, batch: LoaderBatch) -> float:
    """Under a Trainer, since a step may use its optimisers, or what an earlier hook has set."""
    with quiet_lightning(), warnings.catch_warnings(action="ignore"):
        trainer: Any = idle_trainer(training=True)
        trainer.callbacks.append(_StopsAtLoss())
        trainer.logger, trainer.fit_loop.max_epochs = DummyLogger(), 100
        vars(module)["configure_callbacks"] = list
        try:
            trainer.fit(module, DataLoader([batch], batch_size=None))  # type: ignore[arg-type]
        except _LossFoundError as found:
            return found.args[0]
    return 0.0
