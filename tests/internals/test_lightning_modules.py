import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader

from zoo.internals import lightning_modules as internals

LOADER = DataLoader(torch.ones(4, 1))


class Module(LightningModule):
    lr = 0.1

    def __init__(self, look=lambda _: None):
        super().__init__()
        self.layer, self.look, self.seen = torch.nn.Linear(1, 1), look, []

    def training_step(self, batch):
        self.seen.append(self.look(self))
        return self.layer(batch).sum()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def trainer_in(folder, logger=False):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": logger}
    return Trainer(accelerator="cpu", max_steps=1, default_root_dir=folder, **quiet)


def test_trainer():
    module = Module()
    assert internals.attached_trainer(module) is None
    module.trainer = trainer = trainer_in(".")
    assert internals.attached_trainer(module) is trainer


def test_data_source(tmp_path):
    trainer, other = trainer_in(tmp_path), DataLoader(torch.ones(1, 1))
    trainer.fit(Module(), LOADER)
    assert internals.given_data(trainer)[0] is LOADER
    trainer.test(Module(), other, verbose=False)
    assert internals.given_data(trainer)[1] is other


def test_lr_callback(tmp_path):
    module = Module(lambda module: internals.searches_learning_rate(module.trainer))
    Tuner(trainer := trainer_in(tmp_path)).lr_find(
        module, LOADER, num_training=2, update_attr=False
    )
    assert set(module.seen) == {True}
    assert not internals.searches_learning_rate(trainer)


def test_log_hyperparams(tmp_path):
    class Described(Module):
        hparams_initial = {"width": 3}  # noqa: RUF012

    internals.log_hyperparameters(module := Described())
    trainer_in(tmp_path, CSVLogger(tmp_path)).fit(module, LOADER)
    assert "width: 3" in next(tmp_path.rglob("hparams.yaml")).read_text()


def test_current_fx_name(tmp_path):
    def look(outer):
        with internals.within_hook_of(outer, outer.inner):
            outer.inner.log("inner", 2.0)

    module = Module(look)
    module.inner = LightningModule()
    (trainer := trainer_in(tmp_path)).fit(module, LOADER)
    assert trainer.callback_metrics["inner"] == 2
