"""Any way of writing an MLP gives the same stock layers, and anything else is named."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import zoo
from zoo.layers import ContinuousHidden
from zoo.layers.ordering import smoothest_order
from zoo.layers.stock import ACTIVATIONS
from zoo.models import MLP, ContinuousMLP


class Written(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 2)
        self.function = forward

    def forward(self, x):
        return self.function(self, x)


def around(*layers):
    return nn.Sequential(nn.Linear(4, 6), *layers, nn.Linear(6, 2))


def with_statistics():
    model = around(nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout(), nn.BatchNorm1d(6))
    model(3 + torch.randn(50, 4))
    return model


def reparametrized():
    model = around(nn.Tanh())
    prune.l1_unstructured(model[0], "weight", 0.5)
    parametrizations.weight_norm(model[2])
    model[0].register_forward_hook(lambda _, __, output: 2 * output)
    return model


MODELS = {
    "statistics": with_statistics,
    "reparametrized": reparametrized,
    "ntk": lambda: zoo.parameterize(around(nn.ReLU()), "ntk"),
    "arguments": lambda: around(nn.LeakyReLU(0.3), nn.Linear(6, 6, False), nn.Softplus(2, 5)),
    "prelu": lambda: around(nn.PReLU(), nn.Linear(6, 6), nn.GELU("tanh")),
    "softmax": lambda: around(nn.ELU(0.5)).append(nn.LogSoftmax(1)),
    "sigmoid": lambda: around(nn.Hardtanh(-0.1, 0.3)).append(nn.Sigmoid()),
    "shaped": lambda: around(nn.ReLU()).append(nn.Unflatten(1, (2, 1))),
    "scalar": lambda: Written(lambda m, x: (m.a(x).relu_() @ m.c.weight[:1].T).squeeze(-1)),
    "scaled": lambda: Written(lambda m, x: 1 - m.c(F.silu(m.b(m.a((x - 3) / 2).tanh()))) * 3),
    "mixed": lambda: around(ContinuousHidden(6, 6, 5, "constant"), nn.ReLU()),
    **{name: lambda kind=kind: around(kind()) for name, kind in ACTIVATIONS.items()},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_larger_width_loses_nothing_and_is_saved(name, tmp_path):
    model, x = MODELS[name](), torch.randn(9, 4)
    state = copy.deepcopy(model.state_dict())
    wider = zoo.resample(model, 7, x)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert {layer.in_features for layer in wider[1:] if isinstance(layer, nn.Linear)} == {7}
    torch.testing.assert_close(wider(x), model.eval()(x))
    assert wider.resampling["error"] < 1e-4
    zoo.save(wider, tmp_path / "model.safetensors")
    assert torch.equal(zoo.load(tmp_path / "model.safetensors")(x), wider(x))


def test_images_are_flattened_as_the_model_does_it():
    mean, x = torch.randn(2, 1), torch.randn(9, 2, 2)
    model = Written(lambda m, x: m.c(F.relu(m.a((x - mean).view(x.size(0), -1)))))
    torch.testing.assert_close(zoo.resample(model, 6, x)(x), model(x))
    model, x = around(nn.ReLU()), x.view(9, 1, 4)
    torch.testing.assert_close(zoo.resample(model, 6, x)(x), model(x))
    with pytest.raises(ValueError, match="each part as a row"):
        zoo.resample(ContinuousMLP(2, 1, 4), 6, x.view(9, 2, 2))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: around(nn.LayerNorm(6), nn.ReLU()), r"'1' \(LayerNorm\)"),
        (lambda: around(nn.PReLU(6)), r"'1' \(PReLU\).*slope"),
        (lambda: around(nn.Softmax(1)), r"'2' \(Linear\).*after a softmax"),
        (lambda: around(nn.BatchNorm1d(6, track_running_stats=False)), "'1'.*own statistics"),
        (lambda: zoo.models.ConvNet((1, 8, 8), 2), r"layer '.*Conv2d"),
        (lambda: Written(lambda m, x: m.c((h := m.a(x).relu()) + m.b(h))), "Written.*skip"),
        (lambda: Written(lambda m, x: m.c(F.dropout(m.a(x).relu()))), "dropout stays on"),
        (lambda: Written(lambda m, x: m.c(1 / m.a(x))), "Written: it applies"),
        (lambda: Written(lambda m, x: (m.c(m.a(x).relu()), x)), "one tensor"),
        (lambda: Written(lambda m, x: m.c((h := m.a(x).relu()) + m.b(h.data))), "in a chain"),
        (lambda: Written(lambda m, x: m.c(m.a(x).relu() + torch.randn(6))), "in a chain"),
        (lambda: Written(lambda m, x: m.c(m.a(x).relu() / x.shape[0])), "in a chain"),
        (lambda: Written(lambda m, x: m.c(torch.true_divide(m.b.bias, m.a(x)))), "true_divide"),
        (lambda: nn.Linear(4, 2), "no hidden layer"),
    ],
)
def test_what_cannot_be_resampled_is_named(build, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        zoo.resample(model, 3)
    assert all(module.training and not module._forward_hooks for module in model.modules())


def roughness(rows):
    return rows.diff(dim=0).square().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_from_finite_is_equal_smoother_and_saved(dtype, tmp_path):
    layers = nn.Linear(4, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Linear(40, 9), nn.GELU()
    mlp, x = nn.Sequential(*layers, nn.Linear(9, 2)).to(dtype).eval(), torch.randn(9, 4).to(dtype)
    model = ContinuousMLP.from_finite(mlp)
    torch.testing.assert_close(model(x), mlp(x))
    torch.testing.assert_close(zoo.resample(model, 40)(x), mlp(x))
    z = (torch.arange(40) + 0.5) / 40
    assert roughness(model.layers[0].weight_at(z)[:, :4]) < 0.4 * roughness(mlp[0].weight)
    zoo.save(model, tmp_path / "model.safetensors")
    assert torch.equal(zoo.load(tmp_path / "model.safetensors")(x), model(x))


def test_from_finite_finds_the_curve_of_shuffled_units():
    z, mlp = torch.rand(200, 1), MLP(2, 1, width=200, depth=1)
    mlp.hidden[0].weight.data = torch.cat([(9 * z).sin(), (9 * z).cos()], 1)
    mlp.hidden[0].bias.data = z[:, 0]
    steps = ContinuousMLP.from_finite(mlp).layers[0].knots.bias.diff()
    assert (steps >= 0).all() or (steps <= 0).all()


@pytest.mark.parametrize(
    ("mlp", "message"),
    [
        (around(nn.LeakyReLU()), "LeakyReLU"),
        (around(nn.GELU("tanh")), "GELU"),
        (around(nn.ReLU()).append(nn.Softmax(1)), "last Softmax"),
    ],
)
def test_from_finite_names_what_has_no_continuous_form(mlp, message):
    with pytest.raises(ValueError, match=message):
        ContinuousMLP.from_finite(mlp)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 7), st.integers(1, 5), st.integers(0, 999))
def test_the_order_is_near_the_best_of_all(units, features, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(5, (units, features), generator=generator).double()
    order = smoothest_order(rows)
    assert sorted(order.tolist()) == list(range(units))
    every = rows[torch.tensor(list(itertools.permutations(range(units))))]
    assert roughness(rows[order]) <= 1.1 * every.diff(dim=1).square().sum((1, 2)).min()
