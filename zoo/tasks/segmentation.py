"""One class for each point."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.classification import MulticlassConfusionMatrix

from zoo.data.base import DataModule
from zoo.data.batches import Inputs, LoaderBatch, unpack
from zoo.metric_specs import MIOU
from zoo.runtime.documents import Keywords
from zoo.task_models.samples import SegmentationModel
from zoo.tasks.classification import ClassTask, centred_one_hot, twin_targets
from zoo.tasks.lovasz import lovasz_softmax

IGNORED = -1
MeanOver = Literal["present", "all"]


class Segmentation(SegmentationModel, ClassTask):
    """One class for each point, learnt by cross-entropy and scored by mIoU.

    The model gives logits, `[points, classes]`, and a batch's `y` has the labels, `[points]`. From
    one confusion matrix over all points, IoU_c = TP_c / (TP_c + FP_c + FN_c), and mIoU is its mean
    over the classes. The twin regresses on one-hot rows less 1 / classes.

    Points labelled -1, or with a label that the loss ignores, count in no score and no twin.

    Args:
        model: The network.
        num_classes: Number of classes. By default that of `class_names`.
        class_names: The names under which each class's IoU is given. By default our datamodule's,
            or else 0, 1 and so on.
        class_weights: Weight of each class in the cross-entropy, and in the twin's fit.
        mean_over: The classes that mIoU averages: those "present" among the scored points' labels,
            or "all", where an absent one counts as 0. By default "present", unless the datamodule
            is a benchmark that says otherwise, as SemanticKITTI does.
        lovasz: Weight of the Lovász-softmax loss, which is added to the other. It is a convex
            stand-in for 1 - mIoU on each device's batch. The twin does not use it.
    """

    saved_as = data_task = "segmentation"
    metric = MIOU

    def __init__(
        self,
        model: nn.Module,
        num_classes: int | None = None,
        class_names: Sequence[str] | None = None,
        class_weights: Sequence[float] | None = None,
        mean_over: MeanOver | None = None,
        lovasz: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        self.num_classes = num_classes or len(class_names or ())
        if self.num_classes < 1:
            raise ValueError("Segmentation needs num_classes or class_names")
        names = [str(name) for name in class_names or range(self.num_classes)]
        if not len(set(names)) == len(names) == self.num_classes:
            raise ValueError(f"class_names must be {self.num_classes} different names")
        if mean_over not in (None, *get_args(MeanOver)):
            raise ValueError(f"mean_over must be 'present' or 'all', not {mean_over!r}")
        if not 0 <= lovasz < math.inf:
            raise ValueError(f"lovasz must be 0 or more, not {lovasz}")
        self.mean_over, self.lovasz = mean_over, lovasz
        self._mean_over_of_data: MeanOver = "present"
        self.take(class_names=class_names, class_weights=class_weights)

    def configure_data(
        self, class_names: Sequence[str] = (), class_weights: Sequence[float] | None = None
    ) -> None:
        fits = len(class_names) == self.num_classes  # a model may know more classes than its data
        self.class_names = tuple(map(str, class_names if fits else range(self.num_classes)))
        self._weigh(class_weights, self.num_classes)

    def meet(self, data: object, stage: str) -> None:
        super().meet(data, stage)
        # No weight depends on it, so a trained task follows new data too.
        arguments = data.description.task_arguments if isinstance(data, DataModule) else {}
        self._mean_over_of_data = arguments.get("mean_over", "present")

    def arguments(self) -> Keywords:
        own = {"class_names": self.class_names, "class_weights": self.class_weights}
        return own | {"mean_over": self.mean_over, "lovasz": self.lovasz} | super().arguments()

    def loss_of(self, prediction: Tensor, batch: LoaderBatch) -> Tensor:
        labels = self._labels(batch, prediction)
        counted = labels != IGNORED
        if isinstance(self.loss, nn.CrossEntropyLoss) and self.loss.weight is not None:
            counted &= self.loss.weight[labels] > 0
        rows = counted.nonzero()[:, 0]
        prediction, labels = prediction.index_select(0, rows), labels[rows]
        if not len(labels):
            return prediction.sum()  # 0, with the gradients that other devices wait for
        targets = labels
        if isinstance(self.loss, nn.MSELoss):
            targets = centred_one_hot(labels, self.num_classes).to(prediction)
        loss = self.loss(prediction, targets)
        return loss + self.lovasz * lovasz_softmax(prediction, labels) if self.lovasz else loss

    def loss_weight(self, prediction: Tensor, batch: LoaderBatch) -> Tensor | int:
        labels = unpack(batch).targets.long()
        return self.accumulation.weight_of_labels(self.loss, prediction, labels[labels != IGNORED])

    def twin_example(self, batch: LoaderBatch) -> tuple[Inputs, Tensor]:
        labels = self._labels(batch)
        return unpack(batch).inputs, twin_targets(labels, labels == IGNORED, self.num_classes)

    def new_metric(self) -> Metric:
        classes = torch.arange(self.num_classes, device=self.device)
        ignored = self._ignored.among(classes, self.loss, self.num_classes).tolist()
        return Overlap(self.class_names, self.mean_over or self._mean_over_of_data, ignored)

    def update_metric(self, metric: Metric, prediction: Tensor, batch: LoaderBatch) -> None:
        metric.update(prediction, self._labels(batch, prediction))

    def _labels(self, batch: LoaderBatch, prediction: Tensor | None = None) -> Tensor:
        labels = unpack(batch).targets
        if prediction is not None and labels.shape != prediction.shape[:1]:
            raise ValueError(
                f"The model labels {len(prediction)} points, but y is {list(labels.shape)}"
            )
        labels = labels.long()
        labels = labels.masked_fill(
            self._ignored.among(labels, self.loss, self.num_classes), IGNORED
        )
        if len(wrong := labels[(labels < IGNORED) | (labels >= self.num_classes)]):
            raise ValueError(
                f"A point has the label {wrong[0].item()}. Classes are 0 to "
                f"{self.num_classes - 1}, and {IGNORED} marks a point that is ignored."
            )
        return labels


class Overlap(MulticlassConfusionMatrix):
    """IoU = hits / (true + predicted - hits), from one confusion matrix over all points.

    The matrix has one more column, for predictions that are not finite. They are misses. A class
    that is `ignored` is in no mean.
    """

    def __init__(
        self,
        class_names: Sequence[str],
        mean_over: MeanOver = "present",
        ignored: Sequence[bool] = (),
    ) -> None:
        super().__init__(len(class_names) + 1, ignore_index=IGNORED, validate_args=False)
        self.class_names, self.mean_over = class_names, mean_over
        self.scored_classes = len(class_names) - sum(ignored)

    def update(self, preds: Tensor, target: Tensor) -> None:
        broken = ~preds.isfinite().all(1)
        columns = preds.argmax(1).masked_fill(broken, len(self.class_names))
        # The base class selects and counts points, and a GPU would wait for the host at each.
        entries = target.clamp(min=0) * self.num_classes + columns
        self.confmat.view(-1).index_add_(0, entries, (target != IGNORED).long())

    def compute(self) -> dict[str, Tensor]:  # type: ignore[override]
        counts = self.confmat.double()
        hits, true, predicted = counts.diagonal()[:-1], counts.sum(1)[:-1], counts.sum(0)[:-1]
        iou = hits / (true + predicted - hits).clamp(min=1)
        present = iou.sum() / true.count_nonzero().clamp(min=1)
        return {
            "miou": present if self.mean_over == "present" else iou.sum() / self.scored_classes,
            "present_miou": present,
            "present_classes": true.count_nonzero(),
            "accuracy": hits.sum() / true.sum().clamp(min=1),
            **{f"iou_{name}": value for name, value in zip(self.class_names, iou, strict=True)},
        }
