"""A user's own data sets of PyG graphs or clouds."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zoo.data.base import DataModule, Description, Splits
from zoo.data.points.clouds import Clouds, as_batch
from zoo.data.statistics import column_statistics
from zoo.errors import DataError
from zoo.runtime.hashing import tensor_bytes

if TYPE_CHECKING:
    from torch_geometric.data import Data


def is_graph(sample: object) -> bool:
    return hasattr(sample, "edge_attrs")


class Graphs(DataModule):
    """Samples are PyG `Data`, whose `y` has a row for the whole graph, or one for each node.

    Integers are classes, and other numbers are regressed on. Inputs are not standardised.

    Args:
        train: A data set of such samples, which training reads anew in each epoch.
        test: The same for testing. By default `test_fraction` of `train`.
        val: The same for validation. By default `val_fraction` of the rest of `train`.
        test_fraction: Share of `train` that is held out when there is no `test`.
        collate: From samples to a batch. By default PyG's.
    """

    views = ("points",)
    unit = "the data's unit"

    def __init__(
        self,
        train: Sequence["Data"],
        test: Sequence["Data"] | None = None,
        val: Sequence["Data"] | None = None,
        test_fraction: float = 0.2,
        collate: Callable[[list], "Data"] = as_batch,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        given = {"train": train, "test": test, "val": val}
        self._given = {name: part for name, part in given.items() if part is not None}
        self.test_fraction, self._collate = test_fraction, collate

    def collate(self, samples: list["Data"]) -> "Data":
        return self._collate(samples)

    def load(self) -> Splits:
        places = [(part, row) for part in self._given.values() for row in range(len(part))]
        targets, nodes, digests = zip(*(_summary(part[row]) for part, row in places), strict=True)
        is_by_node = max(nodes) > 1 and all(
            y.shape[:1] == (count,) for y, count in zip(targets, nodes, strict=True)
        )
        targets = tuple(_shaped(y, is_by_node) for y in targets)
        if len({(y.shape[1:], y.is_floating_point()) for y in targets}) > 1 or not (
            is_by_node or all(len(y) == 1 for y in targets)
        ):
            raise DataError("y must hold one class or one row of numbers for each graph, or node.")
        numbers: dict[bytes, int] = {}
        groups = torch.tensor([numbers.setdefault(digest, len(numbers)) for digest in digests])
        is_classes = not (is_by_node or targets[0].is_floating_point())
        train, val, test = self._split(groups, torch.cat(targets) if is_classes else None)

        def samples(rows: Tensor, *steps: Callable | None, keep: bool = True) -> Clouds:
            build = partial(_sample, [places[row] for row in rows.tolist()], is_by_node)
            last = [*steps, self.transform, self.model_transform]
            return Clouds(len(rows), build, last, keep and self.transform is None)

        trained = torch.cat([targets[row] for row in train.tolist()])
        description = _described(self._given["train"][0], torch.cat(targets), trained, is_by_node)
        redrawn = samples(train, self.train_transform, keep=False)
        return Splits(description, samples(train), samples(val), {"test": samples(test)}, redrawn)

    def _split(self, groups: Tensor, classes: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Rows for training, validation and testing, within the caps."""

        def classes_of(rows: Tensor) -> Tensor | None:
            return None if classes is None else classes[rows]

        sizes = [len(part) for part in self._given.values()]
        given = dict(zip(self._given, torch.arange(len(groups)).split(sizes), strict=True))
        # Samples are often sorted, and a cap keeps the first.
        mixed = {k: rows[self.shuffled(len(rows), classes_of(rows))] for k, rows in given.items()}
        pool, test, val = (mixed.get(name) for name in ("train", "test", "val"))
        assert pool is not None
        if held_out := [rows for rows in (test, val) if rows is not None]:
            pool = self.without_copies(pool, torch.cat(held_out), groups)
        if test is None:
            rows = self.split_off_test(
                len(pool), self.test_fraction, groups[pool], classes_of(pool)
            )
            pool, test = pool[rows[0]], pool[rows[1]]
        test = test[: self.max_test_samples].sort().values
        if val is not None:
            kept, held = self.within_caps(pool, val)
            return pool[:kept], val[:held], test
        train, val = self.hold_out(len(pool), groups[pool], classes_of(pool))
        return pool[train], pool[val], test


def _summary(graph: "Data") -> tuple[Tensor, int, bytes]:
    """Its targets, its number of nodes, and what its copies share."""
    values = graph.to_dict()
    if "y" not in values or not {"pos", "edge_index"}.intersection(values):
        raise DataError("Each sample must be a PyG Data with y, and with edge_index or pos.")
    if "train_mask" in values:
        raise DataError(
            "The graph has a train_mask, and only whole graphs can be held out. "
            "Give each split graphs of its own."
        )
    digest = hashlib.sha256()
    for name in "x", "pos", "edge_index", "edge_attr", "z", "y":
        if isinstance(value := values.get(name), Tensor):
            digest.update(tensor_bytes(value))
    return torch.as_tensor(graph.y), graph.num_nodes, digest.digest()


def _shaped(y: Tensor, is_by_node: bool) -> Tensor:
    """So that a batch's has a row for each graph or node, and classes have no further axis."""
    if not y.is_floating_point():
        return y.long().flatten() if y.numel() == len(torch.atleast_1d(y)) or not is_by_node else y
    return y if is_by_node or y.shape[:1] == (1,) else y[None]


def _sample(places: Sequence[tuple[Sequence["Data"], int]], is_by_node: bool, index: int) -> "Data":
    part, row = places[index]
    graph = copy.copy(part[row])
    graph.y = _shaped(torch.as_tensor(graph.y), is_by_node)
    return graph


def _described(first: "Data", y: Tensor, trained: Tensor, is_by_node: bool) -> Description:
    features = first.num_node_features
    sizes = {"in_channels": features, "in_features": features}
    sizes |= {} if first.pos is None else {"dim": first.pos.shape[1]}
    if y.is_floating_point():
        if not y.isfinite().all():
            raise DataError("y has NaN or infinity. Drop those graphs, or fill it.")
        mean, std = column_statistics(trained.reshape(len(trained), -1))
        sizes |= dict.fromkeys(("out_features", "out_channels"), len(mean))
        arguments = {"target_mean": mean.tolist(), "target_std": std.tolist()}
        return Description("regression", sizes, arguments)
    if y.ndim > 1 or y.min() < -is_by_node or y.max() < 1:
        raise DataError("Number the classes in y as 0, 1, 2 and so on, or make it floating point.")
    names = tuple(map(str, range(int(y.max()) + 1)))
    sizes |= dict.fromkeys(("out_features", "out_channels"), len(names))
    task = "segmentation" if is_by_node else "classification"
    return Description(task, sizes, {"num_classes": len(names)}, names)
