"""Reads from a model's weights how they were drawn, and refuses those that no draw explains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.internals.modules import unwrapped, writes_to
from zoo.kernels.program.priors import Priors, Slot, slots
from zoo.kernels.program.schemes import Distribution, Draw, Pool, evidence_of_training
from zoo.layers.gaussian import Gaussian, GaussianRNN

_CONCLUSIVE = 2**14  # entries: training shows in a matrix of that size
_ODDS_OF_FRESH = math.log(1e5)  # that a model is untrained, before its weights are seen
_ODDS_IF_STEPPED = math.log(30)  # the same for one that an optimiser seems to have stepped
_ODDS_OF_NEW_DRAW = math.log(1 / 30)  # and for one whose layers carry another prior
_FEWEST = 16  # entries, from which a parameter without a default shows its distribution
_WRITES = 16  # in place, which is more than an initialisation makes


@dataclass
class _Parameter:
    path: str
    values: Tensor
    slot: Slot
    """Its layer's own distribution."""
    layer: nn.Module
    is_carried: bool
    """The layer remembers its prior, so it may have been trained since."""

    @property
    def is_norm(self) -> bool:
        return isinstance(self.layer, nn.LayerNorm | nn.GroupNorm)

    @property
    def role(self) -> tuple[bool, bool]:
        return self.slot.fan_in is None, isinstance(self.layer, nn.Embedding)

    def draw(self) -> Draw:
        """The values as they are stored, which the NTK parameterization scales before they act."""
        values, padding = self.values, getattr(self.layer, "padding_idx", None)
        if padding is not None and len(values) > 1 and not values[padding].any():
            values = torch.cat([values[:padding], values[padding + 1 :]]).detach()
            values.requires_grad_(self.values.requires_grad)
        shape = next((w.shape for w in self.layer.parameters() if w.ndim > 1), (1, 1))
        shape = self.values.shape if self.values.ndim > 1 else shape
        fans = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        return Draw(values, self.slot.stored(), fans)

    def with_distribution(self, found: Distribution) -> Slot:
        padding = getattr(self.layer, "padding_idx", None)
        draws_padding = padding is not None and bool(self.values[padding].any())
        slot = replace(self.slot, draws_padding=draws_padding)
        return slot if found == slot.stored() else slot.storing(found)


class _Unexplained(Exception):
    """Holds the parameter and the reason."""


def seems_stepped(weight: Tensor) -> bool:
    """A small model's values hardly show training, but torch counts the writes to them."""
    return not weight.is_inference() and writes_to(weight) > _WRITES


def is_of_zoo(layer: nn.Module) -> bool:
    """Whether it is one of our layers or models, whose initialisation is known after training."""
    return type(layer).__module__.startswith(("zoo.models", "zoo.layers"))


def initial_slots(
    model: nn.Module, priors: Priors, within: tuple[str, ...] = ("",), allow_copies: bool = False
) -> dict[str, Slot]:
    """The distribution of each parameter that has a slot, by its path without wrappers.

    Args:
        model: Its weights are read, except where `priors` state their distribution.
        priors: The user's options. They are not applied to the result.
        within: Only the parameters whose paths start with one of these are read.
        allow_copies: Layers may have equal weights, as where they will be drawn again.

    Raises:
        NoTwinError: No initialisation explains a parameter, and nothing states its prior.
    """
    by_path: dict[str, _Parameter] = {}
    for each in _parameters(model, "", False, set()):  # a layer may speak for its child's
        by_path.setdefault(each.path, each)
    parameters = list(by_path.values())
    found = {parameter.path: parameter.slot for parameter in parameters}
    unstated = [
        p
        for p in parameters
        if p.path.startswith(within) and p.values.numel() and not p.values.is_meta
        if p.is_norm or priors.std_of(p.slot) is None
    ]
    is_all_stated = priors.w_std is not None and priors.b_std is not None
    try:
        if not allow_copies:
            _require_no_copies([p for p in unstated if not p.is_norm])
        for norm in (p for p in unstated if p.is_norm and not p.is_carried):
            found[norm.path] = _constant(norm, is_all_stated)
        found |= _inferred([p for p in unstated if not (p.is_norm or p.is_carried)])
    except _Unexplained as error:
        parameter, reason = error.args
        raise NoTwinError(
            f"No twin for {parameter.path!r}: {reason}. A twin describes a network before "
            "training: pass a new model, or state the prior by giving w_std and b_std to "
            "zoo.infinite_width or zoo.parameterize."
        ) from None
    return found | _drawn_again([p for p in unstated if p.is_carried])


def bare_slot(values: Tensor, name: str) -> Slot:
    """The distribution of a parameter that no layer has drawn, from its values alone.

    Raises:
        NoTwinError: They are neither constant nor independent draws, or too few to tell. The
            message is a clause whose subject is `name`.
    """
    entries = values.detach().flatten()
    if not entries.is_complex() and (entries == entries[0]).all():
        return Slot(0.0, None, "constant", float(entries[0]))
    if len(entries) < _FEWEST:
        raise NoTwinError(f"{name} has too few entries to tell how they were drawn")
    if not entries.is_complex() and entries.isfinite().all():
        matrix = values if values.ndim == 2 else entries
        draw = Draw(matrix, Distribution("normal", 0.0), (matrix.shape[-1], len(matrix)))
        found = draw.evident() or Pool([draw]).distributions()[0]
        if draw.fits(found):
            return Slot(found.variance, None, found.family)
    raise NoTwinError(
        f"{name} is neither constant, nor independent normal, uniform or truncated normal draws "
        "of mean zero"
    )


def _parameters(
    layer: nn.Module, path: str, is_ours: bool, seen: set[nn.Module]
) -> Iterator[_Parameter]:
    layer = unwrapped(layer)
    if layer in seen:
        return
    seen.add(layer)
    is_ours = is_ours or is_of_zoo(layer)
    is_carried = is_ours or isinstance(layer, Gaussian | GaussianRNN) or "initial" in vars(layer)
    own = dict(layer.named_parameters())
    for name, slot in slots(layer).items():
        if name in own:  # pruning renames a weight
            yield _Parameter(path + name, own[name], slot, layer, is_carried)
    for name, child in layer.named_children():
        yield from _parameters(child, f"{path}{name}.", is_ours, seen)


def _require_no_copies(parameters: list[_Parameter]) -> None:
    owners: dict[tuple[float, ...], str] = {}
    for parameter in (p for p in parameters if p.slot.fan_in):
        start = tuple(parameter.values.detach().flatten()[-16:].tolist())
        if len(set(start)) >= 4 and owners.setdefault(start, parameter.path) != parameter.path:
            raise NoTwinError(
                f"No twin for {parameter.path!r}: it is a copy of {owners[start]!r}, so their "
                "layers are not independent. zoo.parameterize(model) draws each anew."
            )


def _constant(norm: _Parameter, may_be_trained: bool) -> Slot:
    first = norm.values.detach().flatten()[0]
    if (norm.values == first).all():
        return replace(norm.slot, mean=float(first))
    if may_be_trained:
        return norm.slot
    raise _Unexplained(norm, "a normalisation's gain and bias must start as constants")


def _inferred(parameters: list[_Parameter], is_suspect: bool = False) -> dict[str, Slot]:
    """With `is_suspect`, passing every test is no proof against training, at any size."""
    draws = {p.path: p.draw() for p in parameters}
    for parameter in parameters:
        if not math.isfinite(draws[parameter.path].mean_square):
            raise _Unexplained(parameter, "it holds NaN or infinity")
    found = {path: evident for path, draw in draws.items() if (evident := draw.evident())}
    constants = {distribution.mean: distribution for distribution in found.values()}
    for path, draw in draws.items():  # one entry alone looks like any draw
        if draw.size == 1 and draw.values[0] in constants:
            found[path] = constants[draw.values[0]]
    may_be_trained = not any(draws[path].is_trained for path in found)
    odds = _ODDS_IF_STEPPED if any(seems_stepped(p.values) for p in parameters) else _ODDS_OF_FRESH
    odds = _ODDS_OF_NEW_DRAW if is_suspect else odds
    defaults = {path for path in draws if draws[path].looks_default()}
    for role in dict.fromkeys(p.role for p in parameters):
        paths = [p.path for p in parameters if p.role == role and p.path not in found]
        if defaults.issuperset(paths):
            found |= {path: draws[path].default for path in paths}
            # Training would have moved these beyond their bounds.
            bounded = (draws[path] for path in paths if draws[path].default.family == "uniform")
            may_be_trained &= sum(draw.size for draw in bounded if draw.is_trained) < 16
        else:
            pool = Pool([draws[path] for path in paths])
            found |= zip(paths, pool.distributions(), strict=True)
            odds += pool.evidence - pool.trained_evidence
    for parameter in parameters:
        draw, distribution = draws[parameter.path], found[parameter.path]
        if distribution.mean and parameter.slot.fan_in:
            raise _Unexplained(parameter, "all its weights are equal, so its channels are too")
        is_tested = parameter.path in defaults and distribution == draw.default
        if not (is_tested or draw.fits(distribution)):
            raise _Unexplained(
                parameter,
                "its values are no independent normal, uniform or truncated normal draws of mean "
                "zero, nor a random orthogonal matrix, nor constant",
            )
    is_conclusive = any(draw.size >= _CONCLUSIVE for draw in draws.values()) and not is_suspect
    changed = [p for p in parameters if found[p.path] != draws[p.path].default]
    is_open = changed and may_be_trained and not is_conclusive
    if is_open and odds < evidence_of_training(list(draws.values())):
        raise _Unexplained(changed[0], "each parameter has a scale of its own, as after training")
    return {p.path: p.with_distribution(found[p.path]) for p in parameters}


def _drawn_again(parameters: list[_Parameter]) -> dict[str, Slot]:
    """Layers keep the priors that they carry, unless their weights are clearly another draw."""
    random = [p for p in parameters if not p.is_norm]
    norms = [p for p in parameters if p.is_norm]
    try:
        gains = {norm.path: _constant(norm, False) for norm in norms}
        largest = max((p.values.numel() for p in random), default=0)
        if not any(_is_telling(p) for p in random):
            return gains
        found = _inferred(random, is_suspect=True)
    except _Unexplained:
        return {}
    is_new = (_is_new(p, found[p.path], p.values.numel() == largest) for p in random)
    return gains | found if any(is_new) or _is_one_scaled(random, found) else gains


def _is_telling(parameter: _Parameter) -> bool:
    """Whether `_is_new` can hold, which spares a trained model the inference."""
    draw = parameter.draw()
    if not math.isfinite(draw.mean_square):
        return False
    if evident := draw.evident():
        return evident[1:] != draw.default[1:] or evident.family == "orthogonal"
    return draw.is_matrix and not draw.looks_default()


def _is_new(parameter: _Parameter, slot: Slot, is_largest: bool) -> bool:
    """Training may grow a small layer and leave no other trace. It does none of these."""
    own = parameter.slot
    if slot.family == "constant":
        return bool(own.variance) or slot.mean != own.mean
    if slot.family not in (own.family, "normal") and parameter.values.numel() >= 256:
        return slot.family != "truncated" or is_largest
    if not (own.variance and own.fan_in):
        return False
    growth = slot.variance / own.variance
    return growth < 0.1 or (is_largest and not 0.8 < growth < 1.25)


def _is_one_scaled(parameters: list[_Parameter], found: dict[str, Slot]) -> bool:
    """Training changes no matrix that much while it leaves the others, but may grow the last."""
    matrices = [p for p in parameters if p.slot.fan_in and p.slot.variance]
    changed = [p for p in matrices if not p.draw().looks_default()]
    if len(changed) != 1 or len(matrices) == 1 or seems_stepped(changed[0].values):
        return False
    growth = found[changed[0].path].variance / changed[0].slot.variance
    return growth < 0.5 or (growth > 2 and changed[0] is not matrices[-1])
