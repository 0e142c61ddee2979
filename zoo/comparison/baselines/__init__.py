"""Predictors without a network, which show what a network has to beat.

Their rows come in the order in which their files are imported here.
"""

# isort: off
from zoo.comparison.baselines import constant, vectors, functions, motion  # noqa: F401

# isort: on
from zoo.comparison.baselines.base import (
    BASELINES,
    Baseline,
    TooCostlyError,
    baselines_of,
    register,
)

__all__ = ["BASELINES", "Baseline", "TooCostlyError", "baselines_of", "register"]
