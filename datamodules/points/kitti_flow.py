"""KITTI: the motion of each point between two consecutive lidar scans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo.data.base import DataError, Description, Splits
from zoo.data.points.clouds import as_data, training_rng
from zoo.data.points.crops import CroppedDataModule, Cut, cut
from zoo.data.points.kitti_layout import Frame, lidar_poses, split_frames
from zoo.data.points.scan_preparation import PairPreparation, a_few, measured

if TYPE_CHECKING:
    from torch_geometric.data import Data

FORWARDS, BACKWARDS, MOVED = VARIANTS = range(3)


MIN_POINTS = 10
"""An object with fewer points in either scan has no truth."""
_MAX_POINTS = 1000
_INLIER_METRES = 0.1


@dataclass
class _Pair:
    frames: tuple[Frame, Frame]
    ego: np.ndarray
    """[4, 4], from the earlier scan's frame to the later one's."""
    shifts: dict[int, np.ndarray] | None = field(default=None, repr=False)
    """Of the moving objects, in the later scan's frame. Found at the first reading."""


class KITTIFlow(CroppedDataModule):
    """Pairs of SemanticKITTI's scans. `y` is where a point is in the second, minus `pos`.

    Sequence 08 is the test set. A scored pair comes forwards, backwards, and forwards with a seeded
    rigid motion added to the second scan: `variant` is 0, 1 or 2. Training draws all at random.

    A batch is a PyG `Batch` with the first scans in `pos` and the second in `next_pos`. Its `y` is
    `[points, 3]`, in metres. `known` marks the points that have one, and `moving` those of moving
    objects.

    Args:
        batch_size: The number of pairs in a training batch.
        batch_points: Budget of points of the first scans of a training batch, and of the second.
        crops_per_scan: How often each pair is drawn in an epoch.
        crop: A training crop is a "sample" of each whole scan, or "compact": the points of each
            that are nearest to one place, seen from above.
        subset: The same choice for the seeded points that `max_points` keeps.
        added_metres: Longest translation of the added motion.
        added_degrees: Largest rotation of the added motion.
        added_share: Share of the training draws that get an added motion.
        val_sequences: Training sequences that are held out, unless `val_fraction` is 0.
        yaw: Training turns both scans about z by up to this many degrees either way.
        mirror: Axes that training flips half of the time.
    """

    unit = "m"
    crops_per_scan: int

    def __init__(
        self,
        *,
        batch_size: int = 2,
        batch_points: int = 65536,
        crops_per_scan: int = 4,
        crop: Cut = "sample",
        subset: Cut = "sample",
        added_metres: float = 1.0,
        added_degrees: float = 3.0,
        added_share: float = 0.75,
        val_sequences: Sequence[int] = (5,),
        yaw: float = 180.0,
        mirror: str = "y",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            batch_size=batch_size, batch_points=batch_points, crops_per_scan=crops_per_scan,
            crop=crop, subset=subset, yaw=yaw, mirror=mirror, **kwargs,
        )  # fmt: skip
        if min(added_metres, added_degrees, added_share) < 0 or added_share > 1:
            raise DataError("The added motion cannot be negative, nor added_share above 1")
        self._preparation: PairPreparation | None = None
        self.added_metres, self.added_degrees = added_metres, added_degrees
        self.added_share, self.val_sequences = added_share, tuple(val_sequences)

    def load(self) -> Splits:
        frames = split_frames(self.root, self.val_sequences if self.val_fraction else ())
        train, val, test = self._cap(
            *([(pair, variant) for pair in _pairs(part) for variant in VARIANTS] for part in frames)
        )
        pairs = list({id(pair): pair for pair, _ in train}.values())
        self._measured, self._preparation = a_few(pairs), None
        self._used = list(dict.fromkeys(f for pair, _ in train + val + test for f in pair.frames))
        self._largest = self.max_points or self.batch_points
        return Splits(
            Description("flow", {"in_channels": 1, "dim": 3, "out_features": 3}),
            self._scored(train, self._fixed),
            self._scored(val, self._fixed),
            {"test": self._scored(test, self._fixed)},
            self._augmented(pairs * self.crops_per_scan, self._drawn),
        )

    def sources(self) -> list[Path | str]:
        folders = dict.fromkeys(frame.folder for frame in self._used)
        poses = [folder / name for folder in folders for name in ("poses.txt", "calib.txt")]
        return [*poses, *(source for frame in self._used for source in frame.sources)]

    def preparation(self) -> PairPreparation:
        _ = self.splits
        if self._preparation is None:
            firsts = (self._read(pair)[0][0][0] for pair in self._measured)
            known = measured((points[:, :3], points[:, 3:]) for points in firsts)
            self._preparation = PairPreparation(is_kitti=True, features=("remission",), **known)
        return self._preparation

    def _fixed(self, item: tuple[_Pair, int]) -> Data:
        pair, variant = item
        added = np.eye(4)
        if variant == MOVED:
            rng = self._rng(*pair.frames[0].key, variant)
            added = random_motion(self.added_metres, self.added_degrees, rng)
        return self._build(pair, variant == BACKWARDS, added, variant=np.array([variant]))

    def _drawn(self, pair: _Pair) -> Data:
        rng = training_rng()
        added = np.eye(4)
        if rng.random() < self.added_share:
            added = random_motion(self.added_metres, self.added_degrees, rng)
        return self._build(pair, rng.random() < 0.5, added, rng)

    def _build(
        self,
        pair: _Pair,
        backwards: bool,
        added: np.ndarray,
        crop_rng: np.random.Generator | None = None,
        variant: np.ndarray | None = None,
    ) -> Data:
        scans, shifts = self._read(pair)
        ego = pair.ego
        if backwards:
            scans, ego = scans[::-1], np.linalg.inv(ego)
            shifts = {label: -ego[:3, :3] @ shift for label, shift in shifts.items()}
        if crop_rng is not None:
            scans = _cut_both(scans, self.crop_points, self.crop, crop_rng)
        (points, labels), (next_points, _) = scans
        target, moving = move(points[:, :3], ego), is_moving(labels)
        known = ~moving
        for label, shift in shifts.items():
            members = labels == label
            target[members] += shift
            known |= members
        return as_data(
            pos=points[:, :3],
            x=points[:, 3:],
            next_pos=move(next_points[:, :3], added),
            next_x=next_points[:, 3:],
            y=move(target, added) - points[:, :3],
            moving=moving,
            known=known,
            variant=variant,
        )

    def _read(self, pair: _Pair) -> tuple[list, dict[int, np.ndarray]]:
        """Both scans within `max_points`, and the objects' shifts, found from all their points."""
        scans = [frame.read()[:2] for frame in pair.frames]
        if pair.shifts is None:
            (points, labels), (next_points, next_labels) = scans
            warped = move(points[:, :3], pair.ego)
            pair.shifts = object_shifts(warped, labels, next_points[:, :3], next_labels)
        rng = self._rng(*pair.frames[0].key)
        return _cut_both(scans, self.max_points, self.subset, rng), pair.shifts


def _cut_both(scans: list, count: int | None, how: Cut, rng: np.random.Generator) -> list:
    """Both are cut about the same coordinates, so that the cut tells nothing of the motion."""
    if count is None:
        return scans
    centre = rng.choice(scans[0][0])
    kept = [cut(points, count, how, centre, rng) for points, _ in scans]
    return [
        (points[part], labels[part]) for (points, labels), part in zip(scans, kept, strict=True)
    ]


def _pairs(frames: list[Frame]) -> list[_Pair]:
    folders = sorted({frame.folder for frame in frames})
    poses = {folder: lidar_poses(folder) for folder in folders}
    pairs = []
    for first, second in pairwise(frames):
        sequence, number = first.key
        if second.key != (sequence, number + 1):
            continue
        pose = poses[first.folder]
        if number + 1 >= len(pose):
            raise DataError(
                f"{first.folder / 'poses.txt'} has {len(pose)} poses, and none for {second.scan}"
            )
        pairs.append(_Pair((first, second), np.linalg.inv(pose[number + 1]) @ pose[number]))
    if frames and not pairs:
        raise DataError(f"{', '.join(map(str, folders))}: no two scans have consecutive numbers")
    return pairs


def is_moving(labels: np.ndarray) -> np.ndarray:
    return (labels & 0xFFFF >= 252) & (labels & 0xFFFF <= 259)


def move(pos: np.ndarray, motion: np.ndarray) -> np.ndarray:
    return pos @ motion[:3, :3].T + motion[:3, 3]


def random_motion(metres: float, degrees: float, rng: np.random.Generator) -> np.ndarray:
    """A rigid motion [4, 4]: direction and axis uniform on the sphere, sizes uniform from 0."""
    from scipy.spatial.transform import Rotation

    direction, axis = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
    motion = np.eye(4)
    motion[:3, :3] = Rotation.from_rotvec(axis * rng.uniform(0, degrees), degrees=True).as_matrix()
    motion[:3, 3] = direction * rng.uniform(0, metres)
    return motion


def object_shifts(
    pos: np.ndarray, labels: np.ndarray, next_pos: np.ndarray, next_labels: np.ndarray
) -> dict[int, np.ndarray]:
    """The shift of each moving object that both scans show, by label. Both are in one frame."""
    shifts = {}
    for label in np.unique(labels[is_moving(labels)]):
        before, after = pos[labels == label], next_pos[next_labels == label]
        if label >> 16 and min(len(before), len(after)) >= MIN_POINTS:  # instance 0 is "none"
            shifts[int(label)] = register(before, after)
    return shifts


def register(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The level shift t that lays one partial view of an object on another.

    It minimises the sum of log(1 + d^2 / s^2) over the distances d from each point of either view
    to the nearest of the other, so that parts which only one view shows hardly pull, as they do on
    a centroid. Iteratively reweighted closest points, from the best of a few starts.
    """
    from scipy.spatial import cKDTree

    before_tree, after_tree = cKDTree(before), cKDTree(after)
    some_before, some_after = (view[:: len(view) // _MAX_POINTS + 1] for view in (before, after))

    def gaps(shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ahead = after[after_tree.query(some_before + shift)[1]] - some_before
        behind = some_after - before[before_tree.query(some_after - shift)[1]]
        gap = np.concatenate([ahead, behind]) - shift
        return gap, 1 + (gap**2).sum(1) / _INLIER_METRES**2

    level = np.array([1.0, 1.0, 0.0])
    shares = (0.02, 0.5, 0.98)
    starts = (np.quantile(after, shares, axis=0) - np.quantile(before, shares, axis=0)) * level
    shift = min(starts, key=lambda start: np.log(gaps(start)[1]).sum())
    for _ in range(50):
        gap, misfit = gaps(shift)
        step = np.average(gap, axis=0, weights=1 / misfit) * level
        shift = shift + step
        if np.linalg.norm(step) < 2e-4:
            break
    return shift
