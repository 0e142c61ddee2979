"""SemanticKITTI's folders, classes, poses and split."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from zoo.data.points.readers.arrays import read_bin, read_label, require_same_count
from zoo.errors import DataError

log = logging.getLogger(__name__)

RAW_IDS = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (20, 13, 16, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
"""The ids in label files of each class. The first is the one that a submission uses."""
IGNORED_IDS = (0, 1, 52, 99)
TRAINING_SEQUENCES = (0, 1, 2, 3, 4, 5, 6, 7, 9, 10)
TEST_SEQUENCE = 8


@dataclass(frozen=True)
class Frame:
    scan: Path

    @property
    def folder(self) -> Path:
        return self.scan.parents[1]

    @property
    def key(self) -> tuple[int, int]:
        """The numbers of the sequence and of the frame."""
        return int(self.folder.name), int(self.scan.stem)

    @property
    def label_file(self) -> Path:
        return self.folder / "labels" / f"{self.scan.stem}.label"

    @property
    def sources(self) -> list[Path | str]:
        """Its numbers decide its split, and seed its subsets."""
        return [self.scan, self.label_file, str(self.key)]

    def read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The finite points [n, 4], their raw labels, and their places in the file."""
        points, labels = read_bin(self.scan), read_label(self.label_file)
        require_same_count(len(labels), self.label_file, len(points), self.scan)
        if np.isfinite(points).all():
            return points, labels, np.arange(len(points))
        kept = np.flatnonzero(np.isfinite(points).all(1))
        if not len(kept):
            raise DataError(f"{self.scan} has no point that is not NaN")
        log.warning("%s: left out %d points that are NaN", self.scan, len(points) - len(kept))
        return points[kept], labels[kept], kept


def split_frames(
    root: Path, val_sequences: Sequence[int]
) -> tuple[list[Frame], list[Frame], list[Frame]]:
    """The frames for training, for validation and for the test."""
    if wrong := set(val_sequences) - set(TRAINING_SEQUENCES):
        raise DataError(
            f"val_sequences must be among {TRAINING_SEQUENCES}, not {sorted(wrong)}: "
            "08 is the test set, and later ones have no labels."
        )
    folder = _find_sequences(root)
    frames = {number: _frames(folder, number) for number in (*TRAINING_SEQUENCES, TEST_SEQUENCE)}
    for number in (TEST_SEQUENCE, *val_sequences):
        if not frames[number]:
            use = "the test set" if number == TEST_SEQUENCE else "among val_sequences"
            raise DataError(f"{folder}/{number:02}/velodyne has no scans, and is {use}")
    training = [number for number in TRAINING_SEQUENCES if number not in val_sequences]
    train = [frame for number in training for frame in frames[number]]
    if not train:
        raise DataError(f"{folder} has no scans in the training sequences {training}")
    if missing := [number for number in training if not frames[number]]:
        log.warning("%s lacks the sequences %s: training goes without them", folder, missing)
    val = [frame for number in sorted(set(val_sequences)) for frame in frames[number]]
    return train, val, frames[TEST_SEQUENCE]


def lidar_poses(folder: Path) -> np.ndarray:
    """[frames, 4, 4], from a scan's frame to its sequence's: inv(Tr) @ P @ Tr."""
    calibration, poses = folder / "calib.txt", folder / "poses.txt"
    entries = {
        name.strip().lower(): numbers
        for name, _, numbers in (line.partition(":") for line in _lines(calibration))
    }
    if "tr" not in entries:
        raise DataError(
            f"{calibration} has no line 'Tr:', the map from lidar to camera. "
            "Take it from KITTI odometry's calibration files (data_odometry_calib.zip)."
        )
    to_camera = _matrix(entries["tr"], f"{calibration}, Tr")
    cameras = [_matrix(line, f"{poses}, pose {i}") for i, line in enumerate(_lines(poses))]
    return np.linalg.inv(to_camera) @ np.reshape(cameras, (-1, 4, 4)) @ to_camera


def _find_sequences(root: Path) -> Path:
    for folder in (root / "semantickitti", root):
        for sequences in (folder / "sequences", folder / "dataset" / "sequences"):
            if sequences.is_dir():
                return sequences
    if root.name == "sequences" and root.is_dir():
        return root
    raise DataError(
        f"{root} has no folder semantickitti/sequences. KITTI needs a registration, so get the "
        "scans, calibration and labels through semantic-kitti.org, and unpack them there."
    )


def _frames(folder: Path, number: int) -> list[Frame]:
    scans = sorted((folder / f"{number:02}" / "velodyne").glob("*.bin"))
    frames = [Frame(scan) for scan in scans if scan.stem.isdecimal()]
    for frame in frames:
        if not frame.label_file.is_file():
            raise DataError(f"{frame.scan} has no labels: {frame.label_file} is missing")
    return frames


def _lines(path: Path) -> list[str]:
    if not path.is_file():
        raise DataError(f"{path} is missing, and the motion between scans comes from it")
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    return [line for line in lines if line.strip()]


def _matrix(text: str, where: str) -> np.ndarray:
    try:
        rows = np.array(text.split(), float).reshape(3, 4)
    except ValueError:
        raise DataError(f"{where}: expected 12 numbers, found {text.strip()[:60]!r}") from None
    if not np.isfinite(rows).all() or abs(np.linalg.det(rows[:, :3]) - 1) > 0.01:
        raise DataError(f"{where}: the 12 numbers are no rigid motion")
    return np.vstack([rows, [0, 0, 0, 1]])
