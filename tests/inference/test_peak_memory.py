"""Large calls hold about what they have checked, and their tiles do not change their results."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score
from torch import nn

import zoo
from zoo.inference import posterior, variance
from zoo.kernels.finite import empirical, gradients
from zoo.kernels.gram import tiling
from zoo.runtime import memory


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, outputs))


def peak_of(call):
    """The most that torch has allocated at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def calls():
    x, new = torch.randn(40, 3), torch.randn(500, 3)
    kernel = zoo.infinite_width(zoo.models.MLP(3, 1, depth=1))
    gp, gram = zoo.KernelRegressor(kernel).fit(x, x), kernel(new).nngp
    gp.calibration()
    dynamics = zoo.TrainingDynamics(kernel).fit(x, x)
    sampled = zoo.infinite_width(mlp, method="monte_carlo", samples=3)
    return {
        "covariance": lambda: gp.predict(new, return_cov=True),
        "dynamics": lambda: dynamics.predict(new, range(4), 0.1, flow=True, return_cov=True),
        "Monte Carlo": lambda: sampled(new),
        "finite NTK": lambda: zoo.empirical_ntk(mlp(), new),
        "likelihood": lambda: zoo.log_marginal_likelihood(gram, new, 0.1),
        "leave-one-out": lambda: zoo.KernelRegressor(kernel).fit(new, new),
        "precomputed": lambda: zoo.KernelRegressor("precomputed", ridge=0.1).fit(gram, new),
    }


def test_a_call_is_refused_with_two_thirds_of_its_peak_and_runs_with_twice(monkeypatch):
    for module in tiling, variance:
        monkeypatch.setattr(module, "_TILE_ENTRIES", 2**14)
    monkeypatch.setattr(empirical, "_TILE", 128)
    for name, call in calls().items():
        monkeypatch.setattr(memory, "free_bytes", lambda _: 10**10)
        peak = peak_of(call)
        monkeypatch.setattr(memory, "free_bytes", lambda _, peak=peak: 2 * peak)
        call()
        monkeypatch.setattr(memory, "free_bytes", lambda _, peak=peak: peak / 1.5)
        with pytest.raises(MemoryError, match="of memory is free"):  # noqa: PT012
            call()
            pytest.fail(name)


def test_a_kernel_whose_graph_outgrows_memory_is_refused(monkeypatch):
    monkeypatch.setattr(tiling, "_TILE_ENTRIES", 4)
    held = iter(range(10**9, 10**12, 10**9))
    monkeypatch.setattr(memory, "held_bytes", lambda _: next(held))
    monkeypatch.setattr(memory, "free_bytes", lambda _: 10**10)
    kernel, x = zoo.infinite_width(zoo.models.MLP(3, 1, depth=1)), torch.randn(16, 3)
    kernel(x)
    with pytest.raises(MemoryError, match=r"with gradients.*no_grad"):
        kernel(x.requires_grad_())


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 40))
def test_a_covariance_by_tiles_is_the_formula(rows, outputs, entries):
    weights, halves, root = torch.randn(3, 4, rows).double()
    offsets, (amplitude, noise) = torch.randn(rows).double(), torch.rand(2, outputs).double()
    prior, half = root.T @ root, weights.T @ halves + offsets
    rest = prior - half - half.T
    rest.diagonal().clamp_(min=0)
    out = torch.empty(rows, rows, outputs).double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variance, "_TILE_ENTRIES", entries)
        explained = variance.Explained(weights, halves, offsets)
        variance.write_covariance(out, prior, explained, amplitude, noise)
    truth = rest[..., None] * amplitude + torch.eye(rows)[..., None] * noise
    torch.testing.assert_close(out, truth)
    assert torch.equal(out, out.transpose(0, 1))


@pytest.mark.parametrize("kind", ["ntk", "nngp"])
def test_a_covariance_and_its_gradient_do_not_depend_on_the_parts(kind, monkeypatch):
    x, new = torch.randn(2, 20, 3).double()
    gp = zoo.KernelRegressor(zoo.infinite_width(zoo.models.MLP(3, 1, depth=1)), kind).fit(x, x)

    def predicted():
        found = gp.predict(new.requires_grad_(), return_cov=True)[1]
        return found, torch.autograd.grad(found.square().sum(), new)

    whole = predicted()
    for module in posterior, variance:
        monkeypatch.setattr(module, "DESIGN_ENTRIES", 1)
    monkeypatch.setattr(variance, "SOLVED_ENTRIES", 100)
    monkeypatch.setattr(variance, "_TILE_ENTRIES", 100)
    torch.testing.assert_close(predicted(), whole)


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize("others", [None, 6])
def test_the_finite_ntk_does_not_depend_on_its_tiles(block, others, monkeypatch):
    model, x1, x2 = mlp(2), torch.randn(11, 3), others and torch.randn(others, 3)
    whole = zoo.empirical_ntk(model, x1, x2, block=block)
    monkeypatch.setattr(empirical, "_TILE", 3)
    monkeypatch.setattr(empirical, "_NUMBERS", 270)
    monkeypatch.setattr(gradients, "_ACTIVATIONS", 40)
    torch.testing.assert_close(zoo.empirical_ntk(model, x1, x2, block=block), whole)


def test_the_score_is_scikit_learns_even_where_a_gradient_is_wanted():
    x, new = torch.randn(2, 20, 3)
    gp = zoo.KernelRegressor(zoo.infinite_width(mlp())).fit(x, x.sin())
    truth = r2_score(new.sin(), gp.predict(new), sample_weight=new[:, 0].abs())
    score = gp.score(new.requires_grad_(), new.sin(), sample_weight=new[:, 0].abs())
    assert score == pytest.approx(truth)
