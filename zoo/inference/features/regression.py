"""Ridge regression on the features of one kind of kernel, from a single pass over the pieces.

Some rows, the *probes*, are kept beside the normal equations. They choose the ridge, score half
the rank and calibrate the standard deviation, so that no feature is computed twice. They are

- the validation rows, if there are any;
- or else training rows, each predicted without itself and its duplicates, where a sample is one
  row and the equations are decomposed;
- or else rows of training samples that are summed apart, and added once the ridge is chosen.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.inference.features import layout
from zoo.inference.features.equations import Equations, Model
from zoo.inference.features.forms import Form, Frame, Rows, Sums
from zoo.inference.features.journal import Journal, Tensors
from zoo.inference.features.pieces import Piece, Survey
from zoo.inference.features.probes import CALIBRATING, Probes, beside_probes, held_out_scores
from zoo.inference.features.spectrum import Spectrum
from zoo.inference.features.variance import Variance, unexplained
from zoo.inference.landmarks import landmarks_among
from zoo.inference.posterior import HeldOut, Solution
from zoo.inference.ridge import by_descending, by_rollouts
from zoo.runtime.hashing import json_digest

_LEFT_OUT = 2048  # the most samples that are left out one by one
_FEWEST_HELD = 8  # samples, however many rows each has
_SEARCH_TOLERANCE = 1e-3

Judge = Callable[[Solution], float]
"""The problem's `rollout_error` of a solution."""


class Solved(NamedTuple):
    """A regression's solution, with what has come at no cost."""

    solution: Solution
    means: Tensor | None = None
    """The outputs for the validation split."""
    half_means: Tensor | None = None
    """Those of `solution.half`."""


class Regression(ABC):
    """A subclass keeps what it needs of each piece in the journal's tally, and solves from that.

    The tally may hold the work of other processes by then, so nothing else may carry state.
    """

    @abstractmethod
    def add(self, piece: Piece, features: Tensor, prior: Callable[[], Tensor | None]) -> None:
        """Take in a piece. `prior` gives the exact kernel's diagonal, where that is cheap."""

    @abstractmethod
    def solve(self, judge: Judge | None) -> Solved:
        """Choose the ridge unless the problem gives it, and solve."""


class RowRegression(Regression):
    """One vector of weights for each output, which all rows share.

    Args:
        name: That of the kind, under which the tally holds its work.
        survey: Of the problem.
        journal: That keeps the work.
        pilot: The features of a few training rows, `[rows, features]`.
        half: The columns that are the features at half the rank.
        outputs: The number of the targets' channels.
        tolerance: The share of its least by which the loss of an iterative solve may exceed it.
    """

    def __init__(
        self,
        name: str,
        survey: Survey,
        journal: Journal,
        pilot: Tensor,
        half: Tensor,
        outputs: int,
        tolerance: float,
    ) -> None:
        self.name, self.survey, self.journal, self.tolerance = name, survey, journal, tolerance
        self.size, self.half_size, problem = pilot.shape[1], len(half), survey.problem
        is_half = torch.isin(torch.arange(self.size), half.cpu())
        self.order = (~is_half).byte().argsort(stable=True).to(pilot.device)
        holds_out = not problem.validation
        self.layout = layout.layout(survey.rows, self.size, outputs, problem.ridge, holds_out)
        self._choose_probes()
        dtype = self.layout.dtype
        products = torch.promote_types(dtype, torch.float32)
        frame = journal.kept(
            f"{name}-frame",
            lambda: Frame.of(pilot[:, self.order], products)._asdict(),
            always=True,
        )
        self.frame = Frame(**frame)
        self.form, self.held_form = (
            self.layout.form(journal.tally, [f"{name}/{part}"], dtype) for part in ("train", "held")
        )
        if not (self.leaves_out and dtype == torch.float64):
            dtype = layout.stored_dtype(self._probe_count * self.size)
        self.probes = Rows(journal.tally, [f"{name}/probes"], dtype)

    def _choose_probes(self) -> None:
        survey, most = self.survey, layout.probe_rows(self.size)
        self.held, self.leaves_out, self._held_rows = survey.marks[:0], False, 0.0
        rows = survey.validation_rows
        if not survey.problem.validation:
            if survey.has_single_rows and self.layout.is_decomposed:
                self.held = survey.held_out(_LEFT_OUT, share=1)
                self.leaves_out = bool(0 < torch.isin(survey.marks, self.held).sum() <= most)
            if not self.leaves_out:
                self.held = survey.held_out(max(most * survey.samples // survey.rows, _FEWEST_HELD))
            share = torch.isin(survey.marks, self.held).double().mean().item()
            # Of a single sample, some rows must stand in for others.
            self._held_rows = min(most / survey.rows, 0.2) if share == 0 else 0.0
            rows = round(survey.rows * (share + self._held_rows) / (1 + len(survey.problem.copies)))
        self._probe_count = min(rows, most)
        self._probe_share = 1.0 if self.leaves_out else most / max(rows, 1)

    def add(self, piece: Piece, features: Tensor, prior: Callable[[], Tensor | None]) -> None:
        targets, generator = piece.targets, torch.Generator().manual_seed(piece.number)
        weights, device = self.survey.weights(targets), features.device
        places = (
            torch.arange(len(features), device=device) if piece.places is None else piece.places
        )
        if len(targets) != len(places):
            raise ValueError(f"y has {len(targets)} rows for {len(places)} output points")
        marks, is_held = torch.zeros(len(targets)), torch.ones(len(targets), dtype=torch.bool)
        if piece.original is not None:
            marks = self.survey.marks_of(piece).repeat_interleave(self.survey.sizes(piece))
            is_held = torch.isin(marks, self.held)
            if self._held_rows:
                is_held = (torch.arange(len(marks)) + 1) % round(1 / self._held_rows) == 0
        is_probe = is_held & (torch.rand(len(marks), generator=generator) < self._probe_share)
        is_held, is_probe = is_held.to(device) & (not self.leaves_out), is_probe.to(device)

        def keep(form: Form, among: Tensor, beside: Tensor, weights: Tensor) -> None:
            rows = (among & (weights > 0)).nonzero()[:, 0]
            for at, part in enumerate(
                rows.split(layout.piece_rows(self.size)) if len(rows) else ()
            ):
                rest, side = self.frame.split(features[places[part]][:, self.order], beside[part])
                roots = weights[part, None].sqrt()
                form.add(f"{piece.number:09}.{at:06}", rest.mul_(roots.to(rest)), side * roots)

        if piece.original is not None:
            merged = weights if piece.places is None else _merged(weights, places, is_held, targets)
            keep(self.form, ~is_held, targets, merged)
            keep(self.held_form, is_held, targets, merged)
        if is_probe.any() and (piece.original is None or piece.original is piece.x):
            missed = unexplained(features, prior())[places]
            keep(
                self.probes,
                is_probe,
                beside_probes(weights, missed, marks, targets),
                weights.sign(),
            )

    def solve(self, judge: Judge | None) -> Solved:
        has_intercept, moments = self.survey.problem.fit_intercept, self.form.moments()
        probes = Probes(self.probes, self.frame, self.leaves_out)

        def fitted(size: int) -> Model:
            equations = Equations(self.form, moments, self.frame, size, has_intercept)
            return self._fitted(equations, probes, judge)

        half = fitted(self.half_size)
        half_means, half_solution = probes.predictions([half])[0], self._solution(half)
        del half  # whose vectors are large
        model = fitted(self.size)
        is_apart = len(probes) > 0 and not (self.leaves_out or self.survey.problem.validation)
        model = model if is_apart else self._finished(model, model.equations)
        (means,) = probes.predictions([model])
        amplitude, noise = probes.calibration(model, means)
        details = held_out_scores(probes.score(means), probes.score(half_means))
        if is_apart:
            form = self.layout.form(
                self.journal.tally, [*self.form.names, *self.held_form.names], self.layout.dtype
            )
            model = self._finished(
                model, Equations(form, form.moments(), self.frame, self.size, has_intercept)
            )
        variance = Variance.of(model).state() | {"order": self.order}
        variance |= {"amplitude": amplitude, "noise": noise}
        picked = landmarks_among(len(probes), CALIBRATING).to(means.device)
        held_out = HeldOut(
            means[picked], probes.targets[picked], probes.weights[picked], len(picked)
        )
        solution = self._solution(model)._replace(
            state={"variance": variance}, details=details, half=half_solution, held_out=held_out
        )
        survey = self.survey
        if survey.has_single_rows and 0 < len(probes) == survey.validation_samples:
            return Solved(solution, means, half_means)
        return Solved(solution)

    def _fitted(self, equations: Equations, probes: Probes, judge: Judge | None) -> Model:
        """Solve at the ridge that is given, or at the best, if only roughly."""
        problem, scale = self.survey.problem, equations.scale
        spectrum = self._spectrum(equations)
        latest = torch.zeros_like(equations.right)

        @cache
        def at(ridge: float | None) -> Model:
            nonlocal latest
            noise = None if problem.noise is None else float(problem.noise)
            model = Model(equations, spectrum, *scale.ridge_and_penalty(ridge, noise), latest)
            model = self._solved(model, max(_SEARCH_TOLERANCE, self.tolerance))
            latest = model.weights
            return model

        if not problem.chooses_ridge:
            return at(None if problem.ridge is None else float(problem.ridge))
        ridges = [
            ridge for ridge in scale.half_decades if ridge * scale.unit >= 2 * spectrum.rounding
        ]

        def errors(*ridges: float) -> list[float]:
            return list(map(probes.error, probes.predictions(list(map(at, ridges)))))

        if not len(probes):
            best = ridges[0]
        elif equations.is_decomposed:
            best = min(zip(errors(*ridges), ridges, strict=True))[1]
        else:
            best = by_descending(ridges, lambda ridge: errors(ridge)[0])
        if judge is None:
            return at(best)
        return at(by_rollouts(best, lambda ridge: judge(self._solution(at(ridge)))))

    def _finished(self, model: Model, equations: Equations) -> Model:
        """Solve to the full tolerance at the model's ridge, perhaps with further rows."""
        if equations is not model.equations:
            noise = self.survey.problem.noise
            ridge, penalty = equations.scale.ridge_and_penalty(model.ridge, noise and float(noise))
            is_stale = equations.is_decomposed or model.equations.is_decomposed
            spectrum = self._spectrum(equations) if is_stale else model.spectrum
            model = Model(equations, spectrum, ridge, penalty, model.weights)
        # A step on sums costs little, and they are factored if it takes too many.
        return self._solved(model, self.tolerance ** (2 if isinstance(self.form, Sums) else 1))

    def _solved(self, model: Model, tolerance: float) -> Model:
        equations, spectrum, _, penalty, start = model
        if equations.is_decomposed:
            return model._replace(weights=spectrum.solve(equations.right, penalty))

        def iterated() -> Tensors:
            return {"weights": equations.iterate(spectrum, penalty, start, tolerance)}

        name = self._name_of(equations, f"{penalty:.9g}", tolerance)
        return model._replace(weights=self.journal.kept(name, iterated)["weights"])

    def _spectrum(self, equations: Equations) -> Spectrum:
        name = self._name_of(equations)
        return Spectrum.from_state(self.journal.kept(name, lambda: equations.spectrum().state()))

    def _name_of(self, equations: Equations, *settings: object) -> str:
        key = [equations.form.names, equations.size, equations.has_intercept, *settings]
        return f"{self.name}-{json_digest(key)}"

    def _solution(self, model: Model) -> Solution:
        equations = model.equations
        coefficients = model.weights.new_zeros(self.size, model.weights.shape[1])
        coefficients[self.order[: equations.size]] = model.weights
        return Solution(
            model.ridge,
            model.penalty,
            coefficients,
            equations.intercept(model.weights),
            "features",
            has_intercept=equations.has_intercept,
            signal=equations.scale.signal,
        )


def _merged(weights: Tensor, places: Tensor, is_held: Tensor, targets: Tensor) -> Tensor:
    """Move the weights of rows that are alike in features, set and targets to the first of them."""
    direction = torch.randn(targets.shape[1], dtype=torch.float64, generator=torch.Generator())
    kinds = (targets.nan_to_num() * direction.to(targets)).sum(1).unique(return_inverse=True)[1]
    keys = ((2 * places + is_held) * len(kinds) + kinds).where(weights > 0, -1)
    groups, rows = keys.unique(return_inverse=True)[1], torch.arange(len(keys), device=keys.device)
    firsts = torch.full_like(rows, len(rows)).scatter_reduce_(0, groups, rows, "amin")
    return torch.zeros_like(weights).index_add_(0, firsts[groups], weights)
