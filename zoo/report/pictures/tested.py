"""The test samples of some outcomes, with their predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from zoo.data import batches
from zoo.report.results import Outcome


def on_same_samples(outcomes: list[Outcome]) -> list[Outcome]:
    """The twins and their own network, or else the network alone."""
    return [outcome for outcome in outcomes if outcome.data is outcomes[-1].data]


def by_samples(outcomes: list[Outcome]) -> list[list[Outcome]]:
    """The outcomes in groups that were tested on the same samples."""
    groups: dict[int, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(id(outcome.data), []).append(outcome)
    return list(groups.values())


def tested_batches(outcome: Outcome) -> Iterator[tuple[Any, Tensor]]:
    """Each batch of the test set, with its prediction."""
    loader = outcome.data.loader(outcome.data.splits.tests["test"])
    return zip(loader, outcome.predictions, strict=False)


def truths_and_predictions(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    pairs = [
        (batches.unpack(batch).targets.numpy(), prediction.float().numpy())
        for batch, prediction in tested_batches(outcome)
    ]
    truths, predictions = zip(*pairs, strict=True)
    return np.concatenate(truths), np.concatenate(predictions)
