"""The private names of torch that the derivatives of a user's model need."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

# As a `TorchFunctionMode` sees them. Neither has a forward-mode derivative.
pack_padded_sequence, weight_norm = torch._pack_padded_sequence, torch._weight_norm

_lock, _patches = threading.Lock(), ExitStack()
_blocks = 0  # that are open, in all threads


def is_view(tensor: Tensor) -> bool:
    """Tell whether autograd takes a tensor for a view of another."""
    return tensor._is_view()


def is_recurrent(module: nn.Module) -> bool:
    """Tell whether a module is an RNN, a GRU or an LSTM, also after `torch.jit.script`."""
    return isinstance(module, nn.RNNBase) or hasattr(module, "_flat_weights_names")


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Make `torch.utils.checkpoint` a plain call, until the last such block has ended.

    That changes no value and no gradient. A checkpoint runs its function again in the backward
    pass, when other weights and modes may be in force, and the reentrant kind refuses
    `torch.autograd.grad` and forward-mode derivatives. Torch has no switch for this, so its two
    ways into a checkpoint are replaced.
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
