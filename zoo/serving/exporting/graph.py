"""A trained model as a function of named tensors, which is all that an exported file can be."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.data.statistics import has_offset, standardise
from zoo.data.steps import FLOAT32_TARGET_OFFSET
from zoo.runtime.documents import Document
from zoo.tasks import Regression
from zoo.tasks.task import Task

Axes = tuple[str | int, ...]
"""A tensor's shape: a name for each free size, and a number for each fixed one."""


class Example(NamedTuple):
    inputs: dict[str, Tensor]
    expected: Tensor
    """What the model itself gives, by the path that `zoo predict` takes."""


class Graph(nn.Module, ABC):
    """Base of the ways to lay out a model's input. `forward` takes the inputs by name."""

    inputs: dict[str, Axes]
    output: Axes
    task: Task

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model = task.model
        # Not a submodule: a file needs neither the task's loss nor its metrics.
        self.__dict__["task"] = task
        self.facts: Document = {}
        """What else a caller must know to build the inputs, for the file's metadata."""

    @abstractmethod
    def example(self, batch: int, size: int, spread: float = 1) -> Example:
        """Random inputs, with so many samples. Their other free sizes grow with `size`.

        Their values lie `spread` times as far from their mean as the training data's did.
        """

    def small_examples(self) -> list[Example]:
        """At sizes below the traced ones."""
        return []

    def size_of(self, output: Tensor) -> float:
        """Its largest value in standard units, since an offset would hide any error."""
        mean, std = self.units(output)
        return float(((output - mean) / std).nan_to_num(0, 0, 0).abs().max())

    def units(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The training targets' mean and standard deviation, along an output's axis 1."""
        mean, std = (
            getattr(self.task, name, torch.tensor(default)).view(-1, *[1] * (output.ndim - 2))
            for name, default in (("target_mean", 0.0), ("target_std", 1.0))
        )
        return mean, std.where(std > 0, 1)


class Scale(nn.Module):
    """(x - mean) / std, in the precision of the statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor | float = 0.0, std: Tensor | float = 1.0) -> None:
        super().__init__()
        self.register_buffer("mean", torch.as_tensor(mean).clone())
        self.register_buffer("std", torch.as_tensor(std).clone())

    def forward(self, x: Tensor) -> Tensor:
        return standardise(x, self.mean, self.std).float()

    def raw(self, *shape: int, spread: float = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        """Random values of `spread` times the size that the training data had."""
        return (self.mean + spread * self.std * torch.randn(shape)).to(dtype)


class ImputingScale(Scale):
    """NaN takes the mean."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(torch.where(x.isnan(), self.mean, x))


def has_target_offset(task: Task) -> bool:
    """Whether float32 would lose the digits in which its predictions differ."""
    if not isinstance(task, Regression):
        return False
    return bool(has_offset(task.target_mean, task.target_std, FLOAT32_TARGET_OFFSET).any())


class Array(Graph):
    """The graph of a model that takes one tensor: an image, a table's row, or any other.

    Args:
        name: Of the input.
        shape: Of a training sample.
        free: Names for the last axes of `shape`, where they may have any size.
        prepare: From the input to the batch that the model takes.
        draw: Random inputs of a shape and a `spread`.
    """

    def __init__(
        self,
        task: Task,
        name: str,
        shape: tuple[int, ...],
        free: tuple[str, ...] = (),
        prepare: Callable[[Tensor], Tensor] | None = None,
        draw: Callable[..., Tensor] | None = None,
    ) -> None:
        super().__init__(task)
        self.name, self.shape, self.prepare = name, shape, prepare or Scale()
        self.draw = draw or Scale().raw
        self.dtype = torch.float64 if has_target_offset(task) else torch.float32
        axes: Axes = ("batch", *shape[: len(shape) - len(free)], *free)
        self.inputs, self.free = {name: axes}, len(free)
        self.output = ("batch", *self.example(2, 0).expected.shape[1:])

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.task(self.prepare(inputs[self.name])).to(self.dtype)

    def example(self, batch: int, size: int, spread: float = 1) -> Example:
        shape = list(self.shape)
        for axis in range(1, self.free + 1):
            shape[-axis] = max(shape[-axis] + axis * size, 2)
        inputs = {self.name: self.draw(batch, *shape, spread=spread)}
        return Example(inputs, self(**inputs))

    def small_examples(self) -> list[Example]:
        """Of the training size, and of the least that the network takes."""
        for size in range(-max(self.shape), 0) if self.free else ():
            with suppress(RuntimeError, ValueError):
                return [self.example(2, size), self.example(5, 0)]
        return [self.example(5, 0)]
