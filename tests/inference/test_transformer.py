"""`zoo.KernelFeatures`, and what the features back end does with awkward input."""

import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from torch import nn

import zoo
from tests.kernels.test_contract import NTK, W
from tests.kernels.test_features import HELD_OUT, KINDS, Residual, conv, errors, pooled
from zoo.kernels.backends.features import program
from zoo.kernels.backends.features.blocks import Features
from zoo.kernels.feature_error import centred_error, measured_error


def twin(name, **options):
    build, draw = HELD_OUT[name]
    return zoo.infinite_width(build(), backend="plain", **NTK | options), draw


@pytest.fixture(scope="module")
def convnet():
    return twin("two convolutions with pooling")


def test_it_is_a_scikit_learn_transformer():
    kernel, draw = twin("MLP")
    x, new = draw(200).numpy(), draw(50).numpy()
    pipeline = make_pipeline(zoo.KernelFeatures(kernel, n_components=64), Ridge(1e-3))
    with pytest.raises(NotFittedError):
        pipeline[0].transform(x)
    fitted = clone(pipeline).fit(x, np.sin(x[:, 0]))
    assert fitted.score(new, np.sin(new[:, 0])) > 0.95
    assert np.array_equal(pickle.loads(pickle.dumps(fitted)).predict(new), fitted.predict(new))
    assert fitted[0].transform(new).shape == (50, fitted[0].n_components_) == (50, 65)
    with pytest.raises(ValueError, match="kind has changed"):
        fitted[0].set_params(kind="nngp").transform(new)


def test_frames_keep_their_columns_and_gradients_are_refused():
    kernel, draw = twin("MLP")
    frame = pd.DataFrame(draw(20).numpy(), columns=list("abc"))
    features = zoo.KernelFeatures(kernel, n_components=8).set_output(transform="pandas")
    assert features.fit_transform(frame).columns[0] == "kernelfeatures0"
    with pytest.raises(ValueError, match="another order"):
        features.transform(frame[list("cba")])
    with pytest.raises(ValueError, match="Gradients cannot pass"):
        features.transform(draw(2).requires_grad_())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": "both"}, "kind must be"), ({"n_components": 0}, "positive integer")],
)
def test_bad_options_are_named(convnet, options, message):
    kernel, draw = convnet
    with pytest.raises(ValueError, match=message):
        zoo.KernelFeatures(kernel, **options).fit(draw(3))


def test_a_rank_beyond_memory_is_refused_with_its_size(convnet, monkeypatch):
    kernel, draw = convnet
    monkeypatch.setattr(program, "_Run", None)  # no work is done
    with pytest.raises(MemoryError, match=r"rank 1,000,000 needs [\d,.]+ GB.*Lower n_components"):
        zoo.KernelFeatures(kernel, n_components=10**6).fit(draw(1).expand(10**5, -1, -1, -1))


def test_a_large_rank_takes_little_memory_on_few_samples(convnet):
    kernel, draw = convnet
    assert zoo.KernelFeatures(kernel, n_components=10**6).fit(draw(3)).n_components_ == 3 * 4 + 1


@pytest.mark.parametrize("b_std", [0.0, 0.3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_blank_and_duplicate_images_have_the_right_features(b_std, dtype):
    kernel, draw = twin("two convolutions with pooling", b_std=b_std)
    x = draw(3).to(dtype)
    x = torch.cat([x, x, 0 * x])
    assert errors(kernel, kernel.features(KINDS, 1024).fit(x), x).max() < 2e-3
    only_blank = kernel.features(KINDS, 64).fit(0 * x)
    assert errors(kernel, only_blank, 0 * x).max() < 2e-3
    assert all(z.isfinite().all() for z in only_blank(x).values())


@settings(max_examples=5)
@given(st.integers(-20, 20))
def test_the_units_of_the_data_do_not_matter(power):
    torch.manual_seed(0)
    kernel, draw = twin("two convolutions with pooling", b_std=0.0)
    x, unit = draw(20).float(), 8.0**power
    plain, scaled = (kernel.features(["ntk"], 32).fit(s).gram(s)["ntk"] for s in (x, unit * x))
    assert centred_error(scaled / unit**2, plain) < 2e-3


def test_a_faint_signal_is_kept():
    """Each stock layer shrinks the differences between samples, and adds a bias that all share."""
    hidden = (layer for _ in range(7) for layer in (conv(), nn.ReLU()))
    kernel = zoo.infinite_width(nn.Sequential(conv(1, padding=0), *hidden, *pooled()), "standard")
    x = torch.randn(4, 1, 4, 4)
    assert errors(kernel, kernel.features(["nngp"], 1024).fit(x), x.double()) < 5e-3


def test_the_seed_alone_decides_the_features(convnet, monkeypatch):
    kernel, draw = convnet
    x, state = draw(40), torch.get_rng_state()
    first, other = (zoo.KernelFeatures(kernel, "ntk", 32, random_state=s).fit(x) for s in (0, 1))
    z = first.transform(x)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.allclose(other.transform(x), z)
    torch.testing.assert_close(torch.cat([first.transform(part) for part in x.split(7)]), z)
    monkeypatch.setitem(program._BATCH_NUMBERS, "cpu", 2**11)
    torch.testing.assert_close(clone(first).fit_transform(x), z)


@pytest.mark.parametrize("name", ["strides, norms and an MLP head", "residual stream", "flatten"])
def test_each_kind_is_restored_from_its_own_state(name):
    kernel, draw = twin(name)
    x = draw(40)
    both = kernel.features(KINDS, 32).fit(x)
    for kind, expected in both(x).items():
        state = safetensors.torch.load(safetensors.torch.save(both.state(kind)))
        assert len(state) < len(both.state())
        torch.testing.assert_close(kernel.features([kind], 32).load(state)(x), {kind: expected})
        assert expected.shape[1] <= both.cost(x).width


def test_the_nngp_alone_computes_nothing_of_the_ntk(convnet, monkeypatch):
    kernel, draw = convnet
    monkeypatch.delattr(Features, "ntk_beside_nngp")
    assert not any("ntk" in name for name in kernel.features(["nngp"], 32).fit(draw(9)).state())


def test_half_of_the_columns_are_the_features_of_half_of_the_landmarks():
    """On those landmarks, Nystrom's method is exact."""
    kernel, draw = twin("MLP")
    x = draw(32)
    features = kernel.features(["ntk"], 32).fit(x)
    z = features(x)["ntk"][:, features.half("ntk")]
    is_exact = ((z @ z.T - kernel(x).ntk).abs() < 1e-6).all(1)
    assert (z.shape[1], is_exact.sum()) == (17, 16)


def test_a_deep_residual_stream_does_not_widen():
    def work(depth):
        blocks = (Residual(nn.ReLU(), conv()) for _ in range(depth))
        kernel = zoo.infinite_width(nn.Sequential(conv(1), *blocks, *pooled()), **NTK)
        return kernel.features(KINDS, 1024).cost(torch.zeros(1, 1, 8, 8)).work

    assert work(12) < 2.5 * work(6)


def test_the_stated_error_is_that_of_the_centred_gram_matrix(convnet):
    kernel, draw = convnet
    features, new = zoo.KernelFeatures(kernel, n_components=16).fit(draw(40)), draw(10)
    z, k, h = features.transform(new), kernel(new).ntk, torch.eye(10).double() - 1 / 10
    expected = (h @ (z @ z.T - k) @ h).norm() / (h @ k @ h).norm()
    assert features.error(new) == pytest.approx(float(expected))


def test_samples_whose_exact_entries_cost_too_much_are_cut_down(convnet):
    kernel, x = convnet[0], torch.randn(16, 1, 16, 16)
    features = kernel.features(KINDS, 64).fit(x[:8])
    found = measured_error(kernel, features, x[8:], work=10**6)
    assert (found.samples, found.is_cut) == (8, True)
    expected = errors(kernel, features, x[8:, :, 6:10, 6:10])
    torch.testing.assert_close(torch.tensor([*found.errors.values()]), expected)


def test_a_vocabulary_beyond_the_rank_keeps_its_frequent_tokens():
    class Bag(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).relu().mean(1))

    kernel, x = (
        zoo.infinite_width(Bag(nn.Embedding(5000, W), nn.Linear(W, 1))),
        torch.randint(9, (8, 3)),
    )
    assert errors(kernel, kernel.features(KINDS, 32).fit(500 * x), 500 * x).max() < 2e-3


def test_the_sign_kernel_has_features():
    x, new, kernel = torch.randn(300, 2), torch.randn(20, 2), zoo.SignKernel(9)
    low, high = (zoo.KernelFeatures(kernel, n_components=n).fit(x).error(new) for n in (8, 128))
    assert high < low / 3
