"""A training step of affine pieces over a plain MLP's with as many parameters, on one thread.

A step is the forward pass, the backward pass and torch's default Adam. The two take turns, and each
ratio is that of the medians of their CPU times.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import get_args

import torch
from studying import print_table
from torch import nn
from torch.nn import functional as F

from zoo.layers.activations import ActivationName
from zoo.models import MLP, ContinuousMLP

SIZES = {
    "8 inputs, 64 pieces, batch 64": (8, 1, 64, 1, 64),
    "8 inputs, 512 pieces, batch 256": (8, 1, 512, 1, 256),
    "the same at depth 2": (8, 1, 512, 2, 256),
    "digits: 64 inputs, 512 pieces, batch 64": (64, 10, 512, 1, 64),
    "CIFAR-10: 3,072 inputs, 512 pieces, depth 2, batch 256": (3072, 10, 512, 2, 256),
}
"""Inputs, outputs, pieces, depth and batch."""


def count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def matching_width(model: ContinuousMLP, inputs: int, outputs: int, depth: int) -> int:
    def parameters(width: int) -> int:
        return (inputs + 1) * width + (depth - 1) * (width + 1) * width + (width + 1) * outputs

    target = count(model)
    return min(range(1, 4096), key=lambda width: abs(parameters(width) - target))


def timed_step(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable[[], float]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step() -> float:
        start = time.process_time()
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        return time.process_time() - start

    return step


def ratio(size: tuple[int, ...], activation: ActivationName, seconds: float) -> float:
    inputs, outputs, pieces, depth, batch = size
    ours = ContinuousMLP(inputs, outputs, pieces, depth, activation=activation)
    plain = MLP(inputs, outputs, matching_width(ours, inputs, outputs, depth), depth, activation)
    x, y = torch.randn(batch, inputs), torch.randn(batch, outputs)
    steps = [timed_step(model, x, y) for model in (ours, plain)]
    *_, warm = (sum(step() for step in steps) for _ in range(3))
    times = [[step() for step in steps] for _ in range(max(round(seconds / warm), 5))]
    continuous, finite = map(median, zip(*times, strict=True))
    return continuous / finite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each ratio")
    seconds, activations = parser.parse_args().seconds, get_args(ActivationName)
    torch.set_num_threads(1)
    print_table(
        ["network", *activations],
        (
            [name, *(f"{ratio(size, activation, seconds):.2f}" for activation in activations)]
            for name, size in SIZES.items()
        ),
    )


if __name__ == "__main__":
    main()
