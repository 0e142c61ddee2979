"""What the features of any kernel give: vectors whose inner products approach it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from zoo.data.batches import Inputs
from zoo.errors import require_positive
from zoo.runtime.memory import require_memory

Kind = Literal["ntk", "nngp"]


class FeatureCost(NamedTuple):
    """What features take, for samples of one size. Work is about the nanoseconds of one core."""

    width: int
    """The most features of one kind that a row has."""
    samples: int
    """The most samples that `fit` uses."""
    work: int
    """Of one sample's features."""
    fit_work: int
    """Of `fit`, on that many samples."""
    memory: int
    """The most bytes that `fit` holds, which is also enough for the work on any batch."""
    distinct: float = 1.0
    """The share of the rows that `FeatureMap.distinct` returns."""


class FeatureMap(ABC):
    """A map z of the samples, with z(x) . z(x') close to a kernel. `Kernel.features` makes one.

    It is ready to be called after `fit` or `load`.

    Args:
        kinds: The kernels that it approximates. No work is done for another.
        n_components: About the number of features of each kind, which is called the rank.
    """

    def __init__(self, kinds: Sequence[Kind], n_components: int) -> None:
        require_positive(n_components=n_components)
        if not kinds or not set(kinds) <= {"ntk", "nngp"}:
            raise ValueError(f"Each kind must be 'ntk' or 'nngp', not {kinds!r}")
        self.kinds, self.n_components = tuple(kinds), n_components

    @abstractmethod
    def cost(self, x: Inputs) -> FeatureCost:
        """Return what samples like the first of x take, without doing that work.

        Raises:
            NoTwinError: A step of the kernel has no features. The message names it.
        """

    @abstractmethod
    def fit(self, x: Inputs, seed: int = 0) -> Self:
        """Choose the landmarks, from a random `cost(x).samples` of the samples x.

        Raises:
            MemoryError: The rank cannot fit. No work has been done then.
        """

    @abstractmethod
    def __call__(self, x: Inputs) -> dict[Kind, Tensor]:
        """Return each kind's features, `[rows, width]`, on the device of x.

        A row is a sample or, for outputs with positions, each position of each sample in turn.
        They are float64 where the kernel needs it, and otherwise float32.
        """

    def require_room(self, size: float, device: torch.device) -> None:
        """Refuse the rank if its fit, which holds so many bytes, does not fit on the device."""
        what = f"Fitting features at the rank {self.n_components:,}"
        require_memory(size, device, what, "Lower n_components.")

    def distinct(self, x: Inputs) -> tuple[dict[Kind, Tensor], Tensor | None]:
        """Return each kind's features without the rows that the model only repeats.

        The points of a voxel share their output, for example. The second result is then the place
        of each row among those that are returned, and otherwise None.
        """
        return self(x), None

    @property
    def note(self) -> str:
        """What a reader of its results should know, if its error is not against exact entries."""
        return ""

    @property
    def has_start(self) -> bool:
        """Whether the mean output is far from zero. The NNGP is then the covariance about it."""
        return False

    def start(self, x: Inputs) -> Tensor | None:
        """Return the mean output at initialisation, `[rows, outputs]`, if it `has_start`.

        A regression fits what the targets leave of it.
        """
        return None

    def standard_errors(self, x: Inputs) -> dict[Kind, float] | None:
        """Return the relative error of each centred Gram matrix, if the map can tell its own."""
        return None

    def gram(self, x: Inputs) -> dict[Kind, Tensor]:
        """Return the inner products of each kind's features, `[rows, rows]` in float64."""
        return {kind: z.double() @ z.double().T for kind, z in self(x).items()}

    @abstractmethod
    def half(self, kind: Kind) -> Tensor:
        """Return the indices of the columns that are the features at half the rank."""

    @abstractmethod
    def state(self, kind: Kind | None = None) -> dict[str, Tensor]:
        """Return all that `fit` has found, or what a map of one of its kinds alone needs."""

    @abstractmethod
    def load(self, state: Mapping[str, Tensor]) -> Self:
        """Take the `state` of a map with the same kernel, kinds and rank, in place of `fit`."""
