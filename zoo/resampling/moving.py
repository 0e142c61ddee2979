"""Moved nodes: gradient descent from the fitted quadrature, on the wide network's outputs."""

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.layers.perceptron import Affine, Perceptron
from zoo.layers.stock import stock_layer
from zoo.resampling.samples import spread
from zoo.runtime.progress import progress_bar

BATCH, _RATE = 256, 0.05
_DAMPING = 0.1  # of the mean variance of the directions
_MOST_DIRECTIONS, _MEASURING_SAMPLES = 768, 4096


def moved(
    narrow: Perceptron, directions: Affine, x: Tensor, outputs: Tensor, steps: int
) -> Perceptron:
    """Return the narrow network after so many steps of Adam on the squared error.

    Adam works in standard units: each layer's inputs and pre-activations have a standard deviation
    of 1. So one rate serves every network, whatever the scale of its data and of its weights.
    """
    some, first = x[:_MEASURING_SAMPLES], narrow.hidden[0].affine
    z, start = directions(x), first(x)
    activations = [stock_layer(layer.activation) for layer in narrow.hidden]
    # `into` standardises a layer's inputs, and its pre-activations are in units of `scales`.
    u, into, scales = start[: len(some)], [directions], list[Tensor]()
    standard = [Affine(z.new_zeros(u.shape[1], z.shape[1]), z.new_zeros(u.shape[1]))]
    for activation, affine in zip(activations, narrow.affines[1:], strict=True):
        scales.append(spread(u))
        units = activation(u)
        # A unit that is seldom on may come to be on more often, so its own spread would mislead.
        mean, std = units.mean(0), spread(activation(u - u.mean(0)))
        into.append(Affine(1 / std, -mean / std))
        u = affine(units)
        standard.append(Affine(std, mean).then(affine))
    scales.append(spread(outputs))
    standard = [
        Affine(weight / scale[:, None], bias / scale)
        for (weight, bias), scale in zip(standard, scales, strict=True)
    ]

    def loss_of(rows: Tensor) -> Tensor:
        u = torch.addcmul(start[rows], standard[0](z[rows]), scales[0])
        for activation, inner, own, scale in zip(
            activations, into[1:], standard[1:], scales[1:], strict=True
        ):
            u = own(torch.addcmul(inner.bias, activation(u), inner.weight)) * scale
        return ((u - outputs[rows]) / scales[-1]).square().mean()

    rates = [_RATE / own.weight.shape[1] ** 0.5 for own in standard]
    groups = [{"params": [part.requires_grad_() for part in own]} for own in standard]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    batches = torch.cat([torch.randperm(len(x)) for _ in range(steps * BATCH // len(x) + 1)])
    batches = batches.to(x.device)[: steps * BATCH].view(steps, BATCH)
    for step in progress_bar("Moving the nodes", range(steps), unit=" steps"):
        for group, own_rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = own_rate * min(10 * (step + 1) / steps, (1 - step / steps) / 0.9)
        optimizer.zero_grad()
        with torch.enable_grad():
            loss_of(batches[step]).backward()
        optimizer.step()

    affines = [
        inner.then(own).then(Affine(scale, torch.zeros_like(scale)))
        for inner, own, scale in zip(into, standard, scales, strict=True)
    ]
    affines[0] = Affine(first.matrix + affines[0].weight, first.bias + affines[0].bias)
    return narrow.with_affines(affines)


def directions_of(wide: Perceptron, x: Tensor) -> Affine:
    """Return the principal components of the wide first layer's pre-activations, nearly whitened.

    The wide network ignores every other direction of its input, so nodes move along these alone.
    That is cheaper, and Adam converges much faster than on correlated inputs such as pixels.
    """
    first, x = wide.hidden[0], x[:_MEASURING_SAMPLES]
    weight = first.quadrature(first.size)[0].matrix
    mean = x.mean(0)
    if len(weight) > (count := min(2 * x.shape[1], _MOST_DIRECTIONS)):
        # Random mixtures of the samples' pre-activations span their leading components.
        mixtures = F.linear(torch.randn(count, len(x)).to(x) @ (x - mean), weight)
        weight = torch.linalg.qr(mixtures.T).Q.T @ weight
    u = F.linear(x - mean, weight)
    variances, vectors = torch.linalg.eigh((u.T @ u).double() / len(u))
    variances, vectors = variances[-x.shape[1] :].clamp(min=0), vectors[:, -x.shape[1] :]
    scales = (variances + _DAMPING * variances.mean()).rsqrt().nan_to_num(posinf=0)
    weight = (vectors * scales).T.to(weight) @ weight
    return Affine(weight, -weight @ mean)
