"""What readers of papers on operators look for: the error's spectrum, and a rollout's energy."""

import math
from typing import cast

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import fft
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import LoaderBatch
from zoo.data.functions.quadrature import uniform_step
from zoo.layers.functions.interpolation import is_periodic
from zoo.report.pictures.canvas import Figures, label_log_axis, panels
from zoo.report.pictures.functions import as_frames, by_test_set, line_style, mean_of_lasting, times
from zoo.report.pictures.tested import tested_batches
from zoo.report.results import Outcome
from zoo.tasks import OperatorRegression

_TRUTH = {"color": "#c4cad3", "linewidth": 4, "label": "truth"}
_MOST_NUMBERS = 2**22
"""Of the targets whose spectrum is taken."""


def error_spectrum(outcomes: list[Outcome]) -> Figures:
    for group in by_test_set(outcomes):
        first = batches.unpack(next(tested_batches(group[0]))[0])
        axes = first.inputs["queries"]
        if isinstance(axes, Tensor) or min(map(len, axes)) < 8 or not first.weights.all():
            continue
        if not all(map(uniform_step, axes)):
            continue
        periodic = is_periodic(group[0].task.model)
        figure, ((ax,),) = panels(1, 1, 6, 3.2)
        for outcome in group:
            truth, error, count = _spectra(outcome, len(axes), periodic)
            if not (total := truth.sum()) > 0:
                return
            waves = np.arange(len(truth))
            if outcome is group[0]:
                ax.plot(waves, truth / total, **_TRUTH)
            ax.plot(waves, error / total, **line_style(outcome) | {"marker": ""})
        ax.set_yscale("log")
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ticks = [0, *(2**power for power in range(int(math.log2(waves[-1])) + 1))]
        ax.set_xticks(ticks, map(str, ticks))
        ax.set_xticks([], minor=True)
        errors = np.concatenate([line.get_ydata() for line in ax.lines[1:]])
        ax.set(xlim=(0, waves[-1]), ylim=(max(errors.min() / 10, 1e-12), 2 * max(errors.max(), 1)))
        ax.set(xlabel="wavenumber (cycles across the domain)", ylabel="share of the truth's power")
        label_log_axis(ax.yaxis, (1,))
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
        yield (
            f"The {'Fourier' if periodic else 'cosine'} spectrum of each error and of the truth, "
            f"on {count:,} test samples. A scale is not learnt where the two meet.",
            figure,
        )


def _spectra(outcome: Outcome, dim: int, periodic: bool) -> tuple[np.ndarray, np.ndarray, int]:
    """The power of the truth and of the error in the score's units, and the samples' number."""
    task, parts, numbers = cast(OperatorRegression, outcome.task).cpu(), [], 0
    for batch, prediction in tested_batches(outcome):
        y = batches.unpack(batch).targets
        mean, std = (part.view(-1, *[1] * dim) for part in (task.target_mean, task.target_std))
        both = torch.stack([y, prediction - y])
        if task.error == "standardised":
            both[0] = (y - mean).where(task.weighted_targets(batch)[1] > 0, 0)
            both = both / std.where(std > 0, torch.inf)
        parts.append(both)
        if (numbers := numbers + y.numel()) > _MOST_NUMBERS:
            break
    truth, error = (
        power_by_wavenumber(side.numpy(), dim, periodic) for side in torch.cat(parts, 1)
    )
    return truth, error, sum(part.shape[1] for part in parts)


def power_by_wavenumber(values: np.ndarray, dim: int, periodic: bool) -> np.ndarray:
    """Split the sum of squares by the modes' whole numbers of cycles across the last `dim` axes.

    Cosines serve where the ends do not join, since the jump would spread over all Fourier modes.
    """
    shape = values.shape[-dim:]
    transform = fft.fftn if periodic else fft.dctn
    modes = transform(
        values.reshape(-1, *shape).astype(float), axes=range(1, dim + 1), norm="ortho"
    )
    cycles = [abs(fft.fftfreq(n, 1 / n)) if periodic else np.arange(n) / 2 for n in shape]
    radii = np.linalg.norm(np.stack(np.meshgrid(*cycles, indexing="ij")), axis=0)
    return np.bincount((radii + 0.5).astype(int).ravel(), np.square(abs(modes)).sum(0).ravel())


def energy_drift(outcomes: list[Outcome]) -> Figures:
    for group in by_test_set(outcomes):
        frames = as_frames(group[0], group[0].predictions[0])
        if frames is None or frames.shape[1] < 2:
            continue
        figure, ((left, right),) = panels(1, 2, 3.6, 3.2)
        places, name = times(group[0], frames.shape[1])
        for outcome in group:
            each = [_energies(outcome, *pair) for pair in tested_batches(outcome)]
            energies = mean_of_lasting(torch.cat(each, 1).transpose(0, 1))
            if frames.shape[2] > 1:  # channels may differ in unit
                usual = energies[0].nanmean(0)
                energies = energies / usual.where(usual > 0, torch.inf)
            truth, predicted = energies.mean(2).numpy()
            if outcome is group[0]:
                left.plot(places, truth, **_TRUTH)
            style = line_style(outcome) | ({"marker": ""} if len(places) > 25 else {})
            left.plot(places, predicted, **style)
            right.plot(places, predicted / np.where(truth > 0, truth, np.nan) - 1, **style)
        right.axhline(0, color="grey", linewidth=0.8)
        right.yaxis.set_major_formatter(PercentFormatter(1))
        for ax, label in (left, "energy"), (right, "drift from the true energy"):
            ax.set(xlabel=name, ylabel=label)
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=name == "frame", steps=[1, 2, 5, 10]))
        figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=5)
        caption = (
            "The energy, half the integral of a frame's square, averaged over the test samples. "
            "That of a vorticity is its enstrophy."
        )
        if frames.shape[2] > 1:
            caption += " Each channel counts relative to its own mean."
        yield caption, figure


def _energies(outcome: Outcome, batch: LoaderBatch, prediction: Tensor) -> Tensor:
    """Of the truth and the prediction, `[2, n, frames, channels]`, and NaN past a sample's end."""
    y, weights = cast(OperatorRegression, outcome.task).weighted_targets(batch)
    weights = weights if cast(OperatorRegression, outcome.task).history else weights[:, None]
    both = torch.stack(
        [cast(Tensor, as_frames(outcome, part)).double() for part in (y, prediction)]
    )
    energies = (both.where(weights > 0, 0).square() * weights).flatten(4).sum(4) / 2
    return energies.where(weights.flatten(3).any(3), math.nan)
