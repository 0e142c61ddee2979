"""Settings of `torch.compile` that have no public switch."""

from contextlib import AbstractContextManager

import torch

uncompiled = torch._disable_dynamo
"""`torch.compiler.disable`, without importing the compiler along with the layers."""


def backward_outside_autocast() -> AbstractContextManager:
    """A context in which the compiler keeps a backward pass out of the forward pass's autocast."""
    from torch._functorch import config

    return config.patch(backward_pass_autocast="off")
