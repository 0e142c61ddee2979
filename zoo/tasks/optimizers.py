"""Muon for a whole network, whatever the shapes of its parameters."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT


class Muon(Optimizer):
    """Steps matrices by `torch.optim.Muon`, and by AdamW the biases and gains that it refuses.

    Muon's steps are scaled to the size of AdamW's, so that one learning rate serves both.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        weight_decay: Decoupled from the gradient, as in AdamW.
        momentum: Of the matrices' gradients.

    Example:
        >>> task = zoo.tasks.Classification(torch.nn.Linear(4, 3), optimizer=zoo.tasks.Muon)
    """

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.9
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            shared = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            parts: list[Optimizer] = []
            if matrices := [weight for weight in group["params"] if weight.ndim == 2]:
                own = {"momentum": group["momentum"], "adjust_lr_fn": "match_rms_adamw"}
                parts.append(torch.optim.Muon(matrices, **shared, **own))
            if others := [weight for weight in group["params"] if weight.ndim != 2]:
                parts.append(torch.optim.AdamW(others, **shared))
            for part in parts:  # made anew, so that all state and settings are this optimiser's
                part.state = self.state
                part.step()
        return loss
