"""Data that is held as tensors and served a batch at a time, with no call for each sample."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zoo.data.base import LOADER_SETTINGS, DataModule, Description, Splits
from zoo.data.settings import Snapshot
from zoo.data.statistics import column_statistics, has_offset
from zoo.data.steps import FLOAT32_TARGET_OFFSET, Samples, Step, Task, viewing
from zoo.errors import DataError
from zoo.runtime.documents import Keywords
from zoo.runtime.seeding import kept_generators

_SERVING_SETTINGS = LOADER_SETTINGS | {
    *("view", "val_fraction", "max_train_samples", "max_test_samples", "max_points"),
    *("train_subset", "transform", "train_transform", "model_transform"),
}
"""`read` does not depend on these."""


@dataclass(frozen=True)
class Source:
    """All samples of a data set. Splits are rows of it, so capped copies share its memory."""

    x: Tensor
    y: Tensor
    """Classes as int64 [n], or real targets as [n, outputs]."""
    train: Tensor
    """Rows for training and validation. A cap keeps the first."""
    test: Tensor
    val: Tensor | None = None
    """Rows for validation, where the data brings its own."""
    class_names: tuple[str, ...] = ()
    """Empty for regression."""
    target_name: str = "target"
    groups: Tensor | None = None
    """A number for each row, which its copies share."""


@dataclass(frozen=True)
class EachSample:
    """A user's function of one input, as a step for a batch."""

    function: Callable

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [self.function(sample) for sample in x]
        try:
            return torch.stack([torch.as_tensor(output) for output in outputs]).to(x.dtype)
        except (TypeError, ValueError, RuntimeError) as error:
            raise DataError(
                f"A transform must return a tensor of the same shape for every input: {error}"
            ) from error


class InMemory(DataModule):
    """Base of data sets that fit in tensors. A subclass implements `read`.

    A batch goes through: `decoding`, `augmentation`, `train_transform`, `standardisation`,
    `transform`, the view. Augmentation and `train_transform` are for training alone.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Lists, so that capped copies share one reading, whichever of them comes first.
        self._source: list[Source] = []
        self._read_with: list[Snapshot] = []
        self._fitted: list[Step] = []

    @abstractmethod
    def read(self) -> Source:
        """Return all samples, with the rows of each split. Caps and views are applied later."""

    def decoding(self) -> list[Step]:
        """From inputs as they are held to floating point."""
        return []

    def augmentation(self) -> list[Step]:
        return []

    def standardisation(self, x: Tensor, rows: Tensor) -> list[Step]:
        """Steps fitted to the training `rows` of the inputs as they are held."""
        return []

    def trained_source(self, source: Source) -> Source:
        """The samples with the classes of the `trained` model, and in the layout that it takes."""
        if bool(source.class_names) != bool(self.trained_classes):
            task = "classification" if self.trained_classes else "regression"
            raise DataError(f"The model was trained for {task}. Set the data's task to that.")
        if not source.class_names:
            return source
        labels = torch.tensor(self.trained_labels(source.class_names))
        return replace(source, y=labels[source.y], class_names=self.trained_classes)

    def trained_standardisation(self) -> list[Step] | None:
        """The `standardisation` of the `trained` model, if it has learnt from data of this kind."""
        return None

    @property
    def is_read(self) -> bool:
        """Whether there is a reading with the present settings."""
        return bool(self._source) and self._read_with[0].holds_for(self)

    @property
    def source(self) -> Source:
        if not self.is_read:
            if self._source:  # the copies that share it may not have changed
                self._source, self._read_with = [], []
            source = self.read()
            self._source.append(self.trained_source(source) if self.trained else source)
            self._read_with.append(Snapshot(self, _SERVING_SETTINGS))
        return self._source[0]

    @property
    def fitted(self) -> list[Step]:
        """The `standardisation` that the splits use."""
        _ = self.splits
        return self._fitted

    def collate(self, samples: Any) -> Any:
        return samples

    def drops_last(self, count: int) -> bool:
        # BatchNorm cannot train on a last batch of one. Each epoch leaves out another sample.
        return count > self.batch_size and count % self.batch_size == 1

    def load(self) -> Splits:
        source = self.source
        train, val = self.training_rows(source)
        test = self.test_rows(source)
        if not self.trained:
            _warn_of_unseen_classes(source, train, test)

        first = self.decoding()
        random = self.augmentation() + each_sample(self.train_transform)
        self._fitted = self.trained_standardisation() or self.standardisation(source.x, train)
        last = self._fitted + each_sample(self.transform) + viewing(self.view)
        y = source.y if source.class_names else source.y.to(self.target_dtype(source))

        def samples(rows: Tensor, steps: list[Step]) -> Samples:
            return Samples(source.x, y, rows, steps + each_sample(self.model_transform))

        # A look at one sample must not move the random state that a run was seeded with.
        with kept_generators():
            shape = tuple(Samples(source.x, y, train, first + last)[0][0].shape)
        return Splits(
            self.describe(source, train, shape),
            train=samples(train, first + last),
            val=samples(val, first + last),
            tests={"test": samples(test, first + last)},
            augmented=samples(train, first + random + last) if random else None,
        )

    def training_rows(self, source: Source) -> tuple[Tensor, Tensor]:
        """Those for training and for validation, within the cap."""
        pool = source.train
        if source.val is not None:
            kept, held = self.within_caps(pool, source.val)
            return pool[:kept], source.val[:held]
        groups = None if source.groups is None else source.groups[pool]
        train, val = self.hold_out(
            len(pool), groups, source.y[pool] if source.class_names else None
        )
        return pool[train], pool[val]

    def target_dtype(self, source: Source) -> torch.dtype:
        offsets = has_offset(*column_statistics(source.y[source.train]), FLOAT32_TARGET_OFFSET)
        return torch.float64 if offsets.any() else torch.float32

    def test_rows(self, source: Source) -> Tensor:
        return source.test[: self.max_test_samples]

    def describe(self, source: Source, train: Tensor, shape: tuple[int, ...]) -> Description:
        outputs = len(source.class_names) or source.y.shape[1]
        sizes = {"in_features": math.prod(shape), "input_shape": shape, "out_features": outputs}
        if len(shape) > 1:
            sizes["in_channels"] = shape[0]
        arguments: Keywords
        if source.class_names:
            task, arguments = "classification", {"num_classes": outputs}
        else:
            mean, std = column_statistics(source.y[train])
            task = "regression"
            arguments = {"target_mean": mean.tolist(), "target_std": std.tolist()}
        return Description(task, sizes, arguments, source.class_names, source.target_name)


def _warn_of_unseen_classes(source: Source, train: Tensor, test: Tensor) -> None:
    if not source.class_names:
        return
    if unseen := sorted(set(source.y[test].tolist()) - set(source.y[train].tolist())):
        warnings.warn(
            f"{len(unseen)} of the test set's classes, such as {source.class_names[unseen[0]]!r}, "
            f"are not among the {len(train):,} training samples, and so cannot be learnt",
            stacklevel=1,
        )


def each_sample(function: Callable | None) -> list[Step]:
    return [] if function is None else [EachSample(function)]


def check_test_fraction(test_fraction: float) -> float:
    if not 0 < test_fraction < 1:
        raise DataError(f"test_fraction must be above 0 and below 1, not {test_fraction}")
    return test_fraction


def check_task(task: Task | None) -> Task | None:
    if task not in (None, "classification", "regression"):
        raise DataError(f"task must be 'classification' or 'regression', not {task!r}")
    return task
