"""Objects of `lightning.pytorch`, and PyG's datamodule, which prefers that namespace."""

import copy
import json
import pickle
from pathlib import Path

import lightning.pytorch as theirs
import pytest
import pytorch_lightning as ours
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.data import Batch, Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GCNConv, global_mean_pool

import zoo
from datamodules import DataError, Tensors
from zoo.cli import main
from zoo.data.namespaces import native
from zoo.tasks import Regression
from zoo.training.given import as_datamodule

pytestmark = pytest.mark.usefixtures("in_scratch")
X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
SOURCE = """
import torch
from {namespace} import Callback, LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

class Marks(Callback):
    def on_train_end(self, trainer, module):
        open("ended", "w").write(str(trainer.current_epoch))

class Rows(LightningDataModule):
    def __init__(self, count: int = 5):
        super().__init__()
        self.x = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.x, self.x.sum(1)), batch_size=8)
"""


def objects_of(namespace):
    class Rows(namespace.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(X, X.sum(1, keepdim=True)), batch_size=8)

        def on_after_batch_transfer(self, batch, index):
            return 2 * batch[0], batch[1]

    class Network(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            self.log("own_loss", loss := (self(batch[0]) - batch[1]).abs().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    class Counts(namespace.Callback):
        epochs = 0

        def on_train_epoch_end(self, trainer, module):
            self.epochs += 1

    stop = namespace.callbacks.EarlyStopping("val_rmse", min_delta=1e9, patience=1)
    saving = namespace.callbacks.ModelCheckpoint(monitor="val_rmse")
    logger = namespace.loggers.CSVLogger(namespace.__name__, version=0)
    return Network(), Rows(), [Counts(), stop, saving], logger


def test_both_namespaces_give_the_same_comparison(monkeypatch):
    monkeypatch.setattr("zoo.comparison.experiment.draw", lambda *_: [])
    scores = []
    for namespace in ours, theirs:
        model, data, callbacks, logger = objects_of(namespace)
        trainer = {"max_epochs": 9, "callbacks": callbacks, "logger": logger}
        rows = zoo.compare(model, data, trainer=trainer, predictors=["network", "ntk"])
        assert callbacks[0].epochs >= 2
        assert rows["steps"][0] == 2 * 4
        assert "val_rmse" in Path(logger.log_dir, "metrics.csv").read_text()
        scores.append(rows["test"].tolist())
    assert scores[0] == scores[1]


def test_a_recipe_names_them_and_its_run_loads_again():
    Path("other_parts.py").write_text(SOURCE.format(namespace="lightning.pytorch"))
    stop = {"monitor": "val_rmse", "min_delta": 1e9, "patience": 1}
    callbacks = [
        {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": stop},
    ]
    recipe = {
        "model": {"class_path": "MLP", "width": 4},
        "data": {"class_path": "other_parts.Rows", "count": 30},
        "trainer": {"max_epochs": 9, "callbacks": callbacks},
    }
    added = ["--trainer.callbacks+", "other_parts.Marks"]
    added += ["--trainer.callbacks+", "lightning.pytorch.callbacks.LearningRateMonitor"]
    Path("recipe.yaml").write_text(json.dumps(recipe))
    assert main(["fit", "recipe.yaml", "--out", "run", *added]) == 0
    assert Path("ended").read_text() == "2"
    assert main(["test", "run", "--out", "scores"]) == 0


class Stops(theirs.callbacks.EarlyStopping):
    pass


def test_a_converted_object_can_be_copied_and_pickled():
    stop = native(Stops("val_rmse", patience=7))
    for again in copy.deepcopy(stop), pickle.loads(pickle.dumps(stop)):
        assert isinstance(again, Stops)
        assert isinstance(again, ours.callbacks.EarlyStopping)
        assert again.patience == 7


def test_what_cannot_work_names_the_import(monkeypatch):
    model, data, *_ = objects_of(theirs)
    task, mend = Regression(nn.Linear(3, 1)), "Import pytorch_lightning in place of"
    with pytest.raises(TypeError, match=f"Regression is built on.*{mend}"):
        theirs.Trainer(**QUIET).fit(task, data)
    with pytest.raises(TypeError, match=f"Tensors is built on.*{mend}"):
        theirs.Trainer(**QUIET).fit(model, datamodule=Tensors((X, X[:, 0])))
    for name in "train_dataloaders", "datamodule":
        with pytest.raises(TypeError, match=f"Rows is built on.*{mend}"):
            ours.Trainer(**QUIET).fit(task, **{name: data})
    with pytest.raises(ValueError, match=f"trainer.profiler.*{mend}"):
        zoo.compare(model, data, trainer={"profiler": theirs.profilers.SimpleProfiler()})
    monkeypatch.setattr("lightning.__version__", "2.1.0")
    with pytest.raises(ValueError, match=f"different releases.*{mend}"):
        native(theirs.callbacks.Timer())


class Convolved(nn.Module):
    def __init__(self, outputs, pools):
        super().__init__()
        self.conv, self.last, self.pools = GCNConv(2, 32), nn.Linear(32, outputs), pools

    def forward(self, data):
        h = self.conv(data.x, data.edge_index).relu()
        return self.last(global_mean_pool(h, data.batch) if self.pools else h)


def graphs(target, count=30):
    features = [torch.randn(2) + 0.1 * torch.randn(3 + at % 2, 2) for at in range(count)]
    edges = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    return [Data(x=x, edge_index=edges, y=target(x)) for x in features]


@pytest.mark.parametrize(
    ("target", "outputs", "pools", "metric"),
    [
        (lambda x: int(x[0, 0] > 0), 2, True, "accuracy"),
        (lambda x: 100 + x.mean(0), 2, True, "rmse"),
        (lambda x: (x[:, 0] > 0).long(), 2, False, "miou"),
    ],
)
def test_pygs_datamodule_is_compared_on_its_own_splits(target, outputs, pools, metric):
    samples = graphs(target)
    data = LightningDataset(samples[:22], test_dataset=samples[22:], batch_size=10)
    options = {"predictors": ["network", "ntk"], "trainer": {"max_epochs": 1}, "out": "out"}
    rows = zoo.compare(Convolved(outputs, pools), data, **options)
    assert rows.loc[0, ["metric", "train_samples", "test_samples", "steps"]].tolist() == [
        *(metric, 19, 8, 2)
    ]
    batch = Batch.from_data_list(samples[22:])
    found = zoo.load("out/Convolved/ntk.safetensors", Convolved(outputs, pools))(batch)
    if metric == "rmse":
        error = (found - batch.y.view(8, 2)).square().mean().sqrt()
        assert rows["test"][1] == pytest.approx(error.item(), rel=1e-3)
        assert error < 0.5
    else:
        accuracy = rows["test" if pools else "test_accuracy"][1]
        assert accuracy == pytest.approx((found.argmax(1) == batch.y).double().mean().item())
        assert accuracy > 0.7


def test_copies_of_a_graph_stay_on_one_side_and_masks_are_refused():
    samples = graphs(lambda x: x.sum()[None], 10)
    splits = as_datamodule(3 * samples).splits
    train, test = ({g.y.item() for g in part} for part in (splits.train, splits.tests["test"]))
    assert test
    assert not train & test
    samples[0].train_mask = torch.ones(3, dtype=torch.bool)
    with pytest.raises(DataError, match="train_mask"):
        _ = as_datamodule(samples).splits
