"""How far a network is from its twin, and whether two widths have the same twin."""

import torch
from torch import Tensor

from zoo.comparison.predictions import tested
from zoo.comparison.setups import Setup
from zoo.data import batches
from zoo.kernels import Kernel
from zoo.report.results import Columns, Outcome
from zoo.tasks import Classification, OperatorRegression, Regression, Segmentation


def twins_scores(twins: list[Outcome]) -> Columns:
    """As columns of a width's row."""
    scores: Columns = {
        twin.row.predictor + key: twin.row.scores[f"test{key}"]
        for twin in twins
        for key in ("", "_stderr")
        if f"test{key}" in twin.row.scores
    }
    return scores and scores | {"approximate": twins[0].row.details["approximate"]}


def prediction_distance(network: Outcome, twin: Outcome) -> float:
    """On the test set: the share of classes that differ, or else the error if the twin were true.

    Logits and a regression on one-hot targets have no common scale, so only classes are compared.
    """
    task, gaps = network.task.cpu(), []
    is_root = isinstance(task, Regression)
    for ours, theirs, batch in zip(
        network.predictions, twin.predictions, tested(network.data), strict=False
    ):
        if isinstance(task, Classification | Segmentation):
            gaps.append(ours.argmax(1) != theirs.argmax(1))
        elif isinstance(task, OperatorRegression):
            gaps.append(task.errors(ours, (batch[0], theirs, batch[2]))[0])
        else:
            squares = (ours - theirs).square()
            gaps.append(squares.mean(1) if is_root else squares.sum(1).sqrt())
    mean = torch.cat(gaps).double().mean().item()
    return mean**0.5 if is_root else mean


@torch.no_grad()
def signature(kernel: Kernel, setup: Setup) -> Tensor:
    """Both kernels on a few samples, without their scale, which a relative ridge ignores."""
    batch = next(iter(setup.data.loader(setup.task.twin_samples(setup.data.splits))))
    x = batches.take(setup.task.twin_example(batch)[0], slice(4))
    images = []
    for gram in kernel(x, dtype=torch.float64):
        generator = torch.Generator().manual_seed(0)
        image = gram @ torch.randn(gram.shape[1], 4, generator=generator, dtype=torch.float64)
        images.append(image / image.norm())
    return torch.stack(images)


def is_same_twin(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() < 1e-6)
