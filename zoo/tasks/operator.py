"""A function for each sample, or the next frames of a trajectory."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchmetrics import Metric

from datamodules.base import Splits
from datamodules.functions.trajectories import Trajectories
from zoo import batches
from zoo.errors import require_positive
from zoo.layers.functions.bases import Expansion
from zoo.layers.functions.sampling import Points, Weights, as_real, require_channels
from zoo.tasks.function_views import Inputs, view_for
from zoo.tasks.relative_l2 import MeanRelativeL2, relative_l2
from zoo.tasks.task import Task

Model = Callable[[Any], Tensor]
ByChannel = float | Sequence[float]


class OperatorRegression(Task):
    """The model works in standard units. The task takes and gives the data's own, at any points.

    Loss and metric are the mean over samples of |prediction - target| / |target|, in the
    quadrature's L2 norm over all channels and steps. A target that is zero everywhere has no
    relative error: it is measured against the training targets' root mean square instead, and
    counted as `<split>_zero_targets`.

    Another `loss` is given the prediction and the target in the data's units, both 0 at padding,
    and the quadrature weights too if it has a parameter `weights`.

    Args:
        input_mean: The training inputs' mean, for each channel. Checkpoints hold all four.
        input_std: Their deviation.
        target_mean: The training targets' mean, for each channel.
        target_std: Their deviation.
        history: For trajectories, the frames that the first input channels hold.
        increments: For trajectories, the model gives a step's change, and not the next frame.
        view: For a model of vectors or of clouds, how a function becomes one. The data gives it.
    """

    saved_as, metric = "operator", "relative_l2"
    input_mean: Tensor
    input_std: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self,
        model: nn.Module,
        input_mean: ByChannel = 0.0,
        input_std: ByChannel = 1.0,
        target_mean: ByChannel = 0.0,
        target_std: ByChannel = 1.0,
        history: int | None = None,
        increments: bool = True,
        view: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        if history is not None:
            require_positive(history=history)
        self.history, self.increments = history, increments and history is not None
        for side, mean, std in (
            ("input", input_mean, input_std),
            ("target", target_mean, target_std),
        ):
            mean_, std_ = (torch.tensor(v, dtype=torch.get_default_dtype()) for v in (mean, std))
            if not (std_ > 0).all():
                raise ValueError(f"{side}_std must be above 0, not {std}")
            self.register_buffer(f"{side}_mean", mean_)
            self.register_buffer(f"{side}_std", std_)
        self._view, self._layout = view_for(model, view), view
        self._loss_takes_weights = _takes_weights(self.loss)

    def arguments(self) -> dict[str, Any]:
        own = {"history": self.history, "increments": self.increments, "view": self._layout}
        return own | super().arguments()

    def forward(
        self,
        values: Tensor,
        points: Points | None = None,
        queries: Points | None = None,
        weights: Weights | None = None,
    ) -> Tensor:
        """Raw [batch, in_channels, *points] to [batch, out_channels, *queries]: one step."""
        if self.increments and queries is not None and not _same(points, queries):
            raise ValueError(
                "A step's change is added to the last frame, which is known at the points only. "
                "Leave out queries, or train with increments=False."
            )
        return self._step(_inputs(values, points, queries, weights), self.network)

    def rollout(
        self,
        values: Tensor,
        steps: int,
        points: Points | None = None,
        weights: Weights | None = None,
    ) -> Tensor:
        """The next frames, [batch, steps, channels, *points], each from the ones before it."""
        if self.history is None:
            raise ValueError("A rollout needs a task for trajectories, which has a history")
        require_positive(steps=steps)
        return self._roll(_inputs(values, points, points, weights), steps, self.network)

    def predict(self, batch: Any, model: Model | None = None) -> Tensor:
        x, y, _ = batch
        model = model or self.network
        prediction = self._roll(x, y.shape[1], model) if self.history else self._step(x, model)
        if prediction.shape != y.shape:  # broadcasting would give a number, and a wrong one
            raise ValueError(
                f"The model gives {list(prediction.shape)} for targets of shape {list(y.shape)}"
            )
        return prediction

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.global_step == batch_idx == 0:
            _warn_of_unseen_modes(self.model, batch[0].get("queries"))
            _warn_of_drowned_channels(self.target_mean, self.target_std)

    def default_loss(self) -> Callable[..., Tensor]:
        return self._mean_error

    def loss_of(self, prediction: Tensor, batch: Any) -> Tensor:
        _, y, weights = batch
        weights = weights.unsqueeze(1) if self.history else weights
        extra = {"weights": weights} if self._loss_takes_weights else {}
        return self.loss(prediction.where(weights > 0, 0), y, **extra)

    def errors(self, prediction: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        """Each sample's relative L2 error, and whether its target is zero everywhere."""
        _, y, weights = batch
        weights = weights.unsqueeze(1) if self.history else weights
        return relative_l2(prediction, y, weights, self.target_size)

    def new_metric(self) -> Metric:
        return MeanRelativeL2(self.metric)

    def update_metric(self, metric: Metric, prediction: Tensor, batch: Any) -> None:
        metric.update(*self.errors(prediction, batch))

    def twin_example(self, batch: Any) -> tuple[Any, Tensor]:
        x, y, weights = batch
        y = y[:, 0] if self.history else y
        target = (y - self._origin(x["values"], y)) / _by_channel(self.target_std, y)
        return self._view.example(self._standardised(x), target.where(weights > 0, torch.nan))

    def deviation(self, stds: Sequence[Tensor], batch: Any) -> Tensor:
        """In a rollout it is each step's own, which takes the frames before it as true."""
        x, answers = self._standardised(batch[0]), iter(stds)
        shaped = [self._view.call(lambda _: next(answers), x) for _ in stds]
        steps = [std * _by_channel(self.target_std, std) for std in shaped]
        return torch.stack(steps, 1) if self.history else steps[0]

    def twin_samples(self, splits: Splits) -> Dataset:
        """For trajectories, one step from the start of each training window."""
        windows = splits.augmented
        if isinstance(windows, Trajectories) and isinstance(splits.train, Trajectories):
            return replace(splits.train, rollout=1, window_stride=windows.window_stride)
        return splits.train

    @property
    def target_size(self) -> Tensor:
        """The training targets' root mean square."""
        sizes = torch.hypot(self.target_mean, self.target_std).double()
        return sizes.square().mean().sqrt().to(self.target_std.dtype)

    def _mean_error(self, prediction: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        return relative_l2(prediction, target, weights, self.target_size)[0].mean()

    def _raw(self, values: Tensor) -> Tensor:
        """Real values, with their axis of channels."""
        values = as_real(values, torch.promote_types(values.dtype, self.input_mean.dtype))
        if self.input_mean.ndim:
            if len(self.input_mean) == 1 and values.shape[1] != 1:
                values = values.unsqueeze(1)
            require_channels(values, len(self.input_mean))
        return values

    def _standardised(self, x: Inputs) -> Inputs:
        values = self._raw(x["values"])
        values = values - _by_channel(self.input_mean, values)
        values = values / _by_channel(self.input_std, values)
        weights, shape = x.get("weights"), values.shape[2:]
        if isinstance(weights, Tensor) and weights.shape == (
            shape if weights.ndim == len(shape) else (values.shape[0], *shape)
        ):
            values = values.where(weights.unsqueeze(-1 - len(shape)) != 0, 0)
        return {**x, "values": values}

    def _origin(self, values: Tensor, frame: Tensor) -> Tensor:
        """What an output of zero stands for: the last frame, or the mean."""
        if not (self.increments and self.history):
            return _by_channel(self.target_mean, frame)
        return self._raw(values).narrow(1, (self.history - 1) * frame.shape[1], frame.shape[1])

    def _step(self, x: Inputs, model: Model) -> Tensor:
        output = self._view.call(model, self._standardised(x))
        if self.target_std.ndim and output.shape[1] != len(self.target_std):
            raise ValueError(
                f"The model gives {output.shape[1]} channels for {len(self.target_std)} targets"
            )
        return self._origin(x["values"], output) + output * _by_channel(self.target_std, output)

    def _roll(self, x: Inputs, steps: int, model: Model) -> Tensor:
        assert self.history is not None
        values, frames = self._raw(x["values"]), []
        for _ in range(steps):
            frames.append(frame := self._step({**x, "values": values}, model))
            moving = self.history * frame.shape[1]
            values = torch.cat([values[:, frame.shape[1] : moving], frame, values[:, moving:]], 1)
        return torch.stack(frames, 1)


def _inputs(
    values: Tensor, points: Points | None, queries: Points | None, weights: Weights | None
) -> Inputs:
    given = {"values": values, "points": points, "queries": queries, "weights": weights}
    return {name: value for name, value in given.items() if value is not None}


def _warn_of_unseen_modes(model: nn.Module, queries: Points | None) -> None:
    """No score on the training grid would show that the answer is wrong between its points."""
    if queries is None or isinstance(queries, Tensor):
        return
    for basis in [module for module in model.modules() if isinstance(module, Expansion)][-1:]:
        with suppress(ValueError):  # the last basis of a user's model may lie on another domain
            if not basis.is_resolved_by(queries):
                warnings.warn(
                    f"The output's {list(basis.modes)} {basis.name} modes are too many for a grid "
                    f"of {[len(axis) for axis in queries]} points, so answers between those points "
                    "will be unreliable. To predict on a finer grid, lower out_modes.",
                    stacklevel=1,
                )


def _warn_of_drowned_channels(mean: Tensor, std: Tensor) -> None:
    """One norm over all channels is blind to a channel in much smaller units."""
    sizes = torch.hypot(mean, std)
    varying = sizes[(std != 1).expand_as(sizes)]  # a deviation of 1 stands in for a constant's
    if len(varying) and varying.max() > 100 * varying.min():
        warnings.warn(
            f"The target's channels range in size from {varying.min():.3g} to {varying.max():.3g}, "
            "so the relative L2 error, as loss and as score, all but ignores the small ones. "
            "If they matter, save the channels in units that make them alike.",
            stacklevel=1,
        )


def _takes_weights(loss: Callable[..., Tensor]) -> bool:
    function = loss.forward if isinstance(loss, nn.Module) else loss
    return not inspect.isbuiltin(function) and "weights" in inspect.signature(function).parameters


def _by_channel(statistic: Tensor, values: Tensor) -> Tensor:
    return statistic.view(-1, *[1] * (values.ndim - 2))


def _same(points: Points | None, queries: Points) -> bool:
    left, right = batches.tensors_of(points), batches.tensors_of(queries)
    return len(left) == len(right) and all(map(torch.equal, left, right))
