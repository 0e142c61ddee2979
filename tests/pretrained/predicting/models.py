"""Untrained models that have been through a file: the two paths must agree for any weights."""

import pandas as pd
import torch
from pytorch_lightning import Trainer

import zoo
from zoo.serving.predicting import write_predictions
from zoo.tasks import KernelBaseline
from zoo.tasks.task import TASKS
from zoo.training.linking import link


def saved(network, data, folder, twin=False, **arguments):
    model = link(network, arguments, data)
    task = TASKS[data.description.task](model, **data.description.task_arguments)
    if twin:
        task = KernelBaseline(task, "nngp", ridge=1e-3, kinds=["nngp"])
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(task, data)
    zoo.save(task, folder / "model.safetensors", data)
    return zoo.load(folder / "model.safetensors")


def served(model, data, name="test"):
    """The outputs for a test set, by the datamodule's path."""
    outputs = [model.outputs(batch) for batch in data.loader(data.splits.tests[name])]
    parts = zip(*outputs, strict=True)
    return [None if part[0] is None else torch.cat(part).numpy() for part in parts]


def run(model, *paths, out, **options):
    """The failures' messages."""
    return [str(error) for _, error in write_predictions(model, paths, out, **options).failures]


def read_csv(path, **options):
    return pd.read_csv(path, encoding="utf-8-sig", keep_default_na=False, **options)
