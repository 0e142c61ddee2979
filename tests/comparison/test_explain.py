"""`--explain`: its mathematics against dense solves, and its steps on each family."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch_geometric.data import Batch, Data

import zoo
from datamodules import Tensors
from zoo.comparison.explaining.descent import descend
from zoo.comparison.explaining.examples import Examples
from zoo.comparison.explaining.scores import score, step_notes, summary
from zoo.comparison.explaining.steps import Explainer
from zoo.comparison.explaining.tangent import TangentRidge
from zoo.comparison.probe import Probe
from zoo.kernels.finite.jacobian import Network
from zoo.models import MLP, ConvNet
from zoo.report.pictures import files

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(files, "_saved", lambda *_, **__: b"")


def examples(x, y):
    return Examples(zip(x.split(7), y.split(7), strict=True), torch.float64)


def noisy(count, features=6):
    x = torch.randn(count, features, dtype=torch.float64)
    return x, x[:, :2].sin() + 0.3 * torch.randn(count, 2)


def test_the_ridge_is_the_dense_block_kernels_best_on_validation():
    model = ConvNet((2, 3, 3), 2, width=5, depth=2, readout="flatten").double()
    model.readout.bias.requires_grad_(False)
    x, y = noisy(50, 18)
    x, y[3, 1] = x.view(-1, 2, 3, 3), torch.nan
    known, network = ~y[:30].isnan().flatten(), Network(model)
    kernel = zoo.empirical_ntk(model, x, x[:30], block=True).transpose(1, 2).reshape(100, 60)
    gram, cross = kernel[:60, known][known], kernel[60:, known]
    scale, validation = gram.diagonal().mean().item(), examples(x[30:], y[30:])

    def dense(ridge):
        shifted = gram + ridge * scale * torch.eye(59)
        return cross @ torch.linalg.solve(shifted, y[:30].flatten()[known])

    fit = TangentRidge(
        network, network.start, examples(x[:30], y[:30]), validation, scale, None, 99
    )
    best = min((10.0**p for p in range(-9, 2)), key=lambda r: (dense(r) - validation.y).norm())
    assert (fit.ridge, fit.converged) == (best, True)
    assert fit.top_eigenvalue == pytest.approx(torch.linalg.eigvalsh(gram)[-1].item(), rel=1e-3)
    predicted = validation.outputs(fit.predictor(fit.solution))
    torch.testing.assert_close(predicted, dense(best), atol=5e-3, rtol=0)


@pytest.mark.parametrize(("steps", "converges"), [(12, False), (2000, True)])
def test_plain_training_of_a_linear_model_ends_at_ridge_regression(steps, converges):
    x, y = noisy(40)
    x, network = x * torch.logspace(-1, 1, 6), Network(nn.Linear(6, 2, bias=False).double())
    train, validation = examples(x[:30], y[:30]), examples(x[30:], y[30:])
    fit = TangentRidge(network, network.start, train, validation, 1.0, 0.1, 99)
    end = descend(network, fit, train, validation, steps, lambda *_: None)

    exact = x[30:] @ torch.linalg.solve(x[:30].T @ x[:30] + 0.1 * torch.eye(6), x[:30].T @ y[:30])
    ours = validation.outputs(network.centred(end.weights))
    assert end.converged == converges == ((ours - exact.flatten()).norm() < 0.02 * exact.norm())
    assert 1 / end.learning_rate == pytest.approx(torch.linalg.matrix_norm(x[:30], 2) ** 2 + 0.1)
    torch.testing.assert_close(validation.outputs(fit.predictor(end.linear)), ours)


def test_an_intercept_is_fitted_for_each_channel_without_a_penalty():
    x, y = noisy(40)
    x, y = x + 1, y + torch.tensor([30, -5])
    network = Network(nn.Linear(6, 2, bias=False).double())
    train, validation = (
        Examples(zip(x[rows].split(7), y[rows].split(7), strict=True), torch.float64, True)
        for rows in (slice(30), slice(30, None))
    )
    exact = torch.tensor(Ridge(alpha=3).fit(x[:30], y[:30]).predict(x[30:])).flatten()
    fit = TangentRidge(network, network.start, train, validation, 1.0, 3, 99)
    torch.testing.assert_close(validation.outputs(fit.predictor(fit.solution)), exact)
    end = descend(network, fit, train, validation, 500, lambda *_: None)
    ours = validation.outputs(train.with_intercept(network.centred(end.weights)))
    assert end.converged
    torch.testing.assert_close(ours, exact, rtol=0, atol=0.02)


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
def test_on_a_very_wide_mlp_the_first_three_steps_agree(parameterization, tmp_path):
    x, y = (part.float() for part in noisy(200))
    data = Tensors((x[:40], y[:40]), (x[100:], y[100:]), (x[40:80], y[40:80]))

    def gaps(width):
        out = tmp_path / str(width)
        model = MLP(6, 2, width, depth=1, parameterization=parameterization)
        options = {"trainer": {"max_epochs": 1}, "predictors": ["network", "ntk"]}
        steps = zoo.compare(model, data, explain=True, out=out, **options).attrs["steps"]
        twin, initial, plain = (
            np.load(out / f"MLP/predictions/{name}.npz")["predictions"]
            for name in ("ntk", "initial-ntk-seed-0", "plain-training-seed-0")
        )
        rmse = np.sqrt(np.square(plain - y[100:].numpy()).mean())
        assert steps[2]["test"] == pytest.approx(rmse, rel=1e-5)
        assert steps[2]["converged"]
        found = np.linalg.norm([initial - twin, plain - initial], axis=(1, 2)) / np.linalg.norm(
            twin
        )
        print(f"Width {width}: RMSE {[step['test'] for step in steps[:3]]}, distances {found}")
        return found

    assert (gaps(16384) < [0.03, 0.01]).all()
    if parameterization == "ntk":
        assert min(gaps(16)) > 0.06


def test_the_search_for_a_ridge_outlasts_noise_in_a_top_mode():
    """A large constant feature takes on the training targets' mean, which is only chance."""
    x = torch.randn(60, 2, dtype=torch.float64) * torch.tensor([0, 0.002]) + torch.tensor([1, 0])
    x[:, 1] -= x[:, 1].view(2, 30).mean(1).repeat_interleave(30)
    y = 500 * x[:, 1:] + 0.1 * (torch.arange(60)[:, None] < 30)
    network = Network(nn.Linear(2, 1, bias=False).double())
    train, validation = examples(x[:30], y[:30]), examples(x[30:], y[30:])
    fit = TangentRidge(network, network.start, train, validation, 1.0, None, 99)
    assert fit.error < 0.2 * validation.y.norm()


def test_the_error_of_a_difference_is_paired_and_counts_the_seeds():
    labels = torch.arange(40) % 2
    data = Tensors((torch.randn(40, 3), labels), (torch.randn(40, 3), labels), batch_size=40)
    task, guesses = zoo.tasks.Classification(nn.Identity()), torch.randn(3, 40, 2)
    base, *others = (score(task, data, data.splits.tests["test"], [one]) for one in guesses)
    right = (guesses.argmax(2) == labels).double().numpy()
    changes = right[1:] - right[0]
    found = summary(others, [base, base])
    assert found[""] == pytest.approx(changes.mean())
    assert found["_spread"] == pytest.approx(spread := changes.mean(1).std(ddof=1))
    assert found["_stderr"] ** 2 == pytest.approx(changes.mean(0).var() / 40 + spread**2 / 2)
    assert summary([base], [base])["_stderr"] == 0 < summary([base])["_stderr"]


def test_ridges_that_differ_are_named():
    rows = [
        {
            "step": step,
            "metric": "rmse",
            "seeds": [0, 1],
            "converged": True,
            "ridge_by_seed": [1, 1],
        }
        for step in range(1, 6)
    ]
    assert step_notes(rows, 9) == []
    rows[1]["ridge_by_seed"] = [10, 1]
    assert "1 in step 1; 10, 1 in step 2; 1 in step 4" in step_notes(rows, 9)[0]


def test_a_score_over_points_has_the_error_of_its_clouds():
    clouds = [Data(pos=torch.rand(5, 3), y=torch.randn(5, 3) * size) for size in (1, 2, 3, 9)]
    data = SimpleNamespace(rank_loader=lambda samples, *_: [Batch.from_data_list(samples)])
    found = score(zoo.tasks.Flow(nn.Identity()), data, clouds, [torch.zeros(20, 3)])
    means = np.array([cloud.y.norm(dim=1).mean() for cloud in clouds])
    assert found["value"] == pytest.approx(means.mean())
    assert np.linalg.norm(found["shares"]) == pytest.approx(means.std(ddof=1) / 2, rel=1e-5)


def test_batch_statistics_have_their_gradient_as_in_the_twin():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)).double()
    (x, y), explainer = noisy(14), Explainer.__new__(Explainer)
    explainer.probe, explainer.device = SimpleNamespace(x=x), CPU
    network, train = explainer._network(model), examples(x, y)
    direction = train.pulled(network, network.start, train.y)
    expected = zoo.empirical_ntk(model, x, block=True).transpose(1, 2).reshape(28, 28) @ train.y
    torch.testing.assert_close(train.outputs(network.pushed(network.start, direction)), expected)


def test_drift_rotation_and_alignment_are_told_apart():
    labels = torch.arange(12) % 3
    data = Tensors((torch.eye(3)[labels], labels), val_fraction=0)
    task = zoo.tasks.Classification(nn.Linear(3, 3), num_classes=3)
    probe = Probe(SimpleNamespace(task=task, data=data))
    ntk = probe.ntk(task.model)  # x x^T + 1, where x is the one-hot label
    expected = {"drift": 2, "rotation": 0, "alignment": 1}
    assert probe.movement(3 * ntk, ntk) == pytest.approx(expected, abs=1e-6)
    # Centred, the identity has rank n - 1 and the labels' kernel rank 2.
    other = probe.movement(torch.eye(len(ntk)).double(), ntk)
    assert 0.3 < other["alignment"] <= (2 / (len(ntk) - 1)) ** 0.5 + 1e-9
    assert other["rotation"] == pytest.approx(1 - other["alignment"])


FAMILIES = {
    "digits/rnn": {"model.width": 16},
    "antiderivative/operator": {"data.train_samples": 20, "data.test_samples": 4},
    "shapes/pccn": {"model.width": 16, "model.points": [4], "data.max_points": 12, "twin.rank": 4}
    | {"twin.solver": "auto", "twin.copies": 0},
}


@pytest.mark.filterwarnings("ignore:.*not among the")
@pytest.mark.parametrize("recipe", FAMILIES)
def test_each_family_is_explained_and_unfinished_training_is_named(recipe, tmp_path):
    few = {"data.max_train_samples": 6, "data.max_test_samples": 4, "trainer.max_epochs": 1}
    options = {"predictors": ["network", "ntk"], **few, **FAMILIES[recipe]}
    zoo.compare(recipe, explain=True, iterations=2, out=tmp_path, **options)
    found = json.loads((tmp_path / "results.json").read_text())
    (network, twin), steps = found["rows"], found["steps"]
    for step, row in ((steps[0], twin), (steps[-1], network)):
        for key in ("train", "test", "test_stderr"):
            assert step[key] == pytest.approx(row[key], rel=1e-4)
    assert sum(step["change"] for step in steps[1:]) == pytest.approx(steps[-1]["gap"])
    assert not steps[2]["converged"]
    assert "plain training, has not converged in 2 iterations" in json.dumps(found["notes"])
    assert "different ridges" not in json.dumps(found["notes"])
    assert "plain training (not converged)" in (tmp_path / "report.html").read_text()
    drift = {(row["training"], row["step"]): row["drift"] for row in found["drift"]}
    assert drift["plain", 0] == 0 < min(drift["plain", 2], drift["recipe", 1])
