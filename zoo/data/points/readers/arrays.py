"""NumPy's .npy, Pointcept's folders of them, and KITTI's headerless scans and labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from zoo.data.points.readers.contents import Contents, column_names
from zoo.errors import DataError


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


def read_bin(path: Path, floats: int | None = None) -> np.ndarray:
    """[points, floats]. Unless told, a point is x, y, z and remission, and that is checked."""
    size, width = path.stat().st_size, floats or 4
    if size == 0:
        raise DataError(f"{path} is empty")
    values = np.fromfile(path, "<f4")
    if floats is None and size % 4 == 0 and (other := _other_width(values)):
        raise DataError(
            f"{path} seems to have {other} floats a point, not KITTI's 4, or is cut off. "
            f"If it has {other}, set floats_per_point={other}."
        )
    if size % (4 * width):
        raise DataError(
            f"{path} is cut off, or does not have {width} floats a point: "
            f"its {size} bytes are no multiple of {4 * width}."
        )
    return values.reshape(-1, width)


def read_label(path: Path) -> np.ndarray:
    """uint32 [points]: the class in the low 16 bits, the instance in the high 16."""
    if path.stat().st_size % 4:
        raise DataError(f"{path} is cut off: its size is no multiple of 4 bytes")
    return np.fromfile(path, "<u4")


def require_same_count(labels: int, label_file: Path, points: int, scan: Path) -> None:
    if labels != points:
        raise DataError(f"{label_file} has {labels} labels, but {scan} has {points} points")


def _other_width(values: np.ndarray) -> int | None:
    """A width that fits better than 4. At a wrong width the columns mix, and so look alike."""
    if len(values) % 4 == 0 and not ((values[3::4] < 0) | (values[3::4] > 1)).any():
        return None
    head = np.log1p(np.abs(np.nan_to_num(values[:60_000].astype(float))))

    def contrast(width: int) -> float:
        return head[: len(head) // width * width].reshape(-1, width).mean(0).var()

    widths = [width for width in (3, 5, 6, 7) if len(values) % width == 0]
    if not widths:
        return None
    # 6 explains whatever 3 does, so the narrowest that comes close to the best is taken.
    best = max(map(contrast, widths))
    if len(values) >= 4 and best <= 1.1 * contrast(4):
        return None
    return next(width for width in widths if contrast(width) >= 0.95 * best)
