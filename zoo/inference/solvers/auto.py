"""The default solver: an exact one where that is affordable, and features otherwise."""

import math

import torch

from zoo.errors import NoTwinError
from zoo.inference.problem import Estimate, Workload
from zoo.inference.solvers.base import Solver
from zoo.inference.solvers.cholesky import Cholesky
from zoo.inference.solvers.conjugate_gradients import ConjugateGradients
from zoo.inference.solvers.features import Features
from zoo.inference.solvers.gram import GramSolver
from zoo.runtime.memory import free_bytes, total_bytes

AFFORDABLE = 600.0
"""The seconds of one core that an exact twin may take."""

_AFFORDABLE_ESTIMATE = 10.0  # for the matrices of Monte Carlo, which are no more exact for it


class Auto(Cholesky):
    """Factor the matrix, but turn to conjugate gradients where a stored one's factor won't fit."""

    name = "auto"

    def resolved(self, workload: Workload) -> Solver:
        """Take features where the exact twin is too long or too large, and they cost less.

        The choice depends on no clock and no load, so that a command always does the same.
        """
        features = Features(self.options)
        if workload.is_weighted or workload.copies:
            return features
        kernel = workload.kernel
        is_estimate = kernel.method == "monte_carlo"
        if (is_estimate and workload.has_store) or kernel.needs_features(workload.x):
            return features
        if workload.wants_exact:
            return self
        try:
            exact = self.estimate(workload)
        except MemoryError:  # even its first samples are too large
            exact = Estimate(math.inf)
        seconds = exact.seconds if exact.memory <= total_bytes(workload.device) else math.inf
        if seconds <= (_AFFORDABLE_ESTIMATE if is_estimate else AFFORDABLE):
            return self
        try:
            return features if features.estimate(workload).seconds < seconds else self
        except NoTwinError:
            return self

    def stand_in(self, rows: int, device: torch.device) -> GramSolver:
        fits = self.solve_bytes(rows) < 0.9 * free_bytes(device)
        return Cholesky(self.options) if fits else ConjugateGradients(self.options)
