"""An optimiser's two calls without their labels for the profiler, which small networks feel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_STOCK = SGD, Adam, AdamW


def take_step(optimizer: Any, closure: Callable[[], Tensor | None]) -> None:
    """Do `optimizer.step(closure=closure)`."""
    hooks = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    hooks = hooks or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    stock = type(optimizer).step
    # A scheduler wraps the call to learn of the first step. Any other wrapper has to run.
    is_seen = hasattr(optimizer, "_opt_called")
    is_seen = is_seen and getattr(optimizer.step, "__wrapped__", None) is stock
    if hooks or not is_seen or type(optimizer) not in _STOCK:
        optimizer.step(closure=closure)
    else:
        stock.__wrapped__(optimizer, closure)


def zero_gradients(optimizer: Optimizer) -> None:
    """Do `optimizer.zero_grad()`."""
    if type(optimizer) not in _STOCK:
        return optimizer.zero_grad()
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = None
