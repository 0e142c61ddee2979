"""A data set of clouds that are built on demand, and kept where that is safe."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.data import Dataset

from zoo.runtime.memory import free_bytes

if TYPE_CHECKING:
    from torch_geometric.data import Data

MEMORY_SHARE = 0.05
"""One split keeps finished samples in at most this share of the memory that was free."""


class Clouds(Dataset):
    """Sample i is `build(i)`, passed through `steps`. With `keep`, it is built only once."""

    def __init__(
        self,
        count: int,
        build: Callable[[int], Data],
        steps: Iterable[Callable | None] = (),
        keep: bool = False,
    ) -> None:
        self.count, self.build = count, build
        self.steps = [step for step in steps if step is not None]
        self.room = room_to_keep() if keep else 0
        self.kept: dict[int, Data] = {}

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker keeps its own samples: each tensor that is sent takes an open file."""
        return vars(self) | {"kept": {}}

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Data:
        index = range(self.count)[index]
        if index in self.kept:
            return copy.copy(self.kept[index])  # Data.to() changes the object that it is called on
        sample = self.build(index)
        for step in self.steps:
            sample = step(sample)
        if self.room > 0:
            self.room -= _bytes(sample)
            self.kept[index] = copy.copy(sample)
        return sample


def room_to_keep() -> float:
    return MEMORY_SHARE * free_bytes()


def as_data(**arrays: np.ndarray | None) -> Data:
    """PyG Data with copies of the arrays: floats as float32, and nothing for what has no column."""
    from torch_geometric.data import Data

    tensors = {
        name: torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else array.dtype))
        for name, array in arrays.items()
        if array is not None and array.shape[1:] != (0,)
    }
    return Data(**tensors)


def as_batch(clouds: list[Data] | Data) -> Data:
    from torch_geometric.data import Batch

    if isinstance(clouds, Batch):  # the data set has cut a whole batch
        return clouds
    return Batch.from_data_list(clouds, follow_batch=["next_pos"])


def training_rng() -> np.random.Generator:
    """Drawn from torch's generator, which is seeded apart in each worker and saved with a run."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


def _bytes(value: object) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    return sum(map(_bytes, value.values())) if isinstance(value, dict) else 0
