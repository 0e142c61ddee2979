"""A split's batches as a twin regresses on them, read only when they are needed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, overload

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from zoo.data.batches import LoaderBatch, count
from zoo.data.sampler import SeededBatches, loader_of
from zoo.inference.solvers import Example

Prepare = Callable[[LoaderBatch], Example]


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """Batches that are the same whenever, and by whichever rank, they are read. None is kept.

    Args:
        keys: Those of `batches`. Each epoch's keys draw another augmentation.
        workers: The number of processes that load batches during an iteration.
    """

    batches: SeededBatches
    keys: range
    prepare: Prepare
    workers: int = 0

    @classmethod
    def of(cls, loader: DataLoader, prepare: Prepare, seed: int = 0, draw: int = 0) -> Self:
        """Return a loader's samples in their own order, with the random numbers of one draw."""
        batches = SeededBatches(loader, seed, shuffle=False, per_step=1)
        keys = range(draw * batches.batches, (draw + 1) * batches.batches)
        return cls(batches, keys, prepare, loader.num_workers)

    def __len__(self) -> int:
        return len(self.keys)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Example | Self:
        if isinstance(index, slice):
            return replace(self, keys=self.keys[index])
        return self.prepare(self.batches[self.keys[index]][0])  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Example]:
        return map(self.prepare, loader_of(self.batches, self.keys, num_workers=self.workers))


def examples_of(loader: Iterable[LoaderBatch] | None, prepare: Prepare) -> Sequence[Example]:
    """Return a user's loader as examples. One that cannot be read again is read into memory."""
    if type(loader) is DataLoader and loader.batch_size:
        sampler = loader.sampler
        is_shuffled = type(sampler) is RandomSampler and not sampler.replacement
        is_plain = is_shuffled or type(sampler) is SequentialSampler
        if is_plain and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
            return Examples.of(loader, prepare)
    return list(map(prepare, loader or ()))


def count_samples(examples: Sequence[Example]) -> int:
    """Return the number of a whole split's samples, without reading any."""
    if isinstance(examples, Examples):
        return examples.batches.edges[-1]
    return sum(count(x) for x, _ in examples)
