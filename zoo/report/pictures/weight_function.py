"""The w(t, s) of a network that is affine: u(t) = integral of w(t, s) f(s) ds, plus b(t)."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from zoo.data.functions.module import FunctionData
from zoo.data.functions.samples import FunctionInputs
from zoo.report.pictures.canvas import Figures, colour_bar, panels
from zoo.report.pictures.fields import colours
from zoo.report.pictures.functions import query_names
from zoo.report.results import Outcome
from zoo.tasks import OperatorRegression

# Each gives [channels, t, s]. The derivative's w is a distribution, so only its projection shows.
TRUE_WEIGHTS: dict[str, Callable[[Tensor, Tensor], Tensor] | None] = {
    "antiderivative": lambda t, s: (1 + (t - s).sign())[None] / 2,
    "derivative": None,
    "fourier": lambda t, s: torch.stack([f(-2 * math.pi * t * s) for f in (torch.cos, torch.sin)]),
    "laplace": lambda t, s: (-t * s).exp()[None],
}
_MOST_POINTS, _MOST_CHANNELS, _MOST_SAMPLES = 2048, 2, 1000
_WEAKEST_MODE = 0.01


def learned_weights(outcomes: list[Outcome]) -> Figures:
    outcome = outcomes[0]
    task, train = (
        cast(OperatorRegression, outcome.task).cpu().eval(),
        cast(Any, outcome.data).splits.train,
    )
    if outcome.row.predictor != "network" or task.history or not _is_one_curve(train[0][0]):
        return
    x, y, _ = train.__getitems__(range(min(len(train), _MOST_SAMPLES)))
    lengths = train.points.nodes(train.samples[:1]).weights.flatten()
    if (learned := weight_function(task, x, lengths)) is None:
        return

    # Inputs f = U S V, with V orthonormal under the quadrature, determine w on V's rows alone.
    values, y = x["values"][:, 0].double(), y.double()
    u, strengths, v = torch.linalg.svd(values * lengths.sqrt(), full_matrices=False)
    seen = strengths > _WEAKEST_MODE * strengths[0]
    modes = v[seen] / lengths.sqrt()
    (s,), (t,) = x["points"], x["queries"]
    whole = {"learned": learned}
    projected = {"learned, projected": (learned * lengths).double() @ modes.T @ modes}
    if isinstance(outcome.data, FunctionData) and outcome.data.formula in TRUE_WEIGHTS:
        if formula := TRUE_WEIGHTS[outcome.data.formula]:
            whole["true"] = formula(t[:, None], s)
        # The targets are exact, so they give the true operator's image of each mode.
        projected["true, projected"] = y.movedim(0, -1) @ (u[:, seen] / strengths[seen]) @ modes

    channels = min(len(learned), _MOST_CHANNELS)
    figure, rows = panels(channels, len(whole) + len(projected), 2.7, 2.4)
    (name,) = query_names(outcome.data) or ("t",)
    for channel, row in enumerate(rows):
        axes = iter(row)
        for group in whole, projected:
            fields = {title: w[channel].numpy() for title, w in group.items()}
            # A few extreme entries, as a derivative has in its corners, would leave the rest blank.
            reach = np.quantile(np.abs(list(fields.values())), 0.995)
            scale = colours(np.array([reach]), signed=True)
            for (title, field), ax in zip(fields.items(), axes, strict=False):
                image = ax.pcolormesh(s.numpy(), t.numpy(), field, shading="nearest", **scale)
                ax.set(title=title + f", channel {channel}" * (len(learned) > 1))
                ax.set(xlabel="s", ylabel=name)
            colour_bar(ax, image, f"w({name}, s)", extend="both")
    caption = (
        f"The network is affine, and this is its weight function w({name}, s). The training inputs "
        f"span {len(modes)} functions of s (to {_WEAKEST_MODE:.0%} of the strongest), and "
        "determine only w's projection onto those."
    )
    yield caption, figure


@torch.no_grad()
def weight_function(task: OperatorRegression, x: FunctionInputs, lengths: Tensor) -> Tensor | None:
    """[channels, t, s] from the response to each point, or None if that misses the inputs' own."""
    values, size = x["values"][:8], task.input_std

    def respond(inputs: Tensor) -> Tensor:
        return torch.cat([task(part, x["points"], x["queries"]) for part in inputs.split(64)])

    centre = task.input_mean + torch.zeros_like(values[:1])
    offset = respond(centre)
    impulses = centre + size * torch.eye(len(lengths))[:, None] * len(lengths)
    matrix = (respond(impulses) - offset).movedim(0, -1) / (size * len(lengths))
    expected = respond(values) - offset
    missed = (matrix @ (values - centre)[:, 0].T).movedim(-1, 0) - expected
    return matrix / lengths if missed.norm() <= 1e-3 * expected.norm() else None


def _is_one_curve(x: FunctionInputs) -> bool:
    """One input channel on a whole grid, with one axis on each side."""
    on_axes = all(isinstance(x[key], tuple) and len(x[key]) == 1 for key in ("points", "queries"))
    _, channels, *shape = x["values"].shape
    return on_axes and "weights" not in x and channels == 1 and shape[0] <= _MOST_POINTS
