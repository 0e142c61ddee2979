"""Predictions of a function for each sample, or of the next frames of a trajectory."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import LoaderBatch, unpack
from zoo.data.functions.trajectories import until
from zoo.data.statistics import has_offset, standardise
from zoo.errors import require_positive
from zoo.layers.functions.sampling import Points, Weights, as_real, require_channels
from zoo.metric_specs import RELATIVE_L2, STANDARDISED_L2
from zoo.runtime.documents import Document, Settings
from zoo.task_models.base import Model, TaskModel
from zoo.task_models.function_grids import Detour, preparation_in, usual_points
from zoo.task_models.function_views import Inputs, view_for

ByChannel = float | Sequence[float]
Error = Literal["standardised", "relative"]

_TASKS_OWN = "forcing", "steps"
"""The entries of a batch's inputs that no model is given."""
_FAR_OFFSET = 1024
"""In standard deviations. A mean that is farther from zero is kept, and subtracted, in float64."""


class OperatorModel(TaskModel):
    """Maps values `[n, in_channels, *points]` to `[n, out_channels, *queries]`, in their own units.

    `OperatorRegression` describes its settings.
    """

    input_mean: Tensor
    input_std: Tensor
    target_mean: Tensor
    target_std: Tensor
    _wants_increments: bool

    def restore(self, increments: bool = True, **arguments: Any) -> None:
        self._wants_increments = increments
        self.configure_data(**arguments)

    def configure_data(
        self,
        input_mean: ByChannel = 0.0,
        input_std: ByChannel = 1.0,
        target_mean: ByChannel = 0.0,
        target_std: ByChannel = 1.0,
        history: int | None = None,
        view: Document | None = None,
        error: Error = "relative",
        forcing_channels: int = 0,
        weight_scale: float = 1.0,
        duration_channels: Sequence[int] = (),
        nrmse: bool = False,
        paired_share: float = 1.0,
    ) -> None:
        if history is not None:
            require_positive(history=history)
        if error not in ("standardised", "relative"):
            raise ValueError(f"error must be 'standardised' or 'relative', not {error!r}")
        self.history, self.increments = history, self._wants_increments and history is not None
        self.error, self.metric = error, RELATIVE_L2 if error == "relative" else STANDARDISED_L2
        self.forcing_channels, self.weight_scale = forcing_channels, weight_scale
        self.duration_channels, self.nrmse = list(duration_channels), nrmse
        self.paired_share = paired_share
        # As a LightningModule, it knows where it has been moved.
        device, dtype = getattr(self, "device", None), getattr(self, "dtype", torch.float32)
        usual = torch.promote_types(torch.get_default_dtype(), dtype)
        for side, mean, std in (
            ("input", input_mean, input_std),
            ("target", target_mean, target_std),
        ):
            mean_, std_ = (torch.tensor(v, dtype=torch.float64) for v in (mean, std))
            if not (std_ >= 0).all():
                raise ValueError(f"{side}_std must not be negative, but is {std}")
            dtype = torch.float64 if has_offset(mean_, std_, _FAR_OFFSET).any() else usual
            self.register_buffer(f"{side}_mean", mean_.to(device, dtype))
            self.register_buffer(f"{side}_std", std_.to(device, usual))
        self._view, self._layout = view_for(self.model, view), view

    def forward(
        self,
        values: Tensor,
        points: Points | None = None,
        queries: Points | None = None,
        weights: Weights | None = None,
    ) -> Tensor:
        """Raw [batch, in_channels, *points] to [batch, out_channels, *queries]: one step.

        Without `points`, the values lie on a grid that is spaced as training's was.
        """
        x = self._arguments(self._raw(values), points, queries, weights)
        if (
            self.increments
            and queries is not None
            and not batches.same_tensors(x.get("points", ()), queries)
        ):
            raise ValueError(
                "A step's change is added to the last frame, which is known at the points only. "
                "Leave out queries, or train with increments=False."
            )
        if (detour := self._detour(x)) is None:
            return self._step(x, self.network)
        if self.increments or queries is None:
            return detour.back(self._step(detour.there(x), self.network))
        return self._step(detour.there(x) | {"queries": queries}, self.network)

    def rollout(
        self,
        values: Tensor,
        steps: int,
        points: Points | None = None,
        weights: Weights | None = None,
        forcing: Tensor | None = None,
    ) -> Tensor:
        """The next frames, [batch, steps, channels, *points], each from the ones before it.

        `forcing` is [batch, steps, forcing_channels, *points], as in a batch of the datamodule.
        """
        if self.history is None:
            raise ValueError("A rollout needs a task for trajectories, which has a history")
        require_positive(steps=steps)
        x = self._arguments(values, points, points, weights)
        return self._roll(x if forcing is None else x | {"forcing": forcing}, steps, self.network)

    def predict(self, batch: LoaderBatch, model: Model | None = None) -> Tensor:
        x, y = unpack(batch).inputs, unpack(batch).targets
        model = model or self.network
        prediction = self._roll(x, y.shape[1], model) if self.history else self._step(x, model)
        if prediction.shape != y.shape:  # broadcasting would give a number, and a wrong one
            raise ValueError(
                f"The model gives {list(prediction.shape)} for targets of shape {list(y.shape)}"
            )
        return until(x["steps"], prediction) if "steps" in x else prediction

    def deviation(self, stds: Sequence[Tensor], batch: LoaderBatch) -> Tensor:
        """In a rollout it is each step's own, which takes the frames before it as true."""
        x, answers = unpack(batch).inputs, iter(stds)
        detour = self._detour(x)
        given = detour.there(x) if detour else x
        x = self._standardised(given)
        shaped = [self._view.call(lambda _: next(answers), x) for _ in stds]
        inputs = given["forcing"].unbind(1) if "forcing" in given else [given["values"]] * len(stds)
        steps = [std * self._unit(own, std) for std, own in zip(shaped, inputs, strict=False)]
        std = torch.stack(steps, 1) if self.history else steps[0]
        return detour.back(std).clamp(min=0) if detour else std

    def before_loading(self, state: Mapping[str, Tensor], metadata: Settings) -> None:
        for side in "input", "target":
            mean, std = (state.get(f"{side}_{name}") for name in ("mean", "std"))
            if mean is not None and std is not None:
                own = self.get_buffer(f"{side}_std")
                dtype = own.dtype if mean.dtype == std.dtype else mean.dtype
                setattr(self, f"{side}_mean", own.new_empty(mean.shape, dtype=dtype))
        super().before_loading(state, metadata)

    @property
    def _precision(self) -> torch.dtype:
        """The type of values in standard units."""
        weight = next(self.model.parameters(), self.input_std)
        return torch.promote_types(weight.dtype, self.input_std.dtype)

    def _arguments(
        self, values: Tensor, points: Points | None, queries: Points | None, weights: Weights | None
    ) -> Inputs:
        if points is None:
            points = usual_points(preparation_in(self.trained_on), values)
        given = {"values": values, "points": points, "queries": queries, "weights": weights}
        return {name: value for name, value in given.items() if value is not None}

    def _detour(self, x: Inputs) -> Detour | None:
        return Detour.of(preparation_in(self.trained_on), x, self.model) if self.history else None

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
        mean, std = (by_channel(part, values) for part in (self.input_mean, self.input_std))
        values = standardise(values, mean, std).to(self._precision)
        weights, shape = x.get("weights"), values.shape[2:]
        if isinstance(weights, Tensor) and weights.shape == (
            shape if weights.ndim == len(shape) else (values.shape[0], *shape)
        ):
            values = values.where(weights.unsqueeze(-1 - len(shape)) != 0, 0)
        x = self._for_model(x) | {"values": values}
        if weights is None or self.weight_scale == 1:
            return x
        if isinstance(weights, Tensor):
            return x | {"weights": weights * self.weight_scale}
        return x | {"weights": (weights[0] * self.weight_scale, *weights[1:])}

    def _for_model(self, x: Inputs) -> Inputs:
        x = {name: x[name] for name in x if name not in _TASKS_OWN}
        return trained.drawn_in(x) if (trained := preparation_in(self.trained_on)) else x

    def _unit(self, values: Tensor, frame: Tensor) -> Tensor:
        """What an output of one stands for. A change is in proportion to the step's duration."""
        std = by_channel(self.target_std, frame)
        if not (self.increments and self.duration_channels):
            return std
        shares = values[:, self.duration_channels] / self.input_mean[self.duration_channels].sum()
        return std * shares.sum(1, keepdim=True).to(std)

    def _origin(self, values: Tensor, frame: Tensor) -> Tensor:
        """What an output of zero stands for: the last frame, or the mean."""
        if not (self.increments and self.history):
            return by_channel(self.target_mean, frame)
        return self._raw(values).narrow(1, (self.history - 1) * frame.shape[1], frame.shape[1])

    def _step(self, x: Inputs, model: Model) -> Tensor:
        if self.raw_units and model == self.network:
            return self._view.call(model, self._for_model(x))
        output = self._view.call(model, self._standardised(x))
        if self.target_std.ndim and output.shape[1] != len(self.target_std):
            raise ValueError(
                f"The model gives {output.shape[1]} channels for {len(self.target_std)} targets"
            )
        return self._origin(x["values"], output) + output * self._unit(x["values"], output)

    def _roll(self, x: Inputs, steps: int, model: Model) -> Tensor:
        assert self.history is not None
        forcing = x.get("forcing")
        given = (steps, 0) if forcing is None else forcing.shape[1:3]
        if given[0] < steps or given[1] != self.forcing_channels:
            raise ValueError(
                f"A rollout of {steps} steps needs a forcing of {self.forcing_channels} channels "
                "for each: forcing=[batch, steps, channels, *points]"
            )
        x = x | {"values": self._raw(x["values"])}
        detour = self._detour(x)
        x = detour.there(x) if detour else x
        values = x["values"]
        frames: list[Tensor] = []
        for step in range(steps):
            values = self._next_input(values, frames[-1] if step else None, x.get("forcing"), step)
            frames.append(self._step({**x, "values": values}, model))
        rollout = torch.stack(frames, 1)
        return detour.back(rollout) if detour else rollout

    def _next_input(
        self, values: Tensor, frame: Tensor | None, forcing: Tensor | None, step: int
    ) -> Tensor:
        """A step's input, from the input and the `frame` of the step before it, if there is one."""
        assert self.history is not None
        if frame is not None:
            moving = self.history * frame.shape[1]
            values = torch.cat([values[:, frame.shape[1] : moving], frame, values[:, moving:]], 1)
        if forcing is None:
            return values
        return torch.cat([values[:, : -self.forcing_channels], forcing[:, step]], 1)


def by_channel(statistic: Tensor, values: Tensor) -> Tensor:
    """Return a statistic of each channel so that it broadcasts against `[n, channels, ...]`."""
    return statistic.view(-1, *[1] * (values.ndim - 2))
