"""A kernel program: operations on covariances, which every back end runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")


def not_negative(x: Tensor) -> Tensor:
    """For what only rounding makes negative. Unlike a clamp, it keeps every derivative at zero."""
    return x - x.detach().clamp(max=0)


class Covariance(NamedTuple):
    """The NNGP and the NTK of one channel of a layer's output, between two sets of samples.

    Each is [n1, n2, positions], between matching positions only, or [n1, n2, positions1,
    positions2], between all pairs of them. A vector has one position.
    """

    nngp: Tensor
    ntk: Tensor

    @property
    def has_pairs(self) -> bool:
        return self.nngp.ndim == 4

    def map(self, function: Callable[[Tensor], Tensor]) -> "Covariance":
        return Covariance(function(self.nngp), function(self.ntk))

    def matching(self) -> "Covariance":
        return self.map(lambda k: k.diagonal(dim1=2, dim2=3)) if self.has_pairs else self


@dataclass
class Side:
    """A batch of samples, with all that depends on it alone and so serves a whole row of tiles."""

    known: dict[str, Any]
    """The values of the model's nodes that no weight has touched, by name."""
    samples: int
    device: torch.device
    is_clouds: bool = False
    """Its clouds count as one sample, whose positions are all their points."""
    variances: dict["Step", Tensor] = field(default_factory=dict)
    memos: dict[Hashable, Any] = field(default_factory=dict)

    def memo(self, key: Hashable, compute: Callable[["Side"], Value]) -> Value:
        if key not in self.memos:
            self.memos[key] = compute(self)
        return self.memos[key]


@dataclass
class Context:
    """What an operation is asked for."""

    left: Side
    right: Side
    own: bool
    """Pair each sample with itself only, as [n, 1, ...]."""
    pairs: bool
    """The result must hold all pairs of positions."""
    step: "Step"

    def across(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Two tensors with a row for each sample, shaped to broadcast to [n1, n2, ...]."""
        return left[:, None], right[:, None] if self.own else right[None]

    def memos(self, key: Hashable, compute: Callable[[Side], Value]) -> tuple[Value, Value]:
        return self.left.memo(key, compute), self.right.memo(key, compute)

    def variances(self, k: Covariance) -> tuple[Tensor, Tensor]:
        """The NNGP of each side with itself at this step's input, shaped to broadcast with k."""
        if self.own:
            self.left.variances[self.step] = not_negative(k.matching().nngp[:, 0])
        left, right = self.across(self.left.variances[self.step], self.right.variances[self.step])
        return (left[..., None], right[..., None, :]) if k.has_pairs else (left, right)


class Op(ABC):
    """An operation on covariances, in plain torch. Each of ours is marked with `formula`.

    A subclass gives `__call__`. One that is linear over positions is a `PositionMap` instead.
    """

    needs_variances: ClassVar[bool] = False
    """It calls `Context.variances`."""
    fixed_shape: ClassVar[bool] = False
    """It is made for one number of positions, so both sides must have that."""

    @property
    def side_numbers(self) -> int:
        """The numbers that it holds for each position of a side, if they are costly to compute."""
        return 0

    @property
    def effort(self) -> int:
        """Its time on one number, in that of a usual step."""
        return 1

    @property
    def keeps_constants(self) -> bool:
        """Whether a constant passes unchanged, as it does through a weighted mean of positions."""
        return False

    def on(self, side: Side) -> "Op":
        """What it is for a side's own numbers, where the two sides' operations differ."""
        return self

    def reads_pairs(self, pairs: bool) -> bool:
        """Whether its input must hold all pairs of positions, given whether its result must."""
        return pairs

    @abstractmethod
    def __call__(self, context: Context, /, *inputs: Any, **kwargs: Any) -> Covariance:
        """Compute the result from one `Covariance` for each input of the step."""


@dataclass(frozen=True, eq=False)
class Step:
    """An operation and the steps that feed it. A program is its last step."""

    op: Op
    inputs: tuple["Step", ...]
    positions: int

    def in_order(self, stop: Callable[["Step"], bool] = lambda _: False) -> list["Step"]:
        """This step and all that it depends on, each after its inputs, but none before a `stop`."""
        done: dict[Step, None] = {}
        path: list[tuple[Step, Iterator[Step]]] = [(self, iter(() if stop(self) else self.inputs))]
        while path:  # recursion would limit the depth
            step = next((step for step in path[-1][1] if step not in done), None)
            if step is None:
                done[path.pop()[0]] = None
            else:
                path.append((step, iter(() if stop(step) else step.inputs)))
        return list(done)
