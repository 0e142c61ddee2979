"""A network without its weights: its registered name and its arguments."""

from collections.abc import Iterator
from dataclasses import asdict, replace

import torch
from torch import nn

from zoo.internals.modules import unwrapped
from zoo.layers.gaussian import Gaussian, Prior
from zoo.layers.mup import Ratios, own_ratios, set_ratios
from zoo.models.registry import create_model, origin_of
from zoo.runtime.documents import Document, Keywords
from zoo.runtime.seeding import kept_generators
from zoo.saving.spec import ArchitectureSpec
from zoo.saving.values import name_of, plain


def describe(model: nn.Module) -> ArchitectureSpec:
    """Return a network's spec. A user's network, or a changed one, gets one without a name."""
    model = unwrapped(model)
    priors, ratios = _priors(model), _ratios(model)
    own = ArchitectureSpec(None, priors, class_name=name_of(model), ratios=ratios or None)
    if (origin := origin_of(model)) is None:
        return own
    try:
        spec = ArchitectureSpec(origin[0], {}, _plain(origin[1]))
    except TypeError:
        return replace(own, changed="arguments")
    fresh = build(spec)
    ours, theirs = _outline(model), _outline(fresh)
    if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        return replace(own, changed=changed[0])
    initial = _priors(fresh)  # `zoo.parameterize` replaces them
    spec = spec if ratios == _ratios(fresh) else replace(spec, ratios=ratios)
    return replace(spec, priors={k: v for k, v in priors.items() if v != initial[k]})


def build(spec: ArchitectureSpec | None, model: nn.Module | None = None) -> nn.Module:
    """Return the network with random weights, drawn without using up the caller's random numbers.

    `model` stands in for the described one, and is checked as far as its weights cannot tell.
    """
    if spec is None:
        raise ValueError("It describes no network.")
    if model is not None:
        _require_like(model, spec)
        if not _ratios(model):  # muP has no multipliers, so a plain model holds its weights
            _set_ratios(model, spec)
        return model
    if spec.name is None:
        why = f"with its own {spec.changed!r}" if spec.changed else "which is not one of the zoo's"
        raise ValueError(
            f"Its network is a {spec.class_name}, {why}, and a file holds no code. Build one, and "
            f"pass it from Python: zoo.load(source, model={spec.class_name}(...))."
        )
    with kept_generators(), torch.device("cpu"):
        try:
            model = create_model(spec.name, **arguments_of(spec))
        except TypeError as error:
            raise ValueError(f"{error}. Upgrade continuum-zoo to load it.") from None
    set_priors(model, spec)
    return model


def set_priors(model: nn.Module, spec: ArchitectureSpec) -> None:
    """Give a network the priors that `zoo.parameterize` had given the described one."""
    for path, prior in spec.priors.items():
        model.get_submodule(path).prior = Prior(**prior)  # type: ignore[assignment]
    _set_ratios(model, spec)


def _set_ratios(model: nn.Module, spec: ArchitectureSpec) -> None:
    if spec.ratios is not None:
        set_ratios(unwrapped(model), {path: Ratios(*own) for path, own in spec.ratios.items()})


def arguments_of(spec: ArchitectureSpec) -> Keywords:
    """Return the arguments as the constructor takes them, with tuples and `Prior`s."""
    return {key: _argument(value) for key, value in spec.arguments.items()}


def differences(spec: ArchitectureSpec | None, model: nn.Module) -> list[str]:
    """List the arguments in which a network of the described architecture differs from the spec."""
    given = describe(model)
    if spec is None or given.name != spec.name:
        return []
    was, now = spec.arguments, given.arguments
    return [f"{k} was {was[k]!r} and is {now[k]!r}" for k in was if repr(was[k]) != repr(now[k])]


def _plain(arguments: Keywords) -> Keywords:
    return plain({k: asdict(v) if isinstance(v, Prior) else v for k, v in arguments.items()})


def _argument(value: object) -> object:
    if isinstance(value, dict):
        return Prior(**value)
    return tuple(map(_argument, value)) if isinstance(value, list) else value


def _require_like(model: nn.Module, spec: ArchitectureSpec) -> None:
    """The NTK parameterization scales the same weights, so they would load and be wrong."""
    built = None if spec.name is None else build(spec)
    if built is not None and bool(_ratios(built)) != bool(_ratios(model)):
        raise ValueError(
            "The network was saved with another parameterization than the given model's: only "
            "one of the two is muP. Build or parameterize the model as it was trained."
        )
    saved = spec.priors if built is None else _priors(built)
    saved, given = (
        {path: prior for path, prior in priors.items() if prior["parameterization"] == "ntk"}
        for priors in (saved, _priors(model))
    )
    for path in saved | given:
        if saved.get(path) != given.get(path):
            was, now = (side.get(path, "the standard one") for side in (saved, given))
            raise ValueError(
                f"The layer {path!r} was saved with another parameterization, {was}, than the "
                f"given model's, {now}. Pass the model through zoo.parameterize as it was trained."
            )


def layers_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """By their paths without the wrappers of DDP and of the compiler."""
    module = unwrapped(module)
    yield path, module
    for name, child in module.named_children():
        yield from layers_of(child, f"{path}.{name}".lstrip("."))


def _priors(model: nn.Module) -> dict[str, Document]:
    layers = ((path, layer) for path, layer in layers_of(model) if isinstance(layer, Gaussian))
    return {path: plain(asdict(layer.prior)) for path, layer in layers}


def _ratios(model: nn.Module) -> dict[str, list[float]]:
    return {
        f"{path}.{name}".lstrip("."): list(ratios)
        for path, layer in layers_of(model)
        for name, ratios in own_ratios(layer).items()
    }


def _outline(model: nn.Module) -> Document:
    """Each layer's class, and its weights' shapes and its settings."""
    outline: Document = {}
    for path, layer in layers_of(model):
        shapes = {name: list(w.shape) for name, w in layer.named_parameters(recurse=False)}
        settings = {
            name: plain(value)
            for name, value in vars(layer).items()
            if _is_setting(value) and name != "training" and not name.startswith("_")
        }
        outline[path] = type(layer)
        outline |= {f"{path}.{name}".lstrip("."): v for name, v in (shapes | settings).items()}
    return outline


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str)
