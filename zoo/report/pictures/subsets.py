"""The score against the number of training samples."""

from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator

from zoo.metric_specs import MetricSpec
from zoo.report.laws import (
    Differ,
    curves_of,
    differ_unpaired,
    error_label,
    error_of,
    overtaking,
    power_law,
    split_of,
)
from zoo.report.pictures.canvas import Figures, label_log_axis, line_of, panels
from zoo.report.results import SPLITS, Columns

_MOST_TICKS = 7


def against_samples(
    rows: list[Columns], metric: MetricSpec, differ: Differ = differ_unpaired
) -> Figures:
    """Errors go on logarithmic axes, where a power law is a line. Other scores go as they are."""
    if not rows:
        return
    figure, ((ax,),) = panels(1, 1, 5.5, 3.6)
    curves, split = curves_of(rows), SPLITS[split_of(rows[0])]
    as_error = all((error_of(row, metric) or 0) > 0 for row in rows)
    has_laws, handles = False, []
    for index, points in enumerate(curves.values()):
        sizes = [point["train_samples"] for point in points]
        scores = [error_of(p, metric) if as_error else p[split_of(p)] for p in points]
        errors = [point.get(f"{split_of(point)}_stderr", 0) for point in points]
        label = max((point["label"] for point in points), key=len)  # which names any method
        style = line_of(label, index)
        if law := power_law(points, metric) if as_error else None:
            has_laws, label = True, f"{label}, b = {law}"
            ax.plot(sizes, list(map(law.at, sizes)), **style | {"marker": "", "linewidth": 1})
        handles.append(Line2D([], [], label=label, **style))
        style |= {"linestyle": ""} if law else {}
        ax.errorbar(sizes, scores, errors, capsize=2, elinewidth=0.8, **style)

    sizes = sorted({row["train_samples"] for row in rows})
    name = error_label(metric) if as_error else metric.label
    ax.set(xscale="log", xlabel="training samples", ylabel=f"{split} {name}")
    if len(sizes) <= _MOST_TICKS:
        ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
        ax.set_xticks([], minor=True)
    else:
        label_log_axis(ax.xaxis)
    if as_error:
        ax.set_yscale("log")
        low, high = ax.get_ylim()
        label_log_axis(ax.yaxis, range(1, 10) if high < 5 * low else None)
        if high < 2 * low:  # too little for round multiples
            ax.yaxis.set_major_locator(AutoLocator())
    if metric.is_share:
        ax.yaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    caption = f"The {split} {name} against the number of training samples, with standard errors."
    caption += " Lines are power laws, which fall as samples^-b." * has_laws
    if found := overtaking(curves, metric, differ):
        caption += f" {found.text} {found.remarks}".rstrip()
        if found.samples:
            ax.axvline(found.samples, color="grey", linewidth=0.8, linestyle=(0, (1, 3)))
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    if min(map(len, curves.values())) == 1:
        caption += " For every predictor's curve, pass --subsets 4."
    yield caption, figure
