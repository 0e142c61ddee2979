"""The solvers of kernel ridge regression. Importing one's class gives it its name."""

from zoo.inference.posterior import Expansion, Solution
from zoo.inference.solvers import auto, cholesky, conjugate_gradients, nystrom  # noqa: F401
from zoo.inference.solvers.base import (
    Estimate,
    Example,
    Fit,
    Problem,
    Solver,
    SolverOptions,
    Workload,
)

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
