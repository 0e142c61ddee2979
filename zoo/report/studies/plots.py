"""The score against each setting that differs, and against the number of training samples."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from zoo.report.pictures.canvas import label_log_axis, line_of, panels
from zoo.report.pictures.names import key_to, labels_of
from zoo.report.pictures.subsets import against_samples
from zoo.report.results import BASELINE, SPLITS
from zoo.report.studies.entries import (
    REPEAT,
    Entry,
    Group,
    Value,
    choice,
    grouped,
    in_order,
    text_of,
)
from zoo.report.studies.findings import learning_curves

Plot = tuple[str, str, Figure]
"""The name of its file, its caption and itself."""

_MOST_TICKS, _MOST_BARS = 8, 40


def plots_of(group: Group) -> Iterator[Plot]:
    """Yield a group's learning curves, and its scores against each setting."""
    for recipe, points in learning_curves(group).items():
        for caption, figure in against_samples(points.rows, group.data.metric, points.differ):
            if any(len(entry.rivals) > 1 for entry in points.entries):
                caption += " Each point has the setting that validation chose at its size."
            yield f"samples {recipe}", f"{recipe}: {caption}" if recipe else caption, figure
    for key in (key for key in group.keys if key != REPEAT):
        for contest in reversed(group.contests):
            if len({entry.settings[key] for entry in contest if key in entry.settings}) > 1:
                caption, figure = _against(key, contest, is_ranked=True)
                if len(group.contests) > 1 and contest[0].samples:
                    caption += f" All have {contest[0].samples:,} training samples."
                yield f"against {key}", caption, figure
                break


def plots_across(groups: Sequence[Group], keys: Sequence[str]) -> Iterator[Plot]:
    """Yield the scores against each setting that is all that parts some groups' data."""
    for key in keys:

        def rest(group: Group, key: str = key) -> str:
            data = group.data
            others = sorted(item for item in data.definition.items() if item[0] != key)
            return repr((data.source, data.metric.name, data.protocol, bool(data.sums), others))

        if len({repr(group.data.definition.get(key)) for group in groups}) == 1:
            continue
        for own in grouped(groups, rest).values():
            entries = [e for group in own for e in group.contests[-1] if key in e.settings]
            values = {entry.data: entry.settings[key] for entry in entries}
            if len(set(values.values())) == len(own) > 1:
                caption, figure = _against(key, entries, is_ranked=False)
                yield f"against {key}", f"{own[0].data.source}: {caption}", figure


def _against(key: str, entries: list[Entry], is_ranked: bool) -> tuple[str, Figure]:
    """A panel for validation and one for the test set. Of the baselines only the best is shown."""
    metric, series = entries[0].data.metric, grouped(entries, lambda entry: entry.name)
    baselines = [entry for entry in entries if entry.family == BASELINE]
    best = choice([e for e in baselines if e.data is baselines[0].data]) if baselines else None
    shown = {
        name: own
        for name, own in series.items()
        if own[0].family != BASELINE or (best and name == best.name) or baselines == entries
    }
    values = sorted({e.settings[key] for e in entries if key in e.settings}, key=in_order)
    splits = [s for s in ("val", "test") if any(s in entry.row for entry in entries)] or ["train"]
    figure, (axes,) = panels(1, len(splits), 3.25 if len(splits) > 1 else 4, 2.9, sharey=True)
    handles: dict[str, Line2D] = {}
    rest, has_ring = [], False
    for ax, split in zip(axes, splits, strict=True):
        places, legend = _axis(ax, key, values)
        for index, own in enumerate(shown.values()):
            own = [entry for entry in own if split in entry.row]
            label = max((entry.row["label"] for entry in own), key=len, default="")
            if not own:
                continue
            style: dict[str, Any] = line_of(label, index) | {"label": label}
            if key not in own[0].settings:
                if level := choice(own):
                    style["marker"] = ""
                    handles[label] = Line2D([], [], **style)
                    _level(ax, level, split, style)
                continue
            by_value = grouped(own, lambda entry: entry.settings[key])
            line = [e for v in values if v in by_value and (e := choice(by_value[v]))]
            if others := [entry for entry in own if entry not in set(line)]:
                rest.append((ax, _points(others, places, key, split)[:2], style["color"]))
            if in_order(values[0])[0]:  # names have no order, and nothing lies between them
                style["linestyle"] = ""
            handles[label] = Line2D([], [], **style)
            x, y, errors = _points(line, places, key, split)
            if len(line) > _MOST_BARS:
                ax.plot(x, y, **style | {"marker": ".", "linestyle": "", "markersize": 3})
            else:
                ax.errorbar(x, y, errors, capsize=2, elinewidth=0.8, **style)
            if is_ranked and (chosen := [e for e in own if e.chosen and len(e.rivals) > 1]):
                has_ring, ring = True, {"color": style["color"], "mfc": "none", "markersize": 11}
                ax.plot(*_points(chosen, places, key, split)[:2], "o", **ring)
        ax.set_title(SPLITS[split], fontsize=9)
    axes[0].set_ylabel(metric.label)
    if metric.is_share:
        axes[0].yaxis.set_major_formatter(lambda value, _: f"{round(100 * value, 6):g}%")
    elif axes[0].dataLim.ymax > 10 * axes[0].dataLim.ymin > 0:
        axes[0].set_yscale("log")
        label_log_axis(axes[0].yaxis)
    if all(choice(own) for own in shown.values()):
        axes[0].set_ylim(axes[0].get_ylim())  # a setting that fails must not flatten the lines
    for ax, (x, y), colour in rest:
        ax.plot(x, y, ".", color=colour, alpha=0.3, markersize=4)
    across = 4 if sum(map(len, handles)) < 15 * len(splits) + 12 else 2
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=across)
    caption = f"The {metric.label} against {key}, with standard errors where they are known."
    caption += " Each value is other data, so nothing is chosen among them." * (not is_ranked)
    caption += " A ring marks what validation chose." * has_ring
    if rest:
        caption += " At each value, validation has chosen the other settings."
        caption += " Faint dots are the rest, as far as they lie within the axes."
    return caption + legend, figure


def _axis(ax: Axes, key: str, values: list[Value]) -> tuple[dict[Value, float], str]:
    """Lay the values out. Return their places, and what the caption must say of their labels."""
    ax.set_xlabel(labels_of([key], 48)[0])
    texts = list(map(text_of, values))
    numbers = [size for rank, size, _ in map(in_order, values) if not rank]
    is_numeric = len(numbers) == len(values) and numbers[-1] - numbers[0] < float("inf")
    if is_numeric and numbers[-1] >= 4 * numbers[0] > 0:
        ax.set_xscale("log")
        ax.set_xticks([], minor=True)
    if is_numeric and len(values) > _MOST_TICKS:
        ax.update_datalim([(numbers[0], 0), (numbers[-1], 0)], updatey=False)
        ax.autoscale_view(scaley=False)
        if ax.get_xscale() == "log":
            label_log_axis(ax.xaxis)
        return dict(zip(values, numbers, strict=True)), ""
    # Values that would crowd, as 0 and 1e-4 do beside 0.1, are spaced evenly.
    is_spread = is_numeric and (ax.get_xscale() == "log" or _is_spread(numbers))
    places = numbers if is_spread else list(map(float, range(len(values))))
    labels = [f"{number:g}" for number in numbers] if is_numeric else labels_of(texts, 22)
    step = -(-len(values) // 20)
    is_long = sum(map(len, labels)) > 34
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_long else {}
    ax.set_xticks(places[::step], labels[::step], **slant)
    if not is_spread:
        ax.set_xlim(-0.4, len(values) - 0.6)
    legend = "" if is_numeric else key_to(labels[::step], texts[::step])
    return dict(zip(values, places, strict=True)), legend


def _is_spread(numbers: list[float]) -> bool:
    return min(b - a for a, b in pairwise(numbers)) > (numbers[-1] - numbers[0]) / 12


def _points(
    entries: list[Entry], places: dict[Value, float], key: str, split: str
) -> tuple[list[float], list[float], list[float]]:
    return (
        [places[entry.settings[key]] for entry in entries],
        [entry.row[split] for entry in entries],
        [entry.row.get(f"{split}_stderr", float("nan")) for entry in entries],
    )


def _level(ax: Axes, entry: Entry, split: str, style: dict[str, Any]) -> None:
    """A predictor that the setting does not touch."""
    score, error = entry.row[split], entry.row.get(f"{split}_stderr", 0)
    ax.axhline(score, **style)
    ax.axhspan(score - error, score + error, color=style["color"], alpha=0.08, linewidth=0)
