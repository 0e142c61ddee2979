"""Which of a network's weights and running statistics training leaves as they are."""

from collections.abc import Mapping

from torch import nn

from zoo.internals.module_state import forward_pre_hooks
from zoo.saving import architecture
from zoo.saving.architecture import layers_of


def hold_statistics(layer: nn.Module) -> None:
    """Keep a normalisation's running statistics where they are, in training too."""
    if not _is_held(layer):
        layer.register_forward_pre_hook(_evaluate)


def describe(model: nn.Module) -> dict[str, list[str]]:
    """Empty where all is frozen too, as `LightningModule.freeze` leaves it for predicting."""
    weights = _weights(model)
    frozen = [name for name, weight in weights.items() if not weight.requires_grad]
    if not 0 < len(frozen) < len(weights):
        return {}
    held = [path for path, layer in layers_of(model) if _is_held(layer)]
    return {"weights": frozen, "statistics": held}


def freeze(model: nn.Module, described: Mapping[str, list[str]]) -> None:
    """Freeze what was frozen in the described network."""
    for name, weight in _weights(model).items():
        if name in described.get("weights", ()):
            weight.requires_grad_(False)
    for path, layer in layers_of(model):
        if path in described.get("statistics", ()):
            hold_statistics(layer)


def thawed(model: nn.Module) -> nn.Module:
    """The same network, of the zoo's, in which only what its arguments freeze is frozen."""
    if not describe(model):
        return model
    for layer in model.modules():
        hooks = forward_pre_hooks(layer)
        for key in [key for key, hook in hooks.items() if hook is _evaluate]:
            del hooks[key]
    fresh = architecture.build(architecture.describe(model))
    freeze(model.requires_grad_(), describe(fresh))
    return model


def _weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: weight
        for path, layer in layers_of(model)
        for name, weight in layer.named_parameters(path, recurse=False)
    }


def _is_held(layer: nn.Module) -> bool:
    return _evaluate in forward_pre_hooks(layer).values()


def _evaluate(layer: nn.Module, _: object) -> None:
    layer.training = False  # before each call, since any `train()` above would undo it
