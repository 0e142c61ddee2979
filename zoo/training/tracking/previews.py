"""A few samples with their predictions: as images, plots of functions, or point clouds."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.data.images.base import Images
from zoo.report.pictures.drawings import DRAWINGS
from zoo.report.previews import SHOWN, Media, Predicted
from zoo.runtime.seeding import kept_generators
from zoo.task_models.base import evaluating
from zoo.tasks.scored import Scored

_IMAGE_SIDE = 96


class Previews:
    """Of the first samples of a split: "train", "val" or "test"."""

    def __init__(self, data: DataModule, split: str) -> None:
        self.data, self.split = data, split

    def by(self, module: Scored) -> dict[str, object]:
        """A module's predictions. It and the random state are left as they were."""
        with kept_generators(device=module.device), torch.no_grad(), evaluating(module):
            # PyG moves a batch in place.
            batch = self._batch.clone() if batches.of(self._batch).is_ragged else self._batch
            return self.of(module.predict_step(move_data_to_device(batch, module.device), 0))

    def of(self, output: Tensor) -> dict[str, object]:
        """wandb's media by key, from the predictions for the split's first batch."""
        with kept_generators():
            media = self._media(self._batch, output.float().cpu())
        return {f"{self.split}_{kind}": items for kind, items in media.items()}

    def _media(self, batch: Any, output: Tensor) -> Media:
        if batches.of(batch).is_ragged and batch.pos is None:
            return {}  # a graph has no place to be drawn at
        described = self.data.description
        shown = Predicted(batch, output, described.class_names, self._images)
        return DRAWINGS[described.task].preview(shown)

    @cached_property
    def _batch(self) -> Any:
        return next(iter(self.data.loader(self._samples(self.data))))

    @cached_property
    def _images(self) -> list[np.ndarray]:
        """The samples as images, whichever view the model takes. Empty if they are none."""
        grids = self.data
        if isinstance(grids, Images) and grids.view != "grid":
            grids = grids.capped()
            grids.max_points = None
            grids.serve("grid")
        if grids.view != "grid":
            return []
        images = next(iter(grids.loader(self._samples(grids))))[0]
        if not isinstance(images, Tensor):  # a function comes with its points
            return []
        images = images[:SHOWN]
        return list(map(_pixels, images)) if images.ndim == 4 and images.shape[1] in (1, 3) else []

    def _samples(self, data: DataModule) -> Dataset:
        return {"train": data.splits.train, "val": data.splits.val, **data.splits.tests}[self.split]


def _pixels(image: Tensor) -> np.ndarray:
    """Standardised [channels, rows, columns] as bytes, enlarged so that a browser blurs nothing."""
    image = image - image.min()
    pixels = (255 * image / image.max().clamp(min=1e-12)).round().byte().movedim(0, -1).numpy()
    times = max(_IMAGE_SIDE // max(pixels.shape[:2]), 1)
    return pixels.repeat(times, 0).repeat(times, 1)
