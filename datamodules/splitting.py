"""Splits that keep copies of a sample on one side, and each class in its share.

`groups` and `classes` hold a whole number for each sample. Samples of one group are never parted.
"""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Split = Literal["stratified", "random"]
Ids = Tensor | np.ndarray | None

MAX_LEVELS = 20
"""A floating-point column with more distinct values than this is a measurement."""
MIN_CHANCE = 0.25
"""A repeat is put down to chance if at least so many equal rows are expected by chance."""


def set_aside(
    order: Tensor, held: int, groups: Ids = None, classes: Ids = None
) -> tuple[Tensor, Tensor]:
    """Split shuffled samples into the rest and about `held` others, each in the given order.

    Whole groups are taken: one of each class, and then in proportion to the classes. The last
    group of a class is never taken. Without copies and classes, these are the first `held`.
    """
    samples = order.numpy()
    keys = samples if groups is None else np.asarray(groups)[samples]
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    # A group stands where its lowest sample does. Its earliest would favour the large groups.
    by_number = np.argsort(samples)
    places = by_number[np.unique(group[by_number], return_index=True)[1]]
    queue = np.lexsort((places, sizes > held))
    labels = np.zeros(len(sizes), int) if classes is None else np.asarray(classes)[samples[places]]

    turns, is_last = _turns(labels[queue], sizes[queue])
    queue = queue[~is_last][np.argsort(turns[~is_last], kind="stable")]
    taken = np.zeros(len(sizes), bool)
    if held > 0:
        fitting = queue[sizes[queue] <= held]
        midpoints = sizes[fitting].cumsum() - sizes[fitting] / 2
        taken[fitting[midpoints < held] if len(fitting) else queue[:1]] = True
    aside = torch.from_numpy(taken[group])
    return order[~aside], order[aside]


def stratified(order: Tensor, classes: Ids) -> Tensor:
    """Reorder samples so that every prefix has each class, and has it in about its share."""
    if classes is None:
        return order
    turns, _ = _turns(np.asarray(classes)[order.numpy()], np.ones(len(order), int))
    return order[torch.from_numpy(np.argsort(turns, kind="stable"))]


def _turns(labels: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """When each group is due, and whether it is the last of its class.

    A group is due at the share of its class that lies before its middle (Sainte-Laguë's method),
    and the first of a class is due at once.
    """
    _, label = np.unique(labels, return_inverse=True)
    by_class = np.argsort(label, kind="stable")
    totals = np.bincount(label, sizes)
    before = np.empty(len(label))
    before[by_class] = sizes[by_class].cumsum() - sizes[by_class]
    before -= (totals.cumsum() - totals)[label]
    turns = np.where(before == 0, 0, (before + sizes / 2) / totals[label])
    return turns, before + sizes == totals[label]


def equal_rows(values: Any) -> Tensor:
    """For each sample of `[n, ...]` numbers, or of n digests, the first sample that equals it."""
    rows = np.asarray(values)
    if rows.dtype.kind == "f":
        rows = rows + 0  # -0.0 becomes 0.0
    rows = np.ascontiguousarray(rows).reshape(len(rows), -1)
    keys = rows.view(f"V{rows[0].nbytes}")[:, 0]
    order = np.argsort(keys, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.searchsorted(keys, keys[order], sorter=order)
    return torch.from_numpy(order[ranks])


def find_copies(x: Any, y: Any = None) -> Tensor:
    """For each sample, the first of its copies: those with the same input, whatever their target.

    Where inputs are few, as with categories or short runs of tokens, independent samples repeat
    them too. Such repeats are the distribution, and a test set must share them with training.
    They are copies only if they also share a target that is measured too finely to recur.
    """
    rows, own = np.asarray(x).reshape(len(x), -1), np.arange(len(x))
    first = equal_rows(rows).numpy()
    repeated = np.unique(first[first != own])
    natural = np.isin(first, _repeated_by_chance(rows, own[first == own], repeated))
    groups = np.where(natural, own, first)
    if y is not None and natural.any():
        target = equal_rows(y).numpy()
        pair = equal_rows(np.stack([first, target], axis=1)).numpy()
        # A target that is a function of the input recurs with it, and so tells nothing.
        if (pair == target).all() and (pair == own).sum() > max((first == own).sum(), MAX_LEVELS):
            groups = np.where(natural, pair, first)
    return torch.from_numpy(groups)


def _repeated_by_chance(rows: np.ndarray, distinct: np.ndarray, repeated: np.ndarray) -> np.ndarray:
    """Those of the `repeated` rows that independent draws of each column would give too.

    Among D distinct rows, D prod_j f_j are expected to equal a given one, where f_j is the share
    of them that have its value in column j. A column's majority value counts as f_j = 1, so that
    one-hot columns weigh as their label does. Any other value of a measurement counts as 0.
    """
    expected = np.full(len(repeated), float(len(distinct)))
    for column in rows.T:
        if not len(repeated):
            break
        levels, counts = np.unique(column[distinct], return_counts=True)
        shares = counts[np.searchsorted(levels, column[repeated])] / len(distinct)
        is_measured = rows.dtype.kind == "f" and len(levels) > MAX_LEVELS
        expected *= np.where(shares >= 0.5, 1, 0 if is_measured else shares)
        likely = expected >= MIN_CHANCE
        repeated, expected = repeated[likely], expected[likely]
    return repeated
