"""Draws new networks from the initialisation that a module has, without its constructor."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from scipy.stats import ks_2samp
from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.kernels.finite.modes import sharing_copy
from zoo.kernels.finite.readout import has_mean
from zoo.kernels.initialisation import bare_slot, initial_slots, is_of_zoo, seems_stepped
from zoo.kernels.inspecting import unwrapped_copy
from zoo.kernels.parameterized import NORMS, draw
from zoo.kernels.program.priors import Priors, Slot
from zoo.layers.continuous_hidden import continuous_layers
from zoo.runtime.seeding import kept_generators

Source = tuple[Any, ...]
"""Where a parameter's new values come from: `(family, variance, mean)`, `("reset",)` for its
layer's `reset_parameters`, `("kept",)`, or `("copy", name)` for those of an earlier parameter."""

_TESTED = 2**14  # entries of a parameter
_CHANCE = 1e-6  # that a layer's own draw is taken for another


@dataclass
class Initialisation:
    """Calling it draws a network like `model` on the CPU, from torch's global generator.

    Attributes:
        model: A copy of the module. Its buffers and its frozen parameters are in every network.
        sources: That of each parameter, by name.
    """

    model: nn.Module
    sources: dict[str, Source]

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        """Read each parameter's distribution from its values.

        Raises:
            NoTwinError: No initialisation explains them, as after training.
        """
        model = unwrapped_copy(sharing_copy(module), {}).cpu()
        try:
            if any(layer.refinement is not None for layer in continuous_layers(model)):
                raise NoTwinError("its refined layer, whose pieces are not independent")
            with kept_generators(0):
                return cls(model, _sources(module, model))
        except NoTwinError as reason:
            cause = str(reason).split(". A twin describes")[0].removeprefix("No twin for ")
            raise NoTwinError(
                f"This {type(model).__name__} cannot be drawn again, since its initialisation is "
                f"not known. See {cause}. For the NTK of these very weights, use "
                "zoo.TangentOperator. For a twin, pass a function that builds a new model."
            ) from None

    @torch.no_grad()
    def __call__(self) -> nn.Module:
        network, own = copy.deepcopy(self.model), dict(self.model.named_parameters())
        weights = dict(network.named_parameters())
        if reset := {weights[name] for name, (how, *_) in self.sources.items() if how == "reset"}:
            _reset(network, reset)
            for buffer, before in zip(network.buffers(), self.model.buffers(), strict=True):
                buffer.copy_(before)
        for name, (how, *values) in self.sources.items():
            if how in ("kept", "copy"):
                weights[name].copy_(weights[values[0]] if values else own[name])
            elif how != "reset":
                draw(entries := _real(weights[name]), Slot(values[0], family=how))
                entries.add_(values[1])
        for new, old in zip(network.modules(), self.model.modules(), strict=True):
            row = getattr(old, "padding_idx", None)
            if isinstance(old, nn.Embedding) and row is not None and not old.weight[row].any():
                nn.init.zeros_(new.get_parameter("weight")[row])
        return network

    def state(self) -> dict[str, Any]:
        """Return the plain values by which another instance of the model gives these networks."""
        weights, modules = dict(self.model.named_parameters()), self.model.named_modules()
        return {
            "sources": {name: list(source) for name, source in self.sources.items()},
            "kept": {n: weights[n].detach() for n, s in self.sources.items() if s[0] == "kept"},
            "buffers": dict(self.model.named_buffers()),
            "frozen": [name for name, weight in weights.items() if not weight.requires_grad],
            "in_eval_mode": [name for name, module in modules if not module.training],
            "is_float64": any(weight.dtype == torch.float64 for weight in weights.values()),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], module: nn.Module) -> Self:
        """Restore one. The values of `module` are not read."""
        model = unwrapped_copy(module, {}).cpu()
        model = model.double() if state["is_float64"] else model
        if dict(model.named_parameters()).keys() != state["sources"].keys():
            raise ValueError(
                f"The twin's network has other parameters than this {type(model).__name__}. Pass "
                "the model that it was made of."
            )
        for name, layer in model.named_modules():
            layer.training = name not in state["in_eval_mode"]
        for name, weight in model.named_parameters():
            weight.data = state["kept"].get(name, weight.data)
            weight.requires_grad_(name not in state["frozen"])
        for name, buffer in state["buffers"].items():
            path, _, own = name.rpartition(".")
            setattr(model.get_submodule(path), own, buffer)
        return cls(model, {name: tuple(source) for name, source in state["sources"].items()})


def _sources(module: nn.Module, model: nn.Module) -> dict[str, Source]:
    """`model` is a copy of the user's `module`, which alone remembers an optimiser's steps."""
    weights = dict(model.named_parameters())
    trained = {name: weight.detach() for name, weight in weights.items() if weight.requires_grad}
    if not trained:
        raise ValueError("The model has no parameter that requires a gradient")
    norms = _parameters_in(model, (m for m in model.modules() if isinstance(m, NORMS)))
    ours = _parameters_in(model, filter(is_of_zoo, model.modules()))
    usual = tuple(n for n, w in trained.items() if n not in norms and not _is_unusual(w))
    slots = initial_slots(module, Priors(), usual, allow_copies=True)
    defaults, is_stepped = _defaults(model), any(map(seems_stepped, module.parameters()))
    sources: dict[str, Source] = dict.fromkeys(weights, ("kept",))
    for name, values in trained.items():
        entries, default = _real(values).flatten(), defaults.get(name)
        twins = (other for other in trained if trained[other].shape == values.shape)
        is_constant = bool((entries == entries[0]).all()) and len(entries) > 1
        if not is_constant and len(entries) > 1 and (first := _equal(trained, twins, name)) != name:
            sources[name] = "copy", first
        elif name in slots and name in usual:
            sources[name] = tuple(slots[name].stored())
        elif is_constant:
            sources[name] = "constant", 0.0, entries[0].item()
        elif _is_pattern(entries):
            continue
        elif default is not None and (name in ours or _are_alike(entries, default)):
            sources[name] = ("reset",)
        elif is_stepped or (name in norms and name.endswith("bias")):
            raise NoTwinError(f"{name!r}: it has been trained")
        else:
            try:
                sources[name] = _fitted(values)
            except NoTwinError as reason:
                # A vector or a table may well be computed, and a layer's own matrix is not.
                is_most = 2 * values.numel() > sum(map(Tensor.numel, trained.values()))
                if is_most or (default is not None and values.ndim > 1):
                    raise NoTwinError(f"{name!r}: {reason}") from None
    if all(source[0] in ("kept", "constant", "copy") for source in sources.values()):
        raise NoTwinError(f"{next(iter(trained))!r}: neither it nor any other parameter is random")
    return sources


def _parameters_in(model: nn.Module, layers: Iterator[nn.Module]) -> set[str]:
    inside = {weight for layer in layers for weight in layer.parameters()}
    return {name for name, weight in model.named_parameters() if weight in inside}


def _equal(weights: dict[str, Tensor], among: Iterator[str], name: str) -> str:
    """Name the first equal parameter. A TransformerEncoder's layers start as copies of one."""
    return next((other for other in among if weights[other].equal(weights[name])), name)


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def _is_pattern(entries: Tensor) -> bool:
    """Whether they take a few values only, as an identity does."""
    return len(entries) > 8 and 1 < len(entries[:_TESTED].unique()) <= 4


def _is_unusual(values: Tensor) -> bool:
    """Whether it was plainly set in a way that neither an exact twin knows nor training gives."""
    entries = _real(values).flatten()[:_TESTED].double()
    is_shifted = values.ndim > 1 and has_mean(entries) and entries.mean().abs() > entries.std()
    return values.is_complex() or _is_pattern(entries) or bool(is_shifted and entries.std())


def _fitted(values: Tensor) -> Source:
    entries = _real(values).double()
    mean = entries.mean().item() if has_mean(entries) else 0.0
    slot = bare_slot((entries - mean).float(), "it")
    return slot.family, slot.variance, mean


def _are_alike(entries: Tensor, default: Tensor) -> bool:
    """Whether they are the same constants, or pass Kolmogorov and Smirnov's test."""
    if (default == default[0]).all() and len(default) > 1:
        return False
    if len(default) == 1 and default.item() in (0, 1):
        return entries.equal(default)
    step = math.ceil(len(entries) / _TESTED)
    samples = (each[::step].double().numpy() for each in (entries, default))
    return bool(ks_2samp(*samples).pvalue > _CHANCE)


@torch.no_grad()
def _defaults(model: nn.Module) -> dict[str, Tensor]:
    """Return a draw of the entries of each parameter that its layers can reset."""
    fresh = copy.deepcopy(model)
    for weight in filter(lambda weight: weight.requires_grad, fresh.parameters()):
        weight.fill_(math.nan)
    _reset(fresh, set(fresh.parameters()))
    entries = {name: _real(weight.detach()).flatten() for name, weight in fresh.named_parameters()}
    return {name: values for name, values in entries.items() if not values.isnan().any()}


def _reset(layer: nn.Module, among: set[nn.Parameter]) -> None:
    """Reset the layers that hold any of these, the inner ones first as in their constructors."""
    if among.isdisjoint(layer.parameters()):
        return
    for child in layer.children():
        _reset(child, among)
    for name in "reset_parameters", "_reset_parameters":
        if callable(reset := getattr(type(layer), name, None)):
            reset(layer)
