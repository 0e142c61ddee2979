"""Gradients through a solve, and the refusal where they cannot pass."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from zoo.kernels.gram.structured import Inverse, ModalGram


class _SelfAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Inverse, y: Tensor) -> Tensor:
        ctx.function = function
        return function(y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, self_adjoint(ctx.function, gradient)


def self_adjoint(function: Inverse, y: Tensor) -> Tensor:
    """Apply a constant symmetric matrix, whose gradient is a further product with it."""
    return _SelfAdjoint.apply(function, y)


def wants_gradient(values: Iterable[Any]) -> bool:
    """Tell whether autograd is on, and follows one of these numbers, tensors or Gram matrices."""
    tensors = (tensor for value in values for tensor in _tensors_of(value))
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def require_graph(sources: Iterable[Any], matrices: Iterable[Any]) -> None:
    """Refuse kernel matrices that were cut off from sources whose gradient is wanted."""
    if wants_gradient(sources) and not all(wants_gradient([matrix]) for matrix in matrices):
        raise cannot_pass("this kernel", "Use an exact twin, detach the inputs")


def cannot_pass(what: str, remedy: str) -> ValueError:
    """Return the error for a gradient that would be silently wrong."""
    return ValueError(
        f"Gradients cannot pass through {what}. {remedy}, or work under torch.no_grad()."
    )


def _tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, ModalGram):
        return [value.samples, value.left, value.right]
    value = getattr(value, "matrix", value)
    return [value] if isinstance(value, Tensor) else []
