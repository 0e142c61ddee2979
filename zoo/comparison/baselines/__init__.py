"""Predictors without a network, which show what a network has to beat. Each file is listed here."""

from zoo.comparison.baselines import motion  # noqa: F401
from zoo.comparison.predictors.base import BASELINES, Baseline, register

__all__ = ["BASELINES", "Baseline", "register"]
