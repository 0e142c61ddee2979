"""Choosing whole scans for a held-out set, where each scan has many classes."""

import numpy as np


def covering(
    order: np.ndarray, held: int, most: int, groups: np.ndarray, has: np.ndarray
) -> np.ndarray:
    """About `held` of the shuffled scans, and up to `most` where that gives them every class.

    Scans of one group go together, and the rest keep each of their classes. `groups` is `[scans]`,
    and `has` is boolean `[scans, classes]`.
    """
    _, first, group = np.unique(groups[order], return_index=True, return_inverse=True)
    sizes, classes = np.bincount(group), np.zeros((len(first), has.shape[1]), bool)
    np.logical_or.at(classes, group, has[order])
    queue, left = np.lexsort((first, sizes > held)), classes.sum(0)
    taken, count = np.zeros(len(first), bool), 0

    def take(candidate: int, limit: int) -> bool:
        nonlocal count
        is_needed = (left[classes[candidate]] == 1).any()
        if taken[candidate] or is_needed or count + sizes[candidate] > limit:
            return False
        taken[candidate], count = True, count + sizes[candidate]
        left[classes[candidate]] -= 1
        return True

    for rarest in np.argsort(left, kind="stable"):
        if not classes[taken, rarest].any():
            any(take(candidate, most) for candidate in queue[classes[queue, rarest]])
    for candidate in queue:
        take(candidate, held)
    return order[taken[group]]


def least_missed(order: np.ndarray, groups: np.ndarray, has: np.ndarray) -> np.ndarray:
    """The group that takes the fewest classes from the rest, and of those the smallest."""

    def cost(members: np.ndarray) -> tuple[int, int]:
        return -has[order[~members]].any(0).sum(), members.sum()

    every = [groups[order] == group for group in dict.fromkeys(groups[order])]
    return order[min(every, key=cost)] if len(every) > 1 else order[:0]
