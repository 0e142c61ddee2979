"""A large cloud, cut into compact tiles."""

import numpy as np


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
