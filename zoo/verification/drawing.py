"""What the checks' pictures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from zoo.report.pictures.canvas import label_log_axis, panels
from zoo.runtime.documents import Keywords
from zoo.verification.findings import standard_error

THEORY: Keywords = {"color": "black", "linestyle": "--", "linewidth": 0.9}


def side_by_side(count: int) -> tuple[Figure, Any]:
    figure, (axes,) = panels(1, count, 4 if count > 1 else 5.2, 3.2)
    return figure, axes


def logarithmic(ax: Axes, sizes: Sequence[int], xlabel: str, ylabel: str) -> None:
    ax.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    ax.set_xticks([], minor=True)
    label_log_axis(ax.yaxis)


def draw_power(
    ax: Axes, sizes: Sequence[int], errors: np.ndarray, power: float, label: str
) -> None:
    """The geometric means of [draws, sizes], and a line of the predicted slope at their height."""
    logs, line = np.log(errors), np.array(sizes, float) ** power
    means = np.exp(logs.mean(0))
    ax.errorbar(sizes, means, means * standard_error(logs), fmt="o", markersize=4, label=label)
    ax.plot(sizes, line * np.exp(np.log(means / line).mean()), label=f"slope {power:g}", **THEORY)


def legend(ax: Axes, place: Any = "best") -> None:
    """With each label once, and the theory's last."""
    entries = sorted(
        zip(*ax.get_legend_handles_labels(), strict=True),
        key=lambda entry: isinstance(entry[0], Line2D) and entry[0].is_dashed(),
    )
    once = {label: handle for handle, label in entries}
    ax.legend(list(once.values()), list(once), loc=place)
