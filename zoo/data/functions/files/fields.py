"""A file's arrays, indexed by sample like tensors [samples, channels, *points]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.files.archive import Entry
from zoo.data.functions.files.axes import space_axes
from zoo.data.functions.samples import Pairs, batches
from zoo.data.functions.trajectories import Trajectories


@dataclass(frozen=True)
class Stored:
    """Arrays side by side as channels. Only the slices that are asked for are read."""

    entries: Sequence[Entry]
    stride: int = 1
    frames: tuple[int | None, int | None, int] = (None, None, 1)
    """The slice to take of an axis t."""
    scattered: bool = False
    """Whether several axes of space are one list of points."""
    timed: bool = False
    """Whether time is an axis before the channels. Otherwise frames are channels too."""
    gain: float = 1.0
    dtype: torch.dtype = torch.float32

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shapes = [self.shape_of(entry) for entry in self.entries]
        samples, frames, _, *points = shapes[0]
        if self.timed:
            return samples, frames, sum(shape[2] for shape in shapes), *points
        return samples, sum(shape[1] * shape[2] for shape in shapes), *points

    def __getitem__(self, index: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """Some samples, or for `(samples[:, None], frames)` consecutive frames of each."""
        if isinstance(index, tuple):
            windows = zip(index[0][:, 0].tolist(), index[1].tolist(), strict=True)
            return torch.cat(
                [self.read(slice(i, i + 1), slice(t[0], t[-1] + 1)) for i, t in windows]
            )
        samples, order = np.unique(index.numpy(), return_inverse=True)
        runs = np.split(samples, np.flatnonzero(np.diff(samples) > 1) + 1)
        return torch.cat([self.read(slice(run[0], run[-1] + 1), slice(None)) for run in runs])[
            order
        ]

    def read(self, samples: slice, window: slice) -> Tensor:
        parts = [self.read_entry(entry, samples, window) for entry in self.entries]
        if self.timed:
            return torch.cat(parts, 2)
        return torch.cat([part.flatten(1, 2) for part in parts], 1)

    def ranges(self, entry: Entry) -> list[range]:
        cuts = {"t": slice(*self.frames), **dict.fromkeys("xyz", slice(None, None, self.stride))}
        sizes = zip(entry.axes, entry.array.shape, strict=True)
        return [range(size)[cuts.get(letter, slice(None))] for letter, size in sizes]

    def shape_of(self, entry: Entry) -> tuple[int, ...]:
        """[samples, frames, channels, *points]"""
        sizes = [len(kept) for kept in self.ranges(entry)]
        lead = [sizes[entry.axes.index(letter)] if letter in entry.axes else 1 for letter in "ntc"]
        points = [sizes[i] for i in space_axes(entry.axes)]
        return *lead, *([math.prod(points)] if self.scattered else points)

    def read_entry(self, entry: Entry, samples: slice, window: slice) -> Tensor:
        cuts, axes = {"n": samples, "t": window}, entry.axes
        kept = [r[cuts.get(a, slice(None))] for a, r in zip(axes, self.ranges(entry), strict=True)]
        values = entry.read(tuple(slice(r.start, r.stop, r.step) for r in kept))
        lead = [i for letter in "_ntc" for i, other in enumerate(axes) if other == letter]
        dtype = np.float64 if self.dtype == torch.float64 else np.float32
        with np.errstate(over="ignore"):  # What overflows is reported as infinite.
            values = np.array(values.transpose(lead + space_axes(axes)), dtype, order="C")
        count = len(kept[axes.index("n")]) if "n" in axes else 1
        return torch.from_numpy(values).view(count, -1, *self.shape_of(entry)[2:]).mul_(self.gain)


def in_memory(field: Stored) -> Tensor:
    whole = torch.empty(field.shape, dtype=field.dtype)
    # Large pieces, since a compressed chunk of a MATLAB file may span every sample.
    for samples in batches(torch.arange(field.shape[0]), field, numbers=2**25):
        whole[samples] = field[samples]
    return whole


def held(pairs: Pairs, limit: float) -> Pairs:
    """The pairs in memory if they fit within `limit` bytes, and as they are if not."""
    sides = (pairs.points, pairs.queries)
    parts = [part for side in sides for part in (side.points, side.weights, side.mask)]
    forcing = pairs.forcing if isinstance(pairs, Trajectories) else None
    parts += [*pairs.inputs, pairs.targets, *(forcing.fields if forcing else ())]
    stored = {id(field): field for field in parts if isinstance(field, Stored)}
    if sum(field.dtype.itemsize * math.prod(field.shape) for field in stored.values()) > limit:
        return pairs
    tensors = {key: in_memory(field) for key, field in stored.items()}

    def hold(part: Any) -> Any:
        return tensors.get(id(part), part)

    points, queries = (
        replace(side, points=hold(side.points), weights=hold(side.weights), mask=hold(side.mask))
        for side in sides
    )
    if forcing and isinstance(pairs, Trajectories):
        pairs = replace(pairs, forcing=replace(forcing, fields=list(map(hold, forcing.fields))))
    return replace(
        pairs,
        inputs=[hold(field) for field in pairs.inputs],
        targets=hold(pairs.targets),
        points=points,
        queries=points if pairs.queries is pairs.points else queries,
    )
