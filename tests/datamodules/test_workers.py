"""Loaders serve workers that are not forked, and pin their batches for a GPU."""

import copy
import multiprocessing
import pickle
import subprocess
import sys

import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import TensorDataset
from torch.utils.data._utils.pin_memory import pin_memory

from datamodules import (
    DataModule,
    Description,
    Digits,
    GeneratedMeshes,
    GeneratedOperator,
    GeneratedShapes,
    Splits,
)
from zoo.data.points.stacked import StackedClouds
from zoo.tasks import Classification
from zoo.tasks.hooks import BatchHooks, hooked

FEW = {"max_train_samples": 6, "max_test_samples": 4, "batch_size": 2}
SHAPES = {"train_samples": 10, "test_samples": 5, "max_points": 8, "batch_size": 2}


class Own(DataModule):
    views = ("vector",)

    def load(self):
        samples = TensorDataset(torch.arange(24.0)[:, None], torch.arange(24))
        return Splits(Description("classification", {}), samples, samples, {"test": samples})

    def collate(self, samples):
        x, y = super().collate(samples)
        return {"x": (x + self.seed).expand(-1, 3)}, y


class Shifted(GeneratedShapes):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch.pos = batch.pos + self.trainer.testing
        return batch


KINDS = {
    "images": lambda: Digits(**FEW),
    "pixels": lambda: Digits(view="points", **FEW),
    "functions": lambda: GeneratedOperator(train_samples=10, test_samples=4, **FEW),
    "meshes": lambda: GeneratedMeshes(train_samples=10, test_samples=4, **FEW),
    "stacked clouds": lambda: GeneratedShapes(**SHAPES),
    "single clouds": lambda: GeneratedShapes(transform=copy.copy, **SHAPES),
    "own": lambda: Own(batch_size=2, seed=3),
}


def running(data, device="cpu"):
    data.trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    data.trainer.state.status, data.trainer.strategy._root_device = "running", torch.device(device)
    data.trainer.unpicklable = lambda: None
    return data


def tensors(batch):
    plain = tree_map(lambda part: part.to_dict() if hasattr(part, "to_dict") else part, batch)
    return [leaf for leaf in tree_leaves(plain) if isinstance(leaf, torch.Tensor)]


def loaders(data):
    return tree_leaves([data.train_dataloader(), data.test_dataloader(), data.predict_dataloader()])


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_worker_is_sent_holds_no_trainer(kind):
    data = running(KINDS[kind]())
    for loader in loaders(data):
        expected = tensors(next(iter(loader)))
        sent = loader.dataset, loader.collate_fn, loader.worker_init_fn
        vars(loader)["dataset"], loader.collate_fn, _ = pickle.loads(pickle.dumps(sent))
        torch.testing.assert_close(tensors(next(iter(loader))), expected, rtol=0, atol=0)
    assert copy.copy(data).trainer is data.trainer


class Halving(Classification):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch.update({"pos": batch.pos / 2 + self.trainer.current_epoch})


def test_hooks_go_to_a_worker_with_what_their_trainer_is_doing(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "6")  # Lightning refuses it without --ntasks-per-node
    task = Halving(torch.nn.Linear(1, 1), num_classes=2, optimizer=lambda weights: None)
    plain = Shifted(transform=copy.copy, **SHAPES)
    clouds = next(iter(plain.test_dataloader()))
    loader = hooked(plain, task).capped(max_test_samples=5).test_dataloader()
    samples, collate = pickle.loads(pickle.dumps((loader.dataset, loader.collate_fn)))
    assert collate([samples[0], samples[1]]).pos.equal(clouds.pos / 2 + 1)

    monkeypatch.undo()
    trainer = running(plain).trainer
    trainer.training, trainer.fit_loop.epoch_progress.current.completed = True, 3
    hooks = pickle.loads(pickle.dumps(BatchHooks(plain, task, trainer)))
    assert hooks(clouds.clone()).pos.equal(clouds.pos / 2 + 3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_worker_that_is_not_forked_outlasts_the_signals_of_its_job(monkeypatch):
    default = multiprocessing.context._default_context
    monkeypatch.setattr(default, "_actual_context", multiprocessing.get_context("forkserver"))
    data = running(GeneratedShapes(**SHAPES | {"batch_size": 1}))
    expected = tensors(list(data.train_dataloader()))
    data.num_workers, others = 1, set(multiprocessing.active_children())
    batches = iter(data.train_dataloader())
    first = next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    for name in ("TERM", "INT", "USR1"):
        subprocess.run(f"kill -{name} {worker.pid}", shell=True, check=True)
    torch.testing.assert_close(tensors([first, *batches]), expected, rtol=0, atol=0)
    assert worker.exitcode == 0


def test_workers_do_not_share_the_record_of_what_they_have_kept():
    clouds = StackedClouds(4, lambda rows: {"pos": rows[:, None, None] + 0.5}, keep=True)
    first, second = copy.copy(clouds), copy.copy(clouds)  # with shared tensors, as when spawned
    first.stack([0, 1]), second.stack([2, 3])
    assert second.stack([0, 1])["pos"].flatten().tolist() == [0.5, 1.5]
    assert first.stack([2, 3])["pos"].flatten().tolist() == [2.5, 3.5]


@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_pinned_for_cuda_alone(kind, monkeypatch):
    def pinned(tensor, *_):  # as torch does it, but for the kind of memory
        copied = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        copied.copy_(tensor).was_pinned = True
        return copied

    data = KINDS[kind]()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert all(loader.pin_memory for loader in loaders(data))
    monkeypatch.undo()
    monkeypatch.setattr(torch.Tensor, "pin_memory", pinned)
    for plain, loader in zip(loaders(running(data)), loaders(running(data, "cuda")), strict=True):
        assert (plain.pin_memory, loader.pin_memory) == (False, True)
        loader.pin_memory = False  # torch has no pinned memory without a GPU
        found = tensors(pin_memory(next(iter(loader))))
        assert all(tensor.was_pinned for tensor in found)
        torch.testing.assert_close(found, tensors(next(iter(plain))), rtol=0, atol=0)
