"""Pictures of a regression's predictions."""

from zoo.report.pictures.canvas import (
    Figures,
    colour_of,
    on_same_samples,
    panels,
    truths_and_predictions,
)
from zoo.report.pictures.names import key_to, label_of
from zoo.report.results import Outcome


def against_truth(outcomes: list[Outcome]) -> Figures:
    outcomes = on_same_samples(outcomes)
    target = outcomes[0].data.description.target_name
    name = label_of(target, 30, "target")
    figure, (axes,) = panels(1, len(outcomes), 3.2, 3.2, sharex=True, sharey=True)
    for ax, outcome in zip(axes, outcomes, strict=True):
        truths, predictions = truths_and_predictions(outcome)
        ax.scatter(
            truths, predictions, s=9, alpha=0.6, linewidths=0, color=colour_of(outcome.label)
        )
        ax.axline((truths.mean(),) * 2, slope=1, color="grey", linewidth=0.8)
        ax.set(title=outcome.label, xlabel=f"true {name}")
    axes[0].set_ylabel(f"predicted {name}")
    caption = "Predictions on the test set against the truth, in the data's own units."
    yield caption + key_to([name], [target]), figure
