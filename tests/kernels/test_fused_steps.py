"""Norms, strides, mixtures of erfs, and fused steps among plain ones: fused against plain."""

import random

import pytest
import torch
from torch import nn

import zoo
from tests.kernels.fused_back_end import DEVICE
from tests.kernels.test_fused_graphs import Apply
from tests.reference.networks import Sum
from zoo.kernels.backends.fusion import FusedConvolutions
from zoo.kernels.gram import precision
from zoo.kernels.gram.structured import dense
from zoo.kernels.program import duals, maps, ops
from zoo.layers.normalised_gaussian import NormalisedGaussian


class ChannelNorm(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        nn.init.constant_(self.norm.weight, gain)

    def forward(self, x):
        return self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def conv(inputs=4, size=3, padding=1, constant=None, **options):
    layer = nn.Conv2d(inputs, 4, size, padding=padding, **options)
    if constant is not None:
        nn.init.constant_(layer.bias, constant)
    return layer


def shortcut():
    return Sum(nn.Sequential(conv(stride=2), nn.ReLU(), conv()), conv(4, 1, 0, stride=2))


RELU = nn.ReLU()
ACTIVATIONS = {
    "relu": RELU,
    "leaky": nn.LeakyReLU(0.2),
    "gelu": nn.GELU(),
    "tanh": nn.Tanh(),
    "sigmoid": nn.Sigmoid(),
    **{name: Apply(getattr(torch, name)) for name in ("erf", "sin", "abs")},
}
WHOLE = {
    **{f"gain, {n}": lambda a=a: [conv(2), ChannelNorm(1.5), a] for n, a in ACTIVATIONS.items()},
    **{
        f"{n}, norms": lambda n=n: [
            *(conv(2), ACTIVATIONS[n], ChannelNorm(), conv(padding=0)),
            *(ACTIVATIONS[n], nn.GroupNorm(1, 4), conv(), RELU),
        ]
        for n in ("relu", "gelu", "sigmoid")
    },
    "gain by entry": lambda: [conv(2), nn.LayerNorm((4, 4, 5)), RELU, conv(), RELU],
    "gain by entry, sigmoid": lambda: [conv(2), nn.LayerNorm((4, 4, 5)), nn.Sigmoid()],
    "stride, norm": lambda: [conv(2, stride=2), nn.GroupNorm(1, 4), RELU, conv(), RELU],
    "stride, pooling": lambda: [conv(2, stride=(2, 3)), RELU, nn.AvgPool2d((1, 2)), conv(), RELU],
    "pooling, stride": lambda: [conv(2), RELU, nn.AvgPool2d((1, 5)), conv(stride=2), RELU],
    "shortcut": lambda: [conv(2), RELU, shortcut(), RELU],
    "dilated": lambda: [conv(2, 2, "same"), RELU, conv(padding=2, dilation=2), RELU],
    "gaussian": lambda: [conv(2), g := NormalisedGaussian(2.5), conv(padding=0), g],
    "constant bias": lambda: [conv(2, constant=0.1), Apply(torch.erf), conv(), RELU],
}
PARTLY = {
    "first": lambda: [conv(2), nn.SiLU(), conv(), RELU, conv(stride=2), RELU],
    "then pooling": lambda: [conv(2), nn.SiLU(), conv(), RELU, nn.AvgPool2d((2, 1)), conv(), RELU],
    "last": lambda: [conv(2, stride=2), RELU, conv(), nn.SiLU()],
    "between": lambda: [
        conv(2),
        RELU,
        nn.AvgPool2d(3, 1),
        conv(),
        RELU,
        nn.Upsample(3),
        conv(),
        RELU,
    ],
    "uniform weights": lambda: [conv(2, 1, 0), RELU, conv(), RELU, conv(), RELU],
    "uniform, residual": lambda: [
        conv(2, 1, 0),
        Sum(nn.Identity(), nn.Sequential(RELU, conv(), RELU, conv())),
        RELU,
        conv(),
        RELU,
    ],
}


def with_readout(layers, x, readout):
    layers = [*layers, nn.AdaptiveAvgPool2d(1)] if readout == "pooled" else layers
    if readout == "none":
        return nn.Sequential(*layers, nn.Conv2d(4, 1, 1))
    features = nn.Sequential(*layers)(x)[0].numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 1))


def images(*shape):
    x = torch.randn(3, *shape)
    x[0, :, :2] = 0
    return x


def steps_of_agreeing(model, x, options=("standard",), tolerance=2e-5):
    """The fused program's steps, once its kernels have matched the plain back end's."""
    fused, plain = (zoo.infinite_width(model, *options, backend=b) for b in ("fused", "plain"))
    x, wide = x.to(DEVICE), {"dtype": torch.float64}
    truth = torch.stack([*map(dense, plain(x, **wide))])
    rows = truth.shape[1] // len(x)
    for ours, theirs in (
        (fused(x, **wide), truth),
        (fused(x[:1], x, **wide), truth[:, :rows]),
        ([k.flatten() for k in fused.diagonal(x, **wide)], truth.diagonal(dim1=1, dim2=2)),
    ):
        for k, expected in zip(ours, theirs, strict=True):
            assert (dense(k) - expected).abs().max() < tolerance * expected.abs().max()
    return fused.job(x, None).tiling.plan.steps


@pytest.fixture(params=["float32", "float64"])
def tolerance(request, monkeypatch):
    """Chooses the loops. The plain back end takes a gain's term by differences, to 1e-7."""
    is_wide = request.param == "float64"
    monkeypatch.setattr(precision, "LEAST_IN_LOOPS", 2.0 if is_wide else 0.0)
    return 1e-7 if is_wide else 2e-5


@pytest.mark.parametrize("name", WHOLE)
def test_whole_models(name, tolerance):
    x, readout = images(2, 4, 5), "pooled" if tolerance < 1e-6 or "entry" in name else "flatten"
    model = with_readout(WHOLE[name](), x, readout)
    steps = steps_of_agreeing(model, x, tolerance=tolerance)
    assert all(step.positions == 1 for step in steps)


@pytest.mark.parametrize("readout", ["pooled", "flatten", "none"])
@pytest.mark.parametrize("name", PARTLY)
def test_a_plain_step_leaves_the_others_fused(name, readout):
    x = images(2, 4, 5)
    model = with_readout(PARTLY[name](), x, readout)
    steps = steps_of_agreeing(model, x, () if "uniform" in name else ("standard",))
    left = [step.op for step in steps if not isinstance(step.op, FusedConvolutions)]
    assert not any(op == ops.Activation(duals.relu) for op in left)
    assert any(isinstance(op, maps.Window | maps.Matrix | ops.Activation) for op in left)


@pytest.mark.parametrize("seed", range(6))
def test_random_strides(seed):
    draw = random.Random(seed)
    x, layers = images(2, draw.randint(5, 9), draw.randint(4, 8)), []
    for _ in range(3):
        size, gap = draw.choices([1, 2, 3, 4], k=2), draw.choice([1, 1, 2])
        padding = [gap * draw.randint(0, (n - 1) // 2) for n in size]
        stride = draw.choices([1, 2, 3], [3, 3, 1], k=2)
        layer = conv(4 if layers else 2, size, padding, stride=stride, dilation=gap)
        shape = nn.Sequential(*layers)(x).shape[2:]
        if all(
            n + 2 * p > gap * (k - 1) + s
            for n, p, k, s in zip(shape, padding, size, stride, strict=True)
        ):
            layers += [layer, RELU]
    layers = layers or [conv(2, stride=2), RELU]
    steps_of_agreeing(with_readout(layers, x, ["pooled", "flatten", "none"][seed % 3]), x)


@pytest.mark.parametrize("scale", [1e-4, 255])
@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_mixtures_at_any_scale(name, scale):
    x, norm = scale * images(2, 3, 3), nn.GroupNorm(1, 4, affine=False)
    layers = [conv(2, bias=False), ACTIVATIONS[name], norm, conv(bias=False)]
    steps_of_agreeing(with_readout(layers, x, "flatten"), x, ("standard", 1.0, 0.0))
