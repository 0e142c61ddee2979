from torch import nn

from zoo.kernels.parameterized import Scaled
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Known, Signal, require_channels
from zoo.layers.gaussian import GaussianLinear


@kernel_rule(nn.Linear, GaussianLinear)
def linear(call: Call, input: Signal | Known) -> Signal:
    layer, x = call.target, input.along(-1)
    require_channels(x, layer.in_features)
    x = call.weighted(x, layer, layer.out_features)
    return x.rearranged(lambda ids: ids.movedim(1, -1))


@kernel_rule(Scaled)
def scaled(call: Call, *args: object, **kwargs: object) -> object:
    return call.apply(call.target.layer, *args, **kwargs)
