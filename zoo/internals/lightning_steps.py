"""Lightning's training step, without the hooks that nobody has overridden.

Lightning passes each step through some forty calls, each with a log message, a profiler's context
and a lookup of a signature. That takes a millisecond, which is as long as a small network's step.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.loops.optimization.automatic import Closure, ClosureResult
from pytorch_lightning.plugins.precision import MixedPrecision, Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from zoo.internals.optimizers import take_step, zero_gradients

_NOTICES = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)
"""The hooks that are told of a step. They are called as ever, where they are overridden."""
_TRANSFERS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
_PARTS = (
    *("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    *("configure_gradient_clipping", "clip_gradients", *_TRANSFERS),
)
"""The hooks that replace a part of the step. A module with one of its own gets Lightning's step."""
_NO_LOSS = "`training_step` returned `None`. If this was on purpose, ignore this warning..."
"""Lightning's own words, by which users filter it."""


def shorten_steps(trainer: Trainer) -> None:
    """Have a Trainer take plain steps directly, with the same results, hooks and counters.

    A step is plain on one device, with one optimiser, and without accumulation or a loss scaler.
    """
    trainer.fit_loop.epoch_loop.__class__ = _ShortSteps


class _ShortSteps(_TrainingEpochLoop):
    _hooks: dict[str, list[Callable[..., Any]]] | None
    """Those of each notice. None, if this epoch's steps are not plain."""
    _ends_plainly: bool
    """Whether nothing follows a step, such as a validation, before the epoch's last."""

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        trainer = self.trainer
        self._hooks = _overridden_notices(trainer) if _is_plain(trainer) else None
        self._attributes = vars(trainer.lightning_module)
        self._is_on_cpu = trainer.strategy.root_device.type == "cpu"
        self._is_on_cpu &= not torch.cuda.is_initialized()
        if self._hooks is not None:
            data_fetcher._start_profiler = data_fetcher._stop_profiler = lambda: None
        self._ends_plainly = (
            self._hooks is not None
            and trainer.val_check_batch == trainer.num_training_batches
            and trainer.check_val_every_n_epoch is not None
            and not any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        )

    def advance(self, data_fetcher: Any) -> None:
        trainer, progress = self.trainer, self.batch_progress
        is_unusual = self.restarting or self.automatic_optimization._skip_backward
        if self._hooks is None or is_unusual or trainer.accumulate_grad_batches > 1:
            return super().advance(data_fetcher)
        self.val_loop.restarting = False
        batch, number = next(data_fetcher)[0], self.batch_idx + 1
        progress.is_last_batch = data_fetcher.done
        if not self._is_on_cpu:
            batch = trainer.strategy.batch_to_device(batch)
        progress.increment_ready()
        logs, results = trainer._logger_connector, self._results
        logs._first_loop_iter = logs._first_loop_iter is None
        results.batch, results.batch_size, results.dataloader_idx = batch, None, None
        module, output = trainer.lightning_module, None
        is_ended = batch is not None and self._tell("on_train_batch_start", batch, number) == -1
        if is_ended:
            progress.increment_by(0, is_last_batch=True)
        elif batch is not None:
            progress.increment_started()
            output = self._step(module, batch, number)
        progress.increment_processed()
        self._schedule()
        if is_ended:
            raise StopIteration
        self._tell("on_train_batch_end", output, batch, number)
        progress.increment_completed()
        if any(result.meta.on_step for result in results.values()):
            logs.on_batch_end()
            logs.update_train_step_metrics()
        results.batch = results.batch_size = None

    def on_advance_end(self, data_fetcher: Any) -> None:
        trainer = self.trainer
        is_quiet = not (trainer.should_stop or trainer.received_sigterm or self._skip_next_val)
        if self._ends_plainly and is_quiet and not self._num_ready_batches_reached():
            self._batches_that_stepped += self._accumulated_batches_reached()
        else:
            super().on_advance_end(data_fetcher)

    def _step(self, module: LightningModule, batch: object, number: int) -> dict[str, Any]:
        trainer, counts = self.trainer, self.automatic_optimization.optim_progress.optimizer
        optimizer, precision = trainer.optimizers[0], trainer.precision_plugin
        output: dict[str, Any] = {}

        def closure() -> Tensor | None:
            self._attributes["_current_fx_name"] = "training_step"
            is_mixed = isinstance(precision, MixedPrecision)
            with torch.enable_grad():
                with precision.train_step_context() if is_mixed else nullcontext():
                    loss: Any = module.training_step(batch, number)
                if isinstance(loss, Tensor):
                    output["loss"] = loss.detach()
                else:
                    result = ClosureResult.from_training_step_output(loss)
                    loss = result.closure_loss
                    if loss is None:
                        Closure.warning_cache.warn(_NO_LOSS)
                    else:
                        output.update(result.asdict())
                self._differentiate(loss, optimizer)
            self._tell("on_before_optimizer_step", optimizer)
            if limit := trainer.gradient_clip_val:
                module.clip_gradients(optimizer, limit, trainer.gradient_clip_algorithm)
            return output.get("loss")

        counts.step.increment_ready()
        take_step(optimizer, closure)
        counts.step.increment_completed()
        return output

    def _differentiate(self, loss: Tensor | None, optimizer: Optimizer) -> None:
        counts = self.automatic_optimization.optim_progress.optimizer.zero_grad
        counts.increment_ready()
        self._tell("on_before_zero_grad", optimizer)
        counts.increment_started()
        zero_gradients(optimizer)
        counts.increment_completed()
        if loss is not None:
            self._tell("on_before_backward", loss)
            loss.backward()
            self._tell("on_after_backward")

    def _schedule(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            is_due = config.interval == "step" and (self.batch_idx + 1) % config.frequency == 0
            if is_due and not config.reduce_on_plateau:
                self.scheduler_progress.increment_ready()
                config.scheduler.step()  # type: ignore[call-arg]
                self.scheduler_progress.increment_completed()
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _tell(self, name: str, *args: object) -> object:
        """Call the callbacks' hooks and then the module's, whose answer is returned."""
        assert self._hooks is not None
        answer, module = None, self._attributes
        module["_current_fx_name"] = name  # `log` reads it; a module's `setattr` is slow
        for hook in self._hooks[name]:
            answer = hook(*args)
        module["_current_fx_name"] = None
        return answer


def _is_plain(trainer: Any) -> bool:
    module, precision = trainer.lightning_module, trainer.precision_plugin
    data = getattr(trainer, "datamodule", None)
    return (
        type(trainer.strategy) is SingleDeviceStrategy
        and type(precision) in (Precision, MixedPrecision)
        and getattr(precision, "scaler", None) is None
        and type(trainer.profiler) is PassThroughProfiler
        and module.automatic_optimization
        and list(inspect.signature(module.training_step).parameters) == ["batch", "batch_idx"]
        and not any(_overrides(module, LightningModule, name) for name in _PARTS)
        and (data is None or not any(_overrides(data, LightningDataModule, n) for n in _TRANSFERS))
    )


def _overridden_notices(trainer: Trainer) -> dict[str, list[Callable[..., Any]]]:
    module = trainer.lightning_module
    hooks: dict[str, list[Callable[..., Any]]] = {}
    for name in _NOTICES:
        callbacks = [c for c in trainer.callbacks if _overrides(c, Callback, name)]  # type: ignore[attr-defined]
        own: list[Callable[..., Any]] = [
            partial(getattr(callback, name), trainer, module) for callback in callbacks
        ]
        has_answer = name == "on_train_batch_start" and own
        is_called = has_answer or _overrides(module, LightningModule, name)
        hooks[name] = [*own, getattr(module, name)] if is_called else own
    return hooks


def _overrides(owner: object, base: type, name: str) -> bool:
    return getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)
