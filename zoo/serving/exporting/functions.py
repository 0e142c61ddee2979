"""Graphs of the models that take a function. Its points, and those of the answer, are inputs."""

import logging
from typing import Any, Literal

import torch
from torch import Tensor

from zoo.data.functions.preparation import FunctionPreparation, unplaced_grid
from zoo.data.functions.quadrature import TOLERANCE, coordinate_dtype
from zoo.layers.functions.pointwise import OwnPoints
from zoo.layers.functions.sampling import Box
from zoo.runtime.documents import Document, Keywords
from zoo.serving.exporting.graph import Example, Graph
from zoo.task_models.function_grids import preparation_in
from zoo.tasks import OperatorRegression

Layout = Literal["grid", "weighted-grid", "scattered"]

_log = logging.getLogger(__name__)


class Operator(Graph):
    """From values in the data's units to values in the data's units. A stepper takes one step."""

    task: OperatorRegression

    def __init__(self, task: OperatorRegression, sizes: Keywords, layout: Layout) -> None:
        super().__init__(task)
        self.layout, self.channels = layout, sizes["in_channels"]
        self.box = Box(sizes["domain"])
        self.out_box = Box(sizes.get("out_domain") or sizes["domain"])
        self.facts = {"domain": self.box.bounds, "out_domain": self.out_box.bounds}
        self.facts |= {"layout": layout, "history": task.history}
        self.facts["forcing_channels"] = task.forcing_channels
        self.fixed = self._fixed_axes(preparation_in(task.trained_on))
        """The coordinates that an input must have, where training knew of no other resolution."""
        points, queries = self._names("points", self.box), self._names("queries", self.out_box)
        self.inputs = {"values": ("batch", self.channels, *points)}
        self.inputs |= self._axes(points, self.box)
        if layout != "grid":
            self.inputs["weights"] = ("batch", *points)
        # A change is added to the last frame, and an FNO's skip to its input, at their own points.
        is_in_place = task.increments or any(isinstance(m, OwnPoints) for m in task.modules())
        if not is_in_place:
            self.inputs |= self._axes(queries, self.out_box)
        self.output = ("batch", sizes["out_channels"], *(points if is_in_place else queries))
        lengths: dict[Any, int] = {name: len(axis) for name, axis in self.fixed.items()}
        self.output = tuple(lengths.get(size, size) for size in self.output)
        for name, shape in self.inputs.items():
            self.inputs[name] = tuple(lengths.get(size, size) for size in shape)

    def forward(self, **inputs: Tensor) -> Tensor:
        points, queries = self._gathered(inputs, "points"), self._gathered(inputs, "queries")
        output = self.task(inputs["values"], points, queries, inputs.get("weights"))
        for name in [name for name in self.fixed if name in inputs]:
            axis = self.fixed[name]
            slack = TOLERANCE * (axis[-1] - axis[0]) / len(axis)
            output = output.where((inputs[name] - axis).abs().max() <= slack, torch.nan)
        return output

    def example(self, batch: int, size: int, spread: float = 1) -> Example:
        inputs = self._uneven("points", self.box, batch, size)
        inputs = {name: self.fixed.get(name, axis) for name, axis in inputs.items()}
        shape = [axis.shape[1 if self.layout == "scattered" else 0] for axis in inputs.values()]
        noise = spread * torch.randn(batch, *shape, self.channels)
        values = (self.task.input_mean + self.task.input_std * noise).movedim(-1, 1)
        cell = torch.tensor(self.box.lengths).prod() / torch.tensor(shape).prod()
        inputs |= self._uneven("queries", self.out_box, batch, size + 5) | self.fixed
        inputs |= {"values": values, "weights": 2 * cell * torch.rand(batch, *shape)}
        inputs["weights"] /= self.task.weight_scale
        inputs["weights"][..., -1] = 0
        inputs = {name: inputs[name].contiguous().clone() for name in self.inputs}
        return Example(inputs, self(**inputs))

    def small_examples(self) -> list[Example]:
        return [self.example(5, 3)]

    def _fixed_axes(self, trained: FunctionPreparation | None) -> dict[str, Tensor]:
        if trained is None:
            return {}
        if trained.history and trained.is_on_whole_grid and self.layout != "grid":
            raise ValueError(
                "The stepper has learnt its step on a whole grid, and may be unstable with weights "
                "or at scattered points. Use the layout grid."
            )
        fixed: dict[str, Tensor] = {}
        for side in "points", "queries":
            role = side if trained.queries else "points"
            if role in trained.unplaced:
                place = getattr(trained, role)
                reason = unplaced_grid(place["shape"], "For others, train it with data.spacing")
                if self.layout == "scattered":
                    raise ValueError(f"It takes no scattered points, since {reason}")
                self.facts["fixed_grid"] = reason
                fixed |= {f"{side}_{i}": axis for i, axis in enumerate(place["axes"])}
        if fixed:
            _log.warning("The graph's sizes are fixed, since %s", self.facts["fixed_grid"])
        return fixed

    def _names(self, side: str, box: Box) -> list[str]:
        return [side] if self.layout == "scattered" else [f"{side}_{i}" for i in range(box.dim)]

    def _axes(self, names: list[str], box: Box) -> Document:
        return {n: ("batch", n, box.dim) if self.layout == "scattered" else (n,) for n in names}

    def _gathered(self, inputs: dict[str, Tensor], side: str) -> Any:
        axes = tuple(inputs[name] for name in self.inputs if name.startswith(side))
        return inputs.get(side) if self.layout == "scattered" else axes or None

    def _uneven(self, side: str, box: Box, batch: int, size: int) -> dict[str, Tensor]:
        """No two spacings are alike, so that a graph that has assumed a uniform grid fails."""
        low = torch.tensor(box.bounds, dtype=coordinate_dtype(box.bounds))[:, 0]
        lengths = low.new_tensor(box.lengths)
        if self.layout == "scattered":
            return {side: low + lengths * torch.rand(batch, 4 * size, box.dim)}
        counts = [size + 2 * i for i in range(box.dim)]
        units = [(torch.arange(count) + torch.rand(count) / 2) / count for count in counts]
        return {f"{side}_{i}": low[i] + lengths[i] * unit.to(low) for i, unit in enumerate(units)}
