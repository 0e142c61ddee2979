"""The training loss and score of an epoch so far."""

from collections.abc import Callable

import torch
from torch import Tensor

Rows = tuple[Tensor, ...]
"""Tensors with a row for each sample of a batch."""

_HELD_BATCHES, _HELD_NUMBERS = 64, 2**20


class EpochTally:
    """It counts many batches at once, since each call of torch takes longer than its few numbers.

    Args:
        count: Enters the joined rows of some batches in the epoch's metric.
    """

    def __init__(self, count: Callable[..., None]) -> None:
        self.loss = self.weight = 0.0
        """The sums over the batches, as of the last `settle`."""
        self._count = count
        self._losses: list[tuple[Tensor, Tensor | int]] = []
        self._rows: list[Rows] = []
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._numbers = 0

    def add(self, loss: Tensor, weight: Tensor | int, rows: Rows | None) -> None:
        """Hold a batch's mean loss over that weight, and its rows, which must not change."""
        if rows is not None:
            if (layout := [(row.dtype, row.shape[1:]) for row in rows]) != self._layout:
                self.settle()  # as when mixup turns some batches' labels into probabilities
            self._rows.append(rows)
            self._layout, self._numbers = layout, self._numbers + rows[0].numel()
        self._losses.append((loss.detach().clone(), weight))  # a subclass may add to it in place
        if len(self._losses) >= _HELD_BATCHES or self._numbers >= _HELD_NUMBERS:
            self.settle()

    def settle(self) -> None:
        """Count what is held."""
        if self._rows:
            self._count(*map(torch.cat, zip(*self._rows, strict=True)))
        for loss, weight in self._losses:  # one by one, so that a resumed run rounds alike
            self.loss += float(loss) * float(weight)
            self.weight += float(weight)
        self._losses, self._rows, self._numbers = [], [], 0
