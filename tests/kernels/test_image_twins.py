"""The twins of the image layers, and of the normalised Gaussian activation."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import zoo
from tests.kernels.wide_copies import assert_wide_copies_converge
from zoo.layers import (
    GaussianBlur,
    Mirror,
    MirrorMean,
    NormalisedGaussian,
    PatchWhitening,
    PlanarConv,
    fit_layers,
)
from zoo.models import BlurredConvNet, ConvNet
from zoo.recipes import load_recipe

W = 128


def images():
    return torch.randn(3, 2, 4, 5).double() + torch.randn(2, 4, 5)


def blurred(x, **options):
    options = {"width": W, "growth": 1, "cells": (3, 2)} | options
    return fit_layers(BlurredConvNet(x.shape[1:], 1, **options), x).eval()


def between(*layers, cells=20):
    return lambda x: nn.Sequential(
        PlanarConv(2, W), *layers, nn.Flatten(), nn.Linear(cells * W, 1)
    ).eval()


CASES = {
    "activation": between(NormalisedGaussian(2.5)),
    "activation with a large eps": between(NormalisedGaussian(1.5, eps=2.0)),
    "activation, then a norm": between(NormalisedGaussian(), nn.GroupNorm(1, W, affine=False)),
    "blur": between(nn.ReLU(), GaussianBlur((2, 3), 0.4), nn.Identity(), cells=6),
    "dilated convolution": between(nn.ReLU(), PlanarConv(W, W, 3, dilation=2), nn.ReLU()),
    "mirror after weights": between(Mirror(), PlanarConv(W, W), nn.ReLU(), MirrorMean()),
    "the model": blurred,
    "the model in training": lambda x: blurred(x, gamma=(1, 3), blur=(0.5, 0.3)).train(),
    "the model with ReLU": lambda x: blurred(x, activation="relu"),
}


@pytest.mark.parametrize("name", CASES)
def test_both_kernels_are_the_limit_of_wide_networks(name):
    x = images()
    assert_wide_copies_converge(CASES[name](x), x, {"parameterization": "ntk"}, copies=12)


def test_the_mirror_gives_the_mean_over_four_pairs_at_any_width():
    x = images()
    model = blurred(x, normalise=False)
    single = BlurredConvNet(x.shape[1:], 1, width=8, cells=(3, 2), mirror=False, normalise=False)
    single.whitening = model.whitening
    sides = itertools.product([x, x.flip(-1)], repeat=2)
    expected = sum(torch.stack(zoo.infinite_width(single)(a, b)) for a, b in sides) / 4
    torch.testing.assert_close(torch.stack(zoo.infinite_width(model)(x)), expected)


def test_a_blank_image_has_finite_kernels_near_zero():
    x = images()
    x[0] = 0.3
    for k in zoo.infinite_width(blurred(x))(x):
        assert k[0].abs().max() < 1e-2 * k[1:, 1:].min()


def shankar(x, y, stages=3):
    """Their layers on K[i, j, k, l]: a sum over 3x3 shifts, the Gaussian dual, and 2x2 pooling."""
    pairs = (x, x), (y, y), (x, y)
    ks = [torch.einsum("cij,ckl->ijkl", a, b) for a, b in pairs]
    for stage, layer in itertools.product(range(stages), range(3)):
        n = len(ks[0])
        if stage and not layer:
            n //= 2
            ks = [k.reshape(*[n, 2] * 4).mean((1, 3, 5, 7)) for k in ks]
        shifts = [(slice(i, i + n), slice(j, j + n)) for i in range(3) for j in range(3)]
        ks = [sum(F.pad(k, [1] * 8)[shift * 2] for shift in shifts) for k in ks]
        a, b = (torch.einsum("ijij->ij", k).sqrt() for k in ks[:2])
        norms = [u[:, :, None, None] * v for u, v in ((a, a), (b, b), (a, b))]
        ks = [s * (k / s - 1).exp() for k, s in zip(ks, norms, strict=True)]
    return ks[2].mean()


def test_myrtle_10_is_the_gaussian_kernel_of_shankar_et_al():
    options = dict(load_recipe("cifar10/myrtle-10").config["model"])
    del options["class_path"]
    x = torch.randn(2, 3, 8, 8).double()
    found = zoo.infinite_width(ConvNet((3, 8, 8), 10, **options))(x).nngp
    expected = torch.stack([shankar(a, b) for a in x for b in x]).view(2, 2)
    # They sum over the 3 channels and each filter's 9 taps, where we take means. w_std^2 is 2.
    torch.testing.assert_close(found * 3 * 9**9 / 2**10, expected)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([nn.Conv2d(2, W, 1), NormalisedGaussian()], "not Gaussian, and may have few"),
        ([PlanarConv(2, W), nn.ReLU(), NormalisedGaussian()], "must be Gaussian"),
        ([PlanarConv(2, W), nn.GroupNorm(1, W), NormalisedGaussian()], "trained gain"),
        ([PlanarConv(2, W), NormalisedGaussian(), nn.ReLU()], "is not Gaussian"),
        ([PlanarConv(2, W), nn.RMSNorm(5)], "along an axis of positions"),
        ([PlanarConv(2, W), PatchWhitening(W)], "before the first weights"),
    ],
)
def test_what_has_no_rule_is_refused(layers, cause):
    with pytest.raises(zoo.NoTwinError, match=cause):
        zoo.infinite_width(nn.Sequential(*layers, nn.Flatten(), nn.Linear(20 * W, 1)))(images())


def test_a_saved_twin_keeps_its_whitening(tmp_path):
    x = images().float()
    twin = zoo.KernelRegressor(zoo.infinite_width(blurred(x, width=8)), noise=1e-3)
    zoo.save(twin.fit(x, torch.randn(3)), file := tmp_path / "twin.safetensors")
    torch.testing.assert_close(zoo.load(file).predict(x.flip(1)), twin.predict(x.flip(1)))
