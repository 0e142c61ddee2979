"""The Lovász-softmax loss (Berman et al. 2018), which stands in for 1 - mIoU."""

import torch
from torch import Tensor

from zoo.internals.functorch import is_transformed


def lovasz_softmax(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean over the classes present of the Lovász extension of 1 - IoU.

    For a class, the errors e_i = |[y_i = c] - p_ic| are sorted from the largest, and its loss is
    sum_i e_i (J_i - J_(i-1)), where J_i is 1 - IoU if just the first i points are wrong. So for
    probabilities that are all 0 or 1 it is 1 - IoU itself.

    Args:
        logits: `[points, classes]`.
        labels: `[points]`, each a class.
    """
    classes = torch.arange(logits.shape[1], device=labels.device)
    probabilities = logits.softmax(1).T
    if labels.is_cpu:  # sorting is the cost here, and on a GPU it is the wait for this choice
        classes = labels.unique()
        probabilities = probabilities[classes]
    is_true = labels == classes[:, None]
    errors = (is_true.to(probabilities.dtype) - probabilities).abs()
    with torch.no_grad():
        order = _largest_first(errors)
        missed = is_true.gather(1, order).cumsum(1, dtype=torch.int32)
        true = missed[:, -1:]
        wrong = torch.arange(1, len(labels) + 1, dtype=torch.int32, device=labels.device)
        losses = wrong.double() / (true + wrong - missed)  # neighbours differ by 1 / points
        steps = losses.diff(prepend=losses.new_zeros(len(classes), 1)) * (true > 0)
        weights = torch.empty_like(errors).scatter_(1, order, steps.to(errors.dtype))
    return (errors * weights).sum() / true.count_nonzero()


def _largest_first(errors: Tensor) -> Tensor:
    if errors.is_cpu and errors.dtype == torch.float32 and not is_transformed():
        return torch.from_numpy(errors.neg().numpy().argsort(1))  # six times as fast
    return errors.argsort(1, descending=True)
