"""Features on point clouds. A batch is one sample, whose positions are all its clouds' points."""

from dataclasses import dataclass, field
from typing import cast

from torch import Tensor

from zoo.kernels.backends.features.blocks import Block, Features
from zoo.kernels.backends.features.learned import Learned
from zoo.kernels.backends.features.linear import Stacked
from zoo.kernels.backends.features.rule import Rule, features_rule
from zoo.kernels.program.point_ops import Chosen, Convolved, Pooled, Windows
from zoo.kernels.program.steps import Side
from zoo.layers.points import contraction
from zoo.layers.points.blocks import mean_by


def functions_for(rank: int) -> int:
    """The features of a convolution's kernel MLP, in whole blocks of the compiled loop."""
    return 8 * max(round(rank**0.5 / 20), 1)


@features_rule(Convolved)
class WindowMoments(Learned):
    """A continuous convolution: mean_j psi(offset_j) (x) z_j over each window."""

    def survey(self, side: Side) -> None:
        self.positions, window = self._windows(side).rows.shape
        self.expect(side, self.positions * window, functions_for(self.request.n_components))

    def arguments(self, side: Side) -> Tensor:
        return self._windows(side).offsets.flatten(0, 1)

    def moments(self, side: Side, values: Tensor, factors: Tensor) -> Tensor:
        _, rows, shares, _ = self._windows(side)
        factors = factors.unflatten(0, rows.shape) * shares.to(factors)[..., None]
        return contraction.window_sums(values[0].T.to(factors), rows, factors).flatten(1).T[None]

    def __call__(self, side: Side, x: Features) -> Features:  # type: ignore[override]
        found = super().__call__(side, x)
        del side.memos[self]  # a fit keeps many sides
        return found

    def _windows(self, side: Side) -> Windows:
        return side.memo(self, cast(Convolved, self.step.op).windows)


@features_rule(Pooled)
class GroupMeans(Stacked):
    """The mean of the points in each cloud."""

    def apply(self, values: Tensor, side: Side) -> Tensor:
        return mean_by(values[0].T, cast(Pooled, self.step.op).groups(side)).T[None]


@dataclass(frozen=True, eq=False)
class Repeated(Block):
    """The vectors `values[..., index]`. Products are taken before the points are repeated."""

    index: Tensor = field(kw_only=True)

    @property
    def distinct(self) -> Block:
        return self.holding(self.values)

    def dense(self) -> Tensor:
        return self._repeated(self.values.mT).mT

    def squared_norms(self) -> Tensor:
        return self._repeated(self.distinct.squared_norms().sqrt()[..., None])[..., 0].square()

    def times(self, matrix: Tensor) -> Tensor:
        return self._repeated(self.distinct.times(matrix))

    def _repeated(self, rows: Tensor) -> Tensor:
        rows = rows[0].index_select(0, self.index)[None]
        return rows if self.factors is None else rows * self.factors.to(rows)[..., None]


@features_rule(Chosen)
class Choice(Rule):
    """A choice of points, as in upsampling, which waits until the features are read."""

    def survey(self, side: Side) -> None:
        self.positions = cast(Chosen, self.step.op).points(side)

    @property
    def work(self) -> float:
        return self.positions

    @property
    def numbers(self) -> int:
        return self.inputs[0].numbers

    @property
    def held(self) -> int:
        return self.inputs[0].held

    def __call__(self, side: Side, x: Features) -> Features:  # type: ignore[override]
        index = cast(Chosen, self.step.op).rows(side)
        blocks = (Repeated(b.dense(), b.nngp, b.ntk, index=index) for b in x.blocks)
        return Features(tuple(blocks), x.variances[:, index])


def without_repeats(x: Features) -> tuple[Features, Tensor | None]:
    """If the features only repeat those of fewer points, return these, and each point's place."""
    blocks = [b for b in x.blocks if isinstance(b, Repeated) and b.factors is None]
    if len(blocks) < len(x.blocks) or any(b.index is not blocks[0].index for b in blocks):
        return x, None
    index, points = blocks[0].index, blocks[0].values.shape[2]
    variances = x.variances.new_zeros(1, points).index_copy_(1, index, x.variances)
    return Features(tuple(block.distinct for block in blocks), variances), index
