"""The order of a loader's batches and their sharding among ranks, with no state to save.

Batch b goes to rank b mod R, so the batches are the same for any number R of ranks. Its samples
and its random numbers are a function of (seed, epoch, b), so a run can go on from any batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from zoo.data.workers import obey_parent_alone, starting_workers
from zoo.runtime.seeding import kept_generators, seed_generators

Position = Callable[[], tuple[int, int]]
"""The epoch, and how many of its batches this rank has had."""


class SeededBatches(Dataset):
    """Item `epoch * batches + b` is batch b of that epoch, and a seed to train on it with."""

    def __init__(self, loader: DataLoader, seed: int, shuffle: bool, per_step: int) -> None:
        self.samples, self.collate = loader.dataset, loader.collate_fn
        self.seed, self.shuffle = seed, shuffle
        self.count, size = len(cast(Sized, self.samples)), cast(int, loader.batch_size)
        self.edges = [*range(0, self.count, size), self.count]
        if loader.drop_last and self.count % size:
            # As in a loader of whole steps, the rest is dropped only if it would be a step alone.
            del self.edges[-2 if self.count // size % per_step else -1]
        self._epoch, self._order = -1, torch.arange(self.count)

    def __len__(self) -> int:
        return self.count  # Lightning's batch size finder takes it for the number of samples

    @property
    def batches(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, key: int) -> tuple[object, int | None]:
        epoch, number = divmod(key, self.batches)
        if self.shuffle and epoch != self._epoch:
            generator = torch.Generator().manual_seed(self._seed(0, epoch))
            self._epoch, self._order = epoch, torch.randperm(self.count, generator=generator)
        indices = self._order[self.edges[number] : self.edges[number + 1]].tolist()
        if self.shuffle:
            return self._fetch(indices, key), self._seed(2, key)
        # Scoring has one seed for ever. Left behind, it would give every later model one start.
        with kept_generators():
            return self._fetch(indices, key), None

    def _fetch(self, indices: list[int], key: int) -> object:
        seed_generators(self._seed(1, key))
        if fetch := getattr(self.samples, "__getitems__", None):
            return self.collate(fetch(indices))
        return self.collate([self.samples[index] for index in indices])

    def _seed(self, purpose: int, key: int) -> int:
        return hash((self.seed, purpose, key)) % 2**32  # of integers, the same in every process


class RankSampler(DistributedSampler):
    """One rank's keys. Lightning leaves a DistributedSampler as it is, and pads any other.

    Where the batches run out a rank repeats the last, as a filler, so that all stay in step.
    """

    def __init__(self, batches: SeededBatches, rank: int, ranks: int, position: Position) -> None:
        super().__init__(cast(Dataset, range(batches.batches)), ranks, rank, shuffle=False)
        self.batches, self.position = batches.batches, position

    def __iter__(self) -> Iterator[int]:
        epoch, done = self.position()
        for turn in range(done, len(self)):
            yield epoch * self.batches + min(turn * self.num_replicas + self.rank, self.batches - 1)


class ResumableLoader(DataLoader):
    """One rank's batches, from any position in any epoch."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, since Lightning asks for the iterator before it restores a run's position.
        if self.num_workers or self.pin_memory or self.collate_fn is not _unchanged:
            with starting_workers(self):
                items: Iterable[Any] = super().__iter__()
        else:  # the loader would add nothing but a tenth of a millisecond to each batch
            items = map(self.dataset.__getitem__, self.sampler)
        for batch, seed in items:
            if seed is not None:  # for dropout, whichever process has drawn the augmentation
                seed_generators(seed)
                if torch.cuda.is_initialized():
                    torch.cuda.manual_seed(seed)
            yield batch

    def state_dict(self) -> dict:
        """Tells Lightning that the loader can be resumed."""
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass


def resumable_loader(
    batches: SeededBatches, rank: int, ranks: int, position: Position, **options: Any
) -> ResumableLoader:
    """Return the loader of one rank's batches. `options` are a `DataLoader`'s."""
    return loader_of(batches, RankSampler(batches, rank, ranks, position), **options)


def loader_of(batches: SeededBatches, keys: Iterable[int], **options: Any) -> ResumableLoader:
    """Return the loader of the batches of some keys. `options` are a `DataLoader`'s."""
    options |= {"collate_fn": _unchanged, "worker_init_fn": obey_parent_alone}
    return ResumableLoader(batches, batch_size=None, sampler=keys, **options)


def is_filler(loader: object, batch_idx: int) -> bool:
    """Whether another rank has this batch too, so that it must not count here."""
    sampler = getattr(loader, "sampler", None)
    return (
        isinstance(sampler, RankSampler)
        and batch_idx * sampler.num_replicas + sampler.rank >= sampler.batches
    )


def _unchanged(item: object) -> object:
    return item
