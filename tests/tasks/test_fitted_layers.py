"""A network's whitening is fitted to the training samples alone, however the network is run."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import zoo
from datamodules import Tensors
from zoo.layers import PatchWhitening, fit_layers, simd
from zoo.tasks import Classification, KernelBaseline
from zoo.training.trainer import build_trainer

pytestmark = pytest.mark.usefixtures("in_scratch")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def task():
    return Classification(zoo.models.BlurredConvNet((2, 5, 5), 2, width=4, cells=(3, 2)), 2)


def samples():
    return torch.randn(24, 2, 5, 5).cumsum(2), torch.arange(24) % 2


def assert_fitted_to(model, x):
    expected = fit_layers(PatchWhitening(2), torch.cat([x, x.flip(-1)]))
    torch.testing.assert_close(model.whitening.filters.float(), expected.filters)


def training_inputs(data):
    return torch.cat([x for x, _ in data.loader(data.splits.train)])


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_fits_it_to_a_plain_loader():
    x, y = samples()
    loader = DataLoader(TensorDataset(x, y), batch_size=5)
    pl.Trainer(max_steps=1, **QUIET).fit(trained := task(), loader)
    assert_fitted_to(trained.model, x)


def test_a_twin_gets_it_from_the_training_part_of_a_datamodule():
    twin, data = KernelBaseline(task()), Tensors(samples())
    pl.Trainer(max_epochs=1, **QUIET).fit(twin, datamodule=data)
    x = training_inputs(data)
    assert len(x) < 24
    assert_fitted_to(twin.predictor.kernel.network(), x)


@pytest.mark.parametrize(("has_bfloat16", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_the_precision_auto_follows_the_processor(has_bfloat16, precision, monkeypatch, tmp_path):
    monkeypatch.setattr(simd, "HAS_BFLOAT16", has_bfloat16)
    options = {"precision": "auto", "accelerator": "cpu", "devices": 1, "num_nodes": 1}
    assert build_trainer(options, tmp_path).precision == precision
