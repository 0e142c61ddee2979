"""What Lightning keeps private of a module's ties to its Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.tuner.lr_finder import _LRCallback


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, or None where `module.trainer` would raise."""
    return module._trainer


def given_data(trainer: Trainer) -> tuple[object, object]:
    """Return what `fit` and `test` were given as their data, before any loader is made of it."""
    return trainer.fit_loop._data_source.instance, trainer.test_loop._data_source.instance


def searches_learning_rate(trainer: Trainer) -> bool:
    """Say whether `Tuner.lr_find` is running."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return any(isinstance(callback, _LRCallback) for callback in callbacks)


def log_hyperparameters(module: LightningModule) -> None:
    """Have loggers get `hparams_initial`, though `save_hyperparameters` was never called."""
    module._log_hyperparams = True


@contextmanager
def within_hook_of(outer: LightningModule, inner: LightningModule) -> Iterator[None]:
    """Let `inner.log` know the running hook, which Lightning tells only the module that it runs."""
    before, inner._current_fx_name = inner._current_fx_name, outer._current_fx_name
    try:
        yield
    finally:
        inner._current_fx_name = before
