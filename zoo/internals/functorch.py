"""What `torch.func` knows of the transforms that are running, and does not tell in public."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

is_transformed = torch._C._are_functorch_transforms_active
"""Whether any transform is running."""

untransformed = temporarily_clear_interpreter_stack
"""A context in which no transform is active, for what looks at a model and computes no kernel."""


def readable() -> AbstractContextManager:
    """Let NumPy read tensors inside `torch.func.grad` and its kin, which hide their storage."""
    return torch._C._DisableFuncTorch()


def forward_derivatives() -> int:
    """Count the derivatives in forward mode that are being taken, one inside the other."""
    return sum(level.key().name == "Jvp" for level in _functorch.get_interpreter_stack() or ())


def is_batched(value: object) -> bool:
    """Whether it is a tensor that some `vmap` maps over."""
    while isinstance(value, Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        if _functorch.is_batchedtensor(value):
            return True
        value = _functorch.get_unwrapped(value)
    return False


def all_true(mask: Tensor) -> Tensor:
    """As `mask.all()`, but over every item of a `vmap` too, so that it may decide a branch."""
    return mask._is_all_true()


def is_stored(gradient: Tensor) -> bool:
    """Whether NumPy can read it, which it cannot where a backward pass takes a batch of them."""
    return not (is_transformed() or _functorch.is_legacy_batchedtensor(gradient))
