"""Calls that move entries about or choose among them, and change none."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from zoo.errors import NoTwinError
from zoo.kernels.program.registry import Call, Weight, kernel_rule
from zoo.kernels.program.signal import Known, Layout, Signal, flat, resolved
from zoo.kernels.rules.linear_maps import position_map

_NAMES = (
    *("flatten", "unflatten", "reshape", "permute", "transpose", "swapaxes", "movedim", "flip"),
    *("roll", "squeeze", "unsqueeze", "narrow", "select", "chunk", "split", "unbind", "clone"),
    "t",
)


@kernel_rule(
    *(nn.Identity, nn.Flatten, nn.Unflatten, Tensor.view, Tensor.contiguous, operator.getitem),
    *(Tensor.expand, Tensor.repeat),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES),
)
def rearrange(call: Call, input: Signal | Known | Weight, *args: object, **kwargs: object) -> Any:
    if type(input) is tuple and call.target is operator.getitem:
        (index,) = args
        if isinstance(index, tuple):  # an RNN's last states, which torch stacks
            return rearrange(call, input[operator.index(index[0])], index[1:])
        return input[index]
    options = flat((args, kwargs))
    known = [option for option in (input, *options) if isinstance(option, Known)]
    is_unchecked = any(option.example is None for option in known)
    if is_unchecked or (isinstance(input, Signal) and input.layout is None):
        return input
    is_constant = isinstance(input, Weight) or (isinstance(input, Known) and input.is_fixed)
    are_chosen = any(isinstance(option, Signal | Weight) for option in options)
    if are_chosen or not (is_constant or isinstance(input, Signal)):
        raise NoTwinError("its input is packed or stacked, or weights choose the index")
    if any(isinstance(option, torch.dtype) for option in options):
        raise NoTwinError("it reads the bits as another dtype")
    if not all(option.is_constant for option in known):
        return position_map(call, input, *args, **kwargs)
    args, kwargs = resolved((args, kwargs))
    if isinstance(input, Known):
        return Known("", call.target(input.example, *args, **kwargs), is_constant=True)
    args, kwargs = map_aggregate((args, kwargs), lambda a: a.cpu() if isinstance(a, Tensor) else a)
    ids = input.ids if isinstance(input, Weight) else input.layout.ids  # type: ignore[union-attr]
    ids = call.target(ids.contiguous(), *args, **kwargs)
    if isinstance(input, Weight):
        if isinstance(ids, tuple):
            raise NoTwinError("it splits a parameter")
        return replace(input, ids=ids)
    if isinstance(ids, tuple):
        return tuple(_chosen(input, part) for part in ids)
    return _chosen(input, ids)


@kernel_rule(getattr)
def attribute(call: Call, input: Signal | Weight, name: str) -> Any:
    if name in ("T", "mT"):
        return rearrange(call._replace(target=operator.attrgetter(name)), input)
    if name not in ("real", "imag"):
        raise NoTwinError(f"there is no infinite-width rule for the attribute {name!r}")
    return position_map(call, input, name)


def _chosen(x: Signal, ids: Tensor) -> Signal:
    assert x.layout is not None
    before, after = x.layout.channels_in(x.layout.ids), x.layout.channels_in(ids)
    if len(after) < len(before):
        if not x.alike:
            raise NoTwinError("it picks some channels, among channels of different kinds")
        x = x.with_channels(after)
    if x.layout and _repeats_channels(x.layout, ids):
        x = replace(x, alike=False)
    return x.rearranged(lambda _: ids)


def _repeats_channels(layout: Layout, ids: Tensor) -> bool:
    """Whether some line of entries holds several channels, and one entry twice."""
    for axis in range(1, ids.ndim) if ids.numel() else ():
        line = ids.movedim(axis, -1)[(0,) * (ids.ndim - 1)]
        if len(line.unique()) < len(line) and len(layout.channels_in(line)) > 1:
            return True
    return False


@kernel_rule(Tensor.to, Tensor.type_as, Tensor.float, Tensor.double, Tensor.cpu)
def cast(call: Call, input: Signal | Known, *args: object, **kwargs: object) -> Signal | Known:
    """A change of device or precision leaves the values as they are."""
    for option in (*args, *kwargs.values()):
        option = option.example if isinstance(option, Known) else option
        dtype = getattr(option, "dtype", option)
        if isinstance(dtype, torch.dtype) and dtype not in (torch.float32, torch.float64):
            raise NoTwinError(f"it rounds to {dtype}")
    return input
