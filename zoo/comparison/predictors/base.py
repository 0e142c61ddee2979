"""The interface that networks, twins and baselines share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor
from torchmetrics import Metric

from zoo.comparison.setups import Setup
from zoo.data.batches import LoaderBatch
from zoo.report.results import Curves, Details
from zoo.tasks.scored import Scored


class Predictor(ABC):
    """Anything that is fitted to a setup's training samples and scored by its task's metric.

    A subclass gives `kind`, `label`, `fit` and `predict`. `scoring.evaluate` calls `fit`, scores
    what `predict` gives, and then calls `save`. On several ranks, each rank makes all these calls.

    Args:
        setup: The task, the data and the recipe's settings.
    """

    kind: str
    """The `predictor` of its row, such as "network" or "ntk"."""
    label: str
    """Its name in the report."""
    is_scored_on_all_splits = True
    """Otherwise it is scored on the main test set alone."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.curves: Curves = {}
        """Its scores while it was fitted, if it has epochs."""
        self.fit_seconds: float | None = None
        """The time of its fit, where that is not the time that `fit` took in this process."""

    @abstractmethod
    def fit(self) -> None:
        """Learn from `self.setup.data`, without looking at its test sets."""

    @abstractmethod
    def predict(self, batch: LoaderBatch) -> Tensor:
        """Predict a batch of the datamodule, in the data's own units and on the batch's device."""

    def save(self) -> None:  # noqa: B027
        """Write the files from which `zoo.load` reads it. By default there are none."""

    def details(self) -> Details:
        """Return the further columns of its row, such as a twin's ridge."""
        return {}

    def variants(self) -> Sequence["Predictor"]:
        """Return the predictors that its one fit has given, each of which gets a row."""
        return [self]

    def module(self) -> Scored:
        """Return the LightningModule through which a Trainer scores `predict`."""
        return _Module(self)


class _Module(Scored):
    """A predictor's outputs, under its task's metric."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor, self.task = predictor, predictor.setup.task

    def predict(self, batch: LoaderBatch) -> Tensor:
        return self.predictor.predict(batch)

    def new_metric(self) -> Metric:
        return self.task.new_metric()

    def update_metric(self, metric: Metric, prediction: Tensor, batch: LoaderBatch) -> None:
        self.task.update_metric(metric, prediction, batch)


class Baseline(Predictor):
    """A simple predictor that is shown beside each network, on that network's test samples.

    A subclass gives `label`, `applies`, `fit` and `predict`, and is decorated with `register`.
    """

    kind = "baseline"
    is_scored_on_all_splits = False

    @abstractmethod
    def applies(self) -> bool:
        """Tell whether it suits the task and the data of `self.setup`."""


BASELINES: list[type[Baseline]] = []
"""All that are registered, in the order of their rows."""


def register(baseline: type[Baseline]) -> type[Baseline]:
    """Add a class to every comparison that it applies to."""
    BASELINES.append(baseline)
    return baseline
