"""KITTI's headerless files: a scan of float32 rows, and its labels."""

from pathlib import Path

import numpy as np

from zoo.data.base import DataError


def read_bin(path: Path, floats: int | None = None) -> np.ndarray:
    """[points, floats]. Unless told, a point is x, y, z and remission, and that is checked."""
    size, width = path.stat().st_size, floats or 4
    if size == 0:
        raise DataError(f"{path} is empty")
    values = np.fromfile(path, "<f4")
    if floats is None and size % 4 == 0 and (other := _other_width(values)):
        raise DataError(
            f"{path} seems to have {other} floats a point, not KITTI's 4, or is cut off. "
            f"If it has {other}, set floats_per_point={other}."
        )
    if size % (4 * width):
        raise DataError(
            f"{path} is cut off, or does not have {width} floats a point: "
            f"its {size} bytes are no multiple of {4 * width}."
        )
    return values.reshape(-1, width)


def read_label(path: Path) -> np.ndarray:
    """uint32 [points]: the class in the low 16 bits, the instance in the high 16."""
    if path.stat().st_size % 4:
        raise DataError(f"{path} is cut off: its size is no multiple of 4 bytes")
    return np.fromfile(path, "<u4")


def require_same_count(labels: int, label_file: Path, points: int, scan: Path) -> None:
    if labels != points:
        raise DataError(f"{label_file} has {labels} labels, but {scan} has {points} points")


def _other_width(values: np.ndarray) -> int | None:
    """A width that fits better than 4. At a wrong width the columns mix, and so look alike."""
    if len(values) % 4 == 0 and not ((values[3::4] < 0) | (values[3::4] > 1)).any():
        return None
    head = np.log1p(np.abs(np.nan_to_num(values[:60_000].astype(float))))

    def contrast(width: int) -> float:
        return head[: len(head) // width * width].reshape(-1, width).mean(0).var()

    widths = [width for width in (3, 5, 6, 7) if len(values) % width == 0]
    if not widths:
        return None
    # 6 explains whatever 3 does, so the narrowest that comes close to the best is taken.
    best = max(map(contrast, widths))
    if len(values) >= 4 and best <= 1.1 * contrast(4):
        return None
    return next(width for width in widths if contrast(width) >= 0.95 * best)
