import pytest
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.loops.optimization.automatic import Closure
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

from zoo.internals.lightning_steps import shorten_steps
from zoo.training.quiet import quiet_lightning

pytestmark = pytest.mark.usefixtures("in_scratch")


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, 2))

    def training_step(self, batch, batch_idx):
        return (self.weight @ self.weight * (batch + 1)).sum()

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        by_step = {"scheduler": StepLR(optimizer, 1, 0.9), "interval": "step", "frequency": 2}
        return [optimizer], [by_step, StepLR(optimizer, 1, 0.5)]


class Unusual(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (1, 2) else None

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx), on_epoch=True)
        return None if batch_idx == 1 else {"loss": loss, "extra": batch_idx}


class OwnBackward(Plain):
    def backward(self, loss):
        (-loss).backward()


class Witness(Callback):
    """Notes every hook's call, with all the counters, weights and logged values."""

    def __init__(self):
        self.seen = []
        for name in vars(Callback):
            if name.startswith("on_") and "checkpoint" not in name:
                setattr(self, name, lambda *args, name=name: self.note(name, *args))

    def note(self, name, trainer, module, *args):
        loop, weight = trainer.fit_loop.state_dict(), module.weight
        given = [repr(arg) for arg in args if isinstance(arg, dict | int)]
        tensors = weight.tolist(), repr(weight.grad), repr(trainer.callback_metrics)
        self.seen.append((name, given, loop, *tensors))


def fit(module, options, is_short):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    callbacks = [witness := Witness(), *options.get("callbacks", [])]
    with quiet_lightning():
        trainer = Trainer(
            accelerator="cpu", max_epochs=3, **off | options | {"callbacks": callbacks}
        )
        if is_short:
            shorten_steps(trainer)
        trainer.fit(module(), DataLoader(range(4)), DataLoader([0]))
    return witness.seen


@pytest.mark.parametrize(
    ("module", "options", "long_steps"),
    [
        (Plain, {}, 0),
        (Plain, {"precision": "bf16-mixed", "gradient_clip_val": 0.1, "max_steps": 6}, 0),
        (Plain, {"val_check_interval": 2}, 0),
        (Plain, {"callbacks": [GradientAccumulationScheduler({2: 3})]}, 4),
        (Unusual, {"log_every_n_steps": 1}, 0),
        (OwnBackward, {}, 12),
    ],
)
def test_short_steps_cannot_be_told_from_lightnings(module, options, long_steps, monkeypatch):
    expected, calls, advance = fit(module, options, False), [], _TrainingEpochLoop.advance
    monkeypatch.setattr(_TrainingEpochLoop, "advance", lambda *args: calls.append(advance(*args)))
    assert fit(module, options, True) == expected
    assert len(calls) == long_steps


def test_a_forgotten_return_is_warned_of():
    class Forgetful(Plain):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)

    Closure.warning_cache.clear()
    trainer = Trainer(accelerator="cpu", max_steps=1, barebones=True)
    shorten_steps(trainer)
    with pytest.warns(UserWarning, match="returned `None`"):
        trainer.fit(Forgetful(), DataLoader(range(4)))
