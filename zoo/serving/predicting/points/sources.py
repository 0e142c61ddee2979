"""A user's cloud, from a file or from memory, with every point in its own place."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch

from zoo.data.arrays import unmasked
from zoo.data.batches import PyGData
from zoo.data.points.labels import LABEL_FOLDER
from zoo.data.points.listing import SPLIT_NAMES, holds_points
from zoo.data.points.readers import las
from zoo.data.points.readers.arrays import from_array
from zoo.data.points.readers.contents import Contents
from zoo.data.points.readers.files import explained, read_contents
from zoo.data.points.readers.las import LAS_SUFFIXES
from zoo.data.points.readers.las_units import metres_per_unit
from zoo.data.points.readers.streams import stream
from zoo.data.points.scan_preparation import Scanned
from zoo.data.points.shape_preparation import ShapePreparation
from zoo.errors import DataError
from zoo.serving.predicting.finding import is_path

_POINTCEPT = "coord.npy"


@dataclass(frozen=True)
class Source:
    path: Path
    """For data in memory, what messages call it."""
    count: int
    whole: Callable[[], Contents]
    streamed: Callable[[], Iterator[Contents]] | None = None
    """For a file that is read a part at a time. It has no faces."""
    header: Any = None
    """laspy's, for a LAS file."""
    is_file: bool = True
    unit: Sequence[float] = (1, 1, 1)
    """For data in memory: the metres in one unit of x, y and z, as `read_points` found them."""

    def metres_per_unit(self) -> np.ndarray:
        if self.header:
            with explained(self.path):
                return metres_per_unit(self.path, self.header)
        if np.isnan(self.unit).any():
            raise DataError(f"{self.path} is in degrees or an unknown unit. Convert it to metres.")
        return np.array(self.unit)

    def with_gaps(self, contents: Contents) -> Contents:
        return las.with_gaps(contents, self.header) if self.header else contents

    def chunks(self) -> Iterator[tuple[slice, Contents]]:
        """The points a part at a time, with the rows that each part is."""
        start = 0
        with explained(self.path):
            for chunk in (self.streamed or self._sliced)():
                yield slice(start, start := start + len(chunk.pos)), chunk

    def _sliced(self) -> Iterator[Contents]:
        contents = self.whole()
        for start in range(0, self.count, las.CHUNK):
            rows = slice(start, start + las.CHUNK)
            yield Contents(contents.pos[rows], {k: v[rows] for k, v in contents.attributes.items()})


class Opener:
    """Reads a cloud as the training files were read, unless the user names its `columns`."""

    def __init__(
        self, preparation: Scanned | ShapePreparation, columns: str | Sequence[str] | None
    ) -> None:
        self.is_told = columns is not None
        if isinstance(columns, str):
            columns = [name.strip() for name in columns.split(",")]
        self.columns = columns if self.is_told else preparation.columns
        self.floats = None if self.is_told else preparation.floats_per_point

    def __call__(self, raw: object, called: str = "The cloud") -> Source:
        if is_path(raw):
            return self._file(Path(raw).expanduser())
        name = Path(called)
        if not is_data(raw):
            return _counted(name, self._array(name, raw), is_file=False)
        source = _counted(name, self._data(name, raw), is_file=False)
        return replace(source, unit=raw.get("metres_per_unit", source.unit))

    def _file(self, path: Path) -> Source:
        if path.name == _POINTCEPT:
            path = path.parent
        whole = partial(read_contents, path, self.columns, self.floats)
        with explained(path):
            found = stream(path, self.columns) if path.is_file() and path.stat().st_size else None
            if found:
                header = las.las_header(path) if path.suffix.lower() in LAS_SUFFIXES else None
                return Source(path, found.points, whole, found.chunks, header)
        try:
            return _counted(path, whole(), is_file=True)
        except DataError as error:
            if "floats_per_point" in str(error) or "its own name" in str(error):
                raise DataError(f"{error} To predict, name them all: --columns x,y,z,...") from None
            raise

    def _array(self, name: Path, raw: Any) -> Contents:
        if hasattr(raw, "columns"):  # a DataFrame
            return Contents.from_columns(name, {str(key): np.asarray(raw[key]) for key in raw})
        array = as_array(raw)
        fits = self.is_told or array.shape[-1:] == (len(self.columns or ()),)
        return from_array(name, array, self.columns if fits else None)

    def _data(self, name: Path, data: PyGData) -> Contents:
        """`x` counts as further columns after `pos`."""
        if data.pos is None or data.pos.shape[1:] != (3,):
            raise DataError(f"{name} needs a `pos` of the shape [points, 3]")
        count, fields = len(data.pos), data.to_dict()
        pos, x, face = fields.pop("pos"), fields.pop("x", None), fields.pop("face", None)
        if x is not None and len(x) != count:
            raise DataError(f"{name} has {count} points, and {len(x)} rows in `x`")
        parts = [as_array(part).reshape(count, -1) for part in (pos, x) if part is not None]
        contents = self._array(name, np.hstack(parts))
        named = {
            key: as_array(values)
            for key, values in fields.items()
            if key != "y" and getattr(values, "shape", ())[:1] == (count,)
        }
        faces = None if face is None else as_array(face).T
        return Contents(contents.pos, contents.attributes | named, faces)


def is_data(raw: object) -> TypeGuard[PyGData]:
    """Whether it is PyG's, which takes seconds to import."""
    return hasattr(raw, "edge_attrs")


def as_array(raw: object) -> np.ndarray:
    return (
        raw.detach().cpu().numpy() if isinstance(raw, torch.Tensor) else np.asarray(unmasked(raw))
    )


def clouds_among(files: list[Path]) -> list[Path]:
    """Without what data sets keep beside their clouds, unless there is nothing else."""
    return [file for file in files if not _is_companion(file)] or files


def _is_companion(file: Path) -> bool:
    folder = file.absolute().parent
    if file.suffix.lower() == ".npy" and (folder / _POINTCEPT).is_file():
        return file.name != _POINTCEPT
    if file.suffix.lower() == ".txt" and file.stem.lower() in (
        *SPLIT_NAMES,
        "calib",
        "poses",
        "times",
    ):
        return True
    is_note = file.suffix.lower() == ".txt" and not holds_points(file)
    is_voxels = folder.name == "voxels" and (folder.parent / "velodyne").is_dir()
    return is_note or is_voxels or (folder.name == LABEL_FOLDER and file.suffix in (".txt", ".npy"))


def _counted(path: Path, contents: Contents, is_file: bool) -> Source:
    if not len(contents.pos):
        raise DataError(f"{path} has no points")
    return Source(path, len(contents.pos), lambda: contents, is_file=is_file)
