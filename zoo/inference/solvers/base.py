"""What a solver is given, and what it must give."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.errors import require_positive
from zoo.inference.posterior import Expansion, Solution
from zoo.inference.scale import Number
from zoo.kernels.gram.store import GramStore
from zoo.kernels.kernel import Kernel, Kernels, Kind

Example = tuple[Inputs, Tensor]
"""A batch of inputs, and its targets shaped as the model's output. NaN marks a missing one."""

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


class Workload(NamedTuple):
    """The size of a problem, which is known before any of its work.

    Args:
        x: Some of the training samples, on the device of the work.
        samples: The number of training samples.
        others: The number of samples that will be predicted.
        outputs: The number of the targets' channels.
        copies: The number of augmented copies of each training sample.
        is_weighted: Whether the classes have weights.
        has_store: Whether Gram matrices may go to a disk.
        wants_exact: Whether the user has asked for something that only an exact solver gives, such
            as stored Gram matrices or gradients.
    """

    kernel: Kernel
    kinds: Sequence[Kind]
    x: Inputs
    samples: int
    others: int = 0
    outputs: int = 1
    copies: int = 0
    is_weighted: bool = False
    has_store: bool = True
    wants_exact: bool = False

    @property
    def device(self) -> torch.device:
        return batches.values_of(self.x).device


class Estimate(NamedTuple):
    """What a workload takes. It is counted and not timed, so every rank and run finds the same."""

    seconds: float = 0.0
    """Of one core, to fit and to predict."""
    memory: int = 0
    """In bytes, beyond the data."""
    disk: int = 0
    """In bytes, where the work is kept to be continued."""


@dataclass(frozen=True)
class Problem:
    """A ridge regression for each of some kinds of a kernel, as in `KernelRegressor`.

    Args:
        train: Batches, which give the same samples each time that they are read.
        ridge: Relative to the mean diagonal. Without it or `noise`, the solver chooses it.
        noise: The absolute penalty, in place of `ridge`.
        validation: Batches to choose the ridge on. They are false if there are none.
        tests: Further splits, which will be predicted.
        is_shared: The solutions are for a comparison, and so must be `portable`. The ranks of a
            distributed store all call `fit`, and all get the same.
        class_weights: `[outputs]`. A row's squared error weighs as the class of its largest target.
        copies: Augmented copies of `train`, each batch for batch. A sample and its copies together
            weigh as one sample.
        folder: Where a solver that streams keeps its work, to continue after a kill and to share it
            among ranks. By default it is the store's.
    """

    kernel: Kernel
    kinds: Sequence[Kind]
    train: Iterable[Example]
    ridge: Number | None = None
    noise: Number | None = None
    fit_intercept: bool = True
    store: GramStore | None = None
    validation: Iterable[Example] = ()
    tests: Sequence[Iterable[Example]] = ()
    is_shared: bool = False
    class_weights: Tensor | None = None
    copies: Sequence[Iterable[Example]] = ()
    folder: Path | None = None

    def __post_init__(self) -> None:
        if self.ridge is not None and self.noise is not None:
            raise ValueError("Give a relative ridge or an absolute noise, but not both")
        for name, value in (("ridge", self.ridge), ("noise", self.noise)):
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")

    @property
    def chooses_ridge(self) -> bool:
        return self.ridge is None and self.noise is None

    @property
    def splits(self) -> list[Iterable[Example]]:
        """Those that have samples, the training split first."""
        return [split for split in (self.train, self.validation, *self.tests) if split]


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

    def require(self, workload: Workload) -> None:
        """Refuse now what would fail later."""
        self.check(workload.kernel, workload.x, workload.samples, workload.device)

    def check(self, kernel: Kernel, x: Inputs, count: int, device: torch.device) -> None:  # noqa: B027
        """Refuse now what would fail on `count` samples like x, even with a store."""

    def entries(self, count: int, others: int) -> int:
        """Return the entries that a store would hold, to fit so many samples and predict others."""
        return 0

    def fits_without_store(self, rows: int, device: torch.device, leave_one_out: bool) -> bool:
        """Tell whether a problem of so many rows can be solved in memory."""
        return True
