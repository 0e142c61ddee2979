"""The attributes that a user chooses as features, and their scale."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from zoo.data.points.placing import Axis, to_z_up
from zoo.data.points.readers.contents import Contents
from zoo.data.statistics import column_statistics
from zoo.errors import DataError

_NORMALS = (
    ("nx", "ny", "nz"),
    ("normal_x", "normal_y", "normal_z"),
    ("normal[0]", "normal[1]", "normal[2]"),
)


def attribute(path: Path, contents: Contents, name: str) -> np.ndarray:
    """Numbers by their name, in any letter case."""
    known = {key.lower(): values for key, values in contents.attributes.items()}
    known |= dict(zip("xyz", contents.pos.T, strict=True))
    if name.lower() not in known:
        names = ", ".join([*"xyz", *contents.attributes])
        raise DataError(f"{path} has no field {name!r}. It has: {names}.")
    values = known[name.lower()]
    if values.dtype.kind not in "fiub":
        raise DataError(f"{path}: the field {name!r} holds text, where numbers are needed")
    return values


def select(path: Path, contents: Contents, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """float64 [points, features], and a name for each column."""
    blocks, columns = [np.empty((len(contents.pos), 0))], []
    for name in names:
        block = attribute(path, contents, name).reshape(len(contents.pos), -1)
        if bad := (~np.isfinite(block)).any(axis=1).sum():
            raise DataError(
                f"{path}: the feature {name!r} is NaN or infinite at {bad} points. "
                "Fill them in, or leave the feature out."
            )
        blocks.append(block)
        columns += (
            [name] if block.shape[1] == 1 else [f"{name}[{i}]" for i in range(block.shape[1])]
        )
    return np.hstack(blocks), columns


def upright(
    path: Path, contents: Contents, names: Sequence[str], up: Axis
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The positions in float64, then what `select` gives. Positions and normals have z up."""
    x, columns = select(path, contents, names)
    if normals := normal_columns(columns):
        x[:, normals] = to_z_up(x[:, normals], up)
    return to_z_up(contents.pos.astype(np.float64), up), x, columns


def standardised(
    x: np.ndarray, mean: np.ndarray | Sequence[float], std: np.ndarray | Sequence[float]
) -> np.ndarray:
    """A feature that was constant in training, and so has the deviation 0, becomes 0."""
    return (x - np.asarray(mean)) / np.where(np.asarray(std), std, np.inf)


def require_names(features: Sequence[str]) -> tuple[str, ...]:
    if isinstance(features, str):
        raise DataError(f"features must be a list of names, such as [{features!r}]")
    return tuple(features)


def normal_columns(columns: Sequence[str]) -> list[int] | None:
    """Where a surface normal is among the features. It turns with the cloud and is not scaled."""
    lower = [column.lower() for column in columns]
    for names in _NORMALS:
        if set(names) <= set(lower):
            return [lower.index(name) for name in names]
    return None


def statistics(
    blocks: Iterable[np.ndarray], normals: list[int] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Mean and deviation of each column over all blocks, pooled so that no digits cancel.

    The deviation is 0 for a column that is constant, or that varies only by rounding.
    """
    summaries = ((len(x), x.mean(0), x.var(0), x.min(0), x.max(0)) for x in blocks)
    counts, means, variances, lows, highs = zip(*summaries, strict=True)
    shares = np.array(counts) / sum(counts)
    mean = shares @ np.array(means)
    std = np.sqrt(shares @ (np.array(variances) + (np.array(means) - mean) ** 2))
    if len(std):
        std[column_statistics(torch.from_numpy(np.array(lows + highs)))[1].numpy() == 0] = 0
    if normals:
        mean[normals], std[normals] = 0, 1
    return mean, std
