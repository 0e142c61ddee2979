"""The base of all tasks: how they train, and how a file describes and rebuilds them."""

import inspect
import math
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import IO, Any, ClassVar, Literal, NoReturn, Self, cast

import fsspec
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.utilities import AttributeDict
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset
from torchmetrics import Metric

from zoo.data import batches
from zoo.data.base import DataModule, Splits
from zoo.data.batches import LoaderBatch
from zoo.data.namespaces import MEND, is_foreign
from zoo.data.preparation import DataSpec
from zoo.data.sampler import is_filler
from zoo.internals.lightning_modules import (
    attached_trainer,
    given_data,
    log_hyperparameters,
    searches_learning_rate,
)
from zoo.internals.pytree import tree_map_only
from zoo.layers.compiling import compiled
from zoo.layers.continuous_hidden import ContinuousHidden, continuous_layers
from zoo.layers.fitted import unfitted_layers
from zoo.runtime.documents import Document, Keywords, Settings, State
from zoo.saving import architecture, frozen, losses
from zoo.saving.checkpoint import FORMAT, loads, require_version, weights_in
from zoo.saving.spec import CHECKPOINT_KEY, ModelSpec, TaskSpec
from zoo.saving.values import name_of, plain
from zoo.saving.weights import NO_WEIGHT, load_weights
from zoo.task_models.base import TaskModel
from zoo.tasks import hooks, schedules
from zoo.tasks.accumulation import Accumulation
from zoo.tasks.epoch_tally import EpochTally, Rows
from zoo.tasks.fitted_layers import fit_to_data
from zoo.tasks.hyperparameters import hyperparameters_of
from zoo.tasks.ignoring import ignore_index_of
from zoo.tasks.mup_rates import with_mup_rates
from zoo.tasks.scored import Scored, restored

TASKS: dict[str | None, type["Task"]] = {}
"""Each task by its `saved_as`, which is what a file and a datamodule's description call it."""

_PREDICTING = ("forward", "predict", "network", "rollout", "_step", "_standardised")


def _adamw(weights: Iterable) -> Optimizer:
    # With the class itself as the default, the parser would hand its settings to any other class.
    return torch.optim.AdamW(weights)


class Task(TaskModel, Scored):
    """The base of the tasks: a network with its loss, optimiser, schedule and scores.

    A subclass names its headline score in `metric`, and gives `default_loss`, `loss_of`,
    `twin_example`, `new_metric` and `update_metric`. With a `saved_as` of its own, `zoo.load`
    builds it again from `arguments()`, once its module is imported.

    Arguments that describe the data, such as its statistics, come from our datamodule when a
    Trainer runs the task. Those that were given stay, and so do those of trained or loaded weights.

    Args:
        model: The network. It takes a batch's inputs, in its `view`.
        loss: A function of the output and the target. By default the task's usual one.
        optimizer: A function of the parameters, such as an optimiser's class. By default AdamW.
        schedule: "cosine" or "constant", each after the warm-up; or a function from the optimiser
            to a scheduler.
        schedule_interval: When that scheduler steps. By default `OneCycleLR` and `CyclicLR` do
            after each step, and all others after each epoch.
        warmup: Share of the steps over which the learning rate rises from zero.
        compile: Train through `torch.compile`. Scores and checkpoints are the plain network's.
        link: The "softmax" or "sigmoid" that the network ends with. Cross-entropy then takes the
            logarithm of a softmax. With "auto" the commands find it, unless the network has a loss
            of its own, and a regression on such outputs keeps the targets' own units.
    """

    saved_as: ClassVar[str | None] = None
    """What a file and a datamodule call the task. Stating a new name enters it in `TASKS`."""
    data_task: ClassVar[str | None] = None
    """The `task` in the description of the data that it takes. With None it takes any."""
    _lr: float | None = None
    """The learning rate, if one was set on the task."""
    _penalised: Sequence[ContinuousHidden] = ()
    """The layers whose roughness is added to the loss that is minimised, but not to that logged."""

    def __init_subclass__(cls) -> None:
        name = vars(cls).get("saved_as")
        if name and TASKS.get(name, cls).__module__ == cls.__module__:  # no other module's is taken
            TASKS[name] = cls
        if cls.update_metric is not _owner(cls, "rows_to_count").update_metric:
            cls.rows_to_count = Task.rows_to_count  # type: ignore[method-assign]  # it may need more

    def __init__(
        self,
        model: nn.Module,
        *,
        loss: nn.Module | Callable[..., Tensor] | None = None,
        optimizer: Callable[[Iterable], Optimizer] = _adamw,
        schedule: Literal["cosine", "constant"] | Callable[[Optimizer], LRScheduler] = "cosine",
        schedule_interval: Literal["epoch", "step"] | None = None,
        warmup: float = 0.05,
        compile: bool = False,
        link: Literal["auto", "softmax", "sigmoid"] | None = "auto",
    ) -> None:
        super().__init__()
        if not (callable(schedule) or schedule in ("cosine", "constant")):
            raise ValueError(f"schedule must be 'cosine', 'constant' or a function: {schedule!r}")
        if not 0 <= warmup < 1:
            raise ValueError(f"warmup must be at least 0 and below 1, not {warmup}")
        self.model, self.loss, self.optimizer = model, loss or self.default_loss(), optimizer
        self.schedule, self.schedule_interval, self.warmup = schedule, schedule_interval, warmup
        self.compiles, self.link = compile, link
        self.origin: Document = {}
        """The run's id and its recipe, as plain values. Checkpoints hold them."""
        self.lacking: list[str] = []
        """Which of `objects` it was trained with before it was saved, and has not been given."""
        self.needs_loss = False
        """Whether it may not train without the lacking loss. A file of format 1 only warns."""
        self._has_own_loss = loss is not None
        self.handed_over: list[str] = []
        """The hooks that call those of a network that is a LightningModule."""
        self.accumulation = Accumulation()
        self._given: Keywords = {}
        self._adopted: Keywords = {}
        self._is_settled = False
        self._optimizer_lr: float | None = None
        """The rate that the optimiser was built with, of which its schedule takes shares."""
        log_hyperparameters(self)

    @property
    def lr(self) -> float:
        """The learning rate before any schedule: the optimiser's, until you or a `Tuner` set it.

        It then holds for every group of weights, in saved files, and over a checkpoint that
        training continues from. `OneCycleLR` and `CyclicLR` have their own rates, and refuse it.
        """
        if self._lr is not None:
            return self._lr
        if not self._builds_optimizer:  # so a Tuner does not report a rate that nothing reads
            raise AttributeError("lr")
        return float(self.optimizer(list(self.parameters())).param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float | None) -> None:
        self._lr = None if value is None else float(value)

    @property
    def _builds_optimizer(self) -> bool:
        return getattr(self.configure_optimizers, "__func__", None) is Task.configure_optimizers

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers get. Unlike `hparams`, it enters no checkpoint, and so overrides nothing."""
        trainer = attached_trainer(self)
        data = getattr(trainer, "datamodule", None)
        taken = data.hparams_initial if data else {}  # Lightning refuses two values of one key
        ours = hyperparameters_of(
            self.model,
            trainer.optimizers if trainer else (),
            {"task": self, "loss": self.loss, "schedule": self.schedule},
            **self.arguments() | {"compile": self.compiles},
        )
        ours = {key: value for key, value in ours.items() if key not in taken}
        return AttributeDict({**ours, **super().hparams_initial})

    def configure_data(self) -> None:
        """Take up the arguments that describe the data, which a subclass names with their defaults.

        It is called by `take`, and again when a datamodule adds those that were not given.
        """

    def take(self, **arguments: object) -> None:
        """Take a constructor's arguments for `configure_data`. One that is None was not given."""
        self._given |= {name: value for name, value in arguments.items() if value is not None}
        self.configure_data(**self._given)

    def adopt(self, arguments: Settings, for_good: bool = True) -> None:
        """Fill in what was not given, unless the weights depend on the present values already."""
        if self._is_settled:
            return
        asked = inspect.signature(self.configure_data).parameters.keys() - self._given.keys()
        adopted = plain({name: value for name, value in arguments.items() if name in asked})
        if adopted or self._adopted:
            self.configure_data(**adopted, **self._given)
        self._adopted, self._is_settled = adopted, for_good

    def meet(self, data: object, stage: str) -> None:
        if not self._is_settled:
            arguments = hooks.task_arguments(data, self) if isinstance(data, DataModule) else {}
            self.adopt(arguments, stage == "fit")

    def configure_callbacks(self) -> list:
        """Lightning calls it before it trips over a datamodule of the other namespace."""
        for data in getattr(self.trainer, "datamodule", None), *given_data(self.trainer):
            if is_foreign(type(data)):
                raise TypeError(
                    f"{type(data).__name__} is built on lightning.pytorch, and this Trainer is "
                    f"that of pytorch_lightning. {MEND} Or give the Trainer its loaders."
                )
        return []

    def setup(self, stage: str) -> None:
        was_settled = self._is_settled and not unfitted_layers(self)
        super().setup(stage)
        if stage == "fit":
            fit_to_data(self, self._training_data)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            is_average = isinstance(callback, WeightAveraging | StochasticWeightAveraging)
            if is_average and not was_settled:  # it has copied the task without its statistics
                callback.setup(self.trainer, self, stage)

    def arguments(self) -> Keywords:
        """Return the constructor's plain arguments, except those that the weights hold."""
        schedule = {} if callable(self.schedule) else {"schedule": self.schedule}
        link = {} if self.link in ("auto", None) else {"link": self.link}
        return {
            **schedule,
            **link,
            "schedule_interval": self.schedule_interval,
            "warmup": self.warmup,
        }

    def objects(self) -> list[str]:
        """The names of the constructor's other arguments that were given, which are objects."""
        given = self._has_own_loss, self.optimizer is not _adamw, callable(self.schedule)
        return list(compress(("loss", "optimizer", "schedule"), given))

    @abstractmethod
    def default_loss(self) -> Callable[..., Tensor]:
        """Return the loss that is used unless one is given."""

    @abstractmethod
    def loss_of(self, prediction: Tensor, batch: LoaderBatch) -> Tensor:
        """Return `self.loss` of a batch and what `predict` gave for it, as one number."""

    def loss_weight(self, prediction: Tensor, batch: LoaderBatch) -> Tensor | int:
        """What `loss_of` is a mean over: by default, so many samples."""
        return len(prediction)

    @abstractmethod
    def twin_example(self, batch: LoaderBatch) -> tuple[batches.Inputs, Tensor]:
        """Return what the model is given, and the output that the twin is to regress on.

        A NaN in that output means that there is no target there.
        """

    def rows_to_count(self, prediction: Tensor, batch: LoaderBatch) -> Rows | None:
        """Return what `count_rows` needs of a training batch, so that many are counted at once.

        It is called after `loss_of`. With None, `update_metric` counts the batch at once.
        """
        return None

    def count_rows(self, metric: Metric, *rows: Tensor) -> None:
        """Count the joined rows of some batches: by default their predictions and targets."""
        self.update_metric(metric, rows[0], rows)

    def _count_rows(self, *rows: Tensor) -> None:
        self.count_rows(self._metrics["train"], *rows)

    def twin_samples(self, splits: Splits) -> Dataset:
        """What the twin is fitted on: the training samples, not augmented."""
        return splits.train

    def twin_weights(self) -> Tensor | None:
        """Return the weight of each class in the twin's squared error, if they differ."""
        return None

    def distance(self, prediction: Tensor, other: Tensor, batch: LoaderBatch) -> Tensor:
        """Return how far two predictions for a batch are apart, `[rows]`: by default, |a - b|."""
        return (prediction - other).square().sum(1).sqrt()

    def mean_distance(self, triples: Iterable[tuple[Tensor, Tensor, LoaderBatch]]) -> float:
        """Return the mean `distance` over triples of a prediction, another, and their batch."""
        return torch.cat([self.distance(*triple) for triple in triples]).double().mean().item()

    def training_step(self, batch: LoaderBatch, batch_idx: int) -> Tensor:
        trainer = self.trainer
        counts = not is_filler(trainer.train_dataloader, batch_idx)
        prediction = self.predict(batch)
        self.accumulation.begin_batch(trainer)
        weight = self.loss_weight(prediction, batch) if counts else 0
        # A mean over nothing is NaN. This 0 has the gradients that other ranks wait for.
        loss = self.loss_of(prediction, batch) if weight else prediction[:0].sum()
        rows = self.rows_to_count(prediction.detach(), batch) if counts else None
        self._score("train", prediction, batch, counts and rows is None)
        self._tally.add(loss, weight, rows)
        for layer in self._penalised if weight else ():
            loss = loss + layer.penalty()
        if not self.accumulation.is_split:
            return loss
        self.accumulation.measure(trainer, self.loss_of, prediction, batch)
        return self.accumulation.scaled(trainer, loss, weight)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.accumulation.finish_step(self.parameters())

    def on_validation_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            for config in self.trainer.lr_scheduler_configs:
                if config.frequency == schedules.AT_VALIDATION:
                    score = self.trainer.callback_metrics[config.monitor]  # type: ignore[index]
                    self.lr_scheduler_step(config.scheduler, score)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self._builds_optimizer and self._lr not in (None, self._optimizer_lr):
            self.trainer.strategy.setup_optimizers(self.trainer)  # a `LearningRateFinder` set it

    def on_train_start(self) -> None:
        self.on_train_epoch_start()  # a run that resumes mid-epoch skips that hook
        self.accumulation = Accumulation()
        self._penalised = [layer for layer in continuous_layers(self.model) if layer.roughness]
        for optimizer in self.trainer.optimizers:
            with_mup_rates(optimizer, self.model)
        if self.compiles:
            self._compiled = compiled(self.model)

    def on_train_end(self) -> None:
        self._compiled = None

    def on_train_epoch_start(self) -> None:
        self._tally = EpochTally(self._count_rows)

    def on_train_epoch_end(self) -> None:
        if "train" not in self._metrics:
            return
        self._tally.settle()
        sums = torch.tensor([self._tally.loss, self._tally.weight], device=self.device)
        total, weight = self.trainer.strategy.reduce(sums).tolist()
        # A search raises the rate until the loss diverges.
        if not (math.isfinite(total) or searches_learning_rate(self.trainer)):
            raise self.diverged("The loss", total)
        self.log("train_loss", total / (weight or 1), prog_bar=True)
        self._log_scores(["train"])

    def diverged(self, what: str, value: float) -> FloatingPointError:
        return FloatingPointError(
            f"{what} became {value} in epoch {self.current_epoch}. "
            "Lower the learning rate, or scale the data."
        )

    def epoch_state(self) -> State:
        """What this rank has counted in the epoch so far."""
        self._tally.settle()
        metric = self._metrics.get("train")
        return {
            "loss": self._tally.loss,
            "weight": self._tally.weight,
            "metric": metric and tree_map_only(Tensor, Tensor.cpu, metric.metric_state),
        }

    def load_epoch_state(self, state: State) -> None:
        self._tally.loss, self._tally.weight = state["loss"], state["weight"]
        if state["metric"]:
            self._metrics["train"] = restored(self.new_metric(), state["metric"]).to(self.device)

    def configure_optimizers(self) -> Any:
        if self.needs_loss:
            raise ValueError(
                "The task was trained with a loss that is code, which no file holds. To train on, "
                "give it to load_from_checkpoint as loss=..., or pass loss=None for the default. "
                "zoo.load takes a task that has it: model=Task(network, loss=...)."
            )
        if self.lacking:
            warnings.warn(
                f"No file holds a task's {' or '.join(self.lacking)}, so training goes on with the "
                "default. To keep yours, give it to load_from_checkpoint as an argument.",
                stacklevel=1,
            )
        optimizer = self.optimizer([w for w in self.parameters() if w.requires_grad])
        if self._lr is not None:
            for settings in optimizer.defaults, *optimizer.param_groups:
                settings["lr"] = self._lr
        self._optimizer_lr = float(optimizer.param_groups[0]["lr"])
        if callable(self.schedule):
            scheduler = self.schedule(optimizer)
            if self._lr is not None and schedules.sets_own_rates(scheduler):
                raise ValueError(
                    f"lr would have no effect, since {type(scheduler).__name__} sets the rates "
                    "itself. Give it the rate, and set lr to None."
                )
            return self.scheduled(optimizer, scheduler)
        decays = self.schedule == "cosine"
        scheduler = schedules.warmed_up(optimizer, self.trainer, self.warmup, decays)
        config = {"scheduler": scheduler, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def scheduled(self, optimizer: Optimizer, scheduler: LRScheduler) -> Document:
        """What `configure_optimizers` gives for a scheduler that the user has chosen."""
        config = schedules.config_of(scheduler, self, self.schedule_interval)
        return {"optimizer": optimizer, "lr_scheduler": config}

    def state_metadata(self) -> Document:
        """A `state_dict` is all that comes back from the processes of `ddp_spawn`."""
        data = self.trained_on and self.trained_on.to_document()
        return {"adopted": self._adopted, "trained_on": data}

    def before_loading(self, state: Mapping[str, Tensor], metadata: Settings) -> None:
        self.adopt(metadata.get("adopted", self._adopted))
        if data := metadata.get("trained_on"):
            self.trained_on = DataSpec.from_document(data)
        super().before_loading(state, metadata)

    def on_save_checkpoint(self, checkpoint: State) -> None:
        if not all(weight.isfinite().all() for weight in self.parameters()):
            raise self.diverged("A weight", math.nan)
        data = self.trained_on or self._described_data()  # a later test's statistics may differ
        spec = ModelSpec(architecture.describe(self.model), self.task_spec(), data)
        checkpoint |= {"zoo_version": FORMAT.version, CHECKPOINT_KEY: spec.to_document()}
        checkpoint.get("state_dict", {}).pop(NO_WEIGHT, None)
        checkpoint |= {"optimizer_lr": self._optimizer_lr, **self.origin}

    def on_load_checkpoint(self, checkpoint: State) -> None:
        require_version(checkpoint)
        if self._lr is not None and self._builds_optimizer:
            schedules.rebase(checkpoint, self._lr)
        if checkpoint.get("zoo_version") == 1:  # then every network was trained by the task
            self.automatic_optimization = True
            while self.handed_over:
                delattr(self, self.handed_over.pop())
        if (spec := ModelSpec.in_checkpoint(checkpoint)) and spec.task:
            self.trained_on, self.raw_units = spec.data, spec.task.raw_units

    def task_spec(self) -> TaskSpec:
        """Return what a file holds of the task, from which `from_spec` builds it again."""
        cls, listed = type(self), TASKS.get(self.saved_as)
        is_same = all(
            getattr(cls, name, None) is getattr(listed, name, None) for name in _PREDICTING
        )
        return TaskSpec(
            name=self.saved_as,
            own_class=None if is_same else name_of(cls),
            arguments=plain(self.arguments()),
            objects=self.objects(),
            loss=losses.describe(self.loss) if self._has_own_loss else None,
            raw_units=self.raw_units,
            lr=self._lr,
            frozen=frozen.describe(self.model),
            ignore_index=ignore_index_of(self.loss),
        )

    @classmethod
    def require_saved_as(cls, saved: TaskSpec | None) -> TaskSpec:
        """Return a saved task's spec, if this class can stand in for that task."""
        if saved is None or cls.saved_as != saved.name:
            name = saved and saved.name
            raise ValueError(f"It was saved for the task {name!r}, not for a {cls.__name__}")
        return saved

    @classmethod
    def from_spec(cls, spec: ModelSpec, model: nn.Module | None = None, **overrides: Any) -> Self:
        """Build a saved task with random weights. `Task` itself finds the class in `TASKS`.

        Args:
            spec: As a model file or a checkpoint holds it.
            model: A network that stands in for the described one.
            overrides: Arguments of the constructor, in place of the saved ones.
        """
        if spec.task and (cls is Task or cls in TASKS.values()):
            listed = _listed(spec.task)
            cls = cast(type[Self], listed) if cls is Task else cls
        saved = cls.require_saved_as(spec.task)
        asked = inspect.signature(cls).parameters
        takes_model = "model" in asked or any(p.kind is p.VAR_POSITIONAL for p in asked.values())
        if model is not None or takes_model:  # a subclass may build its own
            overrides["model"] = architecture.build(spec.architecture, model)
        task = cls._from_saved(saved, overrides)
        task.trained_on = spec.data
        frozen.freeze(task.model, saved.frozen)
        return task

    @staticmethod
    def around(model: TaskModel) -> "Task":
        """Return the task that a loaded model stands for, with the same network and statistics."""
        task = _listed(model.saved)._from_saved(model.saved, {"model": model.model})
        task.adopt({})
        if weights := list(model.parameters()):  # the loss follows them
            task.to(weights[0].device)
            if all(weight.dtype == torch.float64 for weight in weights):
                task.double()
        for name, buffer in model.named_buffers(recurse=False):
            setattr(task, name, buffer)
        if isinstance(task.loss, nn.Module):
            task.loss.train(model.training)
        task.training, task.trained_on = model.training, model.trained_on
        task.raw_units = model.raw_units
        return task

    @classmethod
    def _from_saved(cls, saved: TaskSpec, overrides: Keywords) -> Self:
        asked = inspect.signature(cls).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in asked.values())
        arguments = {k: value for k, value in saved.arguments.items() if takes_any or k in asked}
        if "loss" in saved.objects and "loss" not in overrides:
            if saved.loss and cls in TASKS.values():  # a subclass may give its own
                arguments["loss"] = losses.build(saved.loss)
            else:
                arguments.pop("class_weights", None)
        task = cls(**arguments | overrides)
        task.lacking = [name for name in saved.objects if name not in [*task.objects(), *overrides]]
        task.needs_loss = "loss" in task.lacking and saved.knows_losses
        task.raw_units = saved.raw_units
        if task._lr is None and not {"optimizer", "schedule"}.intersection(overrides):
            task.lr = saved.lr
        if "loss" in task.lacking and saved.ignore_index is not None:
            task.loss.ignore_index = saved.ignore_index  # type: ignore[union-attr]  # for the scores
        return task

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike | IO[bytes],
        map_location: str | torch.device | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **kwargs: object,
    ) -> Self:
        """As Lightning's, but it builds the network too, and never runs code from the file.

        It loads on the CPU, unless `map_location` names a device. `kwargs` go to the constructor:
        `model` for a network of your own, and `loss`, `optimizer` and `schedule` to train on with.
        """
        if weights_only is False:
            raise ValueError("weights_only=False could run code from the file, and is refused")
        if isinstance(checkpoint_path, str | os.PathLike):
            with fsspec.open(name := os.fspath(checkpoint_path), expand=False) as stream:
                saved = loads(stream.read(), name)
        else:
            saved = loads(checkpoint_path.read(), name := "The checkpoint")
        weights = weights_in(saved, name)
        require_version(saved)
        arguments = {**saved.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}), **kwargs}
        if spec := ModelSpec.in_checkpoint(saved):
            task = cls.from_spec(spec, **arguments)
        elif "model" in arguments:
            task = cls(**arguments)
        else:
            raise ValueError(f"{name} does not describe its network: pass model=Net()")
        task.on_load_checkpoint(saved)
        weights = weights if arguments.get("loss") else task.with_own_loss(weights)
        if left_out := load_weights(task, weights, strict is not False):
            warnings.warn(f"Some weights were not loaded:{left_out}", stacklevel=2)
        return task.to(map_location) if isinstance(map_location, str | torch.device) else task


def _owner(cls: type[Task], name: str) -> type[Task]:
    """Return the class that defines a method."""
    return next(base for base in cls.__mro__ if name in vars(base))


def _listed(saved: TaskSpec) -> type[Task]:
    """Return the class in `TASKS` that predicts as the saved task did."""
    if own := saved.own_class:
        raise ValueError(
            f"Its task is a {own}, which predicts in a way of its own, and a file holds no "
            f"code. Pass one from Python: zoo.load(source, model={own}(network))."
        )
    if saved.name not in TASKS:
        raise ValueError(
            f"Its task is {saved.name!r}. Upgrade continuum-zoo, or import the module that "
            "defines that task."
        )
    return TASKS[saved.name]


class Bare(Task):
    """A network that was saved without a task. It gives its outputs as they are, and no more."""

    saved_as = "bare"

    def default_loss(self) -> Callable[..., Tensor]:
        return nn.MSELoss()

    def setup(self, stage: str) -> None:
        if stage != "predict":
            self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError("The network has no task. Give it one, such as Classification(model).")

    loss_of = twin_example = new_metric = update_metric = _refuse
