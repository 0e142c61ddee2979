"""Runs a model without its activation checkpointing, which changes no value and no gradient.

A checkpoint runs its function again in the backward pass, when other weights and modes may be in
force. The reentrant kind also refuses `torch.autograd.grad` and forward-mode derivatives.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from torch.utils import checkpoint

_lock, _patches = threading.Lock(), ExitStack()
_blocks = 0  # that are open, in all threads


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Make `torch.utils.checkpoint` a plain call, until the last such block has ended.

    Torch has no switch for this, so its two ways into a checkpoint are replaced.
    """
    global _blocks
    with _lock:
        if not _blocks:
            _patches.enter_context(patch.object(checkpoint.CheckpointFunction, "apply", _call))
            _patches.enter_context(patch.object(checkpoint, "_checkpoint_hook", nullcontext))
        _blocks += 1
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                _patches.close()


def _call(function: Callable[..., Any], _preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)
