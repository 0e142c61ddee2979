"""The trainable network that has a given twin."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from zoo.errors import NoTwinError, require_positive
from zoo.internals.modules import NormWithStatistics, children_by_name
from zoo.kernels.chain import ratios_along
from zoo.kernels.fitted_prior import FittedPrior
from zoo.kernels.initialisation import bare_slot, initial_slots
from zoo.kernels.inspecting import unwrapped_copy
from zoo.kernels.program.priors import Priors, Slot, carry, slots
from zoo.kernels.program.schemes import BOUNDS
from zoo.layers.continuous_hidden import continuous_layers
from zoo.layers.gaussian import (
    Gaussian,
    GaussianConv2d,
    GaussianLinear,
    GaussianRNN,
    Parameterization,
    Prior,
)
from zoo.layers.mup import (
    BASE_WIDTH,
    Ratios,
    is_bare,
    is_elementwise,
    own_ratios,
    ratios_between,
    ratios_of,
    set_ratios,
    shrink_of,
)
from zoo.models.registry import at_width, origin_of

NORMS = nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, NormWithStatistics
_GAUSSIAN_CLASSES = {nn.Linear: GaussianLinear, nn.Conv2d: GaussianConv2d}
_GAINS = 1 / 3, 1, 2, 2 / 1.04, 25 / 9  # variance times fan-in: torch's, LeCun's and Kaiming's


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
    *,
    base: nn.Module | int | None = None,
    prior: FittedPrior | None = None,
) -> nn.Module:
    """Draw a new copy of a model, whose twin is `infinite_width(model, ...)` with the same options.

    The copy remembers its priors, so it keeps that twin after it is trained. With any option, the
    weights act as N(0, w_std^2 / fan_in) and the biases as N(0, b_std^2). Without, they are drawn
    as the model's were. A constant stays that constant, as a normalisation's gain does, and a
    `Parameter` outside any layer is drawn as it was.

    Under muP (Yang et al., 2022) features change in training by as much at any width, and the best
    learning rate stays that of the base. So it has no kernel limit in training. Its readout starts
    with the variance w_std^2 base fan_in / fan_in^2, and `with_mup_rates` gives its rates. There
    are no multipliers in the forward pass. It refuses a widening `Parameter` that may be a matrix,
    a readout that is tied to an embedding, `nn.LSTM` and `nn.MultiheadAttention`.

    Args:
        model: The model to copy, which is left unchanged.
        parameterization: "standard" stores the weights as they act. "ntk" stores N(0, 1) and scales
            in the forward pass, so code that reads `layer.weight` itself gets it unscaled. "mup" is
            "standard" at the base's width. By default each layer keeps its own.
        w_std: Standard deviation of the weights, times the root of their fan-in.
        b_std: Standard deviation of the biases.
        base: For "mup", a new model of the width at which you tune, whose shapes tell which axes
            widen and whose initialisation is taken. Or that width, by default 32: of our models'
            `width`, and otherwise of every layer's output but the last. The latter takes linear
            layers, convolutions, embeddings, normalisations and `ContinuousHidden`, with one
            readout and variances that go as 1 / fan-in.
        prior: An estimator's `prior_`, for the options that are not given. The copy then rescales
            its inputs first, and its twin is the estimator's `kernel_`.

    Returns:
        The trainable copy, which takes and gives what the model does.

    Raises:
        ValueError: A layer, which the message names, cannot be drawn again or scaled.

    Example:
        >>> model = zoo.parameterize(torch.nn.Linear(4, 1), "ntk", w_std=2.0, b_std=0.0)
        >>> zoo.infinite_width(model)(torch.ones(1, 4)).ntk.item()
        4.0
    """
    if prior is not None:
        w_std, b_std = w_std or prior.w_std, prior.b_std if b_std is None else b_std
        parameterization = parameterization or prior.parameterization
        return prior.rescaling(parameterize(model, parameterization, w_std, b_std, base=base))
    stds = (None if std is None else float(std) for std in (w_std, b_std))
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers: run it once, to set their sizes")
    is_mup, copy = parameterization == "mup", unwrapped_copy(model, {})
    for layer in continuous_layers(copy):
        layer.refinement = None  # its new pieces are independent
    priors = Priors("standard" if is_mup else parameterization, *stds)
    if is_mup:
        copy = _unscaled(copy)
        found, ratios = _for_mup(copy, priors, BASE_WIDTH if base is None else base)
    elif base is not None:
        raise ValueError("base is the model that muP starts from, so it needs 'mup'")
    else:
        found = initial_slots(copy, priors, allow_copies=True)
        ratios = {} if parameterization else ratios_of(copy)
    set_ratios(copy, ratios)
    return _redrawn(copy, priors, found, "", {})


def _for_mup(
    model: nn.Module, priors: Priors, base: nn.Module | int
) -> tuple[dict[str, Slot], dict[str, Ratios]]:
    """Return each parameter's standard distribution, and its ratios to the base."""
    if isinstance(base, nn.Module):
        base = _unscaled(unwrapped_copy(base, {id(w): w for w in base.parameters()}))
        ratios = ratios_between(model, base)
        if not any(weight.is_meta for weight in base.parameters()):
            # The model's own scheme, such as Xavier's or a fixed one, need not go as 1 / fan-in.
            found = initial_slots(base, priors, allow_copies=True)
            own = initial_slots(model, priors, within=())
            return {
                path: replace(s, variance=s.variance / ratios[path].fan_in, fan_in=own[path].fan_in)
                for path, s in found.items()
            }, ratios
    else:
        require_positive(base=base)
        arguments = (origin_of(model) or ("", {}))[1]
        is_ours = "width" in arguments and _shapes(model) == _shapes(
            at_width(model, arguments["width"])
        )
        ratios = (
            ratios_between(model, at_width(model, base)) if is_ours else ratios_along(model, base)
        )
    found = initial_slots(model, priors, allow_copies=True)
    for path, slot in found.items() if priors.w_std is None else ():
        layer = model.get_submodule(path.rpartition(".")[0])
        is_known = isinstance(layer, Gaussian | GaussianRNN | nn.Embedding)
        gain = slot.shrunk(1.0).variance * (slot.fan_in or 0)
        if gain and not is_known and not any(math.isclose(gain, g, rel_tol=1e-3) for g in _GAINS):
            raise ValueError(
                f"muP needs a variance that goes as 1 / fan-in, and that of {path!r} may not. Give "
                "w_std, or pass base=, a new model of the width at which you tune."
            )
    return found, ratios


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {path: weight.shape for path, weight in model.named_parameters()}


def _unscaled(layer: nn.Module) -> nn.Module:
    """Take the `Scaled` wrappers off in place."""
    for name, child in children_by_name(layer).items():
        setattr(layer, name, _unscaled(child))
    return layer.layer if isinstance(layer, Scaled) else layer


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
    if names and is_bare(layer):
        _redraw_bare(layer, priors, path)
    elif names - slots(layer).keys() and not isinstance(layer, NORMS):
        raise ValueError(f"The layer {label} has weights that cannot be given a prior")
    if own := {name: found[path + name] for name in slots(layer)}:
        try:
            _redraw(layer, priors, own)
        except NoTwinError as reason:
            raise ValueError(f"The layer {label} cannot be drawn again: {reason}") from None
        if not (isinstance(layer, (Gaussian, *NORMS)) or own_ratios(layer)):
            return Scaled(layer)
    for name, child in children_by_name(layer).items():
        if child not in done:
            done[child] = _redrawn(child, priors, found, f"{path}{name}.", done)
        setattr(layer, name, done[child])
    return layer


def _redraw_bare(layer: nn.Module, priors: Priors, path: str) -> None:
    """Draw a module's own parameters as they were, and let it remember how."""
    carried = vars(layer).setdefault("initial_bare", {})
    for name, weight in layer.named_parameters(recurse=False):
        label = f"The parameter {path + name!r}"
        if not weight.requires_grad:  # it counts as a buffer
            continue
        if priors.is_stated and weight.squeeze().ndim > 1 and not is_elementwise(weight):
            raise ValueError(
                f"{label} may be a matrix, and the options reach none outside a layer. Make it an "
                "nn.Linear, or give an embedding a first axis of size 1."
            )
        try:
            carried[name] = carried.get(name) or bare_slot(weight, "it")
        except NoTwinError as reason:
            raise ValueError(f"{label} cannot be drawn again: {reason}") from None
        draw(weight, carried[name])


def _redraw(layer: Any, priors: Priors, own: dict[str, Slot]) -> None:
    """Draw a layer's parameters from their slots under the options, and let it carry those."""
    if not isinstance(layer, NORMS):
        before = {name: slot.shrunk(1.0) for name, slot in own.items()}
        own = {n: priors.applied(slot).shrunk(shrink_of(layer, n)) for n, slot in before.items()}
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
