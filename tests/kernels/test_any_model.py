"""Refusals, Monte Carlo, a user's own rule, gradients, and the sign-unit machine."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import zoo
from zoo.kernels.program import duals
from zoo.kernels.program.quadrature import ByQuadrature


def mlp(*middle, width=32):
    return nn.Sequential(nn.Linear(4, width), *(middle or [nn.ReLU()]), nn.Linear(width, 2))


def test_resnet18_is_refused_at_its_first_batch_norm_and_works_by_monte_carlo():
    from torchvision.models import resnet18

    with pytest.raises(zoo.NoTwinError, match=r"'bn1' \(BatchNorm2d\).*depends on its batch"):
        zoo.infinite_width(resnet18())
    kernel = zoo.infinite_width(resnet18(num_classes=10), method="auto", samples=2)
    assert "'bn1'" in kernel.reason
    x = torch.randn(4, 3, 8, 8)
    z = zoo.KernelFeatures(kernel, n_components=1024).fit(x).transform(x)
    assert z.shape == (4, 1024)  # from two passes
    assert torch.linalg.eigvalsh(z @ z.T)[0] > 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: mlp(nn.Linear(32, 2), nn.Tanh(), nn.Linear(2, 32)), "'1'.*bottleneck"),
        (lambda: nn.Sequential(nn.Conv1d(2, 8, 1), nn.Conv1d(8, 8, 1, groups=8)), "'1'.*groups"),
        (lambda: nn.Sequential(nn.Conv1d(2, 8, 1), nn.GroupNorm(8, 8)), "'1'.*too few channels"),
        (lambda: nn.Sequential(nn.Conv1d(2, 8, 1), nn.MaxPool1d(2)), r"'1' \(MaxPool1d\).*maximum"),
        (lambda: mlp(nn.PReLU()), "PReLU"),
        (lambda: mlp(nn.LayerNorm(32), nn.Dropout(), nn.ReLU()), "ReLU"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), "normalises its outputs"),
        (lambda: nn.Sequential(nn.Dropout(), mlp()), "random"),
        (lambda: nn.LSTM(4, 8), "gates"),
        (lambda: nn.TransformerEncoderLayer(4, 1), "SelfAttention"),
        (lambda: nn.Embedding(4, 8, max_norm=1), "max_norm"),
    ],
)
def test_what_has_no_exact_rule_is_refused_with_the_reason(model, message):
    with pytest.raises(zoo.NoTwinError, match=message):
        zoo.infinite_width(model())(torch.randn(3, 4))


def test_a_narrow_layer_may_be_declared_wide():
    narrow, wide = (mlp(nn.Linear(32, n), nn.Tanh(), nn.Linear(n, 32)) for n in (2, 64))
    x, options = torch.randn(3, 4), ("ntk", 1.0, 0.1)
    expected = zoo.infinite_width(wide, *options)(x)
    torch.testing.assert_close(zoo.infinite_width(narrow, *options, assume_wide=True)(x), expected)


def test_monte_carlo_covers_the_exact_twin_and_repeats_its_networks():
    def build():
        model = mlp(width=256)
        for layer in model[::2]:  # an initialisation that reset_parameters would lose
            nn.init.kaiming_normal_(layer.weight)
            nn.init.normal_(layer.bias, std=0.2)
        return model

    x, state = torch.randn(4, 4), torch.get_rng_state()
    kernel = zoo.infinite_width(build, method="monte_carlo", samples=60)
    estimates = kernel(x)
    assert torch.equal(torch.get_rng_state(), state)
    exact = zoo.infinite_width(build(), w_std=2**0.5, b_std=0.2)(x)
    for estimate, error, truth in zip(estimates, estimates.stderr, exact, strict=True):
        assert 0.3 < ((estimate - truth) / error).abs().max() < 4
    torch.testing.assert_close(kernel(x[:1], x).ntk, estimates.ntk[:1])
    gp = zoo.KernelRegressor(kernel, ridge=0).fit(x, x[:, 0])
    torch.testing.assert_close(gp.predict(x, return_std=True)[0], x[:, 0], rtol=0, atol=1e-3)


def test_monte_carlo_needs_new_weights_at_each_call():
    model = mlp()
    with pytest.raises(ValueError, match="new weights"):
        zoo.infinite_width(lambda: model, method="monte_carlo")(torch.randn(2, 4))


class Projection(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(outputs, inputs) / inputs**0.5)

    def forward(self, x):
        return torch.sin(x @ self.matrix.T)


@zoo.kernel_rule(Projection)
def projection_rule(call, x):
    matrix = call.target.matrix
    return call.linear(x, matrix, variance=1 / matrix.shape[1]).activated(torch.sin)


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


def test_a_users_rule_gives_the_twin_of_the_same_stock_layers():
    x, readout = torch.randn(3, 4).double(), nn.Linear(32, 1)
    ours = zoo.infinite_width(nn.Sequential(Projection(4, 32), readout), w_std=1.2)
    stock = nn.Sequential(nn.Linear(4, 32, bias=False), Sine(), readout)
    torch.testing.assert_close(
        ours(x), zoo.infinite_width(stock, w_std=1.2)(x), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(
    ("function", "dual"),
    [
        (torch.relu, duals.relu),
        (lambda u: F.leaky_relu(u, -0.3), duals.LeakyReLU(-0.3)),
        (torch.abs, duals.absolute),
        (torch.sign, duals.sign),
        (torch.erf, duals.erf),
        (torch.sin, duals.sine),
        (torch.sigmoid, duals.sigmoid),
        (F.gelu, duals.gelu),
    ],
)
def test_closed_forms_equal_quadrature(function, dual):
    variances = torch.tensor([0, 1e-3, 0.5, 2]).double()
    left, right, cosine = torch.cartesian_prod(
        variances, variances, variances.new_tensor([-1, -0.4, 0, 0.999, 1])
    ).T
    k = cosine * (left * right).sqrt()
    with torch.inference_mode():
        integrals = ByQuadrature(function)(k, left, right)
    torch.testing.assert_close(dual(k, left, right), integrals, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("function", [F.silu, F.relu6, F.hardtanh, lambda u: (u + 0.3).relu()])
def test_quadrature_equals_a_fine_grid_wherever_the_kinks_are(function):
    z = torch.linspace(-7, 7, 1401).double()
    density = (-z * z / 2).softmax(0)
    for s1, s2, cosine in ((1, 1, 0.3), (0.5, 2, -0.7), (5, 3, 0.95)):
        u, v = s1 * z[:, None], s2 * (cosine * z[:, None] + (1 - cosine**2) ** 0.5 * z)
        expected = density @ (function(u) * function(v)) @ density
        value, _ = ByQuadrature(function)(*z.new_tensor([[cosine * s1 * s2], [s1**2], [s2**2]]))
        assert abs(value - expected) < 2e-5 * s1 * s2


def test_quadrature_takes_more_nodes_for_a_large_variance_or_refuses():
    variances = torch.tensor([1.0, 400.0]).double()
    slopes = ByQuadrature(F.hardtanh)(variances, variances, variances)[1]
    torch.testing.assert_close(slopes, (2 * variances).rsqrt().erf(), rtol=2e-3, atol=0)
    with pytest.raises(zoo.NoTwinError, match="Standardise the inputs"):
        ByQuadrature(torch.cos)(*[1e6 * variances] * 3)


@pytest.mark.parametrize("middle", [nn.ReLU(), nn.Tanh(), nn.GELU(), nn.SiLU(), nn.LeakyReLU()])
def test_kernels_are_differentiable_in_the_inputs_and_the_prior(middle):
    def kernels(x, w_std, b_std):
        return tuple(zoo.infinite_width(mlp(middle), "ntk", w_std, b_std)(x))

    x, w_std, b_std = torch.randn(2, 4).double(), *torch.tensor([1.2, 0.3]).double()
    inputs = [part.clone().requires_grad_() for part in (x, w_std, b_std)]
    assert torch.autograd.gradcheck(kernels, inputs, atol=1e-4, fast_mode=True)


@pytest.mark.parametrize("middle", [nn.ReLU(), nn.Tanh(), nn.ELU(), nn.ReLU6(), nn.GroupNorm(1, 8)])
@pytest.mark.parametrize("b_std", [0.0, 0.1])
def test_gradients_are_finite_at_equal_and_zero_inputs(middle, b_std):
    layers = nn.Conv2d(1, 8, 2), middle, nn.Conv2d(8, 8, 1), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1))
    x = torch.randn(1, 1, 3, 2).repeat(3, 1, 1, 1) * torch.tensor([1, 1, 0]).view(3, 1, 1, 1)
    inputs = [part.requires_grad_() for part in (x, torch.tensor(1.0), torch.tensor(b_std))]
    k = zoo.infinite_width(model, "ntk", *inputs[1:])(x, x.detach())
    gradients = torch.autograd.grad(k.nngp.sum() + k.ntk.sum(), inputs)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert gradients[0][0].abs().sum() > 0


def test_wrappers_precisions_and_copies_give_the_same_kernel():
    model, x = mlp(nn.ReLU(inplace=True), nn.Dropout()).eval(), torch.randint(-3, 4, (3, 4))
    kernel = zoo.infinite_width(model)
    expected = kernel(x.float())
    others = (
        zoo.infinite_width(torch.compile(model, backend="eager")),
        pickle.loads(pickle.dumps(kernel)),
    )
    for other in (*others, copy.deepcopy(kernel)):
        torch.testing.assert_close(other(x), expected)
    torch.testing.assert_close(kernel(x.half()).ntk, expected.ntk.half())
    with pytest.raises(ValueError, match=r"shape \[0, 4\]"):
        kernel(x[:0])
    with pytest.raises(ValueError, match="move one"):
        kernel(x, x.to("meta"))


def test_the_sign_kernel_is_the_mean_over_random_sign_units():
    x = F.normalize(torch.randn(4, 3).double()) * torch.rand(4, 1) * 2
    directions, offsets = F.normalize(torch.randn(200_000, 3).double()), torch.rand(200_000) * 4 - 2
    units = (x @ directions.T + offsets).sign()
    torch.testing.assert_close(
        zoo.SignKernel(2)(x).nngp, units @ units.T / 200_000, rtol=0, atol=0.01
    )
    with pytest.raises(ValueError, match="raise delta"):
        zoo.SignKernel(0.01)(x)


def test_the_sign_machine_interpolates_linearly_in_one_dimension():
    x, y = torch.tensor([[-1.0], [0.0], [1.0]]), torch.tensor([103.0, 101.0, 102.0])
    gp = zoo.KernelRegressor(zoo.SignKernel(3), ridge=0, fit_intercept=True).fit(x, y)
    predicted = gp.predict(torch.tensor([[-0.5], [0.25], [2.5]]))
    torch.testing.assert_close(predicted, torch.tensor([102.0, 101.25, 102.0]))
