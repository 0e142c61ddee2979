"""A class or some numbers for each sampled function, at any resolution."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch

from zoo.data.functions.files.archive import Archive
from zoo.data.functions.files.formats import READERS
from zoo.data.functions.files.input_file import SAY_SPACING, open_inputs
from zoo.data.functions.files.labels import with_ones
from zoo.data.functions.labelled import LabelPreparation
from zoo.data.functions.preparation import domain_of
from zoo.data.functions.samples import Sampling
from zoo.errors import DataError, require_counts
from zoo.serving.batch_model import BatchModel, Output
from zoo.serving.predicting.finding import named_files, naming
from zoo.serving.predicting.functions import POINTS_IN_BATCH, archive_of, open_file
from zoo.serving.predicting.handler import FAR, Handler
from zoo.serving.predicting.job import Job
from zoo.serving.predicting.samples import joined, table_of
from zoo.serving.predicting.sheets import as_frame, predicted_columns, require_finite, write_csv


class Labels(Handler[LabelPreparation]):
    takes = LabelPreparation
    inputs = "functions with a class or numbers"
    suffixes = READERS.keys()

    def __init__(
        self, model: BatchModel, *, inputs: str | Sequence[str] = (), batch_size: int | None = None
    ) -> None:
        super().__init__(model)
        require_counts(batch_size=batch_size)
        self.specs = inputs.split(",") if isinstance(inputs, str) else list(inputs)
        self.batch_size = batch_size

    def predict(self, raw: object) -> pd.DataFrame:
        if (files := named_files(raw, self.suffixes)) is None:
            return as_frame(predicted_columns(self.model, self._outputs(archive_of(raw))))
        done: list[tuple[Path, Output]] = []
        for file in files:
            with naming(file):
                done.append((file, self._outputs(open_file(file))))
        return as_frame(table_of(self.model, done))

    def write(self, job: Job) -> None:
        done = []
        for file in job.files:
            with job.attempt(file):
                done.append((file, self._outputs(open_file(file), job)))
        if done:
            with job.writing(job.named("predictions.csv")) as scratch:
                write_csv(table_of(self.model, done), scratch)

    def _outputs(self, archive: Archive, job: Job | None = None) -> Output:
        trained, place = self.preparation, self.preparation.places[1]
        try:
            file = open_inputs(archive, trained, self.specs, None, torch.float64)
        except DataError as error:  # this model's spacing can be told in training alone
            mend = "For other points, train it with coordinates, or with --data.spacing"
            raise DataError(str(error).replace(SAY_SPACING, mend)) from None
        file.require_finite(1)
        if job:
            job.note(f"Reading {file.reading()}")
        pairs = file.pairs(Sampling.grid(tuple(place["axes"]), domain_of(place)), (1,))
        pairs = with_ones(pairs) if trained.has_shapes else pairs
        size = self.batch_size or max(
            1, POINTS_IN_BATCH // math.prod(file.points.weights.shape[2:])
        )
        parts, outputs, doubts = pairs.samples.split(size), [], set(file.doubts())
        for samples in job.through(parts) if job else parts:
            x = trained.inputs(pairs.__getitems__(samples.tolist())[0])
            outputs.append(self.model.outputs((x,)))
            values = x["values"] if isinstance(x, dict) else x[:, None]
            if values.transpose(0, 1).flatten(1).square().mean(1).max() > FAR**2:
                doubts.add(f"it is over {FAR} deviations from the training data. Check its units.")
        for doubt in sorted(doubts):
            warnings.warn(f"{archive.path}: {doubt}", stacklevel=1)
        require_finite((output := joined(outputs)).mean)
        return output
