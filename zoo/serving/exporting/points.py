"""Graphs of the point networks. Whatever needs a search or a sort is an input: rows of points.

All the arithmetic is in the graph: centring, centroids, descriptors and the features' scale.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from zoo.data.points.placing import to_unit_ball
from zoo.data.statistics import has_offset
from zoo.data.tensors import INPUT_OFFSET
from zoo.layers.points.blocks import MaxPool, mean_by
from zoo.layers.points.pyramid import FarthestPoints, Pyramid, Voxels, in_unit_ball
from zoo.layers.points.surfaces import SurfacePoints
from zoo.runtime.documents import Document
from zoo.serving.exporting.graph import Example, Graph, Scale
from zoo.tasks.task import Task


class _Given(nn.Module):
    """Stands in for a network's `Geometry`, when the graph has built the pyramids."""

    def forward(self, pyramids: dict[str, Pyramid], scan: str = "") -> Pyramid:
        return pyramids[scan]


class _Pool(nn.Module):
    """Over clouds of one size. `like` is [clouds, points]."""

    def __init__(self, maximum: bool) -> None:
        super().__init__()
        self.maximum = maximum

    def forward(self, x: Tensor, like: Tensor) -> Tensor:
        x = x.unflatten(0, like.shape)
        return x.amax(1) if self.maximum else x.mean(1)


class _Points(Graph):
    def __init__(self, task: Task, scale: Scale) -> None:
        super().__init__(task)
        model: Any = copy.deepcopy(task.model)
        self.scale, self.builder = scale, model.geometry.builder
        self.channels, self.dim = model.geometry.in_channels, model.geometry.dim
        self.model, model.geometry = model, _Given()
        # A feature such as GPS time would lose its digits before the graph centres it.
        is_far = has_offset(scale.mean, scale.std, INPUT_OFFSET).any()
        self.draw = partial(scale.raw, dtype=torch.float64 if is_far else torch.float32)
        self.facts["x_type"] = "float64" if is_far else "float32"

    def _features(self, pos: Tensor, x: Tensor | None) -> Tensor:
        ones = torch.ones_like(pos[..., :1], dtype=torch.float32)
        return ones if x is None else torch.cat([self.scale(x), ones], -1)


class Shapes(_Points):
    """A classifier's graph. The clouds of one call have the same number of points.

    With `in_unit_ball`, its data was scaled to that, whether or not the network does so too.
    """

    builder: FarthestPoints

    def __init__(self, task: Task, scale: Scale, classes: int, in_unit_ball: bool = False) -> None:
        super().__init__(task, scale)
        self.in_unit_ball = in_unit_ball
        pools: Any = self.model.pools
        self.model.pools = nn.ModuleList(_Pool(isinstance(pool, MaxPool)) for pool in pools)
        k, self.output = self.builder.k, ("batch", classes)
        self.facts |= {"k": k, "points": self.builder.counts}
        if isinstance(self.builder, SurfacePoints):  # a reader of version 1 would choose strays
            self.facts |= {"robust": True, "version": 2}
        self.inputs = {"pos": ("batch", "points", self.dim)}
        if self.channels:
            self.inputs["x"] = ("batch", "points", self.channels)
        self.inputs["chosen"] = ("batch", "chosen")
        for level, within in enumerate(self.builder.within, 1):
            for kind in ("down", "within")[: 1 + within]:
                self.inputs[f"{kind}_{level}"] = ("batch", f"points_{level}", k)

    def forward(self, **inputs: Tensor) -> Tensor:
        pos = inputs["pos"].double()
        if self.in_unit_ball and not self.builder.normalize:
            pos = in_unit_ball(pos)
        pos = self.builder.placed(pos, inputs["chosen"], inputs["down_1"])
        clouds = {0: pos.float()}
        x = self._features(pos, inputs.get("x")).flatten(0, 1)
        pyramid = Pyramid(x, {0: clouds[0].flatten(0, 1)}, {}, {}, {}, {})
        for level in range(1, len(self.builder.counts) + 1):
            down = inputs[f"down_{level}"]
            rows = inputs["chosen"].index_select(1, torch.arange(down.shape[1]))
            clouds[level] = clouds[0].gather(1, rows[..., None].expand(-1, -1, self.dim))
            pyramid.pos[level], pyramid.batch[level] = clouds[level].flatten(0, 1), rows
            pyramid.down[level] = _across_batch(down, clouds[level - 1].shape[1])
            if (within := inputs.get(f"within_{level}")) is not None:
                pyramid.within[level] = _across_batch(within, down.shape[1])
        features = self.builder.features(x, pyramid, {})
        return self.task.predict(({"": pyramid._replace(x=features)},), self.model)

    def example(self, batch: int, size: int, spread: float = 1) -> Example:
        points = self.builder.counts[0] * size // 12 + 2
        pos = torch.randn(batch, points, self.dim)
        x = self.draw(batch, points, self.channels, spread=spread)
        pos = pos / pos.norm(dim=2, keepdim=True) * (1 + torch.rand(batch, 1, self.dim)) / 2
        tables = self.builder.stacked({"pos": pos})["pyramid"]
        inputs = {name.replace(" ", "_"): table.contiguous() for name, table in tables.items()}
        is_chosen = (tables["pos 1"][:, :, None] == tables["pos 0"][:, None]).all(3)
        inputs |= {"pos": pos, "x": x, "chosen": is_chosen.long().argmax(2)}
        if self.in_unit_ball:
            pos = torch.stack([torch.from_numpy(to_unit_ball(p.numpy())).float() for p in pos])
        clouds = [Data(pos=p, x=self.scale(f)) for p, f in zip(pos, x, strict=True)]
        expected = self.task(Batch.from_data_list(clouds))
        return Example({name: inputs[name] for name in self.inputs}, expected)


class Scans(_Points):
    """A graph with an answer for each point. A batch is its scans one after another."""

    builder: Voxels

    def __init__(self, task: Task, scale: Scale, outputs: int) -> None:
        super().__init__(task, scale)
        k, self.inputs, self.output = self.builder.k, {}, ("points", outputs)
        self.facts |= {"k": k, "voxels": self.builder.sizes}
        self.facts |= {"anchor": self.builder.anchor, "radius": self.builder.radius}
        self.facts["radial"] = self.builder.radial
        if self.builder.anchor == "origin" or self.builder.radius:
            self.facts["version"] = 2  # a reader of version 1 would build other rows
        self.is_pairs = len(self.builder.scans) > 1
        for scan in self.builder.scans:
            below = f"{scan}points"
            inputs: Document = {"pos": (below, self.dim)}
            if self.channels:
                inputs["x"] = (below, self.channels)
            if self.is_pairs:  # the graph searches, and so must tell the pairs apart
                inputs["sizes"] = ("batch",)
            for level in range(1, len(self.builder.sizes) + 1):
                inputs[f"parent_{level}"], below = (below,), f"{scan}cells_{level}"
                for kind in ("within", "down")[:level]:
                    inputs[f"{kind}_{level}"] = (below, k)
            self.inputs |= {scan + name: axes for name, axes in inputs.items()}

    def forward(self, **inputs: Tensor) -> Tensor:
        pyramids = {scan: self._pyramid(inputs, scan) for scan in self.builder.scans}
        return self.model(pyramids)

    def _pyramid(self, inputs: dict[str, Tensor], scan: str) -> Pyramid:
        pos = inputs[f"{scan}pos"]
        pyramid = Pyramid(self._features(pos, inputs.get(f"{scan}x")), {0: pos}, {}, {}, {}, {})
        if self.is_pairs:
            ends = inputs[f"{scan}sizes"].cumsum(0)
            pyramid.batch[0] = (torch.arange(pos.shape[0])[:, None] >= ends).long().sum(1)
            pyramid = pyramid._replace(clouds=inputs["sizes"].shape[0])
        tables, below = {"pos 0": pos}, pos.double()
        for level in range(1, len(self.builder.sizes) + 1):
            for kind in ("parent", "within", "down")[: level + 1]:
                table = tables[f"{kind} {level}"] = inputs[f"{scan}{kind}_{level}"]
                getattr(pyramid, kind)[level] = table
            parent, cells = pyramid.parent[level], pyramid.within[level].shape[0]
            below = tables[f"pos {level}"] = mean_by(below, parent, cells)
            pyramid.pos[level] = below.float()
            if self.is_pairs:
                batch = pyramid.batch[level - 1]
                pyramid.batch[level] = batch.new_zeros(cells).scatter(0, parent, batch)
        if self.builder.describe:
            tables["descriptors"] = self.builder.descriptors_of(tables)
        features = self.builder.features(pyramid.x, pyramid, tables)
        return pyramid._replace(x=features, inputs=pyramid.x)

    def example(self, batch: int, size: int, spread: float = 1) -> Example:
        samples = [self._scenes(40 * size + 7 * i, spread) for i in range(batch)]
        raw = Batch.from_data_list(samples, follow_batch=["next_pos"])
        data, model = raw.clone(), self.task.model
        inputs: dict[str, Tensor] = {}
        for scan in self.builder.scans:
            data[f"{scan}x"] = self.scale(raw[f"{scan}x"])
            pyramid = model.get_submodule("geometry")(data, scan)
            inputs |= {f"{scan}pos": raw[f"{scan}pos"], f"{scan}x": raw[f"{scan}x"]}
            inputs[f"{scan}sizes"] = pyramid.batch[0].bincount()
            for kind in ("parent", "within", "down"):
                inputs |= {f"{scan}{kind}_{n}": rows for n, rows in getattr(pyramid, kind).items()}
        return Example({name: inputs[name] for name in self.inputs}, self.task(data))

    def _scenes(self, points: int, spread: float) -> Data:
        """The faces of a box a few of the coarsest cells wide, scanned once or twice."""
        scans = {}
        for i, scan in enumerate(self.builder.scans):
            pos = torch.randn(points + 3 * i, self.dim)
            pos = pos / pos.abs().amax(1, keepdim=True) + 0.01 * torch.randn_like(pos) + 0.05 * i
            scans[f"{scan}pos"] = pos * self.builder.sizes[-1]
            scans[f"{scan}x"] = self.draw(len(pos), self.channels, spread=spread)
        return Data(**scans)


def _across_batch(windows: Tensor, points: int) -> Tensor:
    """Rows that count from each cloud's first point, as rows of the whole batch."""
    starts = torch.arange(windows.shape[0])[:, None, None] * points
    return (windows + starts).where(windows >= 0, -1).flatten(0, 1)
