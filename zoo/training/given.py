"""The data that `zoo.compare` is given, or that a recipe names, as a datamodule of ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from zoo.data.arrays import as_tensor, class_names_of
from zoo.data.base import DataModule, Splits
from zoo.data.graphs import Graphs, is_graph
from zoo.data.namespaces import native
from zoo.data.preparation import Preparation
from zoo.data.steps import Samples, through
from zoo.data.tensors import Tensors
from zoo.errors import DataError
from zoo.runtime.documents import Keywords
from zoo.runtime.seeding import kept_generators
from zoo.tasks.hooks import BatchHooks, hooks_of, idle_trainer
from zoo.training.quiet import quiet_lightning

_PROBED = 256
"""So many samples are read a second time, to see whether they are drawn at random."""
_MEND = "Give zoo.compare the Datasets instead, as (train, test)."


def as_datamodule(data: object) -> DataModule:
    if isinstance(data, DataModule):
        return data
    if isinstance(data := native(data), LightningDataModule):
        with kept_generators(), quiet_lightning():
            return _from_loaders(data)
    parts = data if isinstance(data, tuple | list) else ()
    is_split = len(parts) == 2 and all(
        isinstance(part, tuple | Dataset) or _holds_graphs(part) for part in parts
    )
    train, test = parts if is_split else (data, None)
    if _holds_graphs(train):
        return Graphs(train, test)
    is_lazy = isinstance(train, Dataset) and type(train) is not TensorDataset
    return Given(train, test, origin=Origin(train) if is_lazy else None)


@dataclass(frozen=True)
class Origin:
    """Where the training samples were read from."""

    dataset: Any
    indices: Sequence[int] | None = None
    """Of each sample in the dataset, unless they are all of it."""
    collate: Callable = default_collate
    datamodule: LightningDataModule | None = None

    def fetch(self, rows: list[int]) -> Any:
        indices = rows if self.indices is None else [self.indices[row] for row in rows]
        if fetch := getattr(self.dataset, "__getitems__", None):
            return self.collate(fetch(indices))
        return self.collate([self.dataset[index] for index in indices])


@dataclass(frozen=True, eq=False, repr=False)
class Redrawn(Samples):
    """The same samples, read again for each batch, and so with a new augmentation."""

    origin: Origin
    hooks: BatchHooks

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        x, y = self.hooks(self.origin.fetch(self.rows[indices].tolist()))
        x, y = _shaped(as_tensor("x", x), self.x), as_tensor("y", y)
        if y.shape[1:].numel() == self.y.shape[1:].numel():  # mixed labels have more
            y = _shaped(y, self.y).to(self.y.dtype)
        return through(self.steps, x), y


class Given(Tensors):
    """The twin and the scores take each sample as it was read once. Training reads it anew."""

    def __init__(self, *args: Any, origin: Origin | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._origin = origin
        self._has_hooks = bool(origin and hooks_of(origin.datamodule))

    def load(self) -> Splits:
        splits = super().load()
        if self._origin is None:
            return splits
        redrawn = self._redrawn(splits)
        some, stored = list(range(min(len(redrawn), _PROBED))), cast(Samples, splits.train)
        with kept_generators():
            pairs = zip(redrawn.__getitems__(some), stored.__getitems__(some), strict=True)
        is_same = all(a.shape == b.shape and torch.allclose(a, b) for a, b in pairs)
        return splits if is_same else replace(splits, augmented=redrawn)

    def loader(self, samples: Dataset, shuffle: bool = False) -> DataLoader:
        if shuffle and (self._has_hooks or isinstance(samples, Redrawn)):
            samples = self._redrawn(self.splits)  # hooks may depend on the running Trainer's epoch
        return super().loader(samples, shuffle)

    def preparation(self) -> Preparation | None:  # type: ignore[override]
        """No file holds a hook, and without it raw input would be prepared wrongly."""
        return None if self._has_hooks else super().preparation()

    def _redrawn(self, splits: Splits) -> Redrawn:
        origin = cast(Origin, self._origin)
        trainer = self._running_trainer or (idle_trainer(True) if self._has_hooks else None)
        hooks = BatchHooks(origin.datamodule, trainer=trainer)
        return Redrawn(**vars(splits.train), origin=origin, hooks=hooks)


def _holds_graphs(samples: Any) -> bool:
    is_indexed = isinstance(samples, Dataset | list) and not isinstance(samples, IterableDataset)
    with kept_generators():
        return is_indexed and len(samples) > 0 and is_graph(samples[0])


def _from_loaders(data: LightningDataModule) -> DataModule:
    """A twin needs all samples at once, so each loader is read, through the hooks as in a test."""
    data.prepare_data()
    splits: Keywords = {}
    options: Keywords = {}
    for split, stage in (("train", "fit"), ("val", None), ("test", "test")):
        name = f"{split}_dataloader"
        method = getattr(data, name)  # PyG sets it to None where it has no such split
        if method is None or getattr(method, "__func__", None) is getattr(
            LightningDataModule, name
        ):
            continue
        if stage:
            data.setup(stage)
        loader, indices = _in_order(name, getattr(data, name)())
        if indices is not None and _holds_graphs(loader.dataset):
            splits[split] = Subset(loader.dataset, indices)
            options = options or {"batch_size": loader.batch_size, "collate": loader.collate_fn}
            continue
        splits[split] = _read(name, loader, BatchHooks(data))
        if split != "train":
            continue
        options["batch_size"] = loader.batch_size or len(next(iter(loader))[0])
        if indices is None:
            _require_repeatable(splits[split], loader, data)
        else:
            options["origin"] = Origin(loader.dataset, indices, loader.collate_fn, data)
    if "train" not in splits:
        raise DataError(f"{type(data).__name__} has no train_dataloader")
    if "collate" not in options:
        return Given(**splits, **options)
    if hooks := hooks_of(data):
        raise DataError(f"{hooks[0]} is not run on graphs. Make it the data sets' transform.")
    return Graphs(**splits, **options)


def _in_order(name: str, loader: DataLoader) -> tuple[DataLoader, list[int] | None]:
    """Each sample once and in order, so that splits repeat and share no sample; and its index."""
    if not isinstance(loader, DataLoader) or getattr(loader.sampler, "replacement", False):
        raise DataError(f"{name} must give one DataLoader that repeats no sample. {_MEND}")
    if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return loader, None
    batches: list[Any] = list(loader.batch_sampler)
    indices = sorted(set(map(int, loader.sampler if loader.batch_size else chain(*batches))))
    ordered = DataLoader(
        loader.dataset,
        batch_size=loader.batch_size or max(map(len, batches)),
        sampler=indices,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
    )
    return ordered, indices


def _read(name: str, loader: DataLoader, hooks: BatchHooks) -> TensorDataset:
    batches = [hooks(batch) for batch in loader]
    if not all(isinstance(batch, tuple | list) and len(batch) == 2 for batch in batches):
        raise DataError(f"Each batch of {name} must be an (x, y) pair")
    x, y = zip(*batches, strict=True)
    samples: Any = TensorDataset(torch.cat(x), torch.cat(y))
    samples.classes = class_names_of(loader.dataset)
    return samples


def _require_repeatable(read: TensorDataset, loader: DataLoader, data: LightningDataModule) -> None:
    """Without indices, a sample of a later pass cannot be told from one that was held out."""
    again = _read("train_dataloader", loader, BatchHooks(data, trainer=idle_trainer(True)))
    first, second = (
        torch.cat([part.reshape(len(part), -1).double() for part in samples.tensors], 1).sort(0)[0]
        for samples in (read, again)
    )
    if first.shape != second.shape or not torch.allclose(first, second):
        raise DataError(
            "train_dataloader gives other samples on each pass, and they have no index by which "
            "training could draw them anew. Give it a Dataset with __getitem__, and a batch_size."
        )


def _shaped(values: Tensor, like: Tensor) -> Tensor:
    fits = values.shape[1:].numel() == like.shape[1:].numel()
    return values.reshape(len(values), *like.shape[1:]) if fits else values
