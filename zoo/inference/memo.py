"""A kernel's work on some samples, which the fits on subsets of them do not do again."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.features.journal import Journal, Tensors
from zoo.kernels.gram.store.store import Pairs
from zoo.kernels.kernel import Kernels, Kind
from zoo.runtime.hashing import tensor_bytes, tensor_digest
from zoo.runtime.memory import free_bytes

_SHARE_OF_MEMORY = 0.25

_Places = dict[bytes, int]


class Memo:
    """Holds features and Gram matrices in memory, and finds a sample in them by its content.

    It serves one kernel, whose outputs have no positions, with one choice of kinds and rank.

    Args:
        folder: Keeps the map of the features, so that a later process finds the same features.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rows: dict[bytes, dict[Kind, Tensor]] = {}
        self._room = _SHARE_OF_MEMORY * free_bytes(torch.device("cpu"))
        self._matrices: list[tuple[_Places, _Places, Kernels]] = []

    def kept(self, name: str, compute: Callable[[], Tensors], device: torch.device) -> Tensors:
        """Return what the first fit has computed under this name."""
        return Journal(self.folder, device).kept(name, compute, always=True)

    def features(
        self, x: Inputs, compute: Callable[[Inputs], dict[Kind, Tensor]]
    ) -> dict[Kind, Tensor]:
        """Return `compute(x)`, which is called only if one of the samples is new."""
        keys = _keys(x)
        if all(key in self._rows for key in keys):
            rows, device = [self._rows[key] for key in keys], batches.values_of(x).device
            return {kind: torch.stack([row[kind] for row in rows]).to(device) for kind in rows[0]}
        found = compute(x)
        self._room -= sum(z.nbytes for z in found.values())
        if self._room > 0:
            held = {kind: z.to("cpu", copy=True) for kind, z in found.items()}
            for at, key in enumerate(keys):
                self._rows[key] = {kind: z[at] for kind, z in held.items()}
        return found

    def matrices(self, pairs: Pairs, compute: Callable[[Pairs], list[Kernels]]) -> list[Kernels]:
        """Return `compute(pairs)`, less the work on each matrix that lies within an earlier one."""
        keys = [(own := _keys(x1), own if x2 is None else _keys(x2)) for x1, x2 in pairs]
        found = [self._within(*sides) for sides in keys]
        missing = [at for at, grams in enumerate(found) if grams is None]
        computed = compute([pairs[at] for at in missing]) if missing else []
        for at, grams in zip(missing, computed, strict=True):
            rows, columns = ({key: place for place, key in enumerate(side)} for side in keys[at])
            self._matrices.append((rows, columns, grams))
            found[at] = grams
        return [grams for grams in found if grams is not None]

    def _within(self, rows: list[bytes], columns: list[bytes]) -> Kernels | None:
        for row_of, column_of, grams in self._matrices:
            if all(map(row_of.__contains__, rows)) and all(map(column_of.__contains__, columns)):
                picks = [row_of[key] for key in rows], [column_of[key] for key in columns]
                return Kernels(*(_picked(gram, *picks) for gram in grams))
        return None


def sample_contents(x: Inputs) -> Iterable[bytes | memoryview]:
    """Return some bytes for each sample, which are equal for equal samples."""
    if not isinstance(x, Tensor):
        return (tensor_digest(batches.tensors_of(one)) for one in batches.split(x, 1))
    whole = tensor_bytes(x + 0)  # which turns -0 into 0
    size = len(whole) // len(x)
    return (whole[at : at + size] for at in range(0, len(whole), size))


def _keys(x: Inputs) -> list[bytes]:
    return [hashlib.sha256(content).digest() for content in sample_contents(x)]


def _picked(gram: Tensor, rows: list[int], columns: list[int]) -> Tensor:
    """A stored matrix takes two lists for all their pairs, and a tensor for single entries."""
    if not isinstance(gram, Tensor):
        return gram[rows, columns]
    return gram[torch.tensor(rows)[:, None], torch.tensor(columns)]
