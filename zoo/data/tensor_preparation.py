"""The way from a user's arrays to a model that was trained on such arrays."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.data.arrays import as_tensor, require_finite
from zoo.data.preparation import Preparation
from zoo.data.steps import through, viewing
from zoo.errors import DataError


@dataclass(frozen=True, eq=False)
class Cast:
    """Inputs in the model's type, less any `offset`, which goes before they are rounded."""

    dtype: torch.dtype
    offset: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return (x if self.offset is None else x.double() - self.offset).to(self.dtype)


@dataclass(frozen=True, eq=False)
class TensorPreparation(Preparation):
    kind = "tensors"

    view: str
    shape: list[int]
    """Of one sample."""
    double: bool
    """Whether the model was trained in float64."""
    tokens: bool = False
    """Whether the model takes integers."""
    offset: Tensor | None = None
    """What is subtracted from each sample, in float64."""

    def samples(self, values: object) -> Tensor:
        """One sample or many, as [samples, *shape] in the model's type."""
        x = as_tensor("the input", values)
        if list(x.shape) == self.shape:
            x = x[None]
        elif self.shape == [1] and x.ndim < 2:
            x = x.reshape(-1, 1)
        if list(x.shape[1:]) != self.shape:
            raise DataError(
                f"the input has the shape {list(x.shape)}, and the model takes one sample of the "
                f"shape {self.shape}, or many along a first axis."
            )
        if not self.tokens:
            x = Cast(torch.float64 if self.double else torch.float32, self.offset)(x)
        require_finite("the input", x)
        if self.tokens and (fractions := x[x != x.long()]).numel():
            raise DataError(f"the input holds {fractions[0]:g}, and the model takes whole numbers.")
        return x.long() if self.tokens else x

    def batch(self, x: Tensor) -> tuple[Tensor]:
        return (through(viewing(self.view), x),)
