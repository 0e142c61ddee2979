"""How far a network is from its twin, and whether two widths have the same twin."""

from functools import partial

import torch
from torch import Tensor

from zoo.comparison.predictions import tested
from zoo.comparison.predictors.twin import Twin
from zoo.data import batches
from zoo.report.results import Columns, Outcome, method_of

_EXACT_WORK, _RANK = 1e10, 32  # nanoseconds, and the features that stand in beyond them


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
def signature(twin: Twin) -> Tensor:
    """Both kernels on a few samples, without their scale, which a relative ridge ignores."""
    kernel, setup = twin.kernel, twin.setup
    if kernel.method == "monte_carlo":  # whose networks have that width
        return torch.tensor(float(sum(map(Tensor.numel, setup.task.model.parameters()))))
    batch = next(iter(setup.data.loader(setup.task.twin_samples(setup.data.splits))))
    x = batches.take(setup.task.twin_example(batch)[0], slice(4))
    if not twin.uses_features or kernel.cost(x).work <= _EXACT_WORK:
        products = [(gram.shape[1], gram.__matmul__) for gram in kernel(x, dtype=torch.float64)]
    else:  # equal kernels have equal features, at any rank
        features = kernel.features(("nngp", "ntk"), _RANK).fit(x)(x).values()
        products = [(len(z), partial(_through, z.double())) for z in features]
    images = []
    for rows, times in products:
        generator = torch.Generator().manual_seed(0)
        image = times(torch.randn(rows, 4, generator=generator, dtype=torch.float64))
        images.append(image / image.norm())
    return torch.stack(images)


def _through(features: Tensor, vectors: Tensor) -> Tensor:
    return features @ (features.T @ vectors)


def is_same_twin(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).norm() < 1e-6)
