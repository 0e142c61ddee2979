"""Classification of whole shapes: one scale, one up axis, fair splits, and an occupancy view."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data.base import Description, Splits
from zoo.data.points.base import PointDataModule
from zoo.data.points.clouds import training_rng
from zoo.data.points.damage import damaged, require_share
from zoo.data.points.placing import to_unit_ball
from zoo.data.points.shape_preparation import (
    Sampling,
    ShapePreparation,
    occupancies,
    served_shape,
)
from zoo.data.points.stacked import Stack, StackedClouds, for_stacks, take, takes_stacks
from zoo.data.points.weights import ClassWeights, require_class_weights, weigh_classes
from zoo.data.preparation import View
from zoo.errors import require_counts
from zoo.runtime.documents import Keywords

if TYPE_CHECKING:
    from torch_geometric.data import Data

MAX_HELD = 2**28
"""Numbers that are held as tensors (1 GB). Fixed, so that a run resumes alike on any machine."""


@dataclass(frozen=True)
class Shapes:
    clouds: Sequence[np.ndarray]
    """Each is [points, 3 + features]: coordinates with z up, then features."""
    labels: np.ndarray
    splits: np.ndarray
    """Of each cloud: "train", "test", "val" where the data brings its own, or "" if unused."""
    class_names: tuple[str, ...]
    features: tuple[str, ...] = ()
    sampling: Sampling | None = None
    """How the clouds came from their files. By default as so many points, with z up."""
    feature_mean: Sequence[float] = ()
    feature_std: Sequence[float] = ()
    """What the features were standardised by, if they were."""
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    full_scale: float | None = None
    """As `ShapePreparation` has them."""
    groups: np.ndarray | None = None
    """A number for each cloud, which copies share. Without it, validation is drawn at random."""
    sources: Sequence[Path | str] | None = None
    """As `DataModule.sources` gives them."""

    def kept(self, index: int, count: int | None, rng: np.random.Generator) -> np.ndarray | slice:
        """A file's points are in random order already, and `zoo predict` takes the first too."""
        return slice(count) if self.sampling else rng.permutation(len(self.clouds[index]))[:count]


class ShapeDataModule(PointDataModule):
    """Base of the datamodules with one class a cloud. A subclass implements `read`.

    Args:
        max_points: Points a shape: a seeded sample of those that are stored.
        resample: Training draws a fresh sample of the stored points each time.
        damage: Share of the training clouds that lose up to 35% of their points to a cut, holes or
            uneven density. As many get up to 2% of outliers, and noise of up to 1.5% of the radius.
        voxels: Cells along each axis of the occupancy grid that is the "grid" view, and,
            flattened, the "vector" view.
        class_weights: Weights of the loss: one a class, or "inverse" or "inverse_sqrt" of the
            classes' frequencies among the training shapes.
        batch_size: Shapes in a batch.
    """

    views: ClassVar[tuple[View, ...]] = ("points", "vector", "grid")
    unit = "shape radii"

    def __init__(
        self,
        *,
        max_points: int | None = 1024,
        resample: bool = False,
        damage: float = 0.0,
        voxels: int = 8,
        class_weights: ClassWeights = None,
        batch_size: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_points=max_points, batch_size=batch_size, **kwargs)
        require_counts(voxels=voxels)
        self.resample, self.voxels = resample, voxels
        self.damage = require_share(damage)
        self.class_weights = require_class_weights(class_weights)

    @abstractmethod
    def read(self) -> Shapes:
        """Return all shapes, with the class and the split of each."""

    def capped(self, **caps: int | None) -> Self:
        subset = super().capped(**caps)
        if subset.max_points != self.max_points:
            subset.resample = False  # or a network would see points that its twin does not
        return subset

    def load(self) -> Splits:
        shapes = self.read()
        if self.trained:
            labels = np.array(self.trained_labels(shapes.class_names))[shapes.labels]
            shapes = replace(shapes, labels=labels, class_names=self.trained_classes)
        self._preparation, self._sources = self._prepared(shapes), shapes.sources
        pool, given_val, test = (
            np.flatnonzero(part)[stratified_order(shapes.labels[part], self._rng())]
            for part in (shapes.splits == split for split in ("train", "val", "test"))
        )
        if len(given_val) and self.val_fraction:
            kept, held = self.within_caps(pool, given_val)
            train, val = pool[:kept].tolist(), given_val[:held].tolist()
        else:
            pool = np.concatenate([pool, given_val])
            pool = pool[stratified_order(shapes.labels[pool], self._rng())]
            strata = () if shapes.groups is None else (shapes.groups[pool], shapes.labels[pool])
            train, val = (pool[part.numpy()].tolist() for part in self.hold_out(len(pool), *strata))
        serve = self._stacked if self._can_stack(shapes) else self._one_by_one
        scored, augmented = serve(shapes, train)
        return Splits(
            self._describe(shapes, train),
            scored,
            serve(shapes, val)[0],
            {"test": serve(shapes, test[: self.max_test_samples].tolist())[0]},
            augmented if self._augment() or self.resample or self.train_transform else None,
        )

    def preparation(self) -> ShapePreparation:
        _ = self.splits
        return self._preparation

    def sources(self) -> Sequence[Path | str] | None:
        return self._sources

    def _prepared(self, shapes: Shapes) -> ShapePreparation:
        sampling = shapes.sampling or Sampling(max(map(len, shapes.clouds)), "z", shapes.features)
        return ShapePreparation(
            **asdict(sampling),
            feature_mean=shapes.feature_mean or [0.0] * len(shapes.features),
            feature_std=shapes.feature_std or [1.0] * len(shapes.features),
            ranges=shapes.ranges,
            full_scale=shapes.full_scale,
            max_points=self.max_points,
            view=self.view,
            voxels=self.voxels,
        )

    def _augment(self) -> Callable | None:
        changed = super()._augment()
        return partial(_damaged, self.damage, changed) if self.damage else changed

    def _can_stack(self, shapes: Shapes) -> bool:
        return (
            len({cloud.shape for cloud in shapes.clouds}) == 1
            and len(shapes.clouds) * shapes.clouds[0].size <= MAX_HELD
            and self.transform is self.train_transform is None
            and takes_stacks(self.model_transform)
            and (self.view == "points" or self.model_transform is None)
        )

    def _one_by_one(self, shapes: Shapes, items: list[int]) -> tuple[Dataset, Dataset]:
        """The shapes as they are scored, and as training sees them."""
        fixed, drawn = (partial(self._shape, shapes, fresh) for fresh in (False, self.resample))
        return self._scored(items, fixed), self._augmented(items, drawn)

    def _stacked(self, shapes: Shapes, items: list[int]) -> tuple[Dataset, Dataset]:
        """The same, a batch at a time."""
        held = _Held(shapes, items, self.max_points, self._rng)
        drawn = held.resampled if self.resample else held.fixed
        kind, last = StackedClouds, for_stacks(self.model_transform)
        if self.view != "points":
            kind, last = _Vectors, partial(occupancies, self.voxels, self.view)
        return (
            kind(len(items), held.fixed, [last], keep=last is not None),
            kind(len(items), drawn, [self._augment(), last]),
        )

    def _describe(self, shapes: Shapes, train: list[int]) -> Description:
        classes = len(shapes.class_names)
        sizes: Keywords = {"in_channels": len(shapes.features), "dim": 3}
        if self.view == "vector":
            sizes = {"in_features": self.voxels**3}
        elif self.view == "grid":
            shape = (1, *[self.voxels] * 3)
            sizes = {"in_channels": 1, "input_shape": shape, "domain": ((-1.0, 1.0),) * 3}
        return Description(
            "classification",
            sizes | {"out_features": classes},
            {"num_classes": classes}
            | weigh_classes(self.class_weights, [shapes.labels[train]], classes),
            shapes.class_names,
        )

    def _shape(self, shapes: Shapes, resample: bool, index: int) -> Data:
        cloud = shapes.clouds[index]
        if resample:
            kept: np.ndarray | slice = training_rng().permutation(len(cloud))[: self.max_points]
        else:
            kept = shapes.kept(index, self.max_points, self._rng(index))
        label = shapes.labels[index : index + 1].astype(np.int64)
        return served_shape(cloud, kept, label)

    def _last_steps(self) -> list[Callable | None]:
        if self.view != "points":
            return [self.transform, self._occupancy]
        return super()._last_steps()

    def _occupancy(self, cloud: Data) -> tuple[Tensor, Tensor]:
        stack = {"pos": cloud.pos[None], "y": cloud.y[None]}
        cells = occupancies(self.voxels, self.view, stack)["x"][0]
        return self.model_transform(cells) if self.model_transform else cells, cloud.y[0]


@dataclass
class _Held:
    """Shapes of one size. They are stacked when the first batch is asked for."""

    shapes: Shapes
    items: list[int]
    max_points: int | None
    rng_of: Callable[[int], np.random.Generator]

    def fixed(self, rows: Tensor) -> Stack:
        return take(self._seeded_points, rows)

    def resampled(self, rows: Tensor) -> Stack:
        stack = take(self._all_points, rows)
        order = np.broadcast_to(np.arange(stack["pos"].shape[1]), stack["pos"].shape[:2])
        kept = torch.from_numpy(training_rng().permuted(order, axis=1)[:, : self.max_points, None])
        return {k: part if k == "y" else part.take_along_dim(kept, 1) for k, part in stack.items()}

    @cached_property
    def _seeded_points(self) -> Stack:
        return self._stack(lambda item: self.shapes.kept(item, self.max_points, self.rng_of(item)))

    @cached_property
    def _all_points(self) -> Stack:
        return self._stack(lambda item: slice(None))

    def _stack(self, kept: Callable[[int], np.ndarray | slice]) -> Stack:
        def points(item: int) -> np.ndarray:
            cloud = self.shapes.clouds[item]
            return np.hstack([to_unit_ball(cloud[:, :3]), cloud[:, 3:]], dtype="f4")[kept(item)]

        clouds = torch.from_numpy(np.stack(list(map(points, self.items))))
        labels = torch.from_numpy(self.shapes.labels[self.items, None]).long()
        features = {"x": clouds[..., 3:].contiguous()} if self.shapes.features else {}
        return {"pos": clouds[..., :3].contiguous(), **features, "y": labels}


class _Vectors(StackedClouds):
    """Serves a stack's `(x, y)`."""

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x, y = self.__getitems__([index])
        return x[0], y[0]

    def __getitems__(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        stack = self.stack(indices)
        return stack["x"], stack["y"][:, 0]


def _damaged(share: float, change: Callable[[Data], Data] | None, cloud: Data) -> Data:
    return damaged(change(cloud) if change else cloud, share)


def stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order in which every prefix has each class in about its overall share."""
    place = np.empty(len(labels))
    for label in np.unique(labels):
        members = labels == label
        place[members] = (rng.permutation(members.sum()) + rng.random()) / members.sum()
    return np.argsort(place)
