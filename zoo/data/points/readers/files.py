"""Any point file or mesh, as PyG Data."""

from __future__ import annotations

import logging
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from zoo.data.formats import read_with
from zoo.data.points.readers.arrays import read_kitti, read_npy, read_pointcept
from zoo.data.points.readers.contents import Contents
from zoo.data.points.readers.las import LAS_SUFFIXES, las_header, read_las
from zoo.data.points.readers.las_units import metres_per_unit
from zoo.data.points.readers.meshes import read_obj, read_off, read_stl
from zoo.data.points.readers.pcd import read_pcd
from zoo.data.points.readers.ply import read_ply
from zoo.data.points.readers.text import read_table
from zoo.errors import DataError

if TYPE_CHECKING:
    from torch_geometric.data import Data

log = logging.getLogger(__name__)

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc")
READERS: dict[str, Callable[..., Contents]] = {
    ".off": read_off,
    ".obj": read_obj,
    ".stl": read_stl,
    ".ply": read_ply,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
    ".bin": read_kitti,
    ".npy": read_npy,
    **dict.fromkeys(TEXT_SUFFIXES, read_table),
}
"""By suffix. Each takes the path, and `columns` and `floats` if it has such parameters."""
SUFFIXES = READERS.keys()
_TAKEN_NAMES = ("pos", "face", "point_id", "points_in_file", "num_nodes", "batch", "ptr")
# What the libraries raise on a file that is not what its name says.
_PARSE_ERRORS = (ValueError, LookupError, TypeError, RuntimeError, OverflowError, struct.error)


def read_points(
    path: str | Path, *, columns: Sequence[str] | None = None, floats_per_point: int | None = None
) -> Data:
    """Read OFF, PLY, OBJ, STL, PCD, LAS, LAZ, KITTI's .bin, .npy, text or a Pointcept folder.

    Args:
        path: The file. Its suffix tells the format.
        columns: A name for each column of a text, .npy or .bin file, among them x, y and z.
            Columns with no name are x, y, z, column_3, column_4 and so on.
        floats_per_point: The number of columns of a .bin file that does not have KITTI's four.

    Returns:
        A PyG `Data`. Its `pos` is `[points, 3]`, in float64 where float32 would lose detail. A mesh
        also has `face`, `[3, triangles]`. Each attribute of the points has its name in the file.
        Points with a NaN or infinite coordinate are left out, and `point_id` is the place of each
        remaining one among the `points_in_file`. A LAS file's `pos` is in its own unit, which
        `metres_per_unit` gives for x, y and z, or NaN if it is no known length.

    Raises:
        DataError: If the file is missing, damaged or in no known format.

    Example:
        ```python
        cloud = read_points("scan.xyz", columns=["x", "y", "z", "intensity"])
        bright = cloud.pos[cloud.intensity > 0.5]
        ```
    """
    from torch_geometric.data import Data

    path = Path(path).expanduser()
    contents, point_id, total = read_finite(path, columns, floats_per_point)
    cloud = Data(pos=_tensor(_narrowed(contents.pos)))
    if contents.faces is not None:
        cloud.face = _tensor(contents.faces.T)
    for name, values in contents.attributes.items():
        key = f"file_{name}" if name in _TAKEN_NAMES else name
        cloud[key] = _tensor(values) if values.dtype.kind in "fiub" else values
    cloud.point_id, cloud.points_in_file = _tensor(point_id), total
    if path.suffix.lower() in LAS_SUFFIXES and path.is_file():
        try:
            cloud.metres_per_unit = tuple(metres_per_unit(path, las_header(path)).tolist())
        except ValueError:
            cloud.metres_per_unit = (np.nan,) * 3
    return cloud


def read_finite(
    path: Path, columns: Sequence[str] | None = None, floats: int | None = None
) -> tuple[Contents, np.ndarray, int]:
    """The finite points, their places in the file, and the number of points that it has."""
    return finite_part(path, read_contents(path, columns, floats))


def finite_part(path: Path, contents: Contents) -> tuple[Contents, np.ndarray, int]:
    total, faces = len(contents.pos), contents.faces
    if faces is not None and len(faces) and not 0 <= faces.min() <= faces.max() < total:
        raise DataError(
            f"{path} is damaged: a face has a corner that is none of its {total} points"
        )
    finite = np.logical_and.reduce([np.isfinite(axis) for axis in contents.pos.T])
    if not finite.any():
        raise DataError(f"{path} has no points" + (" that are not NaN" if total else ""))
    pos, attributes = contents.pos, contents.attributes
    if not finite.all():
        log.warning("%s: left out %d of %d points as NaN", path, total - finite.sum(), total)
        pos, attributes = pos[finite], {name: values[finite] for name, values in attributes.items()}
        if faces is not None:
            faces = (finite.cumsum() - 1)[faces[finite[faces].all(axis=1)]]
    faces = faces if faces is not None and len(faces) else None
    return Contents(pos, attributes, faces), np.flatnonzero(finite), total


def read_contents(path: Path, columns: Sequence[str] | None, floats: int | None) -> Contents:
    """Every point of the file, NaN or not."""
    if floats is not None and floats < 3:
        raise DataError(f"floats_per_point must be at least 3, not {floats}")
    with explained(path):
        if path.is_dir():
            return read_pointcept(path)
        if path.stat().st_size == 0:
            raise DataError(f"{path} is empty")
        if reader := READERS.get(path.suffix.lower()):
            return read_with(reader, path, columns=columns, floats=floats)
    raise DataError(f"{path} is in no known format. These are read: {', '.join(SUFFIXES)}")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """What goes wrong while the file is read becomes a DataError that names it."""
    suffix = path.suffix.lower()
    try:
        yield
    except DataError:
        raise
    except ModuleNotFoundError as error:
        raise DataError(
            f"Reading {path} needs {error.name}: pip install 'continuum-zoo[formats]'"
        ) from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}") from error
    except _PARSE_ERRORS as error:
        reason = " ".join(str(error).split("; use `usecols`")[0].split())[:200]
        raise DataError(f"{path} is cut off, or no valid {suffix} file: {reason}") from error


def _narrowed(pos: np.ndarray) -> np.ndarray:
    """As float32, unless that moves a point by a millionth of the cloud's size or by 1e-4."""
    if pos.dtype == np.float32:
        return pos
    with np.errstate(over="ignore"):
        narrow = pos.astype(np.float32)
    size = max(float(axis.max()) - float(axis.min()) for axis in pos.T)
    tolerance = min(1e-6 * size, 1e-4)
    return narrow if np.abs(narrow - pos).max() <= tolerance else pos.astype(np.float64)


def _tensor(values: np.ndarray) -> torch.Tensor:
    """torch has neither big-endian numbers nor arithmetic on unsigned ones above 8 bits."""
    is_wide_unsigned = values.dtype.kind == "u" and values.itemsize > 1
    kind = np.int64 if is_wide_unsigned else values.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(values, kind, ["C", "W", "A"]))
