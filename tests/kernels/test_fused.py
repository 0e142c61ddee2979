"""The fused float32 back end against the plain one in float64."""

import os
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import zoo
from tests.kernels.fused_back_end import DEVICE, FUSED
from tests.reference.wide import Net, error
from zoo.kernels.gram import tiling
from zoo.models import ConvNet


def assert_matches_plain(model, x1, x2=None, options=()):
    fused = zoo.infinite_width(model, *options, backend="fused")
    plain = zoo.infinite_width(model, *options, backend="plain")
    x1, x2 = x1.to(DEVICE), x2 if x2 is None else x2.to(DEVICE)
    assert fused.backend(x1) == FUSED
    ks = fused(x1, x2)
    for k, expected in zip(ks, plain(x1.double(), x2 if x2 is None else x2.double()), strict=True):
        assert k.dtype == torch.float32
        assert error(k, expected) < 1e-4
        assert x2 is not None or torch.equal(k, k.T)
    for k, expected in zip(fused.diagonal(x1), plain.diagonal(x1.double()), strict=True):
        assert error(k, expected) < 1e-4
    return ks


def random_network(chance):
    shape = channels, rows, columns = chance.randint(1, 4), *chance.choices([1, 2, 3, 5, 8], k=2)
    layers = []
    for _ in range(chance.randint(1, 4)):
        size = chance.choice([(3, 3), chance.choices([1, 3, 5, 7], k=2)])
        padding = [
            chance.choice([p for p in range(side // 2 + 1) if length + 2 * p >= side])
            for length, side in zip((rows, columns), size, strict=True)
        ]
        layers.append(nn.Conv2d(channels, 4, size, padding=padding, bias=chance.random() < 0.6))
        layers[-1].requires_grad_(chance.random() < 0.8)
        layers += [nn.ReLU()] * (chance.random() < 0.85)
        channels, rows, columns = nn.Sequential(*layers)(torch.zeros(1, *shape)).shape[1:]
    if rows * columns == 1:  # nothing is left to pool or flatten, so the plain back end runs it
        return random_network(chance)
    if chance.random() < 0.6:
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4)]
    else:
        layers += [nn.Flatten(), nn.Linear(4 * rows * columns, 4)]
    for _ in range(chance.randint(0, 2)):
        layers += [chance.choice([nn.ReLU, nn.Tanh])(), nn.Linear(4, 4)]
    return nn.Sequential(*layers), shape


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(24))
def test_random_architectures(seed, monkeypatch, threads):
    chance = random.Random(seed)
    model, shape = random_network(chance)
    threads(1 + seed % 2)
    if seed % 3 == 0:
        monkeypatch.setattr(tiling, "_FUSED_DUALS", 1)  # tiles of 16
    x1 = torch.randn(chance.choice([1, 5, 17, 35]), *shape)
    x2 = torch.randn(chance.choice([1, 3, 19]), *shape) if chance.random() < 0.5 else None
    assert_matches_plain(model, x1, x2, (chance.choice(["ntk", "standard"]), 1.4, 0.2))


@pytest.mark.parametrize("readout", ["gap", "flatten"])
@pytest.mark.parametrize("bias", [False, True])
def test_blank_regions_and_duplicates(readout, bias):
    model, x = ConvNet((2, 7, 6), 1, width=8, readout=readout, bias=bias), torch.randn(6, 2, 7, 6)
    x[0], x[1, :, :5], x[2, :, :, 1:], x[3], x[4] = 0, 0, 0, 1, x[5]
    k = assert_matches_plain(model, x)
    assert error(k.ntk[4], k.ntk[5]) < 1e-6
    assert error(assert_matches_plain(model, x, x.clone()).ntk, k.ntk) < 1e-6


def test_only_blank_images():
    kernel = zoo.infinite_width(ConvNet((1, 4, 4), 1, bias=False), backend="fused")
    assert not torch.stack(kernel(torch.zeros(2, 1, 4, 4, device=DEVICE))).any()


@pytest.mark.parametrize("scale", [1e-6, 255, 1e8])
def test_unscaled_pixels(scale):
    assert_matches_plain(ConvNet((3, 4, 5), 1, bias=False), scale * torch.rand(3, 3, 4, 5))


@pytest.mark.parametrize("readout", ["gap", "flatten"])
def test_fifty_layers(readout):
    model, x = ConvNet((2, 4, 4), 1, width=4, depth=50, readout=readout), torch.randn(4, 2, 4, 4)
    kernel, x = zoo.infinite_width(model), x.to(DEVICE)
    assert kernel.backend(x) == FUSED
    for k, expected in zip(kernel(x), kernel(x.double()), strict=True):
        assert error(k, expected) < 1e-3


@pytest.mark.parametrize("backend", ["fused", "plain"])
@pytest.mark.parametrize(("w_std", "fault"), [(10.0, "overflows"), (0.2, "underflows")])
def test_fifty_layers_beyond_float32(backend, w_std, fault):
    model, x = ConvNet((2, 3, 3), 1, 4, 50, bias=False, w_std=w_std), torch.randn(2, 2, 3, 3)
    with pytest.raises(ArithmeticError, match=f"{fault} float32.*float64"):
        zoo.infinite_width(model, backend=backend)(x.to(DEVICE))
    assert zoo.infinite_width(model)(x.double()).ntk.log().isfinite().all()


@pytest.mark.parametrize(
    "head",
    [
        lambda m, h: m.last(h).mean((2, 3)),
        lambda m, h: m.last(m.pool(h)).mean((2, 3)),
        lambda m, h: m.last(m.pool(m.pool(h))).flatten(1),
        lambda m, h: m.last(m.pool(h)).flatten(1) + m.flat(h.flatten(1)),
    ],
)
def test_other_readouts(head):
    model = Net(
        lambda m, x: head(m, m.conv(x).relu()),
        conv=nn.Conv2d(2, 4, 3),
        pool=nn.AdaptiveAvgPool2d(1),
        last=nn.Conv2d(4, 1, 1),
        flat=nn.Linear(24, 1),
    )
    assert_matches_plain(model, torch.randn(3, 2, 4, 5), options=("ntk", 1.4, 0.1))


def test_what_cannot_be_fused_is_plain_or_refused():
    model, x = ConvNet((1, 3, 3), 1, depth=1), torch.randn(2, 1, 3, 3)
    model.hidden[1] = nn.SiLU()
    assert zoo.infinite_width(model).backend(x) == "plain"
    with pytest.raises(ValueError, match="fused back end takes"):
        zoo.infinite_width(model, backend="fused")(x)


NARROW = """
import torch, zoo
x = torch.randn(18, 2, 4, 5, generator=torch.Generator().manual_seed(0))
x[0, :, :3] = 0
for size, readout in (3, "gap"), (5, "flatten"):
    kernel = zoo.infinite_width(zoo.models.ConvNet((2, 4, 5), 1, 4, 3, size, readout, bias=False))
    assert kernel.backend(x) == "fused"
    for fused, plain in zip(kernel(x), kernel(x.double())):
        print(((fused - plain).abs().max() / plain.max()).item())
"""


@pytest.mark.skipif(FUSED != "fused", reason="of Numba alone")
def test_narrow_vectors(tmp_path):
    """A generic CPU has vectors of four floats, and no fused multiply-add."""
    cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", NARROW], env=os.environ | cpu)
    errors = [float(line) for line in output.split()]
    assert len(errors) == 4
    assert all(value < 1e-4 for value in errors), errors
    assert list(tmp_path.rglob("*.nbi"))
