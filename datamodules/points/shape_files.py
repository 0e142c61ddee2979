"""Shapes from folders of files: meshes are sampled by area, once, and kept on disk."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.data.points.cache import cached, fetch_array
from zoo.data.points.listing import (
    SPLIT_NAMES,
    files_of,
    point_files,
    require_one_format,
    settle_splits,
    split_of,
)
from zoo.data.points.shape_preparation import Sampling
from zoo.data.points.shapes import Shapes
from zoo.errors import DataError
from zoo.runtime.progress import progress_bar


class ShapeFiles(NamedTuple):
    shapes: Shapes
    paths: list[Path]
    ranges: np.ndarray
    """[files, bands, 2]"""
    signatures: np.ndarray


def read_class_folders(
    folder: Path, sampling: Sampling, cache_dir: str | Path | None
) -> ShapeFiles:
    """Read class/file, class/split/file or split/class/file. Files of no class are passed over."""
    classes = {}
    for path in point_files(folder):
        folders = path.relative_to(folder).parts[:-1]
        if name := next((part for part in folders if part.lower() not in SPLIT_NAMES), None):
            classes[path] = name
    names, labels = np.unique(list(classes.values()), return_inverse=True)
    if len(names) < 2:
        raise DataError(
            f"{folder} needs a subfolder of point files for each of at least 2 classes, "
            f"and has {len(names)}"
        )
    paths = list(classes)
    require_one_format(paths)
    splits = settle_splits(paths, [split_of(path, folder) for path in paths], folder)
    if untrained := sorted(set(names.tolist()) - set(names[labels[splits == "train"]])):
        raise DataError(f"{folder} has no training files of the classes {untrained}")

    files = [file for path in paths for file in files_of(path)]
    entry = cached(cache_dir, files, asdict(sampling), lambda: _sample_all(paths, sampling))
    clouds = np.split(fetch_array(entry, "points"), fetch_array(entry, "ends")[:-1])
    features = tuple(fetch_array(entry, "features").tolist())
    sources: list[Path | str] = [
        *files,
        *(f"{classes[p]} {s}" for p, s in zip(paths, splits, strict=True)),
    ]
    sources += [path.name for path in paths if sampling.seed_by_name]
    shapes = Shapes(
        clouds, labels, splits, tuple(names.tolist()), features, sampling, sources=sources
    )
    return ShapeFiles(
        shapes, paths, *(fetch_array(entry, name) for name in ("ranges", "signatures"))
    )


def _sample_all(paths: list[Path], sampling: Sampling) -> dict[str, np.ndarray]:
    steps = progress_bar("Sampling", paths, unit=" files")
    clouds, names, ranges, signatures = zip(*map(sampling, steps), strict=True)
    for path, own in zip(paths, names, strict=True):
        if own != names[0]:
            raise DataError(f"{path} has the features {own}, but {paths[0]} has {names[0]}")
    return {
        "points": np.concatenate(clouds),
        "ends": np.cumsum([len(cloud) for cloud in clouds]),
        "features": np.array(names[0], str),
        "ranges": np.array(ranges, float).reshape(len(paths), -1, 2),
        "signatures": np.array(signatures),
    }
