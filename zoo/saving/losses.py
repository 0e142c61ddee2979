"""PyTorch's own losses as plain values, so that a loaded task trains on towards the same aim."""

import inspect

from torch import nn

from zoo.internals.module_state import unsaved_buffers
from zoo.runtime.documents import Document, Settings
from zoo.saving.values import plain

_LOSSES = {name: getattr(nn, name) for name in dir(nn) if name.endswith("Loss")}
_FOLDED_INTO_REDUCTION = {"size_average", "reduce"}


def describe(loss: object) -> Document | None:
    """None for any other loss, which is code. The task's `class_weights` are left to the task."""
    name = type(loss).__name__
    if not isinstance(loss, nn.Module) or _LOSSES.get(name) is not type(loss):
        return None
    names = inspect.signature(type(loss)).parameters.keys() - _FOLDED_INTO_REDUCTION
    names -= unsaved_buffers(loss)
    try:
        return {"name": name, "arguments": plain({k: getattr(loss, k) for k in sorted(names)})}
    except (TypeError, AttributeError):  # an argument is a function, or is not kept
        return None


def build(described: Settings) -> nn.Module:
    return _LOSSES[described["name"]](**described["arguments"])
