"""The terms of a pre-activation that are not Gaussian: each weight's input, times its scale.

A layer of uniform weights on the data gives u = sum_i a_i w_i, with weights w_i of variance 1. The
a_i of each sample and position are followed here from that layer to an activation. Whatever is not
followed counts as Gaussian, as the sum over a wide layer's channels is.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.kernels import ops
from zoo.kernels.formulas import formula
from zoo.kernels.priors import Slot
from zoo.kernels.program import Op, Side, Step

BOUNDED = "uniform", "truncated"
_DENSE_PATCH = 9  # inputs of a filter, from which it counts as Gaussian and can be fused


@formula("non_gaussian_affine")
@dataclass(frozen=True)
class NonGaussianAffine(ops.Affine):
    """Weights on the data, which `ops.Affine` describes but for the shape of their distribution."""

    family: str | None = None
    """Of the weights, if they are not Gaussian."""
    biases: tuple[tuple[str, float], ...] = ()
    """The family and the variance of each bias that is not Gaussian."""


@dataclass(frozen=True)
class Terms:
    """The a_i of one parameter are `scale` times `values`, [samples, inputs, positions]."""

    values: Tensor
    scale: float = 1.0
    family: str = "uniform"
    tokens: Tensor | None = None
    """For an embedding, the row that each entry of `values` takes its weight from."""
    are_patches: bool = False
    """They are a filter's, so that a sample has many rows of them."""

    def at(self, positions: Tensor | slice) -> "Terms":
        tokens = None if self.tokens is None else self.tokens[..., positions]
        return replace(self, values=self.values[..., positions], tokens=tokens)


def as_drawn(affine: ops.Affine, source: Step, weights: Slot, biases: list[Slot]) -> ops.Affine:
    """The step for weights on `source`, with their families where those can matter."""
    family = weights.family if weights.family in BOUNDED else None
    bounded = tuple((bias.family, bias.variance) for bias in biases if bias.family in BOUNDED)
    if not ((family or bounded) and _has_few_inputs(source)):
        return affine
    return NonGaussianAffine(**vars(affine), family=family, biases=bounded)


def _has_few_inputs(step: Step) -> bool:
    """Its channels are the data's own, which do not widen, and are no large patches."""
    size: tuple[int, ...] = ()
    while isinstance(op := step.op, ops.Window | ops.PositionMap | ops.Gather):
        if isinstance(op, ops.Gather) and len(op.groups) > 1:
            return False
        size = op.size if isinstance(op, ops.Window) else size
        step = step.inputs[0]
    if not isinstance(op, ops.Input):
        return False
    # A sequence's channels may well be one-hot, so only its filter's taps count.
    return math.prod(size) * (op.shape[0] if len(size) > 1 else 1) < _DENSE_PATCH


def terms_of(step: Step, side: Side) -> list[Terms]:
    """Those of a step that weights have made, for the samples of a side."""

    def is_last(step: Step) -> bool:
        is_weights = isinstance(step.op, ops.Affine) and not isinstance(step.op, ops.Scale)
        return is_weights or (step, "terms") in side.memos

    for each in step.in_order(stop=is_last):
        if (each, "terms") not in side.memos:
            given = [side.memos.get((source, "terms"), []) for source in each.inputs]
            side.memos[each, "terms"] = _after(each, each.op, side, given)
    return side.memos[step, "terms"]


def _after(step: Step, op: Op, side: Side, given: list[list[Terms]]) -> list[Terms]:
    match op:
        case NonGaussianAffine():
            inputs = _inputs(step.inputs[0], side)
            ones = torch.ones_like(inputs.values[:, :1])
            found = [Terms(ones, variance**0.5, family) for family, variance in op.biases]
            if op.family is None:
                return found
            return [replace(inputs, scale=inputs.scale * op.w_var**0.5, family=op.family), *found]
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
    op = step.op
    if isinstance(op, ops.Input):
        values, tokens = op.entries(side)
        return Terms(values, values.shape[1] ** -0.5, tokens=tokens)
    terms = _inputs(step.inputs[0], side)
    if isinstance(op, ops.Window):
        scale = terms.scale / math.prod(op.size) ** 0.5
        return replace(terms, values=_patches(op, terms.values), scale=scale, are_patches=True)
    moved = _moved(step, op, side, terms)
    assert moved is not None
    return moved


def _scaled(given: list[Terms], factor: float) -> list[Terms]:
    return [replace(terms, scale=terms.scale * factor) for terms in given]


def _moved(step: Step, op: Op, side: Side, terms: Terms) -> Terms | None:
    """After a linear map of the positions, if it is one that is followed."""
    if isinstance(op, ops.ByLength):
        op = op.ops[terms.values.shape[2]]
    if isinstance(op, ops.Gather):
        if len(op.groups) > 1:
            return None
        positions = op.groups[0].to(side.device)
        return replace(terms.at(positions), scale=terms.scale * float(op.shares) ** 0.5)
    mixes_tokens = terms.tokens is not None and not isinstance(op, ops.Reweighting)
    if isinstance(op, ops.PositionMap) and not mixes_tokens:
        return replace(terms, values=op.apply(terms.values, side, step))
    return None


def _patches(window: ops.Window, values: Tensor) -> Tensor:
    """[samples, channels x shifts, new positions]."""
    x = window.spread_out(values.flatten(0, 1).unflatten(1, window.shape))
    x = F.pad(x, [side for sides in reversed(window.padding) for side in sides])
    for axis, (size, stride, gap) in enumerate(
        zip(window.size, window.stride, window.dilation, strict=True), 1
    ):
        x = x.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    x = x.reshape(*values.shape[:2], math.prod(window.output_shape), -1)
    return x.mT.flatten(1, 2)
