"""The steps that are exact on features: inputs, weights, sums and maps of the positions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from zoo.kernels.backends.features.blocks import Block, Features, total
from zoo.kernels.backends.features.rule import (
    Given,
    Request,
    Rule,
    features_rule,
    without_features,
)
from zoo.kernels.program import maps, ops
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.program.weight_functions import LearnedMap
from zoo.kernels.rules.attention import Attended
from zoo.kernels.rules.dropout import Dropped
from zoo.kernels.rules.embedding import Tokens
from zoo.kernels.rules.recurrent import Recurrence

BY_ENTRY = (
    "a trained gain or bias for each position adds to the NTK as many terms as there are "
    "positions. Use GroupNorm(1, channels), or elementwise_affine=False"
)

without_features(Recurrence, reason="its tied weights would need new landmarks at every time step")
without_features(LearnedMap, reason="there is no features rule for its weight function")


@features_rule(ops.Input)
class Data(Rule):
    """The data are their own features."""

    def survey(self, side: Side) -> None:
        self._channels, self.positions = cast(ops.Input, self.step.op).values(side).shape[1:]

    def planned_width(self) -> int:
        return self._channels

    def __call__(self, side: Side) -> Features:  # type: ignore[override]
        values = cast(ops.Input, self.step.op).values(side)
        return Features.of([Block(values, 1 / values.shape[1], 0.0)])


@features_rule(Tokens)
class OneHot(Data):
    """A channel for each token or, in a vocabulary beyond the rank, for the most frequent ones."""

    def planned_width(self) -> int:
        return min(cast(Tokens, self.step.op).vocabulary, self.request.n_components)

    @property
    def samples(self) -> int:
        return 2 * self.request.n_components

    def fit(self, given: Sequence[Given], generator: torch.Generator) -> None:
        op = cast(Tokens, self.step.op)
        tokens = torch.cat([op.values(side).flatten().long() for side, _ in given])
        counts = tokens.bincount(minlength=op.vocabulary)
        self.state["tokens"] = counts.argsort(descending=True, stable=True)[: self.width]

    def __call__(self, side: Side) -> Features:  # type: ignore[override]
        op = cast(Tokens, self.step.op)
        is_drawn = op.entries(side)[0].float()
        values = (op.values(side) == self.state["tokens"][:, None]) * is_drawn
        return Features((Block(values, 1.0, 0.0),), self.variances(side))


@features_rule(ops.Affine, ops.Gained, Dropped)
class Weights(Rule):
    """New weights for the blocks, and a constant block for a bias.

    Dropout only raises the variances, since two samples have independent masks.
    """

    def __init__(self, step: Step, inputs: Sequence[Rule], request: Request) -> None:
        super().__init__(step, inputs, request)
        match op := step.op:
            case ops.Gained():
                numbers = op.size**2, 0, op.gain, op.bias
            case ops.Affine():
                numbers = op.w_var, op.b_var, op.w_rate, op.b_rate  # type: ignore[assignment]
            case _:
                numbers = 1, 0, False, False
        self.w_var, self.b_var, self.w_rate, self.b_rate = map(float, numbers)

    @classmethod
    def is_pointwise(cls, step: Step) -> bool:
        return True

    @classmethod
    def refusal(cls, step: Step, request: Request) -> str | None:
        op = step.op
        is_trained = isinstance(op, ops.Gained) and op.kind == "by entry" and (op.gain or op.bias)
        return BY_ENTRY if is_trained and request.has_ntk and step.positions > 1 else None

    def planned_width(self) -> int:
        return self.inputs[0].width + self._has_bias

    @property
    def held(self) -> int:
        return self.inputs[0].held

    @property
    def work(self) -> float:
        return self.positions

    @property
    def numbers(self) -> int:
        return self.positions

    @property
    def products(self) -> float:
        return self.inputs[0].products

    def weights(self, nngp: float, ntk: float) -> tuple[float, float]:
        """A block's weights in K and T after this step."""
        return self.w_var * nngp, total(self.w_var * ntk, self.w_rate * nngp)

    def __call__(self, side: Side, x: Features) -> Features:  # type: ignore[override]
        blocks = x.reweighted(self.weights)
        if self._has_bias:
            ones = torch.ones_like(x.variances, dtype=torch.float32)[:, None]
            blocks.append(Block(ones, self.b_var, self.b_rate))
        return Features(tuple(blocks), self.variances(side, x))

    @property
    def _has_bias(self) -> bool:
        return bool(self.b_var or self.b_rate)


@features_rule(ops.Sum)
class Joined(Rule):
    """A sum of kernels has the blocks of all its terms."""

    @classmethod
    def is_pointwise(cls, step: Step) -> bool:
        return True

    @property
    def products(self) -> float:
        return sum(source.products for source in self.inputs)

    @property
    def held(self) -> int:
        return sum(source.held for source in self.inputs)

    @property
    def numbers(self) -> int:
        return self.positions

    @property
    def work(self) -> float:
        return self.positions

    def __call__(self, side: Side, *terms: Features) -> Features:
        shares = zip(cast(ops.Sum, self.step.op).weights, terms, strict=True)
        blocks = (
            replace(block, nngp=share * block.nngp, ntk=share * block.ntk)
            for share, term in shares
            for block in term.blocks
        )
        return Features(tuple(blocks), self.variances(side, *terms))


@features_rule(maps.PositionMap)
class Stacked(Rule):
    """Any position map: L_g z, stacked over the groups g."""

    def survey(self, side: Side) -> None:
        ones = torch.ones(1, 1, self.inputs[0].positions, dtype=torch.float64, device=side.device)
        side.variances[self.step] = ones[0]
        self.groups, self.positions = self.apply(ones, side).shape[1:]

    def apply(self, values: Tensor, side: Side) -> Tensor:
        """From [samples, channels, positions] to [samples, channels x groups, new positions]."""
        return cast(maps.PositionMap, self.step.op).apply(values, side, self.step).flatten(1, 2)

    def blocks(self, side: Side, x: Features) -> list[Block]:
        return x.mapped(lambda values: self.apply(values, side))

    def __call__(self, side: Side, x: Features) -> Features:  # type: ignore[override]
        side.variances[self.step] = x.variances
        blocks = self.blocks(side, x)
        if self.step.op.reads_pairs(False):
            return Features.of(blocks)
        return Features(tuple(blocks), self.variances(side, x))


@features_rule(maps.Window)
class Windowed(Stacked):
    """A convolution's shifts wait for the landmarks."""

    def blocks(self, side: Side, x: Features) -> list[Block]:
        window = cast(maps.Window, self.step.op)
        return [replace(block.holding(block.dense()), window=window) for block in x.blocks]

    @property
    def work(self) -> float:
        return self.held

    @property
    def held(self) -> int:
        return self.inputs[0].positions * self.inputs[0].width


@features_rule(maps.Reweighting)
class Reweighted(Stacked):
    """A factor for each position, which waits behind any window."""

    @classmethod
    def is_pointwise(cls, step: Step) -> bool:
        op = step.op
        return isinstance(op, maps.Normalise) and (step.positions == 1 or not op.over_positions)

    def blocks(self, side: Side, x: Features) -> list[Block]:
        factors = cast(maps.Reweighting, self.step.op).factors(side, self.step)
        return [
            replace(block, factors=factors if block.factors is None else factors * block.factors)
            for block in x.blocks
        ]


@features_rule(Attended)
class Attention(Rule):
    """The values, mixed by the softmax of the covariance that the queries' features give."""

    def planned_width(self) -> int:
        return self.inputs[1].width

    @property
    def work(self) -> float:
        return self.positions**2 * (self.width + self.inputs[0].width) / 20

    @property
    def numbers(self) -> int:
        return self.positions * max(self.positions, self.width)

    def __call__(self, side: Side, queries: Features, x: Features) -> Features:  # type: ignore[override]
        stacks = ((block.nngp, block.dense().double()) for block in queries.blocks if block.nngp)
        logits = torch.diag_embed(queries.variances)
        apart = 1 - torch.eye(logits.shape[1]).to(logits)
        logits = sum((weight * (z.mT @ z) * apart for weight, z in stacks), logits)
        attention = cast(Attended, self.step.op).attention(logits)
        return Features.of(x.mapped(lambda values: values @ attention.to(values).mT))


def is_identity(step: Step) -> bool:
    """Whether it is the window of a 1x1 convolution, which leaves every position as it is."""
    if not isinstance(op := step.op, maps.Window):
        return False
    return math.prod(op.size + op.stride + op.spread) == 1 and not any(map(any, op.padding))
