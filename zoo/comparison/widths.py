"""How far a network is from its twin, and whether two widths have the same twin."""

import torch
from torch import Tensor

from zoo.comparison.predictions import tested
from zoo.comparison.setups import Setup
from zoo.data import batches
from zoo.kernels import Kernel
from zoo.report.results import Columns, Outcome, method_of


def twins_scores(twins: list[Outcome]) -> Columns:
    """As columns of a width's row."""
    scores: Columns = {
        twin.row.predictor + key: twin.row.scores[f"test{key}"]
        for twin in twins
        for key in ("", "_stderr")
        if f"test{key}" in twin.row.scores
    }
    if not twins:
        return {}
    details = twins[0].row.details
    return scores | {"approximate": details["approximate"], "method": method_of(details)}


def prediction_distance(network: Outcome, twin: Outcome) -> float:
    """Return how far their predictions for the test set are apart, as the task measures that."""
    triples = zip(network.predictions, twin.predictions, tested(network.data), strict=False)
    return network.task.cpu().mean_distance(triples)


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
