"""What image data sets share: pixels held as bytes, statistics by channel, and augmentation."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from zoo.data.base import DataError, Description, Splits, require_counts
from zoo.data.images.whitening import Whitening
from zoo.data.in_memory import InMemory, Source, Standardise, Step, through, viewing
from zoo.data.points.clouds import as_batch
from zoo.data.points.pixels import pixel_batch, pixels_as_points
from zoo.data.preparation import Preparation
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
        return pixels_as_points(grids.splits, self, self.max_points)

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


@dataclass(frozen=True, eq=False)
class ImagePreparation(Preparation):
    kind = "images"

    view: str
    shape: list[int]
    """[channels, rows, columns]"""
    white: int
    statistics: Document
    """The fields of a `Standardise`, or of a `Whitening`."""
    max_points: int | None
    seed: int

    def batch(self, x: Tensor, model_transform: Callable | None) -> Any:
        """From uint8 images of that shape, with levels from 0 to `white`."""
        grids = through([Brightness(self.white), self.fitted, *viewing(self.view)], x)
        if self.view != "points":
            return (grids,)
        return pixel_batch(grids, self.max_points, self.seed, model_transform)

    @cached_property
    def fitted(self) -> Step:
        if "matrix" in self.statistics:
            return Whitening(self.statistics["matrix"].double(), self.statistics["step"])
        return Standardise(**self.statistics)


@dataclass(frozen=True)
class Brightness:
    """Pixels as float32, from 0 for black to 1 for white."""

    white: int

    def __call__(self, x: Tensor) -> Tensor:
        return x.float().div_(self.white)


def crop_and_flip(x: Tensor, padding: int = 4, mode: str = "constant") -> Tensor:
    """Crop each image at random from a padded copy, and mirror it half of the time."""
    count, _, rows, columns = x.shape
    windows = functional.pad(x, [padding] * 4, mode).unfold(2, rows, 1).unfold(3, columns, 1)
    top, left = torch.randint(2 * padding + 1, (2, count))
    crops = windows[torch.arange(count), :, top, left]
    mirrored = torch.rand(count) < 0.5
    crops[mirrored] = crops[mirrored].flip(-1)
    return crops
