"""A convolution is a Linear layer after the mean over its filter's shifts."""

from dataclasses import replace

from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.internals.modules import Convolution
from zoo.kernels.program import maps
from zoo.kernels.program.filters import Filter
from zoo.kernels.program.priors import CONVOLUTIONS, TRANSPOSED
from zoo.kernels.program.registry import NARROW, Call, kernel_rule
from zoo.kernels.program.signal import Known, Signal, require_channels, resolved
from zoo.kernels.rules.sums import concatenated
from zoo.layers.gaussian import GaussianConv2d


@kernel_rule(*CONVOLUTIONS, *TRANSPOSED, GaussianConv2d)
def convolution(call: Call, input: Signal | Known, output_size: object = None) -> Signal:
    if resolved(output_size) is not None:
        raise NoTwinError("there is no rule for output_size: give output_padding")
    layer, groups = call.target, call.target.groups
    whole = input.along(1)
    if whole.shape and len(whole.shape) != 2 + len(layer.kernel_size):
        raise ValueError(f"it takes [samples, channels] and {len(layer.kernel_size)} more axes")
    require_channels(whole, layer.in_channels)
    if groups > 1 and isinstance(input, Known):  # each group sees other channels of the data
        parts = (_windowed(layer, input.along(1, part=(i, groups))) for i in range(groups))
        outputs = [call.weighted(x, layer, layer.out_channels // groups) for x in parts]
        return replace(concatenated(outputs), width=layer.out_channels)
    if groups > 1 and layer.in_channels // groups < max(groups, 2):
        return _depthwise(call, whole)
    if groups > 1 and not whole.alike:
        raise NoTwinError("its groups see channels of different kinds")
    return call.weighted(_windowed(layer, whole), layer, layer.out_channels)


def _depthwise(call: Call, x: Signal) -> Signal:
    """With few channels in a group, it is the groups that widen.

    The kernels are a full convolution's, of the filter's own fan-in. But a channel is a sum of
    few products, so it is not Gaussian, and it still depends on its input's weights.
    """
    layer = call.target
    if layer.groups < NARROW and not call.assume_wide:
        raise NoTwinError(
            f"with groups={layer.groups}, neither the groups nor their channels are so many that "
            "they count as wide. If the groups widen, pass assume_wide=True"
        )
    if not x.sources:
        raise NoTwinError("its groups are the data's own channels, which do not widen")
    y = _windowed(layer, x).mixed(call.priors.centred(layer), layer, layer.out_channels)
    alike = x.alike and layer.out_channels == layer.groups
    y = replace(y, gaussians=(), sources=y.sources | x.sources, alike=alike)
    return y.shifted(call.priors.slot(layer, "bias").mean)


def _windowed(layer: Convolution, x: Signal) -> Signal:
    if x.shape is None:
        return x
    size, stride, dilation, padding, output_padding = geometry = Filter.of(layer)
    spread = (1,) * len(size)
    if layer.transposed:  # a convolution of the input with zeros between its pixels
        axes = zip(size, dilation, padding, strict=True)
        reach = [gap * (n - 1) - cut for n, gap, (cut, _) in axes]
        padding = tuple((r, r + extra) for r, extra in zip(reach, output_padding, strict=True))
        stride, spread = spread, stride
    elif (mode := layer.padding_mode) != "zeros":
        x = x.rearranged(lambda ids: F.pad(ids.double(), geometry.sides, mode).long()).along(1)
        padding = ((0, 0),) * len(size)
    assert x.shape is not None
    window = maps.Window(x.shape[2:], size, padding, stride, dilation, spread)
    if min(window.output_shape) < 1:
        raise ValueError(f"its filter is larger than its input of {list(x.shape[2:])} pixels")
    return x.then(window, (*x.shape[:2], *window.output_shape))
