"""The motion of each point of a scan, up to the next scan."""

import re
import warnings
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from zoo.data.points.clouds import as_data
from zoo.data.points.readers.files import SUFFIXES
from zoo.data.points.readers.las import LAS_SUFFIXES
from zoo.data.points.scan_preparation import PairPreparation
from zoo.errors import DataError
from zoo.report.pictures import sketches
from zoo.serving.batch_model import BatchModel
from zoo.serving.predicting.handler import Handler
from zoo.serving.predicting.job import Job
from zoo.serving.predicting.points import las_output, writing
from zoo.serving.predicting.points.attributes import Features
from zoo.serving.predicting.points.reading import PLACE, Reader, Scan
from zoo.serving.predicting.points.sources import (
    Opener,
    Source,
    clouds_among,
    is_data,
)

MAX_POINTS = 2_000_000
"""Of a scan. One rigid motion is fitted to the whole pair, so it cannot be cut into tiles."""
LEAST_OVERLAP = 0.45
"""Midway between what KITTI's scans of two places reach, and those of one place."""
_STREET_RADIUS = 10
"""Half of a street scan's points are within so many metres."""
_NUMBERED = re.compile(r"(\D*)(\d+(?:\.\d+)?)")


class Motion(Handler[PairPreparation]):
    takes = PairPreparation
    inputs = "pairs of scans"
    suffixes = SUFFIXES

    def __init__(
        self,
        model: BatchModel,
        *,
        format: str | None = None,
        up: str | None = None,
        scale: float | None = None,
        features: Features = None,
        columns: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(model)
        self.suffix = writing.suffix_of(format, writing.SUFFIXES)
        self.open = Opener(self.preparation, columns)
        self.reader = Reader(self.preparation, up, scale, features)

    def predict(self, raw: object) -> pd.DataFrame:
        if hasattr(raw, "to_data_list"):
            return pd.concat(map(self.predict, raw.to_data_list()), ignore_index=True)
        if is_data(raw) and "next_pos" in raw:
            raw = [
                cast(Any, type(raw))(pos=raw[f"{s}pos"], x=raw.get(f"{s}x")) for s in ("", "next_")
            ]
        if not isinstance(raw, list | tuple) or len(raw) != 2:
            raise DataError("Motion needs two scans: (first, second), or a Data with next_pos")
        return self._table(
            self.open(raw[0], "The first scan"), self.open(raw[1], "The second scan")
        )

    def write(self, job: Job) -> None:
        pairs = _pairs(clouds_among(job.files))
        if not pairs:
            raise DataError("Motion needs two scans, or a folder of consecutive ones")
        job.advance(len(job.files) - len(pairs))
        for file, next_file in pairs:
            with job.attempt(file):
                first, suffix = self.open(file), self.suffix or writing.usual_suffix(file)
                if suffix in LAS_SUFFIXES:
                    las_output.require_writable(first, None)
                table = self._table(first, self.open(next_file))
                with job.writing(job.target(file, suffix)) as scratch:
                    if suffix == ".npy":
                        np.save(scratch, np.ascontiguousarray(table.filter(like="flow_")))
                    else:
                        writing.write(scratch, first, table)

    def _table(self, first: Source, second: Source) -> pd.DataFrame:
        scan, places, pos, x = self._read(first)
        *_, next_pos, next_x = self._read(second)
        origin = scan.origin(pos)
        pair = as_data(pos=pos - origin, x=x, next_pos=next_pos - origin, next_x=next_x)
        columns: dict[str, np.ndarray] = {}
        output = self.on_clouds([pair])
        _require_overlap(first, second, pos, next_pos, output.mean.numpy())
        self.show(sketches.Motion(first.path.name, pos, scan.in_metres, output.mean.numpy()))
        for part, vectors in zip(("flow", "std"), output, strict=True):
            if vectors is not None:
                filled = np.full((first.count, 3), np.nan, np.float32)
                filled[places] = scan.as_in_file(vectors.numpy())
                columns |= {f"{part}_{axis}": filled[:, at] for at, axis in enumerate("xyz")}
        return pd.DataFrame(columns)

    def _read(self, source: Source) -> tuple[Scan, np.ndarray, np.ndarray, np.ndarray]:
        if source.count > MAX_POINTS:
            raise DataError(
                f"{source.path} has {source.count:,} points, and motion is found for up to "
                f"{MAX_POINTS:,}. Thin it, or cut it."
            )
        scan = self.reader.scan(self.reader, source)
        rows = np.concatenate(list(scan.rows()))
        pos, x = scan.served(rows)
        scan.review(pos)
        return scan, rows[:, PLACE].astype(np.int64), pos, x


def _require_overlap(
    first: Source, second: Source, pos: np.ndarray, next_pos: np.ndarray, flow: np.ndarray
) -> None:
    """A model gives a motion for any two scans. Refuse those that nothing lays on each other."""
    from zoo.layers.points.motion.scene import overlap, register
    from zoo.layers.points.motion.surfaces import Surface

    # The geometry's lengths suit a street, so a scene in any unit is brought to that size.
    centre = np.median(pos, axis=0)
    unit = np.median(np.linalg.norm(pos - centre, axis=1)) / _STREET_RADIUS or 1

    def surface(points: np.ndarray) -> Surface:
        return Surface.of((points - centre) / unit)

    there = surface(next_pos)
    if not np.isfinite(flow).all() or (own := overlap(surface(pos + flow), there)) >= LEAST_OVERLAP:
        return
    here = surface(pos)
    if (share := overlap(here.moved(register(here, there)), there)) < LEAST_OVERLAP:
        raise DataError(
            f"{first.path} and {second.path} do not overlap: after the best motion that was found, "
            f"{max(own, share):.0%} of their upright surfaces meet, and {LEAST_OVERLAP:.0%} must. "
            "Give two scans of one place, with nearly the same heading, and the same axes and unit."
        )
    warnings.warn(
        f"{first.path}: the model's motion lays {own:.0%} of its upright surfaces on the next "
        f"scan, and ICP's {share:.0%}. They may be farther apart than those it has learnt from.",
        stacklevel=1,
    )


def _pairs(files: list[Path]) -> list[tuple[Path, Path]]:
    """Two files are a pair. Of more, each is paired with the next one in its folder."""
    if len(files) == 2:
        return [(files[0], files[1])]
    pairs = []
    for _, group in groupby(files, lambda file: file.parent):
        scans = list(group)
        if len(scans) == 1 and len(files) > 1:
            warnings.warn(f"{scans[0]} is left out: its folder has no other scan.", stacklevel=1)
        for pair, is_gap in zip(pairwise(scans), _gaps(scans), strict=True):
            if is_gap:
                warnings.warn(
                    f"{pair[0]} gets no motion: {pair[1].name} is not the next scan.", stacklevel=1
                )
            else:
                pairs.append(pair)
    return pairs


def _gaps(scans: list[Path]) -> list[bool]:
    """Where scans are missing, if their names are frame numbers or times."""
    names = [found for scan in scans if (found := _NUMBERED.fullmatch(scan.stem))]
    if len(names) < max(len(scans), 2) or len({name[1] for name in names}) > 1:
        return [False] * (len(scans) - 1)
    steps = np.abs(np.diff([float(name[2]) for name in names]))
    return (steps > 1.5 * np.sort(steps)[(len(steps) - 1) // 2]).tolist()
