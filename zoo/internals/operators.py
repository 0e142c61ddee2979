"""torch's built-in functions."""

import torch
from torch import Tensor


def is_torch_operator(function: object) -> bool:
    """Tell whether a built-in function is one of torch's on tensors, such as `torch.tanh`."""
    return function is getattr(torch._VF, getattr(function, "__name__", ""), None)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T` for two matrices by oneDNN, which `torch.matmul` leaves to MKL."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
