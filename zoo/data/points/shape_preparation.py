"""From a mesh or a cloud to the points that a model of shapes sees."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from zoo.data.points.clouds import as_data
from zoo.data.points.copies import face_areas, signature
from zoo.data.points.features import upright
from zoo.data.points.placing import Axis, to_unit_ball
from zoo.data.points.ranges import Range, ranges_of
from zoo.data.points.readers.contents import Contents
from zoo.data.points.readers.files import read_finite
from zoo.data.points.readers.las import as_measured
from zoo.data.points.stacked import Stack
from zoo.data.preparation import Preparation, View

if TYPE_CHECKING:
    from torch_geometric.data import Data


_SEED = zlib.crc32(b"The shape")
"""One for all shapes, so that a sample depends on nothing but the shape."""


class Sampled(NamedTuple):
    cloud: np.ndarray
    """[points, 3 + features]"""
    columns: list[str]
    ranges: list[Range]
    signature: np.ndarray


@dataclass(frozen=True)
class Sampling:
    """Everything that decides which points are stored for a file."""

    points: int
    up: Axis = "z"
    features: Sequence[str] = ()
    columns: Sequence[str] | None = None
    floats_per_point: int | None = None
    convert_units: bool = True
    seed_by_name: bool = False

    def __call__(self, path: Path) -> Sampled:
        contents = read_finite(path, self.columns, self.floats_per_point)[0]
        return self.of(path, as_measured(path, contents) if self.convert_units else contents)

    def of(self, path: Path, contents: Contents) -> Sampled:
        pos, x, names = upright(path, contents, self.features, self.up)
        cloud = np.hstack([pos, x])
        seed = zlib.crc32(path.name.encode(errors="replace")) if self.seed_by_name else _SEED
        rng = np.random.default_rng(seed)
        if contents.faces is None:
            cloud = cloud[rng.permutation(len(cloud))[: self.points]]
        else:
            cloud = sample_surface(cloud, contents.faces, self.points, rng)
        cloud[:, :3] = to_unit_ball(cloud[:, :3])
        # Features are yet to be standardised, and may need all their digits for it.
        cloud = cloud if names else cloud.astype(np.float32)
        ranges = ranges_of(x, names, contents.attributes)
        return Sampled(cloud, names, ranges, signature(pos, x, contents.faces))


@dataclass(frozen=True, eq=False)
class ShapePreparation(Preparation):
    """Sample `points` as `Sampling` does, standardise the features, and keep `max_points`."""

    kind = "shapes"

    points: int
    up: Axis
    features: Sequence[str]
    columns: Sequence[str] | None
    floats_per_point: int | None
    feature_mean: Sequence[float]
    feature_std: Sequence[float]
    max_points: int | None
    view: View
    voxels: int
    # The defaults are those of a file in format 1, which has none of these.
    convert_units: bool = False
    seed_by_name: bool = True
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The `Range` that colours and each intensity were brought to."""
    full_scale: float | None = None


def sample_surface(
    vertices: np.ndarray, faces: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Points uniform by area. Columns after the first three are interpolated with them."""
    areas = face_areas(vertices, faces)
    # Where no face has an area, the faces still trace the shape's edges.
    chosen = rng.choice(len(faces), count, p=areas / areas.sum() if areas.any() else None)
    return np.einsum("nc,ncd->nd", rng.dirichlet(np.ones(3), count), vertices[faces[chosen]])


def served_shape(cloud: np.ndarray, kept: np.ndarray | slice, y: np.ndarray | None = None) -> Data:
    """Some of a stored cloud's points, in the unit ball of them all."""
    return as_data(pos=to_unit_ball(cloud[:, :3])[kept], x=cloud[kept, 3:], y=y)


def occupancies(voxels: int, view: str, stack: Stack) -> Stack:
    """In place of `pos`, `x` is 1 for each cell of a grid on [-1, 1]^3 that holds a point."""
    i, j, k = ((stack["pos"] + 1) / 2 * voxels).long().clamp(0, voxels - 1).unbind(2)
    x = torch.zeros(len(i), voxels**3).scatter_(1, (i * voxels + j) * voxels + k, 1.0)
    return {"x": x.view(-1, 1, *[voxels] * 3) if view == "grid" else x, "y": stack.get("y")}
