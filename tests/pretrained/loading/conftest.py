import shutil
from typing import NamedTuple

import pytest
import torch

import zoo
from datamodules import Digits
from tests.pretrained.loading.examples import batch_of, fitted, predicted
from zoo.tasks import Classification


class Saved(NamedTuple):
    file: object
    checkpoint: object
    batch: object
    expected: object

    def is_given_by(self, loaded):
        return torch.equal(loaded.outputs(self.batch).mean, self.expected)


@pytest.fixture(scope="session")
def digits():
    return Digits(view="vector", max_train_samples=60, max_test_samples=12)


@pytest.fixture(scope="session")
def _saved(digits, tmp_path_factory):
    folder, task = tmp_path_factory.mktemp("saved"), Classification(zoo.models.MLP(64, 10, 6), 10)
    fitted(task, digits).save_checkpoint(folder / "model.ckpt", weights_only=False)
    zoo.save(task, folder / "model.safetensors")
    return folder, predicted(task, digits)


@pytest.fixture
def saved(_saved, digits, tmp_path):
    """One classifier as a model file and as a checkpoint, in copies that a test may damage."""
    folder = shutil.copytree(_saved[0], tmp_path / "saved")
    return Saved(folder / "model.safetensors", folder / "model.ckpt", batch_of(digits), _saved[1])
