from torch import nn

from zoo.kernels.parameterized import Scaled
from zoo.kernels.program import ops
from zoo.kernels.program.priors import PYG_LINEAR
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Known, Layout, Signal, require_channels
from zoo.layers.gaussian import GaussianLinear


@kernel_rule(nn.Linear, GaussianLinear, PYG_LINEAR)
def linear(call: Call, input: Signal | Known) -> Signal:
    if isinstance(input, Known) and input.is_shared:  # as the grid of a DeepONet's trunk is
        values = input.example.double().cpu()
        step = ops.Fixed.step(values.reshape(-1, values.shape[-1]).T)
        layout = Layout.of((1, values.shape[-1], *values.shape[:-1]))
        input = Signal(step, layout).rearranged(lambda ids: ids[0].movedim(0, -1))
    if isinstance(input, Signal) and input.layout and input.layout.samples == 1:
        return _linear(call, input.rearranged(lambda ids: ids[None])).rearranged(lambda ids: ids[0])
    return _linear(call, input)


def _linear(call: Call, input: Signal | Known) -> Signal:
    layer, x = call.target, input.along(-1)
    outputs, inputs = layer.weight.shape
    require_channels(x, inputs)
    x = call.weighted(x, layer, outputs)
    return x.rearranged(lambda ids: ids.movedim(1, -1))


@kernel_rule(Scaled)
def scaled(call: Call, *args: object, **kwargs: object) -> object:
    return call.apply(call.target.layer, *args, **kwargs)
