"""How batches are dealt, and what a step makes of them."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from datamodules import Digits, Tensors
from tests.training.mishaps import QUIET, assert_same_weights, zoo
from zoo import TrainedModel, load
from zoo.data.sampler import is_filler
from zoo.models import MLP
from zoo.tasks import Classification, Flow, Regression, Segmentation
from zoo.tasks.scored import describe_data

SGD = partial(torch.optim.SGD, lr=1.0)


def trainer(**options):
    return Trainer(barebones=True, accelerator="cpu", **{"max_epochs": 1} | options)


@given(count=st.integers(1, 30), size=st.integers(1, 8), ranks=st.integers(1, 5))
def test_each_sample_is_scored_once_and_all_ranks_take_as_many_turns(count, size, ranks):
    pairs = torch.randn(count, 2), torch.arange(count).float()
    data = Tensors((torch.randn(4, 2), torch.randn(4)), pairs, batch_size=size, task="regression")
    shares = [data.rank_loader(data.splits.tests["test"], rank, ranks) for rank in range(ranks)]
    seen = [y for s in shares for turn, (_, y) in enumerate(s) if not is_filler(s, turn)]
    assert sorted(torch.cat(seen).flatten().tolist()) == list(range(count))
    assert len({len(list(share)) for share in shares}) == 1


def test_networks_that_are_trained_in_a_row_start_from_different_weights():
    data, starts = Digits(view="vector", max_train_samples=20, max_test_samples=4), set()
    for _ in range(3):
        task = Classification(MLP(64, 10, 4))
        starts.add(next(task.parameters()).sum().item())
        trainer().fit(task, data)
        trainer().test(task, data, verbose=False)
    assert len(starts) == 3


def cross_entropy(**options):
    """As a function that does not show its options."""
    return lambda logits, labels: F.cross_entropy(logits, labels, **options)


WEIGHTS = torch.tensor([0.0, 1.0, 5.0])


@pytest.mark.parametrize(
    "options",
    [
        {"class_weights": WEIGHTS.tolist()},
        {"loss": nn.CrossEntropyLoss(ignore_index=0)},
        {"loss": nn.CrossEntropyLoss(WEIGHTS, reduction="sum")},
        {"loss": nn.MSELoss(reduction="sum")},
        {"loss": cross_entropy(ignore_index=0)},
        {"loss": cross_entropy(ignore_index=0, reduction="sum")},
        {"loss": cross_entropy(weight=WEIGHTS + 1, label_smoothing=0.2)},
        {"loss": lambda z, y: (F.cross_entropy(z, y, reduction="none") * WEIGHTS[y]).mean()},
    ],
)
def test_accumulated_batches_take_the_step_of_the_loss_on_all_their_samples(options):
    x, y = torch.randn(14, 3), torch.tensor([0, 0, 0, 0, 1, 2, 2, 2, 0, 1, 1, 0, 2, 1])
    task = Classification(nn.Linear(3, 3), optimizer=SGD, **options)
    (gradient,) = torch.autograd.grad(task.loss_of(task(x), (x, y)), task.model.weight)
    expected = task.model.weight - gradient
    loader = torch.utils.data.DataLoader(TensorDataset(x, y), 4)
    trainer(accumulate_grad_batches=5).fit(task, loader)
    torch.testing.assert_close(task.model.weight, expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_ranks_take_the_step_of_a_summed_loss_and_hand_back_what_they_learnt(tmp_path):
    x = torch.randn(12, 3)
    data = Tensors((x, 50 + x[:, 0]), (x + 1, x[:, 0]), batch_size=4, val_fraction=0)
    task = Regression(nn.Linear(3, 1), loss=nn.MSELoss(reduction="sum"), optimizer=SGD)
    task.trained_on = describe_data(Digits(max_train_samples=20))
    y = (x[:, :1] - x[:, 0].mean()) / x[:, 0].std(correction=0)
    (gradient,) = torch.autograd.grad((task.model(x) - y).square().sum(), task.model.weight)
    expected = task.model.weight - gradient
    trainer(strategy="ddp_fork", devices=2, accumulate_grad_batches=2).fit(task, data)
    torch.testing.assert_close(task.model.weight, expected, atol=1e-3, rtol=0)
    TrainedModel.of(task).save(tmp_path / "refitted.safetensors")
    loaded = load(tmp_path / "refitted.safetensors", model=nn.Linear(3, 1))
    assert loaded.preparation.state() == data.preparation().state()
    assert loaded.task.target_mean.item() == pytest.approx(50 + x[:, 0].mean().item())


class PerPoint(torch.nn.Linear):
    def forward(self, data):
        return super().forward(data.pos)


@pytest.mark.parametrize("kind", [Segmentation, Flow])
def test_accumulated_clouds_count_by_their_points_as_in_one_batch(kind):
    def cloud(size):
        y = torch.randint(-1, 3, [size]) if kind is Segmentation else torch.randn(size, 3)
        return Data(pos=torch.randn(size, 3), y=y, known=torch.rand(size) < 0.7)

    clouds, ends = [cloud(size) for size in (3, 40, 9, 25, 6)], []
    options = {"num_classes": 3, "class_weights": [1, 5, 2]} if kind is Segmentation else {}
    for size, accumulated in (3, 1), (1, 3):
        torch.manual_seed(0)
        task = kind(PerPoint(3, 3), optimizer=SGD, **options)
        trainer(accumulate_grad_batches=accumulated).fit(task, DataLoader(clouds, size))
        ends.append(task.state_dict())
    torch.testing.assert_close(*ends)


def test_compiled_training_gives_the_plain_networks_checkpoint(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    fit = f"fit digits/continuous-mlp --model.width 8 --trainer.max_steps 2 {QUIET}"
    assert (zoo(f"{fit} --out plain"), len(graphs)) == (0, 0)
    assert (zoo(f"{fit} --task.compile true --out compiled"), bool(graphs)) == (0, True)
    assert_same_weights("plain", "compiled", tolerance=1e-6)


def test_batch_norm_over_clouds_trains_with_one_cloud_left_over():
    words = "--model.norm batch --model.width 4 --data.max_train_samples 5 --data.batch_size 4"
    assert zoo(f"fit shapes/pccn {words} --trainer.max_epochs 1 {QUIET}") == 0
