"""Predictions of a class or some numbers for each sample: their base, images, and plain arrays."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from zoo.data.batches import LoaderBatch
from zoo.data.functions.files.archive import Archive
from zoo.data.functions.files.formats import READERS, read_arrays
from zoo.data.images.files import SUFFIXES, as_levels, open_image
from zoo.data.images.preparation import ImagePreparation
from zoo.data.tensor_preparation import TensorPreparation
from zoo.errors import DataError, require_counts
from zoo.report.pictures.sketches import Labelled
from zoo.serving.batch_model import BatchModel, Output
from zoo.serving.predicting.finding import is_path, named_files, naming
from zoo.serving.predicting.handler import Handler, Prepared
from zoo.serving.predicting.job import Job
from zoo.serving.predicting.sheets import as_frame, in_brief, require_finite, write_csv
from zoo.tasks.hooks import transform_of


class Batched(Handler[Prepared]):
    def __init__(self, model: BatchModel, *, batch_size: int = 128) -> None:
        super().__init__(model)
        require_counts(batch_size=batch_size)
        self.batch_size = batch_size

    @abstractmethod
    def batch(self, x: Tensor) -> LoaderBatch:
        """Return samples in the model's view, as its datamodule would serve them."""

    def outputs(self, x: Tensor, job: Job | None = None) -> Output:
        parts = x.split(self.batch_size)
        shown = job.through(parts) if job else parts
        return joined([self.model.outputs(self.batch(part)) for part in shown])


class OneTable(Batched[Prepared]):
    """The samples of all files are the rows of one table, and share batches."""

    @abstractmethod
    def read(self, file: Path) -> Tensor:
        """The file's samples, as `batch` takes them."""

    @abstractmethod
    def samples(self, raw: object) -> Tensor:
        """Return data in memory as samples that `batch` takes."""

    def sketch(self, file: Path, x: Tensor, output: Output) -> None:
        """Show the file's first sample, if it can be drawn."""

    def predict(self, raw: object) -> pd.DataFrame:
        if (files := named_files(raw, self.suffixes)) is None:
            return as_frame(self.model, self.outputs(self.samples(raw)))

        def read(file: Path) -> tuple[Path, Tensor]:
            with naming(file):
                return file, self.read(file)

        return table_of(
            self.model, [(file, output) for file, _, output in self._predicted(map(read, files))]
        )

    def write(self, job: Job) -> None:
        def read() -> Iterator[tuple[Path, Tensor]]:
            for file in job.files:
                x = None
                with job.reporting(file):
                    x = self.read(file)
                if x is None:
                    job.advance()
                else:
                    yield file, x

        done = []
        for file, x, output in self._predicted(read(), job):
            with job.attempt(file):
                require_finite(output.mean)
                done.append((file, output))
                if self.is_sketching:
                    self.sketch(file, x, output)
        if done:
            with job.writing(job.named("predictions.csv")) as scratch:
                write_csv(table_of(self.model, done), scratch)

    def _predicted(
        self, files: Iterator[tuple[Path, Tensor]], job: Job | None = None
    ) -> Iterator[tuple[Path, Tensor, Output]]:
        for group in _groups(files, self.batch_size):
            output, start = self.outputs(torch.cat([x for _, x in group]), job), 0
            for file, x in group:
                rows, start = slice(start, start + len(x)), start + len(x)
                std = None if output.std is None else output.std[rows]
                yield file, x, output._replace(mean=output.mean[rows], std=std)


def table_of(model: BatchModel, done: list[tuple[Path, Output]]) -> pd.DataFrame:
    """A row for each sample of each file."""
    table = as_frame(model, joined([output for _, output in done]))
    rows = [(str(file), at) for file, output in done for at in range(len(output.mean))]
    if len(rows) > len(done):
        table.insert(0, "sample", [at for _, at in rows])
    table.insert(0, "file", [file for file, _ in rows])
    return table


def joined(outputs: list[Output]) -> Output:
    """A twin that runs out of memory on the way gives no deviation for any."""
    stds = [output.std for output in outputs if output.std is not None]
    std = torch.cat(stds) if len(stds) == len(outputs) else None
    return outputs[0]._replace(mean=torch.cat([output.mean for output in outputs]), std=std)


def _groups(files: Iterator[tuple[Path, Tensor]], size: int) -> Iterator[list[tuple[Path, Tensor]]]:
    group, count = [], 0
    for file, x in files:
        group.append((file, x))
        if (count := count + len(x)) >= size:
            yield group
            group, count = [], 0
    if group:
        yield group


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
        return self.samples(open_image(file))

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
        image = x[0, : 3 if x.shape[1] >= 3 else 1].float()
        # The report draws one channel as ink on white, and a user's picture is to look as it is.
        image = image.expand(3, -1, -1)
        self.show(Labelled(file.name, image, in_brief(as_frame(self.model, output))))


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
