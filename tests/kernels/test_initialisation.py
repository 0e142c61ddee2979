"""The twin describes the weights as they were really drawn."""

import copy
import pickle
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import init
from torch_geometric.nn import GCNConv

import zoo
from tests.reference.wide import Net, error, measured
from zoo.kernels.initialisation import initial_slots
from zoo.kernels.program import duals
from zoo.kernels.program.priors import Priors, slots
from zoo.kernels.program.quadrature import ByQuadrature
from zoo.kernels.program.schemes import TRUNCATED_VARIANCE


def mlp(*sizes, weight=None, bias=None):
    layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
    for layer in layers:
        for values, draw in ((layer.weight, weight), (layer.bias, bias)):
            if draw:
                draw(values)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]


def inferred(model):
    return initial_slots(model, Priors())


def trained(model, inputs, steps=30):
    x, optimizer = torch.randn(64, inputs), torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x)[:, 0] - x[:, 0].sin() - x[:, 1] ** 2).square().mean().backward()
        optimizer.step()
    return model


def lecun_truncated(weight):
    std = (weight.shape[1] * TRUNCATED_VARIANCE) ** -0.5
    init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


SCHEMES = {
    "kaiming": (init.kaiming_normal_, "normal", lambda i, o: 2 / i),
    "fan-out": (partial(init.kaiming_uniform_, mode="fan_out"), "uniform", lambda i, o: 2 / o),
    "xavier": (init.xavier_uniform_, "uniform", lambda i, o: 2 / (i + o)),
    "tanh": (partial(init.xavier_normal_, gain=5 / 3), "normal", lambda i, o: 50 / 9 / (i + o)),
    "lecun": (lecun_truncated, "truncated", lambda i, o: 1 / i),
    "timm": (partial(init.trunc_normal_, std=0.02), "normal", lambda i, o: 0.02**2),
    "orthogonal": (
        partial(init.orthogonal_, gain=2**0.5),
        "orthogonal",
        lambda i, o: 2 / max(i, o),
    ),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_a_known_scheme_has_its_exact_variance_even_in_a_small_layer(name):
    draw, family, variance = SCHEMES[name]
    model = mlp(12, 96, 32, 1, weight=draw, bias=init.zeros_)
    found = inferred(model)
    for index in (0, 2, 4):
        weight, bias = found[f"{index}.weight"], found[f"{index}.bias"]
        assert weight.family == family
        assert weight.variance == pytest.approx(variance(*model[index].weight.T.shape), rel=1e-12)
        assert (bias.variance, bias.mean) == (0, 0)


def test_a_scale_without_a_name_is_estimated_from_all_layers():
    model = mlp(64, 256, 16, 1, weight=lambda w: init.normal_(w, std=1.23 / w.shape[1] ** 0.5))
    found = inferred(model)
    assert found["4.weight"].variance * 16 == pytest.approx(1.23**2, rel=0.03)
    assert found["4.bias"] == slots(model[4])["bias"]


def test_one_layer_may_differ_from_the_others():
    model = mlp(16, 64, 64, 4)
    model[4].weight.data *= 0.013
    found = inferred(model)
    assert found["4.weight"].variance == pytest.approx(0.013**2 / 192, rel=0.03)
    assert found["2.weight"].variance == 1 / 192


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=4), st.integers(0, 2**31), st.booleans())
def test_a_default_model_is_never_misjudged(sizes, seed, is_half):
    torch.manual_seed(seed)
    layers = nn.Conv1d(*sizes[:2], 3), nn.RNN(*sizes[:2]), GCNConv(*sizes[:2])
    model = nn.ModuleList([mlp(*sizes), *layers, nn.Embedding(*sizes[:2]), nn.LayerNorm(3)])
    model = model.bfloat16().float() if is_half else model
    assert inferred(model) == inferred(copy.deepcopy(model).to("meta"))


def normalised(outputs, gain, bias):
    model = mlp(40, 192, outputs).insert(1, nn.LayerNorm(192))
    init.constant_(model[1].weight, gain), init.constant_(model[1].bias, bias)
    return model


def residual(outputs, gain):
    def function(m, x):
        h = m.first(x)
        return m.head((h + m.norm(m.block(h.relu()))).tanh())

    sizes = {"first": (40, 192), "block": (192, 192), "head": (192, outputs)}
    model = Net(function, norm=nn.LayerNorm(192), **{k: nn.Linear(*v) for k, v in sizes.items()})
    init.constant_(model.norm.weight, gain).requires_grad_(not gain)
    init.constant_(model.first.bias, 0.4), init.zeros_(model.block.bias)
    return model


def pooled(outputs):
    layers = nn.Conv1d(10, 192, 3, padding=1), nn.AvgPool1d(2), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(nn.Unflatten(1, (10, 4)), *layers, nn.Linear(384, outputs))
    init.constant_(model[1].bias, -0.2), init.kaiming_normal_(model[1].weight)
    return model


def recurrent(outputs):
    rnn = nn.RNN(10, 192, nonlinearity="relu", batch_first=True)
    init.orthogonal_(rnn.weight_hh_l0), init.constant_(rnn.bias_ih_l0, 0.1)
    head = nn.Linear(192, outputs)
    return Net(lambda m, x: m.head(m.rnn(x.view(-1, 4, 10))[1][0]), rnn=rnn, head=head)


def padded(outputs):
    embed = nn.Embedding(2, 192, padding_idx=0)
    init.normal_(embed.weight)
    head = nn.Linear(192, outputs)
    return Net(lambda m, x: m.head(m.embed((x[:, :4] > 0).long()).mean(1)), embed=embed, head=head)


BUILDS = {
    "kaiming": lambda n: mlp(40, 192, n, weight=init.kaiming_normal_, bias=init.zeros_),
    "constant bias": lambda n: mlp(40, 192, n, bias=partial(init.constant_, val=0.3)),
    "small gain": partial(normalised, gain=0.1, bias=0.0),
    "gain and bias": partial(normalised, gain=-2.0, bias=0.5),
    "gain of zero": partial(residual, gain=0.0),
    "frozen gain": partial(residual, gain=0.5),
    "pooled constant": pooled,
    "recurrent": recurrent,
    "drawn padding": padded,
}


@pytest.mark.parametrize("name", BUILDS)
def test_the_twin_is_the_mean_of_networks_that_are_initialised_alike(name):
    x, build = torch.randn(3, 40), BUILDS[name]
    nngp, ntk = measured(lambda outputs: outputs, x, 24, build)
    k = zoo.infinite_width(build(1))(x)
    assert error(k.nngp, nngp) < 0.1
    assert error(k.ntk, ntk) < 0.08


@pytest.mark.parametrize("name", ["kaiming", "gain and bias", "recurrent", "drawn padding"])
@pytest.mark.parametrize("options", [(), ("standard",), ("ntk", None, 0.2)])
def test_a_parameterized_copy_has_the_twin_even_with_other_weights(name, options):
    x, model = torch.randn(2, 40), BUILDS[name](1)
    drawn = zoo.parameterize(model, *options)
    expected = zoo.infinite_width(model, *options)(x)
    torch.testing.assert_close(zoo.infinite_width(drawn)(x), expected)
    for weight in drawn.parameters():
        weight.data += torch.linspace(0, 1, weight.numel()).view_as(weight) ** 2 + 0.1
    torch.testing.assert_close(zoo.infinite_width(drawn)(x), expected)


SHIFTED = [
    *((torch.relu, duals.relu, constant) for constant in (0.01, -0.7, 2.0)),
    (nn.LeakyReLU(0.3), duals.LeakyReLU(0.3), -0.7),
    (torch.abs, duals.absolute, 0.1),
    (torch.tanh, duals.tanh, -0.2),
    (torch.erf, duals.erf, 0.2),
    (torch.sin, duals.sine, 0.2),
]


@pytest.mark.parametrize(("function", "dual", "constant"), SHIFTED)
def test_a_shifted_activation_equals_quadrature(function, dual, constant):
    cosines = torch.tensor([-1, -0.6, 0, 0.3, 0.999, 1]).double()[:, None]
    left, right = torch.tensor([[1, 0.3, 0, 2, 0], [1, 2, 1, 0.5, 0]]).double()
    given = cosines * (left * right).sqrt(), left, right
    expected = ByQuadrature(lambda u: function(u + constant))(*given)
    tolerance = 2e-3 if abs(constant) != 0.2 else 1e-4  # quadrature is coarser at a kink
    torch.testing.assert_close(
        duals.shifted(dual, constant)(*given), expected, atol=tolerance, rtol=0
    )


def changed(change, layer=2):
    model = mlp(16, 64, 64, 1)
    change(model[layer].weight.data)
    return model


UNEXPLAINED = {
    "trained": lambda: trained(mlp(16, 64, 64, 1), 16),
    "trained from kaiming": lambda: trained(mlp(16, 128, 128, 1, weight=init.kaiming_normal_), 16),
    "small and trained": lambda: trained(mlp(8, 64, 1), 8),
    "tiny and trained": lambda: trained(mlp(2, 16, 1), 2, steps=200),
    "trained and copied": lambda: copy.deepcopy(trained(mlp(8, 64, 1), 8)),
    "positive": partial(changed, torch.abs_),
    "constant": partial(changed, init.ones_),
    "identity": partial(changed, init.eye_),
    "sparse": partial(changed, partial(init.sparse_, sparsity=0.5)),
    "signs": partial(changed, torch.Tensor.sign_),
    "equal rows": partial(changed, lambda w: w.copy_(w[0].clone())),
    "not a number": partial(changed, lambda w: w[0].fill_(torch.nan)),
    "trained gain": lambda: trained(normalised(1, 1.0, 0.0), 40, steps=1),
}


@pytest.mark.parametrize("name", UNEXPLAINED)
def test_weights_that_fit_nothing_need_a_stated_prior(name):
    model = UNEXPLAINED[name]()
    with pytest.raises(zoo.NoTwinError, match=r"No twin for '\d\.\w+'.*w_std and b_std"):
        zoo.infinite_width(model)
    x, fresh = torch.randn(2, model[0].in_features), copy.deepcopy(model).to("meta")
    stated, expected = (zoo.infinite_width(m, w_std=1.2, b_std=0.1)(x) for m in (model, fresh))
    torch.testing.assert_close(stated, expected)


@pytest.mark.parametrize("draw", [lambda v: v.data.mul_(8), partial(init.normal_, std=0.37)])
def test_a_tiny_new_model_with_scales_of_its_own_is_not_taken_for_trained(draw):
    for _ in range(4):
        model = mlp(2, 16, 1, weight=draw, bias=draw)
        found, mean_square = inferred(model), model[0].weight.square().mean().item()
        assert found["0.weight"].variance == pytest.approx(mean_square, rel=0.7)


def test_copied_layers_are_refused_until_they_are_drawn_again():
    block = mlp(32, 32, 32)
    model = nn.Sequential(block, copy.deepcopy(block))
    with pytest.raises(zoo.NoTwinError, match=r"copy of '0\.0\.weight'"):
        zoo.infinite_width(model)
    drawn = zoo.parameterize(model)
    assert not drawn[0][0].weight.equal(drawn[1][0].weight)
    assert zoo.infinite_width(drawn)(torch.randn(2, 32)).ntk.shape == (2, 2)


@pytest.mark.parametrize("inputs", [2, 16])
def test_a_saved_twin_keeps_its_distributions_whatever_the_given_model_holds(inputs, tmp_path):
    model = mlp(inputs, 64, 1, weight=init.kaiming_uniform_, bias=partial(init.constant_, val=0.1))
    x, file = torch.randn(12, inputs), tmp_path / "twin.safetensors"
    regressor = zoo.KernelRegressor(zoo.infinite_width(model)).fit(x, x[:, 0])
    zoo.save(regressor, file)
    loaded = zoo.load(file, model=trained(mlp(inputs, 64, 1), inputs, steps=2))
    torch.testing.assert_close(loaded.predict(x + 0.5), regressor.predict(x + 0.5))


def test_our_layers_keep_their_prior_through_training_but_follow_a_new_draw():
    model, x = zoo.models.MLP(16, 1, 64, 2), torch.randn(3, 16)
    before = zoo.infinite_width(model)(x)
    torch.testing.assert_close(zoo.infinite_width(trained(model, 16))(x), before, rtol=0, atol=0)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            init.kaiming_normal_(layer.weight, nonlinearity="tanh"), init.zeros_(layer.bias)
    kernel = pickle.loads(pickle.dumps(zoo.infinite_width(model)))
    torch.testing.assert_close(kernel(x), zoo.infinite_width(model, w_std=5 / 3, b_std=0.0)(x))


@pytest.mark.parametrize(("index", "factor"), [(0, 5.0), (0, 0.5), (-1, 0.4)])
def test_one_of_our_small_layers_is_followed_when_it_is_scaled(index, factor):
    model = zoo.models.MLP(16, 4, 128, 2)
    name, weight = [pair for pair in model.named_parameters() if pair[1].ndim == 2][index]
    before = inferred(model)[name].variance
    weight.data *= factor
    assert inferred(model)[name].variance == pytest.approx(factor**2 * before, rel=0.2)
