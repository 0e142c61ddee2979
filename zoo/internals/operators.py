"""torch's built-in functions."""

import torch


def is_torch_operator(function: object) -> bool:
    """Tell whether a built-in function is one of torch's on tensors, such as `torch.tanh`."""
    return function is getattr(torch._VF, getattr(function, "__name__", ""), None)
