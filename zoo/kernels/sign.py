"""The kernel machine that a continuous layer of sign units is (Le Roux and Bengio, 2007)."""

import math
from typing import Any

import torch
from torch import Tensor

from zoo.data.batches import Inputs
from zoo.kernels.inputs import as_input, as_inputs, dtype_of
from zoo.kernels.kernel import Kernel, Kernels
from zoo.runtime.memory import require_memory


class SignKernel(Kernel):
    """The kernel of a continuous layer of sign units: E[sign(w.x + b) sign(w.y + b)].

    For w on the unit sphere and |b| <= delta it is 1 - c |x - y|, where in d dimensions
    c = Gamma(d/2) / (delta sqrt(pi) Gamma((d+1)/2)). Only the output weights have gradients, so
    the NTK is the NNGP. It is called as a twin is, on samples `[n, ...]` that it flattens.

    Args:
        delta: The offsets are uniform up to this size, which no input's norm may exceed.
    """

    method = "exact"

    def __init__(self, delta: float) -> None:
        if not 0 < delta < math.inf:
            raise ValueError(f"delta must be positive and finite, not {delta}")
        self.delta = delta

    def __call__(
        self,
        x1: Inputs,
        x2: Inputs | None = None,
        *,
        dtype: torch.dtype | None = None,
        against: Inputs | None = None,
    ) -> Kernels:
        x1, x2 = as_inputs(x1, x2)
        left, right = self._vectors(x1), self._vectors(x1 if x2 is None else x2)
        what = f"A {len(left):,} by {len(right):,} Gram matrix"
        require_memory(16 * len(left) * len(right), left.device, what)
        d = left.shape[1]
        c = (
            math.exp(math.lgamma(d / 2) - math.lgamma((d + 1) / 2))
            / math.sqrt(math.pi)
            / self.delta
        )
        k = -c * torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")
        k = k.add_(1).to(dtype or dtype_of(x1))
        return Kernels(k, k)

    def diagonal(
        self, x: Inputs, *, dtype: torch.dtype | None = None, against: Inputs | None = None
    ) -> Kernels:
        ones = torch.ones_like(
            self._vectors(x := as_input(x, "x"))[:, 0], dtype=dtype or dtype_of(x)
        )
        return Kernels(ones, ones)

    def approximation_error(self, x: Inputs) -> float:
        return 0.0

    def settings(self) -> dict[str, float | Tensor]:
        return {"delta": self.delta}

    def state(self, x: Inputs) -> dict[str, Any]:
        return self.settings() if type(self) is SignKernel else super().state(x)

    def _vectors(self, x: Tensor) -> Tensor:
        x = x.flatten(1).double()
        if (largest := x.norm(dim=1).max().item()) > self.delta * (1 + 1e-6):
            raise ValueError(f"An input has the norm {largest:.4g}: raise delta to at least that")
        return x
