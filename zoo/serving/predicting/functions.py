"""Sampled functions, answered at any resolution and for any number of steps."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.files.archive import Archive, open_parts
from zoo.data.functions.files.arrays import Deferred
from zoo.data.functions.files.formats import READERS
from zoo.data.functions.files.input_file import SAY_SPACING, InputFile, open_inputs
from zoo.data.functions.preparation import (
    FunctionPreparation,
    domain_of,
    grid_on,
    has_shape,
    unplaced_grid,
)
from zoo.data.functions.quadrature import Spacing, same_axes
from zoo.data.functions.samples import FunctionInputs, Sampling
from zoo.data.functions.trajectories import forced, until
from zoo.data.statistics import standardise
from zoo.errors import DataError, require_counts
from zoo.layers.functions.interpolation import is_periodic, regridded
from zoo.runtime.documents import Document
from zoo.runtime.memory import free_bytes
from zoo.serving.batch_model import BatchModel, Output
from zoo.serving.predicting.fields import WRITERS, Fields, interpolated
from zoo.serving.predicting.finding import is_path, named_files, naming
from zoo.serving.predicting.function_sketch import sketch_of
from zoo.serving.predicting.handler import FAR, Handler
from zoo.serving.predicting.job import Job

POINTS_IN_BATCH = 2**16


class Functions(Handler[FunctionPreparation]):
    takes = FunctionPreparation
    inputs = "functions"
    suffixes = READERS.keys()
    preparation: FunctionPreparation

    def __init__(
        self,
        model: BatchModel,
        *,
        resolution: int | str | Sequence[int] | None = None,
        steps: int | None = None,
        inputs: str | Sequence[str] = (),
        spacing: Spacing | None = None,
        format: str = "npz",
        batch_size: int | None = None,
    ) -> None:
        super().__init__(model)
        trained = self.preparation
        require_counts(steps=steps, batch_size=batch_size)
        if steps and not trained.history and (trained.steps == 1 or steps > trained.steps):
            gives = f"{trained.steps} frames at once" if trained.steps > 1 else "no frames in time"
            raise ValueError(
                f"The model gives {gives}, so steps cannot be {steps}. "
                "A stepper, such as burgers/stepper, goes on for any number."
            )
        if spacing not in (None, *get_args(Spacing)):
            raise ValueError(f"spacing must be one of {get_args(Spacing)}, not {spacing!r}")
        self.suffix = f".{format.lower().lstrip('.')}"
        if self.suffix not in WRITERS:
            raise ValueError(f"Functions are written as {', '.join(WRITERS)}, not as {format!r}")
        self.assumed = trained if trained.unplaced and spacing not in (None, "open") else None
        """Training's preparation, if it put at i/n a grid that is now said to lie otherwise."""
        if spacing:
            self.preparation = trained = trained.placed(spacing)
        self.out_place = trained.queries or trained.points
        self.resolution = _shape(resolution, len(self.out_place["domain"]))
        is_unplaced = ("queries" if trained.queries else "points") in trained.unplaced
        if self.resolution and is_unplaced and not has_shape(self.out_place, self.resolution):
            raise DataError(
                f"The resolution {resolution} is not training's, and "
                + unplaced_grid(self.out_place["shape"], SAY_SPACING)
            )
        self.specs = inputs.split(",") if isinstance(inputs, str) else list(inputs)
        self.steps, self.spacing, self.batch_size = steps, spacing, batch_size

    def predict(self, raw: object) -> Fields | list[Fields]:
        if (files := named_files(raw, self.suffixes)) is None:
            return self._fields(archive_of(raw))
        results = []
        for file in files:
            with naming(file):
                results.append(self._fields(open_file(file)))
        return results[0] if is_path(raw) and Path(raw).expanduser().is_file() else results

    def write(self, job: Job) -> None:
        for file in job.files:
            with job.attempt(file):
                fields = self._fields(open_file(file), job)
                if self.suffix == ".npy" and fields.std is not None:
                    with job.writing(job.target(file, ".std.npy")) as scratch:
                        np.save(scratch, fields.std)
                with job.writing(job.target(file, self.suffix)) as scratch:
                    WRITERS[self.suffix](scratch, fields.arrays())

    def _fields(self, archive: Archive, job: Job | None = None) -> Fields:
        trained = self.preparation
        task: Any = self.model.task_model
        file = open_inputs(archive, trained, self.specs, self.spacing, task.input_mean.dtype)
        queries = answered = self._queries(file)
        steps = self._steps(file)
        self._require_room(file.count * steps, queries.weights.shape[2:])
        if self.assumed:  # the model knows its own grid, at other coordinates
            answered = self._training_queries(file, queries)
            self._require_fitting(file, answered, queries)
        elif trained.history or trained.view != "grid":  # such a model has its own points
            answered = self._usual_queries(file)
            self._require_fitting(file, answered, queries)
        file.require_finite(steps)
        if job:
            job.note(f"Reading {file.reading()}")
        for doubt in file.doubts():
            warnings.warn(f"{archive.path}: {doubt}", stacklevel=1)
        self._warn_of_long_steps(file, steps)
        mean, std = self._outputs(file, answered, steps, job)
        if answered is not queries:
            mean = self._moved(mean, answered, queries)
            std = None if std is None else self._moved(std, answered, queries).clamp(min=0)
        fields = self._laid_out(file, queries, mean, std)
        if self.is_sketching:
            frames = mean[0] if file.ends is None else mean[0, : max(int(file.ends[0]), 1)]
            times = fields.coordinates.get("t")
            times = None if times is None else np.atleast_2d(times)[0, : len(frames)]
            self.show(sketch_of(file, queries, frames, times))
        return fields

    def _steps(self, file: InputFile) -> int:
        if file.forcing is None:
            return self.steps or self.preparation.steps
        if (steps := self.steps or max(file.forcing.steps, 1)) > file.forcing.steps:
            raise file.forcings[0].error(
                f"lasts for {max(file.forcing.steps, 0)} steps, and not for {steps}. A step takes "
                f"{file.forcing.frames} of its frames, from the oldest frame of the state on."
            )
        return steps

    def _training_queries(self, file: InputFile, asked: Sampling) -> Sampling:
        axes = self.out_place["axes"]
        if axes is None or _lies_on(asked, axes):
            return asked
        return Sampling.grid(tuple(axes), domain_of(self.out_place))

    def _as_in_training(self, file: InputFile, x: FunctionInputs) -> FunctionInputs:
        """The functions on the training grids, with the coordinates that the model gave those."""
        assert self.assumed
        place = self.preparation.points
        known: Document = {}
        if "points" in self.assumed.unplaced:
            known["points"] = tuple(self.assumed.points["axes"])
            if not _lies_on(file.points, place["axes"]):
                if not file.points.plain:
                    raise DataError(
                        "only a whole grid is interpolated to the one that the model was trained "
                        "on without coordinates. Train it with data.spacing."
                    )
                way = x["points"], place["axes"], domain_of(place), is_periodic(self.model.model)
                known |= {key: regridded(x[key], *way) for key in ("values", "forcing") if key in x}
        if ("queries" if self.assumed.queries else "points") in self.assumed.unplaced:
            known["queries"] = tuple((self.assumed.queries or self.assumed.points)["axes"])
        return x | known

    def _queries(self, file: InputFile) -> Sampling:
        if self.resolution:
            return self._grid(self.resolution)
        return file.own_queries() or self._usual_queries(file)

    def _usual_queries(self, file: InputFile) -> Sampling:
        """Those of training. Where they were as many as its points, as many as the input's."""
        points, queries = self.preparation.points, self.preparation.queries
        if queries is None:
            return file.points
        if queries["axes"]:
            shape = file.points.weights.shape[2:]
            follows = queries["shape"] == points["shape"] and not file.scattered
            follows = follows and "queries" not in self.preparation.unplaced
            return self._grid(shape if follows else list(map(len, queries["axes"])))
        if queries["nodes"] is None:
            raise file.archive.error("say where to answer, with an array queries or --resolution.")
        nodes = queries["nodes"].T[None]
        return Sampling(nodes, domain_of(queries), torch.ones_like(nodes[:, :1]))

    def _grid(self, shape: Sequence[int]) -> Sampling:
        self._require_room(1, shape)
        place = self.out_place
        axes = grid_on(place, shape, self.spacing) or grid_on(place, shape, "closed")
        assert axes is not None
        return Sampling.grid(axes, domain_of(place))

    def _require_room(self, count: int, shape: Sequence[int]) -> None:
        size = 4 * count * self.preparation.out_channels * math.prod(shape)
        if size > (free := free_bytes()) / 8:
            raise DataError(
                f"the predictions would take {size / 1e9:,.1f} GB, over an eighth of the "
                f"{free / 1e9:,.1f} GB that are free. Ask for fewer points, steps or samples."
            )

    def _require_fitting(self, file: InputFile, answered: Sampling, asked: Sampling) -> None:
        trained, shape = self.preparation, list(file.points.weights.shape[2:])
        grid = trained.points["axes"] and list(map(len, trained.points["axes"]))
        if trained.view != "grid" and grid and shape != grid and not self.assumed:
            raise DataError(
                f"it has {shape} points, and a model of {trained.view} input knows only the grid "
                f"{grid}. A function machine, such as OperatorNetwork, takes any."
            )
        if asked is not answered and not (answered.plain and asked.plain):
            raise DataError(
                "this model answers at its own points, and only a whole grid is interpolated to "
                "another. Leave out resolution and queries."
            )

    def _outputs(
        self, file: InputFile, queries: Sampling, steps: int, job: Job | None
    ) -> tuple[Tensor, Tensor | None]:
        """[samples, steps, channels, *queries], with NaN at padding and where a mask is 0."""
        trained, shape = self.preparation, queries.weights.shape[2:]
        frames = steps if trained.history else trained.steps
        pairs = file.pairs(queries, (frames * trained.out_channels,))
        points = max(math.prod(shape), math.prod(file.points.weights.shape[2:]))
        parts = pairs.samples.split(self.batch_size or max(1, POINTS_IN_BATCH // points))
        whole: list[Tensor] = []
        for samples in job.through(parts) if job else parts:
            x, y, weights = pairs.__getitems__(samples.tolist())
            y = y.unflatten(1, (frames, -1))
            if file.forcing:
                nodes = file.points.nodes(samples)
                x = forced(x, file.forcing.at(samples, torch.zeros_like(samples), steps, nodes))
                x["steps"] = cast(Tensor, file.ends)[samples]
            if not whole:
                self._warn_of_other_units(file, x["values"], samples)
            x = self._as_in_training(file, x) if self.assumed else x
            output = self.model.outputs((x, y if trained.history else y.flatten(1, 2), weights))
            _require_finite(output, y.shape, weights, samples)
            known = [part.reshape(y.shape) for part in output if part is not None]
            whole = whole or [
                part.new_full((file.count, steps, y.shape[2], *shape), math.nan) for part in known
            ]
            del whole[len(known) :]  # a twin that runs out of memory gives up its deviation
            for kept, part in zip(whole, known, strict=True):
                part = part[:, :steps].where(weights[:, None] > 0, math.nan)
                part = until(x["steps"], part, math.nan) if "steps" in x else part
                kept[samples, ..., : part.shape[-1]] = part
        return whole[0], whole[1] if whole[1:] else None

    def _warn_of_long_steps(self, file: InputFile, steps: int) -> None:
        """The first is checked with the other channels of the input."""
        task: Any = self.model.task_model
        if file.later is None or file.later[:, :steps].shape[1] < 2:
            return
        mean, std = (
            float(p[task.duration_channels].sum()) for p in (task.input_mean, task.input_std)
        )
        if (longest := float(file.later[:, :steps].diff().nan_to_num().max())) > mean + FAR * std:
            warnings.warn(
                f"{file.archive.path}: it has a step of {longest:.3g}, and training's were "
                f"{mean:.3g} +- {std:.3g}, so the prediction is unreliable. List times between.",
                stacklevel=1,
            )

    def _warn_of_other_units(self, file: InputFile, values: Tensor, samples: Tensor) -> None:
        task: Any = self.model.task_model
        used = (file.points.nodes(samples).weights[:, 0] > 0).expand_as(values[:, 0])
        mean, std = (
            part.cpu().expand(values.shape[1]) for part in (task.input_mean, task.input_std)
        )
        rows = values.movedim(1, -1)[used]
        for at in ((std == 0) & ~torch.isclose(rows, mean, 1e-5, 1e-9).all(0)).nonzero()[:1, 0]:
            warnings.warn(
                f"{file.archive.path}: input channel {at} was always {mean[at]:.6g} in training, "
                "so the model ignores that it differs here.",
                stacklevel=1,
            )
        distances = standardise(rows, mean, std).square().mean(0).sqrt()
        if distances.max() > FAR:
            at = int(distances.argmax())
            warnings.warn(
                f"{file.archive.path}: input channel {at} is {distances[at]:.3g} deviations from "
                f"the training data's {mean[at]:.3g} +- {std[at]:.3g}, so the prediction is "
                "unreliable. Check its units.",
                stacklevel=1,
            )

    def _moved(self, values: Tensor, source: Sampling, target: Sampling) -> Tensor:
        return interpolated(values, source, target, is_periodic(self.model.model))

    def _laid_out(
        self, file: InputFile, queries: Sampling, mean: Tensor, std: Tensor | None
    ) -> Fields:
        trained, coordinates = self.preparation, {}
        if isinstance(queries.points, tuple):
            space = "xyz"[: len(queries.points)]
            coordinates = {a: axis.numpy() for a, axis in zip(space, queries.points, strict=True)}
        else:
            nodes = queries.points[torch.arange(queries.points.shape[0])].mT
            space, coordinates["points"] = "p", nodes.squeeze(0).numpy()
        is_timed = bool(trained.history) or trained.steps > 1
        if file.later is not None:
            coordinates["t"] = file.later[:, : mean.shape[1]].squeeze(0).numpy()
        elif trained.time_step:
            coordinates["t"] = file.start + trained.time_step * np.arange(1, mean.shape[1] + 1)
        kept = {"n": not file.is_single, "t": is_timed, "c": trained.out_channels > 1}
        index = tuple(slice(None) if is_kept else 0 for is_kept in kept.values())
        return Fields(
            mean[index].numpy(),
            None if std is None else std[index].numpy(),
            "".join(letter for letter, is_kept in kept.items() if is_kept) + space,
            coordinates,
        )


def _lies_on(sampling: Sampling, axes: Sequence[Tensor]) -> bool:
    return isinstance(sampling.points, tuple) and same_axes(sampling.points, axes, sampling.domain)


def archive_of(raw: object) -> Archive:
    """An array, or a dict of them, as a file's."""
    tree = dict(raw) if isinstance(raw, Mapping) else {"data": raw}
    return Archive(Path("the input"), Deferred(lambda: tree).arrays())


def open_file(file: Path) -> Archive:
    parts = open_parts(file)
    return parts.get("test", parts["train"])


def _shape(resolution: int | str | Sequence[int] | None, dim: int) -> list[int] | None:
    if resolution is None:
        return None
    if isinstance(resolution, str):
        words = resolution.lower().replace(",", "x").split("x")
    else:
        words = list(map(str, np.ravel(resolution)))
    if len(words) not in (1, dim) or not all(w.strip().isdecimal() and int(w) > 1 for w in words):
        example = "64" + f" or {'x'.join(['64', '32', '16'][:dim])}" * (dim > 1)
        raise ValueError(
            f"resolution counts the points along the output's {dim}-D grid, at least 2, such as "
            f"{example}, not {resolution!r}"
        )
    return list(map(int, words)) * (dim // len(words))


def _require_finite(output: Output, shape: torch.Size, weights: Tensor, samples: Tensor) -> None:
    wrong = (~output.mean.reshape(shape).isfinite() & (weights[:, None] > 0)).flatten(2).any(2)
    if wrong.any():
        sample, step = wrong.nonzero()[0].tolist()
        when = f" from step {step + 1}" if shape[1] > 1 else ""
        raise DataError(
            f"the model gives NaN or infinity for sample {int(samples[sample])}{when}. "
            "Check that the input is like the training data, in its units too."
        )
