"""Features of a model that ends in a dense or a diagonal operator layer, or in a basis layer.

Its output is u(t) = sum_m psi_m(t) a_m, with independent coefficients a_m. That last sum stays
exact, and only the coefficients get features.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self, cast

from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.kernels.backends.features.program import ProgramFeatures, side_of
from zoo.kernels.backends.features.rule import Request
from zoo.kernels.feature_map import FeatureMap, Kind
from zoo.kernels.gram.structured import ModalGram
from zoo.kernels.inputs import as_input
from zoo.kernels.program.function_ops import Synthesis, Transform
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.tracing.compiled import Compiled

_SHARE = 0.75  # which leaves room for the columns that a result may have beyond its rank
_HIDDEN = 4  # the hidden layers are those of a last one with a quarter of `n_components`


@dataclass(frozen=True)
class OutputBasis:
    """The functions psi at a batch's queries. On a grid, only a variance needs their matrix."""

    op: Synthesis
    side: Side

    @property
    def is_shared(self) -> bool:
        return self.op.is_shared(self.side)

    @cached_property
    def matrix(self) -> Tensor:
        """`[1 or samples, points, modes]`, in float64."""
        return self.op.basis(self.side)

    def __call__(self, coefficients: Tensor) -> Tensor:
        """From `[samples, modes, k]` to `[samples, points, k]`, axis by axis."""
        return cast(Transform, self.op.transform)(coefficients.mT, self.side).mT


class ModalFeatures(ProgramFeatures):
    """A row is a mode of a sample, or a sample where all modes have the same features.

    With M modes that differ, each has about n_components / sqrt(M) features. So their M systems of
    normal equations together take the memory of one of the rank `n_components`.
    """

    @staticmethod
    def applies(features: FeatureMap, x: Inputs) -> bool:
        """Tell whether a map's kernel has such outputs, at queries that the samples share."""
        if not isinstance(features, ProgramFeatures) or not isinstance(x, Mapping | Tensor):
            return False
        return Compiled(features.trace, batches.take(x, slice(1))).has_basis

    @classmethod
    def of(cls, features: FeatureMap) -> Self:
        """Return the unfitted map with the kernel, the kinds and the rank of another."""
        assert isinstance(features, ProgramFeatures)
        return cls(features.trace, features.kinds, features.n_components, features.progress)

    def basis(self, x: Inputs) -> OutputBasis:
        """Return psi at the queries of x."""
        x = as_input(x, "x")
        compiled = self._fitted(x)[0] if self._state else self._compiled(x)
        return OutputBasis(cast(Synthesis, compiled.program.op), side_of(compiled, x))

    def rows_a_sample(self, x: Inputs) -> int:
        """Return 1, or the number of modes."""
        return self._compiled(x).program.inputs[0].positions

    def gram(self, x: Inputs) -> dict[Kind, Tensor]:
        (basis,), grams = self.basis(x).matrix, {}
        for kind, rows in self(x).items():
            by_mode = rows.double().unflatten(0, (batches.count(x), -1)).transpose(0, 1)
            grams[kind] = ModalGram(by_mode @ by_mode.mT, basis, basis).dense()
        return grams

    def _compiled(self, x: Inputs) -> Compiled:
        return Compiled(self.trace, batches.take(x, slice(1)))

    def _wanted(self, program: Step) -> tuple[Step, Request]:
        (coefficients,), rank = program.inputs, self.n_components
        if coefficients.positions > 1:
            rank = max(int(_SHARE * rank / coefficients.positions**0.5), 1)
        return coefficients, Request(self.kinds, rank, self.n_components // _HIDDEN)
