"""Predicted functions with their coordinates, and their files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.samples import Sampling
from zoo.runtime.documents import Document

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Fields:
    """What `predict` gives for functions. NumPy and matplotlib take it as its `values`."""

    values: np.ndarray
    std: np.ndarray | None
    """A twin's deviation."""
    axes: str
    """A letter for each axis. n: samples, t: time, c: channels, x y z: grid, p: points."""
    coordinates: dict[str, np.ndarray]
    """A grid's "x", "y" and "z", or scattered "points"; and "t", where the times are known."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.values[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.values.astype(dtype or self.values.dtype, copy=bool(copy))

    def arrays(self) -> Document:
        """What a file holds."""
        spread = {} if self.std is None else {"std": self.std}
        described = {"axes": self.axes, "version": FORMAT_VERSION}
        return {"prediction": self.values, **spread, **self.coordinates, **described}


def interpolated(values: Tensor, source: Sampling, target: Sampling, periodic: bool) -> Tensor:
    """From one grid to another along the last axes, by cubic splines."""
    from scipy.interpolate import CubicSpline

    assert isinstance(source.points, tuple)
    assert isinstance(target.points, tuple)
    array, grids = values.numpy(), zip(source.points, target.points, source.domain, strict=True)
    for axis, (known, asked, (low, high)) in enumerate(grids, -len(source.points)):
        knots = known.double().numpy()
        # A grid with both ends has no gap to bridge.
        if wraps := periodic and knots[-1] - knots[0] < (high - low) * (1 - 1e-6):
            knots = np.append(knots, knots[0] + high - low)
            array = np.concatenate([array, array.take([0], axis)], axis)
        spline = CubicSpline(knots, array, axis, "periodic" if wraps else "not-a-knot")
        array = spline(asked.double().numpy())
    return torch.from_numpy(array).to(values.dtype).contiguous()


def _write_matlab(path: Path, arrays: Document) -> None:
    import scipy.io

    scipy.io.savemat(path, arrays)


def _write_hdf5(path: Path, arrays: Document) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file.update(arrays)


def _write_torch(path: Path, arrays: Document) -> None:
    tensors = {k: torch.from_numpy(v) for k, v in arrays.items() if isinstance(v, np.ndarray)}
    torch.save(arrays | tensors, path)


WRITERS: dict[str, Callable[[Path, Document], None]] = {
    ".npz": lambda path, arrays: np.savez(path, **arrays),
    ".npy": lambda path, arrays: np.save(path, arrays["prediction"]),
    ".pt": _write_torch,
    ".mat": _write_matlab,
    ".h5": _write_hdf5,
}
