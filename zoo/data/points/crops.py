"""Crops and tiles of scans that are too large to take whole, and their datamodule."""

import copy
from typing import Any, Literal

import numpy as np
from torch.utils.data import DataLoader, Dataset

from zoo.data.points.base import PointDataModule
from zoo.data.points.clouds import Clouds
from zoo.errors import DataError, require_counts

Cut = Literal["compact", "sample"]


def require_cuts(**cuts: str) -> None:
    for name, value in cuts.items():
        if value not in ("compact", "sample"):
            raise DataError(f"{name} must be 'compact' or 'sample', not {value!r}")


def cut(
    pos: np.ndarray, count: int | None, how: Cut, centre: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Rising indices of at most `count` points: the nearest to `centre` in plan, or a sample."""
    if count is None or len(pos) <= count:
        return np.arange(len(pos))
    if how == "sample":
        return np.sort(rng.permutation(len(pos))[:count])  # a lower count gives a subset
    distance = (pos[:, 0] - centre[0]) ** 2 + (pos[:, 1] - centre[1]) ** 2
    return np.sort(np.argpartition(distance, count)[:count])


def pick_centre(labels: np.ndarray, balance: float, rng: np.random.Generator) -> int:
    """A labelled point, if there is one. With probability `balance`, every class is as likely."""
    candidates = labels >= 0
    if not candidates.any():
        return int(rng.integers(len(labels)))
    if rng.random() < balance:
        candidates = labels == rng.choice(np.flatnonzero(np.bincount(labels[candidates])))
    return int(rng.choice(np.flatnonzero(candidates)))


class CroppedDataModule(PointDataModule):
    """Base of the datamodules that train on crops of scans.

    Args:
        batch_size: Crops in a training batch.
        batch_points: Budget of points a batch: a crop has at most batch_points / batch_size.
        crops_per_scan: Crops of each scan or tile in an epoch. By default, enough to hold as many
            points as it has.
        crop: A training crop is "compact" (the points nearest to a random one, seen from above)
            or a "sample" of the whole scan.
        subset: The same choice for the seeded points that `max_points` keeps.
    """

    _largest: int
    """Points in the largest sample that is scored. `load` sets it."""

    def __init__(
        self,
        *,
        batch_size: int = 2,
        batch_points: int = 65536,
        crops_per_scan: int | None = None,
        crop: Cut = "compact",
        subset: Cut = "sample",
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **kwargs)
        require_counts(crops_per_scan=crops_per_scan)
        require_cuts(crop=crop, subset=subset)
        if batch_points < batch_size:
            raise DataError(f"batch_points must be at least batch_size, not {batch_points}")
        self.batch_points, self.crops_per_scan = batch_points, crops_per_scan
        self.crop, self.subset = crop, subset

    @property
    def crop_points(self) -> int:
        return self.batch_points // self.batch_size

    def loader(self, samples: Dataset, shuffle: bool = False) -> DataLoader:
        """Scans that are larger than a crop are scored in smaller batches, down to one."""
        size = self.batch_size
        if samples is not self.splits.augmented:
            size = max(1, min(size, self.batch_points // self._largest))
        elif isinstance(samples, Clouds) and self._builds_on_device:
            steps, samples = samples.steps, copy.copy(samples)
            samples.steps = [step for step in steps if step is not self.model_transform]
        return self._loader(samples, size, shuffle)

    @property
    def _builds_on_device(self) -> bool:
        """Whether the model is on a GPU, and does there what its transform would do here."""
        trainer = self._running_trainer
        is_on_gpu = trainer is not None and trainer.strategy.root_device.type != "cpu"
        return is_on_gpu and getattr(self.model_transform, "builds_batches", False)
