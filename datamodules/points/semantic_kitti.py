"""SemanticKITTI: a class for each point of a lidar scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from zoo.data.points.beams import beams_of, every_nth_beam
from zoo.data.points.features import standardised
from zoo.data.points.kitti_layout import IGNORED_IDS, RAW_IDS, Frame, split_frames
from zoo.data.points.labels import IGNORED
from zoo.data.points.mixing import Mixing, Sweep, Thing, things_in
from zoo.data.points.scan_preparation import SENSOR_FEATURES, SENSOR_MOMENTS, sensor_features
from zoo.data.points.segmentation import Piece, Pieces, Points, SegmentationDataModule
from zoo.errors import DataError, require_counts
from zoo.runtime.documents import Document

if TYPE_CHECKING:
    from torch_geometric.data import Data

_UNKNOWN = -2
_CLASS_OF = np.full(2**16, _UNKNOWN, np.int64)
_CLASS_OF[list(IGNORED_IDS)] = IGNORED
for _class, _ids in enumerate(RAW_IDS.values()):
    _CLASS_OF[list(_ids)] = _class

_NUMBERS = {name: number for number, name in enumerate(RAW_IDS)}
_GROUND = [_NUMBERS[name] for name in ("road", "parking", "sidewalk", "other-ground", "terrain")]
_RARE = {name: [_NUMBERS[name]] for name in list(RAW_IDS)[1:8]}
_RARE["traffic-sign"] = [_NUMBERS["traffic-sign"], _NUMBERS["pole"]]
"""The objects that are pasted, with their classes: vehicles but cars, people, and signs."""
_SCANS_WITH_THINGS, _KEPT_SCANS = 400, 64


class SemanticKITTI(SegmentationDataModule):
    """SemanticKITTI's 19 classes (Behley et al. 2019). Sequence 08 is the test set, served whole.

    As in the benchmark, mIoU is the mean over all 19, and a class without points counts as 0.

    A batch is a PyG `Batch` with `pos` `[points, 3]`, the features `x`, and a class `y` for each
    point, which is -1 where the point is ignored.

    Args:
        features: The columns of `x`: "remission", "height" (metres above the sensor) and "range"
            (distance from the sensor, in units of 50 m).
        standardise: Bring these to a mean of about 0 and a standard deviation of about 1. As they
            are, remission and range vary far less than a network's other inputs.
        val_sequences: Training sequences that are held out, unless `val_fraction` is 0.
        mix: Share of the training scans in which half of the turn, or bands of beams, come from
            another one, as in PolarMix and LaserMix.
        paste: Objects of the training scans that are put on the ground of each: people, signs,
            and vehicles other than cars. Each is thinned for its new distance, and casts no shadow.
        drop_beams: Share of the training scans that keep only every second to fourth beam.
        drop_remission: Share of them whose remission is a constant. `zoo predict` then takes files
            without any.
        miscalibrate: Training tilts the sensor by up to so many degrees, lifts or lowers it by so
            many decimetres, and multiplies or divides remission by up to 1.25 to this power.
        beam_step: Every split has only every n-th beam, as from a coarser lidar.
    """

    unit = "m"

    def __init__(
        self,
        *,
        features: Sequence[Literal["remission", "height", "range"]] = ("remission", "height"),
        standardise: bool = False,
        val_sequences: Sequence[int] = (5,),
        mix: float = 0.0,
        paste: int = 0,
        drop_beams: float = 0.0,
        drop_remission: float = 0.0,
        miscalibrate: float = 0.0,
        beam_step: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not set(features) <= set(SENSOR_FEATURES):
            raise DataError(
                f"features must be a list from {list(SENSOR_FEATURES)}, not {features!r}"
            )
        self.features, self.val_sequences = tuple(features), tuple(val_sequences)
        require_counts(beam_step=beam_step)
        self.mixing = Mixing(mix, paste, drop_beams, drop_remission, miscalibrate)
        self.beam_step, self.standardise = beam_step, standardise

    def read(self) -> Pieces:
        def scans(frames: list[Frame]) -> list[Piece]:
            return [_Scan(frame, self.features, self.beam_step) for frame in frames]

        self._things: dict[str, list[Thing]] = {}
        self._sweeps: dict[_Scan, Sweep] = {}
        train, val, test = split_frames(self.root, self.val_sequences if self.val_fraction else ())
        return Pieces(
            scans(train),
            scans(val),
            scans(test),
            tuple(RAW_IDS),
            len(self.features),
            mean_over="all",
        )

    def sources(self) -> list[Path | str]:
        return [source for scan in self._used for source in cast(_Scan, scan).frame.sources]

    @property
    def _moments(self) -> dict[str, list[float]]:
        """What the features are standardised by, if they are."""
        keys = ("feature_mean", "feature_std") if self.standardise else ()
        return {key: [SENSOR_MOMENTS[n][i] for n in self.features] for i, key in enumerate(keys)}

    def _as_data(self, piece: Piece, points: Points) -> "Data":
        if self.standardise:
            points = points._replace(x=standardised(points.x, *self._moments.values()))
        return super()._as_data(piece, points)

    def _reading(self) -> Document:
        return self._moments | {
            "is_kitti": True,
            "standardise_kitti": self.standardise,
            "features": self.features,
            "label_ids": [ids[0] for ids in RAW_IDS.values()],
            "unlabelled_id": IGNORED_IDS[0],
            "tile_points": None,
            "optional_features": ["remission"] if self.mixing.drop_remission else [],
        }

    def _training_points(self, piece: Piece, rng: np.random.Generator) -> Points:
        if not self.mixing:
            return super()._training_points(piece, rng)
        scans = cast(list[_Scan], self._train)
        if self.mixing.paste and not self._things:
            self._things = {name: [] for name in _RARE}
            for sweep in map(self._sweep, self._sample(scans, _SCANS_WITH_THINGS)):
                for name, classes in _RARE.items():
                    self._things[name] += things_in(sweep, classes, _GROUND)

        def other() -> Sweep:
            return self._sweep(scans[rng.integers(len(scans))])

        own = self._sweep(cast(_Scan, piece))
        points, y, _ = self.mixing(own, other, self._things, _GROUND, rng)
        x, in_no_file = sensor_features(points, self.features), np.full(len(y), -1)
        return self._capped(piece, Points(points[:, :3], x, y.astype(np.int64), in_no_file))

    def _sweep(self, scan: "_Scan") -> Sweep:
        sweep = self._sweeps.get(scan) or scan.sweep()
        if len(self._sweeps) < _KEPT_SCANS:
            self._sweeps[scan] = sweep
        return sweep


@dataclass(frozen=True)
class _Scan:
    frame: Frame
    features: tuple[str, ...]
    beam_step: int

    @property
    def key(self) -> tuple[int, int]:
        return self.frame.key

    @property
    def size(self) -> int:
        return max(1, self.frame.scan.stat().st_size // (16 * self.beam_step))

    def read(self) -> Points:
        points, y, point_id = self._labelled()
        whole = Points(points[:, :3], sensor_features(points, self.features), y, point_id)
        if self.beam_step == 1:
            return whole
        return whole.take(every_nth_beam(beams_of(points), self.beam_step))

    def sweep(self) -> Sweep:
        points, y, _ = self._labelled()
        sweep = Sweep(points, y.astype(np.int8), beams_of(points).astype(np.int16))
        if self.beam_step == 1:
            return sweep
        sweep = sweep.take(every_nth_beam(sweep.beam, self.beam_step))
        return sweep._replace(beam=sweep.beam // self.beam_step)

    def _labelled(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        points, labels, point_id = self.frame.read()
        y = _CLASS_OF[labels & 0xFFFF]
        if y.min() == _UNKNOWN:
            raise DataError(
                f"{self.frame.label_file} has the id {labels[y.argmin()] & 0xFFFF}, which "
                "SemanticKITTI does not. Read other classes with LabelledScans."
            )
        return points, y, point_id

    def surroundings(self, centre: np.ndarray) -> None:
        return None
