"""The zoo in a project that has a package `datamodules` of its own, which hides ours."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import pytest, torch, zoo, datamodules
from zoo.training.data_sets import is_ours

x = torch.randn(60, 3)
rows = zoo.compare(zoo.models.MLP(3, 1), (x, x[:, 0]), predictors=["ntk"])
assert rows.test[0] < 0.3
assert len(zoo.load("modelnet10/pccn").predict(torch.randn(2, 1024, 3))) == 2
for name in ("Digits", "datamodules.Digits"):
    with pytest.raises(ValueError, match="__init__.py hides"):
        zoo.from_recipe("digits/convnet", data=name)
_, data = zoo.from_recipe("digits/continuous-mlp", data="datamodules.Mine")
assert type(data) is datamodules.Mine and not is_ours(datamodules.Mine)
"""
PACKAGE = """
import torch
from zoo.data.tensors import Tensors

class Mine(Tensors):
    def __init__(self):
        super().__init__((torch.randn(20, 3), torch.randn(20)))
"""


def test_all_but_our_data_sets_work(in_scratch):
    Path("datamodules").mkdir()
    Path("datamodules/__init__.py").write_text(PACKAGE)
    Path("train.py").write_text(SCRIPT)
    run = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
