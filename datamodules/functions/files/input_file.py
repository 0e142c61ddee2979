"""A file of inputs alone, served to a trained model as `PairFile`'s pairs are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from datamodules.functions.files import axes
from datamodules.functions.files.archive import Archive, Entry
from datamodules.functions.files.arrays import Array
from datamodules.functions.files.checks import require_values, require_weights
from datamodules.functions.files.coordinates import (
    Coordinates,
    Side,
    read_coordinates,
    shared_vector,
)
from datamodules.functions.files.fields import Stored, in_memory
from datamodules.functions.files.matching import frames_for, match_axes, match_keys
from datamodules.functions.files.reading import may_locate, parameter_rows
from datamodules.functions.preparation import FunctionPreparation, Place
from datamodules.functions.quadrature import Domain, Spacing, even_axis, uniform_step
from datamodules.functions.samples import Field, Pairs, Sampling, batches, rows


class InputFile:
    """A file whose keys, axes and points are settled.

    Args:
        inputs: The arrays to use, as "key" or "key:axes". By default `match_keys` finds them.
        spacing: Of an even grid without coordinates. By default as in training.
    """

    def __init__(
        self,
        archive: Archive,
        trained: FunctionPreparation,
        inputs: Sequence[str] = (),
        spacing: Spacing | None = None,
    ) -> None:
        self.archive, self.trained = archive, trained
        self.keys, published = match_keys(archive, trained, inputs)
        self.spacing = spacing or published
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
        self.is_single = not any("n" in entry.axes for entry in self.functions)
        self.count = 1 if self.is_single else axes.sample_count(self.functions)
        if self.is_single and parameters:  # one function, or none, under many parameters
            counts = (math.prod(e.array.shape) // k for e, k in zip(parameters, sizes, strict=True))
            self.count = max(1, *counts)
            self.is_single = self.count == 1
        self.parameters = list(map(self._parameter, parameters, sizes))
        self.points, self.stride = self._sampling(coordinates)
        self.scattered = coordinates.scattered
        self.start = 0.0
        """The time of the last frame that the model is given."""
        self.fields = [*self._history(), *map(self._field, range(len(self.still)))]

    def own_queries(self) -> Sampling | None:
        """Where the file asks for answers, if it does."""
        trained, keys = self.trained, self.keys
        if not keys.queries:
            return None
        coordinates = read_coordinates([self.archive[spec] for spec in keys.queries], self.count)
        shape, mask = coordinates.shape, self._entry("query_mask")
        assert shape is not None
        side = Side([], coordinates, shape, self.count, mask)
        stride = (
            trained.stride if trained.queries and list(shape) == trained.queries["shape"] else 1
        )
        # No answer is integrated, so the weights only have to tell points from padding.
        return side.sampling(domain_of(trained.queries or trained.points), None, stride, True)

    def pairs(self, queries: Sampling, frame: tuple[int, ...]) -> Pairs:
        """With targets of zeros, [samples, *frame, *queries]: a task reads their shape alone."""
        zeros = torch.zeros(()).expand(self.count, *frame, *queries.weights.shape[2:])
        inputs = [*self.fields, *self.parameters]
        return Pairs(inputs, zeros, self.points, queries, torch.arange(self.count))

    def require_finite(self) -> None:
        named = [self.moving] * bool(self.moving) + [[entry] for entry in self.still]
        for batch in batches(torch.arange(self.count), *self.fields, self.points.weights):
            require_weights(self._side, self.points, batch, self.functions)
            for entries, field in zip(named, self.fields, strict=True):
                require_values(
                    self.points.nodes(batch).restrict(rows(field, batch)), batch, entries
                )

    def reading(self) -> str:
        """For the user to check."""
        specs = [f"{entry.key}:{entry.axes}" for entry in self.functions]
        size = "x".join(map(str, self.points.weights.shape[2:]))
        size = "scattered" if self.scattered else size
        samples = "one sample" if self.is_single else "samples"
        return f"{', '.join([*specs, *self.keys.parameters])} as {samples} on {size} points"

    def doubts(self) -> Iterator[str]:
        """A model takes any grid, so it would answer a misread one without complaint."""
        place = self.trained.points
        if not (place["shape"] and self.functions and isinstance(self.points.points, tuple)):
            return
        if self.keys.points:
            for name, axis, known in zip("xyz", self.points.points, place["axes"], strict=False):
                span = axis[-1] - axis[0]
                if span + 2 * span / max(len(axis) - 1, 1) < 0.9 * (known[-1] - known[0]):
                    yield (
                        f"its {name} spans only {axis[0]:g} to {axis[-1]:g}, and the model answers "
                        f"for a function on all of {place['domain']}. Check its unit."
                    )
            return
        usual, first = place["shape"], self.functions[0]
        ratios = np.divide(axes.space(first), usual)
        is_stretched = ratios.max() > 1.1 * ratios.min()
        is_transposed = len(usual) == 1 and self.count == usual[0] and ratios[0] != 1
        if (is_stretched or is_transposed) and not self._is_told["axes"]:
            space = "xyz"[: len(usual)]
            yield (
                f"it is read as {self.reading()}, and training had {'x'.join(map(str, usual))}. "
                f"Name the axes with --inputs, such as :n{space} for samples first, or :{space}n "
                "for samples last. A flattened grid must be reshaped."
            )
        trained = (place["spacing"] or [self.spacing])[0]
        if self.spacing not in (None, trained) and not self._is_told["spacing"]:
            yield (
                f"its keys are those of published files with the spacing {self.spacing}, so it is "
                f"read as such. If its grid lies as training's did, give --spacing {trained}."
            )

    def _entry(self, role: str) -> Entry | None:
        specs = getattr(self.keys, role)
        return self.archive[specs[0]] if specs else None

    def _coordinates(self) -> Coordinates:
        entries = [self.archive[spec] for spec in self.keys.points]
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
        self._side = side = Side(
            self.functions, coordinates, shape, self.count, mask, weights, counts
        )
        stride = 1 if coordinates.scattered else stride
        domain = domain_of(place) if trained.given_domain or not coordinates.scattered else None
        sampling = side.sampling(domain, None, stride, trained.equal_weights)
        side.require_within(domain_of(place), sampling.domain)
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
            return parameter_rows(entry, 1)
        values = parameter_rows(entry, self.count)
        if values.shape[1] != size:
            raise entry.error(f"is not {size} parameters for each of {self.count} samples.")
        return values

    def _field(self, position: int) -> Field:
        entry = self.still[position]
        frames = frames_for(entry, self.trained, self.trained.channels["inputs"][position])
        assert frames is not None
        return Stored([entry], self.stride, frames, self.scattered)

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
        if "t" in first.axes and (entry := self._entry("times")):
            self._read_times(entry, len(held), used)
        frames = used[0], used[-1] + 1, used.step
        stored = Stored(self.moving, self.stride, frames, self.scattered, timed=True)
        return [in_memory(stored).flatten(1, 2)]

    def _read_times(self, entry: Entry, frames: int, used: range) -> None:
        times = shared_vector(entry)
        if times is None or len(times) - frames not in (0, 1):
            raise entry.error(f"is not one list of the times of {frames} frames.")
        self.start, wanted = float(times[used[-1]]), self.trained.time_step
        if wanted and len(used) > 1:
            step = uniform_step(times[list(used)])
            if not (step and math.isclose(step, wanted, rel_tol=1e-3)):
                raise entry.error(f"does not rise by {wanted:g} a frame, as the model's steps do.")


def domain_of(place: Place) -> Domain:
    return tuple((low, high) for low, high in place["domain"])


def grid_on(
    place: Place, shape: Sequence[int], spacing: Spacing | None = None
) -> tuple[Tensor, ...] | None:
    """The axes that a grid of that shape stands for, or None if training's were uneven."""
    trained = place["axes"]
    if not spacing and trained and list(shape) == list(map(len, trained)):
        return tuple(axis.double() for axis in trained)
    if not (spacings := [spacing] * len(shape) if spacing else place["spacing"]):
        return None
    return tuple(map(even_axis, shape, domain_of(place), spacings))
