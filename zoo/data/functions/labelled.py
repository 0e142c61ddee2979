"""Functions with a class or some numbers each, as a model takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data.functions.preparation import FunctionPreparation
from zoo.data.functions.quadrature import same_axes
from zoo.data.functions.samples import FunctionInputs, Pairs
from zoo.data.statistics import standardise
from zoo.errors import DataError


@dataclass(frozen=True, eq=False)
class LabelPreparation(FunctionPreparation):
    """It also standardises, since the tasks for classes and for numbers take inputs as they are."""

    kind = "labelled functions"

    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    weight_scale: float = 1.0
    has_shapes: bool = False
    """Whether a last channel of ones tells the model where a sample is."""

    @property
    def takes_grids(self) -> bool:
        return self.points["axes"] is not None

    def inputs(self, x: FunctionInputs) -> FunctionInputs | Tensor:
        """Return what the model is given, from a batch of pairs' inputs in their own units."""
        values, points, weights = x["values"], self.drawn_in(x)["points"], x.get("weights")
        ones = [1] * (values.ndim - 2)
        mean, std = (values.new_tensor(part).view(-1, *ones) for part in (self.mean, self.std))
        values = standardise(values, mean, std).float()
        if weights is not None:
            values = values.where(weights.unsqueeze(-1 - len(ones)) > 0, 0)
        if self.view == "vector":
            axes, domain = self.points["axes"], self.points["domain"]
            if not (axes and isinstance(points, tuple) and same_axes(points, axes, domain)):
                raise DataError(
                    "A model of vectors knows only one grid, on which all samples must lie. "
                    "Use a function machine, such as FunctionalNetwork."
                )
            return values.flatten(1)
        if weights is None:
            return {"values": values, "points": points}
        is_estimated = not (self.equal_weights or "weights" in self.keys)
        if is_estimated and isinstance(points, Tensor) and points.shape[-1] == 1:
            held = _held_to_the_ends(x["points"][..., 0], weights, *self.points["domain"][0])
            if self.has_shapes:  # the ones keep a sample's own range
                values[:, -1] *= (weights / held.where(held > 0, 1)).clamp(max=1)
            return {"values": values, "points": points, "weights": held}
        return {"values": values, "points": points, "weights": weights * self.weight_scale}


def _held_to_the_ends(points: Tensor, weights: Tensor, low: float, high: float) -> Tensor:
    """The points' cells in (low, high): a curve is cut at the ends, or keeps its value to them."""
    rising, order = points.where(weights > 0, torch.inf).sort(dim=-1, stable=True)
    middles = ((rising[..., 1:] + rising[..., :-1]) / 2).clamp(low, high)
    first, last = (torch.full_like(rising[..., :1], end) for end in (low, high))
    cells = middles.diff(prepend=first, append=last).to(weights)
    return torch.empty_like(cells).scatter_(-1, order, cells)


@dataclass(frozen=True, eq=False)
class Labelled(Dataset):
    """Indexing gives a batch `(x, y)`, even of one sample."""

    pairs: Pairs
    preparation: LabelPreparation
    classes: Tensor | None
    """The value that stands for each class in the file. None if the targets are numbers."""

    @property
    def samples(self) -> Tensor:
        return self.pairs.samples

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[FunctionInputs | Tensor, Tensor]:
        return self.__getitems__([index])

    def __getitems__(self, indices: Sequence[int]) -> tuple[FunctionInputs | Tensor, Tensor]:
        x, y, _ = self.pairs.__getitems__(indices)
        y = y[..., 0] if self.classes is None else (y[:, 0] == self.classes).long().argmax(1)
        return self.preparation.inputs(x), y
