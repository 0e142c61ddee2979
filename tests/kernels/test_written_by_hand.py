"""The rules for what people write by hand: against new random networks, and their near misses."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import SAGEConv

import zoo
from tests.kernels.wide_copies import assert_new_networks_agree
from tests.kernels.written_by_hand import (
    CASES,
    PROJECTION,
    Model,
    W,
    convolutional,
    depthwise,
    drawn,
    full,
    linears,
    mlp,
    normal,
    on_graphs,
    over_time,
    vectors,
)
from zoo.kernels.links import Logits, link_of


@pytest.mark.parametrize("name", CASES)
def test_the_twin_is_the_mean_of_new_networks(name):
    build, inputs = CASES[name]
    is_noisy = name.startswith(("a gate", "a random bias", "GraphConv"))
    assert_new_networks_agree(build, inputs(), "head", copies=48 if is_noisy else 24)


def test_taking_a_large_uniform_bias_for_gaussian_is_caught(monkeypatch):
    monkeypatch.setattr("zoo.kernels.program.signal._SMALL_BIAS", torch.inf)
    build, inputs = CASES["a sine after a large uniform bias"]
    with pytest.raises(AssertionError, match="NNGP'"):
        assert_new_networks_agree(build, inputs(), "head", copies=24)


def summed(factor, parts=dict, outputs=W):
    def body(m, x):
        return factor(m, m.first(x), nn.functional.relu(m.trunk(x)))

    layers = {"first": nn.Linear(2, outputs), "trunk": nn.Linear(2, outputs)}
    return lambda: Model(body, **layers | parts()), vectors


def used_batch_norm():
    norm = nn.BatchNorm1d(W)
    norm(torch.randn(8, W))
    return {"norm": norm.eval()}


def sizes(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return lambda: nn.Sequential(*layers[:-1]), vectors


def overlapping(m, h):
    h = m.both(h)
    return h[:, :W] * h[:, W // 2 : W // 2 + W]


def renumbered(m, h):
    """Both factors are the second half, though their slices do not meet."""
    h = m.both(h)
    return m.norm(h.flip(1))[:, :W].flip(1) * h[:, W:]


NEAR_MISSES = {
    "a softmax inside": (mlp(lambda m, h: h.softmax(-1)), "softmax.*last step"),
    "a softmax over the batch": (
        (lambda: Model(lambda m, x: m.head(m.first(x)).softmax(0)), vectors),
        "other samples",
    ),
    "a scaled sigmoid": (
        (lambda: Model(lambda m, x: 2 * m.head(m.first(x)).sigmoid()), vectors),
        "not Gaussian",
    ),
    "BatchNorm that has seen data": (mlp(lambda m, h: m.norm(h), used_batch_norm), "'norm'.*seen"),
    "BatchNorm without statistics": (
        mlp(
            lambda m, h: m.norm(h),
            lambda: {"norm": nn.BatchNorm1d(W, track_running_stats=False).eval()},
        ),
        "'norm'.*batch",
    ),
    "BatchNorm on the data": (
        (
            lambda: Model(lambda m, x: m.head(m.first(m.norm(x))), norm=nn.BatchNorm1d(2).eval()),
            vectors,
        ),
        "'norm'.*do not widen",
    ),
    "an activation after a depthwise filter": (
        convolutional(lambda m, h: m.each(h.relu()).relu(), lambda: {"each": depthwise()}),
        "relu.*not Gaussian",
    ),
    "a gate from a depthwise filter of itself": (
        convolutional(lambda m, h: m.each(h) * h, lambda: {"each": depthwise()}),
        "mul.*correlated",
    ),
    "an activation after a product": (
        mlp(lambda m, h: (m.a(h) * m.b(h)).relu(), linears("a", "b")),
        "relu.*not Gaussian",
    ),
    "a factor within the other": (
        mlp(lambda m, h: (h + m.a(h)) * h, linears("a")),
        "mul.*correlated",
    ),
    "slices that overlap": (mlp(overlapping, linears("both", outputs=2 * W)), "mul.*correlated"),
    "slices of renumbered channels": (
        mlp(renumbered, lambda: {"both": nn.Linear(W, 2 * W), "norm": nn.RMSNorm(2 * W)}),
        "mul.*correlated",
    ),
    "a sum of products with a mean": (
        summed(lambda m, b, t: (b.relu() * t).sum(1)),
        "sum.*mean zero",
    ),
    "a sum of normalised channels": (
        summed(lambda m, b, t: (F.layer_norm(b, (W,)) * t).sum(1)),
        "sum.*normalisation",
    ),
    "a sum of few products": (summed(lambda m, b, t: (b * t).sum(1), outputs=8), "sum.*bottleneck"),
    "a layer after a sum of products": (
        summed(lambda m, b, t: m.head(m.up((b * t).sum(1, True))), lambda: {"up": nn.Linear(1, W)}),
        "'up'.*only at the output",
    ),
    "one gain for all channels": (
        mlp(lambda m, h: m.gain * h, lambda: {"gain": full(1)}),
        "mul.*all channels share",
    ),
    "one bias for all hidden channels": (
        mlp(lambda m, h: h + m.bias, lambda: {"bias": full(0, 1)}),
        "'head'.*only at the output",
    ),
    "a gain on the outputs": (
        (lambda: Model(lambda m, x: m.gain * m.head(m.first(x)), gain=full(1, 1)), vectors),
        "trained gain",
    ),
    "a parameter used twice": (
        mlp(lambda m, h: m.a(h + m.bias) + m.bias, lambda: {"bias": full(0, W)} | linears("a")()),
        "'bias'.*more than once",
    ),
    "a layer's weight used again": (
        mlp(lambda m, h: m.a(h) @ m.a.weight, linears("a")),
        "'a.weight'.*more than once",
    ),
    "a parameter with a mean": (
        mlp(lambda m, h: h + m.bias, lambda: {"bias": nn.Parameter(torch.rand(W))}),
        "'bias'.*neither constant",
    ),
    "an activation after a uniform bias": (
        mlp(
            lambda m, h: (h + m.bias).relu(),
            lambda: {"bias": nn.Parameter(2 * torch.rand(W) - 1)},
        ),
        "relu.*not Gaussian",
    ),
    "a parameter of few entries": (
        (lambda: Model(lambda m, x: m.head(m.first(x + m.shift)), shift=drawn(1, 2)), vectors),
        "'shift'.*too few entries",
    ),
    "a fixed matrix and its transpose": (
        mlp(lambda m, h: (h @ m.matrix).relu() @ m.matrix.T, lambda: {"matrix": PROJECTION}),
        "matmul.*tied",
    ),
    "a fixed matrix with a structure": (
        mlp(lambda m, h: h.relu() @ m.matrix, lambda: {"matrix": torch.ones(W, W).tril()}),
        "matmul.*neither constant",
    ),
    "an FFT over the channels": (
        over_time(lambda m, h, x: torch.fft.fft2(h).real),
        "positions alone",
    ),
    "a spectrum's magnitude": (
        over_time(lambda m, h, x: torch.fft.fft(h, dim=1).abs()),
        "abs.*positions alone",
    ),
    "a running sum over the samples": (over_time(lambda m, h, x: h.cumsum(0)), "positions alone"),
    "a gather for each channel": (
        over_time(lambda m, h, x: h.gather(1, x.repeat(1, 1, W // 2).argsort(1))),
        "gather.*positions alone",
    ),
    "a maximum of neighbours": (
        on_graphs(lambda: SAGEConv(3, W), lambda: SAGEConv(W, W, aggr="max")),
        "'second'.*linear",
    ),
    "dropout of what the samples share": (
        over_time(
            lambda m, h, x: h + F.dropout(m.places(torch.arange(4))),
            lambda: {"places": nn.Embedding(4, W)},
        ),
        "dropout.*all samples share",
    ),
    "a wide bottleneck": (sizes(2, 512, 64, 512, 1), "'2'.*64 channels.*bottleneck"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_refused_by_name(name):
    (build, inputs), cause = NEAR_MISSES[name]
    with pytest.raises(zoo.NoTwinError, match=cause):
        zoo.infinite_width(build())(inputs())


def test_layers_that_narrow_step_by_step_are_no_bottleneck():
    build, inputs = sizes(2, 256, 64, 16, 1)
    assert zoo.infinite_width(build())(inputs()).ntk.shape == (3, 3)


LINKED = {
    "softmax": lambda y: nn.functional.softmax(y, dim=1),
    "log_softmax": lambda y: y.log_softmax(-1).view(-1, 3),
    "sigmoid": lambda y: y.sigmoid_()[:, :3].squeeze(1),
    None: lambda y: y,
}


@pytest.mark.parametrize("link", LINKED)
def test_a_link_is_left_out_and_named(link):
    plain = Model(lambda m, x: m.head(m.first(x).sigmoid()), head=nn.Linear(W, 3)).double()
    model, x = copy.deepcopy(plain), vectors()
    model.body = lambda m, x: LINKED[link](plain.body(m, x))
    kernel = zoo.infinite_width(model)
    assert kernel.link == link_of(model, x) == link
    assert ["logits" in note for note in kernel.notes] == [True] * bool(link)
    torch.testing.assert_close(kernel(x), zoo.infinite_width(plain)(x))
    torch.testing.assert_close(zoo.empirical_ntk(Logits(model), x), zoo.empirical_ntk(plain, x))


def test_a_saved_twin_keeps_the_buffers_parameters_and_modes_that_it_was_made_with(tmp_path):
    def build():
        return Model(
            lambda m, x: m.head((m.norm(m.first((x @ m.waves).sin())) + m.bias).relu()),
            inputs=8,
            waves=torch.randn(2, 8),
            norm=nn.BatchNorm1d(W, affine=False),
            bias=drawn(0.3, W),
        )

    model, x = build(), normal(2)(8)
    model.norm.eval()
    fitted = zoo.KernelRegressor(zoo.infinite_width(model)).fit(x, x[:, 0])
    zoo.save(fitted, tmp_path / "twin.safetensors")
    loaded = zoo.load(tmp_path / "twin.safetensors", model=build())
    torch.testing.assert_close(loaded.predict(-x), fitted.predict(-x))


def test_a_trunk_on_a_fixed_grid_regresses_on_functions():
    build, inputs = CASES["a trunk on a fixed grid"]
    x = inputs(12)
    y = x[:, :1] * torch.tensor([1.0, -1.0, 2.0])
    fitted = zoo.KernelRegressor(zoo.infinite_width(build()), ridge=1e-9).fit(x, y)
    torch.testing.assert_close(fitted.predict(x), y, atol=1e-3, rtol=0)
