"""ModelNet10 and ModelNet40, from the official meshes or PointNet's HDF5 files."""

import logging
import math
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from datamodules import download
from datamodules.points.shape_files import read_class_folders
from zoo.data.functions.files.hdf5 import hdf5_arrays
from zoo.data.points.placing import Axis, require_axis, to_z_up
from zoo.data.points.readers.contents import read_text
from zoo.data.points.shape_preparation import Sampling
from zoo.data.points.shapes import ShapeDataModule, Shapes
from zoo.errors import DataError, require_counts

log = logging.getLogger(__name__)

URLS = {
    10: "http://3dvision.princeton.edu/projects/2014/3DShapeNets/ModelNet10.zip",
    40: "http://modelnet.cs.princeton.edu/ModelNet40.zip",
}
OFFICIAL_SIZES = {10: (3991, 908), 40: (9843, 2468)}


class ModelNet(ShapeDataModule):
    """ModelNet's CAD shapes (Wu et al. 2015), with the official test set.

    A batch is a PyG `Batch` with `pos` `[points, 3]` and a class `y` for each shape. The "grid" and
    "vector" views serve occupancy grids.

    Args:
        classes: 10 for ModelNet10, 40 for ModelNet40.
        layout: "hdf5" for PointNet's files, "off" for the official meshes. "auto" takes HDF5
            files where there are any, then meshes, which it downloads if need be.
        up: The axis that points up in the files. By default z for meshes, and for HDF5 files,
            whose releases differ, the axis along which the tables are top-heavy.
        stored_points: Points that are sampled from each mesh and cached; at least `max_points`.
        seed_by_name: Seed each file's sample by its name, so that renaming it changes the sample.
        cache_dir: Folder of the sampled points. By default in the user's cache folder.

    Example:
        ```python
        data = ModelNet(classes=10, max_points=1024)
        ```
    """

    def __init__(
        self,
        classes: Literal[10, 40] = 10,
        *,
        layout: Literal["auto", "hdf5", "off"] = "auto",
        up: Axis | None = None,
        stored_points: int = 2048,
        seed_by_name: bool = False,
        cache_dir: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if classes not in URLS:
            raise DataError(f"classes must be 10 or 40, not {classes!r}")
        if layout not in ("auto", "hdf5", "off"):
            raise DataError(f"layout must be 'auto', 'hdf5' or 'off', not {layout!r}")
        require_counts(stored_points=stored_points)
        self.classes, self.layout, self.cache_dir = classes, layout, cache_dir
        self.up = None if up is None else require_axis(up)
        self.seed_by_name = seed_by_name
        self.stored_points = max(stored_points, self.max_points or 0)

    def prepare_data(self) -> None:
        meshes = self._mesh_folder()
        if self._hdf5_folder() or meshes.is_dir():
            return
        archive = meshes.with_suffix(".zip")
        if not archive.is_file():
            download.fetch(URLS[self.classes], archive)
        download.unpack(archive, meshes)

    def read(self) -> Shapes:
        if folder := self._hdf5_folder():
            shapes = _read_hdf5(folder, self.up)
        else:
            folder = self._mesh_folder()
            sampling = Sampling(self.stored_points, self.up or "z", seed_by_name=self.seed_by_name)
            shapes = read_class_folders(folder, sampling, self.cache_dir).shapes
        if len(shapes.class_names) != self.classes:
            raise DataError(
                f"{folder} has {len(shapes.class_names)} classes, not {self.classes}. "
                "Set `classes`, or read other shapes with CloudFolder."
            )
        sizes = tuple(int((shapes.splits == split).sum()) for split in ("train", "test"))
        if not all(sizes):
            raise DataError(f"{folder} lacks its training or its test shapes")
        log.info(
            "%s has %d training and %d test shapes, of the official %d and %d",
            *(folder, *sizes, *OFFICIAL_SIZES[self.classes]),
        )
        return shapes

    def _mesh_folder(self) -> Path:
        is_root = (self.root / "chair" / "train").is_dir()
        return self.root if is_root else self.root / f"ModelNet{self.classes}"

    def _hdf5_folder(self) -> Path | None:
        if self.layout == "off":
            return None
        endings = ("hdf5", "ply_hdf5_2048", "hdf5_2048")
        folders = [self.root / f"modelnet{self.classes}_{ending}" for ending in endings]
        for folder in (*folders, self.root):
            if any(folder.glob("[!.]*train*.h5")) or any(folder.glob("train*.h5")):
                return folder
        if self.layout == "hdf5":
            raise DataError(f"{folders[0]} has no .h5 files. Put them there, or set layout='off'.")
        return None


def _read_hdf5(folder: Path, up: Axis | None) -> Shapes:
    names_file = folder / "shape_names.txt"
    if not names_file.is_file():
        raise DataError(f"{names_file} is missing. It names the classes, one a line.")
    names = tuple(read_text(names_file).split())
    clouds: list[np.ndarray] = []
    sources: list[Path | str] = [names_file]
    parts = []
    for split in ("train", "test"):
        for file in _listed(folder, split):
            data, label, files = _read_part(file, len(names))
            clouds.extend(data)
            sources += [*files, split]
            parts.append((label, np.full(len(label), split)))
    labels, splits = map(np.concatenate, zip(*parts, strict=True))
    if up is None:
        is_table = np.array(names)[labels] == "table"
        up = _up_axis([clouds[i] for i in np.flatnonzero(is_table & (splits == "train"))], folder)
    if up != "z":
        clouds = [to_z_up(cloud, up) for cloud in clouds]
    return Shapes(clouds, labels, splits, names, sources=sources)


def _listed(folder: Path, split: str) -> list[Path]:
    """The lists hold paths on their author's machine, so only the files' names count."""
    listing = folder / f"{split}_files.txt"
    if not listing.is_file():
        return sorted(file for file in folder.glob(f"*{split}*.h5") if file.name[0] != ".")
    lines = [line.strip().replace("\\", "/") for line in read_text(listing).splitlines()]
    return [folder / PurePosixPath(line).name for line in lines if line]


def _read_part(file: Path, classes: int) -> tuple[np.ndarray, np.ndarray, list[Path]]:
    """The points, the labels, and the files that hold them."""
    try:
        arrays = hdf5_arrays(file)
        points, labels = arrays["data"], arrays["label"]
        if fault := points.fault or labels.fault:
            raise DataError(f"{file}: {fault}")
        shape, count = points.shape, math.prod(labels.shape)
        if len(shape) != 3 or shape[2] < 3 or not 0 < math.prod(shape) <= 2**31:
            raise DataError(f"{file}: data is {list(shape)}, not [shapes, points, 3]")
        if count != shape[0]:
            raise DataError(f"{file} has {count} labels, but {shape[0]} shapes")
        data, label = points.read(())[..., :3], labels.read(()).ravel()
    except (OSError, KeyError) as error:
        raise DataError(
            f"{file} is missing, cut off, or no HDF5 file with 'data' and 'label': {error}"
        ) from error
    if not np.isfinite(data).all():
        raise DataError(f"{file} is damaged: some of its points are NaN, or marked as missing")
    if not 0 <= label.min() <= label.max() < classes:
        raise DataError(f"{file} has labels outside 0 to {classes - 1}, the classes that are named")
    return data, label.astype(np.int64), [file, *points.files, *labels.files]


def _up_axis(tables: list[np.ndarray], folder: Path) -> Axis:
    """Most of a table's surface is at its top: its heights have a skewness near -2."""
    if tables:
        centred = [table - table.mean(0) for table in tables]
        skew = np.median([(c**3).mean(0) / (c.std(0) ** 3 + 1e-12) for c in centred], axis=0)
        if skew.min() < -0.5:
            return require_axis("xyz"[skew.argmin()])
    raise DataError(f"{folder} has no tables that show which axis is up. Set `up` to 'y' or 'z'.")
