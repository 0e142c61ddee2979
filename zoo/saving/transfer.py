"""Copies a trained network's weights into one that differs at its ends.

The ends are found, not declared: they are the weights that grow when the class is built with one
more input or output. So a user's own class has them too.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.layers.continuous_hidden import ContinuousHidden, expect_refinement
from zoo.layers.fitted import fitted_state
from zoo.layers.gaussian import Gaussian
from zoo.models.registry import origin_of
from zoo.runtime.documents import Settings
from zoo.runtime.seeding import kept_generators
from zoo.saving.channel_mapping import INPUT_SIZES, OUTPUT_SIZES, End
from zoo.saving.frozen import hold_statistics

_log = logging.getLogger(__name__)

_LISTED = 16


class _Axis(NamedTuple):
    """Where a weight meets the channels: `each` entries for each, and then any others."""

    dim: int
    each: int


@torch.no_grad()
def take_over(
    model: nn.Module,
    source: Mapping[str, Tensor],
    arguments: Settings,
    old_arguments: Settings,
    inputs: End | None,
    outputs: End | None,
    is_scored: bool = False,
) -> set[str]:
    """Give `model` the weights of the state dict `source`, and log each layer that differs.

    Args:
        arguments: Those that `model` was built with.
        old_arguments: The source's, if they are known and are for the same class.
        inputs: With None, the first layer is taken over whole if it fits, and else is new.
        outputs: Likewise for the head.
        is_scored: It is scored without training, so a layer with new weights is refused.

    Returns:
        The layers that must be trained: the head, and a first layer that has changed.
    """
    source, state = dict(source), model.state_dict()
    first, last = (_ends(model, arguments, names) for names in (INPUT_SIZES, OUTPUT_SIZES))
    for path, module in model.named_modules():
        if isinstance(module, ContinuousHidden):  # the masses come with their refinement
            expect_refinement(module, source, prefix := f"{path}.".lstrip("."))
            source.pop(f"{prefix}refinement", None)
            state.pop(f"{prefix}refinement", None)
    if sizes := {k: v for k, v in old_arguments.items() if k in (*INPUT_SIZES, *OUTPUT_SIZES)}:
        _require_same(_shaped(model, {**arguments, **sizes}), source, ())
    else:
        _require_same(state, source, (first, last))
    changes: dict[str, str] = {}
    fitted = fitted_state(model)
    for name, weight in state.items():
        if (
            name in first
            and name in fitted
            and (why := _other_inputs(weight, source[name], inputs))
        ):
            change = f"is new, and is fitted to the data: {why}"
        elif name in first and name in last:  # a network of one layer
            is_same = not any(end and end.change for end in (inputs, outputs))
            whole = None if is_same else End(torch.zeros(0, 0), "its inputs or outputs differ")
            change = _start_outputs(weight, source[name], last[name], whole)
        elif name in first:
            change = _start_inputs(weight, source[name], first[name], inputs, model, name)
        elif name in last:
            change = _start_outputs(weight, source[name], last[name], outputs)
        else:
            change = ""
            weight.copy_(source[name])
        if change:
            changes.setdefault(_layer(name), change)
    for layer, change in changes.items():
        if is_scored and change.startswith(("is new", "is partly")):
            raise ValueError(
                f"The layer {layer} {change}. Fine-tune it by `zoo fit`, and score that run."
            )
        _log.warning("The layer %s %s", layer, change)
    return {*_head(model, last), *changes}


def freeze_all_but(model: nn.Module, layers: set[str]) -> None:
    """No other weight is trained, and no other layer's running statistics move."""
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            weight.requires_grad_(name in layers)
        if name not in layers and getattr(module, "track_running_stats", False):
            hold_statistics(module)
    _log.info("Only %s will be trained", " and ".join(sorted(layers)))


def freeze_leaving(model: nn.Module, tensors: int) -> None:
    """Freeze all but this many tensors: those of the head, or of the first layer too."""
    arguments = (origin_of(model) or ("", {}))[1]
    first, last = (_ends(model, arguments, names) for names in (INPUT_SIZES, OUTPUT_SIZES))
    layers = _head(model, last)
    if sum(_layer(name) in layers for name, _ in model.named_parameters()) < tensors:
        layers |= set(map(_layer, first))
    freeze_all_but(model, layers)


def _head(model: nn.Module, last: Mapping[str, _Axis]) -> set[str]:
    return set(map(_layer, last or [name for name, _ in model.named_parameters()][-1:]))


def _ends(model: nn.Module, arguments: Settings, sizes: Sequence[str]) -> dict[str, _Axis]:
    more = {name: _one_more(arguments[name]) for name in sizes if name in arguments}
    try:
        wider = _shaped(model, {**arguments, **more})
    except ValueError:  # the size is fixed, as a motion's three components are
        return {}
    return {
        name: _Axis(axis, grown - size)
        for name, weight in model.state_dict().items()
        if name in wider
        for axis, (size, grown) in enumerate(zip(weight.shape, wider[name].shape, strict=True))
        if grown != size
    }


def _shaped(model: nn.Module, arguments: Settings) -> dict[str, Tensor]:
    """The weights of another network of that class, which uses up no random numbers."""
    with kept_generators():
        return type(model)(**arguments).state_dict()


def _one_more(size: int | Sequence[int]) -> int | tuple[int, ...]:
    return size + 1 if isinstance(size, int) else (size[0] + 1, *size[1:])


def _require_same(
    state: Mapping[str, Tensor], source: Mapping[str, Tensor], free: Sequence[dict[str, _Axis]]
) -> None:
    def fits(name: str) -> bool:
        if name not in state or name not in source or state[name].ndim != source[name].ndim:
            return False
        axes = {ends[name].dim for ends in free if name in ends}
        sizes = enumerate(zip(state[name].shape, source[name].shape, strict=True))
        return all(ours == theirs or axis in axes for axis, (ours, theirs) in sizes)

    def shape(weights: Mapping[str, Tensor], name: str) -> list[int] | str:
        return list(weights[name].shape) if name in weights else "none"

    wrong = [
        f"\n  {name}: {shape(source, name)} in the source, {shape(state, name)} here"
        for name in {**state, **source}
        if not fits(name)
    ]
    if wrong:
        more = f"\n  and {len(wrong) - _LISTED} more" * (len(wrong) > _LISTED)
        raise ValueError(
            "The pretrained weights do not fit this network. Only the number of its inputs and "
            f"outputs may differ, and not its architecture:{''.join(wrong[:_LISTED])}{more}"
        )


def _start_outputs(weight: Tensor, old: Tensor, axis: _Axis, end: End | None) -> str:
    if (mapped := _mapped(weight, old, axis, end)) is None:
        return f"is new: {_why_new(weight, old, end)}"
    values, is_taken = mapped
    weight.copy_(values.where(is_taken, weight))
    return f"is partly taken over: {end.change}" if end and end.change else ""


def _start_inputs(
    weight: Tensor, old: Tensor, axis: _Axis, end: End | None, model: nn.Module, name: str
) -> str:
    """A new channel starts at zero, so the network starts as the source without that channel."""
    if (mapped := _mapped(weight, old, axis, end)) is None:
        return f"is new: {_why_new(weight, old, end)}"
    weight.copy_(mapped[0])
    layer = model.get_submodule(_layer(name))
    if isinstance(layer, Gaussian) and layer.prior.parameterization == "ntk":
        weight *= math.sqrt(weight.shape[axis.dim] / old.shape[axis.dim])  # acts / sqrt(fan-in)
    return f"is adapted to the inputs: {end.change}" if end and end.change else ""


def _mapped(
    weight: Tensor, old: Tensor, axis: _Axis, end: End | None
) -> tuple[Tensor, Tensor] | None:
    """`old` in the layout of `weight`, and which entries it gave. None if it gives none."""
    if end is None or not end.change:
        return (old.to(weight), torch.tensor(True)) if old.shape == weight.shape else None
    rows, (new_count, old_count) = old.movedim(axis.dim, 0).to(weight), end.shares.shape
    shape = weight.movedim(axis.dim, 0).shape
    others = shape[0] - new_count * axis.each
    if rows.shape != (old_count * axis.each + others, *shape[1:]):
        return None
    shares = torch.block_diag(torch.kron(end.shares, torch.eye(axis.each)), torch.eye(others))
    if not shares.any():
        return None
    is_taken = shares.any(1).view(-1, *[1] * (weight.ndim - 1)).to(weight.device)
    values = torch.tensordot(shares.to(weight), rows, 1)
    return values.movedim(0, axis.dim), is_taken.movedim(0, axis.dim)


def _other_inputs(weight: Tensor, old: Tensor, end: End | None) -> str:
    is_same = weight.shape == old.shape and not (end and end.change)
    return "" if is_same else _why_new(weight, old, end)


def _why_new(weight: Tensor, old: Tensor, end: End | None) -> str:
    return (end and end.change) or f"it was {list(old.shape)}, and is {list(weight.shape)}"


def _layer(name: str) -> str:
    return name.rpartition(".")[0]
