"""The trainable network that has a given twin."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.internals.modules import NormWithStatistics, children_by_name
from zoo.kernels.initialisation import initial_slots
from zoo.kernels.inspecting import unwrapped_copy
from zoo.kernels.program.priors import Priors, Slot, carry, slots
from zoo.kernels.program.schemes import BOUNDS
from zoo.layers.gaussian import Gaussian, GaussianConv2d, GaussianLinear, Parameterization, Prior

NORMS = nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, NormWithStatistics
_GAUSSIAN_CLASSES = {nn.Linear: GaussianLinear, nn.Conv2d: GaussianConv2d}


class Scaled(nn.Module):
    """A stock layer whose weights are scaled as its slots say. It has that layer's attributes."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.factors = {n: s.rate**0.5 for n, s in slots(layer).items() if s.rate is not None}
        self.train(layer.training)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "layer":
                raise
            return getattr(self.layer, name)

    def scaled(self) -> dict[str, Tensor]:
        """The weights as they act on the input."""
        return {
            name: attrgetter(name)(self.layer) * self.factors.get(name, 1)
            for name in slots(self.layer)
        }

    def forward(self, *args: object, **kwargs: object) -> Any:
        return torch.func.functional_call(self.layer, self.scaled(), args, kwargs)


def parameterize(
    model: nn.Module,
    parameterization: Parameterization | None = None,
    w_std: float | None = None,
    b_std: float | None = None,
) -> nn.Module:
    """Draw a new copy of a model, whose twin is `infinite_width(model, ...)` with the same options.

    The copy remembers its priors, so it keeps that twin after it is trained. With any option, the
    weights act as N(0, w_std^2 / fan_in) and the biases as N(0, b_std^2). Without, they are drawn
    as the model's were. A constant stays that constant, as a normalisation's gain does.

    Args:
        model: The model to copy, which is left unchanged.
        parameterization: "standard" stores the weights as they act. "ntk" stores N(0, 1) and scales
            in the forward pass. By default each layer keeps its own.
        w_std: Standard deviation of the weights, times the root of their fan-in.
        b_std: Standard deviation of the biases.

    Returns:
        The trainable copy, which takes and gives what the model does.

    Example:
        >>> model = zoo.parameterize(torch.nn.Linear(4, 1), "ntk", w_std=2.0, b_std=0.0)
        >>> zoo.infinite_width(model)(torch.ones(1, 4)).ntk.item()
        4.0
    """
    stds = (None if std is None else float(std) for std in (w_std, b_std))
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers: run it once, to set their sizes")
    copy, priors = unwrapped_copy(model, {}), Priors(parameterization, *stds)
    return _redrawn(copy, priors, initial_slots(copy, priors, allow_copies=True), "", {})


def _redrawn(
    layer: nn.Module,
    priors: Priors,
    found: dict[str, Slot],
    path: str,
    done: dict[nn.Module, nn.Module],
) -> nn.Module:
    """`done` holds each layer's replacement, since a layer may have several names."""
    label = f"{path[:-1]!r} ({type(layer).__name__})"
    if isinstance(layer, Scaled):
        return _redrawn(layer.layer, priors, found, f"{path}layer.", done)
    # Pruning and spectral_norm rename a weight, and compute the one that acts from it.
    names = dict(layer.named_parameters(recurse=False)).keys()
    if names - slots(layer).keys() and not isinstance(layer, NORMS):
        raise ValueError(f"The layer {label} has weights that cannot be given a prior")
    if own := {name: found[path + name] for name in slots(layer)}:
        try:
            _redraw(layer, priors, own)
        except NoTwinError as reason:
            raise ValueError(f"The layer {label} cannot be drawn again: {reason}") from None
        if not isinstance(layer, (Gaussian, *NORMS)):
            return Scaled(layer)
    for name, child in children_by_name(layer).items():
        if child not in done:
            done[child] = _redrawn(child, priors, found, f"{path}{name}.", done)
        setattr(layer, name, done[child])
    return layer


def _redraw(layer: Any, priors: Priors, own: dict[str, Slot]) -> None:
    """Draw a layer's parameters from their slots under the options, and let it carry those."""
    if not isinstance(layer, NORMS):
        before, own = own, {name: priors.applied(slot) for name, slot in own.items()}
    if type(layer) in _GAUSSIAN_CLASSES:
        fan_in = layer.weight[0].numel()
        layer.prior = Prior("standard", 3**-0.5, (3 * fan_in) ** -0.5)
        # Changing the class keeps the layer's arguments, ties and the names of its parameters.
        layer.__class__ = _GAUSSIAN_CLASSES[type(layer)]
    if isinstance(layer, Gaussian):
        layer.prior = priors.over(_with_scales(layer, before))
        vars(layer).pop("initial", None)
    if not (isinstance(layer, Gaussian) and all(map(_agree, own.values(), slots(layer).values()))):
        carry(layer, own)
    for name, slot in own.items():
        draw(layer.get_parameter(name), slot)
    if getattr(layer, "padding_idx", None) is not None and not own["weight"].draws_padding:
        nn.init.zeros_(layer.weight.data[layer.padding_idx])


def _with_scales(layer: Gaussian, own: dict[str, Slot]) -> Prior:
    """The layer's prior, with the standard deviations that its parameters were found to have."""
    prior, (w_std, b_std) = layer.prior, layer.deviations()
    if (variance := own["weight"].variance) and not math.isclose(variance, w_std**2):
        prior = replace(prior, w_std=(variance * layer.fan_in) ** 0.5)
    if "bias" in own and not math.isclose(own["bias"].variance, b_std**2):
        prior = replace(prior, b_std=own["bias"].variance ** 0.5)
    return prior


def _agree(slot: Slot, default: Slot) -> bool:
    is_normal = slot.family == "normal" or not (slot.variance or slot.mean)
    return is_normal and math.isclose(slot.variance, default.variance)


def draw(parameter: Tensor, slot: Slot) -> None:
    """Fill a parameter with new values from its slot."""
    family, variance, mean = slot.stored()
    bound = BOUNDS.get(family, 0) * variance**0.5
    if family == "constant":
        nn.init.constant_(parameter, mean)
    elif family == "uniform":
        nn.init.uniform_(parameter, -bound, bound)
    elif family == "truncated":
        nn.init.trunc_normal_(parameter, std=bound / 2, a=-bound, b=bound)
    elif family == "orthogonal":
        nn.init.orthogonal_(parameter, (variance * max(parameter.flatten(1).shape)) ** 0.5)
    else:
        nn.init.normal_(parameter, std=variance**0.5)
