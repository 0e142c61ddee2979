"""What a model of functions knows of the grids that it was trained on."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from zoo.data.functions.preparation import (
    FunctionPreparation,
    Place,
    domain_of,
    grid_on,
    has_shape,
    unplaced_grid,
)
from zoo.data.functions.quadrature import same_axes
from zoo.data.preparation import DataSpec
from zoo.layers.functions.interpolation import is_periodic, regridded
from zoo.layers.functions.sampling import Box, Points
from zoo.task_models.function_views import Inputs


def preparation_in(trained_on: DataSpec | None) -> FunctionPreparation | None:
    preparation = trained_on and trained_on.preparation
    return preparation if isinstance(preparation, FunctionPreparation) else None


def usual_points(trained: FunctionPreparation | None, values: Tensor) -> Points | None:
    """The grid that values without points lie on: one that lies as training's did."""
    if trained is None or trained.points["axes"] is None or trained.view != "grid":
        return None
    place, shape = trained.points, values.shape[-len(trained.points["axes"]) :]
    if "points" in trained.unplaced and not has_shape(place, shape):
        mend = "For another resolution, train it with data.spacing, or give `predict` the spacing:"
        raise ValueError(
            f"These are {list(shape)} points, but {unplaced_grid(place['shape'], mend)}"
        )
    if (axes := grid_on(place, shape)) is None:
        raise ValueError("The model was trained on an uneven grid, so it needs this one's points")
    return tuple(axis.to(values.device) for axis in axes)


@dataclass(frozen=True)
class Detour:
    """The way from a caller's grid to the one on which a stepper has learnt its step, and back.

    A coarse grid's interpolant damps the high modes, and training makes up for that. On a finer
    grid the same step overshoots, and an overshoot that is repeated grows without bound.
    """

    place: Place
    points: tuple[Tensor, ...]
    periodic: bool

    @classmethod
    def of(cls, trained: FunctionPreparation | None, x: Inputs, model: nn.Module) -> Self | None:
        """None if the model can take `x` as it is."""
        if not (
            trained and trained.history and trained.is_on_whole_grid and trained.view == "grid"
        ):
            return None
        place, points, weights = trained.points, x.get("points"), x.get("weights")
        box = Box(place["domain"])
        points = box.uniform_grid(x["values"]) if points is None else points
        if isinstance(points, Tensor) or (isinstance(weights, Tensor) and not weights.all()):
            raise ValueError(
                "The stepper has learnt its step on a whole grid, and may be unstable with a mask "
                "or at scattered points. Give it a whole grid, or train it on such data."
            )
        if not torch.compiler.is_exporting():
            if weights is None and same_axes(points, place["axes"], box.bounds):
                return None
            box.read(x["values"], points)
            if not all((axis.diff() > 0).all() for axis in points):
                raise ValueError("A grid's coordinates must rise strictly along each axis")
        if callable(limit_of := getattr(model, "limit_of", None)):  # a saved twin
            model = limit_of() or model
        return cls(place, tuple(points), is_periodic(model))

    def there(self, x: Inputs) -> Inputs:
        """The same functions on the training grid, where they are also asked for."""
        axes = tuple(axis.to(x["values"].device) for axis in self.place["axes"])
        moved = {
            name: regridded(x[name], self.points, axes, domain_of(self.place), self.periodic)
            for name in ("values", "forcing")
            if name in x
        }
        return moved | {"points": axes, "queries": axes}

    def back(self, values: Tensor) -> Tensor:
        """From the training grid to the caller's."""
        place = self.place
        return regridded(values, place["axes"], self.points, domain_of(place), self.periodic)
