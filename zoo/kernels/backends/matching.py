"""Finds the parts of a kernel program that compiled code can run, and writes their instructions."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from zoo.kernels.backends import instructions
from zoo.kernels.backends.instructions import NONE, Convolutions, Instruction, Stage
from zoo.kernels.backends.lowering import lowered
from zoo.kernels.program import duals, maps, ops
from zoo.kernels.program.steps import Op, Step

_KINDS: dict[duals.Dual, int] = {
    duals.relu: instructions.RELU,
    duals.absolute: instructions.ABSOLUTE,
    duals.sign: instructions.SIGN,
    duals.erf: instructions.ERF,
    duals.tanh: instructions.TANH,
    duals.gelu: instructions.GELU,
    duals.sine: instructions.SINE,
}


class Segment(NamedTuple):
    """The steps after `first` up to `last`, which read no other step before them."""

    first: Step
    last: Step
    convolutions: Convolutions

    def on(self, first: Step, build: Callable[..., Step] = Step) -> Step:
        """Build the same steps after another first one, each by `build(op, inputs, positions)`."""
        built: dict[Step, Step] = {}
        for step in self.last.in_order(stop=lambda step: step is self.first):
            is_first = step is self.first or not step.inputs
            inputs = () if is_first else tuple(built[source] for source in step.inputs)
            built[step] = first if is_first else build(step.op, inputs, step.positions)
        return built[self.last]


def segment_up_to(last: Step, kept: Container[Step] = ()) -> Segment | None:
    """Find the longest segment that ends at a step, and has none of the `kept` steps inside."""
    pooled = isinstance(last.op, maps.GlobalMean)
    summed = last not in kept and (pooled or _is_flatten(last))
    body = last.inputs[0] if summed else last
    for first in reversed(list(_entries(body, kept))):
        start = Step(first.op, (), first.positions)
        whole = Segment(first, body, Convolutions(0, [], pooled, summed))
        with suppress(_Unfusable):
            channels, stages = _stages(whole.on(start, lowered).in_order())
            # Windows alone do not repay the copies to and from the plain steps.
            activates = any(i.activation != NONE for stage in stages for i in stage.instructions)
            if (channels and summed) or (activates and first.positions > 1):
                return Segment(first, last, Convolutions(channels, stages, pooled, summed))
    return None


def is_convolution(step: Step) -> bool:
    """Whether it is a 2-D window so padded that the image does not grow, and gain offsets."""
    if not (isinstance(window := step.op, maps.Window) and window.spread == (1, 1)):
        return False
    axes = zip(window.size, window.dilation, window.padding, strict=True)
    return all(
        min(before, after) >= 0 and before + after <= gap * (size - 1) and before % gap == 0
        for size, gap, (before, after) in axes
    )


def activation_kind(dual: duals.Dual) -> tuple[int, float, float] | None:
    """The `activation`, `slope` and `eps` of a dual's instruction, if it has one."""
    if isinstance(dual, duals.LeakyReLU):
        return instructions.LEAKY, dual.slope, 0.0
    if isinstance(dual, duals.NormalisedGaussian):
        return instructions.GAUSSIAN, dual.gamma, dual.eps
    return next(((kind, -1.0, 0.0) for known, kind in _KINDS.items() if dual is known), None)


def _is_flatten(step: Step) -> bool:
    if not isinstance(op := step.op, maps.Gather):
        return False
    positions = step.inputs[0].positions
    if op.groups.shape != (positions, 1):
        return False
    return torch.allclose(op.shares, torch.full_like(op.shares, 1 / positions))


def _is_fusable(step: Step) -> bool:
    match op := step.op:
        case ops.Affine() | ops.Sum() | ops.Gained() | maps.Normalise():
            return True
        case maps.BlockMean():
            return len(op.shape) == 2
        case maps.Matrix():
            return _centres_means(step)
        case ops.Activation():
            return _has_dual(op.dual, op.gain is not None)
    return is_convolution(step)


def _has_dual(dual: duals.Dual, is_gained: bool) -> bool:
    if isinstance(dual, duals.MeanProduct):
        return not isinstance(dual.dual, duals.ShiftedOdd) and _has_dual(dual.dual, is_gained)
    if isinstance(dual, duals.ShiftedOdd | duals.NormalisedGaussian):
        return not is_gained
    return dual is duals.sigmoid or activation_kind(dual) is not None


def _centres_means(step: Step) -> bool:
    """Whether it takes the mean over an image off an activation's means, which have one sign."""
    op, source, count = step.op, step.inputs[0], step.positions
    return (
        isinstance(op, maps.Matrix)
        and isinstance(source.op, ops.Activation)
        and isinstance(source.op.dual, duals.MeanProduct)
        and _is_fusable(source)
        and torch.equal(op.matrix, torch.eye(count).to(op.matrix) - 1 / count)
    )


def _entries(last: Step, kept: Container[Step]) -> Iterator[Step]:
    """Yield, going back, each step from which fusable ones with a convolution lead to `last`."""

    def is_plain(step: Step) -> bool:
        return step in kept or not _is_fusable(step)

    needed, convolves = {last}, False
    for step in reversed(last.in_order(stop=is_plain)):
        # A pooling ends a stage, so no other value may pass it by.
        is_bypassed = isinstance(step.op, maps.BlockMean) and len(needed) > 1
        if step in needed and not (is_bypassed or is_plain(step)):
            needed = needed - {step} | {*step.inputs}
            convolves = convolves or isinstance(step.op, maps.Window)
            first, *others = needed
            if convolves and all(_is_image(s.op) and s.op == first.op for s in others):
                yield first


def _is_image(op: Op) -> bool:
    return type(op) is ops.Input and len(op.shape) == 3


class _Unfusable(Exception):
    """The shapes do not follow from each other, as after a reshape."""


def _stages(steps: list[Step]) -> tuple[int, list[Stage]]:
    """The channels of the images that `steps` start from, or 0, and their instructions."""
    readers, first = Counter(source for step in steps for source in step.inputs), steps[0]
    shape = next(s.op.shape for s in steps[1:] if isinstance(s.op, maps.Window | maps.BlockMean))
    builders = [_Builder(first, shape, readers)]
    for step in steps[1:]:
        if not isinstance(step.op, maps.BlockMean):
            builders[-1].add(step)
        elif builders[-1].stage.output.shape == step.op.shape:
            builders.append(_Builder(step, step.op.output_shape, readers))
        else:
            raise _Unfusable
    images = first.op.shape if type(first.op) is ops.Input else ()
    return images[0] if images[1:] == shape else 0, [builder.stage for builder in builders]


class _Builder:
    """Packs each step into the last instruction where that can take it, or else starts another."""

    def __init__(self, first: Step, shape: tuple[int, ...], readers: Counter[Step]) -> None:
        self.stage, self.readers, self.values = Stage(shape), readers, {first: 0}

    def add(self, step: Step) -> None:
        source = step.inputs[0]
        match op := step.op:
            case maps.Window() if op.shape == self._of(source).shape:
                last = self._new(source)
                last.shape, last.size, last.padding = op.output_shape, op.size, op.padding
                last.stride, last.dilation = op.stride, op.dilation
                last.scale = tuple(a * b for a, b in zip(last.scale, op.stride, strict=True))
            case ops.Affine():
                follows_window = isinstance(source.op, maps.Window) and self._is_open(source)
                last = self.stage.output if follows_window else self._new(source)
                last.gains = tuple(map(float, (op.w_var, op.b_var, op.w_rate, op.b_rate)))
            case ops.Gained():
                last = self._new(source)
                last.gains = op.size**2, 0.0, float(op.gain), float(op.bias)
                last.by_entry = op.kind == "by entry"
            case ops.Sum() if len({(i.shape, i.scale) for i in map(self._of, step.inputs)}) == 1:
                self._add_sum(op.weights, step.inputs)
            case ops.Activation():
                self._add_activation(op, source)
            case maps.Normalise():
                last = self._open(source)
                last.activation = instructions.NORM
                last.eps = op.eps
                if op.over_positions:
                    last.activation = instructions.SAMPLE_NORM
            case maps.Matrix():
                self._open(source).activation = instructions.CENTRE
            case _:
                raise _Unfusable
        self.values[step] = len(self.stage.instructions)

    def _add_activation(self, op: ops.Activation, source: Step) -> None:
        last, dual = self._open(source), op.dual
        if op.gain is not None:
            if last.by_entry != (op.gain == "by entry") and any(last.gains[2:]):
                last = self._new(source)
            last.gain_rate, last.by_entry = op.gain_size**-2, op.gain == "by entry"
        if isinstance(dual, duals.MeanProduct):
            last.coupling, dual = 0.0, dual.dual
        found = activation_kind(dual)
        assert found is not None
        last.activation, last.slope, last.eps = found

    def _add_sum(self, weights: tuple[float, ...], terms: tuple[Step, ...]) -> None:
        pairs = zip(weights, terms, strict=True)
        *others, (weight, newest) = sorted(pairs, key=lambda pair: self.values[pair[1]])
        can_merge = self._is_open(newest) and self.stage.output.other is None
        last = self.stage.output if can_merge else self._new(newest)
        last.gains = tuple(weight * gain for gain in last.gains)
        for weight, term in others:
            if last.other is not None:
                last = Instruction(len(self.stage.instructions), last.shape, last.scale)
                self.stage.instructions.append(last)
            last.other, last.other_weight = self.values[term], weight

    def _is_open(self, step: Step) -> bool:
        """Its value is the last instruction's, before any activation, and has one reader."""
        is_last = 0 < self.values[step] == len(self.stage.instructions)
        return is_last and self.readers[step] == 1 and self.stage.output.activation == NONE

    def _open(self, source: Step) -> Instruction:
        """An instruction that gives the step's value, and can take an activation."""
        return self.stage.output if self._is_open(source) else self._new(source)

    def _new(self, source: Step) -> Instruction:
        before = self._of(source)
        self.stage.instructions.append(Instruction(self.values[source], before.shape, before.scale))
        return self.stage.output

    def _of(self, step: Step) -> Instruction:
        return self.stage.value(self.values[step])
