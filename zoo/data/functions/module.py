"""What the datamodules of function pairs share, with their views as vectors and as clouds.

The batches are the same in every view. The task standardises a function before a model sees it,
so it is the task that then lays it out, by the argument that `in_view` makes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from zoo.data.base import DataModule, Description, Splits
from zoo.data.functions.preparation import FunctionPreparation, domain_of, place_of, same_points
from zoo.data.functions.samples import PairBatch, Pairs, Sampling
from zoo.data.functions.statistics import pair_statistics
from zoo.data.functions.trajectories import Trajectories
from zoo.errors import DataError
from zoo.runtime.documents import Keywords


class FunctionData(DataModule):
    """Serves batches `(x, y, y_weights)` in their own units, for a task to call `model(**x)`.

    Args:
        unpaired: Also train on inputs without targets, for a task with a physics residual: those
            that `train_subset` leaves out, and those of a file whose targets are NaN throughout.
    """

    views = ("grid", "vector", "points")
    roles: ClassVar[dict[str, list[str]]] = {"inputs": ["f:nx"]}
    """What generated data calls its arrays, for a user's file to be predicted."""

    def __init__(self, *, unpaired: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.unpaired = unpaired

    def preparation(self) -> FunctionPreparation:
        train = cast(Pairs, self.splits.train)
        return FunctionPreparation(
            self.view,
            self.roles,
            {role: [1] * len(specs) for role, specs in self.roles.items()},
            place_of(train.points),
            None if same_points(train.points, train.queries) else place_of(train.queries),
            len(self.description.task_arguments["target_mean"]),
        )

    @property
    def resolutions(self) -> list[list[int]] | None:
        """The training points along each axis, of the inputs and of the targets."""
        if isinstance(trained := self.trained, FunctionPreparation):
            grids = [place["axes"] for place in trained.places]
            if all(grids):
                return [list(map(len, axes)) for axes in grids]
        train = cast(Pairs, self.splits.train)
        return [resolution_of(side, len(train)) for side in (train.points, train.queries)]

    @property
    def formula(self) -> str:
        """The name of the classical operator that gives the targets, if one does."""
        return ""

    def sources(self) -> Sequence[Path | str]:
        return []

    def collate(self, samples: PairBatch) -> PairBatch:
        return samples  # The data sets cut whole batches.

    def splits_of(self, pairs: Pairs, tests: dict[str, Pairs], target_name: str) -> Splits:
        """Hold out validation samples, apply caps and transforms, and describe the rest."""
        transforms = present(
            self.transform, None if self.view == "points" else self.model_transform
        )
        train, val = (
            replace(pairs, samples=samples, transforms=transforms)
            for samples in self.training_and_validation(pairs.samples)
        )
        tests = {
            name: replace(
                test, samples=test.samples[: self.max_test_samples], transforms=transforms
            )
            for name, test in tests.items()
        }
        arguments = self.task_arguments(train)
        sizes = {
            "in_channels": len(arguments["input_mean"]),
            "out_channels": len(arguments["target_mean"]),
            "domain": pairs.points.domain,
            "out_domain": pairs.queries.domain,
        }
        if isinstance(self.trained, FunctionPreparation):  # the model's bases lie on these
            sizes["domain"], sizes["out_domain"] = map(domain_of, self.trained.places)
        description = Description("operator", sizes, arguments, target_name=target_name)
        description, tests = in_view(self.view, description, pairs, tests)
        augmented = self.augmented(train)
        if self.unpaired and len(others := self.unpaired_samples(pairs, train)):
            if isinstance(train, Trajectories):
                raise DataError("unpaired is for pairs: every frame of a trajectory is a target")
            # Half of a batch are pairs, since the gradient of a few would be mostly noise.
            repeated = train.samples.repeat(max(1, len(others) // len(train)))
            samples = torch.cat([repeated, others])
            augmented = replace(augmented or train, samples=samples, unpaired=others)
            description.task_arguments["paired_share"] = len(repeated) / len(samples)
        return Splits(description, train, val, dict(tests), augmented)

    def unpaired_samples(self, pairs: Pairs, train: Pairs) -> Tensor:
        """The rows whose inputs are trained on without their targets."""
        rows = self.without_subset().training_and_validation(pairs.samples)[0]
        return rows[~torch.isin(rows, train.samples)]

    def training_and_validation(self, samples: Tensor) -> list[Tensor]:
        return [samples[part] for part in self.hold_out(len(samples))]

    def task_arguments(self, train: Pairs) -> Keywords:
        return pair_statistics(train)

    def augmented(self, train: Pairs) -> Pairs | None:
        if self.train_transform is None:
            return None
        return replace(train, transforms=(self.train_transform, *train.transforms))


def resolution_of(sampling: Sampling, samples: int) -> list[int]:
    """Scattered points count as a grid of as many, with those of all samples if they differ."""
    if isinstance(points := sampling.points, tuple):
        return list(map(len, points))
    count, dim = points.shape[-1] * min(points.shape[0], samples), len(sampling.domain)
    return [round(count ** (1 / (sampling.dimension or dim)))] * dim


def present(*transforms: Callable | None) -> tuple[Callable, ...]:
    return tuple(transform for transform in transforms if transform is not None)


def in_view(
    view: str, description: Description, pairs: Pairs, tests: dict[str, Pairs]
) -> tuple[Description, dict[str, Pairs]]:
    """The description for that view, and the test sets that it serves: the first alone.

    The others have other resolutions, at which a vector has another length, and a window of
    neighbours another size.
    """
    if view == "grid":
        return description, tests
    describe = _as_vectors if view == "vector" else _as_clouds
    sizes, layout = describe(description.sizes, pairs, tests["test"])
    arguments = description.task_arguments | {"view": {"name": view, **layout}}
    description = Description("operator", sizes, arguments, target_name=description.target_name)
    return description, {"test": tests["test"]}


def _as_vectors(sizes: Keywords, pairs: Pairs, test: Pairs) -> tuple[dict, dict]:
    points, queries = _axes(pairs.points), _axes(pairs.queries)
    if (_axes(test.points), _axes(test.queries)) != (points, queries):
        raise DataError(
            "The test set has another grid than the training set, and a model of vectors knows "
            "one only. Use a function machine, such as OperatorNetwork."
        )
    lengths = {
        "in_features": sizes["in_channels"] * math.prod(map(len, points)),
        "out_features": sizes["out_channels"] * math.prod(map(len, queries)),
    }
    return lengths, {"points": points, "queries": queries}


def _axes(sampling: Sampling) -> list[list[float]]:
    if not isinstance(sampling.points, tuple):
        raise DataError(
            "Functions on scattered points have no 'vector' view. "
            "Use a model that takes their 'grid' or 'points' view."
        )
    return [axis.tolist() for axis in sampling.points]


def _as_clouds(sizes: Keywords, pairs: Pairs, test: Pairs) -> tuple[dict, dict]:
    for given, asked in ((part.points, part.queries) for part in (pairs, test)):
        if asked.points is not given.points or not (given.mask is None or given.mask is asked.mask):
            raise DataError(
                "The targets are not known at the inputs' own points, where a model of clouds "
                "answers. Use a function machine, such as OperatorNetwork."
            )
    dim = len(sizes["domain"])
    channels = {"in_channels": sizes["in_channels"] + dim, "out_features": sizes["out_channels"]}
    return {"dim": dim, **channels}, {"domain": [list(bounds) for bounds in sizes["domain"]]}
