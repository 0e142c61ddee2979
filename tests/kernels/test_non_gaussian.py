"""Uniform weights on few or one-hot inputs, against sums over their real distribution."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool

import zoo
from tests.reference.wide import Net, error
from zoo.kernels.gram import tiling


def shallow(inputs, activation, bias=True):
    return nn.Sequential(nn.Linear(inputs, 64, bias), activation, nn.Linear(64, 1, bias=False))


def test_one_hot_inputs_in_closed_form():
    """With weights up to a, a unit's mean is a / 4 and its second moment a^2 / 6."""
    k = zoo.infinite_width(shallow(97, nn.ReLU(), bias=False))(torch.eye(97).double()[:3])
    expected = (1 / 16 + torch.eye(3).double() * (1 / 6 - 1 / 16)) / 97
    torch.testing.assert_close(k.nngp, expected / 3, rtol=1e-4, atol=0)
    torch.testing.assert_close(k.ntk, 64 * expected + torch.eye(3) / 6, rtol=1e-4, atol=0)


def sine(u):
    return torch.sin(30 * u)


def lambda_of(function):
    return Net(lambda _, u: function(u))


@pytest.mark.parametrize("function", [F.relu, torch.tanh, F.silu, sine])
@pytest.mark.parametrize("inputs", [1, 3])
def test_few_inputs_against_a_sobol_sum(function, inputs):
    x = torch.randn(8, inputs).double()
    ones = F.pad(x, (0, 1), value=1)
    unit = torch.quasirandom.SobolEngine(inputs + 1, True, 0).draw(2**16, dtype=x.dtype)
    u = ones @ (2 * unit.T - 1) / inputs**0.5
    both = torch.func.jvp(function, (u,), (torch.ones_like(u),))
    values, slopes = (f @ f.T / 2**16 for f in both)
    k = zoo.infinite_width(shallow(inputs, lambda_of(function)))(x)
    assert error(k.nngp, values / 3) < (1e-2 if function is sine else 1e-3)
    assert error(k.ntk, 64 * values + slopes * (ones @ ones.T) / 3) < 1e-2


WIDTH = 2**14


def tokens(m, x):
    positions = torch.arange(3).expand_as(x)
    return (m.embed(x) + m.place(positions)).abs().mean(1)


def embedding(rows, width):
    layer = nn.Embedding(rows, width)
    nn.init.uniform_(layer.weight, -1, 1)
    return layer


def truncated(width):
    layer = nn.Linear(20, width, bias=False)
    nn.init.trunc_normal_(layer.weight)
    return layer


def graphs():
    edges = torch.tensor([[0, 1], [1, 0]])
    return Batch.from_data_list([Data(torch.eye(5)[i : i + 3], edges) for i in range(3)])


FEATURES = {
    "embeddings": (
        tokens,
        lambda n: {"embed": embedding(6, n), "place": embedding(3, n)},
        lambda: torch.tensor([[0, 1, 2], [3, 1, 4], [5, 5, 0]]),
    ),
    "truncated": (
        lambda m, x: m.a(x).abs(),
        lambda n: {"a": truncated(n)},
        lambda: torch.eye(3, 20),
    ),
    "filters": (
        lambda m, x: F.avg_pool1d(m.a(x), 2, 1).abs().mean(2),
        lambda n: {"a": nn.Conv1d(4, n, 2, dilation=2, padding=1, bias=False)},
        lambda: F.one_hot(torch.arange(3)[:, None].expand(3, 5), 4).mT.float(),
    ),
    "transposed": (
        lambda m, x: m.a(x).abs().flatten(1),
        lambda n: {"a": nn.ConvTranspose2d(2, n, 2, stride=2, bias=False)},
        lambda: torch.eye(3, 2).view(3, 2, 1, 1) + 0.1,
    ),
    "norm before": (
        lambda m, x: m.norm(m.a(x)).abs(),
        lambda n: {"a": nn.Linear(3, n, bias=False), "norm": nn.LayerNorm(n)},
        lambda: torch.eye(3),
    ),
    "norm after": (
        lambda m, x: m.norm(m.a(x).abs()),
        lambda n: {"a": nn.Linear(2, n, bias=False), "norm": nn.LayerNorm(n)},
        lambda: torch.tensor([[1.0, 0], [1, 1], [1, -0.5]]),
    ),
    "graph": (
        lambda m, x: global_mean_pool(m.a(x.x, x.edge_index).abs(), x.batch),
        lambda n: {"a": GCNConv(5, n)},
        graphs,
    ),
}


@pytest.mark.parametrize("name", FEATURES)
def test_the_nngp_is_the_mean_over_a_very_wide_layer(name):
    function, parts, inputs = FEATURES[name]
    x, wide = inputs(), Net(function, **parts(WIDTH))
    with torch.no_grad():
        features = wide(x)
    head = nn.Linear(features.shape[1], 1, bias=False)
    model = Net(lambda m, x: m.head(m.wide(x)), wide=wide, head=head)
    expected = features @ features.T / features.shape[1] / 3
    real, gaussian = (zoo.infinite_width(model, *o)(x).nngp for o in ((), ("standard",)))
    assert error(real, expected) < min(0.015, error(gaussian, expected) / 2)


@pytest.mark.parametrize("pooled", [False, True])
def test_an_rnn_on_one_hot_steps(pooled):
    def function(m, x):
        states = m.rnn(x)[0]
        return m.head(states.mean(1) if pooled else states[:, 0])

    rnn = nn.RNN(6, 256, nonlinearity="relu", bias=False, batch_first=True, bidirectional=True)

    def draw():
        for name, weight in rnn.named_parameters():
            nn.init.uniform_(weight, *((-1, 1) if "ih" in name else (-0.05, 0.05)))

    model = Net(function, rnn=rnn, head=nn.Linear(512, 1, bias=False))
    x, features = torch.eye(6).view(3, 2, 6), []
    with torch.no_grad():
        for _ in range(32):
            draw()
            states = rnn(x)[0]
            features.append(states.mean(1) if pooled else states[:, 0])
    features = torch.cat(features, 1)
    expected = features @ features.T / features.shape[1] / 3
    assert error(zoo.infinite_width(model)(x).nngp, expected) < 0.03


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.sampled_from([1, 3, 9, 80]), st.sampled_from([nn.ReLU, nn.Tanh]), st.booleans())
def test_dense_and_sparse_samples_share_one_positive_kernel(inputs, activation, bias):
    torch.manual_seed(0)
    x = torch.randn(60, inputs).double() * (torch.rand(60, inputs) < torch.rand(60, 1) ** 2)
    kernel = zoo.infinite_width(shallow(inputs, activation(), bias))
    whole = kernel(x)
    for k in whole:
        spectrum = torch.linalg.eigvalsh(k)
        assert spectrum[0] > -1e-10 * spectrum[-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "_TILE_ENTRIES", 9)
        part = kernel(x[:6], x[3:9])
    torch.testing.assert_close(part, [k[:6, 3:9] for k in whole], rtol=1e-6, atol=1e-12)
    torch.testing.assert_close(kernel.diagonal(x), [k.diagonal() for k in whole])


def test_many_dense_inputs_keep_the_gaussian_kernel_and_the_fused_path():
    model, x = shallow(100, nn.ReLU()), torch.randn(20, 100).double()
    real, gaussian = (zoo.infinite_width(model, *options)(x) for options in ((), ("standard",)))
    torch.testing.assert_close(real, gaussian, rtol=0, atol=0)
    convnet = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 1))
    assert zoo.infinite_width(convnet).backend(torch.randn(2, 1, 4, 4)) == "fused"


def pooled_filters(bias, *tail):
    layers = nn.Conv2d(1, 32, 3, padding=1, bias=bias), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), *tail, nn.Linear(32, 1, bias=False))


def dots(count):
    return 5 * torch.eye(25)[torch.randperm(25)[:count]].view(-1, 1, 5, 5)


@pytest.mark.parametrize("bias", [False, True])
def test_a_large_filter_on_sparse_images_against_a_sobol_sum(bias):
    x, model = dots(4), pooled_filters(bias)
    patches = F.pad(F.unfold(x, 3, padding=1), (0, 0, 0, 1), value=float(bias))
    weights = (2 * torch.quasirandom.SobolEngine(10, True, 0).draw(2**12) - 1) / 3
    features = (weights @ patches).relu().mean(2)
    expected = features @ features.T / 2**12 / 3
    assert error(zoo.infinite_width(model)(x).nngp, expected) < 2e-3
    assert error(zoo.infinite_width(model, "standard")(x).nngp, expected) > 0.03


def test_sparse_images_leave_the_others_on_the_fused_path(monkeypatch):
    x, model = torch.rand(7, 1, 5, 5), pooled_filters(True, nn.Dropout(0.3))
    x[[1, 4]] = dots(2)
    kernel = zoo.infinite_width(model, backend="fused")
    own, cross, diagonal = kernel(x), kernel(x[:3], x[3:]), kernel.diagonal(x)
    gaussian = zoo.infinite_width(model, "standard")(x[2:4])
    torch.testing.assert_close(kernel(x[2:4]), gaussian, rtol=0, atol=0)
    monkeypatch.setattr("zoo.kernels.exact.large_filters", lambda program: [])
    whole = zoo.infinite_width(model, backend="plain")(x)
    torch.testing.assert_close(own, whole, rtol=1e-4, atol=0)
    torch.testing.assert_close(cross, [k[:3, 3:] for k in whole], rtol=1e-4, atol=0)
    torch.testing.assert_close(diagonal, [k.diagonal() for k in whole], rtol=1e-4, atol=0)
    assert all(torch.linalg.eigvalsh(k.double())[0] > 0 for k in own)
