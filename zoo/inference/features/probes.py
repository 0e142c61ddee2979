"""Rows that a model has not seen, by which its ridge is chosen and its variance is calibrated."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from zoo.inference.calibration import Calibration, expected
from zoo.inference.features.equations import Model
from zoo.inference.features.forms import Frame, Rows
from zoo.inference.features.variance import Variance
from zoo.inference.landmarks import landmarks_among

CALIBRATING = 2048
"""The most rows that a variance is calibrated on."""


def beside_probes(weights: Tensor, unexplained: Tensor, marks: Tensor, targets: Tensor) -> Tensor:
    """Return what is stored with the features of each probe."""
    return torch.cat([torch.stack([weights, unexplained, marks.to(weights)], 1), targets], 1)


def held_out_scores(whole: float | None, half: float | None) -> dict[str, float]:
    """Return the details of a solution, from its R^2 and that at half the rank."""
    return {} if whole is None or half is None else {"held_out_r2": whole, "half_rank_r2": half}


class Probes:
    """Stored rows, and their predictions.

    A training row with the leverage h = f^T (G + penalty I)^-1 f, whose duplicates have the weight
    W with it and the mean target m, is predicted without them by m - (m - fit) / (1 - W h).

    Args:
        rows: Their rests, and sides that end in `beside_probes`.
        frame: What was taken off them.
        are_left_out: Whether they are training rows, with all of their duplicates.
    """

    def __init__(self, rows: Rows, frame: Frame, are_left_out: bool) -> None:
        self._rows, self._basis, self._are_left_out = rows, frame.basis, are_left_out
        sides, known = rows.sides().to(self._basis), self._basis.shape[1]
        sides = sides if len(sides) else sides.new_zeros(0, known + 3)
        self._along, extras, self.targets = sides.tensor_split([known, known + 3], 1)
        self.weights, self._unexplained, marks = extras.T
        if are_left_out:
            groups = marks.unique(return_inverse=True)[1]
            weighted = self.weights[:, None] * torch.cat([self._along[:, :1], self.targets], 1)
            sums = torch.zeros_like(weighted).index_add_(0, groups, weighted)[groups]
            self._group_weights, self._group_means = sums[:, :1], sums[:, 1:] / sums[:, :1]

    def __len__(self) -> int:
        return len(self.weights)

    def predictions(self, models: Sequence[Model]) -> list[Tensor]:
        """Return `[rows, outputs]` for each of some models that differ only in their ridge."""
        if not len(self):
            return [self.targets] * len(models)
        equations, weights = models[0].equations, torch.cat([m.weights for m in models], 1)
        fitted = torch.cat([rest @ weights for rest in self._rows.rests(equations.size)])
        fitted += self._along @ (self._basis[: equations.size].T @ weights)
        pairs = zip(fitted.chunk(len(models), 1), models, strict=True)
        found = [part + equations.intercept(model.weights) for part, model in pairs]
        if not self._are_left_out:
            return found
        means, kept = self._group_means, 1 - self._group_weights * self._leverages(models)
        return [means - (means - part) / kept[:, [at]] for at, part in enumerate(found)]

    def error(self, predictions: Tensor) -> float:
        """Return the weighted sum of the squared errors."""
        errors = self.weights @ (predictions - self.targets).square()
        return errors.sum().nan_to_num(torch.inf).item()

    def score(self, predictions: Tensor) -> float | None:
        """Return R^2 of all outputs together, or None if the targets do not vary."""
        total = self.error(self.weights @ self.targets / self.weights.sum()) if len(self) else 0
        return 1 - self.error(predictions) / total if total else None

    def calibration(self, model: Model, predictions: Tensor) -> Calibration:
        """Fit each output's amplitude and noise, as the exact solvers do."""
        spread = model.equations.squares / model.equations.weight
        if len(self):
            picked = landmarks_among(len(self), CALIBRATING).to(spread.device)
            if self._are_left_out:
                leverages = self._leverages([model])
                variances = model.penalty * leverages / (1 - self._group_weights * leverages)
                variances = variances[picked, 0]
            else:
                variance = Variance.of(model)
                variances = torch.cat([variance(part) for part in self._features(picked)])
            variances = (variances + self._unexplained[picked]).clamp(min=0)
            if (variances > 0).any():
                return expected((self.targets - predictions)[picked], variances)
        return Calibration(torch.ones_like(spread), spread)

    def _leverages(self, models: Sequence[Model]) -> Tensor:
        """Return `[rows, models]`. A training row has no part outside the spectrum's vectors."""
        equations, spectrum = models[0].equations, models[0].spectrum
        penalties = spectrum.values.new_tensor([model.penalty for model in models])
        inverses = 1 / (spectrum.values[:, None] + penalties)
        rows = self._features(torch.arange(len(self), device=inverses.device), equations.size)
        parts = [
            ((part - equations.centre) @ spectrum.vectors).square() @ inverses for part in rows
        ]
        return torch.cat(parts) + equations.has_intercept / equations.weight

    def _features(self, picked: Tensor, size: int | None = None) -> Iterator[Tensor]:
        """Yield the leading features of some rows, which are in ascending order, in parts."""
        start = 0
        for rest in self._rows.rests(size):
            own = picked[(picked >= start) & (picked < start + len(rest))]
            yield rest[own - start].addmm_(self._along[own], self._basis[:size].T)
            start += len(rest)
