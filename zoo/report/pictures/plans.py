"""A scan from above, as reports and predictions draw it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from zoo.report.pictures.canvas import panels

GREY = "#d3d7dd"
_MOST_POINTS = 150_000
_ARROWS_ACROSS = 16
MOST_CLASSES = 40


def class_colours(counts: np.ndarray) -> np.ndarray:
    """RGBA for each class, the strongest for the commonest, and last a grey for label -1."""
    strong_then_pale = [*range(0, 20, 2), *(step for step in range(1, 20, 2) if step != 15)]
    others = colormaps["turbo"](np.arange(len(counts)) * 0.618 % 1)
    colours = np.vstack([colormaps["tab20"](strong_then_pale), others])
    return np.vstack([colours[(-counts).argsort().argsort()], to_rgba(GREY)])


class Plan:
    """A cloud from above. Its `fields`, among them `pos`, have a row for each point."""

    def __init__(
        self, fields: Mapping[str, np.ndarray], unit: str, most: int = _MOST_POINTS
    ) -> None:
        # In a shuffled order, no part of the file hides the rest.
        self._rows = np.random.default_rng(0).permutation(len(fields["pos"]))[:most]
        self._fields, self.unit = fields, unit
        self.xy = self["pos"][:, :2]
        # A lidar's few far points would leave the rest a speck.
        low, high = np.quantile(self.xy, [0.02, 0.98], axis=0)
        half = np.maximum(high - low, (high - low).max() / 2).clip(min=1e-6) * 0.6
        self.corners = np.stack([(low + high) / 2 - half, (low + high) / 2 + half])

    def __getitem__(self, field: str) -> np.ndarray:
        return np.asarray(self._fields[field])[self._rows]

    def panels(self, rows: int, columns: int, extra: float = 0.0) -> tuple[Figure, Any]:
        """`extra` is room in inches for a legend below."""
        across, up = np.ptp(self.corners, axis=0)
        width = min(10 / columns, 4.8 * across / up)
        height = (width - 0.4) * up / across + 0.4 + (0.4 + extra) / rows
        figure, axes = panels(rows, columns, width, height, sharex=True, sharey=True)
        for ax in axes.flat:
            self.frame(ax)
            ax.label_outer()
        return figure, axes

    def frame(self, ax: Axes) -> None:
        ax.set(xlim=self.corners[:, 0], ylim=self.corners[:, 1], aspect="equal")
        ax.set(xlabel=f"x ({self.unit})", ylabel=f"y ({self.unit})")
        ax.ticklabel_format(useOffset=False, scilimits=(-4, 8))  # map coordinates in full

    def scatter(
        self,
        ax: Any,
        colours: Any,
        rows: Any = slice(None),
        axes: tuple[int, int] = (0, 1),
        **options: Any,
    ) -> Any:
        size = np.clip(5e4 / len(self.xy), 0.7, 9)
        return ax.scatter(*self["pos"][rows][:, axes].T, size, colours, linewidths=0, **options)

    def arrow_rows(
        self, motion: np.ndarray, moving: np.ndarray, among: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, float]:
        """One point of each cell and one more where something moves, and a factor for arrows."""
        cell = np.ptp(self.corners, axis=0).max() / _ARROWS_ACROSS
        cells = np.column_stack([self.xy // cell, moving])[among]
        rows = np.arange(len(moving))[among][np.unique(cells, axis=0, return_index=True)[1]]
        lengths = np.linalg.norm(motion[rows, :2], axis=1)
        typical = max(np.median(lengths), lengths.max() / 4) or 1  # a still scene's is near 0
        return rows, float(f"{0.6 * cell / typical:.1g}")

    def arrows(
        self, ax: Axes, motion: np.ndarray, rows: np.ndarray, stretch: float, colours: object
    ) -> None:
        ax.quiver(
            *self.xy[rows].T, *motion[rows, :2].T, angles="xy", scale_units="xy",
            scale=1 / stretch, color=colours, width=0.003,
        )  # fmt: skip
