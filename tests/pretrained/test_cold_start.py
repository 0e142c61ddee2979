import subprocess
import sys

import pytest
import torch
from PIL import Image

import zoo
from zoo.saving import catalog, format
from zoo.saving.spec import ModelSpec
from zoo.saving.weights import load_weights
from zoo.tasks import Task

NETWORKS = [name for name in catalog.names() if not catalog.described(name).get("twin")]
SCRIPT = f"""
import sys, zoo
from zoo.cli import main

def loaded():
    slow = "pytorch_lightning torchmetrics torch_geometric torch._dynamo sklearn scipy numba pandas"
    return [name for name in slow.split() if name in sys.modules]

assert main(["predict", "cifar10/convnet", "cat.png", "--no-picture"]) == 0
assert "matplotlib" not in sys.modules
assert main(["predict", "cifar10/convnet", "cat.png"]) == 0
assert not loaded(), loaded()
models = list(map(zoo.load, {NETWORKS}))
assert not loaded(), loaded()
"""


def test_loading_and_predicting_import_only_what_they_need(tmp_path):
    Image.new("RGB", (40, 30), "brown").save(tmp_path / "cat.png")
    run = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True)
    assert not run.returncode, run.stderr.decode()


@pytest.mark.parametrize(
    "name", ["cifar10/convnet", "burgers/stepper", "kitti/pccn-segmentation", "kitti/pccn-flow"]
)
def test_a_loaded_model_builds_the_task_that_was_saved(name):
    document, weights = format.read(catalog.file_of(name))
    expected = Task.from_spec(ModelSpec.from_document(document))
    load_weights(expected, expected.with_own_loss(weights))
    model = zoo.load(name).double()
    network = model.model
    assert not isinstance(model.task_model, Task)
    task = model.task
    assert type(task) is type(expected)
    assert task is model.task is model.task_model
    assert task.model is network
    assert task.task_spec() == expected.task_spec()
    assert not any(module.training for module in task.modules())
    torch.testing.assert_close(task.state_dict(), expected.double().state_dict(), rtol=0, atol=0)
