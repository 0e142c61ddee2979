"""Links: a last softmax, log-softmax or sigmoid, which belongs to the loss and not to the twin."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from zoo.data import batches

Link = Literal["softmax", "log_softmax", "sigmoid"]

_SPELLINGS: dict[Link, list[object]] = {
    "softmax": [nn.Softmax, nn.Softmax2d],
    "log_softmax": [nn.LogSoftmax],
    "sigmoid": [nn.Sigmoid, torch.sigmoid_, Tensor.sigmoid_, torch.special.expit],
}
LINKS: dict[Any, Link] = {
    target: link
    for link, targets in _SPELLINGS.items()
    for target in (*targets, *(getattr(home, link) for home in (torch, Tensor, F)))
}
"""Each module class, function and tensor method that is one."""

_MOVES = ("flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze")
AFTER_LINK = {
    *(getattr(home, name) for home in (torch, Tensor) for name in _MOVES),
    *(Tensor.view, Tensor.contiguous, Tensor.__getitem__),
}
"""The calls that may come between a link and the output, since they change no entry."""


class _Following(TorchFunctionMode):
    """Keeps the logits of each tensor that a link gives, by its id and beside the tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, tuple[Tensor, Link, Tensor]] = {}

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        logits = (args[0] if args else kwargs["input"]).clone() if func in LINKS else None
        result = func(*args, **kwargs)
        if logits is not None:
            self.found[id(result)] = result, LINKS[func], logits
        elif func in AFTER_LINK and args and id(args[0]) in self.found:
            _, link, logits = self.found[id(args[0])]
            func = Tensor.reshape if func is Tensor.view else func
            self.found[id(result)] = result, link, func(logits, *args[1:], **kwargs)
        elif getattr(func, "__name__", "").endswith("_") and id(result) in self.found:
            del self.found[id(result)]  # it was changed in place
        return result


class Logits(nn.Module):
    """A model without its link, if it has one. It shares the model's weights, and traces nothing.

    Attributes:
        link: The one that the last call has left out, or None.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self.link: Link | None = None

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        with _Following() as following:
            output = batches.call(self.model, args[0] if args else kwargs)
        _, self.link, logits = following.found.get(id(output), (None, None, output))
        return logits


@torch.no_grad()
def link_of(model: nn.Module, x: batches.Inputs) -> Link | None:
    """Run a model on a few samples, as it is, and name the link that it ends with."""
    logits = Logits(model)
    batches.call(logits, x)
    return logits.link


def without_link(model: nn.Module, x: batches.Inputs) -> nn.Module:
    """Return the model's `Logits` if it has a link on these samples, and otherwise the model."""
    return Logits(model) if link_of(model, batches.take(x, slice(2))) else model
