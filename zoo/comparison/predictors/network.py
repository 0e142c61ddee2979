"""A network in a comparison, trained as `zoo fit` trains it."""

from collections.abc import Sequence

from pytorch_lightning import Callback
from torch import Tensor

from zoo.comparison.predictors.base import Predictor
from zoo.comparison.setups import Setup
from zoo.data.batches import LoaderBatch
from zoo.report.results import Details
from zoo.tasks.hooks import unhooked
from zoo.tasks.scored import Scored
from zoo.training.fitting import fit
from zoo.training.run_folder import RunFolder
from zoo.training.tracking.runs import Run
from zoo.training.tracking.training import followed


class Network(Predictor):
    """The setup's own network. It saves itself while it trains, as checkpoints in `run`.

    Args:
        tracked: Its run in wandb.
        callbacks: These run beside the recipe's own.
    """

    kind = "network"

    def __init__(
        self, setup: Setup, label: str, run: RunFolder, tracked: Run, callbacks: Sequence[Callback]
    ) -> None:
        super().__init__(setup)
        self.label, self._run, self._tracked, self._callbacks = label, run, tracked, callbacks

    def fit(self) -> None:
        """Train from the folder's newest checkpoint on, or load the final one."""
        setup, run = self.setup, self._run
        values, config = setup.config.instantiated(), setup.config.resolved(setup.data_changes)
        with followed(self._tracked, setup.data, run.path) as watchers:
            watchers = [*watchers, *self._callbacks]
            data, recipe = unhooked(setup.data), setup.config.recipe
            self._trained = fit(setup.task, data, recipe, values, config, run, True, watchers)
        self.curves, self.fit_seconds = self._trained.curves, self._trained.seconds

    def predict(self, batch: LoaderBatch) -> Tensor:
        return self.setup.task.predict(batch)

    def details(self) -> Details:
        return {
            "parameters": sum(weight.numel() for weight in self.setup.task.model.parameters()),
            "steps": self._trained.steps,
            "devices": self._trained.devices,
        }

    def module(self) -> Scored:
        """Return the task itself, since a user's own may have further hooks for testing."""
        return self.setup.task
