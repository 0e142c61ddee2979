"""What every rule must give: symmetric and positive semi-definite kernels, the same for any tiling,
and the limit of wide random networks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool

import zoo
from tests.kernels.wide_copies import assert_wide_copies_converge
from zoo.data import batches
from zoo.kernels.gram import tiling
from zoo.kernels.program import ops
from zoo.layers import SelfAttention

W = 96
NTK = {"parameterization": "ntk", "w_std": 1.3, "b_std": 0.3}
STANDARD = {**NTK, "parameterization": "standard"}


class Net(nn.Module):
    """`body` gives W features, or `features` of them, for a Linear readout."""

    def __init__(self, body, features=W, **layers):
        super().__init__()
        self.body, self.layers, self.readout = body, nn.ModuleDict(layers), nn.Linear(features, 1)

    def forward(self, x):
        return self.readout(self.body(self.layers, x))


class WithLengths(Net):
    def forward(self, x, lengths):
        return self.readout(self.body(self.layers, x, lengths))


def vectors():
    return torch.randn(3, 5).double() + torch.randn(5)


def images(*shape):
    return lambda: torch.randn(3, 2, *shape).double() + torch.randn(2, *shape)


def sequences():
    return torch.randn(3, 4, 2).double() + torch.randn(4, 2)


def graphs():
    def graph(nodes):
        edges = torch.randint(nodes, (2, 2 * nodes))
        weights = torch.rand(2 * nodes).double()
        return Data(x=torch.randn(nodes, 2).double() + 1, edge_index=edges, edge_weight=weights)

    return Batch.from_data_list([graph(4), graph(2), graph(5)])


def mlp(middle, **layers):
    return lambda: Net(lambda m, x: middle(m, m.first(x)), first=nn.Linear(5, W), **layers), vectors


def activation(function):
    return mlp(lambda m, h: function(h))


def after_conv(middle, shape=(3, 4), **layers):
    def body(m, x):
        return middle(m, m.conv(x)).flatten(2).mean(2)

    return lambda: Net(body, conv=nn.Conv2d(2, W, 2), **layers), images(*shape)


def recurrent(choose, features=W, **options):
    rnn = nn.RNN(2, W, **{"batch_first": True, **options})
    return lambda: Net(lambda m, x: choose(m.rnn, x), features, rnn=rnn), sequences


def packed(m, x, lengths):
    _, last = m.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return torch.cat([last[0], last[1]], 1)


def mean_of_packed(m, x, lengths):
    states = m.second(m.rnn(pack_padded_sequence(x, lengths, batch_first=True))[0])[0]
    padded, _ = pad_packed_sequence(states, batch_first=True, total_length=x.size(1))
    return padded.sum(1) / lengths[:, None]


def masked_mean(m, x):
    mask = x > 0
    h = (m.up(m.embed(x)) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return h.tanh()


def transformer(m, x):
    h = m.embed(x)
    h = m.norm(h + m.attend(h))
    return F.gelu(m.up(h)).mean(1)


def gcn(m, data):
    h = m.first(data.x, data.edge_index, data.edge_weight).relu()
    return global_mean_pool(m.second(h, data.edge_index).tanh(), data.batch)


CASES = {
    "leaky ReLU": activation(lambda h: F.leaky_relu(h, 0.3)),
    "abs": activation(torch.abs),
    "erf": activation(torch.erf),
    "sin": activation(torch.sin),
    "sign": activation(torch.sign),
    "sigmoid": activation(torch.sigmoid),
    "ELU": activation(lambda h: F.elu(h, 0.5, inplace=True)),
    "two activations": activation(lambda h: h.relu().tanh()),
    "a written-out swish": activation(lambda h: h * torch.sigmoid(1.7 * h) - 0.2),
    "dropout": mlp(
        lambda m, h: m.second(m.drop(h.relu())).tanh(), drop=nn.Dropout(0.4), second=nn.Linear(W, W)
    ),
    "LayerNorm, then ReLU": mlp(lambda m, h: m.norm(h).relu(), norm=nn.LayerNorm(W)),
    "LayerNorm, then sin": mlp(lambda m, h: m.norm(h).sin(), norm=nn.LayerNorm(W)),
    "ReLU, then LayerNorm": mlp(lambda m, h: m.norm(h.relu()), norm=nn.LayerNorm(W)),
    "activation of a concatenation": (
        lambda: Net(
            lambda m, x: torch.cat([m.a(x), 3 * m.b(x[:, :2])], 1).tanh(),
            a=nn.Linear(5, W // 3),
            b=nn.Linear(2, W - W // 3),
        ),
        vectors,
    ),
    "half of the channels": (
        lambda: Net(lambda m, x: m.a(x).chunk(2, 1)[1].relu(), a=nn.Linear(5, 2 * W)),
        vectors,
    ),
    "GroupNorm": after_conv(lambda m, h: m.norm(h).relu(), norm=nn.GroupNorm(2, W)),
    "ReLU, then GroupNorm": after_conv(
        lambda m, h: m.norm(h.relu())[:, :, :1, :2], norm=nn.GroupNorm(2, W)
    ),
    "LayerNorm of a whole image": after_conv(
        lambda m, h: m.norm(h).relu(), norm=nn.LayerNorm((W, 2, 3))
    ),
    "Dropout2d": after_conv(lambda m, h: m.drop(h.relu()), drop=nn.Dropout2d(0.4)),
    "dropout of pixels": after_conv(lambda m, h: m.drop(h.relu()), drop=nn.Dropout(0.6)),
    "pooling, then tanh": after_conv(lambda m, h: F.avg_pool2d(h, 2, 1, 1).tanh()),
    "a shifted residual": after_conv(
        lambda m, h: (h[..., 1:] + m.second(h.relu())[..., :-1]).relu(), second=nn.Conv2d(W, W, 1)
    ),
    "groups": (
        lambda: Net(
            lambda m, x: m.c(m.b(m.a(x * torch.tensor([[1], [3]])).tanh()).relu()).mean(2),
            a=nn.Conv1d(2, W, 2, groups=2),
            b=nn.ConvTranspose1d(W, W, 2, stride=2),
            c=nn.Conv1d(W, W, 2, groups=3),
        ),
        images(3),
    ),
    "RNN": recurrent(lambda rnn, x: rnn(x)[0][:, -1]),
    "RNN, pooled over time": recurrent(lambda rnn, x: rnn(x)[0].mean(1), nonlinearity="relu"),
    "RNN, deep, both ways, time first": recurrent(
        lambda rnn, x: rnn(x.transpose(0, 1))[0].mean(0),
        2 * W,
        num_layers=2,
        bidirectional=True,
        batch_first=False,
    ),
    "RNN, packed": (
        lambda: WithLengths(packed, 2 * W, rnn=nn.RNN(2, W, bidirectional=True)),
        lambda: {"x": sequences(), "lengths": torch.tensor([2, 4, 1])},
    ),
    "RNN, packed, pooled over time": (
        lambda: WithLengths(mean_of_packed, rnn=nn.RNN(2, W), second=nn.RNN(W, W)),
        lambda: {"x": sequences(), "lengths": torch.tensor([4, 2, 1])},
    ),
    "masked mean": (
        lambda: Net(masked_mean, embed=nn.Embedding(4, W), up=nn.Linear(W, W)),
        lambda: torch.tensor([[1, 2, 1, 0], [3, 1, 0, 0], [2, 2, 3, 1]]),
    ),
    "masked pixels": (
        lambda: Net(
            lambda m, x: (m.conv(x) * x[:, :1, :, :1]).relu().flatten(1),
            6 * W,
            conv=nn.Conv2d(2, W, 1),
        ),
        images(2, 3),
    ),
    "transformer": (
        lambda: Net(
            transformer,
            embed=nn.Embedding(4, W, padding_idx=0),
            attend=SelfAttention(W, W, causal=True),
            norm=nn.LayerNorm(W),
            up=nn.Linear(W, W),
        ),
        lambda: torch.tensor([[1, 2, 1, 0], [3, 1, 0, 0], [2, 2, 3, 1]]),
    ),
    "GCN": (lambda: Net(gcn, first=GCNConv(2, W, improved=True), second=GCNConv(W, W)), graphs),
}


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_are_covariances_for_any_tiling(name, monkeypatch):
    build, inputs = CASES[name]
    kernel, x = zoo.infinite_width(build(), **NTK), inputs()
    whole = kernel(x, dtype=torch.float64)
    for k, diagonal in zip(whole, kernel.diagonal(x, dtype=torch.float64), strict=True):
        assert torch.linalg.eigvalsh(k)[0] > -1e-9 * k.max()
        torch.testing.assert_close(diagonal, k.diagonal())
    monkeypatch.setattr(tiling, "_TILE_ENTRIES", 1)
    monkeypatch.setattr(tiling, "_SIDE_POINTS", 1)
    torch.testing.assert_close(kernel(x, dtype=torch.float64), whole)
    lower = kernel(batches.take(x, slice(1, 3)), batches.take(x, slice(1)), dtype=torch.float64)
    torch.testing.assert_close(tuple(lower), tuple(k[1:, :1] for k in whole))


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_are_the_limit_of_wide_networks(name):
    build, inputs = CASES[name]
    options = STANDARD if name in ("abs", "groups", "RNN", "GCN") else NTK
    copies = 60 if "concatenation" in name else 24
    assert_wide_copies_converge(build(), inputs(), options, copies)


@pytest.mark.parametrize("name", ["groups", "RNN", "transformer", "GCN"])
def test_without_options_each_layer_has_its_own_variances(name):
    build, inputs = CASES[name]
    assert_wide_copies_converge(build(), inputs(), {}, copies=24)


def test_leaving_out_a_gains_correlation_with_the_activation_is_caught(monkeypatch):
    monkeypatch.setattr(ops, "_sharing", lambda *_: 0)
    build, inputs = CASES["LayerNorm, then ReLU"]
    with pytest.raises(AssertionError):
        assert_wide_copies_converge(build(), inputs(), NTK, copies=24)


def test_sequences_of_two_lengths_are_those_of_a_packed_batch():
    def last(m, x):
        return torch.cat([(states := m.rnn(x)[1])[0], states[1]], 1)

    rnn, x = nn.RNN(2, W, bidirectional=True, batch_first=True), sequences()
    across = zoo.infinite_width(Net(last, 2 * W, rnn=rnn), **NTK)(x[:1, :2], x[1:])
    lengths = {"x": x, "lengths": torch.tensor([2, 4, 4])}
    padded = zoo.infinite_width(WithLengths(packed, 2 * W, rnn=rnn), **NTK)(lengths)
    torch.testing.assert_close(tuple(across), tuple(k[:1, 1:] for k in padded))


@pytest.mark.parametrize("name", ["LayerNorm, then ReLU", "groups", "RNN", "transformer", "GCN"])
def test_frozen_layers_add_nothing_to_the_ntk(name):
    build, inputs = CASES[name]
    model = build().requires_grad_(False)
    model.readout.requires_grad_()
    nngp, ntk = zoo.infinite_width(model, **NTK)(inputs(), dtype=torch.float64)
    torch.testing.assert_close(ntk, nngp)
