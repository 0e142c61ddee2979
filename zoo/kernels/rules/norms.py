"""Normalisation over many channels, which at infinite width divides by a known deviation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.kernels.program import maps, ops
from zoo.kernels.program.duals import MeanProduct
from zoo.kernels.program.non_gaussian import NonGaussianActivation, NonGaussianMeans
from zoo.kernels.program.priors import slots
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Known, Signal, require_channels
from zoo.kernels.program.steps import Step
from zoo.kernels.rules.parameters import gained
from zoo.kernels.rules.sums import Operand, add, multiply


@kernel_rule(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
def batch_norm(call: Call, input: Signal | Known) -> Signal:
    """In eval mode and with the statistics that it starts with, it is a gain and a bias."""
    layer = call.target
    if layer.training or layer.running_var is None:
        raise NoTwinError(
            "a sample's output depends on its batch. LayerNorm and GroupNorm have rules, and so "
            "has BatchNorm in eval mode"
        )
    if layer.running_mean.any() or (layer.running_var != layer.running_var[0]).any():
        raise NoTwinError("its statistics have seen data, so they depend on the weights before it")
    if not isinstance(input, Signal):
        raise NoTwinError("it acts on the data's own channels, which do not widen")
    require_channels(x := input.along(1), layer.num_features)
    base, constant = x.unshifted()
    factor = (float(layer.running_var[0]) + layer.eps) ** -0.5
    x = base.then(ops.Scale(factor**2)).shifted(factor * constant)
    return _with_gain(x, layer, "by channel")


@kernel_rule(nn.LayerNorm)
def layer_norm(call: Call, input: Signal) -> Signal:
    layer = call.target
    return _over_last_axes(input, layer.normalized_shape, layer.eps, layer)


@kernel_rule(F.layer_norm)
def plain_layer_norm(
    call: Call,
    input: Signal,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Signal:
    x = _over_last_axes(input, normalized_shape if input.shape else (1,), eps, None)
    x = x if weight is None else multiply(call._replace(target=torch.mul), x, weight)
    return x if bias is None else add(call._replace(target=torch.add), x, bias)


@kernel_rule(nn.RMSNorm)
def rms_norm(call: Call, x: Signal) -> Signal:
    layer, x = call.target, x.along(-1)
    if len(layer.normalized_shape) > 1:
        raise NoTwinError("it has a rule only over the channels")
    require_channels(x, layer.normalized_shape[0])
    eps = torch.finfo(torch.float32).eps if layer.eps is None else layer.eps
    x = _with_gain(divided(x, eps, False), layer, "by channel")
    return x.rearranged(lambda ids: ids.movedim(1, -1))


@kernel_rule(nn.GroupNorm)
def group_norm(call: Call, input: Signal) -> Signal:
    layer, x = call.target, input.along(1)
    require_channels(x, layer.num_channels)
    if layer.num_channels // layer.num_groups < max(layer.num_groups, 2):
        raise NoTwinError("each of its groups has too few channels to count as wide")
    if layer.num_groups > 1 and not x.alike:
        raise NoTwinError("its groups hold channels of different kinds")
    return _with_gain(_normalised(x, layer.eps, True), layer, "by channel")


def _over_last_axes(
    x: Signal, shape: Sequence[int], eps: float, layer: nn.LayerNorm | None
) -> Signal:
    if len(shape) == 1:
        x = x.along(-1)
        require_channels(x, shape[0])
        x = _with_gain(_normalised(x, eps, False), layer, "by channel")
        return x.rearranged(lambda ids: ids.movedim(1, -1))
    if x.shape and x.shape[1:] != tuple(shape):
        raise NoTwinError("only LayerNorm over the channels, or over a whole sample, has a rule")
    return _with_gain(_normalised(x.along(1), eps, True), layer, "by entry")


def _normalised(x: Signal, eps: float, over_positions: bool) -> Signal:
    x, _ = x.unshifted()
    if not x.centred:
        x = _centred(x, over_positions)
    return divided(x, eps, over_positions)


def divided(x: Signal, eps: float, over_positions: bool) -> Signal:
    """By the root mean square."""
    # Channels of several kinds share one deviation, which none of their own steps knows.
    facts: dict[str, Any] = {} if len(x.gaussians) == 1 else {"gaussians": ()}
    return x.then(maps.Normalise(eps, over_positions), normalised=True, **facts)


def _centred(x: Signal, over_positions: bool) -> Signal:
    """Takes off the mean over channels, or over channels and positions."""
    step, count = x.step, x.step.positions
    op = step.op.gaussian if isinstance(step.op, NonGaussianActivation) else step.op
    if not isinstance(op, ops.Activation):
        if x.layout is None:
            return replace(x, centred=True)
        raise NoTwinError("its input must have mean zero, or come straight from an activation")
    gaussian = ops.Activation(MeanProduct(op.dual))
    product = (
        NonGaussianMeans(gaussian, step.op)
        if isinstance(step.op, NonGaussianActivation)
        else gaussian
    )
    means = Step(product, step.inputs, count)
    terms = [x.step, means]
    if over_positions and count > 1:  # how the mean differs between positions stays
        centring = torch.eye(count, dtype=torch.float64) - 1 / count
        terms.append(Step(maps.Matrix(centring), (means,), count))
    step = Step(ops.Sum((1, -1, 1)[: len(terms)]), tuple(terms), count)
    return replace(x, step=step, centred=len(terms) == 2, pointwise=None)


def _with_gain(x: Signal, layer: nn.Module | None, kind: ops.Gain) -> Signal:
    if layer is None or not (found := slots(layer)):
        return x
    if any(slot.variance for slot in found.values()):
        raise NoTwinError("a normalisation's gain and bias must start as constants")
    trained = {name for name, values in layer.named_parameters() if values.requires_grad}
    x = gained(x, found["weight"].mean, "weight" in trained, "bias" in trained, kind)
    return x.shifted(found["bias"].mean if "bias" in found else 0.0)
