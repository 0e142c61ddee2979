"""Refuse NaN and the like before training, and warn of what is likely a slip."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.files.archive import Entry
from zoo.data.functions.files.coordinates import Side
from zoo.data.functions.files.reading import PairFile
from zoo.data.functions.preparation import unplaced_grid
from zoo.data.functions.samples import Pairs, Sampling, batches, rows
from zoo.data.functions.trajectories import Forcing, Trajectories, until
from zoo.errors import DataError


def lacks_targets(pairs: Pairs) -> Tensor:
    """For each sample, whether its targets are NaN at all of its points."""

    def is_bare(samples: Tensor) -> Tensor:
        is_known = (~pairs.targets[samples].isnan()).flatten(1, -len(shape) - 1).float()
        return ~pairs.queries.nodes(samples).restrict(is_known).flatten(1).any(1)

    shape = pairs.queries.weights.shape[2:]
    return torch.cat(list(map(is_bare, batches(pairs.samples, pairs.targets))))


def require_finite(
    file: PairFile, pairs: Pairs, samples: Tensor, with_targets: bool = True
) -> None:
    """Check the samples in use in one streaming pass. What is masked may be anything."""
    sides = [(file.points, pairs.points), (file.queries, pairs.queries)]
    for batch in filter(len, batches(samples.sort().values, *pairs.inputs, pairs.targets)):
        for side, sampling in sides[: 1 if file.queries is file.points else 2]:
            require_weights(side, sampling, batch, file.targets)
        nodes, queries = pairs.points.nodes(batch), pairs.queries.nodes(batch)
        for entry, field in zip(file.inputs, pairs.inputs, strict=False):
            require_values(nodes.restrict(rows(field, batch)), batch, [entry])
        lengths = pairs.lengths if isinstance(pairs, Trajectories) else None
        if with_targets:
            targets = pairs.targets[batch]
            targets = targets if lengths is None else until(lengths[batch], targets)
            targets = targets.flatten(1, 2 if file.timed else 1)
            require_values(queries.restrict(targets), batch, file.targets)
        if isinstance(pairs, Trajectories) and pairs.forcing:
            ends = None if lengths is None else lengths[batch] - pairs.history
            require_forcing(pairs.forcing, pairs.steps, pairs.points, batch, file.forcings, ends)


def require_forcing(
    forcing: Forcing,
    steps: int,
    points: Sampling,
    samples: Tensor,
    entries: Sequence[Entry],
    ends: Tensor | None,
) -> None:
    """`ends` are the steps of each of the samples, if they differ."""
    values = forcing.at(samples, torch.zeros_like(samples), steps, points.nodes(samples))
    require_values(values if ends is None else until(ends, values), samples, entries)


def require_weights(
    side: Side, sampling: Sampling, samples: Tensor, functions: Sequence[Entry]
) -> None:
    if side.mask and sampling.mask is not None:
        mask = rows(sampling.mask, samples)
        require((mask == 0) | (mask == 1), samples, [side.mask], "is not all 0 or 1")
    weights = sampling.nodes(samples).weights
    named = [entry for entry in (side.weights, side.mask) if entry] or functions
    fine = weights.isfinite() & (weights >= 0)
    require(fine, samples, named, "has a negative, NaN or infinite weight")
    require(weights.flatten(1).any(1, keepdim=True), samples, named, "leaves no point")


def require_values(values: Tensor, samples: Tensor, entries: Sequence[Entry]) -> None:
    fault = "has NaN, a missing value, or one too large for float32,"
    mend = " Fill it in, or leave the point out with mask."
    require(values.float().isfinite(), samples, entries, fault, mend)


def require(
    fine: Tensor, samples: Tensor, entries: Sequence[Entry], fault: str, mend: str = ""
) -> None:
    if not fine.all():
        sample = int(samples[(~fine).flatten(1).any(1).nonzero()[0]])
        names = " or ".join(map(str, entries))
        raise DataError(f"{entries[0].path}: {names} {fault} in {entries[0].sample(sample)}.{mend}")


def require_same_placing(train: PairFile, test: PairFile) -> None:
    """An even grid is assumed for a file without coordinates, and may not be the other's."""
    for role in ("points", "queries"):
        lacking, other = sorted((train, test), key=lambda file: bool(getattr(file.keys, role)))
        keys = getattr(other.keys, role)
        if keys and not (getattr(lacking.keys, role) or lacking.spacing):
            raise lacking.archive.error(
                f"it has no {role}, but {other.archive.path} has them as {', '.join(keys)}. "
                "Save them in both, or pass --data.spacing for an even grid."
            )
    for role in train.unplaced() | test.unplaced():
        ours, theirs = (getattr(file, role).shape for file in (train, test))
        if ours != theirs and len(ours) == len(theirs):
            mend = "Save the coordinates in both files, or pass --data.spacing"
            raise DataError(
                f"{test.archive.path} has a grid of {'x'.join(map(str, theirs))} points, but "
                + unplaced_grid(ours, mend)
            )


def warn_of_unused_parameters(file: PairFile) -> None:
    """They may be the samples' numbers, or they may be what the targets depend on."""
    archive, used = file.archive, file.keys.specs()
    attributes = [
        key for key, array in archive.attributes.items() if array.members and key not in used
    ]
    for entry in file.entries(
        () if file.keys.parameters else (*file.keys.unused(archive), *attributes)
    ):
        if entry.array.is_vector and math.prod(entry.array.shape) == file.count:
            if entry.key in attributes and len(np.unique(entry.read())) == 1:
                continue
            warnings.warn(
                f"{file.archive.path}: {entry} has a number for each sample, and is not used. "
                "If the targets depend on it, name it in parameters.",
                stacklevel=1,
            )
