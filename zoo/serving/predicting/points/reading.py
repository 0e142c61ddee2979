"""From a user's scan to the positions and features that a model of scans was trained on.

In between, a scan is a float64 matrix of *rows*: a point's place in its file, its position in the
training data's unit with z up, and the features that come from the file.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from zoo.data.points.features import standardised, upright
from zoo.data.points.placing import box_centre, require_axis
from zoo.data.points.ranges import Range, ranges_of
from zoo.data.points.readers.contents import Contents
from zoo.data.points.scan_preparation import Scanned, sensor_features
from zoo.errors import DataError
from zoo.serving.predicting.points.attributes import (
    Attributes,
    Features,
    renamed,
    require_columns,
    scale_factors,
)
from zoo.serving.predicting.points.input_checks import InputChecks, sensor_elsewhere
from zoo.serving.predicting.points.kitti import asprs_codes
from zoo.serving.predicting.points.sources import Source
from zoo.serving.predicting.points.writing import usual_suffix

PLACE, POS, FEATURES = 0, slice(1, 4), slice(4, None)

_SAMPLE = 100_000
_FAR_FROM_SENSOR = 50
"""Metres. Half of a KITTI scan's points are within about 10."""
_SENSOR_HEIGHT, _GROUND_CELL, _GROUND_QUANTILE = 1.73, 16, 0.1
_FLOAT32_REACH = 1e5
"""In spacings: so far from the origin, float32 moves a point by up to 0.6% of one."""


class Reader:
    """The user's options for reading scans. `is_radial` kernels look from the sensor."""

    def __init__(
        self,
        trained: Scanned,
        up: str | None,
        scale: float | None,
        features: Features,
        sensor: str | Sequence[float] | None = None,
        is_radial: bool = False,
    ) -> None:
        self.trained, self.checks = trained, InputChecks()
        self.up, self.scale = require_axis(up or trained.up), scale
        if scale is not None and not 0 < scale < math.inf:
            raise ValueError(f"scale must be positive, not {scale}")
        self.scan = KittiScan if trained.is_kitti else Scan
        self.of_sensor = [n for n in trained.features if n in self.scan.sensor_features]
        self.is_radial, self.needs_sensor = is_radial, is_radial or bool(self.of_sensor)
        if sensor is not None and not self.needs_sensor:
            raise ValueError("No feature of the model is measured from the sensor: leave it out")
        self.sensor = None if sensor is None else _position(sensor)
        stored = [name for name in trained.features if name not in self.of_sensor]
        means = dict(zip(trained.features, trained.feature_mean, strict=False))
        constants = {name: means[name] for name in trained.optional_features if name in means}
        self.attributes = Attributes(stored, features, self.checks, constants)


class Scan:
    """One scan as it is read. `served` and `review` need `rows` to have run to its end.

    Its features are standardised attributes of the file, and a sample is centred on its box.
    """

    sensor_features: ClassVar[tuple[str, ...]] = ()
    """The features that are measured from the sensor, and so are not read from the file."""
    in_metres: ClassVar[bool] = False

    def __init__(self, reader: Reader, source: Source) -> None:
        self.reader, self.source, self.trained = reader, source, reader.trained
        self.lacks_sensor = False
        """Whether the model needs the sensor's place, and that is not the origin."""
        self.found_sensor: np.ndarray | None = None
        """Where in plan radial kernels then take it to stand, if the scan is a single one."""
        self._factors: float | np.ndarray = 1
        self._is_converted = self.in_metres or self.trained.convert_units
        self._scale = reader.scale or (source.metres_per_unit() if self._is_converted else 1)

    @property
    def _estimated(self) -> Sequence[str]:
        """The features that something else stands in for."""
        return self.reader.of_sensor if self.lacks_sensor else ()

    def as_in_file(self, vectors: np.ndarray) -> np.ndarray:
        """From the model's axes and unit to the file's."""
        return np.roll(vectors, "xyz".index(self.reader.up) - 2, axis=-1) / self._scale

    def rows(self) -> Iterator[np.ndarray]:
        """The points that have no NaN, a part at a time."""
        reader, source, samples, ends, kept = self.reader, self.source, [], [], 0
        for places, contents in source.chunks():
            if not places.start:
                self._choices = reader.attributes.match(source, contents)
            if len(rows := self._rows(contents, places)):
                kept += len(rows)
                samples.append(rows[:: source.count // _SAMPLE + 1].copy())
                ends += [rows[:, FEATURES].min(0), rows[:, FEATURES].max(0)]
                yield rows
        fields = ", ".join([*"xyz", *(c.field for c in self._choices.values() if c.field)])
        if not kept:
            raise DataError(f"{source.path} has no point without a NaN among {fields}")
        if kept < source.count:
            lost = f"{source.count - kept:,} of its points have a NaN among {fields}."
            lost += " They get no prediction."
            reader.checks.tell("NaN", source, lost)
        self.sample = np.concatenate(samples)
        """Rows from all over the scan."""
        ranges = ranges_of(self.sample[:, FEATURES], self._columns, self._stored)
        self._settle(np.ravel(ends), ranges)

    def served(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `pos`, not yet centred, and `x`."""
        x = rows[:, FEATURES] * self._factors
        return rows[:, POS], standardised(x, self.trained.feature_mean, self.trained.feature_std)

    def origin(self, pos: np.ndarray) -> np.ndarray:
        """Return the datamodule's, unless the points are too far from it for float32."""
        usual = self._usual_origin(pos)
        is_near = np.abs(pos - usual).max() <= _FLOAT32_REACH * self.trained.spacing
        return usual if is_near else np.median(pos, axis=0)

    def review(self, pos: np.ndarray) -> None:
        """Tell of what is unlike the training data. `pos` is a typical input of the model."""
        trained, checks = self.trained, self.reader.checks
        unit, has_scale = " m" if self.in_metres else "", self.reader.scale is not None
        checks.about_spacing(self.source, pos, trained.spacing, unit, has_scale)
        names, x, limit = self._reviewed()
        usual = zip(trained.feature_mean, trained.feature_std, strict=True)
        for name, values, moments in zip(names, x.T, usual, strict=True):
            is_left_out = name in trained.optional_features and not np.ptp(values)
            if name not in self._estimated and not is_left_out:
                checks.about_feature(self.source, name, values, moments, limit)

    @staticmethod
    def las_classes(label_ids: Sequence[int]) -> np.ndarray:
        """Return what a LAS file's field `classification` is to hold for each class."""
        return np.array(label_ids)

    @staticmethod
    def label_suffix(file: Path) -> str:
        """Return the format in which a file's labels are written by default."""
        return usual_suffix(file)

    def _settle(self, ends: np.ndarray, ranges: list[Range]) -> None:
        """Find the factors of the features, from their extremes and ranges over the whole scan."""
        self._factors = scale_factors(
            self.source, self.trained, self._choices, self._columns, ranges
        )

    def _usual_origin(self, pos: np.ndarray) -> np.ndarray:
        return box_centre(pos)

    def _reviewed(self) -> tuple[Sequence[str], np.ndarray, float]:
        """Return the features' names, a sample of them, and the shift that draws a warning."""
        return self._columns, self.sample[:, FEATURES] * self._factors, 4.0

    def _rows(self, contents: Contents, places: slice) -> np.ndarray:
        reader, pos = self.reader, contents.pos.astype(np.float64)
        if reader.sensor is not None:
            pos -= reader.sensor
        pos *= self._scale
        if self._is_converted:
            contents = self.source.with_gaps(contents)
        contents = renamed(self.source, replace(contents, pos=pos), self._choices)
        arrays = self._stored = contents.attributes
        finite = np.ones(len(pos), bool)
        for values in (pos, *arrays.values()):
            finite &= np.isfinite(values).reshape(len(pos), -1).all(1)
        if not finite.any():
            return np.empty((0, 4))
        if not finite.all():
            contents = Contents(pos[finite], {name: arrays[name][finite] for name in arrays})
        pos, x, self._columns = upright(self.source.path, contents, list(arrays), reader.up)
        wanted = len(self.trained.feature_mean) - len(reader.of_sensor)
        require_columns(self.source, self._columns, wanted)
        return np.column_stack([places.start + np.flatnonzero(finite), pos, x])


class KittiScan(Scan):
    """For a model of KITTI: in metres about the sensor, with features that are measured from it."""

    sensor_features = ("height", "range")
    in_metres = True
    las_classes = staticmethod(asprs_codes)

    def served(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        trained, x = self.trained, self._features(rows)
        if trained.is_standardised:
            x = standardised(x, trained.feature_mean, trained.feature_std)
        return rows[:, POS], x

    def _features(self, rows: np.ndarray) -> np.ndarray:
        trained, pos, unknown = self.trained, rows[:, POS], self._estimated
        if self.found_sensor is not None:
            pos, unknown = np.column_stack([pos[:, :2] - self.found_sensor, _height(pos)]), ()
        points = np.column_stack([pos, rows[:, FEATURES] * self._factors]).astype(np.float32)
        x = sensor_features(points, trained.features)
        for column, name in enumerate(trained.features):
            if name in unknown:
                x[:, column] = _height(pos) if name == "height" else trained.feature_mean[column]
        return x

    def review(self, pos: np.ndarray) -> None:
        super().review(pos)
        self.reader.checks.about_up(self.source, self.sample[:, POS], self.reader.up)
        if self.lacks_sensor:
            self._ask_for_sensor()

    @staticmethod
    def label_suffix(file: Path) -> str:
        return ".label" if file.suffix.lower() == ".bin" else usual_suffix(file)

    def _settle(self, ends: np.ndarray, ranges: list[Range]) -> None:
        self._factors = self._remission_factor(ends, ranges)
        if not self.reader.needs_sensor:
            return
        pos = self.sample[:, POS]
        self._distance, self._sensor = np.median(np.linalg.norm(pos, axis=1)), sensor_elsewhere(pos)
        if self._distance > _FAR_FROM_SENSOR or self._sensor is not None:
            self.lacks_sensor = True
        if self.reader.is_radial and self._sensor is not None:
            self.found_sensor = np.median(pos[:, :2], axis=0)  # of all, which no stray point moves

    def _usual_origin(self, pos: np.ndarray) -> np.ndarray:
        return np.zeros(3)

    def _reviewed(self) -> tuple[Sequence[str], np.ndarray, float]:
        """KITTI's scans differ among themselves far less than a user's may."""
        return self.trained.features, self._features(self.sample), 1.5

    def _remission_factor(self, ends: np.ndarray, ranges: list[Range]) -> float:
        """KITTI's goes from 0 to 1. Other sensors store 8 to 16 bits."""
        if not ranges or (choice := self._choices["remission"]).number is not None:
            return 1
        low, high, full = ends.min(), ends.max(), ranges[0].full or 1
        if low < 0 or high > full:
            raise DataError(
                f"{self.source.path}: its {choice.field} goes from {low:g} to {high:g}, and the "
                "model's from 0 to 1. Nothing tells its full scale. Give the sensor's, such as "
                f"255, 4095 or 65535, as --features remission={choice.field}/FULL_SCALE."
            )
        return 1 / full

    def _ask_for_sensor(self) -> None:
        reader = self.reader
        origin = "the origin" if reader.sensor is None else "--sensor"
        found = f"these points are {self._distance:,.0f} m from {origin}"
        if self._sensor is not None:
            found = f"this one's seems to stand {np.hypot(*self._sensor):,.0f} m from {origin}"
        stand_ins = {"height": "is taken above the lowest points nearby", "range": "is constant"}
        effects = [f"{name} {stand_ins[name]}" for name in reader.of_sensor]
        if self.found_sensor is not None:
            effects = [f"it is taken to stand there, {_SENSOR_HEIGHT} m above the ground"]
        elif reader.is_radial:
            effects.append("all kernels face one way")
        reader.checks.tell(
            "sensor",
            self.source,
            f"the model takes single scans about their sensor, and {found}. So "
            f"{', '.join(effects)}, and the "
            "labels are less reliable. For a single scan, give --sensor X,Y,Z. For a survey, "
            "fine-tune the model.",
        )


def _height(pos: np.ndarray) -> np.ndarray:
    """As KITTI's sensor would see it, if it stood on the ground of the point's own cell."""
    east, north = np.floor(pos[:, :2] / _GROUND_CELL).T
    ground = pd.Series(pos[:, 2]).groupby([east, north]).transform("quantile", _GROUND_QUANTILE)
    return pos[:, 2] - ground.to_numpy() - _SENSOR_HEIGHT


def _position(sensor: str | Sequence[float]) -> np.ndarray:
    try:
        position = np.array(sensor.split(",") if isinstance(sensor, str) else sensor, float)
    except ValueError:
        position = np.empty(0)
    if position.shape != (3,) or not np.isfinite(position).all():
        raise ValueError(f"sensor must be three numbers, X,Y,Z, not {sensor!r}")
    return position
