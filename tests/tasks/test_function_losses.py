import math
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import zoo
from datamodules import DataError, FunctionPairs
from zoo.cli import main
from zoo.data.functions.samples import Sampling
from zoo.tasks import OperatorRegression, SampledFunction
from zoo.tasks.accumulation import _twice
from zoo.tasks.derivatives import Mesh

NOTHING = nn.Identity()


def grid_batch(target, *axes):
    sampling = Sampling.grid(axes, tuple((float(a[0]), float(a[-1])) for a in axes))
    y = target(*torch.meshgrid(*axes, indexing="ij"))[None, None]
    return {"values": y, "points": axes, "queries": axes}, y, sampling.weights


def h1(prediction, batch, **options):
    task = OperatorRegression(NOTHING, data_weight=0, h1_weight=1, **options)
    return task.loss_of(prediction, batch).item()


def wave(x, y):
    return (3 * math.pi * x).sin() * (math.pi * y).sin()


WAVE_OVER_PLANE = math.sqrt((1 + 10 * math.pi**2) / 4 / (7 / 6 + 2))
"""The H1 norms of `wave` and of x + y on the unit square."""


@pytest.mark.parametrize("power", [1, 1.5])
def test_the_h1_error_is_the_integral(power):
    axes = torch.linspace(0, 1, 81) ** power, torch.linspace(0, 1, 65)
    batch, error = grid_batch(torch.add, *axes), grid_batch(wave, *axes)[1]
    assert h1(batch[1] + error, batch) == pytest.approx(WAVE_OVER_PLANE, rel=0.01)
    both = OperatorRegression(NOTHING, h1_weight=0.1).loss_of(batch[1] + error, batch)
    assert both.item() == pytest.approx(math.sqrt(3 / 14) + 0.1 * WAVE_OVER_PLANE, rel=0.01)


def test_the_h1_error_at_scattered_points_is_the_integral_without_the_padding():
    points = torch.quasirandom.SobolEngine(2).draw(2100)[None].repeat(2, 1, 1)
    weights = torch.ones(2, 1, 2100)
    weights[1, :, 2000:] = 0
    y, error = (f(*points.unbind(-1))[:, None] for f in (torch.add, wave))
    batch = {"values": y, "points": points, "queries": points}, y * weights, weights
    assert h1(y + error + 99 * (1 - weights), batch) == pytest.approx(WAVE_OVER_PLANE, rel=0.04)


@pytest.mark.parametrize("shift", [0, 5])
def test_the_h1_error_of_a_periodic_model_reaches_around_the_ends(shift):
    def error(axis, model):
        batch = grid_batch(torch.ones_like, axis)
        task = OperatorRegression(model, data_weight=0, h1_weight=1)
        spike = (torch.arange(len(axis)) == shift).float()
        return task.loss_of(1 + spike, (*batch[:2], torch.ones(1, 1, len(axis)))).item()

    periodic, axis = zoo.models.FNO(1, 1, ((0, 3),), width=1, modes=3), 3 * torch.arange(16) / 16
    assert error(axis, periodic) == pytest.approx(math.sqrt((1 + 2 * 16**2) / 16))
    for other in axis[:8], torch.linspace(0, 3, 16):  # half a period, and one with both its ends
        assert error(other, periodic) == error(other, NOTHING)


def test_the_h1_error_takes_no_difference_across_a_mask():
    x, y, weights = grid_batch(torch.ones_like, torch.linspace(0, 1, 9))
    weights[..., 4] = 0
    assert h1(1.5 * y, (x, y * (weights > 0), weights)) == pytest.approx(0.5)


@settings(max_examples=8)
@given(st.floats(-4, 4), st.floats(-4, 4), st.floats(-3, 3))
def test_no_loss_depends_on_a_unit(length, size, offset):
    def loss(length, size, offset):
        def heat(f, u):
            return length**2 * u.d("xx") + u.d("yy") - (f.values - offset), u.d("x") * u.boundary

        axes = torch.linspace(0, 1, 7).double(), torch.linspace(0, 1, 6).double()
        (x, y, weights), error = grid_batch(torch.add, *axes), grid_batch(wave, *axes)[1]
        y, axes = offset + size * y, (length * axes[0], axes[1])
        statistics = {"target_mean": offset + size, "target_std": size, "error": "standardised"}
        task = OperatorRegression(NOTHING, h1_weight=1, residual=heat, **statistics)
        x = {"values": y, "points": axes, "queries": axes}
        return task.loss_of(y + size * error, (x, y, weights)).item()

    assert loss(10**length, 10**size, offset * 10**size) == pytest.approx(loss(1, 1, 0), rel=1e-4)


def test_a_doubled_batch_keeps_an_axis_with_as_many_points_as_there_are_samples():
    x, y, weights = grid_batch(torch.exp, torch.linspace(0, 1, 4))
    y = y.repeat(4, 1, 1)
    batch = x | {"values": y}, y, weights
    assert h1(2 * y.repeat(2, 1, 1), _twice(batch, 4)) == pytest.approx(h1(2 * y, batch))


def exact(x, y):
    return (2 * x + y / 3).sin()


@pytest.mark.parametrize("kind", ["grid", "masked", "scattered"])
def test_derivatives_converge_to_the_exact_ones(kind):
    def errors(count):
        points = torch.linspace(0, 1, count).double() ** 1.2, torch.linspace(2, 5, count).double()
        weights = torch.ones(1, 1, count, count)
        weights[..., : count // 2, : count // 2] = kind != "masked"
        if kind == "scattered":
            points = torch.quasirandom.SobolEngine(2).draw(count**2).double()
            points, weights = points * torch.tensor([1, 3]), weights.flatten(2)
        blank = SampledFunction(weights.double(), Mesh(points, weights))
        x, y = blank.coordinates
        u = SampledFunction(exact(x, y) * weights, blank.mesh)
        truth = {"x": 2 * (2 * x + y / 3).cos(), "yy": -u.values / 9, "xy": -2 * u.values / 3}
        found = [
            ((u.d(axes) - value) * weights).norm() / value.norm() for axes, value in truth.items()
        ]
        return torch.stack(found)

    coarse, fine = errors(12), errors(24)
    assert (fine < 0.02).all()
    assert (coarse / fine > (8 if kind == "grid" else 3)).all()


@pytest.mark.parametrize("ends", ["open", "closed", "uneven"])
def test_a_periodic_derivative_is_as_good_at_the_ends_as_between(ends):
    x = torch.arange(32 + (ends == "closed")).double() * math.pi / 16
    x = x + 0.1 * x.sin() * (ends == "uneven")
    batch = grid_batch(lambda x, y: (3 * x + 1).sin() * y, x, torch.linspace(1, 2, 5).double())
    plain = SampledFunction(batch[1], Mesh(batch[0]["points"], batch[2]))
    u = plain.periodic(x=2 * math.pi)
    errors = [(f.d("xx") + 9 * u.values).abs().max() for f in (u, plain)]
    assert errors[0] < 0.05 < 1 < errors[1]
    assert u.boundary[0, 0].tolist() == [[True, False, False, False, True]] * len(x)
    with pytest.raises(ValueError, match="not one period of 1"):
        u.periodic(x=1)


def test_a_periodic_residual_keeps_its_size_on_a_finer_grid():
    def loss(count):
        batch = grid_batch(torch.sin, torch.arange(count).double() * 2 * math.pi / count)
        task = OperatorRegression(NOTHING, residual=lambda f, u: u.periodic(x=2 * math.pi).d("xx"))
        return task.loss_of(batch[1], batch).item()

    assert [loss(100), loss(400)] == pytest.approx([4 / 2**0.5] * 2, rel=0.03)


def test_a_masks_edge_is_boundary_and_what_it_hides_has_no_gradient():
    x, y, weights = grid_batch(torch.exp, torch.linspace(0, 1, 16))
    weights[..., 7:9] = 0
    u = SampledFunction(y, Mesh(x["points"], weights))
    assert u.boundary.flatten().nonzero()[:, 0].tolist() == [0, 6, 9, 15]

    x |= {"values": y * (weights > 0), "weights": weights[:, 0]}
    task = OperatorRegression(NOTHING, residual=lambda f, u: u.values / f.values)
    task.loss_of(prediction := (2 * y).requires_grad_(), (x, y, weights)).backward()
    assert torch.equal(prediction.grad > 0, weights > 0)


def test_a_residual_that_mixes_the_samples_is_named():
    x, y, weights = grid_batch(torch.exp, torch.linspace(0, 1, 6))
    y = y * torch.tensor([1.0, 2.0])[:, None, None]

    def loss(residual):
        task = OperatorRegression(NOTHING, residual=residual)
        return task.loss_of(y, (x | {"values": y}, y, weights))

    assert loss(lambda f, u: (u.values - f.values).repeat(1, 2, 1)) == 0
    with pytest.raises(ValueError, match=r"gives \[2, 2, 6\] for 2 samples"):
        loss(lambda f, u: u.values[:, 0] - f.values)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_steppers_residual_is_given_each_steps_input(steps):
    def euler(f, u):
        return u.values - f.values[:, :, :1] - f.values[:, :, 1:]

    start, forcing = torch.randn(2, 1, 6), torch.randn(2, steps, 1, 6)
    x, _, weights = grid_batch(torch.exp, torch.arange(6.0))
    y = start[:, None] + forcing.cumsum(1)
    x |= {"values": torch.cat([start, forcing[:, 0]], 1), "forcing": forcing}
    task = OperatorRegression(NOTHING, history=1, forcing_channels=1, residual=euler, data_weight=0)
    assert task.loss_of(y, (x, y, weights)) < 1e-6 < 0.01 < task.loss_of(y + 1, (x, y, weights))


def test_a_surface_has_no_derivatives():
    points = nn.functional.normalize(torch.randn(200, 3))
    with pytest.raises(ValueError, match="surface"):
        SampledFunction(torch.ones(1, 1, 200), Mesh(points, torch.ones(1, 1, 200))).d("x")


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        (
            lambda f, u: u.d("x").square().mean(),
            r"<lambda> gives Tensor, and must give .*\[1, channels, 6\]",
        ),
        (lambda f, u: u.values[..., 1:], r"gives \[1, 1, 5\]"),
        (lambda f, u: None, "gives NoneType"),
        (lambda f, u: (u.values, (-u.values).log()), "NaN or infinite in its equation 2"),
        (lambda f, u: f.values, "does not depend on the prediction"),
        (lambda f, u: u.d("t"), "along x, not along 't'"),
    ],
)
def test_a_faulty_residual_is_named(residual, message):
    batch = grid_batch(torch.exp, torch.linspace(0, 1, 6))
    with pytest.raises(ValueError, match=message):
        OperatorRegression(NOTHING, residual=residual).loss_of(
            batch[1].clone().requires_grad_(), batch
        )


@pytest.fixture
def tenth_paired(tmp_path):
    x = torch.linspace(0, 1, 24)
    a = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    f, u = a @ torch.stack([x, x**2, x**3]), a @ torch.stack([x**0, 2 * x, 3 * x**2])
    u[torch.arange(200) % 10 > 0] = torch.nan
    torch.save({"f": f, "u": u, "x": x}, tmp_path / "slopes.pt")
    return tmp_path / "slopes.pt"


def test_inputs_without_targets_are_only_trained_on(tenth_paired):
    with pytest.raises(DataError, match="NaN"):
        _ = FunctionPairs(tenth_paired).splits
    data = FunctionPairs(tenth_paired, unpaired=True, train_subset=10, batch_size=400)
    splits = data.splits
    assert [len(part) for part in (splits.train, splits.val, splits.tests["test"])] == [10, 2, 4]
    assert len(set(splits.augmented.samples.tolist())) == 194
    assert not set(splits.augmented.samples.tolist()) & set(splits.val.samples.tolist())

    # The data's term is the mean over the pairs, whatever else the batch holds.
    mixed, pairs = (next(iter(data.loader(part))) for part in (splits.augmented, splits.train))
    assert mixed[1].isnan().flatten(1).all(1).sum() == 184
    arguments = data.description.task_arguments | {"h1_weight": 1}
    losses = [
        OperatorRegression(NOTHING, **arguments | own).loss_of(batch[0]["values"], batch)
        for batch, own in ((mixed, {}), (pairs, {"paired_share": 1}))
    ]
    torch.testing.assert_close(*losses)
    with pytest.raises(ValueError, match="Only a task with a residual"):
        OperatorRegression(NOTHING, **arguments).configure_optimizers()


@pytest.mark.filterwarnings("ignore")
def test_a_named_residual_trains_alone_and_no_file_runs_it(tenth_paired, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    code = "open('ran', 'w').close()\ndef slope(f, u):\n    return u.values - f.d('x')\n"
    Path("slopes_equation.py").write_text(code)
    model = "--model.depth 0 --model.decoder false --model.width 2"
    model += " --model.basis legendre --model.modes 4 --model.degree 3"
    task = "--task.residual slopes_equation.slope --task.data_weight 0 --task.optimizer.lr 0.2"
    data = f"--data.path {tenth_paired} --data.unpaired true --data.train_subset 2"
    line = f"fit pairs/operator {model} {task} {data} --trainer.max_epochs 15 --out run"
    assert not main(line.split())

    del sys.modules["slopes_equation"]
    Path("ran").unlink()
    Path("slopes_equation.py").rename("run/slopes_equation.py")
    trained, x = zoo.load("run"), torch.linspace(0, 1, 24)
    found = trained.predict({"f": x**2 - x, "x": x}).values
    torch.testing.assert_close(torch.from_numpy(found), 2 * x - 1, atol=0.15, rtol=0)
    assert main(["test", "run"])
    assert not Path("ran").exists()
    with pytest.raises(ValueError, match="trained with a residual"):
        trained.task.configure_optimizers()
