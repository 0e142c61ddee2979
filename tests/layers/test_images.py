"""The layers on images, against plain loops, and how a layer is fitted to the training data."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import zoo
from zoo.layers import GaussianBlur, NormalisedGaussian, PatchWhitening, PlanarConv, fit_layers
from zoo.models import BlurredConvNet


def smooth(count=30):
    return torch.randn(count, 2, 6, 7).double().cumsum(2).cumsum(3)


def whitening(x, **options):
    return fit_layers(PatchWhitening(x.shape[1], **options).to(x.dtype), x)


def test_whitened_training_patches_have_the_covariance_of_a_projection():
    x = smooth()
    patches = whitening(x, regularisation=1e-9)(x).movedim(1, -1).flatten(0, 2)
    centring = torch.eye(9).double() - 1 / 9
    found = patches.T @ patches / len(patches)
    torch.testing.assert_close(found, torch.block_diag(centring, centring), atol=1e-6, rtol=0)


@settings(max_examples=10)
@given(st.lists(st.floats(-8, 8), min_size=2, max_size=2), st.floats(-100, 100))
def test_whitening_does_not_depend_on_any_channels_unit(exponents, offset):
    x = smooth()
    other = (x + offset) * 10 ** torch.tensor(exponents).double().view(2, 1, 1)
    torch.testing.assert_close(whitening(other)(other), whitening(x)(x))


def test_a_flat_channel_and_a_blank_image_give_zeros():
    x = smooth().float()
    x[:, 1], x[0] = 0.1, 0.7
    found = whitening(x)(x)
    assert not found[0].any()
    assert found[:, 9:].abs().max() < 1e-6 < found[1:, :9].std()


def test_the_blur_is_a_normalised_gaussian_around_each_cells_centre():
    x = torch.randn(2, 3, 2, 5, 7).double()
    found = GaussianBlur((2, 3), std=0.6)(x)
    for i, j in itertools.product(range(2), range(3)):
        rows, columns = (torch.arange(5) + 0.5) / 2.5, (torch.arange(7) + 0.5) * 3 / 7
        weights = (-((rows[:, None] - i - 0.5) ** 2 + (columns - j - 0.5) ** 2) / 0.72).exp()
        expected = (x * weights).sum((3, 4)) / weights.sum()
        torch.testing.assert_close(found[..., i, j], expected, atol=1e-6, rtol=0)


def test_a_planar_convolution_treats_each_plane_apart():
    layer, x = PlanarConv(3, 4, 3, dilation=2), torch.randn(2, 3, 2, 5, 6)
    filters = layer.weight.view(4, 1, 3, 3, 3).movedim(-1, 1)
    expected = F.conv3d(x, filters, padding=(0, 2, 2), dilation=2)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
def test_the_activations_loops_give_its_formula_and_two_derivatives(dtype, tolerance):
    def formula(z):
        r = (z.square().mean(1, keepdim=True) + 1e-12).sqrt()
        return r * ((2 * z / r).sin() + (2 * z / r).cos())

    def derivatives(function, z):
        y = function(z := z.clone().requires_grad_())
        (first,) = torch.autograd.grad(y, z, blend.to(y), retain_graph=True)
        (again,) = torch.autograd.grad(y, z, blend.to(y), create_graph=True)
        return y, first, torch.autograd.grad(again[1:], z, blend[1:].to(y))[0][1:]

    z, blend = torch.randn(2, 3, 37, 2, 3).to(dtype)
    z[0], z[1, 0] = 0, 50  # a flat patch, and a channel whose angle is several turns
    layer = NormalisedGaussian(4.0)
    for found, expected in zip(
        derivatives(layer, z), derivatives(formula, z.double()), strict=True
    ):
        assert (found - expected).norm() < tolerance * expected.norm()
    assert layer(torch.full_like(z, math.nan).requires_grad_()).isnan().all()


def test_the_model_gives_an_image_and_its_mirror_image_one_output():
    x = smooth().float()
    model = fit_layers(BlurredConvNet((2, 6, 7), 3, width=8, cells=(4, 2), normalise=False), x)
    assert model.training
    both = (model(x) + model(x.flip(-1))) / 2
    torch.testing.assert_close(model.eval()(x.flip(-1)), both)


def test_a_layer_refuses_until_it_is_fitted_or_loaded_and_is_fitted_once():
    x, layer = smooth(), PatchWhitening(2).double()
    with pytest.raises(RuntimeError, match="fit_layers"):
        layer(x)
    with pytest.raises(ValueError, match="finite pixels"):
        fit_layers(layer, x * math.nan)
    layer.load_state_dict(whitening(x).state_dict())
    assert torch.equal(fit_layers(layer, torch.randn_like(x))(x), whitening(x)(x))


def test_for_other_input_channels_fine_tuning_fits_the_whitening_anew(tmp_path):
    x, file = smooth().float(), tmp_path / "model.safetensors"
    zoo.save(source := fit_layers(BlurredConvNet((2, 6, 7), 3, width=8), x), file)
    same = zoo.create_model(file, pretrained=True, out_features=4)
    assert torch.equal(fit_layers(same, x.flip(1)).whitening.filters, source.whitening.filters)
    grey = zoo.create_model(file, pretrained=True, input_shape=(1, 6, 7))
    assert not grey.whitening.is_fitted
    assert fit_layers(grey, x[:, :1])(x[:, :1]).isfinite().all()


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: PatchWhitening(3, size=1), "at least 3"),
        (lambda: PatchWhitening(3, regularisation=0), "regularisation"),
        (lambda: fit_layers(PatchWhitening(3), smooth()), r"takes \[samples, 3"),
        (lambda: PlanarConv(3, 4, size=2), "odd"),
        (lambda: GaussianBlur(0), "cells"),
        (lambda: NormalisedGaussian(math.nan), "gamma"),
        (lambda: BlurredConvNet((3, 8, 8), 2, gamma=(1, 2, 3)), "each of 2 stages"),
    ],
)
def test_bad_arguments(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()
