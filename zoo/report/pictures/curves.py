"""Learning curves, with the twins' levels across them."""

from matplotlib.ticker import (
    MaxNLocator,
    PercentFormatter,
)

from zoo.metric_specs import metric_spec
from zoo.report.pictures.canvas import Figures, colour_of, label_log_axis, panels
from zoo.report.results import Outcome


def learning_curves(outcomes: list[Outcome]) -> Figures:
    networks = [outcome for outcome in outcomes if outcome.curves]
    if not networks:
        return
    twins = [outcome for outcome in outcomes if outcome.row.predictor != "network"]
    figure, (axes,) = panels(1, len(networks), 4.8 if len(networks) > 1 else 6, 3.2, sharey=True)
    for ax, network in zip(axes, networks, strict=True):
        row, colour = network.row, colour_of("network")
        for split, name, style in (("train", "training", ":"), ("val", "validation", "-")):
            if curve := network.curves.get(split):
                marker = "o" if len(curve) == 1 else ""
                ax.plot(*zip(*curve.items(), strict=True), style + marker, color=colour, label=name)
        for index, twin in enumerate(twins):
            split, name = ("val", "validation") if "val" in twin.row.scores else ("test", "test")
            samples = "" if row.matched else f", from {twin.row.train_samples:,} samples"
            label = f"{twin.label}, {name}{samples}"
            level = twin.row.scores[split]
            dashes = 4 * index, (4, 4)  # two equal levels show through each other's gaps
            ax.axhline(level, linestyle=dashes, color=colour_of(twin.label), label=label)
        title = f"{network.label}, {row.train_samples:,} samples"
        ax.set(title=title, xlabel="epoch", ylabel=metric_spec(row.metric).label)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if metric_spec(row.metric).is_share:
            ax.yaxis.set_major_formatter(PercentFormatter(1))
        elif ax.dataLim.ymax > 10 * ax.dataLim.ymin > 0:
            ax.set_yscale("log")
            label_log_axis(ax.yaxis, (1, 3))
        ax.legend()
    yield (
        "Learning curves. The training score is that of the batches as they were trained on.",
        figure,
    )
