"""A batch of inputs in any view.

It is a tensor; or a dict of a model's arguments, as for sampled functions; or point clouds
or graphs, as a PyG `Data` or `Batch`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.internals.pytree import tree_leaves, tree_map_only


def is_clouds(batch: Any) -> bool:
    """Point clouds, or graphs."""
    return any(isinstance(getattr(batch, name, None), Tensor) for name in ("pos", "edge_index"))


def arguments_for(model: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Clouds go to `forward(data)` whole, and to `forward(x, pos, batch)` by name."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if is_clouds(batch):
        names = inspect.signature(model.forward).parameters
        if "pos" in names or "edge_index" in names:
            return (), {name: batch[name] for name in names if name in batch}
    return (batch,), {}


def call(model: nn.Module, batch: Any) -> Tensor:
    args, kwargs = arguments_for(model, batch)
    return model(*args, **kwargs)


def values_of(batch: Any) -> Tensor:
    """The tensor whose dtype and device are the batch's."""
    if is_clouds(batch):
        return batch.x if batch.pos is None else batch.pos
    return batch[main_key(batch)] if isinstance(batch, Mapping) else batch


def main_key(batch: Mapping[str, Any]) -> str:
    return "values" if "values" in batch else next(iter(batch))


def count(batch: Any) -> int:
    return len(cloud_sizes(batch) if is_clouds(batch) else values_of(batch))


def cloud_sizes(clouds: Any) -> list[int]:
    if clouds.batch is None:
        return [len(values_of(clouds))]
    if (clouds.batch.diff() < 0).any():
        raise ValueError("batch must be sorted, as PyG's Batch has it")
    return clouds.batch.bincount().tolist()


def take(batch: Any, samples: slice) -> Any:
    if is_clouds(batch):
        sizes = cloud_sizes(batch)
        start = sum(sizes[: samples.indices(len(sizes))[0]])
        rows = slice(start, start + sum(sizes[samples]))
        columns, edges = (
            {key: value[rows] for key, value in _by_point(batch).items()},
            _by_edge(batch),
        )
        if edges:
            inside = (edges["edge_index"][:, 0] >= start) & (edges["edge_index"][:, 0] < rows.stop)
            edges = {key: value[inside] for key, value in edges.items()}
            edges["edge_index"] = edges["edge_index"] - start
        return _clouds(columns | edges, sizes[samples])
    if not isinstance(batch, Mapping):
        return batch[samples]
    return {key: batch[key][samples] if _is_by_sample(batch, key) else batch[key] for key in batch}


def split(batch: Any, size: int) -> Iterator[Any]:
    return (take(batch, slice(start, start + size)) for start in range(0, count(batch), size))


def join(batches: Sequence[Any]) -> Any:
    """Functions with points of their own are padded with zeros, to the most points of any."""
    first = batches[0]
    if is_clouds(first):
        columns = {key: torch.cat([batch[key] for batch in batches]) for key in _by_point(first)}
        edges, start = [], 0
        for batch in batches if _by_edge(first) else ():
            edges.append(_by_edge(batch) | {"edge_index": batch.edge_index.T + start})
            start += len(values_of(batch))
        columns |= {key: torch.cat([part[key] for part in edges]) for key in _by_edge(first)}
        return _clouds(columns, [size for batch in batches for size in cloud_sizes(batch)])
    if not isinstance(first, Mapping):
        return torch.cat(list(batches))
    return {
        key: join_padded([batch[key] for batch in batches]) if _is_by_sample(first, key) else value
        for key, value in first.items()
    }


def join_padded(tensors: Sequence[Tensor], value: float = 0.0) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        lacking = [shape[axis] - tensor.shape[axis] for axis in range(tensor.ndim - 1, 0, -1)]
        return F.pad(tensor, [side for after in lacking for side in (0, after)], value=value)

    return torch.cat([padded(tensor) for tensor in tensors])


def tensors_of(batch: Any) -> list[Tensor]:
    if is_clouds(batch):
        return [
            *_by_point(batch).values(),
            *_by_edge(batch).values(),
            torch.tensor(cloud_sizes(batch)),
        ]
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if is_clouds(batch):
        return _clouds(
            map_tensors(function, _by_point(batch) | _by_edge(batch)), cloud_sizes(batch)
        )
    return tree_map_only(Tensor, function, batch)


def to_device(batch: Any, device: torch.device) -> Any:
    """Return the batch on a device: itself, if it is there already."""
    if all(tensor.device == device for tensor in tensors_of(batch)):
        return batch
    return map_tensors(lambda tensor: tensor.to(device), batch)


def _is_by_sample(batch: Mapping[str, Any], key: str) -> bool:
    """Points and weights may be shared by the batch, and then have no axis for it."""
    value = batch[key]
    if not isinstance(value, Tensor):
        return False
    if key == "weights":
        points = batch.get("points")
        axes = 1 if isinstance(points, Tensor) else len(points or values_of(batch).shape[2:])
        return value.ndim > axes
    return value.ndim == 3 if key in ("points", "queries") else True


def _by_point(clouds: Any) -> dict[str, Tensor]:
    """The attributes that have a row for each point, without the labels."""
    return {
        key: value
        for key, value in clouds.to_dict().items()
        if isinstance(value, Tensor) and value.shape[:1] == values_of(clouds).shape[:1]
        if key not in ("batch", "ptr", "y") and not key.startswith("edge_")
    }


def _by_edge(graphs: Any) -> dict[str, Tensor]:
    """The attributes of edges, with a row for each: `edge_index` is transposed."""
    edges = {key: value for key, value in graphs.to_dict().items() if key.startswith("edge_")}
    return edges and edges | {"edge_index": edges["edge_index"].T}


def _clouds(columns: dict[str, Tensor], sizes: list[int]) -> Any:
    from torch_geometric.data import Data

    if "edge_index" in columns:
        columns = columns | {"edge_index": columns["edge_index"].T}
    device = next(iter(columns.values())).device
    return Data(**columns, batch=torch.repeat_interleave(torch.tensor(sizes, device=device)))
