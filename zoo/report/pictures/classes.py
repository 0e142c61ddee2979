"""Pictures of a classifier's predictions."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from zoo.data.functions.module import FunctionData
from zoo.data.points.shapes import ShapeDataModule
from zoo.report.pictures.canvas import Figures, colour_bar, line_of, panels
from zoo.report.pictures.names import key_to, labels_of
from zoo.report.pictures.samples import draw_cloud, draw_image
from zoo.report.pictures.tested import by_samples, on_same_samples, truths_and_predictions
from zoo.report.results import Outcome

_SHOWN = 8
_NAMED_CLASSES, _DRAWN_CLASSES = 40, 100
_NAMED_MISTAKES = 5
_INK, _RED = "#1c2430", "#c2271a"


def examples(outcomes: list[Outcome]) -> Figures:
    """The first test samples, then the first ones that some predictor gets wrong."""
    if outcomes[0].data.view == "points":
        if outcomes[0].data.splits.tests["test"][0].pos is None:  # a graph
            return
        for group in by_samples(outcomes):
            yield _examples(group, group[0].data.splits.tests["test"], draw_cloud, "clouds")
        return
    outcomes = on_same_samples(outcomes)
    data = outcomes[0].data.capped()
    if isinstance(data, ShapeDataModule):  # a cloud shows more than its occupancy
        data.serve("points")
        yield _examples(outcomes, data.splits.tests["test"], draw_cloud, "shapes")
        return
    if "grid" not in data.views or isinstance(data, FunctionData):
        return
    data.serve("grid")
    images = data.splits.tests["test"]
    if images[0][0].ndim == 3 and len(images[0][0]) in (1, 3):
        yield _examples(outcomes, images, draw_image, "images")


def confusion(outcomes: list[Outcome]) -> Figures:
    names = outcomes[0].data.description.class_names
    for group in by_samples(outcomes):
        if len(names) > _DRAWN_CLASSES:
            yield _by_class(group, names)
            continue
        matrices = {}
        for outcome in group:
            truths, logits = truths_and_predictions(outcome)
            matrix = matrices[outcome.label] = np.zeros((len(names), len(names)), int)
            np.add.at(matrix, (truths[truths >= 0], logits.argmax(1)[truths >= 0]), 1)
        yield draw_confusion(f"Confusion on {len(truths):,} test samples.", matrices, names)


def _by_class(outcomes: list[Outcome], names: tuple[str, ...]) -> tuple[str, Figure]:
    """In place of a matrix whose cells would be smaller than pixels."""
    figure, ((ax,),) = panels(1, 1, 4.2, 2.9)
    mistakes = Counter[tuple[int, int]]()
    for index, outcome in enumerate(outcomes):
        truths, logits = truths_and_predictions(outcome)
        truths, guesses = truths[truths >= 0], logits.argmax(1)[truths >= 0]
        is_right, counts = truths == guesses, np.bincount(truths)
        accuracies = np.bincount(truths, is_right)[counts > 0] / counts[counts > 0]
        style = line_of(outcome.label, index) | {"marker": "", "label": outcome.label}
        ax.plot(range(1, len(accuracies) + 1), np.sort(accuracies), **style)
        mistakes.update(zip(truths[~is_right].tolist(), guesses[~is_right].tolist(), strict=True))
    ax.set(
        xlabel="classes, from each predictor's worst to its best", ylabel="accuracy in the class"
    )
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend()
    pairs = [
        f"“{names[truth]}” for “{names[guess]}” ({count:,})"
        for (truth, guess), count in mistakes.most_common(_NAMED_MISTAKES)
    ]
    caption = f"The accuracy in each class, on {len(truths):,} test samples."
    return caption + f" Together they most often take {', '.join(pairs)}." * bool(pairs), figure


def draw_confusion(
    caption: str, matrices: dict[str, np.ndarray], class_names: tuple[str, ...]
) -> tuple[str, Figure]:
    """A panel for each predictor's counts, [true class, predicted class]."""
    names, count = labels_of(class_names), len(class_names)
    side = 3.2 if count <= 20 else 6
    below = 0.07 * max(map(len, names)) * (count <= _NAMED_CLASSES)
    width = side + (1.4 + below) / len(matrices)  # with a share of the labels and the colour bar
    figure, (axes,) = panels(1, len(matrices), width, side + 0.4 + below, sharey=True)
    for ax, (label, matrix) in zip(axes, matrices.items(), strict=True):
        shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
        image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        ax.set(title=label, xlabel="predicted class")
        if count <= _NAMED_CLASSES:
            ax.set_xticks(range(count), names, rotation=90 * (max(map(len, names)) > 2), fontsize=7)
            ax.set_yticks(range(count), names, fontsize=7)
        has_room = count <= 12 and matrix.max() < 10**4
        for row, column in zip(*matrix.nonzero(), strict=True) if has_room else ():
            colour = "white" if shares[row, column] > 0.5 else _INK
            ax.text(
                column, row, matrix[row, column], ha="center", va="center", size=6, color=colour
            )
    axes[0].set_ylabel("true class")
    colour_bar(axes[-1], image, "share of the true class")
    return caption + (key_to(names, class_names) if count <= _NAMED_CLASSES else ""), figure


def _examples(
    outcomes: list[Outcome], samples: Any, draw: Callable[..., None], kind: str
) -> tuple[str, Figure]:
    names, guesses = outcomes[0].data.description.class_names, {}
    for outcome in outcomes:
        truths, logits = truths_and_predictions(outcome)
        guesses[outcome.label] = logits.argmax(1)
    is_wrong = (np.stack(list(guesses.values())) != truths).any(0)
    chosen = [
        *range(min(_SHOWN, len(truths))),
        *np.flatnonzero(is_wrong[_SHOWN:])[:_SHOWN] + _SHOWN,
    ]
    figure, axes = panels(-(-len(chosen) // _SHOWN), _SHOWN, 1.2, 1.4 + 0.16 * len(guesses))
    for ax in axes.flat:
        ax.axis("off")
    titles, brief = labels_of(names), labels_of(names, 10)
    for ax, index in zip(axes.flat, chosen, strict=False):
        draw(ax, samples[int(index)], is_wrong[index])
        ax.set_title(titles[truths[index]], fontsize=9)
        for line, (label, guess) in enumerate(guesses.items()):
            who = re.sub(r" \(.*\)", "≈", label).replace("matched network", "matched")
            ax.annotate(
                f"{who}: {brief[guess[index]]}",
                (0, 0), (0, -10 * (line + 1)), "axes fraction", "offset points", fontsize=7.5,
                color=_INK if guess[index] == truths[index] else _RED,
            )  # fmt: skip
    caption = f"The first test {kind}, then the first that any predictor gets wrong (in red)."
    shown = np.unique([classes[chosen] for classes in (truths, *guesses.values())])
    key = key_to([titles[c] for c in shown], [names[c] for c in shown])
    return f"{caption} The truth is above each.{key}", figure
