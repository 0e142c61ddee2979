"""Predictions for images."""

import math
from pathlib import Path

import torch
from torch import Tensor

from zoo.data.batches import LoaderBatch
from zoo.data.images.files import SUFFIXES, as_levels, drafted, open_image
from zoo.data.images.preparation import ImagePreparation
from zoo.errors import DataError
from zoo.serving.batch_model import BatchModel, Output
from zoo.serving.predicting.finding import is_path, naming
from zoo.serving.predicting.samples import OneTable
from zoo.serving.predicting.sheets import in_brief, predicted_columns
from zoo.task_models.base import transform_of


class Images(OneTable[ImagePreparation]):
    """For images of any size and mode."""

    takes = ImagePreparation
    inputs = "images"
    suffixes = SUFFIXES

    def __init__(
        self, model: BatchModel, *, batch_size: int = 128, white: float | None = None
    ) -> None:
        super().__init__(model, batch_size=batch_size)
        if white is not None and not 0 < white < math.inf:
            raise ValueError(f"white must be positive, not {white}")
        self.white = white

    def read(self, file: Path) -> Tensor:
        image = open_image(file)
        if self.white is None:  # else pixels are clipped at it, before they are averaged
            image = drafted(image, max(self.preparation.shape[1:]))
        return self.samples(image)

    def samples(self, raw: object) -> Tensor:
        if is_path(raw):
            with naming(Path(raw)):
                return self.read(Path(raw).expanduser())
        if isinstance(raw, list | tuple):
            if not raw:
                raise DataError("The list holds no images")
            if not isinstance(raw[0], list | tuple | int | float):  # else it is one array
                return torch.cat([self.samples(item) for item in raw])
        return as_levels(raw, self.preparation.shape, self.preparation.white, self.white)

    def batch(self, x: Tensor) -> LoaderBatch:
        return self.preparation.batch(x, transform_of(self.model.model))

    def sketch(self, file: Path, x: Tensor, output: Output) -> None:
        from zoo.report.pictures.sketches import Labelled

        image = x[0, : 3 if x.shape[1] >= 3 else 1].float()
        # The report draws one channel as ink on white, and a user's picture is to look as it is.
        image = image.expand(3, -1, -1)
        self.show(Labelled(file.name, image, in_brief(predicted_columns(self.model, output))))
