"""An operator's predictions beside the truth, and its error against resolution and time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.data.batches import LoaderBatch
from zoo.data.functions.labelled import Labelled
from zoo.data.functions.module import FunctionData
from zoo.data.functions.trajectories import Trajectories, until
from zoo.metric_specs import metric_spec
from zoo.report.pictures.canvas import Figures, colour_bar, colour_of, label_log_axis, panels
from zoo.report.pictures.fields import Cut, colours, draw_field, note_of, own_points
from zoo.report.pictures.tested import tested_batches
from zoo.report.results import Outcome
from zoo.runtime.documents import Keywords
from zoo.tasks import OperatorRegression

_COUNTED_MESHES = 256
_QUERY_NAMES = {"fourier": "frequency", "spectrum": "frequency", "laplace": "p"}


@dataclass
class Sample:
    """What is drawn of one test sample: one channel of its input, and one of its output."""

    name: str
    source: Cut
    values: np.ndarray
    target: Cut
    truth: np.ndarray
    predictions: dict[str, np.ndarray]
    errors: dict[str, float]
    """Each predictor's error on the whole sample."""
    notes: tuple[str, str]
    """Which part of the input, and of the output, this is."""


def examples(outcomes: list[Outcome]) -> Figures:
    for group in by_test_set(outcomes):
        errors = {outcome.label: _errors(outcome) for outcome in group}
        order = errors[group[0].label].argsort()
        chosen = {"median": int(order[(len(order) - 1) // 2]), "worst": int(order[-1])}
        samples = [_sample(name, index, group, errors) for name, index in chosen.items()]
        whose = f"by the {group[0].label}'s error on {len(order):,} test samples"
        key = (
            "Values and coordinates are in the data's own units. An error is the prediction minus "
            f"the truth; each number is a {cast(OperatorRegression, group[0].task).error} L2 error."
        )
        if samples[0].target.is_curve:
            yield f"The median and the worst sample, {whose}. {key}", _curves(samples)
        else:
            for sample in samples:
                yield f"The {sample.name} sample, {whose}. {key}", _planes(sample)


def query_names(data: DataModule) -> tuple[str, ...]:
    if isinstance(data, FunctionData) and data.formula:
        return (_QUERY_NAMES.get(data.formula, "t"),)
    return ()


def as_frames(outcome: Outcome, y: Tensor) -> Tensor | None:
    """Targets or predictions as [batch, frames, channels, *points], if they have frames."""
    if cast(OperatorRegression, outcome.task).history:
        return y
    frames = getattr(outcome.data, "target_frames", 1)
    return y.unflatten(1, (frames, -1)) if frames > 1 else None


def times(outcome: Outcome, count: int) -> tuple[np.ndarray, str]:
    """The frames' places on an axis, and that axis's name."""
    step = getattr(outcome.data, "time_step", None)
    return np.arange(1, count + 1) * (step or 1), "time after the input" if step else "frame"


def by_test_set(outcomes: list[Outcome]) -> Iterator[list[Outcome]]:
    """A cap gives the twin other test samples than the network, and so pictures of its own."""
    groups: dict[tuple, list[Outcome]] = {}
    for outcome in outcomes:
        shapes = tuple(prediction.shape for prediction in outcome.predictions)
        first = outcome.data.splits.tests["test"][0][0]["values"].numpy().tobytes()
        groups.setdefault((shapes, first), []).append(outcome)
    yield from groups.values()


def _errors(outcome: Outcome) -> Tensor:
    task = cast(OperatorRegression, outcome.task).cpu()
    return torch.cat([task.errors(output, batch)[0] for batch, output in tested_batches(outcome)])


def _sample(name: str, index: int, group: list[Outcome], errors: dict[str, Tensor]) -> Sample:
    first = group[0]
    x, y, y_weights = first.data.splits.tests["test"][index]
    part, row = divmod(index, len(first.predictions[0]))
    # In its batch, a mesh was padded further than it is alone.
    outputs = [y, *(o.predictions[part][row, None, ..., : y.shape[-1]] for o in group)]
    if "steps" in x:  # a shorter trajectory ends early
        outputs = [output[:, : int(x["steps"])] for output in outputs]
    framed = as_frames(first, y) is not None
    stack = torch.cat(
        [cast(Tensor, as_frames(first, o)) if framed else o[:, None] for o in outputs]
    )

    squares = (stack[1] - stack[0]).square().where(y_weights > 0, 0) * y_weights
    task = cast(OperatorRegression, first.task)
    # In standard units, or the channel with the largest numbers would always be the one.
    std = task.target_std.cpu().expand(y.shape[2 if task.history else 1])
    std = std.where(std > 0, torch.inf)
    variances = std.reshape(-1, stack.shape[2]).square().mean(0)
    channel = int((squares.transpose(0, 1).flatten(1).sum(1) / variances).argmax())
    notes = [f"channel {channel}"] * (stack.shape[2] > 1)
    target = Cut.of(
        own_points(x["queries"]), (y_weights[0, 0] > 0).numpy(), query_names(first.data)
    )
    fields = stack[:, :, channel]
    if framed and target.is_curve and fields.shape[1] > 1:
        target = target.in_time(*times(first, fields.shape[1]))
    else:
        fields, notes = fields[:, -1], notes + ["last frame"] * framed
    truth, *predictions = map(target, fields)

    values = x["values"][0]
    shown = (task.history - 1) * stack.shape[2] + channel if task.history else 0
    used = x.get("weights", torch.ones_like(values[0])).reshape(values.shape[1:]) > 0
    source = Cut.of(
        own_points(x["points"]), used.numpy(), ("s",) if query_names(first.data) else ()
    )
    return Sample(
        name,
        source,
        source(values[shown]),
        target,
        truth,
        dict(zip(errors, predictions, strict=True)),
        {label: float(scores[index]) for label, scores in errors.items()},
        (
            note_of(*[f"channel {shown}"] * (len(values) > 1), source.note),
            note_of(*notes, target.note),
        ),
    )


def _draw_input(ax: Axes, sample: Sample) -> None:
    draw_field(ax, sample.source, sample.values, f"input{sample.notes[0]}")


def _curves(samples: list[Sample]) -> Figure:
    figure, rows = panels(len(samples), 3, 3.4, 2.7)
    for (left, middle, right), sample in zip(rows, samples, strict=True):
        _draw_input(left, sample)
        left.set_title(f"{sample.name} sample: {left.get_title()}")
        draw = sample.target.draw
        draw(middle, sample.truth, color="#c4cad3", linewidth=4, label="truth")
        for label, prediction in sample.predictions.items():
            style = {"color": colour_of(label), "linewidth": 1}
            draw(middle, prediction, label=label, **style)
            draw(right, prediction - sample.truth, label=f"{sample.errors[label]:.2g}", **style)
        middle.set(title=f"truth and prediction{sample.notes[1]}", ylabel="value")
        right.set(title="error", ylabel="prediction - truth")
        right.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=1)
    figure.legend(*middle.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def _planes(sample: Sample) -> Figure:
    figure, (top, bottom) = panels(2, 1 + len(sample.predictions), 2.5, 2.4)
    figure.set_figwidth(figure.get_figwidth() + 1.5)  # for the colour bars
    errors = {label: output - sample.truth for label, output in sample.predictions.items()}
    scale = colours(sample.truth, *sample.predictions.values())
    error_scale = colours(*errors.values(), signed=True)
    sample.target.draw(top[0], sample.truth, **scale)
    top[0].set_title(f"truth{sample.notes[1]}")
    _draw_input(bottom[0], sample)
    for above, below, label in zip(top[1:], bottom[1:], errors, strict=True):
        image = sample.target.draw(above, sample.predictions[label], **scale)
        error_image = sample.target.draw(below, errors[label], **error_scale)
        above.set_title(label)
        below.set_title(f"{label}: error {sample.errors[label]:.2g}")
    colour_bar(top[-1], image, "value")
    colour_bar(bottom[-1], error_image, "prediction - truth")
    return figure


def against_resolution(outcomes: list[Outcome]) -> Figures:
    train = outcomes[0].data.splits.train
    if not (isinstance(outcomes[0].task, OperatorRegression) or isinstance(train, Labelled)):
        return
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
        ax.errorbar(counts, scores, bars, capsize=3, **line_style(outcome))
    trained = {_resolution(outcome.data.splits.train)[0] for outcome in outcomes}
    for count, label in zip(trained, ["training resolution", *[None] * len(trained)], strict=False):
        ax.axvline(count, color="grey", linestyle=":", label=label)
    ax.set(xscale="log", xlabel="points of a test sample")
    ax.set_xticks(list(ticks), list(ticks.values()), rotation=90 * (len(ticks) > 3))
    ax.xaxis.set_minor_locator(NullLocator())
    _finish(ax, outcomes[0])
    caption = "The same weights on each test set, with standard errors."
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
        ax.plot(places, mean_of_lasting(errors).numpy(), **line_style(outcome))
    ax.set_xlabel(name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=name == "frame", steps=[1, 2, 5, 10]))
    _finish(ax, outcomes[0])
    rolled = cast(OperatorRegression, outcomes[0].task).history
    how = "Each is predicted from the predictions before it" if rolled else "All come at once"
    yield f"Each frame's error, averaged over the test samples that have it. {how}.", figure


def mean_of_lasting(values: Tensor) -> Tensor:
    """The mean over the first axis, at the frames that a quarter of the trajectories reach."""
    return values.nanmean(0).where(values.isnan().double().mean(0) <= 0.75, torch.nan)


def _by_frame(outcome: Outcome, batch: LoaderBatch, prediction: Tensor) -> Tensor:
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
    by_frame, steps = torch.stack([error for error, _ in errors], 1), pairs.inputs.get("steps")
    return by_frame if steps is None else until(steps, by_frame, torch.nan)


def _resolution(samples: Any) -> tuple[float, str]:
    """A sample's number of output points, and that as text. For meshes, the mean."""
    if isinstance(samples, Labelled):  # which has only input points
        pairs = samples.pairs
        blank = torch.zeros(()).expand(pairs.targets.shape[0], *pairs.points.weights.shape[1:])
        samples = replace(pairs, queries=pairs.points, targets=blank)
    x, _, weights = cast(Dataset, samples)[0]
    if not isinstance(x["queries"], Tensor):
        return weights.numel(), "\N{MULTIPLICATION SIGN}".join(map(str, weights.shape[2:]))
    counted = range(min(len(samples), _COUNTED_MESHES))
    count = sum(int(samples[index][2].count_nonzero()) for index in counted) / len(counted)
    return count, f"{count:,.0f}"


def line_style(outcome: Outcome) -> Keywords:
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
