"""Real numbers for each sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from zoo.tasks.metrics import SampleMean
from zoo.tasks.task import Task


class Regression(Task):
    """The model and the loss work in standard units. Predictions and RMSE are in the data's own.

    Args:
        target_mean: The training targets' mean, for all outputs or for each.
        target_std: Their deviation. Checkpoints hold both.
    """

    saved_as, metric = "regression", "rmse"
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self,
        model: nn.Module,
        target_mean: float | Sequence[float] = 0.0,
        target_std: float | Sequence[float] = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        self.register_buffer("target_mean", torch.tensor(target_mean, dtype=torch.float64))
        self.register_buffer("target_std", torch.tensor(target_std, dtype=torch.float64))

    def default_loss(self) -> Callable[..., Tensor]:
        return nn.MSELoss()

    def predict(self, batch: Any, model: Callable[[Any], Tensor] | None = None) -> Tensor:
        output = _rows(super().predict(batch, model))
        # Broadcasting would give a number, and a wrong one.
        outputs = _rows(batch[1]).shape[1] if len(batch) > 1 else output.shape[1]
        if output.shape[1] != outputs:
            raise ValueError(f"The model has {output.shape[1]} outputs for {outputs} targets")
        return output * self.target_std + self.target_mean

    def loss_of(self, prediction: Tensor, batch: Any) -> Tensor:
        return self.loss(self._standardised(prediction), self._standardised(batch[1]))

    def twin_example(self, batch: Any) -> tuple[Any, Tensor]:
        return batch[0], self._standardised(batch[1])

    def deviation(self, stds: Sequence[Tensor], batch: Any) -> Tensor:
        return _rows(stds[0]) * self.target_std

    def new_metric(self) -> Metric:
        return SampleMean(self.metric, root=True)

    def update_metric(self, metric: Metric, prediction: Tensor, batch: Any) -> None:
        metric.update((prediction - _rows(batch[1])).square().mean(1))

    def _standardised(self, y: Tensor) -> Tensor:
        return (_rows(y) - self.target_mean) / self.target_std


def _rows(y: Tensor) -> Tensor:
    return y.reshape(y.shape[0], -1)
