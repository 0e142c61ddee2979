"""Modules as people write them: each gets the right twin, or a refusal that names the cause."""

import copy
import math
import pickle
import random

import numpy as np
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional as F

import zoo
from tests.reference.wide import Net, error

WIDTH = 8


def images(count=3):
    seeded = torch.Generator().manual_seed(1)
    return torch.randn(count, 2, 3, 4, dtype=torch.float64, generator=seeded)


def net(function, **parts):
    """Each function uses a few of these layers."""
    torch.manual_seed(0)
    layers = {
        "conv": nn.Conv2d(2, WIDTH, 3, padding=1),
        "conv2": nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
        "side": nn.Conv2d(2, WIDTH, 1),
        "first": nn.Linear(24, WIDTH),
        "other": nn.Linear(24, WIDTH),
        "middle": nn.Linear(WIDTH, WIDTH),
        "flat": nn.Linear(12 * WIDTH, 1),
        "head": nn.Linear(WIDTH, 1),
        "head2": nn.Linear(WIDTH, 1),
        "relu_": nn.ReLU(inplace=True),
        "mean": torch.tensor([0.5, -1.0]).view(1, 2, 1, 1),
        "two": torch.tensor(2.0),
    }
    return Net(function, **layers | parts).double()


def features(m, x):
    return m.conv(x).relu()


def pooled(m, x):
    return m.head(F.adaptive_avg_pool2d(features(m, x), 1).flatten(1))


def flattened(m, x):
    return m.flat(features(m, x).flatten(1))


def hidden(m, x):
    return m.first(x.flatten(1))


def mlp(m, x):
    return m.head(hidden(m, x).relu())


def doubled(m, x):
    return m.head(2 * hidden(m, x).relu())


def residual(m, x):
    h = hidden(m, x)
    return m.head((h + m.middle(h.relu())).relu())


def assert_same_twin(model, plain, x=None):
    """The two are one finite network, in values and in gradients, so they have one twin."""
    x = images() if x is None else x
    twin, expected = zoo.infinite_width(model)(x), zoo.infinite_width(plain)(x)
    torch.testing.assert_close(model(x.clone()).flatten(), plain(x.clone()).flatten())
    torch.testing.assert_close(zoo.empirical_ntk(model, x), zoo.empirical_ntk(plain, x))
    torch.testing.assert_close(twin, expected)


def unpacked_shape(m, x):
    h = features(m, x)
    n, c, rows, columns = h.shape
    return m.head(h.view(n, c, rows * columns).mean(-1))


def pooled_by_size(m, x):
    h = features(m, x)
    return m.head(F.avg_pool2d(h, h.size()[2:]).view(h.size(0), -1))


def added_in_place(m, x):
    h = hidden(m, x)
    out = m.middle(h.relu())
    out += h
    return m.head(m.relu_(out))


def normalised_in_place(m, x):
    x -= m.mean
    x /= 3
    return mlp(m, x)


SPELLINGS = {
    "view by size": (lambda m, x: m.flat(features(m, x).view(x.size(0), -1)), flattened),
    "view by count": (lambda m, x: m.flat(features(m, x).view(-1, 12 * WIDTH)), flattened),
    "reshape": (lambda m, x: m.flat(torch.reshape(features(m, x), (x.shape[0], -1))), flattened),
    "mean of two axes": (lambda m, x: m.head(features(m, x).mean((2, 3))), pooled),
    "mean by keyword": (lambda m, x: m.head(torch.mean(features(m, x), dim=[-1, -2])), pooled),
    "mean as in numpy": (lambda m, x: m.head(features(m, x).mean(axis=(2, 3))), pooled),
    "mean of means": (lambda m, x: m.head(features(m, x).mean(3).mean(2)), pooled),
    "mean of kept means": (
        lambda m, x: m.head(features(m, x).mean(2, keepdim=True).mean(3).squeeze(2)),
        pooled,
    ),
    "sum over pixels": (lambda m, x: m.head(features(m, x).sum((2, 3)) / 12), pooled),
    "pool the whole image": (pooled_by_size, pooled),
    "unpacked shape": (unpacked_shape, pooled),
    "channels last": (lambda m, x: m.head(features(m, x).permute(0, 2, 3, 1)).mean((1, 2)), pooled),
    "squeeze": (lambda m, x: m.head(F.adaptive_avg_pool2d(features(m, x), 1).squeeze()), pooled),
    "index the pixel": (
        lambda m, x: m.head(F.adaptive_avg_pool2d(features(m, x), 1)[..., 0, 0]),
        pooled,
    ),
    "squeezed output": (lambda m, x: mlp(m, x).squeeze(-1), mlp),
    "indexed output": (lambda m, x: mlp(m, x)[:, 0], mlp),
    "F.relu": (lambda m, x: m.head(F.relu(hidden(m, x), inplace=True)), mlp),
    "module in place": (lambda m, x: m.head(m.relu_(hidden(m, x))), mlp),
    "clone": (lambda m, x: m.head(hidden(m, x).clone().relu()), mlp),
    "negated twice": (lambda m, x: -m.head((-1 * -hidden(m, x)).relu()) * -1, mlp),
    "numpy constant": (lambda m, x: m.head(hidden(m, x).relu() * np.sqrt(4)), doubled),
    "+=": (added_in_place, residual),
    "sum()": (
        lambda m, x: m.head(sum([h := hidden(m, x), m.middle(h.relu())]).relu()),
        residual,
    ),
    "normalised input": (normalised_in_place, lambda m, x: mlp(m, (x - m.mean) / 3)),
    "self.training": (lambda m, x: mlp(m, x) if m.training else mlp(m, x).clone(), mlp),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_one_network_have_one_twin(name):
    assert_same_twin(*map(net, SPELLINGS[name]))


def test_a_mean_of_means_is_fused():
    model = net(SPELLINGS["mean of means"][0])
    assert zoo.infinite_width(model).backend(images().float()) == "fused"


def test_work_on_the_input_is_the_twin_of_the_worked_input():
    model, x = net(lambda m, x: mlp(m, torch.sin((x - m.mean) / m.two))), images()
    expected = zoo.infinite_width(net(mlp))(torch.sin((x - model.mean) / 2))
    torch.testing.assert_close(zoo.infinite_width(model)(x), expected)


def test_a_float32_buffer_multiplies_the_input():
    mixing = torch.randn(4, 4)
    model, x = net(lambda m, x: mlp(m, (x @ m.mixing).sin()), mixing=mixing).float(), images()
    expected = zoo.infinite_width(net(mlp))((x @ mixing.double()).sin())
    assert error(zoo.infinite_width(model)(x.float()).ntk, expected.ntk) < 1e-5


def test_a_squeezed_input_takes_a_single_sample():
    x = images()
    kernel = zoo.infinite_width(net(lambda m, x: m.head(m.first(x.squeeze()).relu())))
    try:
        row = kernel(x.view(3, 1, 24)[:1], x.view(3, 1, 24)).ntk
    except zoo.NoTwinError:
        return
    torch.testing.assert_close(row, zoo.infinite_width(net(mlp))(x).ntk[:1])


def test_rows_that_are_not_samples_are_refused():
    kernel = zoo.infinite_width(net(lambda m, x: m.head(m.first(x.view(-1, 24)).relu())))
    with pytest.raises((ValueError, zoo.NoTwinError), match="sample"):
        kernel(torch.randn(3, 2, 24))


def frozen_by_no_grad(m, x):
    with torch.no_grad():
        h = hidden(m, x).relu()
    return m.head(h)


def frozen_by_flag():
    model = net(mlp)
    model.first.requires_grad_(False)
    return model


def alias_added_to(m, x):
    h = skip = hidden(m, x)
    h += m.other(x.flatten(1))
    return m.head(h.relu()) + m.head2(skip)


def alias_added_to_plainly(m, x):
    h = hidden(m, x) + m.other(x.flatten(1))
    return m.head(h.relu()) + m.head2(h)


def input_alias_scaled(m, x):
    raw = x
    x *= 3
    return m.head((m.conv(x) + m.side(raw)).relu().mean((2, 3)))


def input_overwritten(m, x):
    skip = m.side(x)
    return m.head((skip + m.conv(m.relu_(x))).relu().mean((2, 3)))


def result_dropped(m, x):
    h = hidden(m, x)
    F.relu(h, inplace=True)
    return m.head(h)


class Optional(Net):
    def forward(self, x, gain=None):
        return doubled(self, x) if gain is None else mlp(self, x)


def optional():
    model = net(None)
    model.__class__ = Optional
    return model


TRAPS = {
    "no_grad": (lambda: net(frozen_by_no_grad), frozen_by_flag),
    "detach": (lambda: net(lambda m, x: m.head(hidden(m, x).relu().detach())), frozen_by_flag),
    "+= on an alias": (lambda: net(alias_added_to), lambda: net(alias_added_to_plainly)),
    "*= on an alias of the input": (
        lambda: net(input_alias_scaled),
        lambda: net(lambda m, x: m.head((m.conv(3 * x) + m.side(3 * x)).relu().mean((2, 3)))),
    ),
    "input overwritten after use": (
        lambda: net(input_overwritten).requires_grad_(False),
        lambda: net(
            lambda m, x: m.head((m.side(x) + m.conv(x.relu())).relu().mean((2, 3)))
        ).requires_grad_(False),
    ),
    "result dropped": (lambda: net(result_dropped), lambda: net(mlp)),
    "argument left at None": (optional, lambda: net(doubled)),
    "isinstance": (
        lambda: net(lambda m, x: doubled(m, x) if isinstance(x, torch.Tensor) else mlp(m, x)),
        lambda: net(doubled),
    ),
    "scalar buffer": (
        lambda: net(lambda m, x: m.head(m.two * hidden(m, x).relu())),
        lambda: net(doubled),
    ),
    "scaled by a size": (
        lambda: net(lambda m, x: m.head(hidden(m, x).relu() * math.sqrt(x.shape[3]))),
        lambda: net(doubled),
    ),
    "len": (lambda: net(lambda m, x: mlp(m, x.view(len(x), -1))), lambda: net(mlp)),
    "compiled": (lambda: torch.compile(net(mlp), backend="eager"), lambda: net(mlp)),
    "DataParallel": (lambda: nn.DataParallel(net(mlp)), lambda: net(mlp)),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_tracing_can_miss_is_right_or_refused(name):
    model, plain = (build() for build in TRAPS[name])
    try:
        twin = zoo.infinite_width(model)(images())
    except zoo.NoTwinError:
        return
    torch.testing.assert_close(model(images()), plain(images()))
    torch.testing.assert_close(twin, zoo.infinite_width(plain)(images()))


def test_a_flattened_image_and_a_vector_add_in_either_order(monkeypatch):
    monkeypatch.setattr("zoo.kernels.tracing.bottlenecks.NARROW", 0)  # both layers widen
    long = nn.Linear(24, 12 * WIDTH)

    def build(order):
        def function(m, x):
            a, b = (m.long(x.flatten(1)), features(m, x).flatten(1))[::order]
            return m.flat(a + b)

        return net(function, long=long)

    assert_same_twin(build(1), build(-1))


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


def hooked():
    layer = nn.Linear(WIDTH, 1)
    layer.register_forward_hook(lambda layer, x, y: 2 * y)
    return layer


def tied():
    model = net(lambda m, x: m.head(hidden(m, x) + m.other(x.flatten(1))))
    model.other.weight = model.first.weight
    return model


def between(layer):
    return net(lambda m, x: m.head(m.layer(hidden(m, x))), layer=layer)


def gradient_hooked():
    model = net(mlp)
    model.head.register_full_backward_hook(lambda layer, into, out: (0.1 * into[0],))
    return model


REFUSED = {
    "subclassed Linear": (lambda: between(Masked(WIDTH, WIDTH)), "tril in the layer 'layer'"),
    "weight norm": (
        lambda: between(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))),
        "'layer'",
    ),
    "spectral norm": (lambda: between(nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))), "'layer'"),
    "hook": (lambda: net(mlp, head=hooked()), "'head'.*hook"),
    "backward hook": (gradient_hooked, "'head'.*hook"),
    "tied": (tied, "tied"),
    "reused": (lambda: net(lambda m, x: m.head(m.middle(m.middle(hidden(m, x))))), "'middle'"),
    "lazy": (lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(1)), "LazyLinear"),
    "BatchNorm": (lambda: between(nn.BatchNorm1d(WIDTH)), "BatchNorm1d"),
    "final activation": (lambda: net(lambda m, x: mlp(m, x).tanh()), "last activation"),
    "two outputs": (lambda: net(lambda m, x: (mlp(m, x), x)), "one tensor"),
    "branch on data": (lambda: net(lambda m, x: mlp(m, x if x.sum() > 0 else -x)), "traced"),
    "noise": (lambda: net(lambda m, x: mlp(m, x + torch.randn_like(x))), "random"),
    "stochastic depth": (
        lambda: net(lambda m, x: mlp(m, x) if random.random() < 0.5 else residual(m, x)),
        "random",
    ),
    "batch statistics": (lambda: net(lambda m, x: mlp(m, x - x.mean(0))), "mixes the samples"),
    "batch maximum": (lambda: net(lambda m, x: mlp(m, x / x.max())), "mixes the samples"),
    "mean over samples": (lambda: net(lambda m, x: mlp(m, x).mean(0)), "samples"),
    "one sample": (lambda: net(lambda m, x: mlp(m, x)[0]), "samples"),
    "mean over channels": (lambda: net(lambda m, x: hidden(m, x).mean(1)), "channels"),
    "correlated sum": (
        lambda: net(lambda m, x: m.head((h := hidden(m, x)) + h.flip(1))),
        "correlated",
    ),
    "sum with a mean": (
        lambda: net(lambda m, x: m.head(hidden(m, x).relu() + m.other(x.flatten(1)).relu())),
        "mean zero",
    ),
    "skip from the input": (
        lambda: net(lambda m, x: m.head(hidden(m, x) + x.flatten(1)[:, :WIDTH])),
        "no weights",
    ),
    "part of a concatenation": (
        lambda: net(lambda m, x: m.head(torch.cat([h := hidden(m, x), h.relu()], 1)[:, :WIDTH])),
        "getitem",
    ),
    "Linear along pixels": (
        lambda: net(lambda m, x: m.head(m.row(features(m, x)).mean((1, 2))), row=nn.Linear(4, 8)),
        "'row'.*positions",
    ),
    "vector as an image": (
        lambda: net(lambda m, x: pooled(m, hidden(m, x).view(-1, 2, 2, 2))),
        "'conv'",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_rule_is_refused_by_name(name):
    build, cause = REFUSED[name]
    with pytest.raises(zoo.NoTwinError, match=cause):
        zoo.infinite_width(build())(images())


def test_a_lightning_module_and_its_flags():
    class Task(pytorch_lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net, self.loss = net(mlp), nn.MSELoss()

        def forward(self, x, return_features=False):
            return hidden(self.net, x) if return_features else self.net(x)

    assert_same_twin(Task(), net(mlp))


def keeps_features(m, x):
    m.kept = hidden(m, x)
    return m.head(m.kept.relu())


@pytest.mark.parametrize("has_run", [False, True])
def test_a_module_that_keeps_its_features(has_run):
    model, x = net(keeps_features), images()
    if has_run:
        model(x)
    kernel = pickle.loads(pickle.dumps(zoo.infinite_width(model)))
    torch.testing.assert_close(kernel(x), zoo.infinite_width(net(mlp))(x))


def test_the_module_and_the_inputs_are_left_unchanged():
    model, x = net(normalised_in_place), images()
    state, names, chance = copy.deepcopy(model.state_dict()), dir(model), torch.get_rng_state()
    kernel = zoo.infinite_width(model, "ntk", 1.5, 0.1)
    before = kernel(x)
    zoo.empirical_ntk(model, x)
    zoo.KernelRegressor(kernel).fit(x, torch.ones(3)).predict(x, return_std=True)
    assert torch.equal(chance, torch.get_rng_state())
    zoo.parameterize(model, "ntk")
    assert torch.equal(x, images())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (dir(model), model.training, type(model.head)) == (names, True, nn.Linear)
    assert all(weight.grad is None for weight in model.parameters())
    model.mean += 1
    model.requires_grad_(False)
    torch.testing.assert_close(kernel(x), before, rtol=0, atol=0)


def test_a_batch_minimum_of_positive_pixels_is_refused():
    with pytest.raises(zoo.NoTwinError, match="mixes the samples"):
        zoo.infinite_width(net(lambda m, x: mlp(m, x - x.min())))(images().abs())
