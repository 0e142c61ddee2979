"""What image data sets share: pixels held as bytes, statistics by channel, and augmentation."""

import copy
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from zoo.data.base import DataModule, Description, Splits
from zoo.data.images.preparation import Brightness, ImagePreparation
from zoo.data.images.whitening import Whitening
from zoo.data.in_memory import InMemory, Source
from zoo.data.points.clouds import as_batch
from zoo.data.points.pixels import Pixels, centres_of, clouds_of
from zoo.data.preparation import Preparation
from zoo.data.steps import Standardise, Step
from zoo.errors import DataError, require_counts
from zoo.runtime.documents import Document


class Images(InMemory):
    """Base of data sets whose `Source.x` is uint8 [n, channels, rows, columns].

    Args:
        max_points: In the "points" view, keep a seeded sample of this many pixels of each image.
    """

    views = ("grid", "vector", "points")
    unit: ClassVar[str] = "half image widths"
    """Of the coordinates in the "points" view."""
    white: ClassVar[int] = 255
    """The brightest value that a pixel can have."""

    def __init__(self, *, max_points: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_counts(max_points=max_points)
        self.max_points = max_points

    def load(self) -> Splits:
        if self.view != "points":
            if self.max_points is not None:
                raise DataError(
                    f"max_points is for models of points, and the {self.view!r} view has every "
                    "pixel. Leave it out."
                )
            return super().load()
        grids = copy.copy(self)
        grids.max_points = None
        grids.serve("grid")
        self._fitted = grids.fitted
        return _as_points(grids.splits, self, self.max_points)

    def preparation(self) -> Preparation | None:
        statistics: Document
        match self.decoding() + self.fitted:
            case [Brightness(white), Standardise(mean, std)]:
                statistics = {"mean": mean, "std": std}
            case [Brightness(white), Whitening(matrix, step)]:
                statistics = {"matrix": matrix.int(), "step": step}
            case _:  # a subclass has steps of its own, which are code
                return None
        shape = list(self.source.x.shape[1:])
        return ImagePreparation(self.view, shape, white, statistics, self.max_points, self.seed)

    def collate(self, samples: Any) -> Any:
        return as_batch(samples) if self.view == "points" else super().collate(samples)

    def describe(self, source: Source, train: Tensor, shape: tuple[int, ...]) -> Description:
        description = super().describe(source, train, shape)
        if self.view == "grid":  # an image is a function on the unit square
            description.sizes["domain"] = ((0.0, 1.0), (0.0, 1.0))
        return description

    def decoding(self) -> list[Step]:
        return [Brightness(self.white)]

    def trained_standardisation(self) -> list[Step] | None:
        return [self.trained.fitted] if isinstance(self.trained, ImagePreparation) else None

    def standardisation(self, x: Tensor, rows: Tensor) -> list[Step]:
        if self.train_subset:  # an image is then the same at each size of a learning curve
            rows = self.without_subset().training_rows(self.source)[0]
        # Counting the 256 levels is exact, and needs no floating-point copy of the images.
        counts = torch.zeros(x.shape[1], 256, dtype=torch.float64)
        for chunk in rows.split(1024):
            for channel, pixels in enumerate(x.index_select(0, chunk).unbind(dim=1)):
                counts[channel] += torch.bincount(pixels.flatten(), minlength=256)
        shares = counts / counts.sum(dim=1, keepdim=True)
        levels = torch.arange(256, dtype=torch.float64) / self.white
        mean = shares @ levels
        std = (shares * (levels - mean[:, None]) ** 2).sum(dim=1).sqrt()
        return [Standardise(mean.float()[:, None, None], std.float()[:, None, None])]


def crop_and_flip(x: Tensor, padding: int = 4, mode: str = "constant") -> Tensor:
    """Crop each image at random from a padded copy, and mirror it half of the time."""
    count, _, rows, columns = x.shape
    windows = functional.pad(x, [padding] * 4, mode).unfold(2, rows, 1).unfold(3, columns, 1)
    top, left = torch.randint(2 * padding + 1, (2, count))
    crops = windows[torch.arange(count), :, top, left]
    mirrored = torch.rand(count) < 0.5
    crops[mirrored] = crops[mirrored].flip(-1)
    return crops


def _as_points(grids: Splits, data: DataModule, max_points: int | None) -> Splits:
    """The splits of the "grid" view as clouds, with the seed and transforms of `data`."""
    known, transform = grids.description.sizes, data.model_transform
    _, *shape = known["input_shape"]

    def clouds(images: Any, is_fixed: bool = data.transform is None) -> Dataset:
        pixels = Pixels(images, centres_of(*shape), max_points, data.seed, images.rows.tolist())
        return clouds_of(pixels, transform, is_fixed)

    sizes = {"in_channels": known["in_channels"], "dim": 2, "out_features": known["out_features"]}
    return Splits(
        replace(grids.description, sizes=sizes),
        clouds(grids.train),
        clouds(grids.val),
        {name: clouds(images) for name, images in grids.tests.items()},
        None if grids.augmented is None else clouds(grids.augmented, is_fixed=False),
    )
