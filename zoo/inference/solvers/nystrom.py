"""Ridge regression on Nystrom's features, which needs only the kernel to some landmarks."""

from typing import Any

from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.landmarks import Features, landmarks_among
from zoo.inference.posterior import Solution
from zoo.inference.problem import Problem
from zoo.inference.ridge import Validation, less_intercept, squared_error
from zoo.inference.solvers.gram import GramExpansion, GramSolver
from zoo.kernels.kernel import Kernel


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
        return Solution(
            ridge,
            penalty,
            *fit(penalty),
            self.name,
            has_target=~y.isnan().any(1),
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
