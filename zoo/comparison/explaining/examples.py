"""The samples that a comparison's gap is explained on, with their targets as one vector."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from zoo.data.batches import Inputs
from zoo.kernels.finite.jacobian import Function, Network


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

    def gradient(
        self, network: Network, weights: Tensor, loss: Callable[[Tensor, int], Tensor]
    ) -> tuple[float, Tensor]:
        """Return the sum of each batch's loss(known outputs, its number), and the gradient."""
        return network.gradient(weights, self.inputs, lambda y, n: loss(self.known(y, n), n))

    def pulled(self, network: Network, weights: Tensor, vector: Tensor) -> Tensor:
        """Return J^T vector, for a vector like `y`."""
        parts = self.parts(vector)
        return self.gradient(network, weights, lambda output, number: output @ parts[number])[1]

    def error(self, predictor: Function) -> float:
        return (self.outputs(predictor) - self.y).norm().item()


def _by_channel(values: Tensor, output: Tensor) -> Tensor:
    return values.view(-1, *[1] * (output.ndim - 2))
