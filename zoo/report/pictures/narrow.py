"""Lays a figure out again for a phone, where a wide one's text would be too small to read."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_INCHES = 4.2  # 9-point text is then 10.6 pixels high, on a screen of 390


def fit_to_phone(figure: Figure) -> bool:
    """Wraps each row of panels, unless the figure is narrow already. Says whether it has."""
    width, height = figure.get_size_inches()
    if width <= _INCHES:
        return False
    grid: list[Any] = [ax for ax in figure.axes if ax.get_subplotspec()]
    rows, columns = grid[0].get_gridspec().get_geometry()
    across = min(max(round(_INCHES / (width / columns)), 1), columns)
    lines = -(-columns // across)
    is_turned = 1 < rows == across < columns  # what stood above each other stays together
    layout = figure.add_gridspec(columns if is_turned else rows * lines, across)
    for ax in grid:
        row, column = ax.get_subplotspec().rowspan.start, ax.get_subplotspec().colspan.start
        line, place = (column, row) if is_turned else divmod(row * lines * across + column, across)
        ax.set_subplotspec(layout[line, place])
        _label(ax, grid, is_first=place == 0)
    shrink = min(_INCHES / across / (width / columns), 1) if grid[0].get_aspect() != "auto" else 1
    extra = _wrap_legends(figure)
    figure.set_size_inches(_INCHES, height / rows * layout.nrows * shrink + extra)
    figure.set_layout_engine("constrained", h_pad=0.07)
    return True


def _label(ax: Axes, grid: list[Any], is_first: bool) -> None:
    """A panel that has shared its neighbour's labels may have lost that neighbour."""
    if not ax.axison:
        return
    for name in "xy" if is_first else "x":
        axis, shared = getattr(ax, f"{name}axis"), getattr(ax, f"get_shared_{name}_axes")()
        siblings = [getattr(other, f"{name}axis") for other in grid if shared.joined(ax, other)]
        axis.set_label_text(max((a.get_label_text() for a in (axis, *siblings)), key=len))
        axis.set_tick_params(**{"labelbottom" if name == "x" else "labelleft": True})
    for label in ax.get_xticklabels():
        if label.get_rotation():  # slanted names would run into each other
            label.set(rotation=90, ha="center", rotation_mode="default")


def _wrap_legends(figure: Figure) -> float:
    """Gives the inches that they need beyond what they had."""
    extra = 0.0
    for legend in list(figure.legends):
        handles: Any = legend.legend_handles
        labels = [text.get_text() for text in legend.get_texts()]
        legend.remove()
        longest = max(map(len, labels), default=0)
        across = 3 if longest < 20 else 2 if longest < 30 else 1
        figure.legend(handles, labels, loc="outside lower center", ncols=across, fontsize=8)
        extra += 0.17 * len(labels) / across
    return extra
