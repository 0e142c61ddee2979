"""Public calls leave the caller's process as they found it."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from torch import nn

import zoo

pytestmark = pytest.mark.usefixtures("in_scratch")

FEW = {"max_train_samples": 12, "max_test_samples": 4}
BRIEF = {"max_epochs": 1, "enable_progress_bar": False}


def state():
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state()[1].tolist(),  # noqa: NPY002
        "python": random.getstate(),
        "environment": dict(os.environ),
        "path": list(sys.path),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
    }


def test_a_comparison_and_the_use_of_its_model_change_nothing():
    Path("lab").mkdir()
    Path("lab/state_nets.py").write_text("from zoo.models import MLP")
    Path("lab/r.yaml").write_text("model: {class_path: state_nets.MLP, width: 4}\ndata: Digits")
    trainer = BRIEF | {"deterministic": True}
    before = state()
    zoo.compare("lab/r.yaml", FEW, trainer=trainer, predictors=["network"], out="out")
    assert state() == before
    model = zoo.load("out")
    model.predict(torch.zeros(2, 1, 8, 8))
    model.save("model.safetensors")
    zoo.from_recipe("lab/r.yaml", data=FEW, pretrained="out")
    assert state() == before


def test_a_comparison_that_fails_changes_nothing():
    before = state()
    with pytest.raises(ValueError, match="missing"):
        zoo.compare("table/continuous-mlp", {"path": "missing.csv"})
    assert state() == before


def test_repeats_without_a_seed_differ():
    x = torch.randn(20, 2)
    options = {"trainer": BRIEF, "predictors": ["network"], "seed_everything": False}
    rows = [zoo.compare(lambda: nn.Linear(2, 1), (x, x[:, 0]), **options) for _ in range(2)]
    assert rows[0].test[0] != rows[1].test[0]


def test_a_recipe_trains_from_its_own_seed():
    def weights(**overrides):
        few = FEW | {"batch_size": 4}
        task, data = zoo.from_recipe("digits/convnet", data=few, model={"width": 4}, **overrides)
        torch.seed()
        Trainer(logger=False, enable_checkpointing=False, **BRIEF).fit(task, data)
        return next(task.parameters())

    assert torch.equal(first := weights(), weights())
    assert not torch.equal(first, weights(seed_everything=1))
