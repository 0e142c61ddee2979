"""Arithmetic and concatenation."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.maps import Matrix, Reweighting
from zoo.kernels.program.registry import Call, Weight, kernel_rule
from zoo.kernels.program.signal import Known, Layout, Signal, mixture
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.rules import parameters

_SUBTRACTIONS = operator.sub, torch.sub, Tensor.sub, Tensor.sub_

Operand = Signal | Known | Weight | float


@kernel_rule(operator.add, torch.add, Tensor.add, Tensor.add_, *_SUBTRACTIONS)
def add(call: Call, input: Operand, other: Operand, *, alpha: float = 1) -> Signal:
    """Uncorrelated terms add their kernels, whatever their signs."""
    alpha = -alpha if call.target in _SUBTRACTIONS else alpha
    if isinstance(other, Signal) and not isinstance(input, Signal):
        other = other if alpha == 1 else other.scaled(alpha)
        return add(call._replace(target=torch.add), other, input)
    if isinstance(input, Signal) and not isinstance(other, Signal):
        other = _as_number(other, input)
        if other == 0 or (input.layout is None and isinstance(other, Known | Weight)):
            return input  # a running total starts with 0
        if isinstance(other, Weight):
            if alpha == 1 and (y := parameters.with_constant(input, other, is_gain=False)):
                return y
            other = parameters.as_term(other, input)
        elif isinstance(other, Known) and other.is_fixed:
            other = parameters.as_term(other, input)
    if (combined := _pointwise(lambda a, b: a + alpha * b, input, other)) is not None:
        return combined
    a, b = _signals([input, other])
    (first, c1), (second, c2) = a.unshifted(), b.unshifted()
    if (c1 or c2) and first.centred and second.centred:
        return add(call._replace(target=torch.add), first, second, alpha=alpha).shifted(
            c1 + alpha * c2
        )
    if a.layout and a.depends_on(b):
        raise NoTwinError("its terms are correlated: one needs weights of its own")
    if not (a.centred or b.centred):
        raise NoTwinError("neither term has mean zero: one must come straight from weights")
    if a.layout and b.layout and not _agree(a.layout, b.layout):
        a, b = _aligned(a, b)

    def total(left: Step, right: Step) -> Step:
        return Step(ops.Sum((1, alpha**2)), (left, right), left.positions)

    step = total(a.step, b.step)
    gaussians = tuple((s * t, total(j, k)) for s, j in a.gaussians for t, k in b.gaussians)
    if len(gaussians) == 1:
        gaussians = ((1.0, step),)
    elif not (a.alike or b.alike):  # which kinds of channel meet is not tracked
        gaussians = ()
    return Signal(step, a.layout, alike=a.alike and b.alike, gaussians=gaussians, **_shared([a, b]))


@kernel_rule(operator.mul, torch.mul, Tensor.mul, Tensor.mul_)
def multiply(call: Call, input: Operand, other: Operand) -> Signal:
    x, factor = (input, other) if isinstance(input, Signal) else (other, input)
    if not isinstance(x, Signal):
        raise NoTwinError("its parameter must scale a layer's output, and be used as it is")
    if (number := _number(factor := _as_number(factor, x))) is not None:
        return x.scaled(number)
    if isinstance(factor, Known):
        return masked(x, factor, 1)
    if isinstance(factor, Weight):
        if x.layout is None:
            return x
        y = parameters.with_constant(x, factor, is_gain=True)
        return y or product(x, parameters.as_term(factor, x))
    if not isinstance(factor, Signal):
        raise NoTwinError("a constant factor must be a real number")
    if x.layout is None and not x.root[0].gaussians:  # they may be two halves of the channels
        return product(x, factor)
    return _pointwise(operator.mul, x, factor) or product(x, factor)


def product(a: Signal, b: Signal) -> Signal:
    """Of independent layers, channel by channel. It is not Gaussian."""
    if a.layout and a.depends_on(b):
        raise NoTwinError("its factors are correlated: each needs weights of its own")
    if a.is_final or b.is_final:
        raise NoTwinError("all channels share one factor, so the kernels stay random at any width")
    if a.layout and b.layout and not _agree(a.layout, b.layout):
        a, b = _aligned(a, b)
    if a.layout and not (a.alike or b.alike):
        raise NoTwinError("both its factors have channels of different kinds")
    step = Step(ops.Product(), (a.step, b.step), a.step.positions)
    x = Signal(step, a.layout, alike=a.alike and b.alike, **_shared([a, b]))
    return replace(x, centred=a.centred or b.centred, has_terms=False)


@kernel_rule(operator.truediv, torch.div, Tensor.div, Tensor.div_)
def divide(call: Call, input: Operand, other: Operand) -> Signal:
    if isinstance(input, Signal) and (number := _number(_as_number(other, input))) is not None:
        return input.scaled(1 / number)
    if isinstance(input, Signal) and isinstance(other, Known):
        return masked(input, other, -1)
    if (combined := _pointwise(operator.truediv, input, other)) is None:
        raise NoTwinError(
            "only a quotient by a constant number, or within one activation, has a rule"
        )
    return combined


@kernel_rule(operator.neg, torch.neg, Tensor.neg)
def negate(call: Call, input: Signal) -> Signal:
    return input.scaled(-1)


@kernel_rule(torch.cat, torch.concat, torch.concatenate)
def concatenate(
    call: Call, tensors: Sequence[Operand], dim: int = 0, *, axis: int | None = None
) -> Signal:
    if isinstance(tensors, Signal) and tensors.layout is None:  # chunks, not yet counted
        return tensors
    if len(tensors) == 1:  # its layout still tells its channels from those of its siblings
        return _signals(tensors)[0]
    dim = dim if axis is None else axis
    first = next((part for part in tensors if isinstance(part, Signal)), None)
    if first and first.shape is None:
        tensors = [part for part in tensors if not isinstance(part, Weight)]
    elif first and first.shape and dim % len(first.shape) and not first.has_channels_on(dim):
        return _along_positions(call, tensors, first, dim % len(first.shape))
    joined = concatenated([part.along(dim) for part in _signals(tensors)])
    return joined.rearranged(lambda ids: ids.movedim(1, dim))


def _along_positions(call: Call, parts: Sequence[Operand], like: Signal, dim: int) -> Signal:
    """As of a class token and patches: the sum of the parts, each padded with zeros."""
    signals = _signals(
        [
            parameters.as_term(part, like, tuple(part.ids.shape))
            if isinstance(part, Weight)
            else part
            for part in parts
        ]
    )
    axis, lengths = like.channel_axis(), [x.shape[dim] for x in signals if x.shape]
    padded = []
    for index, x in enumerate(signals):
        assert x.shape is not None
        sides = sum(lengths[:index]), sum(lengths[index + 1 :])
        own = torch.arange(x.along(axis).step.positions)
        places = own.view([1 if a in (0, axis) else n for a, n in enumerate(x.shape)])
        places = F.pad(places.movedim(dim, -1), sides, value=-1).movedim(-1, dim).movedim(axis, 1)
        op = Matrix((places.reshape(-1, 1) == own).double())
        padded.append(x.along(axis).then(op, (x.shape[0], x.shape[axis], *places.shape[2:])))
    joined = reduce(partial(add, call._replace(target=torch.add)), padded)
    return joined.rearranged(lambda ids: ids.movedim(1, axis))


def concatenated(parts: Sequence[Signal]) -> Signal:
    """Along axis 1. The next weights see the mean of the kernels, weighted by their channels."""
    if len(parts) == 1:
        return parts[0]
    bases, constants = zip(*(part.unshifted() for part in parts), strict=True)
    if all(constants) and len(set(constants)) == 1:
        return concatenated(bases).shifted(constants[0])
    shapes = [part.shape or (1, 1) for part in parts]
    if len({shape[2:] for shape in shapes}) > 1:
        raise ValueError(f"it cannot join tensors of shapes {shapes}")
    channels = sum(shape[1] for shape in shapes)
    shares = [(shape[1] / channels, part) for shape, part in zip(shapes, parts, strict=True)]
    gaussians = tuple((share * s, k) for share, part in shares for s, k in part.gaussians)
    return Signal(
        mixture([(share, part.step) for share, part in shares]),
        parts[0].layout and Layout.of((shapes[0][0], channels, *shapes[0][2:])),
        gaussians=gaussians if all(part.gaussians for part in parts) else (),
        **_shared(parts),
    )


def _pointwise(operation: Callable[[Any, Any], Any], a: Operand, b: Operand) -> Signal | None:
    """The operation as part of an activation, such as h * sigmoid(h) or relu(h) - 0.5."""
    signals = [term for term in (a, b) if isinstance(term, Signal)]
    if len(signals) == 1 and _number(b if signals[0] is a else a) is None:
        return None
    first, last = signals[0], signals[-1]
    if first.root[0].step is not last.root[0].step:
        return None
    if first.layout and last.layout and not _agree(first.layout, last.layout):
        return None

    def function(u: Tensor) -> Tensor:
        return operation(
            *(t.root[1](u.clone()) if isinstance(t, Signal) else _number(t) for t in (a, b))
        )

    return first.in_place_of(first.root[0].activated(function))


def _agree(a: Layout, b: Layout) -> bool:
    sizes = {(layout.samples, layout.channels, layout.positions) for layout in (a, b)}
    return len(sizes) == 1 and torch.equal(a.ids, b.ids)


def _aligned(a: Signal, b: Signal) -> tuple[Signal, Signal]:
    """Both with the same positions in the same order, after slices, flattening or broadcasting."""
    a, b = _for_each_sample(a, b), _for_each_sample(b, a)
    assert a.shape is not None
    assert b.shape is not None
    shape = torch.broadcast_shapes(a.shape, b.shape)
    if len(a.shape) == len(b.shape) and all(x.layout and x.layout.channels == 1 for x in (a, b)):
        first, second = (x.rearranged(lambda t: t.expand(shape)[:, None]).along(1) for x in (a, b))
        return first.rearranged(lambda t: t[:, 0]), second.rearranged(lambda t: t[:, 0])
    for axis in range(1, len(shape)) if len(a.shape) == len(b.shape) else ():
        first, second = (x.rearranged(lambda t: t.expand(shape)) for x in (a, b))
        is_shared = a.shape[axis] == b.shape[axis] > 1
        if is_shared and first.has_channels_on(axis) and second.has_channels_on(axis):
            back = _back(axis)
            return first.along(axis).rearranged(back), second.along(axis).rearranged(back)
    raise NoTwinError("its terms differ in their channels")


def _for_each_sample(x: Signal, other: Signal) -> Signal:
    """A signal that the samples share, with a row for each of the other's."""
    assert x.layout is not None
    assert other.layout is not None
    layout, samples = x.layout, other.layout.samples
    if layout.samples == samples or layout.samples > 1:
        return x
    ids = layout.ids[(None,) * (other.layout.ids.ndim - layout.ids.ndim)]
    if len(ids) > 1:
        raise NoTwinError("it pairs the samples of a batch with the rows of a fixed tensor")
    starts = torch.arange(samples).view(-1, *[1] * (ids.ndim - 1)) * layout.channels
    ids = ids + starts * layout.positions
    return replace(x, layout=replace(layout, ids=ids, samples=samples, is_plain=False))


def _back(axis: int) -> Callable[[Tensor], Tensor]:
    return lambda ids: ids.movedim(1, axis)


def _shared(parts: Sequence[Signal]) -> dict[str, Any]:
    return {
        "sources": frozenset().union(*(part.sources for part in parts)),
        "centred": all(part.centred for part in parts),
        "normalised": any(part.normalised for part in parts),
        "is_final": any(part.is_final for part in parts),
        "has_terms": any(part.has_terms for part in parts),
        "gain": "further back" if any(part.gain for part in parts) else None,
    }


def _signals(terms: Sequence[Operand]) -> list[Signal]:
    if len(signals := [term for term in terms if isinstance(term, Signal)]) < len(terms):
        raise NoTwinError("one term has no weights before it, so it does not widen with the others")
    return signals


def _as_number(operand: Operand, x: Signal) -> Operand:
    """A buffer that holds one number throughout acts on a signal as that number."""
    number = parameters.constant_of(operand, x.shape)
    return operand if number is None else number


def _number(factor: Operand) -> float | None:
    if isinstance(factor, Known) and factor.example is None:
        return 1.0  # a size, perhaps: the check with an input decides
    if isinstance(factor, Known) and factor.is_fixed and factor.example.shape in ((), (1,)):
        return float(factor.example)
    return factor if isinstance(factor, int | float) else None


@formula("masked")
@dataclass(frozen=True)
class Masked(Reweighting):
    """The factors are the known value `name` to a power."""

    name: str
    power: int
    shape: tuple[int, ...]
    """Of one sample of the tensor that it multiplies, with one channel."""
    fixed_shape = True

    def factors(self, side: Side, step: Step) -> Tensor:
        if side.is_clouds:
            raise NoTwinError(
                "The model has no twin: it multiplies points by numbers of their own."
            )
        factors = side.known[self.name].to(side.device, torch.float64) ** self.power
        return factors.expand(side.samples, *self.shape).flatten(1)


def masked(x: Signal, factor: Known, power: int) -> Signal:
    """Multiply by numbers that no weight has touched, such as a mask or one over a length.

    The factor has a row for each sample, or is a constant. All channels share it.
    """
    shape, given = x.shape or (), factor.example
    if len(shape) > 1 and isinstance(given, Tensor) and parameters.fits(given, shape):
        sizes = (1,) * (len(shape) - given.ndim) + given.shape
        axes = [axis for axis in (1, -1) if sizes[axis] == 1 and x.has_channels_on(axis)]
        if not axes and power == 1 and (y := parameters.by_factors(x, factor)):
            return y
        if axes and factor.name and sizes[0] in (shape[0], 1 if factor.is_constant else 0):
            axis, one = axes[0], list(shape)
            one[axis] = 1
            product = x.along(axis).then(Masked(factor.name, power, tuple(one[1:])))
            return product.rearranged(lambda ids: ids.movedim(1, axis))
    raise NoTwinError(
        "a factor must be a constant number, or a mask: a tensor that no weight has touched, with "
        "a row for each sample, that all channels share"
    )
