"""What all painters share."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

Figures = Iterator[tuple[str, Figure]]

_COLOURS = {"network": "#1f5fae", "matched network": "#6aa5dd", "NTK": "#d9641e", "NNGP": "#2c8c5a"}
_LINES = {
    "network": ("-", "o"),
    "matched network": ("-", "D"),
    "NTK": ("-", "s"),
    "NNGP": ("--", "x"),
}
STYLE = {
    "figure.dpi": 128,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3
    # Names come from users' files, and stay text.
    "text.parse_math": False,
    "text.usetex": False,
}


def panels(
    rows: int, columns: int, width: float, height: float, **shared: Any
) -> tuple[Figure, Any]:
    """A figure and its [rows, columns] axes, each of that size in inches."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def colour_bar(ax: Axes, image: Any, label: str, **options: Any) -> None:
    """Beside one panel, so that it stays there in any layout."""
    ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.05, 1)), label=label, **options)


def label_log_axis(axis: Axis, multiples: Sequence[int] | None = None) -> None:
    """Write plain numbers at these multiples of each power of ten, by default as its span allows.

    Matplotlib's own labels of a logarithmic axis are mathematics, which the style turns off.
    """
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=multiples or ((1, 2, 5) if high < 100 * low else (1,))))
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter(NullFormatter())


def line_of(label: str, number: int) -> dict[str, Any]:
    """Return a predictor's style, which tells it from others without colour too.

    Args:
        number: Its place among the lines, by which baselines differ.
    """
    name = label.partition(" (")[0]
    usual = ":" if number % 2 else "-.", "v<>*P"[number % 5]
    line, marker = _LINES.get(name, usual)
    return {
        "color": _COLOURS.get(name, "grey"),
        "linestyle": line,
        "marker": marker,
        "markersize": 4,
    }


def colour_of(label: str) -> str:
    return _COLOURS[label.partition(" (")[0]]
