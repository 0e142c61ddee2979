"""Real numbers for each sample."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from zoo.data.batches import Inputs, LoaderBatch, unpack
from zoo.data.statistics import standardise
from zoo.metric_specs import RMSE
from zoo.task_models.samples import RegressionModel, as_rows
from zoo.tasks.epoch_tally import Rows
from zoo.tasks.metrics import SampleMean
from zoo.tasks.task import Task


class Regression(RegressionModel, Task):
    """Real numbers for each sample, learnt by the squared error and scored by RMSE.

    The model f, its loss and its twin work in standard units. The prediction, `[n, outputs]`, is
    f(x) * target_std + target_mean, and RMSE = sqrt(mean((prediction - y)^2)) over all samples and
    outputs is in the data's own units.

    Args:
        model: The network.
        target_mean: The training targets' mean, for all outputs or for each. By default our
            datamodule's, or else 0.
        target_std: Their standard deviation; our datamodule's, or else 1. Checkpoints hold both.
    """

    saved_as = data_task = "regression"
    metric = RMSE

    def __init__(
        self,
        model: nn.Module,
        target_mean: float | Sequence[float] | None = None,
        target_std: float | Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        self.take(target_mean=target_mean, target_std=target_std)

    def default_loss(self) -> Callable[..., Tensor]:
        return nn.MSELoss()

    def loss_of(self, prediction: Tensor, batch: LoaderBatch) -> Tensor:
        output = self._standardised(prediction)
        return self.loss(output, self._standardised(unpack(batch).targets).to(output.dtype))

    def twin_example(self, batch: LoaderBatch) -> tuple[Inputs, Tensor]:
        return unpack(batch).inputs, self._standardised(unpack(batch).targets)

    def distance(self, prediction: Tensor, other: Tensor, batch: LoaderBatch) -> Tensor:
        return (prediction - other).square().mean(1)

    def mean_distance(self, triples: Iterable[tuple[Tensor, Tensor, LoaderBatch]]) -> float:
        return super().mean_distance(triples) ** 0.5

    def new_metric(self) -> Metric:
        return SampleMean(self.metric, root=True)

    def update_metric(self, metric: Metric, prediction: Tensor, batch: LoaderBatch) -> None:
        metric.update((prediction - as_rows(unpack(batch).targets)).square().mean(1))

    def rows_to_count(self, prediction: Tensor, batch: LoaderBatch) -> Rows:
        return prediction.clone(), unpack(batch).targets.clone()

    def _standardised(self, y: Tensor) -> Tensor:
        return standardise(as_rows(y), self.target_mean, self.target_std)
