"""KITTI: the motion of each point between two consecutive lidar scans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, cycle, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from datamodules.points.made_up_motion import displaced, draw_motions, is_ground
from zoo.data.base import Description, Splits
from zoo.data.points.clouds import as_data, training_rng
from zoo.data.points.crops import CroppedDataModule, Cut, cut
from zoo.data.points.kitti_layout import TRAINING_SEQUENCES, Frame, lidar_poses, split_frames
from zoo.data.points.scan_preparation import PairPreparation, a_few, measured
from zoo.errors import DataError

if TYPE_CHECKING:
    from torch_geometric.data import Data

    from datamodules.points.rescanning import Lidar

FORWARDS, BACKWARDS, MOVED, DISPLACED, RESCANNED, OTHER_LIDAR, STILL = range(7)
VARIANTS = FORWARDS, BACKWARDS, MOVED
"""Those in which a real pair is scored. The others are made up from it."""

MIN_POINTS = 10
"""An object with fewer points in either scan has no truth."""
FAST_METRES = 0.5
_MAX_POINTS = 1000
_INLIER_METRES = 0.1
_MOVING_SHARE = 0.5
"""Of the objects of a made-up pair."""


@dataclass
class _Pair:
    frames: tuple[Frame, Frame]
    ego: np.ndarray
    """[4, 4], from the earlier scan's frame to the later one's."""
    shifts: dict[int, np.ndarray] | None = field(default=None, repr=False)
    """Of the moving objects, in the later scan's frame. Found at the first reading."""


class _Item(NamedTuple):
    pair: _Pair
    variant: int
    draw: int = 0


class _Scene(NamedTuple):
    """Two scans, each as its points `[n, 4]` and their labels, and all that moves between them."""

    scans: list[tuple[np.ndarray, np.ndarray]]
    ego: np.ndarray
    motions: dict[int, np.ndarray]
    """Of the objects, by label. They follow `ego`, in the second scan's frame."""

    def then(self, added: np.ndarray) -> _Scene:
        """Return it with the second scan in another frame."""
        first, (points, labels) = self.scans
        second = np.column_stack([move(points[:, :3], added), points[:, 3:]]), labels
        back = np.linalg.inv(added)
        motions = {label: added @ motion @ back for label, motion in self.motions.items()}
        return _Scene([first, second], added @ self.ego, motions)

    def backwards(self) -> _Scene:
        back = np.linalg.inv(self.ego)
        motions = {n: back @ np.linalg.inv(motion) @ self.ego for n, motion in self.motions.items()}
        return _Scene(self.scans[::-1], back, motions)

    def without_ground(self) -> _Scene:
        return self._replace(scans=[(p[~is_ground(n)], n[~is_ground(n)]) for p, n in self.scans])


class KITTIFlow(CroppedDataModule):
    """Pairs of SemanticKITTI's scans. `y` is where a point is in the second, minus `pos`.

    Sequence 08 is the test set. A scored pair comes forwards, backwards, and forwards with a seeded
    rigid motion added to the second scan: `variant` is 0, 1 or 2. Training draws all at random.

    A batch is a PyG `Batch` with the first scans in `pos` and the second in `next_pos`. Its `y` is
    `[points, 3]`, in metres. `known` marks the points that have one, `moving` those of moving
    objects, and `fast` those that move by half a metre or more beside the scene.

    Static and unlabelled points move by the poses. A moving object also gets the one level shift
    that registers its two views, so its turning and bending are not modelled.

    Args:
        made_up: Further training pairs for each real one, in which labelled objects make known
            motions. They are displaced in the real second scan, or the scene is scanned twice by
            a simulated lidar. This adds the test sets "test_other_lidar" and "test_still".
        held_out: Training sequences that are kept for the test set "test_held_out". Little moves
            at the start of sequence 08.
        redraw: Draw each training sample anew. If false, training takes the pairs as they are
            scored, so that what a model's transform has found is kept between epochs. That takes
            about 10 MB a pair, and up to 5% of the free memory.
        remission: Serve it as the one feature. If false, there is none.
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
        made_up: int = 0,
        held_out: Sequence[int] = (),
        redraw: bool = True,
        remission: bool = True,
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
        if made_up < 0:
            raise DataError(f"made_up must not be negative, not {made_up}")
        if wrong := set(held_out) - set(TRAINING_SEQUENCES):
            raise DataError(f"held_out must be among {TRAINING_SEQUENCES}, not {sorted(wrong)}")
        self._preparation: PairPreparation | None = None
        self.made_up, self.held_out = made_up, tuple(held_out)
        self.redraw, self.remission = redraw, remission
        self.added_metres, self.added_degrees = added_metres, added_degrees
        self.added_share, self.val_sequences = added_share, tuple(val_sequences)

    def load(self) -> Splits:
        val_sequences = self.val_sequences if self.val_fraction else ()
        if both := set(val_sequences) & set(self.held_out):
            raise DataError(f"The sequences {sorted(both)} are in both val_sequences and held_out")
        frames = split_frames(self.root, [*val_sequences, *self.held_out])
        real, apart, tested = map(_pairs, frames)
        held = [pair for pair in apart if pair.frames[0].key[0] in self.held_out]
        checked = [pair for pair in apart if pair.frames[0].key[0] not in self.held_out]
        kinds = [*VARIANTS, *islice(cycle([DISPLACED, RESCANNED]), self.made_up)]
        train, val, test = self._cap(
            _items(real, kinds), _items(checked, kinds), _items(tested, VARIANTS)
        )
        further = {"test_held_out": _items(held, VARIANTS)}
        if self.made_up:
            further["test_other_lidar"] = _items(tested + held, [OTHER_LIDAR] * 2)
            further["test_still"] = _items(tested + held, [STILL])
        tests = {"test": test}
        tests |= {name: self._sample(s, self.max_test_samples) for name, s in further.items() if s}
        pairs = list({id(item.pair): item.pair for item in train}.values())
        self._measured, self._preparation = a_few(pairs), None
        used = chain(train, val, *tests.values())
        self._used = list(dict.fromkeys(frame for item in used for frame in item.pair.frames))
        self._largest = self.max_points or self.batch_points
        drawn = _items(pairs, [FORWARDS]) * self.crops_per_scan
        drawn += [item for item in train if item.variant not in VARIANTS]
        return Splits(
            Description("flow", {"in_channels": int(self.remission), "dim": 3, "out_features": 3}),
            self._scored(train, self._fixed),
            self._scored(val, self._fixed),
            {name: self._scored(items, self._fixed) for name, items in tests.items()},
            self._augmented(drawn, self._drawn) if self.redraw else None,
        )

    def sources(self) -> list[Path | str]:
        folders = dict.fromkeys(frame.folder for frame in self._used)
        poses = [folder / name for folder in folders for name in ("poses.txt", "calib.txt")]
        return [*poses, *(source for frame in self._used for source in frame.sources)]

    def preparation(self) -> PairPreparation:
        _ = self.splits
        if self._preparation is None:
            firsts = (self._kept(pair, _real(pair)).scans[0][0] for pair in self._measured)
            known = measured((points[:, :3], points[:, self._features]) for points in firsts)
            features = ("remission",) if self.remission else ()
            self._preparation = PairPreparation(is_kitti=True, features=features, **known)
        return self._preparation

    @property
    def _features(self) -> slice:
        return slice(3, 4 if self.remission else 3)

    def _fixed(self, item: _Item) -> Data:
        pair, variant, draw = item
        is_real = variant in VARIANTS
        rng = self._rng(*pair.frames[0].key, variant, *([] if is_real else [draw]))
        scene = self._kept(pair, _real(pair) if is_real else _made_up(pair, variant, rng))
        if variant == BACKWARDS:
            scene = scene.backwards()
        if variant == MOVED:
            scene = scene.then(random_motion(self.added_metres, self.added_degrees, rng))
        return self._sample_of(scene, np.array([variant]))

    def _drawn(self, item: _Item) -> Data:
        (pair, variant, _), rng = item, training_rng()
        scene = _real(pair) if variant in VARIANTS else _made_up(pair, variant, rng)
        scene, added = self._kept(pair, scene), np.eye(4)
        if rng.random() < self.added_share:
            added = random_motion(self.added_metres, self.added_degrees, rng)
        if rng.random() < 0.5:
            scene = scene.backwards()
        scene = scene._replace(scans=_cut_both(scene.scans, self.crop_points, self.crop, rng))
        return self._sample_of(scene.then(added))

    def _kept(self, pair: _Pair, scene: _Scene) -> _Scene:
        rng = self._rng(*pair.frames[0].key)
        return scene._replace(scans=_cut_both(scene.scans, self.max_points, self.subset, rng))

    def _sample_of(self, scene: _Scene, variant: np.ndarray | None = None) -> Data:
        (points, labels), (next_points, _) = scene.scans
        rigid = move(points[:, :3], scene.ego)
        target = displaced(rigid, labels, scene.motions)
        has_motion = np.isin(labels, list(scene.motions))
        return as_data(
            pos=points[:, :3],
            x=points[:, self._features],
            next_pos=next_points[:, :3],
            next_x=next_points[:, self._features],
            y=target - points[:, :3],
            moving=has_motion | is_moving(labels),
            fast=np.linalg.norm(target - rigid, axis=1) >= FAST_METRES,
            known=has_motion | ~is_moving(labels),
            variant=variant,
        )


def _items(pairs: list[_Pair], variants: Sequence[int]) -> list[_Item]:
    return [_Item(pair, variant, n) for pair in pairs for n, variant in enumerate(variants)]


def _real(pair: _Pair) -> _Scene:
    scans = [frame.read()[:2] for frame in pair.frames]
    if pair.shifts is None:
        (points, labels), (next_points, next_labels) = scans
        warped = move(points[:, :3], pair.ego)
        pair.shifts = object_shifts(warped, labels, next_points[:, :3], next_labels)
    return _Scene(scans, pair.ego, {label: _shift(by) for label, by in pair.shifts.items()})


def _made_up(pair: _Pair, variant: int, rng: np.random.Generator) -> _Scene:
    from datamodules.points.rescanning import Lidar

    if variant == STILL:
        return _rescanned(pair.frames[0], np.eye(4), Lidar(64), 0, rng)
    if variant == OTHER_LIDAR:
        lidar = Lidar(32, 1024, (-25, 5), noise=0.02)
        scene = _rescanned(pair.frames[0], pair.ego, lidar, _MOVING_SHARE, rng)
        return scene.then(np.linalg.inv(scene.ego)).without_ground()
    if variant == DISPLACED:
        scene = _displaced(_real(pair).backwards() if rng.random() < 0.5 else _real(pair), rng)
    else:
        beams, columns = int(2 ** rng.uniform(4, 6.2)), int(rng.integers(900, 2100))
        lidar = Lidar(beams, columns, (-24, rng.uniform(2, 4)), rng.uniform(0.005, 0.025))
        ego = pair.ego if rng.random() < 0.7 else np.eye(4)
        scene = _rescanned(pair.frames[rng.integers(2)], ego, lidar, _MOVING_SHARE, rng)
    return scene.without_ground() if rng.random() < 0.35 else scene


def _displaced(scene: _Scene, rng: np.random.Generator) -> _Scene:
    """Parked objects move in the second scan, whose points the real sensor has sampled anew."""
    first, (points, labels) = scene.scans
    objects = _objects(np.where(is_moving(labels), 0, labels), _MOVING_SHARE, rng)
    motions = draw_motions(points[:, :3], labels, objects, rng)
    points = np.column_stack([displaced(points[:, :3], labels, motions), points[:, 3:]])
    return _Scene([first, (points, labels)], scene.ego, scene.motions | motions)


def _rescanned(
    frame: Frame, ego: np.ndarray, lidar: Lidar, share: float, rng: np.random.Generator
) -> _Scene:
    """The lidar scans a frame's surfaces before and after it and a share of the objects move."""
    points, labels, patches = _surfaces(frame, frame.scan.stat().st_mtime_ns)
    motions = draw_motions(points[:, :3], labels, _objects(labels, share, rng), rng)
    mounting = _shift(rng.uniform([-0.2, -0.2, -0.3], [0.2, 0.2, 0.1]))
    scans = []
    for pose, seen in (mounting, patches), (ego @ mounting, displaced(patches, labels, motions)):
        pos, rows = lidar.scan(displaced(seen, np.zeros(len(seen)), {0: pose}), rng)
        if not len(pos):
            raise DataError(f"{frame.scan} is no whole lidar scan: set made_up to 0")
        # What moved in the real scan stands still here, unless it has drawn a motion.
        still = np.where(is_moving(labels[rows]), labels[rows] | 0xFFFF, labels[rows])
        own = np.where(np.isin(labels[rows], list(motions)), labels[rows], still)
        scans.append((np.column_stack([pos, points[rows, 3:]]), own))
    pose, back = ego @ mounting, np.linalg.inv(ego @ mounting)
    return _Scene(scans, ego, {label: pose @ motion @ back for label, motion in motions.items()})


@lru_cache(maxsize=32)
def _surfaces(frame: Frame, written: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    from datamodules.points.rescanning import patches_of

    points, labels, _ = frame.read()
    return points, labels, patches_of(points[:, :3], labels, is_ground(labels))


def _objects(labels: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """The labels of a random share of the instances."""
    instances, sizes = np.unique(labels[labels >> 16 > 0], return_counts=True)
    return instances[(sizes >= MIN_POINTS) & (rng.random(len(sizes)) < share)]


def _shift(by: np.ndarray) -> np.ndarray:
    motion = np.eye(4)
    motion[:3, 3] = by
    return motion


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
