"""A frozen body stays frozen through every kind of file."""

import pytest
import torch
from pytorch_lightning import Trainer

import zoo
from tests.models.shipped import tiny
from zoo.saving.transfer import freeze_all_but
from zoo.tasks import Classification

pytestmark = pytest.mark.usefixtures("in_scratch")


def fitted(task, data, epochs, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=epochs, accelerator="cpu", enable_model_summary=False, **quiet)
    trainer.fit(task, data, **options)
    return trainer


def trained_names(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


def test_training_goes_on_with_the_head_alone():
    few = {"max_train_samples": 20, "max_test_samples": 10}
    source = zoo.from_recipe("digits/convnet", model={"width": 4, "depth": 2}, data=few)
    zoo.save(source[0], "source.safetensors", source[1])
    tuning = {"pretrained": "source.safetensors", "freeze_body": True, "task.schedule": "constant"}
    task, data = zoo.from_recipe("digits/convnet", **tuning, data=few)
    fitted(task, data, 1).save_checkpoint("tuned.ckpt")
    loaded = Classification.load_from_checkpoint("tuned.ckpt")
    fitted(loaded, data, 2, ckpt_path="tuned.ckpt")
    for before, after in zip(task.parameters(), loaded.parameters(), strict=True):
        assert torch.equal(before, after) != before.requires_grad
    assert trained_names(zoo.load("tuned.ckpt").task) == trained_names(task)


def test_running_statistics_stay_too_until_the_body_is_thawed():
    def moves(model):
        norm = next(m for m in model.train().modules() if isinstance(m, torch.nn.BatchNorm1d))
        norm(1 + torch.randn(4, norm.num_features))
        return bool(norm.running_mean.any())

    network = tiny("pccn", norm="batch")
    freeze_all_but(network, {trained_names(network)[-1].rpartition(".")[0]})
    zoo.save(Classification(network), "model.safetensors")
    for given in None, tiny("pccn", norm="batch"), Classification(tiny("pccn", norm="batch")):
        model = zoo.load("model.safetensors", given).model
        assert trained_names(model) == trained_names(network)
        assert not moves(model)
    thawed = zoo.create_model("model.safetensors", pretrained=True)
    assert all(weight.requires_grad for weight in thawed.parameters())
    assert moves(thawed)


def test_what_an_architecture_freezes_is_not_thawed():
    zoo.save(network := tiny("convnet", depth=3, train_ends=False), "model.safetensors")
    again = zoo.create_model("model.safetensors", pretrained=True)
    assert trained_names(again) == trained_names(network)


def test_a_task_that_was_frozen_for_predicting_can_be_trained_again():
    (task := Classification(tiny("mlp"))).freeze()
    zoo.save(task, "model.safetensors")
    assert all(weight.requires_grad for weight in zoo.load("model.safetensors").parameters())
