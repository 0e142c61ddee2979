"""The inputs on which a narrow network is fitted to a wide one."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoo.layers.perceptron import Perceptron

_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 20, 2000
_JITTER = 0.5  # of the samples' standard deviation
_AT_ONCE = 2048  # samples


def held_apart(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the samples to fit, and a random tenth to measure on: of few, up to a quarter.

    On the fitted ones, few samples would understate the error by a factor of ten and more.
    """
    count = min(max(len(x) // 10, _ENOUGH_HELD_OUT), len(x) // 4, _MOST_HELD_OUT)
    order = torch.randperm(len(x)).to(x.device)
    return x[order[count:]], x[order[:count]]


def enlarged(x: Tensor, count: int, wide: Perceptron) -> Tensor:
    """Return at least `count` samples in a random order: the given, and jittered copies of them.

    The wide network labels any input, and the copies keep the narrow one from learning few samples
    by heart. Their noise has the samples' covariance. The fewer the samples, the more of it is
    independent in each feature, so that it reaches the directions in which they do not differ.
    """
    (given, features), device = x.shape, x.device
    if given >= count:
        return x
    typical = typical_scales(wide)
    if not given:
        return torch.randn(count, features).to(x) * typical
    pool = x[torch.arange(count, device=device) % given]
    copies = pool[max(given, count // 4) :]
    one, other = torch.randint(given, (2, len(copies))).to(device)
    share, scales = features / (features + given), x.std(0) if given > 1 else typical
    noise = (x[one] - x[other]) * ((1 - share) / 2) ** 0.5
    noise += torch.randn(noise.shape).to(x) * (share**0.5 * scales)
    copies.lerp_(x.mean(0), 1 - (1 - _JITTER**2) ** 0.5).add_(noise, alpha=_JITTER)
    return pool[torch.randperm(count).to(device)]


def typical_scales(wide: Perceptron) -> Tensor:
    """Return the inputs' scales at which they move the first layer alike, and together by 1."""
    first = wide.hidden[0]
    squares = first.quadrature(first.size)[0].matrix.square().mean(0)
    return (squares * len(squares)).rsqrt().where(squares > 0, 0)


def in_chunks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([function(part) for part in x.split(_AT_ONCE)])


def spread(values: Tensor) -> Tensor:
    """Return each column's standard deviation, or 1 where it is constant to within rounding."""
    std = values.std(0, correction=0)
    return std.where(varies(values), 1)


def varies(values: Tensor) -> Tensor:
    low, high = values.aminmax(dim=0)
    return high - low > 8 * torch.finfo(values.dtype).eps * high.abs()
