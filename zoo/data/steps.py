"""The steps that a batch of inputs goes through, in training and in predicting alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.utils.data import Dataset

from zoo.data.statistics import standardise

Task = Literal["classification", "regression"]
Step = Callable[[Tensor], Tensor]
"""A function of a whole batch of inputs."""

FLOAT32_TARGET_OFFSET = 1e3
"""Targets whose mean is more standard deviations than this from zero are served in float64."""


@dataclass(frozen=True)
class Standardise:
    """(x - mean) / std in the precision of the statistics, rounded to float32 only afterwards."""

    mean: Tensor
    std: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return standardise(x, self.mean, self.std).float()


def flatten(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1)


def viewing(view: str) -> list[Step]:
    """From the data's own shape to the view."""
    return [flatten] if view == "vector" else []


def through(steps: Sequence[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


@dataclass(frozen=True, eq=False, repr=False)
class Samples(Dataset):
    """Some rows of `(x, y)`. A batch of inputs goes through `steps` when it is asked for."""

    x: Tensor
    y: Tensor
    rows: Tensor
    steps: Sequence[Step]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x, y = self.__getitems__([index])
        return x[0], y[0]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        rows = self.rows[indices]
        return through(self.steps, self.x.index_select(0, rows)), self.y[rows]
