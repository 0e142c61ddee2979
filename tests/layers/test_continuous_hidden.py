import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zoo
from tests.reference.wide import error
from zoo.layers import ContinuousHidden, Prior
from zoo.layers.activations import activation_named
from zoo.layers.mup import ratios_of
from zoo.models import ContinuousMLP
from zoo.report.pictures.hidden import weights_and_densities
from zoo.saving.weights import load_weights

PRIORS = [Prior("standard", 1.5, 0.3), Prior("ntk", 1.5, 0.3), Prior("ntk", 1.5, 0.0)]
ACTIVATIONS = "tanh", "relu", "gelu", "silu", "erf", "sine"
KINDS = {
    "affine": {},
    "constant": {"weight": "constant"},
    "spline": {"weight": "spline"},
    "mlp": {"weight": "mlp", "correlation_length": 0.2},
    "correlated": {"correlation_length": 0.2},
    "correlated spline": {"weight": "spline", "correlation_length": 0.2},
}


def by_quadrature(layer, x):
    """The midpoint rule along each piece."""
    s = (torch.arange(4000, dtype=torch.float64) + 0.5) / 4000
    u = layer.knots(x)[..., None]
    along = u[:, :-1] * (1 - s) + u[:, 1:] * s
    return layer.readout(activation_named(layer.activation).function(along).mean(-1))


def with_gradients(function, layer, x):
    x = x.clone().requires_grad_()
    values = function(layer, x)
    return values, *torch.autograd.grad(values.sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("gap", [0, 1e-5, 0.1, 0.4, 3])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("scale", [1, 10])
def test_affine_pieces_in_float32_match_quadrature(activation, gap, scale):
    """In training mode they take the fused loops."""
    layer, x = ContinuousHidden(3, 2, 6, activation=activation), torch.randn(4, 3)
    with torch.no_grad():
        for rows in layer.knots.parameters():
            rows.copy_(scale * rows[:1] + gap * torch.randn_like(rows))
    expected = with_gradients(by_quadrature, copy.deepcopy(layer).double(), x.double())
    for is_training in True, False:
        actual = with_gradients(ContinuousHidden.forward, layer.train(is_training), x)
        assert max(map(error, actual, expected)) < (2e-4 if activation == "relu" else 4e-5)


def test_the_fused_loops_take_every_kind_of_derivative():
    layer, x = ContinuousHidden(3, 2, 6), torch.randn(4, 3)
    found = []
    for is_training in True, False:
        layer.train(is_training)
        with torch.autograd.forward_ad.dual_level():
            dual = layer(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        jacobian = torch.autograd.functional.jacobian(layer, x, vectorize=True)
        hessian = torch.autograd.functional.hessian(lambda x: layer(x).square().sum(), x)
        found.append((tangent, jacobian, hessian))
    assert max(map(error, *found)) < 2e-5


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("is_training", [True, False])
def test_extreme_inputs_have_finite_gradients_and_nan_gets_through(activation, is_training):
    layer = ContinuousHidden(3, 2, 6, activation=activation, prior=Prior(b_std=0.0))
    x = torch.tensor([[0], [1e-30], [1e6]]) * torch.randn(3, 3)
    results = with_gradients(ContinuousHidden.forward, layer.train(is_training), x)
    assert all(result.isfinite().all() for result in results)
    assert layer(x * torch.nan).isnan().all()


@pytest.mark.parametrize("kind", [*KINDS.values(), {"weight": lambda z: z.cos().expand(-1, 3)}])
@pytest.mark.parametrize("prior", PRIORS[:2])
def test_a_layer_is_the_integral_of_its_two_functions(kind, prior):
    layer = ContinuousHidden(3, 2, 5, prior=prior, **kind).double().refine(2)
    x, z = torch.randn(4, 3).double(), (torch.arange(2000).double() + 0.5) / 2000
    u = torch.cat([x, torch.ones(4, 1)], 1) @ layer.weight_at(z).T
    integral = layer.offset + u.tanh() @ layer.density_at(z) / len(z)
    assert error(layer(x), integral) < 1e-4
    assert error(layer.to_finite(2000)(x), integral) < 1e-4
    assert error(layer.units(3)[1].sum(0), layer.density_at(z).mean(0)) < 1e-4


def test_the_prior_has_its_correlation_length_and_the_penalty_measures_it():
    layer = ContinuousHidden(4000, 4000, 100, correlation_length=0.1, roughness=0.5)
    z = torch.tensor([0.005, 0.055, 0.105, 0.305])
    for values in layer.weight_at(z)[:, :-1], layer.density_at(z):
        assert error(values.corrcoef(), (-((z[:, None] - z) ** 2) / 0.02).exp()) < 0.05
    assert layer.weight_at(z).square().sum(1).tolist() == pytest.approx([1] * 4, rel=0.1)
    assert layer.penalty().item() == pytest.approx(0.5 * 2 / 0.1**2, rel=0.05)


@pytest.mark.parametrize("kind", ["correlated", "mlp"])
def test_the_error_of_a_smooth_function_falls_as_the_square_of_the_pieces(kind):
    layer, x = ContinuousHidden(3, 2, **KINDS[kind]).double(), torch.randn(20, 3).double()
    coarse, fine, limit = (layer.with_pieces(pieces)(x) for pieces in (64, 128, 4096))
    assert error(coarse, limit) / error(fine, limit) == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_random_quadratures_are_the_midpoint_rules_and_only_train(kind):
    layer, x = ContinuousHidden(3, 2, 6, min_nodes=4, **kind).double(), torch.randn(4, 3).double()
    rules = {count: layer.to_finite(count)(x) for count in range(1, 8)}
    outputs = [layer(x) for _ in range(30)]
    assert {n for y in outputs for n, rule in rules.items() if y.allclose(rule)} == {4, 5, 6}
    outputs[0].sum().backward()
    assert all(weight.grad.any() for weight in layer.parameters())
    assert layer.eval()(x).equal(layer(x))


@settings(max_examples=25)
@given(st.sampled_from(["affine", "constant"]), st.integers(1, 9), st.integers(0, 20))
def test_any_larger_number_of_pieces_keeps_the_output(weight, pieces, more):
    layer, x = ContinuousHidden(3, 2, pieces, weight).double(), torch.randn(4, 3).double()
    torch.testing.assert_close(layer.with_pieces(pieces + more)(x), layer(x), rtol=0, atol=1e-11)


@pytest.mark.parametrize("weight", ["affine", "constant", "spline"])
def test_refining_keeps_both_functions_and_can_be_undone(weight):
    layer, z = ContinuousHidden(3, 2, 5, weight).double(), torch.rand(50).double()
    fine = layer.refine(3)
    torch.testing.assert_close(fine.weight_at(z), layer.weight_at(z))
    torch.testing.assert_close(fine.density_at(z), layer.density_at(z))
    if weight != "spline":
        torch.testing.assert_close(fine.with_pieces(5).weight_at(z), layer.weight_at(z))
        torch.testing.assert_close(fine.with_pieces(5).density_at(z), layer.density_at(z))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a_refined_layer_trains_on_at_its_rate(optimizer):
    layer, x = ContinuousHidden(3, 1, 64, activation="relu"), torch.randn(64, 3)

    def losses(model, has_rates=False):
        steps = optimizer(model.parameters(), 0.05)
        steps = zoo.with_mup_rates(steps, model) if has_rates else steps
        for _ in range(30):
            steps.zero_grad()
            (loss := (model(x) - x[:, :1].abs()).square().mean()).backward()
            steps.step()
            yield loss.item()

    first, *_, plain = losses(layer.refine(16))
    *_, scaled = losses(layer.refine(16), has_rates=True)
    *_, coarse = losses(layer)
    assert plain < first
    assert scaled < 1.5 * coarse < first / 2


def test_a_task_minimises_the_roughness_too():
    data = DataLoader(TensorDataset(torch.randn(8, 3), torch.randn(8, 1)), 8)
    rough = ContinuousMLP(3, 1, 16, roughness=0.01)
    before = rough.layers[0].penalty()
    task = zoo.tasks.Regression(rough, optimizer=partial(torch.optim.Adam, lr=0.05))
    Trainer(max_epochs=20, barebones=True).fit(task, data)
    assert rough.layers[0].penalty() < before / 2


@pytest.mark.parametrize("parameterization", ["standard", "ntk", "mup", "mean-field"])
def test_a_refined_model_saves_loads_and_is_a_source_at_another_width(parameterization, tmp_path):
    model = ContinuousMLP(3, 2, 6, depth=2, parameterization=parameterization)
    x, file = torch.randn(4, 3), tmp_path / "model.safetensors"
    for saved in model, model.refine(4):
        zoo.save(saved, file)
        loaded, wider = zoo.load(file).model, zoo.create_model(file, True, width=30)
        assert loaded.state_dict().keys() == saved.state_dict().keys()
        assert [(layer.pieces, layer.refinement) for layer in wider.layers] == [(30, 5)] * 2
        for other in loaded, wider:
            torch.testing.assert_close(other(x), model(x))
            assert ratios_of(other) == ratios_of(model)  # and so are the learning rates


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, load_weights])
def test_weights_bring_their_refinement_or_none(load):
    """The first release saved a refined layer's masses as they act, as a plain layer's are."""
    fine, plain = ContinuousHidden(3, 2, 4).refine(3), ContinuousHidden(3, 2, 12)
    x = torch.randn(4, 3)
    for source, target in (fine, copy.deepcopy(plain)), (plain, copy.deepcopy(fine)):
        load(nn.Sequential(target), nn.Sequential(source).state_dict())
        assert target(x).equal(source(x))


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("weight", ["affine", "constant"])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_refining_keeps_the_output(prior, weight, activation):
    layer = ContinuousHidden(3, 2, 5, weight, activation, prior=prior).double()
    x = torch.randn(2, 4, 3, dtype=torch.float64)
    fine = layer.refine(3).refine()
    assert (layer.pieces, fine.pieces, fine.readout.in_features) == (5, 30, 30)
    torch.testing.assert_close(fine(x), layer(x), rtol=0, atol=1e-11)
    with pytest.raises(zoo.NoTwinError, match="refined"):
        zoo.infinite_width(fine, method="auto")


def test_the_report_draws_both_functions_of_each_layer():
    model = ContinuousMLP(1, 1, 8, depth=2, features=1)
    row, task = SimpleNamespace(predictor="network"), SimpleNamespace(model=model)
    ((_, figure),) = weights_and_densities([SimpleNamespace(row=row, task=task, label="network")])
    functions = [f for layer in model.layers for f in (layer.weight_at, layer.density_at)]
    for ax, function in zip(figure.axes, functions, strict=True):
        z, drawn = map(torch.tensor, ax.lines[0].get_xydata().T)
        assert error(drawn, function(z)[:, 0]) < 1e-6


def test_refining_keeps_weights_frozen():
    layer = ContinuousHidden(3, 2, 5)
    layer.knots.requires_grad_(False)
    assert [p.requires_grad for p in layer.refine().parameters()] == [False, False, True, True]


@pytest.mark.parametrize("prior", PRIORS)
def test_constant_pieces_are_a_finite_network(prior):
    layer, x = ContinuousHidden(3, 2, 5, "constant", prior=prior), torch.randn(4, 3)
    finite = layer.to_finite()
    assert [type(part) for part in finite] == [nn.Linear, nn.Tanh, nn.Linear]
    torch.testing.assert_close(finite(x), layer(x))


def test_a_weight_function_matches_its_integral():
    """With W(z) = z and b(z) = 1, tanh has the antiderivative log cosh(z x + 1) / x."""
    layer = ContinuousHidden(1, 2, 4, lambda z: torch.cat([z, torch.ones_like(z)], 1)).double()
    x = torch.tensor([[-3.0], [0.5]], dtype=torch.float64)
    expected = layer.readout(4 * (torch.linspace(0, 1, 5) * x + 1).cosh().log().diff() / x)
    assert error(layer.refine(4)(x), expected) < error(layer(x), expected) < 1e-6


def test_a_weight_module_is_trained_and_has_no_twin():
    layer = ContinuousHidden(3, 1, 4, nn.Linear(1, 3))
    layer(torch.randn(2, 3)).sum().backward()
    assert layer.weight_function.weight.grad.all()
    with pytest.raises(zoo.NoTwinError, match="weight function"):
        zoo.infinite_width(layer)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: ContinuousHidden(3, 1, 0), "pieces"),
        (lambda: ContinuousHidden(3, 1, weight="cubic"), "cubic"),
        (lambda: ContinuousHidden(3, 1, activation="swish"), "swish"),
        (lambda: ContinuousHidden(3, 1, correlation_length=0), "correlation_length"),
        (lambda: ContinuousHidden(3, 1, weight=torch.sin, correlation_length=1), "no prior"),
        (lambda: ContinuousHidden(3, 1, roughness=-1), "roughness"),
        (lambda: ContinuousHidden(3, 1, min_nodes=0), "min_nodes"),
        (lambda: ContinuousHidden(3, 1).weight_at([0.5, 2]), r"\[0, 1\]"),
        (lambda: ContinuousMLP(3, 1, [4, 4], depth=3), "width takes one value or 3"),
        (lambda: ContinuousHidden(3, 1).refine(1.5), "factor"),
        (lambda: ContinuousHidden(3, 1).to_finite(), "constant"),
        (lambda: ContinuousHidden(3, 1, weight=torch.sin)(torch.ones(1, 3)), r"\[points, 3\]"),
    ],
)
def test_bad_arguments(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()
