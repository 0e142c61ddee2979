import signal

import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import LambdaCallback, WeightAveraging
from torch.utils.data import DataLoader

from zoo.internals import lightning_loops as loops
from zoo.training.quiet import quiet_lightning

pytestmark = pytest.mark.usefixtures("in_scratch")


class Descending(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return 1 * self.weight

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit(*callbacks, epochs=1, ckpt_path=None, before=id):
    """Three steps an epoch."""
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    with quiet_lightning():
        trainer = Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[*callbacks], **off)
        before(trainer)
        trainer.fit(Descending(), DataLoader(range(3)), DataLoader([0]), ckpt_path=ckpt_path)
    return trainer


def before_each_batch(look, **options):
    seen = []
    hook = LambdaCallback(on_train_batch_start=lambda t, _, __, index: seen.append(look(t, index)))
    fit(hook, **options)
    return seen


def test_dump_checkpoint():
    trainer = fit()
    assert loops.dump_checkpoint(trainer)["state_dict"]["weight"] == -3
    assert "optimizer_states" not in loops.dump_checkpoint(trainer, weights_only=True)


def test_uncount_batch_and_carry_on():
    def save(trainer, index):
        loops.uncount_batch(checkpoint := loops.dump_checkpoint(trainer))
        torch.save(checkpoint, f"{index}.ckpt")
        return checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]["ready"]

    def carry_on(trainer, _):
        assert trainer.fit_loop._restarting
        loops.carry_on(trainer)
        assert not trainer.fit_loop.restarting

    assert before_each_batch(save) == [0, 1, 2]
    assert fit(LambdaCallback(on_train_start=carry_on), ckpt_path="2.ckpt").model.weight == -3


def test_may_validate_after():
    assert before_each_batch(loops.may_validate_after) == [False, False, True]


def test_leave_signals_alone():
    def handler(*_):
        return signal.getsignal(signal.SIGTERM)

    assert before_each_batch(handler)[0] != handler()
    assert before_each_batch(handler, before=loops.leave_signals_alone)[0] == handler()


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_joins_running_ranks(strategy):
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, barebones=True)
    assert loops.joins_running_ranks(trainer) == (strategy == "ddp")


def test_averaged_module():
    averaging = WeightAveraging()
    assert loops.averaged_module(averaging) is None
    fit(averaging)
    assert loops.averaged_module(averaging).weight == -2
