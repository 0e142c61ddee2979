"""Ridge regression on a kernel's features, at a cost that is linear in the samples."""

import math
from functools import partial
from typing import cast

import torch

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.checks import cannot_pass, wants_gradient
from zoo.inference.features import layout, modes
from zoo.inference.features.expansion import FeatureExpansion, expansion_of
from zoo.inference.features.job import Job
from zoo.inference.features.pieces import Survey
from zoo.inference.posterior import Expansion, Solution, count_rows
from zoo.inference.problem import Estimate, Problem, Workload
from zoo.inference.solvers.base import Fit, Solver
from zoo.kernels.backends.features.by_mode import ModalFeatures
from zoo.kernels.feature_map import FeatureMap
from zoo.kernels.kernel import Kernel, Kernels, Kind
from zoo.runtime.memory import require_memory

_REMEDY = "Lower n_components: in a recipe, twin.n_components."
_PIECE_NUMBERS = 2**26  # of the inputs


class Features(Solver):
    """Regress on about `n_components` features of the kernel, which are computed once.

    The ranks share the features' work through the store's folder, and the first solves for all.
    """

    name = "features"
    is_approximate = True

    def expansion(
        self,
        kernel: Kernel,
        kind: Kind,
        solution: Solution,
        support: Inputs,
        grams: Kernels | None = None,
    ) -> Expansion:
        return expansion_of(kernel, kind, solution, support)

    def estimate(self, workload: Workload) -> Estimate:
        return self._estimate(workload, self._features(workload))

    def require(self, workload: Workload) -> None:
        self._require(workload, self._features(workload))

    def _features(self, workload: Workload) -> FeatureMap:
        """Those of the output's coefficients, if each of its modes can be solved for alone."""
        kernel, x = workload.kernel, workload.x
        features = kernel.features(workload.kinds, self.options.n_components)
        if workload.is_weighted or not ModalFeatures.applies(features, x):
            return features
        modal = ModalFeatures.of(features)
        return modal if modes.separates(modal.basis(x).matrix, modal.rows_a_sample(x)) else features

    def _estimate(self, workload: Workload, features: FeatureMap) -> Estimate:
        kernel, kinds, x = workload.kernel, workload.kinds, workload.x
        cost, samples = features.cost(x), workload.samples * (1 + workload.copies)
        if isinstance(features, ModalFeatures):
            solving = modes.cost(samples, cost.width, features.rows_a_sample(x))
        else:
            rows = math.ceil(samples * _rows_a_sample(kernel, x) * cost.distinct)
            settings = workload.outputs, workload.ridge, not workload.has_validation
            solving = layout.layout(rows, cost.width, *settings).cost
        fitting = cost.fit_work * min(workload.samples / cost.samples, 1)
        seconds = (fitting + cost.work * (samples + workload.others)) / 1e9
        # The kinds are solved in turn, but what they keep is held together.
        memory = max(cost.memory, solving.memory + (len(kinds) - 1) * solving.disk)
        return Estimate(seconds + len(kinds) * solving.seconds, memory, len(kinds) * solving.disk)

    def _require(self, workload: Workload, features: FeatureMap) -> None:
        rank, samples = self.options.n_components, workload.samples
        what = f"Solving {samples:,} samples with features of the rank {rank:,}"
        require_memory(self._estimate(workload, features).memory, workload.device, what, _REMEDY)

    def fit(self, problem: Problem) -> Fit:
        x, y = next(iter(problem.train))
        if wants_gradient([y]):
            raise cannot_pass("solver='features'", "Use an exact solver, detach the targets")
        with torch.no_grad():
            return self._fitted(problem, x, y.shape[1])

    def _fitted(self, problem: Problem, x: Inputs, outputs: int) -> Fit:
        kernel, kinds, workload = problem.kernel, problem.kinds, problem.workload(x, 0, outputs)
        survey = _survey(problem, features := self._features(workload), x)
        if isinstance(features, ModalFeatures) and survey.rows < (
            survey.samples * (1 + workload.copies) * _rows_a_sample(kernel, x)
        ):  # points without a target would couple the modes
            features = kernel.features(kinds, self.options.n_components)
            survey = _survey(problem, features, x)
        workload = workload._replace(samples=survey.samples)
        job = Job(survey, features, workload.device)
        job.ranks.each(partial(self._require, workload, features))
        solved = job.run(outputs, self.options.tolerance, self._estimate(workload, features).disk)
        expansions = {k: self.expansion(kernel, k, solved[k].solution, job.support) for k in kinds}
        for expansion in expansions.values():
            cast(FeatureExpansion, expansion).memo = problem.memo
        means = {kind: mean for kind in kinds if (mean := solved[kind].means) is not None}
        halves = {kind: mean for kind in kinds if (mean := solved[kind].half_means) is not None}
        if len(means) < len(kinds) or kernel.output_positions(x) != ():
            return Fit(expansions)
        return Fit(expansions, [None, means], halves)


def _survey(problem: Problem, features: FeatureMap, x: Inputs) -> Survey:
    cost, rows = features.cost(x), _rows_a_sample(problem.kernel, x)
    size = max(layout.piece_rows(cost.width) / rows, 1)
    if isinstance(features, ModalFeatures):
        size = modes.piece_samples(cost.width, features.rows_a_sample(x), round(rows))
    size = min(size, max(_PIECE_NUMBERS * batches.count(x) / batches.values_of(x).numel(), 1))
    # A power of two, which hardly depends on the samples that the first batch happens to have.
    is_ragged = problem.kernel.output_positions(x) is None
    return Survey(problem, 2 ** int(math.log2(size)), cost.samples, is_ragged)


def _rows_a_sample(kernel: Kernel, x: Inputs) -> float:
    return count_rows(x, kernel.output_positions(x)) / batches.count(x)
