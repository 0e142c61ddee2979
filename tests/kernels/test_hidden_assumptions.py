"""Models that break an assumption of a rule without looking as if they do."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool

import zoo
from tests.kernels.test_user_modules import (
    WIDTH,
    assert_same_twin,
    doubled,
    features,
    hidden,
    images,
    mlp,
    net,
    pooled,
)
from tests.reference.wide import Net
from zoo.layers import SelfAttention


def after_hidden(function, **parts):
    return lambda: net(lambda m, x: m.head(function(m, hidden(m, x))), **parts)


def after_features(function, **parts):
    return lambda: net(lambda m, x: m.head(function(m, features(m, x)).flatten(2).mean(2)), **parts)


def narrow_stream(outputs):
    def function(m, x):
        h = m.narrow(x.flatten(1))
        return h + m.down(m.up(h).relu())

    sizes = {"narrow": (24, outputs), "up": (outputs, 64), "down": (64, outputs)}
    return lambda: net(function, **{name: nn.Linear(*size) for name, size in sizes.items()})


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient / 10


def few_channels(choose):
    return lambda: net(
        lambda m, x: m.head(choose(m.wide(x.flatten(1))).relu()), wide=nn.Linear(24, 128)
    )


def shared_memory():
    model = net(lambda m, x: m.head(m.back(hidden(m, x).relu()).relu()[:, :WIDTH]))
    model.back = nn.Linear(WIDTH, 24).double()
    model.back.weight = nn.Parameter(model.first.weight.T)
    return model


def recurrent(function, **options):
    torch.manual_seed(0)
    rnn = nn.RNN(WIDTH, WIDTH, batch_first=True, **options)
    return net(lambda m, x: function(m, m.rnn(x.reshape(-1, 3, WIDTH))), rnn=rnn)


def tied_inside():
    model = recurrent(lambda m, states: m.head(states[0][:, -1]))
    model.rnn.weight_hh_l0 = model.rnn.weight_ih_l0
    return model


def attending(function, heads=1):
    attend = SelfAttention(WIDTH, WIDTH, heads)
    return lambda: net(
        lambda m, x: m.head(function(m, x.reshape(-1, 3, WIDTH)).mean(1)), attend=attend
    )


def masked_gradient():
    model = net(mlp)
    model.first.weight.register_hook(torch.tril)
    return model


REFUSED = {
    "narrow stream that reaches the output": (narrow_stream(2), "'narrow'.*bottleneck"),
    "stream of ten outputs": (narrow_stream(10), "'narrow'.*bottleneck"),
    "a gradient of its own": (
        after_hidden(lambda m, h: ScaledGradient.apply(h.relu())),
        "ScaledGradient",
    ),
    "rounded": (after_hidden(lambda m, h: h.to(torch.int64).double()), "rounds"),
    "a mask of channels": (
        lambda: net(lambda m, x: m.head(hidden(m, x).relu() * x.flatten(1)[:, :WIDTH])),
        "all channels share",
    ),
    "a factor from the whole batch": (
        lambda: net(lambda m, x: mlp(m, x) / x.max()),
        "a row for each sample",
    ),
    "scripted": (lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 1)).double()), "TorchScript"),
    "few channels of many": (few_channels(lambda h: h[:, :WIDTH]), "getitem.*bottleneck"),
    "one channel repeated": (after_hidden(lambda m, h: h[:, [0] * WIDTH].relu()), "bottleneck"),
    "shared memory": (shared_memory, "'back'.*tied"),
    "tied inside a layer": (tied_inside, "'rnn'.*tied"),
    "a layer's part called too": (
        attending(lambda m, x: m.attend(x) + m.attend.value(x)),
        "more than once",
    ),
    "heads of one channel": (attending(lambda m, x: m.attend(x), WIDTH), "heads"),
    "hook on a weight": (masked_gradient, "'first'.*hook"),
    "pooling over channels": (
        after_hidden(lambda m, h: F.avg_pool1d(h.relu(), 3, 1, 1)),
        "positions alone",
    ),
    "pooling over channels and positions": (
        after_features(lambda m, h: F.avg_pool2d(h.flatten(2), 3, 1, 1)),
        "positions alone",
    ),
    "padding that shifts channels": (
        after_hidden(lambda m, h: F.pad(h.relu(), (1, -1))),
        "positions alone",
    ),
    "a constant beside two positions": (
        after_features(lambda m, h: F.pad(h[:, :, 0, :2], (1, 1), value=3.0)),
        "positions alone",
    ),
    "dropout of whole samples": (after_features(lambda m, h: F.dropout3d(h)), "samples"),
    "a mean from a far clamp": (
        lambda: net(
            lambda m, x: m.head((9 * hidden(m, x)).clamp(min=-5) + m.other(x.flatten(1)).relu())
        ),
        "mean zero",
    ),
    "product of two halves": (
        lambda: net(
            lambda m, x: m.head(torch.cat([h := hidden(m, x)], 1) * torch.cat([h.flip(1)], 1))
        ),
        "correlated",
    ),
    "scaled by the batch size": (after_hidden(lambda m, h: h.relu() / h.size(0)), "other samples"),
    "rolled by two samples": (after_hidden(lambda m, h: h.roll(2, 0).relu()), "other samples"),
    "scaled by a number from the data": (
        lambda: net(lambda m, x: mlp(m, x) / x.abs().max().item()),
        "constant",
    ),
    "padded by a number from the data": (
        lambda: net(
            lambda m, x: m.head(
                F.pad(features(m, x), (0, x.abs().max().long().item())).mean((2, 3))
            )
        ),
        "depends on the data",
    ),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_cause(name):
    build, cause = REFUSED[name]
    build()(images())
    with pytest.raises(zoo.NoTwinError, match=cause):
        zoo.infinite_width(build())(images())


def test_few_channels_of_many_may_be_declared_wide():
    kernel = zoo.infinite_width(few_channels(lambda h: h[:, :WIDTH])(), assume_wide=True)
    torch.testing.assert_close(kernel(images()), zoo.infinite_width(net(mlp))(images()))


@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_a_convolution_that_was_dilated_after_it_was_built(mode):
    changed = net(pooled, conv=nn.Conv2d(2, WIDTH, 3, padding=1, padding_mode=mode))
    padding = 2 if mode == "zeros" else 1  # torch keeps the first padding of its other modes
    built = copy.deepcopy(changed)
    built.conv = nn.Conv2d(2, WIDTH, 3, padding=padding, dilation=2, padding_mode=mode).double()
    built.load_state_dict(changed.state_dict())
    changed.conv.dilation, changed.conv.padding, changed.conv.stride = (2, 2), 2, (1,)
    assert_same_twin(changed, built)


def test_a_convolution_that_was_given_other_filters():
    changed, built = (net(pooled, conv=nn.Conv2d(2, WIDTH, size)) for size in (3, 2))
    changed.conv.weight, changed.conv.bias = built.conv.weight, built.conv.bias
    assert_same_twin(changed, built)


def graphs(x):
    edges = torch.tensor([[0, 1, 1], [1, 0, 2]])
    return Batch.from_data_list([Data(x=part, edge_index=edges) for part in x])


def graph_network(first, norm):
    def function(m, data):
        h = m.norm(m.conv(m.first(data.x).flatten(1), data.edge_index))
        return m.head(global_mean_pool(h.relu(), data.batch))

    return Net(function, first=first, conv=GCNConv(32, 32), norm=norm, head=nn.Linear(32, 1))


def test_group_norm_normalises_each_node_of_a_graph_alone():
    x = graphs(torch.randn(2, 3, 2).double() * torch.tensor([[1], [3], [9]]))
    norms = nn.GroupNorm(1, 32), nn.LayerNorm(32)
    ours, expected = (zoo.infinite_width(graph_network(nn.Linear(2, 32), n))(x) for n in norms)
    torch.testing.assert_close(ours, expected)


def test_a_graphs_tokens_are_one_hot_features():
    tokens = torch.tensor([[0, 1, 1], [2, 0, 1]])
    ours, expected = (
        zoo.infinite_width(graph_network(first, nn.Identity()), "ntk", 1.0)(
            graphs(x), dtype=torch.float64
        )
        for first, x in (
            (nn.Embedding(3, 32), tokens[..., None]),
            (nn.Linear(3, 32, bias=False), F.one_hot(tokens).double() * 3**0.5),
        )
    )
    torch.testing.assert_close(ours, expected)


def from_zero(m, x):
    total = 0.0
    total += mlp(m, x)
    return total + 0


SPELLINGS = {
    "scalar buffer": (lambda m, x: m.head(m.two * hidden(m, x).relu()), doubled),
    "scalar tensor": (lambda m, x: m.head(hidden(m, x).relu() * torch.tensor(4.0).sqrt()), doubled),
    "root of the width": (
        lambda m, x: m.head((h := hidden(m, x)).relu() * math.sqrt(h.shape[1] / 2)),
        doubled,
    ),
    "methods in place": (lambda m, x: m.head(hidden(m, x).mul_(2).relu_()), doubled),
    "moved to the weights": (
        lambda m, x: mlp(m, x.to(m.first.weight.device, m.first.weight.dtype)),
        mlp,
    ),
    "moved to the parameters": (lambda m, x: mlp(m, x.to(next(m.parameters()).device)), mlp),
    "cast": (lambda m, x: m.head(hidden(m, x).relu().type_as(x)).double(), mlp),
    "sum from zero": (from_zero, mlp),
    "cat as in numpy": (
        lambda m, x: m.head(torch.concatenate([hidden(m, x).relu()], axis=1)),
        mlp,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_one_network_have_one_twin(name):
    assert_same_twin(*map(net, SPELLINGS[name]))


def test_last_states_may_be_indexed_on_all_their_axes():
    def build(choose):
        return recurrent(lambda m, states: m.head(choose(states[1])), num_layers=2)

    assert_same_twin(build(lambda last: last[-1, :, :]), build(lambda last: last[-1]))


def test_a_first_state_of_zeros_may_take_its_size_from_a_hidden_layer():
    def build(start):
        def function(m, x):
            h = m.middle(x.reshape(-1, 3, WIDTH))
            return m.head(m.rnn(h, start(h))[1][0])

        torch.manual_seed(0)
        return net(function, rnn=nn.RNN(WIDTH, WIDTH, batch_first=True))

    zeros = build(lambda h: torch.zeros(1, h.size(0), WIDTH, dtype=h.dtype, device=h.device))
    assert_same_twin(zeros, build(lambda h: None))


def test_a_compiled_part_and_a_traced_model_have_the_plain_twin():
    compiled = torch.compile(net(mlp), backend="eager")
    assert_same_twin(Net(lambda m, x: m.inner(x), inner=compiled), net(mlp))
    assert_same_twin(torch.fx.symbolic_trace(net(mlp)), net(mlp))


def test_a_logarithm_of_positive_inputs():
    x, kernel = images().abs(), zoo.infinite_width(net(lambda m, x: mlp(m, x.log())))
    with torch.inference_mode():
        torch.testing.assert_close(kernel(x.clone()), zoo.infinite_width(net(mlp))(x.log()))


def test_tokens_may_be_one_hot_or_a_column_of_floats():
    def twin(function):
        model = net(function, embed=nn.Embedding(24, WIDTH), first=nn.Linear(24, WIDTH, bias=False))
        return zoo.infinite_width(model, "ntk", 1.0, 0.1)

    x = torch.tensor([[23], [0], [23]])
    column = twin(lambda m, x: m.head(m.embed(x[:, 0].long()).relu()))(x.float())
    one_hot = twin(lambda m, x: mlp(m, F.one_hot(x, 24) * 24**0.5))(x)
    torch.testing.assert_close(column, one_hot)


class WithLengths(Net):
    def forward(self, x, lengths, mask=None):
        return self.function(self, x, lengths)


def test_a_length_that_depends_on_the_batch_is_refused():
    def function(m, x, lengths):
        share = lengths[:, None] / lengths.min()
        return m.head(m.rnn(pack_padded_sequence(x, lengths, True))[1][0] * share)

    kernel = zoo.infinite_width(WithLengths(function, rnn=nn.RNN(2, 32), head=nn.Linear(32, 1)))
    x = {"x": torch.randn(2, 3, 2), "lengths": torch.tensor([3, 1])}
    with pytest.raises(zoo.NoTwinError, match="mixes the samples"):
        kernel(x)
    with pytest.raises(zoo.NoTwinError, match="traced with mask=None"):
        kernel(x | {"mask": torch.ones(2, 3)})


MIXING = torch.linspace(-1, 1, 16).view(4, 4).flip(0)
FLOAT32 = {
    "cast": (lambda m, x: x.float() / 3, lambda x: x / 3),
    "constant": (lambda m, x: x * torch.tensor([0.1] * 4), lambda x: x * 0.1),
    "plain attribute": (lambda m, x: (x @ m.mixing).sin(), lambda x: (x @ MIXING).sin()),
}


@pytest.mark.parametrize("name", FLOAT32)
def test_float32_inside_a_model_does_not_stop_its_twin(name):
    inside, outside = FLOAT32[name]
    model, x = net(lambda m, x: mlp(m, inside(m, x))).float(), images().float()
    model.mixing = MIXING
    expected = zoo.infinite_width(net(mlp))(outside(x))
    torch.testing.assert_close(zoo.infinite_width(model)(x), expected)


def test_the_finite_ntk_of_a_squeezing_model_takes_a_single_sample():
    model = net(lambda m, x: m.head(F.adaptive_avg_pool2d(features(m, x), 1).squeeze()))
    x = images()
    torch.testing.assert_close(
        zoo.empirical_ntk(model, x, x[:1]), zoo.empirical_ntk(net(pooled), x)[:, :1]
    )
