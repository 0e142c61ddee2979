"""What a solver must give."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from zoo.data.batches import Inputs
from zoo.errors import require_positive
from zoo.inference.posterior import Expansion, Solution
from zoo.inference.problem import Estimate, Problem, Workload
from zoo.kernels.kernel import Kernel, Kernels, Kind

_SOLVERS: dict[str, type["Solver"]] = {}


@dataclass
class SolverOptions:
    """The choice of a solver, and the settings of all solvers.

    Args:
        solver: The exact "cholesky" or "cg", the approximate "features" or "nystrom", or "auto" for
            an exact one where it is affordable and "features" otherwise.
        tolerance: The relative residual at which "cg" stops.
        landmarks: The number of samples that "nystrom" is built on, and "cg"'s preconditioner.
        n_components: About the number of features that "features" regresses on: its rank.
    """

    solver: str = "auto"
    tolerance: float = 1e-6
    landmarks: int = 4096
    n_components: int = 4096


class Fit(NamedTuple):
    """The fitted function of each kind. They share one support and one design."""

    expansions: dict[Kind, Expansion]
    means: Sequence[dict[Kind, Tensor] | None] = ()
    """The outputs for each of the problem's `splits`, on the CPU, where they came at no cost."""
    half_means: dict[Kind, Tensor] | None = None
    """Those of each `Solution.half` for the validation split, where they came at no cost."""


class Solver(ABC):
    """A way to fit ridge regression with a kernel. A subclass gives `name` and `fit`.

    The other methods have the defaults of a solver that streams, and so holds no Gram matrix.

    Attributes:
        name: The value of `solver` that chooses it, in `KernelRegressor` and in a recipe.
        is_approximate: Whether it solves an approximation to the kernel, which results then say.
        has_gradients: Whether gradients pass through it to more than the targets.
        expansion_type: The class that predicts with its solutions.
    """

    name: ClassVar[str]
    is_approximate: ClassVar[bool] = False
    has_gradients: ClassVar[bool] = False
    expansion_type: ClassVar[type[Expansion]] = Expansion

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _SOLVERS[cls.name] = cls

    def __init__(self, options: SolverOptions) -> None:
        self.options = options

    @staticmethod
    def of(options: SolverOptions) -> "Solver":
        """Return the solver that the options name."""
        if options.solver not in _SOLVERS:
            names = tuple(sorted(_SOLVERS))
            raise ValueError(f"solver must be one of {names}, not {options.solver!r}")
        if not 0 < options.tolerance < 1:
            raise ValueError(f"tolerance must be above 0 and below 1, not {options.tolerance}")
        require_positive(landmarks=options.landmarks, n_components=options.n_components)
        return _SOLVERS[options.solver](options)

    @abstractmethod
    def fit(self, problem: Problem) -> Fit:
        """Solve for each kind, in float64. The batches may be read any number of times."""

    def expansion(
        self,
        kernel: Kernel,
        kind: Kind,
        solution: Solution,
        support: Inputs,
        grams: Kernels | None = None,
    ) -> Expansion:
        """Return the function that a solution stands for, after a fit or from a file."""
        return self.expansion_type(kernel, kind, solution, support, grams)

    def resolved(self, workload: Workload) -> "Solver":
        """Return the solver that does this work: itself, unless it chooses among others."""
        return self

    def estimate(self, workload: Workload) -> Estimate:
        """Return the time, the memory and the disk that the work is expected to take."""
        return Estimate()

    def require(self, workload: Workload) -> None:  # noqa: B027
        """Refuse now what would fail later, even with a store."""

    def entries(self, count: int, others: int) -> int:
        """Return the entries that a store would hold, to fit so many samples and predict others."""
        return 0

    def fits_without_store(self, rows: int, device: torch.device, leave_one_out: bool) -> bool:
        """Tell whether a problem of so many rows can be solved in memory."""
        return True
