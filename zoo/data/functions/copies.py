"""Which samples must stay on one side of a split: copies, and windows that share frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.samples import Field, batches
from zoo.data.splitting import MAX_LEVELS, equal_rows


class Digests(NamedTuple):
    """64-bit digests of the samples of one file."""

    inputs: np.ndarray
    """[samples]: of all that a model is given."""
    targets: np.ndarray
    """[samples]"""
    frames: np.ndarray
    """[samples, frames]: of each frame of a trajectory, or each channel of a pair."""


def digests(field: Field) -> np.ndarray:
    """[samples or 1, k] for a field [samples or 1, k, ...]. Zeros at the end change no digest."""
    parts = []
    for samples in batches(torch.arange(field.shape[0]), field):
        values = (field[samples] + 0).reshape(len(samples), field.shape[1], -1)  # -0.0 becomes 0.0
        parts.append(combined(values.contiguous().numpy()))
    return np.concatenate(parts)


def combined(values: np.ndarray) -> np.ndarray:
    """A digest of each run along the last axis: its 32-bit words times random numbers, summed."""
    words = np.ascontiguousarray(values).view(np.uint32)
    return words @ _multipliers(words.shape[-1])


@lru_cache(maxsize=8)
def _multipliers(count: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(count)


@dataclass(frozen=True, eq=False)
class Overlaps:
    """Pairs of a sample and an item that it holds: its input, or a frame that others hold too."""

    samples: np.ndarray
    items: np.ndarray
    count: int

    @classmethod
    def of(cls, files: Sequence[Digests]) -> Self:
        """The samples are numbered through the files in turn."""
        inputs, targets = (np.concatenate([file[side] for file in files]) for side in (0, 1))
        count, copies = len(inputs), equal_rows(np.stack([inputs, targets], 1)).numpy()
        # Where inputs are few, they recur with other targets as a matter of course.
        is_varied = len(np.unique(inputs)) > MAX_LEVELS
        originals = equal_rows(inputs).numpy() if is_varied else copies

        widths = np.concatenate([np.full(len(f.frames), f.frames.shape[1]) for f in files])
        holders = np.arange(count).repeat(widths)
        places = np.arange(len(holders)) - (widths.cumsum() - widths)[holders]
        frames = np.unique(np.concatenate([f.frames.ravel() for f in files]), return_inverse=True)[
            1
        ]
        # Each window has a frame at another place. What several have at the same place is no sign
        # of one recording: a state of rest, a common start, or a channel that does not move.
        distinct = copies[holders] == holders
        spots, uses = np.unique((frames * widths.max() + places)[distinct], return_counts=True)
        is_shared = np.bincount(frames[distinct]) > 1
        is_shared[spots[uses > 1] // widths.max()] = False
        kept = is_shared[frames]
        return cls(
            np.concatenate([np.arange(count), holders[kept]]),
            np.concatenate([originals, count + frames[kept]]),
            count,
        )

    def touching(self, others: Tensor) -> Tensor:
        """For each sample, whether it holds an item that one of the `others` does."""
        taken = self.items[np.isin(self.samples, others.numpy())]
        holders = self.samples[np.isin(self.items, taken)]
        return torch.from_numpy(np.bincount(holders, minlength=self.count) > 0)

    def among(self, samples: Tensor) -> Self:
        """Without the links through any other sample."""
        kept = np.isin(self.samples, samples.numpy())
        return type(self)(self.samples[kept], self.items[kept], self.count)

    @cached_property
    def groups(self) -> Tensor:
        """A number for each sample, which is the same for all that a chain of items links."""
        from scipy.sparse.csgraph import connected_components

        groups = connected_components(self._graph, directed=False)[1]
        return torch.from_numpy(groups[: self.count]).long()

    @cached_property
    def stages(self) -> Tensor | None:
        """Each sample's place along its recording, if one recording gave most of the samples.

        Whole recordings cannot be held out then, and so an end is. Samples whose stages differ by
        2 or more share no frame. The other recordings come before the longest.
        """
        from scipy.sparse.csgraph import dijkstra

        present = self.groups[np.unique(self.samples)]
        if 2 * present.bincount().max() < len(present):
            return None
        (members,) = np.nonzero((self.groups == present.bincount().argmax()).numpy())

        def steps_from(sample: int) -> np.ndarray:
            return dijkstra(self._graph, False, sample, unweighted=True)[members] // 2

        one_end = members[steps_from(members[0]).argmax()]
        steps = steps_from(members[steps_from(one_end).argmax()])
        if steps.max() < 2:
            return None
        stages = torch.full((self.count,), -2)
        stages[members] = torch.from_numpy(steps).long()
        return stages

    @cached_property
    def _graph(self) -> Any:
        from scipy.sparse import csr_array

        items = self.count + np.unique(self.items, return_inverse=True)[1]
        size = int(items.max()) + 1
        return csr_array((np.ones(len(items)), (self.samples, items)), (size, size))


def cut_off_end(samples: Tensor, stages: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The rest, and about that share from the end. Those that overlap both are left out."""
    own = stages[samples]
    held = min(round(share * len(samples)), len(samples) - 1)
    first = max(int(own.sort().values[-max(held, 1)]), 2)
    if share == 0 or first > own.max():
        return samples, samples[:0]
    return samples[own < first - 1], samples[own >= first]
