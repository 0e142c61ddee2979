import numpy as np
import pandas as pd
import pytest
import torch

import zoo
from datamodules import Table, Tensors
from zoo.data.statistics import column_statistics

SHARES = np.random.default_rng(0).dirichlet([1, 1, 1], 200)
NOISE = np.random.default_rng(1).normal(size=200)
SINGLE = SHARES.astype("float32").sum(1)


@pytest.mark.parametrize(
    "column",
    [SHARES.sum(1), SHARES.sum(1) - 1, SINGLE, SINGLE.astype(str).astype(float), 0 * NOISE + 0.1],
    ids=["sum", "difference", "float32", "float32 as text", "equal"],
)
def test_rounding_is_no_variation(column):
    assert column_statistics(torch.tensor(column)[:, None])[1] == 0


@pytest.mark.parametrize(
    "column",
    [1.7e9 + 1e-3 * NOISE, 1.7e9 + 128 * (NOISE > 0), 1e-19 * NOISE, 48.1 + 1e-6 * NOISE.round()],
)
def test_a_small_variation_counts(column):
    mean, std = column_statistics(torch.tensor(column)[:, None])
    np.testing.assert_allclose([mean[0], std[0]], [column.mean(), column.std()], rtol=1e-3)


def exported(model, folder):
    model.export(folder / "model.pt2")
    return torch.export.load(folder / "model.pt2").module().requires_grad_(False)


def test_constant_columns_have_no_effect_and_offsets_survive_saving_and_export(tmp_path):
    frame = pd.DataFrame({"a": NOISE, "total": SHARES.sum(1), "fixed": 5e3, "y": 1.7e9 + NOISE})
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = Table(tmp_path / "t.csv")
    task = zoo.tasks.Regression(zoo.models.MLP(3, 1), **data.description.task_arguments)
    zoo.save(task, tmp_path / "m.safetensors", data)
    model, changed = zoo.load(tmp_path / "m.safetensors"), frame.assign(total=0.9999999, fixed=6e3)
    expected = model.predict(frame).predicted_y.to_numpy()
    assert len(set(expected)) > 100
    assert model.predict(changed).predicted_y.tolist() == expected.tolist()
    found = exported(model, tmp_path)(x=torch.tensor(changed.to_numpy()[:, :3]))
    np.testing.assert_allclose(found[:, 0] - 1.7e9, expected - 1.7e9, atol=1e-4)


def test_an_export_centres_tensors_before_it_rounds_them(tmp_path):
    x = 1.7e9 + NOISE[:, None]
    data = Tensors((x, NOISE))
    zoo.save(zoo.tasks.Regression(zoo.models.MLP(1, 1)), tmp_path / "m.safetensors", data)
    model = zoo.load(tmp_path / "m.safetensors")
    expected = model.predict(x).iloc[:, 0]
    assert len(set(expected)) > 100
    np.testing.assert_allclose(
        exported(model, tmp_path)(x=torch.tensor(x))[:, 0], expected, atol=1e-5
    )
