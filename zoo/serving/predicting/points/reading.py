"""From a user's scan to the positions and features that a model of scans was trained on.

In between, a scan is a float64 matrix of *rows*: a point's place in its file, its position in the
training data's unit with z up, and the features that come from the file.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from zoo.data.base import DataError
from zoo.data.points.features import standardised, upright
from zoo.data.points.placing import box_centre, require_axis
from zoo.data.points.ranges import Range, ranges_of
from zoo.data.points.readers.contents import Contents
from zoo.data.points.scan_preparation import Scanned, sensor_features
from zoo.serving.predicting.points.attributes import (
    Attributes,
    Features,
    renamed,
    require_columns,
    scale_factors,
)
from zoo.serving.predicting.points.doubts import Doubts
from zoo.serving.predicting.points.sources import Source

PLACE, POS, FEATURES = 0, slice(1, 4), slice(4, None)

_SAMPLE = 100_000
_FAR_FROM_SENSOR = 50
"""Metres. Half of a KITTI scan's points are within about 10."""
_SENSOR_HEIGHT, _GROUND_CELL, _GROUND_QUANTILE = 1.73, 16, 0.1
_FLOAT32_REACH = 1e5
"""In spacings: so far from the origin, float32 moves a point by up to 0.6% of one."""


class Reader:
    """The user's options for reading scans."""

    def __init__(
        self,
        trained: Scanned,
        up: str | None,
        scale: float | None,
        features: Features,
        sensor: str | Sequence[float] | None = None,
    ) -> None:
        self.trained, self.doubts = trained, Doubts()
        self.up, self.scale = require_axis(up or trained.up), scale
        if scale is not None and not 0 < scale < math.inf:
            raise ValueError(f"scale must be positive, not {scale}")
        self.of_sensor = [n for n in trained.features if trained.is_kitti and n != "remission"]
        if sensor is not None and not self.of_sensor:
            raise ValueError("No feature of the model is measured from the sensor: leave it out")
        self.sensor = None if sensor is None else _position(sensor)
        stored = [name for name in trained.features if name not in self.of_sensor]
        self.attributes = Attributes(stored, features, self.doubts)


class Scan:
    """One scan as it is read. `served` and `review` need `rows` to have run to its end."""

    def __init__(self, reader: Reader, source: Source) -> None:
        self.reader, self.source, self.trained = reader, source, reader.trained
        self._has_sensor = True
        self._is_converted = self.trained.is_kitti or self.trained.convert_units
        self._scale = reader.scale or (source.metres_per_unit() if self._is_converted else 1)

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
            reader.doubts.tell("NaN", source, lost)
        self.sample = np.concatenate(samples)
        """Rows from all over the scan."""
        ranges = ranges_of(self.sample[:, FEATURES], self._columns, self._stored)
        if self.trained.is_kitti:
            self._factors: float | np.ndarray = self._remission_factor(np.ravel(ends), ranges)
            self._settle_sensor()
        else:
            self._factors = scale_factors(
                source, self.trained, self._choices, self._columns, ranges
            )

    def served(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`pos`, not yet centred, and `x`."""
        trained, pos, x = self.trained, rows[:, POS], rows[:, FEATURES] * self._factors
        if not trained.is_kitti:
            return pos, standardised(x, trained.feature_mean, trained.feature_std)
        points = np.column_stack([pos, x]).astype(np.float32)
        x = sensor_features(points, trained.features)
        for column, name in enumerate(trained.features):
            if name in self.reader.of_sensor and not self._has_sensor:
                x[:, column] = _height(pos) if name == "height" else trained.feature_mean[column]
        return pos, x

    def origin(self, pos: np.ndarray) -> np.ndarray:
        """The datamodule's, unless the points are too far from it for float32."""
        usual = np.zeros(3) if self.trained.is_kitti else box_centre(pos)
        is_near = np.abs(pos - usual).max() <= _FLOAT32_REACH * self.trained.spacing
        return usual if is_near else np.median(pos, axis=0)

    def review(self, pos: np.ndarray) -> None:
        """Warn of what is unlike the training data. `pos` is a typical input of the model."""
        trained, doubts = self.trained, self.reader.doubts
        doubts.about_spacing(self.source, pos, trained)
        # A user's scans may differ among themselves far more than KITTI's do.
        names, x, limit = self._columns, self.sample[:, FEATURES] * self._factors, 4.0
        if trained.is_kitti:
            names, x, limit = list(trained.features), self.served(self.sample)[1], 1.5
        usual = zip(trained.feature_mean, trained.feature_std, strict=True)
        for name, values, moments in zip(names, x.T, usual, strict=True):
            if self._has_sensor or name not in self.reader.of_sensor:
                doubts.about_feature(self.source, name, values, moments, limit)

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

    def _settle_sensor(self) -> None:
        reader, distance = self.reader, np.median(np.linalg.norm(self.sample[:, POS], axis=1))
        if reader.of_sensor and distance > _FAR_FROM_SENSOR:
            self._has_sensor = False
            stand_ins = {
                "height": "is taken above the lowest points nearby",
                "range": "is constant",
            }
            reader.doubts.tell(
                "sensor",
                self.source,
                f"the model takes single scans in metres about their sensor, and these points are "
                f"{distance:,.0f} from {'the origin' if reader.sensor is None else '--sensor'}. So "
                f"{' and '.join(f'{name} {stand_ins[name]}' for name in reader.of_sensor)}, and "
                "the labels are less reliable. For a single scan, give --sensor X,Y,Z. For a "
                "survey, fine-tune the model.",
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
