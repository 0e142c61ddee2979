"""The `twin` section of a recipe."""

from dataclasses import dataclass
from typing import Any

from zoo.inference.solvers import SolverOptions


@dataclass
class Twin(SolverOptions):
    """How `zoo compare` solves the twin.

    Args:
        ridge: Relative to the mean diagonal of the Gram matrix, which an intercept centres first.
            By default it is chosen on validation data.
        fit_intercept: Fit an unpenalised constant. Otherwise it is the papers' plain regression.
        max_train_samples: Solve the twin on at most this many samples, and train a network on them.
            Each window of a trajectory counts as one.
        max_test_samples: Test those two on at most this many samples.
        max_points: Give those two at most this many points of each sample.
        rank: Approximate each continuous convolution at this rank. The report states the error.
        assume_wide: Take a narrow hidden layer to widen too, and do not refuse it.
        store: The folder of its Gram matrices, which runs may share. By default a long job has one
            in its output folder.
        network: Other settings for that network, by dotted key: more epochs, or the nearest
            architecture that has a twin.
    """

    ridge: float | None = None
    fit_intercept: bool = True
    max_train_samples: int | None = None
    max_test_samples: int | None = None
    max_points: int | None = None
    rank: int | None = None
    assume_wide: bool = False
    store: str | None = None
    network: dict[str, Any] | None = None
