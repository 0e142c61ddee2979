"""Function pairs or trajectories from a user's own files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, cast, get_args

import numpy as np
import torch
from torch import Tensor

from zoo.data.base import Splits
from zoo.data.functions.copies import Overlaps, cut_off_end
from zoo.data.functions.files.archive import Archive, open_parts
from zoo.data.functions.files.checks import (
    lacks_targets,
    require_finite,
    require_same_placing,
    warn_of_unused_parameters,
)
from zoo.data.functions.files.fields import held
from zoo.data.functions.files.keys import Keys, is_pdebench
from zoo.data.functions.files.reading import Options, PairFile, open_pairs
from zoo.data.functions.module import FunctionData
from zoo.data.functions.preparation import FunctionPreparation, same_points
from zoo.data.functions.quadrature import Domain, Spacing, same_axes
from zoo.data.functions.samples import Pairs, Sampling
from zoo.data.functions.statistics import trajectory_statistics, weight_scale
from zoo.data.functions.trajectories import Trajectories
from zoo.data.in_memory import check_test_fraction
from zoo.errors import DataError, require_counts
from zoo.runtime.documents import Document, Keywords

Names = str | list[str] | None
Intervals = Sequence[tuple[float, float]] | None


class FunctionPairs(FunctionData):
    """Pairs or trajectories from .pt, .npz, .mat, .h5 or .nc files.

    An array is named as `key`, or as `key:axes` with one letter an axis (n: samples, t: time,
    c: channels, x y z: grid, p: scattered points), such as `u:nxyt`. Keys, axes and coordinates
    that are left out are inferred where the file has one reading only.

    A batch is `(x, y, weights)`: the model's arguments, among them `values` `[n, channels,
    *points]`; the targets `[n, channels, *queries]`; and their quadrature weights.

    Args:
        path: The training file, or a folder with a file for each sample.
        test_path: The test file, or several: the first is "test", the others "test_<points>".
        inputs: Arrays of the input functions, stacked as channels. With trajectories, one that has
            their axis of time is a forcing, and any other does not move.
        targets: Arrays of the target functions, stacked as channels.
        trajectories: Arrays of frames in time, in place of targets.
        parameters: Arrays of each sample's scalars, which become constant input channels. They
            may be HDF5 attributes. With trajectories, they may have an axis of time.
        points: The inputs' coordinates: one vector for each axis of a grid, or scattered points
            [points, dim] or [samples, points, dim].
        queries: The targets' coordinates, if they are not the inputs'.
        mask: Array that is 1 at the points to use and 0 at those to leave out.
        weights: Array of quadrature weights. By default they come from the coordinates.
        counts: Array of each sample's number of points, where scattered points are padded.
        query_mask: As mask, for the targets alone.
        query_weights: As weights, for the targets alone.
        times: Array of the frames' times, for all samples or for each. The steps may be uneven.
        lengths: Array of each trajectory's number of frames, where trajectories are padded.
        domain: (low, high) for each axis. By default from the coordinates, or else the unit cube.
        out_domain: The targets' domain, if it is not the inputs'.
        spacing: How an even grid lies in its domain: "open" (i/n), "closed" (both ends are points)
            or "centred". By default from the coordinates or the file's layout. Without any of
            these, only grids of the training file's size are taken.
        equal_weights: Weigh all points alike, as the plain relative L2 of most papers does.
        stride: Keep one point in this many along each axis of a grid.
        max_points: Raise the stride until the training grid has at most this many points.
        frames: The first frame to use and the one to stop before, as in a Python slice.
        time_stride: Keep one frame in this many.
        history: Frames that a model sees at once.
        rollout: Steps that a model takes in training. Validation and test go to the end.
        window_stride: Frames between the starts of two training windows.
        frame_interval: Time between two frames of the file, if it holds no times.
        test_fraction: Share of the samples that is held out for testing, without a test file.
        memory_gb: A file whose arrays take more than this is read batch by batch.
        reader_version: Runs of version 1 have 1, which reads and scores a file as they began:
            packed and missing values as stored, a forcing frozen, and all in float32.

    Example:
        ```python
        data = FunctionPairs("darcy.h5", inputs="a:nxy", targets="u:nxy")
        steps = FunctionPairs("waves.npz", trajectories="u:ntx", history=2)
        ```
    """

    is_benchmark: ClassVar[bool] = False
    """A benchmark keeps its published splits, and the papers' plain relative L2 error."""
    _classes: Tensor | None = None
    """Each sample's class, where the splits are to keep the classes' shares."""

    def __init__(
        self,
        path: str | Path | None = None,
        test_path: str | Path | list[str | Path] | None = None,
        *,
        inputs: Names = None,
        targets: Names = None,
        trajectories: Names = None,
        parameters: Names = None,
        points: Names = None,
        queries: Names = None,
        mask: str | None = None,
        weights: str | None = None,
        counts: str | None = None,
        query_mask: str | None = None,
        query_weights: str | None = None,
        times: str | None = None,
        lengths: str | None = None,
        domain: Intervals = None,
        out_domain: Intervals = None,
        spacing: Spacing | None = None,
        equal_weights: bool = False,
        stride: int = 1,
        max_points: int | None = None,
        frames: tuple[int | None, int | None] = (None, None),
        time_stride: int = 1,
        history: int = 1,
        rollout: int = 1,
        window_stride: int = 1,
        frame_interval: float | None = None,
        test_fraction: float = 0.2,
        memory_gb: float = 2.0,
        reader_version: Literal[1, 2] = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_counts(stride=stride, max_points=max_points, time_stride=time_stride)
        require_counts(history=history, rollout=rollout, window_stride=window_stride)
        check_test_fraction(test_fraction)
        if spacing not in (None, *get_args(Spacing)):
            raise DataError(f"spacing must be one of {get_args(Spacing)}, not {spacing!r}")
        if targets and trajectories:
            raise DataError("Give targets or trajectories, not both")
        if frame_interval is not None and not frame_interval > 0:
            raise DataError(f"frame_interval must be above 0, not {frame_interval}")
        self.path, self.test_paths = path, listed(test_path)
        functions = inputs, targets, trajectories, parameters
        places = points, queries, mask, weights, counts, query_mask, query_weights, times
        self.keys = Keys(*map(listed, (*functions, *places, lengths)))
        self.options = Options(
            checked_domain("domain", domain),
            checked_domain("out_domain", out_domain),
            spacing,
            equal_weights,
            (*frames, time_stride),
            history,
            memory_gb,
            reader_version,
        )
        self.stride, self.max_points, self.test_fraction = stride, max_points, test_fraction
        self.rollout, self.window_stride = rollout, window_stride
        self.frame_interval = frame_interval

    @property
    def time_step(self) -> float | None:
        """The time that one step of a trajectory takes, or None if that is not known."""
        _ = self.splits
        return self._time_step

    @property
    def target_frames(self) -> int:
        """The frames that a pair's target holds as its channels, oldest first, or else 1."""
        _ = self.splits
        return self._target_frames

    def preparation(self) -> FunctionPreparation:
        general, train = super().preparation(), self.splits.train
        points, queries = self._grids
        forcing = train.forcing if isinstance(train, Trajectories) else None
        return replace(
            general,
            points=general.points | points,
            queries=general.queries and general.queries | queries,
            out_channels=general.out_channels // self.target_frames,
            steps=train.steps if isinstance(train, Trajectories) else self.target_frames,
            history=train.history if isinstance(train, Trajectories) else None,
            time_step=self.time_step,
            frames=list(self.options.frames),
            equal_weights=self.options.equal_weights,
            forcing_frames=forcing.frames if forcing else 0,
            given_domain=self.options.domain is not None,
            **self._layout,
        )

    @property
    def resolutions(self) -> list[list[int]] | None:
        return super().resolutions if self.options.reader_version > 1 else None

    def sources(self) -> Sequence[Path | str]:
        _ = self.splits
        return self._sources

    def locate(self, path: str | Path) -> Path:
        return Path(path).expanduser()

    def load(self) -> Splits:
        if self.path is None:
            raise DataError("No file was given. Pass a .pt, .npz, .mat or .h5 file as --data.path.")
        decoded = self.options.reader_version > 1
        parts = open_parts(self.locate(self.path), decoded)
        others = [open_parts(self.locate(path), decoded) for path in self.test_paths]
        archives = [other.get("test", other["train"]) for other in others]
        archives = archives or [parts[name] for name in parts if name == "test"]
        source = self.open(parts["train"])
        test_sources = [self.open(archive, source) for archive in archives]
        self.settle_time(source, test_sources)
        for file in test_sources:
            require_same_placing(source, file)

        stride, limit = self.stride_for(source), self.options.memory_gb * 1e9
        stored = source.pairs(stride)
        whole = held(stored, limit)
        tested = [(test, held(test.pairs(stride, like=stored), limit)) for test in test_sources]
        self.remember(source, test_sources, whole, stride)
        if isinstance(self.trained, FunctionPreparation):
            self.require_trained_places(self.trained, whole)

        self._overlaps = self.overlaps([(source, whole), *tested], stride)
        paired = self.with_targets(source, whole)
        if tested:
            pairs = replace(whole, samples=self.apart_from_tests(paired, source.count))
        else:
            rest, test_samples = self.training_and_test(paired)
            pairs = replace(whole, samples=rest)
            tested = [(source, replace(whole, samples=test_samples))]

        used = self.training_and_validation(pairs.samples)
        require_finite(source, pairs, torch.cat(used))
        if self.unpaired:
            unpaired = self.unpaired_samples(pairs, replace(pairs, samples=used[0]))
            require_finite(source, pairs, unpaired, with_targets=False)
        tests: dict[str, Pairs] = {}
        for file, test in tested:
            if signature(test) != signature(whole):
                raise DataError(
                    f"{file.archive.path} has {signature(test)}, but {self.path} has "
                    f"{signature(whole)}. Save both alike, or give the same axes for both."
                )
            samples = test.samples if file is source else self.shuffled(file.count)
            test = replace(test, samples=samples[: self.max_test_samples].sort().values)
            require_finite(file, test, test.samples)
            tests[name_of(test, file.archive.path, tests)] = test
        pairs = replace(
            pairs,
            points=covering(pairs.points, [test.points for test in tests.values()]),
            queries=covering(pairs.queries, [test.queries for test in tests.values()]),
        )
        warn_of_unused_parameters(source)
        return self.splits_of(pairs, tests, ", ".join(entry.key for entry in source.targets))

    def open(self, archive: Archive, like: PairFile | None = None) -> PairFile:
        """Settle the keys and axes of the training file, or of a test file that is `like` it."""
        uneven_steps = isinstance(self.trained, FunctionPreparation) and self.trained.uneven_steps
        return open_pairs(
            archive, self.keys, replace(self.options, uneven_steps=uneven_steps), like
        )

    def remember(self, source: PairFile, tests: list[PairFile], whole: Pairs, stride: int) -> None:
        """Keep what the preparation and a run's identity need to know of the files."""
        self._target_frames, self._grids = source.target_frames(), source.grids(whole)
        self._is_pdebench = is_pdebench(source.archive)
        self._has_weights = bool(source.keys.weights) or source.points.coordinates.scattered
        self._sources = list(dict.fromkeys(path for f in (source, *tests) for path in f.sources()))
        sides = ["points"] if same_points(whole.points, whole.queries) else ["points", "queries"]
        self._layout: Document = source.layout() | {
            "stride": stride,
            "unplaced": [side for side in sides if side in source.unplaced()],
            "dimension": whole.points.dimension,
        }

    def require_trained_places(self, trained: FunctionPreparation, whole: Pairs) -> None:
        """Refuse frames and grids that do not stand where the `trained` model's did."""
        if self._layout["uneven_steps"] and not trained.uneven_steps:
            raise DataError(f"{self.path} has uneven time steps, and the model takes even ones.")
        steps = self._time_step, trained.time_step
        if steps[0] and steps[1] and not math.isclose(steps[0], steps[1], rel_tol=1e-3):
            raise DataError(
                f"{self.path} has steps of {steps[0]:g}, and the model takes steps of "
                f"{steps[1]:g}. Save both alike, or see --data.time_stride."
            )
        sides = {"points": whole.points, "queries": whole.queries}
        for (name, side), place in zip(sides.items(), trained.places, strict=True):
            axes, is_grid = place["axes"], isinstance(side.points, tuple)
            if not axes or (is_grid and same_axes(cast(tuple, side.points), axes, side.domain)):
                continue
            if name in trained.unplaced and self.options.spacing != "open":
                raise DataError(
                    "The model was trained without coordinates, so only its own grid has a known "
                    "place. If that lay at i/n, pass --data.spacing open. Else train with one."
                )
            if name in self._layout["unplaced"]:
                raise DataError(f"{self.path} has no coordinates. See --data.spacing.")
            ours, theirs = np.array(side.domain), np.array(place["domain"])
            if ours.shape != theirs.shape or (abs(ours - theirs) > np.diff(theirs) / 10).any():
                raise DataError(
                    f"{self.path} lies on {ours.tolist()}, and the model was trained on "
                    f"{theirs.tolist()}. Mend the coordinates' unit, or see --data.domain."
                )

    def overlaps(self, files: list[tuple[PairFile, Pairs]], stride: int) -> Overlaps | None:
        if self.is_benchmark or self.split == "random" or self.options.reader_version == 1:
            return None
        train, *tests = (file.digests(pairs, stride) for file, pairs in files)
        # Among several test files, the training file itself is there for comparison.
        others = [test for test in tests if not np.array_equal(test.inputs, train.inputs)]
        return Overlaps.of([train, *(others or tests)])

    def with_targets(self, source: PairFile, whole: Pairs) -> Tensor:
        """The training file's samples, but for the `unpaired`, which are kept apart."""
        is_bare = lacks_targets(whole) if self.unpaired else whole.samples < 0
        if is_bare.all():
            raise source.archive.error("no sample has targets, which set a scale and give a score.")
        self._without_targets = whole.samples[is_bare][: self.max_train_samples]
        return whole.samples[~is_bare]

    def apart_from_tests(self, samples: Tensor, count: int) -> Tensor:
        """Of a training file of `count`, the samples that share no data with a test file."""
        samples = samples[self.shuffled(len(samples))]  # Files are often sorted.
        if self._overlaps is None:
            return samples
        tests = torch.arange(count, self._overlaps.count)
        is_test = torch.arange(self._overlaps.count) >= count
        is_shared = self._overlaps.touching(tests) & self._overlaps.touching(samples)
        samples = self.without_copies(samples, tests, is_test.long().masked_fill(is_shared, 2))
        self._overlaps = self._overlaps.among(samples)
        return samples

    def training_and_test(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        count = len(samples)
        if math.ceil(round(count * self.test_fraction, 6)) >= count:
            raise DataError(f"{self.path} has too few samples to hold some out. Give test_path.")
        overlaps = self._overlaps
        if overlaps and overlaps.stages is not None:
            return cut_off_end(samples[self.shuffled(count)], overlaps.stages, self.test_fraction)
        groups = overlaps.groups[samples] if overlaps else None
        rest, test = self.split_off_test(
            count, self.test_fraction, groups, self.classes_of(samples)
        )
        return samples[rest], samples[test]

    def training_and_validation(self, samples: Tensor) -> list[Tensor]:
        if (overlaps := self._overlaps) is None or overlaps.stages is None:
            groups = overlaps.groups[samples] if overlaps else None
            parts = self.hold_out(len(samples), groups, self.classes_of(samples))
            return [samples[part] for part in parts]
        rest, val = cut_off_end(samples, overlaps.stages, self.val_fraction)
        kept, held_out = self.within_caps(rest, val)
        return [rest[:kept], val[:held_out]]

    def classes_of(self, samples: Tensor) -> Tensor | None:
        return None if self._classes is None else self._classes[samples]

    def unpaired_samples(self, pairs: Pairs, train: Pairs) -> Tensor:
        return torch.cat([super().unpaired_samples(pairs, train), self._without_targets])

    def stride_for(self, source: PairFile) -> int:
        stride, shapes = self.stride, (source.points.shape, source.queries.shape)
        while self.max_points and any(
            math.prod(math.ceil(size / stride) for size in shape) > self.max_points
            for shape in shapes
        ):
            stride += 1
        return stride

    def settle_time(self, source: PairFile, tests: list[PairFile]) -> None:
        if not source.timed and max(self.options.history, self.rollout, self.window_stride) > 1:
            raise source.archive.error("history, rollout and window_stride need trajectories.")
        if source.timed and self.transform:
            raise DataError(
                "A rollout feeds predictions back, which transform would not reach. "
                "Use train_transform, or transform the file."
            )
        interval = None if source.durations else source.frame_interval() or self.frame_interval
        for test in tests:
            if bool(test.durations) != bool(source.durations):
                uneven, other_file = (test, source) if test.durations else (source, test)
                raise DataError(
                    f"{uneven.archive.path} has uneven time steps, and {other_file.archive.path} "
                    "has even ones or no times. Save both alike."
                )
            other = test.frame_interval()
            if interval and other and not math.isclose(interval, other, rel_tol=1e-3):
                raise DataError(
                    f"{test.archive.path} has frames {other:g} apart, but {self.path} has them "
                    f"{interval:g} apart. A model takes one size of step: save both alike."
                )
        self._time_step = interval * self.options.frames[2] if interval and source.timed else None

    def task_arguments(self, train: Pairs) -> Keywords:
        if isinstance(train, Trajectories):
            arguments: Keywords = trajectory_statistics(train) | {"history": train.history}
            if train.forcing:
                arguments["forcing_channels"] = train.forcing.channels
            if train.forcing and self._layout["uneven_steps"]:
                each = train.forcing.channels // train.forcing.frames
                arguments["duration_channels"] = [
                    -1 - each * i for i in range(train.forcing.stride)
                ]
        else:
            arguments = super().task_arguments(train)
        if self.is_benchmark or self.options.reader_version == 1:
            return arguments
        if self._is_pdebench:
            arguments["nrmse"] = True
        if self._has_weights:
            arguments["weight_scale"] = weight_scale(train)
        return arguments | {"error": "standardised"}

    def augmented(self, train: Pairs) -> Pairs | None:
        if not isinstance(train, Trajectories):
            return super().augmented(train)
        most = (
            train.steps
            if train.lengths is None
            else int(train.lengths[train.samples].max()) - train.history
        )
        if self.rollout > most:
            raise DataError(
                f"{self.path} has {most} frames after the history, "
                f"too few for a rollout of {self.rollout}."
            )
        windows = replace(train, rollout=self.rollout, window_stride=self.window_stride)
        return super().augmented(windows) or windows


def listed(value: Any) -> tuple:
    if isinstance(value, str | Path):
        return (value,)
    return tuple(value or ())


def checked_domain(name: str, intervals: Any) -> Domain | None:
    if intervals is None:
        return None
    try:
        domain = tuple((float(low), float(high)) for low, high in intervals)
    except (TypeError, ValueError):
        domain = ()
    if not domain or not all(-math.inf < low < high < math.inf for low, high in domain):
        raise DataError(
            f"{name} must be a [low, high] for each axis, such as [[0, 1]], not {intervals}"
        )
    return domain


def signature(pairs: Pairs) -> str:
    """What a model is built for."""
    timed = isinstance(pairs, Trajectories)
    forced = pairs.forcing.channels if isinstance(pairs, Trajectories) and pairs.forcing else 0
    return (
        f"{sum(field.shape[1] for field in pairs.inputs) + forced} input channels in "
        f"{len(pairs.points.domain)}-D and {pairs.targets.shape[1 + timed]} "
        f"{'moving' if timed else 'target'} channels in {len(pairs.queries.domain)}-D"
    )


def name_of(test: Pairs, path: Path, taken: dict[str, Pairs]) -> str:
    side = test.points if test.queries.weights.shape[2:] == (1,) else test.queries
    shape = side.weights.shape[2:]
    size = "x".join(map(str, shape if len(set(shape)) > 1 else shape[:1]))
    names = ("test", f"test_{size}", f"test_{path.stem}", f"test_{size}_{len(taken)}")
    return next(name for name in names if name not in taken)


def covering(sampling: Sampling, others: list[Sampling]) -> Sampling:
    """`sampling` on a domain that also holds the others, since each mesh has its own extent."""
    by_axis = zip(sampling.domain, *(other.domain for other in others), strict=True)
    domain = tuple((min(i[0] for i in spans), max(i[1] for i in spans)) for spans in by_axis)
    return sampling if domain == sampling.domain else replace(sampling, domain=domain)
