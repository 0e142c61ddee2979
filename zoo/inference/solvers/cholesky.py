"""The direct solver, which factors a stored Gram matrix in the memory of its lower half."""

from functools import partial

from zoo.inference.panels import factor_bytes, inverse_by_panels
from zoo.inference.solvers.exact import ExactSolver
from zoo.inference.system import Inverses
from zoo.kernels.gram.structured import DenseGram, Gram


class Cholesky(ExactSolver):
    """Solve K + penalty I = L L^T by substitution. A stored matrix is factored panel by panel."""

    name = "cholesky"
    has_gradients = True

    def inverses(self, gram: Gram, has_intercept: bool) -> Inverses:
        at = gram.inverse if isinstance(gram, DenseGram) else partial(inverse_by_panels, gram)
        return Inverses(Cholesky.name, at)

    def solve_bytes(self, rows: int) -> int:
        return factor_bytes(rows)

    def operations(self, rows: int) -> float:
        return rows**3 / 3
