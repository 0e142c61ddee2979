"""SemanticKITTI: a class for each point of a lidar scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from zoo.data.base import DataError
from zoo.data.points.kitti_layout import IGNORED_IDS, RAW_IDS, Frame, split_frames
from zoo.data.points.scan_preparation import SENSOR_FEATURES, sensor_features
from zoo.data.points.segmentation import IGNORED, Piece, Pieces, Points, SegmentationDataModule
from zoo.runtime.documents import Document

_UNKNOWN = -2
_CLASS_OF = np.full(2**16, _UNKNOWN, np.int64)
_CLASS_OF[list(IGNORED_IDS)] = IGNORED
for _class, _ids in enumerate(RAW_IDS.values()):
    _CLASS_OF[list(_ids)] = _class


class SemanticKITTI(SegmentationDataModule):
    """SemanticKITTI's 19 classes (Behley et al. 2019). Sequence 08 is the test set, served whole.

    As in the benchmark, mIoU is the mean over all 19, and a class without points counts as 0.

    A batch is a PyG `Batch` with `pos` `[points, 3]`, the features `x`, and a class `y` for each
    point, which is -1 where the point is ignored.

    Args:
        features: The columns of `x`: "remission", "height" (metres above the sensor) and "range"
            (distance from the sensor, in units of 50 m).
        val_sequences: Training sequences that are held out, unless `val_fraction` is 0.
    """

    unit = "m"

    def __init__(
        self,
        *,
        features: Sequence[Literal["remission", "height", "range"]] = ("remission", "height"),
        val_sequences: Sequence[int] = (5,),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not set(features) <= set(SENSOR_FEATURES):
            raise DataError(
                f"features must be a list from {list(SENSOR_FEATURES)}, not {features!r}"
            )
        self.features, self.val_sequences = tuple(features), tuple(val_sequences)

    def read(self) -> Pieces:
        def scans(frames: list[Frame]) -> list[Piece]:
            return [_Scan(frame, self.features) for frame in frames]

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

    def _reading(self) -> Document:
        return {
            "is_kitti": True,
            "features": self.features,
            "label_ids": [ids[0] for ids in RAW_IDS.values()],
            "unlabelled_id": IGNORED_IDS[0],
            "tile_points": None,
        }


@dataclass(frozen=True)
class _Scan:
    frame: Frame
    features: tuple[str, ...]

    @property
    def key(self) -> tuple[int, int]:
        return self.frame.key

    @property
    def size(self) -> int:
        return max(1, self.frame.scan.stat().st_size // 16)

    def read(self) -> Points:
        points, labels, point_id = self.frame.read()
        y = _CLASS_OF[labels & 0xFFFF]
        if y.min() == _UNKNOWN:
            raise DataError(
                f"{self.frame.label_file} has the id {labels[y.argmin()] & 0xFFFF}, which "
                "SemanticKITTI does not. Read other classes with LabelledScans."
            )
        return Points(points[:, :3], sensor_features(points, self.features), y, point_id)

    def surroundings(self, centre: np.ndarray) -> None:
        return None
