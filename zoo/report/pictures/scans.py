"""Pictures of scans: their labels and their motion from above, and the scores of each class."""

import numpy as np
from matplotlib.colors import LogNorm, to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from zoo.report.pictures.canvas import Figures, colour_of, panels
from zoo.report.pictures.classes import draw_confusion
from zoo.report.pictures.names import key_to, labels_of
from zoo.report.pictures.plans import GREY, MOST_CLASSES, Plan, class_colours
from zoo.report.pictures.tested import by_samples, tested_batches
from zoo.report.results import Outcome

_STATIC, _MOVING = "#1f5fae", "#d9641e"
_RIGHT, _WRONG = "#f3dfa2", "#111111"


def labels_from_above(outcomes: list[Outcome]) -> Figures:
    if outcomes[0].data.splits.tests["test"][0].pos is None:  # a graph
        return
    names = outcomes[0].data.description.class_names
    labels, palette = labels_of(names), class_colours(_counts(outcomes[0]).sum(1))
    for group in by_samples(outcomes):
        plan = TestedPlan(group)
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
        listed = sorted(shown - {-1})[:MOST_CLASSES]
        key = [(labels[c], palette[c]) for c in listed]
        key += [("ignored", GREY), ("errors: right", _RIGHT), ("errors: wrong", _WRONG)]
        patches = [Patch(color=colour, label=name) for name, colour in key]
        figure.legend(handles=patches, loc="outside lower center", ncols=8, fontsize=8)
        caption = "The first test cloud from above, by true class, predicted class and error."
        yield caption + key_to([labels[c] for c in listed], [names[c] for c in listed]), figure


def iou_by_class(outcomes: list[Outcome]) -> Figures:
    names = outcomes[0].data.description.class_names
    if len(names) > MOST_CLASSES:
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


def _counts(outcome: Outcome) -> np.ndarray:
    return outcome.tally.metric_state["confmat"][:-1, :-1].cpu().numpy()  # type: ignore


def arrows_from_above(outcomes: list[Outcome]) -> Figures:
    for group in by_samples(outcomes):
        plan = TestedPlan(group)
        truth, known, moving = plan["y"], plan["known"], plan["moving"]
        if not known.any():
            continue
        rows, stretch = plan.arrow_rows(truth, moving, known)

        figure, axes = plan.panels(*((2, 2) if len(group) == 1 else (len(group), 3)), extra=0.7)
        lines = axes.reshape(len(group), -1)
        for (label, motion), line in zip(plan.predictions.items(), lines, strict=True):
            for ax, title, arrows in ((line[0], "truth", truth), (line[1], label, motion)):
                plan.scatter(ax, GREY)
                plan.scatter(ax, "#f0b48c", moving)
                plan.arrows(ax, arrows, rows, stretch, np.where(moving[rows], _MOVING, _STATIC))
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


class TestedPlan(Plan):
    """The first test cloud of a group of outcomes, with each one's prediction for it."""

    def __init__(self, outcomes: list[Outcome]) -> None:
        firsts = {outcome.label: next(tested_batches(outcome)) for outcome in outcomes}
        batch, _ = firsts[outcomes[-1].label]
        fields = batch.to_dict() | {"pos": batch.pos[: int(batch.ptr[1])]}
        super().__init__(fields, getattr(outcomes[0].data, "unit", "data units"))
        self.predictions = {
            label: prediction.float().numpy()[self._rows]
            for label, (_, prediction) in firsts.items()
        }
