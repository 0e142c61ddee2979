"""Features of maps that a trained MLP gives, such as a continuous convolution's."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import count
from typing import cast

import torch
from torch import Tensor

from zoo.kernels.backends.features.blocks import Block, Features
from zoo.kernels.backends.features.fused import FusedNystrom
from zoo.kernels.backends.features.linear import Data, Weights
from zoo.kernels.backends.features.rule import Given, Request, Rule, only
from zoo.kernels.program import ops
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.program.weight_functions import LearnedMap

_LANDMARKS_A_FUNCTION = 4
_SHARE = 4  # one in so many products of a function and a channel is kept
_ARGUMENTS = 2**13  # on which the MLP's features are fitted
_SAMPLES = 16  # from which those are drawn, unless fewer have `_MANY` times as many
_MANY = 16


class Learned(Rule):
    """K' = sum kappa K and T' = sum (kappa T + theta K), for the NNGP and NTK of a weight function.

    The MLP is a kernel program too, and Nystrom's method gives it features of its own arguments:
    kappa = psi . psi' and theta = chi . chi'. So the result has the moments of z against psi,
    of t against psi, and of z against chi. Both factors' spectra fall, so most of their products
    are negligible, and only those with the largest mean squares are kept.

    A subclass gives `survey`, which calls `expect`, and `moments` and `arguments`.
    """

    def __init__(self, step: Step, inputs: Sequence[Rule], request: Request) -> None:
        super().__init__(step, inputs, request)
        program = cast(LearnedMap, step.op).features.program
        data, *others = program.in_order()
        self._data = Data(data, [], request)
        self._weights: list[Rule] = [
            Weights(each, [self._data], request)
            for each in others[:1]
            if type(each.op) is ops.Affine
        ]
        self._mlp = FusedNystrom(program, [(self._weights or [self._data])[0]], request)

    def expect(self, side: Side, arguments: int, functions: int) -> None:
        """Plan for so many arguments in a sample, and so many features of the MLP."""
        for rule in self._data, *self._weights:
            rule.positions = max(arguments, 2)  # one position would take float64
            rule.width = cast(LearnedMap, self.step.op).features.inputs
        self._mlp.survey(side)
        self._mlp.landmarks = _LANDMARKS_A_FUNCTION * functions
        self._mlp.kept, self.groups = functions, math.ceil(functions / _SHARE)

    def planned_width(self) -> int:
        channels, enough = self.inputs[0].width, 16 * math.ceil(self.request.n_components**0.5 / 2)
        return min(self._mlp.kept * channels, max(self.groups * channels, enough))

    @abstractmethod
    def arguments(self, side: Side) -> Tensor:
        """Return the MLP's inputs on a side, `[count, inputs]`."""

    @abstractmethod
    def moments(self, side: Side, values: Tensor, factors: Tensor) -> Tensor:
        """Integrate `[samples, channels, positions]` against each column of `[count, functions]`.

        Returns:
            `[samples, functions x channels, new positions]`.
        """

    @property
    def samples(self) -> int:
        return min(_SAMPLES, math.ceil(_MANY * _ARGUMENTS / self._mlp.positions))

    @property
    def work(self) -> float:
        return self._mlp.work + self._products * (1 + 2 * self.request.has_ntk)

    @property
    def numbers(self) -> int:
        return max(self._mlp.numbers, self._products)

    def fit(self, given: Sequence[Given], generator: torch.Generator) -> None:
        side, found = given[0].side, torch.cat([self.arguments(side) for side, _ in given])
        chosen = torch.randperm(len(found), generator=generator)[:_ARGUMENTS].to(side.device)
        self._mlp.fit([self._given(side, found[chosen])], generator)
        self.state = dict(self._mlp.state)
        squares: dict[str, Tensor] = {}
        for side, (x,) in given:
            for name, block in self._blocks(side, x):
                squares[name] = block.values.square().sum((0, 2)) + squares.get(name, 0)
        for name, sums in squares.items():
            self.state[name] = sums.argsort(descending=True, stable=True)[: self.width]

    def __call__(self, side: Side, x: Features) -> Features:  # type: ignore[override]
        blocks, variances = [], list[Tensor]()
        for name, block in self._blocks(side, x):
            rows = block.values.mT.flatten(0, 1).index_select(1, self.state[name])
            blocks.append(block.holding(rows.unflatten(0, (len(block.values), -1)).mT))
            if block.nngp or not variances:
                variances.append(block.nngp * block.squared_norms())
        return Features(tuple(blocks), reduce(torch.add, variances))

    def factors(self, side: Side, arguments: Tensor) -> list[Tensor]:
        """Return psi and, for an NTK, chi: each `[count, functions]`."""
        self._mlp.state = self.state
        inner, (given,) = self._given(side, arguments)
        return [block.values[0].T for block in self._mlp(inner, given).blocks]

    def _blocks(self, side: Side, x: Features) -> Iterator[tuple[str, Block]]:
        """With all products of a function and a channel, by the name of their kept columns."""
        kappa, *theta = self.factors(side, self.arguments(side))
        shared = (f"kept.{number}" for number in count())
        tangents = (only("ntk", f"kept.{number}") for number in count())
        for block, is_tangent in zip(x.blocks, x.are_tangents(), strict=True):
            values, names = block.dense(), tangents if is_tangent else shared
            yield next(names), block.holding(self.moments(side, values, kappa))
            if theta and block.nngp:
                yield next(tangents), Block(self.moments(side, values, *theta), 0.0, block.nngp)

    @property
    def _products(self) -> int:
        return self.positions * self._mlp.kept * self.inputs[0].width

    def _given(self, side: Side, arguments: Tensor) -> Given:
        """The arguments as the positions of one sample, before the MLP's first activation."""
        inner = Side({"u": arguments}, 1, side.device, is_clouds=True)
        inner.memos["dtype"] = side.memos["dtype"]
        x = self._data(inner)
        for weights in self._weights:
            x = weights(inner, x)
        return Given(inner, [x])
