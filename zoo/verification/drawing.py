"""What the checks' pictures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from zoo.report.pictures.canvas import panels
from zoo.verification.findings import standard_error

THEORY = {"color": "black", "linestyle": "--", "linewidth": 0.9}


def side_by_side(count: int) -> tuple[Figure, Any]:
    figure, (axes,) = panels(1, count, 4 if count > 1 else 5.2, 3.2)
    return figure, axes


def logarithmic(ax: Any, sizes: Sequence[int], xlabel: str, ylabel: str) -> None:
    ax.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    ax.set_xticks([], minor=True)
    plain_powers(ax.yaxis)


def plain_powers(axis: Any) -> None:
    """Matplotlib's own labels of a logarithmic axis are mathematics, which the style turns off."""
    low, high = axis.get_view_interval()
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(
        lambda x, _: f"{x:g}" if high < 100 * low and f"{x:e}"[0] in "25" else ""
    )


def draw_power(ax: Any, sizes: Sequence[int], errors: np.ndarray, power: float, label: str) -> None:
    """The geometric means of [draws, sizes], and a line of the predicted slope at their height."""
    logs, line = np.log(errors), np.array(sizes, float) ** power
    means = np.exp(logs.mean(0))
    ax.errorbar(sizes, means, means * standard_error(logs), fmt="o", markersize=4, label=label)
    ax.plot(sizes, line * np.exp(np.log(means / line).mean()), label=f"slope {power:g}", **THEORY)


def legend(ax: Any, place: str = "best") -> None:
    """With each label once, and the theory's last."""
    entries = sorted(
        zip(*ax.get_legend_handles_labels(), strict=True),
        key=lambda entry: isinstance(entry[0], Line2D) and entry[0].is_dashed(),
    )
    once = {label: handle for handle, label in entries}
    ax.legend(once.values(), once, loc=place)
