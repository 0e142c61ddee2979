"""Dropout raises the variance of a sample with itself, and nothing else."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Signal
from zoo.kernels.program.steps import Context, Covariance, Op

_BY_ENTRY = nn.Dropout, F.dropout
_BY_CHANNEL = nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, F.dropout1d, F.dropout2d, F.dropout3d


@formula("dropped")
@dataclass(frozen=True)
class Dropped(Op):
    """Divides by 1 - p where both sides have the same mask."""

    p: float
    by_channel: bool

    def __call__(self, context: Context, k: Covariance) -> Covariance:
        if context.left is not context.right:
            return k
        n1, n2, positions = k.nngp.shape[:3]
        same = k.nngp.new_ones(n1, 1) if context.own else torch.eye(n1, n2).to(k.nngp)
        same = same[..., None, None] if k.has_pairs else same[..., None]
        if k.has_pairs and not self.by_channel:
            same = same * torch.eye(positions).to(same)
        return k.map(lambda k: k * (1 + same * self.p / (1 - self.p)))


@kernel_rule("torchvision.ops.stochastic_depth.stochastic_depth")
def stochastic_depth(
    call: Call, input: Signal, p: float, mode: str, training: bool = True
) -> Signal:
    """A recording switches the layers off that call it. A direct call keeps its mode."""
    if training and p:
        raise NoTwinError("all channels share its mask, so the kernels stay random at any width")
    return input


@kernel_rule(*_BY_ENTRY, *_BY_CHANNEL)
def dropout(
    call: Call, input: Signal, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Signal:
    p, training = getattr(call.target, "p", p), getattr(call.target, "training", training)
    if not (training and p):
        return input
    if p == 1:
        raise NoTwinError("it drops everything")
    if input.layout and input.layout.samples == 1:
        raise NoTwinError("all samples share its input, and so its mask")
    if type(call.target) in _BY_CHANNEL or call.target in _BY_CHANNEL:
        is_3d = isinstance(call.target, nn.Dropout3d) or call.target is F.dropout3d
        if input.shape and len(input.shape) < (5 if is_3d else 3):
            raise NoTwinError("with so few axes of positions, torch takes the samples for channels")
        return input.along(1).then(Dropped(p, True), gaussians=())
    if input.layout and input.layout.ids.unique().numel() < input.layout.ids.numel():
        raise NoTwinError("its input repeats entries")
    return input.then(Dropped(p, False), gaussians=())
