"""A user's scans, with a class for each point."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from datamodules.points.tiled_scan import Reading, Tile, TiledScan
from zoo.data.in_memory import check_test_fraction
from zoo.data.points.cache import fetch_array
from zoo.data.points.copies import copy_links, groups_of, overlap_links
from zoo.data.points.features import normal_columns, require_names
from zoo.data.points.labels import IGNORED, LABEL_FOLDER, assign_classes
from zoo.data.points.listing import (
    SPLIT_NAMES,
    own_folder,
    point_files,
    require_one_format,
    settle_splits,
    split_of,
)
from zoo.data.points.placing import Axis, box_centre, on_grids, require_axis
from zoo.data.points.ranges import Range, on_one_scale, require_full_scale
from zoo.data.points.readers.contents import read_text
from zoo.data.points.segmentation import Piece, Pieces, Points, SegmentationDataModule
from zoo.errors import DataError
from zoo.runtime.documents import Document

if TYPE_CHECKING:
    from torch_geometric.data import Data

log = logging.getLogger(__name__)


class LabelledScans(SegmentationDataModule):
    """Labelled point files or Pointcept folders under `root` or `root`/scans.

    Whole scans are split, by lists, by folders named train, val and test, or else by the seed. They
    are scored in tiles of a crop's size. A sample's `pos + origin` are its file's coordinates,
    in metres if the file states its unit.

    A batch is a PyG `Batch` with `pos` `[points, 3]`, the features `x`, and a class `y` for each
    point, which is -1 where the point is ignored.

    Args:
        label_field: The attribute that holds the labels. By default a file beside the scan, then
            a field such as label, class, classification or segment.
        label_suffix: What follows a scan's stem in the name of its labels, such as "_gt.txt".
            By default .label, .labels or .seg.
        class_map: The ids of each class, as in {ground: [2], plant: [3, 4, 5]}. By default each id
            is a class.
        ignore: Ids of points that are neither trained on nor scored.
        features: Attributes of the points that become `x`, standardised. Normals stay as they are.
        split_lists: Text files that name the scans, or folders of scans, of "train", "val" and
            "test". By default train.txt, val.txt and test.txt, among the scans or in `root`.
        test_fraction: Share of the scans that is tested on, where nothing gives a test set.
        up: The axis that points up in the files.
        columns: A name for each column of text, .npy and .bin files, among them x, y and z.
        floats_per_point: The number of columns of .bin files that do not have KITTI's four.
        convert_units: Convert a LAS file to metres, and colours and intensities to one scale.
        full_scale: The value of white, or of full intensity, in files whose type leaves it open. It
            is asked for where the files seem to differ in it.
        cache_dir: Folder of the tiled scans. By default in the user's cache folder.

    Example:
        ```python
        data = LabelledScans(root="survey", class_map={"ground": [2], "plant": [3, 4, 5]})
        ```
    """

    keeps_origin = False

    def __init__(
        self,
        *,
        label_field: str | None = None,
        label_suffix: str | None = None,
        class_map: dict[str, int | list[int]] | None = None,
        ignore: int | Sequence[int] = (-1,),
        features: Sequence[str] = (),
        split_lists: dict[str, str | Path] | None = None,
        test_fraction: float = 0.2,
        up: Axis = "z",
        columns: Sequence[str] | None = None,
        floats_per_point: int | None = None,
        convert_units: bool = True,
        full_scale: float | None = None,
        cache_dir: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if label_field and label_suffix:
            raise DataError("Labels come from label_field or from label_suffix: set only one")
        if unknown := set(split_lists or ()) - set(SPLIT_NAMES):
            raise DataError(f"split_lists has the keys train, val and test, not {sorted(unknown)}")
        features, up = require_names(features), require_axis(up)
        self.reading = Reading(
            label_field, label_suffix, features, up, columns, floats_per_point, convert_units
        )
        self.full_scale = require_full_scale(full_scale)
        self.class_map, self.split_lists = class_map, split_lists
        self.ignore = (ignore,) if isinstance(ignore, int) else tuple(ignore)
        self.test_fraction, self.cache_dir = check_test_fraction(test_fraction), cache_dir
        self._root_is_given = bool(kwargs.get("root"))

    def read(self) -> Pieces:
        folder = own_folder(self.root, "scans", self._root_is_given)
        self.files, splits = self._given_splits(folder)
        """The scans, in the order of the samples' `scan_id`."""
        entries, files = self.reading.prepare(self.files, self.crop_points, self.cache_dir)

        def stored(name: str) -> list[np.ndarray]:
            return [fetch_array(entry, name) for entry in entries.values()]

        ids = dict(zip(self.files, (own.tolist() for own in stored("ids")), strict=True))
        self.class_of, class_names = assign_classes(ids, self.class_map, self.ignore)
        if self.trained:
            labels = dict(enumerate(self.trained_labels(class_names))) | {IGNORED: IGNORED}
            self.class_of = {raw: labels[index] for raw, index in self.class_of.items()}
            class_names = self.trained_classes
        classes = [np.array([self.class_of[raw] for raw in own], np.int64) for own in ids.values()]
        has = np.array([np.isin(np.arange(len(class_names)), own) for own in classes])
        columns = _same_features(entries)
        factors = np.ones((len(entries), len(columns)))
        self._ranges: dict[str, Range] = {}
        if self.reading.convert_units:
            ranges, trained = np.array(stored("ranges")), getattr(self.trained, "ranges", None)
            factors, self._ranges = on_one_scale(
                self.files, ranges, columns, self.full_scale, trained
            )
        self.unit = "m" if np.any(stored("is_converted")) else type(self).unit

        links = copy_links(np.array(stored("signature")), factors), overlap_links(stored("sketch"))
        splits = self._split(splits, *links, has, folder)
        self._sources = [*files, *splits.tolist()]
        for split, outcome in {"train": "cannot be learned", "test": "are not scored"}.items():
            absent = np.array(class_names)[~has[splits == split].any(0)].tolist()
            if absent and (split == "test" or not self.trained):
                log.warning("No %s scan has the classes %s, so they %s", split, absent, outcome)

        self._normals = normal_columns(columns)
        scans = zip(entries.values(), factors, splits, strict=True)
        self.feature_mean, self.feature_std = self._statistics(
            self.reading.features,
            (fetch_array(entry, "x") * own for entry, own, split in scans if split == "train"),
        )
        tiles: dict[str, list[Piece]] = defaultdict(list)
        for number, entry in enumerate(entries.values()):
            mean, std = self.feature_mean / factors[number], self.feature_std / factors[number]
            scan = TiledScan(number, entry, classes[number], mean, std)
            tiles[splits[number]] += [Tile(scan, index) for index in range(len(scan.boxes))]
        return Pieces(tiles["train"], tiles["val"], tiles["test"], class_names, len(columns))

    def sources(self) -> Sequence[Path | str]:
        return self._sources

    def _reading(self) -> Document:
        ids: dict[int, int] = {}
        for raw, index in self.class_of.items():
            ids.setdefault(index, raw)
        unused = IGNORED if IGNORED not in self.class_of else min(self.class_of) - 1
        return {
            "is_kitti": False,
            "features": self.reading.features,
            "feature_mean": self.feature_mean.tolist(),
            "feature_std": self.feature_std.tolist(),
            "up": self.reading.up,
            "columns": self.reading.columns,
            "floats_per_point": self.reading.floats_per_point,
            "convert_units": self.reading.convert_units,
            "ranges": self._ranges,
            "full_scale": self.full_scale,
            "label_ids": [
                ids.get(index, unused) for index in range(len(self.description.class_names))
            ],
            "unlabelled_id": ids.get(IGNORED, unused),
            "tile_points": self.crop_points,
        }

    def _as_data(self, piece: Piece, points: Points) -> Data:
        origin = on_grids(box_centre(points.pos), self.model_transform)
        cloud = super()._as_data(piece, points._replace(pos=points.pos - origin))
        cloud.origin, cloud.scan_id = torch.from_numpy(origin)[None], torch.tensor([piece.key[0]])
        return cloud

    def _given_splits(self, folder: Path) -> tuple[list[Path], np.ndarray]:
        """The scans, and the split of each. It is "train" unless a list or a folder names it."""
        lists = self._lists(folder)
        suffix = self.reading.label_suffix
        scans = [
            path
            for path in point_files(folder)
            if path not in lists.values()
            and LABEL_FOLDER not in path.relative_to(folder).parts[:-1]
            and not (suffix and path.name.endswith(suffix))
        ]
        named = _listed(scans, lists, folder) if lists else {s: split_of(s, folder) for s in scans}
        if len(named) < 2:
            raise DataError(
                f"{folder} has {len(named)} scans, and training and testing need one each. "
                "Cut a single survey into several files."
            )
        require_one_format(named, ", or set label_suffix if it holds the other's labels")
        splits = settle_splits(list(named), list(named.values()), folder)
        if "test" not in splits:
            log.info("%s has no list or folder of test scans, so the seed draws them", folder)
        if not self.val_fraction:
            splits[splits == "val"] = "train"
        return list(named), splits

    def _split(
        self,
        given: np.ndarray,
        copies: np.ndarray,
        overlaps: np.ndarray,
        has: np.ndarray,
        folder: Path,
    ) -> np.ndarray:
        """Draw the splits that were not given. `has` tells the classes of each scan."""
        originals = groups_of(len(given), copies)
        splits = self._apart(given, originals)
        if self.split != "random":
            self._leave_out_overlaps(splits, overlaps[np.not_equal(*originals[overlaps].T)])
        groups = groups_of(len(given), copies, overlaps)
        if "test" not in splits:
            self._note_own_draw()
        for key, (split, share) in enumerate(
            [("test", self.test_fraction), ("val", self.val_fraction)]
        ):
            if split not in splits:
                pool = self._rng(key).permutation(np.flatnonzero(splits == "train"))
                held = min(math.ceil(round(len(pool) * share, 6)), len(pool) - 1)
                splits[self._drawn(split, pool, held, groups, has)] = split
        if "test" not in splits:
            raise DataError(
                f"{folder} has one training scan, or only copies and overlapping parts of one, and "
                "so none to test on. Cut it into parts that share no points, or list the splits."
            )
        return splits

    def _leave_out_overlaps(self, splits: np.ndarray, overlaps: np.ndarray) -> None:
        """Unlist each scan that shares points with one that the user has held out from it."""
        scans, others = np.vstack([overlaps, overlaps[:, ::-1]]).T
        for split, later in ("val", ["test"]), ("train", ["val", "test"]):
            shares = (splits[scans] == split) & np.isin(splits[others], later)
            if not shares.any():
                continue
            example = f"{self.files[scans[shares][0]]} does with {self.files[others[shares][0]]}"
            splits[left_out := np.unique(scans[shares])] = ""
            if "train" not in splits:
                raise DataError(
                    f"Every training scan shares points with a held-out one, as {example}. Cut "
                    "them without a buffer, or pass --data.split random to use them as they are."
                )
            message = "Left out %d %s scans that share points with a held-out one, as %s"
            log.warning(message, len(left_out), split, example)

    def _drawn(
        self, split: str, pool: np.ndarray, held: int, groups: np.ndarray, has: np.ndarray
    ) -> np.ndarray:
        if self.split == "random" or not held:
            return pool[:held]
        if split == "val":
            return covering(pool, held, held, groups, has)
        chosen = covering(pool, held, max(held, len(pool) // 2), groups, has)
        return chosen if len(chosen) else least_missed(pool, groups, has)

    def _lists(self, folder: Path) -> dict[str, Path]:
        if self.split_lists is None:
            files = sorted(self.root.iterdir()) + sorted(folder.iterdir())  # the nearer ones win
            files = [file for file in files if file.suffix.lower() == ".txt"]
            return {SPLIT_NAMES[f.stem.lower()]: f for f in files if f.stem.lower() in SPLIT_NAMES}
        lists = {}
        for name, given in self.split_lists.items():
            places = [base / Path(given).expanduser() for base in (folder, self.root, Path())]
            if (file := next(filter(Path.is_file, places), None)) is None:
                raise DataError(f"The list of {name} scans, {places[0]}, is missing")
            lists[SPLIT_NAMES[name]] = file
        return lists


def _listed(scans: list[Path], lists: dict[str, Path], folder: Path) -> dict[Path, str | None]:
    """The split of each listed scan. With no list for training, the others are trained on."""
    by_path, by_name = defaultdict(list), defaultdict(list)
    for scan in scans:
        relative = scan.relative_to(folder)
        keys = {relative, relative.with_suffix(""), *relative.parents[:-1]}
        for key in {scan, *keys, *(folder.name / key for key in keys)}:
            by_path[key.as_posix().lower()].append(scan)
        for name in {scan.name.lower(), scan.stem.lower()}:
            by_name[name].append(scan)
    splits: dict[Path, str] = {}
    for split, file in lists.items():
        lines = [line.strip(' \t",;').replace("\\", "/") for line in read_text(file).splitlines()]
        lines = [line for line in lines if line and not line.startswith("#")]
        if not lines:
            raise DataError(f"{file} is empty. Name a scan a line, or remove it.")
        for line in lines:
            name = Path(line).as_posix().lower()
            if name not in by_path and len(by_name[name]) != 1:
                problem = "fits several scans" if by_name[name] else "is no scan"
                raise DataError(
                    f"{file}: {line!r} {problem} in {folder}. Give its path from there."
                )
            for scan in by_path.get(name) or by_name[name]:
                if splits.setdefault(scan, split) != split:
                    raise DataError(f"{scan} is listed in both {lists[splits[scan]]} and {file}")
    if "train" in lists and (unlisted := [scan for scan in scans if scan not in splits]):
        log.warning("Left out %d scans that no list names, such as %s", len(unlisted), unlisted[0])
    return {s: splits.get(s, "train") for s in scans if s in splits or "train" not in lists}


def _same_features(entries: dict[Path, Path]) -> list[str]:
    names = {scan: fetch_array(entry, "features").tolist() for scan, entry in entries.items()}
    first = next(iter(names))
    for scan, own in names.items():
        if own != names[first]:
            raise DataError(f"{scan} has the features {own}, but {first} has {names[first]}")
    return names[first]


def covering(
    order: np.ndarray, held: int, most: int, groups: np.ndarray, has: np.ndarray
) -> np.ndarray:
    """About `held` of the shuffled scans, and up to `most` where that gives them every class.

    Scans of one group go together, and the rest keep each of their classes. `groups` is `[scans]`,
    and `has` is boolean `[scans, classes]`.
    """
    _, first, group = np.unique(groups[order], return_index=True, return_inverse=True)
    sizes, classes = np.bincount(group), np.zeros((len(first), has.shape[1]), bool)
    np.logical_or.at(classes, group, has[order])
    queue, left = np.lexsort((first, sizes > held)), classes.sum(0)
    taken, count = np.zeros(len(first), bool), 0

    def take(candidate: int, limit: int) -> bool:
        nonlocal count
        is_needed = (left[classes[candidate]] == 1).any()
        if taken[candidate] or is_needed or count + sizes[candidate] > limit:
            return False
        taken[candidate], count = True, count + sizes[candidate]
        left[classes[candidate]] -= 1
        return True

    for rarest in np.argsort(left, kind="stable"):
        if not classes[taken, rarest].any():
            any(take(candidate, most) for candidate in queue[classes[queue, rarest]])
    for candidate in queue:
        take(candidate, held)
    return order[taken[group]]


def least_missed(order: np.ndarray, groups: np.ndarray, has: np.ndarray) -> np.ndarray:
    """The group that takes the fewest classes from the rest, and of those the smallest."""

    def cost(members: np.ndarray) -> tuple[int, int]:
        return -has[order[~members]].any(0).sum(), members.sum()

    every = [groups[order] == group for group in dict.fromkeys(groups[order])]
    return order[min(every, key=cost)] if len(every) > 1 else order[:0]
