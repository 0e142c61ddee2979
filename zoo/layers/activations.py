"""Activations, each with its exact mean over an interval."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ActivationName = Literal["tanh", "relu", "gelu", "silu", "erf", "sine"]

_BERNOULLI = 7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6, 1
DILOGARITHM = tuple(b / math.factorial(15 - 2 * n) for n, b in enumerate(_BERNOULLI))
"""Li2(1 - exp(-w)) is w P(w^2) - w^2 / 4. These are P's coefficients, the highest power first."""


class Erf(nn.Module):
    """The error function, as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.erf(input)


class Sine(nn.Module):
    """The sine, as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.sin(input)


class Activation(NamedTuple):
    module: type[nn.Module]
    function: Callable[[Tensor], Tensor]
    mean_between: Callable[[Tensor, Tensor], Tensor]


def _mean_relu(start: Tensor, end: Tensor) -> Tensor:
    """A trapezoid where both ends are positive, and a triangle where one is."""
    positive = start.relu() + end.relu()
    span = (2 * positive - start - end).clamp(min=torch.finfo(start.dtype).tiny)
    return positive * (positive / span) / 2


def _mean_smooth(
    g: Callable[[Tensor], Tensor], integral: Callable[[Tensor], Tensor], start: Tensor, end: Tensor
) -> Tensor:
    """(G(end) - G(start)) / (end - start), where G' = g."""
    gap = end - start
    middle, step = start + gap / 2, gap * 0.15**0.5
    # The quotient loses eps G / gap, and the three-point Gauss rule gap^6. They meet here.
    # Far from zero G is large, and all but the sine are straight.
    reach = 1 if g is torch.sin else 1 + middle.abs() / 4
    close = gap.abs() < 4 * torch.finfo(gap.dtype).eps ** (1 / 7) * reach
    gauss = (5 * (g(middle - step) + g(middle + step)) + 8 * g(middle)) / 18
    return torch.where(close, gauss, (integral(end) - integral(start)) / gap.masked_fill(close, 1))


def _integral_tanh(u: Tensor) -> Tensor:
    return torch.logaddexp(u, -u)


def _integral_gelu(u: Tensor) -> Tensor:
    below, density = (1 + torch.erf(u / 2**0.5)) / 2, (-u * u / 2).exp() / math.tau**0.5
    return ((u * u - 1) * below + u * density) / 2


def _integral_silu(u: Tensor) -> Tensor:
    """u log(1 + e^u) + Li2(-e^u), by a series below zero and by its reflection above."""
    below = u.where(u < 0, -u)
    w = below.exp().log1p()
    square, series = w * w, torch.zeros_like(w)
    for coefficient in DILOGARITHM:
        series = series * square + coefficient
    left = w * (below - series) - square / 4
    return left.where(u < 0, u * u / 2 - math.pi**2 / 6 - left)


def _integral_erf(u: Tensor) -> Tensor:
    return u * torch.erf(u) + (-u * u).exp() / math.pi**0.5


def _integral_sine(u: Tensor) -> Tensor:
    return -u.cos()


def _smooth(
    module: type[nn.Module], g: Callable[[Tensor], Tensor], integral: Callable[[Tensor], Tensor]
) -> Activation:
    return Activation(module, g, partial(_mean_smooth, g, integral))


_ACTIVATIONS = {
    "tanh": _smooth(nn.Tanh, torch.tanh, _integral_tanh),
    "relu": Activation(nn.ReLU, torch.relu, _mean_relu),
    "gelu": _smooth(nn.GELU, F.gelu, _integral_gelu),
    "silu": _smooth(nn.SiLU, F.silu, _integral_silu),
    "erf": _smooth(Erf, torch.erf, _integral_erf),
    "sine": _smooth(Sine, torch.sin, _integral_sine),
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {sorted(_ACTIVATIONS)}, not {name!r}")
    return _ACTIVATIONS[name]
