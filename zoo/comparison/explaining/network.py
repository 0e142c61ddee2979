"""A network as a function of one vector of weights, with products by its Jacobian J."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.internals.autograd import without_checkpoints
from zoo.kernels.finite.unfused import forward_mode, reverse_mode

Function = Callable[[Inputs], Tensor]
"""From a batch of a model's inputs to its outputs."""


class Examples:
    """Batches whose targets, without the missing ones, are the one vector `y`.

    With `has_intercept`, a fit to them has an unpenalised constant for each channel.
    """

    def __init__(
        self,
        examples: Iterable[tuple[Inputs, Tensor]],
        dtype: torch.dtype,
        has_intercept: bool = False,
    ) -> None:
        self.inputs, targets = zip(*examples, strict=True)
        self._known = [~y.isnan().flatten() for y in targets]
        self.y = torch.cat([self.known(y, number) for number, y in enumerate(targets)]).to(dtype)
        self._sizes = [int(known.sum()) for known in self._known]
        self.has_intercept = has_intercept
        channels = torch.arange(math.prod(targets[0].shape[1:2]), device=self.y.device)
        spread = (_by_channel(channels, y).expand_as(y) for y in targets)
        self._channels = torch.cat([self.known(c, number) for number, c in enumerate(spread)])
        self._counts = self._channels.bincount(minlength=len(channels)).clamp(min=1)

    def intercept(self, vector: Tensor) -> Tensor:
        """Return each channel's mean of a vector like `y`, or zeros if there is no intercept."""
        sums = vector.new_zeros(len(self._counts), dtype=torch.float64)
        if self.has_intercept:
            sums.index_add_(0, self._channels, vector.double())
        return (sums / self._counts).to(vector.dtype)

    def less_intercept(self, vector: Tensor) -> Tensor:
        return vector - self.intercept(vector)[self._channels]

    def with_intercept(self, predictor: Function) -> Function:
        """Add to a predictor the constants that fit these targets best."""
        if not self.has_intercept:
            return predictor
        intercept = self.intercept(self.y - self.outputs(predictor))
        return lambda x: (output := predictor(x)) + _by_channel(intercept, output)

    def known(self, output: Tensor, number: int) -> Tensor:
        return output.flatten()[self._known[number]]

    def parts(self, vector: Tensor) -> tuple[Tensor, ...]:
        return vector.split(self._sizes)

    @torch.no_grad()
    def outputs(self, predictor: Function) -> Tensor:
        return torch.cat([self.known(predictor(x), number) for number, x in enumerate(self.inputs)])

    def error(self, predictor: Function) -> float:
        return (self.outputs(predictor) - self.y).norm().item()


def _by_channel(values: Tensor, output: Tensor) -> Tensor:
    return values.view(-1, *[1] * (output.ndim - 2))


class Network:
    """A copy in eval mode, as the twin's is. `start` holds its trainable weights."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = copy.deepcopy(model).to(device).eval()
        self._trained = {n: w for n, w in self.model.named_parameters() if w.requires_grad}
        # In the order of their memory, which a convolution's speed depends on.
        self._orders = {name: list(w.dim_order()) for name, w in self._trained.items()}
        self.start = torch.cat(
            [w.detach().permute(self._orders[name]).flatten() for name, w in self._trained.items()]
        )

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        args, kwargs = batches.arguments_for(self.model, x)
        # A checkpoint would run again with the model's own weights.
        with without_checkpoints(), reverse_mode(self.model):
            return torch.func.functional_call(self.model, self._named(weights), args, kwargs)

    def module(self, weights: Tensor) -> nn.Module:
        model = copy.deepcopy(self.model)
        model.load_state_dict(self._named(weights), strict=False)
        return model

    def centred(self, weights: Tensor) -> Function:
        """Less its output at initialisation, since a kernel's prediction starts from zero."""
        return lambda x: self(weights, x) - self(self.start, x)

    def pushed(self, weights: Tensor, direction: Tensor) -> Function:
        """J direction."""

        def push(x: Inputs) -> Tensor:
            # torch's forward mode calls the deprecated torch.jit.script itself.
            with (
                warnings.catch_warnings(action="ignore", category=FutureWarning),
                forward_mode(self.model),
            ):
                return torch.func.jvp(lambda w: self(w, x), (weights,), (direction,))[1]

        return push

    def pulled(self, weights: Tensor, examples: Examples, vector: Tensor) -> Tensor:
        """J^T vector."""
        parts = examples.parts(vector)
        return self.gradient(weights, examples, lambda output, number: output @ parts[number])[1]

    @torch.enable_grad()
    def gradient(
        self, weights: Tensor, examples: Examples, loss: Callable[[Tensor, int], Tensor]
    ) -> tuple[float, Tensor]:
        """The sum of each batch's loss, a function of its outputs and number, and its gradient."""
        weights, total = weights.detach().requires_grad_(), 0.0
        for number, x in enumerate(examples.inputs):
            value = loss(examples.known(self(weights, x), number), number)
            value.backward()
            total += value.item()
        assert weights.grad is not None
        return total, weights.grad

    def _named(self, weights: Tensor) -> dict[str, Tensor]:
        parts, named = weights.split([w.numel() for w in self._trained.values()]), {}
        for (name, weight), part in zip(self._trained.items(), parts, strict=True):
            order = self._orders[name]
            part = part.view([weight.shape[axis] for axis in order])
            named[name] = part.permute([order.index(axis) for axis in range(weight.ndim)])
        return named
