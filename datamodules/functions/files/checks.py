"""Refuse NaN and the like before training, and warn of what is likely a slip."""

import math
import warnings
from collections.abc import Sequence

from torch import Tensor

from datamodules.base import DataError
from datamodules.functions.files.archive import Entry
from datamodules.functions.files.coordinates import Side
from datamodules.functions.files.reading import PairFile
from datamodules.functions.samples import Pairs, Sampling, batches, rows


def require_finite(file: PairFile, pairs: Pairs, samples: Tensor) -> None:
    """Check the samples in use in one streaming pass. What is masked may be anything."""
    sides = [(file.points, pairs.points), (file.queries, pairs.queries)]
    for batch in batches(samples.sort().values, *pairs.inputs, pairs.targets):
        for side, sampling in sides[: 1 if file.queries is file.points else 2]:
            require_weights(side, sampling, batch, file.targets)
        nodes, queries = pairs.points.nodes(batch), pairs.queries.nodes(batch)
        for entry, field in zip(file.inputs, pairs.inputs, strict=False):
            require_values(nodes.restrict(rows(field, batch)), batch, [entry])
        targets = pairs.targets[batch].flatten(1, 2 if file.timed else 1)
        require_values(queries.restrict(targets), batch, file.targets)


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
    fault = "has NaN, or a value too large for float32,"
    mend = " Fill it in, or leave the point out with mask."
    require(values.isfinite(), samples, entries, fault, mend)


def require(
    fine: Tensor, samples: Tensor, entries: Sequence[Entry], fault: str, mend: str = ""
) -> None:
    if not fine.all():
        sample = int(samples[(~fine).flatten(1).any(1).nonzero()[0]])
        names = " or ".join(map(str, entries))
        raise DataError(f"{entries[0].path}: {names} {fault} in sample {sample}.{mend}")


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


def warn_of_slips(file: PairFile, pairs: Pairs) -> None:
    """Either would leave a model that trains badly, for no cause that it could show."""
    path = file.archive.path
    for entry in file.entries(() if file.keys.parameters else (*file.keys.unused(file.archive),)):
        if entry.array.is_vector and math.prod(entry.array.shape) == file.count:
            warnings.warn(
                f"{path}: {entry} has a number for each sample, and is not used. "
                "If the targets depend on it, name it in parameters.",
                stacklevel=1,
            )
    if file.points.weights:
        total = float(pairs.points.nodes(pairs.samples[:1]).weights.sum())
        volume = math.prod(high - low for low, high in pairs.points.domain)
        if not 0.01 < total / volume < 10:
            warnings.warn(
                f"{path}: {file.points.weights} sums to {total:.3g} on a domain of size "
                f"{volume:.3g}. A model integrates with them: scale them to about that size.",
                stacklevel=1,
            )
