"""Ridge regression on Nystrom's features, which needs only the kernel to some landmarks."""

from typing import Any

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.landmarks import Features, landmarks_among
from zoo.inference.posterior import Solution
from zoo.inference.problem import Problem
from zoo.inference.ridge import Validation, less_intercept, squared_error
from zoo.inference.solvers.base import Fit
from zoo.inference.solvers.gram import GramExpansion, GramSolver
from zoo.kernels.feature_error import centred_error
from zoo.kernels.kernel import Kernel

_UNSEEN = 32  # samples


class Nystrom(GramSolver):
    """Solve with K_nm K_mm^+ K_mn in place of K, for m random `landmarks` among the samples."""

    name = "nystrom"
    is_approximate = True
    expansion_type = GramExpansion

    def support(self, kernel: Kernel, x: Inputs) -> Inputs:
        if kernel.output_positions(x) != ():
            raise ValueError("solver='nystrom' takes a model whose outputs have no positions")
        picked = landmarks_among(batches.count(x), self.options.landmarks).tolist()
        return batches.join([batches.take(x, slice(at, at + 1)) for at in picked])

    def fit(self, problem: Problem) -> Fit:
        """Also compare the approximation with exact entries, on samples that are not landmarks."""
        fit = super().fit(problem)
        x = batches.join([x for x, _ in problem.train])
        unseen = [batches.take(x, slice(at, at + 1)) for at in self._unseen(batches.count(x))]
        with torch.no_grad():
            exact = problem.kernel(batches.join(unseen), dtype=torch.float64) if unseen else None
        for kind, expansion in fit.expansions.items():
            solution, error = expansion.solution, 0.0
            if exact and solution.state:
                error = centred_error(solution.state["unseen"].cpu(), getattr(exact, kind).cpu())
            details = (solution.details or {}) | {"centred_error": error}
            expansion.solution = solution._replace(state=None, details=details)
        return fit

    def _unseen(self, count: int) -> list[int]:
        """Return a few rows that are not landmarks, or none if centring would leave nothing."""
        landmarks = self.options.landmarks
        drawn = (set(landmarks_among(count, n).tolist()) for n in (landmarks + _UNSEEN, landmarks))
        return sorted(rows) if len(rows := set.difference(*drawn)) > 1 else []

    def solve(
        self, gram: Any, y: Tensor, problem: Problem, validation: Validation | None
    ) -> Solution:
        has_intercept, ridge, count = problem.fit_intercept, problem.ridge, gram.shape[1]
        features = Features(gram, landmarks_among(gram.shape[0], count), has_intercept)
        scale, rest = features.scale, less_intercept(y, has_intercept)
        projected, offset = features.project(rest), y.mean(0) * has_intercept

        def fit(penalty: float) -> tuple[Tensor, Tensor]:
            weights = features.weights(projected, penalty)
            return weights, offset - features.means @ weights

        def validated(penalty: float) -> float:
            assert validation
            return squared_error(*validation, *fit(penalty))

        if problem.chooses_ridge:
            error = validated if validation else features.cross_validation(projected, rest)
            ridge = min(scale.candidates, key=lambda ridge: error(ridge * scale.unit))
        ridge, penalty = scale.ridge_and_penalty(ridge, problem.noise)
        rows = self._unseen(len(y))
        unseen = (gram[torch.tensor(rows)] - features.means) @ features.basis if rows else None
        return Solution(
            ridge,
            penalty,
            *fit(penalty),
            self.name,
            has_target=~y.isnan().any(1),
            state=None if unseen is None else {"unseen": unseen @ unseen.T},
            signal=scale.signal,
            details={"landmarks": count},
            note=f"The twin is approximate: Nystrom's method, on {count:,} of the training "
            "samples.",
        )

    def entries(self, count: int, others: int) -> int:
        return min(count, self.options.landmarks) * (count + others)

    def solve_bytes(self, rows: int) -> int:
        return 8 * 8 * min(self.options.landmarks, rows) ** 2

    def held_bytes(self, rows: int, leave_one_out: bool) -> int:
        return 16 * rows * min(self.options.landmarks, rows) + self.solve_bytes(rows)
