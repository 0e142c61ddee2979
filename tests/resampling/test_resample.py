"""`zoo.resample` keeps a network's function, and says truly how much it has lost."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zoo
from zoo.cli import main
from zoo.layers import ContinuousHidden
from zoo.models import MLP, ContinuousMLP
from zoo.report.pictures.resampling import score_against_width
from zoo.resampling.quadrature import select


@torch.no_grad()
def error(narrow, wide, x):
    return float(((narrow(x) - wide(x)) / wide(x).std(0)).square().mean().sqrt())


def curve(z):
    return torch.cat([(3 * z).sin(), (5 * z).cos(), z, 1 - 2 * z], 1)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("weight", ["affine", "constant", "spline", "mlp", "plain"])
def test_each_stage_lowers_the_error_that_it_states(weight, depth):
    options = {"width": 32, "depth": depth, "activation": "tanh", "w_std": 1.0}
    wide = (
        MLP(3, 2, **options) if weight == "plain" else ContinuousMLP(3, 2, weight=weight, **options)
    )
    x, fresh, state = torch.randn(4000, 3), torch.randn(4000, 3), torch.get_rng_state()
    fitted, narrow = (zoo.resample(wide, 8, x, steps=steps) for steps in (0, 150))
    assert torch.equal(torch.get_rng_state(), state)
    assert [type(layer) for layer in narrow] == [nn.Linear, nn.Tanh] * depth + [nn.Linear]
    assert [layer.out_features for layer in narrow[::2]] == [8] * depth + [2]
    facts = narrow.resampling
    assert facts["measured_on"] == 400
    assert facts["error"] == pytest.approx(error(narrow, wide, fresh), rel=0.3)
    assert facts["error_before_moving"] == pytest.approx(error(fitted, wide, fresh), rel=0.3)
    assert facts["error"] <= facts["error_before_moving"]
    assert facts["error"] < 0.3
    if weight != "plain":
        assert facts["error"] < error(zoo.resample(wide, 8), wide, fresh) / 2


def test_without_samples_the_error_falls_as_the_square_of_the_width():
    wide, x = ContinuousHidden(3, 2, 4, curve, nodes=16).double(), torch.randn(99, 3).double()
    errors = [error(zoo.resample(wide, width), wide, x) for width in (16, 32, 64)]
    assert np.divide(errors[:-1], errors[1:]) == pytest.approx([4, 4], rel=0.05)
    assert zoo.resample(wide, 16).resampling["error"] is None
    assert error(zoo.resample(wide, 16, x, steps=0), wide, x) < errors[0] / 10


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(2, 12), st.integers(1, 3), st.integers(0, 999))
def test_selection_is_that_of_a_plain_loop(columns, outputs, seed):
    rng = np.random.default_rng(seed)
    units = rng.normal(size=(60, columns)) * 10.0 ** rng.integers(-3, 4, columns)
    targets, chosen = rng.normal(size=(60, outputs)), []

    def left(column):
        return np.linalg.lstsq(np.c_[np.ones(60), units[:, [*chosen, column]]], targets)[1].sum()

    for _ in range(columns // 2):
        chosen.append(min(set(range(columns)) - set(chosen), key=left))
    assert select(torch.tensor(units), torch.tensor(targets), len(chosen)).tolist() == sorted(
        chosen
    )


@pytest.mark.parametrize("samples", [None, 1, 3, 500])
def test_dead_and_duplicate_units_cost_nothing(samples):
    wide = nn.Sequential(nn.Linear(3, 40), nn.ReLU(), nn.Linear(40, 2))
    first = wide[0].requires_grad_(False)
    first.weight[:30], first.bias[:30] = first.weight[:3].repeat(10, 1), 0.1
    first.weight[30:], first.bias[30:35] = 0, -1  # five are dead, and five are constant
    narrow = zoo.resample(wide, 5, samples and torch.randn(samples, 3), steps=20)
    assert error(narrow, wide, torch.randn(500, 3)) < 1e-4


def test_fewer_samples_than_units_serve_other_samples_too():
    wide, x = MLP(6, 2, width=128, depth=1, activation="tanh", w_std=1), torch.randn(16, 6)
    narrow = zoo.resample(wide, 32, x, steps=100)
    actual = error(narrow, wide, torch.randn(500, 6))
    assert actual < 0.2
    assert actual / 2 < narrow.resampling["error"] < 2 * actual
    assert zoo.resample(wide, 32, x[:3], steps=0).resampling["error"] is None


def test_the_stated_error_counts_rounding():
    wide, x = MLP(3, 2, width=64, depth=1, activation="tanh").bfloat16(), torch.randn(2000, 3) / 9
    narrow = zoo.resample(wide, 32, x, steps=0)
    actual = error(narrow, wide, x.bfloat16())
    assert narrow.resampling["error"] == pytest.approx(actual, rel=0.3)


def test_the_result_does_not_depend_on_the_units():
    wide = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 2)).double()
    x, other = torch.randn(300, 3).double(), copy.deepcopy(wide).requires_grad_(False)
    scales, units = x.new_tensor([1e-4, 1, 1e5]), x.new_tensor([1e6, 1e-6])
    other[0].bias -= 50 * other[0].weight.sum(1)
    other[0].weight /= scales
    other[2].weight *= units[:, None]
    other[2].bias *= units
    one, two = (zoo.resample(m, 4, s, steps=50) for m, s in ((wide, x), (other, (x + 50) * scales)))
    torch.testing.assert_close(two((x + 50) * scales) / units, one(x), rtol=0, atol=1e-4)
    assert two.resampling["error"] == pytest.approx(one.resampling["error"], rel=1e-2)


def test_samples_come_in_any_container_and_mode():
    wide, x = MLP(3, 2, width=16, depth=1), torch.randn(40, 3)
    expected = zoo.resample(wide, 4, x, steps=3)
    assert b"zoo" not in pickle.dumps(expected)
    for samples in x.numpy(), x.tolist(), DataLoader(TensorDataset(x, x), 16):
        with torch.inference_mode(), torch.autocast("cpu"):
            narrow = zoo.resample(wide, 4, samples, steps=3)
        assert torch.equal(narrow(x), expected(x))
    assert zoo.resample(wide.bfloat16(), 4, x, steps=3)[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("width", "x", "message"),
    [
        (0, None, "width must be a positive"),
        (4, torch.zeros(0, 3), "must hold samples"),
        (4, torch.zeros(9, 5), r"fails on a batch \[2, 5\]"),
        (4, torch.zeros(9, 5, 3), "each part as a row"),
        (4, torch.tensor([[0, 0, 0], [0, torch.nan, 0]]), "Sample 1 .* not finite"),
    ],
)
def test_bad_arguments(width, x, message):
    with pytest.raises(ValueError, match=message):
        zoo.resample(MLP(3, 2, width=8), width, x)


def test_a_run_is_exported_at_another_width(in_scratch, capsys):
    x = np.random.default_rng(0).normal(size=(300, 2))
    np.savetxt(
        "t.csv", np.c_[100 * x + 7, 50 + np.sin(x).sum(1)], "%.4f", ",", header="a,b,y", comments=""
    )
    fit = "fit table/continuous-mlp --data.path t.csv --model.width 32 --trainer.max_steps 30"
    assert not main(f"{fit} --out run".split())
    assert not main(["export", "run", "--width", "12", "--steps", "200", "--out", "a.safetensors"])
    printed = capsys.readouterr().out
    assert "that it was not fitted to" in printed
    assert "The validation RMSE goes from" in printed
    assert not main(
        [
            "export",
            "run",
            "--width",
            "12",
            "--steps",
            "200",
            "--samples",
            "t.csv",
            "--out",
            "b.safetensors",
        ]
    )
    wide = zoo.load("run").predict("t.csv").iloc[:, -1]
    for file in "a.safetensors", "b.safetensors":
        narrow = zoo.load(file)
        assert narrow.model[0].out_features == narrow.card["resampling"]["width"] == 12
        assert (narrow.predict("t.csv").iloc[:, -1] - wide).std() < 0.1 * wide.std()
    assert main(["export", "a.safetensors", "--width", "4", "--out", "c.safetensors"])
    assert "--samples" in capsys.readouterr().err


def test_a_task_and_a_network_take_their_datamodule():
    task, data = zoo.from_recipe("digits/continuous-mlp", model={"width": 16})
    narrow = zoo.resample(task, 64, data, steps=0)
    assert narrow.resampling["measured_on"] == len(data.splits.val)
    assert isinstance(task.model, ContinuousMLP)
    x, _ = next(iter(data.test_dataloader()))
    assert error(narrow, task, x) < 0.05
    assert torch.equal(zoo.resample(task.model, 64, data, steps=0)(x), narrow(x))


def test_the_report_scores_each_width():
    task, data = zoo.from_recipe("digits/continuous-mlp", model={"width": 32})
    x, _ = tensors = next(iter(data.loader(data.splits.train, shuffle=True)))
    optimizer = torch.optim.Adam(task.parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        task.loss_of(task(x), tensors).backward()
        optimizer.step()
    outcome = SimpleNamespace(task=task, data=data, row=SimpleNamespace(predictor="network"))
    ((_, figure),) = score_against_width([outcome])
    full, midpoint, fitted, moved = (line.get_ydata() for line in figure.axes[0].lines)
    right = torch.cat([task(x).argmax(1) == y for x, y in data.test_dataloader()])
    assert full[0] == pytest.approx(right.float().mean().item())
    assert midpoint[-1] < min(fitted[-1], moved[-1])
    assert moved[-1] > full[0] - 0.15
