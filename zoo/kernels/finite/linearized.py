"""A network made linear in its weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from zoo.data import batches
from zoo.internals.autograd import without_checkpoints
from zoo.kernels.finite.modes import Steady, normalised, statistics_of, switch_off_noise
from zoo.kernels.finite.unfused import forward_mode
from zoo.kernels.inspecting import unwrapped_copy

Weights = tuple[Tensor, ...]


class Linearized(nn.Module):
    """f(x; w0) + df/dw (w - w0). Its NTK is the model's at w0, and never moves."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = unwrapped_copy(model, {}), model.training
        self.view = getattr(model, "view", None)
        trained = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        self._names = list(trained)
        self.changes = nn.ParameterList(torch.zeros_like(weight) for weight in trained.values())
        self.model.requires_grad_(False)
        self._following = [module for module in self.model.modules() if module.training]
        self._has_run = False
        for module in self._following:  # running statistics are linear in the weights too
            for name in "running_mean", "running_var":
                if (running := getattr(module, name, None)) is not None:
                    module.register_buffer(f"{name}_change", torch.zeros_like(running))

    def train(self, mode: bool = True) -> Self:
        """Set the mode of those modules that were in training mode, and make no noise in it."""
        super().train(False)
        self.training = mode
        for module in self._following:
            module.training = mode
        return self

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        def output(*weights: Tensor) -> Tensor:
            named = dict(zip(self._names, weights, strict=True))
            with without_checkpoints(), _LinearStatistics(self._following):
                return torch.func.functional_call(self.model, named, args, kwargs)

        start, has_gradients = (
            tuple(map(self.model.get_parameter, self._names)),
            torch.is_grad_enabled(),
        )
        # Inference mode has no derivatives of any kind.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            forward_mode(self.model),
        ):
            if not self._has_run and (self.training or not self._following):
                self._switch_off_noise(args, kwargs)
            value, change = value_and_change(output, start, tuple(self.changes))
        return value if change is None else value + change

    def _switch_off_noise(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def run() -> Tensor:
            buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
            inputs = batches.map_tensors(Tensor.clone, (args, kwargs))
            return torch.func.functional_call(self.model, buffers, *inputs)

        switch_off_noise(self.model, run)
        self._following = [module for module in self._following if module.training]
        self._has_run = True


def value_and_change(function: Callable[..., Tensor], start: Weights, changes: Weights) -> Any:
    """Return the value and its change, by whichever of torch's two forward modes takes the model.

    Only dual tensors allow `torch.autograd.grad` and updates of buffers. Only `torch.func` nests
    with its own `vmap`, `jvp` and `hessian`.
    """
    try:
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, start, changes)))
    except RuntimeError:
        return torch.func.jvp(function, start, changes)


class _LinearStatistics(Steady):
    """Averages the change in a batch's statistics too, so that eval mode has what was trained."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self._changes = {
            module.get_buffer(name.removesuffix("_change")): change
            for module in modules
            for name, change in module.named_buffers(recurse=False)
            if name in ("running_mean_change", "running_var_change")
        }

    def batch_norm(self, x: Tensor, *running: Tensor, **options: Any) -> Tensor:
        if running[0] not in self._changes:
            return super().batch_norm(x, *running, **options)
        if not options["training"]:
            mean, variance = (forward_ad.make_dual(part, self._changes[part]) for part in running)
            return normalised(x, (mean, variance), options)
        mean, variance = statistics_of(x)
        count = x.numel() / x.shape[1]
        for average, now in zip(running, (mean, variance * count / (count - 1)), strict=True):
            for buffer, part in zip(
                (average, self._changes[average]), forward_ad.unpack_dual(now), strict=True
            ):
                if part is not None:
                    buffer.lerp_(part.detach().to(buffer), options["momentum"])
        return normalised(x, (mean, variance), options)


def linearize(model: nn.Module) -> nn.Module:
    """Return a trainable copy that is linear in its weights: f(x; w0) + df/dw (w - w0).

    It is taken about the present weights w0, in the model's present mode and without dropout. A
    BatchNorm in training mode uses each batch's statistics, and their running average after
    `eval()`. A module in eval mode stays in it.

    Args:
        model: Any module that returns one tensor. It is left as it was.

    Returns:
        A module that is called as the model is. Its trainable parameters are w - w0, which start
        at zero, and its NTK stays `empirical_ntk(model, ...)` however it is trained.

    Example:
        >>> linear = zoo.linearize(model)
        >>> torch.allclose(linear(x), model(x))
        True
    """
    return Linearized(model)
