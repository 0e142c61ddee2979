"""Finds a network's last weights, over which the NNGP's mean can be taken exactly.

Let the output be f = J w + r, where J and r do not depend on the weights w. If those are drawn
with a mean of zero and a covariance of s^2 I, the mean of f f' over them is s^2 J J' + r r'. For a
last Linear layer J is that layer's input, and r its bias.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from zoo.kernels.finite.modes import Replica

_CANDIDATES = 4  # matrices, by their distance from the output
_LARGE = 1e3  # times the weights' scale, at which a clamp or a tanh shows
_SIGMAS = 5  # beyond which a statistic of the weights is no longer chance


def readout_of(replica: Replica) -> list[str]:
    """Name the matrices near the output in which it is jointly affine.

    All parameters of the replica must require gradients.
    """
    names: list[str] = []
    weights: dict[str, Tensor] = dict(replica.model.named_parameters())
    for name in islice(last_matrices(replica), _CANDIDATES):
        if _is_affine(replica, [weights[known] for known in (*names, name)]):
            names.append(name)
    return names


def last_matrices(replica: Replica) -> Iterator[str]:
    """Name the real matrices that require gradients, the nearest to the output first."""
    name_of: dict[Tensor, str] = {w: name for name, w in replica.model.named_parameters()}
    for weight in _by_distance(replica(replica.example)):
        if weight in name_of and weight.ndim > 1 and not weight.is_complex():
            yield name_of[weight]


def is_isotropic(draws: Sequence[Tensor]) -> bool:
    """Whether a matrix of several networks looks drawn anew, with mean zero and equal variances."""
    weights = torch.stack(list(draws)).detach().double()
    shared = weights[1:] * weights[:-1]
    if torch.equal(weights[0], weights[1]) or has_mean(weights) or has_mean(shared):
        return False
    for axis in range(1, weights.ndim):
        lines = weights.movedim(axis, -1).reshape(-1, weights.shape[axis])
        if lines.shape[1] == 1:
            continue
        squares = lines.square()
        if lines.sum(1).square().sum() < 1e-6 * squares.sum():  # each was centred
            return False
        # An analysis of variance of the squares, whose ratio is 1 with a variance below 8 / places.
        ratio = len(lines) * squares.mean(0).var() / squares.var(0).mean()
        if ratio > 1 + _SIGMAS * math.sqrt(8 / (lines.shape[1] - 1)):
            return False
    return True


@contextmanager
def replaced(model: nn.Module, values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give some parameters other values for a while, without writing to their own memory.

    No parameter takes a gradient meanwhile, which spares the graph.
    """
    own = {weight: weight.data for weight in values}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        model.requires_grad_(False)
        for weight, value in values.items():
            weight.data = value
        yield
    finally:
        for weight, value in own.items():
            weight.data = value
        for weight in trained:
            weight.requires_grad_()


def has_mean(values: Tensor) -> bool:
    """Whether their sum is beyond what chance gives to draws of mean zero."""
    return bool(values.sum().abs() > _SIGMAS * values.norm())


def _is_affine(replica: Replica, weights: list[Tensor]) -> bool:
    """Whether f(a) + f(b) + f(-a - b) = 3 f(0), for the weights a and others b of their scale."""

    def output(values: list[Tensor], scale: float) -> Tensor:
        with replaced(
            replica, {w: scale * value for w, value in zip(weights, values, strict=True)}
        ):
            return replica(replica.example).detach()

    seeded, own = torch.Generator().manual_seed(0), [weight.detach() for weight in weights]
    noise = [torch.randn(w.shape, generator=seeded).to(w) * w.square().mean().sqrt() for w in own]
    third, rest = [-a - b for a, b in zip(own, noise, strict=True)], output(own, 0)
    eps = torch.finfo(rest.dtype).eps
    for scale in 1, _LARGE:
        changes = torch.stack([output(values, scale) - rest for values in (own, noise, third)])
        size = changes.abs().max()
        if not changes.sum(0).abs().max() <= eps**0.5 * size + 16 * eps * rest.abs().max():
            return False
    # Weights that are paired so as to cancel, and give an output of zero, are not independent.
    return bool(changes[0].abs().max() > 1e-5 * size)


def _by_distance(output: Tensor) -> Iterator[Tensor]:
    """Yield the leaves of a tensor's graph, the nearest first."""
    waiting, seen = deque[Node | None]([output.grad_fn]), set[Node]()
    while waiting:
        if (node := waiting.popleft()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(source for source, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable
