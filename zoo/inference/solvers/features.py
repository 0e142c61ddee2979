"""Ridge regression on a kernel's features, at a cost that is linear in the samples."""

import math
from functools import partial

import torch

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.checks import cannot_pass, wants_gradient
from zoo.inference.features import layout
from zoo.inference.features.expansion import FeatureExpansion
from zoo.inference.features.job import Job
from zoo.inference.features.pieces import Survey
from zoo.inference.posterior import count_rows
from zoo.inference.problem import Estimate, Problem, Workload
from zoo.inference.solvers.base import Fit, Solver
from zoo.kernels.kernel import Kernel
from zoo.runtime.memory import require_memory

_REMEDY = "Lower n_components: in a recipe, twin.n_components."


class Features(Solver):
    """Regress on about `n_components` features of the kernel, which are computed once.

    The ranks share the features' work through the store's folder, and the first solves for all.
    """

    name = "features"
    is_approximate = True
    expansion_type = FeatureExpansion

    def estimate(self, workload: Workload) -> Estimate:
        kernel, kinds, x = workload.kernel, workload.kinds, workload.x
        cost = kernel.features(kinds, self.options.n_components).cost(x)
        samples = workload.samples * (1 + workload.copies)
        rows = math.ceil(samples * _rows_a_sample(kernel, x))
        solving = layout.layout(rows, cost.width, workload.outputs).cost
        fitting = cost.fit_work * min(workload.samples / cost.samples, 1)
        seconds = (fitting + cost.work * (samples + workload.others)) / 1e9
        # The kinds are solved in turn, but what they keep is held together.
        memory = max(cost.memory, solving.memory + (len(kinds) - 1) * solving.disk)
        return Estimate(seconds + len(kinds) * solving.seconds, memory, len(kinds) * solving.disk)

    def require(self, workload: Workload) -> None:
        rank, samples = self.options.n_components, workload.samples
        what = f"Solving {samples:,} samples with features of the rank {rank:,}"
        require_memory(self.estimate(workload).memory, workload.device, what, _REMEDY)

    def fit(self, problem: Problem) -> Fit:
        x, y = next(iter(problem.train))
        if wants_gradient([y]):
            raise cannot_pass("solver='features'", "Use an exact solver, detach the targets")
        with torch.no_grad():
            return self._fitted(problem, x, y.shape[1])

    def _fitted(self, problem: Problem, x: Inputs, outputs: int) -> Fit:
        kernel, kinds = problem.kernel, problem.kinds
        features = kernel.features(kinds, self.options.n_components)
        cost = features.cost(x)
        # A power of two, which hardly depends on the samples that the first batch happens to have.
        size = max(layout.piece_rows(cost.width) / _rows_a_sample(kernel, x), 1)
        is_ragged = kernel.output_positions(x) is None
        survey = Survey(problem, 2 ** int(math.log2(size)), cost.samples, is_ragged)
        workload = Workload(kernel, kinds, x, survey.samples, 0, outputs, len(problem.copies))
        job = Job(survey, features, workload.device)
        job.ranks.each(partial(self.require, workload))
        solved = job.run(outputs, self.options.tolerance, self.estimate(workload).disk)
        expansions = {k: self.expansion(kernel, k, solved[k].solution, job.support) for k in kinds}
        means = {kind: mean for kind in kinds if (mean := solved[kind].means) is not None}
        halves = {kind: mean for kind in kinds if (mean := solved[kind].half_means) is not None}
        if len(means) < len(kinds):
            return Fit(expansions)
        return Fit(expansions, [None, means], halves)


def _rows_a_sample(kernel: Kernel, x: Inputs) -> float:
    return count_rows(x, kernel.output_positions(x)) / batches.count(x)
