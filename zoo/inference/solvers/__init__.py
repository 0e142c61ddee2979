"""The solvers of kernel ridge regression. Importing one's class gives it its name."""

from zoo.inference.posterior import Expansion, Solution
from zoo.inference.solvers import auto, cholesky, conjugate_gradients, nystrom  # noqa: F401
from zoo.inference.solvers.base import Example, Fit, Problem, Solver, SolverOptions

__all__ = ["Example", "Expansion", "Fit", "Problem", "Solution", "Solver", "SolverOptions"]
