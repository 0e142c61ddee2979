"""The labels that a loss leaves out. Scores and twins leave them out too."""

import copy
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from zoo.runtime.seeding import kept_generators


class IgnoredLabels:
    """A loss states its `ignore_index`, or else is asked: an ignored label has no gradient."""

    def __init__(self) -> None:
        self._asked: tuple[object, int] | None = None
        self._answers: dict[int, bool] = {}

    def among(self, labels: Tensor, loss: Callable[..., Tensor], classes: int) -> Tensor:
        """Which of the labels are ignored."""
        if (stated := ignore_index_of(loss)) is not None:
            return labels == stated
        if isinstance(loss, nn.MSELoss):
            return torch.zeros_like(labels, dtype=torch.bool)
        if self._asked != (loss, classes):
            self._asked, self._answers = (loss, classes), _ask(loss, classes, [], labels.device)
        for label in set(labels.unique().tolist()).difference(self._answers):
            # On a GPU, a label that is no class and not ignored would end the process.
            self._answers[label] = _ask(loss, classes, [label], torch.device("cpu"))[label]
        ignored = [label for label, is_ignored in self._answers.items() if is_ignored]
        return torch.isin(labels, labels.new_tensor(ignored))


def ignore_index_of(loss: object) -> int | None:
    """That of a module such as `CrossEntropyLoss`, or of a `functools.partial`."""
    index = getattr(loss, "keywords", {}).get("ignore_index", getattr(loss, "ignore_index", None))
    return index if isinstance(index, int) else None


@torch.inference_mode(False)
@torch.enable_grad()
def _ask(
    loss: Callable[..., Tensor], classes: int, others: list[int], device: torch.device
) -> dict[int, bool]:
    """Whether each class, and each of the other labels, leaves the loss without a gradient."""
    labels = [*range(classes), *others]
    loss = copy.deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss
    for dtype in torch.float32, torch.float64:
        # A loss may refuse a label. A subclass of the task may hand it other things altogether.
        with suppress(Exception), kept_generators():
            logits = torch.zeros(len(labels), classes, dtype=dtype, device=device).requires_grad_()
            value = loss(logits, torch.tensor(labels, device=device))
            counts = torch.autograd.grad(value, logits)[0].any(1)
            return dict(zip(labels, (~counts & counts.any()).tolist(), strict=True))
    return dict.fromkeys(labels, False)
