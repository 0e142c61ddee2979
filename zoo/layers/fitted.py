"""Layers that are fitted once to the training data, before any training, and then stay fixed."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from zoo.data import batches


class FittedLayer(nn.Module, ABC):
    """A layer without parameters, whose buffers are statistics of its inputs on the training data.

    A subclass gives `fit` and `transform`, and fills its floating-point buffers with NaN until it
    is fitted. Tasks and commands fit it before they train the network or derive its twin. The
    buffers are saved with the weights, and a loaded layer is not fitted again.
    """

    _is_known_fitted = False

    @property
    def is_fitted(self) -> bool:
        """Whether the buffers hold numbers, however they got them."""
        if not self._is_known_fitted:  # reading them would make a GPU wait at every step
            self._is_known_fitted = not any(buffer.isnan().any() for buffer in self.buffers())
        return self._is_known_fitted

    @abstractmethod
    def fit(self, x: Tensor) -> None:
        """Fill the buffers, from a batch of the layer's inputs."""

    @abstractmethod
    def transform(self, x: Tensor) -> Tensor:
        """Return the fitted layer's output."""

    def forward(self, x: Tensor) -> Tensor:
        if not (torch.compiler.is_compiling() or self.is_fitted):
            raise RuntimeError(
                f"{type(self).__name__} is not fitted to any data yet. Call "
                "zoo.layers.fit_layers(model, x) with training samples, before deriving a twin"
            )
        return self.transform(x)


def unfitted_layers(model: nn.Module) -> list[FittedLayer]:
    return [m for m in model.modules() if isinstance(m, FittedLayer) and not m.is_fitted]


def fitted_state(model: nn.Module) -> dict[str, Tensor]:
    """The part of a model's `state_dict` that its twin depends on, though it has no weights."""
    layers = ((path, m) for path, m in model.named_modules() if isinstance(m, FittedLayer))
    return {name: buffer for path, layer in layers for name, buffer in layer.named_buffers(path)}


class _AllFitted(Exception):
    """Ends the forward pass, of which nothing more is needed."""


@torch.no_grad()
def fit_layers(model: nn.Module, x: batches.Inputs) -> nn.Module:
    """Fit each `FittedLayer` of a model that is not fitted yet, to what reaches it in eval mode.

    Args:
        model: It is changed in place.
        x: One batch of training samples, in the model's view. A thousand images are plenty.

    Returns:
        The model.

    Example:
        >>> images = torch.rand(20, 3, 8, 8)
        >>> whitening = zoo.layers.fit_layers(zoo.layers.PatchWhitening(3), images)
        >>> whitening(images).shape
        torch.Size([20, 27, 8, 8])
    """

    def fit(layer: FittedLayer, inputs: tuple[Tensor]) -> None:
        if not layer.is_fitted:
            layer.fit(*inputs)
        if not unfitted_layers(model):
            raise _AllFitted

    if not (hooks := [layer.register_forward_pre_hook(fit) for layer in unfitted_layers(model)]):
        return model
    modes = {module: module.training for module in model.modules()}
    try:
        args, kwargs = batches.arguments_for(model, x)
        model.eval()(*args, **kwargs)
    except _AllFitted:
        pass
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    return model
