"""The way from pixels to a model that was trained on images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from zoo.data.images.whitening import Whitening
from zoo.data.points.pixels import pixel_batch
from zoo.data.preparation import Preparation
from zoo.data.steps import Standardise, Step, through, viewing
from zoo.runtime.documents import Document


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
