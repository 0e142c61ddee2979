"""The networks that are set against their twins, each as a function of its width and outputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.models import MLP, ContinuousMLP, ConvNet


class Family(NamedTuple):
    model: Callable[..., nn.Module]
    shape: tuple[int, ...]
    widths: tuple[int, ...]

    def inputs(self, count: int) -> Tensor:
        """With a part in common, so that no entry of a kernel is close to 0."""
        return torch.randn(count, *self.shape) + torch.randn(self.shape)


# Large biases, so that a fault in their terms shows.
FAMILIES = {
    "ReLU MLP": Family(partial(MLP, 8, depth=2, b_std=0.5), (8,), (32, 128, 1024)),
    "affine tanh pieces": Family(partial(ContinuousMLP, 8, b_std=0.5), (8,), (32, 256, 4096)),
    "pooled ConvNet": Family(
        partial(ConvNet, (3, 4, 4), depth=2, b_std=0.5), (3, 4, 4), (16, 64, 256)
    ),
}
