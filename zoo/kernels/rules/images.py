"""The layers of `zoo.layers.images`, and the normalised Gaussian activation."""

from zoo.errors import NoTwinError
from zoo.kernels.program import duals, maps, ops
from zoo.kernels.program.registry import Call, kernel_rule, without_rule
from zoo.kernels.program.signal import Known, Signal, require_channels
from zoo.layers.images import GaussianBlur, Mirror, PatchWhitening, PlanarConv
from zoo.layers.normalised_gaussian import NormalisedGaussian

without_rule(PatchWhitening, reason="it must come before the first weights")


@kernel_rule(Mirror)
def mirror(call: Call, x: Signal) -> Signal:
    return x.rearranged(call.target)


@kernel_rule(PlanarConv)
def planar_convolution(call: Call, x: Signal | Known) -> Signal:
    layer, x = call.target, x.along(1)
    require_channels(x, layer.in_channels)
    if x.shape and layer.size > 1:
        shape = _positions(x)
        planes, ones = len(shape) - 2, (1,) * len(shape)
        size, dilation = ((1,) * planes + (n, n) for n in (layer.size, layer.dilation))
        padding = ((0, 0),) * planes + ((layer.padding, layer.padding),) * 2
        x = x.then(maps.Window(shape, size, padding, ones, dilation, ones))
    return call.weighted(x, layer, layer.out_channels)


@kernel_rule(GaussianBlur)
def blur(call: Call, x: Signal) -> Signal:
    if (x := x.along(1)).shape is None:
        return x.then(ops.Affine(1))
    layer, shape = call.target, _positions(x)
    op = maps.Separable(shape, layer.weights(0, shape[-2]), layer.weights(1, shape[-1]))
    return x.through(op, positions=op.output_shape)


@kernel_rule(NormalisedGaussian)
def normalised_gaussian(call: Call, z: Signal) -> Signal:
    """Over many channels r is a constant, and the gradient through it vanishes."""
    layer, z = call.target, z.along(1)
    if z.has_terms:
        raise NoTwinError(
            "the weights before it are not Gaussian, and may have few inputs. Draw them anew by "
            "zoo.parameterize(model, 'standard')"
        )
    if len(z.gaussians) != 1 or z.gain:
        raise NoTwinError(
            "its channels must be Gaussian, of mean zero and of one kind: a layer with weights "
            "must come before it, with no activation, trained gain or constant bias between the two"
        )
    activation = ops.Activation(duals.NormalisedGaussian(layer.gamma, layer.eps))
    return z.then(activation, centred=False, gaussians=())


def _positions(x: Signal) -> tuple[int, ...]:
    if x.shape is None or len(x.shape) < 4:
        raise ValueError("it takes [samples, channels, ..., rows, columns]")
    return x.shape[2:]
