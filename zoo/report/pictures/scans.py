"""Pictures of a segmentation."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from zoo.report.pictures.canvas import Figures, by_samples, colour_of, panels
from zoo.report.pictures.classes import draw_confusion
from zoo.report.pictures.names import key_to, labels_of
from zoo.report.pictures.plan import GREY, Plan
from zoo.report.results import Outcome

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
