"""Small trained tasks, and ways to damage their files."""

import json

import torch
from pytorch_lightning import Trainer
from torch import nn

from zoo.saving import format


class Net(nn.Module):
    """A user's own class. One of its layers has the name that DDP gives to all of them."""

    def __init__(self, width=6, activation=nn.ReLU):
        super().__init__()
        self.module = nn.Sequential(nn.Linear(64, width), activation())
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.module(x.flatten(1)))


def fitted(module, data, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = quiet | {"max_epochs": 1, "enable_model_summary": False} | options
    trainer = Trainer(**options, accelerator="cpu", num_sanity_val_steps=0)
    trainer.fit(module, data)
    return trainer


def batch_of(data):
    return next(iter(data.loader(data.splits.tests["test"])))


@torch.no_grad()
def predicted(task, data):
    return task.eval().predict(batch_of(data))


def rewrite(file, change):
    """With a right checksum."""
    document, weights = format.read(file)
    change(document, weights)
    format.write(file, document, weights)


def header_of(file):
    content = file.read_bytes()
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
