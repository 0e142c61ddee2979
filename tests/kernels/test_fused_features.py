"""The compiled loops give the features that plain torch does."""

from functools import partial

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data

import zoo
from zoo.kernels.backends.features import fused, loops
from zoo.layers import fit_layers, gaussian

GaussianConv2d = partial(gaussian.GaussianConv2d, prior=gaussian.Prior())
GaussianLinear = partial(gaussian.GaussianLinear, prior=gaussian.Prior())


def convnet(activation, *middle, end=None):
    end = end or [nn.AdaptiveAvgPool2d(1), nn.Flatten(), GaussianLinear(64, 2)]
    first, second = GaussianConv2d(3, 64, 3, padding=1), GaussianConv2d(64, 64, 3, 2, padding=1)
    return nn.Sequential(first, activation(), *middle, second, activation(), *end)


class Residual(nn.Module):
    """Its sum has blocks with a window and without, and with factors and without."""

    def __init__(self):
        super().__init__()
        self.first, self.second = GaussianConv2d(64, 64, 1), GaussianConv2d(64, 64, 3, padding=1)
        self.norm = nn.GroupNorm(1, 64, affine=False)

    def forward(self, x):
        return torch.relu(self.first(x) + self.norm(self.second(x)))


def blurred(activation):
    model = zoo.models.BlurredConvNet((3, 8, 8), 2, cells=(4, 2), activation=activation)
    return fit_layers(model, torch.randn(20, 3, 8, 8)).eval()


def gained():
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), GaussianLinear(256, 2)
    return nn.Sequential(GaussianConv2d(3, 64, 3), nn.GroupNorm(1, 64), nn.ReLU(), *head)


MODELS = {
    "relu": lambda: convnet(nn.ReLU, nn.AvgPool2d(2)),
    "leaky": lambda: convnet(nn.LeakyReLU, nn.AvgPool2d(3, 2, 1)),
    "gelu, with positions": lambda: convnet(nn.GELU, end=[GaussianConv2d(64, 2, 1)]),
    "residual": lambda: convnet(nn.ReLU, Residual()),
    "gain": gained,
    "gaussian": lambda: blurred("gaussian"),
}


@pytest.fixture
def images():
    x = torch.randn(43, 3, 8, 8)
    x[-1], x[-2, :, :5] = 0, 0
    return x


def fitted(model, kinds, images, monkeypatch, rank=150):
    monkeypatch.setattr(fused, "_WORTHWHILE", 0)
    return zoo.infinite_width(model).features(kinds, rank).fit(images[:30])


def plainly(features, x, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fused, "_WORTHWHILE", torch.inf)
        return features(x)


def distance(found, expected):
    return (found - expected).norm() / (expected - expected.mean(0)).norm()


@pytest.mark.parametrize("kinds", [("nngp",), ("nngp", "ntk")], ids="+".join)
@pytest.mark.parametrize("name", MODELS)
def test_they_are_the_plain_features(name, kinds, images, monkeypatch):
    monkeypatch.setattr(fused, "HAS_BFLOAT16", False)
    features = fitted(MODELS[name](), kinds, images, monkeypatch)
    expected = plainly(features, images[30:], monkeypatch)
    monkeypatch.delattr(fused.Nystrom, "projected")
    for kind, found in features(images[30:]).items():
        assert distance(found, expected[kind]) < 2e-3


@pytest.mark.parametrize("side", [6, 70], ids=["smaller", "too large to pool in the loops"])
def test_images_of_another_size(side, images, monkeypatch):
    monkeypatch.setattr(fused, "HAS_BFLOAT16", False)
    features, x = (
        fitted(MODELS["relu"](), ("ntk",), images, monkeypatch),
        torch.randn(2, 3, side, side),
    )
    expected = plainly(features, x, monkeypatch)["ntk"]
    assert (features(x)["ntk"] - expected).norm() < 1e-4 * expected.norm()


def test_a_continuous_convolution(monkeypatch):
    monkeypatch.setattr(fused, "HAS_BFLOAT16", False)
    model = zoo.models.PCCN(0, 2, points=(8,), k=4, norm="layer", pooling="mean")
    clouds = Batch.from_data_list([Data(pos=torch.randn(12 + i, 3)) for i in range(6)])
    monkeypatch.setattr(fused, "_WORTHWHILE", 0)
    features = zoo.infinite_width(model.eval(), assume_wide=True).features(("ntk",), 16).fit(clouds)
    expected, calls, respond = plainly(features, clouds, monkeypatch)["ntk"], [], loops.respond
    monkeypatch.setattr(loops, "respond", lambda *given: calls.append(respond(*given)))
    assert distance(features(clouds)["ntk"], expected) < 2e-3
    assert calls


def test_threads_and_batches_change_nothing(images, monkeypatch):
    features = fitted(MODELS["gaussian"](), ("ntk",), images, monkeypatch)
    expected = torch.cat([features(part)["ntk"] for part in images.split(20)])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert distance(features(images)["ntk"], expected) < 1e-4


@pytest.mark.parametrize("allowed", [0.0, fused._ROUNDING])
def test_bfloat16_is_taken_only_where_it_keeps_the_features(allowed, images, monkeypatch):
    for name, value in {"HAS_BFLOAT16": True, "_WIDE": 1, "_ROUNDING": allowed}.items():
        monkeypatch.setattr(fused, name, value)
    features = fitted(MODELS["gaussian"](), ("ntk",), images, monkeypatch)
    taken = [value for name, value in features.state().items() if name.endswith("bfloat16")]
    assert any(taken) == (allowed > 0)
    found, expected = features(images[30:]), plainly(features, images[30:], monkeypatch)
    assert (1e-4 < distance(found["ntk"], expected["ntk"]) < 0.02) == (allowed > 0)
