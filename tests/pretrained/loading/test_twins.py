"""Fitted twins as files."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import zoo
from datamodules import GeneratedMeshes, GeneratedOperator, Tensors
from tests.models.shipped import example, tiny
from tests.pretrained.loading.examples import Net, batch_of, fitted, header_of
from zoo.cli import main
from zoo.serving.loading import load_trained
from zoo.tasks import Classification, KernelBaseline, OperatorRegression, Regression
from zoo.training.linking import link


@pytest.fixture
def file(tmp_path):
    return tmp_path / "twin.safetensors"


def regressor_cases():
    clouds = tiny("pccn", norm="plain-layer", pooling="mean", points=(8, 4), k=4)
    operator = tiny("basis-after-functional")
    frozen = tiny("convnet", depth=2, readout="flatten", train_ends=False)
    return {
        "ntk": ("mlp", zoo.infinite_width(tiny("mlp"), "ntk", 1.3, 0.2), {}),
        "intercept": (
            "mlp",
            zoo.infinite_width(tiny("mlp")),
            {"fit_intercept": True, "noise": 0.1},
        ),
        "sign": ("mlp", zoo.SignKernel(20), {"kind": "nngp", "fit_intercept": True}),
        "frozen": ("convnet", zoo.infinite_width(frozen, backend="plain"), {"kind": "nngp"}),
        "functions": ("operator-network", zoo.infinite_width(operator), {"ridge": 1e-3}),
        "clouds": ("pccn", zoo.infinite_width(clouds, rank=4), {}),
    }


def test_a_regressor_gives_the_same_mean_and_deviation(file):
    for case, (name, kernel, options) in regressor_cases().items():
        x, new = example(name, 3), example(name, 3)
        count = zoo.data.batches.count(x)
        y = torch.randn(count, 3, *kernel.output_positions(x))
        gp = zoo.KernelRegressor(kernel, **options).fit(x, y)
        zoo.save(gp, file)
        loaded = zoo.load(file)
        assert loaded.kind == gp.kind
        ours, theirs = (side.predict(new, return_std=True) for side in (gp, loaded))
        assert all(map(torch.equal, ours, theirs)), case
    with pytest.raises(ValueError, match="bare KernelRegressor"):
        load_trained(file)


def test_arrays_of_one_target_give_arrays(file):
    x = np.random.default_rng(0).normal(size=(9, 5))
    gp = zoo.KernelRegressor(zoo.infinite_width(tiny("mlp"))).fit(x, x[:, 0])
    zoo.save(gp, file)
    np.testing.assert_array_equal(zoo.load(file).predict(x + 1), gp.predict(x + 1), strict=True)


def test_a_costly_gram_matrix_is_in_the_file_and_a_cheap_one_is_not(file, monkeypatch):
    x = example("mlp")
    gp = zoo.KernelRegressor(zoo.infinite_width(tiny("mlp"))).fit(x, x[:, 0])
    zoo.save(gp, file)
    assert "/twin/grams/0" not in header_of(file)
    monkeypatch.setattr("zoo.inference.posterior._SAVED_WORK", 0)
    zoo.save(gp, file)
    monkeypatch.setattr(
        "zoo.inference.solvers.gram.GramSolver.matrices", lambda *_: pytest.fail("Computed")
    )
    assert torch.equal(zoo.load(file).predict(x + 1, True)[1], gp.predict(x + 1, True)[1])


def test_a_users_class_must_give_the_same_kernel(file):
    x = torch.randn(6, 64)
    gp = zoo.KernelRegressor(zoo.infinite_width(Net(32))).fit(x, x[:, 0])
    zoo.save(gp, file)
    assert torch.equal(zoo.load(file, model=Net(32)).predict(x + 1), gp.predict(x + 1))
    with pytest.raises(ValueError, match="another kernel"):
        zoo.load(file, model=Net(32, nn.Tanh))


def test_what_cannot_be_saved_says_why(file):
    with pytest.raises(ValueError, match="kernel is precomputed"):
        zoo.save(zoo.KernelRegressor("precomputed").fit(torch.eye(3), torch.ones(3)), file)
    with pytest.raises(RuntimeError, match="not solved yet"):
        zoo.save(KernelBaseline(Classification(tiny("mlp"), 3)), file)
    assert not file.exists()


def test_a_twins_lightning_checkpoint_is_not_taken_for_a_model(digits, tmp_path):
    twin = KernelBaseline(Classification(Net(32), 10))
    fitted(twin, digits).save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    with pytest.raises(ValueError, match="holds no solution"):
        zoo.load(tmp_path / "a.ckpt", model=twin)


def test_a_baselines_deviation_is_the_calibrated_one_in_the_datas_units(file):
    x = torch.randn(40, 3)
    data, model = Tensors((x, 500 + 20 * x.sum(1).sin())), zoo.models.MLP(3, 1)
    task = Regression(model, **data.description.task_arguments)
    fitted(twin := KernelBaseline(task, "nngp", ridge=0.01), data)
    zoo.save(twin, file)
    mean, std = zoo.load(file).outputs(batch := batch_of(data))
    assert torch.equal(mean, twin.predict(batch))

    train = next(iter(data.loader(data.splits.train)))
    gp = zoo.KernelRegressor(zoo.infinite_width(model), "nngp", 0.01).fit(train[0], train[1])
    expected = gp.predict(batch[0], return_std=True)[1].flatten().double()
    assert task.target_std > 5
    torch.testing.assert_close(std[:, 0], expected, rtol=1e-5, atol=0)


def test_padded_meshes_keep_their_rows_out_of_the_deviation(file):
    data = GeneratedMeshes(nodes=8, train_samples=5, test_samples=2, refinements=())
    model = link(zoo.models.OperatorNetwork, {"width": 4, "depth": 0, "modes": 3}, data)
    task = OperatorRegression(model, **data.description.task_arguments)
    fitted(twin := KernelBaseline(task, ridge=0.01), data)
    zoo.save(twin, file)
    mean, std = zoo.load(file).outputs(batch := batch_of(data))
    assert torch.equal(mean, twin.predict(batch))

    x, y = task.twin_example(next(iter(data.loader(data.splits.train))))
    assert y.isnan().any()
    gp = zoo.KernelRegressor(twin.predictor.kernel, ridge=0.01).fit(x, y)
    expected = gp.predict(task.twin_example(batch)[0], return_std=True)[1] * task.target_std
    torch.testing.assert_close(std, expected)


def test_a_twin_of_vectors_gives_a_functions_deviation_by_channel(file):
    data = GeneratedOperator("fourier", 8, train_samples=6, test_samples=3, refinements=())
    task = OperatorRegression(link(zoo.models.MLP, {}, data), **data.description.task_arguments)
    fitted(twin := KernelBaseline(task, ridge=0.01), data)
    zoo.save(twin, file)
    mean, std = zoo.load(file).outputs(batch := batch_of(data))
    assert mean.shape == std.shape == (3, 2, 8)
    own = twin.predictor.regressor("ntk").predict(task.twin_example(batch)[0], return_std=True)[1]
    torch.testing.assert_close(std, own.view(3, 2, 8) * task.target_std[:, None])


def test_a_rollout_has_each_steps_deviation(file):
    model = zoo.models.BasisAfterFunctional(1, 1, modes=4)
    task, x = OperatorRegression(model, target_std=[3.0], history=1), torch.randn(6, 1, 8)
    loader = [({"values": x}, x.roll(1, -1)[:, None], torch.ones(6, 1, 8))]
    fitted(twin := KernelBaseline(task, ridge=0.01), torch.utils.data.DataLoader(loader, None))
    zoo.save(twin, file)
    loaded = zoo.load(file)
    mean, std = loaded.outputs(({"values": x + 1}, torch.zeros(6, 2, 1, 8), None))
    assert torch.equal(mean, loaded.task.rollout(x + 1, 2))
    second = loaded.outputs(({"values": mean[:, 0]}, torch.zeros(6, 1, 1, 8), None))
    assert torch.equal(std[:, 1:], second.std)


def test_a_twin_without_a_deviation_still_gives_its_mean(digits, file, monkeypatch):
    task, batch = Classification(zoo.models.MLP(64, 10), 10), batch_of(digits)
    fitted(twin := KernelBaseline(task, solver="nystrom", landmarks=20), digits)
    zoo.save(twin, file)
    mean, std = zoo.load(file).outputs(batch)
    assert std is None
    assert torch.equal(mean, twin.predict(batch))

    fitted(twin := KernelBaseline(task), digits)
    zoo.save(twin, file)
    monkeypatch.setattr("zoo.inference.solvers.exact.ExactSolver.held_bytes", lambda *_: 10**18)
    with pytest.warns(UserWarning, match="deviation is left out"):
        mean, std = zoo.load(file).outputs(batch)
    assert std is None
    assert torch.equal(mean, twin.predict(batch))


def test_a_comparison_leaves_files_that_score_as_its_rows(digits, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.comparison.experiment.draw", lambda *_, **__: [])
    options = {"model": {"width": 8}, "trainer": {"max_epochs": 1}}
    zoo.compare("digits/continuous-mlp", digits, out=tmp_path, **options)
    (x, y), folder = batch_of(digits), tmp_path / "digits-continuous-mlp"
    sources = tmp_path, folder / "ntk.safetensors", folder / "nngp.safetensors"
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    for source, row in zip(sources, rows, strict=True):
        loaded = zoo.load(source)
        assert loaded.is_twin == (row["predictor"] != "network")
        assert loaded.preparation is not None
        assert (loaded(x).argmax(1) == y).double().mean() == pytest.approx(row["test"])


def test_a_twin_too_large_to_save_leaves_a_note_and_its_scores(digits, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.comparison.experiment.draw", lambda *_, **__: [])
    monkeypatch.setattr("zoo.serving.storing._LARGEST_TWIN", 100)
    assert len(zoo.compare("digits/continuous-mlp", digits, out=tmp_path, predictors=["ntk"])) == 1
    assert "The twin is not saved" in (tmp_path / "results.json").read_text()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_zoo_predict_writes_a_twins_deviation_unless_told_not_to(in_scratch, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.comparison.experiment.draw", lambda *_, **__: [])
    rows = "".join(f"{at},{at % 2},{300 * at}\n" for at in range(30))
    (tmp_path / "t.csv").write_text(f"size,odd,price\n{rows}")
    (tmp_path / "new.csv").write_text("size,odd\n10.5,0\n200,0\n")
    words = "compare table/continuous-mlp --data.path t.csv --predictors [nngp] --out run"
    assert main([*words.split(), "--data.numeric", "[size]"]) == 0
    assert main(["predict", "run", "new.csv", "--out", "both"]) == 0
    assert main(["predict", "run", "new.csv", "--out", "mean", "--mean-only"]) == 0
    both, mean = (pd.read_csv(next((tmp_path / out).iterdir())) for out in ("both", "mean"))
    assert both.iloc[0, -2] == pytest.approx(3150, rel=0.05)
    assert both.iloc[1, -1] > 10 * both.iloc[0, -1] > 0  # far from the training rows
    assert mean.equals(both.iloc[:, :-1])
