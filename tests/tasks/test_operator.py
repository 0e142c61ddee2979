import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from torch import nn

from datamodules import FunctionPairs, GeneratedMeshes, GeneratedOperator
from zoo.models import OperatorNetwork
from zoo.tasks import OperatorRegression
from zoo.tasks.metrics import relative_l2

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|validation_step)")


class Formula(nn.Module):
    def __init__(self, function=lambda values: values):
        super().__init__()
        self.function = function

    def forward(self, values, **_):
        return self.function(values)


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return Trainer(accelerator="cpu", enable_model_summary=False, **quiet, **options)


def task_for(data, **options):
    model = OperatorNetwork(**data.description.sizes, width=4, depth=1, modes=4)
    return OperatorRegression(model, **data.description.task_arguments, **options)


def first_batch(data):
    return next(iter(data.loader(data.splits.train)))


@pytest.fixture
def trajectories(tmp_path):
    arrays = {"u": 3 + torch.randn(10, 7, 2, 8), "parameters": torch.rand(10)}
    torch.save(arrays, tmp_path / "u.pt")
    return lambda **options: FunctionPairs(tmp_path / "u.pt", trajectories="u:ntcx", **options)


def test_the_error_is_the_integral_on_an_uneven_grid():
    # |x|^2 / |x^2|^2 on [0, 1] is 5 / 3. An unweighted mean on this grid gives 9 / 5.
    edges = torch.linspace(0, 1, 401) ** 2
    x = ((edges[1:] + edges[:-1]) / 2)[None, None]
    error, _ = relative_l2(x**2 + x, x**2, edges.diff()[None, None], torch.tensor(1.0))
    assert error.item() == pytest.approx(math.sqrt(5 / 3), rel=1e-4)


@given(st.integers(-30, 30), st.integers(-10, 10), st.integers(0, 3))
def test_the_error_ignores_units_and_padding(power, weight_power, padding):
    torch.manual_seed(0)
    prediction, y = torch.randn(2, 3, 2, 5)
    weights = torch.rand(3, 1, 5)
    expected = ((weights * (prediction - y) ** 2).sum((1, 2)) / (weights * y**2).sum((1, 2))) ** 0.5
    unit = torch.tensor(10.0**power)
    padded = [nn.functional.pad(v * unit, (0, padding), value=math.nan) for v in (prediction, y)]
    weights = nn.functional.pad(weights * 10.0**weight_power, (0, padding))
    errors, is_zero = relative_l2(*padded, weights, unit)
    torch.testing.assert_close(errors, expected)
    assert not is_zero.any()


def test_a_zero_target_is_measured_against_the_typical_one_and_counted():
    task = OperatorRegression(Formula(), 3.0, 4.0, target_mean=3.0, target_std=4.0)  # of size 5
    values = torch.tensor([1.0, 0.0, 3.0]).view(3, 1, 1).repeat(1, 1, 4).requires_grad_()
    y = torch.tensor([0.0, 0.0, 2.0]).view(3, 1, 1).repeat(1, 1, 4)
    batch = {"values": values}, y, torch.ones(1, 1, 4)
    loss = task.loss_of(task.predict(batch), batch)
    loss.backward()
    assert loss.item() == pytest.approx((1 / 5 + 0 + 1 / 2) / 3)
    assert values.grad.isfinite().all()
    assert (values.grad[0] > 0).all()

    (scores,) = trainer().test(task, torch.utils.data.DataLoader([batch] * 2, None), verbose=False)
    assert scores["test_relative_l2"] == pytest.approx(loss.item())
    assert scores["test_zero_targets"] == 4


def test_the_metric_is_a_mean_over_samples_whatever_the_batches():
    data = GeneratedMeshes(16, train_samples=4, test_samples=7, refinements=(), batch_size=3)
    task, test = task_for(data), data.splits.tests["test"]
    errors = []
    for x, y, weights in (test[index] for index in range(7)):  # alone, so without padding
        errors.append(((weights * (task(**x) - y) ** 2).sum() / (weights * y**2).sum()).sqrt())
    errors = torch.stack(errors).detach()
    (scores,) = trainer().test(task, data, verbose=False)
    assert scores["test_relative_l2"] == pytest.approx(errors.mean().item(), rel=1e-5)
    stderr = errors.std(correction=0).item() / 7**0.5
    assert scores["test_relative_l2_stderr"] == pytest.approx(stderr, rel=1e-3)


def test_the_model_sees_standard_units_and_zeros_at_padding():
    data = GeneratedMeshes(16, train_samples=12, test_samples=1, refinements=(), val_fraction=0)
    task, batch = task_for(data), first_batch(data)
    weights = batch[2]
    assert (weights == 0).any()
    batch[0]["values"].masked_fill_(weights == 0, math.nan)
    inputs, target = task.twin_example(batch)
    assert torch.equal(target.isnan(), weights == 0)
    assert not inputs["values"].masked_select(weights == 0).any()
    for values in inputs["values"], target.nan_to_num():
        moments = [(weights * values**k).sum((0, 2)) / weights.sum() for k in (1, 2)]
        assert moments[0].abs().max() < 1e-5
        assert (moments[1] - 1).abs().max() < 1e-5


def test_a_checkpoint_predicts_from_raw_values_at_another_resolution(tmp_path):
    data = GeneratedOperator("laplace", 32, 64, 8, refinements=(4,), batch_size=8)

    def model():
        options = {"width": 2, "depth": 0, "decoder": False, "modes": 16, "out_basis": "legendre"}
        return OperatorNetwork(**data.description.sizes, **options, out_modes=8, w_std=0.3)

    optimizer = lambda weights: torch.optim.Adam(weights, 0.03)  # noqa: E731
    task = OperatorRegression(model(), **data.description.task_arguments, optimizer=optimizer)
    fitted = trainer(max_epochs=15, limit_val_batches=0)
    fitted.fit(task, data)
    fitted.save_checkpoint(tmp_path / "a.ckpt")

    loaded = OperatorRegression(model(), [0.0], [1.0], [0.0], [1.0])
    loaded.load_state_dict(torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"])
    x, y, _ = next(iter(data.loader(data.splits.tests["test_128"])))
    prediction = loaded(x["values"], x["points"], x["queries"])
    assert (prediction - y).norm() < 0.1 * y.norm()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float64])
def test_raw_values_may_have_any_real_type_and_no_channel_axis(dtype):
    task = OperatorRegression(OperatorNetwork(1, 1, ((0, 1),) * 2, width=2, depth=0), [0.5], [0.5])
    values = torch.rand(3, 5, 7) > 0.5
    torch.testing.assert_close(task(values.to(dtype)), task(values[:, None].float()))


@pytest.mark.parametrize("increments", [False, True])
def test_a_rollout_feeds_its_frames_back_and_keeps_the_parameters(increments):
    def step(values):
        older, newer, parameter = values.split(1, 1)
        return older + parameter + (0 if increments else newer)

    task = OperatorRegression(Formula(step), history=2, increments=increments)
    frames = task.rollout(torch.tensor([1.0, 2.0, 10.0]).view(1, 3, 1), 4)
    assert frames.shape == (1, 4, 1, 1)
    assert frames.flatten().tolist() == [13, 25, 48, 83]


def test_training_differentiates_through_the_rollout():
    gain = torch.tensor(2.0, requires_grad=True)
    task = OperatorRegression(Formula(lambda values: gain * values), history=1, increments=False)
    batch = {"values": torch.ones(1, 1, 1)}, torch.ones(1, 3, 1, 1), torch.ones(1, 1, 1)
    (gradient,) = torch.autograd.grad(task.loss_of(task.predict(batch), batch), gain)
    by_hand = ((gain ** torch.arange(1, 4) - 1).square().mean()).sqrt()
    torch.testing.assert_close(gradient, torch.autograd.grad(by_hand, gain)[0])


@pytest.mark.parametrize("increments", [False, True])
def test_a_stand_in_that_gives_the_twins_targets_rolls_out_the_truth(trajectories, increments):
    data = trajectories(history=2, rollout=3)
    task = task_for(data, increments=increments)
    windows = task.twin_samples(data.splits)
    assert len(windows) == len(data.splits.train) * 5
    inputs, targets = task.twin_example(next(iter(data.loader(windows))))
    assert targets.shape == task.network(inputs).shape

    def look_up(x):
        distances = (x["values"][:, None] - inputs["values"]).flatten(2).norm(dim=2)
        assert distances.amin(1).max() < 1e-4
        return targets[distances.argmin(1)]

    batch = first_batch(data)
    torch.testing.assert_close(task.predict(batch, look_up), batch[1])


def test_the_twins_windows_are_not_augmented(trajectories):
    data = trajectories(train_transform=torch.zeros_like, window_stride=2)
    windows = task_for(data).twin_samples(data.splits)
    assert len(windows) == len(data.splits.train) * 3
    assert torch.equal(windows[0][0]["values"], data.splits.train[0][0]["values"])


def test_the_public_rollout_is_what_is_scored(trajectories):
    data = trajectories(history=2)
    task, batch = task_for(data), first_batch(data)
    frames = task.rollout(batch[0]["values"], 5, batch[0]["points"])
    torch.testing.assert_close(frames, task.predict(batch))
    torch.testing.assert_close(frames[:, 0], task(**batch[0]))


def test_another_loss_sees_no_padding_and_may_ask_for_the_weights():
    values, weights = torch.tensor([[[1.0, 2.0, 9.0]]]), torch.tensor([[[1.0, 3.0, 0.0]]])
    batch = {"values": values}, torch.zeros(1, 1, 3), weights

    def weighted(prediction, target, weights):
        return (weights * (prediction - target)).sum()

    for loss, expected in (nn.L1Loss(reduction="sum"), 3), (weighted, 7), (torch.dist, 5**0.5):
        task = OperatorRegression(Formula(), loss=loss)
        assert task.loss_of(task.predict(batch), batch).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("basis", "modes", "warns"),
    [
        ("legendre", 48, True),
        ("legendre", 22, False),
        ("cosine", 128, False),
        ("cosine", 129, True),
    ],
)
def test_training_warns_of_output_modes_that_the_grid_cannot_see(basis, modes, warns, recwarn):
    data = GeneratedOperator("antiderivative", 128, 2, 1, refinements=(), val_fraction=0)
    model = OperatorNetwork(1, 1, width=1, depth=0, out_basis=basis, out_modes=modes)
    trainer(max_epochs=1).fit(OperatorRegression(model), data)
    assert any("lower out_modes" in str(warning.message) for warning in recwarn) == warns


@pytest.mark.parametrize(
    ("mean", "std", "warns"),
    [
        ([1e5, 0.0], [1e4, 2.0], True),
        ([0.0, 0.0], [50.0, 2.0], False),
        ([0.0, 1e3], [1e-4, 0.0], False),
    ],
)
def test_training_warns_of_a_channel_that_the_norm_drowns(mean, std, warns, recwarn):
    OperatorRegression(Formula(), target_mean=mean, target_std=std).on_train_batch_start(({},), 0)
    assert any("ignores the small" in str(warning.message) for warning in recwarn) == warns


def test_mistakes_are_named():
    values, grid = torch.zeros(2, 2, 4), (torch.arange(4) / 4,)
    with pytest.raises(ValueError, match="Expected 3 channels, not 2"):
        OperatorRegression(Formula(), [0.0] * 3, [1.0] * 3)(values)
    with pytest.raises(ValueError, match="2 channels for 1 targets"):
        OperatorRegression(Formula(), target_mean=[0.0], target_std=[1.0])(values)
    with pytest.raises(ValueError, match=r"\[2, 2, 4\] for targets of shape \[2, 2, 1\]"):
        OperatorRegression(Formula()).predict(({"values": values}, values[..., :1], None))
    with pytest.raises(ValueError, match="complex"):
        OperatorRegression(Formula())(values * 1j)
    with pytest.raises(ValueError, match="input_std must not be negative"):
        OperatorRegression(Formula(), input_std=-1.0)
    with pytest.raises(ValueError, match="needs a task for trajectories"):
        OperatorRegression(Formula()).rollout(values, 2)
    with pytest.raises(ValueError, match="known at the points only"):
        OperatorRegression(Formula(), history=1)(values, grid, (grid[0] + 0.1,))
