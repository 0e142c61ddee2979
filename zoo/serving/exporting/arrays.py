"""The graph of a model that takes one tensor: an image, a table's row, or any other."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from zoo.data.in_memory import FLOAT32_TARGET_OFFSET
from zoo.data.statistics import has_offset
from zoo.serving.exporting.graph import Axes, Example, Graph, Scale
from zoo.tasks import Regression
from zoo.tasks.task import Task


def has_target_offset(task: Task) -> bool:
    """Whether float32 would lose the digits in which its predictions differ."""
    if not isinstance(task, Regression):
        return False
    return bool(has_offset(task.target_mean, task.target_std, FLOAT32_TARGET_OFFSET).any())


class Array(Graph):
    """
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
