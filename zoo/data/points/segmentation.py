"""Segmentation of scans: crops within a budget for training, and every point for scoring."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from zoo.data.base import Description, Splits
from zoo.data.points.clouds import as_data, training_rng
from zoo.data.points.crops import CroppedDataModule, cut, pick_centre
from zoo.data.points.scan_preparation import ScanPreparation, a_few, measured
from zoo.data.points.weights import ClassWeights, require_class_weights, weigh_classes
from zoo.data.preparation import View
from zoo.errors import DataError
from zoo.runtime.documents import Document, Keywords

if TYPE_CHECKING:
    from torch_geometric.data import Data


class Points(NamedTuple):
    pos: np.ndarray
    x: np.ndarray
    y: np.ndarray
    point_id: np.ndarray
    """Each point's place in its file."""

    def take(self, indices: np.ndarray | slice) -> Points:
        return Points(*(array[indices] for array in self))


class Piece(Protocol):
    """What is scored as one sample: a whole scan, or a tile of a large one."""

    @property
    def key(self) -> tuple[int, int]:
        """The same in every run, and different for every piece."""

    @property
    def size(self) -> int: ...

    def read(self) -> Points: ...

    def surroundings(self, centre: np.ndarray) -> Points | None:
        """Points of the neighbouring pieces, into which a crop about `centre` may reach."""


@dataclass(frozen=True)
class Pieces:
    train: list[Piece]
    val: list[Piece]
    test: list[Piece]
    class_names: tuple[str, ...]
    features: int
    mean_over: str = "present"
    """The classes that mIoU averages, as for `Segmentation`."""


class SegmentationDataModule(CroppedDataModule):
    """Base of the datamodules with one class a point. A subclass implements `read`.

    Args:
        balance: Share of the compact crops that are centred on a class drawn uniformly, so that
            rare classes are seen more often.
        class_weights: Weights of the loss: one a class, or "inverse" or "inverse_sqrt" of the
            classes' frequencies among the training points.
    """

    keeps_origin: ClassVar[bool] = True
    """Whether scans are served about their own origin, as radial kernels need."""

    def __init__(
        self,
        *,
        balance: float = 0.0,
        class_weights: ClassWeights = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 0 <= balance <= 1:
            raise DataError(f"balance must be between 0 and 1, not {balance}")
        self._preparation: ScanPreparation | None = None
        self.balance, self.class_weights = balance, require_class_weights(class_weights)

    def serve(self, view: View, model_transform: Callable | None = None) -> None:
        if getattr(model_transform, "radial", False) and not self.keeps_origin:
            raise DataError(
                f"Radial kernels look from the sensor, and {type(self).__name__} centres each "
                "tile, since it knows of none. Set the model's radial to false: its weights serve "
                "that way too."
            )
        super().serve(view, model_transform)

    @abstractmethod
    def read(self) -> Pieces:
        """Return the scans or tiles of each split, and the classes."""

    def _reading(self) -> Document | None:
        """The fields of the preparation that tell how scans are read, if that can be told."""
        return None

    def load(self) -> Splits:
        pieces = self.read()
        train, val, test = self._cap(pieces.train, pieces.val, pieces.test)
        self._measured, self._preparation = a_few(train), None
        self._train, self._used = train, train + val + test
        self._is_subset = self.max_points is not None or len(train) < len(pieces.train)
        self._largest = max(map(self._size, self._used))
        classes = len(pieces.class_names)
        arguments: Keywords = {"num_classes": classes, "class_names": pieces.class_names}
        arguments["mean_over"] = pieces.mean_over
        labels = (self._points(piece).y for piece in train)
        arguments |= weigh_classes(self.class_weights, labels, classes)
        sizes = {"in_channels": pieces.features, "dim": 3, "out_features": classes}
        crops = [
            piece
            for piece in train
            for _ in range(self.crops_per_scan or -(-self._size(piece) // self.crop_points))
        ]
        return Splits(
            Description("segmentation", sizes, arguments, pieces.class_names),
            self._scored(train, self._whole),
            self._scored(val, self._whole),
            {"test": self._scored(test, self._whole)},
            self._augmented(crops, self._crop),
        )

    def preparation(self) -> ScanPreparation | None:
        _ = self.splits
        if self._preparation is None and (reading := self._reading()):
            known = measured(self._points(piece)[:2] for piece in self._measured) | reading
            is_thinned = self.subset == "sample"
            if self.max_points and not is_thinned:
                known["tile_points"] = min(self.max_points, known["tile_points"] or self.max_points)
            self._preparation = ScanPreparation(
                **known, max_points=self.max_points if is_thinned else None
            )
        return self._preparation

    def _size(self, piece: Piece) -> int:
        return min(piece.size, self.max_points or piece.size)

    def _points(self, piece: Piece) -> Points:
        return self._capped(piece, piece.read())

    def _capped(self, piece: Piece, points: Points) -> Points:
        if self.max_points is None:
            return points
        rng = self._rng(*piece.key)
        centre = points.pos[rng.integers(len(points.pos))]
        return points.take(cut(points.pos, self.max_points, self.subset, centre, rng))

    def _as_data(self, piece: Piece, points: Points) -> Data:
        return as_data(**points._asdict())

    def _whole(self, piece: Piece) -> Data:
        return self._as_data(piece, self._points(piece))

    def _training_points(self, piece: Piece, rng: np.random.Generator) -> Points:
        """What a crop is cut from."""
        return self._points(piece)

    def _crop(self, piece: Piece) -> Data:
        rng = training_rng()
        points = self._training_points(piece, rng)
        centre = points.pos[pick_centre(points.y, self.balance, rng)]
        if not self._is_subset and (around := piece.surroundings(centre)) is not None:
            points = Points(*map(np.concatenate, zip(points, around, strict=True)))
        if len(points.y) > self.crop_points:
            points = points.take(cut(points.pos, self.crop_points, self.crop, centre, rng))
        return self._as_data(piece, points)
