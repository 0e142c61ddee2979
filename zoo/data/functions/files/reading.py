"""One file as function pairs or trajectories."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.copies import Digests, combined, digests
from zoo.data.functions.files import axes, forcings
from zoo.data.functions.files.archive import Archive, Entry
from zoo.data.functions.files.coordinates import Side, read_coordinates
from zoo.data.functions.files.fields import Stored
from zoo.data.functions.files.keys import Keys, Specs, infer_keys
from zoo.data.functions.files.times import (
    durations,
    even_step,
    frame_times,
    own_frames,
    trajectory_lengths,
)
from zoo.data.functions.preparation import Place, place_of
from zoo.data.functions.quadrature import Domain, Spacing
from zoo.data.functions.samples import Field, Pairs, Sampling
from zoo.data.functions.statistics import needs_float64
from zoo.data.functions.trajectories import Forcing, Trajectories
from zoo.errors import DataError
from zoo.runtime.documents import Document

log = logging.getLogger(__name__)

Frames = tuple[int | None, int | None, int]
EVERY_FRAME: Frames = (None, None, 1)


@dataclass(frozen=True)
class Options:
    """How to read a file. `FunctionPairs` describes each."""

    domain: Domain | None
    out_domain: Domain | None
    spacing: Spacing | None
    equal_weights: bool
    frames: Frames
    history: int
    memory_gb: float
    reader_version: int
    uneven_steps: bool = False
    """Whether a model is told each step's duration, though this file's are all alike."""


class PairFile:
    """A file whose keys and axes are settled, and whose functions are not read yet."""

    def __init__(self, archive: Archive, given: Keys, options: Options) -> None:
        self.archive, self.options = archive, options
        self.keys, spacing = infer_keys(archive, given)
        self.spacing = options.spacing or spacing
        keys, self.timed = self.keys, bool(self.keys.trajectories)
        inputs, targets = self.entries(keys.inputs), self.entries(keys.trajectories or keys.targets)
        self.count = axes.sample_count([*targets, *inputs])
        for entry in targets:
            if entry.axes and not set("nt" if self.timed else "n") <= set(entry.axes):
                raise entry.error(f"needs an axis n, and t for trajectories ({axes.LEGEND}).")

        points = read_coordinates(self.entries(keys.points), self.count)
        queries = read_coordinates(self.entries(keys.queries), self.count)
        if not keys.queries and not options.out_domain:
            queries = points
        dim, out_dim = (len(d) if d else None for d in (options.domain, options.out_domain))
        still = [axes.readings(entry, axes.STILL) for entry in inputs]
        found = [self.target_readings(entry) for entry in targets]
        may_be_forced = self.timed and options.reader_version > 1
        if may_be_forced:
            lengths = forcings.frame_counts(found[0])
            still = [
                own + forcings.moving_readings(entry, lengths)
                for entry, own in zip(inputs, still, strict=True)
            ]
        ours = axes.Functions(inputs, still, points.shape, dim)
        theirs = axes.Functions(targets, found, queries.shape, out_dim or dim)
        if self.timed or not inputs:
            both = replace(theirs, entries=[*inputs, *targets], options=[*still, *found])
            shape, out_shape = axes.settle(both, both)
        else:
            shape, out_shape = axes.settle(ours, theirs)
        if may_be_forced:
            first = theirs.on(out_shape)[0]
            ours = replace(ours, options=[forcings.likeliest(own, first) for own in still])
        self.inputs, self.targets = ours.on(shape), theirs.on(out_shape)
        self.forcings = self.take_forcings() if may_be_forced else []

        mask, weights, counts, query_mask, query_weights = (
            archive[specs[0]] if specs else None
            for specs in (keys.mask, keys.weights, keys.counts, keys.query_mask, keys.query_weights)
        )
        self.points = Side(
            self.inputs, points, shape, self.count, mask, weights, counts, timed=self.timed
        )
        self.queries = Side(self.targets, queries, out_shape, self.count, query_mask, query_weights)
        if not inputs and queries.entries:
            self.points = replace(self.points, coordinates=queries)
        if self.timed and (queries is not points or query_mask or query_weights):
            raise archive.error("trajectories stay on their points, so they take no queries.")
        if queries is points and shape == out_shape:
            fields = [entry for entry in self.forcings if axes.space(entry)]
            functions = [*self.inputs, *self.targets, *fields]
            self.points = replace(self.points, functions=functions)
            own = replace(self.points, mask=query_mask or mask, weights=query_weights or weights)
            self.queries = own if query_mask or query_weights else self.points
        self.require_no_stray_coordinates()

    @cached_property
    def lengths(self) -> Tensor:
        """Each trajectory's number of frames in the file."""
        given = self.entries(self.keys.lengths)
        lengths = trajectory_lengths(self.targets, given[0] if given else None, self.count)
        for entry in self.forcings:
            needed = lengths - int(axes.length(entry, "t") < axes.length(self.targets[0], "t"))
            for at in (own_frames(entry) < needed).nonzero()[:1, 0].tolist():
                raise entry.error(f"ends before the trajectory does, in {entry.sample(at)}.")
        return lengths

    def entries(self, specs: Specs) -> list[Entry]:
        return [self.archive[spec] for spec in specs]

    def take_forcings(self) -> list[Entry]:
        """Take those of the inputs and the parameters that lie on the time axis out of them."""
        lengths = forcings.frame_counts(self.targets[:1])
        scalars = [
            forcings.parameter_reading(entry, self.count, lengths)
            for entry in self.entries(self.keys.parameters)
        ]
        moving = [
            forcings.checked(e, self.count) for e in (*self.inputs, *scalars) if "t" in e.axes
        ]
        frames = axes.length(self.targets[0], "t")
        for entry in moving:
            if axes.length(entry, "t") not in (frames, frames - 1):
                raise entry.error(
                    f"has {axes.length(entry, 't')} frames, and the trajectories have {frames}. A "
                    "forcing has one for each frame, or for each step. If that axis is not their "
                    "time, name it c."
                )
        self.inputs = [entry for entry in self.inputs if "t" not in entry.axes]
        self.keys = replace(
            self.keys,
            parameters=tuple(entry.key for entry in scalars if "t" not in entry.axes),
            forcings=tuple(f"{entry.key}:{entry.axes}" for entry in moving),
        )
        return moving

    def unplaced(self) -> dict[str, Side]:
        """The sides that have neither coordinates nor a known spacing, by their roles."""
        if self.spacing or self.options.reader_version == 1:
            return {}
        sides = {"points": self.points, "queries": self.queries}
        return {role: side for role, side in sides.items() if not side.coordinates.entries}

    def target_readings(self, entry: Entry) -> list[Entry]:
        found = axes.readings(entry, axes.MOVING if self.timed else axes.STILL)
        if self.timed and self.keys.times:
            times = frame_times(self.archive[self.keys.times[0]], self.count)
            count = 0 if times is None else times.shape[1]
            return [r for r in found if count - axes.length(r, "t") in (0, 1)] or found
        return found

    def require_no_stray_coordinates(self) -> None:
        """Refuse to assume an even grid beside an array that may hold the true one."""
        for side in (self.points, self.queries):
            unused = self.entries(tuple(self.keys.unused(self.archive)))
            strays = [e for e in unused if may_locate(e.array.shape, side.shape, self.count)]
            if strays and not side.coordinates.entries and not self.spacing:
                # Vectors are listed in the order of the axes that they fit.
                by_size = {entry.array.shape: entry.key for entry in strays}
                keys = [by_size.get((size,), "") for size in side.shape]
                if "" in keys or len(set(keys)) != len(strays):
                    keys = [entry.key for entry in strays]
                role = "points" if side is self.points else "queries"
                raise strays[0].error(
                    f"may hold coordinates. If so, pass --data.{role} '[{', '.join(keys)}]', "
                    "in the order of the arrays' axes. If not, pass --data.spacing open, closed "
                    "or centred for an even grid."
                )

    def pairs(self, stride: int, like: Pairs | None = None) -> Pairs:
        """The whole file, left on disk, with the domain and type of the training file `like`.

        A leading axis of length 1 may be one sample, or have all the samples on the next axis.
        """
        options = self.options
        if stride > 1 and any(side.coordinates.scattered for side in (self.points, self.queries)):
            raise self.archive.error(
                "its points are scattered, so stride and max_points do not apply."
            )

        def sampled(side: Side, domain: Domain | None, trained: Sampling | None) -> Sampling:
            if trained and not side.coordinates.scattered:
                domain = trained.domain
            elif trained:
                side = replace(side, dimension=trained.dimension or len(trained.domain))
            elif options.reader_version == 1:
                dim = sum(axes.length(entry, "c") for entry in side.coordinates.entries)
                side = replace(side, dimension=dim)
            return side.sampling(domain, self.spacing, stride, options.equal_weights)

        points = queries = sampled(self.points, options.domain, like.points if like else None)
        if self.queries is not self.points:
            domain = options.out_domain or (None if self.keys.queries else points.domain)
            fits = domain and (
                options.out_domain or len(self.queries.shape) == len(self.points.shape)
            )
            queries = sampled(
                self.queries, domain if fits else None, like.queries if like else None
            )

        log.info("%s: %s; domain %s", self.archive.path, self.reading(), points.domain)
        pairs = partial(self.pairs_on, points, queries, stride)
        if like is not None:
            return pairs(cast(Stored, like.targets).dtype)
        if options.reader_version > 1 and needs_float64(exact := pairs(torch.float64)):
            return exact
        return pairs(torch.float32)

    def pairs_on(
        self, points: Sampling, queries: Sampling, stride: int, dtype: torch.dtype
    ) -> Pairs:
        *functions, targets = self.fields(stride, self.options.frames, dtype)
        self.require_frames(targets)
        inputs: list[Field] = [*functions, *self.parameters(dtype)]
        pairs = inputs, targets, points, queries, torch.arange(self.count)
        if not self.timed:
            return Pairs(*pairs)
        history, forcing = self.options.history, self.forcing(targets)
        return Trajectories(*pairs, history=history, forcing=forcing, lengths=self.kept_lengths())

    def kept_lengths(self) -> Tensor | None:
        """Each trajectory's number of frames in use, or None if each uses all."""
        first, (start, stop, _) = self.targets[0], self.options.frames
        if (self.lengths == axes.length(first, "t")).all():
            return None
        if min(start or 0, stop or 0) < 0:
            raise first.error(
                "differs in length between samples, so frames cannot count from the end."
            )
        kept = [len(range(count)[slice(*self.options.frames)]) for count in self.lengths.tolist()]
        if (least := min(kept)) <= self.options.history:
            raise first.error(
                f"has {least} frames left in {first.sample(kept.index(least))}, but needs "
                f"{self.options.history + 1}. Leave it out, or lower history or time_stride."
            )
        return torch.tensor(kept)

    def fields(self, stride: int, frames: Frames, dtype: torch.dtype) -> list[Stored]:
        """Each input function, and last the targets."""
        stored = partial(Stored, stride=stride, frames=frames, dtype=dtype)
        return [
            *(stored([e], scattered=self.points.coordinates.scattered) for e in self.inputs),
            stored(self.targets, scattered=self.queries.coordinates.scattered, timed=self.timed),
        ]

    def forcing(self, trajectories: Stored) -> Forcing | None:
        if not (entries := [*self.forcings, *filter(None, [self.durations])]):
            return None
        kept = range(axes.length(self.targets[0], "t"))[slice(*self.options.frames)]
        span = self.options.history * kept.step + self.forces_end
        return forcings.forcing_of(entries, trajectories, kept.start, span)

    @property
    def forces_end(self) -> bool:
        """A step may be driven by the forcing at its start or at its end, so it is given both."""
        frames = {axes.length(entry, "t") for entry in self.forcings}
        return frames == {axes.length(self.targets[0], "t")}

    def digests(self, pairs: Pairs, stride: int) -> Digests:
        """What tells copies and overlapping windows among the file's `pairs`."""
        given, targets = list(map(digests, pairs.inputs)), digests(pairs.targets)
        frames = [*given[: len(self.inputs)], targets]
        if (
            self.options.frames != EVERY_FRAME
        ):  # Windows may also overlap in frames that are skipped.
            frames = list(map(digests, self.fields(stride, EVERY_FRAME, torch.float64)))
        if isinstance(pairs, Trajectories):
            given += [targets[:, : pairs.history]]
            given += map(digests, pairs.forcing.fields if pairs.forcing else ())
            frames = frames[-1:]
        for side in pairs.points, pairs.queries:
            own = [
                field for field in (side.points, side.mask) if not isinstance(field, tuple | None)
            ]
            given += map(digests, own)

        def joined(parts: list[np.ndarray]) -> np.ndarray:
            return np.hstack([np.broadcast_to(p, (self.count, p.shape[1])) for p in parts])

        return Digests(combined(joined(given)), combined(targets), joined(frames))

    def sources(self) -> list[Path]:
        """This file, and the others that hold data of the arrays in use."""
        entries = self.entries(tuple(self.keys.specs()))
        own = [self.archive.path] if self.archive.path.is_file() else []
        return [*own, *(file for entry in entries for file in entry.array.files)]

    def roles(self) -> dict[str, list[str]]:
        """Each role that has arrays, with the functions' axes."""
        roles = vars(self.keys) | {
            role: [f"{entry.key}:{entry.axes}" for entry in entries]
            for role, entries in [
                ("inputs", self.inputs),
                ("trajectories" if self.timed else "targets", self.targets),
            ]
        }
        return {role: list(specs) for role, specs in roles.items() if specs}

    def layout(self) -> Document:
        """What a `FunctionPreparation` keeps of the arrays."""
        moving, frames = self.targets if self.timed else [], self.options.frames
        channels = {
            "trajectories": [axes.length(entry, "c") for entry in moving],
            "inputs": [Stored([entry], frames=frames).shape[1] for entry in self.inputs],
            "parameters": [rows.shape[1] for rows in self.parameters(torch.float64)],
            "forcings": [axes.length(entry, "c") for entry in self.forcings],
        }
        return {
            "keys": self.roles(),
            "channels": {role: counts for role, counts in channels.items() if counts},
            "unused": self.keys.unused(self.archive),
            "uneven_steps": self.durations is not None,
            "by_file": self.archive.path.is_dir(),
        }

    def grids(self, pairs: Pairs) -> list[Place]:
        """For the points and for the queries, what a grid was before the stride."""
        grids: list[Place] = []
        for side, sampling in (self.points, pairs.points), (self.queries, pairs.queries):
            if side.coordinates.scattered:
                grids.append({})
            else:
                whole = place_of(side.grid(sampling.domain, self.spacing, stride=1))
                grids.append({"shape": whole["shape"], "spacing": whole["spacing"]})
        return grids

    def reading(self) -> str:
        """Every role, in the words of the options that would give it."""
        roles = self.roles()
        if not self.keys.points:
            roles["spacing"] = [self.spacing or "not known"]
        return "; ".join(f"{role} {', '.join(specs)}" for role, specs in roles.items())

    def require_frames(self, targets: Stored) -> None:
        entries = self.targets if self.timed else [*self.targets, *self.inputs]
        counts = {targets.shape_of(entry)[1] for entry in entries}
        needed = self.options.history + 1 if self.timed else 1
        if self.timed and len(counts) > 1:
            raise self.targets[0].error(f"and the other trajectories have {sorted(counts)} frames.")
        if min(counts) < needed:
            raise self.targets[0].error(
                f"has {min(counts)} frames left, but needs {needed}. "
                "Lower history or time_stride, or widen frames."
            )

    def parameters(self, dtype: torch.dtype) -> list[Tensor]:
        entries = self.entries(self.keys.parameters)
        return [parameter_rows(entry, self.count, dtype) for entry in entries]

    def target_frames(self) -> int:
        """Several arrays lie side by side, so their channels are not in the order of time."""
        if self.timed or len(self.targets) > 1:
            return 1
        return Stored(self.targets, frames=self.options.frames).shape_of(self.targets[0])[1]

    @cached_property
    def times(self) -> Tensor | None:
        """The `frame_times` of the trajectories, if the file has them."""
        if not (self.timed and self.keys.times):
            return None
        entry, frames = self.archive[self.keys.times[0]], axes.length(self.targets[0], "t")
        times = frame_times(entry, self.count, self.lengths)
        # A file may also list the time at which the last frame ends.
        if times is None or times.shape[1] - frames not in (0, 1):
            raise entry.error(f"is not one list of the times of {frames} frames.")
        for at in (times.isfinite().sum(1) < self.lengths).nonzero()[:1, 0].tolist():
            raise entry.error(f"lacks the time of a frame in {entry.sample(at)}.")
        return times[:, :frames]

    def frame_interval(self) -> float | None:
        """The time between two frames of the file, if it says, and that is always the same."""
        if self.times is None or self.options.uneven_steps:
            return None
        return even_step(self.times[:, slice(*self.options.frames[:2])])

    @cached_property
    def durations(self) -> Entry | None:
        """The forcing that tells a model how long each step is, if the steps are uneven."""
        if self.times is None or self.frame_interval():
            return None
        return durations(self.archive[self.keys.times[0]], self.times, self.forces_end)


def parameter_rows(entry: Entry, count: int, dtype: torch.dtype) -> Tensor:
    values = torch.from_numpy(np.array(entry.read(), np.float64)).to(dtype)
    if values.numel() == 1 or (entry.array.is_vector and values.numel() == count):
        values = values.reshape(-1, 1)
    elif len(values) != count or len({m.shape for m in entry.array.members}) > 1:
        raise entry.error(f"is not one row of parameters for each of {count} samples.")
    if not values.isfinite().all():
        raise entry.error("has NaN or infinite parameters.")
    return values.flatten(1)


def may_locate(array: axes.Shape, shape: axes.Shape, count: int) -> bool:
    """Whether an array is shaped like an axis of a grid, a meshgrid, or a list of points."""
    layouts = [(size,) for size in shape] + [shape]
    for dim in (2, 3):
        layouts += [(*shape, dim), (dim, *shape), (count, *shape, dim)]
    return tuple(size for size in array if size > 1) in layouts


def open_pairs(
    archive: Archive, keys: Keys, options: Options, like: PairFile | None = None
) -> PairFile:
    """The file in its one sensible reading. That of a test file is the training file's, `like`."""
    many = None
    options = replace(options, uneven_steps=bool(like.durations)) if like else options
    if options.reader_version > 1 and (squeezed := archive.squeezed()):
        with suppress(DataError):
            many = PairFile(squeezed, keys, options)
    try:
        one = PairFile(archive, keys, options)
    except DataError:
        if many is None:
            raise
        return many
    if many is None or one.count > 1:
        return one
    if like:
        return many if _form(many) == _form(like) != _form(one) else one

    first = one.targets[0]
    at = len(first.axes) - len(many.targets[0].axes)
    is_named = ":" in (one.keys.trajectories or one.keys.targets)[0]
    if is_named or first.axes[at] == "t":
        return one
    if first.axes[at] == "c":
        return many if axes.length(first, "c") > axes.MOST_CHANNELS else one
    raise axes.ambiguous(first, [replace(first, axes="_" * at + many.targets[0].axes), first])


def _form(file: PairFile) -> list[tuple[int, int]]:
    """The channels and the dimension of each function."""
    return [(axes.length(e, "c"), len(axes.space(e))) for e in (*file.inputs, *file.targets)]
