"""Where a cloud is put before a model sees it: which axis is up, its centre and its size."""

from typing import Literal, cast

import numpy as np

from zoo.errors import DataError

Axis = Literal["x", "y", "z"]


def require_axis(up: str) -> Axis:
    if up not in ("x", "y", "z"):
        raise DataError(f"up must be 'x', 'y' or 'z', not {up!r}")
    return cast(Axis, up)


def to_z_up(vectors: np.ndarray, up: Axis) -> np.ndarray:
    """Cycle the last dimension, which is a rotation and no mirror, so that `up` becomes z."""
    return np.roll(vectors, 2 - "xyz".index(up), axis=-1)


def to_unit_ball(pos: np.ndarray) -> np.ndarray:
    """Move the mean to the origin and the farthest point to distance 1."""
    pos = pos - pos.mean(0, dtype=np.float64)
    return pos / (np.sqrt(np.einsum("ij,ij->i", pos, pos).max()) or 1)


def box_centre(pos: np.ndarray) -> np.ndarray:
    """About it, map coordinates keep their millimetres in float32."""
    return (pos.min(0) + pos.max(0)) / 2


def on_grids(origin: np.ndarray, model_transform: object) -> np.ndarray:
    """Return the nearest origin that leaves a model's voxel grids where the file has them."""
    period = getattr(model_transform, "period", None)
    return np.round(origin / period) * period if period else origin
