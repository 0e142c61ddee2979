"""A network as a function of one vector of weights, with products by its Jacobian J."""

import copy
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.internals.autograd import without_checkpoints
from zoo.kernels.finite.linearized import Weights, value_and_change
from zoo.kernels.finite.unfused import forward_mode, reverse_mode

Function = Callable[[Inputs], Tensor]
"""From a batch of a model's inputs to its outputs."""


def pushed(
    model: nn.Module, function: Callable[..., Tensor], start: Weights, changes: Weights
) -> tuple[Tensor, Tensor]:
    """Return the value of a function that runs the model, and its change along a direction."""
    # torch's forward mode calls the deprecated torch.jit.script itself.
    with warnings.catch_warnings(action="ignore", category=FutureWarning), forward_mode(model):
        with suppress(RuntimeError):
            return value_and_change(function, start, changes)
        # Few `autograd.Function`s have a forward mode, but most have a second backward.
        return torch.autograd.functional.jvp(function, start, changes)


class Network:
    """A model whose trainable weights are an argument. A complex weight is two real ones.

    Attributes:
        model: The module, whose own weights are neither read again nor changed.
        start: Those weights, as one vector.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._trained = {name: w for name, w in model.named_parameters() if w.requires_grad}
        real = [torch.view_as_real(w) if w.is_complex() else w for w in self._trained.values()]
        # In the order of their memory, which a convolution's speed depends on.
        self._layouts = [(w.shape, list(w.dim_order()), w.dtype) for w in real]
        self.start = torch.cat([w.detach().permute(w.dim_order()).flatten() for w in real])

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        args, kwargs = batches.arguments_for(self.model, x)
        # A checkpoint would run again with the model's own weights.
        with without_checkpoints(), reverse_mode(self.model):
            return torch.func.functional_call(self.model, self._named(weights), args, kwargs)

    def module(self, weights: Tensor) -> nn.Module:
        """Return a copy of the model that has these weights."""
        model = copy.deepcopy(self.model)
        model.load_state_dict(self._named(weights), strict=False)
        return model

    def centred(self, weights: Tensor) -> Function:
        """Take off the output at `start`, since a kernel's prediction starts from zero."""
        return lambda x: self(weights, x) - self(self.start, x)

    def pushed(self, weights: Tensor, direction: Tensor) -> Function:
        """Return the function x -> J(x) direction."""
        return lambda x: pushed(self.model, partial(self, x=x), (weights,), (direction,))[1]

    @torch.enable_grad()
    def gradient(
        self, weights: Tensor, inputs: Iterable[Inputs], loss: Callable[[Tensor, int], Tensor]
    ) -> tuple[float, Tensor]:
        """Return the sum of each batch's loss(output, number of the batch), and its gradient."""
        weights, total = weights.detach().requires_grad_(), 0.0
        for number, x in enumerate(inputs):
            value = loss(self(weights, x), number)
            value.backward(inputs=[weights])
            total += value.item()
        assert weights.grad is not None
        return total, weights.grad

    def _named(self, weights: Tensor) -> dict[str, Tensor]:
        parts, named = weights.split([shape.numel() for shape, _, _ in self._layouts]), {}
        for (name, own), part, (shape, order, dtype) in zip(
            self._trained.items(), parts, self._layouts, strict=True
        ):
            part = part.to(dtype).view([shape[axis] for axis in order])
            part = part.permute([order.index(axis) for axis in range(len(shape))])
            named[name] = torch.complex(*part.unbind(-1)) if own.is_complex() else part
        return named
