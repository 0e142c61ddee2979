"""A file of inputs alone, served to a trained model as `PairFile`'s pairs are."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.files import axes, forcings
from zoo.data.functions.files.archive import Archive, Entry, split_spec
from zoo.data.functions.files.arrays import Array
from zoo.data.functions.files.checks import require_forcing, require_values, require_weights
from zoo.data.functions.files.coordinates import (
    Coordinates,
    Side,
    as_scattered,
    read_coordinates,
)
from zoo.data.functions.files.fields import Stored, in_memory
from zoo.data.functions.files.matching import frames_for, match_axes, match_keys
from zoo.data.functions.files.reading import may_locate, parameter_rows
from zoo.data.functions.files.times import durations, even_step, frame_times, own_frames
from zoo.data.functions.labelled import LabelPreparation
from zoo.data.functions.preparation import (
    FunctionPreparation,
    Place,
    domain_of,
    grid_on,
    has_shape,
    unplaced_grid,
)
from zoo.data.functions.quadrature import Spacing, uniform_step
from zoo.data.functions.samples import Field, Pairs, Sampling, batches, rows
from zoo.data.functions.trajectories import Forcing
from zoo.errors import DataError

SAY_SPACING = "For other points, say with --spacing how that grid lay:"


class InputFile:
    """A file whose keys, axes and points are settled.

    Args:
        inputs: The arrays to use, as "key" or "key:axes". By default `match_keys` finds them.
        spacing: Of an even grid without coordinates. By default as in training.
        dtype: The type of the values that are served.
    """

    def __init__(
        self,
        archive: Archive,
        trained: FunctionPreparation,
        inputs: Sequence[str] = (),
        spacing: Spacing | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.archive, self.trained, self.dtype = archive, trained, dtype
        self.keys, published = match_keys(archive, trained, inputs)
        self.spacing = spacing or (None if trained.unplaced else published)
        self._is_told = {"spacing": bool(spacing), "axes": any(":" in spec for spec in inputs)}
        for role in "mask", "weights":
            if role in trained.keys and not getattr(self.keys, role):
                raise archive.error(
                    f"the model was trained with {role}, as {trained.keys[role][0]}. "
                    "Save such an array beside the inputs."
                )
        coordinates = self._coordinates()
        self._require_dimension(coordinates)
        shapes = [coordinates.shape] if coordinates.shape else []
        self.moving, self.still = (
            [
                match_axes(archive[spec], trained, role, position, shapes)
                for position, spec in enumerate(getattr(self.keys, role))
            ]
            for role in ("trajectories", "inputs")
        )
        self.functions = [*self.moving, *self.still]
        parameters = [archive[spec] for spec in self.keys.parameters]
        sizes = trained.channels.get("parameters", [])
        self.forcings = self._forcings()
        counted = [entry for entry in self.forcings if "n" in entry.axes]
        self.is_single = not any("n" in entry.axes for entry in self.functions)
        self.count = 1 if self.is_single else axes.sample_count(self.functions)
        if self.is_single and counted:  # one start under many forcings
            self.is_single, self.count = False, axes.length(counted[0], "n")
        if not self.functions and coordinates.scattered:  # meshes, and nothing on them
            self.count = axes.length(coordinates.entries[0], "n")
            self.is_single = self.count == 1
        if self.is_single and parameters:  # one function, or none, under many parameters
            counts = (math.prod(e.array.shape) // k for e, k in zip(parameters, sizes, strict=True))
            self.count = max(1, *counts)
            self.is_single = self.count == 1
        self.parameters = list(map(self._parameter, parameters, sizes))
        self.points, self.stride = self._sampling(coordinates)
        self.scattered = coordinates.scattered
        if trained.points["shape"] and self.functions and not self.scattered:
            self._require_one_reading()
            self._require_whole_domain()
        self.start = 0.0
        """The time of the last frame that the model is given."""
        self.later: Tensor | None = None
        """For uneven steps, the time at which each ends: `[samples or 1, steps]`."""
        self.forcing: Forcing | None = None
        self.ends: Tensor | None = None
        """The number of steps that each sample's forcing lasts for."""
        self.fields = [*self._history(), *map(self._field, range(len(self.still)))]

    def own_queries(self) -> Sampling | None:
        """Where the file asks for answers, if it does."""
        trained, keys = self.trained, self.keys
        if not keys.queries:
            return None
        coordinates = read_coordinates([self.archive[spec] for spec in keys.queries], self.count)
        shape, mask = coordinates.shape, self._entry("query_mask")
        assert shape is not None
        if trained.unplaced[-1:] == ["queries" if trained.queries else "points"]:
            self._require_usual(trained.queries or trained.points, coordinates, shape)
            return None
        side = Side([], coordinates, shape, self.count, mask)
        stride = (
            trained.stride if trained.queries and list(shape) == trained.queries["shape"] else 1
        )
        # No answer is integrated, so the weights only have to tell points from padding.
        place = trained.queries or trained.points
        domain = trained.reach_of(place) if coordinates.scattered else domain_of(place)
        return side.sampling(domain, None, stride, True)

    def pairs(self, queries: Sampling, frame: tuple[int, ...]) -> Pairs:
        """With targets of zeros, [samples, *frame, *queries]: a task reads their shape alone."""
        zeros = torch.zeros(()).expand(self.count, *frame, *queries.weights.shape[2:])
        inputs = [*self.fields, *self.parameters]
        return Pairs(inputs, zeros, self.points, queries, torch.arange(self.count))

    def require_finite(self, steps: int) -> None:
        named = [self.moving] * bool(self.moving) + [[entry] for entry in self.still]
        for batch in batches(torch.arange(self.count), *self.fields, self.points.weights):
            require_weights(self._side, self.points, batch, self.functions)
            for entries, field in zip(named, self.fields, strict=True):
                require_values(
                    self.points.nodes(batch).restrict(rows(field, batch)), batch, entries
                )
            if self.forcing:
                ends = None if self.ends is None else self.ends[batch]
                require_forcing(self.forcing, steps, self.points, batch, self.forcings, ends)

    def reading(self) -> str:
        """For the user to check."""
        specs = [f"{entry.key}:{entry.axes}" for entry in (*self.functions, *self.forcings)]
        size = "x".join(map(str, self.points.weights.shape[2:]))
        size = "scattered" if self.scattered else size
        samples = "one sample" if self.is_single else "samples"
        return f"{', '.join([*specs, *self.keys.parameters])} as {samples} on {size} points"

    def doubts(self) -> Iterator[str]:
        """What is unusual about a mesh, or about a grid that has only one reading."""
        place = self.trained.points
        if self.scattered and len(place["domain"]) > 1:
            ours, theirs = np.array(self.points.domain), np.array(place["domain"])
            if (past := ((ours - theirs) * [-1, 1] / np.diff(theirs)).max()) > 0.02:
                yield (
                    f"its points reach {past:.0%} past the box of the training meshes, so the "
                    "prediction is an extrapolation, with a larger error than the test's."
                )
        if not (place["shape"] and self.functions and isinstance(self.points.points, tuple)):
            return
        if self.keys.points:
            return
        if (
            is_stretched(axes.space(self.functions[0]), place["shape"])
            and not self._is_told["axes"]
        ):
            yield (
                f"it is read as {self.reading()}, which covers the domain in other proportions "
                f"than training's {'x'.join(map(str, place['shape']))}. If that is meant, name "
                "the axes with --inputs."
            )
        trained = (place["spacing"] or [self.spacing])[0]
        if self.spacing not in (None, trained) and not self._is_told["spacing"]:
            yield (
                f"its keys are those of published files with the spacing {self.spacing}, so it is "
                f"read as such. If its grid lies as training's did, give --spacing {trained}."
            )

    def _require_one_reading(self) -> None:
        """A model takes any grid, so it would answer a misread one without complaint."""
        usual, first = self.trained.points["shape"], self.functions[0]
        if (
            self.keys.points
            or self._is_told["axes"]
            or (shape := axes.space(first)) == tuple(usual)
        ):
            return
        if len(usual) == 1:
            is_doubtful = self.count == usual[0]
        else:
            last = (self.count, *shape[:-1])  # the grid, if the samples come last
            is_flattened = shape[-1] == math.prod(usual)
            is_doubtful = is_stretched(shape, usual) and (
                is_flattened or not is_stretched(last, usual)
            )
        if is_doubtful:
            space = "xyz"[: len(usual)]
            raise DataError(
                f"{self.archive.path} would be read as {self.reading()}, and training had "
                f"{'x'.join(map(str, usual))}. Name the axes with --inputs, such as :n{space} for "
                f"samples first, or :{space}n for samples last. A flattened grid must be reshaped."
            )

    def _require_whole_domain(self) -> None:
        place = self.trained.points
        assert isinstance(self.points.points, tuple)
        for name, axis, known in zip("xyz", self.points.points, place["axes"], strict=False):
            span = axis[-1] - axis[0]
            if self.keys.points and span * (1 + 2 / max(len(axis) - 1, 1)) < 0.9 * (
                known[-1] - known[0]
            ):
                raise DataError(
                    f"{self.archive.path}: its {name} spans only {axis[0]:g} to {axis[-1]:g}, and "
                    f"the model takes a function on all of {place['domain']}. Check its unit."
                )

    def _entry(self, role: str) -> Entry | None:
        specs = getattr(self.keys, role)
        return self.archive[specs[0]] if specs else None

    def _forcings(self) -> list[Entry]:
        trained = self.trained
        return [
            forcings.matched(
                self.archive[spec],
                split_spec(trained.keys["forcings"][position])[1],
                trained.channels["forcings"][position],
                axes.space(self.moving[0]),
            )
            for position, spec in enumerate(self.keys.forcings)
        ]

    def _require_usual(self, place: Place, coordinates: Coordinates, shape: axes.Shape) -> None:
        """A grid of unknown spacing stands only for an even grid of its own size."""
        is_even = not coordinates.scattered and all(map(uniform_step, coordinates.axes))
        if not (is_even and has_shape(place, shape)):
            size = "x".join(map(str, shape))
            raise DataError(
                f"{self.archive.path} has {size} points of its own, but "
                + unplaced_grid(place["shape"], SAY_SPACING)
            )

    def _coordinates(self) -> Coordinates:
        entries = [self.archive[spec] for spec in self.keys.points]
        if isinstance(self.trained, LabelPreparation) and not self.trained.takes_grids:
            entries = list(map(as_scattered, entries)) if len(entries) == 1 else entries
        if entries:
            # The samples are not counted yet, so points of each sample's own give their number.
            shape = entries[0].array.shape
            at = entries[0].axes.find("n") if entries[0].axes else 0
            by_sample = "n" in entries[0].axes or len(shape) > 2 or len(entries) > 1
            by_sample = by_sample or (len(self.trained.points["domain"]) == 1 and shape[-1] > 1)
            return read_coordinates(entries, shape[at] if by_sample else 1)
        if self.trained.points["axes"] is not None:
            return Coordinates()
        if (nodes := self.trained.points["nodes"]) is None:
            raise self.archive.error(
                "the model was trained on meshes that vary, so it needs the nodes' coordinates. "
                "Save them as points, [points, dim] or [samples, points, dim]."
            )
        array = Array(tuple(nodes.shape), nodes.numpy().__getitem__)
        return Coordinates([Entry(self.archive.path, "the training mesh", array, "pc")])

    def _require_dimension(self, coordinates: Coordinates) -> None:
        entries, wanted = coordinates.entries, len(self.trained.points["domain"])
        dim = len(coordinates.axes) or sum(axes.length(entry, "c") for entry in entries)
        if entries and dim != wanted:
            raise entries[0].error(f"gives {dim}-D points, and the model takes {wanted}-D ones.")

    def _sampling(self, coordinates: Coordinates) -> tuple[Sampling, int]:
        trained, place = self.trained, self.trained.points
        shapes = {axes.space(entry) for entry in self.functions}
        if len(shapes) > 1:
            raise self.archive.error("the model's inputs must all lie on the same points.")
        shape = coordinates.shape or next(iter(shapes), None) or tuple(place["shape"])
        # The training file's own grid takes the training stride, as a test file's does.
        stride = trained.stride if list(shape) == place["shape"] else 1
        if not coordinates.entries:
            self._require_no_stray_coordinates(shape)
        if "points" in trained.unplaced:
            self._require_usual(place, coordinates, shape)
            coordinates = Coordinates()
        if not coordinates.entries:
            grid = grid_on(place, shape, self.spacing)
            if grid is None:
                raise self.archive.error(
                    "the model was trained on an uneven grid, so it needs this one's "
                    "coordinates. Save them as x, y and z, or give --spacing."
                )
            coordinates = Coordinates((), grid)
        if coordinates.scattered and axes.length(coordinates.entries[0], "n") not in (
            1,
            self.count,
        ):
            raise coordinates.entries[0].error(f"are not the points of {self.count} samples.")
        mask, weights, counts = map(self._entry, ("mask", "weights", "counts"))
        dimension = trained.dimension or len(place["domain"])
        self._side = side = Side(
            self.functions,
            coordinates,
            shape,
            self.count,
            mask,
            weights,
            counts,
            dimension,
            bool(self.moving),
        )
        stride = 1 if coordinates.scattered else stride
        domain = domain_of(place) if trained.given_domain or not coordinates.scattered else None
        sampling = side.sampling(domain, None, stride, trained.equal_weights)
        side.require_within(
            trained.reach_of(place) if coordinates.scattered else domain_of(place), sampling.domain
        )
        return sampling, stride

    def _require_no_stray_coordinates(self, shape: axes.Shape) -> None:
        for key in () if self.spacing else self.keys.unused(self.archive):
            entry = self.archive[key]
            if key not in self.trained.unused and may_locate(entry.array.shape, shape, self.count):
                raise entry.error(
                    "may hold coordinates. If so, call it x, y, z or points. "
                    "If not, give --spacing for an even grid."
                )

    def _parameter(self, entry: Entry, size: int) -> Tensor:
        if math.prod(entry.array.shape) == size:  # one row for all
            row = np.reshape(entry.read(), (1, size))
            entry = replace(entry, array=Array(row.shape, row.__getitem__))
            return parameter_rows(entry, 1, self.dtype)
        values = parameter_rows(entry, self.count, self.dtype)
        if values.shape[1] != size:
            raise entry.error(f"is not {size} parameters for each of {self.count} samples.")
        return values

    def _field(self, position: int) -> Field:
        entry = self.still[position]
        frames = frames_for(entry, self.trained, self.trained.channels["inputs"][position])
        assert frames is not None
        return Stored([entry], self.stride, frames, self.scattered, dtype=self.dtype)

    def _history(self) -> list[Field]:
        """A stepper's first frames as channels. Of a longer trajectory, those of training."""
        if not self.moving:
            return []
        history, first = self.trained.history, self.moving[0]
        held = range(axes.length(first, "t"))
        if any(axes.length(entry, "t") != len(held) for entry in self.moving):
            raise first.error("and the other trajectories differ in their numbers of frames.")
        used = held if len(held) == history else held[slice(*self.trained.frames)][:history]
        if len(used) != history:
            raise first.error(
                f"has {len(held)} frames, of which training's frames and time_stride keep "
                f"{len(used)}. Give just the {history} that the model takes."
            )
        for at in (own_frames(first) <= used[-1]).nonzero()[:1, 0].tolist():
            raise first.error(
                f"has too few frames in {first.sample(at)} for the model's {history}."
            )
        # The frames of history are a step apart, and a forcing has those between them too.
        spaced = range(used[0], used[0] + history * self._time_stride, self._time_stride)
        entries = [forcings.checked(entry, self.count) for entry in self.forcings]
        if self.trained.uneven_steps:
            entries.append(self._durations(spaced))
        elif entry := self._entry("times"):
            self._read_times(entry, len(held), used, spaced)
        frames = used[0], used[-1] + 1, used.step
        stored = Stored(self.moving, self.stride, frames, self.scattered, True, dtype=self.dtype)
        if entries:
            self.forcings, span = entries, spaced.start + self.trained.forcing_frames
            lasting = torch.stack([own_frames(entry).expand(self.count) for entry in entries])
            self.ends = (lasting.amin(0) - span) // spaced.step + 1
            self.forcing = forcings.forcing_of(
                entries,
                replace(stored, frames=(None, None, spaced.step)),
                spaced.start,
                self.trained.forcing_frames,
            )
        return [in_memory(stored).flatten(1, 2)]

    @property
    def _time_stride(self) -> int:
        return self.trained.frames[2] or 1

    def _durations(self, spaced: range) -> Entry:
        """The file's times say where the state's frames lie, and then when to answer."""
        entry = self._entry("times")
        times = frame_times(entry, self.count) if entry else None
        if entry is None or times is None or times.shape[1] <= spaced.stop:
            raise self.archive.error(
                "the model was trained on uneven steps, so it needs the times: save those of the "
                f"given frames, and then those to answer at, as {self.trained.keys['times'][0]}."
            )
        self.later = times[:, spaced.stop :: spaced.step]
        return durations(entry, times, self.trained.forcing_frames > len(spaced) * spaced.step)

    def _read_times(self, entry: Entry, frames: int, used: range, spaced: range) -> None:
        """The times are those of the state's frames, or those of the forcing's."""
        times, wanted = frame_times(entry, self.count), self.trained.time_step
        count = 0 if times is None else times.shape[1]
        if self.forcings and count - axes.length(self.forcings[0], "t") in (0, 1):
            used, checked = spaced, range(spaced.start, count, spaced.step)
        elif "t" not in self.moving[0].axes:
            return
        elif count - frames in (0, 1):
            checked = used
        else:
            raise entry.error(f"is not one list of the times of {frames} frames.")
        assert times is not None
        self.start = float(times[0, min(used[-1], count - 1)]) if len(times) == 1 else 0.0
        if wanted and len(checked) > 1:
            steps = [even_step(row[None, list(checked)]) for row in times]
            if not all(step and math.isclose(step, wanted, rel_tol=1e-3) for step in steps):
                raise entry.error(f"does not rise by {wanted:g} a frame, as the model's steps do.")


def open_inputs(archive: Archive, *arguments: Any) -> InputFile:
    """The file as it is or, if that does not fit the model, without leading axes of length 1."""
    try:
        return InputFile(archive, *arguments)
    except DataError:
        if squeezed := archive.squeezed():
            with suppress(DataError):
                return InputFile(squeezed, *arguments)
        raise


def is_stretched(shape: Sequence[int], usual: Sequence[int]) -> bool:
    ratios = np.divide(shape, usual)
    return bool(ratios.max() > 1.1 * ratios.min())
