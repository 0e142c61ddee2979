"""The kernel machine that a continuous layer of sign units is (Le Roux and Bengio, 2007)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from zoo.data.batches import Inputs
from zoo.kernels.backends.features.landmarks import centroids, whitening
from zoo.kernels.feature_map import FeatureCost, FeatureMap, Kind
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

    def features(self, kinds: Sequence[Kind], n_components: int) -> FeatureMap:
        return SignFeatures(self, kinds, n_components)

    def settings(self) -> dict[str, float | Tensor]:
        return {"delta": self.delta}

    def state(self, x: Inputs | None) -> dict[str, Any]:
        return self.settings() if type(self) is SignKernel else super().state(x)

    def _vectors(self, x: Tensor) -> Tensor:
        x = x.flatten(1).double()
        if (largest := x.norm(dim=1).max().item()) > self.delta * (1 + 1e-6):
            raise ValueError(f"An input has the norm {largest:.4g}: raise delta to at least that")
        return x


class SignFeatures(FeatureMap):
    """Nystrom's method on centroids of the samples. Both kinds have the same features."""

    def __init__(self, kernel: SignKernel, kinds: Sequence[Kind], n_components: int) -> None:
        super().__init__(kinds, n_components)
        self._kernel = kernel
        self._state: dict[str, Tensor] = {}

    def cost(self, x: Inputs) -> FeatureCost:
        rank, inputs = self.n_components, as_input(x, "x")[0].numel()
        work = rank * (inputs + rank // 25)
        return FeatureCost(
            rank, 4 * rank, work, 4 * rank * work, 8 * rank * (5 * rank + 16 * inputs)
        )

    def fit(self, x: Inputs, seed: int = 0) -> Self:
        samples, cost = as_input(x, "x"), self.cost(x)
        self.require_room(cost.memory * min(len(samples) / self.n_components, 1), samples.device)
        chosen = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
        rows = samples[chosen[: cost.samples].to(samples.device)].detach().flatten(1).double()
        landmarks = centroids(rows, torch.ones_like(rows[0]), self.n_components, on_sphere=False)
        projection = whitening(self._kernel(landmarks).nngp, torch.float64)
        return self.load({"landmarks": landmarks, "projection": projection})

    @torch.no_grad()
    def __call__(self, x: Inputs) -> dict[Kind, Tensor]:
        rows = as_input(x, "x").flatten(1).double()
        landmarks, projection = (self._state[name].to(rows) for name in ("landmarks", "projection"))
        if rows.shape[1] != landmarks.shape[1]:
            raise ValueError(f"x has {rows.shape[1]} values a sample, not {landmarks.shape[1]}")
        parts = [self._kernel(part, landmarks).nngp @ projection for part in rows.split(1024)]
        return dict.fromkeys(self.kinds, torch.cat(parts))

    def half(self, kind: Kind) -> Tensor:
        return torch.arange(min(len(self._state["landmarks"]), math.ceil(self.n_components / 2)))

    def state(self, kind: Kind | None = None) -> dict[str, Tensor]:
        return {name: value.contiguous() for name, value in self._state.items()}

    def load(self, state: Mapping[str, Tensor]) -> Self:
        self._state = dict(state)
        return self
