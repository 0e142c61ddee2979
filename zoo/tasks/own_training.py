"""Trains a network that is a LightningModule by its own steps, optimisers and hooks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.core.hooks import CheckpointHooks, ModelHooks
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature

from zoo.internals.lightning_modules import attached_trainer, within_hook_of
from zoo.tasks.hooks import HOOKS, hooks_of
from zoo.tasks.task import Task

_STEPS = "training_step", "validation_step"
_TRAINING = "training_step", "backward"
_OPTIMISING = (
    *("configure_optimizers", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    "configure_gradient_clipping",
)
_REPLACING = *_TRAINING, *_OPTIMISING, *HOOKS, "configure_callbacks"
"""The module's runs in place of the task's."""
_FOLLOWING = (
    *(name for hooks in (ModelHooks, CheckpointHooks) for name in vars(hooks) if name[0] != "_"),
    *("prepare_data", "setup", "teardown", "validation_step"),
)
"""The module's runs after the task's, during a fit. The scores are always the task's."""
_BROADCAST = "Using a target size"


def hand_over(task: Task) -> None:
    """Have the task call what its network overrides, where that is a LightningModule.

    A loss or an optimiser that the task was given replaces the module's.
    """
    if not isinstance(module := task.model, LightningModule):
        return
    given = set(task.objects())
    chosen, stock = task.optimizer(module.parameters()), torch.optim.AdamW(module.parameters())
    if type(chosen) is type(stock) and chosen.defaults == stock.defaults:
        given.discard("optimizer")  # every recipe names this one by default
    if given and not module.automatic_optimization:
        raise ValueError(
            f"{type(module).__name__} optimises by itself, so the task's "
            f"{' and '.join(sorted(given))} would have no effect. Leave that out."
        )
    replaced = _TRAINING * ("loss" in given) + _OPTIMISING * bool(given - {"loss"})
    names = [name for name in (*_REPLACING, *_FOLLOWING) if is_overridden(name, module)]
    for name in set(names).difference(replaced):
        setattr(task, name, partial(_call, task, name))
        task.handed_over.append(name)
    task.raw_units = "training_step" in task.handed_over
    task.automatic_optimization = module.automatic_optimization


def _call(task: Task, name: str, *args: object, **kwargs: object) -> Any:
    trainer = attached_trainer(task)
    if name not in _REPLACING:
        result = getattr(type(task), name)(task, *args, **kwargs)
        if trainer is None or trainer.state.fn != "fit" or name not in task.handed_over:
            return result
    module: Any = task.model
    hook = getattr(module, name)
    data: Any = getattr(trainer, "datamodule", None)
    takes_batch_first = name in (hooks_of(module)[:1] or _STEPS)
    if takes_batch_first and hasattr(data, "as_given") and not hooks_of(data):
        args = (data.as_given(args[0]), *args[1:])
    if name in _STEPS:
        args = args[: 1 + is_param_in_hook_signature(hook, "batch_idx", min_args=2)]
    is_first = name == "training_step" and task.global_step == 0
    checked = _without_broadcast_targets(module) if is_first else nullcontext()
    with within_hook_of(task, module), checked:
        return hook(*args, **kwargs)


@contextmanager
def _without_broadcast_targets(module: LightningModule) -> Iterator[None]:
    """Torch's losses only warn of targets `[n, 1]` for outputs `[n]`, and then learn their mean."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _BROADCAST)
        try:
            yield
        except UserWarning as warning:
            if not str(warning).startswith(_BROADCAST):
                raise
            raise ValueError(
                f"{type(module).__name__}.training_step compares each output with every target. "
                f"Give the two one shape, as by y.view_as(output). Torch says: {warning}"
            ) from None
