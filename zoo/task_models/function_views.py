"""Sampled functions as a model takes them: as they are, as vectors, or as clouds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zoo.data import batches
from zoo.data.functions.quadrature import coordinate_dtype
from zoo.internals.compiler import uncompiled
from zoo.layers.functions.sampling import Box, Domain, Points
from zoo.layers.points.pyramid import Builder
from zoo.task_models.base import Model, transform_of

Inputs = dict[str, Any]
"""A function machine's arguments, with values that are [batch, channels, *points]."""


class AsFunctions:
    """What a function machine takes. The other views are its subclasses."""

    def call(self, model: Model, x: Inputs) -> Tensor:
        """The model's answer, as [batch, channels, *queries]."""
        return model(x)

    def example(self, x: Inputs, target: Tensor) -> tuple[batches.Inputs, Tensor]:
        """What the model is given, and `target` in the shape of its output."""
        return x, target


@dataclass
class AsVectors(AsFunctions):
    """All the values on one grid, to all the values on one grid. Each grid is its axes."""

    points: list[list[float]]
    queries: list[list[float]]

    def call(self, model: Model, x: Inputs) -> Tensor:
        return model(self._vectors(x)).unflatten(1, (-1, *map(len, self.queries)))

    def example(self, x: Inputs, target: Tensor) -> tuple[Tensor, Tensor]:
        # A twin leaves out whole rows only, so a masked point is asked for the mean.
        return self._vectors(x), target.nan_to_num().flatten(1)

    def _vectors(self, x: Inputs) -> Tensor:
        values = x["values"]
        if not (
            list(values.shape[2:]) == list(map(len, self.points))
            and _is_grid(x.get("points"), self.points)
            and _is_grid(x.get("queries"), self.queries)
        ):
            raise ValueError(
                "A model of vectors takes and gives the grid that it was trained on, and no other "
                f"points: from {list(map(len, self.points))} to {list(map(len, self.queries))}."
            )
        return values.flatten(1)


@dataclass
class AsClouds(AsFunctions):
    """A point for each value, whose features are the channels and its place in the domain.

    A convolution ignores translation, so without its place a point could not tell how far the
    boundary is. Points of weight 0 are left out.
    """

    domain: Domain
    transform: Callable | None

    def call(self, model: Model, x: Inputs) -> Tensor:
        clouds, used = self._clouds(x)
        rows = model(clouds)
        output = rows.new_zeros(*used.shape, rows.shape[1]).index_put((used,), rows)
        return output.movedim(-1, 1)

    def example(self, x: Inputs, target: Tensor) -> tuple[batches.Inputs, Tensor]:
        clouds, used = self._clouds(x)
        return clouds, target.movedim(1, -1)[used]

    @uncompiled
    def _clouds(self, x: Inputs) -> tuple[batches.Inputs, Tensor]:
        """The PyG Batch, and which of [batch, *points] it holds."""
        from torch_geometric.data import Batch, Data

        box, weights = Box(self.domain), x.get("weights")
        values, sampling = box.read(x["values"], x.get("points"), weights)
        places = sampling.centred().to(values)
        if "queries" in x:
            asked = box.locate(x["queries"], weights).centred().to(values)
            if asked.shape != places.shape or not torch.allclose(asked, places, atol=1e-6):
                raise ValueError("A model of clouds answers at its input's points only")
        used = torch.ones_like(values[:, 0], dtype=torch.bool)
        if isinstance(weights, Tensor):
            used = used & (weights != 0)
        low, high = torch.tensor(box.bounds, dtype=torch.float64).T
        if coordinate_dtype(box.bounds) == torch.float64:  # float32 would merge such points
            low, high = torch.zeros_like(low), high - low
        low, high = low.to(places), high.to(places)
        pos = (low + (places + 1) / 2 * (high - low)).expand(len(values), -1, -1)
        features = torch.cat([values.flatten(2).mT, places.expand_as(pos)], 2)

        transform, shared = self.transform or (lambda cloud: cloud), None
        if isinstance(transform, Builder) and sampling.is_shared and used.all():
            shared = transform(Data(pos=pos[0])).to_dict()  # it reads no features
        clouds = [
            Data(x=rows, **shared) if shared else transform(Data(x=rows[kept], pos=where[kept]))
            for rows, where, kept in zip(features, pos, used.flatten(1), strict=True)
        ]
        return Batch.from_data_list(clouds).to(values.device), used


def view_for(model: nn.Module, view: dict[str, Any] | None) -> AsFunctions:
    """From the plain values that a datamodule gives, in `description.task_arguments`."""
    if view is None:
        return AsFunctions()
    if view["name"] == "vector":
        return AsVectors(view["points"], view["queries"])
    return AsClouds(view["domain"], transform_of(model))


def _is_grid(given: Points | None, axes: list[list[float]]) -> bool:
    """Points that are left out stand for the model's own."""
    if given is None:
        return True
    if isinstance(given, Tensor) or list(map(len, given)) != list(map(len, axes)):
        return False
    return all(
        math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-5 * (axis[-1] - axis[0]))
        for other, axis in zip(given, axes, strict=True)
        for a, b in zip(other.tolist(), axis, strict=True)
    )
