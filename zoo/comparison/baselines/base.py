"""What a baseline is, and the list of them."""

from abc import abstractmethod

from zoo.comparison.predictors.base import Predictor


class Baseline(Predictor):
    """A simple predictor that is shown beside each network, on that network's test samples.

    A subclass gives `label`, `applies`, `fit` and `predict`, and is decorated with `register`.
    """

    kind = "baseline"
    is_scored_on_all_splits = False

    @abstractmethod
    def applies(self) -> bool:
        """Tell whether it suits the task and the data of `self.setup`."""


BASELINES: list[type[Baseline]] = []
"""All that are registered, in the order of their rows."""


def register(baseline: type[Baseline]) -> type[Baseline]:
    """Add a class to every comparison that it applies to."""
    BASELINES.append(baseline)
    return baseline
