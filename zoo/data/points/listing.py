"""Finding a user's point files, and the split that each belongs to."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from zoo.data.formats import warn_of_unread
from zoo.data.points.cache import ENTRY_NAME
from zoo.data.points.readers.files import SUFFIXES
from zoo.errors import DataError

log = logging.getLogger(__name__)

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_NOT_POINTS = ("readme", "license", "licence", "notes", "classes", "shape_names")


def own_folder(root: Path, name: str, is_given: bool) -> Path:
    """root/name or, where the user named the root, the root itself."""
    folder = root if is_given and not (root / name).is_dir() else root / name
    if not folder.is_dir():
        raise DataError(f"There is no folder {folder}. Pass your own as --data.root.")
    return folder


def point_files(folder: Path) -> list[Path]:
    """Point files and Pointcept folders at any depth, in the same order on every system."""
    found: list[Path] = []
    every: list[Path] = []
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        is_new, is_pointcept = here.resolve() not in seen, "coord.npy" in files
        seen.add(here.resolve())
        inner = sorted(filter(_may_hold_points, folders))
        folders[:] = inner if is_new and not is_pointcept else []
        if is_new:
            every += (paths := [here / name for name in files])
            found += [here] if is_pointcept else filter(holds_points, paths)
    warn_of_unread(folder, every, SUFFIXES)
    return sorted(found, key=lambda path: path.parts)


def files_of(path: Path) -> list[Path]:
    return sorted(path.glob("*.npy")) if path.is_dir() else [path]


def split_of(path: Path, folder: Path) -> str | None:
    """The split that one of the folders between `folder` and `path` is named after."""
    names = (part.lower() for part in path.relative_to(folder).parts[:-1])
    return next((SPLIT_NAMES[name] for name in names if name in SPLIT_NAMES), None)


def settle_splits(paths: Sequence[Path], splits: Sequence[str | None], folder: Path) -> np.ndarray:
    """The split of each path. With no test set, the validation set serves as one."""
    if any(splits) and not all(splits):
        stray = paths[list(splits).index(None)]
        raise DataError(f"{stray} is in no train, val or test folder, as other files are. Move it.")
    settled = np.array([split or "train" for split in splits], "U5")
    if "train" not in settled:
        raise DataError(f"{folder} has no files for training")
    if "val" in settled and "test" not in settled:
        log.warning("%s has no test set: its validation set is scored as one", folder)
        settled[settled == "val"] = "test"
    return settled


def require_one_format(paths: Iterable[Path], mend: str = "") -> None:
    """Two exports of one cloud would count twice, and could fall on both sides of a split."""
    seen: dict[Path, Path] = {}
    for path in paths:
        cloud = path if path.is_dir() else path.with_suffix("")
        if (other := seen.setdefault(cloud, path)) != path:
            raise DataError(
                f"{other} and {path.name} seem to be one cloud, which would count twice. "
                f"Remove or rename one{mend}."
            )


def _may_hold_points(folder: str) -> bool:
    """The user's `cache_dir` may lie among the data."""
    return not (folder.startswith((".", "__")) or ENTRY_NAME.fullmatch(folder))


def holds_points(path: Path) -> bool:
    is_stray = path.name.startswith((".", "~$")) or path.stem.lower() in _NOT_POINTS
    return path.suffix.lower() in SUFFIXES and not is_stray
