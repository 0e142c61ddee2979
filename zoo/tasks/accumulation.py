"""Makes the batches of one optimiser step, on all ranks, give the gradient of one large batch."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from zoo.data import batches
from zoo.internals.pytree import tree_map_only

Loss = Callable[..., Tensor]


class Accumulation:
    """Lightning averages the losses L_b of a step's batches, whatever each is a mean or a sum of.

    One large batch has the loss sum(w_b L_b) / sum(w_b) if L_b is a mean over the weight w_b, and
    sum(L_b) if it is a sum. A loss may be any function, so which it is gets measured.
    """

    def __init__(self) -> None:
        self.is_split = False
        """Whether the present step has more than one batch."""
        self._is_summed: bool | None = None
        self._label_weights: Tensor | None = None
        self._unit: Tensor | None = None
        self._step_weight: Tensor | int = 0

    def begin_batch(self, trainer: Trainer) -> None:
        count = trainer.world_size * trainer.accumulate_grad_batches
        self.is_split = count > 1 or self._unit is not None

    def measure(self, trainer: Trainer, loss_of: Loss, prediction: Tensor, batch: object) -> None:
        """A sum doubles when each sample is there twice. All ranks come to the same answer."""
        if self._is_summed is not None:
            return
        with torch.no_grad():
            once = loss_of(prediction, batch)
            twice = loss_of(torch.cat([prediction] * 2), _twice(batch, len(prediction)))
        ratio = twice / once
        votes = torch.stack([ratio.isfinite(), (ratio - 2).abs() < 0.1]).float()
        has_told, is_summed = trainer.strategy.reduce(votes).tolist()
        if has_told:  # a loss of zero tells nothing
            self._is_summed = is_summed > 0

    def scaled(self, trainer: Trainer, loss: Tensor, weight: Tensor | int) -> Tensor:
        """The loss to hand to Lightning. A batch of weight 0 does not count."""
        own = loss.new_zeros((), dtype=torch.promote_types(loss.dtype, torch.float32)) + weight
        if self._is_summed:
            own, mean = own.sign() * trainer.world_size, torch.ones_like(own)
            self._step_weight = 1
        else:
            mean = trainer.strategy.reduce(own.clone())
            self._step_weight += mean
        count = trainer.accumulate_grad_batches
        if self._unit is None:  # the step's weight is not known yet, so this guess is undone later
            self._unit = mean.where(mean > 0, 1) * count
        return loss * (own * count / self._unit)

    def finish_step(self, parameters: Iterable[nn.Parameter]) -> None:
        if self._unit is None:
            return
        factor = (self._unit / self._step_weight).nan_to_num(posinf=1)
        self._unit, self._step_weight = None, 0
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad *= factor

    def weight_of_labels(self, loss: Loss, logits: Tensor, labels: Tensor) -> Tensor | int:
        """What a loss of classes divides by: the sum of their weights, without ignored labels."""
        if labels.is_floating_point():
            return len(labels)
        if type(loss) is nn.CrossEntropyLoss or type(loss) is nn.NLLLoss:
            counted = labels != loss.ignore_index
            if loss.weight is None:
                return counted.sum()
            return (loss.weight[labels * counted] * counted).sum()
        if not self.is_split or isinstance(loss, nn.MSELoss):
            return len(labels)
        if self._label_weights is None:
            self._label_weights = _measured_weights(loss, logits)
        is_class = (labels >= 0) & (labels < len(self._label_weights))
        return self._label_weights[labels[is_class]].sum()


def _measured_weights(loss: Loss, like: Tensor) -> Tensor:
    """Each class's weight in the divisor of any loss, or ones where it has no such divisor.

    On one sample of each class, whose weights sum to W, a further sample of class c shrinks the
    gradient of the others by the factor 1 + w_c / W.
    """
    classes = like.shape[1]

    def gradient(*further: int) -> Tensor:
        labels = torch.tensor([*range(classes), *further], device=like.device)
        logits = like.new_zeros(len(labels), classes, requires_grad=True)
        return torch.autograd.grad(loss(logits, labels), logits)[0][:classes].double().norm()

    alone = gradient()
    shares = torch.stack([alone / gradient(label) - 1 for label in range(classes)])
    shares = shares.where(shares.abs() > 1e-6, 0)
    is_mean = (shares >= 0).all() and abs(shares.sum() - 1) < 1e-2
    return (shares * classes if is_mean else torch.ones_like(shares)).to(like.dtype)


def _twice(batch: Any, rows: int) -> Any:
    def twice(tensor: Tensor) -> Tensor:
        return torch.cat([tensor] * 2) if tensor.shape[:1] == (rows,) else tensor

    if isinstance(batch, tuple | list):
        inputs, *others = tree_map_only(Tensor, twice, batch)
        if isinstance(inputs, Mapping) and "queries" in inputs:  # an axis may have `rows` points
            inputs = batches.join([batch[0]] * 2)
        return inputs, *others
    return copy.copy(batch).apply(twice)  # PyG's, which changes in place
