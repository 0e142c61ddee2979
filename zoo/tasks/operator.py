"""A function for each sample, or the next frames of a trajectory."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchmetrics import Metric

from zoo.data import batches
from zoo.data.base import Splits
from zoo.data.batches import LoaderBatch, unpack
from zoo.data.functions.trajectories import Trajectories, until
from zoo.data.statistics import standardise
from zoo.layers.functions.bases import Expansion, modes_held
from zoo.layers.functions.interpolation import periods_of
from zoo.layers.functions.sampling import Box, Points
from zoo.layers.precision import full_precision
from zoo.metric_specs import NRMSE, RELATIVE_L2
from zoo.models.registry import origin_of
from zoo.runtime.documents import Document, Keywords, State
from zoo.saving.spec import ModelSpec
from zoo.task_models.operator import ByChannel, Error, OperatorModel, by_channel
from zoo.tasks.derivatives import Mesh, SampledFunction
from zoo.tasks.epoch_tally import Rows
from zoo.tasks.metrics import (
    MeanRelativeL2,
    Norm,
    nrmse,
    relative_h1,
    relative_l2,
    standardised_l2,
)
from zoo.tasks.physics import Residual, relative_residual
from zoo.tasks.task import Task

_WEIGHTS = {"data_weight": 1.0, "h1_weight": 0.0, "residual_weight": 1.0}
"""The factors of the loss's terms, with their defaults."""
_SELDOM_SET = {"duration_channels": [], "nrmse": False, "paired_share": 1.0}


class OperatorRegression(OperatorModel, Task):
    """A function for each sample, or the next frames of a trajectory.

    It maps values `[n, in_channels, *points]` to `[n, out_channels, *queries]`. The model works in
    standard units, and the task takes and gives the data's own, at any points.

    Loss and metric are the mean over samples of |prediction - target| / |target|, in the
    quadrature's L2 norm over all channels and steps. For `standardised_l2` both are first put in
    standard units, channel by channel. The papers' `relative_l2` is in the data's own. Targets that
    are too small to divide by are counted as `<split>_zero_targets`.

    Another `loss` is given the prediction and the target in the data's units, both 0 at padding,
    and the quadrature weights too if it has a parameter `weights`. Training minimises

        data_weight * loss + h1_weight * relative H1 error + residual_weight * relative residual.

    The H1 norm has |e|^2 = int e^2 + |grad e|^2, with lengths as shares of the box around the
    points. Scores and the twin depend on none of these factors.

    A stepper that was trained on a whole grid always steps on that grid. Input on another one is
    interpolated to it, and the frames back. So it gains no detail from a finer grid, and refuses
    masks and scattered points.

    Args:
        model: The network.
        input_mean: The training inputs' mean, for each channel. Checkpoints hold all four.
        input_std: Their standard deviation. A channel with 0 was constant, and is ignored.
        target_mean: The training targets' mean, for each channel.
        target_std: Their standard deviation. A channel with 0 is predicted to be its mean.
        history: For trajectories, the frames that the first input channels hold.
        increments: For trajectories, the model gives a step's change, and not the next frame.
        view: For a model of vectors or of clouds, how a function becomes one.
        error: "standardised", the default for a user's files, or "relative", for all other data.
        forcing_channels: For trajectories, how many of the last input channels hold a forcing.
        weight_scale: The factor that turns the quadrature weights into the model's.
        duration_channels: For uneven time steps, the input channels whose sum is a step's duration.
            The model's change is then for a step of the mean duration.
        nrmse: Also score by PDEBench's nRMSE, as its files are by default.
        paired_share: The share of the training inputs that have targets. The others' are NaN.
        data_weight: The factor of `loss`. With 0, the other terms train alone.
        h1_weight: The factor of the error in the H1 norm, which counts the gradient too. It
            comes from differences between neighbours, around the ends too for a periodic model.
        residual: A function of the input and the prediction, each a `SampledFunction`. It returns
            `[n, channels, *queries]`, which is 0 where its equation holds, or a tuple of such.
            A recipe names it by its import path. No file holds it, so predicting never runs it.
        residual_weight: The factor of the residual's L2 norm, relative to that of a wrong answer:
            a smooth wave with the targets' mean and standard deviation.

    The data gives each of the arguments up to `paired_share` that is None.
    """

    saved_as = data_task = "operator"

    def __init__(
        self,
        model: nn.Module,
        input_mean: ByChannel | None = None,
        input_std: ByChannel | None = None,
        target_mean: ByChannel | None = None,
        target_std: ByChannel | None = None,
        history: int | None = None,
        increments: bool = True,
        view: Document | None = None,
        error: Error | None = None,
        forcing_channels: int | None = None,
        weight_scale: float | None = None,
        duration_channels: Sequence[int] | None = None,
        nrmse: bool | None = None,
        paired_share: float | None = None,
        data_weight: float = 1.0,
        h1_weight: float = 0.0,
        residual: Residual | None = None,
        residual_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        self.data_weight, self.h1_weight = data_weight, h1_weight
        self.residual, self.residual_weight = residual, residual_weight
        self._latest_errors: list[Rows] = []
        for name in _WEIGHTS:
            if not 0 <= (weight := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {weight}")
        self._wants_increments, self._loss_takes_weights = increments, _takes_weights(self.loss)
        self.take(
            input_mean=input_mean,
            input_std=input_std,
            target_mean=target_mean,
            target_std=target_std,
            history=history,
            view=view,
            error=error,
            forcing_channels=forcing_channels,
            weight_scale=weight_scale,
            duration_channels=duration_channels,
            nrmse=nrmse,
            paired_share=paired_share,
        )

    def arguments(self) -> Keywords:
        names = "history", "increments", "error", "forcing_channels", "weight_scale"
        own = {name: getattr(self, name) for name in names} | {"view": self._layout}
        for name, usual in (_WEIGHTS | _SELDOM_SET).items():
            if getattr(self, name) != usual:
                own[name] = getattr(self, name)
        return own | super().arguments()

    def objects(self) -> list[str]:
        return super().objects() + (["residual"] if self.residual else [])

    def configure_optimizers(self) -> Any:
        if "residual" in self.lacking:
            raise ValueError(
                "The task was trained with a residual, which is code that no file holds. To train "
                "on, give it as residual=..., or pass residual=None to do without."
            )
        if not (self.residual and self.residual_weight):
            if not (self.data_weight or self.h1_weight):
                raise ValueError("With data_weight 0, the task needs an h1_weight or a residual")
            if self.paired_share < 1:
                raise ValueError("Only a task with a residual can train on inputs without targets")
        return super().configure_optimizers()

    def on_train_batch_start(self, batch: LoaderBatch, batch_idx: int) -> None:
        if self.global_step == batch_idx == 0:
            _check_modes(self.model, unpack(batch).inputs.get("queries"))
            if self.error == "relative" and not self._has_own_loss:
                _warn_of_drowned_channels(self.target_mean, self.target_std)

    def default_loss(self) -> Callable[..., Tensor]:
        return self._mean_error

    def loss_of(self, prediction: Tensor, batch: LoaderBatch) -> Tensor:
        terms = []
        if self.residual and self.residual_weight:
            terms.append(self.residual_weight * self._residuals(prediction, batch).mean())
        count, (prediction, batch) = len(prediction), self._paired(prediction, batch)
        if share := len(prediction) / count / self.paired_share:  # 1 on average
            y, weights = self.weighted_targets(batch)
            prediction, y = prediction.where(weights > 0, 0), y.to(prediction.dtype)
            if self.data_weight:
                extra = {"weights": weights} if self._loss_takes_weights else {}
                terms.append(share * self.data_weight * self.loss(prediction, y, **extra))
            if self.h1_weight:
                norm = partial(relative_h1, _meshes(batch)[1], periods_of(self.model))
                errors = self.errors_of(prediction, y, weights, norm=norm)[0]
                terms.append(share * self.h1_weight * errors.mean().to(self._precision))
        return sum(terms[1:], terms[0])

    def _residuals(self, prediction: Tensor, batch: LoaderBatch) -> Tensor:
        assert self.residual
        given, asked = _meshes(batch)
        x = unpack(batch).inputs
        values = self._raw(x["values"])
        if self.history:  # each step's own input
            inputs = [values]
            for step, frame in enumerate(prediction.unbind(1)[:-1], 1):
                inputs.append(self._next_input(inputs[-1], frame, x.get("forcing"), step))
            values = torch.stack(inputs, 1)
        f = SampledFunction(values, given)
        mean, std = (
            by_channel(part, asked.weights) for part in (self.target_mean, self.target_std)
        )
        with full_precision(prediction):
            u = SampledFunction(prediction, asked)
            return relative_residual(self.residual, f, u, mean, std).to(self._precision)

    def _paired(self, prediction: Tensor, batch: LoaderBatch) -> tuple[Tensor, LoaderBatch]:
        """The samples of a batch that have targets."""
        if self.paired_share == 1:
            return prediction, batch
        samples = unpack(batch)
        rows: Any = (~samples.targets.flatten(1).isnan().any(1)).nonzero()[:, 0]
        weights = (
            samples.weights if len(samples.weights) < len(prediction) else samples.weights[rows]
        )
        return prediction[rows], (samples.take(rows), samples.targets[rows], weights)

    def errors(self, prediction: Tensor, batch: LoaderBatch) -> tuple[Tensor, Tensor]:
        """Each sample's error, and whether its target is too small to divide by."""
        return self.errors_of(prediction, *self.weighted_targets(batch))

    def weighted_targets(self, batch: LoaderBatch) -> tuple[Tensor, Tensor]:
        """The targets, and quadrature weights that broadcast against them."""
        samples = unpack(batch)
        y, weights = samples.targets, samples.weights
        if not self.history:
            return y, weights
        if (steps := samples.inputs.get("steps")) is None:
            return y, weights[:, None]
        return y, until(steps, weights[:, None].expand_as(y[:, :, :1]))

    def errors_of(
        self,
        prediction: Tensor,
        target: Tensor,
        weights: Tensor,
        channels: slice = slice(None),
        norm: Norm = relative_l2,
    ) -> tuple[Tensor, Tensor]:
        """As `errors`, for some of the `channels`, with weights that broadcast against them."""
        if self.error == "relative":
            return norm(prediction, target, weights, self.target_size)
        frame = target[:, 0] if self.history else target
        mean, std = (
            by_channel(statistic[channels] if statistic.ndim else statistic, frame)
            for statistic in (self.target_mean, self.target_std)
        )
        return standardised_l2(prediction, target, weights, mean, std, norm)

    def distance(self, prediction: Tensor, other: Tensor, batch: LoaderBatch) -> Tensor:
        return self.errors_of(prediction, other, self.weighted_targets(batch)[1])[0]

    def new_metric(self) -> Metric:
        further = {RELATIVE_L2: self.error != "relative", NRMSE: self.nrmse}
        return MeanRelativeL2(self.metric, [name for name in further if further[name]])

    def update_metric(self, metric: Metric, prediction: Tensor, batch: LoaderBatch) -> None:
        prediction, batch = self._paired(prediction, batch)
        if not len(prediction):
            return
        y, weights = self.weighted_targets(batch)
        scores: tuple[Tensor, ...] = self.errors_of(prediction, y, weights)
        if self.error != "relative":
            scores += relative_l2(prediction, y, weights, self.target_size)[:1]
        if self.nrmse:
            scores += (nrmse(prediction, y, weights, unpack(batch).weights.ndim - 2),)
        metric.update(*scores)

    def rows_to_count(self, prediction: Tensor, batch: LoaderBatch) -> Rows | None:
        """The default loss has worked out each sample's error already."""
        errors = self._latest_errors.pop() if self._latest_errors else None
        is_ours = type(self).loss_of is OperatorRegression.loss_of  # another may call it on more
        return errors if is_ours and self.error == "relative" and not self.nrmse else None

    def count_rows(self, metric: Metric, *rows: Tensor) -> None:
        metric.update(*rows)

    def twin_example(self, batch: LoaderBatch) -> tuple[batches.Inputs, Tensor]:
        samples = unpack(batch)
        x, y, weights = samples.inputs, samples.targets, samples.weights
        y = y[:, 0] if self.history else y
        target = standardise(y, self._origin(x["values"], y), self._unit(x["values"], y))
        target = target.to(self._precision).where(weights > 0, torch.nan)
        return self._view.example(self._standardised(x), target)

    def twin_samples(self, splits: Splits) -> Dataset:
        """For trajectories, one step from the start of each training window."""
        windows = splits.augmented
        if isinstance(windows, Trajectories) and isinstance(splits.train, Trajectories):
            return replace(splits.train, rollout=1, window_stride=windows.window_stride)
        return splits.train

    @property
    def target_size(self) -> Tensor:
        """The training targets' root mean square, or 1 if they are all zero."""
        size = torch.hypot(self.target_mean, self.target_std).double().square().mean().sqrt()
        return size.where(size > 0, 1).to(self.target_std.dtype)

    def on_load_checkpoint(self, checkpoint: State) -> None:
        super().on_load_checkpoint(checkpoint)
        if (spec := ModelSpec.in_checkpoint(checkpoint)) and spec.task:
            saved = spec.task.arguments  # it was trained with these, whatever the data says
            self._given.pop("weight_scale", None)
            for name, default in ("error", "relative"), ("weight_scale", 1.0):
                if name not in self._given:
                    self._adopted[name] = saved.get(name, default)
            self.configure_data(**self._adopted, **self._given)

    def _mean_error(self, prediction: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        errors, is_zero = self.errors_of(prediction, target, weights)
        if self.training and errors.requires_grad:
            self._latest_errors[:] = [(errors.detach(), is_zero)]
        return errors.mean().to(self._precision)


def _check_modes(model: nn.Module, queries: Points | None) -> None:
    """No score on the training grid would show that the answer is wrong between its points.

    A number of modes that the user has chosen draws a warning, and the class's default is refused.
    """
    if isinstance(queries, Tensor | None) or not getattr(model, "ends_in_expansion", True):
        return
    bases = [module for module in model.modules() if isinstance(module, Expansion)]
    try:
        if not bases or (basis := bases[-1]).is_resolved_by(queries):
            return
    except ValueError:  # the last basis of a user's model may lie on another domain
        return
    counts = [len(axis) for axis in queries]
    problem = (
        f"The output's {list(basis.modes)} {basis.name} modes are too many for a grid of {counts} "
        "points, so answers between those points will be unreliable."
    )
    for name, arguments in filter(None, map(origin_of, model.modules())):
        if arguments.get("modes", 0) is None and arguments.get("out_modes") is None:
            held = min(modes_held(basis.name, count) for count in counts)
            raise ValueError(f"{problem} Build the {name} with modes={held}, or fewer.")
    warnings.warn(f"{problem} To predict on a finer grid, lower out_modes.", stacklevel=1)


def _warn_of_drowned_channels(mean: Tensor, std: Tensor) -> None:
    """One norm over all channels is blind to a channel in much smaller units."""
    sizes = torch.hypot(mean, std)
    varying = sizes[(std > 0).expand_as(sizes)]
    if len(varying) and varying.max() > 100 * varying.min():
        warnings.warn(
            f"The target's channels range in size from {varying.min():.3g} to {varying.max():.3g}, "
            "so the relative L2 error, as loss and as score, all but ignores the small ones. "
            "If they matter, set task.error to standardised.",
            stacklevel=1,
        )


def _meshes(batch: LoaderBatch) -> tuple[Mesh, Mesh]:
    """Where a batch's inputs are known, and its targets."""
    samples = unpack(batch)
    x, values = samples.inputs, samples.values
    points = x.get("points")
    if points is None:
        points = Box([(0, 1)] * (values.ndim - 2)).uniform_grid(values)
    weights = x.get("weights")
    if not isinstance(weights, Tensor):
        weights = values.new_ones(values.shape[2:])
    given = Mesh(points, weights.reshape(-1, 1, *values.shape[2:]))
    queries = x.get("queries")
    return given, Mesh(points if queries is None else queries, samples.weights)


def _takes_weights(loss: Callable[..., Tensor]) -> bool:
    function = loss.forward if isinstance(loss, nn.Module) else loss
    return not inspect.isbuiltin(function) and "weights" in inspect.signature(function).parameters
