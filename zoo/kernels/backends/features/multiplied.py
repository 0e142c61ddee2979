"""The product of two layers whose features come from different steps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.kernels.backends.features.blocks import Block, Features
from zoo.kernels.backends.features.landmarks import centroids, random_rows, whitening
from zoo.kernels.backends.features.rule import Given, Request, Rule, features_rule, only
from zoo.kernels.program import ops
from zoo.kernels.program.steps import Side, Step

_ROWS_A_SAMPLE = 8  # that count as different
_PRODUCT = 0.04  # nanoseconds for a multiplication and an addition in float64


@features_rule(ops.Product)
class Multiplied(Rule):
    """Nystrom's method for K_a K_b and for T_a K_b + K_a T_b, on landmarks that hold both factors.

    Where both follow from one step by pointwise steps, as in a gated unit, a stage takes it.
    """

    def __init__(self, step: Step, inputs: Sequence[Rule], request: Request) -> None:
        super().__init__(step, inputs, request)
        self.landmarks = request.n_components
        self._names = ["projection", only("ntk", "projection")][: 1 + request.has_ntk]

    @classmethod
    def is_pointwise(cls, step: Step) -> bool:
        return True

    def planned_width(self) -> int:
        return self.landmarks

    def limit(self, samples: int) -> None:
        self.landmarks = min(self.landmarks, samples * self.positions)

    @property
    def samples(self) -> int:
        return math.ceil(2 * self.landmarks / min(self.positions, _ROWS_A_SAMPLE))

    @property
    def work(self) -> float:
        widths = self.landmarks + sum(source.width for source in self.inputs)
        return _PRODUCT * self.positions * self.landmarks * widths * len(self._names)

    @property
    def fit_work(self) -> float:
        return 4 * self.landmarks * self.work / self.positions

    @property
    def fit_bytes(self) -> int:
        return 8 * self.landmarks * (6 * self.landmarks + 6 * sum(s.width for s in self.inputs))

    def fit(self, given: Sequence[Given], generator: torch.Generator) -> None:
        first, second = given[0].inputs
        joined = [Features(a.blocks + b.blocks, a.variances) for _, (a, b) in given]
        rows = random_rows(joined, 2 * self.landmarks, generator).double()
        # Each factor counts alike in the distance between rows, whatever its size.
        shares = [x.weights()[0] / (x.variances.mean() or 1) for x in (first, second)]
        landmarks = centroids(rows, torch.cat(shares), self.landmarks, on_sphere=False)
        self.state = {"landmarks": landmarks}
        if self.request.has_ntk:
            flags = zip(joined[0].blocks, first.are_tangents() + second.are_tangents(), strict=True)
            columns = torch.cat([torch.full([block.width], flag) for block, flag in flags])
            self.state[only("ntk", "columns")] = columns.to(landmarks.device)
        parts = zip(landmarks.split([first.width, second.width], 1), (first, second), strict=True)
        grams = _multiplied(*([(z * w) @ z.T for w in x.weights()] for z, x in parts))
        for name, gram in zip(self._names, grams, strict=False):
            self.state[name] = whitening(gram, torch.float64).T

    def __call__(self, side: Side, a: Features, b: Features) -> Features:  # type: ignore[override]
        parts = zip(self.state["landmarks"].split([a.width, b.width], 1), (a, b), strict=True)
        responses = _multiplied(*(x.covariances(z, self.request.has_ntk) for z, x in parts))
        blocks = (
            Block((found @ self.state[name].T).mT, 1.0 - index, float(index))
            for index, (name, found) in enumerate(zip(self._names, responses, strict=False))
        )
        return Features(tuple(blocks), a.variances * b.variances)


def _multiplied(a: Sequence[Tensor | None], b: Sequence[Tensor | None]) -> list[Tensor]:
    """K of the product and, if both factors have one, its T."""
    (k_a, t_a), (k_b, t_b) = a, b
    assert k_a is not None
    assert k_b is not None
    return [k_a * k_b] if t_a is None or t_b is None else [k_a * k_b, t_a * k_b + k_a * t_b]
