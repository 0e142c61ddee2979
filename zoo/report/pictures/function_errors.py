"""An operator's error against resolution and against time, for every predictor."""

from typing import Any, cast

import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data import batches
from zoo.data.functions.trajectories import Trajectories
from zoo.metric_specs import metric_spec
from zoo.report.pictures.canvas import Figures, colour_of, label_log_axis, panels, tested_batches
from zoo.report.pictures.functions import as_frames, times
from zoo.report.results import Outcome
from zoo.tasks import OperatorRegression

_COUNTED_MESHES = 256


def against_resolution(outcomes: list[Outcome]) -> Figures:
    if len({_resolution(test) for test in outcomes[0].data.splits.tests.values()}) < 2:
        return
    figure, ((ax,),) = panels(1, 1, 6, 3.2)
    ticks: dict[float, str] = {}
    for outcome in outcomes:
        row, tests = outcome.row.scores, outcome.data.splits.tests
        places = sorted((*_resolution(test), name) for name, test in tests.items())
        ticks |= {count: label for count, label, _ in places}
        counts, scores = [count for count, *_ in places], [row[name] for *_, name in places]
        bars = [row[f"{name}_stderr"] for *_, name in places]
        ax.errorbar(counts, scores, bars, capsize=3, **_style(outcome))
    trained = {_resolution(outcome.data.splits.train)[0] for outcome in outcomes}
    for count, label in zip(trained, ["training resolution", *[None] * len(trained)], strict=False):
        ax.axvline(count, color="grey", linestyle=":", label=label)
    ax.set(xscale="log", xlabel="points of a test sample")
    ax.set_xticks(list(ticks), list(ticks.values()), rotation=90 * (len(ticks) > 3))
    ax.xaxis.set_minor_locator(NullLocator())
    _finish(ax, outcomes[0])
    caption, train = (
        "The same weights on each test set, with standard errors.",
        outcome.data.splits.train,
    )
    if isinstance(train, Trajectories) and train.points.plain:
        caption += " A stepper steps on its training grid, and its frames are interpolated."
    yield caption, figure


def against_time(outcomes: list[Outcome]) -> Figures:
    frames = as_frames(outcomes[0], outcomes[0].predictions[0])
    if frames is None or frames.shape[1] < 2:
        return
    figure, ((ax,),) = panels(1, 1, 6, 3.2)
    for outcome in outcomes:
        errors = torch.cat([_by_frame(outcome, *pair) for pair in tested_batches(outcome)])
        places, name = times(outcome, errors.shape[1])
        ax.plot(places, errors.mean(0).numpy(), **_style(outcome))
    ax.set_xlabel(name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=name == "frame", steps=[1, 2, 5, 10]))
    _finish(ax, outcomes[0])
    rolled = cast(OperatorRegression, outcomes[0].task).history
    how = "Each is predicted from the predictions before it" if rolled else "All come at once"
    yield f"Each frame's error, averaged over the test samples. {how}.", figure


def _by_frame(outcome: Outcome, batch: Any, prediction: Tensor) -> Tensor:
    """Relative to each frame's own norm: [batch, frames]."""
    pairs = batches.unpack(batch)
    truth, output = (cast(Tensor, as_frames(outcome, y)) for y in (pairs.targets, prediction))
    task, width = cast(OperatorRegression, outcome.task).cpu(), truth.shape[2]
    errors = []
    for at in range(truth.shape[1]):
        if task.history:
            errors.append(
                task.errors_of(output[:, at, None], truth[:, at, None], pairs.weights[:, None])
            )
        else:
            channels = slice(at * width, (at + 1) * width)
            errors.append(task.errors_of(output[:, at], truth[:, at], pairs.weights, channels))
    return torch.stack([error for error, _ in errors], 1)


def _resolution(samples: Any) -> tuple[float, str]:
    """A sample's number of output points, and that as text. For meshes, the mean."""
    x, _, weights = cast(Dataset, samples)[0]
    if not isinstance(x["queries"], Tensor):
        return weights.numel(), "\N{MULTIPLICATION SIGN}".join(map(str, weights.shape[2:]))
    counted = range(min(len(samples), _COUNTED_MESHES))
    count = sum(int(samples[index][2].count_nonzero()) for index in counted) / len(counted)
    return count, f"{count:,.0f}"


def _style(outcome: Outcome) -> dict[str, Any]:
    """The two twins often coincide, and both must show."""
    marker, line = ("x", "--") if outcome.row.predictor == "nngp" else ("o", "-")
    return {
        "label": outcome.label,
        "color": colour_of(outcome.label),
        "marker": marker,
        "ms": 4,
        "ls": line,
    }


def _finish(ax: Axes, outcome: Outcome) -> None:
    ax.set_ylabel(metric_spec(outcome.task.metric).label)
    if ax.dataLim.ymax > 10 * ax.dataLim.ymin > 0:
        ax.set_yscale("log")
        label_log_axis(ax.yaxis, (1, 3))
    else:
        ax.set_ylim(0, 1.1 * ax.dataLim.ymax or 1)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
