"""The default solver."""

import torch

from zoo.inference.solvers.cholesky import Cholesky
from zoo.inference.solvers.conjugate_gradients import ConjugateGradients
from zoo.inference.solvers.gram import GramSolver
from zoo.runtime.memory import free_bytes


class Auto(Cholesky):
    """Factor the matrix, but turn to conjugate gradients where a stored one's factor won't fit."""

    name = "auto"

    def stand_in(self, rows: int, device: torch.device) -> GramSolver:
        fits = self.solve_bytes(rows) < 0.9 * free_bytes(device)
        return Cholesky(self.options) if fits else ConjugateGradients(self.options)
