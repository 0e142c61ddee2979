"""A class for each mesh or cloud."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from zoo.data.batches import PyGData
from zoo.data.folders import files_in
from zoo.data.points.features import standardised
from zoo.data.points.placing import require_axis
from zoo.data.points.readers.files import SUFFIXES, finite_part
from zoo.data.points.shape_preparation import (
    Sampling,
    ShapePreparation,
    occupancies,
    served_shape,
)
from zoo.errors import DataError, require_counts
from zoo.report.pictures.sketches import Labelled
from zoo.serving.batch_model import BatchModel, Output
from zoo.serving.predicting.finding import is_path
from zoo.serving.predicting.handler import Handler
from zoo.serving.predicting.job import Job
from zoo.serving.predicting.points.attributes import (
    Attributes,
    Features,
    renamed,
    require_columns,
    scale_factors,
)
from zoo.serving.predicting.points.input_checks import InputChecks
from zoo.serving.predicting.points.sources import Opener, Source, as_array, clouds_among, is_data
from zoo.serving.predicting.samples import joined, table_of
from zoo.serving.predicting.sheets import (
    as_frame,
    in_brief,
    predicted_columns,
    require_finite,
    write_csv,
)


class Shapes(Handler[ShapePreparation]):
    takes = ShapePreparation
    inputs = "shapes"
    suffixes = SUFFIXES

    def __init__(
        self,
        model: BatchModel,
        *,
        up: str | None = None,
        features: Features = None,
        columns: str | Sequence[str] | None = None,
        batch_size: int = 16,
    ) -> None:
        super().__init__(model)
        require_counts(batch_size=batch_size)
        self.batch_size = batch_size
        trained, self.checks = self.preparation, InputChecks()
        self.open = Opener(trained, columns)
        self.attributes = Attributes(trained.features, features, self.checks)
        self.sampling = Sampling(
            trained.points,
            require_axis(up or trained.up),
            trained.features,
            seed_by_name=trained.seed_by_name,
        )

    def predict(self, raw: object) -> pd.DataFrame:
        shapes, done = _each_shape(raw), []
        for start in range(0, len(shapes), self.batch_size):
            sources = [self.open(one, "The shape") for one in shapes[start:][: self.batch_size]]
            outputs = self._outputs(list(map(self._sample, sources)))
            done.append(([str(s.path) if s.is_file else None for s in sources], outputs))
        files = [file for names, _ in done for file in names]
        columns = predicted_columns(self.model, joined([output for _, output in done]))
        return as_frame(({"file": np.array(files, object)} if any(files) else {}) | columns)

    def write(self, job: Job) -> None:
        files, done = clouds_among(job.files), []
        job.advance(len(job.files) - len(files))
        for start in range(0, len(files), self.batch_size):
            samples, group = {}, files[start : start + self.batch_size]
            for file in group:
                with job.reporting(file):
                    samples[file] = self._sample(self.open(file))
            job.advance(len(group) - len(samples))
            together = None
            with suppress(Exception):  # then each is tried alone, and the failure names its file
                together = self._outputs(list(samples.values()))
            for at, (file, sample) in enumerate(samples.items()):
                with job.attempt(file):
                    output = together.rows(at, at + 1) if together else self._outputs([sample])
                    require_finite(output.mean)
                    done.append((file, output))
                    if self.is_sketching:
                        brief = in_brief(predicted_columns(self.model, output))
                        self.show(Labelled(file.name, sample, brief))
        if done:
            with job.writing(job.named("predictions.csv")) as scratch:
                write_csv(table_of(self.model, done), scratch)

    def _outputs(self, samples: list[PyGData]) -> Output:
        trained = self.preparation
        if trained.view == "points":
            return self.on_clouds([copy.copy(sample) for sample in samples])
        each = ({"pos": sample.pos[None]} for sample in samples)
        cells = [occupancies(trained.voxels, trained.view, cloud)["x"] for cloud in each]
        return self.model.outputs((torch.cat(cells), None))

    def _sample(self, source: Source) -> PyGData:
        trained, contents = self.preparation, finite_part(source.path, source.whole())[0]
        if trained.convert_units:
            contents = replace(
                source.with_gaps(contents), pos=contents.pos * source.metres_per_unit()
            )
        choices = self.attributes.match(source, contents)
        contents = renamed(source, contents, choices)
        if (contents.pos == contents.pos[0]).all():
            raise DataError(f"{source.path} is no shape: all its points are in one place")
        cloud, names, ranges, _ = self.sampling.of(source.path, contents)
        require_columns(source, names, len(trained.feature_mean))
        cloud[:, 3:] *= scale_factors(source, trained, choices, names, ranges)
        usual = zip(trained.feature_mean, trained.feature_std, strict=True)
        for name, values, moments in zip(names, cloud.T[3:], usual, strict=True):
            self.checks.about_feature(source, name, values, moments, limit=4)
        if 4 * len(cloud) < (wanted := min(trained.points, trained.max_points or trained.points)):
            message = f"it has {len(cloud)} points and no faces, and the model is used to {wanted}."
            self.checks.tell("few", source, message)
        cloud[:, 3:] = standardised(cloud[:, 3:], trained.feature_mean, trained.feature_std)
        return served_shape(cloud, slice(trained.max_points))  # the sample is in random order


def _each_shape(raw: object) -> list[Any]:
    if is_path(raw):
        path = Path(raw).expanduser()
        return clouds_among(files_in(path, SUFFIXES)) if path.is_dir() else [path]
    if hasattr(raw, "to_data_list"):
        return raw.to_data_list()
    if is_data(raw) or isinstance(raw, pd.DataFrame):
        return [raw]
    if isinstance(raw, list | tuple):
        if not raw:
            raise DataError("The list holds no shapes")
        if not isinstance(raw[0], list | tuple | int | float):  # else it is one array
            return [shape for item in raw for shape in _each_shape(item)]
    array = as_array(raw)
    return list(array) if array.ndim == 3 and len(array) else [array]
