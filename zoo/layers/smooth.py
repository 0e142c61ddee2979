"""Bases of smooth functions of z, whose coefficients are a continuous layer's weights.

No weight then depends on the number of pieces, which is only that of the quadrature. A basis maps
positions `[points]` to `[points, size]`, with a sum of squares of about 1. So independent
coefficients give W(z) the variance that independent knots have.
"""

import math

import torch
from torch import Tensor, nn

from zoo.layers.gaussian import GaussianLinear, Prior

_SPACING = 2 / 3  # in correlation lengths: the covariance is then stationary to 3e-5
_MARGIN = 4  # bumps beyond each end


class Basis(nn.Module):
    """Its `gain` brings the integral of one of its functions against an activation to about 1."""

    size: int
    gain: float

    def __init__(self, length: float) -> None:
        super().__init__()
        self.length, self.size = length, math.ceil(1 / (_SPACING * length)) + 2 * _MARGIN + 1


class Bumps(Basis):
    """Gaussian bumps, which give a Gaussian process of covariance exp(-(z - z')^2 / 2 length^2)."""

    def __init__(self, length: float) -> None:
        super().__init__(length)
        self._height = (_SPACING / (math.pi / 2) ** 0.5) ** 0.5
        self.gain = 1 / (self._height * length * math.pi**0.5)

    def forward(self, z: Tensor) -> Tensor:
        centres = _SPACING * (torch.arange(self.size, device=z.device) - (self.size - 1) / 2).to(z)
        squares = ((z[:, None] - 0.5) / self.length - centres).square()
        # The tails would be subnormal numbers, which slow every product.
        return self._height * (-squares.clamp(max=30)).exp().masked_fill(squares > 30, 0)


class LearnedBasis(Basis):
    """The two hidden layers of a small MLP of z. The first has frequencies of about 1 / length."""

    def __init__(self, length: float, prior: Prior) -> None:
        super().__init__(length)
        self.gain = (self.size / length) ** 0.5
        self.first = GaussianLinear(1, self.size, prior=prior)
        self.second = GaussianLinear(2 * self.size, self.size, prior=prior)

    def forward(self, z: Tensor) -> Tensor:
        angles = self.first(((z[:, None] - 0.5) / self.length).to(self.first.weight.dtype))
        waves = torch.cat([angles.sin(), angles.cos()], 1)
        return self.second(waves).tanh() * (2.5 / self.size) ** 0.5
