"""From a wide network to one of stock layers with a given width, and the error between the two."""

from collections.abc import Iterator
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import require_positive
from zoo.layers.perceptron import Affine, Perceptron
from zoo.layers.precision import full_precision
from zoo.layers.reading import outputs_of, read_perceptron
from zoo.resampling.moving import directions_of, moved
from zoo.resampling.quadrature import fitted
from zoo.resampling.samples import enlarged, held_apart, in_chunks, spread, varies
from zoo.runtime.seeding import kept_generators

STEPS = 2000
_SAMPLES_PER_UNIT, _FEWEST_SAMPLES, _MOST_SAMPLES = 64, 8192, 32768
_PREVIEWED_SAMPLES, _SCALING_SAMPLES = 8192, 200


class Resampling(TypedDict):
    """What a resampled network has lost.

    An error is the root mean square of (narrow(x) - wide(x)) / (each output's standard deviation).
    """

    width: int
    error: float | None
    """None with fewer than four samples."""
    error_before_moving: float | None
    """That of the quadrature alone."""
    measured_on: int
    """The number of samples, which the fit has not seen."""


def resampled(
    model: nn.Module,
    width: int,
    x: Tensor | None = None,
    held: Tensor | None = None,
    *,
    steps: int = STEPS,
) -> nn.Sequential:
    """Do for a bare network what `zoo.resample` does.

    With samples that are `held` out already, all of `x` is fitted, and must be in a random order.
    """
    require_positive(width=width)
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"steps must be a whole number that is not negative, not {steps!r}")
    if x is not None and (x.ndim < 2 or not x.numel()):
        raise ValueError(f"x must hold samples along its first axis, and is {list(x.shape)}")
    like = next(model.parameters(), torch.zeros(()))
    with torch.inference_mode(False), torch.no_grad(), full_precision(like), kept_generators(0):
        wide = read_perceptron(model, x)
        first = wide.hidden[0].affine.weight
        rows = first.new_zeros(0, first.shape[-1]) if x is None else _as_rows(x, first)
        own, held = held_apart(rows) if held is None else (rows, _as_rows(held, first))
        start, narrow = (
            _padded(network, width).to_stock().to(like.dtype)
            for network in _narrowed(wide, width, own, steps)
        )
        before = after = None
        if x is not None and len(held):
            samples = torch.cat([held, own[:_SCALING_SAMPLES]]).to(like).view(-1, *x.shape[1:])
            before, after = _errors([start, narrow], model, samples, len(held))
    vars(narrow)["resampling"] = Resampling(
        width=width, error=after, error_before_moving=before, measured_on=len(held)
    )
    return narrow


@torch.no_grad()
def previews(
    wide: Perceptron, widths: list[int], x: Tensor, steps: int
) -> Iterator[list[nn.Sequential]]:
    """Yield for each width the midpoint rule, the fitted quadrature, and that with moved nodes.

    It is quick: it adds few samples, takes a node for each piece, and shares what it can.
    """
    x = enlarged(_as_rows(x[:_PREVIEWED_SAMPLES], wide.readout.bias), 8 * max(widths), wide)
    outputs, directions = in_chunks(wide, x), directions_of(wide, x)
    for width in widths:
        start = fitted(wide, width, x, outputs, nodes_per_piece=1)
        networks = _midpoint(wide, width), start, moved(start, directions, x, outputs, steps)
        yield [network.to_stock() for network in networks]


def _as_rows(x: Tensor, like: Tensor) -> Tensor:
    rows = x.detach().to(like).flatten(1)
    if not all(end.isfinite() for end in rows.aminmax()):
        row = int((~rows.isfinite()).any(1).nonzero()[0])
        raise ValueError(f"Sample {row} of x has a value that is not finite")
    return rows


def _narrowed(wide: Perceptron, width: int, x: Tensor, steps: int) -> tuple[Perceptron, Perceptron]:
    """Return the quadrature, and the same after its nodes have moved, if that has helped."""
    cut = [layer for layer in wide.hidden if not layer.is_finite or layer.size > width]
    rules = [_midpoint(wide, width)] if all(layer.continuous for layer in cut) else []
    if rules and not (cut and len(x)):
        return rules[0], rules[0]
    count = min(max(_SAMPLES_PER_UNIT * width, _FEWEST_SAMPLES), _MOST_SAMPLES)
    x = enlarged(x, count, wide)
    outputs = in_chunks(wide, x)
    if not outputs.isfinite().all():
        raise ValueError("The model's outputs are not finite: its training may have diverged")

    def loss(network: Perceptron) -> float:
        errors = (in_chunks(network, x[:count]) - outputs[:count]) / spread(outputs)
        return float(errors.norm().nan_to_num(torch.inf))

    start = min([*rules, fitted(wide, width, x[:count], outputs[:count])], key=loss)
    if not steps:
        return start, start
    return start, min(start, moved(start, directions_of(wide, x), x, outputs, steps), key=loss)


def _midpoint(wide: Perceptron, width: int) -> Perceptron:
    return wide.finite([min(h.size, width) if h.is_finite else width for h in wide.hidden])


def _errors(networks: list[nn.Module], model: nn.Module, x: Tensor, held: int) -> list[float]:
    """Compare the very modules, with their rounding, on the first samples. All give the scale."""
    aim, *outputs = (
        in_chunks(partial(outputs_of, own), x.clone()).reshape(len(x), -1)
        for own in (model, *networks)
    )
    aim = aim.to(torch.promote_types(aim.dtype, torch.float32))
    scale = spread(aim).where(varies(aim) | (aim[0] == 0), aim[0].abs())
    return [float(((own - aim)[:held] / scale).square().mean().sqrt()) for own in outputs]


def _padded(network: Perceptron, width: int) -> Perceptron:
    """Fill each layer with copies of its units, which nothing reads until it is trained again."""
    affines = network.affines
    for at, layer in enumerate(network.hidden):
        following = affines[at + 1]
        affines[at] = affines[at].rows(
            torch.arange(width, device=following.bias.device) % layer.size
        )
        affines[at + 1] = Affine(F.pad(following.matrix, (0, width - layer.size)), following.bias)
    return network.with_affines(affines)
