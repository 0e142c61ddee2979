"""Images as clouds: a point at the centre of each pixel, with its channels as features."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data.points.clouds import Clouds, as_batch
from zoo.data.points.stacked import Stack, StackedClouds, for_stacks, takes_stacks
from zoo.data.steps import Samples

if TYPE_CHECKING:
    from torch_geometric.data import Data


def pixel_batch(
    grids: Tensor, max_points: int | None, seed: int, transform: Callable | None
) -> "Data":
    """New images as clouds. All keep the same pixels, so that none depends on the others."""
    rows = torch.arange(len(grids))
    images = Samples(grids, torch.zeros_like(rows), rows, ())
    pixels = Pixels(images, centres_of(*grids.shape[2:]), max_points, seed, [0] * len(rows))
    clouds = clouds_of(pixels, transform, is_fixed=False)
    if isinstance(clouds, StackedClouds):
        return clouds.__getitems__(rows.tolist())
    return as_batch([clouds[row] for row in rows.tolist()])


def clouds_of(pixels: "Pixels", transform: Callable | None, is_fixed: bool) -> Dataset:
    """Return the images as a data set of clouds. Those that are fixed may be kept."""
    count = len(pixels.images)
    if not takes_stacks(transform):
        return Clouds(count, StackedClouds(count, pixels).__getitem__, [transform], is_fixed)
    # Whole images share their points, so one set of neighbour lists serves a batch.
    keep = is_fixed and pixels.max_points is not None
    return StackedClouds(count, pixels, [for_stacks(transform)], keep)


def centres_of(rows: int, columns: int) -> Tensor:
    """The image fills [-1, 1]^2, upright: x runs to the right and y upwards."""
    down, across = ((2 * torch.arange(size) + 1) / size - 1 for size in (rows, columns))
    return torch.cartesian_prod(-down, across).flip(1)


@dataclass
class Pixels:
    """Gives rows of `images` as a stack of clouds."""

    images: Samples
    centres: Tensor
    max_points: int | None
    seed: int
    numbers: list[int]
    """With the seed, an image's number draws its sample of pixels."""

    def __post_init__(self) -> None:
        if self.max_points is not None and self.max_points >= len(self.centres):
            self.max_points = None

    def __call__(self, rows: Tensor) -> Stack:
        images, labels = self.images.__getitems__(rows.tolist())
        pos, x = self.centres.clone().expand(len(rows), -1, -1), images.flatten(2).mT.contiguous()
        if self.max_points is not None:
            kept = self.kept[rows].long()
            pos, x = self.centres[kept], x.take_along_dim(kept[..., None], 1)
        return {"pos": pos, "x": x, "y": labels[:, None]}

    @cached_property
    def kept(self) -> Tensor:
        """Each image's sample of pixels, which is the same within any cap on the images."""
        kept = np.empty((len(self.images), self.max_points or 0), np.int32)
        for pixels, row in zip(kept, self.numbers, strict=True):
            rng = np.random.default_rng([self.seed % 2**64, row])
            pixels[:] = np.sort(rng.permutation(len(self.centres))[: self.max_points])
        return torch.from_numpy(kept)
