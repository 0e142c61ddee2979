"""No unit, offset or grid of a user's functions may change what is learnt, scored or predicted."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.interpolate import BarycentricInterpolator

import zoo
from datamodules import DataError, FunctionPairs, GeneratedOperator
from tests.pretrained.predicting.models import saved, served
from tests.tasks.test_operator import Formula, first_batch, task_for, trainer
from zoo.layers.functions.interpolation import regridded
from zoo.models import BasisAfterFunctional, OperatorNetwork
from zoo.serving.exporting.choosing import graph_of
from zoo.tasks import OperatorRegression

pytestmark = [
    pytest.mark.usefixtures("in_scratch"),
    pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|validation_step)"),
]
SMALL = {"width": 4, "depth": 1, "modes": 4}


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def pairs(arrays, **options):
    np.savez("pairs.npz", **arrays)
    return FunctionPairs("pairs.npz", **options)


def model_of(data, folder, network=OperatorNetwork, **arguments):
    torch.manual_seed(0)
    return saved(network, data, folder, **arguments or SMALL)


def waves(x):
    return noise(12, 3) @ np.sin(np.arange(1, 4)[:, None] * x + 1)


def test_the_loss_and_the_score_are_free_of_each_channels_unit_and_offset():
    results, (a, u) = [], (noise(20, 8), noise(20, 2, 8))
    for unit, offset in (1, 0), ([[1e4], [1e-3]], [[300], [0.2]]), ([[10], [1]], [[1.7e9], [0]]):
        data = pairs({"a": a + np.max(offset), "u": u * unit + offset})
        torch.manual_seed(0)
        task = OperatorRegression(OperatorNetwork(1, 2, **SMALL))
        fitted = trainer(max_epochs=2)
        fitted.fit(task, data)
        (scores,) = fitted.test(task, data, verbose=False)
        results.append((scores["test_standardised_l2"], task.twin_example(first_batch(data))[1]))
        x, y, _ = next(iter(data.test_dataloader()))
        plain = ((task(**x) - y).flatten(1).norm(dim=1) / y.flatten(1).norm(dim=1)).mean()
        assert scores["test_relative_l2"] == pytest.approx(plain.item(), 1e-4)
    for score, twin_targets in results:
        assert score == pytest.approx(results[0][0], 1e-3)
        assert_allclose(twin_targets, results[0][1], atol=1e-3)
    assert results[0][0] > 0.95


def test_the_mean_scores_one_and_a_target_at_the_mean_is_counted():
    task = OperatorRegression(Formula(), None, None, [300, 0], [2, 1e-3], error="standardised")
    mean, std = torch.tensor([[300.0], [0]]), torch.tensor([[2], [1e-3]])
    y = mean + std * torch.randn(2, 2, 8) * torch.tensor([1, 0]).view(2, 1, 1)
    prediction = mean + std * torch.tensor([0, 0.5]).view(2, 1, 1).expand_as(y)
    errors, is_small = task.errors(prediction, (None, y, torch.ones(1, 1, 8)))
    assert (errors.tolist(), is_small.tolist()) == (pytest.approx([1, 5], 1e-4), [False, True])


def test_a_benchmark_keeps_the_papers_error():
    assert (
        task_for(GeneratedOperator("derivative", 8, 4, 2, refinements=())).metric == "relative_l2"
    )


@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize("scattered", [False, True])
def test_offsets_of_values_and_coordinates_change_no_prediction(tmp_path, twin, scattered):
    answers, x = [], np.linspace(0, 1, 12) ** 2
    for offset in 0, 1.7e9:
        place = {"points": np.stack([x, np.cos(40 * x)], 1)} if scattered else {"x": x}
        arrays = {"a": waves(x), "u": waves(x) ** 2, "params": noise(12)} | place
        data = pairs(arrays := {key: array + offset for key, array in arrays.items()})
        model = model_of(data, tmp_path, BasisAfterFunctional, modes=3, width=8, twin=twin)
        fields = model.predict(arrays)
        answers.append(fields.values - offset)
        (name,) = place
        assert_allclose(fields.coordinates[name], arrays[name], rtol=0, atol=1e-6)
        if not twin:
            graph, (inputs, _, _) = graph_of(model, None), data.splits.tests["test"][0]
            example = graph.example(2, 5).inputs
            assert example["values"].dtype == inputs["values"].dtype
    assert_allclose(*answers, atol=2e-3)


def test_a_constant_channel_is_ignored_and_a_constant_target_is_met(tmp_path):
    u = np.stack([noise(9, 8), np.full((9, 8), 1e-6)], 1)
    arrays = {"a": noise(9, 8), "u": u, "params": np.where(np.arange(9) % 2, 0.3, 0.1 + 0.2)}
    model = model_of(pairs(arrays), tmp_path)
    expected = model.predict(arrays).values
    assert_allclose(expected[:, 1], 1e-6, 1e-6)
    with pytest.warns(UserWarning, match=r"always 0\.3 in training"):
        assert_allclose(model.predict(arrays | {"params": np.array(400.0)}).values, expected)


def test_given_weights_may_have_any_unit(tmp_path):
    answers = []
    for unit in 1, 1e4:
        arrays = {"a": noise(9, 8), "u": noise(9, 8), "weights": unit * (1 + np.arange(8))}
        answers.append(model_of(pairs(arrays), tmp_path).predict(arrays).values)
    assert_allclose(*answers, atol=1e-5)


def test_without_coordinates_another_resolution_is_refused(tmp_path):
    model = model_of(pairs({"a": noise(9, 8), "u": noise(9, 8)}), tmp_path)
    np.savez("fine.npz", a=noise(9, 16), u=noise(9, 16))
    for call in [
        lambda: FunctionPairs("pairs.npz", "fine.npz").load(),
        lambda: model.predict("fine.npz"),
        lambda: model.predict(noise(9, 8), resolution=16),
        lambda: model.predict({"a": noise(9, 16), "x": np.linspace(0, 1, 16)}),
        lambda: model.predict({"a": noise(9, 8), "queries": np.array([0.1, 0.2, 0.9])}),
        lambda: model(torch.randn(2, 16)),
        lambda: graph_of(model, "scattered"),
    ]:
        with pytest.raises(ValueError, match="spacing"):
            call()
    own = model.predict({"a": noise(9, 8), "x": np.linspace(0, 1, 8)})
    assert_allclose(own.values, model.predict(noise(9, 8)).values)

    graph = graph_of(model, None)
    assert graph.inputs["values"] == ("batch", 1, 8)
    inputs, expected = graph.example(2, 5)
    assert expected.isfinite().all()
    assert graph(**inputs | {"points_0": torch.linspace(0, 1, 8)}).isnan().all()


@pytest.mark.parametrize(
    ("spacing", "axis"),
    [
        ("open", lambda n: np.arange(n) / n),
        ("closed", lambda n: np.linspace(0, 1, n)),
        ("centred", lambda n: (np.arange(n) + 0.5) / n),
    ],
)
def test_a_spacing_that_is_told_late_places_both_grids(tmp_path, spacing, axis):
    coarse, fine = axis(17), axis(51 if spacing != "closed" else 49)
    model = model_of(pairs({"a": waves(coarse), "u": waves(coarse) ** 2}), tmp_path)
    fields = model.predict(waves(fine), spacing=spacing)
    assert_allclose(fields.coordinates["x"], fine, atol=1e-6)
    shared = fields.values[:, int(spacing == "centred") :: 3]
    assert_allclose(
        shared, model.predict(waves(coarse)).values, atol=0.03 if spacing == "open" else 1e-4
    )


def test_values_without_points_lie_as_trainings_did(tmp_path):
    model = model_of(pairs({"a": noise(9, 8), "u": noise(9, 8)}, spacing="closed"), tmp_path)
    values = torch.randn(2, 1, 20)
    torch.testing.assert_close(model(values), model(values, (torch.linspace(0, 1, 20),)))


@pytest.mark.parametrize(
    ("model", "shapes", "modes"),
    [
        ({}, [(8,), (8,)], (6, None)),
        ({}, [(40, 8), (40, 8)], ((12, 6), None)),
        ({"out_basis": "legendre"}, [(40,), (25,)], (12, 10)),
        ({"class_path": "BasisAfterFunctional"}, [(8,), (40,)], (6, 12)),
        ({"modes": 20}, [(8,), (8,)], (20, None)),
    ],
)
def test_a_recipe_takes_no_more_modes_than_the_grid_holds(model, shapes, modes):
    np.savez("pairs.npz", a=noise(9, *shapes[0]), u=noise(9, *shapes[1]))
    task, _ = zoo.from_recipe("pairs/operator", model=model, data={"path": "pairs.npz"})
    arguments = zoo.models.registry.origin_of(task.model)[1]
    assert (arguments["modes"], arguments["out_modes"]) == modes


@given(st.integers(2, 12), st.integers(0, 2**31))
def test_regridding_is_exact_for_cubics(count, seed):
    random = np.random.default_rng(seed)
    old, new = np.cumsum(0.5 + random.random(count)) / 18, random.random(9)
    nodes = np.linspace(0, 1, min(count, 4))
    function = BarycentricInterpolator(nodes, random.normal(size=len(nodes)))
    values, old, new = map(torch.from_numpy, (function(old), old, new))
    assert_allclose(regridded(values, [old], [new], [(0, 1)], False), function(new), atol=1e-7)


@pytest.mark.parametrize("old", [torch.arange(16) / 16, torch.linspace(0, 1, 17)])
def test_periodic_regridding_joins_the_ends(old):
    new = torch.linspace(0, 1, 50)
    found = regridded(torch.sin(2 * torch.pi * old + 1), [old], [new], [(0, 1)], True)
    assert_allclose(found, torch.sin(2 * torch.pi * new + 1), atol=1e-5)


def burgers(start, steps):
    """By a spectral Runge-Kutta solver, with the viscosity and the time step of the data."""
    k = 2j * np.pi * np.arange(len(start) // 2 + 1)

    def rate(u):
        return np.fft.irfft(-k * np.fft.rfft(u**2) / 2 + 0.01 * k**2 * np.fft.rfft(u))

    u, dt = start, 0.06 / 40
    for _ in range(40 * steps):
        u = u + dt * rate(u + dt / 2 * rate(u))
    return u


@pytest.mark.parametrize("points", [24, 64])
def test_the_shipped_stepper_follows_the_equation_on_a_finer_grid(points):
    stepper, start = (
        zoo.load("burgers/stepper"),
        0.3 * np.sin(2 * np.pi * np.arange(points) / points),
    )
    frames = stepper.predict(start, steps=100).values
    assert np.abs(frames).max() < 0.3
    assert_allclose(frames[15], burgers(start, 16), atol=0.004)
    values = torch.from_numpy(start).float()[None]
    assert_allclose(stepper.task.rollout(values, 16)[0, :, 0].detach(), frames[:16], atol=1e-6)
    assert_allclose(stepper(values)[0, 0].detach(), frames[0], atol=1e-6)
    with pytest.raises(ValueError, match="whole grid"):
        stepper.predict({"y": start, "mask": np.arange(points) > 0})
    with pytest.raises(ValueError, match="layout grid"):
        graph_of(stepper, "weighted-grid")


@pytest.fixture
def forced():
    f = noise(12, 9, 8)
    return {"u": f.cumsum(1) - f, "f": f, "x": np.arange(8) / 8, "t": 1.7e9 + np.arange(9) / 10}


def test_a_rollout_takes_the_forcing_of_each_step(forced):
    data = pairs(forced, trajectories="u", inputs="f")
    model = Formula(lambda values: values[:, 1:2])
    task = OperatorRegression(model, history=1, forcing_channels=2)
    x, y, _ = batch = first_batch(data)
    torch.testing.assert_close(task.predict(batch), y)
    torch.testing.assert_close(task.rollout(x["values"], 8, forcing=x["forcing"]), y)
    with pytest.raises(ValueError, match="needs a forcing of 2 channels"):
        task.rollout(x["values"], 8)


@pytest.mark.parametrize("twin", [False, True])
def test_a_forced_stepper_predicts_for_as_long_as_its_forcing_lasts(forced, tmp_path, twin):
    data = pairs(forced, trajectories="u", inputs="f", time_stride=2)
    model = model_of(data, tmp_path, BasisAfterFunctional, modes=3, width=8, twin=twin)
    expected, test = served(model, data)[0][:, :, 0], data.splits.tests["test"].samples
    assert_allclose(model.predict(forced).values[test], expected, atol=1e-4)
    start = {"u": forced["u"][test[0], 0], "f": forced["f"][test[0], :7], "t": forced["t"][:7]}
    fields = model.predict(start)
    assert_allclose(fields.values, expected[0, :3], atol=1e-4)
    assert_allclose(fields.coordinates["t"] - 1.7e9, [0.2, 0.4, 0.6], atol=1e-5)
    finer = model.predict({"u": start["u"].repeat(2), "f": start["f"].repeat(2, 1)})
    assert_allclose(finer.values[:, ::2], fields.values, atol=1e-4)
    with pytest.raises(DataError, match="lasts for 3 steps, and not for 4"):
        model.predict(start, steps=4)
    with pytest.raises(DataError, match="does not rise by"):
        model.predict(start | {"t": np.arange(7.0)})


def test_an_exported_stepper_steps_as_predict_does_on_any_grid(forced, tmp_path):
    forced["u"] += 1.7e9
    model = model_of(
        pairs(forced, trajectories="u", inputs="f"), tmp_path, width=2, depth=0, modes=3
    )
    assert model.export("model.pt2")["forcing_channels"] == 2
    graph = graph_of(model, None)
    assert graph.size_of(graph.example(2, 5).expected) < 100
    u, f = 1.7e9 + noise(2, 20), noise(2, 2, 20)
    values = torch.from_numpy(np.concatenate([u[:, None], f], 1))
    found = torch.export.load("model.pt2").module()(values=values, points_0=torch.arange(20) / 20)
    assert_allclose(found, model.predict({"u": u, "f": f}).values, rtol=0, atol=1e-4)


def test_the_default_modes_of_a_network_built_by_hand_must_fit_the_grid():
    data = pairs({"a": noise(12, 8), "u": noise(12, 1, 8)})

    def fit(**modes):
        task = OperatorRegression(OperatorNetwork(1, 1, width=4, depth=1, **modes))
        trainer(max_steps=1).fit(task, data)

    with pytest.raises(ValueError, match="with modes=6"):
        fit()
    with pytest.warns(UserWarning, match="too many for a grid"):
        fit(modes=12)
