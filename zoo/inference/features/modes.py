"""Ridge regression of functions that lie in a basis: one problem for each mode.

The model is u(t) = b + sum_m psi_m(t) z_m . beta_m. Each target is reduced to its least-squares
coefficients, and that of the mode m weighs w_m, one over its variance under white noise on the
points. Where the basis is orthogonal on the points, or all modes have the same features, that is
the squared error over the points itself. Otherwise it leaves out the correlations of that noise.

With G_m = sum z_m z_m^T over the samples, beta_m = (G_m + penalty / w_m)^-1 sum z_m (y_m - b u_m),
where u are the coefficients of the constant 1. The intercept b is eliminated in closed form.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from zoo.data import batches
from zoo.inference.calibration import Calibration, expected
from zoo.inference.features.journal import Journal, Tensors
from zoo.inference.features.pieces import Piece, Survey
from zoo.inference.features.probes import CALIBRATING, held_out_scores
from zoo.inference.features.regression import Judge, Regression, Solved
from zoo.inference.landmarks import landmarks_among
from zoo.inference.posterior import Solution
from zoo.inference.problem import Estimate
from zoo.inference.ridge import by_rollouts
from zoo.inference.scale import Number, Scale
from zoo.kernels.backends.features.by_mode import ModalFeatures, OutputBasis
from zoo.kernels.gram.structured import eigh
from zoo.runtime.core_speed import FLOAT64_SPEED

_PIECE_ENTRIES = 2**22
_PROBES = 256  # samples
_LEAST_INDEPENDENT = 0.03  # singular value of a basis whose functions have norm 1 on the points


def separates(basis: Tensor, rows_a_sample: int) -> bool:
    """Tell whether the points of `[1 or samples, points, modes]` give each mode its own problem."""
    if len(basis) > 1:
        return False
    if rows_a_sample == 1:
        return True
    units = torch.nn.functional.normalize(basis[0], dim=0)
    return bool(torch.linalg.eigvalsh(units.T @ units)[0] > _LEAST_INDEPENDENT**2)


def piece_samples(size: int, rows_a_sample: int, points: int) -> int:
    """Return the number of samples that are worked on at a time."""
    return min(max(_PIECE_ENTRIES // max(size * rows_a_sample, points), 32), 2048)


def cost(samples: int, size: int, rows_a_sample: int) -> Estimate:
    """Return what one kind of kernel takes, without the features' own cost."""
    sums = 8 * rows_a_sample * size**2
    operations = rows_a_sample * size**2 * (2 * samples + 40 * size)
    return Estimate(operations / FLOAT64_SPEED, 5 * sums, 2 * sums)


class ModalDesign(NamedTuple):
    """The rows psi_m(t) z_m of some samples, which are never formed."""

    features: Tensor
    """`[samples, 1 or modes, size]`, in float64."""
    basis: OutputBasis

    @property
    def device(self) -> torch.device:
        return self.features.device

    def __matmul__(self, coefficients: Tensor) -> Tensor:
        """From `[modes x size, outputs]` to `[samples x points, outputs]`."""
        weights = coefficients.unflatten(0, (-1, self.features.shape[2]))
        return self.basis(_by_mode(self.features, weights)).flatten(0, 1)


class Modes(NamedTuple):
    """The modes whose problems are apart, on the training points."""

    basis: Tensor
    """The model's own functions, `[points, modes]`."""
    rotation: Tensor
    """From these modes to the model's. One prior for all is the same in any orthonormal turn."""
    reduction: Tensor
    """From a function to its coefficients, `[modes, points]`."""

    @classmethod
    def of(cls, basis: Tensor, rows_a_sample: int) -> Self:
        rotation = torch.eye(basis.shape[1]).to(basis)
        if rows_a_sample > 1:
            norms = basis.norm(dim=0)
            return cls(basis, rotation, torch.linalg.pinv(basis / norms) / norms[:, None])
        squares, rotation = torch.linalg.eigh(basis.T @ basis)
        inverses = squares.where(squares > 1e-13 * squares[-1], torch.inf).reciprocal()
        return cls(basis, rotation, (basis @ rotation * inverses).T)

    @property
    def weights(self) -> Tensor:
        """w, which is 0 for a mode that the points do not show."""
        return self.reduction.square().sum(1).reciprocal().nan_to_num(posinf=0)

    @property
    def constant(self) -> tuple[Tensor, Tensor]:
        """The coefficients of the function 1, and what they leave of it at the points."""
        inside = self.reduction.sum(1)
        return inside, 1 - self.basis @ (self.rotation @ inside)


class ModalVariance(NamedTuple):
    """The posterior variance of Bayesian linear regression, mode by mode."""

    vectors: Tensor
    """The eigenvectors of each G, `[1 or modes, size, size]`."""
    shares: Tensor
    """Of the prior variance that is left along each, `[modes, size]`."""
    rotation: Tensor
    pull: Tensor
    """How far each coefficient falls as the intercept rises, `[modes x size, 1]`."""
    constant: Tensor
    """The variance of the intercept."""

    def __call__(self, design: ModalDesign, is_whole: bool = False) -> Tensor:
        """Return the variance of each row, or if `is_whole` their covariance."""
        turned = _by_mode(design.features, self.vectors.double())
        is_turned = design.features.shape[1] == 1  # modes with features of their own stay apart
        basis = design.basis.matrix @ self.rotation if is_turned else design.basis.matrix
        offsets = (1 - design @ self.pull)[:, 0]
        if not is_whole:
            by_mode = _by_mode(turned.square(), self.shares[..., None])
            return _at_points(basis.square(), by_mode).flatten() + self.constant * offsets.square()
        basis = basis.expand(len(turned), -1, -1)
        scaled = (turned * self.shares.sqrt()).transpose(0, 1)
        pairs = zip(basis, (scaled @ scaled.mT).unbind(1), strict=True)
        rows = [own @ (basis * k.T[:, None]).flatten(0, 1).T for own, k in pairs]
        return torch.cat(rows).addr_(offsets, self.constant * offsets)

    @classmethod
    def from_state(cls, state: Tensors) -> Self:
        return cls(*(state[name] for name in cls._fields))


class ModalRegression(Regression):
    """Sums each mode's normal equations. The arguments are those of `RowRegression`.

    The probes that choose the ridge are validation samples, or else training samples that are
    summed apart, and added once it is chosen.
    """

    def __init__(
        self, name: str, survey: Survey, journal: Journal, features: ModalFeatures, half: Tensor
    ) -> None:
        self.name, self.survey, self.tally, self.half = name, survey, journal.tally, half
        self._features, x = features, batches.take(survey.landmarks, slice(1))
        self.basis = features.basis(x)
        self.modes = Modes.of(self.basis.matrix[0], features.rows_a_sample(x))
        self.held = survey.held_out(_PROBES)

    def add(self, piece: Piece, features: Tensor, prior: Callable[[], Tensor | None]) -> None:
        count = batches.count(piece.x)
        if not self._has_same_queries(piece.x):
            raise ValueError("All training and validation batches must have the same queries")
        if len(piece.targets) != (rows := count * len(self.modes.basis)):
            raise ValueError(f"y has {len(piece.targets)} rows for {rows} output points")
        z, y = features.unflatten(0, (count, -1)), piece.targets.unflatten(0, (count, -1))
        if piece.original is None:
            draws = torch.rand(count, generator=torch.Generator().manual_seed(piece.number))
            is_held = (draws < _PROBES / self.survey.validation_samples).to(z.device)
        else:
            is_held = torch.isin(self.survey.marks_of(piece), self.held).to(z.device)
            self._sum("train", z[~is_held], y[~is_held])
            self._sum("held", z[is_held], y[is_held])
        if is_held.any() and (piece.original is None or piece.original is piece.x):
            for name, values in ("features", z), ("targets", y):
                self.tally.parts[f"{self.name}/probes/{name}/{piece.number:09}"] = values[is_held]

    def _has_same_queries(self, x: batches.Inputs) -> bool:
        """One function with all modes tells, at a fraction of the cost of the basis."""
        if not (basis := self._features.basis(x)).is_shared:
            return False
        mixed = torch.arange(len(self.modes.rotation)).to(self.modes.basis).cos()[None, :, None]
        ours, theirs = self.basis(mixed), basis(mixed)
        return ours.shape == theirs.shape and ours.allclose(theirs)

    def _sum(self, part: str, z: Tensor, y: Tensor) -> None:
        if not len(z):
            return
        z, coefficients = z.double().transpose(0, 1), (self.modes.reduction @ y).transpose(0, 1)
        terms = _Sums(
            z.new_tensor(len(y)),
            z.sum(1),
            z.mT @ z,
            coefficients.sum(1),
            z.mT @ coefficients,
            self.modes.constant[1] @ y.sum(0),
        )
        for name, term in terms._asdict().items():
            self.tally.add(f"{self.name}/{part}/{name}", term)

    def _sums(self, *parts: str) -> "_Sums":
        """A sample and its copies together weigh as one."""
        sums, weight = self.tally.sums, 1 + len(self.survey.problem.copies)
        names = ([f"{self.name}/{part}/{name}" for part in parts] for name in _Sums._fields)
        return _Sums(
            *(torch.as_tensor(sum(sums.get(n, 0) for n in each)) / weight for each in names)
        )

    def solve(self, judge: Judge | None) -> Solved:
        problem, sums = self.survey.problem, self._sums("train")
        z, y = (self.tally.parts_of(f"{self.name}/probes/{n}/") for n in ("features", "targets"))
        probes = _Probes(torch.cat(z).double(), torch.cat(y), self.basis) if z else None
        columns = torch.arange(sums.features.shape[1], device=sums.features.device)
        half, model = (
            self._fitted(sums, kept, probes, judge) for kept in (self.half.to(columns), columns)
        )
        details: dict[str, float] = {}
        calibration = Calibration(torch.ones_like(model.intercept), 0 * model.intercept)
        if probes:
            details = held_out_scores(probes.score(model), probes.score(half))
            calibration = probes.calibration(model) or calibration
        if len(self.held):
            equations = _Equations(
                self._sums("train", "held"), columns, self.modes, problem.fit_intercept
            )
            model = equations.solved(model.ridge if problem.noise is None else None, problem.noise)
        state = {"variance": model.variance()._asdict() | calibration._asdict()}
        return Solved(model.solution()._replace(state=state, details=details, half=half.solution()))

    def _fitted(
        self, sums: "_Sums", columns: Tensor, probes: "_Probes | None", judge: Judge | None
    ) -> "_Model":
        """Solve on some columns, at the ridge that is given or at the best."""
        problem = self.survey.problem
        equations = _Equations(sums, columns, self.modes, problem.fit_intercept)
        if not problem.chooses_ridge:
            return equations.solved(problem.ridge, problem.noise)
        at, ridges = partial(equations.solved, noise=None), equations.scale.half_decades
        best = min(map(at, ridges), key=probes.error) if probes else at(ridges[0])
        if judge is None:
            return best
        return at(by_rollouts(best.ridge, lambda ridge: judge(at(ridge).solution())))


class _Sums(NamedTuple):
    """Over the samples. The first axis is that of the modes, or 1 where they share features."""

    count: Tensor  # type: ignore[assignment]
    features: Tensor
    gram: Tensor
    targets: Tensor
    cross: Tensor
    outside: Tensor
    """The targets' products with what the basis leaves of a constant, `[outputs]`."""


class _Equations:
    """The normal equations on some of the columns, in the eigenvectors of each mode's G."""

    def __init__(self, sums: _Sums, columns: Tensor, modes: Modes, has_intercept: bool) -> None:
        self.sums, self.columns, self.modes = sums, columns, modes
        self.has_intercept, features = has_intercept, sums.features[:, columns]
        values, self.vectors = eigh(sums.gram[:, columns[:, None], columns])
        self.values = values.clamp(min=0)
        self.features = self.vectors.mT @ features[..., None]
        self.cross = _by_mode(sums.cross[:, columns].permute(2, 0, 1), self.vectors).permute(
            1, 2, 0
        )
        own, common = values.sum(1) / sums.count, (features / sums.count).square().sum(1)
        squares, means = modes.basis.square().mean(0), modes.basis.mean(0).square()
        moments = (own * squares).sum(), (common * means).sum()
        self.scale = Scale(*moments, has_intercept, ((own - common) * squares).sum())

    def solved(self, ridge: Number | None, noise: Number | None) -> "_Model":
        ridge, penalty = self.scale.ridge_and_penalty(ridge, noise)
        sums, (constant, rest) = self.sums, self.modes.constant
        weights, penalty = self.modes.weights[:, None], float(penalty)
        inverses = (weights / (weights * self.values + penalty))[..., None]
        fitted, pull = inverses * self.cross, inverses * self.features * constant[:, None, None]
        intercept, variance = torch.zeros_like(sums.outside), torch.zeros_like(sums.count)
        if self.has_intercept:
            shares = weights[:, 0] * constant
            left = sums.count * constant - (self.features * pull).sum((1, 2))
            whole = sums.count * len(rest)
            precision = (shares @ left + sums.count * rest @ rest).clamp(min=1e-13 * whole)
            residuals = sums.targets - (self.features * fitted).sum(1)
            intercept, variance = (
                (shares @ residuals + sums.outside) / precision,
                penalty / precision,
            )
        return _Model(self, ridge, penalty, fitted - pull * intercept, intercept, pull, variance)

    def coefficients(self, turned: Tensor) -> Tensor:
        """From `[modes, eigenvectors, k]` to the model's own `[modes x size, k]`."""
        weights = _by_mode(turned.permute(2, 0, 1), self.vectors.mT).permute(1, 2, 0)
        found = weights.new_zeros(len(weights), self.sums.features.shape[1], weights.shape[2])
        found[:, self.columns] = torch.tensordot(self.modes.rotation, weights, 1)
        return found.flatten(0, 1)


@dataclass(frozen=True)
class _Model:
    """The solution at one ridge, along the eigenvectors."""

    equations: _Equations
    ridge: float
    penalty: float
    weights: Tensor
    intercept: Tensor
    pull: Tensor
    intercept_variance: Tensor

    def solution(self) -> Solution:
        equations = self.equations
        return Solution(
            self.ridge,
            self.penalty,
            equations.coefficients(self.weights),
            self.intercept,
            "features",
            has_intercept=equations.has_intercept,
            signal=equations.scale.signal,
        )

    def variance(self) -> ModalVariance:
        equations, modes = self.equations, self.equations.modes
        shares = self.penalty / (modes.weights[:, None] * equations.values + self.penalty)
        pull = equations.coefficients(self.pull)
        return ModalVariance(
            equations.vectors, shares, modes.rotation, pull, self.intercept_variance
        )


class _Probes:
    """Samples that a model has not seen. Points without a target do not count."""

    def __init__(self, features: Tensor, targets: Tensor, basis: OutputBasis) -> None:
        self._design = ModalDesign(features, basis)
        self._kept = ~targets.isnan().any(2).flatten()
        self._targets = targets.flatten(0, 1)[self._kept]

    def residuals(self, model: _Model) -> Tensor:
        fitted = self._design @ model.equations.coefficients(model.weights) + model.intercept
        return self._targets - fitted[self._kept]

    def error(self, model: _Model) -> float:
        return self.residuals(model).square().sum().nan_to_num(math.inf).item()

    def score(self, model: _Model) -> float | None:
        """Return R^2 of all outputs together, or None if the targets do not vary."""
        total = (self._targets - self._targets.mean(0)).square().sum().item()
        return 1 - self.error(model) / total if total else None

    def calibration(self, model: _Model) -> Calibration | None:
        picked = landmarks_among(len(self._targets), CALIBRATING).to(self._targets.device)
        variances = model.variance()(self._design)[self._kept][picked]
        return expected(self.residuals(model)[picked], variances) if (variances > 0).any() else None


def _at_points(basis: Tensor, coefficients: Tensor) -> Tensor:
    """From `[samples, modes, k]` to `[samples x points, k]`, with no copy of a shared basis."""
    return torch.einsum("spm,smk->spk", basis, coefficients).flatten(0, 1)


def _by_mode(rows: Tensor, matrices: Tensor) -> Tensor:
    """`[n, modes, size]` times `[modes, size, k]`, where either may have one for all modes."""
    return torch.einsum("nms,msk->nmk", rows, matrices)
