"""Arrays that are read in slices. They hold no open file, so they are safe in loader workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from zoo.data.pickles import Record
from zoo.errors import DataError

Index = tuple[slice, ...]
_Leaf = np.ndarray | int | float | str


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    read: Callable[[Index], np.ndarray]
    """Takes a slice for each axis, or () for the whole."""
    members: Sequence["Array"] = ()
    """If each sample is an array of its own, these. Smaller ones are read padded with zeros."""
    files: Sequence[Path] = ()
    """The other files that hold its data, such as a virtual array's sources."""
    is_alias: bool = False
    """Whether it is a second name of another array of the file."""
    fault: str = ""
    """For a link that leads nowhere, what to tell the user. It may stand for a group."""
    is_attribute: bool = False
    """Whether it is an attribute in HDF5. It takes a role only if it is named."""
    is_text: bool = False
    """Whether it holds strings, which can only be classes."""

    @classmethod
    def refused(cls, message: str, shape: tuple[int, ...] = (), **fields: Any) -> "Array":
        """One that raises an error if it is read, and so does not matter unless it is used."""
        return cls(shape, partial(_refuse, message), **fields)

    def squeezed(self) -> "Array":
        """Without its leading axes of length 1."""
        if len(self.shape) < 2 or self.shape[0] > 1:
            return self
        if self.members:
            return self.members[0].squeezed()
        return replace(self, shape=self.shape[1:], read=partial(read_first, self)).squeezed()

    @property
    def is_vector(self) -> bool:
        """MATLAB's rows and columns count too."""
        return sum(length > 1 for length in self.shape) <= 1

    @property
    def holds_vectors(self) -> bool:
        """Whether it is a vector, or each sample's own array is."""
        return all(array.is_vector for array in self.members or [self])


class Deferred:
    """Arrays that are loaded at first use, and again in a spawned worker instead of being sent."""

    def __init__(self, load: Callable[[], object]) -> None:
        self.load = load

    def __reduce__(self) -> tuple:
        return type(self), (self.load,)

    @cached_property
    def leaves(self) -> dict[str, np.ndarray]:
        return dict(leaves(self.load()))

    def read(self, key: str, index: Index) -> np.ndarray:
        return native(self.leaves[key][index])

    def array(self, key: str, shape: tuple[int, ...], is_text: bool = False) -> Array:
        return Array(shape, partial(self.read, key), is_text=is_text)

    def arrays(self) -> dict[str, Array]:
        return {
            key: self.array(key, leaf.shape, leaf.dtype.kind in "US")
            for key, leaf in self.leaves.items()
        }


class Mapped(Deferred):
    """Arrays in a memory map. Each holds a file open, so only the latest are kept."""

    @property
    def leaves(self) -> dict[str, np.ndarray]:
        return _recently_mapped(self)


@lru_cache(maxsize=64)
def _recently_mapped(content: Mapped) -> dict[str, np.ndarray]:
    return dict(leaves(content.load()))


def _refuse(message: str, index: Index) -> np.ndarray:
    raise DataError(message)


def native(values: ArrayLike) -> np.ndarray:
    """The values in this machine's byte order, which is the only one that torch takes."""
    values = np.asarray(values)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def leaves(tree: Any, *path: str) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of numbers or text in nested containers, under keys such as "meshes/3/nodes"."""
    if isinstance(tree, Record):
        tree = tree.rebuilt()
    if isinstance(tree, torch.Tensor):
        tree = (tree.float() if tree.dtype == torch.bfloat16 else tree).numpy(force=True)
    if np.ma.is_masked(tree) and tree.dtype.kind in "biuf":
        tree = tree.astype(float).filled(np.nan)
    if isinstance(tree, np.ndarray) and tree.dtype.names and tree.size == 1:  # A MATLAB struct.
        tree = dict(zip(tree.dtype.names, tree.item(), strict=True))
    if isinstance(tree, np.ndarray) and tree.dtype.hasobject:  # MATLAB cells.
        tree = list(tree.ravel())
    if isinstance(tree, list | tuple):
        numbers = all(isinstance(item, int | float) for item in tree)
        words = None if numbers else _words(tree)
        tree = np.array(words or tree) if numbers or words else dict(enumerate(tree))
    if isinstance(tree, dict):
        for name, branch in tree.items():
            yield from leaves(branch, *path, str(name))
    elif isinstance(tree, _Leaf) and np.asarray(tree).dtype.kind in "biufcUS":
        yield "/".join(path) or "data", np.asarray(tree)


def _words(items: Sequence[object]) -> list[str]:
    """The items if all are strings, or missing as in pandas. MATLAB wraps each in an array."""
    words = []
    for item in items:
        word = item.rebuilt() if isinstance(item, Record) else item
        if isinstance(word, np.ndarray) and word.dtype.kind == "U" and word.size <= 1:
            word = "".join(word.ravel())
        is_missing = word is None or (isinstance(word, float) and np.isnan(word))
        if not (is_missing or isinstance(word, str)):
            return []
        words.append(word if isinstance(word, str) else "")
    return words if any(words) else []


def read_first(array: Array, index: Index) -> np.ndarray:
    return array.read(index and (slice(0, 1), *index))[0]


def stack(members: Sequence[Array]) -> Array:
    largest = tuple(map(max, zip(*(member.shape for member in members), strict=True)))
    files = [file for member in members for file in member.files]
    read = partial(read_stack, members, largest)
    is_text = all(member.is_text for member in members)
    return Array((len(members), *largest), read, members, files, is_text=is_text)


def read_stack(members: Sequence[Array], largest: tuple[int, ...], index: Index) -> np.ndarray:
    chosen, *within = index or [slice(None)] * (1 + len(largest))
    shape = [len(range(length)[part]) for length, part in zip(largest, within, strict=True)]
    parts = [member.read(tuple(within)) for member in members[chosen]]
    padded = np.zeros((len(parts), *shape), np.result_type(*{part.dtype for part in parts}))
    for row, part in enumerate(parts):
        corner: Index = tuple(map(slice, part.shape))
        padded[row, ...][corner] = part
    return padded
