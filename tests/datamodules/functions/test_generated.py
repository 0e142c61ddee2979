import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules import GeneratedOperator
from datamodules.functions.process import GaussianProcess
from zoo.errors import DataError

OPERATORS = ["antiderivative", "derivative", "fourier", "laplace", "spectrum"]


def whole(samples):
    return samples.__getitems__(range(len(samples)))


def small(operator="antiderivative", **kwargs):
    return GeneratedOperator(operator, **{"train_samples": 20, "test_samples": 4} | kwargs)


@pytest.mark.parametrize("operator", OPERATORS)
def test_targets_match_sums_over_the_served_inputs(operator):
    tests = small(operator, resolution=32, refinements=[256]).splits.tests
    x, y, _ = whole(tests["test"])
    fine = whole(tests["test_8192"])[0]
    f, s = fine["values"][:, 0].double().numpy(), fine["points"][0].double().numpy()
    t = x["queries"][0].double().numpy()
    after = np.searchsorted(s, t).clip(max=len(s) - 1)
    fourier = f @ np.exp(-2j * np.pi * np.outer(s, t)) / len(s)
    expected = {
        "antiderivative": [f @ (s[:, None] < t) / len(s)],
        "derivative": [(f[:, after] - f[:, after - 1]) * len(s)],
        "fourier": [fourier.real, fourier.imag],
        "laplace": [f @ np.exp(-np.outer(s, t)) / len(s)],
        "spectrum": [abs(fourier) ** 2],
    }[operator]
    error = np.linalg.norm(np.stack(expected, 1) - y.numpy()) / np.linalg.norm(y)
    assert error < (1e-4 if operator == "derivative" else 1e-5)


@given(st.floats(0.01, 0.05), st.floats(0, 30), st.sampled_from([0, 0.5, 1, 3.7, 10]))
def test_transform_matches_gauss_legendre(length_scale, decay, frequency):
    f = GaussianProcess(2, length_scale, np.random.default_rng(0))
    nodes, weights = map(torch.from_numpy, GAUSS)
    s, p = (nodes + 1) / 2, torch.tensor([decay + 2j * np.pi * frequency], dtype=torch.complex128)
    expected = (f(s) * torch.exp(-p * s) * weights / 2).sum(1, keepdim=True)
    torch.testing.assert_close(f.laplace(p), expected, atol=1e-11, rtol=0)


GAUSS = np.polynomial.legendre.leggauss(300)


def test_covariance_is_squared_exponential_and_not_periodic():
    s = torch.tensor([0, 0.02, 0.05, 0.1, 0.5, 1], dtype=torch.float64)
    draws = GaussianProcess(20_000, 0.05, np.random.default_rng(0))(s)
    expected = torch.exp(-((s[:, None] - s) ** 2) / (2 * 0.05**2))
    # Four standard errors of a variance.
    torch.testing.assert_close(draws.T @ draws / len(draws), expected, atol=0.04, rtol=0)


def test_batch_and_description():
    data = small("fourier", batch_size=5)
    x, y, y_weights = next(iter(data.train_dataloader()))
    assert set(x) == {"values", "points", "queries"}
    assert (x["values"].shape, y.shape) == ((5, 1, 256), (5, 2, 256))
    assert x["values"].dtype == y.dtype == x["points"][0].dtype == torch.float32
    torch.testing.assert_close(y_weights, torch.full((1, 1, 256), 10 / 256))
    assert list(data.test_dataloader()) == ["test", "test_512", "test_1024"]
    assert data.description.sizes == {
        "in_channels": 1,
        "out_channels": 2,
        "domain": ((0, 1),),
        "out_domain": ((0, 10),),
    }


def test_statistics_are_of_the_training_part_and_not_of_the_grid():
    data = small(val_fraction=0.5)
    x, y, _ = whole(data.splits.train)
    arguments = data.description.task_arguments
    assert arguments["input_mean"] == pytest.approx([x["values"].mean().item()], abs=1e-6)
    assert arguments["target_std"] == pytest.approx([y.std(correction=0).item()])
    for name, value in small(val_fraction=0.5, resolution=512).description.task_arguments.items():
        assert value == pytest.approx(arguments[name], abs=1e-4)


def test_seed_alone_fixes_the_test_functions():
    def inputs(split="test", **kwargs):
        splits = small(**kwargs).splits
        return whole(splits.tests.get(split) or splits.train)[0]["values"]

    assert torch.equal(inputs(), inputs(train_samples=7))
    assert not torch.equal(inputs(), inputs(seed=1))
    assert torch.cdist(inputs()[:, 0], inputs("train")[:, 0]).min() > 1


def test_caps():
    splits = small().capped(max_train_samples=9, max_test_samples=2, max_points=32).splits
    assert (len(splits.train), len(splits.val)) == (9, 1)
    assert {name: len(test) for name, test in splits.tests.items()} == dict.fromkeys(
        ["test", "test_64", "test_128"], 2
    )


def test_transforms():
    plain = whole(small().splits.train)[0]["values"]
    data = small(transform=lambda f: torch.cat([f, 2 * f]), train_transform=lambda f: f + 1)
    assert data.description.sizes["in_channels"] == 2
    torch.testing.assert_close(whole(data.splits.train)[0]["values"][:, 1:], 2 * plain)
    torch.testing.assert_close(whole(data.splits.augmented)[0]["values"][:, 1:], 2 * (plain + 1))
    with pytest.raises(DataError, match="same points"):
        small(transform=lambda f: f[:, ::2]).load()


@pytest.mark.parametrize(
    "setting", [{"operator": "hilbert"}, {"length_scale": 0.2}, {"resolution": 0}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(DataError, match=next(iter(setting))):
        GeneratedOperator(**setting)
