"""Predictions for a user's own arrays."""

from pathlib import Path

from torch import Tensor

from zoo.data.batches import LoaderBatch
from zoo.data.functions.files.archive import Archive
from zoo.data.functions.files.formats import READERS, read_arrays
from zoo.data.tensor_preparation import TensorPreparation
from zoo.serving.batch_model import BatchModel
from zoo.serving.predicting.samples import OneTable


class Tensors(OneTable[TensorPreparation]):
    """For a model that was trained on a user's own tensors."""

    takes = TensorPreparation
    inputs = "arrays"
    suffixes = READERS.keys()

    def __init__(
        self, model: BatchModel, *, inputs: str | None = None, batch_size: int = 128
    ) -> None:
        super().__init__(model, batch_size=batch_size)
        self.key = inputs

    def read(self, file: Path) -> Tensor:
        archive = Archive(file, read_arrays(file))
        if self.key is not None:
            array = archive.arrays.get(self.key) or archive[self.key].array
            return self.samples(array.read(()))
        keys = [key for key in archive.arrays if key.lower() == "x"] or list(archive.arrays)
        if len(keys) != 1:
            raise archive.error("say which array to use with --inputs.")
        return self.samples(archive[keys[0]].read())

    def samples(self, raw: object) -> Tensor:
        return self.preparation.samples(raw)

    def batch(self, x: Tensor) -> LoaderBatch:
        return self.preparation.batch(x)
