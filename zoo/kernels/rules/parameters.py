"""Parameters and buffers outside any layer: biases, gains, tokens, embeddings and matrices."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.initialisation import bare_slot
from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.registry import Call, Weight
from zoo.kernels.program.signal import Known, Layout, Signal, require_channels
from zoo.kernels.program.steps import Step
from zoo.kernels.program.terms import as_drawn

_BY_ENTRY = "its entries must be the same for all samples, and be laid out alike in each channel"


def constant_of(value: object, shape: tuple[int, ...] | None) -> float | None:
    """The number that a buffer holds throughout, if it leaves a tensor's shape as it is."""
    if not (isinstance(value, Known) and value.is_fixed and shape and fits(value.example, shape)):
        return None
    first = value.example.flatten()[0]
    return float(first) if (value.example == first).all() else None


def fits(values: Tensor, shape: tuple[int, ...]) -> bool:
    return torch.broadcast_shapes(shape, values.shape) == shape


def gained(x: Signal, size: float, gain: bool, bias: bool, kind: ops.Gain) -> Signal:
    """After a gain that starts as `size`, and a bias that starts as 0. Each may be trained."""
    if not (gain or bias or size != 1):
        return x
    if not x.sources:
        raise NoTwinError("it acts on the data's own channels, which do not widen")
    if not gain and size == 1:
        base, constant = x.unshifted()
        return base.then(ops.Gained(gain, bias, kind), gain=base.gain).shifted(constant)
    # Two gains on one path would each need their own term in an activation. A gain of zero
    # lets no value through for it to be correlated with.
    flag = None if size == 0 else "further back" if x.gain else kind if gain else None
    op = ops.Gained(gain, bias, kind, size)
    return x.then(op, gain=flag, gain_size=size, normalised=x.normalised or gain)


def with_constant(x: Signal, weight: Weight, is_gain: bool) -> Signal | None:
    """After a gain or a bias that starts as a constant, if each channel has its own."""
    if weight.slot.variance or x.shape is None or _lacks_channels(x):
        return None
    axis = x.channel_axis()
    y, ids = x.along(axis), _by_channel(weight.ids, x.shape, axis)
    kind: ops.Gain = "by channel" if (ids == ids[:, :1]).all() else "by entry"
    own = ids.numel() if is_gain and kind == "by entry" else len(ids)
    if ids.unique().numel() != own or not (is_gain or kind == "by channel"):
        return None
    if is_gain:
        y = gained(y, weight.slot.mean, True, False, kind)
    else:
        y = gained(y, 1.0, False, True, kind).shifted(weight.slot.mean)
    return y.rearranged(lambda ids: ids.movedim(1, axis))


def as_term(value: Weight | Known, like: Signal, shape: tuple[int, ...] | None = None) -> Signal:
    """A parameter or a buffer as a signal with the channels of another, and by default its shape.

    A parameter is a layer's weights on one-hot inputs, with one for each position that has
    entries of its own: K = variance and T = 1 between such positions, and both are 0 otherwise.
    """
    assert like.shape is not None
    if _lacks_channels(like) and shape is None:
        if isinstance(value, Known):
            value = replace(value, example=value.example[..., None])
        else:
            value = replace(value, ids=value.ids[..., None])
        term = as_term(value, like.rearranged(lambda ids: ids[..., None]))
        return term.rearranged(lambda ids: ids[..., 0])
    shape, axis = shape or like.shape, like.channel_axis()
    moved = torch.empty(shape, device="meta").movedim(axis, 1).shape
    layout = Layout.of(tuple(moved))
    if isinstance(value, Known):
        values = _by_channel(value.example.double().cpu(), shape, axis)
        term = Signal(ops.Fixed.step(values), layout)
        return term.rearranged(lambda ids: ids.movedim(1, axis))
    ids, slot = _by_channel(value.ids, shape, axis), value.slot
    if not (ids - ids[:, :1] == ids[:1] - ids[0, 0]).all():
        raise NoTwinError(_BY_ENTRY)
    if (ids == ids[:, :1]).all() and shape == like.shape:  # so it needs no number of positions
        step = Step(ops.Affine(0, slot.variance, 0, 1), (like.along(axis).step,), layout.positions)
    else:
        ones = ops.Fixed.step(one_hot(ids[0]))
        step = Step(ops.Affine(slot.variance, 0, 1, 0), (ones,), layout.positions)
    term = Signal.of_weights(step, value.parameter, len(ids), tuple(moved))
    is_shared = ids.unique().numel() < len(ids) * ids[0].unique().numel()
    is_gaussian = slot.family in ("normal", "constant")
    term = replace(term, width=None, is_final=is_shared, gaussians=term.gaussians * is_gaussian)
    return term.shifted(slot.mean).rearranged(lambda ids: ids.movedim(1, axis))


def one_hot(tokens: Tensor) -> Tensor:
    """Channels `[different tokens, tokens]`, whose mean product is 1 between equal tokens."""
    kinds = tokens.unique()
    return (tokens == kinds[:, None]).double() * len(kinds) ** 0.5


def by_factors(x: Signal, factors: Known) -> Signal | None:
    """After a buffer's factor m for each channel, if it holds such: K' = mean(m^2) K."""
    if x.shape is None or _lacks_channels(x) or not (factors.is_fixed and x.alike):
        return None
    values = _by_channel(factors.example.double(), x.shape, x.channel_axis())
    if not (values == values[:, :1]).all():
        return None
    squares = values.square()
    facts = {} if (squares == squares[0, 0]).all() else {"gaussians": ()}
    return x.then(ops.Scale(float(squares.mean())), alike=False, **facts)


@formula("projected")
@dataclass(frozen=True)
class Projected(ops.Affine):
    """A fixed random matrix across the channels."""


def by_matrix(call: Call, x: Signal | Known, matrix: Weight | Known) -> Signal:
    """After `x @ matrix`, for a parameter or a buffer of independent entries with mean zero."""
    values = matrix.ids if isinstance(matrix, Weight) else matrix.example
    if values.ndim != 2:
        raise NoTwinError("only a product of the channels with a matrix has a rule")
    x, (inputs, outputs) = x.along(-1), values.shape
    require_channels(x, inputs)
    source: object
    if isinstance(matrix, Weight):
        slot, source = matrix.slot, matrix.parameter
        if call.priors.is_stated:
            raise NoTwinError("w_std and the parameterization reach no matrix outside a layer")
        if slot.mean or values.unique().numel() < values.numel():
            raise NoTwinError("its matrix has equal entries, so its channels are not independent")
        affine = as_drawn(ops.Affine(inputs * slot.variance, 0, inputs), x.step, slot, [])
    else:
        # A buffer's views cannot be told from other buffers, so all count as one source.
        if any(isinstance(step.op, Projected) for step in x.step.in_order()):
            raise NoTwinError("a fixed matrix comes before it too, and the two may be tied")
        if bare_slot(values, "its matrix").mean:
            raise NoTwinError("its matrix is constant, so its channels are equal")
        affine, source = Projected(inputs * float(values.double().square().mean())), Projected
    return x.mixed(affine, source, outputs).rearranged(lambda ids: ids.movedim(1, -1))


def _lacks_channels(x: Signal) -> bool:
    """Whether it has one channel, and no axis for it."""
    return x.layout is not None and x.layout.channels == 1 and 1 not in x.layout.ids.shape[1:]


def _by_channel(values: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """One sample's `[channels, positions]`, once the values are broadcast to a shape."""
    if not fits(values, shape):
        raise NoTwinError("the tensor that it meets must have all of its axes")
    values = values.expand(shape).movedim(axis, 1)
    if not (values == values[:1]).all():
        raise NoTwinError(_BY_ENTRY)
    return values[0].reshape(shape[axis], -1)
