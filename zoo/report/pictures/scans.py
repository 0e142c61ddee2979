"""Pictures of scans: their labels and their motion from above, and the scores of each class."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from zoo.report.pictures.canvas import Figures, by_samples, colour_of, panels, tested_batches
from zoo.report.pictures.classes import draw_confusion
from zoo.report.pictures.names import key_to, labels_of
from zoo.report.results import Outcome

GREY = "#d3d7dd"
_MOST_POINTS = 150_000
_ARROWS_ACROSS = 16
_STATIC, _MOVING = "#1f5fae", "#d9641e"
_RIGHT, _WRONG = "#f3dfa2", "#111111"
_MOST_CLASSES = 40


def labels_from_above(outcomes: list[Outcome]) -> Figures:
    if outcomes[0].data.splits.tests["test"][0].pos is None:  # a graph
        return
    names = outcomes[0].data.description.class_names
    labels, palette = labels_of(names), _palette(_counts(outcomes[0]).sum(1))
    for group in by_samples(outcomes):
        plan = Plan(group)
        truth, shown = plan["y"], set(plan["y"])
        # One predictor has room for larger panels, two by two.
        figure, axes = plan.panels(*((2, 2) if len(group) == 1 else (len(group), 3)), extra=0.7)
        for (label, logits), row in zip(
            plan.predictions.items(), axes.reshape(len(group), -1), strict=True
        ):
            guess = logits.argmax(1)
            shown |= set(guess)
            errors = np.where(truth < 0, 2, guess != truth)
            views = {
                "truth": palette[truth],
                label: palette[guess],
                f"{label}: errors": np.array([*map(to_rgba, (_RIGHT, _WRONG, GREY))])[errors],
            }
            for ax, (title, colours) in zip(row, views.items(), strict=False):
                plan.scatter(ax, colours)
                ax.set_title(title)
        if len(group) == 1:
            heights = plan.scatter(axes[1, 1], plan["pos"][:, -1], cmap="viridis")
            heights.set_clim(*np.quantile(plan["pos"][:, -1], [0.01, 0.99]))
            axes[1, 1].set_title("height")
            bar = axes[1, 1].inset_axes((1.02, 0.1, 0.025, 0.8))
            figure.colorbar(heights, bar, label=f"z ({plan.unit})")
        listed = sorted(shown - {-1})[:_MOST_CLASSES]
        key = [(labels[c], palette[c]) for c in listed]
        key += [("ignored", GREY), ("errors: right", _RIGHT), ("errors: wrong", _WRONG)]
        patches = [Patch(color=colour, label=name) for name, colour in key]
        figure.legend(handles=patches, loc="outside lower center", ncols=8, fontsize=8)
        caption = "The first test cloud from above, by true class, predicted class and error."
        yield caption + key_to([labels[c] for c in listed], [names[c] for c in listed]), figure


def iou_by_class(outcomes: list[Outcome]) -> Figures:
    names = outcomes[0].data.description.class_names
    if len(names) > _MOST_CLASSES:
        return
    figure, ((ax,),) = panels(1, 1, max(5, min(10, 0.6 * len(names))), 3.4)
    width = 0.8 / len(outcomes)
    for index, outcome in enumerate(outcomes):
        places = np.arange(len(names)) - 0.4 + (index + 0.5) * width
        scores = [outcome.row.scores[f"test_iou_{name}"] for name in names]
        ax.bar(places, scores, width, color=colour_of(outcome.label), label=outcome.label)
    labels, counts = labels_of(names), _counts(outcomes[0]).sum(1)
    ticks = [f"{label} ({count:,})" for label, count in zip(labels, counts, strict=True)]
    ax.set_xticks(range(len(names)), ticks, rotation=45, ha="right", rotation_mode="anchor")
    ax.set(xlabel=f"class (its points in the {outcomes[0].label}'s test set)", ylabel="IoU")
    ax.set_ylim(0, 1)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=len(outcomes))
    caption = "Intersection over union by class, each on its predictor's own test points."
    yield caption + key_to(labels, names), figure


def confusion(outcomes: list[Outcome]) -> Figures:
    for group in by_samples(outcomes):
        matrices = {outcome.label: _counts(outcome) for outcome in group}
        caption = f"Confusion on {_counts(group[0]).sum():,} labelled test points."
        yield draw_confusion(caption, matrices, group[0].data.description.class_names)


def _palette(counts: np.ndarray) -> np.ndarray:
    """RGBA for each class, the strongest for the commonest, and last a grey for label -1."""
    strong_then_pale = [*range(0, 20, 2), *(step for step in range(1, 20, 2) if step != 15)]
    others = colormaps["turbo"](np.arange(len(counts)) * 0.618 % 1)
    colours = np.vstack([colormaps["tab20"](strong_then_pale), others])
    return np.vstack([colours[(-counts).argsort().argsort()], to_rgba(GREY)])


def _counts(outcome: Outcome) -> np.ndarray:
    return outcome.tally.metric_state["confmat"][:-1, :-1].cpu().numpy()  # type: ignore


def arrows_from_above(outcomes: list[Outcome]) -> Figures:
    for group in by_samples(outcomes):
        plan = Plan(group)
        truth, known, moving = plan["y"], plan["known"], plan["moving"]
        cell = np.ptp(plan.corners, axis=0).max() / _ARROWS_ACROSS
        # One point of each cell, and one more where something moves.
        cells = np.column_stack([plan.xy // cell, moving])[known]
        rows = np.flatnonzero(known)[np.unique(cells, axis=0, return_index=True)[1]]
        if not len(rows):
            continue
        typical = np.median(np.linalg.norm(truth[rows, :2], axis=1)) or 1
        stretch = float(f"{0.6 * cell / typical:.1g}")

        figure, axes = plan.panels(*((2, 2) if len(group) == 1 else (len(group), 3)), extra=0.7)
        lines = axes.reshape(len(group), -1)
        for (label, motion), line in zip(plan.predictions.items(), lines, strict=True):
            for ax, title, arrows in ((line[0], "truth", truth), (line[1], label, motion)):
                plan.scatter(ax, GREY)
                plan.scatter(ax, "#f0b48c", moving)
                ax.quiver(
                    *plan.xy[rows].T, *arrows[rows, :2].T, angles="xy", scale_units="xy",
                    scale=1 / stretch, color=np.where(moving[rows], _MOVING, _STATIC), width=0.003,
                )  # fmt: skip
                ax.set_title(title)
            lengths = {f"{label}: error": motion - truth, "error of zero motion": truth}
            for ax, (title, errors) in zip(line[2:], lengths.items(), strict=False):
                errors = np.linalg.norm(errors[known], axis=1).clip(min=1e-9)
                dots = plan.scatter(ax, errors, known, norm=LogNorm(0.003, 3), cmap="magma_r")
                ax.set_title(title)
        figure.colorbar(
            dots, ax=axes, location="bottom", shrink=0.4, aspect=30, pad=0.02, format="%g",
            label=f"end-point error ({plan.unit})",
        )  # fmt: skip
        yield (
            f"The first test pair from above. Arrows are {stretch:g} times as long as the motion, "
            "blue for static points and orange for moving ones.",
            figure,
        )


class Plan:
    """The first test cloud of a group of outcomes, with each one's prediction for it."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        self.predictions = {}
        for outcome in outcomes:
            self._batch, prediction = next(tested_batches(outcome))
            # In a shuffled order, no part of the file hides the rest.
            order = np.random.default_rng(0).permutation(int(self._batch.ptr[1]))
            self._rows = order[:_MOST_POINTS]
            self.predictions[outcome.label] = prediction.float().numpy()[self._rows]
        self.xy, self.unit = self["pos"][:, :2], getattr(outcomes[0].data, "unit", "data units")
        # A lidar's few far points would leave the rest a speck.
        low, high = np.quantile(self.xy, [0.02, 0.98], axis=0)
        half = np.maximum(high - low, (high - low).max() / 2).clip(min=1e-6) * 0.6
        self.corners = np.stack([(low + high) / 2 - half, (low + high) / 2 + half])

    def __getitem__(self, field: str) -> np.ndarray:
        return self._batch[field].numpy()[self._rows]

    def panels(self, rows: int, columns: int, extra: float = 0.0) -> tuple[Figure, Any]:
        """`extra` is room in inches for a legend below."""
        (left, bottom), (right, top) = self.corners
        aspect = (top - bottom) / (right - left)
        width = min(10 / columns, 4.8 / aspect)
        height = (width - 0.4) * aspect + 0.4 + (0.4 + extra) / rows
        figure, axes = panels(rows, columns, width, height, sharex=True, sharey=True)
        for ax in axes.flat:
            ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
            ax.set(xlabel=f"x ({self.unit})", ylabel=f"y ({self.unit})")
            ax.label_outer()
        return figure, axes

    def scatter(self, ax: Any, colours: Any, rows: Any = slice(None), **options: Any) -> Any:
        size = np.clip(5e4 / len(self.xy), 0.7, 9)
        return ax.scatter(*self.xy[rows].T, size, colours, linewidths=0, **options)
