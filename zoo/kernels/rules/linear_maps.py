"""Any call that no weight decides, and that maps each channel's positions linearly and alike.

Its matrix is read off its responses to impulses, and random numbers then check that it has one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.kernels.program import maps, ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.registry import Call, Weight, kernel_rule
from zoo.kernels.program.signal import Known, Signal, flat, resolved
from zoo.kernels.program.steps import Side

Function = Callable[[Tensor, Side | None], Tensor]
"""Of a tensor's values, and of their side or else of the example."""

_FOURIER = (f"{kind}fft{axes}" for kind in ("", "i", "r", "ir") for axes in ("", "2", "n"))
_METHODS = "cumsum", "diff", "gather", "index_select", "take_along_dim", "real", "imag", "conj"
_NOT_LINEAR = "it is not a linear map of the positions alone"


class _Values:
    """Stands for the mapped tensor among a call's arguments."""


@dataclass(frozen=True)
class Spectrum:
    """A complex function of a signal. Later calls are composed with it, until one is real."""

    x: Signal
    function: Function
    known: tuple[Known, ...]
    """The arguments that it reads."""
    example: Tensor


@formula("by_sample")
@dataclass(frozen=True, eq=False)
class BySample(maps.MatrixMap):
    """A map that a sample's own data decide, such as its graph's adjacency matrix."""

    function: Function
    shape: tuple[int, ...]
    """Of the function's input, without the samples."""
    axes: tuple[int, int]
    """That of the channels, in its input and in its result."""
    fixed_shape = True

    def matrix_of(self, side: Side, positions: int) -> Tensor:
        def matrices(side: Side) -> Tensor:
            shape = side.samples, *self.shape
            return _matrices(lambda x: self.function(x, side), shape, self.axes, side.device)

        return side.memo(self, matrices)


@kernel_rule(
    *(getattr(torch.fft, name) for name in (*_FOURIER, "fftshift", "ifftshift")),
    *(getattr(torch, name) for name in (*_METHODS, "view_as_real")),
    *(getattr(Tensor, name) for name in _METHODS if name not in ("real", "imag")),
)
def position_map(call: Call, *args: object, **kwargs: object) -> Signal | Spectrum:
    arguments = flat((args, kwargs))
    source, *others = (a for a in arguments if isinstance(a, Signal | Spectrum | Weight))
    if others or isinstance(source, Weight):
        raise NoTwinError("weights decide its map of the positions")
    template = _without(source, (args, kwargs))
    if isinstance(source, Signal):
        if source.layout is None:
            return source.then(ops.Affine(1))
        source = Spectrum(source, lambda values, _: values, (), source.layout.ids)
    x, inner, target = source.x, source.function, call.target

    @formula("composed")
    def function(values: Tensor, side: Side | None) -> Tensor:
        def value(argument: Any) -> Any:
            return inner(values, side) if argument is _Values else resolved(argument, side)

        given, named = map_aggregate(template, value)
        return target(*given, **named)

    known = (*source.known, *(a for a in arguments if isinstance(a, Known)))
    device = next((k.example.device for k in known if isinstance(k.example, Tensor)), "cpu")
    assert x.shape is not None
    example = function(_probe(x.shape, device), None)
    if isinstance(example, Tensor) and example.is_complex():
        return Spectrum(x, function, known, example)
    return _mapped(x, function, all(k.is_constant for k in known), example)


def _without(source: object, arguments: Any) -> Any:
    def marked(argument: Any) -> Any:
        return _Values if argument is source else argument

    return map_aggregate(arguments, marked)


def _mapped(x: Signal, function: Function, is_fixed: bool, example: object) -> Signal:
    assert x.shape is not None
    axis = x.channel_axis()
    if not isinstance(example, Tensor) or example.shape[:1] != x.shape[:1]:
        raise NoTwinError(_NOT_LINEAR)
    for new in (new for new in range(1, example.ndim) if example.shape[new] == x.shape[axis]):
        try:
            matrices = _matrices(lambda x: function(x, None), x.shape, (axis, new), example.device)
        except NoTwinError:
            continue
        op: maps.PositionMap = BySample(function, x.shape[1:], (axis, new))
        if is_fixed and (matrices == matrices[:1]).all():
            op = maps.Matrix(matrices[0].cpu())
        y = x.along(axis).then(op, tuple(example.movedim(new, 1).shape))
        return y.rearranged(lambda ids, new=new: ids.movedim(1, new))  # type: ignore[misc]
    raise NoTwinError(_NOT_LINEAR)


def _matrices(
    function: Callable[[Tensor], Tensor],
    shape: tuple[int, ...],
    axes: tuple[int, int],
    device: torch.device,
) -> Tensor:
    """`[samples, new positions, positions]`. Each channel of a call takes one impulse."""

    def responses(values: Tensor) -> Tensor:
        given = values.expand(len(probe), -1, -1).reshape(probe.shape).movedim(1, axes[0])
        return function(given.contiguous()).movedim(axes[1], 1).reshape(*probe.shape[:2], -1)

    probe = _probe(shape, device).movedim(axes[0], 1)
    channels, count = probe.shape[1], math.prod(probe.shape[2:])
    impulses = torch.eye(count, dtype=torch.float64, device=device)
    parts = F.pad(impulses, (0, 0, 0, -count % channels)).split(channels)
    transposed = torch.cat([responses(part[None]) for part in parts], 1)[:, :count]
    values = probe.reshape(len(probe), channels, count)
    expected = responses(values)
    if not (values @ transposed - expected).abs().max() <= 1e-9 * expected.abs().max():
        raise NoTwinError(_NOT_LINEAR)
    return transposed.mT


def _probe(shape: tuple[int, ...], device: torch.device | str) -> Tensor:
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator()).to(device)
