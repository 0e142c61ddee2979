"""Puts saved weights into a module: all of them, or none."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from zoo.internals.module_state import uncompiled
from zoo.internals.modules import is_wrapper
from zoo.layers.continuous_hidden import ContinuousHidden, expect_refinement

NO_WEIGHT = "_metadata"
"""Under this key neuraloperator's models add their arguments, and so code, to a `state_dict`."""
_LISTED = 12


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Its `state_dict`, under the names that it has without DDP's and the compiler's wrappers."""
    state = module.state_dict()
    return {name: state[key] for name, key in _keys(module).items()}


def load_weights(module: nn.Module, state: Mapping[str, Tensor], strict: bool = True) -> str:
    """It takes float64 from the weights. What does not fit is refused, or else is returned."""
    _expect_refinements(module, state)
    keys, own = _keys(module), module.state_dict()
    given = {_unwrapped(name, keys): value for name, value in state.items()}
    # A task's own buffers are statistics of the data, and take their shapes from the file.
    free = dict(module.named_buffers(recurse=False)) if hasattr(module, "trained_on") else {}
    misshapen = {
        name: f"{name} is {list(given[name].shape)} there and {list(own[key].shape)} here"
        for name, key in keys.items()
        if name in given and name not in free and isinstance(own[key], Tensor)
        if not nn.parameter.is_lazy(own[key]) and given[name].shape != own[key].shape
    }
    faults = [
        *misshapen.values(),
        *(f"{name} is missing there" for name in keys if name not in given),
        *(f"{name} has no place here" for name in given if name not in keys),
    ]
    listed = "".join(f"\n  {fault}" for fault in faults[:_LISTED])
    listed += f"\n  and {len(faults) - _LISTED} more" * (len(faults) > _LISTED)
    if misshapen or (faults and strict):
        raise ValueError(f"The saved weights do not fit the model:{listed}")
    weights = {id(weight) for weight in module.parameters()}
    held = module.state_dict(keep_vars=True)
    trained = [given[n] for n, key in keys.items() if n in given and id(held[key]) in weights]
    if trained and all(weight.dtype == torch.float64 for weight in trained):
        module.double()
    module.load_state_dict({keys[n]: value for n, value in given.items() if n in keys}, strict)
    return listed


def prefix_of(module: nn.Module, names: Iterable[str]) -> str:
    """Return what comes before the module's own `uncompiled` names, as `model.` or `net.` may."""
    own, found = _keys(module), Counter[str]()
    for name in map(uncompiled, names):
        parts = [f"{part}." for part in name.split(".")]
        for count in range(len(parts)):
            if "".join(parts[count:])[:-1] in own:
                found["".join(parts[:count])] += 1
    best = [prefix for prefix, count in found.items() if count == max(found.values())]
    if len(best) > 1:
        raise ValueError(f"It holds several such networks, under {best}. Save one alone.")
    return best[0] if best else ""


def _expect_refinements(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """A continuous layer has that buffer only if the saved one had, and if its weights fit."""
    given = {uncompiled(name): value for name, value in state.items()}
    layers = {path: m for path, m in module.named_modules() if isinstance(m, ContinuousHidden)}
    for name, key in _keys(module).items() if layers else ():
        layer = layers.get(key.removesuffix("readout.weight").rstrip("."))
        if layer and name in given and given[name].shape == layer.readout.weight.shape:
            expect_refinement(layer, given, name.removesuffix("readout.weight"))


def _keys(module: nn.Module) -> dict[str, str]:
    """From each name without wrappers to its key in the `state_dict`."""
    modules = module.named_modules(remove_duplicate=False)
    wrapped = {
        f"{path}.{next(layer.named_children())[0]}".lstrip(".")
        for path, layer in modules
        if is_wrapper(layer)
    }

    def name(key: str) -> str:
        parts = key.split(".")
        return ".".join(p for at, p in enumerate(parts, 1) if ".".join(parts[:at]) not in wrapped)

    return {name(key): key for key in module.state_dict() if key != NO_WEIGHT}


def _unwrapped(name: str, known: Mapping[str, str]) -> str:
    """A layer may really be called `module`, so that is dropped only where it has to be."""
    parts = uncompiled(name).split(".")
    fewer = (parts[:at] + parts[at + 1 :] for at, part in enumerate(parts) if part == "module")
    return next((found for p in (parts, *fewer) if (found := ".".join(p)) in known), name)
