"""The twin as a LightningModule."""

import copy
import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.inference.predictor import TwinPredictor
from zoo.inference.solvers import Example, SolverOptions
from zoo.kernels import GramStore, infinite_width
from zoo.kernels.kernel import Kind
from zoo.tasks.hooks import BatchHooks
from zoo.tasks.scored import Scored
from zoo.tasks.task import Task


class KernelBaseline(Scored):
    """The twin of a task's network, with that task's metrics. `Trainer.fit` solves it.

    Args:
        task: A task whose network is not trained yet.
        kind: The predictor that is scored. It may be changed afterwards, to any of `kinds`.
        ridge: As in `KernelRegressor`. By default it is chosen on the validation split, or by
            leave-one-out where there is none.
        rank: Of the approximation to each continuous convolution. By default it is exact.
        assume_wide: Take a narrow hidden layer to widen too, and do not refuse it.
        kinds: The predictors that are fitted.
        fit_intercept: Fit an unpenalised constant. Otherwise it is the papers' plain regression.
        store: The folder of the Gram matrices. By default a job that is long, or large, or on
            several ranks has one in the Trainer's folder.
        solver_options: `solver`, `tolerance` and `landmarks`, as in `KernelRegressor`.
    """

    def __init__(
        self,
        task: Task,
        kind: Kind = "ntk",
        ridge: float | None = None,
        rank: int | None = None,
        assume_wide: bool = False,
        *,
        kinds: Sequence[Kind] = ("ntk", "nngp"),
        fit_intercept: bool = True,
        store: str | os.PathLike | None = None,
        **solver_options: Any,
    ) -> None:
        super().__init__()
        if kind not in kinds or not {"ntk", "nngp"}.issuperset(kinds):
            raise ValueError(f"kind must be 'ntk' or 'nngp', and among the kinds, not {kind!r}")
        self.task, self.kind, self.store = task, kind, store
        self.default_store: Path | None = None
        # The network is scored in eval mode, so its twin has no dropout either.
        kernel = infinite_width(
            copy.deepcopy(task.model).eval(), rank=rank, assume_wide=assume_wide
        )
        self.predictor = TwinPredictor(
            kernel, kinds, ridge, SolverOptions(**solver_options), fit_intercept
        )
        self.automatic_optimization = False

    def predict(self, batch: Any) -> Tensor:
        if not self.predictor.solutions:
            raise RuntimeError("The twin is not solved yet: call Trainer.fit first")
        return self.task.predict(batch, partial(self.predictor.predict, self.kind))

    def new_metric(self) -> Metric:
        return self.task.new_metric()

    def update_metric(self, metric: Metric, prediction: Tensor, batch: Any) -> None:
        self.task.update_metric(metric, prediction, batch)

    def configure_optimizers(self) -> list:
        return []

    def configure_callbacks(self) -> list:
        self.trainer.num_sanity_val_steps = 0  # there is nothing to validate before the solve
        return []

    def on_train_start(self) -> None:
        trainer = self.trainer
        train, validation = trainer.train_dataloader, trainer.val_dataloaders
        tests: list[Any] = []
        if isinstance(data := getattr(trainer, "datamodule", None), DataModule):
            train = data.loader(self.task.twin_samples(data.splits))
            validation = data.loader(data.splits.val) if data.splits.val else None
            tests = list(map(data.loader, data.splits.tests.values()))
        elif trainer.world_size > 1:
            raise ValueError("On several ranks, a twin takes a `datamodules.DataModule`")
        train, validation = self._examples(train), self._examples(validation)
        others = sum(batches.count(x) for x, _ in validation) + sum(len(t.dataset) for t in tests)
        if self.store or trainer.world_size > 1 or self.predictor.wants_store(train, others):
            folder = self.store or self.default_store or Path(trainer.default_root_dir, "grams")
            store = GramStore(folder, distributed=trainer.world_size > 1)
            self.predictor.fit(train, validation, list(map(self._examples, tests)), store)
        else:
            self.predictor.fit(train, validation)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.trainer.should_stop = True  # after one validation

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["is_twin"] = True  # its network's weights are random, and must not be loaded

    def _examples(self, loader: Iterable[Any] | None) -> list[Example]:
        hooks = BatchHooks(getattr(self.trainer, "datamodule", None), self.task)
        served = (move_data_to_device(hooks(batch), self.device) for batch in loader or ())
        return list(map(self.task.twin_example, served))
