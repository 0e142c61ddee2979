"""The variance of a prediction from features, in the units of the kernel's prior.

It is that of Bayesian linear regression, penalty f^T (G + penalty I)^-1 f, with the intercept's
own. Features explain little of a sample far from the landmarks, so the rest of its prior variance,
k(x, x) - |f|^2, is added where the exact kernel gives it cheaply.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from zoo.inference.features.equations import Model
from zoo.inference.features.journal import Tensors
from zoo.inference.features.spectrum import Spectrum


class Variance(NamedTuple):
    """What a model keeps for its variances."""

    spectrum: Spectrum
    centre: Tensor
    penalty: float
    constant: float
    """The variance of the intercept."""

    @classmethod
    def of(cls, model: Model) -> Self:
        equations, penalty = model.equations, model.penalty
        constant = equations.has_intercept * penalty / equations.weight
        return cls(model.spectrum, equations.centre, penalty, constant)

    def __call__(self, features: Tensor, is_whole: bool = False) -> Tensor:
        """Return the variance of each row, or if `is_whole` their covariance."""
        form = self.spectrum.form(features.double() - self.centre, self.penalty, is_whole)
        return form.mul_(self.penalty).add_(self.constant)

    def state(self) -> Tensors:
        numbers = self.centre.new_tensor([self.penalty, self.constant])
        return self.spectrum.state() | {"centre": self.centre, "penalty_and_constant": numbers}

    @classmethod
    def from_state(cls, state: Tensors) -> Self:
        numbers = state["penalty_and_constant"].tolist()
        return cls(Spectrum.from_state(state), state["centre"], *numbers)


def unexplained(features: Tensor, prior: Tensor | None) -> Tensor:
    """Return what the features leave of each row's prior variance, or zeros if that is unknown."""
    if prior is None:
        return features.new_zeros(len(features), dtype=torch.float64)
    return (prior - features.double().square().sum(1)).clamp(min=0)
