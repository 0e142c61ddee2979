"""Calls that move entries about or choose among them, and change none."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.internals.pytree import tree_leaves
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Known, Signal

_NAMES = (
    *("flatten", "unflatten", "reshape", "permute", "transpose", "swapaxes", "movedim", "flip"),
    *("roll", "squeeze", "unsqueeze", "narrow", "select", "chunk", "split", "unbind", "clone"),
)


@kernel_rule(
    *(nn.Identity, nn.Flatten, nn.Unflatten, Tensor.view, Tensor.contiguous, operator.getitem),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES),
)
def rearrange(call: Call, input: Signal | Known, *args: object, **kwargs: object) -> Any:
    if type(input) is tuple and call.target is operator.getitem:
        (index,) = args
        if isinstance(index, tuple):  # an RNN's last states, which torch stacks
            return rearrange(call, input[operator.index(index[0])], index[1:])
        return input[index]
    if not isinstance(input, Signal):
        raise NoTwinError("its input is packed or stacked, or weights choose the index")
    if input.layout is None:
        return input
    options = tree_leaves((args, kwargs))
    if any(isinstance(option, torch.dtype) for option in options):
        raise NoTwinError("it reads the bits as another dtype")
    if any(isinstance(option, Signal | Known) for option in options):
        raise NoTwinError("only indexing by numbers and slices has a rule")
    ids = call.target(input.layout.ids.contiguous(), *args, **kwargs)
    return (
        tuple(_chosen(input, part) for part in ids)
        if isinstance(ids, tuple)
        else _chosen(input, ids)
    )


def _chosen(x: Signal, ids: Tensor) -> Signal:
    assert x.layout is not None
    before, after = x.layout.channels_in(x.layout.ids), x.layout.channels_in(ids)
    if after < before:
        if not x.alike:
            raise NoTwinError("it picks some channels, among channels of different kinds")
        x = replace(x, width=after)
    return x.rearranged(lambda _: ids)


@kernel_rule(Tensor.to, Tensor.type_as, Tensor.float, Tensor.double, Tensor.cpu)
def cast(call: Call, input: Signal | Known, *args: object, **kwargs: object) -> Signal | Known:
    """A change of device or precision leaves the values as they are."""
    for option in (*args, *kwargs.values()):
        option = option.example if isinstance(option, Known) else option
        dtype = getattr(option, "dtype", option)
        if isinstance(dtype, torch.dtype) and dtype not in (torch.float32, torch.float64):
            raise NoTwinError(f"it rounds to {dtype}")
    return input
