"""The models of the corpus train, and get the twins that the manual says."""

import copy
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

import zoo
from tests.kernels.corpus import CORPUS, convnets
from tests.kernels.wide_copies import assert_new_networks_agree
from zoo.data import batches
from zoo.kernels.feature_error import centred_error
from zoo.kernels.inspecting import random_state

LAST_LAYERS = {
    "ConvNeXt": "classifier.2",
    "SIREN": "net.3",
    "Fourier features": "mlp.4",
    "DeepONet": "branch.linears.1",
    "GraphSAGE": "lin",
}
"""Of the exact models."""


def samples(name, count=3):
    x = CORPUS[name].inputs(count)
    return batches.map_tensors(lambda t: t.double() if t.is_floating_point() else t, x)


def with_one_buffer(name, width):
    """A twin is conditional on the model's fixed random buffers, so new networks share them."""
    first = CORPUS[name].build(width)

    def build():
        model = CORPUS[name].build(width)
        if name == "Fourier features":
            model.B = copy.deepcopy(first.B)
        return model

    return build


@pytest.mark.parametrize("name", CORPUS)
def test_every_trained_weight_has_a_gradient(name):
    build, inputs, _ = CORPUS[name]
    model = build(16)
    batches.call(model, inputs(4)).square().sum().backward()
    assert all(w.grad.isfinite().all() for w in model.parameters() if w.requires_grad)


def test_the_manual_lists_the_method_of_each_model():
    manual = (Path(__file__).parents[2] / "docs/rules.md").read_text()
    rows = re.findall(r"^\| (.+?) \| `(exact|monte_carlo)` \|", manual, re.MULTILINE)
    listed = {name: method for names, method in rows for name in names.split(", ")}
    assert listed == {name: entry.method for name, entry in CORPUS.items()}
    assert LAST_LAYERS.keys() == {name for name in listed if listed[name] == "exact"}


@pytest.mark.parametrize("name", sorted(CORPUS.keys() - LAST_LAYERS.keys()))
def test_the_others_are_refused_by_the_name_of_a_layer(name):
    with pytest.raises(zoo.NoTwinError, match=r"No twin for the (layer '|call of )"):
        zoo.infinite_width(CORPUS[name].build(32))(CORPUS[name].inputs(2))


@pytest.mark.parametrize("name", LAST_LAYERS)
def test_an_exact_twin_is_the_mean_of_new_networks(name):
    build = with_one_buffer(name, 48 if name == "ConvNeXt" else 256 if name == "SIREN" else 96)
    assert_new_networks_agree(build, samples(name), LAST_LAYERS[name], copies=24)


def test_so_is_that_of_a_convnext_whose_blocks_count():
    build = partial(convnets.ConvNeXt, 48, layer_scale=30.0)
    assert_new_networks_agree(build, samples("ConvNeXt")[..., :8, :8], "classifier.2", copies=24)


@pytest.mark.parametrize("name", LAST_LAYERS)
def test_in_training_mode_it_has_features_and_nothing_is_changed(name):
    model, x = CORPUS[name].build(32), samples(name)
    before, chance = copy.deepcopy(model.state_dict()), random_state()
    kernel = zoo.infinite_width(model)
    exact = kernel(x, batches.map_tensors(torch.clone, x))
    if name == "GraphSAGE":  # its dropout comes before a pooling and an activation
        kernel = zoo.infinite_width(copy.deepcopy(model).eval())
        exact = kernel(x)
    for kind, gram in kernel.features(("nngp", "ntk"), 512).fit(x).gram(x).items():
        assert centred_error(gram, getattr(exact, kind)) < 0.02
    assert random_state() == chance
    assert all(layer.training for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_torchvisions_own_convnext_has_the_twin_of_the_corpuss():
    theirs = ConvNeXt([CNBlockConfig(32, 64, 1), CNBlockConfig(64, None, 1)], 0.1, num_classes=3)
    kernel, x = zoo.infinite_width(theirs), samples("ConvNeXt")
    assert kernel.notes == ["Stochastic depth is off in the twin."]
    torch.testing.assert_close(kernel(x), zoo.infinite_width(convnets.ConvNeXt(32).eval())(x))


def test_a_convnext_is_fused():
    model, x = convnets.ConvNeXt(32, layer_scale=1.0), samples("ConvNeXt")
    fused = zoo.infinite_width(model, backend="fused")(x.float())
    for ours, plain in zip(fused, zoo.infinite_width(model)(x), strict=True):
        assert (ours - plain).abs().max() < 1e-4 * plain.max()
