"""The activation whose dual is the normalised Gaussian kernel of Shankar et al. (2020)."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from zoo.internals.functorch import is_transformed
from zoo.layers.activations import activation_named

ImageActivation = Literal["tanh", "relu", "gaussian"]


class NormalisedGaussian(nn.Module):
    """r (sin + cos)(sqrt(gamma) z / r), where r is the root mean square of z over axis 1.

    After a wide layer, its outputs have the covariance s exp(gamma (K / s - 1)), with
    s = sqrt(K(p, p) K(q, q)): a Gaussian kernel of the two directions, times the two lengths.

    Args:
        gamma: The larger it is, the faster that kernel falls with the angle.
        eps: Added under the root, for a position whose channels are all zero.

    Example:
        >>> zoo.layers.NormalisedGaussian(2.5)(torch.randn(5, 64, 8, 8)).shape
        torch.Size([5, 64, 8, 8])
    """

    def __init__(self, gamma: float = 1.0, eps: float = 1e-12) -> None:
        super().__init__()
        if not (0 < gamma < math.inf and 0 < eps < math.inf):
            raise ValueError(f"gamma and eps must be positive and finite, not {gamma} and {eps}")
        self.gamma, self.eps = gamma, eps

    def forward(self, z: Tensor) -> Tensor:
        is_eager = not (is_transformed() or torch.compiler.is_compiling() or torch.jit.is_tracing())
        # Only training is worth the seconds that the loops take to compile.
        is_trained = self.training and z.requires_grad
        if is_eager and is_trained and z.is_cpu and z.dtype in (torch.float32, torch.bfloat16):
            return _Fused.apply(z.movedim(1, -1), self.gamma, self.eps).movedim(-1, 1)
        return _plain(z, 1, self.gamma, self.eps)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}"


def image_activation(name: ImageActivation, gamma: float) -> nn.Module:
    """The layer of a convolutional model's `activation`."""
    return NormalisedGaussian(gamma) if name == "gaussian" else activation_named(name).module()


def _plain(z: Tensor, axis: int, gamma: float, eps: float) -> Tensor:
    wide = z.to(torch.promote_types(z.dtype, torch.float32))
    r = (wide.square().mean(axis, keepdim=True) + eps).sqrt()
    return ((wide * (gamma**0.5 / r) + math.pi / 4).sin() * (2**0.5 * r)).to(z.dtype)


class _Fused(torch.autograd.Function):
    """The activation over the last axis, in one pass each way. It keeps its input alone."""

    @staticmethod
    def forward(ctx: FunctionCtx, z: Tensor, gamma: float, eps: float) -> Tensor:
        from zoo.layers import gaussian_loops

        ctx.save_for_backward(z)
        ctx.options = gamma, eps  # type: ignore[attr-defined]
        out = z.new_empty(z.shape)
        gaussian_loops.forward(_rows(z), gamma, eps, _rows(out))
        return out

    @staticmethod
    def backward(ctx: FunctionCtx, d_out: Tensor) -> tuple[Tensor, None, None]:
        from zoo.layers import gaussian_loops

        (z,), options = ctx.saved_tensors, ctx.options  # type: ignore[attr-defined]
        if torch.is_grad_enabled():  # the gradient is itself to be differentiated
            return torch.func.vjp(lambda z: _plain(z, -1, *options), z)[1](d_out)[0], None, None
        d_z = z.new_empty(z.shape)
        gaussian_loops.backward(_rows(z), _rows(d_out), *options, _rows(d_z))
        return d_z, None, None


def _rows(x: Tensor) -> np.ndarray:
    """As `[positions, channels]`. NumPy has no bfloat16, and gets its bits."""
    x = x.detach().contiguous().view(-1, x.shape[-1])
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()
