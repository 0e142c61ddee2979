"""Features of maps that a trained MLP gives, such as a continuous convolution's."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from zoo.kernels.backends.features.blocks import Block, Features
from zoo.kernels.backends.features.linear import Data, Weights
from zoo.kernels.backends.features.nystrom import Nystrom
from zoo.kernels.backends.features.rule import Given, Request, Rule
from zoo.kernels.program import ops
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.program.weight_functions import LearnedMap

_LANDMARKS_A_FUNCTION = 4
_ARGUMENTS = 2**13  # on which the MLP's features are fitted
_SAMPLES = 16  # from which those are drawn, unless fewer have `_MANY` times as many
_MANY = 16


class Learned(Rule):
    """K' = sum kappa K and T' = sum (kappa T + theta K), for the NNGP and NTK of a weight function.

    The MLP is a kernel program too, and Nystrom's method gives it features of its own arguments:
    kappa = psi . psi' and theta = chi . chi'. So the result has the moments of z against psi,
    of t against psi, and of z against chi.

    A subclass gives `survey`, which calls `expect`, and `moments` and `arguments`.
    """

    def __init__(self, step: Step, inputs: Sequence[Rule], request: Request) -> None:
        super().__init__(step, inputs, request)
        program = cast(LearnedMap, step.op).features.program
        data, *others = program.in_order()
        self._data = Data(data, [], request)
        self._weights = [Weights(s, [], request) for s in others[:1] if type(s.op) is ops.Affine]
        self._mlp = Nystrom(program, [(self._weights or [self._data])[0]], request)

    def expect(self, arguments: int, functions: int) -> None:
        """Plan for so many arguments in a sample, and so many features of the MLP."""
        (source,) = self._mlp.inputs
        source.positions = self._mlp.positions = max(arguments, 2)
        source.width = cast(LearnedMap, self.step.op).features.inputs
        self._mlp.landmarks = _LANDMARKS_A_FUNCTION * functions
        self.groups = self._mlp.kept = functions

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
        return self._mlp.work + self.positions * self.width * (1 + 2 * self.request.has_ntk)

    @property
    def numbers(self) -> int:
        return max(self._mlp.numbers, self.positions * self.width)

    def fit(self, given: Sequence[Given], generator: torch.Generator) -> None:
        side, found = given[0].side, torch.cat([self.arguments(side) for side, _ in given])
        chosen = torch.randperm(len(found), generator=generator)[:_ARGUMENTS].to(side.device)
        self._mlp.fit([self._given(side, found[chosen])], generator)
        self.state = self._mlp.state

    def __call__(self, side: Side, x: Features) -> Features:  # type: ignore[override]
        self._mlp.state = self.state
        inner, (arguments,) = self._given(side, self.arguments(side))
        kappa, *theta = (block.values[0].T for block in self._mlp(inner, arguments).blocks)
        blocks = []
        for block in x.blocks:
            values = block.dense()
            blocks.append(block.holding(self.moments(side, values, kappa)))
            if theta and block.nngp:
                blocks.append(Block(self.moments(side, values, *theta), 0.0, block.nngp))
        return Features.of(blocks)

    def _given(self, side: Side, arguments: Tensor) -> Given:
        """The arguments as the positions of one sample, before the MLP's first activation."""
        inner = Side({"u": arguments}, 1, side.device, is_clouds=True)
        inner.memos["dtype"] = side.memos["dtype"]
        x = self._data(inner)
        for weights in self._weights:
            x = weights(inner, x)
        return Given(inner, [x])
