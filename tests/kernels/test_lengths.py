"""Sequences of another length on each side, against padded ones of one length."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import zoo

LENGTHS = [(2, 3), (1, 4), (5, 1), (3, 2)]


class Net(nn.Module):
    def __init__(self, pool, first=None, width=32):
        super().__init__()
        self.first, self.last, self.pool = first or nn.Linear(3, width), nn.Linear(width, 1), pool

    def forward(self, x):
        return self.last(self.pool(self.first, x))


def sequences(length, count=2):
    return torch.randn(count, length, 3, dtype=torch.float64)


def mask_of(x):
    return (x != 0).any(-1, keepdim=True)


def masked_sum(first, x):
    return (first(x).relu() * mask_of(x)).sum(1)


def masked_mean(first, x):
    return masked_sum(first, x) / mask_of(x).sum(1)


def masked_convolution(first, x):
    return (first(x.transpose(1, 2)).relu().transpose(1, 2) * mask_of(x)).sum(1)


def convolution():
    return nn.Conv1d(3, 32, 3, padding=1)


def shifted():
    nn.init.constant_((layer := nn.Linear(3, 32)).bias, 0.5)
    return layer


POOLS = {
    "masked": (masked_mean, masked_mean),
    "mean": (lambda first, x: first(x).relu().mean(1), masked_mean),
    "sum": (lambda first, x: first(x).relu().sum(1), masked_sum),
    "sum over length": (lambda first, x: first(x).relu().sum(1) / x.shape[1], masked_mean),
    "mean times length": (lambda first, x: first(x).relu().mean(1) * x.shape[1], masked_sum),
    "transposed": (lambda first, x: first(x).relu().transpose(1, 2).mean(2), masked_mean),
    "time first": (lambda first, x: first(x).transpose(0, 1).relu().sum(0), masked_sum),
    "pooled": (
        lambda first, x: F.adaptive_avg_pool1d(first(x).relu().transpose(1, 2), 1).flatten(1),
        masked_mean,
    ),
    "activated after": (
        lambda first, x: first(x).sum(1).relu(),
        lambda first, x: (first(x) * mask_of(x)).sum(1).relu(),
    ),
    "convolved": (
        lambda first, x: first(x.transpose(1, 2)).relu().sum(2),
        masked_convolution,
        convolution,
    ),
}


@pytest.mark.parametrize("name", POOLS)
def test_the_kernel_is_that_of_padded_sequences_with_a_mask(name):
    pool, masked, *first = POOLS[name]
    model = Net(pool, first[0]() if first else None)
    kernel = zoo.infinite_width(model)
    model.pool = masked
    padded = zoo.infinite_width(model)
    for lengths in LENGTHS:
        sides = sequences(lengths[0]), sequences(lengths[1], 3)
        expected = padded(*(F.pad(x, (0, 0, 0, 5 - x.shape[1])) for x in sides))
        torch.testing.assert_close(kernel(*sides), expected)


def test_a_constant_bias_is_summed_over_each_sides_own_length():
    kernel = zoo.infinite_width(model := Net(lambda first, x: first(x).sum(1), shifted()))
    short, long = sequences(1), sequences(4)
    model.pool = lambda first, x: first(x).mean(1)
    means = zoo.infinite_width(model)(short, long).nngp
    constant = zoo.infinite_width(Net(lambda first, x: 0 * first(x).mean(1)))(short).nngp
    torch.testing.assert_close(kernel(short, long).nngp - constant, 4 * (means - constant))
    model.pool = lambda first, x: first(x).sum(1).relu()
    with pytest.raises(ValueError, match="same shape on both sides"):
        zoo.infinite_width(model)(short, long)


def test_packed_batches_may_be_padded_to_other_lengths():
    class Packed(Net):
        def forward(self, x, lengths):
            return self.last(self.first(pack_padded_sequence(x, lengths, True, False))[1][0])

    kernel = zoo.infinite_width(Packed(None, nn.RNN(3, 32, nonlinearity="relu")))
    long = {"x": sequences(4), "lengths": torch.tensor([4, 2])}
    for length in 1, 3:
        short = {"x": sequences(length), "lengths": torch.tensor([1, length])}
        padded = short | {"x": F.pad(short["x"], (0, 0, 0, 4 - length))}
        torch.testing.assert_close(kernel(short, long), kernel(padded, long))


def test_the_last_state_of_a_sequence_of_one_step():
    rnn = nn.RNN(3, 32, nonlinearity="relu", batch_first=True)
    last = zoo.infinite_width(Net(lambda first, x: first(x)[0][:, -1], rnn))
    both = zoo.infinite_width(Net(lambda first, x: first(x)[0][:, 0], rnn))
    short, long = sequences(1), sequences(3)
    torch.testing.assert_close(both(short, long), last(short, long[:, :1]))
    torch.testing.assert_close(last(short, long).ntk, last(long, short).ntk.T)
    assert not torch.allclose(last(short, long).ntk, both(short, long).ntk)
