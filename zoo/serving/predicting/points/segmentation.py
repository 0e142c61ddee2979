"""A class for each point of a scan, in overlapping tiles where it is large."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd

from zoo.data.points.clouds import as_data
from zoo.data.points.placing import on_grids
from zoo.data.points.readers.files import SUFFIXES
from zoo.data.points.readers.las import LAS_SUFFIXES
from zoo.data.points.scan_preparation import ScanPreparation
from zoo.errors import DataError, require_counts
from zoo.report.pictures.sketches import Labels
from zoo.runtime.progress import progress_bar
from zoo.serving.batch_model import BatchModel, Output
from zoo.serving.predicting.handler import Handler
from zoo.serving.predicting.job import Job
from zoo.serving.predicting.points import kitti, las_output, writing
from zoo.serving.predicting.points.attributes import Features
from zoo.serving.predicting.points.reading import PLACE, POS, Reader, Scan
from zoo.serving.predicting.points.sources import Opener, Source, clouds_among
from zoo.serving.predicting.points.tiles import Tiles, tiled
from zoo.serving.predicting.sheets import class_columns
from zoo.task_models.base import transform_of

TILE_POINTS = 2**18
"""For a model that was scored on whole scans. It holds two of KITTI's."""
_MOST_AROUND = 4
"""Tiles' worth of points around a tile: it bounds the memory, and a model has seen no more."""
_POINTS_AT_ONCE = 2048
"""Of the thin samples that a twin takes."""
_FAR_SENSOR = np.array([-2000.0, 0, 0])
"""Metres from a tile. Its radial kernels then all face one way, and float32 keeps a millimetre."""


class Segmentation(Handler[ScanPreparation]):
    takes = ScanPreparation
    inputs = "scans"
    suffixes = SUFFIXES

    def __init__(
        self,
        model: BatchModel,
        *,
        format: str | None = None,
        classify: bool = False,
        per_class: bool = False,
        up: str | None = None,
        scale: float | None = None,
        sensor: str | Sequence[float] | None = None,
        features: Features = None,
        columns: str | Sequence[str] | None = None,
        tile_points: int | None = None,
        overlap: float | None = None,
    ) -> None:
        super().__init__(model)
        trained = self.preparation
        require_counts(tile_points=tile_points)
        if overlap is not None and not 0 <= overlap < math.inf:
            raise ValueError(f"overlap is a share of a tile's points, 0 or more, not {overlap}")
        self.suffix = writing.suffix_of(format, (*writing.SUFFIXES, ".label", ".zip"))
        self.transform = transform_of(model.model)
        is_radial = getattr(self.transform, "radial", False)
        self.open = Opener(trained, columns)
        self.reader = Reader(trained, up, scale, features, sensor, is_radial)
        self.tile_points = tile_points or trained.tile_points or TILE_POINTS
        self.overlap, self.per_class = overlap, per_class
        ids = np.array([*trained.label_ids, trained.unlabelled_id])  # so the class -1 is the last
        self.ids = ids.astype(np.result_type(*map(np.min_scalar_type, (ids.min(), ids.max()))))
        self.names = model.class_names or tuple(map(str, trained.label_ids))
        self.codes = self.reader.scan.las_classes(trained.label_ids) if classify else None
        if self.suffix in (".label", ".zip"):
            kitti.require_label_ids(trained.label_ids)

    def predict(self, raw: object) -> pd.DataFrame:
        if hasattr(raw, "to_data_list"):
            return pd.concat(map(self.predict, raw.to_data_list()), ignore_index=True)
        if isinstance(raw, list | tuple) and not (raw and isinstance(raw[0], list | tuple)):
            raise DataError("predict takes one scan. Call it for each, or run `zoo predict`.")
        return self._table(self.open(raw, "The scan"), None)

    def write(self, job: Job) -> None:
        files = clouds_among(job.files)
        job.advance(len(job.files) - len(files))
        with kitti.submission(job) if self.suffix == ".zip" else nullcontext() as archive:
            for file in files:
                with job.attempt(file):
                    source = self.open(file)
                    if archive:
                        name = archive.name_of(file)
                        archive.add(name, self._table(source, job.out))
                    else:
                        self._write(job, file, source)

    def _write(self, job: Job, file: Path, source: Source) -> None:
        suffix = self.suffix or self.reader.scan.label_suffix(file)
        if suffix in LAS_SUFFIXES:
            las_output.require_writable(source, self.codes)
        elif self.codes is not None:
            raise DataError("--classify fills a field of LAS files. Give --format las or laz.")
        table = self._table(source, job.out)
        in_layout = kitti.layout_name(file) if suffix == ".label" else None
        with job.writing(
            job.named(in_layout) if in_layout else job.target(file, suffix)
        ) as scratch:
            if suffix == ".label":
                scratch.write_bytes(kitti.label_bytes(table))
            elif suffix == ".npy":
                np.save(scratch, table["label_id"].to_numpy(np.int64))
            else:
                legend = dict(zip(self.names, self.preparation.label_ids, strict=True))
                writing.write(scratch, source, table, legend, self.codes)

    def _table(self, source: Source, scratch: Path | None) -> pd.DataFrame:
        scan, best = self.reader.scan(self.reader, source), np.full(source.count, -1, np.int16)
        columns: dict[str, np.ndarray] = {}
        with (
            progress_bar("reading", total=source.count, unit=" points", unit_scale=True) as bar,
            tiled(scan, self.tile_points, scratch, bar.update) as tiles,
        ):
            bar.reset()
            bar.set_description("predicting")
            typical = tiles.typical()
            scan.review(typical[self._samples(len(typical), len(typical))[0], POS])
            for places, output in self._outputs(scan, tiles):
                best[places], found = class_columns(
                    self.model, output, self.names if self.per_class else ()
                )
                for name, values in found.items():
                    if name not in columns:
                        columns[name] = np.full(source.count, np.nan, np.float32)
                    columns[name][places] = values
                bar.update(len(places))
        if self.is_sketching:
            pos, classes = scan.sample[:, POS], best[scan.sample[:, PLACE].astype(np.int64)]
            self.show(Labels(source.path.name, pos, scan.in_metres, classes, self.names))
        labels = {"label": pd.Categorical.from_codes(best, self.names), "label_id": self.ids[best]}
        return pd.DataFrame(labels | columns, copy=False)

    def _outputs(self, scan: Scan, tiles: Tiles) -> Iterator[tuple[np.ndarray, Output]]:
        """For each point once: the surroundings of a tile are only there to be seen."""
        for index in range(len(tiles)):
            own = len(rows := tiles[index])
            rows = np.concatenate([rows, self._around(tiles, index, own)])
            pos, x = scan.served(rows)
            samples = self._samples(own, len(rows))
            step = max(_POINTS_AT_ONCE // len(samples[0]), 1)
            for group in (samples[at : at + step] for at in range(0, len(samples), step)):
                clouds = [as_data(pos=self._centred(scan, pos[s]), x=x[s]) for s in group]
                output, members = self.on_clouds(clouds), np.concatenate(group)
                kept = np.flatnonzero(members < own)
                mean, std = output.mean[kept], None if output.std is None else output.std[kept]
                places = rows[members[kept], PLACE].astype(np.int64)
                yield places, output._replace(mean=mean, std=std)

    def _around(self, tiles: Tiles, index: int, own: int) -> np.ndarray:
        """What the network sees from a tile, unless `overlap` is given or its reach is unknown."""
        reach = getattr(self.transform, "reach", None)
        if self.overlap is None and reach is not None:
            size = max(self.tile_points, self.preparation.tile_points or TILE_POINTS)
            return tiles.around(index, _MOST_AROUND * size, reach)
        return tiles.around(index, round((0.5 if self.overlap is None else self.overlap) * own))

    def _centred(self, scan: Scan, pos: np.ndarray) -> np.ndarray:
        if not self.reader.is_radial:
            return pos - on_grids(scan.origin(pos), self.transform)
        if not scan.lacks_sensor:
            return pos
        origin = np.median(pos, axis=0) + _FAR_SENSOR
        if scan.found_sensor is not None:
            origin[:2] = scan.found_sensor
        return pos - on_grids(origin, self.transform)

    def _samples(self, own: int, total: int) -> list[np.ndarray]:
        """A model that was trained on thin samples gets each point in a sample as thin."""
        count = -(-own // (self.preparation.max_points or own))
        if count == 1:
            return [np.arange(total)]
        return np.array_split(np.random.default_rng(0).permutation(total), count)
