"""The arrays of a .pt, .npz, .npy, .mat, .h5 or .nc file, left on disk if possible."""

import math
import pickle
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch

from zoo.data.formats import read_with
from zoo.data.functions.files.arrays import Array, Deferred, Mapped
from zoo.data.functions.files.hdf5 import hdf5_arrays
from zoo.data.pickles import unpickle
from zoo.errors import DataError
from zoo.runtime.memory import require_memory


def read_arrays(path: Path, decoded: bool = True) -> dict[str, Array]:
    """The arrays by key. Without `decoded`, HDF5's packed and missing values stay as stored."""
    if not path.is_file():
        raise DataError(f"{path} is not a file. Name a {', '.join(READERS)} file.")
    if path.suffix.lower() not in READERS:
        raise DataError(f"{path} has an unknown format. Name a {', '.join(READERS)} file.")
    try:
        arrays = read_with(READERS[path.suffix.lower()], path, decoded=decoded)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    except Exception as error:  # Each library has its own errors for a broken file.
        raise unreadable(path, error) from error
    return {key: array for key, array in arrays.items() if 0 not in array.shape}


def unreadable(path: Path, error: Exception) -> DataError:
    cause = str(error).partition("\n")[0] or type(error).__name__
    return DataError(f"{path} cannot be read as {path.suffix} ({cause}). Copy or save it again.")


def torch_arrays(path: Path) -> dict[str, Array]:
    mmap = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 cannot be mapped.
    try:
        return Deferred(partial(torch.load, path, "cpu", weights_only=True, mmap=mmap)).arrays()
    except pickle.UnpicklingError:
        raise DataError(
            "it is damaged, or holds objects other than tensors, which could run code. If you "
            "trust it, load it with weights_only=False and save a dict of tensors."
        ) from None


def npz_arrays(path: Path) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as stream:
                shape, _, dtype = npy_header(stream)
            is_mapped = entry.compress_type == zipfile.ZIP_STORED and not dtype.hasobject
            key, load = npz_key(entry), partial(load_npz_entry, path, entry)
            content = Mapped(load) if is_mapped else Deferred(load)
            if dtype.hasobject:
                arrays |= content.arrays()
            elif dtype.kind in "biufcUS":
                arrays[key] = content.array(key, shape, dtype.kind in "US")
    return arrays


def npy_arrays(path: Path) -> dict[str, Array]:
    return Mapped(partial(load_npy, path)).arrays()


def load_npy(path: Path) -> object:
    with path.open("rb") as stream:
        if npy_header(stream)[2].hasobject:
            return unpickle(stream)
    return np.load(path, mmap_mode="r")


def npz_key(entry: zipfile.ZipInfo) -> str:
    return entry.filename.removesuffix(".npy")


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def load_npz_entry(path: Path, entry: zipfile.ZipInfo) -> dict[str, object]:
    with zipfile.ZipFile(path) as archive, archive.open(entry) as stream:
        shape, fortran, dtype = npy_header(stream)
        if dtype.hasobject:
            return {npz_key(entry): unpickle(stream)}
        if entry.compress_type != zipfile.ZIP_STORED:
            what, remedy = f"Unpacking {npz_key(entry)} of {path}", "Save it as .h5."
            require_memory(math.prod(shape) * dtype.itemsize, "cpu", what, remedy, DataError)
            stream.seek(0)
            return {npz_key(entry): np.lib.format.read_array(stream)}
        header = stream.tell()
    # numpy.load cannot map into a zip. An entry starts with 30 bytes, then a name and an extra.
    with path.open("rb") as file:
        file.seek(entry.header_offset + 26)
        offset = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))) + header
    return {npz_key(entry): np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")}


def matlab_arrays(path: Path) -> dict[str, Array]:
    import h5py
    import scipy.io

    if h5py.is_hdf5(path):
        return hdf5_arrays(path, matlab=True)
    arrays: dict[str, Array] = {}
    for key, shape, kind in scipy.io.whosmat(path):
        content = Deferred(partial(scipy.io.loadmat, path, variable_names=[key]))
        if kind in ("cell", "struct"):
            arrays |= content.arrays()
        elif kind in ("double", "single", "logical", "char") or "int" in kind:
            arrays[key] = content.array(key, shape, kind == "char")
    return arrays


READERS: dict[str, Callable[..., dict[str, Array]]] = {
    ".pt": torch_arrays,
    ".pth": torch_arrays,
    ".npz": npz_arrays,
    ".mat": matlab_arrays,
    ".h5": hdf5_arrays,
    ".hdf5": hdf5_arrays,
    ".nc": hdf5_arrays,
    ".npy": npy_arrays,
}
"""By suffix. Each takes the path, and `decoded` if it has such a parameter."""
