"""Layers whose fused operations lack a derivative, in the finite NTK and its kin."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import zoo
from zoo.comparison.explaining.examples import Examples
from zoo.kernels.finite.jacobian import Network
from zoo.kernels.finite.unfused import forward_mode

switch = st.booleans()


@given(st.sampled_from(["GRU", "LSTM", "projected"]), st.integers(1, 2), *[switch] * 4)
def test_written_out_layers_equal_torchs(kind, layers, bias, batch_first, both_ways, is_packed):
    options = {"proj_size": 2} if kind == "projected" else {}
    build = nn.GRU if kind == "GRU" else nn.LSTM
    rnn = build(3, 5, layers, bias, batch_first, 0.0, both_ways, **options).double()
    x = torch.randn(*(3, 4) if batch_first else (4, 3), 3).double()
    first = rnn(x)[1]

    def run():
        if not is_packed:
            return tree_leaves(rnn(x, first))
        output, last = rnn(pack_padded_sequence(x, [2, 4, 1], batch_first, False), first)
        return tree_leaves((pad_packed_sequence(output), last))

    with forward_mode(rnn):
        ours = run()
    torch.testing.assert_close(ours, run())


class Net(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.first, self.layer, self.last, self.call = nn.Linear(2, 4), layer, nn.Linear(4, 1), call

    def forward(self, x):
        return self.last(self.call(self.layer, self.first(x)))


def last_step(rnn, h):
    assert not torch.backends.cudnn.enabled  # or on a GPU there would be no derivative
    return rnn(h.transpose(0, 1))[0][-1]


def packed(rnn, h):
    return rnn(pack_padded_sequence(h, [2] * len(h), batch_first=True))[1][0]


NETS = {
    "RNN": lambda: Net(nn.RNN(4, 4), last_step),
    "LSTM": lambda: Net(nn.LSTM(4, 4, 2, dropout=0.5), last_step),
    "packed GRU": lambda: Net(nn.GRU(4, 4), packed),
    "LSTM cell": lambda: Net(nn.LSTMCell(4, 4), lambda m, h: m(h[:, 1], m(h[:, 0]))[0]),
    "GRU cell": lambda: Net(nn.GRUCell(4, 4), lambda m, h: m(h[:, 1], m(h[:, 0]))),
    "attention": lambda: Net(
        nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), lambda m, h: m(h)[:, 0]
    ),
    "weight norm": lambda: Net(weight_norm(nn.Linear(4, 4)), lambda m, h: m(h[:, 0])),
}


@pytest.mark.parametrize("name", NETS)
def test_all_derivatives_agree_with_plain_gradients(name, monkeypatch):
    model, x = NETS[name]().eval(), torch.randn(3, 3, 2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "enabled", False)
        weights = list((plain := copy.deepcopy(model)).parameters())
        rows = [torch.autograd.grad(plain(one[None]).sum(), weights) for one in x]
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    torch.testing.assert_close(zoo.empirical_ntk(model, x), jacobian @ jacobian.T)

    linear, direction = zoo.linearize(model), torch.randn(jacobian.shape[1])
    start = linear(x)
    nn.utils.vector_to_parameters(direction, linear.changes)
    torch.testing.assert_close((linear(x) - start)[:, 0], jacobian @ direction)
    gradient = torch.autograd.grad(linear(x).sum(), list(linear.changes))
    torch.testing.assert_close(torch.cat([part.flatten() for part in gradient]), jacobian.sum(0))

    network, examples = Network(model), Examples([(x, torch.ones(3, 1))], x.dtype)
    pushed = network.pushed(network.start, direction)(x)
    torch.testing.assert_close(pushed[:, 0], jacobian @ direction)
    torch.testing.assert_close(examples.pulled(network, network.start, examples.y), jacobian.sum(0))
    assert torch.backends.cudnn.enabled


def test_monte_carlo_runs_a_recurrent_network_without_cudnn():
    kernel = zoo.infinite_width(lambda: NETS["LSTM"]().eval(), method="monte_carlo", samples=2)
    assert kernel(torch.randn(3, 3, 2)).ntk.diagonal().min() > 1  # the last bias alone gives 1


def test_other_models_keep_cudnn():
    def call(layer, h):
        assert torch.backends.cudnn.enabled
        return layer(h).mean(1)

    assert zoo.empirical_ntk(Net(nn.Conv1d(3, 3, 1), call), torch.randn(3, 3, 2)).shape == (3, 3)
