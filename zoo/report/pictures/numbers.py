"""Pictures of a regression's predictions, and of a table's columns."""

from zoo.report.pictures.canvas import Figures, colour_of, panels
from zoo.report.pictures.names import key_to, label_of, labels_of
from zoo.report.pictures.tested import on_same_samples, truths_and_predictions
from zoo.report.results import Outcome

_MOST_COLUMNS = 15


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


def columns_that_mattered(outcomes: list[Outcome]) -> Figures:
    if (twin := next((o for o in reversed(outcomes) if len(o.relevance) > 1), None)) is None:
        return
    names, total = list(twin.relevance)[:_MOST_COLUMNS], len(twin.relevance)
    figure, ((ax,),) = panels(1, 1, 4.6, 0.7 + 0.24 * len(names))
    labels, slopes = labels_of(names, 24), [twin.relevance[name] for name in names]
    ax.barh(range(len(names)), slopes, 0.7, tick_label=labels, color=colour_of(twin.label))
    ax.set(xlabel="root mean square slope, standardised", ylim=(len(names) - 0.5, -0.5))
    ax.grid(False, axis="y")
    shown = f" These are the first {len(names)} of {total:,}." if total > len(names) else ""
    caption = (
        "Which columns mattered to the twin with its fitted prior: how many standard deviations "
        "its prediction typically moves for one of a column. Columns that carry the same "
        f"information share their effect.{shown}"
    )
    yield caption + key_to(labels, names), figure
