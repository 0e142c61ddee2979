"""Predictions of a class or some numbers for each sample."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zoo.data.batches import LoaderBatch
from zoo.errors import require_counts
from zoo.serving.batch_model import BatchModel, Output
from zoo.serving.predicting.finding import named_files, naming
from zoo.serving.predicting.handler import Handler, Predictions, Prepared
from zoo.serving.predicting.job import Job
from zoo.serving.predicting.sheets import (
    Columns,
    as_frame,
    predicted_columns,
    require_finite,
    write_csv,
)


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

    def predict(self, raw: object) -> Predictions:
        if (files := named_files(raw, self.suffixes)) is None:
            return as_frame(predicted_columns(self.model, self.outputs(self.samples(raw))))

        def read(file: Path) -> tuple[Path, Tensor]:
            with naming(file):
                return file, self.read(file)

        done = [(file, output) for file, _, output in self._predicted(map(read, files))]
        return as_frame(table_of(self.model, done))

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
                yield file, x, output.rows(start, start + len(x))
                start += len(x)


def table_of(model: BatchModel, done: list[tuple[Path, Output]]) -> Columns:
    """A row for each sample of each file."""
    counts = [len(output.mean) for _, output in done]
    table = {"file": np.array([str(file) for file, _ in done], object).repeat(counts)}
    if sum(counts) > len(done):
        table["sample"] = np.concatenate([np.arange(count) for count in counts])
    return table | predicted_columns(model, joined([output for _, output in done]))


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
