"""Scans that are larger than a batch may be: crops within a budget of points."""

from typing import Any

from torch.utils.data import DataLoader, Dataset

from zoo.data.base import DataError, require_counts
from zoo.data.points.base import PointDataModule
from zoo.data.points.crops import Cut, require_cuts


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
        return self._loader(samples, size, shuffle)
