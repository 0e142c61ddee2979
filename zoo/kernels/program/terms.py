"""The terms of a pre-activation that are not Gaussian: each weight's input, times its scale.

A layer of uniform weights on the data gives u = sum_i a_i w_i, with weights w_i of variance 1. The
a_i of each sample and position are followed here from that layer to an activation. Whatever is not
followed counts as Gaussian, as the sum over a wide layer's channels is.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo.kernels.program import maps, ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.priors import Slot
from zoo.kernels.program.steps import Op, Side, Step

BOUNDED = "uniform", "truncated"
_LARGE_FILTER = 9  # inputs, from which a filter counts as Gaussian on all but sparse samples
_SPARSE = 0.5, 0.6  # one over the effective number of a patch's values; noise has 0.27 in 3x3


@formula("non_gaussian_affine")
@dataclass(frozen=True)
class NonGaussianAffine(ops.Affine):
    """Weights on the data, which `ops.Affine` describes but for the shape of their distribution."""

    family: str | None = None
    """Of the weights, if they are not Gaussian."""
    biases: tuple[tuple[str, float], ...] = ()
    """The family and the variance of each bias that is not Gaussian."""
    is_large: bool = False
    """They are a filter of so many inputs that only a sample's `sparsity` calls for its terms."""


@dataclass(frozen=True)
class Terms:
    """The a_i of one parameter are `scale` times `values`, [samples, inputs, positions]."""

    values: Tensor
    scale: ops.Scalar = 1.0
    family: str = "uniform"
    tokens: Tensor | None = None
    """For an embedding, the row that each entry of `values` takes its weight from."""
    are_patches: bool = False
    """They are a filter's, so that a sample has many rows of them."""
    sparsity: Tensor | None = None
    """Under a large filter, how far each sample takes their real distribution, from 0 to 1."""

    def at(self, positions: Tensor | slice) -> "Terms":
        tokens = None if self.tokens is None else self.tokens[..., positions]
        return replace(self, values=self.values[..., positions], tokens=tokens)


def as_drawn(affine: ops.Affine, source: Step, weights: Slot, biases: list[Slot]) -> ops.Affine:
    """The step for weights on `source`, with their families where those can matter."""
    family = weights.family if weights.family in BOUNDED else None
    bounded = tuple((bias.family, bias.variance) for bias in biases if bias.family in BOUNDED)
    if not ((family or bounded) and (channels := _channels_of_data(source))):
        return affine
    size = source.op.size if isinstance(source.op, maps.Window) else ()
    # A sequence's channels may well be one-hot, so only its filter's taps count.
    is_large = math.prod(size) * (channels if len(size) > 1 else 1) >= _LARGE_FILTER
    return NonGaussianAffine(**vars(affine), family=family, biases=bounded, is_large=is_large)


def _channels_of_data(step: Step) -> int:
    """Their number if they are the data's own, which do not widen. Otherwise it is 0."""
    while isinstance(op := step.op, maps.PositionMap) and op.carries_terms:
        step = step.inputs[0]
    return math.prod(op.shape[:1]) if isinstance(op, ops.Input) else 0


def sparsity(patches: Step, side: Side) -> Tensor:
    """For each sample, from 0 where a filter meets many of its values at once to 1 where few.

    It goes by the mean of sum x^4 / (sum x^2)^2 over the patches, weighted by their sum x^2.
    """
    window, squares = patches.op, _inputs(patches.inputs[0], side).values.square()
    assert isinstance(window, maps.Window)
    second, fourth = (window.mean(p.sum(1, keepdim=True))[:, 0] for p in (squares, squares**2))
    largest = (fourth / second.where(second > 0, 1)).sum(1) / math.prod(window.size)
    total = second.sum(1)
    return smooth_step(largest / total.where(total > 0, 1), *_SPARSE)


def smooth_step(x: Tensor, low: float, high: float) -> Tensor:
    """From 0 at `low` to 1 at `high`, with every derivative continuous."""
    x = ((x - low) / (high - low)).clamp(1e-3, 1 - 1e-3)
    return torch.sigmoid((1 / (1 - x) - 1 / x).clamp(-40, 40)) * (x > 1 / 40)


def has_weights(op: Op) -> bool:
    """Its channels are new sums, so no earlier terms pass it."""
    return isinstance(op, ops.Affine) and not isinstance(op, ops.Scale)


def terms_of(step: Step, side: Side) -> list[Terms]:
    """Those of a step that weights have made, for the samples of a side."""

    def is_last(step: Step) -> bool:
        return has_weights(step.op) or (step, "terms") in side.memos

    for each in step.in_order(stop=is_last):
        if (each, "terms") not in side.memos:
            given = [side.memos.get((source, "terms"), []) for source in each.inputs]
            side.memos[each, "terms"] = _after(each, each.op.on(side), side, given)
    return side.memos[step, "terms"]


def _after(step: Step, op: Op, side: Side, given: list[list[Terms]]) -> list[Terms]:
    match op:
        case NonGaussianAffine():
            inputs = _inputs(step.inputs[0], side)
            ones = torch.ones_like(inputs.values[:, :1])
            found = [Terms(ones, variance**0.5, family) for family, variance in op.biases]
            if op.family is not None:
                scale = inputs.scale * op.w_var**0.5
                found.insert(0, replace(inputs, scale=scale, family=op.family))
            sparse = sparsity(step.inputs[0], side) if op.is_large else None
            return [replace(terms, sparsity=sparse) for terms in found]
        case ops.Scale():
            return _scaled(given[0], op.w_var**0.5)
        case ops.Gained():
            return _scaled(given[0], op.size)
        case ops.Sum():
            parts = zip(given, op.weights, strict=True)
            return [t for terms, share in parts if terms for t in _scaled(terms, share**0.5)]
    return [moved for terms in (given or [[]])[0] if (moved := _moved(step, op, side, terms))]


def _inputs(step: Step, side: Side) -> Terms:
    """The channels of a step of the data, scaled so that its NNGP is their inner product."""
    op = step.op.on(side)
    if isinstance(op, ops.Input):
        values, tokens = op.entries(side)
        return Terms(values, values.shape[1] ** -0.5, tokens=tokens, are_patches=op.are_patches)
    terms = _inputs(step.inputs[0], side)
    assert isinstance(op, maps.PositionMap)
    values = op.apply(terms.values, side, step).flatten(1, 2)
    return replace(
        terms, values=values, are_patches=terms.are_patches or isinstance(op, maps.Window)
    )


def _scaled(given: list[Terms], factor: ops.Scalar) -> list[Terms]:
    return [replace(terms, scale=terms.scale * factor) for terms in given]


def _moved(step: Step, op: Op, side: Side, terms: Terms) -> Terms | None:
    """After a linear map of the positions, if it is one that is followed."""
    if not (isinstance(op, maps.PositionMap) and op.carries_terms):
        return None
    tokens = terms.tokens
    if tokens is not None and isinstance(op, maps.Gather):
        tokens = tokens[..., op.groups[0].to(side.device)]
    elif tokens is not None and not isinstance(op, maps.Reweighting):
        return None  # it mixes the rows of an embedding
    values = op.apply(terms.values, side, step)
    return replace(terms, values=values[:, :, 0], tokens=tokens) if values.shape[2] == 1 else None
