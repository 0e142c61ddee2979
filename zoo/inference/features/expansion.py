"""A fitted function on features, which needs none of its training samples."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.calibration import Calibration
from zoo.inference.features.modes import ModalDesign, ModalVariance
from zoo.inference.features.variance import Variance, unexplained
from zoo.inference.memo import Memo
from zoo.inference.posterior import Expansion, Posterior, Query, Solution, count_rows
from zoo.inference.variance import DESIGN_ENTRIES
from zoo.kernels.backends.features.by_mode import ModalFeatures, OutputBasis
from zoo.kernels.feature_map import FeatureMap
from zoo.kernels.gram.store import GramStore
from zoo.kernels.kernel import Kernel, Kernels, Kind
from zoo.runtime.memory import require_memory

SAVED_ENTRIES = 2**24 + 2**20
"""The most entries of the variance's matrix that a file holds: a rank of 4,096, in 70 MB."""

_PROBED_WORK = 10**8  # nanoseconds of an exact entry


class Repeated(NamedTuple):
    """The design `rows[places]`, which is never formed."""

    rows: Tensor
    places: Tensor

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def __matmul__(self, coefficients: Tensor) -> Tensor:
        return (self.rows @ coefficients)[self.places]


class Started(NamedTuple):
    """A design whose function is added to the networks' mean output at initialisation."""

    rows: Tensor
    start: Tensor

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def __matmul__(self, coefficients: Tensor) -> Tensor:
        return self.start + self.rows @ coefficients


@dataclass(eq=False)
class FeatureExpansion(Expansion):
    """The design is the features. The solution's state has their map, and `variance` or none."""

    memo: Memo | None = None

    @cached_property
    def features(self) -> FeatureMap:
        state = self._state
        features = self._unfitted().load(state["map"])
        if "first_row" in state and not are_alike(self._first_row(features), state["first_row"]):
            raise ValueError(
                "The twin was fitted with another kernel. Pass the model that it was made of."
            )
        return features

    @property
    def probed(self) -> Inputs | None:
        """Where exact entries cost too much, a file checks a row of its features instead."""
        is_cheap = self.kernel.cost(batches.take(self.support, slice(1))).work <= _PROBED_WORK
        return self.support if is_cheap else None

    @property
    def has_std(self) -> bool:
        return "variance" in self._state

    def design(self, x: Inputs) -> Kernels:
        found, places = distinct(self.features, x, self.memo)
        rows = {kind: z.double() for kind, z in found.items()}
        designs: dict[Kind, Any] = (
            rows if places is None else {k: Repeated(z, places) for k, z in rows.items()}
        )
        if (start := self.features.start(x)) is not None:
            return Kernels(
                *(Started(rows[k], start) if k in rows else None for k in Kernels._fields)
            )
        return Kernels(designs.get("nngp"), designs.get("ntk"))

    def parts(self, x: Inputs) -> Iterable[Inputs]:
        rows = count_rows(x, self.kernel.output_positions(x)) / batches.count(x)
        size = DESIGN_ENTRIES / (rows * self._row_entries(x))
        return batches.split(x, max(int(size), 1))

    def predict(self, x: Inputs, query: Query) -> Posterior:
        if not (self.has_std and (query.return_std or query.return_cov)):
            return super().predict(x, query)
        outputs = len(self.solution.intercept)
        ones = self.solution.intercept.new_ones(1)
        amplitude, noise = self.calibration(None) if query.calibrate else (ones, 0 * ones)
        if query.return_cov:
            rows = count_rows(x, self.kernel.output_positions(x))
            size = 8 * rows * (rows * (3 + len(amplitude)) + 4 * self._row_entries(x))
            remedy = "Predict fewer samples at a time, or ask for return_std."
            require_memory(size, ones.device, f"The covariance of {rows:,} rows", remedy)
        means, spreads = [], []
        for part in [x] if query.return_cov else self.parts(x):
            design = self.design(part)
            means.append(self.mean(part, design))
            spread, missed = self._variances(part, getattr(design, self.kind), query.return_cov)
            spread, own = spread[..., None] * amplitude, missed[:, None] * amplitude + noise
            if query.return_cov:
                spread.diagonal().add_(own.T)
                return Posterior(means[0], covariance=spread.to(query.dtype))
            spreads.append(spread + own)
        return Posterior(torch.cat(means), torch.cat(spreads).sqrt().expand(-1, outputs))

    def calibration(self, store: GramStore | None) -> Calibration:
        if not self.has_std:
            raise self._without_std()
        return Calibration(*(self._state["variance"][name] for name in Calibration._fields))

    def saved(self, has_std: bool = True) -> Solution:
        state = self._state | {"kinds": [self.kind], "map": self.features.state(self.kind)}
        if self.probed is None:
            state["first_row"] = self._first_row(self.features)
        return lightened(self.solution._replace(state=state), SAVED_ENTRIES if has_std else 0)

    @property
    def _state(self) -> dict[str, Any]:
        assert self.solution.state is not None
        return self.solution.state

    def _unfitted(self) -> FeatureMap:
        return self.kernel.features(self._state["kinds"], self._state["n_components"])

    def _first_row(self, features: FeatureMap) -> Tensor:
        return features.distinct(batches.take(self.support, slice(1)))[0][self.kind][0].clone()

    def _row_entries(self, x: Inputs) -> float:
        """The numbers that the design holds for each row."""
        return len(self.solution.coefficients)

    def _variances(self, x: Inputs, design: Any, is_whole: bool) -> tuple[Tensor, Tensor]:
        """The posterior's variance or covariance, and the prior variance that features miss."""
        design = design.rows if isinstance(design, Started) else design
        if isinstance(design, Repeated):
            spread, missed = self._variances(x, design.rows, is_whole)
            spread = spread[design.places]
            return spread[:, design.places] if is_whole else spread, missed[design.places]
        state = self._state["variance"]
        spread = Variance.from_state(state)(design[:, state["order"]], is_whole)
        return spread, unexplained(design, self._prior(x))

    def _prior(self, x: Inputs) -> Tensor | None:
        if not self._state["has_prior"]:
            return None
        diagonals = self.kernel.diagonal(x, dtype=torch.float64, against=self.support)
        return getattr(diagonals, self.kind)

    def _without_std(self) -> ValueError:
        return ValueError(
            "This twin has only its means, since the matrix of its standard deviations was left "
            "out. Fit it again to have them. A file holds them up to n_components=4096."
        )


class ModalExpansion(FeatureExpansion):
    """Each mode of the output has coefficients of its own, so it answers at any queries."""

    def design(self, x: Inputs) -> Kernels:
        basis, shape = self._basis(x), (batches.count(x), -1)
        rows = super().design(x)
        return Kernels(
            *(z if z is None else ModalDesign(z.unflatten(0, shape), basis) for z in rows)
        )

    def _unfitted(self) -> FeatureMap:
        return ModalFeatures.of(super()._unfitted())

    def _basis(self, x: Inputs) -> OutputBasis:
        return cast(ModalFeatures, self.features).basis(x)

    def _row_entries(self, x: Inputs) -> float:
        points = count_rows(x, self.kernel.output_positions(x)) / batches.count(x)
        own = len(self.solution.intercept) + len(self.solution.coefficients) / points
        basis = self._basis(batches.take(x, slice(1)))
        return own if basis.is_shared else own + basis.matrix.shape[2]

    def _variances(self, x: Inputs, design: Any, is_whole: bool) -> tuple[Tensor, Tensor]:
        spread = ModalVariance.from_state(self._state["variance"])(design, is_whole)
        return spread, spread.new_zeros(len(spread))


def distinct(
    features: FeatureMap, x: Inputs, memo: Memo | None
) -> tuple[dict[Kind, Tensor], Tensor | None]:
    """Return `features.distinct(x)`, from the memo if that has them."""
    return (memo.features(x, features), None) if memo else features.distinct(x)


def expansion_of(kernel: Kernel, kind: Kind, solution: Solution, support: Inputs) -> Expansion:
    is_modal = solution.state and solution.state.get("is_modal")
    return (ModalExpansion if is_modal else FeatureExpansion)(kernel, kind, solution, support)


def are_alike(now: Tensor, before: Tensor) -> bool:
    """Tell whether features are those that were stored, but for another processor's rounding."""
    return now.shape == before.shape and bool((now - before.to(now)).norm() <= 1e-2 * before.norm())


def lightened(solution: Solution, most: int) -> Solution:
    """Return it with its variance's matrix in float32, or without if that has too many entries."""
    state = dict(solution.state or {})
    if (variance := state.pop("variance", None)) and max(variance["vectors"].numel(), 1) <= most:
        state["variance"] = variance | {"vectors": variance["vectors"].float()}
    return solution._replace(state=state)
