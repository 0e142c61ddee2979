"""A user's point files or meshes, one subfolder a class."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.points.shape_files import read_class_folders
from zoo.data.in_memory import check_test_fraction
from zoo.data.points.copies import copy_links, groups_of
from zoo.data.points.features import normal_columns, require_names, standardised
from zoo.data.points.listing import own_folder
from zoo.data.points.placing import Axis, require_axis
from zoo.data.points.ranges import on_one_scale, require_full_scale
from zoo.data.points.shape_preparation import Sampling
from zoo.data.points.shapes import ShapeDataModule, Shapes
from zoo.errors import DataError, require_counts

log = logging.getLogger(__name__)


class CloudFolder(ShapeDataModule):
    """Point files or meshes under `root` or `root`/clouds, one subfolder a class.

    Folders named train, val and test, above or below those of the classes, give the split.

    A batch is a PyG `Batch` with `pos` `[points, 3]` and a class `y` for each shape. The "grid" and
    "vector" views serve occupancy grids.

    Args:
        features: Attributes of the points that become `x`, standardised. Normals stay as they are.
        up: The axis that points up in the files.
        test_fraction: Share of each class that is tested on, where no folders give the split.
        stored_points: Points that are sampled from each file and cached; at least `max_points`.
        columns: A name for each column of text, .npy and .bin files, among them x, y and z.
        floats_per_point: The number of columns of .bin files that do not have KITTI's four.
        convert_units: Convert a LAS file to metres, and colours and intensities to one scale.
        full_scale: The value of white, or of full intensity, in files whose type leaves it open. It
            is asked for where the files seem to differ in it.
        seed_by_name: Seed each file's sample by its name, so that renaming it changes the sample.
        cache_dir: Folder of the sampled points. By default in the user's cache folder.

    Example:
        ```python
        data = CloudFolder(root="shapes", up="y", max_points=1024)  # shapes/chair/1.off, ...
        ```
    """

    def __init__(
        self,
        *,
        features: Sequence[str] = (),
        up: Axis = "z",
        test_fraction: float = 0.2,
        stored_points: int = 2048,
        columns: Sequence[str] | None = None,
        floats_per_point: int | None = None,
        convert_units: bool = True,
        full_scale: float | None = None,
        seed_by_name: bool = False,
        cache_dir: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_counts(stored_points=stored_points)
        points = max(stored_points, self.max_points or 0)
        features = require_names(features)
        self.sampling = Sampling(
            points,
            require_axis(up),
            features,
            columns,
            floats_per_point,
            convert_units,
            seed_by_name,
        )
        self.full_scale = require_full_scale(full_scale)
        self.test_fraction, self.cache_dir = check_test_fraction(test_fraction), cache_dir
        self._root_is_given = bool(kwargs.get("root"))

    def read(self) -> Shapes:
        folder = own_folder(self.root, "clouds", self._root_is_given)
        shapes, paths, ranges, signatures = read_class_folders(
            folder, self.sampling, self.cache_dir
        )
        factors = np.ones((len(paths), len(shapes.features)))
        if self.sampling.convert_units:
            trained = getattr(self.trained, "ranges", None)
            factors, common = on_one_scale(paths, ranges, shapes.features, self.full_scale, trained)
            shapes = replace(shapes, ranges=common, full_scale=self.full_scale)
            for cloud, own in zip(shapes.clouds, factors, strict=True):
                cloud[:, 3:] *= own
        groups = np.arange(len(paths))
        if self.split != "random":
            groups = groups_of(len(paths), copy_links(signatures, factors))
        if "test" in shapes.splits:
            splits = self._apart(shapes.splits, groups)
        else:
            splits = self._draw_test(shapes.labels, groups, folder)
        shapes = replace(shapes, splits=splits, groups=groups)
        counts = zip(shapes.class_names, np.bincount(shapes.labels), strict=True)
        log.info("%s: %s", folder, ", ".join(f"{count} of {name!r}" for name, count in counts))
        self._normals = normal_columns(shapes.features)
        if shapes.features:
            train = np.flatnonzero(shapes.splits == "train").tolist()
            self.feature_mean, self.feature_std = self._statistics(
                self.sampling.features, (shapes.clouds[i][:, 3:] for i in train)
            )
            for cloud in shapes.clouds:
                cloud[:, 3:] = standardised(cloud[:, 3:], self.feature_mean, self.feature_std)
            mean, std = self.feature_mean.tolist(), self.feature_std.tolist()
            shapes = replace(shapes, feature_mean=mean, feature_std=std)
        return shapes

    def _draw_test(self, labels: np.ndarray, groups: np.ndarray, folder: Path) -> np.ndarray:
        """A share of each class's distinct shapes, each with its copies."""
        splits, distinct = np.full(len(labels), "train"), np.unique(groups, return_index=True)[1]
        for label in np.unique(labels):
            members = self._rng(0, label).permutation(distinct[labels[distinct] == label])
            held = min(max(round(len(members) * self.test_fraction), 1), len(members) - 1)
            splits[np.isin(groups, groups[members[:held]])] = "test"
        if "test" not in splits:
            copied = ", and copies of it" if len(distinct) < len(labels) else ""
            raise DataError(f"{folder} has one file a class{copied}, which leaves none to test on")
        self._note_own_draw(int((splits == "train").sum()))
        return splits
