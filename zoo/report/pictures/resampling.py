"""A continuous network's test score against the width to which it is resampled."""

import itertools

from matplotlib.ticker import PercentFormatter

from zoo.layers.continuous_hidden import continuous_layers
from zoo.layers.reading import NotAPerceptronError, read_perceptron
from zoo.report.pictures.canvas import Figures, colour_of, label_log_axis, panels
from zoo.report.results import Outcome
from zoo.resampling import previews
from zoo.runtime.seeding import kept_generators
from zoo.tasks.stand_ins import network_inputs, score_of, with_network

_SHARES = 32, 16, 8, 4
_STEPS, _MOST_PIECES = 100, 1024
_MOST_TRAINING_NUMBERS, _MOST_TESTED = 2**24, 10_000


def score_against_width(outcomes: list[Outcome]) -> Figures:
    outcome = outcomes[0]
    task, data = outcome.task, outcome.data
    layers = continuous_layers(task)
    if outcome.row.predictor != "network" or not layers:
        return
    pieces = max(layer.pieces for layer in layers)
    widest = min(pieces, _MOST_PIECES)
    if not (widths := [widest // share for share in _SHARES if widest >= share]):
        return
    with kept_generators(0):
        training = data.loader(data.splits.train, shuffle=True)
        try:
            x = network_inputs(task.cpu(), training, _MOST_TRAINING_NUMBERS)
            wide = read_perceptron(task.model, x)
        except NotAPerceptronError:  # the layers are parts of a user's own model
            return
        loader = data.loader(data.splits.tests["test"])
        tests = list(itertools.islice(loader, -(-_MOST_TESTED // data.batch_size)))
        scores = [
            [score_of(with_network(task, network), tests) for network in networks]
            for networks in previews(wide, widths, x, _STEPS)
        ]
    figure, ((ax,),) = panels(1, 1, 4.2, 3)
    colour, spec = colour_of("network"), task.metric_spec
    ax.axhline(score_of(task, tests), color="grey", linewidth=0.8, label=f"all {pieces} pieces")
    kinds = {"midpoint rule": ":", "fitted quadrature": "--", "with moved nodes": "-"}
    for (label, line), values in zip(kinds.items(), zip(*scores, strict=True), strict=True):
        ax.plot(widths, values, line, marker="o", markersize=4, color=colour, label=label)
    ax.set(xscale="log", xlabel="units in each layer", ylabel=f"test {spec.label}")
    ax.set_xticks(widths, map(str, widths))
    ax.set_xticks([], minor=True)
    if spec.is_share:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    elif ax.dataLim.ymax > 4 * ax.dataLim.ymin > 0:
        ax.set_yscale("log")
        label_log_axis(ax.yaxis)
    ax.legend(handlelength=3)
    caption = (
        "The score of the trained network as an ordinary one of each width. The nodes were moved "
        f"for only {_STEPS} steps here: zoo export --width takes more samples and steps."
    )
    yield caption, figure
