"""Which graph a trained model has, and how much of its preparation that can hold."""

import copy
from functools import partial, singledispatch
from typing import Any, cast, get_args

import torch
from torch import nn

from zoo import models
from zoo.data.functions.labelled import LabelPreparation
from zoo.data.functions.preparation import FunctionPreparation
from zoo.data.images.preparation import ImagePreparation
from zoo.data.images.whitening import Whitening
from zoo.data.points.scan_preparation import Scanned
from zoo.data.points.shape_preparation import ShapePreparation
from zoo.data.preparation import Preparation
from zoo.data.statistics import has_offset
from zoo.data.steps import FLOAT32_TARGET_OFFSET
from zoo.data.tables.preparation import TablePreparation
from zoo.data.tensor_preparation import TensorPreparation
from zoo.errors import suggest
from zoo.models.registry import origin_of
from zoo.runtime.documents import Keywords
from zoo.serving.batch_model import BatchModel
from zoo.serving.exporting.functions import Layout, Operator
from zoo.serving.exporting.graph import Array, Graph, ImputingScale, Scale
from zoo.serving.exporting.points import Scans, Shapes
from zoo.serving.exporting.proposals import ObjectMotion
from zoo.tasks import OperatorRegression
from zoo.tasks.task import Task


def graph_of(trained: BatchModel, layout: str | None) -> Graph:
    """Of a copy in float32 on the CPU."""
    if trained.is_twin:
        raise ValueError(
            "A twin has no graph: it computes a kernel with each of its training samples, in tiles "
            "that are planned for each call. Export the network, or use `zoo predict`."
        )
    task = copy.deepcopy(trained.task).cpu().eval().requires_grad_(False)
    if any(weight.dtype != torch.float32 for weight in task.parameters()):
        _to_float32(task)
    for weight in task.parameters():
        weight.data = weight.data.contiguous()  # an archive cannot hold another memory format
    known = trained.preparation
    sizes = (origin_of(task.model) or ("", {}))[1]
    if isinstance(task, OperatorRegression) or "out_domain" in sizes:
        return _operator(task, sizes, known, layout)
    if layout is not None:
        raise ValueError("layout is for models that take and give functions. Leave it out.")
    if isinstance(task.model, models.PCCNObjectFlow):
        return ObjectMotion(task)
    if isinstance(task.model, models.PCCN | models.PCCNSegmentation | models.PCCNFlow) and sizes:
        scale, outputs = _feature_scale(known), sizes["out_features"]
        if isinstance(task.model, models.PCCN):
            return Shapes(task, scale, outputs, in_unit_ball=isinstance(known, ShapePreparation))
        return Scans(task, scale, outputs)
    if isinstance(known, Scanned) or getattr(known, "view", None) == "points":
        raise ValueError(
            "It takes PyG batches, and only the zoo's own point networks are known well enough to "
            "turn those into a graph's inputs."
        )
    return _array(known, task, sizes)


def _to_float32(task: Task) -> None:
    """But for a mean that float32 would round by a part of its standard deviation."""
    statistics = dict(task.named_buffers(recurse=False))
    task.float()
    for side in "input", "target":
        mean, std = (statistics.get(f"{side}_{name}") for name in ("mean", "std"))
        if (
            mean is not None
            and std is not None
            and has_offset(mean, std, FLOAT32_TARGET_OFFSET).any()
        ):
            setattr(task, f"{side}_mean", mean)


def _operator(task: Task, sizes: dict, known: Preparation | None, layout: str | None) -> Graph:
    if layout not in (None, *get_args(Layout)):
        raise ValueError(f"There is no layout {layout!r}. {suggest(str(layout), get_args(Layout))}")
    if any(getattr(owner, "view", "grid") != "grid" for owner in (known, task.model)):
        raise ValueError("It sees functions as vectors or as clouds. Export an operator network.")
    if isinstance(known, FunctionPreparation):
        points, queries = known.places
        is_weighted = any(map(known.keys.get, ("mask", "weights")))
        trained = "weighted-grid" if is_weighted else "grid"
        layout = layout or ("scattered" if points["axes"] is None else trained)
        sizes = sizes or {  # a user's own class
            "in_channels": task.get_buffer("input_mean").numel(),
            "out_channels": known.out_channels,
            "domain": points["domain"],
            "out_domain": queries["domain"],
        }
    if "domain" not in sizes:
        raise _unknown_input()
    if not isinstance(task, OperatorRegression):
        task = OperatorRegression(task.model).eval()
    return Operator(task, sizes, cast(Layout, layout or "grid"))


def _feature_scale(known: Preparation | None) -> Scale:
    """Return the step from the raw features of a cloud's points to the network's."""
    if isinstance(known, ImagePreparation):
        if "matrix" in known.statistics:
            raise ValueError("Its pixels are whitened as a whole image, which a cloud is not.")
        return Scale(*(known.statistics[name].flatten() for name in ("mean", "std")))
    if isinstance(known, ShapePreparation) or (
        isinstance(known, Scanned) and known.is_standardised
    ):
        return Scale(*torch.tensor([known.feature_mean, known.feature_std], dtype=torch.float64))
    return Scale()


@singledispatch
def _array(known: Preparation | None, task: Task, sizes: Keywords) -> Graph:
    """Return the graph of a model of one tensor. Each kind of preparation may register its own."""
    if not sizes:
        raise _unknown_input()
    if "domain" in sizes:
        shape = (sizes["in_channels"], *[16] * len(sizes["domain"]))
    else:
        shape = tuple(sizes.get("input_shape") or (sizes["in_features"],))
    return Array(task, "x", shape, _free_axes(shape, sizes), _viewing(known))


@_array.register
def _table(known: TablePreparation, task: Task, sizes: Keywords) -> Graph:
    scale = ImputingScale(known.mean, known.std)
    draw = partial(scale.raw, dtype=torch.float64)  # a column may be a timestamp
    return Array(task, "x", (len(known.mean),), (), scale, draw)


@_array.register
def _image(known: ImagePreparation, task: Task, sizes: Keywords) -> Graph:
    shape, viewing = tuple(known.shape), _viewing(known)
    if isinstance(whiten := known.fitted, Whitening):
        return Array(task, "images", shape, (), lambda x: viewing(whiten(x)), _pixels)
    sides = ("rows", "columns") if _free_axes(shape, sizes) else ()
    steps = nn.Sequential(Scale(**known.statistics), viewing)
    return Array(task, "images", shape, sides, steps, _pixels)


@_array.register
def _tensor(known: TensorPreparation, task: Task, sizes: Keywords) -> Graph:
    shape, viewing = tuple(known.shape), _viewing(known)
    free = _free_axes(shape, sizes)
    if known.tokens:
        return Array(task, "x", shape, free, viewing, partial(_tokens, task.model))
    if known.offset is None:
        return Array(task, "x", shape, free, viewing)
    centre = Scale(known.offset)
    draw = partial(centre.raw, dtype=torch.float64)
    free = free if known.offset.ndim == len(shape) else ()  # it may lie along the last axis
    return Array(task, "x", shape, free, nn.Sequential(centre, viewing), draw)


@_array.register
def _function(known: LabelPreparation, task: Task, sizes: Keywords) -> Graph:
    if not known.is_on_whole_grid:
        raise ValueError("Only a functional that was trained on one whole grid has a graph.")
    axes = tuple(known.points["axes"])
    scale = Scale(*torch.tensor([known.mean, known.std]).view(2, -1, *[1] * len(axes)))

    def prepare(values: torch.Tensor) -> Any:
        values = scale(values)
        return values.flatten(1) if known.view == "vector" else {"values": values, "points": axes}

    return Array(task, "values", (len(known.mean), *map(len, axes)), (), prepare, scale.raw)


def _free_axes(shape: tuple[int, ...], sizes: Keywords) -> tuple[str, ...]:
    is_resizable = sizes.get("readout") == "gap" or "domain" in sizes
    return tuple(f"size_{i}" for i in range(len(shape) - 1)) if is_resizable else ()


def _viewing(known: Preparation | None) -> nn.Module:
    return nn.Flatten() if getattr(known, "view", None) == "vector" else nn.Identity()


def _pixels(*shape: int, spread: float) -> torch.Tensor:
    """With a large spread they are black and white, and with none a flat grey."""
    return (0.5 + spread * (torch.rand(shape) - 0.5)).clamp(0, 1)


def _tokens(model: nn.Module, *shape: int, spread: float) -> torch.Tensor:
    """Of all that every embedding has a row for. With no spread they are all 0."""
    counts = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)]
    return torch.randint(min(counts, default=2) if spread else 1, shape)


def _unknown_input() -> ValueError:
    return ValueError(
        "Nothing tells the shape of its input. Save it with its datamodule, by "
        "zoo.save(task, path, data), or call torch.onnx.export yourself."
    )
