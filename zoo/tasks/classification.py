"""One class for each sample."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from zoo.data.batches import Inputs, LoaderBatch, unpack
from zoo.metric_specs import ACCURACY
from zoo.runtime.documents import Keywords
from zoo.task_models.samples import ClassificationModel, SingleOutput
from zoo.tasks.epoch_tally import Rows
from zoo.tasks.ignoring import IgnoredLabels
from zoo.tasks.metrics import SampleMean
from zoo.tasks.task import Task


class ClassTask(Task):
    """What the tasks share whose models give a logit for each class."""

    class_weights: Sequence[float] | None = None

    @cached_property
    def _ignored(self) -> IgnoredLabels:
        return IgnoredLabels()

    def default_loss(self) -> Callable[..., Tensor]:
        return nn.CrossEntropyLoss()

    def distance(self, prediction: Tensor, other: Tensor, batch: LoaderBatch) -> Tensor:
        """Whether the classes differ: logits and a twin's outputs have no common scale."""
        return prediction.argmax(1) != other.argmax(1)

    def twin_weights(self) -> Tensor | None:
        has_classes = isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss)
        weights = getattr(self.loss, "weight", None) if has_classes else None
        return None if weights is None or (weights == weights[0]).all() else weights

    def _weigh(self, class_weights: Sequence[float] | None, classes: int | None) -> None:
        """Give the loss these weights, unless it has been given some before."""
        if class_weights is None or self.class_weights is not None:
            return
        classes = classes or len(class_weights)
        weights = torch.as_tensor(class_weights, dtype=torch.get_default_dtype())
        is_valid = (weights.isfinite() & (weights >= 0)).all() and weights.any()
        if weights.shape != (classes,) or not is_valid:
            raise ValueError(
                f"class_weights needs {classes} numbers, none negative and not all 0: "
                f"{class_weights}"
            )
        if not isinstance(self.loss, nn.CrossEntropyLoss) or self.loss.weight is not None:
            raise ValueError(
                "class_weights go with a CrossEntropyLoss that has no weights of its own. "
                "For this loss, set class_weights to null."
            )
        loss = copy.deepcopy(self.loss)
        loss.register_buffer("weight", weights, persistent=False)  # other data may load it
        self.loss, self.class_weights = loss, class_weights


class Classification(ClassificationModel, ClassTask):
    """One class for each sample, learnt by cross-entropy and scored by accuracy.

    The model gives logits z, `[n, classes]`, for labels y, `[n]`. The loss is the mean of
    -log softmax(z)_y, and accuracy the share of samples with argmax z = y. The twin regresses on
    one-hot rows less 1 / classes. `mean_class_accuracy` is the mean of the accuracy within each
    class that has samples.

    Samples whose label the loss ignores, as by its `ignore_index`, count in no score and no twin.

    Args:
        model: The network.
        num_classes: Number of classes. By default our datamodule's.
        class_weights: Weight of each class in the cross-entropy, and in the twin's fit.
        single_output: For two classes and a model with one output: what that is of class 1. The
            loss, by default binary cross-entropy, gets it and float labels, both `[n, 1]`.
            A logit z is predicted as the two logits (-z / 2, z / 2).
    """

    saved_as = data_task = "classification"
    metric = ACCURACY

    def __init__(
        self,
        model: nn.Module,
        num_classes: int | None = None,
        class_weights: Sequence[float] | None = None,
        single_output: SingleOutput | None = None,
        **kwargs: Any,
    ) -> None:
        self.restore(num_classes, single_output)
        super().__init__(model, **kwargs)
        self.take(num_classes=num_classes, class_weights=class_weights)

    def configure_data(
        self, num_classes: int | None = None, class_weights: Sequence[float] | None = None
    ) -> None:
        self.num_classes = num_classes
        self._weigh(class_weights, num_classes)

    def arguments(self) -> Keywords:
        own = {"num_classes": self._given.get("num_classes"), "class_weights": self.class_weights}
        if self.single_output:
            own["single_output"] = self.single_output
        return own | super().arguments()

    def default_loss(self) -> Callable[..., Tensor]:
        if self.single_output:
            return nn.BCEWithLogitsLoss() if self.single_output == "logit" else nn.BCELoss()
        return super().default_loss()

    def loss_of(self, prediction: Tensor, batch: LoaderBatch) -> Tensor:
        labels = unpack(batch).targets
        if self.single_output:
            logit = 2 * prediction[:, 1:]
            output = logit if self.single_output == "logit" else logit.sigmoid()
            return self.loss(output, labels.reshape(-1, 1).to(output))
        if isinstance(self.loss, nn.MSELoss):
            return self.loss(
                prediction, centred_one_hot(labels, prediction.shape[1]).to(prediction)
            )
        if self.link == "softmax":
            prediction = prediction.clamp(min=torch.finfo(prediction.dtype).tiny).log()
        return self.loss(prediction, labels)

    def loss_weight(self, prediction: Tensor, batch: LoaderBatch) -> Tensor | int:
        if self.single_output:
            return len(prediction)
        return self.accumulation.weight_of_labels(self.loss, prediction, unpack(batch).targets)

    def twin_example(self, batch: LoaderBatch) -> tuple[Inputs, Tensor]:
        if self.num_classes is None:
            raise ValueError("A twin needs the task's num_classes")
        labels = unpack(batch).targets
        if self.single_output:  # as a logit, -1 and 1 give the centred one-hot rows
            ones = labels.reshape(-1, 1).double()
            return unpack(batch).inputs, 2 * ones - 1 if self.single_output == "logit" else ones
        ignored = self._ignored.among(labels, self.loss, self.num_classes)
        return unpack(batch).inputs, twin_targets(labels, ignored, self.num_classes)

    def new_metric(self) -> Metric:
        return Accuracy(self.metric, self.num_classes or 0)

    def update_metric(self, metric: Metric, prediction: Tensor, batch: LoaderBatch) -> None:
        labels = unpack(batch).targets
        if labels.is_floating_point() and labels.shape == prediction.shape:  # as after mixup
            labels = labels.argmax(1)
        else:
            labels = labels.flatten().long()  # a module's hook hands them on as they were given
            counted = ~self._ignored.among(labels, self.loss, prediction.shape[1])
            prediction, labels = prediction[counted], labels[counted]
        metric.update((prediction.argmax(1) == labels) & prediction.isfinite().all(1), labels)

    def rows_to_count(self, prediction: Tensor, batch: LoaderBatch) -> Rows:
        return prediction.clone(), unpack(batch).targets.clone()


class Accuracy(SampleMean):
    """With the number of classes, it also gives the mean accuracy of those that have samples."""

    by_class: Tensor

    def __init__(self, name: str, classes: int) -> None:
        super().__init__(name)
        counts = torch.zeros(2, classes, dtype=torch.long)  # of all samples, and of the right ones
        self.add_state("by_class", counts, dist_reduce_fx="sum")

    def update(self, is_right: Tensor, labels: Tensor) -> None:  # type: ignore[override]
        super().update(is_right)
        members = labels[:, None] == torch.arange(self.by_class.shape[1], device=labels.device)
        self.by_class = self.by_class + torch.stack([members, members & is_right[:, None]]).sum(1)

    def compute(self) -> dict[str, Tensor]:
        samples, right = self.by_class.double()
        by_class = {"mean_class_accuracy": (right / samples).nanmean()} if len(samples) else {}
        return super().compute() | by_class


def centred_one_hot(labels: Tensor, classes: int) -> Tensor:
    """Return one-hot rows less 1 / classes: 0.9 and -0.1 for ten classes."""
    return F.one_hot(labels, classes).double() - 1 / classes


def twin_targets(labels: Tensor, ignored: Tensor, classes: int) -> Tensor:
    """Centred one-hot rows, with NaN for the ignored."""
    targets = centred_one_hot(labels.masked_fill(ignored, 0), classes)
    return targets.masked_fill(ignored[..., None], math.nan)
