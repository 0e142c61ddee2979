"""Clouds of one size, held as tensors and served a batch at a time, with no call for each cloud.

A *stack* is a dict of a cloud's attributes, each with one more axis in front, for the clouds:
`pos` is [clouds, points, dim]. A value may also be such a dict, or text that all clouds share.
A model's transform takes a whole stack if it has a method `stacked`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data.points.clouds import room_to_keep
from zoo.internals.pyg import with_join_record
from zoo.internals.pytree import tree_leaves, tree_map, tree_map_only

if TYPE_CHECKING:
    from torch_geometric.data import Data

Stack = dict[str, Any]


class StackedClouds(Dataset):
    """A batch is the stack `fetch(rows)`, passed through `steps`.

    With `keep`, finished clouds are not made again, if there is room for all of them.
    """

    def __init__(
        self,
        count: int,
        fetch: Callable[[Tensor], Stack],
        steps: Iterable[Callable[[Stack], Stack] | None] = (),
        keep: bool = False,
    ) -> None:
        self.rows, self.fetch, self.keep = torch.arange(count), fetch, keep
        self.steps = [step for step in steps if step is not None]
        self.kept: Stack = {}
        self.is_kept = torch.zeros(count, dtype=torch.bool)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker keeps its own clouds. The tensors that it is sent are shared by all."""
        vars(self).update(state, kept={}, is_kept=torch.zeros_like(state["is_kept"]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Data:
        from torch_geometric.data import Data

        return Data(**tree_map_only(Tensor, lambda part: part[0], self.stack([index])))

    def __getitems__(self, indices: Sequence[int]) -> Data:
        return _joined(self.stack(indices))

    @torch.inference_mode(False)  # what is kept during validation is added to in training
    def stack(self, indices: Sequence[int]) -> Stack:
        rows = self.rows[list(indices)]
        if self.keep and self.is_kept[rows].all():
            return take(self.kept, rows)
        stack = self.fetch(rows)
        for step in self.steps:
            stack = step(stack)
        if self.keep:
            self._store(stack, rows)
        return stack

    def _store(self, stack: Stack, rows: Tensor) -> None:
        if not self.kept:
            if len(self) * sum(part[0].nbytes for part in _tensors(stack)) > room_to_keep():
                self.keep = False
                return
            self.kept = tree_map_only(Tensor, lambda t: t.new_empty(len(self), *t.shape[1:]), stack)
        for kept, part in zip(_tensors(self.kept), _tensors(stack), strict=True):
            kept[rows] = part
        self.is_kept[rows] = True


def take(stack: Stack, rows: Tensor) -> Stack:
    return tree_map_only(Tensor, lambda part: part.index_select(0, rows), stack)


def takes_stacks(transform: Callable | None) -> bool:
    return transform is None or hasattr(transform, "stacked")


def for_stacks(transform: Any) -> Callable[[Stack], Stack] | None:
    return None if transform is None else transform.stacked


def _tensors(stack: Stack) -> list[Tensor]:
    return [part for part in tree_leaves(stack) if isinstance(part, Tensor)]


def _joined(stack: Stack) -> Data:
    """What `Batch.from_data_list` makes of the stack's clouds."""
    from torch_geometric.data import Batch

    clouds, points = stack["pos"].shape[:2]
    starts = cache(lambda size: torch.arange(clouds + 1) * size)
    zeros = torch.zeros(clouds, dtype=torch.long)

    def each(of_tensor: Callable[[Tensor], object], of_text: Callable[[str], object]) -> Stack:
        return tree_map(lambda v: of_text(v) if isinstance(v, str) else of_tensor(v), stack)

    batch = Batch(
        **each(lambda part: part.flatten(0, 1), lambda text: [text] * clouds),
        batch=torch.arange(clouds).repeat_interleave(points),
        ptr=starts(points),
    )
    slices = each(lambda part: starts(part.shape[1]), lambda _: starts(1))
    return with_join_record(batch, clouds, slices, each(lambda _: zeros, lambda _: None))
