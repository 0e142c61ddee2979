"""NumPy's .npy, Pointcept's folders of them, and KITTI's .bin."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from zoo.data.base import DataError
from zoo.data.points.readers.contents import Contents, column_names
from zoo.data.points.readers.raw import read_bin


def read_npy(path: Path, columns: Sequence[str] | None) -> Contents:
    return from_array(path, load_array(path), columns)


def from_array(path: Path, array: np.ndarray, columns: Sequence[str] | None) -> Contents:
    if array.dtype.names:
        return Contents.from_columns(
            path, {name: array[name].ravel() for name in array.dtype.names}
        )
    if array.ndim not in (2, 3) or array.dtype.kind not in "fiu" or array.shape[-1] > 256:
        raise DataError(
            f"{path} holds {array.dtype} {list(array.shape)}, not numbers [points, columns]"
        )
    rows = array.reshape(-1, array.shape[-1])
    if columns is None and rows.shape[1] > max(len(rows), 16):
        raise DataError(
            f"{path} holds {list(array.shape)}, which seems to have a column a point. "
            "Transpose it, or name every column with `columns`."
        )
    return _from_rows(path, rows, columns)


def read_kitti(path: Path, columns: Sequence[str] | None, floats: int | None) -> Contents:
    rows = read_bin(path, floats or (len(columns) if columns else None))
    if columns is None and rows.shape[1] > 3:
        columns = column_names(path, rows.shape[1], None)
        columns[3] = "remission"
    return _from_rows(path, rows, columns)


def read_pointcept(folder: Path) -> Contents:
    """coord.npy, and each other array of the folder as the attribute of its name."""
    if not (folder / "coord.npy").is_file():
        raise DataError(f"{folder} is a folder without Pointcept's coord.npy. Name a file in it.")
    arrays = {file.stem: load_array(file) for file in sorted(folder.glob("[!.]*.npy"))}
    pos = arrays.pop("coord")
    if pos.shape[1:] != (3,):
        raise DataError(f"{folder / 'coord.npy'} has the shape {list(pos.shape)}, not [points, 3]")
    for name, values in arrays.items():
        if values.shape[:1] != pos.shape[:1]:
            raise DataError(
                f"{folder / name}.npy has the shape {list(values.shape)}, "
                f"but coord.npy has {len(pos)} points"
            )
        arrays[name] = values[:, 0] if values.shape[1:] == (1,) else values
    return Contents(pos, arrays)


def load_array(path: Path) -> np.ndarray:
    """Mapped first, so that a false shape is refused before anything is allocated."""
    return np.array(mapped_array(path))


def mapped_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise DataError(f"{path} is cut off, or no .npy array of plain numbers: {error}") from error


def _from_rows(path: Path, rows: np.ndarray, columns: Sequence[str] | None) -> Contents:
    names = column_names(path, rows.shape[1], columns)
    return Contents.from_columns(path, dict(zip(names, rows.T, strict=True)))
