"""Parts of a scan that is too large to take whole."""

from typing import Literal

import numpy as np

from zoo.data.base import DataError

Cut = Literal["compact", "sample"]


def require_cuts(**cuts: str) -> None:
    for name, value in cuts.items():
        if value not in ("compact", "sample"):
            raise DataError(f"{name} must be 'compact' or 'sample', not {value!r}")


def cut(
    pos: np.ndarray, count: int | None, how: Cut, centre: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Rising indices of at most `count` points: the nearest to `centre` in plan, or a sample."""
    if count is None or len(pos) <= count:
        return np.arange(len(pos))
    if how == "sample":
        return np.sort(rng.permutation(len(pos))[:count])  # a lower count gives a subset
    distance = (pos[:, 0] - centre[0]) ** 2 + (pos[:, 1] - centre[1]) ** 2
    return np.sort(np.argpartition(distance, count)[:count])


def pick_centre(labels: np.ndarray, balance: float, rng: np.random.Generator) -> int:
    """A labelled point, if there is one. With probability `balance`, every class is as likely."""
    candidates = labels >= 0
    if not candidates.any():
        return int(rng.integers(len(labels)))
    if rng.random() < balance:
        candidates = labels == rng.choice(np.flatnonzero(np.bincount(labels[candidates])))
    return int(rng.choice(np.flatnonzero(candidates)))


def tile(pos: np.ndarray, limit: int) -> list[np.ndarray]:
    """Indices of the fewest equal boxes of at most `limit` points. Each point is in exactly one."""
    coordinates = np.ascontiguousarray(pos.T)  # NumPy reduces long rows much faster than columns

    def split(members: np.ndarray, parts: int) -> list[np.ndarray]:
        if parts == 1:
            return [np.sort(members)]
        axes, half = coordinates.take(members, axis=1), parts // 2
        middle = len(members) * half // parts
        order = members[np.argpartition(axes[np.ptp(axes, axis=1).argmax()], middle)]
        return split(order[:middle], half) + split(order[middle:], parts - half)

    return split(np.arange(len(pos)), -(-len(pos) // limit))
