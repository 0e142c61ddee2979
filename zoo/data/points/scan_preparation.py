"""What a model of scans knows of its training data: how it is read, and what it was like."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from zoo.data.points.features import statistics
from zoo.data.points.placing import Axis
from zoo.data.preparation import Preparation
from zoo.runtime.documents import Document

SENSOR_FEATURES = {
    "remission": lambda points: points[:, 3],
    "height": lambda points: points[:, 2],
    "range": lambda points: np.sqrt(np.einsum("ij,ij->i", points[:, :3], points[:, :3])) / 50,
}
"""KITTI's features, of float32 rows x, y, z, remission: metres about the sensor, and 0 to 1."""
SENSOR_MOMENTS = {"remission": (0.28, 0.14), "height": (-1.2, 0.8), "range": (0.25, 0.2)}
"""About their means and standard deviations on KITTI's training sequences."""

_MEASURED_SCANS, _MEASURED_POINTS = 4, 2000


@dataclass(frozen=True, eq=False, kw_only=True)
class Scanned(Preparation):
    """Base of the preparations of scans."""

    is_kitti: bool
    """Then `features` are among `SENSOR_FEATURES`, and the points are not moved.
    Otherwise they are attributes, and a sample is centred on its bounding box."""
    features: Sequence[str]
    feature_mean: Sequence[float]
    feature_std: Sequence[float]
    spacing: float
    """As `spacing` gives it for the samples that the model was trained on."""
    up: Axis = "z"
    columns: Sequence[str] | None = None
    floats_per_point: int | None = None
    convert_units: bool = False
    """Whether a LAS file was converted to metres. KITTI's points are in metres anyway."""
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The `Range` that colours and each intensity were brought to."""
    full_scale: float | None = None
    optional_features: Sequence[str] = ()
    """Training has replaced these by constants too, so a file may lack them."""
    standardise_kitti: bool = False
    """Whether KITTI's features are standardised, as attributes always are."""

    @property
    def is_standardised(self) -> bool:
        return self.standardise_kitti or not self.is_kitti


@dataclass(frozen=True, eq=False, kw_only=True)
class ScanPreparation(Scanned):
    """For a class at each point."""

    kind = "scans"

    label_ids: Sequence[int]
    """What the data's files call each class."""
    unlabelled_id: int
    tile_points: int | None
    """Scans were scored in tiles of this size, or whole."""
    max_points: int | None
    """The model saw a random sample of so many points of a tile, or all of them."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PairPreparation(Scanned):
    """For the motion between two scans."""

    kind = "scan pairs"


def sensor_features(points: np.ndarray, names: Sequence[str]) -> np.ndarray:
    x = np.empty((len(points), len(names)), np.float32)
    for column, name in enumerate(names):
        x[:, column] = SENSOR_FEATURES[name](points)
    return x


def spacing(pos: np.ndarray) -> float:
    """The median distance from a point to the nearest other one, or 0 if there is none."""
    from scipy.spatial import cKDTree

    tree = cKDTree(pos, balanced_tree=False)
    gaps, _ = tree.query(pos[:: len(pos) // _MEASURED_POINTS + 1], 8)
    nearest = np.where(gaps > 0, gaps, np.inf).min(1)  # past duplicates
    return float(np.median(nearest[nearest < np.inf])) if nearest.min() < np.inf else 0.0


def a_few(items: list) -> list:
    """Enough of the training scans for `measured`, from all over them."""
    return items[:: -(-len(items) // _MEASURED_SCANS)]


def measured(scans: Iterable[tuple[np.ndarray, np.ndarray]]) -> Document:
    """The fields of `Scanned` that describe the training data, from scans' `pos` and `x`."""
    positions, features = zip(*scans, strict=True)
    mean, std = statistics((x.astype(float) for x in features), None)
    std[std == 0] = 1  # these only describe the data
    typical = float(np.median(list(map(spacing, positions))))
    return {"feature_mean": mean.tolist(), "feature_std": std.tolist(), "spacing": typical}
