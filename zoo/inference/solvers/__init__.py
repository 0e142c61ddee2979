"""The solvers of kernel ridge regression. Importing one's class gives it its name."""

from zoo.inference.posterior import Expansion, Solution
from zoo.inference.problem import Estimate, Example, Problem, Workload
from zoo.inference.solvers import auto, cholesky, conjugate_gradients, features, nystrom  # noqa: F401
from zoo.inference.solvers.base import Fit, Solver, SolverOptions

__all__ = [
    "Estimate",
    "Example",
    "Expansion",
    "Fit",
    "Problem",
    "Solution",
    "Solver",
    "SolverOptions",
    "Workload",
]
