"""Nystrom's method by the compiled loops, wherever they apply."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor

from zoo.kernels.backends.features.blocks import Features
from zoo.kernels.backends.features.compiled import CompiledActivation, formula_of, takes_pooling
from zoo.kernels.backends.features.linear import Stacked
from zoo.kernels.backends.features.loops import Formula
from zoo.kernels.backends.features.nystrom import Nystrom
from zoo.kernels.backends.features.rule import Given, Request, Rule
from zoo.kernels.program.steps import Side, Step
from zoo.layers.simd import HAS_BFLOAT16

_WORTHWHILE = 2**15  # responses of a sample; for fewer the loops are not worth compiling
_WIDE = 64  # channels, below which the dual costs more than the product
_STACKED = 1024  # products that an operator layer's stack may add, for a plain dual's time
_ROUNDING = 0.02  # the most that bfloat16 may lose, as a share of what half the rank loses
_TRIED = 512  # positions of a sample, on which that is measured
_PRODUCT = 0.008  # nanoseconds for a multiplication and an addition in float32
_DUAL = 0.5  # nanoseconds for a response, with its pooling
_ROW = 60  # nanoseconds to lay a position out for the loops


class FusedNystrom(Nystrom):
    """The same features as `Nystrom` gives, faster where a stage is one activation in float32.

    Its state also says whether its products may take bfloat16, which `fit` measures.
    """

    def __init__(self, step: Step, inputs: Sequence[Rule], request: Request) -> None:
        super().__init__(step, inputs, request)
        self._is_on_cpu, self._is_clouds = True, False
        self._loops: CompiledActivation | None = None

    def survey(self, side: Side) -> None:
        super().survey(side)
        self._is_on_cpu, self._is_clouds = side.device.type == "cpu", side.is_clouds

    @property
    def work(self) -> float:
        if not self._is_fused:
            return super().work
        source, kinds = self.inputs[0], 1 + self.request.has_ntk
        width = source.width / (2 if HAS_BFLOAT16 and source.width >= _WIDE else 1)
        projected = self.positions * self.kept / (2 if self.kept == self.landmarks else 1)
        products = source.positions * width * kinds + projected * len(self.heads)
        duals = _DUAL * source.positions * kinds
        return self.landmarks * (_PRODUCT * products + duals) + _ROW * source.positions * kinds

    @property
    def numbers(self) -> int:
        if not (self.state and self._is_fused):  # fitting may still take the plain path
            return super().numbers
        return [self.inputs[0], *self._pooled][-1].positions * self.kept

    def fit(self, given: Sequence[Given], generator: torch.Generator) -> None:
        self._loops = None
        super().fit(given, generator)
        if self._is_fused and HAS_BFLOAT16 and self.inputs[0].width >= _WIDE:
            side, (x,) = given[0]
            self.state["bfloat16"] = torch.tensor(self._rounding(side, x) < _ROUNDING)

    def projected(self, side: Side, x: Features) -> list[Tensor]:
        if not self._is_fused:
            return super().projected(side, x)
        if self._loops is None:
            in_bfloat16 = HAS_BFLOAT16 and bool(self.state.get("bfloat16", False))
            self._loops = self._compiled(side, x, self._pooled, in_bfloat16)
        found = self._loops(x)
        for rule in self.pooling[len(self._pooled) :]:
            found = [rule.apply(values, side) for values in found]
        return self._completed(found)

    def _compiled(
        self, side: Side, x: Features, pooling: Sequence[Stacked], in_bfloat16: bool
    ) -> CompiledActivation:
        assert self._formula is not None
        landmarks = self.state["landmarks"], self.state["variances"]
        projections = [] if self._keeps_all else [self.state[self._name(h)].T for h in self.heads]
        return CompiledActivation(
            self._formula, list(self.heads), *landmarks, projections, pooling, x, side, in_bfloat16
        )

    def _completed(self, found: list[Tensor]) -> list[Tensor]:
        """The loops project on a few components themselves, but leave a whole whitening."""
        if not self._keeps_all:
            return found
        heads = zip(self.heads, found, strict=True)
        return [self._whitened(values.mT, head).mT for head, values in heads]

    def _rounding(self, side: Side, x: Features) -> float:
        """What bfloat16 changes of a batch's features, over what their later half holds."""
        exact, rounded = (
            self._completed([part[..., :_TRIED] for part in self._compiled(side, x, [], narrow)(x)])
            for narrow in (False, True)
        )
        pairs = zip(exact, rounded, strict=True)
        errors = [(a - b).square().mean() / a.chunk(2, 1)[-1].square().mean() * 2 for a, b in pairs]
        return float(torch.stack(errors).max())

    @property
    def _pooled(self) -> list[Stacked]:
        """The first maps of `pooling`, which the loops apply themselves."""
        return [] if self._is_clouds else list(takewhile(takes_pooling, self.pooling))

    @property
    def _keeps_all(self) -> bool:
        return self.kept >= len(self.state["landmarks"])

    @property
    def _formula(self) -> Formula | None:
        return formula_of(self.stage, self.rate or 0.0)

    @property
    def _is_fused(self) -> bool:
        is_float32 = not self.state or self.state["landmarks"].dtype == torch.float32
        is_large = self.inputs[0].positions * self.landmarks >= _WORTHWHILE
        is_usable = self._is_on_cpu and self.inputs[0].positions > 1 and self._formula is not None
        is_stackable = self.inputs[0].width - self.inputs[0].products <= _STACKED
        return is_float32 and is_large and is_usable and is_stackable
