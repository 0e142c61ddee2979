"""What the datamodules of point clouds share: augmentation, seeded choices and PyG batches."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from zoo.data.base import DataModule
from zoo.data.points.augmentation import Augmentation
from zoo.data.points.clouds import Clouds, as_batch
from zoo.data.points.features import statistics
from zoo.data.preparation import View
from zoo.errors import DataError, require_counts

if TYPE_CHECKING:
    from torch_geometric.data import Data

Item = TypeVar("Item")


class PointDataModule(DataModule):
    """Base of the datamodules whose samples are PyG `Data`, with the z axis up.

    A sample passes through augmentation, `train_transform`, `transform` and the model's own
    transform. Normals and motion turn with the cloud. Samples with nothing random in them are kept
    once finished, in up to 5% of the free memory a split, unless `transform` is set. Each worker
    keeps its own.

    Args:
        max_points: Keep a seeded subset of at most this many points of each cloud, in every split.
        scale: Training scales a cloud by a factor between 1 - scale and 1 + scale.
        stretch: Training scales each axis by its own factor between 1 - stretch and 1 + stretch.
        mirror: Axes that training flips half of the time, such as "x" or "xy".
        yaw: Training turns a cloud about z by up to this many degrees either way.
        jitter: Standard deviation of the noise that training adds to each coordinate.
    """

    views: ClassVar[tuple[View, ...]] = ("points",)
    unit = "the files' unit"
    """Of the coordinates, for the axes of pictures."""

    def __init__(
        self,
        *,
        max_points: int | None = None,
        scale: float = 0.0,
        stretch: float = 0.0,
        mirror: str = "",
        yaw: float = 0.0,
        jitter: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_counts(max_points=max_points)
        self.max_points = max_points
        self.augmentation = Augmentation(scale, stretch, mirror, yaw, jitter)
        self._normals: list[int] | None = None

    def collate(self, samples: Any) -> Any:
        if self.view == "points":
            return as_batch(samples)
        return samples if isinstance(samples, tuple) else super().collate(samples)

    def _loader(self, samples: Dataset, batch_size: int, shuffle: bool) -> DataLoader:
        resized = copy.copy(self)
        resized.batch_size = batch_size
        return DataModule.loader(resized, samples, shuffle)

    def _rng(self, *keys: int) -> np.random.Generator:
        """The same numbers for the same seed and keys, whatever was drawn before."""
        return np.random.default_rng([self.seed % 2**64, len(keys), *keys])

    def _sample(self, items: list, cap: int | None) -> list:
        """At most `cap` items, in their order. A lower cap keeps a subset of a higher one's."""
        return [items[i] for i in np.sort(self._rng().permutation(len(items))[:cap])]

    def _cap(self, train: list, val: list, test: list) -> tuple[list, list, list]:
        kept, held = self.within_caps(train, val)
        return (
            self._sample(train, kept),
            self._sample(val, held),
            self._sample(test, self.max_test_samples),
        )

    def _apart(self, splits: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """The splits that a user has given, with "" for a copy of a cloud that is held out."""
        kept = splits.copy()
        for split, later in (("train", ["val", "test"]), ("val", ["test"])):
            rows, others = (
                torch.from_numpy(np.flatnonzero(np.isin(splits, part))) for part in (split, later)
            )
            kept[splits == split] = ""
            kept[self.without_copies(rows, others, groups).numpy()] = split
        return kept

    def _statistics(
        self, features: Sequence[str], blocks: Iterable[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of the features in training, or a `trained` model's."""
        trained: Any = self.trained
        if not hasattr(trained, "feature_mean"):
            return statistics(blocks, self._normals)
        if getattr(trained, "is_kitti", False):
            raise DataError(
                "The model takes scans as KITTI's sensor gives them. Fine-tune it by --pretrained."
            )
        if list(map(str.lower, features)) != list(map(str.lower, trained.features)):
            raise DataError(f"The model takes the features {list(trained.features)}. Name those.")
        return np.array(trained.feature_mean), np.array(trained.feature_std)

    def _last_steps(self) -> list[Callable | None]:
        return [self.transform, self.model_transform]

    def _scored(self, items: list[Item], build: Callable[[Item], "Data"]) -> Clouds:
        # A user's transform may be random, so its results are never kept.
        keep = self.transform is None
        return Clouds(len(items), partial(_build, build, items), self._last_steps(), keep)

    def _augment(self) -> Callable | None:
        return partial(self.augmentation, normals=self._normals) if self.augmentation else None

    def _augmented(self, items: list[Item], build: Callable[[Item], "Data"]) -> Clouds:
        steps = [self._augment(), self.train_transform, *self._last_steps()]
        return Clouds(len(items), partial(_build, build, items), steps)


def _build(build: Callable[[Item], "Data"], items: list[Item], index: int) -> "Data":
    return build(items[index])
