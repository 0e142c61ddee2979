"""A user's scan on disk, sorted into tiles, so that a sample reads only the points near it."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from zoo.data.points import labels
from zoo.data.points.cache import cached, fetch_array
from zoo.data.points.copies import signature, sketch
from zoo.data.points.features import standardised, upright
from zoo.data.points.listing import files_of
from zoo.data.points.placing import Axis
from zoo.data.points.ranges import ranges_of
from zoo.data.points.readers.arrays import require_same_count
from zoo.data.points.readers.files import read_finite
from zoo.data.points.readers.las import as_measured
from zoo.data.points.segmentation import Points
from zoo.data.points.tiling import tile
from zoo.errors import DataError

_NEIGHBOURS = 8


@dataclass(frozen=True)
class Reading:
    """Everything that decides which arrays are stored for a scan."""

    label_field: str | None
    label_suffix: str | None
    features: Sequence[str]
    up: Axis
    columns: Sequence[str] | None
    floats_per_point: int | None
    convert_units: bool

    def prepare(
        self, scans: Collection[Path], tile_points: int, cache_dir: str | Path | None
    ) -> tuple[dict[Path, Path], list[Path]]:
        """Each scan's entry in the cache, and all the files that they come from."""
        beside = {} if self.label_field else labels.find_label_files(scans, self.label_suffix)
        entries = {s: self._entry(s, beside.get(s), tile_points, cache_dir) for s in scans}
        return entries, [*(file for scan in scans for file in files_of(scan)), *beside.values()]

    def _entry(
        self, scan: Path, beside: Path | None, tile_points: int, cache_dir: str | Path | None
    ) -> Path:
        sources = [*files_of(scan), *([beside] if beside else [])]
        settings = [asdict(self), tile_points]
        return cached(cache_dir, sources, settings, lambda: self._arrays(scan, beside, tile_points))

    def _arrays(self, scan: Path, beside: Path | None, tile_points: int) -> dict[str, np.ndarray]:
        contents, point_id, total = read_finite(scan, self.columns, self.floats_per_point)
        if beside:
            ids = labels.read_label_file(beside)
            require_same_count(len(ids), beside, total, scan)
            ids = ids[point_id]
        else:
            field = labels.label_field(scan, contents, self.label_field)
            if field.lower() in map(str.lower, self.features):
                raise DataError(f"{scan}: {field!r} holds the labels, so it cannot be a feature")
            ids = labels.read_label_field(scan, contents, field)
        in_file, contents = (
            contents.pos,
            as_measured(scan, contents) if self.convert_units else contents,
        )
        pos, x, names = upright(scan, contents, self.features, self.up)
        tiles = tile(pos, tile_points)
        order, (present, y) = np.concatenate(tiles), np.unique(ids, return_inverse=True)
        return {
            **Points(pos, x, y.astype(np.int32), point_id).take(order)._asdict(),
            "ids": present,  # y counts along these
            "features": np.array(names, str),
            "ranges": np.array(ranges_of(x, names, contents.attributes), float).reshape(-1, 2),
            "signature": signature(pos, x),
            "sketch": sketch(in_file, x),
            "is_converted": np.array([not np.array_equal(in_file, contents.pos)]),
            "edges": np.cumsum([0, *map(len, tiles)]),
            "boxes": np.array([(pos[part].min(0), pos[part].max(0)) for part in tiles]),
        }


@dataclass(frozen=True)
class TiledScan:
    number: int
    entry: Path
    classes: np.ndarray
    """The class of each id that the scan has."""
    mean: np.ndarray
    std: np.ndarray

    @cached_property
    def edges(self) -> np.ndarray:
        return fetch_array(self.entry, "edges")

    @cached_property
    def boxes(self) -> np.ndarray:
        return fetch_array(self.entry, "boxes")

    def read(self, tiles: Sequence[int]) -> Points:
        rows = np.concatenate([np.arange(*self.edges[i : i + 2]) for i in tiles])
        pos, x, y, point_id = (fetch_array(self.entry, name, rows) for name in Points._fields)
        return Points(pos, standardised(x, self.mean, self.std), self.classes[y], point_id)


@dataclass(frozen=True)
class Tile:
    scan: TiledScan
    index: int

    @property
    def key(self) -> tuple[int, int]:
        return self.scan.number, self.index

    @property
    def size(self) -> int:
        return int(self.scan.edges[self.index + 1] - self.scan.edges[self.index])

    def read(self) -> Points:
        return self.scan.read([self.index])

    def surroundings(self, centre: np.ndarray) -> Points | None:
        low, high = self.scan.boxes.transpose(1, 0, 2)
        order = np.linalg.norm(centre.clip(low, high) - centre, axis=1).argsort()
        nearest = order[order != self.index][:_NEIGHBOURS].tolist()
        return self.scan.read(nearest) if nearest else None
