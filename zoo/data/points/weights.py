"""Weights of the classes in a loss."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from zoo.errors import DataError

ClassWeights = Literal["inverse", "inverse_sqrt"] | list[float] | None
_POWERS = {"inverse": 1.0, "inverse_sqrt": 0.5}


def require_class_weights(rule: ClassWeights) -> ClassWeights:
    if isinstance(rule, str) and rule not in _POWERS:
        raise DataError(f"class_weights must be 'inverse', 'inverse_sqrt' or a list, not {rule!r}")
    return rule


def weigh_classes(rule: ClassWeights, labels: Iterable[np.ndarray], classes: int) -> dict:
    """The task's argument. Computed weights average 1 over the labels; an absent class gets 0."""
    if rule is None:
        return {}
    if not isinstance(rule, str):
        weights = np.asarray(rule, float)
        if weights.shape != (classes,) or not (weights >= 0).all() or not weights.any():
            raise DataError(
                f"class_weights needs {classes} numbers, none negative and not all 0, not {rule}"
            )
        return {"class_weights": weights.tolist()}
    counts = np.zeros(classes)
    for part in labels:
        counts += np.bincount(part[part >= 0], minlength=classes)
    if not counts.any():
        raise DataError("class_weights cannot be computed: every training point is ignored")
    weights = (counts > 0) / np.maximum(counts, 1) ** _POWERS[rule]
    return {"class_weights": (weights * counts.sum() / (weights @ counts)).tolist()}
