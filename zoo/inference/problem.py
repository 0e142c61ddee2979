"""What a solver is given: a problem, or before any work its size."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.memo import Memo
from zoo.inference.posterior import Expansion
from zoo.inference.scale import Number
from zoo.kernels.gram.store import GramStore
from zoo.kernels.kernel import Kernel, Kind

Example = tuple[Inputs, Tensor]
"""A batch of inputs, and its targets shaped as the model's output. NaN marks a missing one."""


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
        chooses_ridge: Whether the ridge is searched for, which takes several solves.
        ridge: The one that is given, if any. A tiny one takes float64.
        has_validation: Whether there is such a split. Otherwise some samples are summed apart.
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
    chooses_ridge: bool = True
    ridge: Number | None = None
    has_validation: bool = True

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
        store: Where the work is kept, to continue after a kill and to be shared among ranks.
        validation: Batches to choose the ridge on. They are false if there are none.
        tests: Further splits, which will be predicted.
        is_shared: The solutions are for a comparison, and so must be `portable`. The ranks of a
            distributed store all call `fit`, and all get the same.
        class_weights: `[outputs]`. A row's squared error weighs as the class of its largest target.
        copies: Augmented copies of `train`, each batch for batch. A sample and its copies together
            weigh as one sample.
        weights: That of each training sample, `[n]`, by which its penalty is divided.
        memo: The kernel's work for an earlier fit, on more of these samples.
        rollout_error: For a function that is to be applied to its own outputs, its relative error
            when it is. A ridge that the solver chooses is raised for as long as that falls.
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
    weights: Tensor | None = None
    memo: Memo | None = None
    rollout_error: Callable[[Expansion], float] | None = None

    def __post_init__(self) -> None:
        if self.ridge is not None and self.noise is not None:
            raise ValueError("Give a relative ridge or an absolute noise, but not both")
        for name, value in (("ridge", self.ridge), ("noise", self.noise)):
            if value is not None and np.ndim(value):
                raise ValueError(f"{name} is one number. Give each sample's to fit, as its noise=.")
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")
        weights = self.class_weights
        if weights is not None and not (weights.isfinite().all() and (weights >= 0).all()):
            raise ValueError(f"Class weights must be finite and not negative: {weights.tolist()}")

    @property
    def chooses_ridge(self) -> bool:
        return self.ridge is None and self.noise is None

    @property
    def splits(self) -> list[Iterable[Example]]:
        """Those that have samples, the training split first."""
        return [split for split in (self.train, self.validation, *self.tests) if split]

    def workload(self, x: Inputs, samples: int, outputs: int) -> Workload:
        """Return its size, from some training samples, the number of all, and that of outputs."""
        return Workload(
            self.kernel,
            self.kinds,
            x,
            samples,
            outputs=outputs,
            copies=len(self.copies),
            is_weighted=self.class_weights is not None,
            has_store=self.store is not None,
            chooses_ridge=self.chooses_ridge,
            ridge=self.ridge,
            has_validation=bool(self.validation),
        )


def joined(examples: Iterable[Example]) -> Example:
    """Return several batches as one. Targets with fewer positions are padded with NaN."""
    inputs, targets = zip(*examples, strict=True)
    return batches.join(inputs), batches.join_padded([y.double() for y in targets], math.nan)
