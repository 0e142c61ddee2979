"""The twin as a LightningModule."""

import copy
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from zoo.data.base import DataModule
from zoo.data.batches import LoaderBatch
from zoo.inference.predictor import TwinPredictor
from zoo.inference.solvers import Estimate, Example, SolverOptions, Workload
from zoo.kernels import GramStore, infinite_width
from zoo.kernels.finite.modes import without_noise
from zoo.kernels.kernel import Kernel, Kind, Method
from zoo.layers.fitted import unfitted_layers
from zoo.tasks.fitted_layers import fit_to_data
from zoo.tasks.hooks import BatchHooks
from zoo.tasks.scored import Scored
from zoo.tasks.task import Task
from zoo.tasks.twin_examples import Examples, Prepare, count_samples, examples_of
from zoo.tasks.twin_rollouts import rollout_error


class _Splits(NamedTuple):
    train: Sequence[Example]
    validation: Sequence[Example]
    tests: Sequence[Sequence[Example]] = ()
    copies: Sequence[Sequence[Example]] = ()


class KernelBaseline(Scored):
    """The twin of a task's network, with that task's metrics. `Trainer.fit` solves it.

    It reads the batches as it needs them, so with features its memory does not grow with the data.
    That holds for our datamodules and for a plain `DataLoader`. Any other iterable is read into
    memory once.

    Args:
        task: A task whose network is not trained yet.
        kind: The predictor that is scored. It may be changed afterwards, to any of `kinds`.
        ridge: As in `KernelRegressor`. By default it is chosen on the validation split, or by
            leave-one-out where there is none. For a stepper it is then raised, for as long as the
            error of a few whole rollouts falls.
        rank: Of the approximation to each continuous convolution. By default it is exact.
        assume_wide: Take a narrow hidden layer to widen too, and do not refuse it.
        kinds: The predictors that are fitted.
        fit_intercept: Fit an unpenalised constant. Otherwise it is the papers' plain regression.
        fit_prior: Learn a scale for each column, `w_std` and `b_std` by marginal likelihood.
        store: The folder of its work, from which it continues after a kill. With it "auto" is
            exact. By default a job that is long, or large, or on several ranks has one in the
            Trainer's folder.
        exact: Keep `solver="auto"` from turning to features, whatever the exact twin costs.
        class_weights: Weigh each sample as the task's loss weighs its class. Only the solver
            "features" does, so "auto" takes it for such a task.
        copies: Also fit this many augmented copies of each training sample, which the datamodule
            draws as it does for the network. Only the solver "features" takes them.
        method: As in `infinite_width`. With "auto", any network that trains has a twin.
        samples: The most random networks of a Monte Carlo twin.
        solver_options: `solver`, `n_components`, `tolerance` and `landmarks`, as in
            `KernelRegressor`.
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
        fit_prior: bool = False,
        store: str | os.PathLike | None = None,
        exact: bool = False,
        class_weights: bool = True,
        copies: int = 0,
        method: Method | Literal["auto"] = "exact",
        samples: int = 32,
        **solver_options: Any,
    ) -> None:
        super().__init__()
        if kind not in kinds or not {"ntk", "nngp"}.issuperset(kinds):
            raise ValueError(f"kind must be 'ntk' or 'nngp', and among the kinds, not {kind!r}")
        if copies < 0:
            raise ValueError(f"copies must not be negative, not {copies}")
        if copies and exact and solver_options.get("solver", "auto") == "auto":
            raise ValueError("An exact twin takes no copies. Leave twin.exact or twin.copies out.")
        self.task, self.kind, self.store = task, kind, store
        self.exact, self.is_weighted, self.copies = exact, class_weights, copies
        self.default_store: Path | None = None
        self._twin_of = partial(
            infinite_width, method=method, samples=samples, rank=rank, assume_wide=assume_wide
        )
        self._awaits_data = bool(unfitted_layers(task))
        self.predictor = TwinPredictor(
            self._kernel(), kinds, ridge, SolverOptions(**solver_options), fit_intercept, fit_prior
        )
        self.automatic_optimization = False

    def plan(self, data: DataModule) -> Estimate:
        """Choose the solver for this data, refuse what would fail, and return the expected cost."""
        self._fit_layers(data)
        return self.predictor.plan(self._workload(self._splits(data)))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._fit_layers(self._training_data)

    def predict(self, batch: LoaderBatch) -> Tensor:
        if not self.predictor.solutions:
            raise RuntimeError("The twin is not solved yet: call Trainer.fit first")
        return self.task.predict(batch, partial(self.predictor.predict, self.kind))

    def new_metric(self) -> Metric:
        return self.task.new_metric()

    def update_metric(self, metric: Metric, prediction: Tensor, batch: LoaderBatch) -> None:
        self.task.update_metric(metric, prediction, batch)

    def configure_optimizers(self) -> list:
        return []

    def configure_callbacks(self) -> list:
        self.trainer.num_sanity_val_steps = 0  # there is nothing to validate before the solve
        return []

    def on_train_start(self) -> None:
        trainer, predictor = self.trainer, self.predictor
        data, store = getattr(trainer, "datamodule", None), None
        if isinstance(data, DataModule):
            splits = self._splits(data)
        elif trainer.world_size > 1:
            raise ValueError("On several ranks, a twin takes a `datamodules.DataModule`")
        else:
            loaders = trainer.train_dataloader, trainer.val_dataloaders
            train, validation = (examples_of(loader, self._prepare(data)) for loader in loaders)
            splits = _Splits(train, validation)
        predictor.plan(workload := self._workload(splits))
        if self.store or trainer.world_size > 1 or predictor.wants_store(workload):
            folder = self.store or self.default_store or Path(trainer.default_root_dir, "grams")
            store = GramStore(folder, distributed=trainer.world_size > 1)
        tests = () if store is None and predictor.memo is None else splits.tests
        error = rollout_error(self.task, data, self.device)
        predictor.fit(
            splits.train, splits.validation, tests, store, self.weights, splits.copies, error
        )

    @property
    def weights(self) -> Tensor | None:
        """The weight of each output's class, if the twin is to have any."""
        return self.task.twin_weights() if self.is_weighted else None

    def training_step(self, batch: LoaderBatch, batch_idx: int) -> None:
        self.trainer.should_stop = True  # after one validation

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["is_twin"] = True  # its network's weights are random, and must not be loaded

    def _kernel(self) -> Kernel:
        """The network is scored in eval mode, so its twin has no dropout either.

        A BatchNorm is trained on batches, and in eval mode a new one would not normalise at all.
        """
        model = copy.deepcopy(self.task.model)
        return self._twin_of(without_noise(model if model.training else model.train()))

    def _fit_layers(self, data: object) -> None:
        if self._awaits_data:
            fit_to_data(self.task, data)
            self.predictor.kernel, self._awaits_data = self._kernel(), False

    def _splits(self, data: DataModule) -> _Splits:
        splits, samples = data.splits, self.task.twin_samples(data.splits)
        read = partial(Examples.of, prepare=self._prepare(data), seed=data.seed)
        train, tests = read(data.loader(samples)), map(data.loader, splits.tests.values())
        validation = read(data.loader(splits.val)) if splits.val else ()
        copies = []
        if self.copies:
            if splits.augmented is None or samples is not splits.train:
                raise ValueError(
                    f"twin.copies needs augmented samples, and this {type(data).__name__} draws "
                    "none. Switch its augmentation on, or set twin.copies to 0."
                )
            copies = [read(data.loader(splits.augmented), draw=d + 1) for d in range(self.copies)]
            if copies[0].batches.edges != train.batches.edges:
                raise ValueError(
                    "twin.copies needs one augmented sample for each training sample, and this "
                    f"{type(data).__name__} trains on crops. Set twin.copies to 0."
                )
        return _Splits(train, validation, list(map(read, tests)), copies)

    def _prepare(self, data: Any) -> Prepare:
        hooks = BatchHooks(data, self.task)
        return lambda batch: self.task.twin_example(move_data_to_device(hooks(batch), self.device))

    def _workload(self, splits: _Splits) -> Workload:
        (x, y), wants_exact = splits.train[0], self.exact or self.store is not None
        self.predictor.kernel = self.predictor.kernel.resolved(x)
        return Workload(
            self.predictor.kernel,
            self.predictor.kinds,
            x,
            samples=count_samples(splits.train),
            others=sum(map(count_samples, (splits.validation, *splits.tests))),
            outputs=y.shape[1],
            copies=len(splits.copies),
            is_weighted=self.weights is not None and not wants_exact,
            wants_exact=wants_exact,
            chooses_ridge=self.predictor.ridge is None,
            ridge=self.predictor.ridge,
            has_validation=bool(splits.validation),
        )
