"""Finds the part of a kernel program that compiled code can run, and writes its instructions."""

from collections import Counter
from typing import NamedTuple

import torch

from zoo.kernels.backends import instructions
from zoo.kernels.backends.instructions import Instruction, Stage
from zoo.kernels.program import duals, maps, ops
from zoo.kernels.program.steps import Op, Step

_KINDS: dict[duals.Dual, int] = {
    duals.relu: instructions.RELU,
    duals.absolute: instructions.ABSOLUTE,
    duals.sign: instructions.SIGN,
    duals.erf: instructions.ERF,
    duals.gelu: instructions.GELU,
    duals.sine: instructions.SINE,
}


class Convolutions(NamedTuple):
    """From the input, through convolutions, sums and pooling, to a flatten or a pooling readout."""

    input: ops.Input
    stages: list[Stage]
    pooled: bool


def convolutions_up_to(readout: Step) -> Convolutions | None:
    op, last = readout.op, readout.inputs[0] if readout.inputs else None
    pooled = isinstance(op, maps.GlobalMean)
    if last is None or not (pooled or _is_flatten(op, last.positions)):
        return None
    stages: list[Stage] = []
    pooling: Op | None = None
    try:
        while True:
            first, stage = _stage_up_to(last)
            if isinstance(pooling, maps.BlockMean) and stage.output_shape != pooling.shape:
                return None  # it was reshaped in between
            stages.insert(0, stage)
            pooling = first.op
            if not first.inputs:
                break
            last = first.inputs[0]
    except _Unfusable:
        return None
    if not (isinstance(first.op, ops.Input) and stages[0].instructions):
        return None
    return Convolutions(first.op, stages, pooled)


def _is_flatten(op: Op, positions: int) -> bool:
    if not isinstance(op, maps.Gather) or op.groups.shape != (positions, 1):
        return False
    return torch.allclose(op.shares, torch.full_like(op.shares, 1 / positions))


class _Unfusable(Exception):
    pass


def _stage_up_to(last: Step) -> tuple[Step, Stage]:
    """The input or the pooling that the steps before `last` start from, and their instructions."""
    steps = last.in_order(stop=lambda step: isinstance(step.op, maps.BlockMean))
    firsts = [s for s in steps if not s.inputs or isinstance(s.op, maps.BlockMean)]
    match op := firsts[0].op:
        case maps.BlockMean(output_shape=shape):
            pass
        case ops.Input(shape=(_, *sizes)) if type(op) is ops.Input:
            shape = tuple(sizes)
        case _:
            raise _Unfusable
    if len(shape) != 2 or any(s is not firsts[0] and (s.inputs or s.op != op) for s in firsts):
        raise _Unfusable
    builder = _Builder(Stage(shape), Counter(source for step in steps for source in step.inputs))
    builder.values = dict.fromkeys(firsts, 0)
    for step in steps:
        if step not in firsts:
            builder.add(step)
    return firsts[0], builder.stage


class _Builder:
    """Packs each step into the last instruction where that can take it, or else starts another."""

    def __init__(self, stage: Stage, readers: Counter[Step]) -> None:
        self.stage, self.readers = stage, readers
        self.values: dict[Step, int] = {}

    def add(self, step: Step) -> None:
        source = step.inputs[0]
        match op := step.op:
            case maps.Window() if _is_plain(op, self._shape(source)):
                last = self._new(source)
                last.shape, last.size = op.output_shape, op.size
                last.padding = tuple(before for before, _ in op.padding)
            case ops.Affine():
                follows_window = isinstance(source.op, maps.Window) and self._is_open(source)
                last = self.stage.instructions[-1] if follows_window else self._new(source)
                last.gains = tuple(map(float, (op.w_var, op.b_var, op.w_rate, op.b_rate)))
            case ops.Sum() if len({self._shape(term) for term in step.inputs}) == 1:
                self._add_sum(op.weights, step.inputs)
            case ops.Activation(gain=None) if (activation := _activation(op.dual)) is not None:
                last = self.stage.instructions[-1] if self._is_open(source) else self._new(source)
                last.activation, last.slope = activation
            case _:
                raise _Unfusable
        self.values[step] = len(self.stage.instructions)

    def _add_sum(self, weights: tuple[float, ...], terms: tuple[Step, ...]) -> None:
        pairs = zip(weights, terms, strict=True)
        *others, (weight, newest) = sorted(pairs, key=lambda pair: self.values[pair[1]])
        can_merge = self._is_open(newest) and self.stage.instructions[-1].other is None
        last = self.stage.instructions[-1] if can_merge else self._new(newest)
        last.gains = tuple(weight * gain for gain in last.gains)
        for weight, term in others:
            if last.other is not None:
                self.stage.instructions.append(
                    last := Instruction(len(self.stage.instructions), last.shape)
                )
            last.other, last.other_weight = self.values[term], weight

    def _is_open(self, step: Step) -> bool:
        """Its value is the last instruction's, before any activation, and has one reader."""
        steps = self.stage.instructions
        is_last = bool(steps) and self.values[step] == len(steps)
        return is_last and self.readers[step] == 1 and steps[-1].activation == instructions.NONE

    def _new(self, source: Step) -> Instruction:
        self.stage.instructions.append(Instruction(self.values[source], self._shape(source)))
        return self.stage.instructions[-1]

    def _shape(self, step: Step) -> tuple[int, ...]:
        value = self.values[step]
        return self.stage.instructions[value - 1].shape if value else self.stage.shape


def _is_plain(window: maps.Window, shape: tuple[int, ...]) -> bool:
    """Of stride 1, and so padded that the image does not grow and gain offsets."""
    sides = zip(window.size, window.padding, strict=True)
    return (
        window.shape == shape
        and window.stride == window.dilation == window.spread == (1, 1)
        and all(before == after and 0 <= 2 * before < size for size, (before, after) in sides)
    )


def _activation(dual: duals.Dual) -> tuple[int, float] | None:
    if isinstance(dual, duals.LeakyReLU):
        return instructions.LEAKY, dual.slope
    return (_KINDS[dual], -1.0) if dual in _KINDS else None
