"""One channel of one sampled function, cut down to a curve or a plane, and how to draw it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from zoo.layers.functions.sampling import Points
from zoo.report.pictures.canvas import colour_bar
from zoo.runtime.documents import Keywords

Index = Any


@dataclass(frozen=True)
class Cut:
    """Which of a function's points are drawn, and where. Masked points are left blank."""

    coordinates: tuple[np.ndarray, ...]
    """A grid's axes, or each coordinate of scattered points."""
    names: tuple[str, ...]
    is_grid: bool
    index: Index
    used: np.ndarray
    note: str = ""

    @classmethod
    def of(cls, points: Points, used: np.ndarray, names: tuple[str, ...] = ()) -> Self:
        """For one sample's points. Axes after the second are cut through their middle."""
        if isinstance(points, Tensor):
            return cls._scattered(points.numpy(), used, names)
        axes = [axis.numpy() for axis in points]
        names = names or _names(len(axes))
        middles = [len(axis) // 2 for axis in axes[2:]]
        where = zip(names[2:], axes[2:], middles, strict=True)
        note = ", ".join(f"{name} = {axis[middle]:.3g}" for name, axis, middle in where)
        index: Index = (..., *middles)
        return cls(tuple(axes[:2]), names[:2], True, index, used[index], note)

    @classmethod
    def _scattered(cls, points: np.ndarray, used: np.ndarray, names: tuple[str, ...]) -> Self:
        kept, dim, note = np.flatnonzero(used), points.shape[1], ""
        names = names or _names(dim)
        if dim > 2:  # a slab that holds about as many points as one plane of a grid would
            middle = np.median(points[kept, 2:], axis=0)
            distances = np.linalg.norm(points[kept, 2:] - middle, axis=1)
            kept = kept[distances.argsort()[: round(2 * len(kept) ** (2 / dim))]]
            note = ", ".join(f"{n} ≈ {m:.3g}" for n, m in zip(names[2:], middle, strict=True))
        kept = kept[points[kept, 0].argsort()]
        return cls(tuple(points[kept, :2].T), names[:2], dim == 1, (..., kept), used[kept], note)

    def in_time(self, times: np.ndarray, name: str) -> Self:
        """A curve's frames as a plane. It takes values [frames, points]."""
        return replace(self, coordinates=(*self.coordinates, times), names=(*self.names, name))

    @property
    def is_curve(self) -> bool:
        return len(self.names) == 1

    def __call__(self, values: Tensor) -> np.ndarray:
        """The values that are drawn, with their axes in the order of the coordinates."""
        cut = np.where(self.used, values.double().numpy()[self.index], np.nan)
        return cut.T if cut.ndim > self.used.ndim else cut

    def draw(self, ax: Axes, values: np.ndarray, **style: Any) -> Any:
        ax.set_xlabel(self.names[0])
        if self.is_curve:
            return ax.plot(self.coordinates[0], values, **style)
        ax.set_ylabel(self.names[1])
        x, y = self.coordinates
        if self.names[1] == "y" and 0 < np.ptp(x) / 4 < np.ptp(y) < 4 * np.ptp(x):
            ax.set_aspect("equal")
        if self.is_grid:
            return ax.pcolormesh(x, y, values.T, shading="nearest", **style)
        return ax.scatter(x, y, c=values, s=min(9000 / len(x), 60), linewidths=0, **style)


def colours(*fields: np.ndarray, signed: bool = False) -> Keywords:
    """One colour scale for all the fields. It is centred on zero if they lie on both sides."""
    low, high = min(map(np.nanmin, fields)), max(map(np.nanmax, fields))
    if signed or min(-low, high) > max(-low, high) / 10:
        reach = max(-low, high) or 1.0
        return {"cmap": "coolwarm", "vmin": -reach, "vmax": reach}
    return {"cmap": "viridis", "vmin": low, "vmax": high}


def _names(dim: int) -> tuple[str, ...]:
    return (*"xyz", *(f"x{axis + 1}" for axis in range(3, dim)))[:dim]


def own_points(points: object) -> Any:
    return points[0] if isinstance(points, Tensor) and points.ndim == 3 else points


def note_of(*parts: str) -> str:
    return "".join(f", {part}" for part in parts if part)


def draw_field(ax: Axes, cut: Cut, values: np.ndarray, title: str) -> None:
    ax.set_title(title)
    if cut.is_curve:
        cut.draw(ax, values, color="#586474")
        ax.set_ylabel("value")
    else:
        colour_bar(ax, cut.draw(ax, values, **colours(values)), "value")
